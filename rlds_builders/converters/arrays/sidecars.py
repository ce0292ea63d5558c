"""Sidecar files: JSON metadata next to the data files. Any other file is only listed as unread."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rlds_builders.converters.arrays import SIDECARS
from rlds_builders.converters.arrays.demo_scan import DemoScan
from rlds_builders.converters.arrays.demo_trees import ROOT_GROUP
from rlds_builders.errors import DataError, format_name_list
from rlds_builders.formats import key_aliases
from rlds_builders.formats.export_manifest import MANIFEST_KEY
from rlds_builders.formats.instructions import choose_instruction
from rlds_builders.storage import typed_json
from rlds_builders.storage.directory_listing import get_relative_path, to_natural_sort_key
from rlds_builders.storage.strict_json import DuplicateKeyError

_MAX_BYTES = 16 << 20
_MAX_LISTED_FILES = 8
# Only these names match, so that a JSON file of settings or credentials is never copied into a shared dataset.
_METADATA_FILE_NAME = re.compile(
    r"(\w+_)?(meta|metadata|info|instructions?|annotations?|task)([-_].*)?\.json", re.IGNORECASE
)


class SidecarReader:
    """Reads the sidecars of the data files `files`, which are at or under `path`."""

    def __init__(self, path: Path, files: Sequence[Path]) -> None:
        self._path, self._files, self._root = path, set(files), path if path not in files else path.parent
        self._entries_by_directory = {
            directory: _list_entries(directory) for directory in dict.fromkeys(file.parent for file in files)
        }
        self._only_file_by_directory = (
            {file.parent: file for file in files} if len(self._entries_by_directory) == len(files) else {}
        )
        self._loaded_files: set[Path] = set()

    def _read_file_sidecars(self, file: Path) -> dict[str, Any]:
        """Return the merged entries of the JSON files that have the stem of `file` or describe its directory.

        A directory's JSON files apply only if `file` is the only data file in the directory.
        """
        sibling_paths, name = self._entries_by_directory[file.parent], f"{file.stem}.json"
        sidecar_files = [sibling_paths[name]] if name in sibling_paths and name != file.name else []
        if file.parent in self._only_file_by_directory and file.parent != self._root:
            sidecar_files += [
                sidecar
                for sidecar in sibling_paths.values()
                if _METADATA_FILE_NAME.fullmatch(sidecar.name) and sidecar not in sidecar_files
            ]
        if file.parent.name == "data":  # RoboTwin
            candidate_files = (file.parent.with_name(directory) / name for directory in ("instructions", "instruction"))
            sidecar_files += [candidate_file for candidate_file in candidate_files if candidate_file.exists()]
        return {name: value for sidecar in sidecar_files for name, value in self._load_json(sidecar).items()}

    def _load_json(self, file: Path) -> dict[str, Any]:
        """Return the entries of the JSON `file`, or {} if it is invalid or larger than `_MAX_BYTES`."""
        try:
            tree = typed_json.read_json(file) if file.stat().st_size <= _MAX_BYTES else None
        except DuplicateKeyError:
            raise
        except DataError:
            tree = None
        if tree is None:
            return {}
        self._loaded_files.add(file)
        return tree if isinstance(tree, dict) else {file.stem: tree}

    def read_metadata(self, scans: Sequence[DemoScan] = ()) -> dict[str, Any]:
        """Add each episode's sidecar entries to its scan in `scans`, and return the entries of the entire dataset."""
        trees_by_file = {file: self._read_file_sidecars(file) for file in self._files}
        episodes_by_file = {file: _index_episode_entries(tree) for file, tree in trees_by_file.items()}
        entries, single_episode_files = [], set()
        for location in (scan.location for scan in scans):
            number_match = re.search(r"\d*$", location.group)
            entries.append(
                trees_by_file[location.file]
                if location.group == ROOT_GROUP
                else episodes_by_file[location.file].get(number_match and number_match[0], {})
            )
            single_episode_files |= {location.file} if location.group == ROOT_GROUP else set()
        for scan, fields in zip(scans, _to_episode_fields(entries), strict=True):
            scan.implied_fields = fields | scan.implied_fields
        dataset_entries = {
            get_relative_path(file, self._root).with_suffix(".json").as_posix(): tree
            for file, tree in sorted(trees_by_file.items())
            if tree and file not in single_episode_files
        }
        if self._root == self._path:
            root_sidecars = (
                sidecar
                for sidecar in _list_entries(self._root).values()
                if _METADATA_FILE_NAME.fullmatch(sidecar.name) and sidecar not in self._loaded_files
            )
            dataset_entries |= {sidecar.name: tree for sidecar in root_sidecars if (tree := self._load_json(sidecar))}
        return {SIDECARS: dataset_entries} if dataset_entries else {}

    def describe_files(self) -> list[str]:
        """Return notes that list the loaded sidecars and the unread files. Call `read_metadata` first."""
        used_paths = {
            *self._files,
            *self._loaded_files,
            *(directory for file in (*self._files, *self._loaded_files) for directory in file.parents),
        }
        directories = {
            path
            for path in used_paths
            if path not in self._files and path not in self._loaded_files and self._root in (path, *path.parents)
        }
        unread_paths = [
            path
            for directory in directories
            for path in _list_entries(directory).values()
            if path not in used_paths and path.stem != MANIFEST_KEY
        ]
        if self._root != self._path:  # If `_path` is a single file, report only the files with the same stem.
            unread_paths = [
                path for path in unread_paths if path.name.partition(".")[0] == self._path.name.partition(".")[0]
            ]
        notes = [f"Read {self._format_paths(self._loaded_files)} as metadata."] if self._loaded_files else []
        return notes + ([f"Did not read {self._format_paths(unread_paths)}."] if unread_paths else [])

    def _format_paths(self, paths: Any) -> str:
        names = sorted((os.path.relpath(str(path), str(self._root)) for path in paths), key=to_natural_sort_key)
        return format_name_list(names, _MAX_LISTED_FILES)


