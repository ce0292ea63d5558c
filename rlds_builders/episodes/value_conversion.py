"""Conversion of lists, scalars and arrays to columns, and inference and promotion of their fields."""

import copy
from typing import Any

import numpy as np

from rlds_builders.episodes import columns, images
from rlds_builders.episodes.frame_readers import FrameReference
from rlds_builders.episodes.schema import BYTES, TEXT, Array, Field
from rlds_builders.errors import DataError

IMMUTABLE_TYPES = (bool, int, float, str, bytes, np.number, np.bool_)


def as_column(rows: Any) -> Array:
    """Return the sequence `rows` as a column, preserving the type of its values."""
    if hasattr(rows, "__array__"):  # This includes PyTorch, JAX and TensorFlow tensors.
        rows = np.asarray(rows)
    else:
        rows = list(rows)
        first_leaf = rows
        while isinstance(first_leaf, list | tuple) and first_leaf:
            first_leaf = first_leaf[0]
        try:
            rows = np.array(rows, object if isinstance(first_leaf, str | bytes) else None)
        except ValueError:
            return columns.to_object_array(as_column(row) for row in rows)
    if rows.dtype.kind in "SUM":
        return (rows.astype(str) if rows.dtype.kind == "M" else rows).astype(object)
    if rows.dtype == object and rows.size and isinstance(rows.flat[0], list | tuple):
        return columns.to_object_array(as_column(row) for row in rows)
    return rows if rows.dtype.isnative else rows.astype(rows.dtype.newbyteorder("="))


def copy_value(value: Any) -> Any:
    """Return a copy of the array, list or scalar `value` that shares no mutable memory with it.

    Tensors become arrays.
    """
    if isinstance(value, (IMMUTABLE_TYPES, FrameReference)):
        return value
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.dtype != object or set(map(type, array.flat)) <= {str, bytes, FrameReference}:
            return array.copy()
        return columns.to_object_array(map(copy_value, array.flat)).reshape(array.shape)
    if type(value) in (list, tuple):
        is_flat = all(issubclass(item_type, IMMUTABLE_TYPES) for item_type in set(map(type, value)))
        return type(value)(value if is_flat else map(copy_value, value))
    return np.array(value) if isinstance(value, memoryview) else copy.deepcopy(value)


def infer_field(column: Array) -> Field:
    if column.dtype != object:
        return Field(column.dtype.name, column.shape[1:])
    first_value = column.flat[0] if column.size else ""
    if isinstance(first_value, np.ndarray):
        row_fields = {infer_field(row[None]) for row in column if row.size} or {infer_field(first_value[None])}
        field = row_fields.pop()
        for row_field in row_fields:
            field = promote_field(field, row_field)
        return field.replace(shape=(None, *field.shape[1:])) if None not in field.shape else field
    if not isinstance(first_value, str | bytes):
        raise DataError(
            f"expected numbers, text or bytes, found {type(first_value).__name__}. Other types cannot be stored."
        )
    return Field(TEXT if isinstance(first_value, str) else BYTES, column.shape[1:])


def promote_field(field: Field, other_field: Field) -> Field:
    """Return the narrowest field that can store the values of `field` and `other_field`.

    All schema inference uses this rule. Raise `DataError` if the fields differ in rank, or only one is a string.
    """
    if len(field.shape) != len(other_field.shape) or field.is_string != other_field.is_string:
        raise DataError(
            f"expected {field} as before, found {other_field}. All values of a field must have the same rank, and "
            "be either all numbers or all strings."
        )
    field = field.replace(
        shape=tuple(
            size if size == other_size else None
            for size, other_size in zip(field.shape, other_field.shape, strict=True)
        )
    )
    if field.dtype == other_field.dtype:
        return field.replace(codec="png") if field.codec and field.codec != other_field.codec else field
    if {field.dtype, other_field.dtype} == {"int64", "uint64"}:
        return field.replace(dtype="uint64")  # For example seeds, which NumPy's promotion to float64 would round.
    dtype = BYTES if field.is_string else np.promote_types(field.dtype, other_field.dtype).name
    return field.replace(dtype=dtype, image=False, codec=None)


def cast_column(column: Array, field: Field) -> Array:
    """Return `column` in the dtype or codec of `field`. Raise `DataError` if that would change a value."""
    if field.codec:
        return images.transcode_column(column, field, field)
    if field.is_ragged:
        return columns.to_object_array(_cast_array_exactly(np.asarray(row), field) for row in column)
    return _cast_array_exactly(column, field)


def _cast_array_exactly(values: Array, field: Field) -> Array:
    if field.dtype == BYTES and values.dtype == object:
        byte_strings = (value.encode() if isinstance(value, str) else value for value in values.flat)
        return columns.to_object_array(byte_strings).reshape(values.shape)
    if values.dtype == field.row_dtype:
        return values
    if values.size == 0:
        return values.astype(field.row_dtype)
    if object in (values.dtype, field.row_dtype):
        raise DataError(
            f"expected {field}, found {infer_field(values[None]).dtype}. Numbers and strings cannot be cast to "
            "each other."
        )
    with np.errstate(invalid="ignore", over="ignore"):
        cast_values = values.astype(field.dtype)
        is_exact = np.array_equal(cast_values.astype(values.dtype), values, equal_nan=True)
    if not is_exact or ((cast_values < 0) != (values < 0)).any():
        raise DataError(
            f"expected {field}, found {values.dtype} values that {field.dtype} cannot represent exactly. Use a "
            "dtype that can store them."
        )
    return cast_values
