"""Copying of a dataset to the local file system, where one rename commits it."""

import hashlib
import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rlds_builders.building.checksums import (
    ChecksumManifest,
    FileDigest,
    describe_mismatch,
    hash_file,
    iter_file_blocks,
)
from rlds_builders.building.commit import commit_output
from rlds_builders.building.dataset_files import DatasetFiles
from rlds_builders.building.file_threads import CancellationCheck, map_files
from rlds_builders.building.staging_directories import CHECKSUM_MANIFEST_FILE, open_staging_root
from rlds_builders.errors import DataError
from rlds_builders.option_syntax import format_flags
from rlds_builders.sharing.replacement_plan import ReplacementPlan


def copy_to_local_path(
    origin: DatasetFiles,
    manifest: ChecksumManifest,
    target: DatasetFiles,
    plan: ReplacementPlan,
    validate_copy: Callable[[Path], None],
    with_manifest: bool = False,
) -> int:
    """Copy the files of `manifest` from `origin` to `target`, and return the number of bytes read.

    `validate_copy` is called with the complete staged copy before the commit, and may raise to reject it. With
    `with_manifest`, the checksum manifest is written too.
    """
    destination = target.path.resolve()
    has_checksums = all(file.sha256 for file in manifest.files.values())
    # Without checksums, the files of an earlier run cannot be verified as the same data, so they are not reused.
    transfer_id = hashlib.sha256(manifest.dumps()).hexdigest()[:16] if has_checksums else uuid.uuid4().hex
    with open_staging_root(destination) as staging_root:
        staged_files = DatasetFiles(staging_root / transfer_id / destination.name, target.is_file)
        copier = _FileCopier(origin, manifest, staged_files, target, plan.unchanged_names)
        copied_bytes = sum(map_files(copier.copy_file, manifest.files, "Copying").values())
        validate_copy(staged_files.path)
        if with_manifest:
            Path(staged_files.get_fs_path(CHECKSUM_MANIFEST_FILE)).write_bytes(manifest.dumps())
        if target.is_file:
            Path(target.get_fs_path(CHECKSUM_MANIFEST_FILE)).unlink(missing_ok=True)
        commit_output(staged_files.path, destination, staging_root, plan.replaceable_names)
        if target.is_file and with_manifest:
            Path(staged_files.get_fs_path(CHECKSUM_MANIFEST_FILE)).replace(target.get_fs_path(CHECKSUM_MANIFEST_FILE))
    return copied_bytes


@dataclass(frozen=True)
class _FileCopier:
    """Copies individual files from `origin` to the staging directory, and verifies them against `manifest`."""

    origin: DatasetFiles
    manifest: ChecksumManifest
    staged_files: DatasetFiles
    target: DatasetFiles
    unchanged_names: set[str]

    def copy_file(self, name: str, check_cancelled: CancellationCheck) -> int:
        """Stage the file `name`, and return the number of bytes read from `origin`."""
        staged_path = Path(self.staged_files.get_fs_path(name))
        staged_path.parent.mkdir(parents=True, exist_ok=True)
        if staged_path.exists() and staged_path.stat().st_nlink > 1:
            # An earlier run hard-linked `staged_path` to the file in `target`, which must not be appended to.
            staged_path.unlink()
        if name in self.unchanged_names:
            with suppress(OSError):  # Some file systems do not support hard links.
                os.link(os.path.realpath(self.target.get_fs_path(name)), staged_path)
                return 0
        is_resumed = staged_path.exists()
        copied_bytes, mismatch_message = self._resume_copy(name, check_cancelled)
        if mismatch_message and is_resumed:  # The partial file of the earlier run may be corrupt.
            staged_path.unlink()
            copied_bytes, mismatch_message = self._resume_copy(name, check_cancelled)
        if mismatch_message:
            raise DataError(
                f"{self.origin.format_path(name)}: {mismatch_message}. Push the dataset again, with "
                f"{format_flags(overwrite=True)}."
            )
        return copied_bytes

    def _resume_copy(self, name: str, check_cancelled: CancellationCheck) -> tuple[int, str | None]:
        """Append the missing bytes to the staged file `name`.

        Return the number of bytes appended, and a description of any mismatch with `manifest`.
        """
        expected_digest = self.manifest.files[name]
        try:
            origin_size = self.origin.fs.size(self.origin.get_fs_path(name))
        except FileNotFoundError:
            return 0, describe_mismatch(expected_digest, None)
        if origin_size != expected_digest.size:
            return 0, describe_mismatch(expected_digest, FileDigest(origin_size, None))
        with open(self.staged_files.get_fs_path(name), "ab") as staged_file:
            start_offset, digest = staged_file.tell(), hash_file(self.staged_files, name, check_cancelled)
            if start_offset < origin_size:
                for block in iter_file_blocks(self.origin, name, check_cancelled, start_offset):
                    digest.update(block)
                    staged_file.write(block)
            return staged_file.tell() - start_offset, describe_mismatch(
                expected_digest, FileDigest(staged_file.tell(), digest.hexdigest())
            )
