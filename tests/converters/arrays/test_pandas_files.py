"""Files as `DataFrame.to_csv` and `DataFrame.to_json` write them."""

import bz2
import gzip
import json
import lzma

import numpy as np
import pytest

import rlds_builders as rb

CSV = b"episode;obs;action_0\n0;0,5;1,5\n0;0,25;2,5\n1;0,75;3,5\n"
JSON_ROWS = [{"episode": index // 2, "obs": 0.5, "action_0": index + 1.5} for index in range(3)]
JSON_LINES = "\n".join(map(json.dumps, JSON_ROWS)).encode()
ACTIONS = [[[1.5], [2.5]], [[3.5]]]


def read_actions(path):
    return [episode.steps["action"].tolist() for episode in rb.open(path)]


@pytest.mark.parametrize(("suffix", "codec"), [(".gz", gzip), (".bz2", bz2), (".xz", lzma)])
@pytest.mark.parametrize(("name", "content"), [("steps.csv", CSV), ("steps.jsonl", JSON_LINES)])
def test_open_reads_compressed_text(suffix, codec, name, content, tmp_path):
    (path := tmp_path / (name + suffix)).write_bytes(codec.compress(content))
    assert read_actions(path) == read_actions(tmp_path) == ACTIONS
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(rb.DataError, match="corrupt or truncated"):
        rb.open(path)


@pytest.mark.parametrize("indent", [None, 2])
def test_open_reads_json_array_of_objects(indent, tmp_path):
    (path := tmp_path / "steps.json").write_text(json.dumps(JSON_ROWS, indent=indent) + "\n")
    assert read_actions(path) == ACTIONS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(JSON_ROWS)[:-1], "invalid JSON"),
        (json.dumps(JSON_ROWS)[:-9], "invalid JSON"),
        ('[{"obs": 1, "action": 1},\n{"obs": 1, "action": 1},\n{"obs": "n/a", "action": 1}]', "'n/a' in line 3"),
    ],
)
def test_open_rejects_corrupt_json_array(text, message, tmp_path):
    (path := tmp_path / "steps.json").write_text(text)
    with pytest.raises(rb.DataError, match=message):
        rb.open(path)


def test_open_reads_single_numbered_action_as_vector_only_in_tables(tmp_path):
    (tmp_path / "steps.csv").write_bytes(CSV)
    assert read_actions(tmp_path / "steps.csv") == ACTIONS
    np.savez(tmp_path / "episode_0.npz", obs=np.zeros((2, 3)), action_0=np.ones((2, 2)))
    assert "action/0" in rb.open(tmp_path / "episode_0.npz").schema.steps
