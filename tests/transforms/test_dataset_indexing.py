"""Indexing and printing datasets and episodes, as in a notebook."""

import numpy as np
import pyarrow.compute as pc
import pytest

import rlds_builders as rb
from rlds_builders.episodes import images
from rlds_builders.episodes.schema import Field
from tests.support.datasets import FLAT_FIELDS, make_random_source
from tests.support.idle_episodes import make_idle_source


@pytest.fixture(scope="module")
def dataset():
    return rb.Dataset(make_idle_source("delta", splits={"train": [0, 1, 2, 4, 5, 7], "val": [3, 6]}))


def list_episode_indices(dataset):
    return [int(episode["episode_index"]) for episode in dataset]


def test_dataset_indexing_accepts_lists_masks_and_splits(dataset):
    assert list_episode_indices(dataset[[3, 0, -1]]) == [3, 0, 7] and not len(dataset[[]])
    assert (
        list_episode_indices(dataset[np.arange(8) > 5])
        == list_episode_indices(dataset[pc.greater(dataset.table()["episode"], 5)])
        == [6, 7]
    )
    assert list_episode_indices(dataset["val"]) == dataset["val"].table()["episode"].to_pylist() == [3, 6]
    assert list_episode_indices(dataset["train[:50%]"]) == [0, 1, 2]
    assert dataset[np.int64(2)]["episode_index"] == 2


@pytest.mark.parametrize(
    ("index", "error_type", "message"),
    [
        ([0, 8], IndexError, "no episode 8"),
        ([True, False], IndexError, "each of the 8"),
        ([0.5], TypeError, "dtype float64"),
        ("test", rb.UsageError, "train, val"),
    ],
)
def test_dataset_indexing_rejects_invalid_index(dataset, index, error_type, message):
    with pytest.raises(error_type, match=message):
        dataset[index]


def test_episode_slicing_decodes_no_image(tmp_path, monkeypatch):
    source = make_random_source(FLAT_FIELDS | {"image": Field("uint8", (8, 8, 3), image=True)}, action_counts=[9] * 8)
    episode = rb.open(rb.convert(source, tmp_path / "out"))[0]
    with monkeypatch.context() as patch:
        patch.setattr(images, "decode_column", None)
        episode_slice = episode[2:8][::2]
    assert len(episode_slice) == 3 and episode_slice["episode_id"] == episode["episode_id"]
    for name in ("image", "action"):
        assert np.array_equal(episode_slice.steps[name], episode.steps[name][2:8:2])


def test_map_keeps_changes_made_before_slicing(dataset):
    def increment_reward_and_slice(episode):
        episode.steps["reward"] = episode.steps["reward"] + 1
        return episode[2:5]

    episode = dataset.map(increment_reward_and_slice)[0]
    assert np.array_equal(episode.steps["reward"], dataset[0].steps["reward"][2:5] + 1)
    assert episode.steps["is_first"][0] and episode["ending/truncated"]


def test_episode_key_error_suggests_step_field_syntax(dataset):
    with pytest.raises(KeyError, match=r'episode.steps\["observation"\]\["state"\]'):
        dataset[0]["observation/state"]
    with pytest.raises(KeyError, match="The fields are: steps/"):
        dataset[0]["ending/terminated/x"]


def test_repr_is_one_short_line(dataset):
    assert repr(dataset) == "Dataset('memory', 8 episodes: train 6, val 2)"
    for instance in (dataset[0], dataset.steps(16), dataset.steps(epochs=None), dataset.inspect(), dataset.stats()):
        assert len(repr(instance)) < 200 and "\n" not in repr(instance) and "0x" not in repr(instance)


def test_normalized_score_scales_given_and_stored_returns():
    dataset = rb.Dataset(make_random_source(metadata={"ref_min_score": -20.0, "ref_max_score": 180.0}))
    assert dataset.normalized_score(80) == 50
    assert np.allclose(dataset.normalized_score(), (dataset.table()["return"].to_numpy() + 20) / 2)
