"""The sink that writes one HDF5 file per episode."""

import json
import tracemalloc

import h5py
import imagecodecs
import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.converters.hdf5 import INDEX_FILE
from rlds_builders.episodes.headers import ABSENT
from rlds_builders.episodes.schema import Field
from rlds_builders.storage.hdf5_groups import to_vlen_bytes
from tests.support.cli_runner import run_cli
from tests.support.datasets import FLAT_FIELDS, make_random_source
from tests.support.demos import (
    ALOHA_DIRECTORY,
    make_random_frames,
    make_robomimic_demo,
    make_robomimic_tree,
    read_tree,
    write_aloha,
    write_tree,
)

COMPRESSED_ALOHA = ALOHA_DIRECTORY / "compressed/episodes"


def read_all_trees(directory):
    return {file.relative_to(directory).as_posix(): read_tree(file) for file in directory.rglob("*.h*5")}


def convert_round_trip(format, source, directory, **options):
    intermediate_path = rb.convert(source, directory / "between", format, **options).path
    return rb.convert(intermediate_path, directory / "back", "hdf5").path


def make_irregular_episode(index, row_count):
    jpegs = [bytes(imagecodecs.jpeg8_encode(frame)) for frame in make_random_frames(row_count, index)]
    return {
        "Actions": np.arange(row_count * 2, dtype=">f4").reshape(row_count, 2),
        "Actions@unit": "rad",
        "obs/joints": np.arange(row_count + 1, dtype=np.int16 if index else np.int8),
        "obs/depth": np.arange((row_count + 1) * 12, dtype=">u2").reshape(-1, 3, 4, 1),
        "obs/depth@scale": np.float32(0.001),
        "side": to_vlen_bytes(jpegs),
        "phase": np.array([b"reach"] * row_count, "S9"),
        "done": np.arange(row_count) == row_count - 1,
        "calibration": np.eye(7),
        "notes": None,
        "@prompt": f"task {index}",
        "@seed": np.uint8(index),
    } | ({"rare": make_random_frames(row_count)} if index else {})


@pytest.mark.parametrize("format", ["hdf5", "rlds", "rlds-hdf5"])
def test_hdf5_sink_restores_raw_aloha_files_exactly(tmp_path, format):
    restored_directory = convert_round_trip(format, ALOHA_DIRECTORY / "raw/episodes", tmp_path)
    assert read_all_trees(restored_directory) == read_all_trees(ALOHA_DIRECTORY / "raw/episodes")
    assert json.loads((restored_directory / INDEX_FILE).read_text())["record"] is None


@pytest.mark.slow
@pytest.mark.parametrize("format", ["hdf5", "rlds"])
def test_hdf5_sink_restores_keys_dtypes_attributes_and_file_names(tmp_path, format):
    for index, name in enumerate(["train/take 3.h5", "train/take 12.hdf5", "val/é.h5"]):
        write_tree(tmp_path / "demos" / name, make_irregular_episode(index, 3 + index))
    restored_directory = convert_round_trip(format, tmp_path / "demos", tmp_path)
    assert read_all_trees(restored_directory) == read_all_trees(tmp_path / "demos")
    assert rb.verify(tmp_path / "demos", restored_directory)


@pytest.mark.parametrize("is_shifted_copy", [True, False])
def test_hdf5_sink_restores_next_observations(tmp_path, is_shifted_copy):
    for index in range(3):
        demo = make_robomimic_demo(index)
        if index == 2 and not is_shifted_copy:
            demo["next_obs/agentview_image"] = make_random_frames(4, 99)
        write_tree(tmp_path / f"demos/{index}.hdf5", demo)
    restored_directory = convert_round_trip("rlds", tmp_path / "demos", tmp_path, from_format="hdf5")
    assert read_all_trees(restored_directory) == read_all_trees(tmp_path / "demos")
    assert rb.verify(rb.open(tmp_path / "demos", format="hdf5"), restored_directory)


def test_hdf5_sink_restores_compressed_aloha_files_exactly(tmp_path):
    assert read_all_trees(convert_round_trip("hdf5", COMPRESSED_ALOHA, tmp_path / "a")) == read_all_trees(
        COMPRESSED_ALOHA
    )
    restored_directory = convert_round_trip("rlds", COMPRESSED_ALOHA, tmp_path / "b", channel_order="rgb")
    assert read_all_trees(restored_directory) == read_all_trees(COMPRESSED_ALOHA)
    assert rb.verify(COMPRESSED_ALOHA, restored_directory)


def test_hdf5_sink_renumbers_files_and_keeps_jpeg_after_filter(tmp_path):
    original_trees = read_all_trees(COMPRESSED_ALOHA)
    assert (
        run_cli(
            "filter",
            COMPRESSED_ALOHA,
            tmp_path / "out",
            "--min-length",
            len(rb.open(COMPRESSED_ALOHA)[0]),
            "--to",
            "hdf5",
        ).exit_code
        == 0
    )
    assert read_all_trees(tmp_path / "out") == {
        "episode_0.hdf5": original_trees["episode_0.hdf5"],
        "episode_1.hdf5": original_trees["episode_10.hdf5"],
    }


def test_hdf5_append_keeps_jpeg_of_both_datasets(tmp_path):
    path = rb.convert(COMPRESSED_ALOHA, tmp_path / "out", "hdf5").path
    rb.append(COMPRESSED_ALOHA, path)
    original_trees = [read_tree(COMPRESSED_ALOHA / f"episode_{index}.hdf5") for index in (0, 2, 10)]
    assert read_all_trees(path) == {f"episode_{index}.hdf5": tree for index, tree in enumerate(original_trees * 2)}


