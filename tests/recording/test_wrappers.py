import tempfile
import unittest

import gymnasium
import numpy as np
import pytest
from dm_env import test_utils
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import check_env

import rlds_builders as rb
from rlds_builders.episodes.schema import flatten_tree
from rlds_builders.testing import assert_source_contract
from tests.recording.environments import DmCounterEnv, GymnasiumCounterEnv, assert_counter_episodes, play_episode
from tests.support.stock_tfds import read_with_tfds


def run_steps(env, step_count, **reset_options):
    env.reset(**reset_options)
    for _ in range(step_count):
        env.step(0)


def test_record_gymnasium_env_is_readable_by_tfds(tmp_path):
    from minari.serialization import deserialize_space

    with rb.record(GymnasiumCounterEnv(), tmp_path / "counter", metadata={"author": "me"}) as env:
        for episode_index, seed in enumerate([None, 0, 2**63 + 5]):
            play_episode(env, episode_index, seed=seed)
    episodes = read_with_tfds(tmp_path / "counter/1.0.0")
    assert_counter_episodes(episodes)
    assert [(episode["ending"]["terminated"], episode["ending"]["truncated"]) for episode in episodes] == [
        (1, 0),
        (0, 1),
        (1, 1),
    ]
    assert [episode["episode_metadata"]["seed"] for episode in episodes] == [0, 0, 2**63 + 5]
    assert [episode["present"]["episode_metadata"]["seed"] for episode in episodes] == [False, True, True]
    assert episodes[1]["steps"]["infos"]["phys"]["qpos"][:, 0].tolist() == [1000, 1001]
    dataset = rb.open(tmp_path / "counter")
    assert_source_contract(dataset.source)
    assert dataset.schema.tuples == {"observation/arm"}
    assert dataset.schema.steps["observation/pixels"].codec == "png"
    assert dataset.metadata["author"] == "me"
    assert deserialize_space(dataset.metadata["observation_space"]) == GymnasiumCounterEnv.observation_space
    assert deserialize_space(dataset.metadata["action_space"]) == GymnasiumCounterEnv.action_space


def test_record_dm_env_is_readable_by_tfds(tmp_path):
    callbacks = {
        "step_fn": lambda timestep, action, env: env.get_info(),
        "episode_fn": lambda timestep, action, env: {"steps": env.step_index} if timestep.last() else None,
    }
    with rb.record(DmCounterEnv(), tmp_path / "counter", **callbacks) as env:
        for episode_index in range(3):
            play_episode(env, episode_index)
        assert env.episode_index == 2
    episodes = read_with_tfds(tmp_path / "counter/1.0.0")
    assert_counter_episodes(episodes)
    assert [episode["episode_metadata"]["steps"] for episode in episodes] == [3, 1, 5]
    assert episodes[0]["steps"]["infos"]["phys"]["qpos"][:, 0].tolist() == [0, 1, 2, 3]
    assert rb.open(tmp_path / "counter").metadata["environment_specs"]["action_spec"]["maximum"] == 1e4


class TestDmEnvContract(test_utils.EnvironmentTestMixin, unittest.TestCase):
    def make_object_under_test(self):
        return rb.record(DmCounterEnv(), self.enterContext(tempfile.TemporaryDirectory()) + "/counter")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1", "FrozenLake-v1"])
def test_record_passes_gymnasium_env_checker(name, tmp_path):
    with rb.record(gymnasium.make(name), tmp_path / "checked") as env:
        check_env(env, skip_render_check=True)
    assert_source_contract(rb.open(tmp_path / "checked").source)


