"""Heuristics that detect incorrect episode boundaries.

All findings are warnings, because no heuristic is conclusive.
"""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import ABSENT, FILLER, count_actions
from rlds_builders.episodes.schema import Array, Schema, get_mask_path, select_by_prefix
from rlds_builders.inspection.findings import Finding

_MAX_REPEATED_TERMINAL_FRACTION = 0.02
_JUMP_FACTOR = 15  # A jump must exceed this multiple of the upper quartile of its dimension's step-to-step deltas.
_JUMP_RANGE_FRACTION = 0.1  # A jump must exceed this fraction of its dimension's range.
_JUMP_NEIGHBOR_FACTOR = 5  # A jump must exceed this multiple of the deltas at the previous and the next step.
_SAMPLE_STEP_COUNT = 1024
_MAX_DIMENSIONS = 1024  # A field with more dimensions is assumed to be an image.


def check_endings(headers: Array, schema: Schema, metadata: dict[str, Any]) -> Iterator[Finding]:
    """Yield warnings for episodes whose ending or length in `headers` suggests an incorrect boundary."""

    def create_warnings(message: str, mask: Array) -> list[Finding]:
        return Finding.from_episodes("warning", "boundaries", message, np.flatnonzero(mask))

    action_counts, is_terminated = count_actions(headers), headers["terminated"]
    yield from create_warnings("the episode is marked invalid: its recording was interrupted.", headers["invalid"])
    has_no_ending = ~(is_terminated | headers["truncated"] | headers["invalid"])
    if not has_no_ending.all():
        yield from create_warnings(
            "the episode is neither terminated nor truncated, unlike others, so it may be incomplete.", has_no_ending
        )
    elif len(headers) == 1 and "reward" in schema.steps:
        yield from create_warnings(
            "the only episode has no ending, so it may be several episodes without boundaries.", has_no_ending
        )
    is_repeated_terminal = (
        is_terminated & (action_counts == 1) & np.roll(is_terminated, 1) & (np.arange(len(headers)) > 0)
    )
    # The thresholds allow a few episodes that start at their goal, and tasks that always take a single step.
    if is_repeated_terminal.sum() > _MAX_REPEATED_TERMINAL_FRACTION * len(headers) and action_counts.max() > 2:
        yield from create_warnings(
            "the episode terminates after one action, right after another terminal. Consecutive terminal "
            "flags may mark success instead of the end of an episode.",
            is_repeated_terminal,
        )
    if time_limit := _get_time_limit(metadata):
        yield from create_warnings(
            f"the episode is longer than the environment's limit of {time_limit:,} steps (max_episode_steps).",
            action_counts > time_limit,
        )


def _get_time_limit(metadata: dict[str, Any]) -> int | None:
    try:
        return int(json.loads(metadata["env_spec"])["max_episode_steps"])
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError):
        return None


def check_step_continuity(batch: EpisodeBatch, schema: Schema, headers: Array) -> Iterator[Finding]:
    """Yield warnings for observation jumps and zero discounts inside the episodes of `batch`."""
    has_steps = batch.lengths > 0
    # `has_next_step` is true if the next row is a real observation of the same episode.
    has_next_step = np.ones(batch.lengths.sum(), bool)
    has_next_step[batch.last_rows[has_steps]] = False
    has_next_step[batch.last_rows[(headers["final"] == FILLER) & (batch.lengths > 1)] - 1] = False
    for path, field in select_by_prefix(schema.steps, "observation").items():
        is_state = field.is_dense and field.is_float and not field.image
        if is_state and get_mask_path(path) not in schema.steps and 0 < batch.steps[path][:1].size <= _MAX_DIMENSIONS:
            rows = _find_jumps(batch.steps[path].reshape(len(has_next_step), -1), has_next_step[:-1])
            message = f"field {path} jumps as it would at a reset, so a boundary may be missing before this step."
            yield from Finding.from_step_rows("warning", "boundaries", message, batch, rows)
    if "discount" in schema.steps and schema.steps["discount"].is_dense and not schema.steps["discount"].shape:
        has_next_step[batch.last_rows[(headers["final"] != ABSENT) & (batch.lengths > 1)] - 1] = False
        rows = np.flatnonzero(has_next_step & (batch.steps["discount"] == 0))
        yield from Finding.from_step_rows(
            "warning", "boundaries", "discount is 0, but the episode continues.", batch, rows
        )


def _find_jumps(states: Array, has_next_step: Array) -> Array:
    """Return the rows at which several smooth dimensions of `states` have a large, isolated change."""
    step_indices = np.flatnonzero(has_next_step)
    if len(step_indices) < 8:
        return step_indices[:0]
    sample_indices = step_indices[:: -(-len(step_indices) // _SAMPLE_STEP_COUNT)]
    with np.errstate(all="ignore"):  # The `values` rule reports NaN and infinity.
        step_deltas = np.abs(np.diff(states, axis=0))
        sorted_deltas = np.sort(step_deltas[sample_indices], axis=0)
        # `is_smooth` excludes dimensions that are often constant, such as a contact force, where jumps are normal.
        is_smooth = sorted_deltas[len(sorted_deltas) // 10] > 0
        thresholds = np.maximum(
            _JUMP_FACTOR * sorted_deltas[len(sorted_deltas) * 3 // 4],
            _JUMP_RANGE_FRACTION * np.ptp(states[sample_indices], axis=0),
        )
        candidate_rows = (
            np.unique(np.flatnonzero(step_deltas[1:-1] > np.where(is_smooth, thresholds, np.inf)) // states.shape[1])
            + 1
        )
        # Unlike a reset, an impact or a sudden start also changes the adjacent steps.
        neighbor_thresholds = _JUMP_NEIGHBOR_FACTOR * np.maximum(
            step_deltas[candidate_rows - 1], step_deltas[candidate_rows + 1]
        )
        jump_counts = (is_smooth & (step_deltas[candidate_rows] > np.maximum(thresholds, neighbor_thresholds))).sum(
            axis=1
        )
    is_interior = has_next_step[candidate_rows - 1] & has_next_step[candidate_rows] & has_next_step[candidate_rows + 1]
    return candidate_rows[is_interior & (jump_counts >= min(2, states.shape[1]))] + 1
