"""Random access to the frames of one camera in one episode, encoded for a browser."""

import threading
from collections.abc import Iterator

from rlds_builders.episodes import images
from rlds_builders.episodes.schema import Array, Field
from rlds_builders.inspection.report.browser_images import encode_browser_image, iter_step_images
from rlds_builders.storage.lru_cache import LruCache

_MAX_CACHED_FRAMES = 64
_MAX_DECODE_AHEAD_FRAMES = 8  # For a step at most this far ahead, continuing to decode is faster than seeking.


class FrameCache:
    """Caches recent frames, so that playback uses one decoder even if requests are concurrent or out of order."""

    def __init__(self, column: Array, field: Field) -> None:
        self._column, self._field = column, field
        self._lock = threading.Lock()
        self._cached_frames: LruCache[int, bytes] = LruCache(_MAX_CACHED_FRAMES)
        self._decoder: Iterator[Array] | None = None
        self._next_step = 0

    def get_frame(self, step: int) -> bytes:
        """Return the frame at `step` as JPEG or PNG bytes."""
        stored_frame, field = self._column[step], self._field
        is_displayable = field.dtype == "uint8" and field.shape[2:] in ((), (1,), (3,))
        if is_displayable and isinstance(stored_frame, bytes) and images.detect_codec(stored_frame):
            return stored_frame
        with self._lock:
            return self._cached_frames.get(step) or self._decode_through_step(step)

    def _decode_through_step(self, step: int) -> bytes:
        decoder, self._decoder = self._decoder, None  # A decoder that raises cannot be reused.
        if decoder is None or not 0 <= step - self._next_step <= _MAX_DECODE_AHEAD_FRAMES:
            decoder, self._next_step = iter_step_images(self._column[step:], self._field), step
        for current_step in range(self._next_step, step + 1):
            self._cached_frames.put(current_step, frame := encode_browser_image(next(decoder)))
        self._decoder, self._next_step = decoder, step + 1
        return frame
