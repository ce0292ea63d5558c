"""The checksum manifest of a pushed dataset. `push` writes the manifest last, so it marks a complete copy."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from rlds_builders.building.dataset_files import SINGLE_FILE_NAME, DatasetFiles, require_safe_name
from rlds_builders.building.file_threads import CancellationCheck, map_files
from rlds_builders.building.staging_directories import CHECKSUM_MANIFEST_FILE
from rlds_builders.errors import DataError, add_error_context
from rlds_builders.option_syntax import format_flags
from rlds_builders.storage.remote_errors import translate_storage_errors

_MANIFEST_VERSION = 1
_MAX_MANIFEST_BYTES = 256 << 20
_MAX_DIRECTORY_DEPTH = 32
_READ_BLOCK_BYTES = 1 << 20


class FileDigest(NamedTuple):
    size: int
    sha256: str | None  # None if the dataset was not written by a push.


@dataclass(frozen=True)
class ChecksumManifest:
    """A dataset's format, episode count and file digests. The field names are stored as JSON keys."""

    format: str
    episodes: int | None
    files: dict[str, FileDigest]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())

    def dumps(self) -> bytes:
        file_entries = {name: file._asdict() for name, file in sorted(self.files.items())}
        return json.dumps({"version": _MANIFEST_VERSION, **vars(self), "files": file_entries}, indent=1).encode()

    @staticmethod
    def read_manifest(dataset_files: DatasetFiles, name: str = CHECKSUM_MANIFEST_FILE) -> "ChecksumManifest | None":
        """Read the manifest file `name` of `dataset_files`, or return None if it does not exist.

        The file names in the result are validated, so they are safe to join to a path.
        """
        if not dataset_files.has_file(name):
            return None
        with (
            translate_storage_errors(dataset_files.path, allow_missing=False),
            dataset_files.fs.open(dataset_files.get_fs_path(name), "rb") as file,
        ):
            manifest_bytes = (
                file.read(_MAX_MANIFEST_BYTES)
                if dataset_files.fs.size(dataset_files.get_fs_path(name)) <= _MAX_MANIFEST_BYTES
                else b""
            )
        with add_error_context(dataset_files.format_path(name)):
            try:
                manifest = _parse_manifest(json.loads(manifest_bytes))
            except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
                raise DataError(
                    "the checksum manifest is corrupt: expected a JSON object of at most "
                    f"{_MAX_MANIFEST_BYTES:,} bytes with the keys version, format, episodes and files. Push "
                    f"the dataset again, with {format_flags(overwrite=True)}."
                ) from None
            manifest.require_safe_names(dataset_files.is_file)
        return manifest

    @staticmethod
    def read_valid_manifest(
        dataset_files: DatasetFiles, name: str = CHECKSUM_MANIFEST_FILE
    ) -> "ChecksumManifest | None":
        """Read the manifest file `name` of `dataset_files`, or return None if that file is missing or corrupt."""
        with suppress(DataError):
            return ChecksumManifest.read_manifest(dataset_files, name)
        return None

    def require_safe_names(self, is_file: bool) -> None:
        """Raise `DataError` unless each name in `files` is inside the dataset.

        `is_file` marks a single-file dataset.
        """
        if is_file:
            if list(self.files) != [SINGLE_FILE_NAME]:
                raise DataError(
                    "expected one unnamed checksum for a single-file dataset, found the names "
                    f"{list(self.files)[:3]} ({len(self.files)} in total). Push the dataset again."
                )
            return
        for name in self.files:
            require_safe_name(name)
            if name.count("/") > _MAX_DIRECTORY_DEPTH:
                raise DataError(
                    f"a file is nested {name.count('/')} directories deep; the limit is "
                    f"{_MAX_DIRECTORY_DEPTH}. Its name starts with {name[:80]!r}. Remove that file from the "
                    "dataset, and push the dataset again."
                )
            for directory in map(str, PurePosixPath(name).parents):
                if directory in self.files:
                    raise DataError(
                        f"the manifest lists {directory!r} as a file, but that path is a parent directory of {name!r}. "
                        "Push the dataset again."
                    )


def _parse_manifest(tree: Any) -> ChecksumManifest:
    if tree["version"] > _MANIFEST_VERSION:
        raise DataError(
            f"the manifest has version {tree['version']}; this release supports up to {_MANIFEST_VERSION}. Upgrade "
            "rlds-builders."
        )
    file_digests = {name: FileDigest(int(file["size"]), str(file["sha256"])) for name, file in tree["files"].items()}
    if not file_digests:
        raise ValueError
    return ChecksumManifest(str(tree["format"]), int(tree["episodes"]), file_digests)


def iter_file_blocks(
    dataset_files: DatasetFiles, name: str, check_cancelled: CancellationCheck, start_offset: int = 0
) -> Iterator[bytes]:
    """Yield the bytes of the file `name` from `start_offset`, and call `check_cancelled` before each block."""
    with (
        translate_storage_errors(dataset_files.path, allow_missing=False),
        dataset_files.fs.open(dataset_files.get_fs_path(name), "rb") as file,
    ):
        if start_offset:
            file.seek(start_offset)
        while block := file.read(_READ_BLOCK_BYTES):
            check_cancelled()
            yield block


def hash_file(dataset_files: DatasetFiles, name: str, check_cancelled: CancellationCheck) -> "hashlib._Hash":
    digest = hashlib.sha256()
    for block in iter_file_blocks(dataset_files, name, check_cancelled):
        digest.update(block)
    return digest


def compute_digests(dataset_files: DatasetFiles, sizes: dict[str, int]) -> dict[str, FileDigest]:
    """Hash the files in `sizes`, which maps names to byte counts, in parallel."""
    digests = map_files(
        lambda name, check_cancelled: hash_file(dataset_files, name, check_cancelled).hexdigest(), sizes, "Hashing"
    )
    return {name: FileDigest(size, digests[name]) for name, size in sizes.items()}


def describe_mismatch(expected: FileDigest, actual: FileDigest | None) -> str | None:
    """Return how the digest `actual` differs from `expected`, or None if the digests match."""
    if actual is None:
        return "the file is missing"
    if actual.size != expected.size:
        cause = "the file is truncated" if actual.size < expected.size else "the file has changed"
        return f"expected {expected.size:,} bytes, found {actual.size:,} bytes: {cause}"
    if expected.sha256 not in (None, actual.sha256):
        return (
            f"the file fails its checksum (expected SHA-256 {expected.sha256}, found {actual.sha256}): it is "
            "corrupt, or has changed since it was pushed"
        )
    return None


def list_changed_files(dataset_files: DatasetFiles) -> list[str]:
    """Return a message for each of `dataset_files` that differs from the checksum manifest, or [] if it is missing."""
    if (manifest := ChecksumManifest.read_manifest(dataset_files)) is None:
        return []
    actual_digests = compute_digests(
        dataset_files, {name: size for name, size in dataset_files.list_sizes().items() if name in manifest.files}
    )
    mismatches = {name: describe_mismatch(digest, actual_digests.get(name)) for name, digest in manifest.files.items()}
    return [
        f"{dataset_files.format_path(name)}: {difference}." for name, difference in mismatches.items() if difference
    ]
