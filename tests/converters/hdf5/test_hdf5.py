"""Reading HDF5 and .npz files with arbitrary keys."""

import hashlib
import io
import json
import tracemalloc

import h5py
import numpy as np
import pytest
from PIL import Image

import rlds_builders as rb
from rlds_builders.testing import assert_same_bits, assert_source_contract
from tests.support.cli_runner import run_cli
from tests.support.demos import (
    ALOHA_DIRECTORY,
    make_random_frames,
    make_robomimic_demo,
    make_robomimic_tree,
    prefix_keys,
    write_aloha,
    write_tree,
)
from tests.support.stock_tfds import read_with_tfds


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["raw", "compressed"])
def test_convert_reads_aloha_without_config(tmp_path, variant):
    directory, expected_values = (
        ALOHA_DIRECTORY / variant / "episodes",
        json.loads((ALOHA_DIRECTORY / variant / "expected.json").read_text()),
    )
    assert_source_contract(rb.open(directory).source)
    conversion = rb.convert(directory, tmp_path / "aloha")
    assert rb.verify(directory, conversion)
    for episode, expected_episode in zip(read_with_tfds(conversion), expected_values["episodes"], strict=True):
        steps, cameras = episode["steps"], episode["steps"]["observation"]["images"]
        assert episode["episode_id"].decode() + ".hdf5" == expected_episode["file"]
        assert steps["observation"]["qpos"][:, 0].tolist() == expected_episode["observations"]
        assert steps["action"][:, 13].tolist() == expected_episode["actions"]
        assert "reward" not in steps
        assert np.abs(cameras["top"][:, 4, 4].astype(int) - [255, 0, 0]).max() < 8
        if variant == "raw":
            assert {
                name: hashlib.sha256(pixels.tobytes()).hexdigest() for name, pixels in cameras.items()
            } == expected_episode["pixels_sha256"]
        else:
            assert episode["episode_metadata"]["compress_len"].tolist() == expected_episode["compress_len"]
            with h5py.File(directory / expected_episode["file"]) as file:
                stored_images = [
                    Image.open(io.BytesIO(row.tobytes())) for row in file["observations/images/left_wrist"]
                ]
            assert_same_bits(cameras["left_wrist"], np.stack(stored_images)[..., ::-1])


def test_convert_stores_channel_order_in_metadata_and_accepts_override(tmp_path):
    directory = ALOHA_DIRECTORY / "compressed" / "episodes"
    assert (
        rb.open(rb.convert(directory, tmp_path / "a")).metadata["source_channel_order"]["observation/images/top"]
        == "bgr"
    )
    assert run_cli("convert", directory, tmp_path / "b", "-o", "channel_order=rgb").exit_code == 0
    top_frames = rb.open(tmp_path / "b")[0].steps["observation"]["images"]["top"]
    assert top_frames[0, 4, 4, 2] > 240
    with h5py.File(directory / "episode_0.hdf5") as file:
        assert top_frames.encoded[0] == file["observations/images/top"][0, :723].tobytes()
    assert rb.verify(directory, tmp_path / "b")


@pytest.mark.parametrize("codec", ["JPEG", "PNG"])
def test_convert_copies_encoded_frames_without_reencoding(tmp_path, codec):
    encoded_frames = []
    for pixels in make_random_frames(3):
        Image.fromarray(pixels).save(buffer := io.BytesIO(), codec)
        encoded_frames.append(np.frombuffer(buffer.getvalue(), np.uint8))
    tree = {"action": np.ones((3, 2)), "obs/camera": np.fromiter(encoded_frames, h5py.vlen_dtype(np.uint8))}
    directory = write_tree(tmp_path / "demos" / "0.h5", tree).parent
    assert_source_contract(rb.open(directory).source)
    converted_dataset = rb.open(rb.convert(directory, tmp_path / "out"))
    assert list(converted_dataset[0].steps["observation"]["camera"].encoded) == [
        encoded_frame.tobytes() for encoded_frame in encoded_frames
    ]


NO_ROLES = {"observation": [], "action": []}


