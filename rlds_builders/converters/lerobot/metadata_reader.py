"""Reading a LeRobot dataset's `meta` directory: the episode list, the task tables and each episode's files."""

import json
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from rlds_builders.converters.lerobot import INFO_FILE
from rlds_builders.converters.lerobot.arrow_types import serialize_schema
from rlds_builders.converters.lerobot.tables import read_episode_indices, read_table
from rlds_builders.episodes import arrow
from rlds_builders.episodes.schema import is_in_group
from rlds_builders.errors import DataError, create_read_error, format_count, truncate_text
from rlds_builders.option_syntax import format_flags
from rlds_builders.storage import typed_json
from rlds_builders.storage.directory_listing import list_data_files
from rlds_builders.storage.strict_json import parse_json

_PLACEHOLDER_PATTERN = re.compile(r"\{(\w+)(?::(0?\d)d)?\}")
_MAX_INFERRED_EPISODES = 10_000_000
_PANDAS_INDEX = "__index_level_0__"
_EXPECTED_EPISODE_ENTRIES = (
    "integers for `episode_index`, `length` and the file indices in the episode list, and valid `data_path`, "
    "`video_path`, `chunks_size` and `total_episodes` entries in info.json"
)
LOCATION_KEYS = ("dataset_from_index", "dataset_to_index", "data", "videos", "meta")
STANDARD_EPISODE_KEYS = ("episode_index", "length", "tasks", *LOCATION_KEYS)


@dataclass(frozen=True)
class VideoSpan:
    """The time range of one episode in a video file, in seconds."""

    file: Path
    start: float = 0
    end: float | None = None  # None means the end of the file.
    next_start: float | None = None  # The start of the next episode in the same file.


@dataclass(frozen=True)
class LeRobotEpisodeEntry:
    """One entry of the episode list, with its file paths resolved."""

    index: int
    length: int
    data_file: Path
    videos: dict[str, VideoSpan]  # By camera key.
    custom_fields: dict[str, Any]  # Non-standard fields of the entry, such as a success flag.
    tasks: tuple[str, ...] = ()
    continuation_files: tuple[Path, ...] = ()  # Further data files, if the episode's rows span several.

    @property
    def id(self) -> str:
        return f"episode_{self.index:06}"


@dataclass(frozen=True)
class LeRobotMeta:
    info: dict[str, Any]
    fps: float
    tasks: dict[int, str]
    entries: list[LeRobotEpisodeEntry]
    splits: dict[str, range]  # The `episode_index` range of each split.
    subtasks: dict[int, str] = field(default_factory=dict)
    # The entries of `metadata["lerobot"]` that come from the episode list and the task table. See extras.py.
    extras: dict[str, Any] = field(default_factory=dict)
    skipped_errors: list[str] = field(default_factory=list)  # One per corrupt line or file of the episode list.
    skipped_indices: list[int] = field(default_factory=list)  # The `episode_index` of each episode that was skipped.


@dataclass
class _RawEpisodeList:
    rows: list[dict[str, Any]] = field(default_factory=list)
    schemas: list[str] = field(default_factory=list)  # Serialized, one for each distinct Parquet schema.
    errors: list[str] = field(default_factory=list)


