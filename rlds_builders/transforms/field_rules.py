"""Rules that compute a field of a transform from the fields of its parent."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from rlds_builders.episodes import columns, value_conversion
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.schema import BYTES, TEXT, Array, Field, Schema, join_segments
from rlds_builders.errors import DataError, UsageError
from rlds_builders.formats.instructions import choose_step_instructions, list_instruction_paths


@dataclass(frozen=True)
class FieldInput:
    """A step field or episode field of the parent source that a rule reads."""

    path: str
    field: Field
    is_step_field: bool = True

    def select_level(self, container: EpisodeBatch | Schema) -> dict[str, Any]:
        """Return the `steps` or `episode` dict of `container`, whichever contains this field."""
        return container.steps if self.is_step_field else container.episode

    def get_column(self, batch: EpisodeBatch, per_step: bool) -> Array:
        """Return this field's column in `batch`. If `per_step` is set, an episode field is repeated for each step."""
        if self.is_step_field:
            return batch.steps[self.path]
        return np.repeat(batch.episode[self.path], batch.lengths, axis=0) if per_step else batch.episode[self.path]


class FieldRule(ABC):
    """The base class of rules, each of which computes the output `field` from the parent's fields in `inputs`."""

    field: Field
    inputs: Sequence[FieldInput] = ()
    is_masked = True  # Whether the output is absent in the rows where an input is absent.

    def list_required_inputs(self, requested_field: Field) -> Sequence[FieldInput]:
        """Return the inputs that `compute_column` needs for `requested_field`, each with the codec to request."""
        return self.inputs

    def with_input_paths(self, get_path: Callable[[FieldInput], str]) -> Self:
        """Return a copy of this rule in which each of `inputs` has the path that `get_path` returns for that input.

        The field at the new path must have the same type.
        """
        rule = copy.copy(self)
        rule.inputs = [
            FieldInput(get_path(field_input), field_input.field, field_input.is_step_field)
            for field_input in self.inputs
        ]
        return rule

    @abstractmethod
    def compute_column(self, batch: EpisodeBatch, requested_field: Field, per_step: bool, threads: int) -> Array:
        """Return the output column for `batch` as `requested_field`, with a row per step if `per_step` is set."""


class CopyRule(FieldRule):
    """A rule that copies a field, optionally in the codec of `field`."""

    def __init__(self, field_input: FieldInput, field: Field | None = None) -> None:
        self.inputs = [field_input]
        self.field = field or field_input.field

    def list_required_inputs(self, requested_field: Field) -> Sequence[FieldInput]:
        (field_input,) = self.inputs
        # If `self.field` becomes JPEG, even raw pixels are decoded from that JPEG, to match the stored values.
        becomes_lossy = self.field.codec == "jpeg" != field_input.field.codec
        return [
            FieldInput(field_input.path, self.field if becomes_lossy else requested_field, field_input.is_step_field)
        ]

    def compute_column(self, batch: EpisodeBatch, requested_field: Field, per_step: bool, threads: int) -> Array:
        return self.inputs[0].get_column(batch, per_step)


class CastRule(FieldRule):
    """A rule that casts a field to `dtype`."""

    def __init__(self, field_input: FieldInput, dtype: str) -> None:
        if field_input.field.is_string != (dtype == TEXT):
            raise UsageError(
                f"{field_input.path} is {field_input.field}, which cannot be cast to {dtype}. Only strings can be "
                f"cast to {TEXT}, and only numbers to a numeric dtype. Change or remove `dtype`."
            )
        self.inputs = [FieldInput(field_input.path, field_input.field.replace(codec=None), field_input.is_step_field)]
        self.field = field_input.field.replace(dtype=dtype, image=False, codec=None)

    def compute_column(self, batch: EpisodeBatch, requested_field: Field, per_step: bool, threads: int) -> Array:
        column = self.inputs[0].get_column(batch, per_step)
        if self.field.is_ragged:
            return columns.to_object_array(cast_column(row, self.field.dtype) for row in column)
        return cast_column(column, self.field.dtype)


