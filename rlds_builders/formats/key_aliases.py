"""Common key names in RL and robot data files, and the role of each."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rlds_builders.episodes.flags import as_flags
from rlds_builders.episodes.headers import FLAG_FIELDS
from rlds_builders.episodes.schema import Array, is_in_group, rename_top_group

# The step field that each top-level key of an episode maps to.
ROLE_BY_KEY = {
    **dict.fromkeys(("obs", "observations", "observation", "ob"), "observation"),
    **dict.fromkeys(("actions", "action", "acts", "act", "acs"), "action"),
    **dict.fromkeys(("rewards", "reward", "rews", "rew"), "reward"),
    **dict.fromkeys(("next_obs", "next_observations", "next_observation", "next_ob"), "next_observation"),
    **dict.fromkeys(("obs_next", "new_obs", "observations_next"), "next_observation"),
}
# Proprioceptive keys, for data that has no observation group.
STATE_KEYS = ("state", "states", "proprio", "qpos", "qvel", "joint_position", "gripper_position")
# The keys of the state vector that each project's policies take as input. The first complete set is used.
ROBOT_STATE_KEY_SETS = (
    ("state",),
    ("proprio",),
    ("qpos",),
    ("ee_states", "gripper_states"),
    tuple(f"robot{arm}_{suffix}" for arm in (0, 1) for suffix in ("eef_pos", "eef_quat", "gripper_qpos")),
    ("robot0_eef_pos", "robot0_eef_quat", "robot0_gripper_qpos"),
    ("eef_pos", "eef_quat", "gripper_pos"),
)
TERMINAL_KEYS = (
    *("is_terminal", "terminals", "terminal", "terminated", "terminations", "terminateds"),
    *("termination", "is_terminated"),
)
TIMEOUT_KEYS = (
    *("timeouts", "timeout", "truncated", "truncations", "truncateds"),
    *("truncation", "time_outs", "time_out", "timed_out", "is_truncated"),  # Brax, Isaac Lab
)
DONE_KEYS = ("dones", "done", "is_done")
ENDING_KEYS = (*TERMINAL_KEYS, *TIMEOUT_KEYS, *DONE_KEYS)
FLAG_MEANING_BY_KEY = {
    **dict.fromkeys(TERMINAL_KEYS, "terminated"),
    **dict.fromkeys(TIMEOUT_KEYS, "truncated"),
    **dict.fromkeys(DONE_KEYS, "done"),
    **{f"ending/{name}": name for name in ("terminated", "truncated")},  # Written by the table sinks.
}
# Groups in which environments report a timeout: Gym's `info`, Isaac Lab's `extras` and Brax's `state_extras`.
_INFO_PREFIX = re.compile(r"((infos?|extras|state_extras|timelimit)/)+")
ENVIRONMENT_KEYS = ("env_id", "env_ids", "env_index", "env_idx", "env")  # Each row's index in a vector environment.
# The keys that delimit episodes in flat data, by the option that names such a key. The first match is used.
BOUNDARY_KEYS = {
    "episode_id": (
        *("episode_id", "episode_ids", "episode_index", "episode_idx", "episode_number", "episode", "eps_id", "ep_id"),
        *("trajectory_id", "traj_id", "traj_idx", "demo_id"),
    ),
    "episode_starts": ("episode_starts", "episode_start", "is_first"),
    "episode_ends": ("episode_ends", "episode_end", "is_last"),
    "episode_lengths": ("episode_lengths", "episode_lens", "traj_lengths", "trajectory_lengths", "ep_lengths"),
}
COUNTER_KEYS = ("step", "step_index", "step_idx", "step_id", "timestep", "time_step", "frame_index", "frame", "t")
CLOCK_KEYS = ("timestamp", "time")
INSTRUCTION_KEYS = (
    *("language_instruction", "natural_language_instruction", "instruction"),
    *("task_description", "language_raw", "language", "lang", "prompt"),
)
EPISODE_INSTRUCTION_PATH = "episode_metadata/language_instruction"
UNASSIGNED_SPLIT = "unassigned"  # The split of the demos that the source assigns to none of its splits.


def normalize_name(name: str) -> str:
    """Return `name` in lowercase with underscores, so that a spreadsheet's `Episode ID` matches `episode_id`."""
    return name.lower().replace(" ", "_")


def normalize_key(key: str) -> str:
    """Return `key` with its dots replaced by slashes, because both separate groups in every container."""
    return key.replace(".", "/")


def get_top_group(key: str) -> str:
    """Return the first name in `key`: `obs` for `obs/arm` and for `obs.arm`."""
    return normalize_key(key).partition("/")[0]


def get_key_role(key: str) -> str | None:
    return ROLE_BY_KEY.get(normalize_name(get_top_group(key)))


def list_role_groups(keys: Iterable[str], role: str) -> list[str]:
    """Return the top groups of `keys` whose names mean `role`, in order and each once."""
    return [group for group in dict.fromkeys(map(get_top_group, keys)) if get_key_role(group) == role]


