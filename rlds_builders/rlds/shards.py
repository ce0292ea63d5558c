"""Reading and writing of one shard and its index, which has each record's framed size, episode header and ID."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice, repeat
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch, split_into_batches
from rlds_builders.episodes.headers import HEADER_DTYPE, concatenate_headers, has_episode_ids
from rlds_builders.episodes.schema import Array, Schema
from rlds_builders.errors import DataError, create_read_error
from rlds_builders.option_syntax import format_flags
from rlds_builders.rlds import dataset_paths, shard_list, tfrecord
from rlds_builders.rlds.containers import TFRECORD, RecordContainer, load_container
from rlds_builders.rlds.decoder import decode_batch
from rlds_builders.rlds.encoder import encode_batch, join_buffers
from rlds_builders.rlds.features import ExampleLayout
from rlds_builders.rlds.frame_index import EXTENT_DTYPE, FrameIndexBuilder, ShardFrameIndex
from rlds_builders.storage.byte_ranges import read_ranges
from rlds_builders.storage.checksummed_arrays import load_checksummed_arrays, save_checksummed_arrays
from rlds_builders.storage.paths import is_local, supports_concurrent_requests, write_atomically
from rlds_builders.threads import get_request_pool

T = TypeVar("T")

INDEX_DTYPE = np.dtype([("bytes", "<i8"), ("outline", HEADER_DTYPE)])  # The field names are stored on disk.

_SMALL_RECORD_BYTES = 256 << 10
_SCAN_BLOCK_BYTES = 4 << 20


@dataclass(frozen=True, eq=False)
class Shard:
    """One file of records. `load_index` returns a copy with `framed_sizes`, `headers` and `packed_ids` set."""

    path: Path
    record_count: int
    index_path: Path
    is_open: bool = False  # If true, a recorder may have appended records after the first `record_count`.
    framed_sizes: Array = dataclasses.field(default_factory=lambda: np.zeros(0, np.int64))
    headers: Array | None = None
    file_format: str = TFRECORD
    packed_ids: Array | None = None  # Unparsed JSON, so that opening a dataset does not parse the IDs.

    @property
    def container(self) -> RecordContainer:
        return load_container(self.file_format)

    @property
    def frame_index_path(self) -> Path:
        return dataset_paths.get_frame_index_path(self.index_path)

    @property
    def record_bytes(self) -> int:
        """The total size of the records without framing, as TFDS counts it."""
        return int(self.framed_sizes.sum()) - self.record_count * self.container.FRAMING_BYTES

    @property
    def ids(self) -> Array | None:
        """Each record's `episode_id`, if the index has them."""
        return None if self.packed_ids is None else columns.to_object_array(json.loads(self.packed_ids.tobytes()))

    def with_ids(self, ids: list[str]) -> "Shard":
        """Return the shard with `ids`, or the unchanged shard if `len(ids)` differs from `record_count`."""
        if len(ids) != self.record_count:
            return self
        return replace(self, packed_ids=np.frombuffer(json.dumps(ids).encode(), np.uint8))

    def load_index(self) -> "Shard | None":
        """Return the shard with the sizes and headers from its index, or None if the index is missing or corrupt."""
        try:
            index, *id_arrays = load_checksummed_arrays(self.index_path)
            is_valid = (
                index.dtype == INDEX_DTYPE
                and index.shape == (self.record_count,)
                and self.container.is_complete(
                    self.path.stat().st_size, len(self.container.FILE_HEADER) + index["bytes"].sum()
                )
            )
        except (OSError, ValueError):
            return None
        packed_ids = id_arrays[0] if id_arrays else None
        return (
            replace(self, framed_sizes=index["bytes"], headers=index["outline"], packed_ids=packed_ids)
            if is_valid
            else None
        )

    def load_sizes(self) -> "Shard":
        """Return the shard with `framed_sizes`, which are read from `index_path` or else from a scan of `path`."""
        if indexed_shard := self.load_index():
            return indexed_shard
        try:
            with self._open_file_for_scan() as file:
                sizes = np.fromiter(
                    islice(self.container.iter_framed_sizes(file), self.record_count if self.is_open else None),
                    np.int64,
                )
        except FileNotFoundError:
            raise DataError(f"{self.path}: this shard is missing. Copy or download it again.") from None
        except DataError as error:
            raise create_read_error(self.path, str(error)) from None
        if len(sizes) != self.record_count:
            cause = "is truncated" if len(sizes) < self.record_count else "belongs to a different build of the dataset"
            raise create_read_error(
                self.path,
                f"expected {self.record_count} records, as {dataset_paths.INFO_FILE} lists, found {len(sizes)} "
                f"records: the shard {cause}. Copy or download it again.",
            )
        return replace(self, framed_sizes=sizes)

    def is_intact(self) -> bool:
        """Return whether every record passes its checksums. `framed_sizes` must be loaded."""
        with suppress(DataError, FileNotFoundError):
            return sum(1 for _ in self.iter_records()) == self.record_count
        return False

    def save_index(self) -> None:
        index = np.empty(self.record_count, INDEX_DTYPE)
        index["bytes"], index["outline"] = self.framed_sizes, self.headers
        save_checksummed_arrays(self.index_path, [index] if self.packed_ids is None else [index, self.packed_ids])

    def supports_frame_index(self, layout: ExampleLayout) -> bool:
        """Return whether `layout` has cameras and `file_format` is TFRecord.

        ArrayRecord may compress a record, and inserts block headers into records, so frames have no byte ranges there.
        """
        return self.file_format == TFRECORD and bool(layout.camera_slots)

    def load_frame_index(self, path: Path) -> ShardFrameIndex | None:
        """Return the frame index stored at `path`, or None if it is missing, corrupt or stale."""
        try:
            framed_sizes, keys, entry_extents, frame_counts, frame_extents = load_checksummed_arrays(path)
        except (OSError, ValueError):
            return None
        expected_shape = (self.record_count, keys.size)
        is_valid = (
            entry_extents.dtype == frame_extents.dtype == EXTENT_DTYPE
            and entry_extents.shape == frame_counts.shape == expected_shape
        )
        return (
            ShardFrameIndex(keys, entry_extents, frame_counts, frame_extents)
            if is_valid and np.array_equal(framed_sizes, self.framed_sizes)
            else None
        )

    def save_frame_index(self, path: Path, frame_index: ShardFrameIndex) -> None:
        save_checksummed_arrays(
            path,
            [
                self.framed_sizes,
                frame_index.keys,
                frame_index.entry_extents,
                frame_index.frame_counts,
                frame_index.frame_extents,
            ],
        )

    def build_frame_index(self, layout: ExampleLayout) -> ShardFrameIndex | None:
        index_builder = FrameIndexBuilder(layout)
        for record, offset in zip(self.iter_records(), self._offsets[: self.record_count].tolist(), strict=True):
            index_builder.add_record([record], offset)
        return index_builder.build_index()

    def _open_file_for_scan(self) -> Any:
        """Open `path` for seeking between record headers. For small remote records, reading ahead is cheaper."""
        path: Any = self.path
        if is_local(path):
            return path.open("rb", buffering=0)
        has_small_records = path.stat().st_size < self.record_count * _SMALL_RECORD_BYTES
        return path.open(
            "rb", cache_type="readahead", block_size=_SCAN_BLOCK_BYTES if has_small_records else tfrecord.HEADER_BYTES
        )

    @cached_property
    def _offsets(self) -> Array:
        return np.cumsum(np.concatenate([[len(self.container.FILE_HEADER)], self.framed_sizes]))

    def _partition_records(self) -> list[Array]:
        return split_into_batches(np.arange(self.record_count), self.framed_sizes)

    def read_batches(self, layout: ExampleLayout, requested_schema: Schema) -> Iterator[EpisodeBatch]:
        """Yield all episodes with `requested_schema`. The batches' `indices` are record indices within the shard."""
        for record_indices in self._partition_records():
            yield replace(
                decode_batch(list(self.read_records(record_indices)), layout, requested_schema), indices=record_indices
            )

    def iter_records(self) -> Iterator[memoryview]:
        return (record for record_indices in self._partition_records() for record in self.read_records(record_indices))

    def read_records(self, record_indices: Array) -> Iterator[memoryview]:
        """Like `read_ranges`, but return the verified records at `record_indices`."""
        offsets = self._offsets[record_indices]
        return map(
            self.container.extract_record,
            read_ranges(self.path, offsets, self.framed_sizes[record_indices]),
            offsets.tolist(),
        )


