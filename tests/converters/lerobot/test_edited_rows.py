"""Opening an export applies a user's edits of its derived columns."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rlds_builders as rb
from tests.support.lerobot_files import INSTRUCTIONS, read_data_table, read_resolved_columns, write_annotated_dataset


def make_dataset(**fields):
    """Return two truncated episodes with three actions and a final observation each, plus `fields`."""
    episode = {"observation": np.ones((4, 2), np.float32), "action": np.ones((3, 2), np.float32), "truncated": True}
    return rb.from_episodes([episode | fields, episode | fields])


def rewrite_first_file(directory, **columns):
    path = min(directory.glob("data/*/*.parquet"))
    table = pq.read_table(path)
    for name, values in columns.items():
        key = name.replace("next_", "next.")
        table = table.set_column(table.column_names.index(key), key, pa.array(values, table[key].type))
    pq.write_table(table, path)


@pytest.mark.parametrize("version", ["2.1", "3.0"])
def test_open_reads_edited_ending(tmp_path, version):
    path = rb.convert(make_dataset(), tmp_path / "export", "lerobot", fps=10, version=version, workers=1).path
    rewrite_first_file(path, next_done=[False, False, True], next_truncated=[False] * 3)
    edited_episode, unedited_episode = rb.open(path)
    assert (
        edited_episode["ending/terminated"],
        edited_episode["ending/truncated"],
        unedited_episode["ending/terminated"],
    ) == (
        True,
        False,
        False,
    )
    assert edited_episode.steps["is_terminal"].tolist() == [False, False, False, True]
    assert edited_episode.steps["discount"].tolist() == [1, 1, 0, 0]
    rb.append(make_dataset(), path, workers=1)
    assert read_data_table(path)["next.done"].to_pylist() == [False, False, True] + [False] * 9


def test_open_reads_edited_ending_and_task_of_lerobot_data(tmp_path):
    path = rb.convert(write_annotated_dataset(tmp_path / "source"), tmp_path / "export", "lerobot", workers=1).path
    rewrite_first_file(path, next_done=[False, False, False, True], task_index=[0] * 4, timestamp=[1, 1.1, 1.2, 1.3])
    episode = rb.open(path)[0]
    assert episode["ending/terminated"]
    assert (set(episode.steps["language_instruction"]), set(episode.steps["task_index"])) == ({INSTRUCTIONS[2]}, {0})
    copy_path = rb.convert(path, tmp_path / "copy", "lerobot", workers=1).path
    assert read_resolved_columns(copy_path) == read_resolved_columns(path)


def test_open_reads_edited_task_into_episode_instruction(tmp_path):
    steps = {"observation": np.ones((3, 2), np.float32), "action": np.ones((3, 2), np.float32)}
    episodes = [steps | {"language_instruction": text} for text in ("pour", "stir")]
    path = rb.convert(rb.from_episodes(episodes), tmp_path / "export", "lerobot", fps=10, workers=1).path
    rewrite_first_file(path, task_index=[1] * 3)
    assert [episode["episode_metadata/language_instruction"] for episode in rb.open(path)] == ["stir", "stir"]


@pytest.mark.parametrize(
    ("name", "field", "values"),
    [("timestamp", "timestamp", [0, 0.5, 1]), ("next_done", "next/done", [True, False, False])],
)
def test_open_reads_export_as_plain_data_if_no_field_can_store_edit(tmp_path, name, field, values):
    path = rb.convert(make_dataset(), tmp_path / "export", "lerobot", fps=10, workers=1).path
    rewrite_first_file(path, **{name: values})
    dataset = rb.open(path)
    assert dataset[0][f"steps/{field}"].tolist() == values
    assert "was edited" in dataset.notes[0]


def test_open_restores_export_whose_file_was_rewritten_unchanged(tmp_path):
    path = rb.convert(make_dataset(), tmp_path / "export", "lerobot", fps=10, workers=1).path
    rewrite_first_file(path)
    assert rb.verify(make_dataset(), path, workers=1)
