"""Episode numbers and parent episodes under reader options, splits, filters, merges and marks."""

import json

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.building.execution import DEFAULT_EXECUTION
from rlds_builders.viewer.marks_store import MarksEdit
from rlds_builders.viewer.view_app import ViewApp

ACTION_COUNTS = [5, 9, 3, 7, 8, 2]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """A stored dataset in which every action equals its episode number, and every reward is 1."""
    episodes = [
        {
            "observation": np.arange(action_count + 1, dtype=np.float32),
            "action": np.full(action_count, episode_number, np.float32),
            "reward": np.ones(action_count, np.float32),
        }
        for episode_number, action_count in enumerate(ACTION_COUNTS)
    ]
    return rb.convert(rb.from_episodes(episodes), tmp_path_factory.mktemp("identity") / "whole").path


@pytest.fixture(params=["opened", "stored"])
def chunks(request, path, tmp_path):
    dataset = rb.open(path, split_episodes=3)
    return dataset if request.param == "opened" else rb.open(rb.convert(dataset, tmp_path / "chunks", shuffle=1))


def list_parent_numbers(dataset):
    return [int(episode.steps["action"][0]) for episode in dataset]


def count_actions(dataset):
    """Return the action count of each parent episode in `dataset`, by episode number."""
    action_counts = np.bincount(list_parent_numbers(dataset), dataset.table()["length"].to_numpy())
    return {
        episode_number: int(action_count) for episode_number, action_count in enumerate(action_counts) if action_count
    }


def test_split_episodes_keeps_the_numbers_of_the_episodes(path):
    table = rb.open(path, split_episodes=4).table()
    assert table["episode"].to_pylist() == [0, 0, 1, 1, 1, 2, 3, 3, 4, 4, 5]
    assert table["step_offset"].to_pylist() == [0, 4, 0, 4, 8, 0, 0, 4, 0, 4, 0]


@pytest.mark.parametrize(
    "split_function",
    [
        lambda dataset: dataset.split([0.5, 0.5]),
        lambda dataset: dataset.map(lambda episode: episode).split([3, 3], seed=2),
        lambda dataset: (dataset["train[:50%]"], dataset["train[50%:]"]),
        lambda dataset: rb.merge(dataset[:4], dataset[4:]).split([0.5, 0.5], seed=0),
    ],
)
def test_split_keeps_the_chunks_of_an_episode_together(chunks, split_function):
    first_action_counts, second_action_counts = map(count_actions, split_function(chunks))
    assert (len(first_action_counts), len(second_action_counts)) == (3, 3)
    assert first_action_counts | second_action_counts == dict(enumerate(ACTION_COUNTS))


def test_filter_and_normalized_score_use_the_parent_episode(chunks):
    assert count_actions(chunks.filter(min_return=7, max_length=8)) == {3: 7, 4: 8}
    scored_dataset = chunks.map(lambda episode: episode, metadata={"ref_min_score": 0, "ref_max_score": 10})
    assert sorted(scored_dataset.normalized_score()) == pytest.approx([20, 30, 50, 70, 80, 90])


def test_merge_numbers_parent_episodes(path):
    merged_dataset = rb.merge(rb.open(path, split_episodes=4)[:5], rb.open(path)[4:])
    assert merged_dataset.table()["episode"].to_pylist() == [0, 0, 1, 1, 1, 2, 3]


def test_view_marks_parent_episodes_under_split_episodes(path, tmp_path):
    marks_path = tmp_path / "whole.marks"
    with ViewApp(
        rb.open(path, split_episodes=3).source, DEFAULT_EXECUTION, marks_path, tmp_path / "cleaned"
    ) as view_app:
        view_app.marks_store.apply_edit(3, MarksEdit(verdict="reject"))
        view_app.marks_store.apply_edit(1, MarksEdit(add_tags=["slip"], step=7))
    unchunked_dataset = rb.open(rb.convert(path, tmp_path / "whole", marks=marks_path))
    chunked_dataset = rb.open(rb.convert(path, tmp_path / "cut", marks=marks_path, split_episodes=3))
    assert count_actions(unchunked_dataset) == count_actions(chunked_dataset) == {0: 5, 1: 9, 2: 3, 4: 8, 5: 2}
    for dataset in (unchunked_dataset, chunked_dataset):
        tagged_steps = [
            (episode.steps["action"][0], step)
            for episode in dataset
            for step in episode.steps["observation"][episode.steps["tags"]["slip"]]
        ]
        assert tagged_steps == [(1, 7)]


def test_convert_applies_marks_of_single_chunks_to_those_chunks(path, tmp_path):
    """Release 0.2.0 numbered the chunks in the marks file."""
    chunks = rb.open(path, split_episodes=3)
    marks_path = tmp_path / "chunks.marks"
    marks_path.write_text(
        json.dumps({"episodes": {3: {"id": chunks[3]["episode_id"], "steps": 4, "verdict": "reject"}}})
    )
    output = rb.open(rb.convert(chunks, tmp_path / "output", marks=marks_path))
    assert count_actions(output) == dict(enumerate(ACTION_COUNTS)) | {1: 6}
    with pytest.raises(rb.UsageError, match="episode 3 is not the one that was marked"):
        rb.convert(path, tmp_path / "rejected", marks=marks_path)


def test_convert_rejects_marks_with_wrong_step_count_on_chunks(path, tmp_path):
    (marks_path := tmp_path / "other.marks").write_text(
        json.dumps({"episodes": {1: {"steps": 12, "verdict": "reject"}}})
    )
    with pytest.raises(rb.UsageError, match="expected steps 12, found 10"):
        rb.convert(path, tmp_path / "output", marks=marks_path, split_episodes=3)


@pytest.mark.parametrize(("format", "name"), [("rlds", "parts"), ("minari", "parts-v0")])
def test_append_links_the_chunks_of_an_episode_that_are_added_separately(path, tmp_path, format, name):
    chunks = rb.open(path, split_episodes=3)
    target = rb.convert(chunks[:3], tmp_path / name, format).path
    rb.append(chunks[3:], target)
    stored_dataset = rb.open(target)
    assert count_actions(stored_dataset["train[:2]"]) == {0: 5, 1: 9}
    assert stored_dataset.windows(1, returns_to_go=True).to_arrays()["returns_to_go"].max() == 9


def test_stats_count_the_observation_between_two_chunks_once(path, chunks):
    actual, expected = chunks.stats()["observation"], rb.open(path).stats()["observation"]
    assert (actual.count, actual.mean) == (expected.count, pytest.approx(expected.mean))


def test_exclude_reports_a_parent_episode_that_becomes_incomplete(path, tmp_path):
    stored_dataset = rb.open(rb.convert(path, tmp_path / "chunks", split_episodes=3))
    assert "leaves 1 parent episode incomplete" in stored_dataset.exclude([1]).notes[-1]
    assert "incomplete" not in stored_dataset.exclude([0, 1]).notes[-1]
