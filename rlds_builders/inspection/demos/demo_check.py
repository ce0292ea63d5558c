"""The base class and the array helpers of the demo checks."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.schema import Array
from rlds_builders.inspection.findings import Finding

Measurements = dict[str, Array]  # Each array has one row per episode or one row per step.

MIN_STEP_COUNT = 5  # The minimum number of steps for a warning. A shorter run of suspect steps may occur by chance.
LONG_RUN_STEP_COUNT = 10


@dataclass(frozen=True)
class DemoBatch:
    """A batch of episodes that each have at least one action, with the derived arrays that the checks share."""

    batch: EpisodeBatch
    headers: Array
    is_moving: Array  # Whether each step has a non-idle action.
    pixel_samples: dict[str, Array]  # For each camera, the values of each frame at a fixed set of pixel indices.


class DemoCheck(ABC):
    @abstractmethod
    def measure_batch(self, demo_batch: DemoBatch) -> Measurements:
        """Return the measurements of `demo_batch`. Keep the arrays small, because a worker process pickles them."""

    @abstractmethod
    def iter_findings(self, measurements: Measurements, headers: Array) -> Iterator[Finding]:
        """Yield findings from the concatenated `measurements` of all batches. Episodes are indices into `headers`."""


def compute_lower_median(values: Array) -> Array:
    """Return the median of `values` over episodes. The lower median lets one of two episodes be an outlier."""
    median: Array = np.quantile(values, 0.5, axis=0, method="lower")
    return median


def find_outlier_counts(step_counts: Array, min_count: float, hard_limits: Array) -> Array:
    """Return a mask of the outliers in `step_counts`.

    An outlier is at least `min_count`, and exceeds either 3 times the median or its entry in `hard_limits`.
    """
    is_outlier: Array = (step_counts >= min_count) & (
        step_counts > np.minimum(3 * compute_lower_median(step_counts), hard_limits)
    )
    return is_outlier


def find_episode_maxima(values: Array, lengths: Array) -> tuple[Array, Array]:
    """Return each episode's maximum of `values` along the last axis, and the index of the first step with that value.

    `lengths` has each episode's step count, which must be positive.
    """
    start_rows = columns.compute_starts(lengths)
    maxima = np.maximum.reduceat(values, start_rows, axis=-1)
    step_indices = columns.compute_step_indices(lengths).astype(np.int32)
    peak_step_indices = np.where(values == np.repeat(maxima, lengths, axis=-1), step_indices, step_indices.max())
    return maxima, np.minimum.reduceat(peak_step_indices, start_rows, axis=-1)


def sum_per_episode(values: Array, lengths: Array) -> Array:
    """Return the sum of `values` over the steps of each episode. `lengths` has each episode's step count."""
    return np.add.reduceat(values, columns.compute_starts(lengths), dtype=np.float64)
