"""Datasets at the root of a Hub repository, where LeRobot stores them."""

import pytest

import rlds_builders as rb
from rlds_builders.sharing.listing import list_datasets
from tests.support.cli_runner import run_cli
from tests.support.datasets import make_counter_source
from tests.support.hub import read_files
from tests.support.lerobot import write_lerobot


@pytest.mark.parametrize("revision", ["", "/", "@stable", "@new%2Fdata", "@refs/pr/1"])
def test_commands_read_repository_root(hub, tmp_path, revision):
    write_lerobot(source_path := tmp_path / "original", "v3.0")
    files = read_files(source_path)
    if revision.startswith("@"):
        hub.branches[revision[1:].replace("%2F", "/")] = files
    else:
        hub.files |= files
    url = hub.url + revision
    assert rb.verify(source_path, url)
    assert "3 (train 2, test 1)" in run_cli("inspect", url).stdout
    assert [entry.format for entry in list_datasets(url)] == ["lerobot"]
    assert read_files(rb.pull(url, tmp_path / "pulled").path) == files
    assert rb.verify(source_path, rb.convert(url, tmp_path / "converted", workers=1))


@pytest.mark.parametrize("revision", ["", "@draft"])
@pytest.mark.parametrize("format", ["rlds", "lerobot", "envlogger"])
def test_convert_writes_repository_root(hub, format, revision):
    hub.branches["draft"] = {}
    options = {"fps": 10} if format == "lerobot" else {}
    rb.convert(make_counter_source(), hub.url + revision, format, workers=1, **options)
    assert rb.verify(make_counter_source(), hub.url + revision)
    assert (list(hub.files) == [".gitattributes"]) == bool(revision)
    assert not any("@" in name for name in hub.branches["draft"])


def test_convert_rejects_single_file_as_repository_root(hub):
    with pytest.raises(rb.UsageError, match="Add the file's name"):
        rb.convert(make_counter_source(), hub.url, "d4rl")
    assert not hub.commits


def test_open_reads_single_file_in_repository_root(hub, local_directory):
    rb.push(local_directory / "count.hdf5", hub.url)
    assert rb.verify(local_directory / "count.hdf5", f"{hub.url}/count.hdf5")


@pytest.mark.parametrize("command", ["inspect", "list"])
def test_commands_reject_url_without_repository(hub, command):
    assert "expected the URL of a repository" in run_cli(command, "hf://datasets/team").stderr
    assert "no such file" in run_cli(command, f"{hub.url}@missing").stderr
