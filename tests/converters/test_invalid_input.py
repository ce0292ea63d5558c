"""Corrupt files and invalid options, in every format that they apply to."""

import subprocess
import sys

import h5py
import numpy as np
import pytest

import rlds_builders as rb
from tests.support.cli_runner import COMMAND, build_subprocess_env, run_cli, run_python
from tests.support.corruption import assert_bounded_memory
from tests.support.flat_files import make_flat_arrays, save_arrays
from tests.support.hdf5_formats import HDF5_FORMATS, open_writable_hdf5, write_hdf5

parametrize_hdf5_formats = pytest.mark.parametrize("format", HDF5_FORMATS)
FLAG_KEYS = {"d4rl": "terminals", "kabuki": "is_terminal", "minari": "terminations"}


def convert_and_open_dataset(path, directory, **options):
    return rb.open(rb.convert(path, directory / "out", overwrite=True, **options))


@parametrize_hdf5_formats
def test_convert_reports_row_of_nan_flag(tmp_path, format):
    path, key = write_hdf5(tmp_path, format), FLAG_KEYS.get(format, "dones")
    with open_writable_hdf5(path, format) as (_, episode):
        row_count = len(episode[key])
        del episode[key]
        episode[key] = np.where(np.arange(row_count) == 2, np.nan, 0)
    with pytest.raises(rb.DataError, match=f"{key}: expected 0 or 1 in row 2, found NaN"):
        convert_and_open_dataset(path, tmp_path)


def zero_heap_objects(file, marker):
    """Overwrite `file` with zeros from the header of the object that contains `marker` to the end of its heap."""
    file_bytes = bytearray(file.read_bytes())
    start_offset = file_bytes.index(marker) - 16
    heap_offset = file_bytes.rindex(b"GCOL", 0, start_offset)
    stop_offset = heap_offset + int.from_bytes(file_bytes[heap_offset + 8 : heap_offset + 16], "little")
    file_bytes[start_offset:stop_offset] = bytes(stop_offset - start_offset)
    file.write_bytes(file_bytes)


def test_open_reports_zeroed_hdf5_heap_without_hanging(tmp_path):
    paths = []
    for format in HDF5_FORMATS:
        for location in ("file", "attribute", "steps", "scalar"):
            paths.append(path := write_hdf5(tmp_path / f"{format}-{location}", format))
            with open_writable_hdf5(path, format) as (file, episode):
                if location in ("file", "attribute"):
                    (file if location == "file" else episode).attrs["note"] = "marker"
                elif location == "steps":
                    episode["infos/note"] = ["marker"] * len(episode.get("actions") or episode["action"])
                else:
                    file["note"] = "marker"
                hdf5_path = tmp_path / file.filename
            zero_heap_objects(hdf5_path, b"marker")
    script = """
import faulthandler, sys, rlds_builders as rb
faulthandler.dump_traceback_later(100, exit=True)
for path in sys.argv[1:]:
    try:
        list(rb.open(path))
    except rb.DataError as error:
        print(str(error).splitlines()[0])
"""
    errors = run_python(script, *paths).splitlines()
    assert len(errors) == len(paths)
    for path, error in zip(paths, errors, strict=True):
        assert str(path) in error
        assert "the file is corrupt: its strings" in error


@pytest.mark.parametrize("sizes", [(8, 8), (4, 4)])
def test_open_reads_valid_hdf5_heaps_of_any_size(tmp_path, sizes):
    properties = h5py.h5p.create(h5py.h5p.FILE_CREATE)
    properties.set_sizes(*sizes)
    properties.set_userblock(512)
    texts = ["x" * 3**power for power in range(12)]
    with h5py.File(h5py.h5f.create(bytes(tmp_path / "a.hdf5"), fcpl=properties)) as file:
        file.update(make_flat_arrays([0] * 12, infos__text=texts))
        file.attrs["note"] = "replaced"
        file.attrs["note"] = "kept"
    dataset = rb.open(tmp_path / "a.hdf5")
    assert dataset[0].steps["infos"]["text"].tolist() == texts
    assert dataset.metadata["attributes"] == {"note": "kept"}


