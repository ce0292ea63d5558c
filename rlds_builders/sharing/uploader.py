"""Upload of a dataset to storage that cannot rename a directory.

A journal, in the format of the checksum manifest, lists the files being uploaded. While it exists, a file with the
expected path and size is complete, which suffices for resuming. A file that would replace an old one, or let readers
open an incomplete dataset, is staged next to the journal until all files are uploaded. The manifest is written last.
"""

import json
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from rlds_builders.building.checksums import ChecksumManifest
from rlds_builders.building.commit import (
    apply_to_remote_files,
    mark_directory_incomplete,
    replace_remote_files,
    upload_file,
)
from rlds_builders.building.dataset_files import REPLACED_NAMES_FILE, DatasetFiles
from rlds_builders.building.hub_commit import publish_to_hub
from rlds_builders.building.incomplete_marker import INCOMPLETE_MARKER_FILE, JOURNAL_FILE, PUSH_STATE_DIRECTORY
from rlds_builders.building.interrupts import set_interrupt_message
from rlds_builders.building.staging_directories import CHECKSUM_MANIFEST_FILE
from rlds_builders.errors import Error
from rlds_builders.formats import registry
from rlds_builders.sharing.replacement_plan import ReplacementPlan

_CLEARED_MARKER_FILE = f"{PUSH_STATE_DIRECTORY}/cleared"  # Exists once all files of the previous dataset are deleted.