def make_episode_tree(row_count, extra_sample_count=0):
    tree = {
        "joint_targets": np.ones((row_count, 2)),
        "sensors/force": np.arange(row_count * 1.0),
        "intrinsics": np.eye(3),
    }
    return tree | {"audio": np.ones(7 * row_count + extra_sample_count, np.int16), "rate": 50, "@operator": "Zoë"}


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["files", "groups", "nested groups", "npz"])
def test_open_maps_time_axis_arrays_to_steps_and_others_to_metadata(tmp_path, layout):
    # In episode 2, `intrinsics` has one row per step by coincidence.
    episodes = {10: make_episode_tree(5), 2: make_episode_tree(3), 3: make_episode_tree(4)}
    path = tmp_path / "demos"
    path.mkdir()
    if layout.endswith("groups"):
        group_names = {
            index: f"runs/take{index}" if layout == "nested groups" else f"traj_{index}" for index in episodes
        }
        tree = {
            key: value for index in episodes for key, value in prefix_keys(group_names[index], episodes[index]).items()
        }
        path = write_tree(path / "all.h5", tree | {"@robot": "arm", "calibration": np.eye(4)})
        assert rb.open(path, **NO_ROLES).metadata["attributes"] == {"robot": "arm"}
    for index, tree in episodes.items():
        if layout == "files":
            write_tree(path / f"take {index}.HDF5", tree)
        elif layout == "npz":
            np.savez_compressed(path / f"{index}.npz", **{key.lstrip("@"): value for key, value in tree.items()})
    assert_source_contract(rb.open(path, **NO_ROLES).source)
    conversion = rb.convert(path, tmp_path / "out", **NO_ROLES)
    assert "Steps: joint_targets, sensors." in str(conversion)
    actual_episodes = read_with_tfds(conversion)
    forces = [actual_episode["steps"]["sensors"]["force"].tolist() for actual_episode in actual_episodes]
    assert forces == [list(range(length)) for length in (3, 4, 5)]
    metadata = actual_episodes[0]["episode_metadata"]
    assert (metadata["intrinsics"].shape, len(metadata["audio"])) == ((3, 3), 21)
    assert (metadata["rate"], metadata["operator"].decode()) == (50, "Zoë")


def test_open_treats_extra_observation_row_as_final_observation(tmp_path):
    for index, row_count in enumerate([2, 3]):
        is_last = np.arange(row_count) == row_count - 1
        arrays = {
            "obs": make_random_frames(row_count + 1),
            "actions": np.ones((row_count, 1)),
            "rewards": np.ones(row_count),
        }
        np.savez(
            tmp_path / f"{index}.npz", **arrays, terminated=is_last & (index == 0), truncated=is_last & (index == 1)
        )
    assert_source_contract(rb.open(tmp_path).source)
    first_episode, second_episode = rb.open(rb.convert(tmp_path, tmp_path / "out"))
    assert (first_episode.steps["is_terminal"].tolist(), first_episode.steps["reward"].tolist()) == (
        [False, False, True],
        [1, 1, 0],
    )
    assert (second_episode["ending/terminated"], second_episode["ending/truncated"]) == (False, True)
    assert_same_bits(np.asarray(second_episode.steps["observation"]), make_random_frames(4))


def test_open_does_not_treat_arm_groups_as_episodes(tmp_path):
    for index in range(2):
        write_tree(tmp_path / f"{index}.h5", {"left/action": np.ones((3, 2)), "right/action": np.ones((3, 2))})
    assert [list(episode.steps)[:2] for episode in rb.open(tmp_path, action=[])] == [["left", "right"]] * 2
    assert len(rb.open(tmp_path, episodes="*")) == 4


def test_open_infers_splits_from_directory_names(tmp_path):
    write_aloha(tmp_path / "data" / "train")
    write_aloha(tmp_path / "data" / "val", [2])
    (tmp_path / "data" / "val" / "._episode_0.hdf5").write_bytes(b"macOS metadata")
    assert rb.open(tmp_path / "data").splits == {"train": 3, "val": 1}
    assert_source_contract(rb.open(tmp_path / "data").source)


@pytest.mark.parametrize("format", ["hdf5", "npz", "robomimic"])
@pytest.mark.parametrize("truncated_index", [0, 1])
def test_convert_reports_or_skips_truncated_episode_file(tmp_path, format, truncated_index):
    directory = tmp_path / "demos"
    directory.mkdir()
    files = [directory / f"episode_{index}.{'npz' if format == 'npz' else 'hdf5'}" for index in range(3)]
    for file in files:
        if format == "npz":
            np.savez(file, action=np.ones((50, 2)))
        else:
            tree = make_episode_tree(4) | {"obs": np.ones(4), "action": np.ones(4)}
            write_tree(file, tree if format == "hdf5" else make_robomimic_tree({0: make_robomimic_demo(0)}))
    files[truncated_index].write_bytes(files[truncated_index].read_bytes()[:-200])
    cli_result = run_cli("convert", directory, tmp_path / "out")
    assert cli_result.exit_code == 1
    assert files[truncated_index].name in cli_result.stderr
    assert "file is truncated" in cli_result.stderr
    assert not (tmp_path / "out").exists()
    cli_result = run_cli("convert", directory, tmp_path / "out", "--skip-bad")
    assert "3 found, 2 written, 1 skipped" in cli_result.stdout
    assert len(rb.open(tmp_path / "out")) == 2


def test_open_reports_git_lfs_pointer(tmp_path):
    (write_aloha(tmp_path) / "episode_1.hdf5").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(rb.DataError, match=r"episode_1\.hdf5: this is a Git LFS pointer"):
        rb.open(tmp_path)


