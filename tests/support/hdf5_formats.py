"""Third-party files of each HDF5-based format, with two episodes of four actions."""

import json
from contextlib import contextmanager

import h5py
import numpy as np

from tests.support.demos import prefix_keys, write_tree
from tests.support.flat_files import make_flat_arrays

# By format, the group that contains the first episode's arrays.
HDF5_FORMATS = {"d4rl": "/", "kabuki": "/", "hdf5": "traj_0", "robomimic": "data/demo_0", "minari": "episode_0"}


def write_hdf5(directory, format):
    """Write a dataset of `format` in `directory`, and return its path."""
    path, is_last = directory / "data.hdf5", np.arange(4) == 3
    episode_arrays = {"actions": np.ones((4, 2)), "rewards": np.ones(4)}
    if format == "d4rl":
        tree = make_flat_arrays([*is_last, *is_last])
    elif format == "kabuki":
        is_end = np.tile(is_last, 2)
        tree = {"observation": np.ones((8, 3)), "action": np.ones((8, 2)), "reward": np.ones(8)}
        tree |= {"is_first": np.roll(is_end, 1), "is_last": is_end, "is_terminal": is_end}
    else:
        if format == "minari":
            path = directory / "data/main_data.hdf5"
            episode_arrays |= {"observations": np.ones((5, 3)), "terminations": is_last, "truncations": is_last & False}
        else:
            episode_arrays |= {"obs/state": np.ones((4, 3)), "dones": is_last}
        group_path = HDF5_FORMATS[format]
        tree = prefix_keys(group_path, episode_arrays) | prefix_keys(group_path.replace("0", "1"), episode_arrays)
    write_tree(path, tree)
    if format == "minari":
        (path.parent / "metadata.json").write_text(json.dumps({"total_episodes": 2, "data_format": "hdf5"}))
    return directory if format == "minari" else path


@contextmanager
def open_writable_hdf5(path, format):
    """Yield the writable HDF5 file of the dataset at `path`, and the group of its first episode."""
    with h5py.File(path / "data/main_data.hdf5" if path.is_dir() else path, "r+") as file:
        yield file, file[HDF5_FORMATS[format]]
