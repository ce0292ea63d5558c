"""Writing a LeRobot dataset, version 3.0 or 2.1."""

import dataclasses
import json
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from rlds_builders.building.source_scan import read_episode_ids
from rlds_builders.converters.lerobot import (
    EXPORT_MANIFEST_FILE,
    INFO_FILE,
    layout,
    list_exported_files,
    meta_files,
    statistics,
)
from rlds_builders.converters.lerobot.arrow_types import parse_arrow_fields
from rlds_builders.converters.lerobot.camera_planning import VideoPlan, list_smaller_options, plan_cameras
from rlds_builders.converters.lerobot.dataset_card import CARD_FILE, format_card
from rlds_builders.converters.lerobot.existing_export import ExistingExport, list_user_files, open_append_target
from rlds_builders.converters.lerobot.extra_metadata import DISCARDED_KEY
from rlds_builders.converters.lerobot.features import LeRobotFeatureBuilder
from rlds_builders.converters.lerobot.info_file import (
    build_info,
    choose_version,
    get_frame_rate,
    get_metadata_version,
)
from rlds_builders.converters.lerobot.layout import CAMERA_TYPES, COUNTER_KEYS, DATA_TABLE, STATE_KEY
from rlds_builders.converters.lerobot.meta_tables import write_meta_tables
from rlds_builders.converters.lerobot.modality import MODALITY, build_modality
from rlds_builders.converters.lerobot.splits import (
    SplitDataset,
    plan_split_datasets,
    remove_split_prefix,
    require_export_root,
)
from rlds_builders.converters.lerobot.task_planning import plan_tasks
from rlds_builders.converters.lerobot.task_tables import EXTRAS, find_lerobot_info
from rlds_builders.converters.lerobot.task_writer import LeRobotExportPlan, LeRobotTaskWriter
from rlds_builders.episodes import columns
from rlds_builders.episodes.headers import RECORDED, count_actions, has_episode_ids
from rlds_builders.episodes.schema import LAZY_CODEC, Field, select_by_prefix
from rlds_builders.episodes.video_writing import ENCODERS
from rlds_builders.errors import UsageError, add_error_context, format_count
from rlds_builders.formats.column_statistics import ColumnStatistics
from rlds_builders.formats.metadata_merge import to_plain_json
from rlds_builders.formats.patch import Patch
from rlds_builders.formats.provenance import LOSSY_VIDEO_KEY
from rlds_builders.formats.sink import TASK_BYTES, Sink, WriteTask, plan_write_tasks
from rlds_builders.formats.source import ScannedSource, Source
from rlds_builders.option_syntax import format_flag_name, format_flags
from rlds_builders.storage import typed_json
from rlds_builders.storage.paths import write_atomically
from rlds_builders.storage.text_encoding import encode_text_lossy

_STAGED_DATASET_NAME = "dataset"
_VIDEO_TASK_DECODED_BYTES = 16 * TASK_BYTES  # A few seconds of encoding, so that an interruption loses little work.


