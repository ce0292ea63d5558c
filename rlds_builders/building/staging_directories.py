"""Staging directories next to the destination, which make a build's output appear atomically."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rlds_builders.building.dataset_lock import DatasetLock, lock_dataset_for_replacement
from rlds_builders.errors import DataError, Error, UsageError
from rlds_builders.storage.directory_listing import list_files_recursively
from rlds_builders.storage.hub import is_hub_repository
from rlds_builders.storage.paths import get_cache_path, is_local, resolve_symlinks

CHECKSUM_MANIFEST_FILE = ".rlds-builders-manifest.json"
REPLACED_DIRECTORY, SWAPPED_DIRECTORY = "replaced", "swapped"
_REPLACEMENT_JOURNAL_FILE = "replacing.json"
_STAGING_ENTRY_PATTERN = re.compile(
    rf"[0-9a-f]{{16}}|[0-9a-f]{{32}}|stage|new|lock|{REPLACED_DIRECTORY}|{SWAPPED_DIRECTORY}|"
    rf"{re.escape(_REPLACEMENT_JOURNAL_FILE)}"
)


def _get_staging_root(destination: Path) -> Path:
    """Return the parent of the staging directories for `destination`.

    If `destination` is on the Hub, where each staged file would be a commit, the parent is in the local cache.
    """
    if is_hub_repository(destination):
        return get_cache_path("staging", str(destination), "")
    return resolve_symlinks(destination).with_name(f".{resolve_symlinks(destination).name}.partial")


def get_journal_path(destination: Path) -> Path:
    """Return the path of the file that lists what an unfinished replacement of a remote `destination` modifies."""
    return _get_staging_root(destination) / _REPLACEMENT_JOURNAL_FILE


@contextmanager
def open_staging_root(destination: Path) -> Iterator[Path]:
    """Lock `destination` and yield its staging root, which is kept after an interrupt so that the build can resume."""
    staging_root = _get_staging_root(destination)
    local_root = _get_local_root(staging_root)
    with lock_dataset_for_replacement(destination):
        is_private = is_local(destination) and destination.exists() and not destination.stat().st_mode & 0o004
        local_root.mkdir(0o700 if is_private else 0o777, parents=True, exist_ok=True)
        if (local_root / REPLACED_DIRECTORY).exists() and not destination.exists():
            # The process was killed between the two renames of `commit_output`.
            (local_root / REPLACED_DIRECTORY).rename(resolve_symlinks(destination))
        try:
            yield staging_root
        except Error as error:
            if isinstance(error, DataError) or (
                is_local(staging_root) and not any(entry.is_dir() for entry in staging_root.iterdir())
            ):
                _remove_staging_root(staging_root)
            raise
        _remove_staging_root(staging_root)


def create_staging_directory(staging_root: Path, name: str, is_distributed: bool) -> Path:
    """Return the staging directory `name` under `staging_root`. The directory is local unless `is_distributed`."""
    staging_directory = (staging_root if is_distributed else _get_local_root(staging_root)) / name
    if is_local(staging_directory):
        staging_directory.mkdir(exist_ok=True)
    return staging_directory


def _get_local_root(staging_root: Path) -> Path:
    return staging_root if is_local(staging_root) else get_cache_path("staging", str(staging_root), "")


def _remove_staging_root(staging_root: Path) -> None:
    if not is_local(staging_root):
        _remove_remote_files(
            file
            for file in list_files_recursively(staging_root)
            if _STAGING_ENTRY_PATTERN.fullmatch(file.relative_to(staging_root).parts[0])
        )
    local_root = _get_local_root(staging_root)
    with suppress(OSError):
        for entry in [entry for entry in local_root.iterdir() if _STAGING_ENTRY_PATTERN.fullmatch(entry.name)]:
            remove_staging_directory(entry) if entry.is_dir() else entry.unlink()
        local_root.rmdir()


def remove_staging_directory(staging_directory: Path) -> None:
    """Recursively delete `staging_directory`, which must be inside a staging root."""
    if is_local(staging_directory):
        shutil.rmtree(staging_directory, ignore_errors=True)
    else:
        _remove_remote_files(list_files_recursively(staging_directory))


def _remove_remote_files(files: Any) -> None:
    for file in files:
        file.fs.rm_file(file.path)  # `rm` and `unlink` would interpret the name as a glob pattern.


def create_empty_staging_directory(staging_root: Path) -> Path:
    shutil.rmtree(staging_directory := staging_root / "stage", ignore_errors=True)
    staging_directory.mkdir()
    return staging_directory


class _AppendLock(DatasetLock):
    """A `DatasetLock` that rejects a pushed dataset, whose checksums an append would invalidate."""

    def __enter__(self) -> bool:
        is_outermost = super().__enter__()
        if (self.path / CHECKSUM_MANIFEST_FILE).exists():
            self.__exit__()
            raise UsageError(
                f"{self.path} was pushed, and appending would invalidate the checksums in "
                f"{CHECKSUM_MANIFEST_FILE}. Append to a pulled copy, and push that copy."
            )
        return is_outermost


def create_append_lock(path: Path) -> DatasetLock:
    """Return the lock for adding episodes to the dataset at `path`. Acquiring the lock waits for any other writer."""
    if not is_local(path):
        raise UsageError(
            f"{path}: appending requires a local directory, but this path is a URL. Append to a local copy, and "
            "push that copy."
        )
    return _AppendLock(path)
