"""The buffer for the current episode's steps. Insertion runs at every step, so its fast path copies a value once."""

from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

import numpy as np

from rlds_builders.episodes import columns, schema_inference, value_conversion
from rlds_builders.episodes.headers import CORE_GROUPS, OUTCOME_GROUPS
from rlds_builders.episodes.schema import TEXT, Array, Field
from rlds_builders.episodes.type_suffixes import add_type_suffix, get_type_class
from rlds_builders.errors import DataError, add_error_context
from rlds_builders.recording.episode_assembly import RecordedColumn
from rlds_builders.recording.image_encoder import BackgroundImageEncoder, PendingImage
from rlds_builders.recording.type_conflicts import GROUP_TYPE_CLASS, TypeClassConflictError
from rlds_builders.recording.typing_rules import TypingRules, reject_reserved_path

_MAX_DEPTH = 32
_MAX_FIELDS = 10_000
_GROUP_TYPES = (dict, tuple)
_MAX_EXACT_FLOAT64_INTEGER = 2**53


class _FieldBuffer:
    """One field's values by step index. The buffer is reused across episodes, which preserves the inferred `field`."""

    __slots__ = ("dtype", "field", "image_field", "is_core", "keys", "path", "shape", "value_type", "values_by_step")

    def __init__(self, keys: tuple[str, ...]) -> None:
        self.keys = keys
        self.path = "/".join(keys)
        self.is_core = keys[0] in CORE_GROUPS
        self.values_by_step: dict[int, Any] = {}
        self.field: Field | None = None
        # The fast path skips validation for a value of `value_type` that, if it is an array, also has `dtype` and
        # `shape`.
        self.value_type: Any = None
        self.dtype: Any = None
        self.shape: Any = None
        self.image_field: Field | None = None  # Set if an array of `dtype` and `shape` is a single image.

    def validate_value(self, value: Any, rules: TypingRules) -> Any:
        """Validate `value` against `rules` and the field's earlier values, and return the value to store."""
        try:
            input_column = value_conversion.as_column([np.asarray(value)] if hasattr(value, "__array__") else [value])
            if input_column.dtype is self.dtype and input_column.shape[1:] == self.shape and not self.image_field:
                return input_column[0]  # A list or tensor with the same dtype and shape as earlier values.
            value_conversion.infer_field(input_column)
        except (DataError, TypeError, ValueError, RuntimeError) as error:
            if self.is_core:
                cause = "" if isinstance(error, DataError) else f" {error}"
                raise DataError(f"expected an array, a number or text, found {type(value).__name__}.{cause}") from None
            # Any other object in a non-core field, such as `infos`, is stored as `str(value)`.
            return self.validate_value(str(value), rules)
        column, field = rules.resolve_column_type(self.path, input_column, allow_rounding=not hasattr(value, "dtype"))
        self._merge_field(field)
        if field.codec:
            if type(value) is np.ndarray and value.dtype == field.dtype and not field.row_shape:
                self.value_type, self.dtype, self.shape, self.image_field = np.ndarray, value.dtype, value.shape, field
            return value_conversion.cast_column(column, field)[0]
        # With `rules.strict`, a dtype mismatch requires a cast that may fail for any value, so the fast path in
        # `_insert_values` stays disabled.
        if column.dtype == input_column.dtype or not rules.strict:
            if isinstance(value, value_conversion.IMMUTABLE_TYPES):
                self.value_type = type(value)
            elif input_column.dtype != object:
                self.value_type, self.dtype, self.shape = np.ndarray, input_column.dtype, input_column.shape[1:]
        return column[0]

    def _merge_field(self, field: Field) -> None:
        """Promote `self.field` to also represent `field`. Raise `DataError` if the two fields are incompatible."""
        previous_field = self.field or field
        if get_type_class(previous_field) != get_type_class(field):
            raise TypeClassConflictError(
                f"expected {previous_field} as in earlier steps, found {field}. Pass the same type in every step.",
                get_type_class(field),
            )
        if self.is_core and not schema_inference.is_shape_compatible(previous_field, field):
            raise DataError(
                f"expected {previous_field} as in earlier steps, found {field}. Declare a variable shape in schema."
            )
        self.field = (
            previous_field if previous_field == field else value_conversion.promote_field(previous_field, field)
        )

    def to_recorded_column(self, rules: TypingRules) -> RecordedColumn:
        assert self.field
        field = self.field
        step_values: Iterable[Any] = self.values_by_step.values()
        if self.image_field and not field.codec:
            step_values = [value.encode() if isinstance(value, PendingImage) else value for value in step_values]
        column = columns.to_object_array(step_values) if self.image_field else value_conversion.as_column(step_values)
        if (
            column.dtype.char in "dO"
            and get_type_class(field) == "number"
            and (abs(column) >= _MAX_EXACT_FLOAT64_INTEGER).any()
        ):
            column = self._convert_large_integers(column)
            field = Field(TEXT) if column.dtype == object else field
        if field.is_string:
            column = value_conversion.cast_column(column, field)
        elif not field.codec:
            column, field = rules.resolve_column_type(self.path, column, allow_rounding=False)
            column = value_conversion.cast_column(column, field) if field.is_ragged else column
        if "/" in "".join(self.keys):
            field = field.replace(keys=self.keys)
        is_prefix = next(reversed(self.values_by_step)) == len(self.values_by_step) - 1
        return RecordedColumn(field, column, None if is_prefix else np.fromiter(self.values_by_step, np.int64))

    def _convert_large_integers(self, column: Array) -> Array:
        """Return `column` as uint64 or text if NumPy rounded its values, which happens to integers outside int64."""
        integers = [int(value) for value in self.values_by_step.values() if isinstance(value, int | np.integer)]
        if len(integers) == len(column) and min(integers) >= 0 and max(integers) < 2**64:
            return np.array(integers, np.uint64)
        if column.dtype != object and all(float(integer) == integer for integer in integers):
            return column
        if self.is_core:
            # `Decimal` formats integers of any size, unlike `str` and `float`.
            range_text = f" from {Decimal(min(integers)):.20g} to {Decimal(max(integers)):.20g}" if integers else ""
            raise DataError(
                f"expected numbers that all fit int64, uint64 or float64, found integers{range_text}. Convert the "
                "values to float or text."
            )
        return value_conversion.as_column([str(value) for value in self.values_by_step.values()])


