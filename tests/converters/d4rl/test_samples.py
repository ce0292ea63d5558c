"""Tests on published D4RL files, with TFDS's D4RL builder as the reference."""

import h5py
import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.episodes.schema import flatten_tree
from tests.support.flat_files import describe_file_contents


def list_sample_files(samples, pattern):
    paths = [file for file in sorted(samples.glob(f"d4rl/{pattern}")) if file.name != "scoring.hdf5"]
    assert paths
    return paths


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", [None, 7])
def test_d4rl_round_trip_preserves_every_sample(samples, tmp_path, shuffle):
    for index, original_path in enumerate(list_sample_files(samples, "*/*")):
        rlds_output = rb.convert(original_path, tmp_path / f"data{index}", shuffle=shuffle)
        conversion = rb.convert(rlds_output, tmp_path / f"{index}.hdf5", "d4rl")
        assert describe_file_contents(conversion.path) == describe_file_contents(original_path), original_path
        assert rb.verify(original_path, rlds_output), original_path


@pytest.mark.parametrize(
    ("pattern", "episode_count"),
    [("agilerl-cartpole/*", 1582), ("guda-maze2d-umaze/*", 137), ("tfds-antmaze/*", 11), ("tfds-adroit-*/*", 24)],
)
def test_d4rl_source_finds_expected_episode_count(samples, pattern, episode_count):
    assert sum(len(rb.open(file)) for file in list_sample_files(samples, pattern)) == episode_count


def test_antmaze_rule_splits_v0_sample_after_row_1000(samples):
    assert [len(episode) for episode in rb.open(samples / "d4rl/tfds-antmaze/antmaze-large-play-v0.hdf5")] == [
        1001,
        997,
    ]


def test_d4rl_source_matches_tfds_except_final_observation(samples):
    from tensorflow_datasets.d4rl import dataset_utils

    tfds_mismatch_count = 0
    for file in list_sample_files(samples, "tfds-mujoco-*/*") + list_sample_files(samples, "tfds-adroit-*/*"):
        with h5py.File(file) as hdf5_file:
            next_observations = hdf5_file["next_observations"][()] if "next_observations" in hdf5_file else None
        row_offset = 0
        for episode, (_, tfds_episode) in zip(rb.open(file), dataset_utils.generate_examples(str(file)), strict=True):
            actual_steps, tfds_steps = flatten_tree(episode.steps), flatten_tree(tfds_episode["steps"])
            if next_observations is not None:
                row_offset += len(episode) - 1
                tfds_mismatch_count += not np.array_equal(
                    tfds_steps["observation"][-1], next_observations[row_offset - 1]
                )
                tfds_steps["observation"][-1] = next_observations[row_offset - 1]
            assert actual_steps.keys() == tfds_steps.keys()
            for path, column in tfds_steps.items():
                np.testing.assert_array_equal(actual_steps[path], column, err_msg=f"{file} {path}")
    assert tfds_mismatch_count
