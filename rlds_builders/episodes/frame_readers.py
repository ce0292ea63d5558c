"""Lazy frames: references to stored frames, which are decoded only when their pixels are requested."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rlds_builders.episodes.schema import Array


class FrameReader(ABC):
    """A reader for one camera's frames in one episode, such as a range of a video or an array in a file."""

    @abstractmethod
    def iter_frames(self, indices: Array) -> Iterator[Array]:
        """Yield the pixels of the frames at `indices`. Consecutive ascending indices are the fastest to read."""

    def fetch_frames(self, indices: Array, size: tuple[int, int] | None) -> Iterator[Array]:
        """Like `iter_frames`, but thread-safe and optimized for a few distinct, ascending `indices`.

        An implementation may return the frames already resized to `size`.
        """
        return self.iter_frames(indices)

    def read_encoded_images(self, indices: Array) -> list[bytes] | None:
        """Return the stored PNG or JPEG bytes of the frames at `indices`, or None if they are stored otherwise."""
        return None

    def create_references(self, length: int) -> Array:
        """Return a column with a `FrameReference` for each of the first `length` frames."""
        return np.fromiter((FrameReference(self, index) for index in range(length)), object, length)


@dataclass(frozen=True, slots=True)
class FrameReference:
    """One frame of a `FrameReader`. A `LAZY_CODEC` column contains frame references, encoded images, or both."""

    frame_reader: FrameReader
    index: int


@dataclass(frozen=True, eq=False)
class ArrayFrameReader(FrameReader):
    """A frame reader over an array of pixels."""

    pixels: Array

    def iter_frames(self, indices: Array) -> Iterator[Array]:
        return (self.pixels[index] for index in indices.tolist())
