"""Reading of many byte ranges of a file, with nearby ranges coalesced into one read."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rlds_builders.storage.paths import is_local, supports_concurrent_requests
from rlds_builders.threads import get_request_pool

# Reading a gap of up to this size between two ranges is cheaper than a second read.
_MAX_LOCAL_GAP_BYTES = 4 << 10
_MAX_REMOTE_GAP_BYTES = 64 << 10


def read_ranges(path: Path, starts: np.ndarray, sizes: np.ndarray) -> Iterator[memoryview]:
    """Return the bytes of each range in `starts` and `sizes`, truncated at the end of the file.

    For an object store, the requests are submitted before this function returns.
    """
    range_groups: list[list[tuple[int, int]]] = []
    max_gap_bytes = _MAX_LOCAL_GAP_BYTES if is_local(path) else _MAX_REMOTE_GAP_BYTES
    for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
        if not (range_groups and 0 <= start - range_groups[-1][-1][1] <= max_gap_bytes):
            range_groups.append([])
        range_groups[-1].append((start, start + size))
    spans = [(range_group[0][0], range_group[-1][1]) for range_group in range_groups]
    buffers = _read_local_spans(path, spans) if is_local(path) else _read_remote_spans(path, spans)
    return (
        span_buffer[start - range_group[0][0] : stop - range_group[0][0]]
        for range_group, span_buffer in zip(range_groups, buffers, strict=True)
        for start, stop in range_group
    )


def _read_local_spans(path: Path, spans: list[tuple[int, int]]) -> Iterator[memoryview]:
    with path.open("rb", buffering=0) as file:
        for start, stop in spans:
            span_buffer, filled_bytes = np.empty(stop - start, np.uint8).data, 0
            file.seek(start)
            while filled_bytes < len(span_buffer) and (byte_count := file.readinto(span_buffer[filled_bytes:])):
                filled_bytes += byte_count
            yield span_buffer[:filled_bytes]


def _read_remote_spans(url: Any, spans: list[tuple[int, int]]) -> Iterator[memoryview]:
    map_function = get_request_pool().map if supports_concurrent_requests(url) else map
    return map(memoryview, map_function(lambda span: url.read_range(*span), spans))
