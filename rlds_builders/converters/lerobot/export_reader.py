"""Restoring the original dataset from a LeRobot export."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rlds_builders.converters.lerobot import EXPORT_MANIFEST_FILE, INFO_FILE, arrow_columns
from rlds_builders.converters.lerobot.arrow_types import decode_column
from rlds_builders.converters.lerobot.layout import (
    DATA_TABLE,
    FINAL_STEPS_TABLE,
    OTHER_FIELDS_TABLE,
    LeRobotLayout,
    compute_table_mask,
)
from rlds_builders.converters.lerobot.meta_files import apply_edited_files
from rlds_builders.converters.lerobot.metadata_reader import read_meta_directory, read_task_rows
from rlds_builders.converters.lerobot.row_edits import RowEditApplier, get_source_indices, get_written_tasks
from rlds_builders.converters.lerobot.table_files import TableFiles, list_split_prefixes, list_table_files
from rlds_builders.converters.lerobot.task_tables import TASKS, add_texts, find_task_tables, remap_indices
from rlds_builders.converters.lerobot.video_alignment import VideoCamera, supports_fast_random_access
from rlds_builders.episodes import columns, images
from rlds_builders.episodes.batch import EpisodeBatch, group_by_partition
from rlds_builders.episodes.headers import count_actions, create_standard_batch
from rlds_builders.episodes.schema import LAZY_CODEC, Array, Field, Schema
from rlds_builders.errors import DataError, add_error_context, create_read_error, reraise_storage_error
from rlds_builders.formats.export_manifest import ExportManifest
from rlds_builders.formats.patch import NativeFields
from rlds_builders.formats.restored_source import ExportContents, ExportReader, describe_export
from rlds_builders.formats.source import Source
from rlds_builders.formats.source_info import SourceCapabilities
from rlds_builders.option_syntax import format_options
from rlds_builders.storage.file_versions import FileSnapshot


def _format_restore_advice() -> str:
    return f"If the file was edited, pass {format_options({'restore': False})} to read it as plain LeRobot data."


class LeRobotExportReader(ExportReader):
    """Restores an export and its edited rows. An export with an edit that no field can store is not restored."""

    def read_manifest(self) -> bytes | None:
        return (self.path / EXPORT_MANIFEST_FILE).read_bytes() if (self.path / EXPORT_MANIFEST_FILE).exists() else None

    def open_contents(self, manifest: ExportManifest) -> ExportContents | None:
        layout = LeRobotLayout(**manifest.field_locations["layout"])
        with add_error_context(self.path):
            try:
                if not self._has_matching_digest(layout, manifest):
                    return None
            except FileNotFoundError:
                return None
            tables = list_table_files(layout, manifest)
            if not RowEditApplier(self.path, layout, manifest).apply_edits(tables[DATA_TABLE]):
                return None
            apply_edited_files(self.path, layout, manifest)
            source = LeRobotExportSource(self.path, layout, manifest, tables)
        # `LeRobotSink` stores no patches for table values.
        return ExportContents(source, NativeFields({}, {}), layout.videos)

    def _has_matching_digest(self, layout: LeRobotLayout, manifest: ExportManifest) -> bool:
        return bool(layout.compute_digest(self.path) == manifest.field_locations["digest"])


class LeRobotExportSource(Source):
    """Reads the values that are stored in the tables and videos of an export."""

    def __init__(
        self, path: Path, layout: LeRobotLayout, manifest: ExportManifest, tables: dict[str, TableFiles]
    ) -> None:
        self._layout, self._headers, self._metadata = layout, manifest.patch.headers, manifest.metadata
        self._tasks, self._source_indices = get_written_tasks(manifest), get_source_indices(manifest)
        self._typed_keys = set(layout.get_arrow_fields())
        action_row_counts = count_actions(self._headers)
        row_counts_by_table = {
            DATA_TABLE: action_row_counts,
            FINAL_STEPS_TABLE: self._headers["length"] - action_row_counts,
            OTHER_FIELDS_TABLE: self._headers["length"],
        }
        self._bounds = {table: columns.compute_bounds(row_counts) for table, row_counts in row_counts_by_table.items()}
        self._tables = tables
        self._table_file_names = {name for name in manifest.field_locations["files"] if name.endswith(".parquet")}
        prefixes = [prefix for prefix in list_split_prefixes(manifest) if prefix in ("", *layout.split_prefixes)]
        metadata_by_prefix = {
            prefix: read_meta_directory(path / prefix if prefix else path) for prefix in prefixes if layout.videos
        }
        self._meta = metadata_by_prefix.get("")
        spans = [entry.videos for split_metadata in metadata_by_prefix.values() for entry in split_metadata.entries]
        self._spans = dict(zip(np.flatnonzero(action_row_counts).tolist(), spans, strict=False))  # By episode index.
        self._cameras: dict[str, VideoCamera] = {}
        table_paths = [path / name for name in (INFO_FILE, EXPORT_MANIFEST_FILE, *sorted(self._table_file_names))]
        video_files = dict.fromkeys(span.file for episode_spans in spans for span in episode_spans.values())
        info = describe_export(
            path,
            manifest,
            attribution=manifest.field_locations["credits"],
            capabilities=SourceCapabilities(has_video=bool(layout.videos)),
            snapshot=FileSnapshot([*table_paths, *video_files]),
        )
        super().__init__(info)

    def with_native_values(self) -> Self:
        """Return a copy that resolves annotation indices through the task table file, as GR00T does.

        By default, they are resolved through the export manifest.
        """
        table, mappings = find_task_tables(self._metadata, self.schema).get(TASKS), dict(self._source_indices)
        if table:
            rows = read_task_rows(self.path, not self._layout.file_layout.shares_files)
            written_texts, index_by_text = (
                {row["task_index"]: row["task"] for row in rows},
                add_texts(dict(table.texts), ()),
            )
            for path in table.paths:
                stored_mapping = mappings.get(path, {})
                # -1 marks an index that has no text in the export, or whose text is not in the original table.
                mappings[path] = {
                    index: stored_mapping.get(index, index)
                    if table.texts.get(stored_mapping.get(index, index)) == written_texts.get(index)
                    else index_by_text.get(written_texts.get(index, ""), -1)
                    for index in written_texts.keys() | table.texts.keys()
                }
        source = self.with_info()
        source._source_indices = mappings
        return source

    def count_listed_episodes(self) -> int:
        return len(self)

    def _list_files(self, indices: Array) -> list[Path]:
        table_file_names = {
            files.names[file_index]
            for files in self._tables.values()
            for file_index in np.unique(np.searchsorted(files.first_episodes, indices, side="right") - 1).tolist()
        }
        video_files = {span.file for index in indices.tolist() for span in self._spans.get(index, {}).values()}
        return [
            *(self.path / name for name in (EXPORT_MANIFEST_FILE, *sorted(table_file_names & self._table_file_names))),
            *video_files,
        ]

    def list_addressable_cameras(self) -> Collection[str]:
        spans = next(iter(self._spans.values()), None)
        return [
            path
            for path in self._layout.videos
            if spans and supports_fast_random_access(spans[self._layout.keys[path]])
        ]

    def read_batch(self, indices: Array, schema: Schema, threads: int) -> EpisodeBatch:
        headers, task_path = self._headers[indices], self._layout.task
        batch = create_standard_batch(headers)
        video_fields = {path: schema.steps[path] for path in self._layout.videos if path in schema.steps}
        schema = Schema(schema.steps | {path: field.replace(codec=LAZY_CODEC) for path, field in video_fields.items()})
        step_columns = {path: self._read_video_column(path, indices, schema.steps[path]) for path in video_fields}
        for table, keys in self._layout.get_table_keys().items():
            fields = {key: (path, schema.steps[path]) for path, key in keys.items() if path in schema.steps}
            if table == DATA_TABLE and task_path in schema.steps:
                fields["task_index"] = task_path, Field("int64")
            row_indices, row_offset = np.flatnonzero(compute_table_mask(table, headers)), 0
            for row_count, group_columns in self._iter_row_groups(table, indices, fields) if fields else ():
                for path, column in group_columns.items():
                    if path not in step_columns:
                        step_columns[path] = columns.create_zeros(schema.steps[path], int(batch.lengths.sum()))
                    step_columns[path][row_indices[row_offset : row_offset + row_count]] = column
                row_offset += row_count
        batch.steps |= step_columns | {
            video_path: images.transcode_column(
                step_columns[video_path], schema.steps[video_path], requested_field, threads
            )
            for video_path, requested_field in video_fields.items()
        }
        return batch

    def _read_video_column(self, path: str, indices: Array, field: Field) -> Array:
        """Return the lazy frames of camera `path` for the episodes at `indices`.

        Steps without a row get black frames.
        """
        assert self._meta
        key = self._layout.keys[path]
        headers = self._headers[indices]
        episode_columns = [columns.create_zeros(field, 0)]
        feature = self._meta.info["features"][key]
        for index, timestamps in zip(indices.tolist(), self._read_row_timestamps(indices), strict=True):
            if len(timestamps):
                span, error_context = self._spans[index][key], f"episode {index}, field {path}"
                if key not in self._cameras:
                    self._cameras[key] = VideoCamera.from_video_file(span.file, key, self._meta.info)
                episode_columns.append(
                    self._cameras[key].read_exported_column(span, timestamps, feature, self, index, error_context)
                )
        return columns.scatter_rows(np.concatenate(episode_columns), compute_table_mask(DATA_TABLE, headers), field)

    def _read_row_timestamps(self, indices: Array) -> list[Array]:
        """Return the stored `timestamp` column of each episode in `indices`.

        The values are NaN if `_layout` guarantees regular timestamps.
        """
        row_counts = count_actions(self._headers[indices])
        timestamps = np.full(row_counts.sum(), np.nan)
        may_be_irregular = (
            self._layout.keys.get("timestamp") == "timestamp" and not self._layout.file_layout.shares_files
        )
        if may_be_irregular and len(timestamps):
            row_groups = self._iter_row_groups(
                DATA_TABLE, indices, {"timestamp": ("timestamp", self.schema.steps["timestamp"])}
            )
            timestamps = np.concatenate([group_columns["timestamp"].ravel() for _, group_columns in row_groups])
        return np.split(timestamps, np.cumsum(row_counts)[:-1])[: len(row_counts)]

    def _iter_row_groups(
        self, table: str, indices: Array, fields: dict[str, tuple[str, Field]]
    ) -> Iterator[tuple[int, dict[str, Array]]]:
        """Yield the row count and the columns of `fields` for each row group of `table` with episodes in `indices`."""
        bounds = self._bounds[table]
        file_bounds = bounds[[*self._tables[table].first_episodes, len(self)]]
        requested_rows = columns.concatenate_ranges(bounds[indices], bounds[indices + 1] - bounds[indices])
        for file_index, rows in group_by_partition(requested_rows, file_bounds):
            file_path = self.path / self._tables[table].names[file_index]
            expected_count = file_bounds[file_index + 1] - file_bounds[file_index]
            try:
                with file_path.open("rb") as stream:
                    file = pq.ParquetFile(stream, pre_buffer=False)
                    if (row_count := file.metadata.num_rows) != expected_count:
                        raise DataError(
                            f"{file_path}: expected {expected_count} rows, found {row_count}. "
                            f"{_format_restore_advice()}"
                        )
                    group_sizes = [
                        file.metadata.row_group(group_index).num_rows for group_index in range(file.num_row_groups)
                    ]
                    for group_index, group_rows in group_by_partition(rows, np.cumsum([0, *group_sizes])):
                        # Arrow's thread pool does not work in a forked worker.
                        group_table = file.read_row_group(group_index, list(fields), use_threads=False).take(group_rows)
                        yield (
                            len(group_rows),
                            {
                                path: self._decode_column(table, key, path, field, group_table[key])
                                for key, (path, field) in fields.items()
                            },
                        )
            except (OSError, pa.ArrowException, LookupError, ValueError) as error:
                reraise_storage_error(error)
                raise create_read_error(
                    file_path, f"cannot read the exported rows ({error}). {_format_restore_advice()}"
                ) from None

    def _decode_column(self, table: str, key: str, path: str, field: Field, chunks: Any) -> Array:
        if table == DATA_TABLE and key in self._typed_keys and not arrow_columns.is_tensor(field):
            return decode_column(chunks.combine_chunks(), field)
        column = arrow_columns.decode_arrow_column(path, field, chunks.combine_chunks())
        if chunks.null_count or (column.dtype != field.row_dtype and not field.is_ragged):
            raise ValueError(
                f"{path} has dtype {column.dtype} and {chunks.null_count} nulls; expected {field} in every row"
            )
        if path == self._layout.task:
            task_indices, inverse = np.unique(column, return_inverse=True)
            return columns.to_object_array(map(self._tasks.__getitem__, task_indices.tolist()))[inverse]
        mapping = self._source_indices.get(path) if table == DATA_TABLE else None
        return remap_indices(column, mapping) if mapping else column