def read_meta_directory(directory: Path, skip_bad: bool = False) -> LeRobotMeta:
    """Read the metadata of the dataset in `directory`.

    With `skip_bad`, corrupt lines and files of the episode list, such as those of a crashed recording, are skipped.
    """
    info_file = directory / INFO_FILE
    info = typed_json.read_json(info_file)
    with _translate_entry_errors(info_file, "`codebase_version`, and `features` with a `dtype` for each key"):
        version = str(info["codebase_version"])
        if not version.startswith(("v2.", "v3.")):
            raise DataError(
                f"{info_file}: codebase_version is {version}; expected version 2 or 3. Convert the dataset "
                "with LeRobot."
            )
        _normalize_integers(info)
        video_keys = [key for key, feature in info["features"].items() if feature["dtype"] == "video"]
    is_version_2 = version.startswith("v2.")
    with _translate_entry_errors(directory / "meta", _EXPECTED_EPISODE_ENTRIES):
        episode_list = (_read_episode_lines if is_version_2 else _read_episode_tables)(directory)
        if (
            episode_list.errors and not is_version_2 and not video_keys
        ):  # Videos cannot be located without the episode list.
            episode_list.rows += _list_unlisted_episodes(directory, episode_list.rows)
        if episode_list.errors and not (skip_bad and episode_list.rows):
            advice = (
                f" To read the {format_count(len(episode_list.rows), 'episode')} that can be located, pass "
                f"{format_flags(skip_bad=True)}."
            )
            raise DataError(episode_list.errors[0] + advice * bool(episode_list.rows))
        rows = _drop_repeated_rows(episode_list.rows, "episode_index", directory / "meta")
        json_fields = _find_json_fields(rows)
        entries = (_parse_version_2_entries if is_version_2 else _parse_version_3_entries)(
            directory, info, video_keys, rows, json_fields
        )
        skipped_errors = episode_list.errors or _find_unlisted_files(directory, info, entries)
        if skipped_errors and not skip_bad:
            raise DataError(f"{skipped_errors[0]} To read the listed episodes, pass {format_flags(skip_bad=True)}.")
        entries.sort(key=lambda entry: entry.index)
        skipped_indices = _find_skipped_indices(directory, info, entries) if skipped_errors else []
    with _translate_entry_errors(directory / "meta", "an integer index and a text in each row of the task tables"):
        task_rows, subtasks = read_task_rows(directory, is_version_2), _read_subtasks(directory)
        extras = {
            "episode_schemas": episode_list.schemas,
            "json_fields": json_fields,
            "nullable_fields": sorted({key for row in rows if is_version_2 for key in row if row[key] is None}),
            "task_fields": {row["task"]: fields for row in task_rows if (fields := _get_task_fields(row))},
        }
        tasks = {row["task_index"]: row["task"] for row in task_rows}
    with _translate_entry_errors(info_file, f"START:STOP ranges in `splits`, found {info.get('splits')!r:.80}"):
        splits = {name: range(*map(int, span.split(":"))) for name, span in (info.get("splits") or {}).items()}
    with _translate_entry_errors(info_file, f"a number for `fps`, found {info.get('fps')!r:.80}"):
        fps = float(info["fps"])
    if not 0 < fps < float("inf"):
        raise DataError(f"{info_file}: fps is {fps}; expected a finite number above 0. Set it to the recording's rate.")
    return LeRobotMeta(info, fps, tasks, entries, splits, subtasks, extras, skipped_errors, skipped_indices)


