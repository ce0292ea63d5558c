"""Builds an Arrow table with one row per episode."""

import math
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from rlds_builders.building import source_scan
from rlds_builders.building.execution import Execution
from rlds_builders.episodes import arrow, columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import EPISODE_FIELDS, count_actions
from rlds_builders.episodes.schema import BYTES, TEXT, Array, Field, Schema, get_mask_path, is_in_group
from rlds_builders.formats.instructions import choose_episode_instructions, decode_text
from rlds_builders.formats.robot_fields import select_instruction_fields
from rlds_builders.formats.source import ScannedSource, Source

STANDARD_COLUMNS = ("episode", "split", "length", "return", "ending", "instruction")
_MAX_CELL_VALUES = 64
_ENDING_NAMES = columns.to_object_array(["neither", "terminated", "truncated", "both", "invalid"])


def build_episode_table(source: Source, execution: Execution) -> Any:
    """Return a `pyarrow.Table` with one row per episode of `source`.

    The columns are `STANDARD_COLUMNS`, then the episode fields by path. `length` counts actions. Missing values are
    null. Images and arrays of more than `_MAX_CELL_VALUES` values are omitted.
    """
    source = source_scan.scan_readable_source(source, execution)
    headers, episode_fields = source.index.headers, _select_episode_fields(source.schema)
    task_results = source_scan.map_partitions(
        source, np.arange(len(source)), partial(_read_table_columns, source, episode_fields), execution
    )
    batch_columns = [columns_by_name for task_result in task_results for columns_by_name in task_result]

    def concatenate_column(name: str, field: Field) -> Array:
        return np.concatenate(
            [columns.create_zeros(field, 0), *(columns_by_name[name] for columns_by_name in batch_columns)]
        )

    split_names = np.empty(len(source), object)
    for name, indices in source.info.splits.items():
        split_names[indices] = name
    endings = _ENDING_NAMES[np.where(headers["invalid"], -1, headers["terminated"] + 2 * headers["truncated"])]
    has_returns = source_scan.select_scalar_reward(source.schema)
    arrow_columns = {
        "episode": pa.array(source.info.episodes.numbers, pa.int64()),
        "split": pa.array(split_names, pa.string()),
        "length": pa.array(count_actions(headers)),
        "return": pa.array(concatenate_column("return", Field("float64")))
        if has_returns
        else pa.nulls(len(source), pa.float64()),
        "ending": pa.array(endings, pa.string()),
        "instruction": pa.array(concatenate_column("instruction", Field(TEXT)), pa.string()),
    }
    if source.index.is_chunk.any():
        arrow_columns["step_offset"] = pa.array(source.index.step_offsets)
    for path, field in episode_fields.items():
        if not is_in_group(path, "present"):
            presence_mask = (
                concatenate_column(f"episode/{get_mask_path(path)}", Field("bool"))
                if get_mask_path(path) in episode_fields
                else None
            )
            arrow_column = _to_arrow_column(concatenate_column(f"episode/{path}", field), field, presence_mask)
            arrow_columns[f"episode/{path}" if path in STANDARD_COLUMNS else path] = arrow_column
    return pa.table(arrow_columns)


def _select_episode_fields(schema: Schema) -> dict[str, Field]:
    """Return the episode fields of `schema` that fit in a cell and are not covered by a standard column."""
    covered_paths = {*EPISODE_FIELDS.keys() - {"episode_id"}}
    instruction_schema = select_instruction_fields(schema)
    if not instruction_schema.steps and len(instruction_schema.episode) == 1:
        covered_paths |= instruction_schema.episode.keys()
    return {
        path: field
        for path, field in schema.episode.items()
        if path not in covered_paths
        and not (field.image or field.codec or field.is_ragged)
        and math.prod(field.resolve_shape(0)) <= _MAX_CELL_VALUES
    }


def _read_table_columns(
    source: ScannedSource, episode_fields: dict[str, Field], indices: Array
) -> list[dict[str, Array]]:
    reward_fields, instruction_schema = (
        source_scan.select_scalar_reward(source.schema),
        select_instruction_fields(source.schema),
    )

    def extract_columns(batch: EpisodeBatch) -> dict[str, Array]:
        columns_by_name = {f"episode/{path}": batch.episode[path] for path in episode_fields}
        columns_by_name["instruction"] = choose_episode_instructions(batch, instruction_schema)
        return columns_by_name | ({"return": source_scan.sum_rewards(batch, source)} if reward_fields else {})

    return list(
        map(
            extract_columns,
            source.read(
                indices, Schema(reward_fields | instruction_schema.steps, episode_fields | instruction_schema.episode)
            ),
        )
    )


def _to_arrow_column(column: Array, field: Field, presence_mask: Array | None) -> Any:
    """Convert `column` to Arrow, with each array flattened to a list and null where `presence_mask` is false."""
    if field.dtype == TEXT:
        column = columns.to_object_array(map(decode_text, column.flat)).reshape(column.shape)
    elif field.dtype == "float16":
        column = column.astype(np.float32)
    leaf_type = {TEXT: pa.string(), BYTES: pa.binary()}.get(field.dtype)
    arrow_column = arrow.from_numpy(
        columns.flatten_rows(column) if field.shape else column, leaf_type, is_fixed_size=False
    )
    return (
        arrow_column
        if presence_mask is None
        else arrow_column.take(pa.array(np.arange(len(column)), mask=~presence_mask))
    )
