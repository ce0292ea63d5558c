"""The RLDS source. It reads this package's and third-party datasets without TensorFlow or TFDS."""

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from rlds_builders.building.execution import DEFAULT_EXECUTION, SERIAL_EXECUTION, Execution
from rlds_builders.building.source_factory import open_files
from rlds_builders.building.source_scan import complete_info
from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch, group_by_partition
from rlds_builders.episodes.chunk_assignment import join_partial_parents, mark_chunks
from rlds_builders.episodes.headers import concatenate_headers, has_ending_fields, has_episode_ids, infer_padding
from rlds_builders.episodes.index import EpisodeListing, list_episodes
from rlds_builders.episodes.schema import LAZY_CODEC, Array, Schema
from rlds_builders.errors import DataError, add_error_context
from rlds_builders.formats import chunk_recovery
from rlds_builders.formats.diagnostics import Diagnostics
from rlds_builders.formats.key_options import KeyOption, to_pattern_list
from rlds_builders.formats.provenance import FORMAT_VERSION, Provenance
from rlds_builders.formats.source import Source, require_unchanged_files
from rlds_builders.formats.source_info import SourceCapabilities, SourceInfo
from rlds_builders.formats.source_reading import wrap_lazy_read
from rlds_builders.rlds import chunk_table, dataset_paths, metadata_files, revision_history, shard_list
from rlds_builders.rlds.decoder import decode_batch
from rlds_builders.rlds.encoder import encode_batch
from rlds_builders.rlds.feature_parser import parse_features, with_labels
from rlds_builders.rlds.frame_index import ShardFrameReader
from rlds_builders.rlds.frame_index_cache import FrameIndexCache
from rlds_builders.rlds.schema_narrowing import narrow_batch
from rlds_builders.rlds.shards import Shard, submit_shard_calls
from rlds_builders.storage import typed_json
from rlds_builders.storage.file_versions import DatasetChangedError, compute_file_key
from rlds_builders.storage.paths import get_cache_path, is_local, supports_concurrent_requests
from rlds_builders.threads import map_in_threads

T = TypeVar("T")

_MIN_PARTIAL_READ_BYTES = 64 << 10  # Below this size, reading an entire record is faster than reading selected fields.
_REMOTE_SCAN_THREAD_COUNT = 8  # The number of remote shards that are scanned concurrently.


def open_rlds(
    path: Path,
    *,
    last_step: str | None = None,
    ignore: KeyOption = None,
    skip_bad: bool = False,
    execution: Execution = DEFAULT_EXECUTION,
) -> Source:
    """Open the RLDS dataset at `path`.

    A dataset that this package wrote may be shuffled, which only its episode headers show. So any of its shards that
    has no index is scanned immediately.
    """
    source = _open_consistent_revision(dataset_paths.resolve_source_directory(path), last_step, skip_bad, ignore)
    return complete_info(source, execution) if source.has_manifest else source


def _open_consistent_revision(
    directory: Path, last_step: str | None, skip_bad: bool, ignore: KeyOption
) -> "RldsSource":
    """Open `directory`, and retry if it is rewritten concurrently, which would mix the files of two revisions."""
    while True:
        revision = revision_history.read_revision(directory)
        try:
            source = RldsSource(directory, last_step, skip_bad, ignore)
        except (DataError, OSError):
            if revision_history.read_revision(directory) == revision:
                raise
        else:
            if revision_history.read_revision(directory) == revision:
                return source


