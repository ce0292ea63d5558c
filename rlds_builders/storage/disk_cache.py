"""A local disk cache of the blocks of remote files, shared by epochs and processes."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from rlds_builders.storage.block_cache import DISK_CACHE_OPTION
from rlds_builders.storage.checksummed_arrays import load_checksummed_arrays, save_checksummed_arrays
from rlds_builders.storage.paths import as_path, get_cache_path, is_local

# The fraction of `max_bytes` that one eviction frees, and that can be written before the next eviction.
_EVICTION_FRACTION = 1 / 8


def with_disk_cache(path: Path, max_bytes: float) -> Path:
    """Return `path` with reads at or below it cached on disk, up to `max_bytes`.

    A local `path` is returned as it is.
    """
    if is_local(path):
        return path
    from upath import UPath

    url: Any = path
    return as_path(UPath(str(url), **{**url.storage_options, DISK_CACHE_OPTION: DiskCache(max_bytes)}))


class DiskCache:
    """An LRU cache with one file per block. The cache is optional, so it ignores I/O errors."""

    def __init__(self, max_bytes: float) -> None:
        self._max_bytes, self._free_bytes = max_bytes, 0.0

    def get(self, name: str) -> bytes | None:
        with suppress(OSError, ValueError):
            (block,) = load_checksummed_arrays(path := _get_block_path(name))
            os.utime(path)
            return block.tobytes()
        return None

    def put(self, name: str, block: bytes) -> None:
        path = _get_block_path(name)
        with suppress(OSError):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)  # The data may be private.
            save_checksummed_arrays(path, [np.frombuffer(block, np.uint8)])
            self._free_bytes -= path.stat().st_size
            if self._free_bytes < 0:
                self._free_bytes = self._max_bytes * _EVICTION_FRACTION
                _evict_blocks(path.parent, self._max_bytes - self._free_bytes)


def _get_block_path(name: str) -> Path:
    return get_cache_path("blocks", name, ".npy")


def _evict_blocks(directory: Path, remaining_bytes: float) -> None:
    """Delete the least recently used files in `directory` until the others fit in `remaining_bytes`."""
    entries = []
    for entry in os.scandir(directory):
        with suppress(FileNotFoundError):
            entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    for _, file_size, path in sorted(entries, reverse=True):
        if (remaining_bytes := remaining_bytes - file_size) < 0:
            Path(path).unlink(missing_ok=True)
