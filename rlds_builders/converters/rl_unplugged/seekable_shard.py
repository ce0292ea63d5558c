"""Seekable reading of plain or gzip-compressed TFRecord files.

Gzip has no index. While a file is read, copies of the decompressor are saved as checkpoints from which a seek resumes.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from typing_extensions import override
from zlib_ng import zlib_ng

from rlds_builders.errors import DataError
from rlds_builders.rlds import tfrecord

MIN_CHECKPOINT_SPACING = 1 << 20  # In compressed bytes. A checkpoint uses about 40 kB.

_CHUNK_BYTES = 32 << 10  # A seek decompresses up to this many compressed bytes again.
_GZIP_MAGIC = b"\x1f\x8b\x08"
_GZIP_WINDOW_BITS = 31


@dataclass(frozen=True)
class _GzipCheckpoint:
    compressed_offset: int
    uncompressed_offset: int
    inflater: Any  # None between gzip members.


_INITIAL_CHECKPOINT = _GzipCheckpoint(0, 0, None)


class SeekableShardFile:
    """A TFRecord file and its gzip checkpoints. It keeps no file open, so threads and forks can share it."""

    def __init__(self, path: Path, checkpoint_spacing: int = MIN_CHECKPOINT_SPACING) -> None:
        self.path = path
        self._checkpoint_spacing = checkpoint_spacing
        self._checkpoints = [_INITIAL_CHECKPOINT]
        self._latest_checkpoint = _INITIAL_CHECKPOINT  # Lets a sequential read resume where the last read stopped.

    def __reduce__(self) -> tuple[Any, ...]:
        return SeekableShardFile, (self.path, self._checkpoint_spacing)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the uncompressed content as a seekable stream."""
        with self.path.open("rb", buffering=_CHUNK_BYTES * 4) as file:
            header = file.read(tfrecord.HEADER_BYTES)
            file.seek(0)
            if header.startswith(_GZIP_MAGIC) and not _is_record_header(header):
                yield io.BufferedReader(_SeekableGzipReader(self, file), 64 << 10)
            else:
                yield file

    def has_record_header(self) -> bool:
        try:
            with self.open() as stream:
                return _is_record_header(stream.read(tfrecord.HEADER_BYTES))
        except DataError:
            return False

    def find_checkpoint(self, offset: int) -> _GzipCheckpoint:
        """Return the last checkpoint at or before the uncompressed `offset`."""
        candidates = (
            checkpoint
            for checkpoint in (*self._checkpoints, self._latest_checkpoint)
            if checkpoint.uncompressed_offset <= offset
        )
        return max(candidates, key=lambda checkpoint: checkpoint.compressed_offset)

    def iter_decompressed_segments(self, file: IO[bytes], checkpoint: _GzipCheckpoint) -> Iterator[bytes]:
        """Yield the decompressed content of `file` from `checkpoint` on, and save new checkpoints."""
        compressed_offset = checkpoint.compressed_offset
        uncompressed_offset = checkpoint.uncompressed_offset
        inflater = checkpoint.inflater and checkpoint.inflater.copy()
        file.seek(compressed_offset)
        while compressed_data := file.read(_CHUNK_BYTES):
            self._latest_checkpoint = current_checkpoint = _GzipCheckpoint(
                compressed_offset, uncompressed_offset, inflater and inflater.copy()
            )
            if compressed_offset >= self._checkpoints[-1].compressed_offset + self._checkpoint_spacing:
                self._checkpoints.append(current_checkpoint)
            compressed_offset += len(compressed_data)
            while compressed_data:
                inflater = inflater or zlib_ng.decompressobj(_GZIP_WINDOW_BITS)
                try:
                    segment = inflater.decompress(compressed_data)
                except zlib_ng.error as error:  # type: ignore[misc]  # The stubs declare `error` as an instance.
                    raise DataError(f"the gzip data is corrupt ({error}). Copy or download it again.") from None
                compressed_data, inflater = inflater.unused_data, None if inflater.eof else inflater
                uncompressed_offset += len(segment)
                yield segment
        if inflater:
            raise DataError(
                f"the file is truncated: the gzip stream is incomplete after {compressed_offset:,} bytes. Copy or "
                "download it again."
            )


class _SeekableGzipReader(io.RawIOBase):
    def __init__(self, shard_file: SeekableShardFile, file: IO[bytes]) -> None:
        self._shard_file = shard_file
        self._file = file
        self._offset = 0
        self._resume_from_checkpoint(_INITIAL_CHECKPOINT)

    def _resume_from_checkpoint(self, checkpoint: _GzipCheckpoint) -> None:
        self._segments = self._shard_file.iter_decompressed_segments(self._file, checkpoint)
        self._segment, self._segment_offset = memoryview(b""), checkpoint.uncompressed_offset

    @override
    def readable(self) -> bool:
        return True

    @override
    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._offset

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._offset}[whence]
        checkpoint = self._shard_file.find_checkpoint(self._offset)
        if not checkpoint.uncompressed_offset <= self._segment_offset <= self._offset:
            self._resume_from_checkpoint(checkpoint)
        return self._offset

    @override
    def readinto(self, buffer: Any) -> int:
        while self._offset >= self._segment_offset + len(self._segment):
            if (segment := next(self._segments, None)) is None:
                return 0
            self._segment, self._segment_offset = memoryview(segment), self._segment_offset + len(self._segment)
        output_bytes = self._segment[self._offset - self._segment_offset :][: len(buffer)]
        buffer[: len(output_bytes)] = output_bytes
        self._offset += len(output_bytes)
        return len(output_bytes)


def _is_record_header(header: bytes) -> bool:
    try:
        tfrecord.parse_record_size(header)
    except DataError:
        return False
    return True
