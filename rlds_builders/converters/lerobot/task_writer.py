"""Writing the tables and videos of one write task of a LeRobot export."""

import math
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rlds_builders.converters.arrow_cells import is_text, sanitize_texts
from rlds_builders.converters.lerobot import arrow_columns, statistics
from rlds_builders.converters.lerobot.annotations import (
    PERSISTENT_LANGUAGE,
    SUB_TASKS,
    remap_language_timestamps,
    remap_sub_task_spans,
)
from rlds_builders.converters.lerobot.arrow_types import can_store, decode_column, encode_column
from rlds_builders.converters.lerobot.camera_planning import VideoPlan
from rlds_builders.converters.lerobot.camera_writer import CameraVideoWriter
from rlds_builders.converters.lerobot.layout import (
    CAMERA_TYPES,
    DATA_TABLE,
    ENDING_COLUMNS,
    FILES_PER_CHUNK,
    STATE_KEY,
    LeRobotLayout,
    compute_table_mask,
)
from rlds_builders.converters.lerobot.metadata_reader import STANDARD_EPISODE_KEYS
from rlds_builders.converters.lerobot.row_edits import compute_checksums, get_ending_name
from rlds_builders.converters.lerobot.statistics import Histogram
from rlds_builders.converters.lerobot.task_planning import TaskPlan, invert_mapping
from rlds_builders.converters.lerobot.task_tables import remap_indices
from rlds_builders.converters.lerobot.timestamps import choose_timestamps, has_stored_timing
from rlds_builders.episodes import columns, images
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import compute_action_mask, count_actions, create_standard_batch
from rlds_builders.episodes.schema import LAZY_CODEC, Array, Field, Schema
from rlds_builders.errors import add_error_context
from rlds_builders.formats.column_statistics import ColumnStatistics, compute_column_statistics
from rlds_builders.formats.patch import Patch
from rlds_builders.storage.paths import write_atomically

_ROW_GROUP_BYTES = 32 << 20
# Larger matrices get no statistics, because the quantiles of a stack of frames would need all of it in memory.
_MAX_STATISTICS_MATRIX_ROWS = 64


@dataclass(frozen=True)
class LeRobotExportPlan:
    """The settings and precomputed indices that all write tasks of an export share."""

    schema: Schema  # The schema to read from the source. Video cameras are read as lazy frames.
    layout: LeRobotLayout
    videos: dict[str, VideoPlan]
    features: dict[str, dict[str, Any]]
    fps: float
    tasks: TaskPlan
    headers: Array  # `headers`, `episode_indices` and `row_offsets` are indexed by source episode.
    episode_indices: Array  # LeRobot's `episode_index`
    row_offsets: Array  # LeRobot's `index` of each episode's first row.
    column_order: list[str]  # The keys of the source's columns.
    episode_types: dict[str, Any]  # The source's Arrow field of each additional column of the episode list.
    episode_tasks: dict[int, list[str]]  # By source index, the `tasks` lists that cannot be derived from the rows.
    keeps_video_timestamps: bool  # Whether a copied video keeps its timestamps even if they are irregular.

    def list_statistics_keys(self) -> list[str]:
        """Return the keys that get statistics.

        Non-camera keys that contain `image` are excluded, because LeRobot's tools require an image shape for them.
        """

        fields = {key: self.schema.steps[path] for path, key in self.layout.keys.items()}

        def has_statistics(key: str) -> bool:
            shape = fields[key].resolve_shape(0) if key in fields else ()
            if (feature := self.features[key])["dtype"] in CAMERA_TYPES:
                channel_count = (*fields[key].shape, 1)[2] or feature["shape"][-1]
                return channel_count in ((3,) if self.layout.version == "2.1" else (1, 3))
            is_numeric = key not in fields or arrow_columns.is_tensor(fields[key])
            return is_numeric and "image" not in key and math.prod(shape[:-1]) <= _MAX_STATISTICS_MATRIX_ROWS

        return list(filter(has_statistics, self.features))