class LeRobotSink(Sink):
    """Each step with an action is a row. Source video is copied where possible, and other cameras are stored as images.

    With `video`, those other cameras are encoded as lossy video. `codec` is av1 or h264, and implies `video`. `version`
    is 3.0, or 2.1 for openpi and GR00T. By default, LeRobot data keeps its version.
    """

    _existing_export: ExistingExport | None = None  # The export that `append` rewrites.

    @classmethod
    def requires_source_files(cls, source: Source) -> bool:
        has_other_version = choose_version(source, None).codebase_version != get_metadata_version(source)
        return source.info.capabilities.has_video or has_other_version

    @classmethod
    def list_user_files(cls, target: Path) -> set[str]:
        require_export_root(target)
        return list_user_files(target)

    @classmethod
    def open_append_source(cls, target: Path) -> Source:
        return open_append_target(target)[0]

    @classmethod
    def create_append_sink(cls, target: Path, source: ScannedSource) -> Self:
        sink = cls(target, source)
        sink._existing_export = ExistingExport.from_directory(target)
        return sink

    def __init__(
        self,
        target: Path,
        source: ScannedSource,
        *,
        version: str | None = None,
        video: bool = False,
        codec: str | None = None,
    ) -> None:
        super().__init__(target, source)
        self._version = choose_version(source, version)
        if codec not in (None, *ENCODERS):
            raise UsageError(f"codec must be {' or '.join(ENCODERS)}; got {codec!r}.")
        self._codec, self._may_encode = codec, video or bool(codec)
        self.schema = source.schema.as_encoded().map_fields(_to_written_field)
        self._original_info = find_lerobot_info(source.info.metadata)
        self._extras = source.info.metadata.get(EXTRAS, {})
        self._source_columns = parse_arrow_fields(self._extras.get("data_schemas", ()))
        self._fps = get_frame_rate(source)
        with add_error_context(source.path):
            datasets = plan_split_datasets(source.info.splits, count_actions(source.index.headers))
        self._datasets = {dataset.name: dataset for dataset in datasets}
        self._order = np.concatenate([dataset.indices for dataset in datasets])

    def _list_other_datasets(self) -> list[SplitDataset]:
        """Return the split datasets that have rows and are stored in subdirectories of the target."""
        return [dataset for dataset in self._datasets.values() if dataset.prefix and dataset.row_count]

    def _initialize_layout(self, video_plans: dict[str, VideoPlan], camera_notes: list[str]) -> None:
        timestamp_field, version = self.schema.steps.get("timestamp"), self._version.layout_version
        keeps_timestamps = self._fps == self._original_info.get("fps") and bool(
            timestamp_field and timestamp_field.is_scalar_like and timestamp_field.is_float
        )
        # Version 3 is read only by LeRobot, whose policies require the standard keys.
        keeps_keys = version == "2.1" or str(self._original_info.get("codebase_version")).startswith("v3.")
        features = self._original_info.get("features", {})
        base_layout = layout.plan_layout(self.schema, features, self._source_columns, keeps_timestamps, keeps_keys)
        prefixes = [dataset.prefix for dataset in self._list_other_datasets()]
        self._layout = dataclasses.replace(
            base_layout, videos=list(video_plans), version=version, split_prefixes=prefixes
        )
        self._videos = video_plans
        self.notes = [*self._describe_layout(), *camera_notes]

    def _describe_layout(self) -> list[str]:
        """Return the summary's notes on where fields, final observations and splits are stored."""
        keys, notes = self._layout.keys, []
        if state_paths := self._layout.state or [
            path for path in keys if keys[path] == STATE_KEY and path != "observation/state"
        ]:
            notes.append(f"{STATE_KEY}: {', '.join(state_paths)}.")
        if select_by_prefix(keys, "action") and "action" not in keys:
            notes.append(
                "The action has several fields, but LeRobot's policies require one vector. Pass "
                f"{format_flags(profile='openx')} to concatenate them."
            )
        if other_paths := [path for path in self._layout.others if path not in (*COUNTER_KEYS, "subtask")]:
            notes.append(f"LeRobot cannot load {', '.join(other_paths)}: stored in {layout.OTHER_FIELDS_TABLE}.")
        if final_count := int((self.source.index.headers["final"] == RECORDED).sum()):
            notes.append(
                f"LeRobot has no row for a final observation: {final_count:,} stored in {layout.FINAL_STEPS_TABLE}."
            )
        original_features = self._original_info.get("features", {})
        video_paths = [path for path, key in keys.items() if original_features.get(key, {}).get("dtype") == "video"]
        if not self.source.info.capabilities.has_video and (
            paths := [path for path in video_paths if path not in self._videos]
        ):
            notes.append(
                f"{', '.join(paths)}: stored as images, because the source stores the original video as "
                f"images. {format_flags(images='video')} is smaller."
            )
        if empty_count := int((count_actions(self.source.index.headers) == 0).sum()):
            notes.append(f"LeRobot does not load {format_count(empty_count, 'episode')} without an action.")
        if other_datasets := self._list_other_datasets():
            root_split_name = next(dataset.name for dataset in self._datasets.values() if not dataset.prefix)
            locations = ", ".join(f"{dataset.name} in {dataset.prefix.rstrip('/')}" for dataset in other_datasets)
            notes.append(
                f"LeRobot loads only the split {root_split_name}. Each other split is a separate dataset: {locations}."
            )
        return notes

    def plan(self) -> list[WriteTask]:
        sizes, task_bytes = self.source.info.episodes.sizes, TASK_BYTES
        if self._videos:
            sizes = self.source.index.lengths * self.schema.as_decoded().step_bytes
            task_bytes = _VIDEO_TASK_DECODED_BYTES
        datasets = self._datasets.values()
        return [
            task for dataset in datasets for task in plan_write_tasks(dataset.indices, sizes, dataset.name, task_bytes)
        ]

    def begin(self, stage: Path) -> None:
        source, datasets = self.source, list(self._datasets.values())
        pa.array([])  # Import pandas once, instead of in each worker and again for the commit.
        existing_videos = self._existing_export.videos if self._existing_export else {}
        self._initialize_layout(*plan_cameras(source, self._codec, self._may_encode, existing_videos, self.execution))
        is_default_version_2 = self._version.is_default and not self._layout.file_layout.shares_files
        task_plan = plan_tasks(
            source, self._order, is_default_version_2 and source.info.provenance.intact, self.execution
        )
        if "" in task_plan.indices:
            self.notes.append(
                f"Steps without an instruction have an empty task. To set one, pass {format_flag_name('instruction')}."
            )
        episode_indices, row_offsets = np.zeros((2, len(source)), np.int64)
        for dataset in datasets:
            episode_indices[dataset.indices] = np.cumsum(dataset.row_counts > 0) - 1
            row_offsets[dataset.indices] = columns.compute_starts(dataset.row_counts)
        lazy_fields = {path: self.schema.steps[path].replace(codec=LAZY_CODEC) for path in self._videos}
        schema = dataclasses.replace(self.schema, steps=self.schema.steps | lazy_fields)
        feature_builder = LeRobotFeatureBuilder(
            source, self.schema, self._layout, self._videos, self._fps, self._version, self._original_info
        )
        self._export_plan = LeRobotExportPlan(
            schema,
            self._layout,
            self._videos,
            feature_builder.build_features(),
            self._fps,
            task_plan,
            source.index.headers,
            episode_indices,
            row_offsets,
            column_order=list(self._source_columns),
            episode_types=parse_arrow_fields(
                self._extras.get("episode_schemas", ()) if self._layout.file_layout.shares_files else ()
            ),
            episode_tasks=self._collect_episode_entries("tasks"),
            keeps_video_timestamps=is_default_version_2 and all(plan.is_copied for plan in self._videos.values()),
        )
        self._copied_directory = meta_files.find_copied_directory(source, datasets)
        self._extra_files, notes = meta_files.select_extra_files(source, datasets, bool(self._copied_directory))
        self.notes += notes
        self._modality = None
        if source.info.metadata.get(MODALITY) is not None:
            self._modality, notes = build_modality(source.info, self._layout.keys)
            self.notes += notes

    def _collect_episode_entries(self, name: str) -> dict[int, Any]:
        """Return the entry `name` of each episode that has it in the extras, by the episode's index in the source."""
        entries = {key: entry[name] for key, entry in self._extras.get("episodes", {}).items() if name in entry}
        episode_ids = read_episode_ids(self.source, self.execution) if entries and has_episode_ids(self.schema) else ()
        return {index: entries[episode_id] for index, episode_id in enumerate(episode_ids) if episode_id in entries}

    def write_part(self, part: WriteTask, stage: Path) -> dict[str, Any]:
        directory = stage / _STAGED_DATASET_NAME / self._datasets[part.split].prefix
        entries_file = self._get_entries_file(stage, part)
        with LeRobotTaskWriter(self._export_plan, directory, part.number, entries_file, self.threads) as writer:
            batches = self.source.read(part.indices, self._export_plan.schema, self.threads)
            patch = Patch.concatenate_patches(list(map(writer.write_batch, batches)))
        file_sizes = {file.relative_to(stage).as_posix(): file.stat().st_size for file in writer.files}
        task_result = {
            "patch": [patch.headers, patch.steps, patch.episode],
            "histograms": writer.histograms,
            "sizes": file_sizes,
        }
        task_result["checksums"] = {key: np.concatenate(checksums) for key, checksums in writer.checksums.items()}
        with write_atomically(self._get_result_file(stage, part)) as file:
            file.write(typed_json.dumps(task_result).encode())
        return task_result

    def recover_task_result(self, part: WriteTask, stage: Path) -> dict[str, Any] | None:
        with suppress(FileNotFoundError, ValueError):
            task_result: dict[str, Any] = typed_json.loads(self._get_result_file(stage, part).read_bytes())
            if all((stage / name).stat().st_size == size for name, size in task_result["sizes"].items()):
                return task_result
        return None

    def _get_entries_file(self, staging_directory: Path, task: WriteTask) -> Path:
        return staging_directory / f"episodes-{list(self._datasets).index(task.split)}-{task.number}.parquet"

    def _get_result_file(self, staging_directory: Path, task: WriteTask) -> Path:
        return staging_directory / f"part-{list(self._datasets).index(task.split)}-{task.number}.json"

    def commit(self, written: list[tuple[WriteTask, Any]], stage: Path) -> Path:
        directory, file_names = stage / _STAGED_DATASET_NAME, _list_task_files(written)
        discarded_indices = list(self._collect_episode_entries("is_discarded"))
        for dataset in self._datasets.values():
            if not dataset.row_count:
                continue
            info = self._build_info(dataset, discarded_indices)
            split_results = [(task, task_result) for task, task_result in written if task.split == dataset.name]
            file_names += [
                dataset.prefix + name for name in self._write_meta_files(dataset, info, split_results, stage)
            ]
        if self._existing_export:
            self._existing_export.prepare_files(directory)
        self._write_manifest(written, directory, [*file_names, EXPORT_MANIFEST_FILE])
        if self._existing_export:
            self._existing_export.restore_edits(directory)
        return directory

    def _write_meta_files(
        self,
        dataset: SplitDataset,
        info: dict[str, Any],
        task_results: list[tuple[WriteTask, Any]],
        staging_directory: Path,
    ) -> list[str]:
        """Write the `meta` files of the split `dataset`, and return their names relative to its directory."""
        directory = staging_directory / _STAGED_DATASET_NAME / dataset.prefix
        data_files = [
            staging_directory / _STAGED_DATASET_NAME / name
            for name in _list_task_files(task_results)
            if _is_data_file(name)
        ]
        entry_files = [
            file for task, _ in task_results if (file := self._get_entries_file(staging_directory, task)).exists()
        ]
        table_file_names = write_meta_tables(
            directory, self._layout.file_layout, self._export_plan.tasks, entry_files, self._extras
        )
        text_by_file_name = {
            INFO_FILE: json.dumps(json.loads(to_plain_json(info)), indent=4),  # Metadata may contain NumPy values.
            meta_files.STATS_FILE: to_plain_json(self._compute_statistics(dataset, task_results, data_files)),
        }
        if self._modality is not None:
            text_by_file_name[meta_files.MODALITY_FILE] = to_plain_json(self._modality)
        # Do not overwrite a card that the destination, such as a Hub repository, already has.
        if not dataset.prefix and (
            not (self.destination / CARD_FILE).exists() or CARD_FILE in list_exported_files(self.destination)
        ):
            text_by_file_name[CARD_FILE] = format_card(info, self.source.info.attribution)
        content_by_file_name = {name: encode_text_lossy(text) for name, text in text_by_file_name.items()}
        content_by_file_name |= {} if dataset.prefix else self._extra_files
        if self._can_keep_statistics():
            content_by_file_name |= meta_files.read_episode_statistics(
                dataset, self._copied_directory, self._export_plan.features
            )
        for name, content in content_by_file_name.items():
            with write_atomically(directory / name) as stream:
                stream.write(content)
        return list(dict.fromkeys([*table_file_names, *content_by_file_name]))

    def _build_info(self, dataset: SplitDataset, discarded_indices: list[int]) -> dict[str, Any]:
        entries: dict[str, Any] = {
            "codebase_version": self._version.codebase_version,
            "total_episodes": dataset.episode_count,
            "total_frames": dataset.row_count,
            "total_tasks": len(self._export_plan.tasks.tasks),
            "fps": self._fps,
            "splits": {dataset.name: f"0:{dataset.episode_count}"},
        }
        if discarded_indices or DISCARDED_KEY in self._original_info:
            entries[DISCARDED_KEY] = self._export_plan.episode_indices[
                dataset.indices[np.isin(dataset.indices, discarded_indices)]
            ].tolist()
        is_copy = self._version.is_source_version and self.source.info.provenance.intact
        return build_info(
            self._original_info, self._layout, entries | {"features": self._export_plan.features}, is_copy
        )

    def _can_keep_statistics(self) -> bool:
        """Return whether the version, frame rate and pixels equal the source's, so that its statistics remain valid."""
        has_same_rate = self._fps == self._original_info.get("fps", self._fps)
        return (
            self._version.is_source_version and has_same_rate and all(plan.is_copied for plan in self._videos.values())
        )

    def _compute_statistics(
        self, dataset: SplitDataset, task_results: list[tuple[WriteTask, Any]], data_files: list[Path]
    ) -> dict[str, Any]:
        """Return stats.json for `dataset`, reusing the source's statistics where they are still valid."""
        row_count, features = dataset.row_count, self._export_plan.features
        shapes = {key: self.schema.steps[path].resolve_shape(0) for path, key in self._layout.keys.items()}

        def compute_key_statistics(key: str) -> ColumnStatistics:
            if features[key]["dtype"] not in CAMERA_TYPES:
                return statistics.compute_parquet_statistics(
                    data_files, key, row_count, shapes.get(key, features[key]["shape"]) or (1,)
                )
            histograms = (
                task_result["histograms"][key] for _, task_result in task_results if key in task_result["histograms"]
            )
            return statistics.compute_histogram_statistics(reduce(statistics.merge_histograms, histograms), row_count)

        original_statistics = meta_files.find_original_statistics(self.source, dataset, self._copied_directory)
        if not (original_statistics and self._can_keep_statistics()):
            return {key: compute_key_statistics(key) for key in self._export_plan.list_statistics_keys()}
        has_new_timestamps = any("timestamp" in task_result["patch"][1] for _, task_result in task_results)
        return {
            key: compute_key_statistics(key) if key == "timestamp" and has_new_timestamps else key_statistics
            for key, key_statistics in original_statistics.items()
            if key in features
        }

    def _write_manifest(
        self, task_results: list[tuple[WriteTask, Any]], directory: Path, file_names: list[str]
    ) -> None:
        source, export_indices = self.source, np.argsort(self._order)
        field_locations = {
            "layout": vars(self._layout),
            "tasks": list(self._export_plan.tasks.tasks.values()),
            "task_indices": list(self._export_plan.tasks.tasks),
            "index_mappings": self._export_plan.tasks.mappings,
            "checksums": {
                key: np.concatenate([task_result["checksums"][key] for _, task_result in task_results])
                for key in task_results[0][1]["checksums"]
            },
            "data_file_sizes": {
                name.removeprefix(f"{_STAGED_DATASET_NAME}/"): size
                for _, task_result in task_results
                for name, size in task_result["sizes"].items()
                if _is_data_file(name.removeprefix(f"{_STAGED_DATASET_NAME}/"))
            },
            "firsts": export_indices[[task.indices[0] for task, _ in task_results]],
            "split_sizes": {dataset.prefix: len(dataset.indices) for dataset in self._datasets.values()},
            MODALITY: self._modality,
            "credits": source.info.attribution,
            "files": file_names,
            "info": (directory / INFO_FILE).read_bytes().decode(),
            "digest": self._layout.compute_digest(directory),
        }
        manifest = self.build_export_manifest(
            Patch.concatenate_patches([Patch(*task_result["patch"]) for _, task_result in task_results]),
            {},
            field_locations,
        )
        video_fields = {path: self.schema.steps[path].replace(codec=None) for path in self._videos}
        manifest.schema = dataclasses.replace(self.schema, steps=self.schema.steps | video_fields, fps=float(self._fps))
        manifest.splits = {name: np.sort(export_indices[indices]) for name, indices in source.info.splits.items()}
        manifest.chunks = {name: values[self._order] for name, values in manifest.chunks.items()}
        if lossy_codecs := {path: plan.codec for path, plan in self._videos.items() if not plan.is_copied}:
            manifest.provenance = source.info.provenance.replace(
                changes=[*source.info.provenance.changes, {LOSSY_VIDEO_KEY: lossy_codecs}]
            )
        with write_atomically(directory / EXPORT_MANIFEST_FILE) as file:
            file.write(manifest.dumps().encode())

    def list_smaller_options(self) -> list[str]:
        return list_smaller_options(self.schema, self._videos)

    def usage(self) -> list[str]:
        name, comment = (
            self.destination.name,
            "" if self._layout.file_layout.shares_files else "  # version 2 needs lerobot<0.4",
        )
        directories = [self.destination / dataset.prefix for dataset in self._list_other_datasets()]
        roots = {name: self.destination} | {f"{name}_{directory.name}": directory for directory in directories}
        calls = (f"LeRobotDataset({f'local/{name}'!r}, root={str(root)!r})" for name, root in roots.items())
        return [f"from lerobot.datasets.lerobot_dataset import LeRobotDataset; {call}{comment}" for call in calls]


def _to_written_field(field: Field) -> Field:
    """Return `field` without its codec if it is a float32 image, because only TFDS can decode floats from a PNG."""
    is_depth = field.dtype == "float32" and None not in field.shape
    return field.replace(codec=None) if is_depth else field


def _list_task_files(task_results: list[tuple[WriteTask, Any]]) -> list[str]:
    """Return the names, relative to the export, of the tables and videos in `task_results`."""
    return [
        name.removeprefix(f"{_STAGED_DATASET_NAME}/")
        for _, task_result in task_results
        for name in task_result["sizes"]
        if "/" in name
    ]


def _is_data_file(name: str) -> bool:
    return remove_split_prefix(name).startswith(f"{DATA_TABLE}/")