def is_state_key(key: str) -> bool:
    """Return whether the top group of `key` is one of the proprioceptive `STATE_KEYS`."""
    return normalize_name(get_top_group(key)) in STATE_KEYS


def get_flag_meaning(key: str) -> str | None:
    """Return "terminated", "truncated" or "done" if `key` names an ending flag, such as `next.done`."""
    name = normalize_name(normalize_key(key)).removeprefix("next/")
    if (prefix := _INFO_PREFIX.match(name)) and name[prefix.end() :] in TIMEOUT_KEYS:
        return "truncated"
    return FLAG_MEANING_BY_KEY.get(name)


def compute_endings(flags: Iterable[tuple[str, Array]], episode_count: int) -> tuple[Array, Array]:
    """Return the terminated and truncated flags of `episode_count` episodes.

    `flags` has one pair per flag: its result of `get_flag_meaning`, and its values in each episode's last row. Without
    a "terminated" flag, an episode is terminated if it is done and not truncated.
    """
    is_set_by_meaning: dict[str, Any] = {}
    for flag_meaning, last_values in flags:
        is_set_by_meaning[flag_meaning] = is_set_by_meaning.get(flag_meaning, False) | last_values.reshape(
            episode_count, -1
        ).any(axis=1)
    truncated = is_set_by_meaning.get("truncated", all_false := np.zeros(episode_count, bool))
    return is_set_by_meaning.get("terminated", is_set_by_meaning.get("done", all_false) & ~truncated), truncated


def find_inner_terminals(flags: Iterable[tuple[str, Array]], lengths: Array) -> Array:
    """Return the indices of the terminal rows that are not the last row of an episode with `lengths`.

    `flags` has one pair per flag: its result of `get_flag_meaning`, and its column. A flag that is set in all rows of
    an episode describes the whole episode, and so applies only to its last row.
    """
    is_terminal = compute_endings(flags, int(lengths.sum()))[0].copy()
    if not is_terminal.any():
        return np.zeros(0, np.int64)
    is_terminal &= ~np.repeat(np.logical_and.reduceat(is_terminal, np.cumsum(lengths) - lengths), lengths)
    is_terminal[np.cumsum(lengths) - 1] = False
    return np.flatnonzero(is_terminal)


def compute_episode_ending(
    flags: Mapping[str, Array], meaning_by_key: Mapping[str, str] = FLAG_MEANING_BY_KEY
) -> tuple[bool, bool]:
    """Return (terminated, truncated) for the episode with the columns `flags`, interpreted by `meaning_by_key`."""
    last_rows = (
        (meaning_by_key[key], as_flags(key, rows)[-1:]) for key, rows in flags.items() if key in meaning_by_key
    )
    terminated, truncated = compute_endings(last_rows, 1)
    return bool(terminated[0]), bool(truncated[0])


def map_key_to_path(key: str, path_by_key: Mapping[str, str]) -> str:
    """Return the step field path for a format's `key`. A key that collides with an RLDS name is put in `source/`."""
    is_reserved = is_in_group(key, *path_by_key.values(), *FLAG_FIELDS, "discount", "present", "source")
    return f"source/{key}" if is_reserved else rename_top_group(key, path_by_key)


# The members of an action group, in the order that trainers expect.
TRANSLATION_KEYS = ("world_vector", "translation", "delta_pos", "delta_position", "eef_pos", "xyz", "linear_velocity")
ROTATION_KEYS = (
    *("rotation_delta", "rotation", "delta_rot", "delta_rotation"),
    *("eef_rot", "eef_quat", "rpy", "angular_velocity"),
)
# The keys of actions that have translation and rotation in one vector.
POSE_KEYS = ("pose", "target_pose", "delta_pose", "eef_pose", "cartesian_position", "cartesian_velocity")
GRIPPER_KEYS = (
    *("gripper", "gripper_action", "gripper_closedness_action", "open_gripper", "close_gripper"),
    *("gripper_pos", "gripper_position", "gripper_velocity", "gripper_width"),
)
STOP_KEYS = ("terminate_episode", "terminate")  # Actions that command no motion.
# Words that `has_word` looks for in field names.
CAMERA_WORDS = ("cam", "camera", "rgb", "rgba", "image", "img", "pixel", "color", "colour", "frame", "view")
WRIST_WORDS = ("wrist", "hand", "inhand", "eyeinhand", "gripper")
MAIN_VIEW_WORDS = ("agentview", "cam_high", "top", "front", "primary", "main", "head", "ego", "egocentric", "base")
# Words in the names of three-channel arrays that are not color images.
GEOMETRY_WORDS = ("normal", "xyz", "point", "pointcloud", "pcd", "position", "flow")
EMBEDDING_WORDS = ("embedding",)
CLOCK_WORDS = ("time", "times", "stamp", "stamps")  # Matched only at the end of a name, or before one of `TIME_UNITS`.
TIME_UNITS = ("s", "sec", "secs", "seconds", "ms", "us", "ns", "nsec", "nanos")
