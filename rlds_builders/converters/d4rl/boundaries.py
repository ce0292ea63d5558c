"""The rules that find the episode boundaries and endings of a flat file."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from rlds_builders.converters.arrays.role_mapping import create_ambiguity_error
from rlds_builders.converters.flat_arrays import ArrayFile, NpzArrayFile, split_episodes_at_horizon
from rlds_builders.episodes.schema import Array
from rlds_builders.errors import DataError, UsageError

FLAG_KEYS = ("terminals", "timeouts", "episode_terminals")
RULES = {
    "episode_terminals": "at episode_terminals",
    "antmaze": "at timeouts and at resets detected from jumps in x/y; terminals only set the discount to 0 (antmaze)",
    "ogbench": "at terminals, which mark the row of the final observation (OGBench)",
    "flags": "at terminals and timeouts",
    "terminals": "at terminals",
    "timeouts": "at timeouts; terminals only set the discount to 0",
}
# Under these rules, a terminal inside an episode sets the discount to 0 without ending the episode.
DISCOUNTING_RULES = ("antmaze", "timeouts")

_REQUIRED_FLAG_BY_RULE = {"episode_terminals": "episode_terminals", "timeouts": "timeouts"}
_OGBENCH_KEYS = {"observations", "actions", "terminals", "qpos", "qvel", "button_states"}
_ANT_ROW_SHAPES = ((29,), (8,))
_ANT_MAX_STEP_DISTANCE = 0.75  # In consecutive rows of one episode, the ant's x/y positions are less than 0.5 apart.
_ROWS_PER_READ = 1 << 16


@dataclass(frozen=True)
class D4rlBoundaries:
    """The last row and the ending of each episode of a flat file."""

    last_rows: Array
    terminated: Array
    truncated: Array

    @property
    def row_counts(self) -> Array:
        return np.diff(self.last_rows, prepend=-1)


def choose_rule(arrays: ArrayFile, flags: Mapping[str, Array], requested_rule: str | None, file_stem: str) -> str:
    """Return the key in `RULES` for `requested_rule`, or infer one from `arrays`, `flags` and `file_stem`."""
    if requested_rule is not None:
        rule = requested_rule.replace("-", "_")
        if rule not in RULES:
            raise UsageError(f"boundaries must be one of {', '.join(RULES)}; got {requested_rule!r}.")
        if _REQUIRED_FLAG_BY_RULE.get(rule, "terminals") not in flags:
            raise DataError(
                f"the boundary rule {rule} requires the key {_REQUIRED_FLAG_BY_RULE[rule]}, which is missing. "
                f"The file's flag keys are: {', '.join(flags)}. Choose another rule."
            )
        return rule
    if "episode_terminals" in flags:
        return "episode_terminals"
    if _is_ogbench(arrays, flags["terminals"], file_stem):
        return "ogbench"
    return "antmaze" if _is_antmaze(arrays, flags) else "flags"


def _is_ogbench(arrays: ArrayFile, terminals: Array, file_stem: str) -> bool:
    """Return whether `arrays` is an .npz file with only `_OGBENCH_KEYS`, and with `qpos` or an OGBench `file_stem`."""
    episode_lengths = np.diff(np.flatnonzero(terminals), prepend=-1)
    has_ogbench_keys = isinstance(arrays, NpzArrayFile) and arrays.types.keys() <= _OGBENCH_KEYS and terminals[-1]
    if has_ogbench_keys and ("qpos" in arrays.types or re.search(r"-v\d+(-val)?$", file_stem)):
        return True
    if not has_ogbench_keys or len(set(episode_lengths)) > 1:
        return False
    interpretations = [
        ({"boundaries": "flags"}, "a terminal marks the last action of a terminated episode"),
        ({"boundaries": "ogbench"}, "a terminal marks the final observation after a time limit, as in OGBench"),
    ]
    problem = f"terminals is ambiguous: every episode has {episode_lengths[0]:,} rows, there are no rewards, "
    raise create_ambiguity_error(problem + f"and the file name {file_stem!r} is not one of OGBench's", interpretations)


def _is_antmaze(arrays: ArrayFile, flags: Mapping[str, Array]) -> bool:
    """Return whether `arrays` and `flags` match the structure of antmaze data.

    With `_ANT_ROW_SHAPES`, a match requires `infos/goal`, or sparse rewards and position jumps that `terminals` does
    not mark. With other row shapes, a match requires `infos/goal` and consecutive terminals.
    """
    has_groups = not arrays.types.keys() >= {"observations", "actions"}
    if "timeouts" not in flags or has_groups or len(arrays.types["observations"][0]) != 2:
        return False
    terminals, has_goal = flags["terminals"], "infos/goal" in arrays.types
    if tuple(arrays.types[key][0][1:] for key in ("observations", "actions")) == _ANT_ROW_SHAPES:
        if has_goal or "rewards" not in arrays.types:
            return has_goal
        is_sparse = np.isin(arrays.read_rows("rewards", 0, len(terminals)), (0, 1)).all()
        jump_rows = _find_position_jumps(arrays, len(terminals)) if is_sparse else np.zeros(0)
        return len(jump_rows) > 0 and not np.array_equal(jump_rows, np.flatnonzero(terminals[:-1]))
    return has_goal and bool((terminals[1:] & terminals[:-1] & ~flags["timeouts"][:-1]).any())


def find_boundaries(arrays: ArrayFile, flags: Mapping[str, Array], rule: str, horizon: int | None) -> D4rlBoundaries:
    """Return the episode boundaries that `flags` mark under `rule`.

    Also end an episode after `horizon` rows, if set.
    """
    terminals = flags["terminals"]
    timeouts = flags.get("timeouts", np.zeros_like(terminals))
    if rule == "antmaze":
        timeouts = _find_antmaze_resets(arrays, timeouts)
    elif rule == "episode_terminals":
        timeouts = timeouts | (flags["episode_terminals"] & ~terminals)
    elif rule == "ogbench":
        terminals, timeouts = timeouts & False, terminals
    flags_by_rule = {"flags": terminals | timeouts, "terminals": terminals, "episode_terminals": flags.get(rule)}
    boundary_flags = flags_by_rule.get(rule)
    is_last_row = (timeouts if boundary_flags is None else boundary_flags).copy()
    is_last_row[-1] = True
    if horizon:
        row_counts = split_episodes_at_horizon(np.diff(np.flatnonzero(is_last_row), prepend=-1), horizon)
        horizon_rows = (np.cumsum(row_counts) - 1)[row_counts == horizon]
        timeouts = timeouts.copy()
        timeouts[horizon_rows] |= ~(terminals[horizon_rows] & is_last_row[horizon_rows])
        is_last_row[horizon_rows] = True
    last_rows = np.flatnonzero(is_last_row)
    return D4rlBoundaries(last_rows, terminals[last_rows], timeouts[last_rows])


def _find_position_jumps(arrays: ArrayFile, row_count: int) -> Array:
    """Return the indices, below `row_count`, of the rows of `arrays` after which the ant's x/y position jumps."""
    start_rows = range(0, row_count, _ROWS_PER_READ)
    xy_positions = np.concatenate(
        [arrays.read_rows("observations", start, start + _ROWS_PER_READ)[:, :2].copy() for start in start_rows]
    )
    distances = np.linalg.norm(np.diff(xy_positions.astype(np.float32), axis=0), axis=1)
    return np.flatnonzero(distances > max(_ANT_MAX_STEP_DISTANCE, 5 * np.median(distances) if row_count > 1 else 0))


