"""The `openx` profile and the presets, read back as Octo and OpenVLA read them."""

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.api.dataset import configured
from rlds_builders.episodes.schema import NUMERIC_DTYPES, Field, flatten_tree
from rlds_builders.testing import assert_same_bits, assert_source_contract
from tests.support import datasets
from tests.support.cli_runner import run_cli
from tests.support.datasets import FLAT_FIELDS, make_random_source
from tests.support.demos import (
    ALOHA_DIRECTORY,
    make_libero_tree,
    make_random_frames,
    make_robomimic_demo,
    make_robomimic_tree,
    write_aloha,
    write_tree,
)


def read_with_skip_decoding(directory, split):
    """Read `split` as trainers do: with undecoded steps, and checking that episode fields can be repeated per step."""
    import tensorflow as tf
    import tensorflow_datasets as tfds

    builder = tfds.builder_from_directory(str(directory))
    episodes = {}
    for episode in builder.as_dataset(split=split, decoders={"steps": tfds.decode.SkipDecoding()}):
        steps = flatten_tree(tfds.as_numpy(episode.pop("steps")))
        row_count = len(steps["action"])
        assert all(tf.repeat(value, row_count).shape == [row_count] for value in tf.nest.flatten(episode))
        episodes[episode["episode_id"].numpy().decode()] = steps
    return episodes


def decode_images(column):
    import tensorflow as tf

    return np.stack([tf.io.decode_image(image, expand_animations=False) for image in column])


def test_openx_converts_robomimic_for_octo_and_openvla(tmp_path):
    tree = make_robomimic_tree({index: make_robomimic_demo(index) for index in range(3)}, train=[0, 2], valid=[1])
    path, options = write_tree(tmp_path / "a.hdf5", tree), ["--profile", "openx", "--instruction", "lift it"]
    cli_result = run_cli("convert", path, tmp_path / "lift", *options)
    assert "the maximum rounding error is 6.1e-06" in cli_result.stdout
    octo_settings = eval(cli_result.stdout.partition("fine-tuning config:")[2].partition("For OpenVLA")[0].strip())
    assert (octo_settings["image_obs_keys"], octo_settings["data_dir"]) == (
        {"primary": "image", "wrist": None},
        str(tmp_path),
    )
    assert "OXE_DATASET_CONFIGS['lift']" in cli_result.stdout
    assert run_cli("verify", path, tmp_path / "lift", *options).exit_code == 0
    assert set(read_with_skip_decoding(tmp_path / "lift/1.0.0", "train")) == {"demo_0", "demo_2"}
    (steps,) = read_with_skip_decoding(tmp_path / "lift/1.0.0", "val").values()
    source = make_robomimic_demo(1)
    assert_same_bits(steps["action"], source["actions"].astype(np.float32))
    assert_same_bits(steps["observation/state"], source["obs/robot0_eef_pos"].astype(np.float32))
    assert_same_bits(decode_images(steps["observation/image"]), source["obs/agentview_image"])
    assert steps["language_instruction"].tolist() == [b"lift it"] * 4
    assert steps["is_last"].tolist() == [False, False, False, True]
    assert "episode_metadata/model_file" not in rb.open(tmp_path / "lift").schema.episode


def test_openx_stores_no_numeric_field_as_string(tmp_path):
    fields = {f"infos/{dtype}": Field(dtype, (300,)) for dtype in NUMERIC_DTYPES}
    fields |= {"infos/contacts": Field("float32", (None, 3)), "infos/depth": Field("uint16", (20, 20))}
    episode_fields = {"episode_metadata/goal": Field("float32", (2,)), "episode_metadata/score": Field("float64")}
    source = make_random_source(FLAT_FIELDS | fields, episode=episode_fields)
    assert_source_contract(configured(source, profile="openx", instruction="go").source)
    output = rb.convert(source, tmp_path / "out", profile="openx", instruction="go", val_fraction=0.25)
    train_episodes, val_episodes = (read_with_skip_decoding(output.path, split) for split in ("train", "val"))
    assert (len(train_episodes), len(val_episodes), train_episodes.keys() & val_episodes.keys()) == (6, 2, set())
    for episode_index, steps in enumerate(dict(sorted((train_episodes | val_episodes).items())).values()):
        assert {path for path, column in steps.items() if column.dtype == object} == {
            "language_instruction",
            "infos/depth",
        }
        has_padding_step = datasets.ALL_ENDINGS[episode_index][0] != datasets.ABSENT
        assert len(steps["action"]) == source.batch.lengths[episode_index] - has_padding_step
    assert rb.open(output).schema.episode["episode_metadata/score"].dtype == "float32"


def test_openx_adds_empty_instruction_if_source_has_none(tmp_path):
    cli_result = run_cli("convert", ALOHA_DIRECTORY / "raw", tmp_path / "out", "--profile", "openx")
    assert "To set an instruction, pass --instruction" in cli_result.stdout
    episodes = read_with_skip_decoding(tmp_path / "out/1.0.0", "all").values()
    assert {text for steps in episodes for text in steps["language_instruction"]} == {b""}


@pytest.mark.parametrize(("instruction", "expected"), [(None, "stack"), ("wave", "wave")])
def test_openx_uses_task_only_without_another_instruction(tmp_path, instruction, expected):
    write_tree(tmp_path / "0.h5", {"action": np.ones((2, 1)), "@task": "stack"})
    steps = configured(tmp_path, profile="openx", instruction=instruction)[0].steps
    assert steps["language_instruction"].tolist() == [expected] * 2


