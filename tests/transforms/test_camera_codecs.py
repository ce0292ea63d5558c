"""Which cameras are resized or re-encoded, and which keep their encoded bytes."""

import numpy as np
import pytest

import rlds_builders as rb
from tests.support.cli_runner import run_cli
from tests.support.demos import make_random_frames, write_tree

IMAGE_SIZE = (40, 48)


@pytest.fixture
def raw_path(tmp_path):
    tree = {
        f"obs/{name}": make_random_frames(14, seed, IMAGE_SIZE)
        for seed, name in enumerate(("front", "wrist", "seg_mask"))
    }
    tree |= {
        "obs/depth": make_random_frames(14, 3, IMAGE_SIZE)[..., :1].astype(np.uint16) * 200,
        "obs/grid": make_random_frames(14, 4, (7, 7)),
    }
    return write_tree(
        tmp_path / "0.h5",
        tree | {"obs/ids": make_random_frames(14, 5, IMAGE_SIZE)[..., :1], "actions": np.ones((14, 1))},
    )


@pytest.fixture
def jpeg_path(raw_path, tmp_path):
    return rb.convert(raw_path, tmp_path / "jpeg", config={"images": {"codec": "jpeg", "quality": 60}}).path


def read_cameras(dataset_input):
    return rb.open(dataset_input)[0].steps["observation"]


def list_jpeg_cameras(dataset_input):
    return {name for name, camera in read_cameras(dataset_input).items() if camera.field.codec == "jpeg"}


@pytest.mark.parametrize(("text", "size"), [("32", (32, 32)), ("20,24", (20, 24))])
def test_resize_flag_works_without_config(text, size, raw_path, tmp_path):
    assert run_cli("convert", raw_path, tmp_path / "out", "--resize", text).exit_code == 0
    resized_cameras = read_cameras(tmp_path / "out")
    assert {camera.shape[1:3] for camera in resized_cameras.values()} == {size}
    assert not list_jpeg_cameras(tmp_path / "out")
    assert np.isin(resized_cameras["depth"], read_cameras(raw_path)["depth"]).all()
    assert run_cli("verify", raw_path, tmp_path / "out", "--resize", text).exit_code == 0
    assert rb.verify(raw_path, tmp_path / "out", config={"images": {"resize": list(size)}})
    assert not rb.verify(raw_path, tmp_path / "out")


def test_resize_overrides_only_the_resize_setting_of_config(raw_path, tmp_path):
    config = {"images": {"resize": 8, "flip": "vertical"}}
    output = rb.convert(raw_path, tmp_path / "out", config=config, images="jpeg", resize=(20, 24))
    assert rb.verify(raw_path, output, config={"images": {"resize": [20, 24], "flip": "vertical", "codec": "jpeg"}})


@pytest.mark.parametrize("size", ["640x480", 0, "0", (1, 2, 3), 2.5, ""])
def test_resize_rejects_invalid_size(size, raw_path, tmp_path):
    with pytest.raises(rb.UsageError, match="resize"):
        rb.convert(raw_path, tmp_path / "out", resize=size)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"image", "wrist_image"}),
        ({"images": "png"}, set()),
        ({"config": {"steps": {"observation/wrist": {"codec": "png"}}}}, {"image"}),
        ({"config": {"steps": {"observation/extra": "observation/seg_mask"}}}, {"image", "wrist_image"}),
        ({"config": {"images": {"rotate": 180}}}, {"image", "wrist_image"}),
        ({"config": {"shift": ["action"]}}, {"image", "wrist_image"}),
        ({"resize": 64}, {"image", "wrist_image", "grid"}),
    ],
)
def test_openx_stores_only_color_cameras_as_jpeg(options, expected, raw_path, tmp_path):
    output = rb.convert(raw_path, tmp_path / "out", profile="openx", **options)
    assert list_jpeg_cameras(output) == expected
    assert ("images='png'" in str(output)) == bool(expected)
    assert rb.verify(raw_path, output, profile="openx", **options)
    if not options:
        for name in ("depth", "seg_mask", "ids", "grid"):
            assert np.array_equal(read_cameras(output)[name], read_cameras(raw_path)[name])


@pytest.mark.parametrize("options", [{}, {"resize": IMAGE_SIZE}])
def test_openx_preserves_jpeg_bytes(options, jpeg_path, tmp_path):
    output = rb.convert(jpeg_path, tmp_path / "out", profile="openx", **options)
    assert read_cameras(output)["image"].encoded.tolist() == read_cameras(jpeg_path)["front"].encoded.tolist()
    assert options or "lossy" not in str(output)


def select_steps(steps, index):
    return {name: select_steps(rows, index) if isinstance(rows, dict) else rows[index] for name, rows in steps.items()}


@pytest.mark.parametrize("index", [slice(10, None), slice(-10), np.arange(14) % 3 == 0, [3, 1, 1]])
def test_map_preserves_jpeg_bytes_when_dropping_steps(index, jpeg_path, tmp_path):
    def select_steps_and_rename_camera(episode):
        steps = select_steps(episode.steps, index)
        steps["observation"]["hand"] = steps["observation"].pop("wrist")
        return steps

    output_cameras = read_cameras(rb.convert(rb.open(jpeg_path).map(select_steps_and_rename_camera), tmp_path / "out"))
    for new_name, old_name in (("front", "front"), ("hand", "wrist")):
        assert output_cameras[new_name].encoded.tolist() == read_cameras(jpeg_path)[old_name].encoded[index].tolist()


def test_map_preserves_single_changed_pixel(jpeg_path, tmp_path):
    def invert_pixel_bit(episode):
        steps = select_steps(episode.steps, slice(10, None))
        steps["observation"]["front"][-1, 0, 0, 0] ^= episode["episode_index"] == 2
        return steps

    mapped_dataset = rb.merge(jpeg_path, jpeg_path, jpeg_path).map(invert_pixel_bit)
    output = rb.open(rb.convert(mapped_dataset, tmp_path / "out"))
    expected = read_cameras(jpeg_path)["front"][10:]
    assert np.array_equal(output[0].steps["observation"]["front"], expected)
    expected[-1, 0, 0, 0] ^= 1
    assert np.array_equal(output[2].steps["observation"]["front"], expected)
