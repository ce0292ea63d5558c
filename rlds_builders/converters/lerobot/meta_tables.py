"""Writing the task tables and the episode list of an export, in the format of each LeRobot version."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rlds_builders.converters.lerobot.layout import VersionFileLayout
from rlds_builders.converters.lerobot.metadata_reader import LOCATION_KEYS
from rlds_builders.converters.lerobot.task_planning import TaskPlan
from rlds_builders.episodes.schema import is_in_group
from rlds_builders.storage.paths import write_atomically

EPISODE_STATS_FILE = "meta/episodes_stats.jsonl"
_SUBTASKS_FILE = "meta/subtasks.parquet"


def write_meta_tables(
    directory: Path,
    file_layout: VersionFileLayout,
    plan: TaskPlan,
    entry_files: Sequence[Path],
    extras: Mapping[str, Any],
) -> list[str]:
    """Write the task tables and the episode list to `directory`, and return the file names.

    `entry_files` are the Parquet files with the episode entries of each write task.
    """
    task_fields = extras.get("task_fields", {})
    task_rows = [{"task_index": index, "task": task} | task_fields.get(task, {}) for index, task in plan.tasks.items()]
    file_names = [file_layout.tasks_file, file_layout.episodes_file]
    if plan.subtasks:
        subtask_rows = [{"subtask_index": index, "subtask": text} for index, text in plan.subtasks.items()]
        _write_text_table(directory / _SUBTASKS_FILE, "subtask", subtask_rows)
        file_names.append(_SUBTASKS_FILE)
    if file_layout.shares_files:
        # Write a single file, because LeRobot's merge concatenates several but does not update their file indices.
        with (
            write_atomically(directory / file_layout.episodes_file) as stream,
            pq.ParquetWriter(stream, pq.read_schema(entry_files[0])) as writer,
        ):
            for table in _iter_tables(entry_files):
                writer.write_table(table)
        _write_text_table(directory / file_layout.tasks_file, "task", task_rows)
        return file_names
    _write_json_lines(directory / file_layout.tasks_file, task_rows)
    json_fields, nullable_fields = extras.get("json_fields", ()), extras.get("nullable_fields", ())
    _write_json_lines(
        directory / file_layout.episodes_file,
        (_format_episode(row, json_fields, nullable_fields) for row in _iter_rows(entry_files)),
    )
    _write_json_lines(directory / EPISODE_STATS_FILE, map(_format_episode_statistics, _iter_rows(entry_files)))
    return [*file_names, EPISODE_STATS_FILE]


def _write_text_table(path: Path, name: str, rows: list[dict[str, Any]]) -> None:
    """Write `rows` with the column `name` as the pandas index, which is where LeRobot reads task and subtask texts."""
    pandas_columns = [
        {"name": f"{name}_index", "field_name": f"{name}_index", "pandas_type": "int64", "numpy_type": "int64"},
        {"name": name, "field_name": name, "pandas_type": "unicode", "numpy_type": "object"},
    ]
    metadata = {"pandas": json.dumps({"index_columns": [name], "columns": pandas_columns})}
    keys = dict.fromkeys(key for row in rows for key in row)
    with write_atomically(path) as stream:
        pq.write_table(pa.table({key: [row.get(key) for row in rows] for key in keys}, metadata=metadata), stream)


def _iter_tables(files: Iterable[Path]) -> Iterator[Any]:
    for path in files:
        with pq.ParquetFile(path) as file:
            yield file.read(use_threads=False)


def _iter_rows(files: Iterable[Path]) -> Iterator[dict[str, Any]]:
    return (row for table in _iter_tables(files) for row in table.to_pylist())


def _format_episode(row: dict[str, Any], json_fields: Sequence[str], nullable_fields: Sequence[str]) -> dict[str, Any]:
    fields = {name: value for name, value in row.items() if not is_in_group(name, *LOCATION_KEYS, "stats")}
    fields |= {name: _parse_json_field(fields[name]) for name in json_fields if isinstance(fields.get(name), str)}
    fields = {name: value for name, value in fields.items() if value is not None}
    return fields | {name: None for name in nullable_fields if name not in fields}


def _parse_json_field(text: str) -> Any:
    """Parse `text` as JSON, or return it unchanged. A merge or a transform may have stored plain text in the field."""
    try:
        return json.loads(text)
    except ValueError:
        return text


def _format_episode_statistics(row: dict[str, Any]) -> dict[str, Any]:
    """Return the line of episodes_stats.jsonl for `row`, whose statistics are in `stats/KEY/STATISTIC` columns."""
    statistics_by_key: dict[str, dict[str, Any]] = {}
    for name in (name for name in row if name.startswith("stats/")):
        key, _, statistic_name = name.removeprefix("stats/").rpartition("/")
        statistics_by_key.setdefault(key, {})[statistic_name] = row[name]
    return {"episode_index": row["episode_index"], "stats": statistics_by_key}


def _write_json_lines(path: Path, rows: Iterable[Any]) -> None:
    with write_atomically(path) as file:
        file.writelines(f"{json.dumps(row)}\n".encode() for row in rows)
