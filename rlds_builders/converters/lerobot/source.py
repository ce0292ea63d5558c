"""Reading a LeRobot dataset directory as episodes."""

import dataclasses
from collections.abc import Collection, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Self

import numpy as np

from rlds_builders.building.source_factory import open_files
from rlds_builders.converters.lerobot import INFO_FILE, tables, tiff
from rlds_builders.converters.lerobot.column_roles import map_keys_to_paths
from rlds_builders.converters.lerobot.extra_metadata import collect_extras, read_extra_files
from rlds_builders.converters.lerobot.metadata_reader import (
    LeRobotEpisodeEntry,
    read_meta_directory,
    resolve_dataset_path,
)
from rlds_builders.converters.lerobot.modality import MODALITY, attach_segments
from rlds_builders.converters.lerobot.task_tables import EXTRAS, SUBTASKS, TASKS, serialize_texts
from rlds_builders.converters.lerobot.video_alignment import VideoCamera, supports_fast_random_access
from rlds_builders.converters.rollout_source import RolloutSource
from rlds_builders.episodes import arrow, columns, images
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import ABSENT
from rlds_builders.episodes.index import EpisodeListing, estimate_sizes, list_episodes
from rlds_builders.episodes.rollout import Rollout
from rlds_builders.episodes.schema import Array, Field, Schema
from rlds_builders.errors import DataError, add_error_context, describe_placeholder_file, truncate_text
from rlds_builders.formats.diagnostics import Diagnostics
from rlds_builders.formats.key_aliases import ENDING_KEYS, compute_episode_ending
from rlds_builders.formats.key_options import KeyOption, is_ignored, require_matches, to_pattern_list
from rlds_builders.formats.metadata_merge import flatten_dimension_names
from rlds_builders.formats.source_info import SourceCapabilities, SourceInfo
from rlds_builders.option_syntax import format_options
from rlds_builders.storage import typed_json
from rlds_builders.storage.file_versions import FileSnapshot

_INSTRUCTION = "language_instruction"
_OPTIONAL_METADATA_FILES = ("stats", MODALITY)


