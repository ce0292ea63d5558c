"""Loaders of held-out episodes normalize by the statistics of the training episodes."""

import pickle
import threading

import numpy as np
import pytest

import rlds_builders as rb
from tests.loading.datasets import make_step_id_dataset

pytestmark = pytest.mark.filterwarnings("error:.*may be held out")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    dataset = make_step_id_dataset([3, 4, 5, 6, 7] * 3).with_splits({"train": 10, "val": 5})
    return rb.convert(dataset, tmp_path_factory.mktemp("training_set") / "data").path


def assert_normalizes_by(dataset, training_dataset):
    loader = dataset.steps(normalize=["observation", "reward"])
    stats = training_dataset.stats(["observation", "reward"])
    assert loader.stats.to_json() == stats.to_json()
    return loader


def scale_observation(episode):
    return episode.steps | {"observation": 2 * episode.steps["observation"]}


@pytest.mark.parametrize(
    "split, training_split",
    [
        ("val", "train"),
        ("val[:2]", "train"),
        ("train[80%:]", "train[:80%]"),
        ("train[-2:]+val", "train[:-2]"),
        ("train[50%:]", "train[:50%]"),
        ("train[:50%]", "train[:50%]"),
        ("train[10%:]", "train[10%:]"),
        ("train+val", "all"),
    ],
)
def test_normalize_uses_training_episodes_of_split(path, split, training_split):
    for dataset in (rb.open(path, split=split), rb.open(path)[split]):
        loader = assert_normalizes_by(dataset, rb.open(path, split=training_split))
        raw_observations, stats = dataset.steps().to_arrays()["observation"], loader.stats["observation"]
        np.testing.assert_allclose(
            loader.to_arrays()["observation"], (raw_observations - stats.mean) / stats.std, 1e-5, 1e-6
        )


@pytest.mark.parametrize(
    "transform",
    [
        lambda dataset: dataset.map(scale_observation),
        lambda dataset: dataset.filter(lambda episode: len(episode) > 5).scale_rewards(3),
        lambda dataset: dataset.top_return(0.4),
        lambda dataset: rb.configured(dataset, reward_scale=2),
        lambda dataset: pickle.loads(pickle.dumps(dataset.filter(lambda episode: len(episode) > 5))),
        rb.open,
    ],
)
def test_normalize_applies_transforms_to_training_episodes(path, transform):
    assert_normalizes_by(transform(rb.open(path, split="val")), transform(rb.open(path, split="train")))


def test_normalize_does_not_apply_selections_by_index_or_number(path):
    dataset = rb.open(path)
    for validation_dataset in (
        dataset["val"][1:],
        dataset["val"].sample(2),
        dataset["val"].exclude([12]),
        dataset[11:],
    ):
        assert_normalizes_by(validation_dataset, dataset)
    assert_normalizes_by(dataset.map(scale_observation)["val"], dataset.map(scale_observation))


def test_normalize_uses_train_partition_of_new_split(path):
    validation_dataset = rb.open(path, split="val")
    for partitions in (
        validation_dataset.split({"train": 3, "val": 2}),
        validation_dataset.with_splits({"train": 3, "val": 2}),
    ):
        assert_normalizes_by(partitions["train"], partitions["train"])
        assert_normalizes_by(partitions["val"], partitions["train"])


def test_stats_describes_validation_episodes_and_overrides_default(path):
    validation_dataset = rb.open(path, split="val")
    assert validation_dataset.stats()["observation"].min == 10_000
    assert validation_dataset.steps(normalize=True, stats=validation_dataset.stats()).stats["observation"].min == 10_000


@pytest.mark.parametrize(
    "select_episodes",
    [
        lambda dataset: dataset["train[:20%]"],
        lambda dataset: dataset["train[60%:80%]"].map(scale_observation),
        lambda dataset: dataset["train"].split([0.8, 0.2])[1],
        lambda dataset: dataset["val"].filter(lambda episode: episode.steps["action"][0] >= 10_000),
        lambda dataset: rb.Dataset(dataset["val"].source),
        lambda dataset, lock=threading.Lock(): pickle.loads(pickle.dumps(dataset["val"].filter(lambda _: bool(lock)))),  # noqa: B008
    ],
)
def test_normalize_warns_if_training_episodes_are_undetermined(path, select_episodes):
    dataset = select_episodes(rb.open(path))
    with pytest.warns(UserWarning, match="training episodes cannot be determined.* stats=") as caught_warnings:
        loader = dataset.steps(normalize=True)
    assert caught_warnings[0].filename == __file__
    assert loader.stats.to_json() == dataset.steps(normalize=True, stats=dataset.stats()).stats.to_json()


def test_transform_runs_on_training_episodes_only_for_normalize(path):
    labels = {1000 * episode_index: True for episode_index in range(10, 15)}
    validation_dataset = rb.open(path, split="val").filter(lambda episode: labels[episode.steps["action"][0]])
    assert len(validation_dataset.steps(1)) == 25
    with pytest.raises(KeyError) as error:
        validation_dataset.steps(normalize=True)
    assert "stats=" in error.value.__notes__[0]


def test_normalize_rejects_field_that_training_episodes_lack(path):
    def add_speed(episode):
        return episode.steps | ({"speed": np.ones(len(episode))} if episode.steps["action"][0] >= 10_000 else {})

    with pytest.raises(rb.UsageError, match=r"field speed: normalize expected .* in the training episodes too"):
        rb.open(path, split="val").map(add_speed).steps(normalize="speed")
    loader = rb.open(path).map(add_speed)["val"].steps(normalize="speed")
    assert loader.normalization["speed"].apply(np.ones(2)).tolist() == [1, 1]


def test_normalize_merges_training_episodes_of_merged_datasets(path):
    validation_dataset, training_dataset = (rb.open(path, split=split) for split in ("val", "train"))
    assert_normalizes_by(
        rb.merge(validation_dataset, validation_dataset.scale_rewards(2)),
        rb.merge(training_dataset, training_dataset.scale_rewards(2)),
    )
    assert_normalizes_by(rb.merge(path, split="train[80%:]"), training_dataset["train[:80%]"])
