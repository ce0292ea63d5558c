"""The commit of a build, which replaces the destination with the staged output."""

import ctypes
import json
import os
import shutil
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from itertools import groupby
from pathlib import Path
from typing import Any

from rlds_builders.building import interrupts
from rlds_builders.building.file_threads import FILE_THREAD_COUNT, CancellationCheck, map_files
from rlds_builders.building.hub_commit import publish_to_hub
from rlds_builders.building.incomplete_marker import (
    INCOMPLETE_MARKER_FILE,
    encode_marker,
    get_upload_order,
    read_incomplete_files,
)
from rlds_builders.building.overwrite_policy import list_file_names, require_only_dataset_files
from rlds_builders.building.staging_directories import (
    REPLACED_DIRECTORY,
    SWAPPED_DIRECTORY,
    get_journal_path,
    remove_staging_directory,
)
from rlds_builders.errors import Error, UsageError
from rlds_builders.option_syntax import format_flags
from rlds_builders.storage.hub import is_hub_repository
from rlds_builders.storage.hub_paths import is_repository_root
from rlds_builders.storage.paths import is_local, resolve_symlinks, sync_file
from rlds_builders.storage.permissions import copy_permissions
from rlds_builders.storage.remote_errors import translate_storage_errors

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # Linux constants. On macOS, `RENAME_SWAP` equals `_RENAME_EXCHANGE`.


def commit_output(
    staged_path: Path,
    destination: Path,
    staging_root: Path,
    replaceable_names: Collection[str],
    completion_message: str | None = None,
) -> None:
    """Move `staged_path` to `destination`, and delete only the existing files that are in `replaceable_names`.

    `completion_message` is shown if the command is interrupted after the commit.
    """
    completion_message = completion_message or f"{destination} was written completely."
    existing_names = list_file_names(destination) if destination.is_dir() else set()
    new_names = list_file_names(staged_path)
    require_only_dataset_files(destination, existing_names & new_names, replaceable_names)
    if is_local(destination):
        _commit_local_output(
            staged_path,
            resolve_symlinks(destination),
            staging_root,
            existing_names.difference(replaceable_names, new_names),
            completion_message,
        )
        return
    if not new_names and is_repository_root(destination):
        raise UsageError(f"{destination} is a repository, and the output is one file. Add the file's name to the URL.")
    files = {name: staged_path / name for name in new_names} or {destination.name: staged_path}
    directory = destination if new_names else destination.parent
    old_names = existing_names.intersection(replaceable_names)
    interrupts.set_interrupt_message(
        f"{destination} may be partly written. Run the same command again, with {format_flags(overwrite=True)}."
    )
    with translate_storage_errors(destination, allow_missing=False):
        if is_hub_repository(destination):
            publish_to_hub(directory, files, old_names, staged_path)
        else:
            upload_file(json.dumps(sorted(old_names | new_names)).encode(), get_journal_path(destination))
            old_files = [directory / name for name in old_names - {INCOMPLETE_MARKER_FILE}]
            with mark_directory_incomplete(directory, old_names | new_names) if new_names else nullcontext():
                replace_remote_files(old_files, {directory / name: file for name, file in files.items()})
    interrupts.set_interrupt_message(completion_message)


def _commit_local_output(
    staged_path: Path, destination: Path, staging_root: Path, preserved_names: set[str], completion_message: str
) -> None:
    """Replace `destination` with `staged_path`, and keep the existing files in `preserved_names`.

    The new data is synced before the old data is removed.
    """
    if destination.exists():
        for file in (
            [staged_path] if staged_path.is_file() else [staged_path / name for name in list_file_names(staged_path)]
        ):
            sync_file(file)
        _copy_tree_permissions(destination, staged_path)
    if destination.is_dir() and staged_path.is_dir():
        remove_staging_directory(staging_root / REPLACED_DIRECTORY)
        remove_staging_directory(staging_root / SWAPPED_DIRECTORY)
        # Rename `staged_path` first. Otherwise the swap would move the old data to `staged_path`, where a resumed build
        # would reuse it as finished parts.
        staged_path = staged_path.rename(staging_root / SWAPPED_DIRECTORY)
        for name in preserved_names:
            _link_or_copy_file(destination / name, staged_path / name)
    with interrupts.defer_signals_during_commit(completion_message):
        if destination.is_dir() and staged_path.is_file():
            destination.rmdir()
        elif destination.is_dir():
            if _swap_directories(staged_path, destination):
                return
            destination.rename(staging_root / REPLACED_DIRECTORY)
        staged_path.replace(destination)


def _link_or_copy_file(file: Path, link_path: Path) -> None:
    link_path.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(file, link_path, follow_symlinks=False)
    except OSError:  # Some file systems do not support hard links.
        shutil.copy2(file, link_path, follow_symlinks=False)


