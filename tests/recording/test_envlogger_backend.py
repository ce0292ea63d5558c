import numpy as np
import pytest

import rlds_builders as rb
from tests.recording.environments import DmCounterEnv, assert_counter_episodes, play_episode
from tests.support.stock_tfds import read_with_tfds

envlogger = pytest.importorskip("envlogger", exc_type=ImportError)


class ActionPreservingEnv(DmCounterEnv):
    """Does not modify actions, because `EnvLogger` passes an action to its backend only after the step."""

    def step(self, action):
        return super().step(action.copy())


@pytest.mark.parametrize(
    "episode_fn", [None, lambda timestep, _, env: {"steps": env.step_index} if timestep.last() else None]
)
def test_envlogger_backend_stores_each_episode_when_it_ends(episode_fn, tmp_path):
    options = {"step_fn": lambda timestep, _, env: env.get_info(), "episode_fn": episode_fn, "metadata": {"agent": "a"}}
    options |= {"backend": rb.EnvloggerBackend, "data_directory": tmp_path / "log"}
    with envlogger.EnvLogger(ActionPreservingEnv(), **options) as env:
        for episode_index in range(3):
            play_episode(env, episode_index)
            assert len(rb.open(tmp_path / "log")) == episode_index + 1
    episodes = read_with_tfds(tmp_path / "log/1.0.0")
    assert_counter_episodes(episodes)
    assert episodes[1]["steps"]["infos"]["phys"]["qpos"][:, 0].tolist() == [1000, 1001]
    assert rb.open(tmp_path / "log").metadata.keys() == {"agent", "environment_specs"}
    if episode_fn:
        assert [episode["episode_metadata"]["steps"] for episode in episodes] == [3, 1, 5]


def test_envlogger_backend_instance_keeps_metadata_from_first_step(tmp_path):
    def get_episode_metadata(timestep, action, env):
        return {"number": env.episode_index} if timestep.first() else None

    with envlogger.EnvLogger(
        ActionPreservingEnv(), episode_fn=get_episode_metadata, backend=rb.EnvloggerBackend(tmp_path / "log")
    ) as env:
        for episode_index in range(3):
            play_episode(env, episode_index)
    episodes = read_with_tfds(tmp_path / "log/1.0.0")
    assert_counter_episodes(episodes)
    assert [episode["episode_metadata"]["number"] for episode in episodes] == [0, 1, 2]


def log_episodes(target, **options):
    with envlogger.EnvLogger(ActionPreservingEnv(), data_directory=str(target), **options) as env:
        for episode_index in range(3):
            play_episode(env, episode_index)


@pytest.mark.usefixtures("no_min_shard_count")
def test_envlogger_backend_accepts_riegeli_options(tmp_path):
    options = {"max_episodes_per_file": 2, "writer_options": "transpose,brotli:6", "flush_scheduler": lambda _: True}
    log_episodes(tmp_path / "log", backend=rb.EnvloggerBackend, **options)
    assert_counter_episodes(read_with_tfds(tmp_path / "log/1.0.0"))
    assert [shard.record_count for shard in rb.open(tmp_path / "log").source.shards["train"]] == [2, 1]


def test_envlogger_backend_accepts_tfds_options(tmp_path):
    import tensorflow_datasets as tfds

    config = tfds.rlds.rlds_base.DatasetConfig(
        name="log",
        observation_info={"pixels": tfds.features.Image(shape=(32, 32, 3), encoding_format="jpeg"), "text": np.str_},
        action_info=tfds.features.Tensor(shape=(1,), dtype=np.float64),
        reward_info=np.float64,
    )
    options = {"ds_config": config, "split_name": "val", "version": "0.0.2", "store_ds_metadata": False}
    log_episodes(tmp_path / "log", backend=rb.EnvloggerBackend, metadata={"agent": object()}, **options)
    actions = [episode["steps"]["action"][0] for episode in read_with_tfds(tmp_path / "log/0.0.2", "val")]
    assert (np.ravel(actions).tolist(), actions[0].dtype) == ([100, 1100, 2100], np.float64)
    dataset = rb.open(tmp_path / "log")
    assert (dataset.schema.steps["observation/pixels"].codec, dataset.metadata) == ("jpeg", {})


def test_envlogger_backend_discards_metadata_of_skipped_episode(tmp_path):
    from envlogger.backends import schedulers

    def get_episode_metadata(timestep, action, env):
        return {"number": env.episode_index} if timestep.first() else None

    log_episodes(
        tmp_path / "log",
        backend=rb.EnvloggerBackend,
        episode_fn=get_episode_metadata,
        scheduler=schedulers.NEpisodeScheduler(2),
    )
    assert [episode["episode_metadata/number"] for episode in rb.open(tmp_path / "log")] == [0, 2]


def test_envlogger_backend_appends_to_wrapper_recording(tmp_path):
    with rb.record(ActionPreservingEnv(), tmp_path / "log") as env:
        play_episode(env, 0)
    log_episodes(tmp_path / "log", backend=rb.EnvloggerBackend)
    assert len(rb.open(tmp_path / "log")) == 4
