import csv
import json

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.building.execution import Execution
from rlds_builders.episodes.headers import RECORDED
from rlds_builders.episodes.schema import Field
from rlds_builders.inspection.episode_table import STANDARD_COLUMNS, build_episode_table
from tests.support.cli_runner import run_cli
from tests.support.datasets import FLAT_FIELDS, make_counter_source, make_random_source
from tests.support.formats import WRITABLE_FORMATS, write_dataset


def build_table_dict(dataset):
    return build_episode_table(dataset.source, Execution(1)).to_pydict()


def test_episode_table_has_one_row_per_episode():
    assert build_table_dict(rb.Dataset(make_counter_source())) == {
        "episode": [0, 1, 2],
        "split": ["train"] * 3,
        "length": [3, 1, 5],
        "return": pytest.approx([603, 1200, 11010]),
        "ending": ["terminated", "truncated", "both"],
        "instruction": [None] * 3,
        "episode_id": ["counter-0", "counter-1", "counter-2"],
    }


def test_episode_table_keeps_original_numbers_for_slice():
    dataset = rb.Dataset(make_random_source(splits={"train": [0, 1, 2, 3, 4], "val": [5, 6, 7]}))
    table = build_table_dict(dataset[3:][::-2])
    assert (table["episode"], table["split"]) == ([7, 5, 3], ["val", "val", "train"])
    assert build_table_dict(dataset[:0]) == {name: [] for name in (*STANDARD_COLUMNS, "episode_id")}


def test_episode_table_uses_first_non_blank_instruction():
    fields, episode_fields = FLAT_FIELDS | {"language_instruction": Field("bytes")}, {"task": Field("text")}
    source = make_random_source(fields, [(RECORDED, True, False)] * 3, action_counts=[1] * 3, episode=episode_fields)
    source.batch.steps["language_instruction"][:] = [b" ", b"lift\0", b"", b"", b"", b""]
    source.batch.episode["task"][:] = ["lifting", "pushing", ""]
    assert build_table_dict(rb.Dataset(source))["instruction"] == ["lift", "pushing", None]


def test_episode_table_includes_episode_fields_that_fit_in_cell():
    episode_fields = {"length": Field("float16", (2,)), "seed": Field("int64"), "present/seed": Field("bool")}
    episode_fields |= {"blob": Field("bytes"), "map": Field("uint8", (9, 9)), "path": Field("float32", (None,))}
    source = make_random_source({"action": Field("int64")}, [(RECORDED, False, False)] * 2, episode=episode_fields)
    episode_columns = source.batch.episode
    episode_columns["present/seed"][:], episode_columns["seed"][:], episode_columns["length"][:] = (
        [False, True],
        7,
        np.eye(2),
    )
    table = build_table_dict(rb.Dataset(source))
    assert set(table) == {*STANDARD_COLUMNS, "episode_id", "episode/length", "seed", "blob"}
    assert (table["seed"], table["episode/length"], table["return"]) == ([None, 7], [[1, 0], [0, 1]], [None] * 2)
    assert table["blob"] == episode_columns["blob"].tolist()


@pytest.mark.parametrize("format", WRITABLE_FORMATS)
def test_inspect_episodes_lists_every_format(format, tmp_path):
    path = write_dataset(make_counter_source(), tmp_path, format)
    rows = json.loads(run_cli("inspect", path, "--episodes", "--json", "--split", "train[1:]").stdout)
    assert [[row[name] for name in STANDARD_COLUMNS[:5]] for row in rows] == [
        [1, "train", 1, pytest.approx(1200), "truncated"],
        [2, "train", 5, pytest.approx(11010), "both"],
    ]


def write_dataset_with_notes(directory, notes, name="note"):
    source = make_random_source(endings=[(RECORDED, True, False)] * len(notes), episode={name: Field("text")})
    source.batch.episode[name][:], source.batch.steps["reward"][:] = notes, -1
    return rb.convert(source, directory / "noted").path


def test_inspect_episodes_aligns_columns_and_escapes_control_characters(tmp_path):
    header, *lines = run_cli(
        "inspect", write_dataset_with_notes(tmp_path, ["a\x1b[2J\n", "b" * 999]), "--episodes"
    ).stdout.splitlines()
    assert header.split() == ["episode", "split", "length", "return", "ending", "episode_id", "note"]
    assert [line[header.index("note") :] for line in lines] == ["a\\x1b[2J\\n", "b" * 57 + "..."]


def test_inspect_csv_escapes_spreadsheet_formulas(tmp_path):
    escaped_texts = ["=1+1", " +A1", "-2", "@SUM(A1)", "\t=1", "007", "1e5", "3/4", "2024-01-02", "TRUE"]
    unescaped_texts = ["12", '2 cups, "tall"\nand a plate', "öffne die Tür"]
    path, csv_path = (
        write_dataset_with_notes(tmp_path, [*escaped_texts, *unescaped_texts, "a;=1"], "=note"),
        tmp_path / "new/episodes.csv",
    )
    assert run_cli("inspect", path, "--csv", csv_path).exit_code == 0
    assert csv_path.read_bytes().startswith(b"\xef\xbb\xbfepisode,")
    with csv_path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["'=note"] for row in rows] == [*(f"'{text}" for text in escaped_texts), *unescaped_texts, "a;'=1"]
    assert all(float(row["return"]) == -int(row["length"]) for row in rows)


def test_inspect_csv_rejects_existing_file(tmp_path):
    (csv_path := tmp_path / "mine.csv").write_text("typed by hand")
    assert run_cli("inspect", write_dataset_with_notes(tmp_path, ["a"]), "--csv", csv_path).exit_code == 2
    assert csv_path.read_text() == "typed by hand"