def submit_shard_calls(function: Callable[[Shard], T], shards: Sequence[Shard]) -> list[Callable[[], T]]:
    """Return a callable per shard that returns `function(shard)`. Calls on remote shards start now, concurrently."""
    return [
        get_request_pool().submit(function, shard).result
        if supports_concurrent_requests(shard.path)
        else partial(function, shard)
        for shard in shards
    ]


def locate_shard(
    directory: Path, info: Mapping[str, Any], split: str, shard_index: int, record_count: int = 0
) -> Shard:
    """Return shard `shard_index` of `split`. If `info` has an entry for `split`, its template names the file.

    `info` is as for `format_shard_name`.
    """
    entry = next((entry for entry in info.get("splits", []) if entry["name"] == split), None)
    template = shard_list.get_template(entry) if entry else dataset_paths.SHARD_TEMPLATE
    name = dataset_paths.format_shard_name(
        info, split, shard_index, template, len(entry.get("shardLengths", [])) if entry else 0
    )
    index_path = directory / dataset_paths.format_index_name(split, shard_index)
    return Shard(directory / name, record_count, index_path, file_format=dataset_paths.get_file_format(info))


def get_episode_ids(batch: EpisodeBatch, schema: Schema) -> list[str]:
    return list(batch.episode.get("episode_id", ())) if has_episode_ids(schema) else []