@contextmanager
def _translate_entry_errors(location: Path, expected: str) -> Iterator[None]:
    """Raise `DataError` for a missing or invalid metadata entry in `location`. `expected` describes valid entries."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError, StopIteration) as error:
        cause = f"the key {error} is missing" if isinstance(error, KeyError) else f"{type(error).__name__}: {error}"
        raise DataError(
            f"{location}: the LeRobot metadata has a missing or invalid entry ({cause}); expected {expected}. "
            "Correct the entry, or download the dataset again."
        ) from None


def _normalize_integers(info: dict[str, Any]) -> None:
    """Convert floats such as `1000.0` to integers in the counts and shapes of `info`, in place."""
    for key in [key for key in info if key == "chunks_size" or key.startswith("total_")]:
        info[key] = _normalize_integer(info[key])
    for feature in info["features"].values():
        if isinstance(feature.get("shape"), list):
            feature["shape"] = list(map(_normalize_integer, feature["shape"]))


def _normalize_integer(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _find_unlisted_files(directory: Path, info: Mapping[str, Any], entries: list[LeRobotEpisodeEntry]) -> list[str]:
    """Return an error for each data file that no episode in `entries` refers to, if `total_episodes` is higher.

    A wrong `total_episodes` alone is not an error, because users delete episodes manually.
    """
    files = _list_parquet_files(directory / "data") if len(entries) < (info.get("total_episodes") or 0) else ()
    return [
        f"{directory / 'meta'}: expected {info['total_episodes']} episodes, found {len(entries)} listed, and no "
        f"listed episode is in {file}. Download the episode list again, or correct total_episodes in info.json."
        for file in sorted(
            set(files) - {file for entry in entries for file in (entry.data_file, *entry.continuation_files)}
        )
    ]


def _find_skipped_indices(directory: Path, info: Mapping[str, Any], entries: list[LeRobotEpisodeEntry]) -> list[int]:
    """Return each `episode_index` that a corrupt episode list lacks. `entries` must be sorted by index."""
    row_counts = _count_episode_rows(directory)
    indices, readable_files = (
        set(row_counts),
        {file for counts_by_file in row_counts.values() for file in counts_by_file},
    )
    # A gap is usually an episode that was deleted, but it may be in a data file that cannot be read.
    is_within_total = entries and entries[-1].index < min(info.get("total_episodes") or 0, _MAX_INFERRED_EPISODES)
    if is_within_total and set(_list_parquet_files(directory / "data")) - readable_files:
        indices.update(range(entries[-1].index))
    return sorted(indices - {entry.index for entry in entries})


def _read_episode_lines(directory: Path) -> _RawEpisodeList:
    episode_list = _RawEpisodeList()
    episode_list.rows = _read_json_lines(directory / "meta/episodes.jsonl", episode_list.errors)
    return episode_list


def _read_episode_tables(directory: Path) -> _RawEpisodeList:
    episode_list = _RawEpisodeList()
    for file in _list_parquet_files(directory / "meta/episodes"):
        try:
            table = read_table(file, lambda name: not name.startswith("stats/"))
        except DataError as error:
            episode_list.errors.append(str(error))
            continue
        episode_list.rows += table.to_pylist()
        schema = table.select(
            [name for name in table.column_names if not is_in_group(name, *STANDARD_EPISODE_KEYS)]
        ).schema
        if len(schema) and (serialized_schema := serialize_schema(schema)) not in episode_list.schemas:
            episode_list.schemas.append(serialized_schema)
    return episode_list


def _list_unlisted_episodes(directory: Path, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return an entry for each episode that is in a readable data file of version 3, but not in `rows`."""
    listed_indices = {row["episode_index"] for row in rows}
    # `_resolve_data_files` replaces the file numbers.
    return [
        {"episode_index": index, "length": sum(counts_by_file.values()), "data/chunk_index": 0, "data/file_index": 0}
        for index, counts_by_file in _count_episode_rows(directory).items()
        if index not in listed_indices
    ]


def _count_episode_rows(directory: Path) -> dict[int, dict[Path, int]]:
    """Return the row counts of the data files in `directory`, by `episode_index` and then by file."""
    row_counts: dict[int, dict[Path, int]] = defaultdict(dict)
    for file in _list_parquet_files(directory / "data"):
        with suppress(DataError):  # The error is reported when an episode in this file is read.
            for index, row_count in Counter(read_episode_indices(file).tolist()).items():
                row_counts[index][file] = row_count
    return row_counts


def _drop_repeated_rows(rows: list[dict[str, Any]], key: str, location: Path) -> list[dict[str, Any]]:
    """Return one row for each value of `key`, or raise `DataError` if two different rows have the same value."""
    rows_by_index: dict[int, dict[str, Any]] = {}
    for row in rows:
        first_row = rows_by_index.setdefault(int(row[key]), row)
        if first_row is not row and arrow.format_json(first_row) != arrow.format_json(row):
            raise DataError(
                f"{location}: {key} {row[key]} is listed twice, as "
                f"{truncate_text(arrow.format_json(first_row), 120)} and "
                f"{truncate_text(arrow.format_json(row), 120)}; expected it once. Delete or renumber one of "
                "the rows."
            )
    return list(rows_by_index.values())


def _list_parquet_files(directory: Path) -> list[Path]:
    chunk_directories = (
        sorted(chunk_directory for chunk_directory in directory.iterdir() if chunk_directory.is_dir())
        if directory.is_dir()
        else []
    )
    return [file for chunk_directory in chunk_directories for file in list_data_files(chunk_directory, ".parquet")]


