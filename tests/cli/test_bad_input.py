"""Invalid input produces a short message and an exit status, and changes neither the source nor an existing output."""

import resource
import subprocess

import h5py
import numpy as np
import pytest

import rlds_builders as rb
from tests.support.cli_runner import COMMAND, build_subprocess_env, run_cli
from tests.support.flat_files import make_flat_arrays, save_arrays

VALID_ARRAYS = make_flat_arrays([0, 1, 0, 1] * 50, next_observations=True)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])


def flip_bit(path, offset):
    file_bytes = bytearray(path.read_bytes())
    file_bytes[offset] ^= 1
    path.write_bytes(file_bytes)


def write_corrupt_chunk(path):
    with h5py.File(save_arrays(path, VALID_ARRAYS, compression="gzip")) as file:
        offset = file["observations"].id.get_chunk_info(0).byte_offset
    flip_bit(path, offset + 20)


def write_external_link(path):
    with h5py.File(save_arrays(path, VALID_ARRAYS), "r+") as file:
        file["infos/secret"] = h5py.ExternalLink("other.hdf5", "/data")


def read_directory_contents(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


BAD_FILE_WRITERS = {
    "not HDF5": lambda path: path.write_text("observations,actions\n1,2\n"),
    "is truncated": lambda path: truncate_file(save_arrays(path, VALID_ARRAYS)),
    "Git LFS pointer": lambda path: path.write_bytes(LFS_POINTER),
    "web page": lambda path: path.write_text("<!DOCTYPE html><title>404</title>"),
    "is empty": lambda path: path.touch(),
    "rewards: expected 200 rows, as in actions, found 3": lambda path: save_arrays(
        path, VALID_ARRAYS | {"rewards": np.ones(3)}
    ),
    "infos/qpos: expected 200 rows": lambda path: save_arrays(path, VALID_ARRAYS | {"infos/qpos": np.ones(201)}),
    "no rows": lambda path: save_arrays(path, make_flat_arrays([])),
    "observations: rows 0 to 200 are corrupt": write_corrupt_chunk,
    "external or dangling link": write_external_link,
}


@pytest.mark.parametrize("cause", BAD_FILE_WRITERS)
def test_convert_reports_bad_file_with_cause(tmp_path, cause):
    rb.convert(save_arrays(tmp_path / "good.hdf5", make_flat_arrays([0, 1])), tmp_path / "data")
    BAD_FILE_WRITERS[cause](tmp_path / "bad.hdf5")
    expected_contents = read_directory_contents(tmp_path)
    for target in ("data", "new/data"):
        cli_result = run_cli("convert", tmp_path / "bad.hdf5", tmp_path / target, "--overwrite")
        assert cli_result.exit_code == 1
        assert "bad.hdf5" in cli_result.stderr
        assert cause in cli_result.stderr
        assert read_directory_contents(tmp_path) == expected_contents


def test_convert_rejects_pickled_arrays(tmp_path):
    path = save_arrays(tmp_path / "a.npz", VALID_ARRAYS | {"infos": np.array([{}] * 200)})
    assert "infos: expected plain values, found pickled objects" in run_cli("convert", path, tmp_path / "data").stderr


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["missing.hdf5", "new"], "no such file"),
        (["a.hdf5", "data"], "--overwrite"),
        (["a.hdf5", "Hopper-v2"], "Try hopper_v2"),
        (["a.hdf5", "new", "--to", "csv"], "The formats are: rlds, "),
        (["a.hdf5", "new", "--boundaries", "never"], "boundaries must be one of "),
        (["a.hdf5", "new", "--last-step", "real"], "has no option last_step"),
        (["a.hdf5", "a.hdf5", "--to", "d4rl", "--overwrite"], "contains the source"),
        (["data", "data", "--overwrite"], "contains the source"),
        (["a.hdf5", "photos", "--to", "d4rl", "--overwrite"], "not part of a dataset in this format"),
    ],
)
def test_convert_exits_2_on_usage_error(tmp_path, monkeypatch, arguments, expected_message):
    monkeypatch.chdir(tmp_path)
    rb.convert(save_arrays(tmp_path / "a.hdf5", make_flat_arrays([0, 1])), "data")
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/cat.jpg").touch()
    expected_contents = read_directory_contents(tmp_path)
    cli_result = run_cli("convert", *arguments)
    assert (cli_result.exit_code, read_directory_contents(tmp_path)) == (2, expected_contents)
    assert expected_message in cli_result.stderr


@pytest.mark.parametrize(
    ("corrupt_shard", "cause"),
    [
        (lambda shard: shard.unlink(), "shard is missing"),
        (truncate_file, "is truncated"),
        (lambda shard: shard.write_bytes(LFS_POINTER), "Git LFS pointer"),
        (lambda shard: flip_bit(shard, 40), "fails its checksum"),
    ],
)
def test_convert_reports_or_skips_bad_shard(tmp_path, corrupt_shard, cause):
    directory = rb.convert(save_arrays(tmp_path / "a.hdf5", make_flat_arrays([1, 1, 1])), tmp_path / "data").path
    corrupt_shard(directory / "data-train.tfrecord-00001")
    cli_result = run_cli("convert", directory, tmp_path / "b.hdf5", "--to", "d4rl")
    assert cli_result.exit_code == 1
    assert "data-train.tfrecord-00001" in cli_result.stderr
    assert cause in cli_result.stderr
    assert "3 found, 2 written, 1 skipped" in run_cli("convert", directory, tmp_path / "rest", "--skip-bad").stdout
    assert [episode["episode_index"] for episode in rb.open(tmp_path / "rest")] == [0, 2]


def test_convert_reports_or_skips_one_truncated_file_of_three(tmp_path):
    (tmp_path / "files").mkdir()
    files = [save_arrays(tmp_path / f"files/{index}.hdf5", make_flat_arrays([0] * index + [1])) for index in (1, 2, 10)]
    truncate_file(files[0])
    cli_result = run_cli("convert", tmp_path / "files", tmp_path / "data")
    assert cli_result.exit_code == 1
    assert "1.hdf5: the file is truncated" in cli_result.stderr
    assert (
        "3 found, 2 written, 1 skipped"
        in run_cli("convert", tmp_path / "files", tmp_path / "data", "--skip-bad").stdout
    )
    assert [len(episode) for episode in rb.open(tmp_path / "data")] == [4, 12]


@pytest.mark.slow
@pytest.mark.parametrize(("format", "target"), [("rlds", "data"), ("d4rl", "data.hdf5")])
def test_convert_preserves_existing_output_on_full_disk(tmp_path, format, target):
    existing_conversion = rb.convert(
        save_arrays(tmp_path / "small.hdf5", make_flat_arrays([0, 1])), tmp_path / target, format
    )
    large_path = save_arrays(tmp_path / "large.hdf5", make_flat_arrays([0] * 50_000))
    process = subprocess.run(
        [*COMMAND, "convert", large_path, tmp_path / target, "--to", format, "--overwrite"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
        capture_output=True,
        text=True,
        env=build_subprocess_env(),
    )
    assert process.returncode == 1
    assert "disk is full" in process.stderr
    assert "Traceback" not in process.stderr
    assert rb.verify(tmp_path / "small.hdf5", existing_conversion)
