"""Copied video has exactly the frames of the selected steps. If it cannot be copied, the summary reports why."""

import json
from fractions import Fraction

import av
import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.episodes.video_cutting import has_lossless_mode
from tests.support import lerobot
from tests.support.lerobot import CAMERA, write_lerobot
from tests.support.lerobot_files import list_datasets


@pytest.fixture
def write_source(tmp_path, monkeypatch):
    """A function that writes three episodes of moving frames, with a key frame every 7 frames."""

    def write_video(path, frame_numbers, codec):
        path.parent.mkdir(parents=True, exist_ok=True)
        y, x = np.mgrid[:64, :64]
        container_format = "matroska" if codec == "ffv1" else "mp4"
        with av.open(path, "w", container_format) as container:
            options = {"g": "7", "sc_threshold": "0"} if codec == "libx264" else {"g": "7"}
            stream = container.add_stream(codec, lerobot.FPS, options, width=64, height=64, pix_fmt="yuv420p")
            for frame_number in frame_numbers:
                pixels = np.uint8(128 + 90 * np.sin((x + y + 2 * frame_number)[..., None] / 20 + np.arange(3)))
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
            container.mux(stream.encode())

    monkeypatch.setattr(lerobot, "write_video", write_video)
    return lambda codec, version="v3.0": write_lerobot(tmp_path / codec, version, codec=codec)


def read_top_frames(dataset):
    return np.concatenate([episode.steps["observation"]["images"]["top"] for episode in dataset])


def decode_all_videos(directory):
    frames = []
    for path in (path for dataset in list_datasets(directory) for path in sorted(dataset.glob("videos/**/*.mp4"))):
        with av.open(path, container_options={"ignore_editlist": "1"}) as container:
            frames += [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    return np.stack(frames)


def slice_steps(steps, index):
    return {key: slice_steps(rows, index) if isinstance(rows, dict) else rows[index] for key, rows in steps.items()}


def read_feature(directory):
    return json.loads((directory / "meta/info.json").read_text())["features"][CAMERA]


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["libx264", "libsvtav1", "libvpx-vp9"])
@pytest.mark.parametrize("version", ["3.0", "2.1"])
def test_convert_leaves_no_frame_of_an_excluded_episode(codec, version, write_source, tmp_path):
    source = write_source(codec)
    conversion = rb.convert(source, tmp_path / "output", "lerobot", exclude=[1], version=version, workers=1)
    expected = read_top_frames(rb.open(source)[[0, 2]])
    assert np.array_equal(decode_all_videos(conversion.path), expected)
    assert np.array_equal(read_top_frames(rb.open(conversion)), expected)
    assert "losslessly" in str(conversion)


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["libx264", "libsvtav1"])
@pytest.mark.parametrize("index", [slice(2, None), slice(0, -1), slice(1, -1), slice(1, 2)])
def test_convert_leaves_no_frame_of_a_trimmed_step(codec, index, write_source, tmp_path):
    trimmed_dataset = rb.open(write_source(codec))[:2].map(lambda episode: slice_steps(episode.steps, index))
    conversion = rb.convert(trimmed_dataset, tmp_path / "output", "lerobot", workers=1)
    assert np.array_equal(decode_all_videos(conversion.path), read_top_frames(trimmed_dataset))


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["mpeg4", "libvpx-vp9", "libx265", "libx264"])
def test_convert_copies_uncut_videos_and_their_feature(codec, write_source, tmp_path):
    source = write_source(codec, "v2.1")
    conversion = rb.convert(source, tmp_path / "output", "lerobot", workers=1)
    assert read_feature(conversion.path) == read_feature(source)
    assert np.array_equal(read_top_frames(rb.open(conversion)), read_top_frames(rb.open(source)))
    assert "Copied the video" in str(conversion) and "Re-encoded" not in str(conversion)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("codecs", "index", "cause"),
    [
        (["ffv1"], slice(None), "its codec is ffv1"),
        (["mpeg4"], slice(1, None), "between key frames, where its codec, mpeg4 in yuv420p, cannot be cut"),
        (["libx264"], slice(None, None, 2), "its steps skip, repeat or reorder frames"),
        (["libx264", "mpeg4"], slice(None), "differ in codec (h264 in yuv420p and mpeg4 in yuv420p)"),
    ],
)
def test_convert_reports_why_camera_is_stored_as_images(codecs, index, cause, write_source, tmp_path):
    merged_dataset = rb.merge([write_source(codec, "v2.1") for codec in codecs])
    dataset = merged_dataset.map(lambda episode: slice_steps(episode.steps, index))
    conversion = rb.convert(dataset, tmp_path / "output", "lerobot", workers=1)
    assert read_feature(conversion.path)["dtype"] == "image" and cause in str(conversion)


def test_convert_reports_changed_pixels_as_cause_of_image_storage(write_source, tmp_path):
    conversion = rb.convert(write_source("libx264"), tmp_path / "output", "lerobot", resize=32, workers=1)
    assert "observation/images/top: stored as images, because its pixels were changed" in str(conversion)


@pytest.mark.slow
@pytest.mark.parametrize(
    "tags",
    [
        {"width": 90, "height": 70, "pix_fmt": "yuv420p", "sample_aspect_ratio": Fraction(1)},
        {"width": 64, "height": 64, "pix_fmt": "yuvj420p"},
        {"width": 96, "height": 64, "pix_fmt": "yuv420p", "colorspace": 1, "color_range": 1},
    ],
)
@pytest.mark.parametrize("codec", ["libx264", "libsvtav1"])
def test_convert_keeps_size_and_color_tags_in_reencoded_frames(codec, tags, tmp_path):
    if codec == "libsvtav1" and tags["pix_fmt"] == "yuvj420p":
        tags = tags | {"pix_fmt": "yuv420p", "color_range": 2}
    source = write_lerobot(tmp_path / "source", "v3.0")
    (path,) = source.rglob("*.mp4")
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, lerobot.FPS, {"g": "8"})
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        pixels = np.random.default_rng(0).integers(0, 256, (tags["height"], tags["width"], 3), np.uint8)
        pixels[:32] = 0  # Zero samples need emulation prevention bytes in H.264.
        for frame_index in range(sum(lerobot.LENGTHS)):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(pixels, frame_index, axis=1))))
        container.mux(stream.encode())
    conversion = rb.convert(source, tmp_path / "output", "lerobot", exclude=[1], workers=1)
    assert "losslessly" in str(conversion)
    assert np.array_equal(read_top_frames(rb.open(conversion)), read_top_frames(rb.open(source)[[0, 2]]))


@pytest.fixture(autouse=True)
def skip_without_lossless_av1(request):
    is_cut = request.node.name.startswith(("test_convert_leaves_no_frame", "test_convert_keeps_size"))
    if is_cut and "libsvtav1" in request.node.name and not has_lossless_mode("av1"):
        pytest.skip("this PyAV's SVT-AV1 has no lossless mode, so the camera is stored as PNG images")
