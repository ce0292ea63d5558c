"""A LeRobot-to-LeRobot conversion without options changes nothing that a trainer reads."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rlds_builders as rb
from tests.support.lerobot import write_lerobot
from tests.support.lerobot_files import (
    read_data_table,
    read_episode_list,
    read_json,
    read_resolved_columns,
    read_tasks,
    write_annotated_dataset,
    write_json_lines,
)


def assert_same_dataset(actual, expected):
    assert read_data_table(actual).schema == read_data_table(expected).schema
    assert read_resolved_columns(actual) == read_resolved_columns(expected)
    assert read_tasks(actual) == read_tasks(expected)
    assert read_episode_list(actual) == read_episode_list(expected)
    for path in expected.glob("meta/*.json"):
        if path.name != "info.json":
            assert read_json(actual / "meta" / path.name) == read_json(path), path.name


def rewrite_data_files(directory, edit_table):
    for path in directory.glob("data/*/*.parquet"):
        pq.write_table(edit_table(pq.read_table(path)), path)


def export_lerobot(source, output_directory, **options):
    return rb.convert(source, output_directory, "lerobot", workers=1, **options).path


@pytest.mark.slow
@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
@pytest.mark.parametrize("intermediate_format", [None, "rlds", "lerobot"])
def test_export_keeps_unknown_columns_and_metadata(tmp_path, version, intermediate_format):
    source = export_input = write_annotated_dataset(tmp_path / "source", version)
    if intermediate_format:
        export_input = rb.convert(source, tmp_path / "intermediate", intermediate_format, workers=1).path
    output = export_lerobot(export_input, tmp_path / "output")
    assert_same_dataset(output, source)
    assert read_json(output / "meta/info.json") == read_json(source / "meta/info.json")
    assert pq.read_table(output / "meta/subtasks.parquet").equals(pq.read_table(source / "meta/subtasks.parquet"))
    assert rb.verify(source, output, workers=1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gr00t-picknplace-v2", "rebot-v3"])
def test_export_equals_public_sample(samples, tmp_path, name):
    source = samples / "lerobot" / name
    output = export_lerobot(source, tmp_path / "output")
    assert_same_dataset(output, source)
    actual, expected = read_json(output / "meta/info.json"), read_json(source / "meta/info.json")
    if name.startswith("gr00t"):  # The GR00T sample has wrong counts and path templates, and a camera without files.
        del expected["features"]["observation.images.egoview"]
        expected |= {"total_videos": 5, "total_chunks": 1, "splits": {"train": "0:5"}}
        for key in ("data_path", "video_path"):
            expected[key] = expected[key].replace("chunk-{episode_index", "chunk-{episode_chunk")
    assert actual == expected
    assert list(actual["features"]) == list(expected["features"])


def test_export_keeps_episode_statistics_of_version_2(tmp_path):
    source = write_annotated_dataset(tmp_path / "source")
    rows = [{"episode_index": index, "stats": {"action": {"mean": [7, 7]}}} for index in range(3)]
    write_json_lines(source / "meta/episodes_stats.jsonl", rows)
    output = export_lerobot(source, tmp_path / "output")
    assert (output / "meta/episodes_stats.jsonl").read_text() == (source / "meta/episodes_stats.jsonl").read_text()


def test_export_keeps_version_and_added_files_of_an_export(tmp_path):
    vectors = np.ones((3, 2), np.float32)
    first_export = export_lerobot(
        rb.from_episodes([{"observation": vectors, "action": vectors}]), tmp_path / "a", version="2.1", fps=5
    )
    for name in ("modality", "embodiment"):
        (first_export / f"meta/{name}.json").write_text(json.dumps({name: {}}))
    second_export = export_lerobot(first_export, tmp_path / "b")
    assert read_json(second_export / "meta/info.json") == read_json(first_export / "meta/info.json")
    assert_same_dataset(second_export, first_export)


@pytest.mark.parametrize(
    ("version", "expected_keys"), [(None, {"state", "actions"}), ("3.0", {"observation.state", "action"})]
)
def test_export_keeps_openpi_keys_in_version_2(tmp_path, version, expected_keys):
    source, openpi_keys = (
        write_annotated_dataset(tmp_path / "source"),
        {"observation.state": "state", "action": "actions"},
    )
    rewrite_data_files(
        source, lambda table: table.rename_columns([openpi_keys.get(key, key) for key in table.column_names])
    )
    info = read_json(source / "meta/info.json")
    info["features"] = {openpi_keys.get(key, key): feature for key, feature in info["features"].items()}
    (source / "meta/info.json").write_text(json.dumps(info))
    output = export_lerobot(source, tmp_path / "output", version=version)
    assert set(read_data_table(output).column_names) & {*openpi_keys, *openpi_keys.values()} == expected_keys


def test_export_keeps_task_and_separate_instruction_column(tmp_path):
    source = write_annotated_dataset(tmp_path / "source")
    rewrite_data_files(source, lambda table: table.append_column("language_instruction", [["other"] * len(table)]))
    info = read_json(source / "meta/info.json")
    info["features"]["language_instruction"] = {"dtype": "string", "shape": [1]}
    (source / "meta/info.json").write_text(json.dumps(info))
    assert_same_dataset(export_lerobot(source, tmp_path / "output"), source)


@pytest.mark.parametrize(("version", "is_regular"), [("v2.1", True), ("v3.0", False)])
def test_export_regularizes_jittered_timestamps_for_version_2(tmp_path, version, is_regular):
    source, jittered_timestamps = (
        write_annotated_dataset(tmp_path / "source", version),
        np.float32([0, 0.11, 0.19, 0.32]),
    )

    def add_jitter(table):
        timestamps = pa.array(np.resize(jittered_timestamps, len(table)))
        return table.set_column(table.column_names.index("timestamp"), "timestamp", timestamps)

    rewrite_data_files(source, add_jitter)
    output = export_lerobot(source, tmp_path / "output")
    expected = np.float32([0, 0.1, 0.2, 0.3]) if is_regular else jittered_timestamps
    assert read_resolved_columns(output)["timestamp"] == expected.tolist() * 3
    assert rb.open(output)[2].steps["timestamp"].tolist() == jittered_timestamps.tolist()


@pytest.mark.parametrize(("version", "offset"), [(None, 0.1), ("2.1", 0), ("3.0", 0)])
def test_export_keeps_video_timestamps_unless_a_version_is_requested(tmp_path, version, offset):
    source = write_lerobot(tmp_path / "source", "v2.1", lambda rows: rows + 1)
    output = export_lerobot(source, tmp_path / "output", version=version)
    assert read_data_table(output)["timestamp"][:2].to_pylist() == pytest.approx([offset, offset + 0.1])


def test_export_does_not_copy_symlink_to_outside_file(tmp_path):
    source = write_annotated_dataset(tmp_path / "source")
    (tmp_path / "private.txt").write_text("private")
    (source / "meta/link.txt").symlink_to(tmp_path / "private.txt")
    conversion = rb.convert(source, tmp_path / "output", "lerobot", workers=1)
    assert not (conversion.path / "meta/link.txt").exists()
    assert "Did not read meta/link.txt" in str(conversion)


@pytest.mark.parametrize("observation", ["observation/states", "observation/low_dim"])
def test_export_maps_only_observation_vector_to_state(tmp_path, observation):
    states = np.arange(6, dtype=np.float32).reshape(3, 2)
    episode = {"observation": {observation.partition("/")[2]: states}, "action": states}
    output = export_lerobot(rb.from_episodes([episode]), tmp_path / "output", fps=10)
    assert read_data_table(output)["observation.state"].to_pylist() == states.tolist()
    assert observation in rb.open(output).schema.steps


def test_export_renumbers_annotations_with_rows(tmp_path):
    source = write_annotated_dataset(tmp_path / "source")
    output = export_lerobot(rb.open(source, split_episodes=2), tmp_path / "chunks", version="2.1")
    assert read_episode_list(output)[1]["sub_tasks"] == [{"start": 0, "end": 2, "text": "then pick the apple"}]
    output = export_lerobot(source, tmp_path / "halved", every=2)
    columns = read_resolved_columns(output)
    assert columns["language_persistent"][0][0]["timestamp"] == columns["timestamp"][1]
    assert rb.verify(source, output, every=2, workers=1)
