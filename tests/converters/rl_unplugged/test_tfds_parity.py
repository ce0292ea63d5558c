"""Tests that use TFDS's RL Unplugged builders on local files as the oracle, and that document their bugs."""

import imagecodecs
import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.episodes.schema import flatten_tree
from rlds_builders.testing import assert_source_contract
from tests.support import rl_unplugged as rlu
from tests.support.stock_tfds import read_with_tfds


def iter_tfds_episodes(name, shard):
    """Yield each record of `shard` as TFDS's builder `name` parses it.

    The builder's `__init__` is skipped, because it may access a cloud storage bucket.
    """
    import tensorflow as tf
    import tensorflow_datasets as tfds
    from tensorflow_datasets.rl_unplugged.rlu_rwrl import rlu_rwrl

    family, _, config = name.partition("/")
    builder_class = tfds.builder_cls(family)
    builder = object.__new__(builder_class)
    builder._builder_config = builder_class.builder_configs.get(config)
    is_rwrl = family == "rlu_rwrl"
    for record in tf.data.TFRecordDataset(str(shard), "" if is_rwrl else "GZIP"):
        feature_descriptions = [rlu_rwrl.tf_example_to_feature_description(record)] if is_rwrl else []
        episode = flatten_tree(builder.tf_example_to_step_ds(record, *feature_descriptions))
        yield {path: np.array(values, bool if "/is_" in path else None) for path, values in episode.items()}


def pair_with_tfds_episodes(name, path, tmp_path):
    """Return each episode at `path` as a pair: the output of TFDS's builder `name`, and the converted episode."""
    source = rb.open(path).source
    assert_source_contract(source)
    converted_episodes = [flatten_tree(episode) for episode in read_with_tfds(rb.convert(path, tmp_path / "out"))]
    assert converted_episodes
    return list(zip(iter_tfds_episodes(name, source.info.files[0]), converted_episodes, strict=True))


def assert_same_steps(tfds_episode, converted_episode, row_slice=slice(None), excluded_paths=()):
    for path in (path for path in tfds_episode if path.startswith("steps/") and path[6:] not in excluded_paths):
        np.testing.assert_array_equal(
            converted_episode[path][row_slice].reshape(tfds_episode[path][row_slice].shape),
            tfds_episode[path][row_slice],
            path,
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "directory"),
    [("rlu_control_suite/cartpole_swingup", "control-suite"), ("rlu_locomotion/humanoid_corridor", "locomotion")],
)
def test_rl_unplugged_source_matches_tfds_for_control_and_locomotion(samples, tmp_path, name, directory):
    for tfds_episode, converted_episode in pair_with_tfds_episodes(name, samples / "rlu" / directory, tmp_path):
        assert_same_steps(tfds_episode, converted_episode, excluded_paths=["discount"])
        assert converted_episode["steps/discount"].tolist() == [*tfds_episode["steps/discount"][:-1], 0]
        assert converted_episode["episode_id"].decode() == str(tfds_episode["episode_id"])
        assert converted_episode["episode_metadata/timestamp"] == tfds_episode["timestamp"]


@pytest.mark.slow
@pytest.mark.parametrize("directory", ["atari", "atari-checkpoints"])
def test_rl_unplugged_source_matches_tfds_for_atari(samples, tmp_path, directory):
    for tfds_episode, converted_episode in pair_with_tfds_episodes("rlu_atari", samples / "rlu" / directory, tmp_path):
        tfds_episode["steps/observation"] = np.stack(
            [imagecodecs.png_decode(png) for png in tfds_episode["steps/observation"]]
        )
        row_count = len(tfds_episode["steps/action"])
        assert_same_steps(
            tfds_episode, converted_episode, slice(row_count), excluded_paths=["discount", "is_last", "is_terminal"]
        )
        assert converted_episode["steps/discount"].tolist() == [1, *tfds_episode["steps/discount"]]
        assert converted_episode["steps/is_terminal"].tolist() == [False, *tfds_episode["steps/is_terminal"]]
        assert (
            converted_episode["episode_id"].decode() == f"{tfds_episode['checkpoint_id']}_{tfds_episode['episode_id']}"
        )
        assert converted_episode["episode_metadata/episode_return"] == tfds_episode["episode_return"]


def test_rl_unplugged_source_aligns_atari_reward_before_score_change(samples, tmp_path):
    """A row's reward follows its observation, as in DeepMind's transitions, so it must not be shifted."""
    steps = read_with_tfds(rb.convert(samples / "rlu" / "atari-checkpoints", tmp_path / "out"))[1]["steps"]
    score_pixels = steps["observation"][1:-1, 72:78]
    score_change_steps = np.flatnonzero((score_pixels[1:] != score_pixels[:-1]).any(axis=(1, 2, 3))) + 2
    assert score_change_steps.tolist() == (np.flatnonzero(steps["reward"]) + 2).tolist()


