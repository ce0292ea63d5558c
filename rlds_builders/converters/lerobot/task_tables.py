"""The tables of tasks and subtasks in the metadata of data that came from LeRobot, and the fields that index them.

In every format, `metadata["tasks"]` resolves `task_index` and GR00T's `annotation.*` columns, and
`metadata["subtasks"]` resolves `subtask_index`. Each table maps an index, as a string, to its text.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np

from rlds_builders.converters.lerobot import EXTRAS_KEY
from rlds_builders.episodes.schema import Array, Field, Schema
from rlds_builders.errors import DataError

TASKS, SUBTASKS = "tasks", "subtasks"
TASK_INDEX, SUBTASK_INDEX = "task_index", "subtask_index"
EXTRAS = EXTRAS_KEY  # The metadata key of the entries that only a LeRobot export needs. `extras.py` lists them.


@runtime_checkable
class LeRobotFiles(Protocol):
    """A source that reads the files of a LeRobot dataset."""

    @property
    def path(self) -> Path: ...

    def count_listed_episodes(self) -> int:
        """Return the episode count of the files, including the episodes that were skipped."""


@dataclass(frozen=True)
class TaskTable:
    texts: dict[int, str]
    paths: list[str]  # The step fields whose values are keys of `texts`.


def find_lerobot_info(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the LeRobot info.json in `metadata`, or that of the first merged dataset, or {} if there is neither."""
    match metadata:
        case {"info": {"codebase_version": _, "features": dict()} as info}:
            return dict(info)
        case {"merged": [first_metadata, *_]}:
            return find_lerobot_info(first_metadata)
    return {}


def find_task_tables(metadata: Mapping[str, Any], schema: Schema) -> dict[str, TaskTable]:
    """Return the task tables in `metadata` by key. The result is empty unless the data came from LeRobot."""
    if not find_lerobot_info(metadata):
        return {}
    paths_by_table = {TASKS: [TASK_INDEX, *list_annotation_paths(metadata, schema)], SUBTASKS: [SUBTASK_INDEX]}
    return {
        name: TaskTable(
            {int(index): text for index, text in metadata[name].items()},
            [path for path in paths if _is_integer_field(schema, path)],
        )
        for name, paths in paths_by_table.items()
        if isinstance(metadata.get(name), dict)
    }


def list_annotation_paths(metadata: Mapping[str, Any], schema: Schema) -> list[str]:
    """Return the integer fields of `schema`, except `task_index`, that GR00T looks up in the task table."""
    declared_keys = set()
    match metadata:
        case {"modality": {"annotation": dict() as annotations}}:
            declared_keys = {
                str(entry.get("original_key")) for entry in annotations.values() if isinstance(entry, dict)
            }

    def is_annotation(path: str) -> bool:
        key = path.replace("/", ".")
        return key.startswith("annotation.") or key in declared_keys

    def is_renamed_annotation(field: Field) -> bool:
        was_index = field.original_path == TASK_INDEX or is_annotation(field.original_path or "")
        is_declared = any(segment.name.startswith("annotation.") for segment in field.segments)
        return is_declared or (was_index and field.is_scalar_like)

    return [
        path
        for path, field in schema.steps.items()
        if path != TASK_INDEX
        and (is_annotation(path) or is_renamed_annotation(field))
        and _is_integer_field(schema, path)
    ]


def _is_integer_field(schema: Schema, path: str) -> bool:
    field = schema.steps.get(path)
    return field is not None and field.is_dense and not field.image and np.dtype(field.dtype).kind in "iu"


def add_texts(texts: dict[int, str], new_texts: Iterable[str]) -> dict[str, int]:
    """Append each of `new_texts` that is not yet in the table `texts`. Return the first index of every text."""
    index_by_text = {text: index for index, text in reversed(texts.items())}
    missing_texts = [text for text in dict.fromkeys(new_texts) if text not in index_by_text]
    for index, text in enumerate(missing_texts, max(texts, default=-1) + 1):
        texts[index], index_by_text[text] = text, index
    return index_by_text


def serialize_texts(texts: Mapping[int, str]) -> dict[str, str]:
    return {str(index): text for index, text in texts.items()}


def remap_indices(column: Array, mapping: Mapping[int, int]) -> Array:
    """Return `column` with each value replaced through `mapping`. A value that is not in `mapping` is unchanged."""
    values, inverse = np.unique(column.ravel(), return_inverse=True)
    remapped_values = np.array([mapping.get(value, value) for value in values.tolist()])
    return cast_indices(remapped_values, column)[inverse].reshape(column.shape)


def cast_indices(indices: Array, column: Array) -> Array:
    """Return `indices` in the dtype of `column`, or raise `DataError` if one does not fit."""
    if indices.size and indices.max() > np.iinfo(column.dtype).max:
        raise DataError(
            f"the task index {indices.max()} does not fit a column of {column.dtype}. Use a config to cast the "
            "columns that index the task table to int64."
        )
    return indices.astype(column.dtype)


def is_statistics_file(name: str) -> bool:
    """Return whether the unrecognized `meta` file `name` is assumed to be statistics, which new episodes make stale."""
    return "stats" in name
