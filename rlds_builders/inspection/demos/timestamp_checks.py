"""Checks for timestamps that have gaps or decrease."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rlds_builders.episodes import columns
from rlds_builders.episodes.headers import compute_action_mask, count_actions
from rlds_builders.episodes.schema import Array, Schema, get_mask_path, is_in_group
from rlds_builders.formats.robot_fields import is_timestamp_field
from rlds_builders.inspection.demos.demo_check import (
    MIN_STEP_COUNT,
    DemoBatch,
    DemoCheck,
    Measurements,
    compute_lower_median,
    find_episode_maxima,
    sum_per_episode,
)
from rlds_builders.inspection.findings import Finding

_MIN_GAP_STEPS = 0.75  # The smallest reported gap, in missing steps.
_JITTER_FACTOR = 4  # A gap is reported if it exceeds this multiple of the median of the episodes' longest delays.
# If the timestamp increases in less than this fraction of the steps, the field is assumed to contain durations or a
# slower sensor's timestamps.
_MIN_INCREASING_FRACTION = 0.9


def create_timestamp_checks(schema: Schema) -> list[DemoCheck]:
    return [
        TimestampCheck(path)
        for path, field in schema.steps.items()
        if field.is_scalar_like and is_timestamp_field(path)
        if not is_in_group(path, "next_observation") and get_mask_path(path) not in schema.steps
    ]


@dataclass(frozen=True)
class TimestampCheck(DemoCheck):
    """Detects gaps and decreases in the timestamp field `path`."""

    path: str

    def measure_batch(self, demo_batch: DemoBatch) -> Measurements:
        action_counts = count_actions(demo_batch.headers)
        timestamps = (
            demo_batch.batch.steps[self.path].ravel()[compute_action_mask(demo_batch.headers)].astype(np.float64)
        )
        deltas = columns.compute_step_differences(np.nan_to_num(timestamps, posinf=0, neginf=0), action_counts)
        max_deltas, gap_steps = find_episode_maxima(deltas, action_counts)
        max_decreases, decrease_steps = find_episode_maxima(-deltas, action_counts)
        increase_counts = sum_per_episode(deltas > 0, action_counts)
        step_periods = (sum_per_episode(np.maximum(deltas, 0), action_counts) - max_deltas) / np.maximum(
            increase_counts - 1, 1
        )
        return {
            "increase_count": increase_counts,
            "period": step_periods,
            "max_delta": max_deltas,
            "gap_step": gap_steps,
            "max_decrease": max_decreases,
            "decrease_step": decrease_steps,
        }

    def iter_findings(self, measurements: Measurements, headers: Array) -> Iterator[Finding]:
        has_period = (measurements["increase_count"] >= MIN_STEP_COUNT) & (measurements["period"] > 0)
        increase_fractions = measurements["increase_count"][has_period] / (count_actions(headers)[has_period] - 1)
        if not has_period.any() or compute_lower_median(increase_fractions) < _MIN_INCREASING_FRACTION:
            return
        missing_step_counts = measurements["max_delta"] / np.where(has_period, measurements["period"], np.inf) - 1
        jitter = compute_lower_median(missing_step_counts[has_period]) if has_period.sum() > 1 else 0
        yield from Finding.from_demo_mask(
            lambda worst_index: (
                f"field {self.path} has a gap in time, as long as {missing_step_counts[worst_index] + 1:,.0f} steps."
            ),
            missing_step_counts > np.clip(_JITTER_FACTOR * jitter, _MIN_GAP_STEPS, MIN_STEP_COUNT),
            missing_step_counts,
            measurements["gap_step"],
        )
        max_decreases = measurements["max_decrease"]
        yield from Finding.from_demo_mask(
            lambda _: f"field {self.path} goes back in time.",
            max_decreases > 0,
            max_decreases,
            measurements["decrease_step"],
        )
