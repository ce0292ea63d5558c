"""The file lock that every writer of a dataset acquires."""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rlds_builders.errors import Error
from rlds_builders.storage.paths import get_cache_path, is_local, resolve_symlinks

# `_REPLACE_TIMEOUT_SECONDS` allows a recorder's commit to finish, and the workers of a killed build to exit.
_REPLACE_TIMEOUT_SECONDS = 2
_POLL_INTERVAL_SECONDS = 0.001

_nesting_depths = Counter[tuple[int, int, Path]]()  # Keyed by process ID, thread ID and lock file.


class DatasetLock:
    """An exclusive lock on the dataset at `path`, re-entrant within a thread.

    `lock_file` is a sibling of `path`, because the dataset's directory may be replaced. For a URL, `lock_file` is in
    the cache, and excludes only this user's processes. With a `timeout` in seconds, `__enter__` raises `Error` if
    another writer holds the lock for that long.
    """

    def __init__(self, path: Path, timeout: float = -1) -> None:
        from filelock import FileLock

        self.path = path
        real_path = resolve_symlinks(path) if is_local(path) else get_cache_path("staging", str(path), "")
        self.lock_file = real_path.with_name(f".{real_path.name}.lock")
        self._lock = FileLock(self.lock_file, timeout, poll_interval=_POLL_INTERVAL_SECONDS)

    def __enter__(self) -> bool:
        """Return whether this is the thread's outermost acquisition."""
        from filelock import Timeout

        if is_outermost := not _nesting_depths[key := self._get_key()]:
            try:
                self._lock.acquire()
            except Timeout:
                raise Error(
                    f"{self.path}: another process is writing it, and did not release the dataset's lock within "
                    f"{self._lock.timeout} s. Wait for that process to finish."
                ) from None
        _nesting_depths[key] += 1
        return is_outermost

    def __exit__(self, *exception: object) -> None:
        _nesting_depths[key := self._get_key()] -= 1
        if not _nesting_depths[key]:
            del _nesting_depths[key]
            self._lock.release()

    def _get_key(self) -> tuple[int, int, Path]:
        return os.getpid(), threading.get_ident(), self.lock_file


@contextmanager
def lock_dataset_for_replacement(path: Path, timeout: float = _REPLACE_TIMEOUT_SECONDS) -> Iterator[None]:
    """Hold the lock while the dataset at `path` is created or replaced, and delete the lock file afterwards.

    Raise `Error` if another writer holds the lock for `timeout` seconds. The default `timeout` is short, because
    waiting would silently overwrite that writer's result.
    """
    lock = DatasetLock(path, timeout)
    missing_directories = [directory for directory in lock.lock_file.parents if not directory.exists()]
    with lock as is_outermost:
        try:
            yield
        finally:
            if is_outermost:
                with suppress(OSError):
                    lock.lock_file.unlink()  # filelock makes a waiting process that has opened this file retry.
                    for directory in missing_directories:
                        directory.rmdir()  # `rmdir` succeeds only if nothing was written to `directory`.
