"""An operation on chunks has the same result as on their parent episodes."""

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.building.execution import DEFAULT_EXECUTION
from rlds_builders.building.source_scan import scan_source
from rlds_builders.episodes.headers import ABSENT, OUTCOME_GROUPS, count_actions
from rlds_builders.episodes.index import NO_NEXT_CHUNK
from rlds_builders.episodes.schema import Schema, flatten_tree, is_in_group
from rlds_builders.testing import assert_source_contract
from rlds_builders.transforms.chunked_source import ChunkedEpisodeSource
from tests.support.cli_runner import run_cli
from tests.support.datasets import BatchBackedSource
from tests.support.idle_episodes import make_idle_source
from tests.support.lerobot import write_camera_demos

CHANGES = [
    {"top_return": 0.4},
    {"trim_idle": True},
    {"drop_noops": True, "combine": "sum"},
    {"every": 3, "combine": "sum"},
    {"every": 11, "combine": "keep"},
    {"to_deltas": "0-1"},
    {"exclude": [2], "trim_idle": True, "drop_noops": True, "every": 2, "combine": "sum", "to_deltas": 2},
]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return rb.convert(make_idle_source("delta"), tmp_path_factory.mktemp("chunks") / "demos").path


def assert_chunks_match_episodes(chunked_dataset, unchunked_dataset):
    """Assert that the chunks of `chunked_dataset` partition the episodes of `unchunked_dataset`.

    Each chunk must end with the first observation of the next chunk.
    """
    index, expected_episodes = (
        chunked_dataset.source.info.episodes,
        {episode["episode_id"]: episode for episode in unchunked_dataset},
    )
    action_counts, next_offsets = count_actions(index.headers), dict.fromkeys(expected_episodes, 0)
    chunks = list(chunked_dataset)
    for chunk_index in np.argsort(index.step_offsets, kind="stable"):
        chunk, offset, action_count = chunks[chunk_index], index.step_offsets[chunk_index], action_counts[chunk_index]
        expected = expected_episodes[episode_id := chunk["episode_id"].partition("/")[0]]
        is_last = index.next_offsets[chunk_index] == NO_NEXT_CHUNK
        assert next_offsets[episode_id] == offset and action_count > 0
        next_offsets[episode_id] = NO_NEXT_CHUNK if is_last else offset + action_count
        assert index.next_offsets[chunk_index] == next_offsets[episode_id]
        actual_steps, expected_steps = flatten_tree(chunk.steps), flatten_tree(expected.steps)
        assert np.flatnonzero(actual_steps.pop("is_first")).tolist() == [0]
        assert np.flatnonzero(actual_steps.pop("is_last")).tolist() == [len(chunk) - 1]
        for field_path, column in actual_steps.items():
            row_count = action_count if is_in_group(field_path, *OUTCOME_GROUPS) and not is_last else len(chunk)
            if (
                is_last
                or is_in_group(field_path, "observation")
                or row_count == action_count
                or not field_path.startswith("next")
            ):
                np.testing.assert_array_equal(
                    column[:row_count], expected_steps[field_path][offset : offset + row_count], field_path
                )
            assert not column[row_count:].any()
        np.testing.assert_array_equal(
            actual_steps["next_observation/step"][:action_count],
            expected_steps["next_observation/step"][offset:][:action_count],
        )
        if is_last:
            assert offset + len(chunk) == len(expected) and chunk.metadata["ending"] == expected.metadata["ending"]
        else:
            assert chunk["ending/truncated"] and not chunk["ending/terminated"]
    assert set(next_offsets.values()) == {NO_NEXT_CHUNK}


@pytest.mark.parametrize(("changes", "chunk_size"), list(zip(CHANGES, [9, 4, 3, 7, 5, 9, 8], strict=True)), ids=str)
def test_operation_on_chunks_matches_parent_episodes(changes, chunk_size, path):
    actual, expected = (
        rb.configured(rb.open(path, split_episodes=chunk_size), **changes),
        rb.configured(path, **changes),
    )
    assert_chunks_match_episodes(actual, expected)
    assert set(actual.source.info.episodes.numbers) == set(expected.source.info.episodes.numbers)
    if "exclude" not in changes:
        assert actual.notes[-1] == expected.notes[-1]


@pytest.mark.slow
def test_operations_on_stored_shuffled_chunks(path, tmp_path):
    changes = {"top_return": 0.5, "trim_idle": True, "every": 2, "combine": "sum"}
    stored_chunks = rb.convert(path, tmp_path / "chunks", split_episodes=6, shuffle=0)
    output = rb.convert(stored_chunks.path, tmp_path / "output", **changes)
    assert_chunks_match_episodes(rb.configured(stored_chunks.path, **changes), rb.configured(path, **changes))
    assert_chunks_match_episodes(rb.open(output), rb.configured(path, **changes))
    assert rb.verify(stored_chunks.path, output, **changes)


def test_filter_steps_on_chunks_without_declared_endings():
    source = make_idle_source("absolute", endings=[(ABSENT, True, False)] * 2)
    batch = source.batch.take(np.arange(2))
    batch.episode, batch.steps["is_terminal"] = {}, batch.steps["is_last"]
    parent = scan_source(BatchBackedSource(batch, Schema(source.schema.steps)), DEFAULT_EXECUTION)
    actual, expected = (
        rb.Dataset(input_source).trim_idle().every(4) for input_source in (ChunkedEpisodeSource(parent, 5), parent)
    )
    for key in ("action", "reward", "timestamp", "frame_index", "is_terminal"):
        np.testing.assert_array_equal(
            *(np.concatenate([episode.steps[key] for episode in dataset]) for dataset in (actual, expected))
        )


