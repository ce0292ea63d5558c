"""LeRobot exports with video cameras, either encoded or copied from the source."""

import json
import shutil

import av
import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.episodes import video
from rlds_builders.episodes.headers import RECORDED
from rlds_builders.episodes.schema import Field
from rlds_builders.episodes.video_cutting import has_lossless_mode
from rlds_builders.storage.directory_listing import list_files_recursively
from tests.support.cli_runner import run_cli
from tests.support.datasets import FLAT_FIELDS, make_random_source
from tests.support.lerobot import CAMERA, write_camera_demos, write_lerobot

TOP_KEY, WRIST_KEY = "observation.images.top", "observation.images.wrist"


@pytest.fixture(scope="module")
def demos(tmp_path_factory):
    return write_camera_demos(tmp_path_factory.mktemp("cameras") / "demos")


@pytest.fixture(scope="module")
def video_export(demos):
    return rb.convert(demos, demos.with_name("video"), "lerobot", fps=30, images="video").path


def read_features(path):
    return json.loads((path / "meta/info.json").read_text())["features"]


def read_top_frames(source):
    return [np.asarray(episode.steps["observation"]["images"]["top"]) for episode in source]


def slice_steps(steps, index):
    return {name: slice_steps(rows, index) if isinstance(rows, dict) else rows[index] for name, rows in steps.items()}


@pytest.mark.slow
@pytest.mark.parametrize(("codec", "version"), [("av1", 3), ("h264", 3), ("av1", 2.1), ("h264", "v2.1")])
def test_export_encodes_video_within_psnr_range(codec, version, demos, tmp_path):
    options = [
        "--to",
        "lerobot",
        "--fps",
        29.97,
        "--images",
        "video",
        "-o",
        f"codec={codec}",
        "-o",
        f"version={version}",
    ]
    assert "lossy" in run_cli("convert", demos, tmp_path / "out", *options).stdout
    assert read_features(tmp_path / "out")[TOP_KEY]["info"]["video.codec"] == codec
    verification = rb.verify(demos, tmp_path / "out", images="video")
    assert verification and 30 < verification.worst_frame[0] < 60 and "The worst frame" in str(verification)
    assert "under the 60 of --min-psnr" in run_cli("verify", demos, tmp_path / "out", "--min-psnr", 60).stdout
    assert all(
        map(
            np.array_equal,
            read_top_frames(rb.open(tmp_path / "out")),
            read_top_frames(rb.open(tmp_path / "out", restore=False)),
        )
    )


def test_verify_detects_swapped_cameras(demos, video_export, tmp_path):
    videos_directory = shutil.copytree(video_export, tmp_path / "copy") / "videos"
    for old_name, new_name in ((TOP_KEY, "spare"), (WRIST_KEY, TOP_KEY), ("spare", WRIST_KEY)):
        (videos_directory / old_name).rename(videos_directory / new_name)
    assert "a PSNR of" in str(rb.verify(demos, videos_directory.parent).differences)


@pytest.mark.parametrize("start", [0, 3])
def test_verify_detects_one_frame_shift_despite_high_psnr(start, demos, tmp_path):
    def shift_frames(episode):
        cameras = episode.steps["observation"]["images"]
        cameras["top"][start + 1 :] = cameras["top"][start:-1].copy()
        return episode

    shifted_conversion = rb.convert(
        rb.open(demos).map(shift_frames), tmp_path / "out", "lerobot", fps=30, images="video"
    )
    verification = rb.verify(demos, shifted_conversion)
    assert verification.worst_frame[0] > 25
    assert len(verification.differences) == 3 and all(
        "top: the frames are one step apart" in difference for difference in verification.differences
    )


def test_verify_tolerates_only_the_lossy_video_conversion(demos, video_export, tmp_path):
    image_dataset = rb.convert(video_export, tmp_path / "images")
    assert rb.verify(video_export, image_dataset).worst_frame is None
    assert rb.verify(demos, image_dataset).worst_frame
    assert not rb.verify(video_export, rb.convert(video_export, tmp_path / "jpeg", images="jpeg"))


