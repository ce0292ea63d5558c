"""The rate that arrays declare or that timestamps imply is the dataset's rate, and `fps` must match it."""

import h5py
import numpy as np
import pytest

import rlds_builders as rb

ARRAYS = {"obs": np.random.default_rng(0).random((6, 3)), "action": np.ones((6, 2))}


def write_episode_files(directory, rates):
    for index, rate in enumerate(rates):
        with h5py.File(directory / f"episode_{index}.hdf5", "w") as file:
            file.update(ARRAYS)
            file.attrs["fps"] = rate
    return directory


def write_flat_file(directory):
    np.savez(directory / "log.npz", **ARRAYS, episode_id=np.repeat([0, 1], 3), control_freq=30)
    return directory / "log.npz"


def write_groups(directory):
    with h5py.File(directory / "log.hdf5", "w") as file:
        file.update({f"traj_{index}/{key}": array for index in range(2) for key, array in ARRAYS.items()})
        file.attrs["frame_rate"] = np.float32(30)
    return directory / "log.hdf5"


@pytest.mark.parametrize(
    "write_source", [lambda path: write_episode_files(path, [30, 30]), write_flat_file, write_groups]
)
def test_open_rejects_fps_that_contradicts_declared_rate(tmp_path, write_source):
    path = write_source(tmp_path)
    assert rb.open(path).schema.fps == 30
    with pytest.raises(rb.UsageError, match="fps is 20, but the dataset has 30"):
        rb.open(path, fps=20)


def test_open_rejects_fps_that_contradicts_timestamps(tmp_path):
    np.savez(tmp_path / "episode_0.npz", **ARRAYS, timestamp=np.arange(6) / 30)
    with pytest.raises(rb.UsageError, match="timestamp shows 30"):
        rb.open(tmp_path, fps=20)


@pytest.mark.parametrize("rates", [[30, 50], [0, 0], ["high", "high"], [True, True], [np.nan, np.nan]])
def test_open_has_no_rate_unless_all_episodes_declare_same_positive_number(tmp_path, rates):
    assert rb.open(write_episode_files(tmp_path, rates)).schema.fps is None


RATE_CHANGES = [({"every": 2, "combine": "keep"}, 15), ({"fps": 12.5, "correct_fps": True}, 12.5)]


@pytest.mark.parametrize(("options", "expected"), [*RATE_CHANGES, ({}, 30)])
def test_hdf5_sink_writes_the_rate_in_each_episode(tmp_path, options, expected):
    (tmp_path / "source").mkdir()
    source_path = write_episode_files(tmp_path / "source", [30, 30])
    conversion = rb.convert(source_path, tmp_path / "output", "hdf5", workers=1, **options)
    with h5py.File(conversion.path / "episode_1.hdf5") as file:
        assert file.attrs["fps"] == expected
    assert rb.open(conversion.path).schema.fps == rb.open(conversion.path, restore=False).schema.fps == expected
    assert rb.verify(source_path, conversion.path, workers=1, **options if "every" in options else {})


@pytest.mark.parametrize(("options", "expected"), RATE_CHANGES)
def test_convert_regenerates_the_rate_in_the_metadata(tmp_path, options, expected):
    conversion = rb.convert(write_groups(tmp_path), tmp_path / "output.hdf5", "robomimic", workers=1, **options)
    with h5py.File(conversion.path) as file:
        assert file.attrs["frame_rate"] == rb.open(conversion.path).metadata["attributes"]["frame_rate"] == expected
