"""The frame indexes of a dataset's shards, loaded from its index directory or from the cache of an earlier scan."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from rlds_builders.episodes.schema import Array, Schema
from rlds_builders.errors import add_error_context
from rlds_builders.rlds import dataset_paths
from rlds_builders.rlds.encoder import encode_field_prefix
from rlds_builders.rlds.features import ExampleLayout
from rlds_builders.rlds.frame_index import ShardFrameIndex, read_extents
from rlds_builders.rlds.shards import Shard, submit_shard_calls
from rlds_builders.threads import count_usable_cores, map_in_threads

_MAX_CONCURRENT_SCANS = 8  # Each scan has a record in memory.


class FrameIndexCache:
    """Loads each shard's `ShardFrameIndex` on first use, so that opening a dataset reads no frame index."""

    def __init__(self, layout: ExampleLayout, get_cached_index_path: Callable[[Path], Path]) -> None:
        self._layout, self._get_cached_index_path = layout, get_cached_index_path
        self._example_keys = {key for slot in layout.slots for key in slot.example_keys}
        self._frame_indexes: dict[Path, ShardFrameIndex | None] = {}

    def __getitem__(self, shard: Shard) -> ShardFrameIndex:
        frame_index = self._frame_indexes[shard.path]
        assert frame_index
        return frame_index

    def has_indexes(self, shards: Sequence[Shard]) -> bool:
        """Load the stored frame indexes of `shards`, and return whether every shard has one."""
        unloaded_shards = list(
            {shard.path: shard for shard in shards if shard.path not in self._frame_indexes}.values()
        )
        for shard, get_result in zip(
            unloaded_shards, submit_shard_calls(self._load_index, unloaded_shards), strict=True
        ):
            self._frame_indexes[shard.path] = get_result()
        return all(self._frame_indexes[shard.path] for shard in shards)

    def ensure_indexes(self, shards: Sequence[Shard]) -> bool:
        """Like `has_indexes`, but first scan the `shards` that have no stored frame index."""
        shards = [shard for shard in shards if shard.record_count]
        if not all(shard.supports_frame_index(self._layout) for shard in shards):
            return False
        if self.has_indexes(shards):
            return True
        unindexed_shards = [shard for shard in shards if not self._frame_indexes[shard.path]]
        return all(
            map_in_threads(self._build_index, unindexed_shards, min(count_usable_cores(), _MAX_CONCURRENT_SCANS))
        )

    def _get_cache_path(self, shard: Shard) -> Path:
        return dataset_paths.get_frame_index_path(self._get_cached_index_path(shard.path))

    def _load_index(self, shard: Shard) -> ShardFrameIndex | None:
        if not shard.supports_frame_index(self._layout):
            return None
        frame_index = shard.load_frame_index(shard.frame_index_path) or shard.load_frame_index(
            self._get_cache_path(shard)
        )
        return frame_index if frame_index and frame_index.columns_by_key.keys() >= self._example_keys else None

    def _build_index(self, shard: Shard) -> bool:
        """Scan `shard` and cache its frame index. Return whether its records could be indexed."""
        cache_file = self._get_cache_path(shard)
        with add_error_context(shard.path):
            frame_index = self._frame_indexes[shard.path] = shard.build_frame_index(self._layout)
        with suppress(OSError):  # The cache is only an optimization.
            if frame_index and not shard.is_open:
                shard.save_frame_index(cache_file, frame_index)
        return frame_index is not None

    def read_fields(self, shard: Shard, record_indices: Array, schema: Schema) -> Iterator[bytes]:
        """Like `Shard.read_records`, but the records contain only the entries that are required to decode `schema`."""
        frame_index, requested_fields = self[shard], schema.get_fields_by_key()
        slots = [self._layout.step_count_slot, *(slot for slot in self._layout.slots if slot.key in requested_fields)]
        columns = np.unique([frame_index.columns_by_key[key] for slot in slots for key in slot.example_keys])
        extents = frame_index.entry_extents[np.ix_(record_indices, columns)]
        extents = np.take_along_axis(extents, extents["offset"].argsort(axis=1), axis=1)
        entries = read_extents(shard.path, extents[extents["size"] > 0])
        entry_counts, sizes = (extents["size"] > 0).sum(axis=1).tolist(), extents["size"].sum(axis=1).tolist()
        return (
            b"".join([encode_field_prefix(1, size), *islice(entries, entry_count)])
            for entry_count, size in zip(entry_counts, sizes, strict=True)
        )
