"""`Source`, the interface for reading a format."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np

from rlds_builders.episodes import images
from rlds_builders.episodes.batch import EpisodeBatch, split_into_batches
from rlds_builders.episodes.headers import concatenate_headers, extract_headers, select_header_fields
from rlds_builders.episodes.index import EpisodeIndex
from rlds_builders.episodes.schema import Array, Schema
from rlds_builders.errors import DataError, StorageError
from rlds_builders.formats.diagnostics import Diagnostic
from rlds_builders.formats.source_info import SourceInfo


class Source(ABC):
    """A sequence of episodes with indices from 0. It is immutable once open, picklable and fork-safe.

    A subclass takes the path, followed by its options as keyword-only parameters. It passes a `SourceInfo` to this
    class and implements `read_batch`. If the schema is a guess, it also overrides `scan_partition` and
    `merge_scan_results`.
    """

    scan_cache: Self | None = None  # The result of `merge_scan_results`, so that a source is scanned only once.

    def __init__(self, info: SourceInfo) -> None:
        self.info = info

    def __len__(self) -> int:
        return len(self.info.episodes)

    @property
    def path(self) -> Path:
        return self.info.path

    @property
    def schema(self) -> Schema:
        return self.info.schema

    @abstractmethod
    def read_batch(self, indices: Array, schema: Schema, threads: int) -> EpisodeBatch:
        """Return the episodes at `indices`, a few megabytes in total, with at least the fields of `schema`.

        Images may be returned as stored, or in the codec that `schema` requests, encoded on `threads` threads. Raise
        `SchemaMismatchError` if these episodes do not match a guessed schema.
        """

    def read(
        self, indices: Array | Sequence[int] | None = None, schema: Schema | None = None, threads: int = 1
    ) -> Iterator[EpisodeBatch]:
        """Yield the episodes at `indices`, in that order. `schema` selects the fields and the codecs of images."""
        schema = schema or self.schema
        indices = np.arange(len(self)) if indices is None else np.asarray(indices, np.int64)
        for batch_indices in split_into_batches(indices, self.info.episodes.sizes):
            with require_unchanged_files(self, batch_indices):
                batch = self.read_batch(batch_indices, schema, threads)
            yield conform_batch(dataclasses.replace(batch, indices=batch_indices), self.schema, schema, threads)

    def scan_partition(self, indices: Array) -> Any:
        """Scan the episodes at `indices`, and return any picklable result. The default result is their headers."""
        batches = self.read(indices, select_header_fields(self.schema))
        return concatenate_headers(extract_headers(batch, self.schema) for batch in batches)

    def merge_scan_results(self, results: list[Any]) -> Self:
        """Return a copy with headers and a final schema, given the `results` of `scan_partition` in order."""
        return self.with_info(
            episodes=self.info.episodes.with_headers(concatenate_headers(results)), is_schema_guessed=False
        )

    def with_info(self, *notes: Diagnostic | str, **changes: Any) -> Self:
        """Return a shallow copy with `changes` to the attributes of `info`, and with `notes` added."""
        source = object.__new__(type(self))
        vars(source).update(vars(self), info=self.info.replace(**changes).add_notes(notes), scan_cache=None)
        return source

    def compute_cache_key(self) -> Any:
        """Return a key that changes when the episodes may have changed, or None if there are no backing files."""
        if self.info.snapshot is None or not self.path.exists():
            return None
        return [self.info.snapshot.compute_key(), len(self), self.info.provenance.to_tree()]

    def _list_files(self, indices: Array) -> Sequence[Path]:
        """Return the files of the snapshot that the episodes at `indices` depend on. By default, all of them."""
        return self.info.snapshot.files if self.info.snapshot else ()


class ScannedSource(Source):
    """A source with a final schema and known episode lengths and endings. `scan_source` creates one."""

    @property
    def index(self) -> EpisodeIndex:
        assert isinstance(self.info.episodes, EpisodeIndex)
        return self.info.episodes


@contextmanager
def require_unchanged_files(source: Source, indices: Array) -> Iterator[None]:
    """Raise `DatasetChangedError` on exit if a file of the episodes at `indices` changed, even after a read error."""
    if (snapshot := source.info.snapshot) is None:
        yield
        return
    try:
        yield
    except (DataError, StorageError, OSError, LookupError, ValueError):
        snapshot.require_same_versions(list(source._list_files(indices)), force=True)
        raise
    snapshot.require_same_versions(list(source._list_files(indices)))


def conform_batch(
    batch: EpisodeBatch, stored_schema: Schema, requested_schema: Schema, thread_count: int = 1
) -> EpisodeBatch:
    """Return `batch`, which has `stored_schema`, with only the fields and image codecs of `requested_schema`."""
    column_dicts = []
    for columns, stored_fields, fields in (
        (batch.steps, stored_schema.steps, requested_schema.steps),
        (batch.episode, stored_schema.episode, requested_schema.episode),
    ):
        selected_columns = {path: columns[path] for path in fields}
        for path, field in fields.items():
            if field.codec or field.image or stored_fields[path].codec:
                selected_columns[path] = images.transcode_column(
                    columns[path], stored_fields[path], field, thread_count
                )
        column_dicts.append(selected_columns)
    return EpisodeBatch(batch.lengths, column_dicts[0], column_dicts[1], batch.indices)
