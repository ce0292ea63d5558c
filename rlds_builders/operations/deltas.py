"""The operation that converts absolute actions to deltas."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

import numpy as np
import pydantic

from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.field_patterns import match_field_paths
from rlds_builders.episodes.headers import count_actions
from rlds_builders.episodes.schema import Array, Schema
from rlds_builders.errors import UsageError
from rlds_builders.formats.source import ScannedSource
from rlds_builders.operations.base import Operation, OperationContext
from rlds_builders.operations.dimension_masks import ActionDimensions
from rlds_builders.operations.option_types import DimensionList, FieldPath
from rlds_builders.operations.options import Dimensions, Option
from rlds_builders.operations.value_transform import ValueChangeRule, apply_rules, as_float64_vectors, get_float_field
from rlds_builders.option_syntax import format_flag_name
from rlds_builders.transforms.parent_episodes import ParentEpisodes


class ToDeltasOperation(Operation):
    order = 110

    to_deltas: Annotated[
        DimensionList, Option("Convert these absolute action dimensions to deltas, such as 0-5.", "DIMS", Dimensions)
    ] = pydantic.Field(default_factory=list)
    relative_to: Annotated[
        FieldPath | None, Option("With --to-deltas, subtract this field instead of the previous action.", "FIELD", str)
    ] = None

    def model_post_init(self, context: Any, /) -> None:
        if self.relative_to and not self.to_deltas:
            raise UsageError(
                f"relative_to is {self.relative_to}, which requires {format_flag_name('to_deltas')} to specify "
                f"the dimensions. Add {format_flag_name('to_deltas')}, or remove relative_to."
            )

    def apply(self, source: ScannedSource, context: OperationContext) -> ScannedSource:
        relative_to = self.relative_to
        dimensions, rules = ActionDimensions(source.schema), {}
        mask = dimensions.to_mask(self.to_deltas, "to_deltas")
        for path, field_mask in dimensions.split_mask_by_field(mask).items():
            field = get_float_field(source, path, "to_deltas").mark_deltas(np.flatnonzero(field_mask).tolist())
            if relative_to:
                _require_reference_field(
                    source.schema, relative_to, field_mask, len(dimensions.split_mask_by_field(mask))
                )
            if field.bounds:
                lower_bound, upper_bound = field.bounds
                max_delta, shaped_mask = (
                    np.inf if relative_to else np.subtract(upper_bound, lower_bound),
                    field_mask.reshape(field.resolve_shape(0)),
                )
                bounds = (
                    np.where(shaped_mask, np.negative(max_delta), lower_bound),
                    np.where(shaped_mask, max_delta, upper_bound),
                )
                field = field.replace(bounds=tuple(bound.astype(field.dtype) for bound in bounds))
            if relative_to:
                rules[path] = ValueChangeRule(
                    source, path, field, partial(_subtract_field, field_mask, relative_to), [relative_to]
                )
            else:
                transform_rows = partial(_subtract_previous, field_mask, _read_preceding_actions(source, path))
                rules[path] = ValueChangeRule(source, path, field, transform_rows)
        context.delta_dimensions = [*(context.delta_dimensions or ()), *self.to_deltas]
        reference_name = relative_to or "the previous action, and 0 in the first step"
        return apply_rules(
            source, rules, f"Action dimensions {dimensions.format_mask(mask)}: the difference from {reference_name}."
        )


def _require_reference_field(schema: Schema, path: str, field_mask: Array, action_field_count: int) -> None:
    """Raise `UsageError` unless the field at `path` in `schema` is a vector that covers `field_mask`, and
    `action_field_count` is 1.
    """
    match_field_paths(path, schema.steps, "relative_to", is_required=True)
    field, min_width = schema.steps.get(path), np.flatnonzero(field_mask)[-1] + 1
    if action_field_count > 1:
        raise UsageError(
            "relative_to: expected to_deltas to select dimensions of 1 action field, found "
            f"{action_field_count} fields. Select the dimensions of one field."
        )
    if not field or not field.is_dense or len(field.shape) > 1 or (*field.resolve_shape(0), 1)[0] < min_width:
        actual = field or "a group"
        raise UsageError(
            f"relative_to: expected a vector of {min_width} or more numbers in {path}, found {actual}. Choose "
            "another field, or fewer to_deltas dimensions."
        )


def _read_preceding_actions(source: ScannedSource, path: str) -> dict[int, Array]:
    """Return, by index, the last row of the field at `path` in the preceding chunk of each chunk of `source`.

    The first chunk of an episode has no entry.
    """
    if not source.index.step_offsets.any():
        return {}
    chunk_order = ParentEpisodes(source, "to_deltas").chunk_order
    offsets, action_counts = np.flatnonzero(source.index.step_offsets[chunk_order]), count_actions(source.index.headers)
    last_actions = (
        row
        for batch in source.read(chunk_order[offsets - 1], source.schema.select_fields([path]))
        for row in as_float64_vectors(batch.steps[path][batch.starts + action_counts[batch.indices] - 1])
    )
    return dict(zip(chunk_order[offsets].tolist(), last_actions, strict=True))


def _subtract_previous(mask: Array, preceding_actions: Mapping[int, Array], rows: Array, batch: EpisodeBatch) -> Array:
    reference_rows, has_steps = np.roll(rows, 1, axis=0), batch.lengths > 0
    reference_rows[batch.starts[has_steps]] = rows[batch.starts[has_steps]]
    if preceding_actions:
        for index, start_row in zip(batch.indices[has_steps].tolist(), batch.starts[has_steps].tolist(), strict=True):
            reference_rows[start_row] = preceding_actions.get(index, rows[start_row])
    return _subtract_references(mask, rows, reference_rows)


def _subtract_field(mask: Array, path: str, rows: Array, batch: EpisodeBatch) -> Array:
    return _subtract_references(mask, rows, as_float64_vectors(batch.steps[path]))


def _subtract_references(mask: Array, rows: Array, reference_rows: Array) -> Array:
    delta_rows = rows.copy()
    delta_rows[:, mask] -= reference_rows[:, np.flatnonzero(mask)]
    return delta_rows
