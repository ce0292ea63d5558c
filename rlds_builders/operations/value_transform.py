"""The field rule for operations that change the values of actions and rewards."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import compute_action_mask
from rlds_builders.episodes.schema import Array, Field, get_mask_path
from rlds_builders.errors import UsageError
from rlds_builders.formats.source import ScannedSource
from rlds_builders.transforms.field_rules import FieldInput, FieldRule, cast_column
from rlds_builders.transforms.projected_source import FieldMapping, project_fields

# Takes a field's rows, flattened and cast to float64, and their `EpisodeBatch`, and returns the new rows.
RowFunction = Callable[[Array, EpisodeBatch], Array]


class ValueChangeRule(FieldRule):
    """A rule that applies `transform_rows` to the field at `path`. Padding steps and absent values remain zero.

    `extra_paths` are the other fields that `transform_rows` reads.
    """

    def __init__(
        self,
        source: ScannedSource,
        path: str,
        field: Field,
        transform_rows: RowFunction,
        extra_paths: Sequence[str] = (),
    ) -> None:
        step_fields = source.schema.steps
        self.field, self.inputs = field, [FieldInput(path, step_fields[path])]
        self._extra_inputs = [
            FieldInput(input_path, step_fields[input_path])
            for input_path in (get_mask_path(path), *extra_paths)
            if input_path in step_fields
        ]
        self._headers, self._transform_rows = source.index.headers, transform_rows

    def list_required_inputs(self, requested_field: Field) -> Sequence[FieldInput]:
        return [*self.inputs, *self._extra_inputs]

    def compute_column(self, batch: EpisodeBatch, requested_field: Field, per_step: bool, threads: int) -> Array:
        path = self.inputs[0].path
        has_value = compute_action_mask(self._headers[batch.indices]) & batch.steps.get(get_mask_path(path), True)
        rows = as_float64_vectors(batch.steps[path])
        new_rows = np.where(has_value[:, None], self._transform_rows(rows, batch), rows)
        return cast_column(new_rows.reshape(batch.steps[path].shape), self.field.dtype)


def apply_rules(source: ScannedSource, rules: Mapping[str, FieldRule], note: str) -> ScannedSource:
    """Return `source` with `rules` replacing the step fields at their paths, and with `note` added."""
    field_mapping = FieldMapping.create_identity(source.schema)
    field_mapping.steps |= rules
    field_mapping.notes.append(note)
    return project_fields(source, field_mapping)


def get_float_field(source: ScannedSource, path: str, key: str) -> Field:
    field = source.schema.steps[path]
    if not field.is_float:
        raise UsageError(
            f"{key}: expected a floating-point dtype for {path}, found {field}. Set `dtype: float32` for "
            f"{path} in a config."
        )
    return field


def as_float64_vectors(column: Array) -> Array:
    return columns.flatten_rows(column).astype(np.float64)
