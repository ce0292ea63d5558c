"""A stock TFDS builder returns the episodes that were stored when it was created, regardless of later recording."""

import json
import os
import shutil

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

import rlds_builders as rb
from rlds_builders.rlds import appender

pytestmark = pytest.mark.usefixtures("no_min_shard_count")


def add_episode(writer, episode_index, **fields):
    writer.add_episode({"observation": np.full((2, 4), episode_index), "action": [0]} | fields)


def read_indices(builder, split="train", **config):
    """Read without TFDS's cardinality check, so that extra episodes are returned rather than rejected."""
    read_config = tfds.ReadConfig(assert_cardinality=False, interleave_cycle_length=1, try_autocache=False, **config)
    episodes = builder.as_dataset(split, read_config=read_config, decoders={"steps": tfds.decode.SkipDecoding()})
    return [int(episode["steps"]["observation"][0, 0]) for episode in episodes]


def read_indices_with_rb(path):
    return [int(episode.steps["observation"][0, 0]) for episode in rb.open(path)]


def test_tfds_builder_created_at_any_commit_returns_snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr(appender, "MAX_OPEN_SHARD_BYTES", 1200)
    builders, replace = {}, os.replace
    with rb.EpisodeWriter(tmp_path / "live", durable=False) as writer:
        add_episode(writer, 0)

        def make_builder_and_replace(*paths):
            builder = tfds.builder_from_directory(writer.path)
            builders[tuple(builder.info.splits["train"].shard_lengths)] = builder
            replace(*paths)

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", make_builder_and_replace)
            for episode_index in range(1, 6):
                add_episode(writer, episode_index)
    assert set(map(sum, builders)) >= {1, 2, 3, 4, 5}
    for shard_lengths, builder in builders.items():
        assert read_indices(builder) == list(range(sum(shard_lengths)))
    shard_lengths = tfds.builder_from_directory(writer.path).info.splits["train"].shard_lengths
    assert min(shard_lengths) > 1
    assert len(list(writer.path.glob("*.tfrecord*"))) == len(shard_lengths)


def test_tfds_builder_slices_and_shards_open_shard(tmp_path):
    with rb.EpisodeWriter(tmp_path / "live", durable=False) as writer:
        add_episode(writer, 0)
        writer.checkpoint()
        for episode_index in range(1, 4):
            add_episode(writer, episode_index)
        builder = tfds.builder("live:1.0.0", data_dir=tmp_path)
        add_episode(writer, 4)
        assert builder.info.splits["train"].num_examples == 4
        assert sum(1 for _ in builder.as_dataset("train")) == 4
        assert [read_indices(builder, split) for split in tfds.even_splits("train", 2)] == [[0, 1], [2, 3]]
        assert read_indices(builder, "train[-1:]") == [3]
        assert read_indices(builder, input_context=tf.distribute.InputContext(2, 1)) == [1, 2, 3]


def test_tfds_builder_continues_after_field_is_added(tmp_path):
    with rb.EpisodeWriter(tmp_path / "live", durable=False) as writer:
        add_episode(writer, 0)
        add_episode(writer, 1)
        builder = tfds.builder_from_directory(writer.path)
        add_episode(writer, 2)
        add_episode(writer, 3, speed=np.ones(2))
    assert read_indices(builder) == [0, 1]


def test_tfds_builder_fails_after_dtype_promotion(tmp_path):
    """TFDS would decode the bytes of the float64 values as uint64."""
    with rb.EpisodeWriter(tmp_path / "live", {"count": rb.Field("uint64", (None,))}, strict=False) as writer:
        add_episode(writer, 0, count=np.full((2, 1), 7, np.uint64))
        builder = tfds.builder_from_directory(writer.path)
        add_episode(writer, 1, count=np.full((2, 1), 0.1))
    with pytest.raises(tf.errors.NotFoundError):
        read_indices(builder)
    assert read_indices(tfds.builder_from_directory(writer.path)) == [0, 1]


def test_tfds_builder_from_directories_reads_open_shard_in_any_order(tmp_path):
    with rb.EpisodeWriter(tmp_path / "closed") as closed_writer:
        add_episode(closed_writer, 0)
        add_episode(closed_writer, 1)
    with rb.EpisodeWriter(tmp_path / "live") as live_writer:
        add_episode(live_writer, 2)
        live_last_builder = tfds.builder_from_directories([str(closed_writer.path), str(live_writer.path)])
        live_first_builder = tfds.builder_from_directories([str(live_writer.path), str(closed_writer.path)])
        add_episode(live_writer, 3)
    assert read_indices(live_last_builder) == [0, 1, 2]
    assert read_indices(live_last_builder, "train[1:]") == [1, 2]
    assert read_indices(live_first_builder) == [2, 0, 1]
    with pytest.raises(ValueError, match="examples_in_shard"):
        read_indices(live_first_builder, "train[:3]")


def test_writer_discards_uncommitted_bytes_of_killed_writer(tmp_path):
    with rb.EpisodeWriter(tmp_path / "live") as first_writer, rb.EpisodeWriter(tmp_path / "live") as second_writer:
        add_episode(first_writer, 0)
        add_episode(second_writer, 1)
        for episode_index, writer in enumerate((first_writer, second_writer), 2):
            with open(max(first_writer.path.glob("*.tfrecord-*")), "ab") as shard:
                shard.write(b"the start of a record")
            assert read_indices_with_rb(first_writer.path) == list(range(episode_index))
            add_episode(writer, episode_index)
    assert read_indices(tfds.builder_from_directory(first_writer.path)) == [0, 1, 2, 3]


@pytest.mark.parametrize("was_writing", [False, True])
@pytest.mark.parametrize("added_fields", [{}, {"speed": np.ones(2)}], ids=["same", "widened"])
def test_writer_resumes_open_shard_of_release_0_2(tmp_path, was_writing, added_fields):
    """Release 0.2 kept a copy of the open shard, and listed the copy instead of the shard during a write."""
    with rb.EpisodeWriter(tmp_path / "killed") as writer:
        add_episode(writer, 0)
        add_episode(writer, 1)
    (writer.path / "index/train-00000.npy").unlink()
    shutil.copy(writer.path / "killed-train.tfrecord-00000", writer.path / "killed-train.tfrecord-00001")
    if was_writing:
        with open(writer.path / "killed-train.tfrecord-00000", "ab") as shard:
            shard.write(b"the start of a record")
        info = json.loads((writer.path / "dataset_info.json").read_text())
        info["splits"][0]["shardLengths"] = ["0", "2"]
        (writer.path / "dataset_info.json").write_text(json.dumps(info))
    assert read_indices_with_rb(writer.path) == [0, 1]
    with rb.EpisodeWriter(writer.path) as resumed_writer:
        add_episode(resumed_writer, 2, **added_fields)
    assert read_indices_with_rb(writer.path) == [0, 1, 2]
    assert sum(1 for _ in tf.data.TFRecordDataset(list(map(str, writer.path.glob("*.tfrecord*"))))) == 3