def test_open_reads_unflushed_hdf5_file_of_same_process(tmp_path):
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file.update(make_flat_arrays([0, 1]))
        file.flush()
        file.attrs["note"] = "late"
        assert rb.open(tmp_path / "a.hdf5").metadata["attributes"] == {"note": "late"}


def test_open_hdf5_file_does_not_crash_interpreter_exit(tmp_path):
    script = (
        "import ctypes, sys, rlds_builders as rb; ctypes.pythonapi.Py_IncRef(ctypes.py_object(rb.open(sys.argv[1])))"
    )
    run_python(script, save_arrays(tmp_path / "a.hdf5", make_flat_arrays([0, 1], note="text")))


@pytest.mark.slow
@pytest.mark.parametrize("save_options", [{}, {"compressed": True}])
def test_open_never_drops_array_of_npz_with_corrupt_directory(tmp_path, save_options):
    path = save_arrays(tmp_path / "a.npz", make_flat_arrays([0] * 6, [0, 1] * 3), **save_options)
    original_bytes, error_count = path.read_bytes(), 0
    for offset in range(original_bytes.index(b"PK\x01\x02"), len(original_bytes)):
        for replacement in (bytes(8), b"\x7f"):
            path.write_bytes(
                (original_bytes[:offset] + replacement + original_bytes[offset + len(replacement) :])[
                    : len(original_bytes)
                ]
            )
            try:
                assert [len(episode) for episode in rb.open(path, format="d4rl")] == [2, 2, 2]
            except rb.DataError as error:
                error_count += "corrupt" in str(error)
    assert error_count


@pytest.mark.parametrize(
    ("format", "location"),
    [
        *((format, "file") for format in HDF5_FORMATS),
        *((format, "episode") for format in ("hdf5", "robomimic", "minari")),
    ],
)
def test_open_rejects_large_metadata_array_without_reading_it(tmp_path, format, location):
    path = write_hdf5(tmp_path, format)
    with open_writable_hdf5(path, format) as (file, episode):
        (file if location == "file" else episode).create_dataset(
            "model/weights", (25_000_000,), "f4", compression="gzip"
        )
    with assert_bounded_memory():
        with pytest.raises(rb.DataError, match=r"found 100 MB.*ignore='model/weights'"):
            list(rb.open(path))
        assert len(list(rb.open(path, ignore="model/weights"))) == 2
    assert rb.verify(path, convert_and_open_dataset(path, tmp_path, ignore="model"))


def test_open_rejects_large_metadata_array_in_npz(tmp_path):
    path = save_arrays(
        tmp_path / "a.npz", make_flat_arrays([0, 1], weights=np.zeros((9000, 9000), np.uint8, "F")), compressed=True
    )
    with assert_bounded_memory():
        with pytest.raises(rb.DataError, match="ignore='weights'"):
            rb.open(path)
        assert rb.open(path, ignore="weights").metadata == {}


@pytest.mark.parametrize("format", ["rlds", "d4rl", "robomimic", "rlds-hdf5", "minari"])
def test_open_export_ignores_metadata_limit(tmp_path, monkeypatch, format):
    path = save_arrays(tmp_path / "a.hdf5", make_flat_arrays([0, 1, 1], first=np.ones(99_000), second=np.ones(99_000)))
    export = rb.convert(rb.open(path)[:1], tmp_path / ("data-v0" if format == "minari" else "data"), format)
    monkeypatch.setenv("RLDS_BUILDERS_MAX_METADATA_MB", "1")
    with pytest.raises(rb.DataError, match="at most 1 MB"):
        rb.open(path)
    assert rb.open(export).metadata["second"].sum() == 99_000


@parametrize_hdf5_formats
def test_convert_reports_or_ignores_non_utf8_name(tmp_path, format):
    path = write_hdf5(tmp_path, format)
    with open_writable_hdf5(path, format) as (_, episode):
        episode.require_group("infos")[b"caf\xe9"] = np.zeros(len(episode.get("actions") or episode["action"]))
    with pytest.raises(rb.DataError, match=r"UTF-8, found b'infos/caf\\xe9'.*ignore='infos/caf\?'"):
        convert_and_open_dataset(path, tmp_path)
    assert len(convert_and_open_dataset(path, tmp_path, ignore="infos/caf?")) == 2


