"""What the `openx` profile infers from names and values, and what it rejects as ambiguous."""

import io

import h5py
import numpy as np
import pytest
from PIL import Image

import rlds_builders as rb
from rlds_builders.api.dataset import configured
from rlds_builders.episodes.images import is_jpeg_compatible
from rlds_builders.episodes.schema import Field
from rlds_builders.errors import DataError, UsageError
from rlds_builders.testing import assert_same_bits
from tests.support.cli_runner import run_cli
from tests.support.datasets import make_random_source
from tests.support.demos import make_random_frames, prefix_keys, write_tree

ROW_COUNT = 3
PIXELS = make_random_frames(ROW_COUNT, size=(32, 40))
OPAQUE_RGBA_PIXELS = np.concatenate([PIXELS, np.full_like(PIXELS[..., :1], 255)], axis=-1)


def write_episode_file(directory, observation, name="0.h5"):
    return write_tree(directory / name, {"actions": np.ones((ROW_COUNT, 2))} | prefix_keys("obs", observation))


def read_openx_observation(path, **options):
    return configured(path, profile="openx", images="png", **options)[0].steps["observation"]


def get_suggested_config_lines(source):
    with pytest.raises(UsageError) as error_info:
        configured(source, profile="openx")
    return str(error_info.value).splitlines()[1:]


def write_config_lines(directory, lines):
    (directory / "pasted.yaml").write_text("\n".join(lines))
    return directory / "pasted.yaml"


@pytest.mark.parametrize("name", ["wrist225_image", "eye_in_hand", "HandCam", "wristcam", "leftwrist", "rgb_gripper"])
def test_openx_matches_wrist_camera_by_word(tmp_path, name):
    observation = read_openx_observation(
        write_episode_file(
            tmp_path, {"handover_cam": make_random_frames(ROW_COUNT, 1), name: make_random_frames(ROW_COUNT, 2)}
        )
    )
    assert_same_bits(np.asarray(observation["image"]), make_random_frames(ROW_COUNT, 1))
    assert_same_bits(np.asarray(observation["wrist_image"]), make_random_frames(ROW_COUNT, 2))


def test_openx_matches_main_view_and_side_by_word(tmp_path):
    names = ("basement", "topology", "frontview", "bright_wrist", "wrist_Right")
    path = write_episode_file(tmp_path, {name: make_random_frames(ROW_COUNT, seed) for seed, name in enumerate(names)})
    assert_same_bits(np.asarray(read_openx_observation(path)["image"]), make_random_frames(ROW_COUNT, 2))
    assert_same_bits(np.asarray(read_openx_observation(path)["wrist_image"]), make_random_frames(ROW_COUNT, 4))
    assert "'left_wrist': 'bright_wrist'" in run_cli("convert", path, tmp_path / "out", "--profile", "openx").stdout


def test_is_jpeg_compatible_matches_depth_and_label_names_by_word():
    lossless_names = [
        "seg",
        "top/segmentation",
        "depthmap",
        "frontDepth",
        "depth0",
        "masks",
        "segmask",
        "class_labels",
    ]
    jpeg_compatible_names = ["segway_front", "damask_table", "labeller_view"]
    assert [
        name for name in lossless_names + jpeg_compatible_names if is_jpeg_compatible(name, Field("uint8", (8, 8, 3)))
    ] == jpeg_compatible_names


def test_openx_state_excludes_clocks_and_ignores_stored_order():
    state_names = ["joint2", "joint10", "time_to_contact"]
    names = [*state_names, "sim_time_ms", "time", "timestamps/top", "timeStamp", "language_embedding"]
    for order in (names, names[::-1]):
        source = make_random_source(
            {"action": Field("float32", (2,))} | {f"observation/{field_name}": Field("float32") for field_name in order}
        )
        observation = read_openx_observation(source)
        assert_same_bits(observation["state"], np.stack([observation[name] for name in state_names], axis=1))


def make_action_group_source(names):
    return make_random_source(
        {"observation": Field("float32", (2,))} | {f"action/{name}": Field("float32", (2,)) for name in names}
    )


def assert_action_is_concatenation(source, names, **options):
    action = configured(source, profile="openx", **options)[0].steps["action"]
    action_columns = [source.batch.steps[f"action/{name}"][: len(action)] for name in names]
    assert len(action)
    assert_same_bits(action, np.concatenate(action_columns, axis=1))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("joined_names", "omitted_names"),
    [
        (["world_vector", "rotation_delta", "open_gripper"], ["terminate_episode"]),
        (["world_vector", "gripper_closedness_action"], []),
        (["target_pose", "gripper"], []),
        (["0", "2", "10"], []),
        (["torques"], ["terminate"]),
    ],
)
def test_openx_action_order_is_independent_of_stored_order(joined_names, omitted_names, seed):
    assert_action_is_concatenation(
        make_action_group_source(np.random.default_rng(seed).permutation(joined_names + omitted_names)), joined_names
    )