class JoinRule(FieldRule):
    """A rule that flattens `inputs` and concatenates them into one vector."""

    def __init__(self, inputs: Sequence[FieldInput], dtype: str | None) -> None:
        for field_input in inputs:
            if not field_input.field.is_dense:
                raise UsageError(
                    f"{field_input.path} is {field_input.field}, but only numeric fields of a fixed shape can be "
                    "joined. Remove this field from the fields to join."
                )
        if dtype == TEXT:
            input_paths = ", ".join(field_input.path for field_input in inputs)
            raise UsageError(
                f"`dtype: {dtype}` is invalid for joining {input_paths}; expected a numeric dtype, because the result "
                "is a numeric vector. Set a dtype such as float32, or remove `dtype`."
            )
        self.inputs = inputs
        width = sum(math.prod(field_input.field.resolve_shape(0)) for field_input in inputs)
        # `Field` keeps `names` only if every input has dimension names.
        names = tuple(name for field_input in inputs for name in field_input.field.names or ())
        dtype = dtype or np.result_type(*(field_input.field.dtype for field_input in inputs)).name
        self.field = Field(
            dtype, (width,), names=names or None, segments=join_segments(joined_input.field for joined_input in inputs)
        )

    def compute_column(self, batch: EpisodeBatch, requested_field: Field, per_step: bool, threads: int) -> Array:
        input_columns = [
            cast_column(field_input.get_column(batch, per_step), self.field.dtype) for field_input in self.inputs
        ]
        return np.concatenate(list(map(columns.flatten_rows, input_columns)), axis=1)


class CombinedMaskRule(FieldRule):
    """A rule for the mask of a field that has several masked inputs: the logical AND of `masks`."""

    field = Field("bool")

    def __init__(self, masks: Sequence[FieldInput]) -> None:
        self.inputs = masks

    def compute_column(self, batch: EpisodeBatch, requested_field: Field, per_step: bool, threads: int) -> Array:
        return np.logical_and.reduce([mask.get_column(batch, per_step) for mask in self.inputs])


class ConstantTextRule(FieldRule):
    """A rule for a constant `text`."""

    field = Field(TEXT)
    is_masked = False

    def __init__(self, text: str) -> None:
        self.text = text

    def compute_column(self, batch: EpisodeBatch, requested_field: Field, per_step: bool, threads: int) -> Array:
        return np.full(batch.lengths.sum() if per_step else len(batch), self.text, object)


class InstructionRule(ConstantTextRule):
    """A rule for each step's instruction, from the instruction fields of `schema`, or else `default`."""

    def __init__(self, schema: Schema, default: str = "") -> None:
        super().__init__(default)
        self._schema = schema
        self.inputs = [
            FieldInput(path, (schema.steps if is_step_field else schema.episode)[path], is_step_field)
            for path, is_step_field in list_instruction_paths(schema)
        ]

    def compute_column(self, batch: EpisodeBatch, requested_field: Field, per_step: bool, threads: int) -> Array:
        decoded_batch = EpisodeBatch(batch.lengths, {}, {})
        for field_input in self.inputs:  # The cast rejects bytes that are not UTF-8.
            field_input.select_level(decoded_batch)[field_input.path] = cast_column(
                field_input.select_level(batch)[field_input.path], TEXT
            )
        texts = choose_step_instructions(decoded_batch, self._schema)
        texts[texts == ""] = self.text
        return texts


def cast_column(column: Array, dtype: str) -> Array:
    """Return `column` as `dtype`. Floats may be rounded; any other change of a value raises `DataError`."""
    if dtype == TEXT:
        return columns.to_object_array(map(_decode_utf8, column.flat)).reshape(column.shape)
    if not dtype.startswith("float"):
        return value_conversion.cast_column(column, Field(dtype, column.shape[1:]))
    with np.errstate(over="ignore", invalid="ignore"):
        float_column = column.astype(dtype, copy=False)
    if float_column is not column and (has_overflow := np.isinf(float_column) & ~np.isinf(column)).any():
        raise DataError(
            f"expected values within the range of {dtype}, found {column[has_overflow][0]}. Use a wider dtype, "
            "or rescale or drop the field."
        )
    return float_column


def _decode_utf8(value: Any) -> str:
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        raise DataError(
            f"expected UTF-8 text, found the {BYTES} {value[:40]!r}. Store the text as UTF-8, or drop the "
            "field in a config."
        ) from None
