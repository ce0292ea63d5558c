"""The printed trainer settings, run through the loading and denormalization logic of Octo, OpenVLA and OpenVLA-OFT."""

import enum
import json
import re
import shlex

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.api.dataset import configured
from rlds_builders.episodes.schema import flatten_tree
from rlds_builders.errors import UsageError
from rlds_builders.testing import assert_same_bits
from tests.support.cli_runner import run_cli
from tests.support.demos import make_random_frames, prefix_keys, write_tree

ROW_COUNT = 6
OPENVLA_VIEWS, OFT_VIEWS, OFT_ALOHA_VIEWS = ["primary"], ["primary", "wrist"], ["primary", "left_wrist", "right_wrist"]
ActionEncoding = enum.Enum("ActionEncoding", "EEF_POS JOINT_POS JOINT_POS_BIMANUAL EEF_R6")
StateEncoding = enum.Enum("StateEncoding", "NONE POS_EULER POS_QUAT JOINT JOINT_BIMANUAL")


def apply_libero_transform(steps):
    """Remap the gripper in `steps` to 1 for open and 0 for closed, as OpenVLA's LIBERO transform does."""
    action = np.array(steps["action"])
    action[:, 6] = 1 - action[:, 6].clip(0, 1)
    return steps | {"action": action}


def execute_settings(summary):
    """Execute the code in `summary` verbatim. Return Octo's settings, OpenVLA's config and OpenVLA's transform."""
    import tensorflow as tf

    octo_settings, config, transform = re.findall(
        r"^(?:For Octo|For OpenVLA and|At the end).*\n((?:[{} O].*\n)+)", summary, re.M
    )
    configs, transforms = {}, {}
    exec(config, {"OXE_DATASET_CONFIGS": configs, "ActionEncoding": ActionEncoding, "StateEncoding": StateEncoding})
    exec(
        transform,
        {"OXE_STANDARDIZATION_TRANSFORMS": transforms, "libero_dataset_transform": apply_libero_transform, "tf": tf},
    )
    (name,) = configs
    return eval(octo_settings), configs[name], transforms[name]


def read_stored_steps(octo_settings):
    import tensorflow_datasets as tfds

    builder = tfds.builder_from_directory(f"{octo_settings['data_dir']}/{octo_settings['name']}/1.0.0")
    episodes = builder.as_dataset(split="all", decoders={"steps": tfds.decode.SkipDecoding()})
    return [episode["steps"] for episode in sorted(episodes, key=lambda episode: episode["episode_id"].numpy())]


def simulate_openvla(summary, views=OPENVLA_VIEWS):
    """Return the episodes that OpenVLA trains on with `summary`, and the actions of a policy that fits them exactly."""
    octo_settings, config, transform = execute_settings(summary)
    # OpenVLA accepts no other encoding.
    motion_width = {ActionEncoding.EEF_POS: 6, ActionEncoding.EEF_R6: 9}[config["action_encoding"]]
    masks = {
        "absolute_action_mask": [False] * motion_width + [True],
        "action_normalization_mask": [True] * motion_width + [False],
    }
    masks |= config.get("aux_kwargs", {})
    episodes = [transform(steps) for steps in read_stored_steps(octo_settings)]
    episodes = [steps for steps in episodes if any(steps["language_instruction"].numpy())]
    for key in (*(config["image_obs_keys"][view] for view in views), *config["state_obs_keys"]):
        assert key is None or key in episodes[0]["observation"]
    actions = np.concatenate([steps["action"] for steps in episodes])
    assert [len(mask) for mask in masks.values()] == [actions.shape[1]] * 2
    min_actions, action_range, normalization_mask = (
        actions.min(0),
        np.ptp(actions, axis=0),
        masks["action_normalization_mask"],
    )
    normalized_actions = np.where(
        normalization_mask, 2 * (actions - min_actions) / (action_range + 1e-8) - 1, actions
    ).clip(-1, 1)
    normalized_actions[:, action_range == 0] = 0
    return episodes, np.where(
        normalization_mask, (normalized_actions + 1) / 2 * action_range + min_actions, normalized_actions
    )


def to_simulator_actions(actions):
    """Map the gripper in `actions` as OpenVLA's LIBERO evaluation does: 1 (closed) below 0.5, and otherwise -1."""
    return np.column_stack([actions[:, :6], np.where(actions[:, 6] < 0.5, 1, -1)])


def decode_camera(steps, key):
    import tensorflow as tf

    return np.stack([tf.io.decode_image(image) for image in steps["observation"][key]])