def _parse_version_2_entries(
    directory: Path, info: Mapping[str, Any], cameras: list[str], rows: list[dict[str, Any]], json_fields: list[str]
) -> list[LeRobotEpisodeEntry]:
    def resolve_file(template: str, episode_index: int, **extra_values: str) -> Path:
        # GR00T's templates use the episode index as the chunk number, but its files are at LeRobot's standard paths.
        standard_template = template.replace("chunk-{episode_index", "chunk-{episode_chunk")
        chunk_index = episode_index // info.get("chunks_size", 1000)
        values = {
            "episode_index": episode_index,
            "file_index": episode_index,
            "episode_chunk": chunk_index,
            "chunk_index": chunk_index,
            **extra_values,
        }
        declared_path = _resolve_path_template(directory, template, values)
        return (
            declared_path
            if standard_template == template or declared_path.exists()
            else _resolve_path_template(directory, standard_template, values)
        )

    entries = []
    for row in rows:
        episode_index = int(row["episode_index"])
        video_spans = {
            key: VideoSpan(resolve_file(info["video_path"], episode_index, video_key=key)) for key in cameras
        }
        entries.append(_create_entry(row, resolve_file(info["data_path"], episode_index), video_spans, json_fields))
    return entries


def _parse_version_3_entries(
    directory: Path, info: Mapping[str, Any], cameras: list[str], rows: list[dict[str, Any]], json_fields: list[str]
) -> list[LeRobotEpisodeEntry]:
    def resolve_file(template: str, row: Mapping[str, Any], prefix: str, **extra_values: str) -> Path:
        return _resolve_path_template(
            directory,
            template,
            {name: int(row[f"{prefix}/{name}"]) for name in ("chunk_index", "file_index")} | extra_values,
        )

    def parse_video_span(row: Mapping[str, Any], key: str) -> VideoSpan:
        file = resolve_file(info["video_path"], row, f"videos/{key}", video_key=key)
        return VideoSpan(file, float(row[f"videos/{key}/from_timestamp"]), float(row[f"videos/{key}/to_timestamp"]))

    entries = []
    for row in rows:
        videos = {key: parse_video_span(row, key) for key in cameras if f"videos/{key}/from_timestamp" in row}
        entries.append(_create_entry(row, resolve_file(info["data_path"], row, "data"), videos, json_fields))
    return _add_next_starts(_resolve_data_files(directory, entries))


def _create_entry(
    row: Mapping[str, Any], data_file: Path, videos: dict[str, VideoSpan], json_fields: list[str]
) -> LeRobotEpisodeEntry:
    tasks = row.get("tasks") or []
    texts = tuple(task for task in (tasks if isinstance(tasks, list) else [tasks]) if isinstance(task, str))
    fields = {
        key: arrow.format_json(value) if key in json_fields else value for key, value in _get_custom_fields(row).items()
    }
    return LeRobotEpisodeEntry(int(row["episode_index"]), int(row["length"]), data_file, videos, fields, texts)


def _resolve_data_files(directory: Path, entries: list[LeRobotEpisodeEntry]) -> list[LeRobotEpisodeEntry]:
    """Return `entries` with the data files that actually contain each episode's rows.

    LeRobot reads all data files regardless of the episode list, so wrong file indices go unnoticed in published data.
    """
    row_counts = _count_episode_rows(directory)

    def locate_entry_rows(entry: LeRobotEpisodeEntry) -> LeRobotEpisodeEntry:
        counts_by_file = row_counts[entry.index]
        if (
            not counts_by_file
            or counts_by_file.get(entry.data_file) == entry.length
            or sum(counts_by_file.values()) != entry.length
        ):
            return entry
        first_file, *other_files = counts_by_file
        return replace(entry, data_file=first_file, continuation_files=tuple(other_files))

    return list(map(locate_entry_rows, entries))


def _add_next_starts(entries: list[LeRobotEpisodeEntry]) -> list[LeRobotEpisodeEntry]:
    """Return `entries` with `next_start` set in each video span that is not the last one of its file."""
    start_times_by_file: dict[Path, list[float]] = defaultdict(list)
    for span in sorted((span for entry in entries for span in entry.videos.values()), key=lambda span: span.start):
        start_times_by_file[span.file].append(span.start)

    def add_next_start(span: VideoSpan) -> VideoSpan:
        next_index = bisect_right(start_times_by_file[span.file], span.start)
        return (
            replace(span, next_start=start_times_by_file[span.file][next_index])
            if next_index < len(start_times_by_file[span.file])
            else span
        )

    return [
        replace(entry, videos={key: add_next_start(span) for key, span in entry.videos.items()}) for entry in entries
    ]


