"""Access to the files of one local or remote dataset, by name relative to the dataset's root."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import fsspec

from rlds_builders.building.incomplete_marker import PUSH_STATE_DIRECTORY
from rlds_builders.building.staging_directories import CHECKSUM_MANIFEST_FILE
from rlds_builders.errors import DataError, UsageError, escape_unprintable
from rlds_builders.formats import registry
from rlds_builders.storage.directory_listing import scan_directory
from rlds_builders.storage.fsspec_lookups import find_entries, get_entry_type
from rlds_builders.storage.paths import is_local
from rlds_builders.storage.remote_errors import translate_storage_errors

# Lists the old dataset's files during a replacement, because `CHECKSUM_MANIFEST_FILE` is deleted first.
REPLACED_NAMES_FILE = f"{PUSH_STATE_DIRECTORY}/replaced.json"
SINGLE_FILE_NAME = ""  # The name of the only file of a single-file dataset.

DirectoryFilter = Callable[[Path], bool]


@dataclass(frozen=True)
class DatasetFiles:
    """The files of the dataset at `path`. If `is_file`, the dataset is one file, with hidden siblings for metadata."""

    path: Path
    is_file: bool = False

    @property
    def fs(self) -> Any:
        return fsspec.filesystem("file") if is_local(self.path) else self.path.fs  # type: ignore[attr-defined]

    def get_fs_path(self, name: str) -> str:
        """Return the path of the file `name` in the syntax of `fs`."""
        root = self.path.absolute().as_posix() if is_local(self.path) else self.path.path  # type: ignore[attr-defined]
        if not self.is_file:
            return f"{root.rstrip('/')}/{name}"
        parent, separator, base_name = root.rpartition("/")
        return root if name == SINGLE_FILE_NAME else f"{parent}{separator}.{base_name}{name}"

    def get_path(self, name: str) -> Path:
        return self.path / name if not self.is_file else self.path.with_name(self.get_fs_path(name).rpartition("/")[2])

    def format_path(self, name: str) -> str:
        """Return the path of the file `name` for use in a message, with control characters escaped."""
        return f"{self.path}/{escape_unprintable(name)}" if name and not self.is_file else str(self.path)

    def has_file(self, name: str) -> bool:
        if is_local(self.path):
            return Path(self.get_fs_path(name)).is_file()
        with translate_storage_errors(self.path):
            return get_entry_type(self.fs, self.get_fs_path(name)) == "file"

    def list_sizes(self, should_enter: DirectoryFilter = lambda directory: True) -> dict[str, int]:
        """Return the current size of every file by name, including hidden files.

        `should_enter` selects the local subdirectories to list.
        """
        self.fs.invalidate_cache()
        with translate_storage_errors(self.path, allow_missing=False):
            if self.is_file:
                push_state_sizes = self._list_sizes_below(self.get_fs_path(PUSH_STATE_DIRECTORY), should_enter)
                names = [
                    SINGLE_FILE_NAME,
                    CHECKSUM_MANIFEST_FILE,
                    *(PUSH_STATE_DIRECTORY + name for name in push_state_sizes),
                ]
                return {name: self.fs.size(self.get_fs_path(name)) for name in names if self.has_file(name)}
            return {
                name[1:]: size
                for name, size in self._list_sizes_below(self.get_fs_path("").removesuffix("/"), should_enter).items()
            }

    def list_data_sizes(self, should_enter: DirectoryFilter = lambda directory: True) -> dict[str, int]:
        """Like `list_sizes`, but omit hidden files and directories."""
        sizes = self.list_sizes(lambda directory: not is_hidden(directory.name) and should_enter(directory))
        return {name: size for name, size in sizes.items() if not is_hidden(name)}

    def _list_sizes_below(self, root: str, should_enter: DirectoryFilter) -> dict[str, int]:
        """Return the size of each file below `root`, by the part of its path that follows `root`."""
        if is_local(self.path):
            sizes = dict(_walk_directory(root or "/", (), should_enter)) if Path(root or "/").is_dir() else {}
        else:
            entries = find_entries(self.fs, root or "/").items()
            sizes = {key: self.fs.size(key) if info["size"] is None else info["size"] for key, info in entries}
        # An object whose key ends in a slash represents a directory.
        return {key[len(root) :]: size for key, size in sizes.items() if key.startswith(f"{root}/") and key[-1] != "/"}


def _walk_directory(
    directory: str, parents: tuple[str, ...], should_enter: DirectoryFilter
) -> Iterator[tuple[str, int]]:
    """Yield the path and size of each file below `directory`, in the subdirectories that `should_enter` accepts.

    Symbolic links are followed, as the dataset's readers do. `parents` has the ancestors' real paths, to detect cycles.
    """
    if (real_path := os.path.realpath(directory)) in parents:
        return
    for entry in scan_directory(directory):
        if entry.is_dir():
            if should_enter(Path(entry.path)):
                yield from _walk_directory(entry.path, (*parents, real_path), should_enter)
        elif entry.is_file():
            yield entry.path.replace(os.sep, "/"), entry.stat().st_size


def locate_dataset_files(url: Path) -> DatasetFiles:
    """Return the files of the dataset at `url`, including its checksum manifest if it was pushed."""
    DatasetFiles(url).fs.invalidate_cache()
    if not url.is_dir():
        if (single_file := DatasetFiles(url, is_file=True)).list_sizes():
            return single_file
        raise UsageError(
            f"{url}: there is no such file or directory. `rlds-builders list` shows the datasets at a URL."
        )
    root_finders = (
        directory_format.find_root
        for dataset_format in registry.iter_formats()
        if (directory_format := dataset_format.folder)
        and directory_format.resolve_version_directory
        and directory_format.find_root
    )
    roots = () if (url / CHECKSUM_MANIFEST_FILE).exists() else (find_root(url) for find_root in root_finders)
    return DatasetFiles(next(filter(None, roots), url))


def is_hidden(name: str) -> bool:
    return any(component.startswith(".") for component in name.split("/"))


def require_safe_name(name: str) -> None:
    """Raise `DataError` if `name` is hidden, or could escape the dataset's directory on any operating system."""
    has_unsafe_component = any(
        not component.strip(". ") or PureWindowsPath(component).drive for component in name.split("/")
    )
    if has_unsafe_component or is_hidden(name) or "\\" in name or "\0" in name:
        raise DataError(
            f"expected the name of a file inside the dataset, found {name!r}. Use a relative path with no "
            "hidden component, '..', drive letter, backslash or NUL."
        )
