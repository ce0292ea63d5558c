"""An open dataset keeps its episodes and its schema when an append or a recorder widens it."""

import itertools
import pickle

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.schema import LAZY_CODEC
from rlds_builders.rlds.source import RldsSource
from rlds_builders.testing import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore:.*memory budget fits about")

FRAMES = np.random.default_rng(0).integers(0, 255, (3, 32, 32, 3), np.uint8)


def make_dataset(episode_count, reward=1.0, **fields):
    return rb.from_episodes(
        {"observation": np.full((3, 2), index, np.float32), "action": np.ones(3), "reward": np.full(3, reward)} | fields
        for index in range(episode_count)
    )


def read_columns(dataset):
    batch = EpisodeBatch.join(dataset.source.read(schema=dataset.schema.as_decoded()))
    return {f"steps/{path}": column for path, column in batch.steps.items()} | batch.episode


def assert_same_columns(actual, expected):
    assert actual.keys() == expected.keys()
    for key, column in expected.items():
        assert_same_bits(actual[key], column)


@pytest.mark.parametrize("added_fields", [{"reward": np.full(3, 0.1)}, {"speed": np.ones(2)}], ids=["float64", "mask"])
def test_streaming_loader_continues_after_widening_append(tmp_path, added_fields):
    path = rb.convert(make_dataset(6, speed=np.ones(3)), tmp_path / "data").path
    expected_observations = [batch["observation"] for batch in rb.open(path).steps(3, epochs=3, memory=200, seed=0)]
    batches = iter(rb.open(path).steps(3, epochs=3, memory=200, seed=0))
    first_batch = next(batches)
    with rb.EpisodeWriter(tmp_path / "new") as writer:
        steps = {"observation": np.zeros((3, 2), np.float32), "action": np.ones(3), "reward": np.ones(3)}
        writer.add_episode(steps | {"speed": np.ones(3)} | added_fields)
    rb.append(writer.path, path)
    assert (path / ".lineage.json").exists()
    assert np.array_equal(
        [batch["observation"] for batch in itertools.chain([first_batch], batches)], expected_observations
    )


@pytest.mark.parametrize(
    ("narrow_values", "wide_values"),
    [
        (np.ones(3, np.float32) / 3, np.full(3, 0.1)),
        (np.arange(3, dtype=np.uint64), np.full(3, 0.1)),
        (np.array([True, False, True]), np.arange(3)),
        (np.ones((3, 2), np.int32), np.ones((3, 4), np.int32)),
        (["a", "é", ""], [b"\xff"] * 3),
        (FRAMES, FRAMES[:, :, :, :].repeat(2, axis=1)),
        (FRAMES, FRAMES + 0.5),
    ],
    ids=["float32", "uint64", "bool", "shape", "text", "image_size", "image_dtype"],
)
def test_open_dataset_keeps_types_after_recorder_widens_field(tmp_path, narrow_values, wide_values):
    steps = {"observation": np.zeros(3)}
    with rb.EpisodeWriter(tmp_path / "live", durable=False) as writer:
        writer.add_episode(steps | {"extra": narrow_values})
        dataset = rb.open(writer.path)
        expected_columns = read_columns(dataset)
        writer.add_episode(steps | {"extra": wide_values})
        assert rb.open(writer.path).schema.steps["extra"] != dataset.schema.steps["extra"]
        assert_same_columns(read_columns(dataset), expected_columns)
        writer.add_episode(steps | {"another": np.ones(3)})
    assert_same_columns(read_columns(rb.Dataset(pickle.loads(pickle.dumps(dataset.source)))), expected_columns)
    assert_same_columns(read_columns(rb.open(rb.convert(dataset, tmp_path / "copy"))), expected_columns)


def test_open_dataset_keeps_splits_after_each_has_grown(tmp_path):
    path = rb.convert(make_dataset(2), tmp_path / "data").path
    rb.append(make_dataset(2, reward=2.0), path, into="val")
    dataset = rb.open(path)
    expected_columns = read_columns(dataset)
    rb.append(make_dataset(3, reward=0.1), path)
    assert_same_columns(read_columns(dataset), expected_columns)


@pytest.mark.parametrize(
    "added_fields", [{"reward": np.full(3, 0.1)}, {"a": np.ones(3)}], ids=["new_names", "same_names"]
)
def test_loader_reads_lazy_frames_after_widening(tmp_path, added_fields):
    frames = np.tile(FRAMES, (1, 2, 2, 1))
    path = rb.convert(make_dataset(4, image=frames), tmp_path / "data").path
    loader = rb.open(path).steps(12, shuffle=False, memory=10_000)
    assert loader.stream.builder.pool_loader.pool_schema.steps["image"].codec == LAZY_CODEC
    expected_images = next(iter(loader))["image"]
    with rb.EpisodeWriter(path) as writer:
        steps = {"observation": np.zeros((3, 2), np.float32), "action": np.ones(3), "reward": np.ones(3)}
        writer.add_episode(steps | {"image": frames} | added_fields)
    assert np.array_equal(next(iter(loader))["image"], expected_images)
    rb.convert(make_dataset(4, image=~frames), path, overwrite=True)
    with pytest.raises(rb.Error, match="the dataset changed"):
        list(loader)


def test_open_dataset_rereads_batch_when_widened_during_read(tmp_path, monkeypatch):
    path = rb.convert(make_dataset(2), tmp_path / "data").path
    dataset = rb.open(path)
    expected_columns, read_shards = read_columns(dataset), RldsSource._read_shards

    def widen_and_read_batch(*arguments):
        monkeypatch.undo()
        rb.append(make_dataset(1, reward=0.1), path)
        return read_shards(*arguments)

    monkeypatch.setattr(RldsSource, "_read_shards", widen_and_read_batch)
    assert_same_columns(read_columns(dataset), expected_columns)


@pytest.mark.parametrize("operations", [("widen", "overwrite"), ("overwrite", "widen")])
def test_open_dataset_raises_after_overwrite(tmp_path, operations):
    path = rb.convert(make_dataset(2), tmp_path / "data").path
    dataset = rb.open(path)
    for operation in operations:
        if operation == "widen":
            rb.append(make_dataset(1, reward=0.1), path)
        else:
            rb.convert(make_dataset(2, reward=2.0), path, overwrite=True)
    with pytest.raises(rb.Error, match="the dataset changed"):
        list(dataset)
