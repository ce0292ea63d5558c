"""Writing one Parquet file with one row per step."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rlds_builders.converters import arrow_cells
from rlds_builders.converters.table import arrow_columns
from rlds_builders.converters.table.layout import RowLabels, TableLayout
from rlds_builders.episodes import arrow, columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.schema import TEXT, Array, Field
from rlds_builders.errors import DataError
from rlds_builders.formats.export_manifest import MANIFEST_KEY
from rlds_builders.formats.patch import Patch
from rlds_builders.formats.sink import Sink, WriteTask
from rlds_builders.formats.source import ScannedSource

_STAGED_FILE_NAME = "steps.parquet"
_ROW_GROUP_BYTES = 16 << 20
_MAX_REPEATED_BYTES = 256
_MAX_MANIFEST_BYTES = 64 << 20  # Arrow's readers reject a footer that contains a string of 100 MB.


class TableSink(Sink):
    """Stages each write task as an Arrow stream until `commit`, because the Parquet schema includes the export
    manifest.
    """

    def __init__(self, target: Path, source: ScannedSource) -> None:
        super().__init__(target, source)
        self.schema = source.schema.as_encoded()
        self._layout = TableLayout.from_schema(self.schema)
        self._labels = RowLabels(source.index.headers, source.info.splits)

    def write_part(self, part: WriteTask, stage: Path) -> Patch:
        patches, stream = [], None
        with _get_stream_path(part, stage).open("wb") as file:
            for batch in self.read(part):
                for record_batch in self._iter_record_batches(batch):
                    stream = stream or pa.ipc.new_stream(file, record_batch.schema)
                    stream.write_batch(record_batch)
                patches.append(self._compute_patch(batch))
            if stream:
                stream.close()
        return Patch.concatenate_patches(patches)

    def _iter_record_batches(self, batch: EpisodeBatch) -> Iterator[Any]:
        first_row, row_count = self._labels.bounds[batch.indices[0]], int(batch.lengths.sum())
        group_row_count = max(1, _ROW_GROUP_BYTES // max(1, self.schema.step_bytes))
        split_names = arrow_cells.to_strings(Field(TEXT), columns.to_object_array(self._labels.split_names))
        for start in range(0, row_count, group_row_count):
            stop = min(start + group_row_count, row_count)
            episode_numbers, step_numbers, split_numbers = self._labels.compute_labels(
                first_row + np.arange(start, stop)
            )
            arrays = [
                arrow.from_numpy(episode_numbers),
                arrow.from_numpy(step_numbers),
                pa.DictionaryArray.from_arrays(split_numbers, split_names),
            ]
            arrays += [
                arrow_columns.to_cells(field, batch.steps[path][start:stop])
                for path, field in self.schema.steps.items()
            ]
            episode_offsets = episode_numbers - batch.indices[0]
            arrays += [
                _broadcast_episode_field(field, batch.episode[path], episode_offsets, step_numbers)
                for path, field in self.schema.episode.items()
            ]
            yield pa.RecordBatch.from_arrays(arrays, self._layout.column_names)

    def _compute_patch(self, batch: EpisodeBatch) -> Patch:
        """Return the values of `batch` that a table cannot store: invalid Unicode, and fields of empty episodes."""
        has_rows = batch.lengths > 0
        stored_batch = EpisodeBatch(
            batch.lengths,
            {path: _simulate_round_trip(field, batch.steps[path]) for path, field in self.schema.steps.items()},
            {},
        )
        for path, field in self.schema.episode.items():
            stored_batch.episode[path] = columns.scatter_rows(
                _simulate_round_trip(field, batch.episode[path])[has_rows], has_rows, field
            )
        return Patch.from_difference(batch, self.source.index.headers[batch.indices], stored_batch, self.schema)

    def commit(self, written: list[tuple[WriteTask, Any]], stage: Path) -> Path:
        manifest_text = self.build_export_manifest(
            Patch.concatenate_patches([patch for _, patch in written]), {}, vars(self._layout)
        ).dumps()
        if len(manifest_text) > _MAX_MANIFEST_BYTES:
            raise DataError(
                f"The export manifest has {len(manifest_text):,} bytes; a Parquet table can store at most "
                f"{_MAX_MANIFEST_BYTES >> 20} MiB of metadata. Use another output format."
            )
        record_batches = (
            record_batch for task, _ in written for record_batch in _consume_stream(_get_stream_path(task, stage))
        )
        if (record_batch := next(record_batches, None)) is None:
            raise DataError(
                f"{self.source.path}: the dataset has no steps; expected at least one row to write. Select "
                "episodes that have steps."
            )
        # Use dictionary encoding only for text, because it would merge equal floats that have different bit patterns.
        text_columns = [
            arrow_field.name
            for arrow_field in record_batch.schema
            if pa.types.is_dictionary(arrow_field.type) or pa.types.is_string(arrow_field.type)
        ]
        scalar_columns = [
            arrow_field.name for arrow_field in record_batch.schema if pa.types.is_primitive(arrow_field.type)
        ]
        schema = record_batch.schema.with_metadata({MANIFEST_KEY: manifest_text})
        with (
            (stage / _STAGED_FILE_NAME).open("wb") as file,
            pq.ParquetWriter(file, schema, use_dictionary=text_columns, write_statistics=scalar_columns) as writer,
        ):
            while record_batch is not None:
                writer.write_batch(record_batch)
                record_batch = next(record_batches, None)
        return stage / _STAGED_FILE_NAME

    def usage(self) -> list[str]:
        return [f"import pandas; pandas.read_parquet({str(self.destination)!r})"]


def _broadcast_episode_field(field: Field, column: Array, episode_offsets: Array, step_numbers: Array) -> Any:
    """Return the episode field `column` repeated on each row, or only on each episode's first row if it is large."""
    if arrow_cells.is_text(field):
        return arrow_columns.to_cells(field, column).dictionary_encode().take(episode_offsets)
    if field.is_dense and field.row_bytes <= _MAX_REPEATED_BYTES:
        return arrow_columns.to_cells(field, column).take(episode_offsets)
    return arrow_columns.to_cells(field, column, nullable=True).take(pa.array(episode_offsets, mask=step_numbers > 0))


def _simulate_round_trip(field: Field, column: Array) -> Array:
    return (
        arrow_columns.from_cells(field, arrow_columns.to_cells(field, column))
        if field.dtype == TEXT and len(column)
        else column
    )


def _get_stream_path(task: WriteTask, staging_directory: Path) -> Path:
    return staging_directory / f"{task.number}.arrows"


def _consume_stream(path: Path) -> Iterator[Any]:
    """Yield the record batches in `path` and then delete it, so that the data is never on disk twice."""
    if path.stat().st_size:
        with path.open("rb") as file:
            yield from pa.ipc.open_stream(file)
    path.unlink()
