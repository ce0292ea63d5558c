"""Test datasets whose values encode their episode and step as a step ID."""

import numpy as np

import rlds_builders as rb
from rlds_builders.episodes.headers import RECORDED
from rlds_builders.episodes.rollout import Rollout
from tests.support.datasets import make_source_from_rollouts


def make_step_id_dataset(action_counts, first_episode=0, **options):
    """Return a dataset in which step t of episode e has the step ID 1000 * e + t as its observation and action.

    Episodes have `action_counts` actions, and e starts at `first_episode`.
    """
    rollouts = []
    for episode_index, action_count in enumerate(action_counts, first_episode):
        step_ids = 1000 * episode_index + np.arange(action_count + 1)
        steps = {
            "observation": step_ids.astype(np.float32),
            "action": step_ids[:-1],
            "reward": np.ones(action_count, np.float32),
        }
        rollouts.append(Rollout(f"episode-{episode_index}", action_count + 1, RECORDED, steps, truncated=True))
    return rb.Dataset(make_source_from_rollouts(rollouts, **options))


def add_noise_entry(sample, rng):
    return sample | {"noise": rng.random()}


def list_all_step_ids(action_counts):
    return [
        1000 * episode_index + t
        for episode_index, action_count in enumerate(action_counts)
        for t in range(action_count)
    ]


def collect_step_ids(batches):
    return [step_id for batch in batches for step_id in np.asarray(batch["action"]).tolist()]
