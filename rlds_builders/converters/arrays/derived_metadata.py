"""Regeneration of metadata that depends on the episodes: the rate, sidecars, per-file metadata and demo layouts."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from rlds_builders.building.execution import Execution
from rlds_builders.building.source_scan import read_episode_ids
from rlds_builders.converters.arrays import PER_EPISODE_KEYS
from rlds_builders.converters.arrays.declared_rate import RATE_SECTIONS, find_metadata_rate, replace_rate
from rlds_builders.episodes.headers import has_episode_ids
from rlds_builders.episodes.schema import Array
from rlds_builders.formats.component_metadata import list_component_metadata, map_component_metadata
from rlds_builders.formats.metadata_merge import Metadata
from rlds_builders.formats.restored_source import NativeValues
from rlds_builders.formats.source import Source
from rlds_builders.formats.transform import find_stored_episodes
from rlds_builders.storage.text_encoding import decode_text_lossy

_PER_DEMO_LAYOUT_KEYS = ("demos", "files", "splits")


def regenerate_declared_rate(source: Source, execution: Execution) -> Source:
    """Return `source` with `schema.fps` in each metadata attribute or scalar that declares the rate."""
    metadata = source.info.metadata
    old_rate = find_metadata_rate(metadata)
    section_names = [name for name in RATE_SECTIONS if isinstance(metadata.get(name), dict)]
    sections = {name: replace_rate(metadata[name], old_rate, source.schema.fps) for name in section_names}
    return source.with_info(metadata=metadata | sections)


def remove_excluded_entries(source: Source, execution: Execution) -> Source:
    """Return `source` without the metadata that belongs to excluded episodes only."""
    source = _remove_demo_layouts(source)
    sections = list_component_metadata(source.info.metadata)
    if not any(key in section for section in sections for key in PER_EPISODE_KEYS):
        return source
    selected_ids, excluded_ids = set[str](), set[str]()
    for ids, indices in list_stored_ids(source, execution):
        selected_ids.update(ids[indices])
        excluded_ids.update(ids)
    if not (excluded_ids := excluded_ids - selected_ids):
        return source
    entry_filter = _EpisodeEntryFilter(selected_ids, excluded_ids)
    return source.with_info(metadata=map_component_metadata(source.info.metadata, entry_filter.filter_metadata))


def list_stored_ids(source: Source, execution: Execution) -> list[tuple[Array, Array]]:
    """Return a pair `(ids, indices)` for each stored dataset with episode ids that `source` reads.

    `ids` has all episode ids of that dataset, and `indices` the episodes that `source` selects.
    """
    indices_by_source: dict[Source, list[Array]] = {}
    # Do not descend past a `NativeValues` source, because only a restored export has the episode ids that its metadata
    # refers to.
    for stored_source, indices in find_stored_episodes(source, np.arange(len(source)), NativeValues):
        indices_by_source.setdefault(stored_source, []).append(indices)
    return [
        (read_episode_ids(stored_source, execution), np.concatenate(indices))
        for stored_source, indices in indices_by_source.items()
        if has_episode_ids(stored_source.schema)
    ]


def _remove_demo_layouts(source: Source) -> Source:
    """Return `source` without `_PER_DEMO_LAYOUT_KEYS` in its layouts, unless `provenance.intact` is true.

    These layout entries name every original episode, and are used only to export all episodes.
    """
    if (provenance := source.info.provenance).intact:
        return source
    layouts = {
        name: {key: value for key, value in layout.items() if key not in _PER_DEMO_LAYOUT_KEYS}
        if isinstance(layout, dict) and "demos" in layout
        else layout
        for name, layout in provenance.layouts.items()
    }
    return source.with_info(provenance=provenance.replace(layouts=layouts))


class _EpisodeEntryFilter:
    """Removes the metadata entries that refer only to `excluded_ids`.

    An id is a path such as `lift/demo_3`. An entry refers to an episode by that path, a prefix or the last component.
    """

    def __init__(self, selected_ids: Collection[str], excluded_ids: Collection[str]) -> None:
        self._excluded_names = _list_names(excluded_ids) - _list_names(selected_ids)
        self._selected_numbers, self._excluded_numbers = map(_group_numbers_by_file, (selected_ids, excluded_ids))

    def filter_metadata(self, metadata: Metadata) -> Metadata:
        return metadata | {key: self._filter_tree(metadata[key], "") for key in PER_EPISODE_KEYS if key in metadata}

    def _filter_tree(self, tree: Any, file_name: str) -> Any:
        """Return `tree` without the entries of excluded episodes.

        `file_name` is the stem of the file that `tree` describes.
        """
        if isinstance(tree, dict):
            return {
                key: self._filter_tree(value, file_name or _remove_suffix(str(key)))
                for key, value in tree.items()
                if not self._is_excluded_name(key)
            }
        if isinstance(tree, np.ndarray) and tree.ndim == 1 and tree.dtype.kind in "SUO":
            return tree[np.array([not self._is_excluded_name(name) for name in tree], bool)]
        if isinstance(tree, list):
            return [item for item in tree if not self._is_excluded_item(item, file_name)]
        return tree

    def _is_excluded_name(self, name: Any) -> bool:
        name = decode_text_lossy(name) if isinstance(name, bytes) else name
        return isinstance(name, str) and not self._excluded_names.isdisjoint((name, _remove_suffix(name)))

    def _is_excluded_item(self, item: Any, file_name: str) -> bool:
        if not isinstance(item, dict):
            return self._is_excluded_name(item)
        # In ManiSkill, the id 3 refers to the group `traj_3`.
        if isinstance(episode_number := item.get("episode_id"), int):
            file_name = file_name if file_name in self._selected_numbers else ""
            is_excluded = episode_number in self._excluded_numbers.get(file_name, ())
            return is_excluded and episode_number not in self._selected_numbers.get(file_name, ())
        return any(map(self._is_excluded_name, item.values()))


def _list_names(episode_ids: Collection[str]) -> set[str]:
    """Return every name that can refer to one of `episode_ids`, with and without a file suffix."""
    paths = [PurePosixPath(episode_id) for episode_id in episode_ids]
    names = {name for path in paths for name in (str(path), path.name, *map(str, path.parents))}
    return names | set(map(_remove_suffix, names))


def _group_numbers_by_file(episode_ids: Collection[str]) -> dict[str, set[int]]:
    """Return the numeric suffixes of `episode_ids` by file stem. The key "" maps to the suffixes of all files."""
    numbers_by_file: dict[str, set[int]] = {}
    for episode_id in episode_ids:
        if match := re.search(r"\d+$", episode_id):
            for file_name in ("", _remove_suffix(episode_id.rpartition("/")[0])):
                numbers_by_file.setdefault(file_name, set()).add(int(match[0]))
    return numbers_by_file


def _remove_suffix(name: str) -> str:
    return re.sub(r"\.[A-Za-z]\w*$", "", name)
