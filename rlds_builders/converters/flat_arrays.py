"""Access to the named arrays of an HDF5 or .npz file by row range."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import find_consecutive_ranges
from rlds_builders.episodes.schema import Array, Field
from rlds_builders.errors import DataError, add_error_context, translate_parse_errors
from rlds_builders.formats.export_manifest import MANIFEST_KEY
from rlds_builders.formats.key_options import is_ignored
from rlds_builders.option_syntax import format_options
from rlds_builders.storage import hdf5, npz, row_groups
from rlds_builders.storage.hdf5_rows import Hdf5RowReader

_ID_SAMPLE_BYTES = 64 << 10


class Hdf5Arrays:
    """The arrays of the HDF5 file at `path`, except the arrays whose keys match `ignore`."""

    pickled_keys: Sequence[str] = ()

    def __init__(self, path: Path, ignore: Sequence[str] = ()) -> None:
        self._file = hdf5.open_file(path)
        with add_error_context(path), translate_parse_errors():
            all_members = dict(hdf5.walk_group(self._file, partial(is_ignored, patterns=ignore)))
            self._members = {key: member for key, member in all_members.items() if member is not None}
            self.datasets = datasets = {
                key: member for key, member in all_members.items() if isinstance(member, h5py.Dataset)
            }
            self.types = {key: (dataset.shape or (), dataset.dtype) for key, dataset in datasets.items()}
            self.manifest = hdf5.read_attributes(self._file).get(MANIFEST_KEY)
        self.order = list(self._members)
        self.ignored_keys = [key for key, member in all_members.items() if member is None]
        self._row_readers: dict[str, Hdf5RowReader] = {}

    def read_rows(self, key: str, start: int, stop: int) -> Array:
        if key not in self._row_readers:
            with translate_parse_errors():
                self._row_readers[key] = Hdf5RowReader(self._members[key])
        return self._row_readers[key][start:stop]

    def read_value(self, key: str) -> Any:
        with translate_parse_errors():
            return hdf5.read_value(self._members[key])

    def read_attributes(self) -> dict[str, dict[str, Any]]:
        """Return the HDF5 attributes by member key. The root group's key is "/"."""
        with translate_parse_errors():
            attributes_by_key = {
                key: hdf5.read_attributes(member) for key, member in {"/": self._file, **self._members}.items()
            }
        attributes_by_key["/"].pop(MANIFEST_KEY, None)
        return {key: attributes for key, attributes in attributes_by_key.items() if attributes}

    def close(self) -> None:
        self._file.close()


class NpzArrayFile(npz.NpzArrays):
    """The arrays of an .npz file. Its export manifest, if any, is in `manifest` and not among the arrays."""

    def __init__(self, path: Path, ignore: Sequence[str]) -> None:
        super().__init__(path, lambda key: not is_ignored(key, ignore))
        self.manifest = self.read_value(MANIFEST_KEY).tobytes() if self.types.pop(MANIFEST_KEY, None) else None
        self.order = list(self.types)


ArrayFile = Hdf5Arrays | NpzArrayFile


def open_arrays(path: Path, ignore: Sequence[str] = ()) -> ArrayFile:
    arrays = (NpzArrayFile if npz.is_zip(path) else Hdf5Arrays)(path, ignore)
    with add_error_context(path):
        reject_pickled_arrays(arrays.pickled_keys)
    return arrays


def reject_pickled_arrays(keys: Iterable[str]) -> None:
    """Raise `DataError` if `keys`, the arrays that contain pickled objects, is not empty."""
    for key in keys:
        raise DataError(
            f"{key}: expected plain values, found pickled objects, which are never loaded. To skip that array, "
            f"pass {format_options({'ignore': key})}."
        )


def read_row_spans(arrays: ArrayFile, key: str, spans: Iterable[Sequence[int]]) -> Array:
    return row_groups.concatenate_slices([arrays.read_rows(key, start, stop) for start, stop in spans])


def list_row_spans(offsets: Array, indices: Array) -> list[tuple[int, int]]:
    """Return the row ranges of the episodes at `indices`.

    `offsets` contains the first row of each episode, followed by the total row count.
    """
    return [(int(offsets[start]), int(offsets[stop])) for start, stop in find_consecutive_ranges(indices)]


def copy_column_if_view(column: Array) -> Array:
    """Copy `column` if it is a view, so that writing to an episode cannot modify a cached HDF5 chunk."""
    return column if column.flags.owndata else column.copy()


def split_episodes_at_horizon(row_counts: Array, horizon: int) -> Array:
    """Return the row counts that result from splitting each episode in `row_counts` after every `horizon` rows."""
    segment_counts = -(-row_counts // horizon)
    return np.minimum(
        horizon, np.repeat(row_counts, segment_counts) - horizon * columns.compute_step_indices(segment_counts)
    )


def compute_content_id(arrays: ArrayFile, seed: bytes, fields: Mapping[str, Field]) -> str:
    """Return a hash of `seed` and the first rows of the arrays in `fields`, as an ID independent of the file name."""
    digest = hashlib.sha256(seed)
    for key, field in fields.items():
        if field.is_dense:
            digest.update(arrays.read_rows(key, 0, _ID_SAMPLE_BYTES // max(1, field.row_bytes)).tobytes())
    return digest.hexdigest()[:12]


def list_top_level_keys(path: Path) -> set[str]:
    return npz.list_array_keys(path) if npz.is_zip(path) else hdf5.list_root_keys(path)


def read_manifest(path: Path) -> str | bytes | None:
    """Return the export manifest of the HDF5 or .npz file at `path`, or None if it has none."""
    if npz.is_zip(path):
        return NpzArrayFile(path, ()).manifest if MANIFEST_KEY in npz.list_array_keys(path) else None
    with hdf5.open_file(path) as file, add_error_context(path), translate_parse_errors():
        return hdf5.read_attributes(file).get(MANIFEST_KEY) if MANIFEST_KEY in file.attrs else None