def test_export_keeps_depth_small_cameras_and_final_observations_exact(tmp_path):
    fields = {
        "observation/front": Field("uint8", (64, 64, 3), image=True),
        "observation/tiny": Field("uint8", (33, 33, 3), image=True),
        "observation/depth": Field("uint16", (64, 64, 1), image=True),
        "action": FLAT_FIELDS["action"],
    }
    source = make_random_source(fields, [(RECORDED, True, False)] * 3, action_counts=[3, 0, 2])
    conversion = rb.convert(source, tmp_path / "out", "lerobot", fps=10, images="video", version="2.1")
    assert [key for key, feature in read_features(conversion.path).items() if feature["dtype"] == "video"] == [
        "observation.images.front"
    ]
    assert rb.verify(source, conversion, min_psnr=0)
    for expected, actual in zip(rb.Dataset(source), rb.open(conversion), strict=True):
        assert np.array_equal(expected.steps["observation"]["front"][-1], actual.steps["observation"]["front"][-1])


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["libx264", "libsvtav1", "libx265"])
@pytest.mark.parametrize("steps", [slice(None), slice(2, None), slice(1, -1)])
def test_export_copies_video_cut_at_any_frame(codec, steps, tmp_path):
    """The videos have B-frames, and some episodes start between key frames."""
    original_dataset = rb.open(write_lerobot(tmp_path / "video", "v3.0", codec=codec))
    sliced_dataset = rb.merge(original_dataset[2:], original_dataset).map(
        lambda episode: slice_steps(episode.steps, steps)
    )
    conversion = rb.convert(sliced_dataset, tmp_path / "out", "lerobot")
    if codec == "libsvtav1" and not has_lossless_mode("av1"):
        assert read_features(conversion.path)[CAMERA]["dtype"] == "image"
    elif codec != "libx265":  # libx265 writes open GOPs.
        assert read_features(conversion.path)[CAMERA]["dtype"] == "video"
    expected = [read_top_frames(original_dataset)[episode][steps] for episode in (0, 1, 2, 2)]  # `train` is read first.
    assert all(map(np.array_equal, read_top_frames(rb.open(conversion, restore=False)), expected))


@pytest.mark.slow
def test_export_stores_several_episodes_per_video_file(video_export, tmp_path):
    merged_dataset = rb.merge([video_export] * 12)
    conversion = rb.convert(merged_dataset, tmp_path / "out", "lerobot")
    video_files = list((conversion.path / "videos" / TOP_KEY).rglob("*.mp4"))
    assert len(video_files) == 16
    assert sum(len(list(av.open(file).decode(video=0))) for file in video_files) == 12 * 35
    assert all(
        map(np.array_equal, read_top_frames(rb.open(conversion, restore=False)), read_top_frames(merged_dataset))
    )


def test_export_stores_subsampled_video_as_images(video_export, tmp_path):
    subsampled_dataset = rb.open(video_export).map(lambda episode: slice_steps(episode.steps, slice(None, None, 2)))
    conversion = rb.convert(subsampled_dataset, tmp_path / "out", "lerobot")
    assert read_features(conversion.path)[TOP_KEY]["dtype"] == "image" and "images='video' is smaller" in str(
        conversion
    )
    assert rb.verify(subsampled_dataset, conversion)


def test_map_slicing_and_renaming_decode_no_frames(video_export, monkeypatch):
    monkeypatch.setattr(video.VideoFrameReader, "iter_frames", None)
    renamed_dataset = rb.configured(video_export, {"steps": {"observation/front": "observation/images/top"}})
    assert len(renamed_dataset.map(lambda episode: slice_steps(episode.steps, slice(3, None)))[0]) == 11


def test_lazy_frames_reject_writes_to_temporary_frame(video_export):
    frames = rb.open(video_export)[0].steps["observation"]["images"]["top"]
    with pytest.raises(ValueError, match="read-only"):
        next(iter(frames))[0] = 0
    frames[2, :4] = 7
    frames //= 2
    assert (np.asarray(frames)[2, :4] == 3).all()


def test_export_resumes_to_identical_videos_with_any_worker_count(demos, video_export, tmp_path):
    def run_until_interrupt(task, items, on_wait):
        yield from enumerate(map(task, items[:2]))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        rb.convert(demos, tmp_path / "out", "lerobot", fps=30, images="video", executor=run_until_interrupt)
    resumed_conversion = rb.convert(demos, tmp_path / "out", "lerobot", fps=30, images="video", workers=2)
    assert resumed_conversion.reused_parts == 2
    file_pairs = zip(
        *(sorted(list_files_recursively(path / "videos")) for path in (video_export, resumed_conversion.path)),
        strict=True,
    )
    assert all(expected_file.read_bytes() == actual_file.read_bytes() for expected_file, actual_file in file_pairs)


def test_convert_rejects_video_for_other_formats(demos, tmp_path):
    cli_result = run_cli("convert", demos, tmp_path / "out", "--images", "video")
    assert cli_result.exit_code == 2 and "--to lerobot" in cli_result.stderr


def test_convert_preserves_fps_and_dimension_names_across_formats(samples, tmp_path):
    original_dataset = rb.open(samples / "lerobot/rebot-v3")[:1]
    names = original_dataset.schema.steps["action"].names
    assert original_dataset.schema.fps == 30 and len(names) == original_dataset.schema.steps["action"].shape[0]
    for format in ("rlds", "minari", "hdf5", "envlogger"):
        copied_dataset = rb.open(
            rb.convert(
                original_dataset.map(lambda episode: episode, metadata={}),
                tmp_path / (format + "-v0" * (format == "minari")),
                format,
            )
        )
        assert (copied_dataset.schema.fps, copied_dataset.schema.steps["action"].names) == (30, names)
    assert read_features(rb.convert(copied_dataset, tmp_path / "back", "lerobot").path)["action"]["names"] == list(
        names
    )
