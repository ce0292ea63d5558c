"""Numba compilation of the byte loops that NumPy cannot express.

Every index is bounds-checked, so that no file can cause an out-of-bounds access. A loop allocates nothing and has an
explicit signature, which keeps the first run's compilation short.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numba
import numpy as np
from numba import types

from rlds_builders.errors import DataError
from rlds_builders.storage.array_type import Array

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

INT_TYPE = types.int64
BYTES_IN, BYTES_OUT = types.Array(types.uint8, 1, "C", readonly=True), types.uint8[::1]
INTS_IN, INTS_OUT = types.Array(types.int64, 1, "C", readonly=True), types.int64[::1]


def compile_jit(*argument_types: Any, check_bounds: bool = True) -> Callable[[FunctionT], FunctionT]:
    """Return a decorator that compiles a function for `argument_types`.

    Only a function that validates its own indices may set `check_bounds` to False.
    """
    # Without Numba's runtime, passing an array to another function costs no reference counting.
    options = {"boundscheck": check_bounds, "nogil": True, "no_cfunc_wrapper": True, "_nrt": False}

    def compile_function(function: FunctionT) -> FunctionT:
        try:
            return numba.njit(argument_types, cache=True, **options)(function)
        except RuntimeError:  # No cache directory is writable.
            return numba.njit(argument_types, **options)(function)

    return compile_function


@compile_jit(BYTES_IN, INT_TYPE)
def read_varint(buffer: Array, offset: int) -> tuple[int, int]:
    """Return the varint at `offset` in `buffer`, and the offset after it."""
    value = shift = 0
    while shift < 70:
        byte = buffer[offset]
        offset += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, offset
        shift += 7
    raise DataError("expected a varint of at most 10 bytes, found one of more than 10 bytes.")


@compile_jit(BYTES_IN, INT_TYPE, BYTES_OUT, INT_TYPE, INT_TYPE, check_bounds=False)
def copy_bytes(source: Array, source_offset: int, target: Array, target_offset: int, byte_count: int) -> None:
    """Copy `byte_count` bytes from `source` to `target`. A single bounds check lets the compiler vectorize the loop."""
    if (
        source_offset < 0
        or target_offset < 0
        or byte_count < 0
        or byte_count > len(source) - source_offset
        or byte_count > len(target) - target_offset
    ):
        raise DataError(
            "a length exceeds the bounds of its data: expected a byte range inside the source and target buffers."
        )
    for offset in range(byte_count):
        target[np.uint64(target_offset + offset)] = source[np.uint64(source_offset + offset)]


@compile_jit(BYTES_IN, INTS_IN, INTS_IN, BYTES_OUT, INTS_IN)
def copy_byte_ranges(
    source: Array, source_offsets: Array, byte_counts: Array, target: Array, target_offsets: Array
) -> None:
    for index in range(len(source_offsets)):
        copy_bytes(source, source_offsets[index], target, target_offsets[index], byte_counts[index])
