"""The environment spec that a recording stores, and the rejection of different environments."""

import gymnasium
import numpy as np
import pytest
from dm_env import specs
from gymnasium import wrappers
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.envs.registration import EnvSpec

import rlds_builders as rb
from tests.recording.environments import DmCounterEnv, play_episode

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot store")


def make_pendulum(g=2.0, step_limit=5, scale=2, clip=-3.0):
    env = gymnasium.make("Pendulum-v1", g=g, max_episode_steps=step_limit)
    env = wrappers.TransformReward(env, lambda reward: scale * reward) if scale else env
    return wrappers.ClipReward(env, clip, 0.0) if clip else env


def run_seeded_episode(env):
    """Return the observations and rewards of one seeded episode of `env`."""
    observations_and_rewards, is_truncated = [env.reset(seed=0)[0].tolist()], False
    while not is_truncated:
        observation, reward, _, is_truncated, _ = env.step(np.float32([0.5]))
        observations_and_rewards += [observation.tolist(), float(reward)]
    return observations_and_rewards


def record_dataset(env, target):
    with rb.record(env, target) as recording_env:
        run_seeded_episode(recording_env)
    return rb.open(target)


def test_record_omits_only_wrapper_with_lambda(tmp_path):
    with pytest.warns(UserWarning, match="cannot store the wrapper TransformReward") as caught_warnings:
        dataset = record_dataset(make_pendulum(), tmp_path / "swing")
    assert caught_warnings[0].filename == __file__
    with pytest.warns(UserWarning, match="lacks the wrapper TransformReward"):
        assert run_seeded_episode(dataset.recover_environment()) == run_seeded_episode(make_pendulum(scale=None))


@pytest.mark.filterwarnings("error:.*(cannot store|lacks)")
@pytest.mark.parametrize(
    "make_env",
    [
        lambda: make_pendulum(g=np.float32(2), scale=None),
        lambda: wrappers.RescaleAction(make_pendulum(scale=None), np.float32([-1]), np.float32([1])),
        lambda: wrappers.ReshapeObservation(make_pendulum(scale=None), (3, 1)),
        lambda: wrappers.TimeLimit(make_pendulum(scale=None), 9),
        lambda: wrappers.TimeLimit(make_pendulum(scale=None), 3),
        lambda: wrappers.TimeLimit(wrappers.MaxAndSkipObservation(make_pendulum(step_limit=50, scale=None), 4), 3),
    ],
)
def test_recover_environment_replays_episode(make_env, tmp_path):
    record_dataset(make_env(), tmp_path / "swing")
    exported_dataset = rb.open(rb.convert(tmp_path / "swing", tmp_path / "copy-v0", to="minari"))
    assert run_seeded_episode(exported_dataset.recover_environment()) == run_seeded_episode(make_env())


def test_recover_environment_handles_callable_entry_point_and_option(tmp_path, monkeypatch):
    def build_env(g, on_step=None):
        return wrappers.TransformReward(PendulumEnv(g=g), lambda reward: -reward)

    monkeypatch.setitem(gymnasium.registry, "Own-v0", EnvSpec("Own-v0", build_env, max_episode_steps=4))
    with pytest.warns(UserWarning, match="cannot store the option on_step"):
        dataset = record_dataset(gymnasium.make("Own-v0", g=2.0, on_step=print), tmp_path / "own")
    with pytest.warns(UserWarning, match="lacks the option on_step, which"):
        assert run_seeded_episode(dataset.recover_environment()) == run_seeded_episode(gymnasium.make("Own-v0", g=2.0))


@pytest.mark.parametrize(
    ("other_options", "message"),
    [
        ({"g": 9.0}, "option g = 2.0"),
        ({"scale": None}, "wrappers"),
        ({"scale": 3}, "functions"),
        ({"clip": -1.0}, "ClipReward"),
    ],
)
def test_record_and_merge_reject_different_environment(other_options, message, tmp_path):
    first_dataset, second_dataset = (
        record_dataset(make_pendulum(), tmp_path / "first"),
        record_dataset(make_pendulum(**other_options), tmp_path / "second"),
    )
    with pytest.raises(rb.DataError, match=message):
        rb.record(make_pendulum(**other_options), tmp_path / "first")
    with pytest.raises(rb.DataError, match=message):
        rb.merge(first_dataset, second_dataset)
    assert (
        len(record_dataset(make_pendulum(), tmp_path / "first"))
        == len(rb.merge(first_dataset, second_dataset, force=True))
        == 2
    )


def test_record_rejects_different_step_limit_that_merge_accepts(tmp_path):
    first_dataset, second_dataset = (
        record_dataset(make_pendulum(), tmp_path / "first"),
        record_dataset(make_pendulum(step_limit=6), tmp_path / "second"),
    )
    with pytest.raises(rb.DataError, match="step limit 5"):
        rb.record(make_pendulum(step_limit=6), tmp_path / "first")
    assert len(record_dataset(make_pendulum(), tmp_path / "first")) == len(rb.merge(first_dataset, second_dataset)) == 2


def test_record_ignores_passive_wrapper_when_comparing_environments(tmp_path):
    record_dataset(make_pendulum(), tmp_path / "swing")
    assert len(record_dataset(wrappers.RecordEpisodeStatistics(make_pendulum()), tmp_path / "swing")) == 2


def test_record_distinguishes_environments_without_spec(tmp_path):
    record_dataset(wrappers.TimeLimit(PendulumEnv(), 3), tmp_path / "swing")
    with pytest.raises(rb.DataError, match="step limit 3"):
        rb.record(wrappers.TimeLimit(PendulumEnv(), 4), tmp_path / "swing")
    other_env = DmCounterEnv()
    other_env.action_spec = lambda: specs.BoundedArray((1,), np.float32, 0, 1)
    with rb.record(DmCounterEnv(), tmp_path / "counter") as env:
        play_episode(env, 0)
    with pytest.raises(rb.DataError, match="action spec"):
        rb.record(other_env, tmp_path / "counter")
