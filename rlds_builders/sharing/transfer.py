"""`push` and `pull`, which select a dataset's files and copy them to a target."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from rlds_builders.building.checksums import ChecksumManifest, FileDigest, compute_digests
from rlds_builders.building.dataset_files import DatasetFiles, is_hidden, locate_dataset_files
from rlds_builders.building.dataset_lock import lock_dataset_for_replacement
from rlds_builders.building.hub_commit import update_hub_tag
from rlds_builders.building.incomplete_marker import PUSH_STATE_DIRECTORY
from rlds_builders.building.source_factory import OpenedDataset, locate_dataset, open_source
from rlds_builders.building.staging_directories import CHECKSUM_MANIFEST_FILE
from rlds_builders.errors import (
    DataError,
    Error,
    UsageError,
    add_error_context,
    escape_unprintable,
    format_count,
    format_name_list,
)
from rlds_builders.formats import registry
from rlds_builders.formats.registry import Format
from rlds_builders.formats.source import Source
from rlds_builders.sharing.local_transfer import copy_to_local_path
from rlds_builders.sharing.replacement_plan import plan_replacement, save_pulled_digests
from rlds_builders.sharing.symlinks import select_files
from rlds_builders.sharing.uploader import DatasetUploader, commit_to_hub
from rlds_builders.storage.hub import is_hub_repository
from rlds_builders.storage.paths import PathLike, as_path, is_local
from rlds_builders.storage.remote_errors import translate_storage_errors


@dataclass(frozen=True)
class Transfer:
    """The result of `push` or `pull`. It is path-like, and `str` formats it as a summary."""

    path: Path
    files: int  # The number of files in the dataset.
    size: int  # The dataset's size in bytes.
    copied: int  # The bytes that were transferred, excluding those already at the target.
    checksummed: bool
    omitted_links: Sequence[str] = ()  # Symbolic links whose targets are not files of the dataset.

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        reuse_note = f" {decimal(self.size - self.copied)} were already present." if self.copied < self.size else ""
        lines = [f"Copied {format_count(self.files, 'file')} ({decimal(self.size)}) to {self.path}.{reuse_note}"]
        if not self.copied:
            lines = [f"{self.path} is up to date."]
        elif not self.checksummed:
            lines.append(
                "The source was not written by a push, so it has no checksums. Run `rlds-builders check` on the copy."
            )
        if self.omitted_links:
            names = escape_unprintable(format_name_list(self.omitted_links))
            lines.append(f"Omitted links that do not point to the dataset's files: {names}.")
        return "\n".join(lines)


def push(
    src: PathLike,
    dst: PathLike,
    *,
    overwrite: bool = False,
    follow_links: bool | None = None,
    format: str | None = None,
    **options: Any,
) -> Transfer:
    """Copy the files of the dataset `src`, with their checksums, to the directory or fsspec URL `dst`.

    The copy is complete or absent, and an interrupted push resumes when run again. Hidden files are not copied.
    `overwrite` replaces a different dataset at `dst`. `format` and `options` are those of `rb.open`, for a dataset that
    does not open without them.

    A symbolic link out of the directory is followed if it is one of the dataset's files or points into a content cache.
    `follow_links=True` follows all other links too, and `follow_links=False` omits them.
    """
    if isinstance(src, OpenedDataset) or not is_local(as_path(src)):
        raise UsageError(
            "push requires `src` to be a local path, not a URL or an opened dataset; got "
            f"{'an opened dataset' if isinstance(src, OpenedDataset) else as_path(src)}. Save or pull the "
            "dataset first."
        )
    path, source_format = locate_dataset(src, format)
    source = open_source(path, source_format, **options)
    origin = _locate_source_files(source, source_format)
    sizes, omitted_links = select_files(origin, source_format.name, lambda: source, follow_links)
    initial_stats = _stat_files(origin, sizes)
    manifest = ChecksumManifest(source_format.name, len(source), compute_digests(origin, sizes))
    with add_error_context(origin.path):
        manifest.require_safe_names(origin.is_file)

    def require_unchanged_origin(*_: object) -> None:
        if _stat_files(origin, sizes) != initial_stats:
            raise Error(f"{origin.path} changed during the push. Wait until the write finishes, and push it again.")

    with translate_storage_errors(as_path(dst), allow_missing=False):
        target = _resolve_target(origin, manifest, dst)
        with lock_dataset_for_replacement(target.path):
            plan = plan_replacement(target, manifest, overwrite, with_manifest=True)
            if plan.is_up_to_date:
                copied_bytes = 0
                # An earlier push may have been interrupted before it moved the tag.
                if is_hub_repository(target.path) and not target.is_file:
                    update_hub_tag(target.path, origin.path)
            elif is_local(target.path):
                copied_bytes = copy_to_local_path(
                    origin, manifest, target, plan, require_unchanged_origin, with_manifest=True
                )
            elif is_hub_repository(target.path):
                copied_bytes = commit_to_hub(origin, manifest, target, plan, require_unchanged_origin)
            else:
                copied_bytes = DatasetUploader(origin, manifest, target, plan).upload_dataset(require_unchanged_origin)
    return Transfer(
        target.path, len(manifest.files), manifest.size, copied_bytes, checksummed=True, omitted_links=omitted_links
    )


def pull(src: PathLike, dst: PathLike, *, overwrite: bool = False, follow_links: bool | None = None) -> Transfer:
    """Copy the dataset at the directory or fsspec URL `src` to the local path `dst`, and verify each file's checksum.

    `dst` is created atomically, and an interrupted pull resumes when run again. `overwrite` replaces a different
    dataset at `dst`. `follow_links` is as for `push`, and applies only to a directory that was not written by a push.
    """
    if not is_local(as_path(dst)):
        raise UsageError(f"pull requires `dst` to be a local path, not {as_path(dst)}. To copy to a URL, use push.")
    with translate_storage_errors(as_path(src), allow_missing=False):
        origin = locate_dataset_files(as_path(src))
        pushed_manifest = ChecksumManifest.read_manifest(origin)
        manifest, omitted_links = (
            (pushed_manifest, []) if pushed_manifest else _build_manifest_from_listing(origin, follow_links)
        )
        target = _resolve_target(origin, manifest, dst)

        def require_openable_copy(staged_path: Path) -> None:
            if not pushed_manifest:
                with add_error_context(f"the copy of {origin.path}"):
                    open_source(staged_path, registry.get_format(manifest.format))

        with lock_dataset_for_replacement(target.path):
            plan = plan_replacement(target, manifest, overwrite)
            copied_bytes = (
                0 if plan.is_up_to_date else copy_to_local_path(origin, manifest, target, plan, require_openable_copy)
            )
            if digests_by_name := {name: file_digest for name, file_digest in manifest.files.items() if name}:
                digests = (
                    digests_by_name
                    if pushed_manifest
                    else compute_digests(
                        target, {name: file_digest.size for name, file_digest in digests_by_name.items()}
                    )
                )
                save_pulled_digests(target, {name: file_digest.sha256 for name, file_digest in digests.items()})
    return Transfer(
        target.path,
        len(manifest.files),
        manifest.size,
        copied_bytes,
        checksummed=bool(pushed_manifest),
        omitted_links=omitted_links,
    )


def _locate_source_files(source: Source, format: Format) -> DatasetFiles:
    """Return the file or directory that contains only the dataset `source`.

    Readers also accept an ancestor directory, but pushing an ancestor would upload unrelated files, so it raises
    `UsageError`.
    """
    root = Path(os.path.abspath(source.path))
    files = [Path(os.path.abspath(file)) for file in source.info.files]
    common_directory = Path(os.path.commonpath([file if file.is_dir() else file.parent for file in files]))
    if format.folder and format.folder.find_root and (dataset_root := format.folder.find_root(root)):
        return DatasetFiles(dataset_root)
    if not all(file.is_relative_to(root) for file in files):
        raise UsageError(f"{root} is only part of a dataset. Push the entire dataset: {common_directory}")
    if common_directory != root and root.is_dir() and format.recognises(common_directory):
        dataset_prefix = f"{common_directory.relative_to(root).as_posix()}/"
        if unrelated_name := next(
            (name for name in DatasetFiles(root).list_data_sizes() if not name.startswith(dataset_prefix)), None
        ):
            raise UsageError(
                f"{root} contains files outside the dataset, such as {unrelated_name!r}. Push only the "
                f"dataset: {common_directory}"
            )
    return DatasetFiles(root, root.is_file())


def _build_manifest_from_listing(origin: DatasetFiles, follow_links: bool | None) -> tuple[ChecksumManifest, list[str]]:
    """Return a manifest of `origin` without checksums, and the names of the symbolic links that it omits."""
    sizes = origin.list_sizes(lambda directory: not directory.is_symlink())
    has_only_hidden_files = sizes and all(map(is_hidden, sizes)) and not origin.list_data_sizes()
    if has_only_hidden_files or any(PUSH_STATE_DIRECTORY in name for name in sizes):
        raise DataError(
            f"{origin.path}: a push to this path has not finished, so the dataset is incomplete. Wait for that "
            "push, or run it again."
        )
    if nested_dataset_name := next(
        (name.rpartition("/")[0] for name in sizes if name.endswith(f"/{CHECKSUM_MANIFEST_FILE}")), None
    ):
        raise UsageError(
            f"{origin.path} is a directory of pushed datasets. Specify one, such as "
            f"{origin.format_path(nested_dataset_name)}"
        )
    dataset_format = registry.detect_format(origin.path)
    sizes, omitted_links = select_files(
        origin, dataset_format.name, lambda: open_source(origin.path, dataset_format), follow_links
    )
    manifest = ChecksumManifest(
        dataset_format.name, None, {name: FileDigest(size, None) for name, size in sizes.items()}
    )
    with add_error_context(origin.path):
        manifest.require_safe_names(origin.is_file)
    return manifest, omitted_links


def _resolve_target(origin: DatasetFiles, manifest: ChecksumManifest, dst: PathLike) -> DatasetFiles:
    """Return the target for copying `origin` to `dst`.

    A versioned format gets a version directory, as with `convert`. A single file is copied into a directory, as with
    `cp`.
    """
    path = as_path(dst)
    DatasetFiles(path).fs.invalidate_cache()
    if (
        directory_format := registry.get_directory_format(manifest.format)
    ) and directory_format.resolve_version_directory:
        path = directory_format.resolve_version_directory(origin.path, path)
    elif origin.is_file and (str(dst).endswith("/") or path.is_dir()):
        path /= origin.path.name
    if path.exists() and path.is_dir() == origin.is_file:
        raise UsageError(
            f"{path} is a {'directory' if origin.is_file else 'file'}, but the dataset is a "
            f"{'file' if origin.is_file else 'directory'}. Choose another path."
        )
    if is_local(path) and is_local(origin.path):
        deeper_path, shallower_path = sorted(
            [path.resolve(), origin.path.resolve()], key=lambda candidate: -len(candidate.parts)
        )
        if deeper_path.is_relative_to(shallower_path):
            raise UsageError(
                f"{path} overlaps the dataset that is being copied, {origin.path}: neither path may contain the "
                "other. Choose another path."
            )
    return DatasetFiles(path, origin.is_file)


def _stat_files(dataset_files: DatasetFiles, names: Iterable[str]) -> list[tuple[int, int]]:
    """Return the size and modification time of each of `names`."""
    return [((stat := os.stat(dataset_files.get_fs_path(name))).st_size, stat.st_mtime_ns) for name in names]
