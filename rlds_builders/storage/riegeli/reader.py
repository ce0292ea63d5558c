"""Random access to Riegeli records by index. Opening a file reads only its chunk headers."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from rlds_builders.errors import DataError, add_error_context, create_read_error
from rlds_builders.storage.array_type import Array
from rlds_builders.storage.riegeli import framing, simple_chunks, transposed_chunks
from rlds_builders.storage.riegeli.compression import ByteReader, ChunkCodec
from rlds_builders.storage.riegeli.framing import ChunkHeader

_DECODERS = {framing.SIMPLE_CHUNK: simple_chunks.decode_chunk, framing.TRANSPOSED_CHUNK: transposed_chunks.decode_chunk}


class RiegeliReader:
    """A reader for the complete chunks of a file. A partial chunk at the end, as after a crash, is ignored.

    With `skip_bad`, a corrupt chunk header is also treated as the end of the file.
    """

    def __init__(self, path: Path, skip_bad: bool = False) -> None:
        self.path = path
        chunk_rows = []
        try:
            with path.open("rb") as file:
                for chunk in self._scan_chunks(file):
                    chunk_rows.append(
                        (*chunk[:-1], chunk.checksum - 2**63)
                    )  # Shift the checksum into the range of int64.
        except (DataError, FileNotFoundError, IsADirectoryError) as error:
            if not (skip_bad and chunk_rows):
                raise create_read_error(path, str(error)) from None
        self.chunk_table = np.array(chunk_rows, np.int64).reshape(-1, len(ChunkHeader._fields))
        self._chunk_offsets, _, record_counts, _, self.chunk_bytes, _ = self.chunk_table.T
        # Each chunk's first record index, then the record count.
        self.record_bounds = np.append(0, np.cumsum(record_counts))

    def _scan_chunks(self, file: IO[bytes]) -> Iterator[ChunkHeader]:
        if not framing.FILE_SIGNATURE.startswith(signature := file.read(len(framing.FILE_SIGNATURE))):
            raise DataError(
                f"expected a Riegeli file, found the file signature {signature.hex()}: it is corrupt. "
                "Copy or download it again."
            )
        file_size, offset = file.seek(0, 2), len(framing.FILE_SIGNATURE)
        while (header_end := framing.advance_offset(offset, framing.HEADER_BYTES)) <= file_size:
            file.seek(offset)
            header_bytes = file.read(header_end - offset)
            if not any(header_bytes):  # A power failure can leave zeros instead of the last writes.
                return
            chunk = ChunkHeader.from_bytes(offset, header_bytes)
            if (chunk_end := chunk.end) > file_size:
                return
            if chunk.record_count:
                yield chunk
            offset = chunk_end

    def __len__(self) -> int:
        return int(self.record_bounds[-1])

    def find_chunk_range(self, start: int, stop: int) -> range:
        """Return the indices of the chunks that contain the records from `start` to before `stop`."""
        first_bound, last_bound = self.record_bounds.searchsorted([start, stop - 1], side="right").tolist()
        return range(first_bound - 1, last_bound if stop > start else 0)

    def find_record_indices(self, record_positions: Array) -> Array:
        """Return the record index for each of Riegeli's numeric `record_positions`, or -1 if it has no record."""
        if not len(self):
            return np.full(len(record_positions), -1)
        chunk_indices = np.maximum(self._chunk_offsets.searchsorted(record_positions, side="right") - 1, 0)
        record_indices = self.record_bounds[chunk_indices] + record_positions - self._chunk_offsets[chunk_indices]
        return np.where(
            (record_positions >= self._chunk_offsets[0]) & (record_indices < self.record_bounds[chunk_indices + 1]),
            record_indices,
            -1,
        )

    def read_chunk(self, chunk_index: int) -> tuple[Array, Array]:
        """Return the concatenated records of chunk `chunk_index`, and their start offsets plus the total size."""
        chunk, chunk_data = self._read_raw_chunk(chunk_index)
        try:
            if chunk.chunk_type not in _DECODERS:
                raise DataError(
                    f"its type {chunk.chunk_type} is unknown; expected one of the chunk types {sorted(_DECODERS)}."
                )
            return _DECODERS[chunk.chunk_type](
                ByteReader(np.frombuffer(chunk_data, np.uint8)), chunk.record_count, chunk.decoded_bytes
            )
        except (DataError, IndexError) as error:
            raise DataError(
                f"{self.path}: the chunk at byte {chunk.start:,} is malformed: {str(error).rstrip('.')}. Its "
                "checksum is valid, so the file must be written again."
            ) from None

    def read_codec(self) -> ChunkCodec | None:
        """Return the codec of the first chunk, or None if the file has no records."""
        return ByteReader(np.frombuffer(self._read_raw_chunk(0)[1], np.uint8)).read_codec() if len(self) else None

    def verify_checksums(self) -> None:
        """Verify every checksum, without decoding any chunk."""
        for chunk_index in range(len(self.chunk_table)):
            self._read_raw_chunk(chunk_index)

    def _read_raw_chunk(self, chunk_index: int) -> tuple[ChunkHeader, memoryview]:
        offset, chunk_type, record_count, stored_bytes, decoded_bytes, checksum = self.chunk_table[chunk_index].tolist()
        chunk = ChunkHeader(offset, chunk_type, record_count, stored_bytes, decoded_bytes, checksum + 2**63)
        with self.path.open("rb") as file, add_error_context(self.path):
            file.seek(offset)
            return chunk, chunk.extract_data(file.read(chunk.end - offset))
