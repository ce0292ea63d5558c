"""Columnar encoding and decoding of Envlogger's `Datum` message, which is a scalar or an array."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from rlds_builders.converters.envlogger.protobuf_spans import INVALID_LOG_REMEDY, ByteSpans, group_by_label
from rlds_builders.episodes import columns
from rlds_builders.episodes.schema import BYTES, TEXT, Array
from rlds_builders.errors import DataError
from rlds_builders.storage import varints

# The values of `ColumnSegment.form`, which is the Python type that was passed to Envlogger's writer. The dtype and
# shape do not determine that type.
SCALAR, ARRAY, PYTHON_INT = "scalar", "array", "int"

_SHAPE, _VALUES = 1, 2
_DIMENSION, _SIZE = 2, 1
_SCALAR_SHAPE = (-438,)
_MAX_DIMENSIONS = 30
_MAX_INTEGER_BYTES = 1024

# The dtypes of the fields of `Datum.Values`, by protobuf field number.
_FIXED_DTYPES = {1: "<f4", 2: "<f8", 11: "i1", 12: ">i2", 13: "u1", 14: ">u2", 15: ">f4"}
_VARINT_DTYPES = {3: "int32", 4: "int64", 5: "uint32", 6: "uint64", 7: "bool"}
_TEXT, _BYTES, _INTEGER = 8, 9, 10
# Every Envlogger release reads float32 from field 1, but only some read it from field 15.
_FIELD_NUMBER_BY_DTYPE = {
    np.dtype(dtype).name: field_number
    for field_number, dtype in (_FIXED_DTYPES | _VARINT_DTYPES).items()
    if field_number != 15
}
_FIELD_NUMBER_BY_DTYPE |= {"float16": 1, TEXT: _TEXT, BYTES: _BYTES}


@dataclass(frozen=True)
class ColumnSegment:
    """The values of a column at `rows`, all with one dtype and shape."""

    rows: Array
    values: Array
    form: str
    is_nested_list: bool = False  # Whether the dimensions were Python lists.


def decode_datums(datums: ByteSpans) -> Iterator[ColumnSegment]:
    """Decode `datums`, grouped by shape and dtype. Empty arrays are skipped: they have no stored shape or dtype."""
    shape_messages, value_messages = datums.find_field(_SHAPE), datums.find_field(_VALUES)
    for first_index, shape_selection in group_by_label(shape_messages.label_duplicates()):
        shape, same_shape_values = (
            _parse_shape(*shape_messages[first_index : first_index + 1]),
            value_messages[shape_selection],
        )
        form, shape = (SCALAR, ()) if shape == _SCALAR_SHAPE else (ARRAY, shape)
        for field_number, type_selection in group_by_label(same_shape_values.get_first_field_numbers()):
            if field_number:
                messages = same_shape_values[type_selection]
                flat_values = _decode_values(messages.reset_rows(), field_number, math.prod(shape))
                yield ColumnSegment(
                    messages.rows,
                    flat_values.reshape(len(messages), *shape),
                    PYTHON_INT if field_number == _INTEGER else form,
                )


@lru_cache(maxsize=1024)
def _parse_shape(message: bytes) -> tuple[int, ...]:
    sizes = ByteSpans.from_bytes([message]).find_repeated_field(_DIMENSION).find_field(_SIZE)
    shape = tuple(varints.decode_array(ByteSpans.concatenate_spans_by_row([sizes]).buffer)[0].tolist())
    is_valid = len(shape) == len(sizes) <= _MAX_DIMENSIONS and min(shape, default=1) > 0 and math.prod(shape) < 2**31
    if not is_valid and shape != _SCALAR_SHAPE:
        raise DataError(
            f"expected a shape of at most {_MAX_DIMENSIONS} positive sizes and fewer than 2**31 values, found "
            f"shape {shape[:8]}. {INVALID_LOG_REMEDY}"
        )
    return shape


def _decode_values(messages: ByteSpans, field_number: int, value_count: int) -> Array:
    """Decode field `field_number` of `messages`, which must have `value_count` values each, into a flat array."""
    value_spans = messages.find_repeated_field(field_number)
    if field_number in (_TEXT, _BYTES, _INTEGER):
        _require_value_counts(np.bincount(value_spans.rows, minlength=len(messages)), value_count)
        return (
            _decode_integers(value_spans)
            if field_number == _INTEGER
            else decode_strings(value_spans, field_number == _TEXT)
        )
    # Concatenated unpacked values have the same bytes as one packed field.
    value_bytes = ByteSpans.concatenate_spans_by_row([value_spans]).buffer
    byte_counts = np.bincount(value_spans.rows, value_spans.sizes, len(messages)).astype(np.int64)
    if field_number in _FIXED_DTYPES:
        dtype = np.dtype(_FIXED_DTYPES[field_number])
        _require_value_counts(byte_counts / dtype.itemsize, value_count)
        return value_bytes.view(dtype).astype(dtype.name, copy=False)
    if field_number not in _VARINT_DTYPES:
        raise DataError(
            f"expected a Datum value in protobuf field 1 to 15, found field {field_number}. {INVALID_LOG_REMEDY}"
        )
    values, end_offsets = varints.decode_array(value_bytes)
    _require_value_counts(
        byte_counts
        if end_offsets is None
        else np.diff(end_offsets.searchsorted(byte_counts.cumsum(), "right"), prepend=0),
        value_count,
    )
    return values.astype(_VARINT_DTYPES[field_number], copy=False)


def _require_value_counts(actual_counts: Array, expected_count: int) -> None:
    if (is_mismatch := actual_counts != expected_count).any():
        raise DataError(
            f"expected {expected_count} values for the datum's shape, found {actual_counts[is_mismatch][0]:g} "
            f"values. {INVALID_LOG_REMEDY}"
        )


def decode_strings(spans: ByteSpans, as_text: bool) -> Array:
    try:
        return columns.to_object_array(map(bytes.decode, spans) if as_text else spans)
    except UnicodeDecodeError as error:
        raise DataError(
            f"expected UTF-8 text, found an invalid sequence at byte {error.start}. Log binary data as bytes."
        ) from None


def _decode_integers(spans: ByteSpans) -> Array:
    """Decode the Python integers in `spans` as int64 if they fit, then as uint64, and otherwise as decimal text."""
    sizes = spans.sizes
    if sizes.min() >= 1 and sizes.max() <= 8:
        values = spans.buffer[spans.starts].view(np.int8).astype(np.int64)
        for byte_offset in range(1, sizes.max()):
            values = np.where(
                byte_offset < sizes, values << 8 | spans.buffer.take(spans.starts + byte_offset, mode="clip"), values
            )
        return values
    if sizes.max() > _MAX_INTEGER_BYTES:
        raise DataError(
            f"expected integers of at most {_MAX_INTEGER_BYTES} bytes, found an integer of {sizes.max()} bytes. "
            "Log larger integers as text."
        )
    integers = [int.from_bytes(value, signed=True) for value in spans]
    for dtype in (np.int64, np.uint64):
        if np.iinfo(dtype).min <= min(integers) and max(integers) <= np.iinfo(dtype).max:
            return np.array(integers, dtype)
    return columns.to_object_array(map(str, integers))


def encode_datums(flat_values: Array, shapes: Array, dtype: str, form: str) -> ByteSpans:
    """Encode one datum per row of `shapes`. `flat_values` has the values of all datums, concatenated."""
    value_counts = shapes.prod(axis=1)
    if not shapes.shape[1] and form != ARRAY:
        shapes = np.broadcast_to(_SCALAR_SHAPE, (len(shapes), 1))
    if len(shapes) and (shapes == shapes[0]).all():
        shape_messages = _encode_shapes(shapes[:1]).repeat_span(len(shapes))
    else:
        shape_messages = _encode_shapes(shapes)
    field_number = _INTEGER if form == PYTHON_INT else _FIELD_NUMBER_BY_DTYPE[dtype]
    return ByteSpans.concatenate_spans_by_row(
        [shape_messages, _encode_values(flat_values, value_counts, field_number).as_field(_VALUES)]
    ).apply_mask(value_counts > 0)


def _encode_shapes(shapes: Array) -> ByteSpans:
    size_messages = ByteSpans.concatenate_spans_by_row(
        [ByteSpans.from_repeated_value(bytes([_SIZE << 3]), shapes.size), ByteSpans.from_varints(shapes.ravel())]
    )
    return (
        size_messages.as_field(_DIMENSION).merge_adjacent_spans(np.full(len(shapes), shapes.shape[1])).as_field(_SHAPE)
    )


def _encode_values(flat_values: Array, value_counts: Array, field_number: int) -> ByteSpans:
    if field_number in _FIXED_DTYPES:
        fixed_values = np.ascontiguousarray(flat_values, _FIXED_DTYPES[field_number])
        return ByteSpans.from_sizes(fixed_values.view(np.uint8), value_counts * fixed_values.itemsize).as_field(
            field_number
        )
    if field_number in _VARINT_DTYPES:
        return ByteSpans.from_varints(flat_values).merge_adjacent_spans(value_counts).as_field(field_number)
    if field_number != _INTEGER:
        values = ByteSpans.from_bytes([value.encode() if isinstance(value, str) else value for value in flat_values])
    elif flat_values.dtype.kind == "i":
        big_endian_values = flat_values.astype(flat_values.dtype.newbyteorder(">"))
        values = ByteSpans.from_sizes(big_endian_values.view(np.uint8), np.full(len(flat_values), flat_values.itemsize))
    else:
        integers = [int(value or 0) for value in flat_values]
        values = ByteSpans.from_bytes([value.to_bytes(value.bit_length() // 8 + 1, signed=True) for value in integers])
    return values.as_field(field_number).merge_adjacent_spans(value_counts)
