"""Encodes images on background threads while the environment runs. The codecs release the GIL."""

from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlds_builders.episodes import images, png
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.schema import Array, Field
from rlds_builders.threads import get_background_pool

_BATCH_BYTES = 256 << 10
# If more batches are pending, `submit_image` encodes on the calling thread, which bounds the memory for raw pixels.
_MAX_PENDING_BATCHES = 64


@dataclass(slots=True)
class PendingImage:
    content: Any  # Raw pixels, replaced by bytes once they are encoded.
    field: Field

    def encode(self) -> bytes:
        if not isinstance(content := self.content, bytes):
            is_png = self.field.codec == "png" and content.dtype == np.uint8
            content = self.content = (
                png.encode_png_fast(content) if is_png else images.encode_image(content, self.field)
            )
        return content


class BackgroundImageEncoder:
    def __init__(self) -> None:
        self._batch: list[PendingImage] = []
        self._batch_bytes = 0
        self._futures: deque[Future[None]] = deque()

    def submit_image(self, pixels: Array, field: Field) -> PendingImage:
        self._batch.append(image := PendingImage(pixels, field))
        self._batch_bytes += pixels.nbytes
        if self._batch_bytes >= _BATCH_BYTES:
            batch, self._batch, self._batch_bytes = self._batch, [], 0
            while self._futures and self._futures[0].done():
                self._futures.popleft().result()
            if len(self._futures) < _MAX_PENDING_BATCHES:
                with suppress(RuntimeError):  # After the main thread has ended, executors accept no new work.
                    self._futures.append(get_background_pool(4, spare_cores=1).submit(_encode_batch, batch))
                    return image
            _encode_batch(batch)
        return image


def encode_pending_images(batch: EpisodeBatch) -> None:
    """Replace each `PendingImage` in `batch` with its bytes, last row first, because the threads start at row 0."""
    for column in (*batch.steps.values(), *batch.episode.values()):
        if column.dtype == object and column.ndim == 1:
            for row in reversed(range(len(column))):
                if type(image := column[row]) is PendingImage:
                    column[row] = image.encode()


def _encode_batch(batch: list[PendingImage]) -> None:
    for image in batch:
        image.encode()
