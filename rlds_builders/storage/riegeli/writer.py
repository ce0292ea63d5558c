"""Writing of Riegeli records as simple chunks."""

from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np

from rlds_builders.errors import DataError
from rlds_builders.storage.array_type import Array
from rlds_builders.storage.riegeli import framing, simple_chunks
from rlds_builders.storage.riegeli.compression import ChunkCodec
from rlds_builders.storage.riegeli.highway_hash import compute_checksum

_CHUNK_BYTES = 1 << 20


class RiegeliWriter:
    def __init__(self, path: Path, codec: ChunkCodec) -> None:
        self._codec = codec
        self._file = path.open("wb")
        self._file.write(framing.FILE_SIGNATURE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def write_records(self, record_bytes: Array, sizes: Array) -> Array:
        """Write the records with `sizes` concatenated in `record_bytes`, and return their numeric positions."""
        record_offsets = np.cumsum(sizes) - sizes
        record_positions = np.arange(len(sizes))
        chunk_starts = np.flatnonzero(np.diff(record_offsets // _CHUNK_BYTES, prepend=-1)).tolist()
        for start_index, stop_index in pairwise([*chunk_starts, len(sizes)]):
            chunk_record_bytes = record_bytes[
                record_offsets[start_index] : record_offsets[stop_index - 1] + sizes[stop_index - 1]
            ]
            chunk_data = simple_chunks.encode_chunk(chunk_record_bytes, sizes[start_index:stop_index], self._codec)
            if max(len(chunk_record_bytes), len(chunk_data)) > framing.MAX_CHUNK_BYTES:
                raise DataError(
                    f"expected steps under 2 GiB, found {len(chunk_record_bytes):,} bytes. Choose another format."
                )
            chunk_offset = self._file.tell()
            chunk = framing.ChunkHeader(
                chunk_offset,
                framing.SIMPLE_CHUNK,
                stop_index - start_index,
                len(chunk_data),
                len(chunk_record_bytes),
                compute_checksum(chunk_data),
            )
            self._file.write(chunk.build_stored_chunk(chunk_data))
            record_positions[start_index:stop_index] += chunk_offset - start_index
        return record_positions

    def write_record(self, record: bytes) -> None:
        self.write_records(np.frombuffer(record, np.uint8), np.array([len(record)]))
