"""Simple Riegeli chunks, which store the record sizes followed by the records."""

import numpy as np

from rlds_builders.errors import DataError
from rlds_builders.storage import varints
from rlds_builders.storage.array_type import Array
from rlds_builders.storage.riegeli.compression import ByteReader, ChunkCodec


def decode_chunk(reader: ByteReader, record_count: int, decoded_size: int) -> tuple[Array, Array]:
    """Return the `decoded_size` bytes of `record_count` records, and their start offsets plus the total size."""
    codec = reader.read_codec()
    record_sizes = ByteReader(
        codec.decompress(reader.read_bytes(reader.read_varint_value()), 10 * record_count)
    ).read_varint_array(record_count)
    record_bytes = codec.decompress(reader.read_remaining_bytes(), decoded_size)
    offsets = np.zeros(record_count + 1, np.int64)
    np.cumsum(record_sizes, out=offsets[1:])
    if not offsets[-1] == len(record_bytes) == decoded_size:
        raise DataError(
            f"expected records of {decoded_size:,} bytes in total; the record sizes sum to {offsets[-1]:,} bytes, "
            f"and the decompressed data has {len(record_bytes):,} bytes."
        )
    return record_bytes, offsets


def encode_chunk(record_bytes: Array, sizes: Array, codec: ChunkCodec) -> bytes:
    stored_sizes = codec.compress(varints.encode_array(sizes)[0])
    return b"".join(
        [bytes([codec.type_byte]), varints.encode_scalar(len(stored_sizes)), stored_sizes, codec.compress(record_bytes)]
    )
