"""No metadata of an excluded episode is stored. tests/converters/lerobot/test_task_tables.py covers LeRobot's."""

import json

import h5py
import numpy as np
import pytest

import rlds_builders as rb


def write_demo(group):
    group["obs/state"], group["actions"] = np.ones((3, 2), np.float32), np.ones((3, 2), np.float32)


def write_robomimic_file(path, names, instruction="lift"):
    with h5py.File(path, "w") as file:
        for name in names:
            write_demo(file.create_group(f"data/{name}"))
        file["data"].attrs["problem_info"] = json.dumps({"language_instruction": instruction})
        file["mask/good"] = np.array(names, "S")


def write_masked_demos(directory):
    write_robomimic_file(directory / "demos.hdf5", ["demo_0", "demo_4711"])
    return directory / "demos.hdf5", "demo_0"


def write_task_files(directory):
    write_robomimic_file(directory / "a.hdf5", ["demo_0"], "wipe the table")
    write_robomimic_file(directory / "b.hdf5", ["demo_0"], "enter 4711")
    return directory, "wipe the table"


def write_maniskill_sidecar(directory):
    with h5py.File(directory / "trajectory.h5", "w") as file:
        for index in range(2):
            write_demo(file.create_group(f"traj_{index}"))
    episodes = [{"episode_id": 0, "note": "wipe the table"}, {"episode_id": 1, "note": "enter 4711"}]
    (directory / "trajectory.json").write_text(json.dumps({"episodes": episodes}))
    return directory / "trajectory.h5", "wipe the table"


def write_annotation_sidecar(directory):
    for name in ("first", "second_4711"):
        with h5py.File(directory / f"{name}.hdf5", "w") as file:
            write_demo(file)
    (directory / "annotations.json").write_text(json.dumps({"first.hdf5": "wipe the table", "second_4711": "enter"}))
    return directory, "wipe the table"


@pytest.mark.parametrize("output_format", ["rlds", "robomimic"])
@pytest.mark.parametrize(
    "write_source", [write_masked_demos, write_task_files, write_maniskill_sidecar, write_annotation_sidecar]
)
def test_convert_removes_metadata_of_excluded_episode(tmp_path, write_source, output_format):
    (tmp_path / "source").mkdir()
    source, remaining_text = write_source(tmp_path / "source")
    assert "4711" in repr(rb.open(source).metadata)
    output = rb.convert(source, tmp_path / "output", output_format, exclude=[1], workers=1)
    output_source = rb.open(output).source
    assert remaining_text in repr(output_source.info.metadata)
    assert "4711" not in repr([output_source.info.metadata, output_source.info.provenance])
    assert rb.verify(source, output, exclude=[1], workers=1)


def test_convert_does_not_record_the_instruction_of_an_excluded_episode(tmp_path):
    source, _ = write_masked_demos(tmp_path)
    changes = {"instructions": {0: "wipe the table", 1: "enter 4711"}, "exclude": [1]}
    output = rb.convert(source, tmp_path / "output", workers=1, **changes)
    assert not [path for path in output.path.rglob("*") if path.is_file() and b"enter 4711" in path.read_bytes()]
    assert rb.verify(source, output, workers=1, **changes)