@parametrize_hdf5_formats
def test_convert_rejects_mistyped_ignore_pattern(tmp_path, format):
    path = write_hdf5(tmp_path, format)
    with open_writable_hdf5(path, format) as (_, episode):
        episode["operator"] = "private"
    cli_result = run_cli("convert", path, tmp_path / "out", "-o", "ignore=operater")
    assert cli_result.exit_code == 2
    assert "ignore=operater matches no key. Did you mean operator?" in cli_result.stderr
    dataset = convert_and_open_dataset(path, tmp_path, ignore="operator")
    assert "operator" not in repr([dataset.metadata, dataset.schema])


@pytest.mark.parametrize("format", ["hdf5", "robomimic"])
def test_open_rejects_mistyped_constants_pattern(tmp_path, format):
    with pytest.raises(rb.UsageError, match=r"constants=done matches no key\. Did you mean dones"):
        rb.open(write_hdf5(tmp_path, format), constants="done")


def test_open_and_convert_coerce_options_to_annotated_types(tmp_path):
    path = save_arrays(tmp_path / "a.hdf5", make_flat_arrays([0] * 6))
    assert len(rb.open(path, horizon="2")) == len(rb.open(path, horizon=np.int64(2))) == 3
    assert len(rb.open(path, split_episodes="3")) == 2
    with h5py.File(rb.convert(path, tmp_path / "b.hdf5", "d4rl", compress="false")) as file:
        assert file["actions"].compression is None


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("horizon=true", "an integer"),
        ("horizon=2.5", "an integer"),
        ("boundaries=[flags]", "a string"),
        ("ignore={a: b}", "a string or a list of strings"),
        ("split_episodes=many", "an integer"),
        ("compress=gzip", "true or false"),
    ],
)
def test_convert_reports_option_of_wrong_type(tmp_path, option, expected):
    cli_result = run_cli(
        "convert",
        save_arrays(tmp_path / "a.hdf5", make_flat_arrays([0, 1])),
        tmp_path / "b.hdf5",
        "--to",
        "d4rl",
        "-o",
        option,
    )
    assert cli_result.exit_code == 2
    assert f"{option.partition('=')[0]} must be {expected}, not" in cli_result.stderr


def test_inspect_reports_open_swmr_file_as_in_use(tmp_path):
    with h5py.File(tmp_path / "a.hdf5", "w", libver="latest") as file:
        file.update(make_flat_arrays([0, 1]))
        file.swmr_mode = True
        process_result = subprocess.run(
            [*COMMAND, "inspect", file.filename], capture_output=True, text=True, env=build_subprocess_env()
        )
    assert "another program is writing this file" in process_result.stderr


def test_convert_reports_cause_if_all_episodes_are_skipped(tmp_path):
    path = save_arrays(tmp_path / "a.hdf5", make_flat_arrays([0, 1] * 50), compression="gzip")
    directory = rb.convert(path, tmp_path / "data").path
    with h5py.File(path, "r+") as file:
        file["observations"].id.write_direct_chunk((0, 0), b"no deflate")
    assert "observations: rows 0 to" in run_cli("convert", path, tmp_path / "out", "--skip-bad").stderr
    for shard_path in directory.glob("*.tfrecord-*[0-9]"):
        shard_path.write_bytes(b"")
    assert "tfrecord-00000" in run_cli("convert", directory, tmp_path / "out", "--skip-bad").stderr


@pytest.mark.slow
@pytest.mark.parametrize("format", ["d4rl", "rlds-hdf5", "robomimic", "minari", "minari-arrow"])
def test_convert_call_count_is_linear_in_key_count(tmp_path, format):
    def count_calls(key_count):
        arrays = make_flat_arrays([0, 1, 0, 1], **{f"infos/{index}": np.zeros(4) for index in range(key_count)})
        path, call_count = save_arrays(tmp_path / f"{key_count}.hdf5", arrays), 0

        def record_call(*_):
            nonlocal call_count
            call_count += 1

        sys.setprofile(record_call)
        try:
            list(rb.open(rb.convert(path, tmp_path / f"keys_{key_count}-v0", format)))
        finally:
            sys.setprofile(None)
        return call_count

    count_calls(1)  # Exclude imports from the measurement.
    assert count_calls(400) < 4.4 * count_calls(100)
