"""Adapters that present any container as one tree of arrays per episode."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlds_builders.converters.arrays.containers import ArrayContainer, ContainerFactory, is_hdf5, open_container
from rlds_builders.converters.arrays.demo_trees import ROOT_GROUP, TreeFile, open_hdf5
from rlds_builders.converters.arrays.role_mapping import ArrayMapping
from rlds_builders.converters.flat_arrays import reject_pickled_arrays
from rlds_builders.episodes.schema import Array, list_parent_groups
from rlds_builders.formats import key_aliases
from rlds_builders.storage.hdf5_groups import GroupContents, create_placeholder_array
from rlds_builders.storage.metadata_limit import compute_array_bytes, require_within_metadata_limit

_NUMBERED_KEY = re.compile(r"(.+?)_?(\d+)")

# An array key, and the episode's index on axis 0 of that array. The index is None if the entire array belongs to the
# episode.
ArrayReference = tuple[str, int | None]
MembersByEpisode = dict[str, dict[str, ArrayReference]]  # For each episode name, its arrays by relative key.


def to_single_episode(arrays: ArrayContainer) -> MembersByEpisode:
    return {ROOT_GROUP: {key: (key, None) for key in arrays.types}}


def split_by_group(arrays: ArrayContainer, groups: Sequence[str]) -> MembersByEpisode:
    """Return one episode for each of `groups`, with the keys of `arrays` under that group."""
    episodes: MembersByEpisode = {group: {} for group in groups}
    for key in arrays.types:
        if group := next((parent for parent in list_parent_groups(key) if parent in episodes), None):
            episodes[group][key.removeprefix(f"{group}/")] = key, None
    return episodes


def split_by_key_suffix(arrays: ArrayContainer) -> MembersByEpisode:
    """Return one episode for each numeric suffix in the keys of `arrays`, as in `actions_0` and `actions_1`."""
    members_by_number: dict[int, dict[str, ArrayReference]] = {}
    for key in arrays.types:
        top_name, slash, subpath = key.partition("/")
        if match := _NUMBERED_KEY.fullmatch(top_name):
            members_by_number.setdefault(int(match[2]), {})[match[1] + slash + subpath] = key, None
    return {str(episode_number): members_by_number[episode_number] for episode_number in sorted(members_by_number)}


def split_by_first_axis(arrays: ArrayContainer, episode_count: int) -> MembersByEpisode:
    """Return one episode for each index on axis 0 of the arrays that have `episode_count` rows."""
    keys = [key for key, (shape, _) in arrays.types.items() if shape[:1] == (episode_count,)]
    return {str(index): {key: (key, index) for key in keys} for index in range(episode_count)}


@dataclass(frozen=True)
class ContainerTreeFile:
    """A `TreeFile` whose groups are the `episodes` of a container."""

    arrays: ArrayContainer
    episodes: MembersByEpisode
    attributes: Mapping[str, Mapping[str, Any]]  # By episode name.

    def read_group(self, group: str, is_requested: Callable[[str], bool]) -> GroupContents:
        contents = GroupContents(
            ignored_keys=list(self.arrays.ignored_keys), pickled_keys=list(self.arrays.pickled_keys)
        )
        reject_pickled_arrays(filter(key_aliases.get_key_role, contents.pickled_keys))
        if attributes := self.attributes.get(group):
            contents.attributes[""] = {
                name: value if isinstance(value, str | float | int) else json.dumps(value)
                for name, value in attributes.items()
            }
        for name, (key, index) in self.episodes[group].items():
            shape, dtype = self.arrays.types[key]
            if not is_requested(name) and not dtype.hasobject:
                contents.arrays[name] = create_placeholder_array(shape[index is not None :], dtype)
            elif index is None:
                contents.arrays[name] = np.array(self.arrays.read_value(key), dtype)
            else:
                contents.arrays[name] = np.array(self.arrays.read_rows(key, index, index + 1)[0])
        return contents

    def open_rows(self, group: str, key: str) -> Any:
        key, index = self.episodes[group][key]
        return (
            _LazyContainerRows(self.arrays, key) if index is None else self.arrays.read_rows(key, index, index + 1)[0]
        )


@dataclass(frozen=True)
class _LazyContainerRows:
    """The array `key` of the container `arrays`. Slicing an instance reads only the selected rows."""

    arrays: ArrayContainer
    key: str

    def __len__(self) -> int:
        return self.arrays.types[self.key][0][0]

    def __getitem__(self, row_range: slice) -> Array:
        return self.arrays.read_rows(self.key, *row_range.indices(len(self))[:2])


@dataclass(frozen=True)
class SharedContainer:
    """A container with several episodes, which stays open because opening a container inspects every key."""

    reopen: ContainerFactory
    episodes: MembersByEpisode
    attributes: Mapping[str, Mapping[str, Any]]

    @staticmethod
    def from_episodes(
        reopen: ContainerFactory, episodes: MembersByEpisode | None
    ) -> tuple["SharedContainer", GroupContents]:
        """Return the shared container for `episodes`, and the arrays and attributes that belong to no episode."""
        arrays = reopen()
        episodes, attributes = episodes or to_single_episode(arrays), arrays.read_attributes()
        outer_keys = arrays.types.keys() - {key for members in episodes.values() for key, _ in members.values()}
        require_within_metadata_limit({key: compute_array_bytes(*arrays.types[key]) for key in outer_keys})
        outer_contents = GroupContents(
            {key: arrays.read_value(key) for key in sorted(outer_keys)}, ignored_keys=list(arrays.ignored_keys)
        )
        outer_contents.attributes = {
            key.strip("/"): values for key, values in attributes.items() if key not in episodes
        }
        return SharedContainer(reopen, episodes, attributes), outer_contents


@dataclass(frozen=True)
class ContainerTreeOpener:
    """A `TreeFileOpener` for any container format, which reuses the open containers in `shared_containers`."""

    mapping: ArrayMapping
    shared_containers: Mapping[Path, SharedContainer]

    def __call__(self, path: Path, ignore_patterns: Sequence[str]) -> AbstractContextManager[TreeFile]:
        if container := self.shared_containers.get(path):
            return nullcontext(ContainerTreeFile(container.reopen(), container.episodes, container.attributes))
        if is_hdf5(path):
            return open_hdf5(path, ignore_patterns)
        arrays = open_container([path], self.mapping)
        return nullcontext(ContainerTreeFile(arrays, to_single_episode(arrays), arrays.read_attributes()))