def test_convert_reports_or_skips_undecodable_frame(tmp_path):
    for file in (ALOHA_DIRECTORY / "compressed" / "episodes").iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    with h5py.File(tmp_path / "episode_10.hdf5", "r+") as file:
        file["observations/images/top"][2] = 0
    with pytest.raises(rb.DataError, match=r"episode_10\.hdf5: observations/images/top: expected a PNG or JPEG"):
        rb.convert(tmp_path, tmp_path / "out")
    assert rb.convert(tmp_path, tmp_path / "out", skip_bad=True).episodes == 2


def test_open_never_loads_pickled_arrays_and_can_ignore_them(tmp_path):
    np.savez(tmp_path / "0.npz", action=np.ones((2, 2)), info=np.array([{}, {}]))
    with pytest.raises(rb.DataError, match="info: expected plain values, found pickled objects"):
        rb.open(tmp_path)
    assert rb.verify(tmp_path, rb.convert(tmp_path, tmp_path / "out", ignore="info"))


@pytest.mark.parametrize(
    "tree",
    [
        {"obs": np.ones((4, 2)), "action": np.ones((4, 1)), "terminal": np.array([0, 1, 0, 1])},
        {"data/state": np.ones((4, 2)), "data/action": np.ones((4, 1)), "meta/episode_ends": np.array([2, 4])},
    ],
)
def test_open_splits_flat_file_into_episodes(tmp_path, tree):
    assert rb.inspect(write_tree(tmp_path / "log.h5", tree)).lengths.tolist() == [2, 2]


def test_open_rejects_camera_with_wrong_row_count(tmp_path):
    write_tree(
        tmp_path / "0.h5", {"action": np.ones((6, 2)), "obs/qpos": np.ones((6, 2)), "obs/camera": make_random_frames(3)}
    )
    with pytest.raises(rb.DataError, match="'obs/camera' has 3 rows; expected 6 for 6 actions"):
        rb.open(tmp_path)
    assert rb.open(tmp_path, constants="obs/camera")[0]["episode_metadata/obs/camera"].shape == (3, 12, 16, 3)


def test_convert_accepts_episodes_with_different_cameras(tmp_path):
    write_tree(
        tmp_path / "0.h5",
        {"action": np.ones((2, 2)), "obs/top": make_random_frames(2), "obs/side": make_random_frames(2)},
    )
    write_tree(tmp_path / "1.h5", {"action": np.ones((3, 2)), "obs/top": make_random_frames(3, size=(8, 8))})
    assert_source_contract(rb.open(tmp_path).source)
    conversion = rb.convert(tmp_path, tmp_path / "out")
    assert rb.verify(tmp_path, conversion)
    second_steps = read_with_tfds(conversion)[1]["steps"]
    assert (second_steps["observation"]["top"].shape, second_steps["present"]["observation"]["side"].any()) == (
        (3, 8, 8, 3),
        False,
    )
    resized_dataset = rb.open(rb.convert(tmp_path, tmp_path / "small", config={"images": {"resize": [4, 4]}}))
    assert resized_dataset[1].steps["observation"]["side"].shape == (3, 4, 4, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "config", [None, {"images": {"codec": "jpeg", "flip": "vertical"}, "profile": "openx", "instruction": "a"}]
)
def test_convert_never_decodes_entire_episode_in_memory(tmp_path, config):
    with h5py.File(tmp_path / "0.h5", "w") as file:
        file["action"] = np.ones((400, 2))
        camera_bytes = file.create_dataset("obs/top", (400, 240, 320, 3), np.uint8, chunks=(1, 240, 320, 3)).nbytes
    rb.convert(write_aloha(tmp_path / "warm"), tmp_path / "imports", config=config)
    tracemalloc.start()
    try:
        rb.convert(tmp_path / "0.h5", tmp_path / "out", config=config, workers=1)
        assert tracemalloc.get_traced_memory()[1] < camera_bytes / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("directories", "splits"),
    [
        (["pick/train", "pick/val", "push/train", "push/Val"], {"train": 2, "val": 2}),
        (["train", "val", "failed"], {"train": 1, "val": 1, "unassigned": 1}),
    ],
)
def test_open_excludes_validation_directories_from_train_split(tmp_path, directories, splits):
    for directory in directories:
        write_tree(tmp_path / directory / "0.h5", {"action": np.ones((2, 1))})
    assert rb.open(tmp_path).splits == splits


@pytest.mark.parametrize("first_value", [0, 1])
def test_convert_suggests_shift_if_first_actions_are_zero(tmp_path, first_value):
    (tmp_path / "in").mkdir()
    for index in range(2):
        rows = first_value + np.arange(4.0 + index)
        np.savez(tmp_path / f"in/{index}.npz", observation=rows + 10, action=rows[:, None], reward=rows)
    assert ("-o shift=true" in run_cli("convert", tmp_path / "in", tmp_path / "out").stderr) == (first_value == 0)
