"""An episode's number does not depend on `skip_bad`."""

import h5py
import numpy as np
import pytest

import rlds_builders as rb


def make_rows(value, row_count=4):
    observations = np.random.default_rng(value).random((row_count, 3), np.float32)
    return {"obs": observations, "actions": np.full((row_count, 2), value + 1, np.float32)}


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        for key, array in arrays.items():
            file[key] = array


def write_episode_files(directory):
    for episode_number in range(4):
        write_hdf5(directory / f"episode_{episode_number}.hdf5", make_rows(episode_number))
    (directory / "episode_1.hdf5").write_bytes(b"corrupt")
    return {}


def write_groups(directory, prefix="traj"):
    for file_index, episode_numbers in enumerate([(0, 1), (2, 3)]):
        arrays = {
            f"{prefix}_{episode_number}/{key}": array
            for episode_number in episode_numbers
            for key, array in make_rows(episode_number).items()
        }
        if 1 in episode_numbers:
            arrays[f"{prefix}_1/obs"] = np.zeros((9, 3), np.float32)
        write_hdf5(directory / f"part_{file_index}.hdf5", arrays)
    return {}


def write_robomimic_files(directory):
    for name, episode_numbers in {"a": [0], "c": [2, 3]}.items():
        arrays = {
            f"data/demo_{episode_number}/{key}": array
            for episode_number in episode_numbers
            for key, array in make_rows(episode_number).items()
        }
        write_hdf5(directory / f"{name}.hdf5", arrays)
    (directory / "b.hdf5").write_bytes(b"corrupt")
    return {}


def write_flat_files(directory):
    for name, episode_numbers in {"a": [0], "c": [2, 3]}.items():
        arrays = {
            key: np.concatenate([make_rows(episode_number)[key] for episode_number in episode_numbers])
            for key in ("obs", "actions")
        }
        np.savez(directory / f"{name}.npz", **arrays, episode_id=np.repeat(episode_numbers, 4))
    (directory / "b.npz").write_bytes(b"corrupt")
    return {"episode_id": "episode_id"}


def write_step_files(directory):
    for episode_number in range(4):
        (episode_directory := directory / f"run_{episode_number}").mkdir()
        for step_index in range(3):
            np.savez(
                episode_directory / f"{step_index}.npz",
                **{key: rows[step_index] for key, rows in make_rows(episode_number).items()},
            )
    (directory / "run_1" / "0.npz").write_bytes(b"corrupt")
    return {"episodes": "step_files"}


@pytest.mark.parametrize(
    "write_source",
    [
        write_episode_files,
        write_groups,
        pytest.param(lambda directory: write_groups(directory, "data/demo"), id="robomimic_demos"),
        write_robomimic_files,
        write_flat_files,
        write_step_files,
    ],
)
def test_open_reserves_episode_number_of_skipped_episode(tmp_path, write_source):
    dataset = rb.open(tmp_path, skip_bad=True, **write_source(tmp_path))
    episodes = dataset.source.info.episodes
    assert (episodes.numbers.tolist(), episodes.skipped_numbers) == ([0, 2, 3], (1,))
    filtered_dataset = rb.configured(dataset, exclude=[2])
    assert [episode.steps["action"][0, 0] - 1 for episode in filtered_dataset] == [0, 3]