def write_demos(directory, width=7, cameras=("cam_high",), instructions=("fold", "fold")):
    actions = np.random.default_rng(width).uniform(-3, 50, (len(instructions), ROW_COUNT, width))
    for episode_number, text in enumerate(instructions):
        tree = {"action": actions[episode_number], "observations/qpos": -actions[episode_number], "@instruction": text}
        tree |= {
            f"observations/images/{name}": make_random_frames(ROW_COUNT, seed) for seed, name in enumerate(cameras)
        }
        write_tree(directory / f"episode_{episode_number}.hdf5", tree)
    return np.concatenate(actions)


def write_libero(path, is_published, gripper=(-1, -1, 1, 1, -1, 1)):
    actions = np.column_stack([np.random.default_rng(0).uniform(-1, 1, (ROW_COUNT, 6)), gripper])
    is_last = (np.arange(ROW_COUNT) == ROW_COUNT - 1).astype(np.uint8)
    demo = {"actions": actions, "states": actions * 2, "rewards": is_last, "dones": is_last}
    demo |= {"obs/ee_states": np.ones((ROW_COUNT, 6)), "obs/gripper_states": np.ones((ROW_COUNT, 2))}
    demo |= {
        "obs/agentview_rgb": make_random_frames(ROW_COUNT),
        "obs/eye_in_hand_rgb": make_random_frames(ROW_COUNT, 1),
    }
    attributes = {"data@problem_info": json.dumps({"language_instruction": "as declared"})} if is_published else {}
    write_tree(path, prefix_keys("data/demo_3", demo) | attributes)
    return actions


def convert_and_verify_dataset(*arguments):
    cli_result = run_cli("convert", *arguments)
    assert cli_result.exit_code == 0, cli_result.output
    assert run_cli("verify", *arguments).exit_code == 0
    return cli_result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("width", [6, 7, 8, 10, 12, 14, 16])
def test_trainer_settings_round_trip_actions_of_any_width_and_range(tmp_path, width):
    demo_actions = write_demos(tmp_path / "demos", width)
    summary = convert_and_verify_dataset(tmp_path / "demos", tmp_path / "out", "--profile", "openx")
    _, actions = simulate_openvla(summary, OFT_VIEWS + OFT_ALOHA_VIEWS)
    np.testing.assert_allclose(actions, demo_actions, atol=1e-4)
    assert len(execute_settings(summary)[0]["action_normalization_mask"]) == width
    assert f"ACTION_DIM to {width} and PROPRIO_DIM to {width} " in summary


@pytest.mark.slow
@pytest.mark.parametrize(
    "views",
    [
        {"primary": "cam_high", "secondary": "cam_low", "other_1": "side"}
        | {"wrist": "cam_right_wrist", "left_wrist": "cam_left_wrist", "right_wrist": "cam_right_wrist"},
        {"primary": "top", "wrist": "left_wrist", "left_wrist": "left_wrist"},
        {"primary": "top", "wrist": "arm0/hand", "left_wrist": "arm0/hand", "right_wrist": "arm1/hand"},
        {"primary": "wrist", "wrist": "wrist", "left_wrist": "wrist"},
        {"primary": "front", "secondary": "qpos", "other_1": "state"},
    ],
)
def test_trainer_settings_assign_each_camera_to_its_view(tmp_path, views):
    cameras = sorted(set(views.values()))
    write_demos(tmp_path / "demos", 14, cameras)
    summary = convert_and_verify_dataset(tmp_path / "demos", tmp_path / "aloha", "--config", "aloha")
    (steps, _), _ = simulate_openvla(summary, OFT_VIEWS + OFT_ALOHA_VIEWS)
    keys = {view: key for view, key in execute_settings(summary)[1]["image_obs_keys"].items() if key}
    assert keys.keys() == views.keys()
    for view, camera in views.items():
        assert_same_bits(decode_camera(steps, keys[view]), make_random_frames(ROW_COUNT, cameras.index(camera)))


def test_trainer_settings_omit_openvla_without_camera(tmp_path):
    write_demos(tmp_path / "demos", cameras=())
    summary = convert_and_verify_dataset(tmp_path / "demos", tmp_path / "out", "--profile", "openx")
    assert "OpenVLA requires a camera" in summary
    assert "OXE_DATASET_CONFIGS" not in summary


@pytest.mark.parametrize(
    ("options", "expected_instruction"), [([], b"fold towel"), (["--instruction", "tidy"], b"tidy")]
)
def test_trainer_settings_fill_empty_instructions_for_openvla(tmp_path, options, expected_instruction):
    write_demos(tmp_path / "demos", instructions=("wave", ""))
    episodes, _ = simulate_openvla(
        convert_and_verify_dataset(tmp_path / "demos", tmp_path / "fold_towel", "--profile", "openx", *options)
    )
    assert [set(steps["language_instruction"].numpy()) for steps in episodes] == [{b"wave"}, {expected_instruction}]


