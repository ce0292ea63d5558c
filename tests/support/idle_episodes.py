"""Robot episodes with idle steps at known indices."""

import numpy as np

from rlds_builders.episodes.headers import ABSENT, FILLER
from rlds_builders.episodes.rollout import Rollout
from tests.support.datasets import ALL_ENDINGS, make_source_from_rollouts


def generate_actions(rng):
    """Return actions of two deltas and a gripper, and their idle mask.

    The phases are idle, moving, idle, moving, idle.
    """
    phase_lengths = [
        rng.choice([0, 2, 5]),
        rng.integers(8, 14),
        rng.integers(0, 4),
        rng.integers(8, 14),
        rng.integers(0, 4),
    ]
    is_moving = np.repeat([0, 1, 0, 1, 0], phase_lengths)
    deltas = is_moving[:, None] * 0.005 * rng.choice([-4, -3, -2, 2, 3, 4], (len(is_moving), 2))
    gripper_commands = np.where(np.arange(len(is_moving)) < phase_lengths[0] + 5, rng.choice([0, 0.02]), 1)
    return np.column_stack([deltas, gripper_commands]), is_moving == 0


def make_idle_source(action_type, seed=0, endings=ALL_ENDINGS, **options):
    """Return a source whose `action_type` is "absolute" or "delta". `observation/step` has each row's step index."""
    rng, rollouts = np.random.default_rng(seed), []
    for index, (final_kind, terminated, truncated) in enumerate(endings):
        action, _ = generate_actions(rng)
        action_count, length = len(action), len(action) + (final_kind != ABSENT)
        arm_positions = rng.uniform(0.5, 1.5, 2) + np.cumsum([[0, 0], *action[:, :2]], axis=0)
        if action_type == "absolute":
            action[:, :2] = arm_positions[1:]
        has_observation = np.arange(length) < length - (final_kind == FILLER)
        steps = {
            "observation/state": arm_positions[:length] * has_observation[:, None],
            "observation/step": np.arange(length) * has_observation,
            "next_observation/step": np.arange(1, action_count + 1),
            "action": action,
            "reward": rng.integers(-8, 9, action_count) / 4,
            "timestamp": np.arange(length) / 8,
            "frame_index": np.arange(length),
            "language_instruction": np.array(["reach"] * length, object),
        }
        rollouts.append(Rollout(f"episode-{index}", length, final_kind, steps, {}, terminated, truncated))
    source = make_source_from_rollouts(rollouts, **options)
    return source.with_info(schema=source.schema.with_fps(8))