def test_hdf5_sink_encodes_decoded_frames_losslessly(tmp_path):
    restored_directory = convert_round_trip("rlds", COMPRESSED_ALOHA, tmp_path)
    assert rb.verify(COMPRESSED_ALOHA, restored_directory)
    with (
        h5py.File(COMPRESSED_ALOHA / "episode_2.hdf5") as original_file,
        h5py.File(restored_directory / "episode_2.hdf5") as restored_file,
    ):
        assert restored_file.attrs["compress"]
        for name, rows in original_file["observations/images"].items():
            for jpeg_row, png_row, byte_count in zip(
                rows, restored_file["observations/images"][name], restored_file["compress_len"][0], strict=True
            ):
                pixels = imagecodecs.png_decode(png_row[: int(byte_count)].tobytes())
                assert np.array_equal(pixels, imagecodecs.jpeg8_decode(jpeg_row.tobytes()))


def test_hdf5_sink_omits_compress_attribute_for_pixels(tmp_path):
    path = rb.convert(COMPRESSED_ALOHA, tmp_path / "out", "hdf5", instruction="fold").path
    with h5py.File(path / "episode_0.hdf5") as file:
        assert all(camera.ndim == 4 for camera in file["observations/images"].values())
        assert "compress" not in file.attrs


def test_hdf5_sink_writes_act_layout_with_one_directory_per_split(tmp_path):
    demos = {index: make_robomimic_demo(index) for index in range(3)}
    source = write_tree(tmp_path / "a.hdf5", make_robomimic_tree(demos, train=[0, 2], valid=[1]))
    path = rb.convert(source, tmp_path / "out", "hdf5").path
    assert sorted(read_all_trees(path)) == ["train/episode_0.hdf5", "train/episode_1.hdf5", "valid/episode_0.hdf5"]
    with h5py.File(path / "train/episode_1.hdf5") as file:
        assert file.attrs["sim"]
        assert np.array_equal(file["action"], demos[2]["actions"])
        assert np.array_equal(file["observations/qpos"][:4], demos[2]["obs/robot0_eef_pos"].astype(np.float32))
        assert file["observations/qvel"].shape == file["observations/qpos"].shape
        assert np.array_equal(file["observations/images/agentview_image"], make_random_frames(5, 2))
    assert read_tree(rb.convert(path, tmp_path / "b.hdf5", "robomimic").path) == read_tree(source)


def test_hdf5_sink_joins_grouped_actions_and_keeps_conflicting_keys(tmp_path):
    camera_field = Field("uint8", (4, 4, 3), image=True)
    fields = {
        "action/arm": Field("float64", (2,)),
        "action/grip": Field("bool"),
        "observation/state": FLAT_FIELDS["action"],
    }
    source = make_random_source(fields | {"observation/top": camera_field, "observation/images/top": camera_field})
    path = rb.convert(source, tmp_path / "out", "hdf5").path
    assert rb.verify(source, path)
    steps = rb.Dataset(source)[0].steps
    with h5py.File(path / "episode_0.hdf5") as file:
        expected_actions = np.column_stack([steps["action"]["arm"], steps["action"]["grip"]]).astype(np.float32)
        assert np.array_equal(file["action"], expected_actions[:-1])
        assert np.array_equal(file["observations/images/top"], steps["observation"]["images"]["top"])
        assert np.array_equal(file["source/observation/top"], steps["observation"]["top"])


def test_hdf5_sink_never_writes_outside_output_directory(tmp_path):
    source = make_random_source(FLAT_FIELDS, [(ABSENT, False, False)] * 2, splits={"train": [0], "../up": [1]})
    assert rb.verify(source, rb.convert(source, tmp_path / "a/out", "hdf5"))
    assert [path.name for path in (tmp_path / "a").iterdir()] == ["out"]
    source = rb.open(write_aloha(tmp_path / "demos", lengths=[3])).source
    source.info.provenance.layouts["hdf5 files"]["files"] = ["../up.hdf5"]
    with pytest.raises(rb.DataError, match="inside the dataset"):
        rb.convert(source, tmp_path / "b", "hdf5")


def test_hdf5_sink_never_replaces_third_party_directory(tmp_path):
    demo_directory = write_aloha(tmp_path / "demos")
    original_trees = read_all_trees(demo_directory)
    with pytest.raises(rb.UsageError):
        rb.convert(make_random_source(), demo_directory, "hdf5", overwrite=True)
    with pytest.raises(rb.UsageError):
        rb.append(write_aloha(tmp_path / "more"), demo_directory)
    assert read_all_trees(demo_directory) == original_trees


def test_open_reads_hdf5_export_with_missing_file_as_plain_files(tmp_path):
    path = rb.convert(make_random_source(FLAT_FIELDS, [(ABSENT, True, False)] * 3), tmp_path / "out", "hdf5").path
    (path / "episode_1.hdf5").unlink()
    dataset = rb.open(path)
    assert [episode["ending/terminated"] for episode in dataset] == [True, True]
    assert "edited after it was exported" in " ".join(dataset.source.info.diagnostics.notes)


@pytest.mark.slow
@pytest.mark.parametrize("format", [None, "rlds"])
def test_hdf5_sink_streams_frames_with_bounded_memory(tmp_path, format):
    pixels = np.zeros((300, 240, 320, 3), np.uint8)
    source = write_tree(
        tmp_path / "demos/episode_0.hdf5", {"action": np.ones((300, 2)), "observations/top": pixels}
    ).parent
    source = rb.convert(source, tmp_path / "between", format).path if format else source
    tracemalloc.start()
    try:
        rb.convert(source, tmp_path / "out", "hdf5", workers=1)
        assert tracemalloc.get_traced_memory()[1] < pixels.nbytes / 3
    finally:
        tracemalloc.stop()