def test_openx_prefers_step_instruction_over_episode_instruction(tmp_path):
    write_tree(tmp_path / "0.h5", {"action": np.ones((2, 1)), "lang": [b"reach", b"lift"], "@instruction": "tidy"})
    assert configured(tmp_path, profile="openx")[0].steps["language_instruction"].tolist() == ["reach", "lift"]


def test_openx_ignores_substring_matches_for_cameras_and_state(tmp_path):
    tree = {f"obs/{name}": make_random_frames(4, seed) for seed, name in enumerate(("front", "laptop", "handle_view"))}
    tree |= {"obs/joints": np.ones((4, 2)), "obs/timestamp": 1.7e9 + np.arange(4), "actions": np.ones((4, 1))}
    observation = configured(write_tree(tmp_path / "0.h5", tree), profile="openx")[0].steps["observation"]
    assert_same_bits(np.asarray(observation["image"]), make_random_frames(4, 0))
    assert "wrist_image" not in observation
    assert_same_bits(observation["state"], np.ones((4, 2), np.float32))


def test_openx_converts_channels_first_cameras_and_top_level_states(tmp_path):
    pixels = make_random_frames(4, size=(32, 40))
    tree = {"rgb": pixels.transpose(0, 3, 1, 2), "states": np.ones((4, 2)), "Actions": np.ones((4, 1))}
    path = write_tree(tmp_path / "0.h5", tree)
    output = rb.convert(path, tmp_path / "out", profile="openx", images="png")
    (steps,) = read_with_skip_decoding(output.path, "train").values()
    assert_same_bits(decode_images(steps["observation/image"]), pixels)
    assert_same_bits(steps["observation/state"], np.ones((4, 2), np.float32))
    assert rb.verify(path, output, profile="openx", images="png")
    (steps,) = read_with_skip_decoding(rb.convert(path, tmp_path / "jpeg", profile="openx").path, "train").values()
    assert steps["observation/image"][0].startswith(b"\xff\xd8")
    assert decode_images(steps["observation/image"]).shape == pixels.shape
    assert rb.open(path).schema.steps["observation/rgb"].shape == (3, 32, 40)
    resized_dataset = rb.open(rb.convert(path, tmp_path / "small", config={"images": {"resize": 16, "codec": "jpeg"}}))
    assert (
        resized_dataset.schema.steps["observation/rgb"].shape,
        resized_dataset.schema.steps["observation/rgb"].codec,
    ) == (
        (16, 16, 3),
        "jpeg",
    )


def test_instruction_option_fills_only_missing_instructions(tmp_path):
    write_tree(tmp_path / "0.h5", {"action": np.ones((2, 1)), "@instruction": np.bytes_("größer".encode())})
    write_tree(tmp_path / "1.h5", {"action": np.ones((2, 1))})
    actual = [episode.steps["language_instruction"].tolist() for episode in configured(tmp_path, instruction="wave")]
    assert actual == [["größer"] * 2, ["wave"] * 2]


@pytest.mark.parametrize("is_mobile", [False, True])
def test_aloha_preset_maps_action_state_and_cameras(tmp_path, is_mobile):
    import h5py

    directory = write_aloha(tmp_path / "demos")
    for file in directory.iterdir() if is_mobile else ():
        with h5py.File(file, "r+") as hdf5_file:
            hdf5_file["base_action"] = np.ones((len(hdf5_file["action"]), 2))
            hdf5_file["base_action_t265"] = np.zeros((len(hdf5_file["action"]), 2))
    output = rb.convert(directory, tmp_path / "out", config="aloha", instruction="fold")
    assert "Rows are not shifted" in str(output)
    steps = read_with_skip_decoding(output.path, "all")["episode_1"]
    assert_same_bits(steps["action"][0], np.float32([150.1] * 14 + [1, 1] * is_mobile))
    assert_same_bits(steps["observation/state"][0], np.float32([100.1] * 14))
    assert_same_bits(decode_images(steps["observation/image"]), make_random_frames(3, 10))
    assert_same_bits(decode_images(steps["observation/wrist_image"]), make_random_frames(3, 11))


def test_libero_preset_rotates_images_and_shifts_actions(tmp_path):
    for text in ("open the drawer", "close it"):
        write_tree(tmp_path / "suite" / f"{text.split()[0]}.hdf5", make_libero_tree(text))
    output = rb.convert(tmp_path / "suite", tmp_path / "out", config="libero")
    assert "rotated by 180 degrees" in str(output)
    assert rb.verify(tmp_path / "suite", output, config="libero")
    steps = read_with_skip_decoding(output.path, "all")["open/demo_1"]
    assert steps["observation/state"].tolist() == [[value] * 8 for value in (100, 101, 102, 103)]
    assert (steps["action"][:, 0].tolist(), steps["reward"].tolist()) == ([101, 102, 103, 104], [0, 0, 0, 1])
    assert_same_bits(decode_images(steps["observation/image"]), make_random_frames(5, 1)[:4, ::-1, ::-1])
    assert_same_bits(decode_images(steps["observation/wrist_image"]), make_random_frames(5, 51)[:4, ::-1, ::-1])
    assert set(steps["language_instruction"]) == {b"open the drawer"}


def test_openx_keeps_encoded_frames_of_third_party_rlds(samples, tmp_path):
    (info_path,) = (samples / "rlds" / "octo-bridge").rglob("dataset_info.json")
    output = rb.open(rb.convert(info_path.parent, tmp_path / "out", profile="openx"))
    assert output.splits == {"train": 25, "val": 25}
    original_frames = rb.open(info_path.parent, split="train")[0].steps["observation"]["image_0"]
    assert list(output[0].steps["observation"]["image"].encoded) == list(original_frames.encoded)
