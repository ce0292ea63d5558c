"""The marker file that a remote directory has while it contains only part of a dataset.

Remote storage cannot replace a directory atomically, and a directory of episode files would open with any subset of
them. The marker lists the files that the write deletes and creates, so that a later write may replace them.
"""

import json
import uuid
from collections.abc import Iterable
from pathlib import Path

from rlds_builders.errors import DataError
from rlds_builders.formats import registry
from rlds_builders.storage.paths import is_local
from rlds_builders.storage.typed_json import read_json

# These paths are hidden, so that no format reads them as data. For a single-file dataset, `PUSH_STATE_DIRECTORY` is a
# sibling of the file, prefixed by the file's name.
PUSH_STATE_DIRECTORY = ".rlds-builders-push"
JOURNAL_FILE = f"{PUSH_STATE_DIRECTORY}/journal.json"
INCOMPLETE_MARKER_FILE = f"{PUSH_STATE_DIRECTORY}/incomplete.json"


def get_upload_order(file: Path) -> tuple[int, int]:
    """Return the sort key of `file`: (0, 0) for data, and highest for the files by which libraries detect a dataset."""
    marker_file_lists = [
        dataset_format.folder.marker_files for dataset_format in registry.iter_formats() if dataset_format.folder
    ]
    rank = max(len(names) - names.index(file.name) if file.name in names else 0 for names in marker_file_lists)
    return (rank + 1, -len(file.parts)) if rank or file.suffix == ".json" else (0, 0)


def encode_marker(names: Iterable[str]) -> bytes:
    """Return the content of a marker that lists `names`, with a random ID by which a writer identifies its marker."""
    return json.dumps({"writer": uuid.uuid4().hex, "files": sorted(names)}).encode()


def has_marker(path: Path) -> bool:
    if not is_local(path) and path.protocol in ("http", "https"):  # type: ignore[attr-defined]
        return False  # HTTP is read-only, and many servers respond to a missing URL with status 403.
    return path.is_dir() and (path / INCOMPLETE_MARKER_FILE).is_file()


def read_incomplete_files(directory: Path) -> set[str]:
    """Return the names of the files that belong to an unfinished write to `directory`, if there is one."""
    return (
        {INCOMPLETE_MARKER_FILE, JOURNAL_FILE, *read_json(directory / INCOMPLETE_MARKER_FILE)["files"]}
        if has_marker(directory)
        else set()
    )


def require_complete_dataset(path: Path) -> None:
    if has_marker(path):
        raise DataError(
            f"{path}: a write to this directory has not finished, so it contains only part of a dataset "
            f"({INCOMPLETE_MARKER_FILE} exists). Wait for the writing command, or run that command again."
        )