@pytest.mark.parametrize(
    "names",
    [
        ["left", "right", "torso: #1"],
        ["base_displacement_vector", "rotation_delta", "world_vector"],
        ["cartesian_position", "cartesian_velocity", "gripper"],
        ["gripper", "pose", "rotation"],
    ],
)
def test_openx_rejects_ambiguous_action_group_with_working_config(tmp_path, names):
    source = make_action_group_source(names)
    lines = get_suggested_config_lines(source)
    assert_action_is_concatenation(source, names, config=write_config_lines(tmp_path, lines))
    edited_lines = [*lines[:2], lines[4], lines[2], lines[5]]
    assert_action_is_concatenation(source, [names[2], names[0]], config=write_config_lines(tmp_path, edited_lines))


@pytest.mark.parametrize(
    "stored_frames",
    [
        PIXELS / 255,
        (PIXELS / 255).astype(np.float16),
        PIXELS.astype(np.float32),
        PIXELS.astype(np.int64),
        PIXELS.transpose(0, 3, 1, 2) / np.float32(255),
        OPAQUE_RGBA_PIXELS,
        OPAQUE_RGBA_PIXELS / 255,
    ],
)
def test_openx_converts_unambiguous_frames_to_rgb(tmp_path, stored_frames):
    path = write_episode_file(tmp_path, {"table_cam": stored_frames})
    assert_same_bits(np.asarray(read_openx_observation(path)["image"]), PIXELS)
    output = rb.convert(path, tmp_path / "out", profile="openx", resize=48)
    image_field = rb.open(output).schema.steps["observation/image"]
    assert (image_field.dtype, image_field.shape, image_field.codec) == ("uint8", (48, 48, 3), "jpeg")
    assert rb.verify(path, output, profile="openx", resize=48)


@pytest.mark.parametrize(
    ("name", "stored_frames"),
    [
        ("table_cam", PIXELS / 127.5 - 1),
        ("table_cam", PIXELS.astype(np.uint16) * 257),
        ("table_cam", np.concatenate([PIXELS, PIXELS[..., :1]], axis=-1)),
        ("table_cam", PIXELS / 200),
        ("grid", PIXELS / 255),
    ],
)
def test_openx_rejects_ambiguous_frames_with_working_config(tmp_path, name, stored_frames):
    path = write_episode_file(tmp_path, {name: stored_frames})
    camera_line, array_line = get_suggested_config_lines(path)
    assert_same_bits(
        np.asarray(read_openx_observation(path, config=write_config_lines(tmp_path, [camera_line]))["image"]), PIXELS
    )
    assert np.allclose(
        np.asarray(read_openx_observation(path, config=write_config_lines(tmp_path, [array_line]))[name]),
        stored_frames,
        atol=1e-6,
    )


def test_openx_accepts_non_camera_and_dropped_arrays(tmp_path):
    arrays = {"cam/normals": PIXELS / 255, "grid": PIXELS / 255, "side_cam": PIXELS - 99.5, "top": PIXELS}
    observation = read_openx_observation(write_episode_file(tmp_path, arrays), config={"drop": "observation/side_cam"})
    assert (observation["cam"]["normals"].dtype, observation["grid"].dtype) == ("float32", "float32")


def test_openx_rejects_later_frame_outside_pixel_range(tmp_path):
    for episode_number, scale in enumerate((255, 255, 1)):
        write_episode_file(tmp_path / "demos", {"rgb": PIXELS / scale}, f"{episode_number}.h5")
    with pytest.raises(DataError, match=r"expected pixels from 0 to 1, found .* pixel_range"):
        rb.convert(tmp_path / "demos", tmp_path / "out", profile="openx")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"steps": {"action": {"pixel_range": [0, 1]}}}, "requires the shape .height, width, channels"),
        ({"steps": {"observation/top": {"pixel_range": [1, 1]}}}, "black and white levels"),
        ({"steps": {"observation/top": {"channel_order": "rgba"}}}, "requires 4 channels"),
        ({"images": {"pixel_range": [0, 1]}}, "under `steps`"),
    ],
)
def test_image_settings_reject_incompatible_field(tmp_path, config, message):
    with pytest.raises(UsageError, match=message):
        configured(write_episode_file(tmp_path, {"top": PIXELS}), config=config)


def encode_like_opencv(color, row_count):
    """Return `row_count` fixed-length JPEG strings of `color`, as `cv2.imencode` encodes an RGB array."""
    Image.new("RGB", (40, 32), color[::-1]).save(file := io.BytesIO(), "JPEG")
    return np.array([file.getvalue()] * row_count, "S2000")


