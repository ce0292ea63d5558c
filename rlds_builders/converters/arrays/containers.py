"""The `ArrayContainer` protocol for reading arrays by key, and its basic implementations."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from rlds_builders.converters.arrays.concatenated_arrays import ConcatenatedArrays
from rlds_builders.converters.arrays.role_mapping import ArrayMapping
from rlds_builders.converters.arrays.table_files import is_json_lines
from rlds_builders.converters.flat_arrays import Hdf5Arrays, NpzArrayFile
from rlds_builders.episodes import value_conversion
from rlds_builders.episodes.schema import Array, flatten_tree
from rlds_builders.errors import DataError, add_error_context
from rlds_builders.formats.key_options import is_ignored
from rlds_builders.option_syntax import format_options
from rlds_builders.storage import npz, zarr_arrays
from rlds_builders.storage.compressed_text import COMPRESSION_SUFFIXES
from rlds_builders.storage.file_handles import PerProcessHandle

HDF5_SUFFIXES = (".hdf5", ".h5", ".hdf")
_TEXT_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (
    *(".parquet", ".pq", ".arrow", ".feather", ".ipc"),
    *(suffix + compression for compression in ("", *COMPRESSION_SUFFIXES) for suffix in _TEXT_SUFFIXES),
)

TypesByKey = Mapping[str, tuple[tuple[int, ...], np.dtype[Any]]]


class ArrayContainer(Protocol):
    """Read access by key to the arrays of a file, a store, a table or a dict."""

    @property
    def types(self) -> TypesByKey:
        """The shape and dtype of each array, by key."""

    @property
    def ignored_keys(self) -> Sequence[str]: ...

    @property
    def pickled_keys(self) -> Sequence[str]:
        """The keys that are omitted because they store pickles, which can run code when loaded."""

    def read_rows(self, key: str, start: int, stop: int) -> Array:
        """Return rows `start` to `stop` of the array `key`. The result may share memory with the container's cache."""

    def read_value(self, key: str) -> Any: ...

    def read_attributes(self) -> dict[str, dict[str, Any]]:
        """Return the attributes by array or group key. The root group's key is "/"."""


def is_table(path: Path) -> bool:
    return path.name.lower().endswith(TABLE_SUFFIXES) or is_parquet(path) or is_json_lines(path)


