"""Ambiguous arrays are rejected, and each option in the error selects the corresponding interpretation."""

from functools import partial

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.errors import AmbiguousMappingError
from tests.support.interpretations import open_each_interpretation


def list_lengths(dataset):
    return [len(episode.steps["action"]) for episode in dataset]


def make_shifted_episodes(action_count=15, first_action=0):
    """Return episodes with `first_action` and a zero reward in row 0.

    Row t therefore has the action that led to observation t.
    """
    generator = np.random.default_rng(0)
    return [
        {
            "observations": generator.random((length + 1, 3)),
            "actions": np.r_[first_action, generator.integers(0, action_count, length)],
            "rewards": np.r_[0, generator.random(length)],
            "terminals": np.arange(length + 1) == length,
        }
        for length in range(20, 26)
    ]


def concatenate_episodes(episodes):
    return {key: np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]}


@pytest.mark.parametrize("layout", ["episodes", "rows", "d4rl"])
@pytest.mark.parametrize("action_count", [2, 15])
def test_open_rejects_discrete_actions_with_placeholder_first_row(action_count, layout, tmp_path):
    episodes = make_shifted_episodes(action_count)
    np.savez(tmp_path / "data.npz", **concatenate_episodes(episodes))
    openers = {
        "episodes": partial(rb.from_episodes, episodes),
        "rows": partial(rb.from_arrays, concatenate_episodes(episodes)),
        "d4rl": partial(rb.open, tmp_path / "data.npz"),
    }
    datasets_by_option = open_each_interpretation(openers[layout])
    for option, first_row in (("shift=true", 1), ("shift=false", 0)):
        actual, expected = datasets_by_option[option][2:3].transitions().to_arrays(), episodes[2]
        np.testing.assert_array_equal(actual["action"], expected["actions"][first_row:])
        np.testing.assert_array_equal(actual["reward"], expected["rewards"][first_row:])
        np.testing.assert_array_equal(actual["observation"], expected["observations"][: len(actual["action"])])
        assert np.flatnonzero(actual["terminal"]).tolist() == [len(actual["action"]) - 1]


def test_convert_accepts_shift_from_config_without_option(tmp_path):
    (tmp_path / "in").mkdir()
    for index, episode in enumerate(episodes := make_shifted_episodes()):
        np.savez(tmp_path / f"in/{index}.npz", dones=episode.pop("terminals"), **episode)
    config = {"shift": ["action"]}
    conversion = rb.convert(tmp_path / "in", tmp_path / "out", config=config)
    np.testing.assert_array_equal(rb.open(conversion)[0].steps["action"][:-1], episodes[0]["actions"][1:])
    assert rb.verify(tmp_path / "in", conversion, config=config)
    np.testing.assert_array_equal(
        rb.configured(tmp_path / "in", {"shift": []})[0].steps["action"], episodes[0]["actions"]
    )


@pytest.mark.parametrize("alignment_indicator", ["first reward", "idle start", "final observation", "nonzero action"])
def test_from_episodes_accepts_zero_first_action_that_is_a_real_step(alignment_indicator):
    episodes = make_shifted_episodes(first_action=alignment_indicator == "nonzero action")
    for episode in episodes:
        if alignment_indicator == "first reward":
            episode["rewards"][0] = 1
        elif alignment_indicator == "idle start":
            episode["actions"][:3] = episode["rewards"][:3] = 0
        elif alignment_indicator == "final observation":
            episode["observations"] = np.concatenate([episode["observations"], np.ones((1, 3))])
    np.testing.assert_array_equal(rb.from_episodes(episodes)[0].steps["action"][:21], episodes[0]["actions"])


def test_from_arrays_rejects_done_after_equal_lengths():
    arrays = {"obs": np.arange(12.0), "action": np.ones(12), "done": np.arange(12) % 4 == 3}
    datasets_by_option = open_each_interpretation(partial(rb.from_arrays, arrays))
    endings = {
        option: (dataset[2]["ending/terminated"], dataset[2]["ending/truncated"])
        for option, dataset in datasets_by_option.items()
    }
    assert endings == {"truncated=done": (False, True), "terminated=done": (True, False)}
    assert rb.from_arrays(arrays | {"truncated": np.zeros(12, bool)})[2]["ending/terminated"]