def _find_antmaze_resets(arrays: ArrayFile, timeouts: Array) -> Array:
    """Return a mask of the rows of `arrays` after which the environment was reset.

    Antmaze v0's `timeouts` were added after recording, with a period that drifts from the actual resets.
    """
    row_count = len(timeouts)
    jump_rows = _find_position_jumps(arrays, row_count)
    if 2 * timeouts[jump_rows].sum() >= len(jump_rows):
        reset_mask = timeouts.copy()
    else:
        reset_mask = np.zeros(row_count, bool)
        reset_mask[-1] = timeouts[-1]
        # A reset to nearly the same position causes no jump, but leaves an entry in `jump_intervals` that is a multiple
        # of `period`.
        jump_intervals = np.diff(jump_rows, prepend=-1)
        unique_intervals, interval_counts = np.unique(jump_intervals, return_counts=True)
        period = unique_intervals[np.argmax(interval_counts)]
        if interval_counts.max() > 1:
            for last_row, jump_interval in zip(
                [*jump_rows, row_count - 1], [*jump_intervals, row_count - 1 - jump_rows[-1]], strict=True
            ):
                if jump_interval % period == 0 or last_row == row_count - 1:
                    reset_mask[last_row - jump_interval + period : last_row + 1 : period] = True
    reset_mask[jump_rows] = True
    return reset_mask


def derive_flags(boundaries: D4rlBoundaries, rule: str) -> dict[str, Array]:
    """Return the flag arrays that encode exactly `boundaries` under `rule`. An episode with no ending sets no flag."""
    episode_masks = {
        "terminals": boundaries.truncated if rule == "ogbench" else boundaries.terminated,
        "timeouts": boundaries.truncated,
        "episode_terminals": boundaries.terminated | boundaries.truncated,
    }
    flags = {key: np.zeros(boundaries.last_rows[-1] + 1, bool) for key in episode_masks}
    for key, episode_mask in episode_masks.items():
        flags[key][boundaries.last_rows[episode_mask & (boundaries.row_counts > 0)]] = True
    return flags
