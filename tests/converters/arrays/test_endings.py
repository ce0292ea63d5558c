"""Alternative names of timeout flags, and ending flags before an episode's last row."""

import json
from functools import partial

import h5py
import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.converters.hdf5 import INDEX_FILE
from rlds_builders.formats.export_manifest import ExportManifest
from tests.support.interpretations import open_each_interpretation


def make_arrays(*shape):
    generator = np.random.default_rng(0)
    return {"obs": generator.random((*shape, 2)), "action": generator.random((*shape, 1)), "reward": np.ones(shape)}


def list_endings(dataset):
    return [
        (len(episode.steps["action"]), bool(episode["ending/terminated"]), bool(episode["ending/truncated"]))
        for episode in dataset
    ]


@pytest.mark.parametrize(
    "key", ["truncation", "time_outs", "extras/time_outs", "infos/TimeLimit.truncated", "next.truncated"]
)
def test_from_arrays_reads_timeout_flag_as_truncation(key):
    arrays = make_arrays(7) | {"done": np.isin(np.arange(7), (2, 6)), key: np.arange(7) == 6}
    assert list_endings(rb.from_arrays(arrays)) == [(3, True, False), (4, False, True)]
    assert list_endings(rb.from_episodes([{key: rows[3:] for key, rows in arrays.items()}])) == [(4, False, True)]


def test_hdf5_export_digest_ignores_newer_flag_names(tmp_path):
    """The expected digest is the value that version 0.2.0 stored for `episode`."""
    episode = make_arrays(3) | {"done": np.arange(3) == 2, "truncation": np.arange(3) == 2}
    rb.convert(rb.from_episodes([episode]), tmp_path / "export", to="hdf5")
    manifest = ExportManifest.loads(json.loads((tmp_path / "export" / INDEX_FILE).read_text())["record"])
    assert manifest.field_locations["digest"] == "421ddfa934653dc9"


def test_from_arrays_first_axis_ends_episode_at_early_flag():
    terminated = np.zeros((3, 10), bool)
    terminated[0, 3] = terminated[1, 6] = True
    arrays = make_arrays(3, 10) | {"terminated": terminated, "seed": np.array([5, 6, 7])}
    dataset = rb.from_arrays(arrays, episodes="first_axis")
    assert [ending[:2] for ending in list_endings(dataset)] == [
        (4, True),
        (6, False),
        (7, True),
        (3, False),
        (10, False),
    ]
    assert [episode.steps["seed"][0] for episode in dataset] == [5, 5, 6, 6, 7]
    unsplit_dataset = rb.from_arrays(arrays, episodes="first_axis", autoreset="none")
    assert len(unsplit_dataset) == 3
    for transitions in (dataset.transitions().to_arrays(), unsplit_dataset.transitions().to_arrays()):
        np.testing.assert_array_equal(transitions["observation"][transitions["terminal"]], arrays["obs"][terminated])


@pytest.mark.parametrize("flag_stays_set", [False, True])
@pytest.mark.parametrize("has_final", [False, True])
def test_from_arrays_first_axis_removes_zero_rows_after_ending(flag_stays_set, has_final):
    step_indices, lengths = np.arange(6), np.array([[3], [6], [4]])
    arrays = make_arrays(3, 6) | {
        "terminated": step_indices >= lengths - 1 if flag_stays_set else step_indices == lengths - 1
    }
    arrays["action"][step_indices >= lengths] = arrays["reward"][step_indices >= lengths] = 0
    arrays["obs"][step_indices >= lengths + has_final] = 0
    dataset = rb.from_arrays(arrays, episodes="first_axis")
    assert list_endings(dataset) == [(3 + has_final, True, False), (6, True, False), (4 + has_final, True, False)]
    np.testing.assert_array_equal(dataset[2].steps["observation"], arrays["obs"][2, : 4 + has_final])


def test_array_sources_set_zero_discount_at_terminal_flag_inside_episode(tmp_path):
    arrays = make_arrays(6) | {"terminated": np.isin(np.arange(6), (1, 4, 5))}
    with h5py.File(tmp_path / "episode_0.hdf5", "w") as file:
        file.update(arrays)
    datasets = [
        rb.from_episodes([arrays]),
        rb.from_arrays(arrays | {"run": np.zeros(6, int)}, episode_id="run"),
        rb.open(tmp_path / "episode_0.hdf5", episodes="/"),
        rb.open(rb.convert(rb.from_episodes([arrays]), tmp_path / "export", to="hdf5")),
    ]
    for dataset in datasets:
        assert dataset[0].steps["discount"].tolist() == [1, 0, 1, 1, 0, 0]


def test_from_arrays_applies_repeated_terminal_flag_only_to_last_step():
    arrays = make_arrays(6) | {"terminated": np.arange(6) < 4, "episode": np.arange(6) // 4}
    assert rb.from_arrays(arrays)[0].steps["discount"].tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize("is_flat", [True, False])
def test_array_sources_reject_done_flag_at_shared_max_length(is_flat):
    lengths = [12, 5, 12, 12, 7, 12]
    episodes = [make_arrays(length) | {"done": np.arange(length) == length - 1} for length in lengths]
    arrays = {key: np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]}
    datasets_by_option = open_each_interpretation(
        partial(rb.from_arrays, arrays) if is_flat else partial(rb.from_episodes, episodes)
    )
    assert {option: list_endings(dataset) for option, dataset in datasets_by_option.items()} == {
        "horizon=12": [(length, length < 12, length == 12) for length in lengths],
        "terminated=done": [(length, True, False) for length in lengths],
    }


def test_open_d4rl_rejects_periodic_resets_without_timeouts(tmp_path):
    generator = np.random.default_rng(0)
    observations = (generator.normal(size=(4, 60, 5)) + 0.3).cumsum(axis=1).reshape(240, 5)
    arrays = {"observations": observations, "actions": generator.random((240, 2)), "terminals": np.zeros(240, bool)}
    np.savez(tmp_path / "data.npz", rewards=np.ones(240), **arrays)
    datasets_by_option = open_each_interpretation(partial(rb.open, tmp_path / "data.npz"))
    assert {option: list_endings(dataset) for option, dataset in datasets_by_option.items()} == {
        "horizon=60": [(60, False, True)] * 4,
        "boundaries=flags": [(240, False, False)],
    }
