"""Numbers, headers and missing values in CSV and JSON lines."""

import json
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rlds_builders as rb


def write_csv(directory, actions, delimiter=","):
    rows = [("episode", "obs", "action"), *(("0", "7", action) for action in actions)]
    (path := directory / "steps.csv").write_text("".join(delimiter.join(row) + "\n" for row in rows))
    return path


def write_json_lines(path, **columns):
    rows = (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_field(path, field="action", **options):
    return rb.open(path, **options)[0].steps[field].tolist()


@pytest.mark.parametrize(
    ("delimiter", "cells", "expected"),
    [
        ("\t", ["0,5", "1,25"], [0.5, 1.25]),
        (";", ["0"] * 250 + ["1,25"], [0] * 250 + [1.25]),
        ("\t", ["0"] * 250 + ["-1,5E-2"], [0] * 250 + [-0.015]),
        (";", ["1,250", "2"], [1.25, 2]),
        (";", ["1.234,5", "2"], [1234.5, 2]),
        (",", ['"1,234.5"', "2"], [1234.5, 2]),
        (",", ['"0,05"', '"1,5"'], [0.05, 1.5]),
        (",", ["\N{MINUS SIGN}0.5", "1\N{NO-BREAK SPACE}000"], [-0.5, 1000]),
        (",", ['"(0.5, 1)"', '"[2, 3]"'], [[0.5, 1], [2, 3]]),
    ],
)
def test_csv_reader_parses_numerals_as_numbers(delimiter, cells, expected, tmp_path):
    assert read_field(write_csv(tmp_path, cells, delimiter), episodes="rows") == expected


def test_csv_reader_infers_decimal_separator_per_column(tmp_path):
    (path := tmp_path / "steps.csv").write_text("obs;action\n0.125;1,5\n2.5;2,5\n")
    assert (read_field(path, "observation"), read_field(path)) == ([0.125, 2.5], [1.5, 2.5])


def test_csv_reader_rejects_ambiguous_decimal_separator(tmp_path):
    path = write_csv(tmp_path, ["1,250", "2"], "\t")
    with pytest.raises(
        rb.DataError, match=r"(?s)'1,250'.*decimal='point' +the number 1250.*decimal='comma' +the number 1.25"
    ):
        rb.open(path)
    assert [read_field(path, decimal=separator) for separator in ("point", "comma")] == [[1250, 2], [1.25, 2]]


def test_csv_reader_rejects_cells_that_may_be_integer_pairs(tmp_path):
    path = write_csv(tmp_path, ['"3,4"', '"1,0"'])
    with pytest.raises(rb.DataError, match=r"(?s)decimal='comma'.*text='action'"):
        rb.open(path)
    assert read_field(path, text="action") == ["3,4", "1,0"]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["0,5", "1,5", "#DIV/0!"], "'#DIV/0!' in line 4"),
        (["0,5", "1.5", "2,5"], "'1.5' in line 3"),
        (["[1, 2]", "[1, x]", "[3, 4]"], r"'\[1, x\]' in line 3"),
        (["(0.25)", "(0.5)"], r"'\(0.25\)' in line 2"),
        (["5 mm", "6 mm"], "'5 mm' in line 2"),
    ],
)
def test_csv_reader_reports_line_and_value_of_non_numeric_cell(cells, message, tmp_path):
    with pytest.raises(rb.DataError, match=f"action: expected numbers, found {message}"):
        rb.open(write_csv(tmp_path, cells, ";"))


def test_csv_reader_validates_columns_specified_by_options(tmp_path):
    (path := tmp_path / "steps.csv").write_text("Title\n\nobs,throttle,reward\n1,0.5,n/a\n\n2,oops,n/a\n")
    with pytest.raises(rb.DataError, match="throttle: expected numbers, found 'oops' in line 6"):
        rb.open(path, action="throttle", ignore="reward")


def test_csv_reader_preserves_text_actions_and_numeric_instructions(tmp_path):
    (path := tmp_path / "steps.csv").write_text("obs,action,instruction\n1,left,007\n2,right,007\n")
    assert (read_field(path), read_field(path, "instruction")) == (["left", "right"], ["007", "007"])


@pytest.mark.parametrize("text", ["0.5,0,0\n1.5,0,1\n", "0,5;a.png;0\n1,5;b.png;1\n", "Title\n0.5,,0\n1.5,2,1\n"])
def test_csv_reader_keeps_first_row_without_header(text, tmp_path):
    (path := tmp_path / "steps.csv").write_text(text)
    with pytest.raises(rb.DataError, match=r"(?s)expected a header row.*observation='column_0', action='column_2'"):
        rb.open(path)
    steps = rb.open(path, observation="column_0", action="column_2")[0].steps
    assert (steps["observation"].tolist(), steps["action"].tolist()) == ([0.5, 1.5], [0, 1])


