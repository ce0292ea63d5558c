"""Classification of the files at a transfer's target: unchanged, replaceable, or conflicting."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rlds_builders.building.checksums import ChecksumManifest, compute_digests
from rlds_builders.building.dataset_files import REPLACED_NAMES_FILE, SINGLE_FILE_NAME, DatasetFiles
from rlds_builders.building.incomplete_marker import JOURNAL_FILE, PUSH_STATE_DIRECTORY
from rlds_builders.building.overwrite_policy import list_replaceable_files, require_only_dataset_files
from rlds_builders.building.staging_directories import CHECKSUM_MANIFEST_FILE
from rlds_builders.errors import UsageError
from rlds_builders.option_syntax import format_flags
from rlds_builders.storage.paths import get_cache_path, is_local, write_atomically


@dataclass(frozen=True)
class ReplacementPlan:
    unchanged_names: set[str]  # Files that already have the new content.
    replaceable_names: set[str]  # Files that may be deleted or replaced.
    is_up_to_date: bool


def plan_replacement(
    target: DatasetFiles, manifest: ChecksumManifest, overwrite: bool, with_manifest: bool = False
) -> ReplacementPlan:
    """Compare `target` with `manifest`, and return which files to keep and which may be replaced.

    Raise `UsageError` if `target` contains unrelated files, or a different dataset while `overwrite` is false. With
    `with_manifest`, the target is up to date only if it also has the checksum manifest.
    """
    existing_sizes = target.list_sizes()
    pushed_manifest = ChecksumManifest.read_valid_manifest(target)
    journal_manifest = ChecksumManifest.read_valid_manifest(target, JOURNAL_FILE)
    matching_sizes = {name: file.size for name, file in manifest.files.items() if existing_sizes.get(name) == file.size}
    if is_local(target.path):
        existing_digests = compute_digests(target, matching_sizes)
    else:  # A remote manifest is trusted, unless this push overwrites the same dataset in order to repair it.
        existing_digests = (
            pushed_manifest.files if pushed_manifest and not (overwrite and pushed_manifest == manifest) else {}
        )
    unchanged_names = {name for name in matching_sizes if existing_digests.get(name) == manifest.files[name]}

    existing_names = {
        name for name in existing_sizes if name != CHECKSUM_MANIFEST_FILE and not name.startswith(PUSH_STATE_DIRECTORY)
    }
    replaceable_names = {SINGLE_FILE_NAME} if target.is_file else list_replaceable_files(target.path, manifest.format)
    replaceable_names = replaceable_names.union(
        unchanged_names,
        *(earlier_manifest.files for earlier_manifest in (pushed_manifest, journal_manifest) if earlier_manifest),
    )
    replaceable_names |= _find_unmodified_pulled_files(
        target, {name: existing_sizes[name] for name in existing_names - replaceable_names}
    )
    if REPLACED_NAMES_FILE in existing_sizes:
        replaceable_names.update(json.loads(target.fs.cat_file(target.get_fs_path(REPLACED_NAMES_FILE))))
    old_names = existing_names & replaceable_names
    is_complete = unchanged_names == manifest.files.keys() == old_names
    has_current_manifest = pushed_manifest == manifest and not any(
        name.startswith(PUSH_STATE_DIRECTORY) for name in existing_sizes
    )
    if is_complete and (has_current_manifest or not with_manifest):
        return ReplacementPlan(unchanged_names, replaceable_names, is_up_to_date=True)
    require_only_dataset_files(target.path, existing_names, replaceable_names)
    if conflicting_name := min((existing_names - replaceable_names) & manifest.files.keys(), default=None):
        raise UsageError(
            f"{target.format_path(conflicting_name)} already exists and conflicts with a file of the dataset. "
            f"Move the existing file, or remove {conflicting_name!r} from the dataset."
        )
    # If `journal_manifest` equals `manifest`, this is a resumed push, which passed this check when it started.
    if old_names and not (overwrite or journal_manifest == manifest or is_complete):
        target_state = (
            "contains part of another push"
            if journal_manifest and not pushed_manifest
            else "already exists with different content"
        )
        raise UsageError(
            f"{target.path} {target_state}. Pass {format_flags(overwrite=True)} to replace it, or choose another path."
        )
    return ReplacementPlan(unchanged_names, replaceable_names, is_up_to_date=False)


def _get_pull_log_path(target: DatasetFiles) -> Path:
    return get_cache_path("pulled", str(target.path.resolve()), ".json")


def save_pulled_digests(target: DatasetFiles, digests: dict[str, str | None]) -> None:
    """Cache the `digests` of the files pulled to `target`, so that a later pull may replace those files.

    The cache is needed for formats whose metadata does not list their files, such as a directory of demos.
    """
    with suppress(OSError), write_atomically(_get_pull_log_path(target)) as file:
        file.write(json.dumps(digests).encode())


def _find_unmodified_pulled_files(target: DatasetFiles, existing_sizes: dict[str, int]) -> set[str]:
    """Return the files among `existing_sizes` that are unchanged since an earlier pull wrote them."""
    if not is_local(target.path) or not existing_sizes or not _get_pull_log_path(target).exists():
        return set()
    pulled_digests = json.loads(_get_pull_log_path(target).read_bytes())
    actual_digests = compute_digests(
        target, {name: size for name, size in existing_sizes.items() if name in pulled_digests}
    )
    return {name for name, file_digest in actual_digests.items() if file_digest.sha256 == pulled_digests[name]}