def is_parquet(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def is_hdf5(path: Path) -> bool:
    return not (path.is_dir() or path.suffix.lower() == ".npz" or npz.is_zip(path) or is_table(path))


def open_container(paths: Sequence[Path], mapping: ArrayMapping) -> ArrayContainer:
    """Open `paths` as one container, without the keys in `mapping.ignore`. Several files are concatenated."""
    path, is_included = paths[0], partial(_is_included, mapping)
    if is_table(path):
        from rlds_builders.converters.arrays.tables import open_table

        return open_table(paths, is_included, mapping)
    if len(paths) > 1:
        return ConcatenatedArrays(paths, [PerProcessHandle(open_container, [file], mapping) for file in paths])
    if path.is_dir() or zarr_arrays.is_zarr(path):
        return zarr_arrays.ZarrArrays(path, is_included)
    return (Hdf5Arrays if is_hdf5(path) else NpzArrayFile)(path, mapping.ignore)


def _is_included(mapping: ArrayMapping, key: str) -> bool:
    return not is_ignored(key, mapping.ignore)


class MemoryArrays:
    """A container of arrays in memory."""

    pickled_keys: Sequence[str] = ()

    def __init__(self, arrays: Mapping[str, Any], ignore_patterns: Sequence[str] = ()) -> None:
        """Wrap the possibly nested dict `arrays` of array-likes, without the keys that match `ignore_patterns`."""
        flat_arrays = flatten_tree(arrays, tuples=set())
        self.ignored_keys = [key for key in flat_arrays if is_ignored(key, ignore_patterns)]
        self._arrays = {
            key: _as_array(key, value) for key, value in flat_arrays.items() if not is_ignored(key, ignore_patterns)
        }
        self.types = {key: (array.shape, array.dtype) for key, array in self._arrays.items()}

    def read_rows(self, key: str, start: int, stop: int) -> Array:
        return self._arrays[key][start:stop]

    def read_value(self, key: str) -> Any:
        return self._arrays[key][()]

    def read_attributes(self) -> dict[str, dict[str, Any]]:
        return {}


def _as_array(key: str, value: Any) -> Array:
    is_scalar = not isinstance(value, list | tuple) and np.ndim(value) == 0
    with add_error_context(key):
        column = value_conversion.as_column([value] if is_scalar else value)
        value_conversion.infer_field(column)  # Raises `DataError` unless the values are numbers or text.
    return column[0, ...] if is_scalar else column


class FilteredContainer:
    """A container that omits `pickled_keys`, the keys that store pickled objects."""

    def __init__(self, reopen: Callable[[], ArrayContainer], pickled_keys: Sequence[str]) -> None:
        arrays = reopen()
        self.types = {key: array_type for key, array_type in arrays.types.items() if key not in pickled_keys}
        self.ignored_keys, self.pickled_keys = arrays.ignored_keys, pickled_keys
        self.read_rows, self.read_value, self.read_attributes = (
            arrays.read_rows,
            arrays.read_value,
            arrays.read_attributes,
        )


class StepFileArrays:
    """A container in which row i of each array comes from file i, which stores one step."""

    def __init__(self, files: Sequence[Path], mapping: ArrayMapping) -> None:
        self._files, self._open_container = files, partial(open_container, mapping=mapping)
        first_container = self._open_container(files[:1])
        self._step_types, self.ignored_keys, self.pickled_keys = (
            first_container.types,
            first_container.ignored_keys,
            first_container.pickled_keys,
        )
        self.types = {key: ((len(files), *shape), dtype) for key, (shape, dtype) in first_container.types.items()}

    def read_rows(self, key: str, start: int, stop: int) -> Array:
        shape, dtype = self._step_types[key]
        column = np.empty((len(self._files[start:stop]), *shape), object if dtype.kind in "SU" else dtype)
        for row_index, file in enumerate(self._files[start:stop]):
            step_container = self._open_container([file])
            self._require_same_type(file, step_container.types, key)
            with add_error_context(file):
                column[row_index] = np.asarray(step_container.read_value(key))[()]
        return column

    def _require_same_type(self, file: Path, types: TypesByKey, key: str) -> None:
        """Raise `DataError` unless `types` has the keys of the first step file, and that file's shape and dtype for
        `key`.
        """
        first_name = self._files[0].name
        if differing_keys := sorted(types.keys() ^ self._step_types.keys()):
            raise DataError(
                f"{file}: the key {differing_keys[0]!r} is in only one of this file and {first_name}; expected "
                "the same keys in every step file. Add the key to every file, or remove it from all files."
            )
        (shape, dtype), (expected_shape, expected_dtype) = types[key], self._step_types[key]
        if shape != expected_shape or _is_different_dtype(dtype, expected_dtype):
            raise DataError(
                f"{file}: array {key!r} has dtype {dtype} and shape {shape}; expected {expected_dtype} and "
                f"{expected_shape}, as in {first_name}. To omit the array, pass "
                f"{format_options({'ignore': key})}."
            )

    def read_value(self, key: str) -> Any:
        return self.read_rows(key, 0, len(self._files))

    def read_attributes(self) -> dict[str, dict[str, Any]]:
        return {}


def _is_different_dtype(actual: np.dtype[Any], expected: np.dtype[Any]) -> bool:
    """Return whether `actual` differs from `expected`, ignoring the length of string dtypes."""
    return actual.kind != expected.kind if expected.kind in "SU" else actual != expected


ContainerFactory = Callable[[], ArrayContainer]


def get_container(arrays: ArrayContainer) -> ArrayContainer:
    """Return `arrays`. `partial(get_container, arrays)` is a picklable `ContainerFactory` for an open container."""
    return arrays


class GroupArrays:
    """One group of a container. `stored_keys` maps each group-relative key to the container's key."""

    pickled_keys: Sequence[str] = ()

    def __init__(self, reopen: ContainerFactory, stored_keys: Mapping[str, str]) -> None:
        self._reopen, self._stored_keys, self.ignored_keys = reopen, stored_keys, reopen().ignored_keys
        self.types = {key: reopen().types[stored_key] for key, stored_key in stored_keys.items()}

    def read_rows(self, key: str, start: int, stop: int) -> Array:
        return self._reopen().read_rows(self._stored_keys[key], start, stop)

    def read_value(self, key: str) -> Any:
        return self._reopen().read_value(self._stored_keys[key])

    def read_attributes(self) -> dict[str, dict[str, Any]]:
        return self._reopen().read_attributes()
