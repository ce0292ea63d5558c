"""Environments whose values encode the episode and step. Like real ones, they reuse arrays and modify actions."""

import dm_env
import gymnasium
import numpy as np
from dm_env import specs
from gymnasium import spaces

ACTION_COUNTS = [3, 1, 5]


def make_pixels(step_id):
    return np.random.RandomState(step_id).randint(0, 256, (32, 32, 3), dtype=np.uint8)


class CounterState:
    def __init__(self):
        self.episode_index, self.state, self.qpos = -1, np.zeros(2), np.zeros(3)

    def begin_episode(self):
        self.episode_index, self.step_index = self.episode_index + 1, 0

    def advance_step(self, action):
        """Take one step and overwrite `action`. Return the reward and the terminated and truncated flags."""
        if isinstance(action, np.ndarray) and action.ndim:
            action[...] = 0
        self.step_index += 1
        is_done = self.step_index == ACTION_COUNTS[self.episode_index % 3]
        return (
            self.step_id + 199 + 2**-40,
            is_done and self.episode_index % 3 != 1,
            is_done and self.episode_index % 3 != 0,
        )

    @property
    def step_id(self):
        return 1000 * (self.episode_index % 9) + self.step_index

    def get_observation(self):
        self.state[:] = self.step_id, self.step_id + 0.1
        arm = np.int64(self.step_id), np.full((2, 2), self.step_id, np.float32)
        return {
            "state": self.state,
            "arm": arm,
            "pixels": make_pixels(self.step_id),
            "text": f"ep{self.episode_index} t{self.step_index}",
        }

    def get_info(self):
        self.qpos[:] = self.step_id
        return {"success": self.step_id % 2 == 1, "phys": {"qpos": self.qpos}}


class GymnasiumCounterEnv(CounterState, gymnasium.Env):
    action_space = spaces.Box(0, 1e4, (1,), np.float32)
    observation_space = spaces.Dict(
        state=spaces.Box(0, 1e4, (2,), np.float64),
        arm=spaces.Tuple([spaces.Discrete(10000), spaces.Box(0, 1e4, (2, 2), np.float32)]),
        pixels=spaces.Box(0, 255, (32, 32, 3), np.uint8),
        text=spaces.Text(20, charset="ept 0123456789"),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.begin_episode()
        return self.get_observation(), self.get_info()

    def step(self, action):
        outcome = self.advance_step(action)
        return self.get_observation(), *outcome, self.get_info()


class DmCounterEnv(CounterState, dm_env.Environment):
    def reset(self):
        self.begin_episode()
        return dm_env.restart(self.get_observation())

    def step(self, action):
        reward, terminated, truncated = self.advance_step(action)
        make_timestep = dm_env.termination if terminated else dm_env.truncation if truncated else dm_env.transition
        return make_timestep(reward, self.get_observation())

    def action_spec(self):
        return specs.BoundedArray((1,), np.float32, 0, 1e4)

    def observation_spec(self):
        return {
            "state": specs.Array((2,), np.float64),
            "arm": (specs.DiscreteArray(10000, np.int64), specs.Array((2, 2), np.float32)),
            "pixels": specs.Array((32, 32, 3), np.uint8),
            "text": specs.StringArray(()),
        }


def play_episode(env, episode_index, **reset_options):
    env.reset(**reset_options)
    for t in range(ACTION_COUNTS[episode_index]):
        env.step(np.float32([1000 * episode_index + t + 100]))


def assert_counter_episodes(episodes):
    """Assert that `episodes`, as read by stock TFDS, are the first three episodes of the counter environment."""
    assert len(episodes) == 3
    for episode_index, episode in enumerate(episodes):
        steps, step_ids = episode["steps"], 1000 * episode_index + np.arange(ACTION_COUNTS[episode_index] + 1)
        observation = steps["observation"]
        assert observation["state"].tolist() == np.stack([step_ids, step_ids + 0.1], 1).tolist()
        assert observation["arm"]["0"].tolist() == observation["arm"]["1"][:, 0, 0].tolist() == step_ids.tolist()
        assert np.array_equal(observation["pixels"], [make_pixels(step_id) for step_id in step_ids])
        assert observation["text"].tolist() == [f"ep{episode_index} t{t}".encode() for t in range(len(step_ids))]
        assert (steps["action"].dtype, steps["action"][:, 0].tolist()) == (np.float32, [*(step_ids[:-1] + 100), 0])
        assert steps["reward"].tolist() == [*(step_ids[:-1] + 200 + 2**-40), 0]
        assert steps["discount"].tolist() == [1] * (len(step_ids) - 2) + [episode_index == 1, 0]
        assert steps["is_terminal"].tolist() == [False] * (len(step_ids) - 1) + [episode_index != 1]
        assert (episode["episode_index"], episode["invalid"]) == (episode_index, False)
        assert episode["ending"]["final_observation"] == b"recorded"
