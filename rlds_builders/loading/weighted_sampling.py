"""Systematic weighted sampling. Unlike with independent draws, equal weights select each sample exactly once."""

from typing import Any

import numpy as np

from rlds_builders.episodes.schema import Array
from rlds_builders.errors import UsageError

# The fixed-point resolution of `_boundaries`, which are integers so that rounding cannot move a draw to another item.
_TICKS_PER_INDEX = 1 << 20


def require_weights(weights: Any, expected_count: int, item_name: str) -> Array:
    """Return `weights` as float64, or raise `UsageError`.

    `weights` must be `expected_count` nonnegative numbers, one per `item_name`, with a positive finite sum.
    """
    weight_array = np.asarray(weights)
    if (
        weight_array.shape != (expected_count,)
        or weight_array.dtype.kind not in "biuf"
        or not 0 < weight_array.sum() < np.inf
        or weight_array.min() < 0
    ):
        raise UsageError(
            f"weights must be {expected_count} numbers, one for each {item_name}, nonnegative and not all "
            f"zero; got {weights!r:.200}."
        )
    return weight_array.astype(np.float64)


class SystematicSampler:
    """Divides the range from 0 to `sample_counts.sum()` among items, in proportion to `weights`.

    An item is an episode or a dataset. A draw is an integer index into the range plus an offset in [0, 1).
    """

    def __init__(self, sample_counts: Array, weights: Array) -> None:
        self._sample_counts = sample_counts
        cumulative_weights = np.concatenate([[0], np.cumsum(weights, dtype=np.float64)])
        self._boundaries = np.rint(
            cumulative_weights / cumulative_weights[-1] * sample_counts.sum() * _TICKS_PER_INDEX
        ).astype(np.int64)

    def count_draws(self, offset: float) -> Array:
        """Return the number of draws that select each item, if every index is drawn with `offset`."""
        return np.diff(-((int(offset * _TICKS_PER_INDEX) - self._boundaries) // _TICKS_PER_INDEX))

    def locate_draws(self, indices: Array, offsets: Array | float) -> tuple[Array, Array]:
        """Return the item that each draw at `indices` and `offsets` selects, and the sample index within that item."""
        draw_ticks = indices * _TICKS_PER_INDEX + np.asarray(offsets * _TICKS_PER_INDEX).astype(np.int64)
        item_indices = np.searchsorted(self._boundaries, draw_ticks, side="right") - 1
        start_ticks, stop_ticks = self._boundaries[item_indices], self._boundaries[item_indices + 1]
        return item_indices, (
            (draw_ticks - start_ticks + 0.5) / (stop_ticks - start_ticks) * self._sample_counts[item_indices]
        ).astype(np.int64)