class RldsSource(Source):
    """An RLDS dataset. Episodes are ordered by split, as in `dataset_info.json`, and then by shard.

    If the dataset is widened while it is open, the same episodes are read from the rewritten shards, and narrowed to
    the schema that was opened.
    """

    def __init__(
        self, path: Path, last_step: str | None = None, skip_bad: bool = False, ignore: KeyOption = None
    ) -> None:
        directory = dataset_paths.resolve_source_directory(path)
        self._revision = revision_history.read_revision(directory)
        self._successor: RldsSource | None = None  # The latest widening, once there is one.
        self._last_step, self._ignore = last_step, to_pattern_list(ignore)
        self._get_cached_index_path = partial(_compute_cached_index_path, self._ignore)
        self.dataset_info: dict[str, Any] = typed_json.read_json(directory / dataset_paths.INFO_FILE)
        features = typed_json.read_json(directory / dataset_paths.FEATURES_FILE)
        with add_error_context(directory / dataset_paths.FEATURES_FILE):
            self.layout = with_labels(parse_features(features, self._ignore), directory)
        index_names = dataset_paths.list_index_names(directory)
        self.has_manifest = (directory / dataset_paths.MANIFEST_FILE).exists()
        self.format_version = FORMAT_VERSION  # The dataset manifest's version, if there is a manifest.
        try:
            schema, provenance, metadata = self._read_manifest(directory)
            with add_error_context(directory / dataset_paths.INFO_FILE):
                entries = self.dataset_info.get("splits", [])
                shards_by_split = {entry["name"]: self._list_shards(directory, entry, index_names) for entry in entries}
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise DataError(
                f"{directory}: the dataset's JSON files are inconsistent or malformed ({type(error).__name__}: "
                f"{error}). Copy or download {dataset_paths.INFO_FILE}, {dataset_paths.FEATURES_FILE} and any "
                f"{dataset_paths.MANIFEST_FILE} again, from the same dataset."
            ) from None
        if self.has_manifest:
            self.layout = self.layout.with_schema(schema)
        self._frame_index_cache = FrameIndexCache(self.layout, self._get_cached_index_path)
        listed_shards = list(chain.from_iterable(shards_by_split.values()))
        files = [
            directory / dataset_paths.FEATURES_FILE,
            directory / dataset_paths.INFO_FILE,
            *(shard.path for shard in listed_shards),
        ]
        snapshot = revision_history.LineageSnapshot(files, directory, self._revision)
        self._all_shards, skip_reasons = open_files(
            submit_shard_calls(Shard.load_sizes, listed_shards), operator.call, skip_bad
        )
        shards_by_path = {shard.path: shard for shard in self._all_shards}
        self.shards = {
            name: [shards_by_path[shard.path] for shard in shards if shard.path in shards_by_path]
            for name, shards in shards_by_split.items()
        }
        self._shard_starts = np.cumsum([0, *(shard.record_count for shard in self._all_shards)])
        provenance = provenance.replace(intact=provenance.intact and not skip_reasons)
        if self._ignore:
            changes = [*provenance.changes, {"ignore": self._ignore}]
            provenance = provenance.replace(layouts={}, intact=False, changes=changes)
        is_last_step_unused = last_step and has_ending_fields(schema)
        notes = ["last_step is not used: these episodes declare how they end."] if is_last_step_unused else []
        split_ends = np.cumsum(
            [sum(shard.record_count for shard in shards) for shards in self.shards.values()], dtype=int
        )
        # Read the chunk table after `dataset_info.json`, which a writer replaces last.
        chunks = chunk_table.read_table(directory)
        record_counts = {name: sum(shard.record_count for shard in shards) for name, shards in shards_by_split.items()}
        info = SourceInfo(
            directory,
            schema,
            chunk_table.apply_table(self._list_episodes(schema, listed_shards), chunks, record_counts),
            splits=dict(zip(self.shards, np.split(np.arange(self._shard_starts[-1]), split_ends), strict=False)),
            metadata=metadata,
            provenance=provenance,
            attribution=metadata_files.extract_attribution(self.dataset_info),
            diagnostics=Diagnostics.create(notes, skip_reasons),
            capabilities=SourceCapabilities(
                has_random_access=True, is_prefetchable=supports_concurrent_requests(directory)
            ),
            snapshot=snapshot,
        )
        super().__init__(info)
        indexed_headers = [shard.headers for shard in self._all_shards if shard.headers is not None]
        if len(indexed_headers) == len(self._all_shards):
            self.info = self._add_headers(concatenate_headers(indexed_headers))

    def _read_manifest(self, directory: Path) -> tuple[Schema, Provenance, dict[str, Any]]:
        """Return the schema, provenance and metadata in `directory`. Without a manifest, use `layout.schema`."""
        has_metadata = (directory / dataset_paths.METADATA_FILE).exists()
        schema = self.layout.schema
        metadata = typed_json.read_json(directory / dataset_paths.METADATA_FILE) if has_metadata else {}
        if not self.has_manifest:
            return schema, Provenance(), metadata
        manifest = typed_json.from_json(typed_json.read_json(directory / dataset_paths.MANIFEST_FILE))
        with add_error_context(directory):
            provenance = Provenance.from_tree(manifest)
        self.format_version = manifest["format_version"]
        stored_schema = Schema.from_tree(manifest["schema"])
        schema = stored_schema.select_fields(schema.steps, schema.episode) if self._ignore else stored_schema
        return schema, provenance, typed_json.from_json(metadata)

    def _list_shards(self, directory: Path, split_entry: dict[str, Any], index_names: set[str]) -> list[Shard]:
        file_format = dataset_paths.get_file_format(self.dataset_info)
        name, (record_counts, has_open_shard) = split_entry["name"], shard_list.parse_lengths(split_entry)
        dataset_paths.require_split_name(name)
        template, shards = shard_list.get_template(split_entry), []
        for shard_index, record_count in enumerate(record_counts):
            path = directory / dataset_paths.format_shard_name(
                self.dataset_info, name, shard_index, template, len(record_counts)
            )
            index_name = dataset_paths.format_index_name(name, shard_index)
            is_last = shard_index == len(record_counts) - 1
            # The open shard's index file is ignored: the shard may have been closed since `split_entry` was read.
            if index_name in index_names and not (is_last and has_open_shard):
                shards.append(Shard(path, record_count, directory / index_name, file_format=file_format))
            elif record_count or not self.has_manifest:
                # A killed recorder of release 0.2.0 lists a duplicate shard with `record_count` 0.
                is_open = is_last and (has_open_shard or self.has_manifest)
                shards.append(
                    Shard(path, record_count, self._get_cached_index_path(path), is_open, file_format=file_format)
                )
        return shards

    def _list_episodes(self, schema: Schema, listed_shards: list[Shard]) -> EpisodeListing:
        """Return the episode listing. Each skipped shard of `listed_shards` leaves a gap of `record_count` numbers."""
        readable_paths = {shard.path for shard in self._all_shards}
        is_skipped = np.array([shard.path not in readable_paths for shard in listed_shards], bool)
        record_counts = np.array([max(shard.record_count, 0) for shard in listed_shards], np.int64)
        sizes = np.concatenate([np.zeros(0, np.int64), *(shard.framed_sizes for shard in self._all_shards)])
        episode_ids = (
            columns.concatenate_optional_arrays([shard.ids for shard in self._all_shards])
            if has_episode_ids(schema)
            else None
        )
        return list_episodes(sizes, episode_ids, tuple(np.flatnonzero(np.repeat(is_skipped, record_counts)).tolist()))

    def scan_partition(self, indices: Array) -> Array:
        def read_headers(shard_run: tuple[int, Array]) -> Array:
            indexed_headers = self._all_shards[shard_run[0]].headers
            return (
                Source.scan_partition(self, shard_run[1] + self._shard_starts[shard_run[0]])
                if indexed_headers is None
                else indexed_headers[shard_run[1]]
            )

        thread_count = _REMOTE_SCAN_THREAD_COUNT if supports_concurrent_requests(self.path) else 1
        return concatenate_headers(
            map_in_threads(read_headers, group_by_partition(indices, self._shard_starts), thread_count)
        )

    def merge_scan_results(self, results: list[Array]) -> Self:
        headers = concatenate_headers(results)
        for shard, shard_headers in zip(self._all_shards, np.split(headers, self._shard_starts[1:]), strict=False):
            with suppress(OSError):  # The cache is only an optimization.
                if shard.headers is None:
                    replace(
                        shard, index_path=self._get_cached_index_path(shard.path), headers=shard_headers
                    ).save_index()
        info = self._add_headers(headers)
        return self.with_info(episodes=info.episodes, diagnostics=info.diagnostics)

    def _add_headers(self, headers: Array) -> SourceInfo:
        """Return `info` with `headers` and the values derived from them. Third-party datasets are never shuffled."""
        info = self.info
        if not self.has_manifest:
            headers["index"] = np.arange(len(headers))
        if not has_ending_fields(info.schema):
            headers, note = infer_padding(headers, self._last_step)
            info = info.add_notes([note])
        episodes = info.episodes.replace(ranks=headers["index"]).with_headers(headers)
        if self.format_version < chunk_recovery.FIRST_VERSION_WITH_TABLE and not episodes.is_chunk.any():
            episodes = mark_chunks(episodes, chunk_recovery.recover_chunks(self, headers, self._list_indexed_ids))
        return info.replace(episodes=chunk_table.renumber_parents(join_partial_parents(episodes)))

    def _list_indexed_ids(self) -> list[str]:
        return [
            episode_id
            for shard in self._all_shards
            for episode_id in ([""] * shard.record_count if shard.ids is None else shard.ids)
        ]

    def list_chunks(self) -> chunk_table.ChunkTable:
        """Return the dataset's chunk table. Recovering it from an earlier format version may require a scan."""
        source = complete_info(self, SERIAL_EXECUTION) if self.format_version < FORMAT_VERSION else self
        return chunk_table.create_table(source.info.episodes, self.info.splits)

    def is_replaced(self) -> bool:
        """Return whether `path` now contains a different dataset, rather than the opened one or a widening of it."""
        is_current = revision_history.read_revision(self.path) == self._revision
        return not (is_current or revision_history.is_widened_since(self.path, self._revision))

    def _find_current_source(self) -> "RldsSource":
        """Return the source that now stores the episodes of `self`: `_successor` after a widening, or else `self`."""
        revision = revision_history.read_revision(self.path)
        if self._successor is not None and self._successor._revision == revision:
            return self._successor
        if revision == self._revision or not revision_history.is_widened_since(self.path, self._revision):
            return self
        if self.info.diagnostics.skipped:
            raise DatasetChangedError(f"{self.path}: the dataset changed after it was opened. Open it again.")
        self._successor = successor = _open_consistent_revision(self.path, self._last_step, False, self._ignore)
        return successor

    def _read_current_source(self, read_function: Callable[["RldsSource"], T]) -> T:
        """Call `read_function` with the current source, and again if the dataset was widened during the call."""
        while True:
            source = self._find_current_source()
            try:
                read_result = read_function(source)
            except (DataError, OSError, LookupError, ValueError):
                if not source._is_superseded():
                    raise
            else:
                if not source._is_superseded():
                    return read_result

    def _is_superseded(self) -> bool:
        return revision_history.read_revision(self.path) != self._revision and not self.is_replaced()

    def _map_indices(self, indices: Array, successor: "RldsSource") -> Array:
        """Return the indices in `successor` of the episodes at `indices`. Each split of `successor` may have grown."""
        split_starts = columns.compute_starts(
            np.array([len(split_indices) for split_indices in self.info.splits.values()])
        )
        successor_starts = np.array([successor.info.splits[name][:1].sum() for name in self.info.splits])
        return indices + (successor_starts - split_starts)[np.searchsorted(split_starts, indices, side="right") - 1]

    def get_stored_episode_indexes(self) -> Array | None:
        """Return each record's `episode_index` field, or None unless the headers are known to have those values."""
        headers = self.info.headers
        return (
            headers["index"] if headers is not None and self.has_manifest and has_ending_fields(self.schema) else None
        )

    def read_records(self, indices: Array) -> list[Any]:
        """Return the verified records at `indices`.

        The records are re-encoded if fields are ignored or were added by a widening, since a copy must not contain
        those fields.
        """

        def read_from_source(source: RldsSource) -> list[Any]:
            if source is self and not self._ignore:
                return list(self._iter_records(indices))
            batch = self.read_batch(indices, self.schema, 1)
            return [b"".join(buffers) for buffers, _ in encode_batch(batch, self.layout)]

        with require_unchanged_files(self, indices):
            return self._read_current_source(read_from_source)

    def _list_files(self, indices: Array) -> list[Path]:
        """Return the files that must not change while `indices` are read. Files that appends modify are excluded."""
        shard_indices = np.unique(np.searchsorted(self._shard_starts, indices, side="right") - 1).tolist()
        closed_shard_paths = [
            shard.path for shard in map(self._all_shards.__getitem__, shard_indices) if not shard.is_open
        ]
        return [self.info.files[0], *closed_shard_paths]

    def list_addressable_cameras(self) -> Collection[str]:
        if not is_local(self.path):
            return ()
        with require_unchanged_files(self, np.arange(len(self))):
            is_addressable = self._read_current_source(
                lambda source: source._frame_index_cache.ensure_indexes(source._all_shards)
            )
        return [slot.path for slot in self.layout.camera_slots] if is_addressable else ()

    def _group_by_shard(self, indices: Array) -> list[tuple[Shard, Array]]:
        return [
            (self._all_shards[shard_index], record_indices)
            for shard_index, record_indices in group_by_partition(indices, self._shard_starts)
        ]

    def _add_episode_context(self, indices: Array, record_iterators: list[Iterator[Any]]) -> Iterator[Any]:
        """Yield from `record_iterators`, and prefix any `DataError` with the location of the episode in `indices`."""
        record_iterator = chain.from_iterable(record_iterators)
        for index in indices.tolist():
            try:
                yield next(record_iterator)
            except DataError as error:
                raise DataError(f"{self._format_episode_location(index)}: {error}") from None

    def _iter_records(self, indices: Array) -> Iterator[memoryview]:
        return self._add_episode_context(
            indices, [shard.read_records(record_indices) for shard, record_indices in self._group_by_shard(indices)]
        )

    def read_batch(self, indices: Array, schema: Schema, threads: int) -> EpisodeBatch:
        def read_from_source(source: RldsSource) -> EpisodeBatch:
            if source is self:
                return self._read_shards(indices, schema)
            return self._read_narrowed_batch(source, self._map_indices(indices, source), schema)

        return self._read_current_source(read_from_source)

    def _read_narrowed_batch(self, successor: "RldsSource", indices: Array, schema: Schema) -> EpisodeBatch:
        """Read the episodes at `indices` from `successor`, the widened dataset.

        The fields of `schema` are cast to their types in `self.schema`.
        """
        wide_schema = successor.schema.select_fields(schema.steps, schema.episode)
        for path, field in schema.steps.items():
            if field.codec == LAZY_CODEC and wide_schema.steps[path].codec:
                wide_schema.steps[path] = wide_schema.steps[path].replace(codec=LAZY_CODEC)
        with require_unchanged_files(successor, indices):
            batch = successor._read_shards(indices, wide_schema)
        return narrow_batch(batch, successor.schema, self.schema.select_fields(schema.steps, schema.episode))

    def _read_shards(self, indices: Array, schema: Schema) -> EpisodeBatch:
        """Read `indices`. With a frame index, cameras that `schema` omits or requests as lazy frames are not read."""
        camera_fields = {slot.path: schema.steps.get(slot.path) for slot in self.layout.camera_slots}
        shard_runs = self._group_by_shard(indices)
        lazy_paths = [path for path, field in camera_fields.items() if field and field.codec == LAZY_CODEC]
        can_skip_cameras = (
            None in camera_fields.values() and self.info.episodes.sizes[indices].mean() >= _MIN_PARTIAL_READ_BYTES
        )
        if not (
            (lazy_paths or can_skip_cameras) and self._frame_index_cache.has_indexes([shard for shard, _ in shard_runs])
        ):
            return self._decode_records(indices, list(self._iter_records(indices)), schema)
        eager_schema = Schema(
            {path: field for path, field in schema.steps.items() if path not in lazy_paths}, schema.episode
        )
        records = self._add_episode_context(
            indices,
            [
                self._frame_index_cache.read_fields(shard, record_indices, eager_schema)
                for shard, record_indices in shard_runs
            ],
        )
        batch = self._decode_records(indices, list(records), eager_schema)
        record_locations = [
            (shard, record_index) for shard, record_indices in shard_runs for record_index in record_indices.tolist()
        ]
        for path in lazy_paths:
            episode_details = zip(record_locations, indices.tolist(), batch.lengths.tolist(), strict=True)
            batch.steps[path] = np.concatenate(
                [
                    self._create_lazy_column(path, *record_location, *index_and_length)
                    for record_location, *index_and_length in episode_details
                ]
            )
        return batch

    def _create_lazy_column(self, path: str, shard: Shard, record_index: int, index: int, length: int) -> Array:
        """Return the lazy frames of the camera `path` for episode `index`, which is at `record_index` in `shard`."""
        extents = self._frame_index_cache[shard].get_frame_extents(record_index, f"steps/{path}")
        if len(extents) != length:
            raise DataError(
                f"{self._format_episode_location(index)}: field steps/{path}: expected {length} rows, one per "
                f"step, found {len(extents)} frames. Exclude the field, or write the dataset again."
            )
        reread_frames = partial(self._reload_frames, path, index)
        return ShardFrameReader(shard.path, extents, self.schema.steps[path], reread_frames).create_references(length)

    def _reload_frames(self, path: str, index: int, error: Exception) -> Array:
        """Return the column of the camera `path` in episode `index`, read from the rewritten shards.

        Raise `error` unless the dataset was widened.
        """
        if not self._is_superseded():
            with wrap_lazy_read(self, index, self._format_episode_location(index)):
                raise error
        return next(self.read([index], Schema({path: self.schema.steps[path].replace(codec=LAZY_CODEC)}))).steps[path]

    def _decode_records(self, indices: Array, records: list[Any], schema: Schema) -> EpisodeBatch:
        try:
            return decode_batch(records, self.layout, schema)
        except DataError:
            # Decode individually, to identify the invalid episode.
            for index, record in zip(indices.tolist(), records, strict=True):
                with add_error_context(self._format_episode_location(index)):
                    decode_batch([record], self.layout, schema)
            raise

    def _format_episode_location(self, index: int) -> str:
        shard_index = np.searchsorted(self._shard_starts, index, side="right") - 1
        return f"{self._all_shards[shard_index].path}: episode {self.info.episodes.numbers[index]}"


def _compute_cached_index_path(ignore: Sequence[str], shard_path: Path) -> Path:
    """Return the cache path for the index of `shard_path`. The dataset's directory may be third-party or read-only."""
    # The key includes `ignore`, because endings are inferred from the fields that are read.
    return get_cache_path("index", repr(compute_file_key(shard_path)) + ",".join(ignore), ".npy")
