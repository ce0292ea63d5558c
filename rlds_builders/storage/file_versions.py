"""Detection of files that changed after a dataset was opened."""

import os
import time
from collections.abc import Iterable
from pathlib import Path
from stat import S_ISDIR
from typing import Any, NamedTuple

from rlds_builders.errors import Error
from rlds_builders.storage.block_cache import get_version_tag
from rlds_builders.storage.hub_paths import is_repository_root
from rlds_builders.storage.paths import is_local
from rlds_builders.storage.remote_errors import translate_storage_errors

_RECHECK_INTERVAL_SECONDS = 2


class DatasetChangedError(Error):
    """A file was replaced while the dataset was open. This is not corruption, so `skip_bad` does not skip it."""


class FileVersion(NamedTuple):
    content_key: tuple[Any, ...]
    ctime_ns: int = 0  # A copy can preserve the size and mtime, but not the ctime.
    access_key: tuple[int, ...] = ()  # Mode, owner and link count. Changing these also updates the ctime.

    def has_same_content(self, other_version: "FileVersion | None") -> bool:
        if other_version is None or self.content_key != other_version.content_key:
            return False
        return self.ctime_ns == other_version.ctime_ns or self.access_key != other_version.access_key


def _read_version(path: Path) -> FileVersion | None:
    """Return the version of the file at `path`, or None if it is a directory or does not exist."""
    try:
        if is_local(path):
            stat = os.stat(path)
            access_key = stat.st_mode, stat.st_uid, stat.st_gid, stat.st_nlink
            version = FileVersion((stat.st_size, stat.st_mtime_ns, stat.st_ino), stat.st_ctime_ns, access_key)
            return None if S_ISDIR(stat.st_mode) else version
        url: Any = path
        with translate_storage_errors(url):
            details = url.fs.info(url.path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return None if details["type"] == "directory" else FileVersion((details["size"], get_version_tag(details)))


def compute_file_key(path: Path) -> list[Any]:
    """Return a cache key with the absolute `path` and values that change whenever the file changes."""
    return _build_file_key(path, _read_version(path))


def _build_file_key(path: Path, version: FileVersion | None) -> list[Any]:
    return [
        os.path.abspath(path) if is_local(path) else str(path),
        version and [*version.content_key, version.ctime_ns],
    ]


def _refresh_listings(files: Iterable[Any]) -> None:
    """Refresh fsspec's listings of the directories of `files`. One listing request covers all files in a directory."""
    remote_files = [file for file in files if not is_local(file)]
    directories = {file if is_repository_root(file) else file.parent for file in remote_files}
    for directory in directories:
        with translate_storage_errors(directory, allow_missing=False):
            directory.fs.invalidate_cache(directory.path)
            if len(remote_files) > 2 * len(directories) and directory.is_dir():
                directory.fs.ls(directory.path)


class FileSnapshot:
    """The versions of a set of files at one point in time."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.files = list(files)
        _refresh_listings(self.files)
        self._versions = {file: _read_version(file) for file in self.files}
        self._listing_time = time.monotonic()
        self._check_times = dict.fromkeys(self.files, self._listing_time)

    def compute_key(self) -> list[Any]:
        return [_build_file_key(file, version) for file, version in self._versions.items()]

    def require_same_versions(self, files: list[Path], force: bool = False) -> None:
        """Raise `DatasetChangedError` if one of `files` changed.

        Unless `force` is true, a remote file is checked at most once per `_RECHECK_INTERVAL_SECONDS`.
        """
        current_time, check_times = time.monotonic(), self._check_times
        files_to_recheck = [
            path
            for path in files
            if path in check_times
            and (force or is_local(path) or abs(current_time - check_times[path]) > _RECHECK_INTERVAL_SECONDS)
        ]
        if files_to_recheck and (force or abs(current_time - self._listing_time) > _RECHECK_INTERVAL_SECONDS):
            _refresh_listings(files_to_recheck)
            self._listing_time = current_time
        for file in files_to_recheck:
            if (opened_version := self._versions[file]) and not opened_version.has_same_content(_read_version(file)):
                raise DatasetChangedError(f"{file}: the dataset changed after it was opened. Open it again.") from None
            check_times[file] = current_time
