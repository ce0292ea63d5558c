"""Distinguishes a widening, which rewrites the same episodes with a wider schema, from a replacement.

Both replace `features.json`. A widening also stores the revisions of that file that it supersedes, so a dataset that
was opened at one of them can continue with the rewritten shards.
"""

import json
import os
from pathlib import Path

from rlds_builders.rlds import dataset_paths
from rlds_builders.storage.file_versions import DatasetChangedError, FileSnapshot
from rlds_builders.storage.paths import is_local

Revision = list[int]  # The size, modification time and inode of `features.json`.


def read_revision(directory: Path) -> Revision | None:
    """Return the `Revision` of `directory`, or None for a missing or remote dataset, which is never widened."""
    try:
        stat = os.stat(directory / dataset_paths.FEATURES_FILE) if is_local(directory) else None
    except (FileNotFoundError, NotADirectoryError):
        return None
    return stat and [stat.st_size, stat.st_mtime_ns, stat.st_ino]


def _read_ancestors(directory: Path) -> list[Revision | None]:
    try:
        ancestors = json.loads((directory / dataset_paths.LINEAGE_FILE).read_bytes())
    except (OSError, ValueError):
        return []
    return ancestors if isinstance(ancestors, list) else []


def is_widened_since(directory: Path, revision: Revision | None) -> bool:
    """Return whether the dataset in `directory` derives from `revision` by widenings and appends alone."""
    return revision is not None and revision in _read_ancestors(directory)


def write_lineage(staging_directory: Path, directory: Path) -> None:
    """Write a `LINEAGE_FILE` that marks the dataset in `staging_directory` as a widening of that in `directory`."""
    (staging_directory / dataset_paths.LINEAGE_FILE).write_text(
        json.dumps([*_read_ancestors(directory), read_revision(directory)])
    )


class LineageSnapshot(FileSnapshot):
    """A snapshot of a dataset's files for which a widening is not a change."""

    def __init__(self, files: list[Path], directory: Path, revision: Revision | None) -> None:
        super().__init__(files)
        self._directory, self._revision = directory, revision

    def require_same_versions(self, files: list[Path], force: bool = False) -> None:
        try:
            super().require_same_versions(files, force)
        except DatasetChangedError:
            if not is_widened_since(self._directory, self._revision):
                raise
