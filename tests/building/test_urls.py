"""Sources and targets on remote storage."""

import uuid

import pytest

import rlds_builders as rb
from rlds_builders.storage.paths import as_path
from tests.support.cli_runner import run_cli
from tests.support.datasets import make_random_source
from tests.support.flat_files import describe_file_contents, make_flat_arrays, save_arrays
from tests.support.formats import WRITABLE_FORMATS, get_dataset_name, get_required_options
from tests.support.round_trip_cases import NESTED_FIELDS


def list_remote_names(url):
    directory = as_path(url)
    directory.fs.invalidate_cache()
    return sorted(name.removeprefix(directory.path).strip("/") for name in directory.fs.find(directory.path))


@pytest.mark.slow
@pytest.mark.parametrize("format", WRITABLE_FORMATS)
def test_convert_writes_and_reads_each_format_at_url(format):
    source, root_url = make_random_source(NESTED_FIELDS), f"memory://{uuid.uuid4().hex}"
    target_url = f"{root_url}/{get_dataset_name(format)}"
    rb.convert(make_random_source(), target_url, format, **get_required_options(format))
    with pytest.raises(rb.UsageError, match="overwrite=True"):
        rb.convert(source, target_url, format, **get_required_options(format))
    rb.convert(source, target_url, format, overwrite=True, **get_required_options(format))
    assert rb.verify(source, target_url)
    assert not [name for name in list_remote_names(root_url) if "partial" in name]


@pytest.mark.parametrize("options", [["--workers", "2"], ["--beam", ""], ["--shuffle", "1"]])
def test_convert_round_trips_through_s3(tmp_path, s3, options):
    source_path = save_arrays(
        tmp_path / "a.hdf5", make_flat_arrays([0, 0, 1] * 4, next_observations=True), compression="gzip"
    )
    as_path(f"{s3}/a.hdf5").write_bytes(source_path.read_bytes())
    cli_result = run_cli("convert", f"{s3}/a.hdf5", f"{s3}/out/data", *options)
    assert cli_result.exit_code == 0, cli_result.output
    assert f"rb.open('{s3}/out/data/1.0.0')" in cli_result.stdout
    local_path = rb.convert(source_path, tmp_path / "data").path
    expected_names = sorted(
        f"data/1.0.0/{file.relative_to(local_path)}" for file in local_path.rglob("*") if file.is_file()
    )
    assert list_remote_names(f"{s3}/out") == expected_names
    round_trip_conversion = rb.convert(f"{s3}/out/data", tmp_path / "b.hdf5", "d4rl", workers=2)
    assert describe_file_contents(round_trip_conversion.path) == describe_file_contents(source_path)
