"""Listing of the datasets under a directory or URL."""

import os
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from rich.filesize import decimal

from rlds_builders.building.checksums import ChecksumManifest
from rlds_builders.building.dataset_files import DatasetFiles, is_hidden
from rlds_builders.building.incomplete_marker import PUSH_STATE_DIRECTORY
from rlds_builders.building.staging_directories import CHECKSUM_MANIFEST_FILE
from rlds_builders.errors import DataError, UsageError, escape_unprintable
from rlds_builders.formats import registry
from rlds_builders.storage.paths import PathLike, as_path
from rlds_builders.storage.remote_errors import translate_storage_errors

_MAX_PROBED_FILES = 8


@dataclass(frozen=True)
class DatasetEntry:
    """One dataset in a listing. `str` formats it as one line."""

    url: str  # Accepted by `pull` and `rb.open`.
    format: str
    episodes: int | None  # None if counting would require opening the dataset.
    size: int  # In bytes.
    checksummed: bool  # Whether `push` wrote the dataset.

    def __str__(self) -> str:
        episode_details = [] if self.episodes is None else [f"{self.episodes:,} episodes"]
        details = [self.format, *episode_details, decimal(self.size), *([] if self.checksummed else ["no checksums"])]
        return escape_unprintable(f"{self.url}  ({', '.join(details)})")


def list_datasets(url: PathLike) -> list[DatasetEntry]:
    """Return the datasets at or under `url`, sorted by URL. Datasets with an unfinished push are omitted."""
    root = as_path(url)
    with translate_storage_errors(root, allow_missing=False):
        sizes = DatasetFiles(root).list_sizes(_check_directory_readable)
        if not sizes and not root.exists():
            raise UsageError(
                f"{root}: there is no such file or directory. Pass the path or URL of a directory that contains "
                "datasets."
            )
        if not sizes and root.is_file():
            return list(_iter_single_file_entry(root))
        return sorted(_iter_entries(root, _build_directory_tree(sizes)), key=lambda entry: entry.url)


def _check_directory_readable(directory: Path) -> bool:
    """Return whether `directory` can be listed, and warn if not: shared storage has other users' directories."""
    if not (is_readable := os.access(directory, os.R_OK | os.X_OK)):
        warnings.warn(
            f"{directory}: permission denied, so any datasets in it are not listed. Listing requires read and "
            "execute permission on the directory.",
            stacklevel=2,
        )
    return is_readable


DirectoryTree = dict[str, "DirectoryTree | int"]  # Maps each name in a directory to a file size or a subtree.


def _build_directory_tree(sizes: dict[str, int]) -> DirectoryTree:
    root: DirectoryTree = {}
    for name, size in sizes.items():
        node = root
        for directory in PurePosixPath(name).parent.parts:
            # In a bucket, a file and a directory may have the same name.
            if not isinstance(child := node.get(directory), dict):
                child = node[directory] = {}
            node = child
        node.setdefault(PurePosixPath(name).name, size)
    return root


def _iter_entries(directory: Path, tree: DirectoryTree, is_inside_dataset: bool = False) -> Iterator[DatasetEntry]:
    """Yield the datasets in `directory`, whose contents are `tree`.

    With `is_inside_dataset`, only pushed datasets and version directories are yielded.
    """
    if CHECKSUM_MANIFEST_FILE in tree or PUSH_STATE_DIRECTORY in tree:
        yield from _iter_pushed_entry(DatasetFiles(directory))
        return
    for registered_format in registry.iter_formats():
        if (
            (directory_format := registered_format.folder)
            and directory_format.resolve_version_directory
            and directory_format.marker_files[0] in tree
        ):
            yield DatasetEntry(
                str(directory),
                registered_format.name,
                directory_format.count_episodes(directory),
                _sum_sizes(tree),
                checksummed=False,
            )
            return
    visible_nodes = {name: node for name, node in tree.items() if not is_hidden(name)}
    for name in list(visible_nodes):
        if f".{name}{CHECKSUM_MANIFEST_FILE}" in tree or f".{name}{PUSH_STATE_DIRECTORY}" in tree:
            del visible_nodes[name]
            yield from _iter_pushed_entry(DatasetFiles(directory / name, is_file=True))
    # Format detection on a directory may match a deeply nested dataset. So probe the directory's own files, and the
    # directory itself only if it has a `data` entry, as Minari and LeRobot datasets do.
    files = [directory / name for name, node in sorted(visible_nodes.items()) if isinstance(node, int)]
    probe_paths = [directory] * ("data" in visible_nodes) + files[:_MAX_PROBED_FILES]
    if not is_inside_dataset and (format_name := next(filter(None, map(_detect_format_name, probe_paths)), None)):
        is_inside_dataset = True
        yield DatasetEntry(str(directory), format_name, None, _sum_sizes(visible_nodes), checksummed=False)
    for name, node in visible_nodes.items():
        if isinstance(node, dict):
            yield from _iter_entries(directory / name, node, is_inside_dataset)


def _iter_single_file_entry(path: Path) -> Iterator[DatasetEntry]:
    dataset_files = DatasetFiles(path, is_file=True)
    if CHECKSUM_MANIFEST_FILE in dataset_files.list_sizes():
        yield from _iter_pushed_entry(dataset_files)
    elif format_name := _detect_format_name(path):
        yield DatasetEntry(str(path), format_name, None, path.stat().st_size, checksummed=False)


def _iter_pushed_entry(dataset_files: DatasetFiles) -> Iterator[DatasetEntry]:
    try:
        if manifest := ChecksumManifest.read_manifest(dataset_files):
            yield DatasetEntry(
                str(dataset_files.path), manifest.format, manifest.episodes, manifest.size, checksummed=True
            )
    except DataError:
        yield DatasetEntry(str(dataset_files.path), "corrupt", None, 0, checksummed=False)


def _detect_format_name(path: Path) -> str | None:
    """Return the format name of `path`, or None if the format is unknown or has version directories.

    `_iter_entries` lists version directories separately.
    """
    with suppress(DataError):
        dataset_format = registry.detect_format(path)
        if not (dataset_format.folder and dataset_format.folder.resolve_version_directory) and not (
            dataset_format.fallback and path.is_dir()
        ):
            return dataset_format.name
    return None


def _sum_sizes(tree: DirectoryTree) -> int:
    return sum(node if isinstance(node, int) else _sum_sizes(node) for node in tree.values())