class _UnfinishedShardError(Exception):
    """Raised internally to make the atomic writer discard its temporary file."""


class ShardWriter:
    """Writes one shard. The index is written last, so a shard that has an index is complete."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._container = shard.container
        self.byte_count = len(self._container.FILE_HEADER)
        self._framed_sizes: list[int] = []
        self._record_sizes: list[int] = []
        self._headers: list[Array] = []
        self._ids: list[str] = []
        self._frame_index_builder: FrameIndexBuilder | None = None
        self._exit_stack = ExitStack()
        self._file = self._exit_stack.enter_context(write_atomically(shard.path))
        self._file.write(self._container.FILE_HEADER)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        """Discard the shard unless `finish_shard` was called."""
        with suppress(_UnfinishedShardError), self._exit_stack:
            raise _UnfinishedShardError

    def write_batch(self, batch: EpisodeBatch, headers: Array, layout: ExampleLayout) -> None:
        episode_slices = map(slice, batch.starts.tolist(), (batch.last_rows + 1).tolist())
        encoded_images = (
            {slot.key: batch.steps[slot.path][episode_slice].tolist() for slot in layout.camera_slots}
            for episode_slice in episode_slices
        )
        self._write_records(encode_batch(batch, layout), headers, layout, encoded_images)
        self._ids += get_episode_ids(batch, layout.schema)

    def copy_records(
        self, records: Iterable[list[Any]], headers: Array, layout: ExampleLayout, ids: Iterable[str]
    ) -> None:
        """Write `records`, each a list of buffers in `layout`, without decoding. Index `headers` and `ids`."""
        if self._shard.supports_frame_index(layout):  # The frame index is built by parsing the contiguous record.
            records = ([join_buffers(buffers)] for buffers in records)
        self._write_records(((buffers, sum(map(len, buffers))) for buffers in records), headers, layout, repeat(None))
        self._ids.extend(ids)

    def _write_records(
        self,
        records: Iterable[tuple[list[Any], int]],
        headers: Array,
        layout: ExampleLayout,
        encoded_images: Iterator[Any],
    ) -> None:
        if not self._frame_index_builder and self._shard.supports_frame_index(layout):
            self._frame_index_builder = FrameIndexBuilder(layout)
        for record_index, (buffers, size) in enumerate(records):
            if size > tfrecord.MAX_RECORD_BYTES:
                raise create_record_size_error(headers[record_index], size)
            if self._frame_index_builder:
                self._frame_index_builder.add_record(buffers, self.byte_count, next(encoded_images))
            framed_size = self._container.write_record(self._file, buffers, size, self.byte_count)
            self._framed_sizes.append(framed_size)
            self._record_sizes.append(size)
            self.byte_count += framed_size
        self._headers.append(headers)

    def finish_shard(self) -> Shard:
        self._file.write(self._container.encode_trailer(self._framed_sizes, self._record_sizes))
        self._exit_stack.close()
        sizes, headers = np.array(self._framed_sizes, np.int64), concatenate_headers(self._headers)
        shard = replace(self._shard, record_count=len(sizes), framed_sizes=sizes, headers=headers).with_ids(self._ids)
        if frame_index := self._frame_index_builder and self._frame_index_builder.build_index():
            shard.save_frame_index(shard.frame_index_path, frame_index)
        shard.save_index()
        return shard


def create_record_size_error(header: Array, record_bytes: int) -> DataError:
    max_step_count = max(1, int(header["length"]) * (tfrecord.MAX_RECORD_BYTES // 2) // record_bytes)
    return DataError(
        f"episode {header['index']}: its {header['length']:,} steps take {record_bytes / 2**30:.1f} GiB, but an RLDS "
        f"record must be under 2 GiB. Pass {format_flags(split_episodes=max_step_count)} to store long episodes as "
        "chunks."
    )
