"""Helper functions for reading frames and headers from any source."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from rlds_builders.episodes import images
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import extract_headers, has_ending_fields
from rlds_builders.episodes.schema import Array, Schema
from rlds_builders.errors import add_error_context
from rlds_builders.formats.source import Source, require_unchanged_files


def read_frames(source: Source, index: int, path: str) -> Iterator[Array]:
    """Yield each decoded frame of the camera at `path` in episode `index` of `source`."""
    field = source.schema.steps[path].as_lazy()
    return images.iter_pixels(EpisodeBatch.join(source.read([index], Schema({path: field}))).steps[path], field)


def get_batch_headers(source: Source, batch: EpisodeBatch) -> Array:
    """Return the headers of `batch`, which must have the `ending/*` fields if `source.info.headers` is None."""
    if "ending/terminated" in batch.episode and has_ending_fields(source.schema):
        return extract_headers(batch, source.schema)
    assert source.info.headers is not None
    return source.info.headers[batch.indices]


@contextmanager
def wrap_lazy_read(source: Source, index: int, location: str) -> Iterator[None]:
    """Check for changed files and add `location` to errors, while lazy frames of the episode at `index` are read."""
    with require_unchanged_files(source, np.array([index])), add_error_context(location):
        yield
