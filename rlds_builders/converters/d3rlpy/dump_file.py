"""Low-level access to a d3rlpy dump.

Each column of each episode is an array named `<column>_<episode>`, or `<column>_<episode>_<member>` for the members of
a tuple.
"""

import itertools
import re
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from rlds_builders.episodes import value_conversion
from rlds_builders.episodes.schema import Array
from rlds_builders.errors import DataError, add_error_context, translate_parse_errors
from rlds_builders.storage import hdf5
from rlds_builders.storage.file_handles import PerProcessHandle
from rlds_builders.storage.hdf5_groups import create_placeholder_array, list_member_names

VERSION = "2.1"
COLUMNS = ("observations", "actions", "rewards", "terminated")
_HEADER_KEYS = ("version", "num_episodes", "columns")
_DUMP_REMEDY = "Write the file again with d3rlpy's `ReplayBuffer.dump`."
_INDEX_SUFFIX_PATTERN = re.compile(r"(_[0-9]+)+$")


def format_array_name(key: str, episode_index: int) -> str:
    """Return the HDF5 array name of `key` in episode `episode_index`.

    `key` is a column, or a tuple member such as `observations/0`.
    """
    column, _, member = key.partition("/")
    return f"{column}_{episode_index}_{member}" if member else f"{column}_{episode_index}"


def _to_text(value: Any) -> str:
    return hdf5.decode_name(value) if isinstance(value, bytes) else str(value)


class D3rlpyDump:
    """An open dump with a validated version, episode count and column list."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = PerProcessHandle(hdf5.open_file, path)
        with add_error_context(path), translate_parse_errors():
            version, episode_count, columns = (self._get_dataset(name)[()] for name in _HEADER_KEYS)
            if _to_text(version) != VERSION:
                raise DataError(
                    f"version: expected d3rlpy's dataset version {VERSION}, found {_to_text(version)}. Write the "
                    "file with `ReplayBuffer.dump` of d3rlpy 2."
                )
            self.episode_count, self.columns = int(episode_count), list(map(_to_text, columns))
            if not 0 <= self.episode_count <= len(self.file()):
                raise DataError(
                    f"num_episodes: expected a value from 0 to {len(self.file())}, the file's member count, "
                    f"found {episode_count}. {_DUMP_REMEDY}"
                )
            if not set(self.columns) >= set(COLUMNS):
                raise DataError(
                    f"columns: expected at least {', '.join(COLUMNS)}, found {', '.join(self.columns)}. {_DUMP_REMEDY}"
                )

    def _get_dataset(self, name: str) -> Any:
        member = hdf5.get_member(self.file(), name) if name in self.file() else None
        if not isinstance(member, h5py.Dataset):
            raise DataError(f"the array {name} is missing. {_DUMP_REMEDY}")
        return member

    def list_undeclared_names(self) -> list[str]:
        """Return the file's member names, without their index suffixes, that are not in `self.columns` or
        `_HEADER_KEYS`.
        """
        with add_error_context(self.path), translate_parse_errors():
            base_names = {_INDEX_SUFFIX_PATTERN.sub("", name) for name in list_member_names(self.file())}
        return sorted(base_names - {*_HEADER_KEYS, *(_INDEX_SUFFIX_PATTERN.sub("", column) for column in self.columns)})

    def list_column_keys(self, column: str, episode_index: int) -> list[str]:
        """Return a key per member if `column` is a tuple in episode `episode_index`, and `[column]` otherwise."""
        member_keys = (f"{column}/{member}" for member in itertools.count())
        with translate_parse_errors():
            keys = itertools.takewhile(lambda key: format_array_name(key, episode_index) in self.file(), member_keys)
            return list(keys) or [column]

    def read_array(self, key: str, episode_index: int, is_requested: bool = True) -> Array:
        """Return the array `key` of episode `episode_index`.

        If `is_requested` is false and the array is numeric, return a placeholder with the same shape and dtype.
        """
        with translate_parse_errors():
            dataset = self._get_dataset(format_array_name(key, episode_index))
            if not is_requested and dataset.ndim and dataset.dtype.kind in "biuf":
                return create_placeholder_array(dataset.shape, np.dtype(dataset.dtype.name))
            return value_conversion.as_column(hdf5.decode_strings(dataset[...], dataset.dtype))

    def is_terminated(self, episode_index: int) -> bool:
        flag = self.read_array("terminated", episode_index)
        if flag.size != 1 or flag.item() not in (0, 1):
            raise DataError(
                f"terminated_{episode_index}: expected true or false, found {flag.ravel()[:5]}. {_DUMP_REMEDY}"
            )
        return bool(flag.item())

    def describe_location(self, episode_index: int) -> str:
        return f"{self.path}: episode {episode_index}"
