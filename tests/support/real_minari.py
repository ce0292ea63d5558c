"""Writing and reading with the Minari library, the oracle for its formats."""

import os
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
from gymnasium import spaces
from minari import EpisodeData, MinariDataset, create_dataset_from_buffers
from minari.data_collector import EpisodeBuffer

from rlds_builders.episodes.schema import flatten_tree
from rlds_builders.testing import assert_same_bits

COUNTER_DATASETS_DIRECTORY = Path(__file__).parents[1] / "data" / "minari"
FORMAT_BY_CONTAINER = {"hdf5": "minari", "arrow": "minari-arrow", "parquet": "minari-parquet"}
_STORAGE_METADATA_KEYS = {"data_format", "dataset_size", "jpeg_encoding", "dataset_id"}


def make_episode_buffer(action_count=3, start=0.0, **changes):
    """Return an episode whose observations count up from `start`. `changes` override its fields."""
    values = start + np.arange(action_count + 1.0)
    fields = {
        "observations": np.stack([values, values + 0.1], axis=1),
        "actions": (values[:-1, None] + 100).astype(np.float32),
        "rewards": values[:-1] + 200,
        "terminations": np.arange(action_count) == action_count - 1,
        "truncations": np.zeros(action_count, bool),
        "infos": {},
    }
    return EpisodeBuffer(**fields | changes)


def create_minari_dataset(root, buffers, container="hdf5", dataset_id="made-v0", **options):
    options.setdefault("observation_space", spaces.Box(-np.inf, np.inf, (2,), np.float64))
    options.setdefault("action_space", spaces.Box(-np.inf, np.inf, (1,), np.float32))
    with mock.patch.dict(os.environ, MINARI_DATASETS_PATH=str(root)), warnings.catch_warnings(action="ignore"):
        create_dataset_from_buffers(dataset_id, buffers, data_format=container, **options)
    return root / dataset_id


def load_minari_dataset(path):
    return MinariDataset(Path(path) / "data")


def assert_same_episode(actual: EpisodeData, expected: EpisodeData):
    actual_fields, expected_fields = (
        flatten_tree(vars(episode) | {"infos": episode.infos or {}}, tuples=set()) for episode in (actual, expected)
    )
    assert actual_fields.keys() == expected_fields.keys()
    for path in expected_fields:
        assert_same_bits(actual_fields[path], expected_fields[path], path)


def assert_same_minari_dataset(actual_path, expected_path):
    """Assert that Minari reads the same episodes, spaces, and dataset and episode metadata from both paths."""
    actual, expected = load_minari_dataset(actual_path), load_minari_dataset(expected_path)
    for pair in zip(actual, expected, strict=True):
        assert_same_episode(*pair)
    actual_metadata, expected_metadata = (
        {key: value for key, value in dataset.storage.metadata.items() if key not in _STORAGE_METADATA_KEYS}
        for dataset in (actual, expected)
    )
    assert actual_metadata == expected_metadata
    actual_metadata, expected_metadata = (
        [
            {path: np.asarray(value).tolist() for path, value in flatten_tree(episode_metadata).items()}
            for episode_metadata in dataset.storage.get_episode_metadata(range(len(dataset)))
        ]
        for dataset in (actual, expected)
    )
    assert actual_metadata == expected_metadata
