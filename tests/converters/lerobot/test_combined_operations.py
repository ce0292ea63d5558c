"""A LeRobot export keeps its video, version and user-added files when operations are combined."""

import json
import shutil
from fractions import Fraction

import av
import numpy as np
import pyarrow.parquet as pq
import pytest

import rlds_builders as rb
from rlds_builders.converters.lerobot import EXPORT_MANIFEST_FILE
from rlds_builders.episodes.schema import Field
from rlds_builders.episodes.video_writing import VideoFileWriter, encode_rgb_frames
from rlds_builders.formats.export_manifest import ExportManifest
from tests.support.lerobot import CAMERA, write_lerobot
from tests.support.lerobot_files import list_datasets


@pytest.fixture
def source(tmp_path):
    return write_lerobot(tmp_path / "source", "v3.0")


def export_lerobot(source, output, **options):
    return rb.convert(source, output, "lerobot", workers=1, **options).path


def read_info(directory):
    return json.loads((directory / "meta/info.json").read_text())


def read_time_base(path):
    with av.open(path) as container:
        return container.streams.video[0].time_base


@pytest.mark.parametrize("rate", [10, 30, 50, Fraction(30000, 1001)])
def test_video_file_uses_ffmpeg_default_time_base(rate, tmp_path):
    frames = np.zeros((2, 64, 64, 3), np.uint8)
    with av.open(tmp_path / "expected.mp4", "w") as container:
        stream = container.add_stream("libx264", rate, width=64, height=64)
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(frames[0])), *stream.encode()])
    with (
        encode_rgb_frames(frames, Field("uint8", (64, 64, 3), image=True), "h264", float(rate), 1) as segment,
        VideoFileWriter(tmp_path / "actual.mp4", segment, float(rate)) as file,
    ):
        file.append_segment(segment)
    assert read_time_base(tmp_path / "actual.mp4") == read_time_base(tmp_path / "expected.mp4")


def test_convert_with_shuffle_copies_video(source, tmp_path):
    output = export_lerobot(source, tmp_path / "output", shuffle=3)
    assert read_info(output)["features"][CAMERA]["dtype"] == "video"
    tables = [pq.read_table(dataset / "meta/episodes/chunk-000/file-000.parquet") for dataset in list_datasets(output)]
    assert [table["length"].to_pylist() for table in tables] == [[3, 30], [25]]
    assert rb.verify(source, output, workers=1)


def test_convert_with_shuffle_keeps_the_version_of_an_export(tmp_path):
    dataset = rb.from_episodes([{"observation": np.ones((3, 2)), "action": np.ones((3, 2))}] * 2)
    first_export = export_lerobot(dataset, tmp_path / "first", fps=10, version="2.1")
    assert read_info(export_lerobot(first_export, tmp_path / "second", shuffle=0))["codebase_version"] == "v2.1"


def test_convert_with_every_writes_an_integer_rate(source, tmp_path):
    output = export_lerobot(source, tmp_path / "output", every=2, combine="keep")
    assert repr(read_info(output)["fps"]) == "5"


def test_convert_reports_video_camera_that_rlds_stored_as_images(source, tmp_path):
    rlds_conversion = rb.convert(source, tmp_path / "rlds", workers=1)
    summary = str(rb.convert(rlds_conversion, tmp_path / "output", "lerobot", workers=1))
    assert "observation/images/top: stored as images" in summary


@pytest.mark.parametrize("version", ["2.1", "3.0"])
def test_append_keeps_added_files(version, source, tmp_path):
    target = export_lerobot(source, tmp_path / "target", version=version)
    text_by_file_name = {
        "LICENSE": "MIT",
        ".gitattributes": "*.mp4",
        "meta/modality.json": '{ "state":{} }',
        "meta/robot.urdf": "x",
    }
    for name, text in text_by_file_name.items():
        (target / name).write_text(text)
    assert rb.append(source, target, workers=1).total == 6
    assert {name: (target / name).read_text() for name in text_by_file_name} == text_by_file_name
    with pytest.raises(rb.UsageError, match="contains files that are not part of a dataset"):
        export_lerobot(source, target, overwrite=True)


@pytest.mark.parametrize("name", ["data/chunk-000/file-009.parquet", "meta/relative_stats.json"])
def test_append_rejects_added_data_and_statistics_files(name, source, tmp_path):
    target = export_lerobot(source, tmp_path / "target")
    (target / name).write_text("{}")
    with pytest.raises(rb.UsageError, match=name):
        rb.append(source, target, workers=1)
    assert (target / name).read_text() == "{}"


def test_append_keeps_an_edited_task_table(source, tmp_path):
    source = export_lerobot(source, tmp_path / "with_all_counters")
    shutil.rmtree(source / "meta/rlds_builders")
    target = export_lerobot(source, tmp_path / "target", version="2.1")
    tasks_file = target / "meta/tasks.jsonl"
    tasks_file.write_text(tasks_file.read_text().replace("reach", "approach"))
    expected = [episode.steps["language_instruction"][0] for path in (target, source) for episode in rb.open(path)]
    assert "approach" in expected
    rb.append(source, target, workers=1)
    tasks = {row["task_index"]: row["task"] for row in map(json.loads, tasks_file.read_text().splitlines())}
    files = [path for dataset in list_datasets(target) for path in sorted(dataset.glob("data/*/*.parquet"))]
    task_indices = [pq.read_table(path)["task_index"][0].as_py() for path in files]
    # The appended `train` episodes are stored before the target's `test` episode.
    assert [tasks[index] for index in task_indices] == [expected[index] for index in (0, 1, 3, 4, 2, 5)]


@pytest.mark.parametrize("operation", ["convert", "append"])
def test_export_drops_excluded_tasks_of_old_manifest(operation, source, tmp_path):
    target = export_lerobot(source, tmp_path / "target", version="2.1", exclude=[1])
    manifest = ExportManifest.loads((target / EXPORT_MANIFEST_FILE).read_bytes())
    del manifest.metadata["lerobot"]  # Release 0.2.0 did not write `metadata["lerobot"]`.
    manifest.metadata["tasks"]["7"] = "excluded task"
    (target / EXPORT_MANIFEST_FILE).write_text(manifest.dumps())
    if operation == "append":
        rb.append(source, target, workers=1)
    else:
        target = export_lerobot(target, tmp_path / "output")
    tasks = (target / "meta/tasks.jsonl").read_text()
    assert "reach" in tasks and "excluded task" not in tasks