def _copy_tree_permissions(old_path: Path, new_path: Path) -> None:
    """Recursively copy the permissions of `old_path` to `new_path`.

    A file with no counterpart gets the permissions of the most restrictive old file in its directory.
    """
    if old_path.is_dir() != new_path.is_dir():
        return
    if new_path.is_dir():
        files = [entry for entry in old_path.iterdir() if entry.is_file()]
        strictest_file = min(files, key=lambda file: file.stat().st_mode & 0o077, default=None)
        for entry in new_path.iterdir():
            if (old_path / entry.name).exists():
                _copy_tree_permissions(old_path / entry.name, entry)
            elif strictest_file:
                for file in [entry] if entry.is_file() else [entry / name for name in list_file_names(entry)]:
                    copy_permissions(strictest_file, file)
    copy_permissions(old_path, new_path)


def _swap_directories(first_path: Path, second_path: Path) -> bool:
    """Atomically swap the directories `first_path` and `second_path`, so that neither path is ever missing.

    Return False if the platform or the file system does not support the swap.
    """
    if sys.platform not in ("linux", "darwin"):
        return False
    libc, first_bytes, second_bytes = ctypes.CDLL(None), os.fsencode(first_path), os.fsencode(second_path)
    if hasattr(libc, "renameat2"):
        return not libc.renameat2(_AT_FDCWD, first_bytes, _AT_FDCWD, second_bytes, _RENAME_EXCHANGE)
    return hasattr(libc, "renamex_np") and not libc.renamex_np(first_bytes, second_bytes, _RENAME_EXCHANGE)


@contextmanager
def mark_directory_incomplete(directory: Path, names: Collection[str]) -> Iterator[None]:
    """Mark the remote `directory` as incomplete while the files `names` are replaced. A failure leaves the marker.

    Object stores have no locks. If two writers overlap, one detects that its marker changed, writes a new marker so
    that the mixed files cannot be opened, and raises `Error`.
    """
    marker_path: Any = directory / INCOMPLETE_MARKER_FILE
    marker_bytes = encode_marker(names)

    def require_sole_writer() -> None:
        marker_path.fs.invalidate_cache()
        if not marker_path.is_file() or marker_path.read_bytes() != marker_bytes:
            upload_file(encode_marker({*names, *read_incomplete_files(directory)}), marker_path)
            raise Error(
                f"{directory}: another command wrote to this directory at the same time, so it may contain "
                f"files of both datasets. Run one of the commands again, with {format_flags(overwrite=True)}."
            )

    upload_file(marker_bytes, marker_path)
    try:
        yield
    except FileNotFoundError:  # A concurrent writer may have deleted a staged file.
        require_sole_writer()
        raise
    require_sole_writer()
    marker_path.fs.rm_file(marker_path.path)


def replace_remote_files(
    old_files: Iterable[Any], new_files: Mapping[Any, Any], on_deleted: Callable[[], None] = lambda: None
) -> None:
    """Delete `old_files`, call `on_deleted`, and upload `new_files`, which maps each target path to its content.

    Object stores cannot rename a directory, so the files by which readers detect a dataset are deleted first and
    written last.
    """
    for _, files in groupby(sorted(old_files, key=get_upload_order, reverse=True), get_upload_order):
        apply_to_remote_files(lambda file, _: file.fs.rm_file(file.path), list(files), "Deleting")
    on_deleted()
    for _, files in groupby(sorted(new_files, key=get_upload_order), get_upload_order):
        apply_to_remote_files(
            lambda file, check_cancelled: upload_file(new_files[file], file, check_cancelled), list(files), "Finishing"
        )


def apply_to_remote_files(
    function: Callable[[Any, CancellationCheck], Any], files: list[Any], description: str
) -> None:
    """Call `function` for each of `files`, in parallel only on object stores: other backends have one connection."""
    map_files(function, files, description, FILE_THREAD_COUNT if files and files[0].fs.async_impl else 1)


def upload_file(content: Any, target: Any, check_cancelled: CancellationCheck = lambda: None) -> None:
    """Write `content` to the URL `target`. `content` is bytes, a local file or a file on the same storage."""
    from fsspec.callbacks import Callback

    filesystem = target.fs
    if not filesystem.async_impl:  # On an object store, `makedirs` would create a bucket from a misspelled name.
        filesystem.makedirs(target.parent.path, exist_ok=True)
    if isinstance(content, bytes):
        filesystem.pipe_file(target.path, content)
    elif is_local(content):
        filesystem.put_file(
            str(content), target.path, callback=Callback(hooks={"stop": lambda *_, **__: check_cancelled()})
        )
    else:
        try:
            filesystem.cp_file(content.path, target.path)  # `mv` would interpret brackets in a name as a glob pattern.
        except NotImplementedError:
            filesystem.mv(content.path, target.path)