class LeRobotSource(RolloutSource):
    """The episodes of one LeRobot dataset. With `is_split`, `ignore` may name keys that only another split has."""

    def __init__(self, path: Path, *, ignore: KeyOption = None, skip_bad: bool = False, is_split: bool = False) -> None:
        super().__init__(path)
        self._ignore_patterns = to_pattern_list(ignore)
        self._meta = meta = read_meta_directory(path, skip_bad)
        self._cached_table: tuple[Path, Any, Array] | None = None
        if not meta.entries:
            raise DataError(
                f"{path / 'meta'}: the episode list is empty; expected at least one episode. Download the meta "
                "directory again, or record an episode."
            )
        self._feature_dtypes = {key: feature["dtype"] for key, feature in meta.info["features"].items()}
        self._cameras, camera_notes = self._find_cameras_with_files()
        self.entries, skipped_errors = self._find_entries_with_files(skip_bad)
        data_files = dict.fromkeys(file for entry in self.entries for file in self._list_entry_files(entry))
        snapshot, first_entry = FileSnapshot([path / INFO_FILE, *data_files]), self.entries[0]
        if self._ignore_patterns and not is_split:
            keys = {
                *self._feature_dtypes,
                *tables.read_column_names(first_entry.data_file),
                *(key for entry in self.entries for key in entry.custom_fields),
            }
            require_matches(path, "ignore", self._ignore_patterns, keys)
        self._videos = {key: self._probe_camera(first_entry, key) for key in self._cameras}
        cameras = {key: camera.field for key, camera in self._videos.items()}
        table = self._read_episode_rows(first_entry)
        metadata, file_notes = self._read_metadata(table.schema)
        embedded_keys = (key for key in table.column_names if self._feature_dtypes.get(key) == "image")
        cameras |= {key: self._infer_image_field(first_entry, key, table) for key in embedded_keys}
        self._paths = map_keys_to_paths([*table.column_names, *self._cameras], cameras)
        self._images = {self._paths[key]: (key, field) for key, field in cameras.items()}
        notes = [*camera_notes, *file_notes, *self._describe_videos()]
        self.guess_schema(
            Schema({path: field for path, (_, field) in self._images.items()}, fps=meta.fps),
            self._list_episodes(),
            splits=self._assign_splits(),
            metadata=metadata,
            diagnostics=Diagnostics.create(notes, [*meta.skipped_errors, *skipped_errors]),
            capabilities=SourceCapabilities(has_video=bool(self._videos), contains_demos=True),
            snapshot=snapshot,
        )
        self.info = self._annotate_schema(self.info)

    def merge_scan_results(self, results: list[Any]) -> Self:
        source = super().merge_scan_results(results)
        source.info = self._annotate_schema(source.info)
        return source

    def _annotate_schema(self, info: SourceInfo) -> SourceInfo:
        """Return `info` with the dimension names and segments from `meta`, and with estimated episode sizes."""
        features, steps = self._meta.info["features"], dict(info.schema.steps)
        for key, path in self._paths.items():
            if path in steps and (names := flatten_dimension_names(features.get(key, {}).get("names"))):
                steps[path] = steps[path].replace(names=tuple(names))
        schema = dataclasses.replace(info.schema, steps=steps)
        if MODALITY in info.metadata:
            schema = attach_segments(schema, info.metadata[MODALITY], self._paths)
        sizes = estimate_sizes(np.array([entry.length for entry in self.entries]), schema.step_bytes)
        return info.replace(schema=schema, episodes=info.episodes.replace(sizes=sizes))

    def _read_metadata(self, data_schema: Any) -> tuple[dict[str, Any], list[str]]:
        """Return the metadata, and notes that name the files in `meta` that were not read."""
        meta = self._meta
        metadata = {"info": meta.info, "fps": meta.fps, TASKS: serialize_texts(meta.tasks)}
        if meta.subtasks:
            metadata[SUBTASKS] = serialize_texts(meta.subtasks)
        other_files = {name: self.path / "meta" / f"{name}.json" for name in _OPTIONAL_METADATA_FILES}
        metadata |= {name: typed_json.read_json(file) for name, file in other_files.items() if file.exists()}
        files, notes = read_extra_files(self.path, bool(meta.subtasks))
        metadata[EXTRAS] = collect_extras(meta, self.entries, data_schema) | ({"files": files} if files else {})
        return metadata, notes

    def _describe_videos(self) -> Iterator[str]:
        if self._videos:
            yield (
                "Each row is matched to one video frame: in order, or by timestamp if the frame and row counts differ."
            )
        for key, camera in self._videos.items():
            if camera.depth:
                unit = "millimeters" if camera.depth.scale else "raw video levels, because info.json specifies no scale"
                yield f"{self._paths[key]} is in {unit}."

    def _list_episodes(self) -> EpisodeListing:
        """Return the `EpisodeListing` of `entries`.

        An episode's number is the rank of its `episode_index` among all episodes, including skipped ones.
        """
        all_indices = sorted([*(entry.index for entry in self._meta.entries), *self._meta.skipped_indices])
        readable_indices = {entry.index for entry in self.entries}
        skipped_numbers = tuple(
            episode_number for episode_number, index in enumerate(all_indices) if index not in readable_indices
        )
        ids = columns.to_object_array(entry.id for entry in self.entries)
        return list_episodes(np.zeros(len(ids), np.int64), ids, skipped_numbers)

    def _assign_splits(self) -> dict[str, Array]:
        split_ranges = self._meta.splits
        split_names = np.array(
            [
                next((name for name in split_ranges if entry.index in split_ranges[name]), "train")
                for entry in self.entries
            ]
        )
        return {name: np.flatnonzero(split_names == name) for name in dict.fromkeys(split_names.tolist())}

    def count_listed_episodes(self) -> int:
        return self.info.episodes.number_count

    def _probe_camera(self, entry: LeRobotEpisodeEntry, key: str) -> VideoCamera:
        return VideoCamera.from_video_file(entry.videos[key].file, key, self._meta.info)

    def _is_included(self, key: str) -> bool:
        return not is_ignored(key, self._ignore_patterns)

    def _find_cameras_with_files(self) -> tuple[list[str], list[str]]:
        """Return the keys of the video cameras that have files, and a note that lists the other declared cameras."""
        declared_keys = [
            key for key, dtype in self._feature_dtypes.items() if dtype == "video" and self._is_included(key)
        ]
        entries = self._meta.entries
        available_keys = [
            key
            for key in declared_keys
            if any(key in entry.videos and entry.videos[key].file.exists() for entry in entries)
        ]
        if declared_keys and not available_keys:
            raise DataError(
                f"{self.path}: info.json declares videos of {', '.join(declared_keys)}, but no video file exists. "
                "Download the videos directory too."
            )
        missing_keys = ", ".join(key for key in declared_keys if key not in available_keys)
        note = f"Omitted {missing_keys}: declared as video, but no episode has a file for it."
        return available_keys, [note] if missing_keys else []

    def _list_entry_files(self, entry: LeRobotEpisodeEntry) -> list[Path]:
        return [entry.data_file, *entry.continuation_files, *(entry.videos[key].file for key in self._cameras)]

    def _list_files(self, indices: Array) -> list[Path]:
        return [file for index in indices.tolist() for file in self._list_entry_files(self.entries[index])]

    def list_addressable_cameras(self) -> Collection[str]:
        return [self._paths[key] for key in self._videos if supports_fast_random_access(self.entries[0].videos[key])]

    def _find_entries_with_files(self, skip_bad: bool) -> tuple[list[LeRobotEpisodeEntry], list[str]]:
        cause_by_file: dict[Path, str | None] = {}

        def check_entry(entry: Any) -> LeRobotEpisodeEntry:
            for file in self._list_entry_files(entry):
                if (
                    cause := cause_by_file[file]
                    if file in cause_by_file
                    else cause_by_file.setdefault(file, describe_placeholder_file(file))
                ):
                    raise DataError(f"{file}: episode {entry.index}: {cause}")
            if skip_bad:
                # The schema is inferred from the first episodes, so they must be readable.
                self._read_episode_rows(entry)
                for key in self._cameras:
                    self._probe_camera(entry, key)
            return entry

        listed_entries: list[Any] = self._meta.entries
        return open_files(listed_entries, check_entry, skip_bad)

    def __len__(self) -> int:
        return len(self.entries)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cached_table": None}

    def _read_episode_rows(self, entry: LeRobotEpisodeEntry) -> Any:
        """Return the rows of `entry` as an Arrow table, or raise `DataError` if the row count is not its `length`."""
        file_tables = [self._read_file_rows(file, entry.index) for file in (entry.data_file, *entry.continuation_files)]
        with add_error_context(f"{entry.data_file}: episode {entry.index}"):
            table = tables.concatenate_tables(file_tables)
        if len(table) != entry.length or not len(table):
            stored_indices = (
                ", ".join(map(str, np.unique(tables.read_episode_indices(entry.data_file)).tolist())) or "no values"
            )
            raise DataError(
                f"{entry.data_file}: episode {entry.index}: expected {entry.length} rows, found {len(table)}. "
                f"The file's episode_index column contains {truncate_text(stored_indices, 120)}. Correct that "
                "column or the episode list in meta."
            )
        return table

    def _read_file_rows(self, file: Path, episode_index: int) -> Any:
        """Return the rows of `episode_index` in `file`.

        The most recently read file is cached, because version 3 episodes share files.
        """
        cached_table = self._cached_table
        if cached_table is None or cached_table[0] != file:
            table = tables.read_table(file, self._is_included)
            cached_table = self._cached_table = file, table, tables.read_episode_indices(file, table)
        row_indices = np.flatnonzero(cached_table[2] == episode_index)
        is_contiguous = len(row_indices) and row_indices[-1] - row_indices[0] < len(row_indices)
        return (
            cached_table[1].slice(row_indices[0], len(row_indices))
            if is_contiguous
            else cached_table[1].take(row_indices)
        )

    def read_batch(self, indices: Array, schema: Schema, threads: int) -> EpisodeBatch:
        return self.assemble_batch([self.load(index, schema, threads) for index in indices.tolist()], indices, schema)

    def load(self, index: int, schema: Schema | None, threads: int = 1) -> Rollout:
        entry = self.entries[index]
        table, steps = self._read_episode_rows(entry), {}
        with add_error_context(f"{entry.data_file}: episode {entry.index}"):
            paths = map_keys_to_paths([*self._paths, *table.column_names], self._cameras) | self._paths
            for key in table.column_names:
                if paths[key] not in self._images:
                    steps[paths[key]] = _read_column(table, key)
            steps |= {
                path: texts for path, texts in self._resolve_task_texts(entry, steps).items() if path not in steps
            }
            flags = {key.removeprefix("next.").removeprefix("next/"): paths[key] for key in table.column_names}
            ending = compute_episode_ending({key: steps[path] for key, path in flags.items() if key in ENDING_KEYS})
        for path, (key, stored_field) in self._images.items():
            if schema is None:
                steps[path] = np.zeros(entry.length)  # Without a schema, only the column's length is used.
            elif field := schema.steps.get(path):
                error_context = f"episode {entry.index}, field {path}"
                if key in self._videos:
                    column = self._videos[key].read_column(
                        entry.videos[key], _read_timestamps(table), self, index, error_context
                    )
                else:
                    column = columns.to_object_array(self._iter_embedded_images(entry, key, table))
                    column = (
                        column
                        if stored_field.codec
                        else tiff.TiffFrameReader(column, stored_field, error_context).create_references(len(column))
                    )
                with add_error_context(error_context) if stored_field.codec else nullcontext():
                    steps[path] = images.transcode_column(column, stored_field, field, threads)
        episode_fields = {
            f"episode_metadata/{key}": value for key, value in entry.custom_fields.items() if self._is_included(key)
        }
        return Rollout(entry.id, entry.length, ABSENT, steps, episode_fields, *ending)

    def _resolve_task_texts(self, entry: LeRobotEpisodeEntry, steps: dict[str, Array]) -> dict[str, Array]:
        """Return the instruction and subtask text columns for `entry`, from the index columns in `steps`."""
        texts = {}
        if _INSTRUCTION not in steps:
            if "task_index" in steps and (self._meta.tasks or not entry.tasks):
                texts[_INSTRUCTION] = self._look_up_tasks(steps["task_index"])
            elif entry.tasks:  # No column assigns the listed tasks to steps.
                texts[_INSTRUCTION] = columns.to_object_array(["; ".join(entry.tasks)] * entry.length)
        if self._meta.subtasks and "subtask_index" in steps:
            subtask_indices = steps["subtask_index"].ravel().tolist()
            texts["subtask"] = columns.to_object_array(self._meta.subtasks.get(index, "") for index in subtask_indices)
        return texts

    def _look_up_tasks(self, task_indices: Array) -> Array:
        unique_indices, inverse = np.unique(task_indices.ravel(), return_inverse=True)
        if unknown_indices := [index for index in unique_indices.tolist() if index not in self._meta.tasks]:
            raise DataError(
                f"task_index is {unknown_indices[0]}; expected one of the {len(self._meta.tasks)} indices in "
                "the task table. Add the task to that table, or correct the task_index column."
            )
        return columns.to_object_array(self._meta.tasks[index] for index in unique_indices.tolist())[inverse]

    def _iter_embedded_images(self, entry: LeRobotEpisodeEntry, key: str, table: Any) -> Iterator[bytes]:
        for cell in table[key].to_pylist():
            if not isinstance(cell, dict) or not (cell.get("bytes") or cell.get("path")):
                raise DataError(
                    f"{entry.data_file}: episode {entry.index}: {key}: a row contains {cell!r:.80}; expected "
                    "an image with `bytes` or `path`. To exclude the camera, pass "
                    f"{format_options({'ignore': key})}."
                )
            yield cell.get("bytes") or resolve_dataset_path(self.path, cell["path"]).read_bytes()

    def _infer_image_field(self, entry: LeRobotEpisodeEntry, key: str, table: Any) -> Field:
        image_bytes = next(self._iter_embedded_images(entry, key, table.slice(0, 1)))
        with add_error_context(f"{entry.data_file}: episode {entry.index}: {key}"):
            field = images.infer_image_field(image_bytes) or tiff.infer_tiff_field(image_bytes)
            if field is None:
                raise DataError(
                    f"expected a PNG, JPEG or TIFF image, found data that starts with {image_bytes[:8]!r}. To exclude "
                    f"the camera, pass {format_options({'ignore': key})}."
                )
        return field


def _read_column(table: Any, key: str) -> Array:
    try:
        return arrow.to_column(table[key].combine_chunks())
    except DataError as error:
        raise DataError(f"{key}: {error} To exclude the column, pass {format_options({'ignore': key})}.") from None


def _read_timestamps(table: Any) -> Array:
    if "timestamp" not in table.column_names:
        return np.full(len(table), np.nan)
    return _read_column(table, "timestamp").ravel().astype(np.float64)