class StepBuffer:
    def __init__(self, rules: TypingRules) -> None:
        self.step_count = 0
        self.tuple_paths: set[str] = set()
        self._rules = rules
        self._image_encoder = BackgroundImageEncoder()
        self._root: dict[Any, Any] = {}  # Maps each name to a `_FieldBuffer` or to a nested dict.
        self._columns: dict[str, _FieldBuffer] = {}
        self._core_columns: list[_FieldBuffer] = []
        self._has_fixed_core_fields = False

    def add_step(self, fields: Mapping[str, Any]) -> None:
        """Append a step with the values in `fields`. On an error, the buffer is unchanged."""
        step_index = self.step_count
        for field_buffer in self._core_columns:
            if len(field_buffer.values_by_step) != step_index:
                raise DataError(
                    f"step {step_index - 1}, field {field_buffer.path}: expected a value, as in the other steps, found "
                    "none. Pass the value to update_step() before the next add_step()."
                )
        self._has_fixed_core_fields |= step_index > 0
        self.step_count += 1
        try:
            self._insert_values(self._root, fields.items(), (), step_index)
        except BaseException:
            self.truncate_steps(step_index)
            raise

    def update_step(self, fields: Mapping[str, Any]) -> None:
        self._insert_values(self._root, fields.items(), (), self.step_count - 1)

    def _insert_values(
        self, node: dict[Any, Any], members: Iterable[tuple[Any, Any]], keys: tuple[str, ...], step_index: int
    ) -> None:
        """Store `members`, the (name, value) pairs of the group at `keys`, under `node` for `step_index`."""
        for name, value in members:
            column = node.get(name)
            if type(column) is _FieldBuffer and type(value) is column.value_type:
                if column.value_type is not np.ndarray:
                    column.values_by_step[step_index] = value
                    continue
                if value.dtype is column.dtype and value.shape == column.shape:
                    array_copy = value.copy()
                    column.values_by_step[step_index] = (
                        self._image_encoder.submit_image(array_copy, column.image_field)
                        if column.image_field
                        else array_copy
                    )
                    continue
            if type(column) is dict and isinstance(value, _GROUP_TYPES):
                nested_members = value.items() if isinstance(value, dict) else enumerate(value)
                self._insert_values(column, nested_members, (*keys, str(name)), step_index)
            elif value is not None:
                self._insert_with_validation(node, name, value, (*keys, str(name)), step_index)

    def _insert_with_validation(
        self, node: dict[Any, Any], name: Any, value: Any, keys: tuple[str, ...], step_index: int
    ) -> None:
        """Store a `value` that the fast path does not handle, and create the child `name` of `node` if necessary.

        Unless `_rules.strict` is true, a non-core value of a conflicting type class is stored in a sibling field.
        """
        path = "/".join(keys)
        members = self._get_group_members(path, value)
        if members is None and isinstance(value, list) and not value and keys[0] not in CORE_GROUPS:
            return  # An empty list has no dtype. The presence mask marks it as absent.
        with add_error_context(f"step {step_index}, field {path}"):
            child = node[name] if name in node else self._create_node(keys, is_group=members is not None)
            try:
                if (members is not None) != (type(child) is dict):
                    type_class = GROUP_TYPE_CLASS if members is not None else self._infer_type_class(keys, value)
                    expected, actual = ("a value", "a group") if members is not None else ("a group", "a value")
                    raise TypeClassConflictError(
                        f"expected {expected} as in earlier steps, found {actual}. Use the same nesting in every step.",
                        type_class,
                    )
                if members is None:
                    child.values_by_step[step_index] = child.validate_value(value, self._rules)
            except TypeClassConflictError as conflict:
                if keys[0] in CORE_GROUPS or self._rules.strict:
                    raise
                name = add_type_suffix(name, conflict.type_class)
                self._insert_with_validation(node, name, value, (*keys[:-1], name), step_index)
                return
        if name not in node:
            node[name] = child
            if members is None:
                self._columns[child.path] = child
                self._core_columns += [child] * child.is_core
        if members is not None:
            if not isinstance(value, Mapping):
                self.tuple_paths.add(path)
            self._insert_values(child, members, keys, step_index)

    def _infer_type_class(self, keys: tuple[str, ...], value: Any) -> str:
        (temporary_buffer := _FieldBuffer(keys)).validate_value(value, self._rules)
        assert temporary_buffer.field
        return get_type_class(temporary_buffer.field)

    def _get_group_members(self, path: str, value: Any) -> Iterable[tuple[Any, Any]] | None:
        """Return the (name, value) pairs of `value` if it is a group at `path`, or None if it is a single value."""
        if isinstance(value, Mapping):
            return value.items()
        if path in self._rules.declared_schema.tuples:  # Gymnasium's `Tuple` space also accepts a list or an array.
            return enumerate(value) if isinstance(value, list | tuple) or np.ndim(value) else None
        if not isinstance(value, list | tuple) or self._rules.get_declared_field(path):
            return None
        return enumerate(value) if isinstance(value, tuple) or (value and isinstance(value[0], Mapping)) else None

    def _create_node(self, keys: tuple[str, ...], is_group: bool) -> Any:
        reject_reserved_path(keys[0])
        if len(keys) > _MAX_DEPTH or len(self._columns) >= _MAX_FIELDS:
            raise DataError(
                f"expected at most {_MAX_FIELDS:,} fields, nested at most {_MAX_DEPTH} deep; found field "
                f"{len(self._columns) + 1:,} at depth {len(keys)}. Record fewer keys, or combine their values "
                "into arrays."
            )
        if is_group:
            return {}
        if keys[0] in CORE_GROUPS and self._has_fixed_core_fields:
            raise DataError(
                "earlier steps do not have this field, but observation, action, reward and discount must have "
                "the same fields in every step. Pass the field from the first step on, or record it under "
                "infos."
            )
        if (field_buffer := _FieldBuffer(keys)).path in self._columns:
            raise DataError(
                "expected one field with this path, found two with different nesting: the keys "
                f"{self._columns[field_buffer.path].keys} and {keys}. Rename one of the keys."
            )
        return field_buffer

    def truncate_steps(self, step_count: int) -> None:
        """Keep only the first `step_count` steps."""
        self.step_count = step_count
        for field_buffer in self._columns.values():
            if step_count:
                field_buffer.values_by_step.pop(step_count, None)
            else:
                field_buffer.values_by_step.clear()
        if not step_count and not self._has_fixed_core_fields:  # A rejected first step must not determine the fields.
            self._root, self._columns, self._core_columns = {}, {}, []

    def drop_incomplete_step(self) -> None:
        """Roll back to the last complete observation, after a recording was interrupted within a step."""
        incomplete_buffers = [
            field_buffer for field_buffer in self._core_columns if len(field_buffer.values_by_step) < self.step_count
        ]
        if any(field_buffer.keys[0] == "observation" for field_buffer in incomplete_buffers):
            self.truncate_steps(self.step_count - 1)
        elif incomplete_buffers:
            for field_buffer in self._core_columns:
                if field_buffer.keys[0] in OUTCOME_GROUPS:
                    field_buffer.values_by_step.pop(self.step_count - 1, None)

    def to_recorded_columns(self) -> dict[str, RecordedColumn]:
        """Return the columns by path.

        Images may be `PendingImage`s, so that `end_episode` need not wait for encoding.
        """
        recorded_columns = {}
        for field_buffer in self._columns.values():
            if field_buffer.values_by_step:
                with add_error_context(f"field {field_buffer.path}"):
                    recorded_columns[field_buffer.path] = field_buffer.to_recorded_column(self._rules)
        return recorded_columns
