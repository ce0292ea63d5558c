"""Functions that create, index, validate and compare columns: NumPy arrays with one row per step or episode."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rlds_builders.episodes import images
from rlds_builders.episodes.schema import BYTES, LAZY_CODEC, TEXT, Array, Field
from rlds_builders.errors import DataError


def to_object_array(values: Iterable[Any]) -> Array:
    """Return a 1-D object array of `values`. `np.array` would stack arrays and strip trailing NULs from bytes."""
    return np.fromiter(values, object)


def create_zeros(field: Field, row_count: int) -> Array:
    """Return `row_count` placeholder rows for `field`: zeros, empty strings or black images."""
    if field.is_dense:
        return np.zeros((row_count, *field.resolve_shape(0)), field.dtype)
    fill_value = images.create_black_image(field) if field.codec else {TEXT: "", BYTES: b""}.get(field.dtype, 0)
    row = np.empty(field.resolve_shape(0), field.row_dtype)
    row.fill(fill_value)
    return to_object_array([row] * row_count) if field.is_ragged else np.repeat(row[None], row_count, axis=0)


def scatter_rows(column: Array, mask: Array, field: Field) -> Array:
    """Return a column that has the rows of `column` where `mask` is true, and zeros elsewhere."""
    if len(column) == len(mask):
        return column
    scattered_column = create_zeros(field, len(mask))
    if len(column):
        _as_void_rows(scattered_column)[mask] = _as_void_rows(column)
    return scattered_column


def select_rows(column: Array, mask: Array) -> Array:
    """Return `column[mask]` for a boolean `mask`, faster than NumPy's indexing."""
    selected_rows = _as_void_rows(column).compress(mask, axis=0)
    return selected_rows.view(column.dtype).reshape(len(selected_rows), *column.shape[1:])


def _as_void_rows(column: Array) -> Array:
    """Return a view of `column` with one void scalar per row, which NumPy copies several times faster."""
    if column.ndim == 1 or column.dtype == object or column[:1].size == 0:
        return column
    matrix = np.ascontiguousarray(column).reshape(len(column), -1)
    return matrix.view(f"V{matrix[0].nbytes}")[:, 0]


def compute_starts(lengths: Array) -> Array:
    """Return the start offset of each segment, for concatenated segments with `lengths`."""
    return np.cumsum(lengths) - lengths


def concatenate_optional_arrays(arrays: Sequence[Array | None]) -> Array | None:
    """Return the concatenation of `arrays` as an object array, or None if any of them is None."""
    present_arrays = [array for array in arrays if array is not None]
    return np.concatenate([to_object_array(()), *present_arrays]) if len(present_arrays) == len(arrays) else None


def compute_bounds(lengths: Array) -> Array:
    """Return the start offset of each segment with `lengths`, followed by the total length."""
    return np.concatenate([[0], np.cumsum(lengths)])


def concatenate_ranges(range_starts: Array, lengths: Array) -> Array:
    """Return the concatenation of `arange(start, start + length)` for each pair of `range_starts` and `lengths`."""
    return np.repeat(range_starts - compute_starts(lengths), lengths) + np.arange(lengths.sum())


def compute_step_indices(lengths: Array) -> Array:
    """Return each row's step index within its episode, for concatenated episodes with `lengths`."""
    return concatenate_ranges(np.zeros_like(lengths), lengths)


def compute_step_differences(column: Array, lengths: Array) -> Array:
    """Return each row of `column` minus the previous row, with zero in the first row of each episode."""
    with np.errstate(invalid="ignore", over="ignore"):
        differences = np.diff(column, axis=0, prepend=column[:1])
    differences[compute_starts(lengths)[lengths > 0]] = 0
    return differences


def flatten_rows(column: Array) -> Array:
    """Return `column` with each row flattened. `reshape` cannot infer a -1 dimension if there are no rows."""
    return column.reshape(len(column), math.prod(column.shape[1:]))


def find_differing_rows(column: Array, other_column: Array) -> Array:
    """Return the indices of the rows in which `column` and `other_column`, two columns of one field, differ bitwise."""
    if column.size == 0:
        return np.zeros(0, np.int64)
    if column.dtype != object:
        unsigned_dtype = f"u{column.dtype.itemsize}"
        is_unequal = column.view(unsigned_dtype) != other_column.view(unsigned_dtype)
    elif isinstance(column.flat[0], np.ndarray):
        row_pairs = zip(column, other_column, strict=True)
        is_unequal = np.array(
            [
                row.shape != other_row.shape or find_differing_rows(row, other_row).size > 0
                for row, other_row in row_pairs
            ]
        )
    else:
        is_unequal = column != other_column
    if not is_unequal.any():
        return np.zeros(0, np.int64)
    return np.flatnonzero(is_unequal.reshape(len(column), -1).any(axis=1))


def validate_column(column: Array, field: Field, row_count: int) -> None:
    """Raise `DataError` unless `column` has `row_count` rows with the dtype and shape of `field`."""
    if len(column) != row_count:
        raise DataError(
            f"expected {row_count} rows, found {len(column)} rows. A column needs one row per step or episode."
        )
    for array in [row[None] for row in column] if field.is_ragged else [column]:
        shape = array.shape[1:]
        is_shape_valid = len(shape) == len(field.row_shape) and all(
            expected_size in (None, size) for expected_size, size in zip(field.row_shape, shape, strict=True)
        )
        if not is_shape_valid or array.dtype != field.row_dtype:
            raise DataError(
                f"expected {field}, found {array.dtype} {shape}. Each row must have the dtype and shape of its field."
            )
        expected_type = str if field.dtype == TEXT else bytes
        if (
            array.dtype == object
            and field.codec != LAZY_CODEC
            and not all(isinstance(value, expected_type) for value in array.flat)
        ):
            actual_type = next(type(value) for value in array.flat if not isinstance(value, expected_type))
            raise DataError(f"expected {field} as {expected_type.__name__} values, found {actual_type.__name__}.")
