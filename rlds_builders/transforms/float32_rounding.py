"""The `float32` option: rounding float64 fields, unless the rounding error or range makes the values unusable."""

from collections.abc import Collection

import numpy as np

from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.schema import Array, Field, Schema, is_in_group
from rlds_builders.errors import LossError
from rlds_builders.formats.source import ScannedSource
from rlds_builders.option_syntax import format_flags
from rlds_builders.transforms.field_rules import FieldInput, FieldRule
from rlds_builders.transforms.projected_source import FieldMapping, project_fields

_MIN_CHECKED_MAGNITUDE = 2.0**15  # Below this magnitude, the rounding error is less than 0.001.
_MAX_EXACT_INTEGER = 2.0**24  # Above this magnitude, float32 cannot represent every integer.
_MIN_STEP_ULPS = 16  # Minimum difference between the values of consecutive steps, in float32 ULPs.


class Float32RoundingRule(FieldRule):
    """A rule that rounds a float64 field to float32. Excessive loss raises `LossError`, which ends with `remedy`."""

    def __init__(self, field_input: FieldInput, remedy: str) -> None:
        bounds = field_input.field.bounds and (
            _to_float32(field_input.field.bounds[0]),
            _to_float32(field_input.field.bounds[1]),
        )
        self.inputs, self.field = [field_input], field_input.field.replace(dtype="float32", bounds=bounds)
        self._remedy = remedy

    def compute_column(self, batch: EpisodeBatch, requested_field: Field, per_step: bool, threads: int) -> Array:
        (field_input,) = self.inputs
        column = values = field_input.get_column(batch, per_step)
        if self.field.is_ragged:
            values = np.concatenate([np.zeros(0), *(row.ravel() for row in column)])
        is_time_series = per_step and not self.field.is_ragged
        if (
            value := _find_unrepresentable_value(
                values, batch.lengths if is_time_series else np.ones(len(values), np.int64)
            )
        ) is not None:
            raise LossError(
                f"field {'steps/' * per_step}{field_input.path}: float32 has too little precision or range: "
                f"the value {value!r} would become {float(_to_float32(value))!r}. {self._remedy}"
            )
        return columns.to_object_array(map(_to_float32, column)) if self.field.is_ragged else _to_float32(column)


def round_to_float32(source: ScannedSource, exact_paths: Collection[str] = ()) -> ScannedSource:
    """Return `source` with float32 instead of float64, except for the fields and groups in `exact_paths`."""
    remedy = f"Omit {format_flags(float32=True)}, or keep that field exact with `dtype: float64` in a config."
    field_mapping, rules = (
        FieldMapping.create_identity(source.schema),
        _create_rules(source.schema, remedy, exact_paths),
    )
    for rule in rules:
        (field_mapping.steps if rule.inputs[0].is_step_field else field_mapping.episode)[rule.inputs[0].path] = rule
    if rounded_keys := ["steps/" * rule.inputs[0].is_step_field + rule.inputs[0].path for rule in rules]:
        field_mapping.notes.append(f"Rounded to float32: {', '.join(rounded_keys)}.")
    # Rounded values stay within the stored observation and action spaces, so restore `source.info.metadata`, from which
    # a dtype change removes those spaces.
    return project_fields(source, field_mapping).with_info(metadata=source.info.metadata)


def _create_rules(schema: Schema, remedy: str = "", exact_paths: Collection[str] = ()) -> list[Float32RoundingRule]:
    return [
        Float32RoundingRule(FieldInput(path, field, is_step_field), remedy)
        for is_step_field, fields in ((True, schema.steps), (False, schema.episode))
        for path, field in fields.items()
        if field.dtype == "float64" and not is_in_group(path, *exact_paths)
    ]


def to_float32_schema(schema: Schema) -> Schema:
    """Return `schema` with float32 instead of float64."""
    float32_schema = Schema(dict(schema.steps), dict(schema.episode), schema.tuples)
    for rule in _create_rules(schema):
        rule.inputs[0].select_level(float32_schema)[rule.inputs[0].path] = rule.field
    return float32_schema


def round_batch(batch: EpisodeBatch, stored_schema: Schema, requested_schema: Schema, remedy: str) -> EpisodeBatch:
    """Return `batch`, which has `stored_schema`, in the dtypes of `requested_schema`. `remedy` ends a `LossError`."""
    rounded_batch = EpisodeBatch(batch.lengths, dict(batch.steps), dict(batch.episode), batch.indices)
    for rule in _create_rules(stored_schema, remedy):
        (field_input,) = rule.inputs
        if field_input.select_level(requested_schema).get(field_input.path) == rule.field:
            field_input.select_level(rounded_batch)[field_input.path] = rule.compute_column(
                batch, rule.field, field_input.is_step_field, threads=1
            )
    return rounded_batch


def _to_float32(values: object) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(values).astype(np.float32)


def _find_unrepresentable_value(column: Array, lengths: Array) -> float | None:
    """Return a value of `column` that float32 cannot represent adequately, or None. `lengths` delimit the episodes.

    Such a value overflows, or is so large that most differences between steps are below `_MIN_STEP_ULPS`, as in a
    clock. In a constant dimension, such as a start time, any inexact value of at least `_MAX_EXACT_INTEGER` counts.
    """
    if not (np.abs(column) >= _MIN_CHECKED_MAGNITUDE).any():
        return None
    values = column.reshape(len(column), -1)
    rounded_values = _to_float32(values)
    with np.errstate(invalid="ignore", over="ignore"):
        is_inexact = np.isfinite(values) & (np.abs(values) >= _MIN_CHECKED_MAGNITUDE) & (rounded_values != values)
        step_differences = np.abs(columns.compute_step_differences(values, lengths))
        is_changing = step_differences > 0
        is_unresolved = (
            is_inexact & is_changing & (step_differences < _MIN_STEP_ULPS * np.spacing(np.abs(rounded_values)))
        )
    is_unrepresentable = is_unresolved & (2 * is_unresolved.sum(axis=0) > is_changing.sum(axis=0))
    is_unrepresentable |= is_inexact & (
        np.isinf(rounded_values) | (~is_changing.any(axis=0) & (np.abs(values) >= _MAX_EXACT_INTEGER))
    )
    return float(values[is_unrepresentable][0]) if is_unrepresentable.any() else None
