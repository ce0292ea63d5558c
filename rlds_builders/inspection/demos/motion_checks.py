"""Checks for long idle periods, and for spikes in actions and robot states."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rlds_builders.episodes import columns
from rlds_builders.episodes.headers import compute_action_mask, count_actions
from rlds_builders.episodes.idle_detection import count_idle_ends, select_action_fields
from rlds_builders.episodes.schema import Array, Field, Schema, get_mask_path
from rlds_builders.errors import format_count
from rlds_builders.formats.robot_fields import find_robot_state_paths
from rlds_builders.inspection.demos.demo_check import (
    LONG_RUN_STEP_COUNT,
    MIN_STEP_COUNT,
    DemoBatch,
    DemoCheck,
    Measurements,
    compute_lower_median,
    find_episode_maxima,
    find_outlier_counts,
)
from rlds_builders.inspection.findings import Finding
from rlds_builders.option_syntax import format_flags

_SPIKE_FACTOR = 3  # A spike must exceed this multiple of its dimension's range in an episode.
# A field is static in an episode if its range is at most this fraction of the upper quartile of the episodes' ranges.
_STATIC_RANGE_FRACTION = 0.01
_MAX_DIMENSIONS = 256


def create_movement_checks(schema: Schema) -> list[DemoCheck]:
    vector_fields = {
        path: field
        for path, field in schema.steps.items()
        if field.is_dense and field.is_float and 0 < math.prod(field.resolve_shape(0)) <= _MAX_DIMENSIONS
        if get_mask_path(path) not in schema.steps
    }
    action_paths = [path for path in select_action_fields(schema).steps if path in vector_fields]
    state_paths = find_robot_state_paths(vector_fields)
    # A gripper may be static for an entire episode, so `must_move` is set only for the first of `state_paths`.
    return [
        IdleCheck(),
        *(
            TrajectoryCheck(path, vector_fields[path], [path] == state_paths[:1])
            for path in (*action_paths, *state_paths)
        ),
    ]


class IdleCheck(DemoCheck):
    """Detects episodes that have no motion or a long idle start."""

    def measure_batch(self, demo_batch: DemoBatch) -> Measurements:
        is_idle = ~demo_batch.is_moving[compute_action_mask(demo_batch.headers)]
        return {"start": count_idle_ends(is_idle, count_actions(demo_batch.headers))[0]}

    def iter_findings(self, measurements: Measurements, headers: Array) -> Iterator[Finding]:
        idle_counts, action_counts = measurements["start"], count_actions(headers)
        yield from Finding.from_demo_mask(
            lambda worst_index: f"there is no motion in {format_count(action_counts[worst_index], 'action')}.",
            (idle_counts == action_counts) & (action_counts >= MIN_STEP_COUNT),
            action_counts,
        )
        yield from Finding.from_demo_mask(
            lambda worst_index: (
                f"the first {idle_counts[worst_index]:,} of {action_counts[worst_index]:,} actions are idle. "
                f"{format_flags(trim_idle=True)} removes them."
            ),
            (idle_counts < action_counts)
            & find_outlier_counts(
                idle_counts,
                max(LONG_RUN_STEP_COUNT, float(compute_lower_median(action_counts)) / 10),
                action_counts / 3,
            ),
            idle_counts,
        )


@dataclass(frozen=True)
class TrajectoryCheck(DemoCheck):
    """Detects spikes and a lack of motion in the field `path`.

    A spike is a value that is far from both of its neighbors. A step change, such as a gripper's, is near one neighbor.
    """

    path: str
    field: Field
    must_move: bool

    def measure_batch(self, demo_batch: DemoBatch) -> Measurements:
        action_counts = count_actions(demo_batch.headers)
        rows = columns.select_rows(demo_batch.batch.steps[self.path], compute_action_mask(demo_batch.headers)).reshape(
            action_counts.sum(), -1
        )
        values = rows.T.astype(np.promote_types(rows.dtype, np.float32), order="C")
        start_rows, neighbor_offsets = columns.compute_starts(action_counts), action_counts > 1
        last_rows = start_rows + action_counts - 1
        previous_values, next_values = np.roll(values, 1, axis=1), np.roll(values, -1, axis=1)
        previous_values[:, start_rows], next_values[:, last_rows] = (
            values[:, start_rows + neighbor_offsets],
            values[:, last_rows - neighbor_offsets],
        )
        with np.errstate(all="ignore"):  # The `values` rule reports NaN and infinity.
            filtered_values = np.maximum(
                np.minimum(previous_values, next_values), np.minimum(np.maximum(previous_values, next_values), values)
            )
            # The first and last steps have only one neighbor. Copy its filtered value, so that a spike there does not
            # increase `ranges`.
            filtered_values[:, start_rows], filtered_values[:, last_rows] = (
                filtered_values[:, start_rows + neighbor_offsets],
                filtered_values[:, last_rows - neighbor_offsets],
            )
            spike_heights, spike_steps = find_episode_maxima(np.abs(values - filtered_values), action_counts)
            ranges = np.maximum.reduceat(filtered_values, start_rows, axis=1) - np.minimum.reduceat(
                filtered_values, start_rows, axis=1
            )
        is_valid = np.isfinite(spike_heights + ranges).all(axis=0) & (action_counts >= MIN_STEP_COUNT)
        return {"height": spike_heights.T, "step": spike_steps.T, "range": ranges.T, "is_valid": is_valid}

    def iter_findings(self, measurements: Measurements, headers: Array) -> Iterator[Finding]:
        if not (is_valid := measurements["is_valid"]).any():
            return
        spike_heights, ranges = (np.where(is_valid[:, None], measurements[name], 0) for name in ("height", "range"))
        # If most episodes have spikes of similar height, such spikes are normal for the dimension.
        reference_ranges = np.maximum(ranges, spike_heights)[is_valid] if is_valid.sum() > 1 else ranges[is_valid]
        scales = np.maximum(ranges, np.quantile(reference_ranges, 0.75, axis=0, method="lower"))
        spike_ratios = spike_heights / np.where(scales > 0, scales, np.inf)
        spike_dimensions, max_ratios = spike_ratios.argmax(axis=1), spike_ratios.max(axis=1)
        yield from Finding.from_demo_mask(
            lambda worst_index: (
                f"field {self._format_dimension(spike_dimensions[worst_index])} spikes "
                f"by {max_ratios[worst_index]:,.0f} times its typical range."
            ),
            max_ratios > _SPIKE_FACTOR,
            max_ratios,
            measurements["step"][np.arange(len(spike_dimensions)), spike_dimensions],
        )
        total_ranges = ranges.sum(axis=1)
        yield from Finding.from_demo_mask(
            lambda _: f"there is no motion in field {self.path}.",
            self.must_move
            & is_valid
            & (total_ranges <= _STATIC_RANGE_FRACTION * np.quantile(total_ranges[is_valid], 0.75)),
            -total_ranges,
        )

    def _format_dimension(self, dimension: int) -> str:
        name = self.field.names[dimension] if self.field.names else dimension
        return f"{self.path}[{name}]" if self.field.shape else self.path
