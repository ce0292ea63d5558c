"""The layout of chunks in a Riegeli file, which has a block header at every multiple of 64 KiB."""

import struct
from typing import NamedTuple

from rlds_builders.errors import DataError
from rlds_builders.storage.riegeli.highway_hash import compute_checksum

SIGNATURE_CHUNK, SIMPLE_CHUNK, TRANSPOSED_CHUNK = b"srt"
HEADER_BYTES = 40
MAX_CHUNK_BYTES = 2**31 - 1  # Protobuf's limit for one record.

_BLOCK_BYTES = 1 << 16
_BLOCK_HEADER_BYTES = 24
_CHUNK_HEADER = struct.Struct("<4Q")
_CHECKSUM_MESSAGE = "fails its checksum: the file is corrupt. Copy or download it again."


class ChunkHeader(NamedTuple):
    start: int
    chunk_type: int
    record_count: int
    stored_bytes: int
    decoded_bytes: int
    checksum: int

    @property
    def data_end(self) -> int:
        return advance_offset(self.start, HEADER_BYTES + self.stored_bytes)

    @property
    def end(self) -> int:
        """The offset of the next chunk. Padding gives each record a unique position, and skips any block header."""
        padded_end = self.start + self.record_count
        if 0 < padded_end % _BLOCK_BYTES <= _BLOCK_HEADER_BYTES:
            padded_end += _BLOCK_HEADER_BYTES + 1 - padded_end % _BLOCK_BYTES
        return max(padded_end, self.data_end)

    @staticmethod
    def from_bytes(start: int, file_bytes: bytes) -> "ChunkHeader":
        """Parse the chunk header at the file offset `start`.

        `file_bytes` has the `HEADER_BYTES` bytes of the header, and any block header that interrupts them.
        """
        header, _ = _split_block_headers(start, file_bytes)
        if header != _prepend_checksum(header[8:]):
            raise DataError(f"the header of the chunk at byte {start:,} {_CHECKSUM_MESSAGE}")
        stored_bytes, data_checksum, type_and_count, decoded_bytes = _CHUNK_HEADER.unpack(header[8:])
        if max(stored_bytes, decoded_bytes) > MAX_CHUNK_BYTES:
            raise DataError(
                f"expected chunks under 2 GiB, found {max(stored_bytes, decoded_bytes):,} bytes in the chunk "
                f"at byte {start:,}. Write the file with smaller records."
            )
        return ChunkHeader(
            start, type_and_count & 0xFF, type_and_count >> 8, stored_bytes, decoded_bytes, data_checksum
        )

    def extract_data(self, file_bytes: bytes) -> memoryview:
        """Return the chunk's data from `file_bytes`, its byte range in the file.

        Raise `DataError` if a checksum fails.
        """
        content, block_headers = _split_block_headers(self.start, file_bytes)
        chunk_data = memoryview(content)[HEADER_BYTES : HEADER_BYTES + self.stored_bytes]
        if compute_checksum(chunk_data) != self.checksum or any(
            block_header != self._build_block_header(offset) for offset, block_header in block_headers
        ):
            raise DataError(f"the chunk at byte {self.start:,} {_CHECKSUM_MESSAGE}")
        return chunk_data

    def build_stored_chunk(self, chunk_data: bytes) -> bytes:
        """Return the chunk as it is stored: its header, `chunk_data` and padding, with block headers inserted."""
        header = _CHUNK_HEADER.pack(
            len(chunk_data), self.checksum, self.record_count << 8 | self.chunk_type, self.decoded_bytes
        )
        content, segments, offset = memoryview(_prepend_checksum(header) + chunk_data), [], self.start
        while offset < self.end:
            if offset % _BLOCK_BYTES == 0:
                segments.append(self._build_block_header(offset))
                offset += _BLOCK_HEADER_BYTES
            segment_size = min(-offset % _BLOCK_BYTES, self.end - offset)
            segments.append(bytes(content[:segment_size]).ljust(segment_size, b"\0"))
            content, offset = content[segment_size:], offset + segment_size
        return b"".join(segments)

    def _build_block_header(self, offset: int) -> bytes:
        return _prepend_checksum(struct.pack("<2Q", offset - self.start, self.end - offset))


def advance_offset(offset: int, size: int) -> int:
    """Return the file offset after `size` bytes that start at `offset`, including the block headers among them."""
    overflow_bytes = size - -offset % _BLOCK_BYTES
    return offset + size + _BLOCK_HEADER_BYTES * max(0, -(-overflow_bytes // (_BLOCK_BYTES - _BLOCK_HEADER_BYTES)))


def _split_block_headers(start: int, file_bytes: bytes) -> tuple[bytes, list[tuple[int, bytes]]]:
    """Return `file_bytes`, read at `start`, without block headers, and (file offset, bytes) for each block header."""
    view, header_offsets = memoryview(file_bytes), range(-start % _BLOCK_BYTES, len(file_bytes), _BLOCK_BYTES)
    if not header_offsets:
        return file_bytes, []
    segments = [
        view[: header_offsets[0]],
        *(view[offset + _BLOCK_HEADER_BYTES : offset + _BLOCK_BYTES] for offset in header_offsets),
    ]
    return b"".join(segments), [
        (start + offset, file_bytes[offset : offset + _BLOCK_HEADER_BYTES]) for offset in header_offsets
    ]


def _prepend_checksum(fields: bytes) -> bytes:
    return compute_checksum(fields).to_bytes(8, "little") + fields


FILE_SIGNATURE = ChunkHeader(0, SIGNATURE_CHUNK, 0, 0, 0, compute_checksum(b"")).build_stored_chunk(b"")
