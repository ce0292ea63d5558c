"""Serializes a recorded episode as one record, or as several chunks if it exceeds the record size limit."""

import io
from pathlib import Path

import numpy as np

from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import extract_headers
from rlds_builders.episodes.index import EpisodeListing, estimate_sizes, list_episodes
from rlds_builders.episodes.schema import Array, Schema
from rlds_builders.errors import DataError
from rlds_builders.formats.source import ScannedSource
from rlds_builders.formats.source_info import SourceInfo
from rlds_builders.rlds import tfrecord
from rlds_builders.rlds.containers import TFRECORD
from rlds_builders.rlds.encoder import encode_batch
from rlds_builders.rlds.features import ExampleLayout
from rlds_builders.rlds.shards import Shard, ShardWriter, locate_shard
from rlds_builders.transforms.chunked_source import ChunkedEpisodeSource

# A record for the open shard is copied while holding the GIL, so a record above this size would stall a control loop.
# Such a record is written to a separate shard.
MAX_APPENDED_RECORD_BYTES = 16 << 20


class _SingleEpisodeSource(ScannedSource):
    def __init__(self, batch: EpisodeBatch, schema: Schema, path: Path) -> None:
        self._batch = batch
        episodes = list_episodes(estimate_sizes(batch.lengths, schema.step_bytes))
        super().__init__(SourceInfo(path, schema, episodes.with_headers(extract_headers(batch, schema))))

    def read_batch(self, indices: Array, schema: Schema, threads: int) -> EpisodeBatch:
        return self._batch


def serialize_framed_record(
    batch: EpisodeBatch, layout: ExampleLayout, file_format: str
) -> tuple[memoryview | None, int]:
    """Return the episode in `batch` as a framed TFRecord entry, and the record's size in bytes.

    The entry is None if `file_format` is not TFRecord or the record exceeds `MAX_APPENDED_RECORD_BYTES`. The episode
    then needs a separate shard.
    """
    ((segments, record_bytes),) = encode_batch(batch, layout)
    # Only TFRecord files support appending.
    if file_format != TFRECORD or record_bytes > min(MAX_APPENDED_RECORD_BYTES, tfrecord.MAX_RECORD_BYTES):
        return None, record_bytes
    tfrecord.write_record(output := io.BytesIO(), segments, record_bytes)
    return output.getbuffer(), record_bytes


def write_episode_shard(
    batch: EpisodeBatch, record_bytes: int, layout: ExampleLayout, staging_directory: Path, file_format: str
) -> tuple[Shard, EpisodeListing]:
    """Write `batch` to a new shard in `staging_directory`. Return the shard and its `EpisodeListing`."""
    shard = locate_shard(staging_directory, {"name": "episode", "fileFormat": file_format}, "train", 0)
    if record_bytes > tfrecord.MAX_RECORD_BYTES:
        return _write_chunks(batch, record_bytes, layout, shard)
    with ShardWriter(shard) as writer:
        writer.write_batch(batch, extract_headers(batch, layout.schema), layout)
        return writer.finish_shard(), list_episodes(np.array([record_bytes]))


def _write_chunks(
    batch: EpisodeBatch, record_bytes: int, layout: ExampleLayout, shard: Shard
) -> tuple[Shard, EpisodeListing]:
    """Write `batch` to `shard` in chunks of about half of `MAX_RECORD_BYTES`, so that fields can be added later."""
    source = _SingleEpisodeSource(batch, layout.schema, shard.path)
    max_action_count = max(1, int(batch.lengths[0]) * (tfrecord.MAX_RECORD_BYTES // 2) // record_bytes)
    while True:
        try:
            with ShardWriter(shard) as writer:
                chunks = ChunkedEpisodeSource(source, max_action_count)
                for chunk_index in range(len(chunks)):
                    (chunk,) = chunks.read([chunk_index])
                    chunk.episode["episode_index"] = batch.episode["episode_index"] + chunk_index
                    writer.write_batch(chunk, extract_headers(chunk, layout.schema), layout)
                return writer.finish_shard(), chunks.index
        except DataError:  # A chunk exceeded `MAX_RECORD_BYTES`, because step sizes vary.
            if max_action_count == 1:
                raise DataError(
                    "expected each step and its next observation to fit in a record of 2 GiB, found a larger "
                    f"step in an episode of {record_bytes:,} bytes. Reduce the size of the observations."
                ) from None
            max_action_count //= 2
