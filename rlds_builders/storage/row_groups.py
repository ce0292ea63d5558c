"""Row access to arrays that are decoded one row group at a time, such as HDF5 chunks or Parquet row groups."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence

import numpy as np

from rlds_builders.storage.lru_cache import LruCache


class RowGroupCache:
    """A cache of the last decoded row group, which usually also contains the next episode."""

    def __init__(self, start_rows: Sequence[int]) -> None:
        self._start_rows = start_rows  # The first row of each group.
        self._cache: LruCache[int, np.ndarray] = LruCache(1)

    def read_slices(self, start: int, stop: int, load_group: Callable[[int], np.ndarray]) -> list[np.ndarray]:
        """Return rows `start` to `stop` as one slice per row group. The slices may share memory with the cache.

        `load_group` takes a group index and returns its rows.
        """
        group_indices = range(bisect_right(self._start_rows, start) - 1, bisect_left(self._start_rows, stop))
        groups = ((group_index, self._start_rows[group_index]) for group_index in group_indices)
        return [
            self._cache.get_or_load(group_index, load_group)[max(start - start_row, 0) : stop - start_row]
            for group_index, start_row in groups
        ]


def concatenate_slices(slices: Sequence[np.ndarray]) -> np.ndarray:
    return slices[0] if len(slices) == 1 else np.concatenate(slices)
