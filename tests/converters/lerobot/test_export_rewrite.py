"""A second write of an export, by `convert` or `append`, stores the same timestamps and features as the first."""

import av
import numpy as np
import pytest

import rlds_builders as rb
from tests.support.lerobot import CAMERA, FPS, write_lerobot
from tests.support.lerobot_files import read_data_table, read_json, write_annotated_dataset


def write_export(source, output, **options):
    return rb.convert(source, output, "lerobot", workers=1, **options).path


def read_timestamps(directory):
    return read_data_table(directory)["timestamp"].to_pylist()


def read_frame_times(directory):
    """Return the time in seconds of each video frame of the version 2 dataset in `directory`."""
    frame_times = []
    for path in sorted(directory.glob("videos/*/*/*.mp4")):
        with av.open(path) as container:
            frame_times += sorted(
                float(packet.pts * packet.time_base) for packet in container.demux(video=0) if packet.size
            )
    return frame_times


@pytest.fixture(scope="module")
def video_source(tmp_path_factory):
    """As in GR00T's datasets, each timestamp is one frame later than its frame."""
    return write_lerobot(tmp_path_factory.mktemp("source"), "v2.1", lambda rows: rows + 1)


STEP_SELECTIONS = {
    "chunks": lambda path: rb.open(path, split_episodes=2)[15:17],
    "first step removed": lambda path: rb.open(path)[1:2].map(lambda episode: episode[1:]),
    "last step removed": lambda path: rb.open(path)[1:2].map(lambda episode: episode[:-1]),
}


@pytest.mark.parametrize(
    ("selection", "version"),
    [*((selection, None) for selection in STEP_SELECTIONS), ("chunks", "3.0"), ("first step removed", "2.1")],
)
def test_reexport_keeps_timestamps_within_video_duration(video_source, tmp_path, selection, version):
    dataset = STEP_SELECTIONS[selection](video_source)
    first_export = write_export(dataset, tmp_path / "first", version=version)
    expected = read_timestamps(first_export)
    assert expected == pytest.approx([0, 0.1, 0] if selection == "chunks" else [0, 0.1])
    second_export = write_export(first_export, tmp_path / "second")
    assert read_timestamps(second_export) == expected
    if version != "3.0":
        assert read_frame_times(second_export) == pytest.approx(expected)
    rb.append(dataset, first_export, workers=1)
    assert read_timestamps(first_export) == expected * 2


@pytest.mark.parametrize(("version", "offset"), [(None, 1), ("2.1", 0)])
def test_reexport_keeps_stored_timestamps_of_entire_episode(video_source, tmp_path, version, offset):
    first_export = write_export(rb.open(video_source)[1:2], tmp_path / "first", version=version)
    assert read_timestamps(write_export(first_export, tmp_path / "second")) == pytest.approx(
        (np.arange(3) + offset) / FPS
    )


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize("options", [{"split_episodes": 2}, {"every": 2}], ids=["chunks", "every"])
def test_reexport_keeps_timestamps_without_video(tmp_path, version, options):
    source = write_annotated_dataset(tmp_path / "source", version)
    first_export = write_export(source, tmp_path / "first", exclude=[0, 1], **options)
    assert read_timestamps(write_export(first_export, tmp_path / "second")) == read_timestamps(first_export)


def test_reexport_keeps_feature_of_encoded_camera(video_source, tmp_path):
    def read_feature(directory):
        return read_json(directory / "meta/info.json")["features"][CAMERA]

    first_export = write_export(rb.open(video_source)[1:2], tmp_path / "first", every=2, images="video", codec="h264")
    assert {"video.g": 2, "video.crf": 23, "video.preset": "veryfast"}.items() <= read_feature(first_export)[
        "info"
    ].items()
    assert read_feature(write_export(first_export, tmp_path / "second")) == read_feature(first_export)
    assert (
        read_feature(write_export(first_export, tmp_path / "faster", fps=20, correct_fps=True))["info"]["video.fps"]
        == 20
    )
