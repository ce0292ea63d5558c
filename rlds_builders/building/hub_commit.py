"""Replacement of a dataset on the Hugging Face Hub: commits within the Hub's limits, then the format's version tag."""

import math
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from rlds_builders.building.execution import track_progress
from rlds_builders.building.incomplete_marker import (
    INCOMPLETE_MARKER_FILE,
    JOURNAL_FILE,
    encode_marker,
    get_upload_order,
)
from rlds_builders.building.staging_directories import CHECKSUM_MANIFEST_FILE
from rlds_builders.errors import Error
from rlds_builders.formats import registry
from rlds_builders.storage.block_cache import get_version_tag
from rlds_builders.storage.directory_listing import to_natural_sort_key
from rlds_builders.storage.fsspec_lookups import find_entries
from rlds_builders.storage.hub import DEFAULT_BRANCH, HubWriter
from rlds_builders.storage.hub_paths import get_repository_root, is_repository_root

# The Hub accepts 25,000 large files and 1 GB of small files in a commit, and 128 commits per hour. Large commits time
# out before those limits, so `_FILES_PER_COMMIT` and `_MAX_INLINE_BYTES` are the largest values that huggingface_hub's
# own uploader uses.
_FILES_PER_COMMIT = 1000
_MAX_INLINE_BYTES = 100 << 20
_MAX_FILES_PER_COMMIT = 25_000
_MAX_COMMIT_COUNT = 100
_MAX_ENTRY_FILES = 100


def publish_to_hub(
    directory: Path,
    files: Mapping[str, Path | bytes],
    old_names: Collection[str],
    local_copy: Path,
    unchanged_names: Collection[str] = (),
    journal: bytes | None = None,
) -> None:
    """Replace the files `old_names` in `directory` with `files`, of which `unchanged_names` are already uploaded.

    `local_copy` is the new dataset. `journal` is stored for as long as a write of several commits is incomplete.
    """
    writer = HubWriter(directory)
    tag = _choose_tag(writer, directory, local_copy)
    old_tag = _read_tag(directory) if tag and is_repository_root(directory) else None
    added_files = {name: content for name, content in files.items() if name not in unchanged_names}
    watched_names = {*files, *old_names, INCOMPLETE_MARKER_FILE, JOURNAL_FILE}
    content_versions = _read_content_versions(directory, watched_names)
    writer.upload_files(added_files)
    if _read_content_versions(directory, watched_names) != content_versions:
        raise Error(
            f"{directory}: another command wrote to it during the upload, so no files were committed. Wait for "
            "that command to finish, and run this command again."
        )
    removed_names = (content_versions.keys() & set(old_names)) - files.keys()
    if len(list(_split_into_batches(writer, removed_names, added_files))) <= 1:
        writer.commit_files(added_files, removed_names)
    else:
        marker_files = {INCOMPLETE_MARKER_FILE: encode_marker({*files, *old_names})} | (
            {JOURNAL_FILE: journal} if journal else {}
        )
        old_entry_names = _select_entry_files(content_versions.keys() & {*old_names, *files})
        new_entry_names = _select_entry_files(files)
        final_commit_names = new_entry_names | (old_entry_names & files.keys())
        writer.commit_files(marker_files, old_entry_names)
        stale_names = removed_names - old_entry_names - {INCOMPLETE_MARKER_FILE, JOURNAL_FILE}
        batches = list(_split_into_batches(writer, stale_names, added_files.keys() - final_commit_names))
        for batch in track_progress(batches, "Committing", len(batches)):
            writer.commit_files({name: added_files[name] for name in batch if name in added_files}, batch)
        writer.commit_files(
            {name: files[name] for name in final_commit_names},
            {*marker_files, *(content_versions.keys() & {JOURNAL_FILE})},
        )
    if tag:
        writer.move_tag(tag)
        # Readers prefer the higher tag, so `old_tag` would make them load the replaced data.
        if old_tag and to_natural_sort_key(old_tag) > to_natural_sort_key(tag):
            writer.delete_tag(old_tag)


def update_hub_tag(directory: Path, local_copy: Path) -> None:
    """Move the version tag to the branch's head. `directory` must already contain the dataset `local_copy`."""
    writer = HubWriter(directory)
    if tag := _choose_tag(writer, directory, local_copy):
        writer.move_tag(tag)


def _choose_tag(writer: HubWriter, directory: Path, local_copy: Path) -> str | None:
    """Return the version tag of `local_copy` if a write to `directory` should move that tag, and otherwise None.

    A tag covers the entire repository, so a dataset at the repository's root takes precedence.
    """
    if writer.branch != DEFAULT_BRANCH or not (tag := _read_tag(local_copy)):
        return None
    if not is_repository_root(directory) and _read_tag(get_repository_root(directory)) not in (None, tag):
        return None
    writer.require_no_branch(tag)
    return tag


def _read_tag(directory: Path) -> str | None:
    tags = (
        dataset_format.folder.read_hub_tag(directory)
        for dataset_format in registry.iter_formats()
        if dataset_format.folder
    )
    return next(filter(None, tags), None)


def _read_content_versions(directory: Any, names: Collection[str]) -> dict[str, str]:
    """Return the content version of each of `names` that exists in `directory`."""
    directory.fs.invalidate_cache()
    entries = find_entries(directory.fs, directory.path)
    versions = {key.removeprefix(f"{directory.path}/"): get_version_tag(details) for key, details in entries.items()}
    return {name: version for name, version in versions.items() if name in names}


def _select_entry_files(names: Collection[str]) -> set[str]:
    """Return the metadata files among `names` by which readers detect a dataset.

    At most `_MAX_ENTRY_FILES` are returned besides `CHECKSUM_MANIFEST_FILE`, because Minari has such a file for each
    episode.
    """
    upload_order_by_name = {
        name: get_upload_order(Path(name))
        for name in names
        if name not in (INCOMPLETE_MARKER_FILE, JOURNAL_FILE, CHECKSUM_MANIFEST_FILE)
    }
    entry_names = sorted(
        (name for name in upload_order_by_name if upload_order_by_name[name] > (0, 0)),
        key=upload_order_by_name.__getitem__,
    )
    return {*entry_names[-_MAX_ENTRY_FILES:], *({CHECKSUM_MANIFEST_FILE} & set(names))}


def _split_into_batches(
    writer: HubWriter, removed_names: Collection[str], added_names: Collection[str]
) -> Iterator[list[str]]:
    """Yield the file names for each commit.

    `removed_names` precede `added_names`, because a new directory may have an old file's name.
    """
    file_count = len(removed_names) + len(added_names)
    batch_size = min(max(_FILES_PER_COMMIT, math.ceil(file_count / _MAX_COMMIT_COUNT)), _MAX_FILES_PER_COMMIT)
    sizes = dict.fromkeys(sorted(removed_names), 0) | {
        name: writer.get_inline_size(name) for name in sorted(added_names)
    }
    batch: list[str] = []
    batch_bytes = 0
    for name, size in sizes.items():
        if batch and (len(batch) == batch_size or batch_bytes + size > _MAX_INLINE_BYTES):
            yield batch
            batch, batch_bytes = [], 0
        batch.append(name)
        batch_bytes += size
    if batch:
        yield batch
