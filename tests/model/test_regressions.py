"""Minimal regression tests for bugs that the state machine found."""

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest

import rlds_builders as rb
from tests.model import model
from tests.model.comparison import assert_same_episodes
from tests.model.initial_datasets import OriginSpec, create_dataset
from tests.model.lerobot_reader import read_lerobot


def make_episodes(instructions):
    """Return a dataset with an episode for each list of instructions."""
    return rb.from_episodes(
        {
            "observation": {"state": np.full((len(texts), 3), index, np.float32)},
            "action": np.arange(1, 3 * len(texts) + 1, dtype=np.float32).reshape(-1, 3),
            "reward": np.ones(len(texts), np.float32),
            "language_instruction": np.array(texts),
        }
        for index, texts in enumerate(instructions)
    )


@pytest.mark.parametrize("to", ["d4rl", "table"])
def test_convert_shuffles_a_source_without_random_access(to, tmp_path):
    expected, _ = create_dataset(OriginSpec("lerobot", None, False, False), 1, tmp_path / "source")
    output = rb.convert(tmp_path / "source", tmp_path / "output", to, shuffle=0)
    assert len(rb.open(output)) == len(expected.episodes)
    assert rb.verify(tmp_path / "source", output)


def test_lerobot_task_table_omits_task_of_dropped_step(tmp_path):
    source = rb.convert(make_episodes([["push", "open", "push"]]), tmp_path / "source", "lerobot", fps=10)
    subsampled_dataset = rb.open(source, restore=False).every(2, delta_dims="none")
    assert list(subsampled_dataset.metadata["tasks"].values()) == ["push"]
    (episode,) = read_lerobot(rb.convert(subsampled_dataset, tmp_path / "output", "lerobot").path)
    assert episode["instruction"] == ["push", "push"]


def test_lerobot_export_of_restored_chunks_has_timestamps_within_their_videos(tmp_path):
    expected, _ = create_dataset(OriginSpec("lerobot", "video", False, False), 1, tmp_path / "source")
    chunks = rb.convert(tmp_path / "source", tmp_path / "chunks", "lerobot", split_episodes=2)
    output = rb.convert(chunks.path, tmp_path / "output", "lerobot")
    assert_same_episodes(read_lerobot(output.path), model.split_into_chunks(expected, 2), "lerobot")


def test_lerobot_export_writes_info_that_was_read_from_hdf5_arrays(tmp_path):
    expected, _ = create_dataset(OriginSpec("lerobot", None, False, False), 1, tmp_path / "source")
    d4rl_conversion = rb.convert(tmp_path / "source", tmp_path / "flat.hdf5", "d4rl")
    output = rb.convert(d4rl_conversion.path, tmp_path / "output", "lerobot", restore=False, fps=expected.fps)
    assert_same_episodes(read_lerobot(output.path), expected, "lerobot")


def test_merged_lerobot_metadata_has_the_rate_after_every(tmp_path):
    for seed in (1, 2):
        expected, _ = create_dataset(OriginSpec("lerobot", None, False, False), seed, tmp_path / str(seed))
    subsampled_dataset = rb.merge(tmp_path / "1", tmp_path / "2").every(3, delta_dims="none")
    assert subsampled_dataset.metadata["fps"] == subsampled_dataset.schema.fps == expected.fps / 3


def test_chunk_padding_step_omits_ending_flag_of_next_chunk(tmp_path):
    episode = {"observation": np.ones((4, 2)), "action": np.ones((3, 2)), "terminated": np.arange(3) == 2}
    chunks = rb.open(rb.convert(rb.from_episodes([episode]), tmp_path / "source").path, split_episodes=2)
    assert [chunk.steps["terminated"].tolist() for chunk in chunks] == [[False, False, False], [True, False]]
    table = rb.open(rb.convert(chunks, tmp_path / "steps.parquet", "table").path, restore=False)
    assert [chunk["ending/terminated"] for chunk in table] == [False, True]


def create_episodes(*action_counts):
    return rb.from_episodes(
        {"observation": np.zeros((action_count + 1, 2), np.float32), "action": np.ones((action_count, 2), np.float32)}
        for action_count in action_counts
    )


def test_split_episodes_repeats_no_id_of_a_stored_chunk(tmp_path):
    unchunked_conversion = rb.convert(create_episodes(4), tmp_path / "whole")
    merged_conversion = rb.convert(
        rb.merge(unchunked_conversion, rb.open(unchunked_conversion, split_episodes=2)), tmp_path / "merged"
    )
    ids = [episode["episode_id"] for episode in rb.open(merged_conversion, split_episodes=3)]
    assert len(set(ids)) == len(ids) == 4
    assert ids[2:] == [episode["episode_id"] for episode in rb.open(merged_conversion)[1:]]


def test_lerobot_export_moves_a_stored_truncation_flag_with_the_ending(tmp_path):
    first_conversion = rb.convert(
        create_episodes(4).map(lambda episode: episode[:-1]), tmp_path / "first", "lerobot", fps=36
    )
    shortened_dataset = rb.open(first_conversion, restore=False).map(lambda episode: episode[:-1])
    (file,) = rb.convert(shortened_dataset, tmp_path / "second", "lerobot").path.glob("data/*/*.parquet")
    assert pq.read_table(file)["next.truncated"].to_pylist() == [False, False, True]


@pytest.mark.parametrize("format", ["minari", "robomimic"])
def test_every_updates_the_rate_in_unrestored_metadata(tmp_path, format):
    lerobot = rb.convert(create_episodes(4), tmp_path / "lerobot", "lerobot", fps=36)
    export = rb.convert(rb.open(lerobot, restore=False), tmp_path / "data-v0", format)
    assert rb.open(export, restore=False).every(2, delta_dims="none").metadata["fps"] == 18


def test_slice_drops_the_task_that_only_padding_refers_to(tmp_path):
    values = np.ones((3, 2), np.float32)
    episodes = [
        {"observation": values, "action": values, "terminated": np.arange(3) == 2, "language_instruction": [text] * 3}
        for text in ("private", "public")
    ]
    lerobot = rb.convert(rb.from_episodes(episodes), tmp_path / "lerobot", "lerobot", fps=10)
    d4rl_conversion = rb.convert(rb.open(lerobot, restore=False), tmp_path / "flat.hdf5", "d4rl")
    assert list(rb.open(d4rl_conversion, restore=False)[1:].metadata["tasks"].values()) == ["public"]


def test_d4rl_export_keeps_a_rate_that_was_added_to_an_intact_source(tmp_path):
    expected, _ = create_dataset(OriginSpec("d4rl", None, False, False), 1, tmp_path / "source.hdf5")
    rlds = rb.convert(tmp_path / "source.hdf5", tmp_path / "rlds")
    lerobot = rb.convert(rlds.path, tmp_path / "lerobot", "lerobot", fps=expected.fps)
    assert rb.open(rb.convert(lerobot.path, tmp_path / "output.hdf5", "d4rl")).schema.fps == expected.fps


def test_minari_export_truncates_an_appended_episode_without_final_observation(tmp_path):
    first = rb.convert(create_episodes(3), tmp_path / "first-v0", "minari")
    target = rb.convert(rb.open(first, restore=False), tmp_path / "target-v0", "minari").path
    values = np.ones((3, 2), np.float32)
    rb.append(rb.from_episodes([{"observation": values, "action": values, "reward": values[:, 0]}]), target)
    with h5py.File(target / "data/main_data.hdf5") as file:
        assert file["episode_1/truncations"][()].tolist() == [False, True]
