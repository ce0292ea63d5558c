"""Small D4RL files, and readers for them that are independent of the package."""

import h5py
import numpy as np


def make_flat_arrays(terminals, timeouts=None, next_observations=False, **extra_arrays):
    """Return D4RL arrays in which row r has observation r, action r + 100 and reward r + 200.

    A final observation is r + 0.5. In the keys of `extra_arrays`, `__` stands for `/`.
    """
    row_indices = np.arange(len(terminals), dtype=np.float32)
    arrays = {
        "observations": row_indices[:, None] * [1, -1],
        "actions": row_indices[:, None] + 100,
        "rewards": row_indices + 200,
    }
    arrays["terminals"] = is_end = np.array(terminals, bool)
    if timeouts is not None:
        arrays["timeouts"] = np.array(timeouts, bool)
        is_end = is_end | arrays["timeouts"]
    if next_observations:
        arrays["next_observations"] = np.where(is_end, row_indices + 0.5, row_indices + 1)[:, None] * [1, -1]
    return arrays | {key.replace("__", "/"): value for key, value in extra_arrays.items()}


def save_arrays(path, arrays, **options):
    if path.suffix == ".npz":
        (np.savez_compressed if options else np.savez)(path, **arrays)
        return path
    with h5py.File(path, "w") as file:
        for key, value in arrays.items():
            file.create_dataset(key, data=value, **(options if np.ndim(value) else {}))
    return path


def describe_file_contents(path):
    """Return every key of the file at `path`, in file order, with its shape, dtype, bytes and attributes."""
    if path.suffix == ".npz":
        with np.load(path) as file:
            return [(key, file[key].shape, file[key].dtype, file[key].tobytes()) for key in file]
    entries = []

    def visit_member(member):
        attributes = {name: repr(value) for name, value in member.attrs.items()}
        if isinstance(member, h5py.Group):
            entries.append((member.name, attributes))
            for child in member.values():
                visit_member(child)
        else:
            array = member[...]
            array_contents = array.tolist() if array.dtype == object else array.tobytes()
            entries.append((member.name, member.shape, member.dtype, member.dtype.metadata, array_contents, attributes))

    with h5py.File(path) as file:
        visit_member(file)
    return entries


def load_arrays(path):
    with h5py.File(path) as file:
        keys = []
        file.visit(keys.append)
        return {key: file[key][()] for key in keys if isinstance(file[key], h5py.Dataset)}