def test_record_stores_seed_and_spec_that_replay_episode(tmp_path):
    with rb.record(gymnasium.make("CartPole-v1"), tmp_path / "pole") as env:
        run_steps(env, 5, seed=7, options={"low": -0.01, "high": 0.01})
    dataset = rb.open(tmp_path / "pole")
    episode_metadata, replay_env = (
        dataset[0]["episode_metadata"],
        gymnasium.make(EnvSpec.from_json(dataset.metadata["env_spec"])),
    )
    observations = [
        replay_env.reset(seed=int(episode_metadata["seed"]), options=episode_metadata["options"])[0],
        *(replay_env.step(0)[0] for _ in "12345"),
    ]
    assert np.array_equal(dataset[0].steps["observation"], observations)


def test_record_marks_early_reset_truncated_and_close_invalid(tmp_path):
    with rb.record(gymnasium.make("CartPole-v1"), tmp_path / "pole") as env:
        run_steps(env, 0)
        run_steps(env, 2, seed=2**70)
        run_steps(env, 3)
    truncated_episode, invalid_episode = rb.open(tmp_path / "pole")
    assert (len(truncated_episode), truncated_episode["ending/truncated"], truncated_episode["invalid"]) == (
        3,
        True,
        False,
    )
    assert (len(invalid_episode), invalid_episode["ending/truncated"], invalid_episode["invalid"]) == (4, False, True)
    assert truncated_episode["episode_metadata/long_seed"] == str(2**70)


def test_record_keeps_steps_before_environment_error(tmp_path):
    with rb.record(gymnasium.make("CartPole-v1"), tmp_path / "pole") as env:
        run_steps(env, 2)
        with pytest.raises(AssertionError):
            env.step(7)
        with pytest.raises(rb.UsageError, match="Call reset"):
            env.step(0)
    (episode,) = rb.open(tmp_path / "pole")
    assert (episode.steps["action"].tolist(), episode["invalid"]) == ([0, 0, 0], True)


def test_record_preserves_values_outside_their_space(tmp_path):
    with rb.record(gymnasium.make("Pendulum-v1", max_episode_steps=1), tmp_path / "swing") as env:
        for action in ([0.5], np.float64([0.1])):
            env.reset()
            env.step(action)
    assert [episode.steps["action"][0, 0] for episode in rb.open(tmp_path / "swing")] == [0.5, 0.1]


@pytest.mark.parametrize("is_vector_env", [False, True])
def test_record_supports_autoreset_environments(is_vector_env, tmp_path):
    def make_env():
        return gymnasium.make("CartPole-v1", max_episode_steps=3)

    if is_vector_env:
        env = gymnasium.vector.SyncVectorEnv([lambda: rb.record(make_env(), tmp_path / "pole")] * 2)
    else:
        env = rb.record(gymnasium.wrappers.Autoreset(make_env()), tmp_path / "pole")
    env.reset(seed=0)
    for _ in range(7):
        env.step(np.zeros(2, int) if is_vector_env else 0)
    env.close()
    dataset = rb.open(tmp_path / "pole")
    assert [len(episode) for episode in dataset] == [4] * (4 if is_vector_env else 2)
    assert all(np.abs(episode.steps["observation"][0]).max() <= 0.05 for episode in dataset)


def test_record_masks_infos_that_appear_only_in_last_step(tmp_path):
    env = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("CartPole-v1", max_episode_steps=2))
    with rb.record(env, tmp_path / "pole", step_fn=lambda timestep, action, env: timestep.truncated) as env:
        run_steps(env, 2)
    steps = rb.open(tmp_path / "pole")[0].steps
    assert steps["infos"]["episode"]["l"].tolist() == [0, 0, 2]
    assert steps["present"]["infos"]["episode"]["l"].tolist() == steps["infos"]["custom"].tolist() == [0, 0, 1]


def test_record_rejects_different_environment_before_first_step(tmp_path):
    with rb.record(gymnasium.make("CartPole-v1"), tmp_path / "pole") as env:
        run_steps(env, 2)
    with pytest.raises(rb.DataError, match=r"environment CartPole-v1 .* found Acrobot-v1"):
        rb.record(gymnasium.make("Acrobot-v1"), tmp_path / "pole")


