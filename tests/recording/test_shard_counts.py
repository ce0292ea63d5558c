"""A recording has enough shards to be partitioned among input pipelines, as `tf.distribute` does."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

import rlds_builders as rb


@pytest.mark.slow
@pytest.mark.parametrize("episodes_by_actor", [[3], [130], [119, 6, 5]])
def test_writer_shards_partition_evenly_among_three_pipelines(tmp_path, episodes_by_actor):
    for episode_count in episodes_by_actor:
        with rb.EpisodeWriter(tmp_path / "data", durable=False) as writer:
            for _ in range(episode_count):
                writer.add_episode({"observation": np.zeros(2, np.float32)})
    builder, pipeline_counts = tfds.builder_from_directory(writer.path), []
    for pipeline_index in range(3):
        config = tfds.ReadConfig(input_context=tf.distribute.InputContext(3, pipeline_index))
        pipeline_counts.append(sum(1 for _ in builder.as_dataset("train", read_config=config)))
    assert sum(pipeline_counts) == sum(episodes_by_actor)
    assert max(pipeline_counts) <= 1.25 * min(pipeline_counts)
