"""Every format stores an order that the user specified. An export still undoes a shuffle."""

import h5py
import numpy as np
import pytest

import rlds_builders as rb
from tests.support.formats import WRITABLE_FORMATS, write_dataset


def make_dataset(*episode_numbers):
    """Return a dataset with an episode for each of `episode_numbers`, whose actions equal that number."""
    return rb.from_episodes(
        [
            {"observation": np.ones((4, 3), np.float32), "action": np.full((4, 2), episode_number, np.float32)}
            for episode_number in episode_numbers
        ]
    )


def read_episode_numbers(path):
    return [int(episode.steps["action"][0, 0]) for episode in rb.open(path)]


@pytest.fixture
def stored_dataset(tmp_path):
    return rb.open(rb.convert(make_dataset(0, 1, 2, 3), tmp_path / "source"))


@pytest.mark.parametrize("format", WRITABLE_FORMATS)
@pytest.mark.parametrize(
    ("index", "expected"), [([2, 0, 1], [2, 0, 1]), ([1, 0, 1], [1, 0, 1]), (slice(None, None, -1), [3, 2, 1, 0])]
)
def test_convert_stores_the_order_of_an_index(tmp_path, stored_dataset, format, index, expected):
    path = write_dataset(stored_dataset[index], tmp_path / "first", format)
    assert read_episode_numbers(path) == expected
    assert read_episode_numbers(write_dataset(path, tmp_path / "second", "table")) == expected


def test_convert_keeps_the_order_through_a_map_a_shuffle_and_splits(tmp_path, stored_dataset):
    view = stored_dataset[[2, 3, 0, 1]].map(lambda episode: episode).with_splits({"train": 2, "val": 2}, seed=1)
    shuffled_conversion = rb.convert(view, tmp_path / "shuffled", shuffle=3)
    assert rb.verify(view, shuffled_conversion)
    assert read_episode_numbers(write_dataset(shuffled_conversion, tmp_path / "export", "table")) == [2, 3, 0, 1]


@pytest.mark.parametrize("format", ["d4rl", "robomimic", "hdf5"])
def test_convert_does_not_restore_the_original_layout_over_a_permutation(tmp_path, format):
    original_path = write_dataset(make_dataset(0, 1, 2), tmp_path / "original", format)
    path = write_dataset(rb.open(original_path)[[2, 0, 1]], tmp_path / "permuted", format)
    actions = []

    def collect_actions(name, node):
        if name.rpartition("/")[2] in ("action", "actions"):
            actions.extend(node[:, 0].tolist())

    for file in sorted(path.glob("*.hdf5")) if path.is_dir() else [path]:
        with h5py.File(file) as hdf5_file:
            hdf5_file.visititems(collect_actions)
    assert actions == [2] * 4 + [0] * 4 + [1] * 4


def test_verify_reports_another_order(stored_dataset):
    assert not rb.verify(stored_dataset, stored_dataset[[1, 0, 2, 3]])


@pytest.mark.slow
@pytest.mark.parametrize("format", WRITABLE_FORMATS)
def test_append_keeps_the_order_of_a_shuffled_target(tmp_path, format):
    target = write_dataset(make_dataset(0, 1, 2, 3), tmp_path, format, shuffle=3)
    shuffled_numbers = read_episode_numbers(target)
    assert shuffled_numbers != [0, 1, 2, 3]
    rb.append(make_dataset(4), target)
    assert read_episode_numbers(target) == [*shuffled_numbers, 4]
    assert read_episode_numbers(write_dataset(target, tmp_path / "export", "table")) == [0, 1, 2, 3, 4]
