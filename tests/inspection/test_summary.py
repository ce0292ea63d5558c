import json

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.episodes.schema import Field
from tests.support.cli_runner import run_cli
from tests.support.datasets import make_counter_source, make_random_source
from tests.support.formats import WRITABLE_FORMATS, write_dataset


def parse_strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


@pytest.mark.parametrize("format", WRITABLE_FORMATS)
def test_inspect_summarizes_every_format(format, tmp_path):
    path = write_dataset(make_counter_source(), tmp_path, format)
    summary = parse_strict_json(run_cli("inspect", path, "--json", "--html", tmp_path / "report.html").stdout)
    assert [summary[key] for key in ("format", "episodes", "steps", "actions")] == [format, 3, 12, 9]
    assert summary["endings"] == {"terminated": 2, "truncated": 2, "both": 1, "neither": 0, "invalid": 0}
    assert [summary["lengths"][key] for key in ("min", "median", "max")] == [1, 3, 5]
    assert [summary["returns"][key] for key in ("min", "median", "max")] == pytest.approx([603, 1200, 11010])
    assert summary["schema"]["steps"]["observation"]["shape"] == [2]
    files = [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]
    assert summary["bytes"] == sum(file.stat().st_size for file in files)


def test_inspect_prints_counts_endings_and_fields(tmp_path):
    text = run_cli("inspect", rb.convert(make_counter_source(), tmp_path / "count").path, "--split", "train[:2]").stdout
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert {"episodes 2 (train 2)", "endings terminated 1, truncated 1", "observation float64 (2,)"} < set(lines)


def test_inspect_includes_reward_of_real_last_step(third_party_source, tmp_path):
    third_party_source.batch.steps["reward"][:] = [0, 0, 0, 1] * 3
    path = rb.convert(third_party_source, tmp_path / "third_party").path
    assert rb.inspect(path).returns.tolist() == [1, 1, 1]
    assert rb.inspect(path, last_step="padding").returns.tolist() == [0, 0, 0]


def test_summary_serializes_unusual_values_and_escapes_control_characters():
    metadata = {"title": "a\x1b[2J\nb", "weights": np.zeros((99, 99)), "blob": b"\xff", 7: (np.inf, np.uint64(2**63))}
    source = make_random_source(metadata=metadata)
    source.batch.steps["reward"][0] = np.nan
    summary = rb.Dataset(source).inspect()
    summary_json = parse_strict_json(json.dumps(summary.to_json()))
    assert summary_json["returns"]["mean"] is None
    expected_metadata = {
        "title": metadata["title"],
        "weights": "float64 (99, 99)",
        "blob": "1 bytes",
        "7": [None, 2**63],
    }
    assert summary_json["metadata"] == expected_metadata
    assert "a\\x1b[2J\\nb" in str(summary)


def test_inspect_handles_missing_reward_and_empty_dataset():
    assert rb.inspect(make_random_source({"action": Field("int64")})).to_json()["returns"] is None
    assert "episodes  " in str(rb.Dataset(make_counter_source())[:0].inspect())
