"""Reading the corrupt metadata of crashed recordings, and manually written metadata."""

import json

import pyarrow.parquet as pq
import pytest

import rlds_builders as rb
from tests.support.lerobot import LENGTHS, write_lerobot
from tests.support.lerobot_files import INSTRUCTIONS, list_datasets, read_json, write_annotated_dataset


def truncate_file(path, byte_count):
    path.write_bytes(path.read_bytes()[:-byte_count])


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_convert_with_skip_bad_reads_valid_episodes_of_crashed_recording(tmp_path, version):
    source = write_lerobot(tmp_path / "source", version)
    if version == "v2.1":
        truncate_file(source / "meta/episodes.jsonl", 5)
    else:
        table = pq.read_table(path := source / "meta/episodes/chunk-000/file-000.parquet")
        pq.write_table(table[:1], path)
        pq.write_table(table[1:], path.with_name("file-001.parquet"))
        truncate_file(path.with_name("file-001.parquet"), 100)
        truncate_file(source / "data/chunk-000/file-001.parquet", 100)
    with pytest.raises(rb.DataError, match=r"truncated.*skip_bad=True"):
        rb.open(source)
    conversion = rb.convert(source, tmp_path / "output", skip_bad=True, workers=1)
    assert [len(episode) for episode in rb.open(conversion)] == list(LENGTHS[: 2 if version == "v2.1" else 1])
    assert "episodes" in conversion.skipped[0]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_open_accepts_floats_for_integers_in_info(tmp_path, version):
    source = write_lerobot(tmp_path / "source", version)
    path = source / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text(), parse_int=float)))
    output = rb.convert(source, tmp_path / "output", "lerobot", workers=1).path
    assert sum(read_json(dataset / "meta/info.json")["total_frames"] for dataset in list_datasets(output)) == sum(
        LENGTHS
    )


@pytest.mark.parametrize(
    ("name", "row"), [("tasks", {"task_index": 1, "task": "other"}), ("episodes", {"episode_index": 1, "length": 9})]
)
def test_open_rejects_duplicate_index(tmp_path, name, row):
    with (write_lerobot(tmp_path, "v2.1") / f"meta/{name}.jsonl").open("a") as file:
        file.write(json.dumps(row))
    with pytest.raises(rb.DataError, match="_index 1 is listed twice"):
        rb.open(tmp_path)


def test_open_with_skip_bad_recovers_episodes_without_video_from_corrupt_episode_list(tmp_path):
    source = write_annotated_dataset(tmp_path / "source", "v3.0")
    truncate_file(source / "meta/episodes/chunk-000/file-000.parquet", 100)
    dataset = rb.open(source, skip_bad=True)
    assert [episode.steps["language_instruction"][0] for episode in dataset] == list(INSTRUCTIONS)


@pytest.mark.parametrize("corrupt_files", ["list", "rows", "list and rows"])
def test_open_with_skip_bad_keeps_episode_numbers(tmp_path, corrupt_files):
    source = write_annotated_dataset(tmp_path / "source")
    if "list" in corrupt_files:
        lines = (source / "meta/episodes.jsonl").read_text().splitlines()
        (source / "meta/episodes.jsonl").write_text("\n".join([lines[0][:9], *lines[1:]]))
    if "rows" in corrupt_files:
        truncate_file(source / "data/chunk-000/episode_000000.parquet", 100)
    assert rb.open(source, skip_bad=True).table()["episode"].to_pylist() == [1, 2]
    output = rb.convert(source, tmp_path / "output", skip_bad=True, exclude=[1], workers=1)
    assert [episode.steps["language_instruction"][0] for episode in rb.open(output)] == [INSTRUCTIONS[2]]
