"""Checks that reject arrays whose possible interpretations differ in their episodes, actions or endings."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain

import numpy as np

from rlds_builders.converters.arrays.episode_boundaries import FlatRows
from rlds_builders.converters.arrays.role_mapping import (
    JUMPS,
    ArrayMapping,
    Interpretation,
    RoleAssignment,
    create_ambiguity_error,
)
from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import CORE_GROUPS, FLAG_FIELDS, RECORDED, count_actions
from rlds_builders.episodes.schema import Array, Field, Schema, is_in_group, select_by_prefix
from rlds_builders.errors import DataError, format_count
from rlds_builders.formats import key_aliases
from rlds_builders.formats.field_errors import AmbiguousAlignmentError, MissingActionError, MissingObservationError
from rlds_builders.formats.source import Source
from rlds_builders.option_syntax import format_options

MAX_UNMARKED_ROWS = 100
# Sample sizes, in episodes. The next larger sample is read only if the first action and reward of each sampled episode
# are zero.
_SAMPLE_SIZES = (1, 8, 64)
_SIGNIFICANCE_LEVEL = 0.01
_MIN_EPISODE_COUNT = 3
_MIN_TIME_LIMIT = 10
_MAX_LISTED_KEYS = 8
_BOOKKEEPING_NAMES = {
    *chain(*key_aliases.BOUNDARY_KEYS.values()),
    *(*key_aliases.COUNTER_KEYS, *key_aliases.CLOCK_KEYS, *key_aliases.ENVIRONMENT_KEYS, *key_aliases.INSTRUCTION_KEYS),
    *("index", "task_index", "split", "success", "info", "infos", "ending", "invalid", "episode_metadata"),
}
_RLLIB_KEYS = {"obs", "new_obs", "actions", "rewards", "dones"}  # RLlib defines `dones` as its `terminateds`.
_ROBOTWIN_JOINTS = "joint_action/vector"  # Row t is the state, and row t + 1 is the action.


def require_roles(source: Source, roles: RoleAssignment, mapping: ArrayMapping) -> None:
    """Raise an ambiguity error if `source` has no observation or no action, and an unassigned key fits that role."""
    step_fields = source.schema.steps
    boundary_keys = {key for _, key in filter(None, [mapping.boundary])} | {mapping.order}
    candidate_fields = {
        key: field
        for path, field in step_fields.items()
        if not is_in_group(path, *CORE_GROUPS, *FLAG_FIELDS, "next_observation", "present")
        and key_aliases.normalize_name(path.partition("/")[0]) not in _BOOKKEEPING_NAMES
        and not mapping.get_flag_meaning(key := roles.root + path.removeprefix("source/"), roles.root)
        and key not in boundary_keys
    }
    for role, error_type in (("observation", MissingObservationError), ("action", MissingActionError)):
        fields = {key: field for key, field in candidate_fields.items() if _can_have_role(key, field, role)}
        if (
            select_by_prefix(step_fields, role)
            or role in mapping.roles
            or not fields
            or _ROBOTWIN_JOINTS in step_fields
        ):
            continue
        interpretations: list[Interpretation] = [
            ({role: key}, str(fields[key])) for key in list(fields)[:_MAX_LISTED_KEYS]
        ]
        vector_keys = [key for key, field in fields.items() if field.is_dense and len(field.shape) <= 1]
        if len(vector_keys) > 1:
            interpretations.append(({role: vector_keys}, "these keys, concatenated into one vector"))
        interpretations.append(({role: []}, f"the data has no {role}"))
        raise create_ambiguity_error(
            f"{source.path}: cannot infer which key is the {role}", interpretations, error_type
        )


def _can_have_role(key: str, field: Field, role: str) -> bool:
    return key_aliases.get_key_role(key.rpartition("/")[2]) in (None, role) and (
        role == "observation" or field.is_dense
    )


def require_unambiguous_done(source: Source, roles: RoleAssignment, mapping: ArrayMapping) -> None:
    """Raise an ambiguity error if a `done` flag in `source` ends many episodes at the maximum length, as a time limit
    would.
    """
    keys = [roles.root + path.removeprefix("source/") for path in source.schema.steps if path not in FLAG_FIELDS]
    flag_meanings = {key: flag_meaning for key in keys if (flag_meaning := mapping.get_flag_meaning(key, roles.root))}
    if set(flag_meanings.values()) != {"done"} or mapping.horizon or "terminated" in mapping.roles:
        return
    if {*roles.paths, *flag_meanings} >= _RLLIB_KEYS:
        return
    headers = _get_headers(source)
    all_lengths = count_actions(headers)
    lengths, episode_counts = np.unique(all_lengths[headers["terminated"]], return_counts=True)
    if not len(lengths) or lengths[-1] < all_lengths.max():
        return
    key, max_length, episode_count = next(iter(flag_meanings)), int(lengths[-1]), int(episode_counts[-1])
    time_limit_options: dict[str, str | int]
    if len(lengths) == 1 and episode_count >= (
        2 if episode_count == len(source) and max_length >= _MIN_TIME_LIMIT else _MIN_EPISODE_COUNT
    ):
        time_limit_options = {"truncated": key}
    elif (
        len(lengths) > 1
        and max_length >= _MIN_TIME_LIMIT
        and episode_count > _MIN_EPISODE_COUNT * episode_counts[:-1].max()
    ):
        time_limit_options = {"horizon": max_length}
    else:
        return
    if _is_set_early(source, key.removeprefix(roles.root), np.flatnonzero(all_lengths == max_length), max_length):
        return
    raise create_ambiguity_error(
        f"{source.path}: the flag {key!r} ends {format_count(episode_count, 'episode')} after exactly {max_length:,} "
        "steps, so it may mark a time limit instead of a terminal state",
        [
            (time_limit_options, f"a time limit of {max_length:,} steps truncated those episodes"),
            ({"terminated": key}, "each of those episodes reached a terminal state"),
        ],
    )


def _get_headers(source: Source) -> Array:
    """Return the episode headers of `source`. Array sources provide headers without a scan."""
    assert source.info.headers is not None
    return source.info.headers


def _is_set_early(source: Source, path: str, indices: Array, length: int) -> bool:
    """Return whether the flag at `path` in `source` is set before the last step, which rules out a time limit.

    Only the first few episodes of `indices` are sampled. Each has `length` steps.
    """
    with suppress(DataError):  # The error is raised again when the episode is read, where `skip_bad` applies.
        sample = EpisodeBatch.join(source.read(indices[: _SAMPLE_SIZES[1]], source.schema.select_fields([path])))
        is_flag_set = np.asarray(columns.flatten_rows(sample.steps[path]).any(axis=1))
        is_before_last_step = columns.compute_step_indices(sample.lengths) < length - 1
        return bool(is_flag_set[is_before_last_step].any() and not is_flag_set[is_before_last_step].all())
    return False


def require_aligned_actions(source: Source) -> None:
    """Raise `AmbiguousAlignmentError` if the first action and reward of each episode in `source` are placeholder zeros.

    In such data, each row stores the action that led to its observation.
    """
    fields = {
        path: field
        for path, field in select_by_prefix(source.schema.steps, "action", "reward").items()
        if field.is_dense
    }
    if (
        not select_by_prefix(fields, "action")
        or "reward" not in fields
        or (_get_headers(source)["final"] == RECORDED).any()
    ):
        return
    for episode_count in _SAMPLE_SIZES:
        try:
            sample = EpisodeBatch.join(source.read(np.arange(min(len(source), episode_count)), Schema(fields)))
        except DataError:  # The error is raised again when the episode is read, where `skip_bad` applies.
            return
        is_zero = ~np.any([columns.flatten_rows(np.nan_to_num(rows)).any(axis=1) for rows in sample.steps.values()], 0)
        if not is_zero[sample.starts].all():
            return
    if _has_significant_initial_zeros(sample, is_zero):
        raise create_ambiguity_error(
            f"{source.path}: the first action and reward are zero in each of the first "
            f"{format_count(len(sample), 'episode')}, so the actions may be offset by one row",
            [
                ({"shift": True}, "each row has the action that led to its observation, as in Dreamer"),
                ({"shift": False}, "each row has the action that was taken at its observation"),
            ],
            AmbiguousAlignmentError,
        )


def _has_significant_initial_zeros(sample: EpisodeBatch, is_zero: Array) -> bool:
    """Return whether `is_zero` is too rare in the later rows of `sample` for all first rows to be zero by chance."""
    is_later_row = np.ones(len(is_zero), bool)
    is_later_row[sample.starts] = False
    actions = np.column_stack(
        [columns.flatten_rows(rows) for rows in select_by_prefix(sample.steps, "action").values()]
    )
    if not np.nan_to_num(actions).any() or not is_later_row.any():
        return False
    zero_rate = max(is_zero[is_later_row].mean(), is_zero[sample.starts[sample.lengths > 1] + 1].mean())
    if actions.shape[1] == 1 and np.array_equal(actions, actions.round()):  # In a discrete space, 0 is a valid action.
        if len(sample) == 1:
            return False
        rewards = columns.flatten_rows(sample.steps["reward"])[is_later_row]
        reward_zero_rate = (np.count_nonzero(~rewards.any(axis=1)) + 1) / (len(rewards) + 1)
        zero_rate = max(zero_rate, reward_zero_rate / len(np.unique(actions)))
    return bool(zero_rate ** len(sample) < _SIGNIFICANCE_LEVEL)


def require_single_episode(rows: FlatRows) -> None:
    """Raise an ambiguity error if `rows` has over `MAX_UNMARKED_ROWS` rows and no indicator of a single episode.

    The indicators are a boundary key, an ending flag, one final observation, and an observation without jumps.
    """
    boundary_names = (*chain(*key_aliases.BOUNDARY_KEYS.values()), *key_aliases.COUNTER_KEYS)
    if rows.row_count <= MAX_UNMARKED_ROWS or rows.flag_meanings or any(rows.iter_named_keys(boundary_names)):
        return
    observation_shapes = [shape for key, (shape, _) in rows.arrays.types.items() if rows.roles(key) == "observation"]
    if any(shape[:1] == (rows.row_count + 1,) for shape in observation_shapes):
        return
    reset_rows, id_counts = rows.find_unmarked_resets(), _count_possible_ids(rows)
    is_continuous = (
        bool(rows.get_next_keys()) and not len(rows.find_discontinuities())
        if reset_rows is None
        else not len(reset_rows)
    )
    if is_continuous and not id_counts:
        return
    interpretations: list[Interpretation] = [
        ({"episode_id": key}, format_count(id_count, "episode")) for key, id_count in id_counts.items()
    ]
    if reset_rows is not None and len(reset_rows):
        description = f"{format_count(len(reset_rows) + 1, 'episode')}, split where the observation jumps"
        interpretations.append(({"episodes": JUMPS}, description))
    interpretations.append(({"episodes": "/"}, "one episode"))
    raise create_ambiguity_error(
        f"no key marks episode boundaries in the {rows.row_count:,} rows. If all episodes have the same length, pass "
        f"that length, as in {format_options({'horizon': 100})}",
        interpretations,
    )


def _count_possible_ids(rows: FlatRows) -> dict[str, int]:
    """Return the number of distinct values of each integer or text key in `rows` whose equal values are contiguous."""
    keys: Sequence[str] = [
        key
        for key, (shape, dtype) in rows.arrays.types.items()
        if shape == (rows.row_count,) and dtype.kind in "iuOSUT" and not rows.roles(key) and key.count("/") <= 1
    ]
    id_counts = {}
    for key in keys:
        if isinstance(rows.arrays.read_rows(key, 0, 1)[0], np.ndarray):
            continue
        column = rows.read_column(key)
        ids = column[np.append(True, column[1:] != column[:-1])].tolist()
        if 1 < len(ids) <= rows.row_count // 2 and len(set(ids)) == len(ids):
            id_counts[key] = len(ids)
    return id_counts
