"""Detection of jumps: changes of the observation that are far larger than those of one step, as at a reset."""

import numpy as np

from rlds_builders.episodes.schema import Array

_MIN_REFERENCE_COUNT = 8
_LAG_PAIR_COUNT = 128
_MAX_LAG_DIMENSIONS = 32
_MIN_Z_SCORE = 3  # The threshold for a 1-D observation. `log10` of the dimension count is added.
_JUMP_FACTOR = 1.5  # A multiple of the 99th percentile of the changes within episodes.
# Max median change between consecutive rows of a smooth observation, in standard deviations, averaged over dimensions.
# Independent rows differ by 1.13 on average.
_MAX_SMOOTH_CHANGE = 0.3
_MIN_RESET_CHANGE = 0.4
_RESET_TO_MEDIAN_RATIO = 4


def find_jumps(observations: Array, is_reference: Array) -> Array:
    """For each pair of consecutive `observations`, return whether the change far exceeds those of the `is_reference`
    pairs.
    """
    changes, deviations = _compute_changes(observations)
    if is_reference.sum() < _MIN_REFERENCE_COUNT or not deviations.size:
        return np.zeros(len(changes), bool)
    distances = (changes / (changes[is_reference].mean(axis=0) + deviations / 100)).mean(axis=1)
    return np.asarray(distances > _JUMP_FACTOR * np.quantile(distances[is_reference], 0.99))


def has_unusual_changes(observations: Array, is_reference: Array, is_selected: Array) -> bool:
    """Return whether the `is_selected` pairs of consecutive `observations` change more than the `is_reference` pairs.

    The test is a z-score of the mean change in each dimension, which detects resets that are too small for
    `find_jumps`.
    """
    changes, deviations = _compute_changes(observations)
    if is_reference.sum() < _MIN_REFERENCE_COUNT or not is_selected.any():
        return False
    excess_changes = changes[is_selected].mean(axis=0) - changes[is_reference].mean(axis=0)
    standard_error = (changes[is_reference].std(axis=0) + deviations / 100) / np.sqrt(is_selected.sum())
    return bool((excess_changes > (_MIN_Z_SCORE + np.log10(max(1, len(excess_changes)))) * standard_error).any())


def find_unmarked_resets(observations: Array) -> Array | None:
    """Return the rows that follow a jump, or None if `observations` vary too fast for a reset to be visible."""
    changes, deviations = _compute_changes(observations)
    if not changes.size:
        return None
    distances = (changes / deviations).mean(axis=1)
    if (median_distance := np.median(distances)) > _MAX_SMOOTH_CHANGE:
        return None
    return np.flatnonzero(distances > max(_MIN_RESET_CHANGE, _RESET_TO_MEDIAN_RATIO * median_distance)) + 1


def find_smooth_lag(observations: Array, is_flagged: Array) -> int | None:
    """Return a lag N > 1 if consecutive `observations` are unrelated while rows N apart are close, or else None.

    Such a lag indicates N interleaved environments, but a periodic gait has the same pattern. The first ending in
    `is_flagged` distinguishes the two cases. In a gait, the reset changes all N following rows. Interleaved
    environments reset one at a time, or all have a flag in N consecutive rows.
    """
    vectors, deviations = _select_varying_dimensions(observations)
    max_lag = len(vectors) - _LAG_PAIR_COUNT
    if max_lag < 2 or not deviations.size:
        return None
    vectors = (vectors / deviations)[:, :_MAX_LAG_DIMENSIONS]

    def compute_distance(lag: int) -> float:
        return float(np.abs(vectors[lag : lag + _LAG_PAIR_COUNT] - vectors[:_LAG_PAIR_COUNT]).mean())

    if (adjacent_distance := compute_distance(1)) < _MAX_SMOOTH_CHANGE:
        return None
    distance, lag = min((compute_distance(lag), lag) for lag in range(2, max_lag + 1))
    ending_index = int(is_flagged.argmax())
    if not 0 < distance < adjacent_distance / 2 or 4 * lag > len(vectors) or ending_index + lag >= len(vectors):
        return None
    # A flag that recurs every `lag` rows indicates similar episodes of `lag` rows, not interleaving.
    if any(is_flagged[offset::lag].mean() > 0.5 for offset in range(lag)):
        return None
    crossing_indices = np.arange(max(0, ending_index - lag + 1), ending_index)
    is_continuous = (
        np.abs(vectors[crossing_indices + lag] - vectors[crossing_indices]).mean(axis=1) < adjacent_distance / 2
    )
    return (
        lag
        if is_flagged[ending_index : ending_index + lag].all() or 2 * is_continuous.sum() > len(crossing_indices)
        else None
    )


def _compute_changes(observations: Array) -> tuple[Array, Array]:
    """Return the absolute row differences and the standard deviation of each varying dimension of `observations`."""
    vectors, deviations = _select_varying_dimensions(observations)
    return np.abs(np.diff(vectors, axis=0)), deviations


def _select_varying_dimensions(observations: Array) -> tuple[Array, Array]:
    vectors = np.nan_to_num(observations.astype(np.float64), posinf=0, neginf=0)
    with np.errstate(over="ignore", invalid="ignore"):
        deviations = vectors.std(axis=0)
    is_varying = (deviations > 0) & np.isfinite(deviations)
    return vectors[:, is_varying], deviations[is_varying]
