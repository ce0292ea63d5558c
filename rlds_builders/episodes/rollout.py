"""`Rollout`, an episode as a format or a recorder produces it, without a schema, padding or RLDS flags."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlds_builders.episodes import columns, value_conversion
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import ABSENT, HEADER_DTYPE, OUTCOME_GROUPS, create_standard_batch
from rlds_builders.episodes.schema import Array, Field, Schema, get_mask_path, is_in_group
from rlds_builders.errors import DataError, SchemaMismatchError


@dataclass
class Rollout:
    """One episode, as a `RolloutSource` loads it.

    Columns start at step 0. Action, reward and discount have no row for the padding step. Any other column that is too
    short, or that only some episodes have, gets a presence mask. `discount` is optional.
    """

    id: str
    length: int  # In steps, including the step of the final observation.
    final: int  # The state of the final observation: `RECORDED`, `FILLER` or `ABSENT`.
    steps: dict[str, Array]
    episode: dict[str, Any] = dataclasses.field(default_factory=dict)  # One value per field; None means absent.
    terminated: bool = False
    truncated: bool = False
    invalid: bool = False

    def to_header(self, episode_index: int) -> tuple[int, int, int, bool, bool, bool]:
        return self.length, episode_index, self.final, self.terminated, self.truncated, self.invalid

    def build_episode_columns(self) -> dict[str, Array]:
        """Return the episode fields as single-row columns."""
        return {path: value_conversion.as_column([value]) for path, value in self.episode.items() if value is not None}

    def count_expected_rows(self, path: str) -> int:
        return self.length - (self.final != ABSENT and is_in_group(path, *OUTCOME_GROUPS))


def assemble_batch(
    rollouts: Sequence[Rollout], indices: Array, schema: Schema, requested_schema: Schema
) -> EpisodeBatch:
    """Return `rollouts` as a batch with the fields of `requested_schema`, a subset of the dataset's `schema`."""
    headers = np.array(list(map(Rollout.to_header, rollouts, indices.tolist())), HEADER_DTYPE)
    batch = create_standard_batch(headers)
    batch.episode["episode_id"] = columns.to_object_array(rollout.id for rollout in rollouts)
    episode_columns = [rollout.build_episode_columns() for rollout in rollouts]
    has_padding = headers["final"] != ABSENT
    step_columns = [rollout.steps for rollout in rollouts]
    _fill_columns(batch.steps, step_columns, batch.lengths, has_padding, schema.steps, requested_schema.steps)
    _fill_columns(
        batch.episode,
        episode_columns,
        np.ones(len(batch), np.int64),
        has_padding,
        schema.episode,
        requested_schema.episode,
    )
    return batch


def _fill_columns(
    output_columns: dict[str, Array],
    rollout_columns: Sequence[Mapping[str, Array]],
    lengths: Array,
    has_padding: Array,
    fields: Mapping[str, Field],
    requested_fields: Mapping[str, Field],
) -> None:
    """Concatenate each requested column into `output_columns`, with zeros and a mask where a rollout has no value."""
    for path in set().union(*rollout_columns) - fields.keys():
        if any(len(columns_by_path.get(path, ())) for columns_by_path in rollout_columns):
            raise SchemaMismatchError(
                f"field {path}: earlier episodes do not have this field; expected only the fields of the schema "
                "that was inferred from them."
            )
    start_rows = columns.compute_starts(lengths)

    def count_rows(path: str) -> Array:
        return np.array([len(columns_by_path.get(path, ())) for columns_by_path in rollout_columns])

    for path, field in requested_fields.items():
        row_counts = count_rows(path)
        if (row_counts > lengths).any():
            raise DataError(
                f"field {path}: expected at most {lengths[row_counts > lengths][0]} rows, found "
                f"{row_counts[row_counts > lengths][0]}. A field cannot have more rows than its episode has "
                "steps."
            )
        has_value = np.zeros(lengths.sum(), bool)
        has_value[columns.concatenate_ranges(start_rows, row_counts)] = True
        column = columns.create_zeros(field, 0)
        if row_counts.any():
            column = _concatenate_as_field(
                [columns_by_path[path] for columns_by_path in rollout_columns if len(columns_by_path.get(path, ()))],
                path,
                field,
            )
        # A column from `create_standard_batch`, whose defaults apply where a rollout has no value.
        if path in output_columns:
            output_columns[path] = output_columns[path].astype(field.row_dtype)
            output_columns[path][has_value] = column
            continue
        output_columns[path] = columns.scatter_rows(column, has_value, field)
        if is_in_group(path, "present") and (masked_path := path.removeprefix("present/")) in fields:
            output_columns[path][
                columns.concatenate_ranges(start_rows, np.where(row_counts, 0, count_rows(masked_path)))
            ] = True
        elif (
            get_mask_path(path) not in fields
            and (row_counts < lengths - has_padding * is_in_group(path, *OUTCOME_GROUPS)).any()
        ):
            raise SchemaMismatchError(
                f"field {path}: some steps or episodes have no value, but all earlier ones have one; expected "
                f"a value in every row, because the schema has no mask {get_mask_path(path)}."
            )


def _concatenate_as_field(arrays: Sequence[Array], path: str, field: Field) -> Array:
    array_types = {(array.dtype, array.shape[1:]) for array in arrays}
    try:
        if len(array_types) == 1:
            arrays = [np.concatenate(arrays) if len(arrays) > 1 else arrays[0]]
        cast_arrays = []
        for array in arrays:
            if (
                field.is_dense
                and array.dtype.kind in "biuf"
                and array.dtype != field.dtype
                and _needs_promotion(field, array)
            ):
                raise DataError(f"expected {field}, found {array.dtype}. Storing these values requires a wider dtype.")
            cast_arrays.append(value_conversion.cast_column(array, field))
            columns.validate_column(cast_arrays[-1], field, len(array))
    except DataError as error:
        raise SchemaMismatchError(f"field {path}: {error}") from None
    return np.concatenate(cast_arrays) if len(cast_arrays) > 1 else cast_arrays[0]


def _needs_promotion(field: Field, column: Array) -> bool:
    return value_conversion.promote_field(Field(field.dtype), Field(column.dtype.name)).dtype != field.dtype
