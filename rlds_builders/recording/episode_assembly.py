"""Assembles a recorded episode into an RLDS-aligned batch, with its padding step, flags and presence masks."""

import os
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import (
    ABSENT,
    DISCOUNT_FIELD,
    EPISODE_FIELDS,
    FLAG_FIELDS,
    HEADER_DTYPE,
    OUTCOME_GROUPS,
    RECORDED,
    create_standard_batch,
)
from rlds_builders.episodes.schema import Array, Field, Schema, get_mask_path
from rlds_builders.episodes.schema_inference import MASK_FIELD
from rlds_builders.errors import DataError


class RecordedColumn(NamedTuple):
    field: Field
    column: Array
    step_indices: Array | None = None  # The steps that have a value, or None for the first `len(column)` steps.


class EndingFlags(NamedTuple):
    terminated: bool
    truncated: bool
    invalid: bool


def assemble_episode(
    step_columns: Mapping[str, RecordedColumn],
    episode_columns: Mapping[str, RecordedColumn],
    step_count: int,
    ending: EndingFlags,
    tuple_paths: frozenset[str],
) -> tuple[EpisodeBatch, Schema]:
    """Return the batch and schema of an episode of `step_count` steps, from `step_columns` and `episode_columns`.

    The last step is a final observation if it is the only step without an action, reward and discount.
    """
    if not step_columns:
        raise DataError(
            "expected an episode with at least one step, found 0 steps. Add a step before the episode ends."
        )
    groups = {path: path.partition("/")[0] for path in step_columns}
    outcome_counts = [len(step_columns[path].column) for path, group in groups.items() if group in OUTCOME_GROUPS]
    action_count = step_count - (step_count - 1 in outcome_counts[:1])
    batch = create_standard_batch(
        np.array([(step_count, 0, ABSENT if action_count == step_count else RECORDED, *ending)], HEADER_DTYPE)
    )
    batch.episode["episode_id"] = columns.to_object_array([os.urandom(16).hex()])
    batch.episode |= {path: recorded_column.column for path, recorded_column in episode_columns.items()}
    step_fields = {}
    for path, (field, column, step_indices) in step_columns.items():
        expected_count = action_count if groups[path] in OUTCOME_GROUPS else step_count
        if len(column) != expected_count and (groups[path] == "observation" or groups[path] in OUTCOME_GROUPS):
            raise DataError(
                f"field {path}: expected {expected_count} values for {step_count} steps, found {len(column)} "
                "values. An episode with T actions needs T rewards and discounts, and T or T + 1 observations."
            )
        step_fields[path] = field
        if len(column) == step_count:
            batch.steps[path] = column
            continue
        present_rows = slice(len(column)) if step_indices is None else step_indices
        batch.steps[path] = columns.create_zeros(field, step_count)
        batch.steps[path][present_rows] = column
        if len(column) < expected_count:
            step_fields[get_mask_path(path)] = MASK_FIELD.replace(keys=field.keys and ("present", *field.keys))
            batch.steps[get_mask_path(path)] = np.zeros(step_count, bool)
            batch.steps[get_mask_path(path)][present_rows] = True
    if "discount" not in groups.values():
        step_fields["discount"] = DISCOUNT_FIELD
    episode_fields = EPISODE_FIELDS | {path: recorded_column.field for path, recorded_column in episode_columns.items()}
    return batch, Schema(step_fields | FLAG_FIELDS, episode_fields, tuple_paths)
