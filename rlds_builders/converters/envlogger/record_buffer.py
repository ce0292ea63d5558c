"""Reading of Riegeli records into one buffer, for columnar decoding."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from rlds_builders.converters.envlogger.protobuf_spans import ByteSpans
from rlds_builders.episodes.batch import find_consecutive_ranges
from rlds_builders.episodes.schema import Array
from rlds_builders.storage.riegeli.reader import RiegeliReader


def read_chunk_records(file: RiegeliReader, chunk_indices: Iterable[int]) -> ByteSpans:
    return _concatenate_segments(
        [(chunk_bytes, np.diff(bounds)) for chunk_bytes, bounds in map(file.read_chunk, chunk_indices)]
    )


class CachedRecordReader:
    """A reader of records by index.

    It caches the last two Riegeli chunks, which the next episodes are likely to share.
    """

    def __init__(self) -> None:
        self._read_chunk = lru_cache(maxsize=2)(RiegeliReader.read_chunk)

    def read_records(self, requests: Iterable[tuple[RiegeliReader, Array]]) -> ByteSpans:
        segments = []
        for file, record_indices in requests:
            for start, stop in find_consecutive_ranges(record_indices):
                for chunk_index in file.find_chunk_range(start, stop):
                    chunk_bytes, bounds = self._read_chunk(file, chunk_index)
                    first_record = int(file.record_bounds[chunk_index])
                    record_bounds = bounds[max(start - first_record, 0) : stop - first_record + 1]
                    segments.append(
                        (chunk_bytes[record_bounds[0] : record_bounds[-1]], record_bounds[1:] - record_bounds[:-1])
                    )
        return _concatenate_segments(segments)


def _concatenate_segments(segments: list[tuple[Array, Array]]) -> ByteSpans:
    buffers, sizes = zip((np.zeros(0, np.uint8), np.zeros(0, np.int64)), *segments, strict=True)
    return ByteSpans.from_sizes(np.concatenate(buffers), np.concatenate(sizes))
