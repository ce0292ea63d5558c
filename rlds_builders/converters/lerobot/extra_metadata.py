"""LeRobot metadata other than episodes, info.json and task tables, which is kept so that an export can restore it.

It is stored as `metadata["lerobot"]`, with these optional entries:

- `data_schemas`, `episode_schemas`: the Arrow schemas of the rows and of the episode list, one per merged dataset.
- `json_fields`: the fields of the episode list that are stored as JSON text.
- `nullable_fields`: the fields for which episodes.jsonl has an explicit null.
- `episodes`: by episode ID, `is_discarded`, and `tasks` and `length` unless its only task is in the task table.
- `task_fields`: by task, the additional fields of its row in the task table.
- `files`: by name relative to `meta`, the bytes of each file that has no other representation.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlds_builders.converters.lerobot import INFO_FILE
from rlds_builders.converters.lerobot.arrow_types import serialize_schema
from rlds_builders.converters.lerobot.metadata_reader import LeRobotEpisodeEntry, LeRobotMeta
from rlds_builders.episodes.schema import is_in_group
from rlds_builders.errors import format_name_list
from rlds_builders.storage.directory_listing import get_relative_path, list_files_recursively
from rlds_builders.storage.paths import is_local

DISCARDED_KEY = "discarded_episode_indices"  # In info.json: the episodes that GR00T does not train on.
_MAX_TOTAL_BYTES = 64 << 20
_STANDARD_NAMES = (
    *("info.json", "stats.json", "modality.json", "tasks.jsonl", "tasks.parquet"),
    *("episodes", "episodes.jsonl", "episodes_stats.jsonl", "rlds_builders"),
)


def collect_extras(meta: LeRobotMeta, entries: Sequence[LeRobotEpisodeEntry], data_schema: Any) -> dict[str, Any]:
    """Return `metadata["lerobot"]` for the episodes in `entries`, without its `files` entry."""
    table_texts, discarded_indices = set(meta.tasks.values()), set(meta.info.get(DISCARDED_KEY) or ())

    def describe_episode(entry: LeRobotEpisodeEntry) -> dict[str, Any]:
        is_implied = not entry.tasks or (len(entry.tasks) == 1 and entry.tasks[0] in table_texts)
        description: dict[str, Any] = {} if is_implied else {"tasks": list(entry.tasks), "length": entry.length}
        return description | ({"is_discarded": True} if entry.index in discarded_indices else {})

    extras = meta.extras | {
        "data_schemas": [serialize_schema(data_schema)],
        "episodes": {entry.id: description for entry in entries if (description := describe_episode(entry))},
    }
    return {key: value for key, value in extras.items() if value}


def is_extra_file(name: str, has_subtasks: bool) -> bool:
    """Return whether the file `name`, relative to `meta`, is unrecognized and so belongs in the `files` entry."""
    is_hidden = any(component.startswith(".") for component in name.split("/"))
    return not (is_hidden or is_in_group(name, *_STANDARD_NAMES) or (has_subtasks and name == "subtasks.parquet"))


def read_extra_files(directory: Path, has_subtasks: bool) -> tuple[dict[str, bytes], list[str]]:
    """Return the `files` entry of the dataset in `directory`, and notes that name the files that were not read."""
    contents: dict[str, bytes] = {}
    unread_names, remaining_bytes = [], _MAX_TOTAL_BYTES
    for file in list_files_recursively(directory / "meta"):
        if not is_extra_file(name := get_relative_path(file, directory / "meta").as_posix(), has_subtasks):
            continue
        if _is_dataset_file(file, directory) and file.stat().st_size <= remaining_bytes:
            contents[name] = file.read_bytes()
            remaining_bytes -= len(contents[name])
        else:
            unread_names.append(f"meta/{name}")
    reason = (
        f"the file is a symlink to outside the dataset, or the additional files exceed {_MAX_TOTAL_BYTES >> 20} MiB"
    )
    return contents, [f"Did not read {format_name_list(unread_names)}: {reason}."] if unread_names else []


def _is_dataset_file(file: Path, directory: Path) -> bool:
    """Return whether `file` resolves to a file in `directory`, or in the content cache that also contains info.json."""
    if not is_local(file):
        return True
    resolved_file, resolved_info_file = file.resolve(), (directory / INFO_FILE).resolve()
    return resolved_file.is_file() and (
        resolved_file.is_relative_to(directory.resolve()) or resolved_file.parent == resolved_info_file.parent
    )
