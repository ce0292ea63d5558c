"""Restoring the original dataset from a Parquet table export."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from rlds_builders.converters import arrow_cells
from rlds_builders.converters.arrays.containers import is_parquet
from rlds_builders.converters.parquet_files import open_parquet, read_footer
from rlds_builders.converters.table import arrow_columns
from rlds_builders.converters.table.edited_endings import apply_edited_endings
from rlds_builders.converters.table.layout import RowLabels, TableLayout
from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch, group_by_partition
from rlds_builders.episodes.schema import Array, Field, Schema
from rlds_builders.errors import DataError, add_error_context, translate_parse_errors
from rlds_builders.formats.export_manifest import MANIFEST_KEY, ExportManifest
from rlds_builders.formats.restored_source import ExportContents, ExportReader, describe_export
from rlds_builders.formats.source import Source
from rlds_builders.formats.source_info import SourceInfo
from rlds_builders.storage.file_versions import FileSnapshot


@contextmanager
def _open_table(path: Path, footer: Any = None) -> Iterator[Any]:
    with open_parquet(path, footer) as file, add_error_context(path), translate_parse_errors(pa.ArrowException):
        yield file


class TableExportReader(ExportReader):
    def read_manifest(self) -> bytes | None:
        if not is_parquet(self.path):
            return None
        self._snapshot = FileSnapshot([self.path])
        self._footer = read_footer(self.path)
        return (self._footer.metadata or {}).get(MANIFEST_KEY.encode())

    def open_contents(self, manifest: ExportManifest) -> ExportContents | None:
        layout, labels = TableLayout(**manifest.field_locations), RowLabels(manifest.patch.headers, manifest.splits)
        row_counts = [self._footer.row_group(group).num_rows for group in range(self._footer.num_row_groups)]
        group_bounds = np.cumsum([0, *row_counts])
        with _open_table(self.path, self._footer) as file:
            if not _has_exported_rows(file, group_bounds, layout, labels):
                return None
            apply_edited_endings(file, layout.episode, manifest)
        info = describe_export(self.path, manifest, snapshot=self._snapshot)
        source = _TableExportSource(info, self._footer, group_bounds, layout, labels.bounds)
        return ExportContents(source, layout.get_native_fields())


def _has_exported_rows(file: Any, group_bounds: Array, layout: TableLayout, labels: RowLabels) -> bool:
    """Return whether the columns of `file` match `layout`, and its row labels match `labels`.

    Arrow preserves the schema metadata through a filter or a sort, so the export manifest in it may be stale.
    """
    if file.schema_arrow.names != layout.column_names or group_bounds[-1] != labels.bounds[-1]:
        return False
    split_names = arrow_cells.sanitize_texts(columns.to_object_array(labels.split_names))
    for group_index in range(file.num_row_groups):
        episode_numbers, step_numbers, split_numbers = labels.compute_labels(
            np.arange(*group_bounds[group_index : group_index + 2])
        )
        actual_labels = (
            column.to_numpy() for column in file.read_row_group(group_index, layout.labels, use_threads=False).columns
        )
        if not all(map(np.array_equal, actual_labels, (episode_numbers, step_numbers, split_names[split_numbers]))):
            return False
    return True


class _TableExportSource(Source):
    """Reads the table's current values, including edits. Episode fields are read from each episode's first row."""

    def __init__(
        self, info: SourceInfo, footer: Any, group_bounds: Array, layout: TableLayout, episode_bounds: Array
    ) -> None:
        self._footer = footer
        self._group_bounds = group_bounds
        self._layout = layout
        self._episode_bounds = episode_bounds
        super().__init__(info)

    def read_batch(self, indices: Array, schema: Schema, threads: int) -> EpisodeBatch:
        starts = self._episode_bounds[indices]
        lengths = self._episode_bounds[indices + 1] - starts
        with _open_table(self.path, self._footer) as file:
            steps = self._read_columns(
                file, columns.concatenate_ranges(starts, lengths), self._layout.steps, schema.steps
            )
            episode_columns = self._read_columns(file, starts[lengths > 0], self._layout.episode, schema.episode)
        return EpisodeBatch(
            lengths,
            steps,
            {
                path: columns.scatter_rows(episode_columns[path], lengths > 0, field)
                for path, field in schema.episode.items()
            },
        )

    def _read_columns(
        self, file: Any, rows: Array, column_names: dict[str, str], fields: dict[str, Field]
    ) -> dict[str, Array]:
        """Return the columns of `fields` at the indices `rows`. `column_names` maps field paths to column names."""
        column_slices = {path: [columns.create_zeros(field, 0)] for path, field in fields.items()}
        for group_index, group_rows in group_by_partition(rows, self._group_bounds) if fields else ():
            table = file.read_row_group(group_index, [column_names[path] for path in fields], use_threads=False).take(
                group_rows
            )
            for path, field in fields.items():
                with add_error_context(f"column {column_names[path]}"):
                    if null_count := table[column_names[path]].null_count:
                        raise DataError(
                            f"expected a value in every row, found {null_count} null values. Fill in the null "
                            "cells, or export the table again."
                        )
                    column_slices[path].append(
                        arrow_columns.from_cells(field, table[column_names[path]].combine_chunks())
                    )
                    columns.validate_column(column_slices[path][-1], field, len(group_rows))
        return {path: np.concatenate(slices) for path, slices in column_slices.items()}