def test_array_sources_accept_done_flag_that_cannot_be_time_limit():
    successful_episode = {"obs": np.arange(6.0), "action": np.ones(6), "done": np.arange(6) >= 4}
    assert rb.from_episodes([successful_episode] * 3)[0]["ending/terminated"]
    row_values = np.arange(12.0)
    rllib_arrays = {
        "obs": row_values,
        "new_obs": row_values + 1,
        "actions": row_values + 1,
        "rewards": row_values + 1,
        "dones": row_values % 4 == 3,
    }
    assert rb.from_arrays(rllib_arrays)[0]["ending/terminated"]


def test_from_arrays_rejects_unmarked_rows_with_resets():
    observations = np.concatenate([np.linspace([0, 1], [1, 3], length) for length in (40, 50, 30)])
    arrays = {"obs": observations, "action": np.ones(120), "run": np.repeat([4, 9], [90, 30])}
    datasets_by_option = open_each_interpretation(partial(rb.from_arrays, arrays))
    assert {option: list_lengths(dataset) for option, dataset in datasets_by_option.items()} == {
        "episode_id=run": [90, 30],
        "episodes=jumps": [40, 50, 30],
        "episodes=/": [120],
    }


def test_from_arrays_accepts_unmarked_rows_only_if_continuous():
    random_observations = np.random.default_rng(0).random((121, 2))
    with pytest.raises(AmbiguousMappingError, match="pass that length, as in horizon=100"):
        rb.from_arrays({"obs": random_observations[:-1], "action": np.ones(120)})
    dataset = rb.from_arrays({"obs": random_observations[:-1], "action": np.ones(120)}, horizon=50)
    assert list_lengths(dataset) == [50, 50, 20] and [episode["ending/truncated"] for episode in dataset] == [
        True,
        True,
        False,
    ]
    for arrays in (
        {"obs": random_observations},
        {"obs": random_observations[:-1], "next_obs": random_observations[1:]},
        {"obs": random_observations[1:].cumsum(axis=0)},
    ):
        assert len(rb.from_arrays(arrays | {"action": np.ones(120)})) == 1


@pytest.mark.parametrize("skip_bad", [False, True])
def test_open_rejects_pickled_key_unless_ignored(skip_bad, tmp_path):
    np.savez(tmp_path / "0.npz", obs=np.ones((2, 2)), action=np.ones((2, 2)), info=np.array([{}, {}]))
    (dataset,) = open_each_interpretation(partial(rb.open, tmp_path, skip_bad=skip_bad)).values()
    assert "info" not in dataset[0].steps and len(dataset) == 1


@pytest.mark.parametrize("episode_ids", [{}, {"episode": np.array([0, 1])}])
def test_open_rejects_test_directory_without_train(episode_ids, tmp_path):
    for name in ("monday", "tuesday", "test"):
        (tmp_path / name).mkdir()
        np.savez(tmp_path / name / "0.npz", obs=np.ones((2, 2)), action=np.ones((2, 2)), **episode_ids)
    datasets_by_option, episodes_per_file = open_each_interpretation(partial(rb.open, tmp_path)), 1 + len(episode_ids)
    assert datasets_by_option["directory_splits=true"].splits == {
        "train": 2 * episodes_per_file,
        "test": episodes_per_file,
    }
    assert datasets_by_option["directory_splits=false"].splits == {"train": 3 * episodes_per_file}


def test_open_with_skip_bad_rejects_ambiguous_file(tmp_path):
    for index, flags in enumerate(([0, 0, 0, 1], [0, 1, 0, 1])):
        np.savez(tmp_path / f"{index}.npz", obs=np.ones((4, 2)), action=np.ones((4, 2)), terminal=flags)
    with pytest.raises(AmbiguousMappingError, match="episodes='rows'"):
        rb.open(tmp_path, skip_bad=True)
