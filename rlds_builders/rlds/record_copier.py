"""Copying of RLDS records to a new dataset without decoding them."""

from collections.abc import Iterator
from typing import Any, Protocol, runtime_checkable

import numpy as np

from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import EPISODE_FIELDS
from rlds_builders.episodes.schema import Array
from rlds_builders.errors import DataError, add_error_context
from rlds_builders.formats.source import Source
from rlds_builders.formats.source_info import SourceInfo
from rlds_builders.formats.transform import find_readers
from rlds_builders.rlds.encoder import encode_batch, encode_field_prefix
from rlds_builders.rlds.features import ExampleLayout
from rlds_builders.storage import varints


@runtime_checkable
class RecordReader(Protocol):
    """A source whose episodes are stored as `tf.train.Example` records in `layout`."""

    info: SourceInfo
    layout: ExampleLayout

    def get_stored_episode_indexes(self) -> Array | None:
        """Return each record's `episode_index` field, or None if the values are not known without reading records."""

    def read_records(self, indices: Array) -> list[Any]:
        """Return the records of the episodes at `indices`, verified but not decoded."""


def create_copier(source: Source, layout: ExampleLayout | None = None) -> "RecordCopier | None":
    """Return a copier if every episode of `source` is an unchanged record in one layout, and otherwise None.

    If `layout` is specified, the records must have that layout.
    """
    original_order = (
        source.info.episodes.original_order
    )  # `original_order` minimizes the number of runs, even after a shuffle.
    if source.info.headers is None or not (runs := find_readers(source, original_order, RecordReader)):
        return None
    readers = list(dict.fromkeys(reader for reader, _ in runs))
    layout = layout or readers[0].layout
    if any(reader.info.schema != source.schema or set(reader.layout.slots) != set(layout.slots) for reader in readers):
        return None
    indices_by_reader = {reader: reader_index for reader_index, reader in enumerate(readers)}
    locations = np.empty((2, len(source)), np.int64)
    locations[0, original_order] = np.repeat(
        [indices_by_reader[reader] for reader, _ in runs], [len(run_indices) for _, run_indices in runs]
    )
    locations[1, original_order] = np.concatenate([run_indices for _, run_indices in runs])
    return RecordCopier(source, layout, readers, *locations)


class RecordCopier:
    """Reads the records of `source`. Only an `episode_index` or `episode_id` that differs is encoded again.

    Episode `i` is record `record_indices[i]` of `readers[reader_indices[i]]`.
    """

    def __init__(
        self,
        source: Source,
        layout: ExampleLayout,
        readers: list[RecordReader],
        reader_indices: Array,
        record_indices: Array,
    ) -> None:
        self.layout, self._source, self._readers = layout, source, readers
        self._reader_indices, self._record_indices = reader_indices, record_indices

    def read_records(self, indices: Array) -> list[list[Any]]:
        """Return the record of each episode at `indices` as a list of buffers, which avoids a copy."""
        records: list[list[Any]] = [[]] * len(indices)
        reader_indices = self._reader_indices[indices]
        for reader_index in np.unique(reader_indices).tolist():
            reader, offsets = self._readers[reader_index], np.flatnonzero(reader_indices == reader_index)
            stored_records = reader.read_records(self._record_indices[indices[offsets]])
            changed_columns = self._find_changed_columns(reader, indices[offsets])
            with add_error_context(reader.info.path):
                for offset, record in zip(
                    offsets.tolist(), self._replace_values(stored_records, changed_columns), strict=True
                ):
                    records[offset] = record
        return records

    def _find_changed_columns(self, reader: RecordReader, indices: Array) -> dict[str, Array]:
        """Return the fields of the episodes at `indices` that may differ from those in the records of `reader`."""
        source, record_indices = self._source, self._record_indices[indices]
        column_pairs = {"episode_id": (source.info.episodes.ids, reader.info.episodes.ids)}
        changed_columns = {}
        if source.schema.episode.get("episode_index") == EPISODE_FIELDS["episode_index"]:
            assert source.info.headers is not None
            if (stored_column := reader.get_stored_episode_indexes()) is not None:
                column_pairs["episode_index"] = source.info.headers["index"], stored_column
            else:
                changed_columns = EpisodeBatch.join(
                    source.read(indices, source.schema.select_fields(episode=["episode_index"]))
                ).episode
        for path, (column, stored_column) in column_pairs.items():
            if column is not None and (
                stored_column is None or not np.array_equal(column[indices], stored_column[record_indices])
            ):
                changed_columns[path] = column[indices]
        return changed_columns

    def _replace_values(self, records: list[Any], columns: dict[str, Array]) -> Iterator[list[Any]]:
        """Yield each of `records` as buffers, with the episode fields in `columns` replaced."""
        if not columns:
            yield from ([record] for record in records)
            return
        layout = ExampleLayout([slot for slot in self.layout.slots if slot.key in columns], {})
        encoded_keys = tuple(encode_field_prefix(1, len(key)) + key.encode() for key in columns)
        encoded_records = encode_batch(EpisodeBatch(np.zeros(len(records), np.int64), {}, columns), layout)
        for record, ((_, *entries), _) in zip(records, encoded_records, strict=True):
            buffers = [*_remove_entries(memoryview(record), encoded_keys), *entries]
            yield [encode_field_prefix(1, sum(map(len, buffers))), *buffers]


def _remove_entries(example: memoryview, keys: tuple[bytes, ...]) -> list[Any]:
    """Return slices of `example` that cover all of its map entries except those that start with one of `keys`."""
    slices, max_key_length, key_lengths = [], max(map(len, keys)), {key[1] for key in keys}
    try:
        features_end = 0
        while features_end < len(example):
            slice_start, features_end = varints.find_content_range(example, features_end)
            offset = slice_start
            while offset < features_end:
                entry_start, (content_start, offset) = offset, varints.find_content_range(example, offset)
                if example[content_start + 1] in key_lengths and bytes(
                    example[content_start : content_start + max_key_length]
                ).startswith(keys):
                    slices.append(example[slice_start:entry_start])
                    slice_start = offset
            slices.append(example[slice_start:features_end])
    except IndexError:
        raise DataError(
            f"the record is not a valid tf.train.Example: a field extends beyond the record's {len(example):,} "
            "bytes. Write the source dataset again."
        ) from None
    return slices
