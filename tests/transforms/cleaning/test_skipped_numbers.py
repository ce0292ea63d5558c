"""`exclude` and `instructions` select the same episodes with and without `skip_bad`."""

import json

import numpy as np
import pytest

import rlds_builders as rb


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A directory of five episode files, with `episode_1.npz` truncated. Each action equals its episode number."""
    directory = tmp_path_factory.mktemp("demos")
    for episode_number in range(5):
        np.savez(
            directory / f"episode_{episode_number}.npz",
            observations=np.ones((4, 2)),
            actions=np.full((4, 1), episode_number),
        )
    (directory / "episode_1.npz").write_bytes((directory / "episode_1.npz").read_bytes()[:100])
    return directory


def list_actions(dataset):
    return [episode.steps["action"][0, 0] for episode in dataset]


@pytest.mark.parametrize(
    ("excluded_numbers", "expected_actions", "expected_note"),
    [
        ([3], [0, 2, 4], "Excluded 1 episode: 3."),
        ([1, 4], [0, 2, 3], "Excluded 1 episode: 4. Already skipped or rejected: 1."),
        ([1], [0, 2, 3, 4], "Excluded 0 episodes. Already skipped or rejected: 1."),
    ],
)
def test_exclude_selects_same_episode_numbers_with_skip_bad(
    excluded_numbers, expected_actions, expected_note, directory
):
    remaining_dataset = rb.open(directory, skip_bad=True).exclude(excluded_numbers)
    assert (list_actions(remaining_dataset), remaining_dataset.notes[-1]) == (expected_actions, expected_note)


def test_exclude_with_skip_bad_rejects_unassigned_number(directory):
    with pytest.raises(rb.UsageError, match="no episode 5"):
        rb.open(directory, skip_bad=True).exclude([5])


def test_exclude_accepts_number_that_marks_reject(directory, tmp_path):
    (tmp_path / "marks").write_text(json.dumps({"episodes": {"2": {"verdict": "reject"}}}))
    output = rb.convert(directory, tmp_path / "output", skip_bad=True, marks=tmp_path / "marks", exclude=[2, 3])
    assert list_actions(rb.open(output)) == [0, 4]
    assert "Excluded 1 episode: 3. Already skipped or rejected: 2." in output.notes


def test_with_instructions_selects_same_episode_numbers_with_skip_bad(directory):
    relabeled_dataset = rb.open(directory, skip_bad=True).with_instructions({1: "skipped", 4: "lift"})
    assert relabeled_dataset.table()["instruction"].to_pylist() == [None, None, None, "lift"]
    assert relabeled_dataset.notes[-1] == "Set the instruction of 1 episode, of 4."