def test_trainer_settings_quote_data_directory(tmp_path):
    write_demos(tmp_path / "demos")
    directory = tmp_path / "it's {my} $(data)"
    summary = convert_and_verify_dataset(tmp_path / "demos", directory / "out", "--profile", "openx")
    assert execute_settings(summary)[0]["data_dir"] == str(directory)
    assert shlex.split(re.search("--data_root_dir .*", summary)[0])[1] == str(directory)


@pytest.mark.slow
@pytest.mark.parametrize("gripper", [(-1, -1, 1, 1, -1, 1), (-1,) * ROW_COUNT, (1,) * ROW_COUNT])
@pytest.mark.parametrize(
    ("is_published", "options"), [(True, "--config libero"), (False, "--config libero"), (True, "--profile openx")]
)
def test_libero_evaluation_recovers_demo_actions(tmp_path, is_published, options, gripper):
    path = tmp_path / "open_it_demo.hdf5"
    demo_actions = write_libero(path, is_published, gripper)[is_published:]
    (steps,), actions = simulate_openvla(
        convert_and_verify_dataset(path, tmp_path / "out", *options.split()), OFT_VIEWS
    )
    np.testing.assert_allclose(to_simulator_actions(actions), demo_actions, atol=1e-6)
    assert_same_bits(decode_camera(steps, "image"), make_random_frames(ROW_COUNT)[: len(actions), ::-1, ::-1])
    assert set(steps["language_instruction"].numpy()) == {b"as declared" if is_published else b"open it"}
    if "states" in steps:
        np.testing.assert_allclose(steps["states"], demo_actions * 2, atol=1e-6)


def test_libero_is_rotated_and_shifted_once_across_conversions(tmp_path):
    demo_actions = write_libero(tmp_path / "a_demo.hdf5", is_published=True)[1:]
    convert_and_verify_dataset(tmp_path / "a_demo.hdf5", tmp_path / "exact")
    convert_and_verify_dataset(tmp_path / "exact", tmp_path / "once", "--profile", "openx")
    (steps,), actions = simulate_openvla(
        convert_and_verify_dataset(tmp_path / "once", tmp_path / "twice", "--profile", "openx")
    )
    np.testing.assert_allclose(to_simulator_actions(actions), demo_actions, atol=1e-6)
    assert_same_bits(decode_camera(steps, "image"), make_random_frames(ROW_COUNT)[:-1, ::-1, ::-1])


def test_libero_gripper_is_remapped_once_without_stored_config(tmp_path):
    def map_gripper(episode):
        episode.steps["action"] = apply_libero_transform(episode.steps)["action"]
        return episode

    demo_actions = write_libero(tmp_path / "a_demo.hdf5", is_published=True)
    for name, function in {"kept": lambda episode: episode, "mapped": map_gripper}.items():
        output = rb.convert(rb.open(tmp_path / "a_demo.hdf5").map(function), tmp_path / name, profile="openx")
        np.testing.assert_allclose(to_simulator_actions(simulate_openvla(str(output))[1]), demo_actions, atol=1e-6)


def test_libero_defaults_do_not_override_explicit_shift_and_flip(tmp_path):
    write_libero(tmp_path / "a_demo.hdf5", is_published=True)
    config = {"profile": "openx", "shift": [], "images": {"flip": "vertical"}}
    steps = flatten_tree(configured(tmp_path / "a_demo.hdf5", config)[0].steps)
    assert_same_bits(np.asarray(steps["observation/image"]), make_random_frames(ROW_COUNT)[:, ::-1])


def test_libero_parses_instruction_from_regenerated_file_name(tmp_path):
    for name in ("KITCHEN_SCENE10_close_the_drawer", "LIVING_ROOM_SCENE2_stack_both", "turn_on_the_stove"):
        write_libero(tmp_path / f"{name}_demo.hdf5", is_published=False)

    def read_instructions(**keys):
        return [episode.steps["language_instruction"][0] for episode in configured(tmp_path, "libero", **keys)]

    assert read_instructions() == ["close the drawer", "stack both", "turn on the stove"]
    write_libero(tmp_path / "copy.hdf5", is_published=False)
    with pytest.raises(UsageError, match=r"found the file name copy\. Pass instruction="):
        read_instructions()
    assert read_instructions(instruction="wave") == ["wave"] * 4


def test_libero_rejects_mix_of_published_and_regenerated_files(tmp_path):
    write_libero(tmp_path / "suite" / "a_demo.hdf5", is_published=True)
    write_libero(tmp_path / "suite" / "b_demo.hdf5", is_published=False)
    with pytest.raises(UsageError, match="Convert the files of each alignment separately"):
        rb.convert(tmp_path / "suite", tmp_path / "out", config="libero")
