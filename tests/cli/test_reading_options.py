"""`formats` lists the format options, and all commands that read a dataset accept the same options."""

import re

import h5py
import pytest

import rlds_builders as rb
from rlds_builders.formats import registry
from tests.support.cli_runner import run_cli
from tests.support.datasets import make_random_source
from tests.support.flat_files import make_flat_arrays, save_arrays
from tests.support.formats import write_dataset


@pytest.mark.parametrize("format", list(registry.iter_formats()), ids=lambda format: format.name)
def test_formats_documents_every_option(format):
    output = run_cli("formats", format.name).stdout
    assert output.startswith(f"{format.name} (read{', write' * bool(format.sink)})\n  {format.get_summary()[:20]}")
    classes_by_direction = {"read": format.load_source_class()} | (
        {"write": format.load_sink_class()} if format.sink else {}
    )
    for direction, format_class in classes_by_direction.items():
        for name in registry.get_option_parameters(format_class).keys() - {"skip_bad", "execution"}:
            assert re.search(rf"^  {direction} +{name}(=\S+)? +\S", output, re.M), f"Name `{name}` in the docstring."


def test_formats_lists_all_formats():
    assert re.findall(r"^(\S+) \(read", run_cli("formats").stdout, re.M) == [
        format.name for format in registry.iter_formats()
    ]


@pytest.mark.parametrize("command", ["append", "convert", "filter", "init", "inspect", "merge", "split", "stats"])
def test_commands_skip_and_report_bad_episode_with_skip_bad(tmp_path, command):
    path, output_path = write_dataset(make_random_source(), tmp_path, "d3rlpy"), tmp_path / "out"
    with h5py.File(path, "a") as file:
        del file["rewards_2"]
    if command == "append":
        rb.convert(make_random_source(), output_path)
    arguments = {"inspect": [], "stats": [], "merge": [path, output_path], "split": [output_path, "a=50%,b=50%"]}.get(
        command, [output_path]
    )
    assert command == "init" or run_cli(command, path, *arguments).exit_code
    cli_result = run_cli(command, path, *arguments, "--skip-bad")
    assert cli_result.exit_code == 0, cli_result.output
    assert re.search("Skipped .*rewards_2", cli_result.output)


def test_verify_check_and_init_accept_reading_options(tmp_path):
    path, options = (
        save_arrays(tmp_path / "a.hdf5", make_flat_arrays([0] * 11 + [1])),
        ["--horizon", 6, "--split-episodes", 3],
    )
    assert run_cli("init", path, tmp_path / "a.yaml", *options).exit_code == 0
    assert run_cli("convert", path, tmp_path / "out", "--config", tmp_path / "a.yaml").exit_code == 0
    assert "The same: 4 episodes" in run_cli("verify", path, tmp_path / "out", *options).stdout
    assert run_cli("verify", path, tmp_path / "out", "--horizon", 4).exit_code == 1
    assert "4 episodes" in run_cli("check", path, *options, "--skip-bad").stdout


def test_verify_with_skip_bad_uses_recorded_options(tmp_path):
    path = save_arrays(tmp_path / "a.hdf5", make_flat_arrays([0] * 11 + [1]))
    assert run_cli("convert", path, tmp_path / "out", "--horizon", 6, "--skip-bad").exit_code == 0
    assert "The same: 2 episodes" in run_cli("verify", path, tmp_path / "out", "--skip-bad").stdout
