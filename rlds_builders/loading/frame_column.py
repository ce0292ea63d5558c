"""A compact column of frame references and encoded images, without a Python object per frame."""

from typing import Any

import numpy as np

from rlds_builders.episodes import columns
from rlds_builders.episodes.frame_readers import FrameReference
from rlds_builders.episodes.schema import Array

_NO_FRAME_INDEX = -1


class FrameColumn:
    """Supports the same assignment and indexing as an object array of `FrameReference` objects and encoded images."""

    def __init__(self, row_count: int) -> None:
        self._image_sources = np.empty(row_count, object)  # A `FrameReader` or an encoded image per row.
        self._frame_indices = np.empty(row_count, np.int32)

    def __setitem__(self, rows: slice, column: Array) -> None:
        self._image_sources[rows] = columns.to_object_array(
            image.frame_reader if isinstance(image, FrameReference) else image for image in column
        )
        self._frame_indices[rows] = [
            image.index if isinstance(image, FrameReference) else _NO_FRAME_INDEX for image in column
        ]

    def __getitem__(self, rows: Any) -> Array:
        image_sources = self._image_sources[rows]
        source_index_pairs = zip(image_sources.flat, self._frame_indices[rows].ravel().tolist(), strict=True)
        return columns.to_object_array(
            image_source if frame_index == _NO_FRAME_INDEX else FrameReference(image_source, frame_index)
            for image_source, frame_index in source_index_pairs
        ).reshape(image_sources.shape)

    def take(self, rows: Array, axis: int) -> Array:
        """Return the elements at `rows`.

        The signature matches `ndarray.take` for `ColumnTable`, and `axis` is unused.
        """
        return self[rows]
