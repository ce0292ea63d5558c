"""Conversion between Arrow and NumPy arrays. Importing this module loads PyArrow, which is slow.

Numbers go through buffers in both directions, because `pa.array` and `Array.to_numpy` import pandas in every worker.
"""

import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from rlds_builders.episodes import columns, value_conversion
from rlds_builders.episodes.schema import Array
from rlds_builders.errors import DataError


def to_numpy(array: Any) -> Array:
    """Return `array` with a dimension for each level of lists, possibly as a read-only view.

    Lists of different lengths become one object for each row. Raises `DataError` if a value is null.
    """
    return _convert_lists(array, _convert_leaf_to_numpy)


def to_column(array: Any) -> Array:
    """Return `array` as a writable column in which timestamps are text and rows with structs are JSON text."""

    def convert_leaf(leaf: Any) -> Array:
        return (
            to_column(leaf)
            if _contains_struct(leaf.type)
            else value_conversion.as_column(_convert_leaf_to_numpy(leaf).copy())
        )

    array = _get_storage(array)
    if _contains_struct(array.type):
        return columns.to_object_array(map(format_json, array.to_pylist()))
    return _convert_lists(array, convert_leaf)


def to_flat_numpy(array: Any) -> Array:
    """Return a one-dimensional copy of the values in `array`, however its lists are nested."""
    array = _get_storage(array)
    while _is_list(array.type):
        array = _get_items(array)
    return np.array(_convert_leaf_to_numpy(array))


def from_numpy(column: Array, leaf_type: Any = None, *, is_fixed_size: bool = True) -> Any:
    """Return `column` as an Arrow array with one list level per dimension after the first, possibly sharing memory.

    `leaf_type` is the Arrow type of a column of objects. By default it is inferred.
    """
    array = _convert_leaf_from_numpy(column.ravel(), leaf_type)
    for axis in range(column.ndim - 1, 0, -1):
        list_size = column.shape[axis]
        list_type = pa.list_(array.type, list_size if is_fixed_size else -1)
        array = create_lists(array, math.prod(column.shape[:axis]), list_size, list_type)
    return array


def create_lists(items: Any, row_count: int, list_size: int, list_type: Any) -> Any:
    """Return `items` as `row_count` lists of `list_size` items each, of `list_type`."""
    if pa.types.is_fixed_size_list(list_type):
        return pa.FixedSizeListArray.from_arrays(items, type=list_type)
    return create_variable_lists(items, np.arange(row_count + 1) * list_size, list_type)


def create_variable_lists(items: Any, offsets: Array, list_type: Any) -> Any:
    """Return the lists `items[offsets[i]:offsets[i + 1]]`, of `list_type`."""
    if pa.types.is_large_list(list_type):
        return pa.LargeListArray.from_arrays(from_numpy(offsets.astype(np.int64)), items, type=list_type)
    if len(items) > (limit := np.iinfo(np.int32).max):
        raise DataError(
            f"expected at most {limit:,} values in an Arrow list column, found {len(items):,}. Split the episodes "
            "into shorter ones, or choose another format."
        )
    return pa.ListArray.from_arrays(from_numpy(offsets.astype(np.int32)), items, type=list_type)


def format_json(value: Any) -> str:
    """Return `value`, an item of Arrow's `to_pylist`, as JSON, with `str` applied to the types that JSON lacks."""
    return json.dumps(value, ensure_ascii=False, default=str)


def _convert_lists(array: Any, convert_leaf: Callable[[Any], Array]) -> Array:
    array = _get_storage(array)
    if array.null_count:
        raise DataError(
            f"expected a value in every row, found {array.null_count} missing (null) of {len(array):,} values."
        )
    if not _is_list(array.type):
        return convert_leaf(array)
    items = _convert_lists(_get_items(array), convert_leaf)
    if pa.types.is_fixed_size_list(array.type):
        return items.reshape(len(array), array.type.list_size, *items.shape[1:])
    lengths = _convert_leaf_to_numpy(array.value_lengths())
    if len(lengths) and (lengths == lengths[0]).all():
        return items.reshape(len(array), lengths[0], *items.shape[1:])
    return columns.to_object_array(np.split(items, np.cumsum(lengths))[:-1])


def _convert_leaf_to_numpy(array: Any) -> Array:
    if len(array) and not array.null_count:
        if pa.types.is_integer(array.type) or pa.types.is_floating(array.type):
            return np.from_dlpack(array)
        if pa.types.is_boolean(array.type):
            byte_offset, bit_offset = divmod(array.offset, 8)
            packed_bits = np.frombuffer(array.buffers()[1], np.uint8, offset=byte_offset)
            return np.unpackbits(packed_bits, count=bit_offset + len(array), bitorder="little")[bit_offset:].view(bool)
    return array.to_numpy(zero_copy_only=False)


def _convert_leaf_from_numpy(flat_values: Array, leaf_type: Any) -> Any:
    if flat_values.dtype.kind not in "biuf" or not flat_values.dtype.isnative:
        return pa.array(flat_values, leaf_type)
    value_buffer = np.packbits(flat_values, bitorder="little") if flat_values.dtype == bool else flat_values
    return pa.Array.from_buffers(
        pa.from_numpy_dtype(flat_values.dtype), len(flat_values), [None, pa.py_buffer(value_buffer)]
    )


def _get_items(lists: Any) -> Any:
    """Return the child values of `lists`. Slicing is much faster than `flatten` on Minari's many small tables."""
    if pa.types.is_fixed_size_list(lists.type) and not lists.null_count:
        list_size = lists.type.list_size
        return lists.values.slice(lists.offset * list_size, len(lists) * list_size)
    return lists.flatten()


def _get_storage(array: Any) -> Any:
    return array.storage if isinstance(array.type, pa.BaseExtensionType) else array


def _is_list(arrow_type: Any) -> bool:
    """Return whether `arrow_type` is a list type. Arrow 15's `is_nested` is False for fixed-size lists."""
    return arrow_type.num_fields > 0 and not pa.types.is_struct(arrow_type)


def _contains_struct(arrow_type: Any) -> bool:
    member_types = (arrow_type.field(index).type for index in range(arrow_type.num_fields))
    return pa.types.is_struct(arrow_type) or any(map(_contains_struct, member_types))
