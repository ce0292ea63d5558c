"""Discovery of table files that a suffix alone does not identify: Hugging Face shards and JSON lines."""

import re
from pathlib import Path

from rlds_builders.errors import DataError
from rlds_builders.storage import json_lines
from rlds_builders.storage.directory_listing import list_data_files
from rlds_builders.storage.typed_json import read_json

_STATE_FILE = "state.json"
_MAX_PROBED_FILES = 16


def list_hugging_face_shards(directory: Path) -> list[Path]:
    """Return the shards that `save_to_disk` wrote to `directory`, in order and without cache files.

    Return [] if `directory` is not such a dataset.
    """
    if not ((directory / _STATE_FILE).is_file() and (directory / "dataset_info.json").is_file()):
        return []
    match read_json(directory / _STATE_FILE):
        case {"_data_files": [*entries]}:
            files = {file.name: file for file in list_data_files(directory, ".arrow")}
            names = [str(entry.get("filename") if isinstance(entry, dict) else entry) for entry in entries]
            if missing_names := [name for name in names if name not in files]:
                raise DataError(
                    f"{directory / _STATE_FILE}: the listed shard {missing_names[0]!r} does not exist. Copy or "
                    "download the dataset again."
                )
            return [files[name] for name in names]
    return []


def is_json_lines(path: Path) -> bool:
    """Return whether `path` can be read as JSON lines. One line suffices if the suffix is in `OTHER_SUFFIXES`."""
    has_suffix = path.suffix.lower() in json_lines.OTHER_SUFFIXES
    return json_lines.has_object_lines(path, 1 if has_suffix else 2) or json_lines.has_object_array(path)


def list_json_lines_files(directory: Path) -> list[Path]:
    """Return the files in `directory` with several JSON lines, and the files whose names differ from those only in
    digits.
    """
    for suffix in json_lines.OTHER_SUFFIXES:
        files = list_data_files(directory, suffix)
        files_by_pattern: dict[str, list[Path]] = {}
        for file in files:
            files_by_pattern.setdefault(re.sub(r"\d+", "0", file.name), []).append(file)
        matching_files = {
            file
            for similar_files in files_by_pattern.values()
            if any(json_lines.has_object_lines(file, 2) for file in similar_files[:_MAX_PROBED_FILES])
            for file in similar_files
        }
        if matching_files:
            return [file for file in files if file in matching_files]
    return []
