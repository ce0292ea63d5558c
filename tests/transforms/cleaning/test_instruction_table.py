"""Passing the table of `inspect --csv` back as `--instructions`."""

import csv
import io

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.inspection.table_text import to_csv
from rlds_builders.storage.spreadsheet_text import escape_cell, unescape_cell

INTERPRETED_TEXTS = [
    *("true", "(1)", "$5", "1E5", "007", "=A1", "-1 turn", "'twas", "'007", "#N/A", "€5", "5 PM", "May 5", "SEPT2"),
    *("1-Jan", "2024-01-02T03:04"),
]
PLAIN_TEXTS = ["12", "march forward", "2 cups", "a;=1", "a;'=1", "lift\n2, pour", " padded\xa0text ", "long " * 9000]


def make_dataset(texts):
    """Return a dataset with an episode for each of `texts`, which is in step 0. Step 1 has another instruction."""
    steps = {"observation": np.zeros((2, 1)), "action": np.ones((2, 1))}
    return rb.from_episodes([steps | {"language_instruction": np.array([text, "then stop"], object)} for text in texts])


def get_instructions(dataset):
    return [episode.steps["language_instruction"].tolist() for episode in dataset]


def export_rows(dataset):
    return list(csv.DictReader(io.StringIO(to_csv(dataset.table()).decode("utf-8-sig"), newline="")))


def write_rows(path, rows, delimiter=","):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    return path


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "save_cell", [str, lambda cell: cell.removeprefix("'"), lambda cell: cell.strip().replace("\n", "\r\n")]
)
def test_with_instructions_changes_only_edited_rows(save_cell, delimiter, tmp_path):
    dataset = make_dataset(["old", *INTERPRETED_TEXTS, *PLAIN_TEXTS])
    rows = [row | {"instruction": save_cell(row["instruction"])} for row in export_rows(dataset)]
    rows[0]["instruction"] = "Old"
    actual = get_instructions(dataset.with_instructions(write_rows(tmp_path / "tasks.csv", rows, delimiter)))
    assert actual == [["Old", "Old"], *get_instructions(dataset)[1:]]


def test_with_instructions_adds_no_field_for_unedited_table(tmp_path):
    steps = {"observation": np.zeros((2, 1)), "action": np.ones((2, 1)), "task": np.array(["lift", "pour"])}
    dataset = rb.from_episodes([steps])
    assert rb.verify(dataset, dataset.with_instructions(write_rows(tmp_path / "tasks.csv", export_rows(dataset))))


def test_with_instructions_unescapes_copied_cells(tmp_path):
    path = write_rows(tmp_path / "tasks.csv", export_rows(make_dataset(INTERPRETED_TEXTS)))
    dataset = make_dataset(["old"] * len(INTERPRETED_TEXTS)).with_instructions(path)
    assert get_instructions(dataset) == [[text, text] for text in INTERPRETED_TEXTS]


def test_with_instructions_rejects_ids_of_other_episodes(tmp_path):
    dataset = make_dataset(["a", "b", "c"])
    path = write_rows(tmp_path / "tasks.csv", [export_rows(dataset)[1] | {"instruction": "open the drawer"}])
    renumbered_dataset = rb.open(rb.convert(dataset, tmp_path / "renumbered", exclude=[0]))
    with pytest.raises(rb.UsageError, match="episode 1: expected episode_id '2', found '1'"):
        renumbered_dataset.with_instructions(path)


def test_escape_cell_is_reversible():
    assert [escape_cell(text) for text in INTERPRETED_TEXTS] == [f"'{text}" for text in INTERPRETED_TEXTS]
    assert [escape_cell(text) for text in PLAIN_TEXTS[:4]] == ["12", "march forward", "2 cups", "a;'=1"]
    texts = [*INTERPRETED_TEXTS, *PLAIN_TEXTS[:-1]]
    assert [unescape_cell(escape_cell(text)) for text in texts] == texts


def test_with_instructions_drops_language_embeddings_only_after_edit(tmp_path):
    steps = {name: np.ones((2, 1)) for name in ("observation", "action", "language_embedding", "image_embedding")}
    dataset = rb.from_episodes([steps | {"instruction": np.array(["lift", "lift"])}])
    unedited_dataset = dataset.with_instructions(write_rows(tmp_path / "tasks.csv", export_rows(dataset)))
    assert set(unedited_dataset[0].steps) - set(dataset.with_instructions({0: "pour"})[0].steps) == {
        "language_embedding"
    }
