"""A single-pass accumulator of exact statistics, which stores each batch's moments and both distribution tails."""

import math
from collections.abc import Sequence

import numpy as np

from rlds_builders.episodes.schema import Array, Field
from rlds_builders.formats.column_statistics import interpolate_at_rank
from rlds_builders.loading.statistics.result_types import MEASURES, FieldStats

_TAIL_FRACTION = 0.01
_TILE_ELEMENTS = 1 << 16  # Elements processed per tile, so that a tile fits in the CPU cache.


class StatisticsAccumulator:
    def __init__(self, field: Field, max_row_count: int) -> None:
        self._shape = field.resolve_shape(0)
        self._dtype = np.promote_types(field.dtype, np.float32)
        # `_tail_length` includes two extra values, because a percentile is interpolated between adjacent values.
        self._tail_length = math.floor(_TAIL_FRACTION * max_row_count) + 2
        self._counts: list[int] = []
        self._means: list[Array] = []
        self._squared_deviation_sums: list[Array] = []  # Relative to each batch's entry in `_means`.
        self._tail_candidates: list[Array] = []  # Each array has one row per dimension.

    def add_column(self, column: Array) -> None:
        if not len(column):
            return
        rows = column.reshape(len(column), -1)
        values = np.empty(rows.shape[::-1], self._dtype)
        rows_per_tile = max(16, _TILE_ELEMENTS // len(values))
        for start_row in range(0, len(rows), rows_per_tile):
            values[:, start_row : start_row + rows_per_tile] = rows[start_row : start_row + rows_per_tile].T
        with np.errstate(invalid="ignore", over="ignore"):
            tiles = np.array_split(values, min(len(values), -(-values.size // _TILE_ELEMENTS)))
            means, squared_deviation_sums = zip(*map(_compute_moments, tiles), strict=True)
        self._counts.append(len(rows))
        self._means.append(np.concatenate(means))
        self._squared_deviation_sums.append(np.concatenate(squared_deviation_sums))
        self._tail_candidates.append(values)
        if sum(candidates.shape[1] for candidates in self._tail_candidates) > 4 * self._tail_length:
            self.trim_candidates()

    def trim_candidates(self) -> None:
        """Reduce `_tail_candidates` to the `_tail_length` smallest and `_tail_length` largest values per dimension."""
        if sum(candidates.shape[1] for candidates in self._tail_candidates) > 2 * self._tail_length:
            values = np.concatenate(self._tail_candidates, axis=1)
            values.partition(self._tail_length - 1)
            values[:, self._tail_length :].partition(-self._tail_length)
            self._tail_candidates = [values[:, : self._tail_length].copy(), values[:, -self._tail_length :].copy()]

    def merge_from(self, other_accumulator: "StatisticsAccumulator") -> None:
        self._counts += other_accumulator._counts
        self._means += other_accumulator._means
        self._squared_deviation_sums += other_accumulator._squared_deviation_sums
        self._tail_candidates += other_accumulator._tail_candidates

    def compute_stats(self) -> FieldStats:
        total_count = sum(self._counts)
        if not total_count:
            return FieldStats(0, *(np.full(self._shape, np.nan) for _ in MEASURES))
        self.trim_candidates()
        tails = np.sort(np.concatenate(self._tail_candidates, axis=1)).astype(np.float64)
        tails[np.isnan(tails[:, -1])] = np.nan  # As in NumPy, one NaN makes all statistics of its dimension NaN.
        row_counts, means = np.array(self._counts)[:, None], np.array(self._means)
        with np.errstate(invalid="ignore", over="ignore"):
            mean = (row_counts * means).sum(axis=0) / total_count
            std = np.sqrt(
                (np.array(self._squared_deviation_sums) + row_counts * (means - mean) ** 2).sum(axis=0) / total_count
            )
            p01, p99 = (
                interpolate_at_rank(tail, _TAIL_FRACTION * (total_count - 1)) for tail in (tails, tails[:, ::-1])
            )
        statistic_arrays: Sequence[Array] = (mean, std, tails[:, 0], p01, p99, tails[:, -1])
        return FieldStats(
            total_count, *(statistic_array.reshape(self._shape).copy() for statistic_array in statistic_arrays)
        )


def _compute_moments(values: Array) -> tuple[Array, Array]:
    """Return the mean and the sum of squared deviations of each row of `values`."""
    deviations = values.astype(np.float64)
    mean = deviations.mean(axis=1)
    deviations -= mean[:, None]
    return mean, np.einsum("ij,ij->i", deviations, deviations)