@dataclass(frozen=True)
class DatasetUploader:
    """Uploads the files of `manifest` from `origin` to `target`, resuming an interrupted upload."""

    origin: DatasetFiles
    manifest: ChecksumManifest
    target: DatasetFiles
    plan: ReplacementPlan

    def upload_dataset(self, validate_source: Callable[[], None]) -> int:
        """Upload and commit the dataset, and return the number of bytes sent.

        `validate_source` runs before the commit.
        """
        existing_sizes = self._start_journal()
        is_cleared = _CLEARED_MARKER_FILE in existing_sizes
        # A version directory cannot be opened without its marker file, so the other files are uploaded directly, which
        # avoids a copy from the staging directory.
        directory_format = registry.get_directory_format(self.manifest.format)
        direct_names = (
            self.manifest.files.keys() - {directory_format.marker_files[0]}
            if is_cleared and directory_format and directory_format.resolve_version_directory
            else set()
        )
        complete_names = {name for name in self.manifest.files if self._has_expected_size(existing_sizes, name, name)}
        finished_names = complete_names if is_cleared else self.plan.unchanged_names
        upload_names = {
            name: name if name in direct_names else _get_staged_name(name)
            for name in self.manifest.files.keys() - finished_names
        }
        upload_names |= {
            name: _get_staged_name(name)
            for name in upload_names
            if self._has_expected_size(existing_sizes, name, _get_staged_name(name))
        }
        missing_names = sorted(
            name
            for name, upload_name in upload_names.items()
            if not self._has_expected_size(existing_sizes, name, upload_name)
        )
        origin_paths_by_target = {
            self._get_target_path(upload_names[name]): self.origin.get_path(name) for name in missing_names
        }
        apply_to_remote_files(
            lambda file, check_cancelled: upload_file(origin_paths_by_target[file], file, check_cancelled),
            list(origin_paths_by_target),
            "Uploading",
        )
        validate_source()
        self._commit_upload(upload_names, is_cleared)
        return sum(self.manifest.files[name].size for name in missing_names)

    def _start_journal(self) -> dict[str, int]:
        """Write a journal unless this push already has one. Return the sizes of the files at the target, by name."""
        existing_sizes = self.target.list_sizes()
        if not self._has_journal():
            if old_names := sorted(
                existing_sizes.keys() & self.plan.replaceable_names - {INCOMPLETE_MARKER_FILE, JOURNAL_FILE}
            ):
                self._write_file(REPLACED_NAMES_FILE, json.dumps(old_names).encode())
            self._remove_files(
                name
                for name in existing_sizes
                if name.startswith(PUSH_STATE_DIRECTORY) and name not in (REPLACED_NAMES_FILE, INCOMPLETE_MARKER_FILE)
            )
            existing_sizes = {
                name: size for name, size in existing_sizes.items() if not name.startswith(PUSH_STATE_DIRECTORY)
            }
            self._write_file(JOURNAL_FILE, self.manifest.dumps())
            if not old_names:
                self._write_file(_CLEARED_MARKER_FILE, b"")
                existing_sizes[_CLEARED_MARKER_FILE] = 0
        return existing_sizes

    def _commit_upload(self, upload_names: dict[str, str], is_cleared: bool) -> None:
        """Replace the old files with the staged ones. `upload_names` maps each file to the name it was uploaded as."""
        existing_sizes = self.target.list_sizes()
        if not self._has_journal():
            raise Error(
                f"{self.target.path}: another push to it has started, and replaced this push's journal. Wait for "
                "that push to finish."
            )
        for name in self.manifest.files:
            if not self._has_expected_size(existing_sizes, name, upload_names.get(name, name)):
                raise Error(
                    f"{self.target.format_path(name)}: the upload is incomplete; expected "
                    f"{self.manifest.files[name].size:,} bytes, found "
                    f"{existing_sizes.get(upload_names.get(name, name), 0):,} bytes. Run the same command "
                    "again."
                )
        set_interrupt_message(f"{self.target.path} may be partly replaced. Run the same command again to finish.")
        unchanged_names = self.manifest.files.keys() - upload_names.keys()
        old_names = (
            set()
            if is_cleared
            else (existing_sizes.keys() - unchanged_names)
            & (self.plan.replaceable_names | {CHECKSUM_MANIFEST_FILE}) - {INCOMPLETE_MARKER_FILE, JOURNAL_FILE}
        )
        staged_paths_by_target = {
            self._get_target_path(name): self._get_target_path(upload_name)
            for name, upload_name in upload_names.items()
            if upload_name != name
        }
        self._remove_files(old_names & {CHECKSUM_MANIFEST_FILE})
        with (
            nullcontext()
            if self.target.is_file
            else mark_directory_incomplete(self.target.path, {*old_names, *self.manifest.files})
        ):
            replace_remote_files(
                map(self._get_target_path, old_names - {CHECKSUM_MANIFEST_FILE}),
                staged_paths_by_target,
                lambda: self._write_file(_CLEARED_MARKER_FILE, b""),
            )
        self._write_file(CHECKSUM_MANIFEST_FILE, self.manifest.dumps())
        set_interrupt_message(f"{self.target.path} was written completely.")
        self._remove_files([JOURNAL_FILE])
        self._remove_files(name for name in self.target.list_sizes() if name.startswith(PUSH_STATE_DIRECTORY))

    def _has_journal(self) -> bool:
        return ChecksumManifest.read_valid_manifest(self.target, JOURNAL_FILE) == self.manifest

    def _has_expected_size(self, existing_sizes: dict[str, int], name: str, upload_name: str) -> bool:
        return existing_sizes.get(upload_name) == self.manifest.files[name].size

    def _write_file(self, name: str, content: bytes) -> None:
        upload_file(content, self._get_target_path(name))

    def _get_target_path(self, name: str) -> Path:
        """Return the path of the file `name`. For a single-file dataset, the first component names a hidden sibling."""
        first_component, _, relative_name = name.partition("/")
        return (
            self.target.get_path(first_component) / relative_name
            if relative_name
            else self.target.get_path(first_component)
        )

    def _remove_files(self, names: Iterable[str]) -> None:
        replace_remote_files(map(self._get_target_path, names), {})


def commit_to_hub(
    origin: DatasetFiles,
    manifest: ChecksumManifest,
    target: DatasetFiles,
    plan: ReplacementPlan,
    validate_source: Callable[[], None],
) -> int:
    """Upload the files of `manifest` to the Hub `target`, and return the number of bytes sent."""
    directory = target.path.parent if target.is_file else target.path
    prefix = DatasetFiles(directory).get_fs_path("")
    hub_names = {
        name: target.get_fs_path(name).removeprefix(prefix) for name in (*manifest.files, CHECKSUM_MANIFEST_FILE)
    }
    files: dict[str, Path | bytes] = {hub_names[name]: Path(origin.get_fs_path(name)) for name in manifest.files}
    files[hub_names[CHECKSUM_MANIFEST_FILE]] = manifest.dumps()
    validate_source()
    set_interrupt_message(f"{target.path} may be incomplete. Run the same command again to finish.")
    old_names = () if target.is_file else plan.replaceable_names
    publish_to_hub(
        directory, files, old_names, origin.path, {hub_names[name] for name in plan.unchanged_names}, manifest.dumps()
    )
    return sum(manifest.files[name].size for name in manifest.files.keys() - plan.unchanged_names)


def _get_staged_name(name: str) -> str:
    return f"{PUSH_STATE_DIRECTORY}/files/{name or 'file'}"
