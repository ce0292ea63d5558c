"""The compression codecs of Riegeli chunks, and a sequential reader for their contents."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import cramjam
import imagecodecs
import numpy as np

from rlds_builders.errors import DataError
from rlds_builders.storage import varints
from rlds_builders.storage.array_type import Array
from rlds_builders.storage.jit import BYTES_IN, INT_TYPE, INTS_OUT, compile_jit, read_varint


@dataclass(frozen=True)
class ChunkCodec:
    type_byte: int  # The first byte of a chunk's data.
    _compress: Callable[[Any], Any] | None = None
    _decompress_into: Callable[[Any, Any], int] | None = None

    def compress(self, raw_bytes: Array) -> bytes:
        return (
            varints.encode_scalar(len(raw_bytes)) + bytes(self._compress(raw_bytes))
            if self._compress
            else raw_bytes.tobytes()
        )

    def decompress(self, compressed_bytes: Array, max_bytes: int) -> Array:
        """Return `compressed_bytes` decompressed.

        Raise `DataError`, before allocating memory, if the declared size exceeds `max_bytes`.
        """
        if self._decompress_into is None:
            return compressed_bytes
        declared_size, payload_offset = read_varint(compressed_bytes, 0)
        if not 0 <= declared_size <= max_bytes:
            raise DataError(
                f"expected at most {max_bytes:,} bytes after decompression, found a declared size of {declared_size:,} "
                "bytes."
            )
        decompressed_bytes = np.empty(declared_size, np.uint8)
        try:
            actual_size = (
                self._decompress_into(compressed_bytes[payload_offset:], decompressed_bytes) if declared_size else 0
            )
        except (cramjam.DecompressionError, imagecodecs.BrotliError) as error:
            raise DataError(
                f"decompression failed for {len(compressed_bytes):,} bytes of compression type {chr(self.type_byte)!r} "
                f"({error})."
            ) from None
        if actual_size != declared_size:
            raise DataError(f"expected {declared_size:,} bytes after decompression, found {actual_size:,} bytes.")
        return decompressed_bytes


def _decompress_brotli(compressed_bytes: Array, output_buffer: Array) -> int:
    """Decompress into `output_buffer` with imagecodecs, which is faster than cramjam.

    Brotli dominates conversion time.
    """
    return len(imagecodecs.brotli_decode(compressed_bytes, out=output_buffer))


CODECS = {
    "zstd": ChunkCodec(ord("z"), partial(cramjam.zstd.compress, level=1), cramjam.zstd.decompress_into),
    "brotli": ChunkCodec(ord("b"), partial(cramjam.brotli.compress, level=6), _decompress_brotli),
    "snappy": ChunkCodec(ord("s"), cramjam.snappy.compress_raw, cramjam.snappy.decompress_raw_into),
    "none": ChunkCodec(0),
}


class ByteReader:
    def __init__(self, buffer: Array) -> None:
        self._buffer = buffer
        self._offset = 0

    def read_bytes(self, byte_count: int) -> Array:
        self._require_bytes(byte_count)
        self._offset += byte_count
        return self._buffer[self._offset - byte_count : self._offset]

    def read_remaining_bytes(self) -> Array:
        return self.read_bytes(len(self._buffer) - self._offset)

    def read_varint_value(self) -> int:
        value, self._offset = read_varint(self._buffer, self._offset)
        return value

    def read_varint_array(self, value_count: int) -> Array:
        self._require_bytes(value_count)
        values = np.empty(value_count, np.int64)
        self._offset = _read_varints(self._buffer, self._offset, values)
        return values

    def read_codec(self) -> ChunkCodec:
        type_byte = self.read_bytes(1)[0]
        for codec in CODECS.values():
            if codec.type_byte == type_byte:
                return codec
        raise DataError(
            f"expected one of the codecs {', '.join(CODECS)}, found the unknown compression type {type_byte}."
        )

    def _require_bytes(self, byte_count: int) -> None:
        if not 0 <= byte_count <= len(self._buffer) - self._offset:
            raise DataError(
                f"a length exceeds the bounds of its data: expected at most {len(self._buffer) - self._offset:,} "
                f"bytes, found a length of {byte_count:,} bytes."
            )


@compile_jit(BYTES_IN, INT_TYPE, INTS_OUT)
def _read_varints(buffer: Array, offset: int, values: Array) -> int:
    for index in range(len(values)):
        value, offset = read_varint(buffer, offset)
        if not 0 <= value < 1 << 35:  # This limit keeps the sum of `values` from overflowing.
            raise DataError("expected a size or index from 0 to below 2**35, found a varint outside that range.")
        values[index] = value
    return offset
