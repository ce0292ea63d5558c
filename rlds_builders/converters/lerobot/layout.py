"""The layout of a LeRobot export: its tables, their file names, and the column key of each field."""

import dataclasses
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from rlds_builders.converters.arrow_cells import is_text
from rlds_builders.converters.lerobot import INFO_FILE, arrow_columns
from rlds_builders.converters.lerobot.arrow_types import can_store, parse_arrow_fields, serialize_schema
from rlds_builders.converters.lerobot.column_roles import map_keys_to_paths
from rlds_builders.converters.lerobot.task_tables import SUBTASK_INDEX
from rlds_builders.episodes.headers import FLAG_FIELDS, compute_action_mask
from rlds_builders.episodes.schema import Array, Field, Schema, is_in_group, select_by_prefix
from rlds_builders.formats.robot_fields import find_robot_state_paths, is_timestamp_field, select_instruction_fields

FILES_PER_CHUNK = 1000
_FILE_TEMPLATE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
# The table directories. `DATA_TABLE` has the steps with an action, `FINAL_STEPS_TABLE` the steps with a final
# observation, and `OTHER_FIELDS_TABLE` all steps of the fields that LeRobot cannot load.
DATA_TABLE = "data"
FINAL_STEPS_TABLE = "meta/rlds_builders/final_steps"
OTHER_FIELDS_TABLE = "meta/rlds_builders/other_fields"

STATE_KEY = "observation.state"
CAMERA_TYPES = ("image", "video")
COUNTER_KEYS = ("timestamp", "frame_index", "episode_index", "index", "task_index")
ENDING_COLUMNS = {"next.done": "terminated", "next.truncated": "truncated"}
_RESERVED_KEYS = (*COUNTER_KEYS, "task", "language_persistent", "language_events")


@dataclass(frozen=True)
class VersionFileLayout:
    """The file names and path templates of one LeRobot format version."""

    data_path: str
    video_path: str
    tasks_file: str
    episodes_file: str
    shares_files: bool  # Whether a data or video file can contain several episodes.


VERSIONS = {
    "3.0": VersionFileLayout(
        f"{DATA_TABLE}/{_FILE_TEMPLATE}.parquet",
        f"videos/{{video_key}}/{_FILE_TEMPLATE}.mp4",
        "meta/tasks.parquet",
        "meta/episodes/chunk-000/file-000.parquet",
        shares_files=True,
    ),
    "2.1": VersionFileLayout(
        "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
        "meta/tasks.jsonl",
        "meta/episodes.jsonl",
        shares_files=False,
    ),
}


@dataclass(frozen=True)
class LeRobotLayout:
    """The location of each field in an export. The attribute names are keys in the export manifest."""

    keys: dict[str, str]  # The LeRobot key by field path, for the fields that LeRobot loads.
    others: list[str]  # The paths of the fields that LeRobot cannot load.
    task: str | None  # The path of the step field that is stored only through `task_index`.
    state: list[str]  # The paths of the fields that are concatenated into an additional `observation.state` column.
    videos: list[str] = dataclasses.field(default_factory=list)  # The paths of the cameras that are stored as video.
    version: str = "3.0"
    arrow_schema: str = ""  # The serialized schema of the data columns that keep their original Arrow type.
    split_prefixes: list[str] = dataclasses.field(default_factory=list)  # The directories of the other splits.

    @property
    def file_layout(self) -> VersionFileLayout:
        return VERSIONS[self.version]

    def get_arrow_fields(self) -> dict[str, Any]:
        return parse_arrow_fields([self.arrow_schema] if self.arrow_schema else [])

    def get_table_keys(self) -> dict[str, dict[str, str]]:
        """Return, for each table, the column key by field path."""
        data_keys = {path: key for path, key in self.keys.items() if path not in self.videos}
        return {
            DATA_TABLE: data_keys,
            FINAL_STEPS_TABLE: self.keys,
            OTHER_FIELDS_TABLE: {path: path for path in self.others},
        }

    def format_table_file_name(self, table: str, file_number: int) -> str:
        """Return a file name of `table`.

        `file_number` is the write task's number, or the episode index in version 2 data files.
        """
        return _format_path_template(
            self.file_layout.data_path if table == DATA_TABLE else f"{table}/{_FILE_TEMPLATE}.parquet", file_number
        )

    def format_video_file_name(self, key: str, episode_index: int) -> str:
        """Return the name of the video file of camera `key` whose first episode is `episode_index`."""
        return _format_path_template(self.file_layout.video_path, episode_index, video_key=key)

    def compute_digest(self, directory: Path, info: bytes | None = None) -> str:
        """Return a digest of the episode lists, task tables and info.json files of the export in `directory`.

        If specified, `info` replaces the content of the top-level info.json.
        """
        file_names = (INFO_FILE, self.file_layout.tasks_file, self.file_layout.episodes_file)
        contents = [
            (directory / f"{prefix}{name}").read_bytes() for prefix in ("", *self.split_prefixes) for name in file_names
        ]
        return hashlib.sha256(b"".join([info or contents[0], *contents[1:]])).hexdigest()


def _format_path_template(template: str, file_number: int, **extra_values: str) -> str:
    chunk_index, file_index = divmod(file_number, FILES_PER_CHUNK)
    return template.format(
        chunk_index=chunk_index,
        file_index=file_index,
        episode_chunk=chunk_index,
        episode_index=file_number,
        **extra_values,
    )