class LeRobotTaskWriter(ExitStack):
    """Writes the files of one write task. The files become visible on `close`. A table without rows has no file."""

    def __init__(
        self, export_plan: LeRobotExportPlan, directory: Path, task_number: int, entries_file: Path, threads: int
    ) -> None:
        super().__init__()
        self._plan, self._directory, self._task_number, self._threads = export_plan, directory, task_number, threads
        self._entries_file = entries_file
        self._writers: dict[str, tuple[Path, ExitStack, Any]] = {}  # The open file of each table.
        self._table_files: list[Path] = []
        self._video_writers = {
            path: self.enter_context(
                CameraVideoWriter(directory, export_plan.layout, path, plan, export_plan.fps, threads)
            )
            for path, plan in export_plan.videos.items()
        }
        self.histograms: dict[str, Histogram] = {}
        self.checksums: dict[str, list[Array]] = {}  # Per-episode checksums by column key. See row_edits.py.
        self._arrow_fields = export_plan.layout.get_arrow_fields()

    @property
    def files(self) -> list[Path]:
        return [*self._table_files, *(file for camera in self._video_writers.values() for file in camera.files)]

    def write_batch(self, batch: EpisodeBatch) -> Patch:
        """Write `batch`, and return a patch with the values that cannot be read back from the files."""
        if len(batch) > 1 and not self._plan.layout.file_layout.shares_files:
            return Patch.concatenate_patches(list(map(self.write_batch, batch.split())))
        export_plan, fields = self._plan, self._plan.schema.steps
        headers = export_plan.headers[batch.indices]
        tasks, task_indices = export_plan.tasks.index_tasks(batch, headers, export_plan.schema)
        derived_columns = self._compute_derived_columns(batch, headers, task_indices)
        stored_batch, written_batch = create_standard_batch(headers), self._rewrite_columns(batch, headers)
        for table, keys in export_plan.layout.get_table_keys().items():
            row_indices = np.flatnonzero(compute_table_mask(table, headers))
            extra_columns = derived_columns if table == DATA_TABLE else {}
            steps, arrow_fields = (
                (written_batch.steps, self._arrow_fields) if table == DATA_TABLE else (batch.steps, {})
            )
            group_row_count = max(1, _ROW_GROUP_BYTES // (1 + sum(fields[path].row_bytes for path in keys)))
            is_shared = table != DATA_TABLE or export_plan.layout.file_layout.shares_files
            file_name = export_plan.layout.format_table_file_name(
                table, self._task_number if is_shared else export_plan.episode_indices[batch.indices[0]]
            )
            for start in range(0, len(row_indices) if keys or extra_columns else 0, group_row_count):
                row_slice = slice(start, start + group_row_count)
                group_cells = {
                    key: _encode_cells(path, fields[path], steps[path][row_indices[row_slice]], arrow_fields.get(key))
                    for path, key in keys.items()
                }
                group_cells |= {
                    key: arrow_columns.to_tensor_cells(column[row_slice]) for key, column in extra_columns.items()
                }
                if table == DATA_TABLE:
                    group_cells = {
                        key: group_cells[key] for key in (*export_plan.column_order, *group_cells) if key in group_cells
                    }
                self._append_rows(
                    table,
                    self._directory / file_name,
                    arrow_columns.build_table(group_cells, export_plan.features, arrow_fields),
                )
            stored_batch.steps |= {path: batch.steps[path] for path in keys}
        stored_batch.steps |= self._simulate_read(batch, written_batch, compute_action_mask(headers))
        self._add_checksums(written_batch, headers, derived_columns)
        stored_batch.steps |= {
            field_path: sanitize_texts(stored_column)
            for field_path, stored_column in stored_batch.steps.items()
            if field_path in fields and is_text(fields[field_path])
        }
        if task_path := export_plan.layout.task:
            stored_batch.steps[task_path] = columns.scatter_rows(tasks, compute_action_mask(headers), fields[task_path])
        if len(tasks):
            self._append_rows(
                "episodes",
                self._entries_file,
                self._build_episode_entries(written_batch, headers, tasks, derived_columns),
            )
        return Patch.from_difference(batch, headers, stored_batch, export_plan.schema)

    def _rewrite_columns(self, batch: EpisodeBatch, headers: Array) -> EpisodeBatch:
        """Return `batch` with the timestamps and task table indices that are written to the data files."""
        export_plan, steps = self._plan, dict(batch.steps)
        for path in export_plan.tasks.mappings.keys() & export_plan.layout.keys.keys():
            steps[path] = remap_indices(steps[path], export_plan.tasks.mappings[path])
        written_batch = EpisodeBatch(batch.lengths, steps, dict(batch.episode), batch.indices)
        spans = [
            slice(start, start + row_count)
            for start, row_count in zip(batch.starts, count_actions(headers), strict=True)
        ]
        if export_plan.layout.keys.get("timestamp") == "timestamp":
            timestamps = steps["timestamp"] = steps["timestamp"].copy()
            for span in spans:
                keeps_timestamps = export_plan.keeps_video_timestamps and all(
                    has_stored_timing(steps[path][span], timestamps[span], export_plan.fps)
                    for path in export_plan.videos
                )
                timestamps[span] = choose_timestamps(
                    timestamps[span],
                    export_plan.fps,
                    export_plan.layout.version,
                    bool(export_plan.videos),
                    keeps_timestamps,
                )
        self._update_annotations(batch, written_batch, spans)
        return written_batch

    def _update_annotations(self, batch: EpisodeBatch, written_batch: EpisodeBatch, spans: list[slice]) -> None:
        """Update the annotations in `written_batch` for each episode whose timestamps or frame indices changed."""
        export_plan = self._plan
        if PERSISTENT_LANGUAGE in self._arrow_fields and "timestamp" in batch.steps:
            column = written_batch.steps[PERSISTENT_LANGUAGE] = batch.steps[PERSISTENT_LANGUAGE].copy()
            for span in spans:
                old_timestamps, new_timestamps = batch.steps["timestamp"][span], written_batch.steps["timestamp"][span]
                if "timestamp" not in export_plan.layout.keys:
                    new_timestamps = (np.arange(len(old_timestamps)) / export_plan.fps).astype(np.float32)
                if not np.array_equal(old_timestamps, new_timestamps):
                    column[span] = remap_language_timestamps(column[span], old_timestamps, new_timestamps)
        if (
            SUB_TASKS in batch.episode
            and is_text(export_plan.schema.episode[SUB_TASKS])
            and "frame_index" in export_plan.layout.others
        ):
            column = written_batch.episode[SUB_TASKS] = batch.episode[SUB_TASKS].copy()
            for offset, span in enumerate(spans):
                frame_indices = batch.steps["frame_index"][span].ravel()
                if not np.array_equal(frame_indices, np.arange(len(frame_indices))):
                    column[offset] = remap_sub_task_spans(column[offset], frame_indices)

    def _simulate_read(self, batch: EpisodeBatch, written_batch: EpisodeBatch, has_action: Array) -> dict[str, Array]:
        """Return the columns that may differ from those of `batch`, as `LeRobotExportSource` would decode them."""
        export_plan, steps = self._plan, {}
        for path, key in export_plan.layout.get_table_keys()[DATA_TABLE].items():
            field, column = export_plan.schema.steps[path], written_batch.steps[path]
            is_typed_text = key in self._arrow_fields and is_text(field)
            if column is batch.steps[path] and not is_typed_text:
                continue
            column = column[has_action]
            if path in export_plan.tasks.mappings:
                column = remap_indices(column, invert_mapping(export_plan.tasks.mappings[path]))
            elif is_typed_text and len(column):
                column = decode_column(_encode_cells(path, field, column, self._arrow_fields[key]), field)
            steps[path] = batch.steps[path].copy()
            steps[path][has_action] = column
        return steps

    def _add_checksums(self, written_batch: EpisodeBatch, headers: Array, derived_columns: Mapping[str, Array]) -> None:
        stored_columns = {
            key: written_batch.steps[path][compute_action_mask(headers)]
            for path, key in self._plan.layout.keys.items()
            if (key == "timestamp" or get_ending_name(key)) and self._plan.schema.steps[path].is_dense
        }
        for key, column in (stored_columns | dict(derived_columns)).items():
            self.checksums.setdefault(key, []).append(compute_checksums(column, count_actions(headers)))

    def _append_rows(self, table: str, path: Path, rows: Any) -> None:
        if table in self._writers and self._writers[table][0] != path:
            self._writers.pop(table)[1].close()
        if table not in self._writers:
            exit_stack = self.enter_context(ExitStack())
            stream = exit_stack.enter_context(write_atomically(path))
            # Dictionary encoding would merge distinct NaNs, and column statistics would copy images into the footer.
            writer = pq.ParquetWriter(stream, rows.schema, use_dictionary=False, write_statistics=["episode_index"])
            self._writers[table] = path, exit_stack, exit_stack.enter_context(writer)
            self._table_files.append(path)
        self._writers[table][2].write_table(rows)

    def _compute_derived_columns(self, batch: EpisodeBatch, headers: Array, task_indices: Array) -> dict[str, Array]:
        """Return the LeRobot columns for `batch` that do not correspond to a source field."""
        export_plan, row_counts = self._plan, count_actions(headers)
        frame_indices = columns.compute_step_indices(row_counts)
        derived_columns = {
            "timestamp": (frame_indices / export_plan.fps).astype(np.float32),
            "frame_index": frame_indices,
            "episode_index": np.repeat(export_plan.episode_indices[batch.indices], row_counts),
            "index": columns.concatenate_ranges(export_plan.row_offsets[batch.indices], row_counts),
            "task_index": task_indices,
        }
        is_last = frame_indices == np.repeat(row_counts - 1, row_counts)
        derived_columns |= {
            key: is_last & np.repeat(headers[ending], row_counts) for key, ending in ENDING_COLUMNS.items()
        }
        if export_plan.layout.state:
            state = np.column_stack([batch.steps[path] for path in export_plan.layout.state])
            derived_columns[STATE_KEY] = state[compute_action_mask(headers)].astype(np.float32)
        stored_keys = set(export_plan.layout.keys.values())
        keys = [key for key in derived_columns if key in export_plan.features and key not in stored_keys]
        return {key: derived_columns[key] for key in keys}

    def _build_episode_entries(
        self, batch: EpisodeBatch, headers: Array, tasks: Array, derived_columns: Mapping[str, Array]
    ) -> Any:
        """Return the rows of the episode list for `batch`, with per-episode statistics. This also writes the videos."""
        export_plan, has_rows = self._plan, count_actions(headers) > 0
        row_counts, source_indices = count_actions(headers)[has_rows], batch.indices[has_rows]
        split_offsets, row_offsets = np.cumsum(row_counts)[:-1], export_plan.row_offsets[source_indices]
        chunk_index, file_index = divmod(self._task_number, FILES_PER_CHUNK)
        location_columns = {"data/chunk_index": chunk_index, "data/file_index": file_index}
        location_columns |= {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0}
        entries = {
            "episode_index": export_plan.episode_indices[source_indices],
            "tasks": [
                export_plan.episode_tasks.get(index) or list(dict.fromkeys(step_tasks))
                for index, step_tasks in zip(source_indices.tolist(), np.split(tasks, split_offsets), strict=True)
            ],
            "length": row_counts,
            "dataset_from_index": row_offsets,
            "dataset_to_index": row_offsets + row_counts,
            **{key: np.full(len(row_counts), value) for key, value in location_columns.items()},
        }
        for path, field in export_plan.schema.episode.items():
            group, _, name = path.partition("/")
            is_scalar = is_text(field) or (field.is_dense and not field.shape)
            is_custom_key = name.partition("/")[0] not in (*STANDARD_EPISODE_KEYS, "stats")
            if group == "episode_metadata" and name and is_scalar and is_custom_key:
                is_present = batch.episode.get(f"present/{path}", has_rows)[has_rows].astype(bool)
                arrow_field = export_plan.episode_types.get(name)
                arrow_field = arrow_field if arrow_field and can_store(arrow_field.type, field) else None
                present_cells = _encode_cells(path, field, batch.episode[path][has_rows][is_present], arrow_field)
                entries[name] = present_cells.take(pa.array(np.cumsum(is_present) - 1, mask=~is_present))
        paths, has_action = {key: path for path, key in export_plan.layout.keys.items()}, compute_action_mask(headers)
        for key in dict.fromkeys(
            [*export_plan.list_statistics_keys(), *map(export_plan.layout.keys.__getitem__, self._video_writers)]
        ):
            episode_columns = np.split(
                derived_columns[key] if key in derived_columns else batch.steps[paths[key]][has_action], split_offsets
            )
            if export_plan.features[key]["dtype"] in CAMERA_TYPES:
                episode_entries = [
                    self._write_camera_episode(paths[key], *pair)
                    for pair in zip(source_indices, episode_columns, strict=True)
                ]
            else:
                episode_entries = [
                    _format_statistics_columns(key, compute_column_statistics(column)) for column in episode_columns
                ]
            entries |= {name: [entry[name] for entry in episode_entries] for name in episode_entries[0]}
        return pa.table(entries)

    def _write_camera_episode(self, path: str, source_index: int, column: Array) -> dict[str, Any]:
        """Write the frames in `column` if camera `path` is stored as video.

        Return the camera's location and statistics columns for the episode list.
        """
        export_plan, accumulator, entries = self._plan, statistics.PixelHistogramAccumulator(), {}
        key, field = export_plan.layout.keys[path], export_plan.schema.steps[path]
        pixels = accumulator.accumulate_frames(
            images.iter_pixels(column, field) if field.codec else column, self._threads
        )
        with add_error_context(f"episode {source_index}, field {path}"):
            if path in self._video_writers:
                video_location = self._video_writers[path].write_episode(
                    int(export_plan.episode_indices[source_index]), column, field, pixels
                )
                entries = {f"videos/{key}/{name}": value for name, value in video_location.items()}
            if key not in export_plan.list_statistics_keys():
                return entries
            deque(pixels, maxlen=0)
        self.histograms[key] = statistics.merge_histograms(self.histograms.get(key, []), accumulator.histogram)
        return entries | _format_statistics_columns(
            key, statistics.compute_histogram_statistics(accumulator.histogram, len(column))
        )


def _format_statistics_columns(key: str, stats: ColumnStatistics) -> dict[str, Any]:
    return {f"stats/{key}/{name}": value.tolist() for name, value in stats.items()}


def _encode_cells(path: str, field: Field, column: Array, arrow_field: Any = None) -> Any:
    """Return `column` as an Arrow array. Lazy frames become PNG, because a final observation is not in the video."""
    if arrow_field is not None:
        return encode_column(sanitize_texts(column) if is_text(field) else column, field, arrow_field)
    if field.codec == LAZY_CODEC:
        column = images.transcode_column(column, field, field := field.replace(codec="png"))
    return arrow_columns.encode_arrow_column(path, field, column)