@pytest.mark.parametrize("options", [["--config", "robotwin"], ["--profile", "openx"]])
def test_robotwin_preset_uses_next_joint_row_as_action(tmp_path, options):
    joints = np.random.default_rng(0).normal(size=(5, 14))
    colors = {"front": (0, 0, 0), "head": (255, 0, 0), "left": (0, 255, 0), "right": (0, 0, 255)}
    joint_columns = {"left_arm": joints[:, :6], "left_gripper": joints[:, 6], "right_arm": joints[:, 7:13]}
    tree = prefix_keys("joint_action", joint_columns | {"right_gripper": joints[:, 13], "vector": joints})
    tree |= {"endpose/left_endpose": np.ones((5, 7)), "pointcloud": np.ones((5, 0))}
    for camera, color in colors.items():
        tree[f"observation/{camera}_camera/rgb"] = encode_like_opencv(color, 5)
        tree[f"observation/{camera}_camera/intrinsic_cv"] = np.ones((5, 3, 3), np.float32)
    for episode_number in range(2):
        write_tree(tmp_path / "data" / f"episode{episode_number}.hdf5", tree)
    stdout = run_cli("convert", tmp_path / "data", tmp_path / "out", *options).stdout
    assert "RoboTwin preset" in stdout
    assert "'left_wrist': 'left_wrist_image', 'right_wrist': 'wrist_image'" in stdout
    assert run_cli("verify", tmp_path / "data", tmp_path / "out", *options).exit_code == 0
    steps = rb.open(tmp_path / "out")[0].steps
    assert_same_bits(steps["action"], joints[1:].astype(np.float32))
    assert_same_bits(steps["observation"]["state"], joints[:-1].astype(np.float32))
    for key, camera in (("image", "head"), ("left_wrist_image", "left"), ("wrist_image", "right")):
        assert np.allclose(steps["observation"][key][0], colors[camera], atol=4)
    assert "left_wrist_image" not in read_openx_observation(
        tmp_path / "data", config={"drop": "observation/left_camera"}
    )


def test_openx_rejects_raw_droid_and_droid_preset_converts_it(tmp_path):
    draw_random_array = np.random.default_rng(0).random
    state = {
        "cartesian_position": draw_random_array((4, 6)),
        "gripper_position": draw_random_array(4),
        "joint_positions": draw_random_array((4, 7)),
    }
    action = {
        "cartesian_position": draw_random_array((4, 6)),
        "cartesian_velocity": draw_random_array((4, 6)),
        "gripper_position": draw_random_array(4),
    }
    action |= {"gripper_velocity": draw_random_array(4), "joint_velocity": draw_random_array((4, 7))} | prefix_keys(
        "robot_state", state
    )
    tree = prefix_keys("action", action) | prefix_keys("observation/robot_state", state)
    tree |= {"observation/timestamp/control/step_start": 1_700_000_000_000 + np.arange(4), "@current_task": "wipe"}
    for recording_name in ("Mon_Jul__3_10", "Mon_Jul__3_11"):
        write_tree(tmp_path / "success" / "2023-07-03" / recording_name / "trajectory.h5", tree)
    with pytest.raises(UsageError, match="config='droid'"):
        configured(tmp_path / "success", profile="openx")
    steps = rb.open(rb.convert(tmp_path / "success", tmp_path / "out", config="droid"))[0].steps
    expected_actions = np.column_stack([action["cartesian_velocity"], action["gripper_position"]])
    assert_same_bits(steps["action"], expected_actions.astype(np.float32))
    expected_states = np.column_stack([state["cartesian_position"], state["gripper_position"]])
    assert_same_bits(steps["observation"]["state"], expected_states.astype(np.float32))
    assert set(steps["language_instruction"]) == {"wipe"}
    assert (
        configured(tmp_path / "success", config="droid", instruction="dry")[0].steps["language_instruction"][0] == "dry"
    )


def test_hdf5_export_selects_same_state_as_openx(tmp_path):
    names = ("eef_pos", "eef_quat", "gripper_pos", "cube")
    state = {f"obs/{name}": np.full((ROW_COUNT, 1), value, np.float32) for value, name in enumerate(names)}
    path = write_tree(tmp_path / "a.hdf5", prefix_keys("data/demo_0", state | {"actions": np.ones((ROW_COUNT, 2))}))
    rb.convert(path, tmp_path / "act", to="hdf5")
    with h5py.File(tmp_path / "act" / "episode_0.hdf5") as file:
        assert (
            file["observations/qpos"][:].tolist()
            == read_openx_observation(path)["state"].tolist()
            == [[0, 1, 2]] * ROW_COUNT
        )