def compute_table_mask(table: str, headers: Array) -> Array:
    """Return a mask of the steps that `table` stores, for the episodes in `headers`."""
    has_action = compute_action_mask(headers)
    return {DATA_TABLE: has_action, FINAL_STEPS_TABLE: ~has_action, OTHER_FIELDS_TABLE: np.ones_like(has_action)}[table]


def plan_layout(
    schema: Schema,
    features: Mapping[str, Any],
    arrow_fields: Mapping[str, Any],
    keeps_timestamps: bool,
    keeps_keys: bool,
) -> LeRobotLayout:
    """Return the layout for `schema`. `features` and `arrow_fields` are from the original LeRobot dataset, if any.

    With `keeps_timestamps`, the source's `timestamp` field is LeRobot's column. With `keeps_keys`, a column such as
    openpi's `actions` keeps its key instead of getting LeRobot's standard key.
    """
    step_fields = schema.steps
    camera_keys = [key for key, feature in features.items() if feature.get("dtype") in CAMERA_TYPES]
    # Use the key order of `LeRobotSource`: table columns first, then videos.
    source_keys = (
        [*arrow_fields, *(key for key in camera_keys if key not in arrow_fields)] if arrow_fields else [*features]
    )
    source_key_by_path = {path: key for key, path in map_keys_to_paths(source_keys, camera_keys).items()}
    preserved_keys = {
        field_path: key
        for field_path, key in source_key_by_path.items()
        if keeps_keys or key == field_path.replace("/", ".")
    }
    task_path = next((path for path, field in select_instruction_fields(schema).steps.items() if is_text(field)), None)
    implied_paths = {path for path, field in FLAG_FIELDS.items() if step_fields.get(path) == field}
    implied_paths |= {
        path for path in (task_path, "discount" if features else None) if path and path not in source_key_by_path
    }
    renumbered_paths = set(COUNTER_KEYS[keeps_timestamps:]) if features else set()
    if SUBTASK_INDEX in source_key_by_path and SUBTASK_INDEX in step_fields and "subtask" not in source_key_by_path:
        renumbered_paths.add("subtask")  # `LeRobotSource` derives `subtask` from `subtask_index`.
    has_source_state = STATE_KEY in features or (keeps_keys and not source_key_by_path.keys().isdisjoint(step_fields))
    state_paths = [] if has_source_state else _find_state_paths(step_fields)
    keys: dict[str, str] = {}
    other_paths, typed_fields = [], []
    for path, field in step_fields.items():
        if path in implied_paths:
            continue
        arrow_field = arrow_fields.get(source_key_by_path.get(path, ""))
        is_typed = arrow_field is not None and can_store(arrow_field.type, field)
        if path in renumbered_paths or not (
            is_typed or arrow_columns.is_embedded_image(path, field) or arrow_columns.is_tensor(field) or is_text(field)
        ):
            other_paths.append(path)
            continue
        key = (
            STATE_KEY
            if state_paths == [path]
            else preserved_keys.get(path) or _choose_column_key(path, field, features)
        )
        is_exempt = (keeps_timestamps and path == "timestamp") or (is_typed and key not in COUNTER_KEYS)
        while (
            key in keys.values()
            or (key in _RESERVED_KEYS and not is_exempt)
            or (key == STATE_KEY and len(state_paths) > 1)
        ):
            key = f"source.{key}"
        keys[path] = key
        if arrow_field is not None and is_typed:
            typed_fields.append(arrow_field.with_name(key))
    concatenated_paths = state_paths if STATE_KEY not in keys.values() else []
    arrow_schema = serialize_schema(pa.schema(typed_fields)) if typed_fields else ""
    return LeRobotLayout(
        keys,
        other_paths,
        task_path if task_path in implied_paths else None,
        concatenated_paths,
        arrow_schema=arrow_schema,
    )


def _choose_column_key(path: str, field: Field, features: Mapping[str, Any]) -> str:
    """Return the LeRobot key for the field at `path`, preferring a key that is in the original `features`."""
    dotted_path = path.replace("/", ".")
    if original_key := next(
        (key for key in (dotted_path, dotted_path.removeprefix("source.")) if key in features), None
    ):
        return original_key
    if is_in_group(path, "observation") and arrow_columns.is_embedded_image(path, field):
        name = dotted_path.removeprefix("observation").removeprefix(".").removeprefix("images.")
        return f"observation.images.{name or 'image'}"
    return "next.reward" if path == "reward" else dotted_path


def _find_state_paths(steps: dict[str, Field]) -> list[str]:
    """Return the paths of the fields in `steps` that make up `observation.state`."""
    vector_fields = {
        path: field for path, field in steps.items() if arrow_columns.is_tensor(field) and len(field.shape) <= 1
    }
    if "observation" in vector_fields:
        return ["observation"]
    # If a vector is the only observation other than cameras and text, it is the state, regardless of its name.
    observation_paths = [
        path for path, field in select_by_prefix(steps, "observation").items() if not (field.image or field.is_string)
    ]
    observation_paths = [path for path in observation_paths if not arrow_columns.is_embedded_image(path, steps[path])]
    is_only_vector = (
        len(observation_paths) == 1
        and observation_paths[0] in vector_fields
        and not is_timestamp_field(observation_paths[0])
    )
    return find_robot_state_paths(vector_fields) or (observation_paths if is_only_vector else [])
