"""modality.json, counts, statistics and task tables are updated by every operation, in any output format."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

import rlds_builders as rb
from tests.support.lerobot import CAMERA, write_lerobot
from tests.support.lerobot_files import (
    INSTRUCTIONS,
    VALIDITY,
    read_data_table,
    read_episode_list,
    read_json,
    read_json_lines,
    read_resolved_columns,
    read_tasks,
    write_annotated_dataset,
    write_json_lines,
)

MODALITY = {
    "state": {"pan": {"start": 0, "end": 1, "rotation_type": "axis_angle"}, "lift": {"start": 1, "end": 2}},
    "action": {"pan": {"start": 0, "end": 1}, "lift": {"start": 1, "end": 2, "dtype": "float32"}},
    "annotation": {"human.validity": {}},
    "vendor": {"calibrated": True},
}


@pytest.fixture
def source(tmp_path):
    directory = write_annotated_dataset(tmp_path / "source")
    (directory / "meta/modality.json").write_text(json.dumps(MODALITY))
    return directory


def export_lerobot(source, output, **options):
    return rb.convert(source, output, "lerobot", workers=1, **options).path


def read_modality(directory):
    return read_json(directory / "meta/modality.json")


def replace_steps(dataset, key, function, **options):
    return dataset.map(lambda episode: episode.steps | {key: function(episode.steps[key])}, **options)


@pytest.mark.parametrize("is_stored", [False, True])
def test_export_updates_modality_for_renamed_camera(tmp_path, is_stored):
    source = write_lerobot(tmp_path / "source", "v2.1")
    (source / "meta/modality.json").write_text(json.dumps({"video": {"top": {}, "ego": {"original_key": CAMERA}}}))
    renamed_dataset = rb.configured(source, {"steps": {"observation/head": "observation/images/top"}})
    renamed_dataset = rb.convert(renamed_dataset, tmp_path / "rlds", workers=1) if is_stored else renamed_dataset
    output = export_lerobot(renamed_dataset, tmp_path / "output")
    entry = {"original_key": "observation.images.head"}
    assert entry["original_key"] in read_json(output / "meta/info.json")["features"]
    assert read_modality(output) == read_modality(output / "splits/test") == {"video": {"top": entry, "ego": entry}}
    assert rb.verify(renamed_dataset, output, workers=1)


def test_convert_updates_modality_ranges_for_concatenated_vector(source, tmp_path):
    config = {"steps": {"observation/state": ["gripper", "observation/state"]}}
    rlds_conversion = rb.convert(source, tmp_path / "rlds", config=config, workers=1)
    expected = {"pan": MODALITY["state"]["pan"] | {"start": 1, "end": 2}, "lift": {"start": 2, "end": 3}}
    assert rb.open(rlds_conversion).metadata["modality"] == MODALITY | {"state": expected}
    assert read_modality(export_lerobot(rlds_conversion, tmp_path / "output")) == MODALITY | {"state": expected}


def test_export_marks_deltas_as_not_absolute_in_modality(source, tmp_path):
    modality = read_modality(export_lerobot(source, tmp_path / "output", to_deltas=[0]))
    assert [entry.get("absolute") for entry in modality["action"].values()] == [False, None]


def test_export_removes_only_modality_entries_of_dropped_or_reshaped_fields(source, tmp_path):
    narrowed_dataset = replace_steps(rb.open(source), "action", lambda action: action[:, 1:])
    conversion = rb.convert(
        narrowed_dataset, tmp_path / "output", "lerobot", config={"drop": [VALIDITY.replace(".", "/")]}, workers=1
    )
    assert read_modality(conversion.path) == MODALITY | {"action": {}, "annotation": {}}
    assert "Omitted action.pan, action.lift, annotation.human.validity from modality.json" in str(conversion)


def test_export_updates_modality_dtype_after_map(source, tmp_path):
    output = export_lerobot(replace_steps(rb.open(source), "action", np.float64), tmp_path / "output")
    assert read_modality(output)["action"] == MODALITY["action"] | {"lift": {"start": 1, "end": 2, "dtype": "float64"}}


def test_map_metadata_replaces_parsed_modality(source, tmp_path):
    dataset, swapped_entries = rb.open(source), {"pan": {"start": 1, "end": 2}, "lift": {"start": 0, "end": 1}}
    metadata = dataset.metadata | {"modality": MODALITY | {"action": swapped_entries}}
    output = export_lerobot(replace_steps(dataset, "action", np.fliplr, metadata=metadata), tmp_path / "output")
    assert read_modality(output)["action"] == swapped_entries


def test_export_keeps_task_of_renamed_annotation(source, tmp_path):
    config = {"steps": {"validity": VALIDITY.replace(".", "/")}}
    rlds_conversion = rb.convert(source, tmp_path / "rlds", config=config, workers=1)
    output = export_lerobot(rlds_conversion, tmp_path / "output", exclude=[0, 2], version="3.0")
    assert read_modality(output)["annotation"] == {"human.validity": {"original_key": "validity"}}
    assert {read_tasks(output)[index] for index in read_data_table(output)["validity"].to_pylist()} == {"valid"}


def test_map_updates_statistics_and_tasks(source, tmp_path):
    scaled_dataset = replace_steps(rb.open(source), "action", lambda action: action * 10)
    relabeled_dataset = replace_steps(
        scaled_dataset, "language_instruction", lambda texts: [text.upper() for text in texts]
    )
    rlds_conversion = rb.convert(relabeled_dataset, tmp_path / "rlds", workers=1)
    assert rb.open(rlds_conversion).metadata["stats"]["action"] == {"min": [0, 0], "max": [20, 30], "mean": [10, 15]}
    tasks = read_resolved_columns(export_lerobot(rlds_conversion, tmp_path / "output"))["task_index"]
    assert tasks[::4] == [text.upper() for text in INSTRUCTIONS]


def test_regenerate_keeps_camera_statistics_until_its_frames_change(tmp_path):
    source, statistics = write_lerobot(tmp_path / "source", "v3.0"), {CAMERA: {"mean": [[[0.5]]] * 3}}
    (source / "meta/stats.json").write_text(json.dumps(statistics))
    (source / "meta/info.json").write_text(json.dumps(read_json(source / "meta/info.json") | {"total_frames": 58}))
    assert rb.configured(source, drop=["index"]).metadata["stats"] == statistics
    assert rb.open(source)[:2].metadata["stats"] == {}


def test_regenerate_updates_only_split_ranges_after_new_split(source):
    expected, actual = rb.open(source).metadata, rb.configured(source, val_fraction=0.34).metadata
    assert actual["info"]["splits"] == {"train": "0:2", "val": "2:3"}
    assert actual | {"info": expected["info"]} == expected


def test_convert_scales_timestamps_after_fps_correction(source, tmp_path):
    rlds_conversion = rb.convert(rb.open(source, fps=20, correct_fps=True), tmp_path / "rlds", workers=1)
    assert rb.open(rlds_conversion).metadata["info"]["fps"] == 20
    columns = read_resolved_columns(export_lerobot(rlds_conversion, tmp_path / "output", version="3.0"))
    assert columns["timestamp"][:4] == pytest.approx([0, 0.05, 0.1, 0.15])
    assert columns["language_persistent"][0][0]["timestamp"] == columns["timestamp"][2]


def test_regenerate_removes_a_listed_task_only_with_its_steps(source, tmp_path):
    table = pq.read_table(path := source / "data/chunk-000/episode_000000.parquet")
    pq.write_table(table.set_column(table.column_names.index("task_index"), "task_index", [[3, 2, 3, 3]]), path)
    episodes = read_json_lines(source / "meta/episodes.jsonl")
    episodes[0]["tasks"] += ["unused", "not in the table"]
    write_json_lines(source / "meta/episodes.jsonl", episodes)
    assert read_episode_list(export_lerobot(source, tmp_path / "all", exclude=[2]))[0]["tasks"] == episodes[0]["tasks"]
    output = export_lerobot(source, tmp_path / "halved", every=2)
    assert read_episode_list(output)[0]["tasks"] == [INSTRUCTIONS[0], "valid", "not in the table"]
    assert "unused" not in read_tasks(output).values()
