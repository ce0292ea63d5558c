"""A pool of buffers for gathered columns. A buffer is reused once no array refers to it.

The page faults of a new allocation cost more than filling the allocation. Buffers are memory-mapped, which aligns them
so that TensorFlow needs no copy. Memory mapping also returns the buffers to the operating system when the loader is
freed, regardless of which thread allocated them.
"""

import mmap
import weakref
from collections import defaultdict, deque
from functools import partial
from typing import Any

import numpy as np

from rlds_builders.episodes.schema import Array

_MIN_POOLED_BYTES = 16 << 10
_MAX_FREE_BUFFERS_PER_SIZE = 8


class BufferPool:
    def __init__(self) -> None:
        self._free_buffers: dict[int, deque[Array]] = defaultdict(partial(deque, maxlen=_MAX_FREE_BUFFERS_PER_SIZE))

    def allocate_array(self, element_count: int, dtype: np.dtype[Any]) -> Array:
        """Return an uninitialized array of `element_count` elements of `dtype`.

        An array of at least `_MIN_POOLED_BYTES` is backed by a pooled buffer.
        """
        if element_count * dtype.itemsize < _MIN_POOLED_BYTES:
            return np.empty(element_count, dtype)
        # Round `buffer_bytes` up to a power of two, so that there are few size classes. Untouched pages use no memory.
        buffer_bytes = 1 << (element_count * dtype.itemsize - 1).bit_length()
        try:
            buffer = self._free_buffers[buffer_bytes].pop()
        except IndexError:
            buffer = np.frombuffer(mmap.mmap(-1, buffer_bytes, access=mmap.ACCESS_COPY), np.uint8)
        # `array` is created from a memoryview, so it is the base of all its views and is finalized only after them.
        array = np.frombuffer(buffer.data, dtype, element_count)
        weakref.finalize(array, self._free_buffers[buffer_bytes].append, buffer)
        return array

    def __reduce__(self) -> tuple[Any, ...]:
        return BufferPool, ()
