"""Recomputing `metadata["stats"]`, the stored copy of stats.json, after the episodes changed."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlds_builders.building.execution import Execution
from rlds_builders.building.source_scan import map_partitions
from rlds_builders.converters.lerobot.column_roles import map_feature_keys_to_paths
from rlds_builders.converters.lerobot.task_tables import LeRobotFiles, find_lerobot_info
from rlds_builders.episodes import columns
from rlds_builders.episodes.headers import compute_action_mask, count_actions
from rlds_builders.episodes.schema import Array, Schema
from rlds_builders.formats import column_statistics
from rlds_builders.formats.source import ScannedSource
from rlds_builders.formats.transform import find_readers


def update_statistics(
    source: ScannedSource, stored_statistics: Mapping[str, Any], has_same_counts: bool, execution: Execution
) -> dict[str, Any]:
    """Return the statistics in `stored_statistics` recomputed for `source`, under the current key of each field.

    Statistics of an unchanged field are kept. Those of a changed camera are omitted, because recomputing them would
    decode every frame.
    """
    fields = source.schema.steps
    feature_paths = map_feature_keys_to_paths(find_lerobot_info(source.info.metadata)["features"])
    renamed_paths = {field.original_path: path for path, field in fields.items() if field.original_path}
    statistics, recomputed_paths = {}, {}
    for stored_key, field_statistics in stored_statistics.items():
        key, path = stored_key, feature_paths.get(stored_key, stored_key.replace(".", "/"))
        if path not in fields and path in renamed_paths:
            key, path = renamed_paths[path].replace("/", "."), renamed_paths[path]
        if (field := fields.get(path)) is None or not isinstance(field_statistics, dict):
            continue
        if has_same_counts and _is_field_unchanged(source, path):
            statistics[key] = field_statistics
        elif field.is_dense and len(field.shape) <= 1 and 0 not in field.shape:
            statistics[key], recomputed_paths[key] = field_statistics, path
    if not count_actions(source.index.headers).any():
        return {}
    batches = (
        _read_action_rows(source, source.schema.select_fields(recomputed_paths.values()), execution)
        if recomputed_paths
        else []
    )
    for key, path in recomputed_paths.items():
        field_statistics = column_statistics.compute_column_statistics(
            np.concatenate([steps[path] for steps in batches])
        )
        statistics[key] = {
            name: field_statistics[name].tolist() for name in statistics[key] if name in field_statistics
        }
    return statistics


def _is_field_unchanged(source: ScannedSource, path: str) -> bool:
    """Return whether the field at `path` has the values of all episodes of one LeRobot dataset, in any order."""
    runs = find_readers(source, np.arange(len(source)), LeRobotFiles, path)
    if not runs or len(runs) > 1:
        return False
    ((reader, indices),) = runs
    return np.array_equal(np.sort(indices), np.arange(reader.count_listed_episodes()))


def _read_action_rows(source: ScannedSource, schema: Schema, execution: Execution) -> list[dict[str, Array]]:
    def read_partition(indices: Array) -> list[dict[str, Array]]:
        batches = (
            (batch, compute_action_mask(source.index.headers[batch.indices])) for batch in source.read(indices, schema)
        )
        return [
            {path: columns.select_rows(column, rows) for path, column in batch.steps.items()} for batch, rows in batches
        ]

    return [
        steps
        for partition_results in map_partitions(source, np.arange(len(source)), read_partition, execution)
        for steps in partition_results
    ]