def _list_entries(directory: Path) -> dict[str, Path]:
    return {path.name: path for path in sorted(directory.iterdir()) if not path.name.startswith((".", "__"))}


def _index_episode_entries(tree: Mapping[str, Any]) -> dict[Any, dict[str, Any]]:
    """Return the entries of ManiSkill's `episodes` in `tree`, by the numeric suffix of each episode's group."""
    entries = tree.get("episodes") if isinstance(tree.get("episodes"), list) else []
    return {
        str(entry["episode_id"]).removesuffix(".0"): entry
        for entry in entries or ()
        if isinstance(entry, dict) and "episode_id" in entry
    }


def _to_episode_fields(entries: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return the episode fields for each of `entries`.

    A value is serialized as JSON text unless its name has the same scalar type in all `entries`.
    """
    types_by_name: dict[str, set[str]] = {}
    for name, value in (pair for entry in entries for pair in entry.items() if pair[1] is not None):
        is_number = type(value) is float or (type(value) is int and abs(value) < 2**63)
        types_by_name.setdefault(name, set()).add("number" if is_number else type(value).__name__)
    scalar_names = {name for name, types in types_by_name.items() if types in ({"number"}, {"str"}, {"bool"})}

    def to_fields(entry: Mapping[str, Any]) -> dict[str, Any]:
        values = {name: value for name, value in entry.items() if value is not None and name}
        episode_fields = {
            f"episode_metadata/{name.replace('/', '_')}": value if name in scalar_names else json.dumps(value)
            for name, value in values.items()
        }
        # RoboTwin stores its instructions for training under "seen".
        training_instructions = entry["seen"] if isinstance(entry.get("seen"), list) else []
        instructions = [*map(entry.get, (*key_aliases.INSTRUCTION_KEYS, "task")), *training_instructions]
        return episode_fields | (
            {key_aliases.EPISODE_INSTRUCTION_PATH: instruction}
            if (instruction := choose_instruction(instructions))
            else {}
        )

    return list(map(to_fields, entries))
