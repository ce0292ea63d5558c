"""The index file of an `hdf5` export, which keeps this package's metadata out of the episode files."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rlds_builders.converters.arrays.demo_scan import DemoScan, describe_structure
from rlds_builders.converters.arrays.demo_trees import ROOT_GROUP, DemoLocation
from rlds_builders.converters.hdf5 import INDEX_FILE
from rlds_builders.errors import DataError, create_read_error
from rlds_builders.storage.typed_json import read_json


@dataclass(frozen=True)
class EpisodeFileIndex:
    """The contents of `INDEX_FILE`. The attribute names are its JSON keys."""

    files: list[str]  # The episode file names, in episode order.
    record: str | None  # The export manifest, or None if the files alone reproduce the dataset.

    def write_file(self, directory: Path) -> None:
        (directory / INDEX_FILE).write_text(json.dumps(vars(self)))


def read_index(directory: Path) -> EpisodeFileIndex | None:
    """Return the index in `directory`, or None if there is none. Raise `DataError` if `INDEX_FILE` is invalid."""
    if not directory.is_dir() or not (path := directory / INDEX_FILE).exists():
        return None
    match read_json(path):
        case {"files": list(files), "record": str() | None as manifest} if all(isinstance(name, str) for name in files):
            return EpisodeFileIndex(files, manifest)
    raise create_read_error(
        path,
        "expected an export index with the keys 'files' (a list of names) and 'record' (a string or null). Delete "
        "this file to read the episode files as plain HDF5.",
    )


def list_locations(directory: Path, names: Sequence[str]) -> list[DemoLocation]:
    return [DemoLocation(directory / name, ROOT_GROUP, name.rpartition(".")[0]) for name in names]


def compute_structure_digest(scan_results: Sequence[DemoScan | DataError]) -> str:
    """Return a hash of the scans in `scan_results` that detects edited files. An unreadable file counts as missing."""
    scans = [scan_result for scan_result in scan_results if isinstance(scan_result, DemoScan)]
    return hashlib.sha256(repr(describe_structure(scans)).encode()).hexdigest()[:16]
