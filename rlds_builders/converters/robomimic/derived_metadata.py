"""Regeneration of robomimic's `total` and `masks`. The core regenerates each episode's `num_samples`."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from rlds_builders.building.execution import Execution
from rlds_builders.building.source_scan import map_partitions, scan_source
from rlds_builders.converters.arrays import FILES
from rlds_builders.converters.arrays.demo_scan import to_text
from rlds_builders.converters.arrays.derived_metadata import list_stored_ids
from rlds_builders.converters.robomimic import MASK_FIELDS, MASKS, TOTAL
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import count_actions, has_episode_ids
from rlds_builders.episodes.index import NOT_CUT
from rlds_builders.episodes.schema import Array, Field, Schema, select_by_prefix
from rlds_builders.formats.component_metadata import list_component_metadata, map_component_metadata
from rlds_builders.formats.metadata import Metadata
from rlds_builders.formats.source import Source
from rlds_builders.storage.text_encoding import encode_text


def regenerate_metadata(source: Source, execution: Execution) -> Source:
    """Return `source` with `total` set to its action count, and with `masks` that list only its episodes."""
    if source.info.provenance.intact:
        return source
    metadata = source.info.metadata
    if _has_key(metadata, TOTAL):
        if (headers := source.info.headers) is None:
            source = scan_source(source, execution)
            headers = source.index.headers
        metadata = _remove_key(metadata, TOTAL) | {TOTAL: np.int64(count_actions(headers).sum())}
    if _has_key(metadata, MASKS):
        metadata = _regenerate_masks(source, metadata, execution)
    return source.with_info(metadata=metadata)


def list_mask_fields(schema: Schema) -> dict[str, str]:
    """Return the path of each mask's episode field in `schema`, by mask name."""
    paths = (path for path, field in select_by_prefix(schema.episode, MASK_FIELDS).items() if field == Field("bool"))
    return {path.removeprefix(f"{MASK_FIELDS}/"): path for path in paths}


def _regenerate_masks(source: Source, metadata: Metadata, execution: Execution) -> Metadata:
    """Return `metadata` with masks that list the episodes of `source`.

    If the episodes keep their ids, the stored masks are filtered without a scan. Otherwise the masks are rebuilt from
    the episode fields.
    """
    stored_ids = list_stored_ids(source, execution)
    has_merged_masks = any(map(_has_masks, list_component_metadata(metadata)[1:]))
    if len(stored_ids) == 1 and not has_merged_masks and (source.info.episodes.cut_offsets == NOT_CUT).all():
        ids, indices = stored_ids[0]
        if len(np.unique(indices)) == len(indices):
            return _filter_masks(metadata, set(ids[indices]))
    masks = _read_masks(source, execution)
    return _remove_key(metadata, MASKS) | ({MASKS: masks} if masks else {})


def _filter_masks(metadata: Metadata, ids: Collection[str]) -> Metadata:
    """Return `metadata` with only the demos in `ids` in each mask.

    An id is `demo_3`, or `lift/demo_3` in a directory. The top-level `MASKS` entry has the masks that all files share.
    """

    def filter_section(section: Any, names: Collection[str], prefix: str = "") -> Any:
        if not isinstance(section, dict) or not isinstance(section.get(MASKS), dict):
            return section
        masks = {name: np.ravel(demos) for name, demos in section[MASKS].items()}
        is_kept = {name: [f"{prefix}{to_text(demo)}" in names for demo in demos] for name, demos in masks.items()}
        return section | {MASKS: {name: demos[np.array(is_kept[name], bool)] for name, demos in masks.items()}}

    metadata = filter_section(metadata, {*ids, *(episode_id.rpartition("/")[2] for episode_id in ids)})
    if not isinstance(files := metadata.get(FILES), dict):
        return metadata
    return metadata | {FILES: {name: filter_section(section, ids, f"{name}/") for name, section in files.items()}}


def _read_masks(source: Source, execution: Execution) -> dict[str, Array]:
    """Return the episode ids in each mask, from the mask fields of `source`."""
    if not (paths := list_mask_fields(source.schema)) or not has_episode_ids(source.schema) or not len(source):
        return {}
    source = scan_source(source, execution)
    schema = source.schema.select_fields(episode=["episode_id", *paths.values()])
    batch_lists = map_partitions(
        source, np.arange(len(source)), lambda indices: list(source.read(indices, schema)), execution
    )
    fields = EpisodeBatch.join(batch for batches in batch_lists for batch in batches).episode
    ids = np.array([encode_text(episode_id) for episode_id in fields["episode_id"]])
    return {name: ids[fields[path]] for name, path in paths.items()}


def _list_section_and_file_entries(section: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    files = section.get(FILES)
    return [
        section,
        *(entry for entry in (files.values() if isinstance(files, dict) else ()) if isinstance(entry, dict)),
    ]


def _has_masks(section: Mapping[str, Any]) -> bool:
    return any(MASKS in entry for entry in _list_section_and_file_entries(section))


def _has_key(metadata: Metadata, key: str) -> bool:
    return any(
        key in entry
        for section in list_component_metadata(metadata)
        for entry in _list_section_and_file_entries(section)
    )


def _remove_key(metadata: Metadata, key: str) -> Metadata:
    """Return `metadata` without `key`, also in the entries of its files and of merged and appended datasets."""

    def remove_from_entry(section: Any) -> Any:
        return {name: value for name, value in section.items() if name != key} if isinstance(section, dict) else section

    def remove_from_section(section: Metadata) -> Metadata:
        if isinstance(files := section.get(FILES), dict):
            section = section | {FILES: {name: remove_from_entry(entry) for name, entry in files.items()}}
        return dict(remove_from_entry(section))

    return map_component_metadata(metadata, remove_from_section)
