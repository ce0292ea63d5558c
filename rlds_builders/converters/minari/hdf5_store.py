"""Minari's HDF5 container: one file with a group `episode_<number>` per episode."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from rlds_builders.converters.minari.directory_layout import HDF5_FILE
from rlds_builders.converters.minari.episode_store import StoredMinariEpisode
from rlds_builders.episodes.schema import Array
from rlds_builders.errors import add_error_context, translate_parse_errors
from rlds_builders.formats.key_options import is_ignored
from rlds_builders.storage import hdf5, hdf5_writing
from rlds_builders.storage.file_handles import PerProcessHandle
from rlds_builders.storage.hdf5_groups import GroupContents, list_member_names, read_group, to_vlen_bytes, write_group
from rlds_builders.storage.metadata_limit import compute_array_bytes, require_within_metadata_limit

_CACHE_BYTES = 256 << 10
_EPISODE_PATTERN = re.compile(r"episode_(0|[1-9][0-9]{0,17})")
_TUPLE_MEMBER_PATTERN = re.compile(r"/_index_(?=[0-9]+(/|$))")  # Minari names a tuple's members `_index_<n>`.


class MinariHdf5Store:
    def __init__(self, data_directory: Path, ignore: Sequence[str] = ()) -> None:
        self._ignore = ignore
        self.root_keys: list[str] = []  # The keys outside the episodes. `read_metadata` sets it.
        self._path = data_directory / HDF5_FILE
        self._file = PerProcessHandle(_open_file, self._path)

    @cached_property
    def _root_members(self) -> tuple[list[int], list[str]]:
        """The episode numbers, and the names of the root's other members."""
        file = self._file()
        with add_error_context(self._path), translate_parse_errors():
            matches = {name: _EPISODE_PATTERN.fullmatch(name) for name in list_member_names(file)}
        episode_numbers = [int(match[1]) for match in matches.values() if match]
        return episode_numbers, [name for name, match in matches.items() if not match]

    def list_episode_numbers(self) -> list[int]:
        return self._root_members[0]

    def read_metadata(self) -> dict[str, Any]:
        """Return the root's attributes, which are the metadata in Minari 0.3 and 0.4, and its extra arrays."""
        file, other_names = self._file(), self._root_members[1]
        with add_error_context(self._path), translate_parse_errors():
            metadata = hdf5.read_attributes(file)
            is_ignored_key = partial(is_ignored, patterns=self._ignore)
            members = dict(
                hdf5.walk_group(file, is_ignored_key, lambda prefix, group: group if prefix else other_names)
            )
            self.root_keys = list(members)
            datasets = {key: member for key, member in members.items() if isinstance(member, h5py.Dataset)}
            require_within_metadata_limit(
                {key: compute_array_bytes(dataset.shape, dataset.dtype) for key, dataset in datasets.items()}
            )
            metadata |= {name: {} for name in other_names if isinstance(members.get(name), h5py.Group)}
            for key, dataset in datasets.items():
                name, _, subpath = key.partition("/")
                (metadata[name] if subpath else metadata)[subpath or name] = hdf5.read_value(dataset)
        return metadata

    def describe_location(self, episode_number: int) -> str:
        return f"{self._path}: episode_{episode_number}"

    def read_episode(self, episode_number: int, is_requested: Callable[[str], bool]) -> StoredMinariEpisode:
        is_ignored_name = (lambda name: is_ignored(_to_key(name), self._ignore)) if self._ignore else None
        contents = read_group(
            self._file(), f"episode_{episode_number}", lambda name: is_requested(_to_key(name)), is_ignored_name
        )
        episode = StoredMinariEpisode({}, contents.attributes.pop("", {}), has_infos="infos" in contents.groups)
        episode.ignored_keys = list(map(_to_key, contents.ignored_keys))
        for name, array in contents.arrays.items():
            episode.arrays[key := _to_key(name)] = array
            if key != name:
                episode.tuples.update(
                    _to_key(name[: member_match.start()]) for member_match in _TUPLE_MEMBER_PATTERN.finditer(name)
                )
        # Minari 0.3 stores `rewards_sum` as the attribute `sum` of the array `rewards`.
        for name, attributes in contents.attributes.items():
            episode.attributes |= {
                f"{_to_key(name)}_{attribute_name}": value for attribute_name, value in attributes.items()
            }
        return episode


def _to_key(name: str) -> str:
    return _TUPLE_MEMBER_PATTERN.sub("/", name) if "/_index_" in name else name


def _open_file(path: Path) -> h5py.File:
    file = hdf5.open_file(path)
    # In older files, the root group's name list is one cache entry. With a smaller cache, HDF5 would read that list
    # again for every episode.
    with add_error_context(path), translate_parse_errors():
        _limit_cache(file, min(_CACHE_BYTES + 48 * len(file), 128 << 20))
    return file


def _limit_cache(file: h5py.File, cache_bytes: int) -> None:
    """Fix the metadata cache of `file` at `cache_bytes`. No episode is read twice, so a larger cache only adds cost."""
    config = file.id.get_mdc_config()
    config.set_initial_size = True
    config.initial_size = config.min_size = config.max_size = cache_bytes
    file.id.set_mdc_config(config)


@contextmanager
def open_episode_writer(data_directory: Path) -> Iterator[Callable[[int, StoredMinariEpisode], int]]:
    """Yield a function that adds an episode to `HDF5_FILE` in `data_directory`.

    The file is created if it is missing.
    """
    with hdf5_writing.open_writable_file(
        data_directory / HDF5_FILE, create=not (data_directory / HDF5_FILE).exists(), many_groups=True
    ) as file:
        _limit_cache(file, _CACHE_BYTES)
        yield partial(_write_episode, file)


def _write_episode(file: h5py.File, episode_number: int, episode: StoredMinariEpisode) -> int:
    arrays = {_to_hdf5_name(key, episode.tuples): _to_storable_array(array) for key, array in episode.arrays.items()}
    attributes = {
        name: storable_value
        for name, value in episode.attributes.items()
        if (storable_value := _to_storable_attribute(value)) is not None
    }
    write_group(
        file, f"episode_{episode_number}", GroupContents(arrays, {"": attributes}, ["infos"] * episode.has_infos)
    )
    return 0


def _to_hdf5_name(key: str, tuples: set[str]) -> str:
    if not tuples:
        return key
    names = key.split("/")
    return "/".join(f"_index_{name}" if "/".join(names[:depth]) in tuples else name for depth, name in enumerate(names))


def _to_storable_array(array: Array) -> Array:
    if array.dtype != object:
        return array
    if array.size and isinstance(array.flat[0], bytes) and any(b"\0" in value for value in array.flat):
        return to_vlen_bytes(array.flat).reshape(array.shape)
    strings: Any = hdf5.to_hdf5_value(array)
    return strings


def _to_storable_attribute(value: Any) -> Any | None:
    if isinstance(value, np.number | np.bool_):
        return value
    storable_value = hdf5.to_hdf5_value(value)
    return None if isinstance(storable_value, h5py.Empty) else storable_value
