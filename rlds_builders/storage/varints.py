"""Encoding and decoding of protobuf varints, as scalars and as arrays."""

from typing import Any

import numpy as np

from rlds_builders.errors import DataError
from rlds_builders.storage.array_type import Array

_MAX_WIDTH = 10


def encode_scalar(value: int) -> bytes:
    varint_bytes = bytearray()
    while value > 0x7F:
        varint_bytes.append(value & 0x7F | 0x80)
        value >>= 7
    varint_bytes.append(value)
    return bytes(varint_bytes)


def find_content_range(buffer: Any, tag_offset: int) -> tuple[int, int]:
    """Return the start and end offsets of the content of the length-delimited field at `tag_offset` in `buffer`."""
    offset, size, shift = tag_offset + 1, 0, 0
    while (byte := buffer[offset]) > 0x7F:
        offset, size, shift = offset + 1, size | (byte & 0x7F) << shift, shift + 7
    return offset + 1, offset + 1 + (size | byte << shift)


def encode_array(values: Array) -> tuple[Array, Array | None]:
    """Return the varint bytes of the 1-D array `values`, and the width of each, or None if all widths are 1."""
    if values.dtype == bool or values.size == 0 or (values.min() >= 0 and values.max() < 0x80):
        return values.astype(np.uint8), None
    unsigned_values = values.astype(np.uint64)
    max_width = len(encode_scalar(int(unsigned_values.max())))
    byte_matrix = np.empty((len(values), max_width), np.uint8)
    is_used = np.ones(byte_matrix.shape, bool)
    for byte_index in range(max_width):
        high_bits = unsigned_values >> np.uint64(7)
        has_continuation = high_bits != 0
        byte_matrix[:, byte_index] = unsigned_values.astype(np.uint8) & 0x7F | has_continuation.view(np.uint8) << 7
        if byte_index + 1 < max_width:
            is_used[:, byte_index + 1] = has_continuation
        unsigned_values = high_bits
    return byte_matrix[is_used], is_used.sum(axis=1)


def decode_array(varint_bytes: Array) -> tuple[Array, Array | None]:
    """Return the integers in the uint8 array `varint_bytes`, and their end offsets, or None if all widths are 1."""
    if varint_bytes.size == 0 or varint_bytes.max() < 0x80:
        return varint_bytes, None
    ends = np.flatnonzero(varint_bytes < 0x80) + 1
    widths = np.diff(ends, prepend=0)
    if varint_bytes[-1] >= 0x80 or widths.max() > _MAX_WIDTH:
        raise DataError(
            f"expected a list of varints of at most {_MAX_WIDTH} bytes each, found a truncated or longer one: "
            f"the longest has {widths.max(initial=0)} bytes, and {len(varint_bytes) - ends.max(initial=0)} bytes "
            "follow the last complete one."
        )
    starts = ends - widths
    values = (varint_bytes[starts] & 0x7F).astype(np.uint64)
    for byte_index in range(1, int(widths.max())):
        longer_indices = np.flatnonzero(widths > byte_index)
        values[longer_indices] |= (varint_bytes[starts[longer_indices] + byte_index] & 0x7F).astype(
            np.uint64
        ) << np.uint64(7 * byte_index)
    return values.view(np.int64), ends