@pytest.mark.slow
def test_filter_steps_on_chunks_keeps_the_frames_of_a_video(tmp_path):
    dataset = rb.open(write_camera_demos(tmp_path / "demos"))
    video_path = rb.convert(dataset[:1], tmp_path / "video", "lerobot", fps=30, images="video").path
    chunks, (expected,) = (rb.open(video_path, split_episodes=size).every(3, combine="keep") for size in (4, None))
    action_counts = count_actions(chunks.source.info.headers)
    key = "steps/observation/images/top"
    frames = np.concatenate(
        [np.asarray(chunk[key])[:action_count] for chunk, action_count in zip(chunks, action_counts, strict=True)]
    )
    assert len(chunks) > 1
    np.testing.assert_array_equal(frames, np.asarray(expected[key])[: action_counts.sum()])


def test_filter_steps_on_chunks_meets_the_source_contract(path):
    assert_source_contract(rb.open(path, split_episodes=4)["train[:2]"].drop_noops(combine="sum").source)


def test_parent_episodes_groups_duplicate_chunks_separately(path):
    chunks = rb.open(path, split_episodes=10)["train[:1]"]
    actual = chunks[list(range(len(chunks))) * 2].every(4, combine="sum")
    expected = chunks.every(4, combine="sum")
    assert [chunk.steps["reward"].tolist() for chunk in actual] == [
        expected_chunk.steps["reward"].tolist() for expected_chunk in expected
    ] * 2


@pytest.mark.parametrize("changes", [{"top_return": 0.5}, {"trim_idle": True}, {"every": 2}, {"to_deltas": 0}])
@pytest.mark.parametrize(("removed_index", "offset"), [(0, 0), (1, 5)])
def test_operation_rejects_episode_with_missing_chunk(changes, removed_index, offset, path):
    chunks = rb.open(path, split_episodes=5)
    incomplete_dataset = chunks[np.arange(len(chunks)) != removed_index]
    with pytest.raises(rb.UsageError, match=f"episode 0 lacks its chunk at step {offset}.*exclude='0'"):
        rb.configured(incomplete_dataset, **changes)
    assert len(rb.configured(incomplete_dataset, exclude="0", combine="sum", **changes))


def test_shift_rejects_chunks(path):
    with pytest.raises(rb.UsageError, match="shift depends on whole episodes"):
        rb.configured(rb.open(path, split_episodes=5), shift=["action"])


@pytest.mark.parametrize(
    "changes", [{"val_fraction": 0.25}, {"splits": {"train": "train[:75%]", "val": "train[75%:]"}}]
)
def test_splits_keep_the_chunks_of_an_episode_together(changes, path):
    chunks = rb.open(path, split_episodes=15).map(lambda episode: episode).scale_rewards(2)
    actual, expected = (rb.configured(dataset_input, trim_idle=True, **changes) for dataset_input in (chunks, path))
    for name in ("train", "val"):
        assert set(actual[name].table()["episode"].to_pylist()) == set(expected[name].table()["episode"].to_pylist())
    assert expected.splits == {"train": 6, "val": 2}


def test_exclude_removes_every_chunk_and_counts_episodes(path):
    chunks = rb.open(path, split_episodes=10)
    remaining_chunks = chunks.exclude([3, 5])
    assert set(remaining_chunks.table()["episode"].to_pylist()) == {0, 1, 2, 4, 6, 7}
    assert remaining_chunks.notes[-1] == f"Excluded 2 episodes ({len(chunks) - len(remaining_chunks)} chunks): 3, 5."


def test_with_instructions_sets_every_chunk_and_counts_episodes(path):
    relabeled_dataset = rb.open(path, split_episodes=10).with_instructions({3: "lift"})
    assert {(row["episode"], row["instruction"]) for row in relabeled_dataset.table().to_pylist()} == {
        (episode_number, "lift" if episode_number == 3 else "reach") for episode_number in range(8)
    }
    assert relabeled_dataset.notes[-1] == "Set the instruction of 1 episode, of 8."


@pytest.mark.parametrize(("table_options", "chunk_size"), [([], 10), (["--split-episodes", 10], None)])
def test_with_instructions_accepts_table_of_another_chunk_size(table_options, chunk_size, path, tmp_path):
    run_cli("inspect", path, "--csv", table := tmp_path / "tasks.csv", *table_options)
    lines = table.read_text().splitlines()
    table.write_text("\n".join(line.replace("reach", "lift") if "episode-3" in line else line for line in lines))
    rows = rb.open(path, split_episodes=chunk_size).with_instructions(table).table().to_pylist()
    assert all(row["instruction"] == ("lift" if row["episode"] == 3 else "reach") for row in rows)
    table.write_text(table.read_text().replace("episode-3", "episode-4"))
    with pytest.raises(rb.UsageError, match="episode 3: expected episode_id 'episode-3', found 'episode-4"):
        rb.open(path, split_episodes=chunk_size).with_instructions(table)


def test_with_instructions_keeps_step_instructions_for_an_unedited_chunk_table(tmp_path):
    episode = {"observation": np.zeros(4), "action": np.ones(4), "language_instruction": ["a", "a", "b", "b"]}
    source = rb.convert(rb.from_episodes([episode]), tmp_path / "source").path
    run_cli("inspect", source, "--csv", tmp_path / "tasks.csv", "--split-episodes", 2)
    relabeled_dataset = rb.open(source).with_instructions(tmp_path / "tasks.csv")
    assert relabeled_dataset[0].steps["language_instruction"].tolist() == ["a", "a", "b", "b"]
