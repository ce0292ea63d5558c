"""Directory listings for local paths and URLs, and natural sort order."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from rlds_builders.storage.fsspec_lookups import find_entries
from rlds_builders.storage.paths import is_local
from rlds_builders.storage.remote_errors import translate_storage_errors


def to_natural_sort_key(name: str) -> list[str | int]:
    """Return a sort key for `name` that orders `demo_2` before `demo_10`."""
    return [int(token) if index % 2 else token for index, token in enumerate(re.split(r"([0-9]+)", name))]


def list_data_files(directory: Path, *suffixes: str) -> list[Path]:
    """Return the files in `directory` with one of `suffixes`, in natural order.

    Hidden files, such as the `._name` files of macOS, are excluded.
    """
    matches = (file for file in directory.iterdir() if file.name.lower().endswith(suffixes) and not file.is_dir())
    return sorted((file for file in matches if file.name[0] != "."), key=lambda file: to_natural_sort_key(file.name))


def get_relative_path(file: Path, directory: Path) -> PurePosixPath:
    """Return `file` relative to `directory`. `UPath.relative_to` returns an incomplete path object."""
    return PurePosixPath(*file.parts[len(directory.parts) :])


def list_files_recursively(directory: Path) -> list[Path]:
    """Return all files below `directory`, sorted, or [] if it does not exist.

    Symbolic links to directories are listed, not followed. `glob` and `rglob` are not used, because for a URL they
    treat brackets and asterisks in the directory's name as a pattern.
    """
    if is_local(directory):
        return list(_iter_local_files(directory)) if directory.is_dir() else []
    url: Any = directory
    prefix = url.path.rstrip("/") + "/"
    with translate_storage_errors(directory):
        with suppress(FileNotFoundError):  # Older Hub clients raise it for a missing repository.
            url.fs.invalidate_cache(url.path)
        # Cloud consoles store a directory as a key that ends in a slash.
        keys = [key for key in find_entries(url.fs, url.path) if not key.endswith("/")]
    return [directory / key.removeprefix(prefix) for key in sorted(keys) if key.startswith(prefix)]


def _iter_local_files(directory: Path | str) -> Iterator[Path]:
    """Yield the files below `directory`. Unlike `rglob`, it needs no `stat` call for each of Minari's directories."""
    for entry in scan_directory(directory):
        yield from _iter_local_files(entry.path) if entry.is_dir(follow_symlinks=False) else [Path(entry.path)]


def scan_directory(directory: Path | str) -> list[os.DirEntry[str]]:
    """Return the entries of the local `directory`, sorted by name. An unreadable `lost+found` counts as empty."""
    try:
        return sorted(os.scandir(os.fspath(directory)), key=lambda entry: entry.name)
    except PermissionError:
        if os.path.basename(directory) == "lost+found":
            return []
        raise