def read_task_rows(directory: Path, is_version_2: bool) -> list[dict[str, Any]]:
    """Return the rows of the task table in `directory`, each with an integer `task_index` and a string `task`."""
    file = directory / ("meta/tasks.jsonl" if is_version_2 else "meta/tasks.parquet")
    if not file.exists():
        return []
    rows = _read_json_lines(file) if is_version_2 else _read_text_table(file, "task")
    rows = [row | {"task_index": int(row["task_index"]), "task": str(row["task"])} for row in rows]
    return _drop_repeated_rows(rows, "task_index", file)


def _read_text_table(file: Path, name: str) -> list[dict[str, Any]]:
    """Return the rows of `file`, a table of tasks or subtasks, with each row's text under the key `name`."""
    table = read_table(file)
    candidate_keys = (name, _PANDAS_INDEX, *(key for key in table.column_names if key != f"{name}_index"))
    text_key = next((key for key in candidate_keys if key in table.column_names and _is_string(table[key].type)), name)
    rows = table.to_pylist()
    return [
        {key: value for key, value in row.items() if key not in (text_key, _PANDAS_INDEX)} | {name: row[text_key]}
        for row in rows
    ]


def _is_string(arrow_type: Any) -> bool:
    return not (pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type) or arrow_type.num_fields)


def _get_task_fields(row: Mapping[str, Any]) -> Any:
    fields = {key: value for key, value in row.items() if key not in ("task_index", "task")}
    return fields and json.loads(arrow.format_json(fields))


def _read_subtasks(directory: Path) -> dict[int, str]:
    if (file := directory / "meta/subtasks.parquet").exists():
        with suppress(KeyError):  # A KeyError means that `file` is a custom table without the subtask columns.
            rows = _drop_repeated_rows(_read_text_table(file, "subtask"), "subtask_index", file)
            return {int(row["subtask_index"]): str(row["subtask"]) for row in rows}
    return {}


def _get_custom_fields(row: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in row.items()
        if value is not None and key.partition("/")[0] not in STANDARD_EPISODE_KEYS
    }


def _find_json_fields(rows: list[dict[str, Any]]) -> list[str]:
    """Return the non-standard keys of `rows` whose values are neither all numbers or booleans, nor all strings."""
    value_types: dict[str, set[type]] = defaultdict(set)
    for row in rows:
        for key, value in _get_custom_fields(row).items():
            value_types[key].add(type(value))
    return [key for key, types in value_types.items() if not (types <= {bool, int, float} or types == {str})]


def _read_json_lines(path: Path, errors: list[str] | None = None) -> list[Any]:
    """Return the rows of `path`. An invalid line raises `DataError`, or is appended to `errors` if that is a list."""
    try:
        lines = path.read_bytes().splitlines()
    except FileNotFoundError as error:
        raise create_read_error(
            path, f"the JSON Lines file is missing ({error}). Download or copy the meta directory again."
        ) from None
    rows = []
    for line_number, line in enumerate(lines, 1):
        try:
            rows += [parse_json(line, f"{path}: line {line_number}")] if line.strip() else []
        except (ValueError, RecursionError) as error:
            parse_error = create_read_error(
                path,
                f"expected JSON in line {line_number}, found a corrupt or truncated file ({error}). Correct "
                "that line, or download the file again.",
            )
            if errors is None:
                raise parse_error from None
            errors.append(str(parse_error))
    return rows


def _resolve_path_template(directory: Path, template: str, values: Mapping[str, Any]) -> Path:
    """Return the path in `directory` for `template` with `values` substituted.

    `str.format` is unsafe here, because an untrusted template could access attributes or request huge field widths.
    """
    return resolve_dataset_path(
        directory, _PLACEHOLDER_PATTERN.sub(lambda match: format(values[match[1]], match[2] or ""), template)
    )


def resolve_dataset_path(directory: Path, name: str) -> Path:
    """Return `directory / name`, or raise `DataError` if `name` is absolute, is a URL or contains `..`."""
    if Path(name).is_absolute() or ".." in Path(name).parts or "://" in name:
        raise DataError(
            f"{directory}: the metadata refers to the file {name!r}; expected a path inside the dataset's "
            "directory. Replace it with a relative path that has no '..'."
        )
    return directory / name
