"""Reading with unmodified TFDS, the oracle for all RLDS output."""

import os

import numpy as np


def read_with_tfds(directory, split="train", **options):
    """Return the episodes of `split` in stored order, each as a nested dict whose `steps` are stacked into columns."""
    import tensorflow as tf
    import tensorflow_datasets as tfds

    config = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    builder = tfds.builder_from_directory(os.fspath(directory))
    episodes = []
    for episode in builder.as_dataset(split=split, read_config=config, **options):
        steps = episode.pop("steps")
        if isinstance(steps, tf.data.Dataset):
            steps = tf.nest.map_structure(_stack_rows, *steps.as_numpy_iterator())
        else:
            steps = tfds.as_numpy(steps)
        episodes.append({"steps": steps, **tfds.as_numpy(episode)})
    return episodes


def _stack_rows(*rows):
    if isinstance(rows[0], bytes) or len({np.shape(row) for row in rows}) > 1:
        return np.fromiter(rows, object)
    return np.stack(rows)
