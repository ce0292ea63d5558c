"""The location of a demo in its file, and the interface for reading its tree of arrays."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import h5py
import numpy as np

from rlds_builders.episodes import columns, value_conversion
from rlds_builders.episodes.schema import Array
from rlds_builders.errors import translate_parse_errors
from rlds_builders.formats.key_options import is_ignored
from rlds_builders.storage import hdf5
from rlds_builders.storage.hdf5_groups import GroupContents, from_vlen_bytes, read_group
from rlds_builders.storage.hdf5_rows import Hdf5RowReader

ROOT_GROUP = "/"


@dataclass(frozen=True)
class DemoLocation:
    """The file and group that store a demo, and its episode id."""

    file: Path
    group: str
    id: str

    def __str__(self) -> str:
        return str(self.file) if self.group == ROOT_GROUP else f"{self.file}: episode {self.group}"


class TreeFile(Protocol):
    """An open file in which each episode is a group of arrays."""

    def read_group(self, group: str, is_requested: Callable[[str], bool]) -> GroupContents:
        """Return the contents of `group`.

        A numeric array is a placeholder with only a shape and dtype unless `is_requested(key)`.
        """

    def open_rows(self, group: str, key: str) -> Any:
        """Return the array `key` of `group` as a lazy object that reads rows when it is sliced."""


# The arguments are the file and the key patterns to ignore.
TreeFileOpener = Callable[[Path, Sequence[str]], AbstractContextManager[TreeFile]]


@dataclass(frozen=True)
class _Hdf5TreeFile:
    """A `TreeFile` that reads an open HDF5 file."""

    file: h5py.File
    is_ignored_key: hdf5.KeyPredicate | None

    def read_group(self, group: str, is_requested: Callable[[str], bool]) -> GroupContents:
        return read_group(self.file, group, is_requested, self.is_ignored_key)

    def open_rows(self, group: str, key: str) -> Any:
        with translate_parse_errors():
            return Hdf5RowReader(hdf5.get_member(self.file[group], key))


@contextmanager
def open_hdf5(path: Path, ignore_patterns: Sequence[str]) -> Iterator[TreeFile]:
    with hdf5.open_file(path) as file:
        yield _Hdf5TreeFile(file, partial(is_ignored, patterns=ignore_patterns) if ignore_patterns else None)


def is_blob(array: Array) -> bool:
    """Return whether `array` has variable-length uint8 rows, which is how HDF5 stores arbitrary bytes."""
    return bool(array.dtype == object and h5py.check_vlen_dtype(array.dtype) == np.uint8)


def to_column(array: Array) -> Array:
    """Convert the stored `array`, which has at least one dimension, to a column."""
    return from_vlen_bytes(array) if is_blob(array) else value_conversion.as_column(array)


def to_single_row(value: Any) -> Array:
    """Convert `value`, an attribute or an entire array, to a column with one row."""
    return columns.to_object_array([value]) if type(value) in (str, bytes) else to_column(np.asarray(value)[None])


def index_by_location(contents: GroupContents) -> dict[tuple[str, str | None], Any]:
    """Return the arrays of `contents` by `(key, None)`, and its attributes by `(key, name)`."""
    arrays: dict[tuple[str, str | None], Any] = {(key, None): array for key, array in contents.arrays.items()}
    return arrays | {
        (key, name): value for key, attributes in contents.attributes.items() for name, value in attributes.items()
    }