@pytest.mark.slow
def test_rl_unplugged_source_matches_tfds_for_dmlab(samples, tmp_path):
    for tfds_episode, converted_episode in pair_with_tfds_episodes(
        "rlu_dmlab_rooms_select_nonmatching_object/training_0", samples / "rlu/dmlab", tmp_path
    ):
        assert_same_steps(tfds_episode, converted_episode, excluded_paths=["observation/last_action"])
        action_indices = converted_episode["steps/observation/last_action"].argmax(axis=1)
        assert (
            action_indices.tolist()
            == tfds_episode["steps/observation/last_action"].tolist()
            == [0, *converted_episode["steps/action"][:-1]]
        )
        assert converted_episode["episode_id"].decode() == str(tfds_episode["episode_id"])
        assert converted_episode["episode_metadata/episode_return"] == tfds_episode["episode_return"]


def test_rl_unplugged_source_matches_tfds_for_rwrl(samples, tmp_path):
    for tfds_episode, converted_episode in pair_with_tfds_episodes("rlu_rwrl", samples / "rlu" / "rwrl", tmp_path):
        assert_same_steps(tfds_episode, converted_episode, slice(-1))
        assert_same_steps(tfds_episode, converted_episode, excluded_paths=["action", "is_terminal"])
        # TFDS moves the first row's placeholders to the end, where their discount makes a timeout terminal.
        assert (tfds_episode["steps/action"][-1], tfds_episode["steps/is_terminal"][-1]) == (-1, True)
        assert (converted_episode["steps/action"][-1], converted_episode["steps/is_terminal"][-1]) == (0, False)
        assert converted_episode["steps/reward"].sum() == pytest.approx(tfds_episode["episode_return"])


@pytest.mark.parametrize("directory", ["control-suite", "rwrl"])
def test_rl_unplugged_source_aligns_cartpole_action_with_next_velocity_change(samples, directory):
    steps = rb.open(samples / "rlu" / directory)[0].steps
    force, velocity_change = steps["action"][:-1, 0], np.diff(steps["observation"]["velocity"][:, 0])
    correlations = {shift: np.corrcoef(np.roll(force, shift), velocity_change)[0, 1] for shift in (-1, 0, 1)}
    assert max(correlations, key=correlations.get) == 0


def test_rl_unplugged_source_keeps_last_atari_reward_that_tfds_puts_on_last_step(tmp_path):
    ((tfds_episode, converted_episode),) = pair_with_tfds_episodes(
        "rlu_atari", rlu.write_shard(tmp_path / "run", [rlu.make_atari_record(0, discount=0)]), tmp_path
    )
    assert tfds_episode["steps/reward"][~tfds_episode["steps/is_last"]].tolist() == [200, 201]
    assert converted_episode["steps/reward"][~converted_episode["steps/is_last"]].tolist() == [200, 201, 202]


def test_rl_unplugged_source_avoids_early_rwrl_terminal_and_placeholder_reward_of_tfds(tmp_path):
    ((tfds_episode, converted_episode),) = pair_with_tfds_episodes(
        "rlu_rwrl", rlu.write_shard(tmp_path / "run", [rlu.make_rwrl_record(0, 1000, 0)], ""), tmp_path
    )
    assert np.flatnonzero(tfds_episode["steps/is_terminal"]).tolist() == [999, 1000]
    assert np.flatnonzero(converted_episode["steps/is_terminal"]).tolist() == [1000]
    assert tfds_episode["episode_return"] == converted_episode["steps/reward"].sum() + 7


def test_rl_unplugged_source_keeps_touch_observation_that_tfds_omits(tmp_path):
    widths = {"position": 4, "velocity": 3, "touch": 2, "target_position": 2, "dist_to_target": 1}
    record = rlu.make_control_record(0) | {
        f"observation/{name}": np.arange(4.0 * width) for name, width in widths.items()
    }
    shard = rlu.write_shard(tmp_path / "run", [record | {"action": np.zeros(8)}])
    ((tfds_episode, converted_episode),) = pair_with_tfds_episodes(
        "rlu_control_suite/finger_turn_hard", shard, tmp_path
    )
    assert "steps/observation/touch" not in tfds_episode
    assert converted_episode["steps/observation/touch"].shape == (4, 2)
