"""Reads the episodes of a pool, concurrently if the storage is remote, with retries on storage errors."""

import time
import warnings
from collections import deque
from collections.abc import Iterator

import numpy as np

from rlds_builders.episodes.batch import EpisodeBatch, split_into_batches
from rlds_builders.episodes.schema import Array, Schema
from rlds_builders.errors import StorageError
from rlds_builders.formats.source import Source
from rlds_builders.threads import map_in_threads

_RETRY_TIMEOUT_SECONDS = 600
_RETRY_INTERVAL_SECONDS = 2
_MAX_THREADS = 16
_MAX_IN_FLIGHT_BYTES = 128 << 20


class StorageUnavailableWarning(UserWarning):
    """The storage is not responding, and the loader is retrying."""


def fetch_episodes(source: Source, episode_indices: Array, schema: Schema) -> Iterator[EpisodeBatch]:
    """Yield the episodes at `episode_indices` with `schema`, like `source.read`.

    On `StorageError`, warn and retry for up to `_RETRY_TIMEOUT_SECONDS`.
    """
    pending_requests, thread_count = deque(split_into_batches(episode_indices, source.info.episodes.sizes)), 1
    if len(pending_requests) > 1 and source.info.capabilities.is_prefetchable:
        max_request_bytes = max(source.info.episodes.sizes[indices].sum() for indices in pending_requests)
        thread_count = int(np.clip(_MAX_IN_FLIGHT_BYTES // max_request_bytes, 2, _MAX_THREADS))
    first_failure_time = None
    while pending_requests:
        try:
            for episode_batch in map_in_threads(
                lambda indices: EpisodeBatch.join(source.read(indices, schema)),
                list(pending_requests),
                thread_count,
                prefetch_per_thread=1,
            ):
                pending_requests.popleft()
                first_failure_time = None
                yield episode_batch
        except StorageError as error:
            if first_failure_time is None:
                first_failure_time = time.monotonic()
                message = (
                    f"The storage is unavailable. The loader retries for {_RETRY_TIMEOUT_SECONDS // 60} minutes and "
                    f"skips no samples. {error}"
                )
                warnings.warn(message, StorageUnavailableWarning, stacklevel=2)
            if time.monotonic() - first_failure_time > _RETRY_TIMEOUT_SECONDS:
                raise
            time.sleep(_RETRY_INTERVAL_SECONDS)
