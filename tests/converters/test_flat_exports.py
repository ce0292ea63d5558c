"""The options that restore a D4RL, d3rlpy, rlds-hdf5 or Envlogger export."""

import h5py
import pytest

import rlds_builders as rb
from rlds_builders.formats.provenance import Provenance
from tests.support import datasets
from tests.support.flat_files import make_flat_arrays, save_arrays

ORIGIN = {"format": "recording", "name": "counter"}
EXPORTED_IDS = ["counter-0", "counter-1", "counter-2"]


def list_ids(path, **options):
    return [episode["episode_id"] for episode in rb.open(path, **options)]


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("d4rl", {"shift": False}),
        ("d4rl", {"autoreset": "none"}),
        ("d3rlpy", {}),
        ("rlds-hdf5", {"last_step": "real"}),
        ("envlogger", {"scan": False}),
    ],
)
def test_open_restores_an_export_unless_restore_is_false(tmp_path, format, options):
    source = datasets.make_counter_source().with_info(provenance=Provenance(origin=ORIGIN))
    path = rb.convert(source, tmp_path / "export", format).path
    restored_dataset, unrestored_dataset = rb.open(path, **options), rb.open(path, restore=False, **options)
    assert restored_dataset.source.info.provenance.origin == ORIGIN
    assert list_ids(path, **options) == EXPORTED_IDS
    assert unrestored_dataset.source.info.provenance.origin["options"] == options | {"restore": False}
    assert len(unrestored_dataset) == 3


def test_open_restores_each_d4rl_export_in_a_directory(tmp_path):
    for name in "ab":
        rb.convert(datasets.make_counter_source(), tmp_path / f"{name}.hdf5", "d4rl")
    assert list_ids(tmp_path) == EXPORTED_IDS + [f"{name}#2" for name in EXPORTED_IDS]
    assert set(list_ids(tmp_path, restore=False)).isdisjoint(EXPORTED_IDS)


def test_open_keeps_the_edited_next_observations_of_one_d4rl_export(tmp_path):
    paths = [rb.convert(datasets.make_counter_source(), tmp_path / f"{name}.hdf5", "d4rl").path for name in "ab"]
    with h5py.File(paths[1], "r+") as file:
        file["next_observations"][0] = -7
    episodes = list(rb.open(tmp_path))
    assert [episode["episode_id"] for episode in episodes[:3]] == EXPORTED_IDS
    assert [episodes[index].steps["next_observation"][0, 0] for index in (0, 3)] == [1, -7]


def test_open_d4rl_assigns_one_episode_number_to_skipped_file(tmp_path):
    for name in "abc":
        save_arrays(tmp_path / f"{name}.hdf5", make_flat_arrays([0, 1, 0, 1]))
    (tmp_path / "b.hdf5").write_bytes(b"corrupt")
    episodes = rb.open(tmp_path, skip_bad=True).source.info.episodes
    assert (episodes.numbers.tolist(), episodes.skipped_numbers) == ([0, 1, 3, 4], (2,))
