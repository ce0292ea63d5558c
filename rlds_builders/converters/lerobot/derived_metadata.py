"""Regenerating and merging the LeRobot metadata that is derived from the episodes, for any output format."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rlds_builders.building.execution import Execution
from rlds_builders.building.source_scan import read_episode_ids, scan_source
from rlds_builders.converters.lerobot.frame_rate import update_frame_rate
from rlds_builders.converters.lerobot.modality import update_modality
from rlds_builders.converters.lerobot.stored_statistics import update_statistics
from rlds_builders.converters.lerobot.task_indices import merge_task_tables, prune_task_tables
from rlds_builders.converters.lerobot.task_tables import (
    EXTRAS,
    SUBTASKS,
    TASKS,
    find_lerobot_info,
    is_statistics_file,
)
from rlds_builders.converters.lerobot.truncation_flags import update_truncation_flag
from rlds_builders.episodes.headers import count_actions, has_episode_ids
from rlds_builders.errors import format_name_list
from rlds_builders.formats.metadata_merge import APPENDED_KEY, MERGED_KEY
from rlds_builders.formats.source import ScannedSource, Source


def regenerate_metadata(source: Source, execution: Execution) -> Source:
    """Return `source` with counts, statistics and task tables that describe its episodes.

    If `source` has all original episodes unchanged, the stored values are kept and no episode is read.
    """
    regenerated_source = regenerate_appended_metadata(source, execution)
    return regenerated_source if _is_unchanged(source) else _remove_extra_files(regenerated_source)


def regenerate_appended_metadata(source: Source, execution: Execution) -> Source:
    """Return `source` as `regenerate_metadata` does, but keep the unrecognized `meta` files.

    `append` does not change the episodes that those files describe.
    """
    source = update_frame_rate(source, _get_top_level_info(source), execution)
    if not _is_unchanged(source):
        scanned_source = update_modality(update_truncation_flag(scan_source(source, execution)))
        source = _update_counts(prune_task_tables(scanned_source, execution), execution)
        source = source.with_info(metadata=_remove_nested_statistics(source.info.metadata, source.info.metadata))
    return update_split_ranges(source)


def _is_unchanged(source: Source) -> bool:
    info = source.info
    return info.provenance.intact and not (info.diagnostics.skipped or info.episodes.is_reordered)


def merge_metadata(
    sources: Sequence[Source], concatenate_sources: Callable[[Sequence[Source]], Source], execution: Execution
) -> Source:
    """Return the concatenation of `sources`, with one task table and merged extras."""
    sources = merge_task_tables(sources, execution)
    merged_source = concatenate_sources(
        [source.with_info(metadata=_drop_keys(source.info.metadata, EXTRAS)) for source in sources]
    )
    if not (extras := _merge_extras(sources, merged_source, execution)):
        return merged_source
    notes = []
    if statistics_file_names := [
        name for name in extras.get("files", ()) if is_statistics_file(name) and len(sources) > 1
    ]:
        extras["files"] = _drop_keys(extras["files"], *statistics_file_names)
        notes.append(
            f"Omitted meta/{', meta/'.join(statistics_file_names)}: the statistics describe only the first dataset."
        )
    return merged_source.with_info(*notes, metadata=merged_source.info.metadata | {EXTRAS: extras})


def _merge_extras(sources: Sequence[Source], merged_source: Source, execution: Execution) -> dict[str, Any]:
    """Return the combined extras of `sources`, with episode entries keyed by their IDs in `merged_source`."""
    all_extras = [source.info.metadata.get(EXTRAS, {}) for source in sources]
    merged_extras = {
        key: value for extras in reversed(all_extras) for key, value in extras.items() if key != "episodes"
    }
    for key in {"data_schemas", "episode_schemas", "json_fields", "nullable_fields"} & merged_extras.keys():
        merged_extras[key] = list(dict.fromkeys(value for extras in all_extras for value in extras.get(key, ())))
    if "task_fields" in merged_extras:
        merged_extras["task_fields"] = {
            task: fields for extras in all_extras[::-1] for task, fields in extras.get("task_fields", {}).items()
        }
    if any("episodes" in extras for extras in all_extras) and has_episode_ids(merged_source.schema):
        entries = [
            extras.get("episodes", {}).get(episode_id)
            for source, extras in zip(sources, all_extras, strict=True)
            for episode_id in read_episode_ids(source, execution)
        ]
        id_entry_pairs = zip(read_episode_ids(merged_source, execution), entries, strict=True)
        merged_extras["episodes"] = {episode_id: entry for episode_id, entry in id_entry_pairs if entry}
    return merged_extras


def _update_counts(source: ScannedSource, execution: Execution) -> ScannedSource:
    """Return `source` with the totals in info.json and the statistics in stats.json recomputed."""
    if not (info := _get_top_level_info(source)):
        return source
    metadata = dict(source.info.metadata)
    totals = {"total_episodes": len(source), "total_frames": int(count_actions(source.index.headers).sum())}
    has_same_counts = all(info.get(key) == total for key, total in totals.items())
    if isinstance(metadata.get("stats"), dict):
        metadata["stats"] = update_statistics(source, metadata["stats"], has_same_counts, execution)
    return source.with_info(metadata=metadata | {"info": _update_existing_keys(info, totals)})


def update_split_ranges(source: Source) -> Source:
    """Return `source` with the sizes of its splits in info.json."""
    if not (info := _get_top_level_info(source)):
        return source
    splits = source.info.splits
    if _is_unchanged(source) and len(splits) == 1 and list(splits) == list(info.get("splits") or splits):
        return source
    bounds = np.cumsum([0, *map(len, splits.values())])
    split_ranges = {name: f"{start}:{stop}" for name, start, stop in zip(splits, bounds, bounds[1:], strict=False)}
    return source.with_info(
        metadata=source.info.metadata | {"info": _update_existing_keys(info, {"splits": split_ranges})}
    )


def _remove_nested_statistics(metadata: dict[str, Any], top_level_metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return `metadata` without the statistics, extras and task tables nested under `MERGED_KEY` and `APPENDED_KEY`.

    Those entries may describe removed episodes. A task table is removed only if `top_level_metadata` has that table.
    """
    stale_keys = ("stats", EXTRAS, *(name for name in (TASKS, SUBTASKS) if name in top_level_metadata))
    return metadata | {
        key: [
            _remove_nested_statistics(_drop_keys(nested_metadata, *stale_keys), top_level_metadata)
            for nested_metadata in metadata[key]
        ]
        for key in (MERGED_KEY, APPENDED_KEY)
        if isinstance(metadata.get(key), list)
    }


def _remove_extra_files(source: Source) -> Source:
    extras = dict(source.info.metadata.get(EXTRAS, {}))
    if not (files := extras.pop("files", None)):
        return source
    names = format_name_list(f"meta/{name}" for name in files)
    note = f"Omitted {names}: the episodes changed, so the contents may be stale. Copy any file that is still valid."
    return source.with_info(note, metadata=source.info.metadata | {EXTRAS: extras})


def _get_top_level_info(source: Source) -> dict[str, Any]:
    """Return the info.json at the top level of the metadata of `source`, or {} if it is only under `MERGED_KEY`."""
    return find_lerobot_info(_drop_keys(source.info.metadata, MERGED_KEY))


def _update_existing_keys(entries: Mapping[str, Any], updates: Mapping[str, Any]) -> dict[str, Any]:
    return {key: updates.get(key, value) for key, value in entries.items()}


def _drop_keys(entries: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if key not in keys}