def test_record_rejects_vector_env_and_non_environment(tmp_path):
    with pytest.raises(rb.UsageError, match="SyncVectorEnv"):
        rb.record(gymnasium.make_vec("CartPole-v1"), tmp_path / "pole")
    with pytest.raises(rb.UsageError, match="EpisodeWriter"):
        rb.record("CartPole-v1", tmp_path / "pole")


class ScriptedInfoEnv(gymnasium.Env):
    """Ends an episode at every step. Resets and steps return successive items of `infos`."""

    observation_space = gymnasium.spaces.Discrete(1)
    action_space = gymnasium.spaces.Tuple([gymnasium.spaces.Discrete(2)] * 2)

    def __init__(self, infos, rewards=(0.0,) * 9):
        self.infos, self.rewards = iter(infos), iter(rewards)

    def reset(self, *, seed=None, options=None):
        return 0, next(self.infos)

    def step(self, action):
        return 0, next(self.rewards), True, False, next(self.infos)


def record_infos(directory, values):
    with rb.record(ScriptedInfoEnv({"x": value} for value in values), directory) as env:
        for _ in range(len(values) // 2):
            env.reset()
            env.step((0, 0))


def read_present_infos(directory):
    """Return the present infos of each step in `directory`, as read by stock TFDS."""
    step_infos = []
    for episode in read_with_tfds(directory / "1.0.0"):
        masks = flatten_tree(episode["steps"].get("present", {}).get("infos", {}))
        infos = flatten_tree(episode["steps"]["infos"]).items()
        step_infos += [
            {path: np.asarray(column[t]).tolist() for path, column in infos if path not in masks or masks[path][t]}
            for t in (0, 1)
        ]
    return step_infos


@pytest.mark.slow
@pytest.mark.parametrize("should_reopen", [False, True])
@pytest.mark.parametrize(
    ("first_value", "second_value", "expected"),
    [
        (1, "far", [{"x": 1}, {"x#text": b"far"}]),
        (0.0, np.ones((1, 2)), [{"x": 0.0}, {"x#number_2d": [[1, 1]]}]),
        (1, {"a": 2}, [{"x": 1}, {"x#group/a": 2}]),
        (1, (2, 3), [{"x": 1}, {"x#group/0": 2, "x#group/1": 3}]),
        ({"a": 2}, 1, [{"x/a": 2}, {"x#number": 1}]),
    ],
)
def test_record_stores_info_of_different_type_class_in_sibling_field(
    first_value, second_value, expected, should_reopen, tmp_path
):
    value_indices_by_recording = [[0, 0], [1, 0], [1, 1]] if should_reopen else [[0, 1, 1, 1, 0, 0]]
    for value_indices in value_indices_by_recording:
        record_infos(tmp_path / "odd", [(first_value, second_value)[value_index] for value_index in value_indices])
    actual = read_present_infos(tmp_path / "odd")
    assert actual == [
        expected[value_index] for value_indices in value_indices_by_recording for value_index in value_indices
    ]


@pytest.mark.parametrize("values", [(1, 2**70), (0.5, 2**60 + 1), (-1, 2**63 + 1)])
def test_record_stores_unrepresentable_integers_as_text(values, tmp_path):
    record_infos(tmp_path / "large", values)
    assert read_present_infos(tmp_path / "large") == [{"x": str(value).encode()} for value in values]


def test_record_accepts_all_gymnasium_action_and_reward_types(tmp_path):
    with rb.record(ScriptedInfoEnv([{}] * 6, [0, np.float32([0.5]), np.array(2.0)]), tmp_path / "forms") as env:
        for action in ((0, 1), [0, 1], np.array([0, 1])):
            env.reset()
            env.step(action)
    steps = [episode.steps for episode in rb.open(tmp_path / "forms")]
    assert [(episode_steps["action"]["1"][0], episode_steps["reward"][0]) for episode_steps in steps] == [
        (1, 0),
        (1, 0.5),
        (1, 2),
    ]
