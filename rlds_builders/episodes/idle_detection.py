"""Detection of idle steps, whose action commands no motion."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import compute_action_mask, count_actions
from rlds_builders.episodes.schema import Array, Schema, select_by_prefix

_IDLE_FRACTION = 0.05  # The idle threshold, relative to the 90th percentile of a dimension's motion.
# The minimum idle threshold, as a fraction of the upper quartile of `motion_p90` in `_compute_thresholds`, so that
# sensor noise in an unused joint is classified as idle.
_NOISE_FRACTION = 0.02
_ROUGHNESS_THRESHOLD = 0.5  # A position changes by less than this fraction of its standard deviation per step.
# `IdleDetector.from_sample` reads only a small sample, because some formats read frames together with the actions.
_MIN_SAMPLE_STEPS, _MIN_SAMPLE_EPISODES = 10_000, 30
_MAX_STATE_DIMENSIONS = 256
_QUANTILE_ROWS = 2000


@dataclass(frozen=True)
class IdleDetector:
    """The motion thresholds of one dataset, for each dimension of `extract_action_vectors`.

    A delta dimension moves where it is nonzero. A position dimension, such as a gripper's, moves where it differs from
    the previous step.
    """

    is_delta: Array
    thresholds: Array

    @classmethod
    def from_sample(
        cls,
        schema: Schema,
        headers: Array,
        read_batches: Callable[[Array, Schema], Iterable[EpisodeBatch]],
        is_delta: Array | None = None,
    ) -> Self | None:
        """Estimate the thresholds from evenly spaced episodes of a source, or return None if it has no float actions.

        `schema`, `headers` and `read_batches` are those of the source. If `is_delta` is None, the delta dimensions are
        inferred from the data.
        """
        action_counts, action_schema = count_actions(headers), select_action_fields(schema)
        nonempty_indices = np.flatnonzero(action_counts > 0)
        if not action_schema.steps or not len(nonempty_indices):
            return None
        observation_fields = select_by_prefix(schema.steps, "observation").items()
        state_fields = {
            path: field
            for path, field in observation_fields
            if field.is_dense and field.is_float and math.prod(field.resolve_shape(0)) <= _MAX_STATE_DIMENSIONS
        }
        stride = max(1, min(action_counts.sum() // _MIN_SAMPLE_STEPS, len(nonempty_indices) // _MIN_SAMPLE_EPISODES))
        sample_indices = nonempty_indices[::stride]
        batch = EpisodeBatch.join(read_batches(sample_indices, Schema(action_schema.steps | state_fields)))
        actions = extract_action_vectors(batch, headers[sample_indices], schema)
        lengths = action_counts[sample_indices]
        actions = _clip_outliers(np.where(np.isfinite(actions), actions, 0))
        differences, is_binary = columns.compute_step_differences(actions, lengths), _find_binary_dimensions(actions)
        if is_delta is None:
            is_delta = _detect_delta_dimensions(
                actions, lengths, _concatenate_fields(batch, headers[sample_indices], state_fields), is_binary
            )
            min_values, max_values = actions.min(axis=0), actions.max(axis=0)
            is_continuous = ~is_binary & (min_values < max_values)
            # A majority vote of the continuous dimensions decides whether the actions are deltas. If they are, only a
            # dimension that never changes sign can still be a position.
            is_delta = (
                is_continuous
                & (is_delta | (min_values * max_values < 0))
                & (2 * is_delta[is_continuous].sum() >= is_continuous.sum())
            )
        return cls(is_delta, _compute_thresholds(np.where(is_delta, actions, differences), is_binary))

    def compute_idle_mask(self, actions: Array, lengths: Array) -> Array:
        """Return whether each row of `actions`, from `extract_action_vectors`, is idle.

        `lengths` has each episode's action count.
        """
        differences = columns.compute_step_differences(actions, lengths)
        if not self.is_delta.any():  # With only positions, the second action determines whether the first one moves.
            first_rows = columns.compute_starts(lengths)
            differences[first_rows[lengths > 1]] = differences[first_rows[lengths > 1] + 1]
            differences[first_rows[lengths == 1]] = np.inf
        return np.asarray((np.abs(np.where(self.is_delta, actions, differences)) <= self.thresholds).all(axis=1))


def select_action_fields(schema: Schema) -> Schema:
    """Return the dense action fields of `schema`, or none if the actions are discrete and so do not measure motion."""
    dense_fields = {
        path: field for path, field in sorted(select_by_prefix(schema.steps, "action").items()) if field.is_dense
    }
    return Schema(
        dense_fields if any(field.is_float and 0 not in field.shape for field in dense_fields.values()) else {}
    )


def extract_action_vectors(batch: EpisodeBatch, headers: Array, schema: Schema) -> Array:
    """Return one row per non-padding step of `batch`, with all action fields concatenated."""
    return _concatenate_fields(batch, headers, select_action_fields(schema).steps)


def count_idle_ends(is_idle: Array, lengths: Array) -> tuple[Array, Array]:
    """Return the counts of leading and trailing `is_idle` steps of each episode with `lengths`.

    Both counts equal the episode's length if all of its steps are idle.
    """
    stop_rows = np.cumsum(lengths)
    moving_rows = np.concatenate([[-1], np.flatnonzero(~is_idle), [len(is_idle)]])
    first_moving_rows = moving_rows[np.searchsorted(moving_rows, stop_rows - lengths)]
    last_moving_rows = moving_rows[np.searchsorted(moving_rows, stop_rows) - 1]
    return np.minimum(first_moving_rows - (stop_rows - lengths), lengths), np.minimum(
        stop_rows - 1 - last_moving_rows, lengths
    )


def _concatenate_fields(batch: EpisodeBatch, headers: Array, paths: Iterable[str]) -> Array:
    has_action = compute_action_mask(headers)
    vectors = [columns.flatten_rows(batch.steps[path]) for path in paths]
    return columns.select_rows(np.concatenate([np.zeros((len(has_action), 0)), *vectors], axis=1), has_action)


def _clip_outliers(actions: Array) -> Array:
    """Clip outliers in `actions`, because one outlier inflates the step differences of positions to those of deltas."""
    lower_quantile, upper_quantile = np.quantile(
        actions[:: math.ceil(len(actions) / _QUANTILE_ROWS)], [0.05, 0.95], axis=0
    )
    margin = np.where(upper_quantile > lower_quantile, upper_quantile - lower_quantile, np.inf)
    return np.clip(actions, lower_quantile - margin, upper_quantile + margin)


def _find_binary_dimensions(actions: Array) -> Array:
    """Return a mask of the dimensions of `actions` that stay near their min or max, like a gripper command.

    A dimension that alternates between zero and a small value is a velocity, and is excluded.
    """
    min_values, max_values = actions.min(axis=0), actions.max(axis=0)
    is_near_low, is_near_high = (
        np.abs(actions - extreme_values) <= 0.05 * (max_values - min_values)
        for extreme_values in (min_values, max_values)
    )
    is_bimodal = ((is_near_low | is_near_high).mean(axis=0) >= 0.8) & (
        np.minimum(is_near_low.mean(0), is_near_high.mean(0)) > 0.01
    )
    is_binary: Array = (
        is_bimodal
        & (max_values > min_values)
        & ((min_values * max_values > 0) | (np.maximum(-min_values, max_values) >= 0.9))
    )
    return is_binary


def _compute_thresholds(motion: Array, is_binary: Array) -> Array:
    magnitudes = np.abs(motion)
    motion_p90 = np.array([np.quantile(column[column > 0], 0.9) if column.any() else 0.0 for column in magnitudes.T])
    reference_motion = np.quantile(motion_p90[~is_binary], 0.75) if not is_binary.all() else 0
    continuous_thresholds = np.maximum(_IDLE_FRACTION * motion_p90, _NOISE_FRACTION * reference_motion)
    return np.where(is_binary, _IDLE_FRACTION * magnitudes.max(axis=0), continuous_thresholds)


def _detect_delta_dimensions(actions: Array, lengths: Array, states: Array, is_binary: Array) -> Array:
    """Return a mask of the dimensions of `actions` that are deltas.

    A dimension that is close to a column of `states` is a position. Any other is a delta if it correlates with the step
    differences of a state, if its own step differences exceed `_ROUGHNESS_THRESHOLD` times its standard deviation, or
    if it is constant only at zero.
    """
    differences, action_std = columns.compute_step_differences(actions, lengths), actions.std(axis=0)
    has_large_differences = (
        np.sqrt((differences**2).sum(axis=0) / np.maximum((differences != 0).sum(axis=0), 1))
        > _ROUGHNESS_THRESHOLD * action_std
    )
    is_constant = np.asarray((np.abs(differences) <= _compute_thresholds(differences, is_binary)).all(axis=1))
    is_constant[columns.compute_starts(lengths)] = False
    is_near_zero = np.abs(actions[is_constant]) <= _compute_thresholds(actions, is_binary)
    is_zero_when_constant = is_near_zero.sum(axis=0) > 0.9 * is_constant.sum()
    states = np.where(np.isfinite(states), states, 0)
    squared_distances = (actions**2).sum(axis=0)[:, None] - 2 * actions.T @ states + (states**2).sum(axis=0)
    is_tracked_by_state = (
        squared_distances.min(axis=1, initial=np.inf) < len(actions) * (_ROUGHNESS_THRESHOLD * action_std) ** 2
    )
    state_differences = np.roll(columns.compute_step_differences(states, lengths), -1, axis=0)
    predicts_state_change = np.abs(_standardize_columns(actions).T @ _standardize_columns(state_differences)).max(
        axis=1, initial=0
    ) > 0.8 * len(actions)
    is_delta: Array = ~is_tracked_by_state & (predicts_state_change | has_large_differences | is_zero_when_constant)
    return is_delta


def _standardize_columns(values: Array) -> Array:
    std = values.std(axis=0)
    z_scores: Array = (values - values.mean(axis=0)) / np.where(std > 0, std, 1)
    return z_scores
