"""The files in an export's `meta` directory that are copied from the original LeRobot dataset."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from rlds_builders.converters.lerobot import INFO_FILE
from rlds_builders.converters.lerobot.extra_metadata import is_extra_file, read_extra_files
from rlds_builders.converters.lerobot.layout import LeRobotLayout
from rlds_builders.converters.lerobot.meta_tables import EPISODE_STATS_FILE
from rlds_builders.converters.lerobot.metadata_reader import resolve_dataset_path
from rlds_builders.converters.lerobot.modality import MODALITY, attach_segments
from rlds_builders.converters.lerobot.splits import SplitDataset
from rlds_builders.converters.lerobot.task_tables import (
    EXTRAS,
    SUBTASKS,
    LeRobotFiles,
    find_lerobot_info,
    is_statistics_file,
)
from rlds_builders.episodes.schema import Array
from rlds_builders.formats.export_manifest import ExportManifest
from rlds_builders.formats.restored_source import NativeValues
from rlds_builders.formats.source import ScannedSource
from rlds_builders.formats.transform import find_readers
from rlds_builders.storage import typed_json

STATS_FILE, MODALITY_FILE = "meta/stats.json", "meta/modality.json"


def find_copied_directory(source: ScannedSource, datasets: Sequence[SplitDataset]) -> Path | None:
    """Return the LeRobot directory that `source` reads if `datasets` are an exact copy of its splits, or else None."""
    write_order = np.concatenate([dataset.indices for dataset in datasets])
    # An export's episodes are complete only after restoration, so `LeRobotFiles` matches only plain datasets.
    plain_runs = find_readers(source, write_order, LeRobotFiles)
    runs: Any = plain_runs or find_readers(source, write_order, NativeValues)
    if not runs or len(runs) > 1 or source.info.diagnostics.skipped:
        return None
    ((reader, indices),) = runs
    directory: Path = reader.path
    if not np.array_equal(indices, np.arange(len(reader))):
        return None
    if len(datasets) == 1:
        has_same_splits = bool(plain_runs) or len(reader.info.splits) == 1
    else:
        split_sizes = [(name, len(split_indices)) for name, split_indices in reader.info.splits.items()]
        has_same_splits = not plain_runs and split_sizes == [
            (dataset.name, len(dataset.indices)) for dataset in datasets
        ]
    has_files = all((directory / f"{dataset.prefix}{INFO_FILE}").is_file() for dataset in datasets)
    return directory if has_same_splits and has_files else None


def find_original_statistics(
    source: ScannedSource, dataset: SplitDataset, copied_directory: Path | None
) -> Mapping[str, Any]:
    """Return the source's stats.json if it describes exactly the episodes of `dataset`, and otherwise {}."""
    info = source.info
    if copied_directory and (file := copied_directory / f"{dataset.prefix}{STATS_FILE}").is_file():
        statistics = typed_json.read_json(file)
    elif len(dataset.indices) == len(source) and info.provenance.intact and find_lerobot_info(info.metadata):
        statistics = info.metadata.get("stats") if _is_in_original_order(source, dataset.indices) else None
    else:
        return {}
    return statistics if isinstance(statistics, dict) else {}


def read_episode_statistics(
    dataset: SplitDataset, copied_directory: Path | None, features: Mapping[str, Any]
) -> dict[str, bytes]:
    """Return episodes_stats.jsonl of `dataset` from `copied_directory` by file name, or {} if there is no valid one.

    LeRobot 2.1 normalizes with that file.
    """
    if not (copied_directory and (file := copied_directory / f"{dataset.prefix}{EPISODE_STATS_FILE}").is_file()):
        return {}
    content = file.read_bytes()
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        rows = [json.loads(line) for line in content.splitlines() if line.strip()]
        has_same_episodes = [row["episode_index"] for row in rows] == list(range(len(dataset.indices)))
        if has_same_episodes and all(row["stats"].keys() <= features.keys() for row in rows):
            return {EPISODE_STATS_FILE: content}
    return {}


def _is_in_original_order(source: ScannedSource, order: Array) -> bool:
    return bool((np.diff(source.index.headers["index"][order]) > 0).all())


def select_extra_files(
    source: ScannedSource, datasets: Sequence[SplitDataset], is_copy: bool
) -> tuple[dict[str, bytes], list[str]]:
    """Return the unrecognized `meta` files of `source` that remain valid, by name, and notes on stale files."""
    write_order = np.concatenate([dataset.indices for dataset in datasets])
    has_same_episode_indices = is_copy or (not datasets[0].prefix and _is_in_original_order(source, write_order))
    files, stale_names_by_reason = {}, dict[str, list[str]]()
    for name, content in source.info.metadata.get(EXTRAS, {}).get("files", {}).items():
        resolve_dataset_path(source.path, name)
        if not is_extra_file(name, SUBTASKS in source.info.metadata):
            continue
        if not has_same_episode_indices:
            stale_names_by_reason.setdefault("the episode order changed", []).append(f"meta/{name}")
        elif is_statistics_file(name) and len(datasets) > 1 and not is_copy:
            stale_names_by_reason.setdefault("the statistics cover all splits together", []).append(f"meta/{name}")
        else:
            files[f"meta/{name}"] = content
    return files, [f"Omitted {', '.join(names)}: {reason}." for reason, names in stale_names_by_reason.items()]


def apply_edited_files(directory: Path, layout: LeRobotLayout, manifest: ExportManifest) -> None:
    """Update `manifest` with the files in `meta` that were added, edited or deleted since the export."""
    metadata, written_names = manifest.metadata, manifest.field_locations["files"]
    if (directory / MODALITY_FILE).is_file():
        if (modality := typed_json.read_json(directory / MODALITY_FILE)) != manifest.field_locations.get(MODALITY):
            metadata[MODALITY] = modality
            manifest.schema = attach_segments(
                manifest.schema, modality, {key: path for path, key in layout.keys.items()}
            )
    elif MODALITY_FILE in written_names:
        metadata.pop(MODALITY, None)
    extras = dict(metadata.get(EXTRAS, {}))
    files = {name: content for name, content in extras.pop("files", {}).items() if f"meta/{name}" not in written_names}
    files |= read_extra_files(directory, SUBTASKS in metadata)[0]
    if files or EXTRAS in metadata:
        metadata[EXTRAS] = extras | ({"files": files} if files else {})
