"""Columns that index the task table keep their text, and the tasks of removed episodes are removed too."""

import pyarrow.parquet as pq
import pytest

import rlds_builders as rb
from rlds_builders.converters.lerobot import task_writer as lerobot_rows
from tests.support.lerobot_files import (
    DESCRIPTION,
    INSTRUCTIONS,
    ROW_COUNT,
    VALIDITY,
    read_data_table,
    read_episode_list,
    read_json,
    read_resolved_columns,
    read_tasks,
    write_annotated_dataset,
)

OTHER_INSTRUCTIONS = ("open the drawer", "wipe the table", "close the lid")


def convert_dataset(source, output_directory, to="lerobot", **options):
    return rb.convert(source, output_directory, to, workers=1, **options).path


def assert_instructions(directory, expected):
    columns = read_resolved_columns(directory)
    assert columns["task_index"][::ROW_COUNT] == columns[DESCRIPTION][::ROW_COUNT] == list(expected)
    assert set(columns[VALIDITY]) == {"valid"}
    assert [entry["tasks"][0] for entry in read_episode_list(directory)] == list(expected)


def read_subtasks(directory):
    texts = pq.read_table(directory / "meta/subtasks.parquet")["subtask"].to_pylist()
    return [texts[index] for index in read_data_table(directory)["subtask_index"].to_pylist()[::ROW_COUNT]]


@pytest.mark.slow
@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize("intermediate_format", ["rlds", "lerobot"])
def test_filter_keeps_annotation_texts(tmp_path, version, intermediate_format):
    source = write_annotated_dataset(tmp_path / "source", version)
    filtered_path = convert_dataset(source, tmp_path / "filtered", intermediate_format, exclude=[0])
    output = convert_dataset(filtered_path, tmp_path / "output")
    assert_instructions(output, INSTRUCTIONS[1:])
    assert read_tasks(output) == {0: INSTRUCTIONS[2], 1: "valid", 2: INSTRUCTIONS[1]}
    assert read_subtasks(output) == [f"start to {text}" for text in INSTRUCTIONS[1:]]
    assert read_json(output / "meta/info.json")["discarded_episode_indices"] == [1]
    assert rb.verify(source, output, exclude=[0], workers=1)


@pytest.mark.slow
@pytest.mark.parametrize("intermediate_format", ["rlds", "lerobot"])
@pytest.mark.parametrize("operation", ["merge", "append"])
def test_merge_and_append_keep_annotation_texts(tmp_path, operation, intermediate_format):
    first_path = write_annotated_dataset(tmp_path / "first")
    second_path = write_annotated_dataset(tmp_path / "second", instructions=OTHER_INSTRUCTIONS)
    combined_path = convert_dataset(
        rb.merge(first_path, second_path) if operation == "merge" else first_path,
        tmp_path / "both",
        intermediate_format,
    )
    if operation == "append":
        rb.append(second_path, combined_path, workers=1)
    output, expected = convert_dataset(combined_path, tmp_path / "output"), INSTRUCTIONS + OTHER_INSTRUCTIONS
    assert_instructions(output, expected)
    assert [entry["tasks"] for entry in read_episode_list(output)] == [[text, "valid"] for text in expected]
    assert read_subtasks(output) == [f"start to {text}" for text in expected]
    assert read_json(output / "meta/info.json")["discarded_episode_indices"] == [2, 5]
    assert read_json(output / "meta/stats.json")["action"]["mean"] == [1, 1.5]
    assert not (output / "meta/relative_stats.json").exists()
    assert (output / "meta/review.json").exists() == (operation == "append")


@pytest.mark.slow
@pytest.mark.parametrize("intermediate_format", ["rlds", "lerobot"])
def test_convert_with_instructions_replaces_task_description(tmp_path, intermediate_format):
    source = write_annotated_dataset(tmp_path / "source")
    relabeled_path = convert_dataset(source, tmp_path / "relabelled", intermediate_format, instructions={1: "unlock"})
    assert INSTRUCTIONS[1] not in rb.open(relabeled_path).metadata["tasks"].values()
    output = convert_dataset(relabeled_path, tmp_path / "output")
    assert_instructions(output, [INSTRUCTIONS[0], "unlock", INSTRUCTIONS[2]])
    assert read_data_table(output).schema == read_data_table(source).schema
    assert rb.verify(source, output, instructions={1: "unlock"}, workers=1)


def test_verify_fails_if_an_annotation_resolves_to_another_text(tmp_path, monkeypatch):
    source = write_annotated_dataset(tmp_path / "source")
    monkeypatch.setattr(lerobot_rows, "remap_indices", lambda column, mapping: column)
    output = convert_dataset(source, tmp_path / "output", exclude=[0])
    assert "field annotation/human/action/task_description" in str(rb.verify(source, output, exclude=[0], workers=1))


@pytest.mark.parametrize("to", ["rlds", "lerobot", "hdf5", "table"])
@pytest.mark.parametrize("operation", ["exclude", "index", "merge"])
def test_convert_removes_all_text_of_excluded_episode(tmp_path, to, operation):
    source = write_annotated_dataset(tmp_path / "source")
    input_dataset = {
        "exclude": lambda: source,
        "index": lambda: rb.open(source)[[0, 2]],
        "merge": lambda: rb.merge(source, write_annotated_dataset(tmp_path / "b", instructions=OTHER_INSTRUCTIONS))[
            [0, 3]
        ],
    }[operation]()
    output = convert_dataset(input_dataset, tmp_path / "output", to, exclude=[1] if operation == "exclude" else None)
    metadata = rb.open(output).metadata
    assert INSTRUCTIONS[0] in repr(metadata)
    assert "4711" not in repr(metadata)
    if operation != "merge":
        assert (metadata["info"]["total_episodes"], metadata["stats"]["action"]["mean"]) == (2, [1, 1.5])
    assert not [path for path in tmp_path.glob("output/**/*") if path.is_file() and b"code 4711" in path.read_bytes()]
