"""Block caching for remote files, so that random access fetches each block about once."""

import io
import uuid
from collections.abc import Mapping
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any

from rlds_builders.storage.lru_cache import LruCache

DISK_CACHE_OPTION = "disk_cache"  # A key in the storage options of a URL.

_BLOCK_BYTES = 256 << 10
_MAX_CACHED_BLOCKS = 512
_MAX_BLOCKS_PER_REQUEST = 64
_VERSION_KEYS = ("ETag", "etag", "md5Hash", "blob_id", "mtime", "LastModified", "Last-Modified", "created")

_block_cache: LruCache[tuple[str, int], bytes] = LruCache(_MAX_CACHED_BLOCKS)


def get_version_tag(details: Mapping[str, Any]) -> str:
    """Return the value in fsspec's `details` that changes with the file's content, or "" if there is none."""
    values = (details[name] for name in _VERSION_KEYS if name in details)
    # A listing and a request for one file may report the same time in different time zones.
    tags = (str(value.astimezone(UTC) if isinstance(value, datetime) else value) for value in values)
    return next((tag for tag in tags if tag.strip('"')), "")  # Some S3 servers return an empty ETag.


class BlockCachedFile(io.BufferedIOBase):
    """A block cache over an uncached fsspec file. Its read-ahead grows with the length of a sequential read."""

    def __init__(self, url: Any, file: Any) -> None:
        self._file, self._position = file, 0
        version_tag = get_version_tag(file.details)
        self._cache_key = repr((str(url), file.size, version_tag or uuid.uuid4()))
        self._disk_cache = url.storage_options.get(DISK_CACHE_OPTION) if version_tag else None

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._file.seek(self._position)
        self._position = self._file.seek(offset, whence)
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        stop_offset = self._file.size if size is None or size < 0 else min(self._position + size, self._file.size)
        file_offset, slices = self._position, []
        while file_offset < stop_offset:
            block_index, block_offset = divmod(file_offset, _BLOCK_BYTES)
            block = self._get_cached_block(block_index) or self._fetch_blocks(
                block_index, (stop_offset - 1) // _BLOCK_BYTES
            )
            slices.append(block[block_offset : block_offset + stop_offset - file_offset])
            file_offset = min(stop_offset, (block_index + 1) * _BLOCK_BYTES)
        self._position = file_offset
        return b"".join(slices)

    def close(self) -> None:
        self._file.close()
        super().close()

    def _get_cached_block(self, block_index: int) -> bytes | None:
        block = _block_cache.get((self._cache_key, block_index)) or (
            self._disk_cache and self._disk_cache.get(f"{self._cache_key}{block_index}")
        )
        if block:
            _block_cache.put((self._cache_key, block_index), block)
        return block

    def _fetch_blocks(self, first_index: int, last_index: int) -> bytes:
        """Fetch and cache the blocks from `first_index` in one request, and return block `first_index`.

        `last_index` is the last block that the current read needs.
        """
        preceding_cached_indices = takewhile(
            self._is_in_memory, range(first_index - 1, first_index - 2 * _MAX_BLOCKS_PER_REQUEST, -1)
        )
        max_block_count = min(
            max(last_index - first_index + 1, len(list(preceding_cached_indices)) // 2), _MAX_BLOCKS_PER_REQUEST
        )
        block_count = 1 + len(
            list(
                takewhile(
                    lambda block_index: not self._is_in_memory(block_index),
                    range(first_index + 1, first_index + max_block_count),
                )
            )
        )
        self._file.seek(first_index * _BLOCK_BYTES)
        fetched_bytes: bytes = self._file.read(
            expected_size := min(block_count * _BLOCK_BYTES, self._file.size - first_index * _BLOCK_BYTES)
        )
        if len(fetched_bytes) != expected_size:
            raise OSError(
                f"expected {expected_size:,} bytes, got {len(fetched_bytes):,} bytes from offset "
                f"{first_index * _BLOCK_BYTES:,}"
            )
        for block_index, byte_offset in enumerate(range(0, len(fetched_bytes), _BLOCK_BYTES), first_index):
            _block_cache.put(
                (self._cache_key, block_index), block := fetched_bytes[byte_offset : byte_offset + _BLOCK_BYTES]
            )
            if self._disk_cache:
                self._disk_cache.put(f"{self._cache_key}{block_index}", block)
        return fetched_bytes[:_BLOCK_BYTES]

    def _is_in_memory(self, block_index: int) -> bool:
        return (self._cache_key, block_index) in _block_cache