def test_csv_reader_rejects_first_row_that_may_be_default_column_names(tmp_path):
    (path := tmp_path / "steps.csv").write_text("0,1\n5,6\n")
    with pytest.raises(rb.DataError, match=r"(?s)header=True.*header=False"):
        rb.open(path, observation="0", action="1")
    assert read_field(path, header=True, observation="0", action="1") == [6]
    assert read_field(path, header=False, observation="column_0", action="column_1") == [1, 6]


@pytest.mark.parametrize(
    ("actions", "expected"),
    [
        (["1.250", "2"], [1.25, 2]),
        ([0.5, "1.5"], [0.5, 1.5]),
        ([["0.5", "1"], [2, "3"]], [[0.5, 1], [2, 3]]),
        (["[0.5, 1]", "[2, 3]"], [[0.5, 1], [2, 3]]),
        ([[None, 0.25], [1.5, 1.25]], [[np.nan, 0.25], [1.5, 1.25]]),
        ([[1, 2], [3, None]], [[1, 2], [3, np.nan]]),
        ([None, [[None, 2]], [[3, 4]]], [[[np.nan, np.nan]], [[np.nan, 2]], [[3, 4]]]),
        ([[1, 2], None, [3, 4]], [[1, 2], [np.nan, np.nan], [3, 4]]),
        (["go north", "42", "open door"], ["go north", "42", "open door"]),
    ],
)
def test_json_lines_reader_parses_quoted_numerals_and_nulls(actions, expected, tmp_path):
    path = write_json_lines(tmp_path / "steps.jsonl", obs=[{"arm": "0.5"}] * len(actions), action=actions)
    steps = rb.open(path, episodes="rows")[0].steps
    np.testing.assert_equal(steps["action"].tolist(), expected)
    assert steps["observation"]["arm"].tolist() == [0.5] * len(actions)


@pytest.mark.parametrize("values", [[1, 2, "oops"], [[1, 2], [3, 4], [5, "oops"]]])
@pytest.mark.parametrize("key", ["action", "reward"])
def test_json_lines_reader_reports_line_and_value_of_non_numeric_cell(key, values, tmp_path):
    path = write_json_lines(tmp_path / "steps.jsonl", obs=[0] * 3, **{key: values})
    with pytest.raises(rb.DataError, match=f"{key}: expected numbers, found 'oops' in line 3"):
        rb.open(path)


def test_json_lines_reader_sorts_by_quoted_counter(tmp_path):
    path = write_json_lines(tmp_path / "a.jsonl", episode=[0, 0], step=["10", "9"], obs=[0, 0], action=[2, 1])
    assert read_field(path) == [1, 2]


def test_json_lines_reader_reports_truncated_line(tmp_path):
    (path := tmp_path / "steps.jsonl").write_text('{"obs": 1, "action": 2}\n\n{"obs": 1, "act')
    with pytest.raises(rb.DataError, match="line 3: expected one JSON object"):
        rb.open(path)


@pytest.mark.parametrize("suffix", [".json", ".ndjson", ".txt", ".log", ".out", ""])
def test_open_detects_json_lines_with_any_suffix(suffix, tmp_path):
    assert read_field(write_json_lines(tmp_path / f"steps{suffix}", obs=[1, 2], action=[3, 4])) == [3, 4]


def test_open_separates_json_lines_files_from_sidecars(tmp_path):
    write_json_lines(tmp_path / "episode_0.json", obs=[1], action=[3])
    write_json_lines(tmp_path / "episode_1.json", obs=[1, 2], action=[4, 5])
    (tmp_path / "meta.json").write_text('{"robot": "arm"}')
    dataset = rb.open(tmp_path)
    assert [episode.steps["action"].tolist() for episode in dataset] == [[3], [4, 5]]
    assert dataset.metadata["sidecars"] == {"meta.json": {"robot": "arm"}}


def test_parquet_reader_converts_decimal_actions_to_floats(tmp_path):
    decimals = [Decimal("0.1"), Decimal("2.7")]
    pq.write_table(pa.table({"obs": [decimals] * 2, "action": decimals}), path := tmp_path / "steps.parquet")
    assert (read_field(path), read_field(path, "observation")) == ([0.1, 2.7], [[0.1, 2.7]] * 2)
