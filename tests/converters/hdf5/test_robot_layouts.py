"""Raw DROID's derived files, and RoboTwin's layout since August 2026."""

import io
import json

import numpy as np
import pytest
from PIL import Image

import rlds_builders as rb
from tests.support.demos import write_tree

JOINT_GROUPS = ("left_arm", "left_ee", "right_arm", "right_ee")
COLORS = {"cam_head": (250, 0, 0), "cam_left_wrist": (0, 250, 0), "cam_right_wrist": (0, 0, 250)}
JOINTS = np.arange(6 * 14, dtype=np.float32).reshape(6, 14)


def test_open_reads_one_episode_for_each_droid_directory(tmp_path):
    for run_name in ("Tue_16_19", "Tue_16_20"):
        for name, row_count in (("trajectory.h5", 8), ("trajectory_im128.h5", 6)):
            pose, gripper = np.ones((row_count, 6)), np.ones(row_count)
            tree = {"action/cartesian_velocity": pose, "observation/robot_state/cartesian_position": pose}
            tree |= {"action/gripper_position": gripper, "observation/robot_state/gripper_position": gripper}
            write_tree(tmp_path / "2023-03-07" / run_name / name, tree | {"@current_task": "wipe"})
    for dataset in (rb.open(tmp_path), rb.configured(tmp_path, "droid")):
        assert [len(episode.steps["is_first"]) for episode in dataset] == [8, 8]
        assert "trajectory_im128.h5" in next(note for note in dataset.notes if note.startswith("Did not read"))
    assert len(rb.open(tmp_path / "2023-03-07/Tue_16_19/trajectory_im128.h5")[0].steps["is_first"]) == 6


def encode_frames(color, has_marker):
    """Return five JPEG rows of `color`.

    Without `has_marker`, red and blue are swapped, as RoboTwin's OpenCV call did.
    """
    image, stream = Image.new("RGB", (40, 32), color if has_marker else color[::-1]), io.BytesIO()
    image.save(stream, "JPEG", comment=b"XPL-RGB1" if has_marker else b"")
    return np.array([stream.getvalue()] * 5, "S2000")


def write_robotwin_episodes(directory, markers):
    tree = {"@source_format": "RoboTwin", "data_format_version": "v1.0", "additional_info/frequency": 15}
    tree["instructions"] = json.dumps(["lift the block", "raise it"])
    for name, joints in zip(JOINT_GROUPS, np.split(JOINTS, [6, 7, 13], axis=1), strict=True):
        tree |= {f"state/{name}_joint_states": joints[:-1], f"action/{name}_joint_states": joints[1:]}
    tree |= {"state/left_ee_poses": np.ones((5, 7)), "action/left_ee_poses": np.ones((5, 7))}
    for index, has_marker in enumerate(markers):
        frames = {f"vision/{name}/colors": encode_frames(color, has_marker) for name, color in COLORS.items()}
        write_tree(directory / f"episode_{index:07}.hdf5", tree | frames | {"vision/cam_head/shape": [32, 40, 3]})
    return directory


@pytest.mark.parametrize("markers", [(False, False), (True, True), (True, False)])
@pytest.mark.parametrize("options", [{"config": "robotwin"}, {"profile": "openx"}])
def test_convert_reads_current_robotwin_layout(options, markers, tmp_path):
    source_path = write_robotwin_episodes(tmp_path / "data", markers)
    dataset = rb.open(rb.convert(source_path, tmp_path / "out", **options))
    assert len(dataset) == 2
    for episode in dataset:
        np.testing.assert_array_equal(episode.steps["action"], JOINTS[1:])
        np.testing.assert_array_equal(episode.steps["observation"]["state"], JOINTS[:-1])
        assert set(episode.steps["language_instruction"]) == {"lift the block"}
        for key, color in zip(("image", "left_wrist_image", "wrist_image"), COLORS.values(), strict=True):
            np.testing.assert_allclose(episode.steps["observation"][key][0][0, 0], color, atol=5)


@pytest.mark.parametrize("markers", [(True, True), (False, True)])
def test_open_keeps_robotwin_colors_after_export(markers, tmp_path):
    source_path = write_robotwin_episodes(tmp_path / "data", markers)
    for path in (source_path, rb.convert(source_path, tmp_path / "export", to="hdf5")):
        for episode in rb.open(path):
            frames = episode.steps["observation"]["vision"]["cam_head"]["colors"]
            np.testing.assert_allclose(frames[0][0, 0], COLORS["cam_head"], atol=5)
