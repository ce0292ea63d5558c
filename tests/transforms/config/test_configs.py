"""Config files: field rules, image settings, functions, splits and `init`."""

import json
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlds_builders as rb
from rlds_builders.api.dataset import configured
from rlds_builders.episodes import images
from rlds_builders.testing import assert_same_bits, assert_source_contract
from tests.support import datasets
from tests.support.cli_runner import run_cli
from tests.support.datasets import FLAT_FIELDS, make_random_source
from tests.support.demos import make_random_frames, make_robomimic_demo, make_robomimic_tree, write_aloha, write_tree
from tests.support.stock_tfds import read_with_tfds

CONFIG_TEXT = """
steps:
  observation/state: {from: [observation/qpos, observation/qvel], dtype: float32}
  observation/image: {from: observation/images/cam_high, resize: [6, 8], codec: jpeg, quality: 80}
  observation/wrist: observation/images/cam_left_wrist
  action: {dtype: float32}
  language_instruction: {text: "fold: the towel"}
episode:
  episode_metadata/simulated: episode_metadata/sim
drop: observation/images/*low
splits: {train: "train[:2]", test: "train[2:]"}
"""


@pytest.fixture
def demos_directory(tmp_path):
    return write_aloha(tmp_path / "demos")


def write_config(directory, text):
    (directory / "config.yaml").write_text(text)
    return directory / "config.yaml"


def test_config_selects_renames_casts_joins_and_splits(demos_directory, tmp_path):
    config = write_config(tmp_path, CONFIG_TEXT)
    assert_source_contract(configured(demos_directory, config).source)
    cli_result = run_cli("convert", demos_directory, tmp_path / "out", "--config", config, "--workers", 2)
    assert (
        "observation/image: from observation/images/cam_high, resized to 6 x 8, JPEG at quality 80" in cli_result.stdout
    )
    assert "Omitted observation/images/cam_low." in cli_result.stdout
    (episode,) = read_with_tfds(tmp_path / "out" / "1.0.0", "test")
    steps = episode["steps"]
    assert {key: value.shape for key, value in steps["observation"].items()} == {
        "state": (5, 28),
        "image": (5, 6, 8, 3),
        "wrist": (5, 12, 16, 3),
    }
    assert_same_bits(steps["observation"]["state"][1], np.float32([201.1] * 14 + [-201.1] * 14))
    assert_same_bits(steps["observation"]["wrist"], make_random_frames(5, 21))
    assert (steps["action"].dtype, steps["language_instruction"][4]) == (np.float32, b"fold: the towel")
    assert episode["episode_metadata"] == {"simulated": False}


def test_verify_accepts_only_the_changes_of_the_config(demos_directory, tmp_path):
    config = write_config(tmp_path, CONFIG_TEXT)
    output = rb.convert(demos_directory, tmp_path / "out", config=config, shuffle=3).path
    assert rb.open(output).source.info.provenance.changes[0]["config"]["drop"] == ["observation/images/*low"]
    assert run_cli("verify", demos_directory, output, "--config", config).exit_code == 0
    assert run_cli("verify", output, demos_directory, "--config", config).exit_code == 0
    unconfigured_result = run_cli("verify", demos_directory, output)
    assert (
        unconfigured_result.exit_code,
        "pass the same --config and options to verify" in unconfigured_result.stdout,
    ) == (1, True)
    for old_text, new_text in [("80", "81"), ("towel", "shirt"), (":2]", ":1]"), ("[6, 8]", "[6, 8], flip: vertical")]:
        assert not rb.verify(
            demos_directory, output, config=write_config(tmp_path, CONFIG_TEXT.replace(old_text, new_text))
        ), new_text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "edit_pixels"),
    [
        ({}, lambda pixels: pixels),
        ({"flip": "vertical"}, lambda pixels: pixels[:, ::-1]),
        ({"flip": "horizontal"}, lambda pixels: pixels[:, :, ::-1]),
        ({"rotate": 180}, lambda pixels: pixels[:, ::-1, ::-1]),
        ({"rotate": 90}, lambda pixels: np.rot90(pixels, 1, (1, 2))),
        ({"rotate": 270, "flip": "vertical"}, lambda pixels: np.rot90(pixels[:, ::-1], 3, (1, 2))),
        ({"channel_order": "bgr"}, lambda pixels: pixels[..., ::-1]),
    ],
)
def test_image_settings_apply_only_the_requested_edit(demos_directory, tmp_path, settings, edit_pixels):
    plain_conversion = rb.convert(demos_directory, tmp_path / "plain")
    for name, source in {"a": demos_directory, "b": plain_conversion}.items():
        output = rb.open(rb.convert(source, tmp_path / name, config={"images": settings}))
        assert_same_bits(
            np.asarray(output[0].steps["observation"]["images"]["cam_high"]), edit_pixels(make_random_frames(4))
        )
        assert output.source.info.provenance.changes == ([{"config": {"images": settings}}] if settings else [])


def test_images_jpeg_encodes_once_and_skips_depth_and_labels(tmp_path):
    tree = {"action": np.ones((2, 1)), "obs/top": make_random_frames(2), "obs/seg": make_random_frames(2)[..., :1]}
    write_tree(tmp_path / "0.h5", tree | {"obs/range": make_random_frames(2)[..., :1].astype(np.uint16)})
    assert run_cli("convert", tmp_path, tmp_path / "a", "--images", "jpeg").exit_code == 0
    first_observation = rb.open(tmp_path / "a")[0].steps["observation"]
    assert {key: camera.field.codec for key, camera in first_observation.items()} == {
        "top": "jpeg",
        "seg": "png",
        "range": "png",
    }
    assert first_observation["top"].encoded[0] == images.encode_image(
        make_random_frames(2)[0], first_observation["top"].field
    )
    assert run_cli("verify", tmp_path, tmp_path / "a", "--images", "jpeg").exit_code == 0
    assert not rb.verify(tmp_path, tmp_path / "a")

    second_observation = rb.open(rb.convert(tmp_path / "a", tmp_path / "b", images="jpeg"))[0].steps["observation"]
    assert list(second_observation["top"].encoded) == list(first_observation["top"].encoded)
    assert rb.verify(tmp_path / "a", rb.convert(tmp_path / "a", tmp_path / "c", images="png"))
    robomimic_conversion = rb.convert(tmp_path, tmp_path / "d" / "d.hdf5", "robomimic", images="jpeg")
    assert rb.verify(tmp_path, robomimic_conversion, images="jpeg")


def test_config_derives_two_fields_from_one_camera(demos_directory):
    rules = {"a": {"from": "observation/images/cam_low", "codec": "jpeg"}, "b": "observation/images/cam_low"}
    episode = configured(demos_directory, {"steps": rules, "keep": []})[0]
    assert set(episode.steps) == {"a", "b", "discount", "is_first", "is_last", "is_terminal"}
    assert (episode.steps["a"].field.codec, episode.steps["b"].tolist()) == ("jpeg", make_random_frames(4, 2).tolist())


def test_config_renames_groups_and_their_masks(tmp_path):
    path = write_tree(tmp_path / "a.hdf5", make_robomimic_tree({0: make_robomimic_demo(0)}))
    rules = {"seen": "observation", "all": ["states", "dones"], "samples": "episode_metadata/num_samples"}
    steps = configured(path, {"steps": rules})[0].steps
    assert (set(steps["seen"]), steps["samples"].tolist()) == ({"agentview_image", "robot0_eef_pos"}, [4] * 5)
    assert {key: mask.tolist() for key, mask in steps["present"].items()} == {"all": [True] * 4 + [False]}


def test_shift_pairs_each_observation_with_the_next_action(demos_directory):
    dataset = configured(demos_directory, {"shift": "observation/qvel"})
    assert_source_contract(dataset.source)
    steps = dataset[1].steps
    assert [steps["observation"]["qpos"][:, 0].tolist(), steps["action"][:, 0].tolist()] == [
        [100.1, 101.1, 102.1],
        [151.1, 152.1, 0],
    ]
    assert steps["present"]["observation"]["qvel"].tolist() == [True, True, False]
    assert dataset[1]["ending/final_observation"] == "recorded"


def test_config_rule_accepts_field_that_only_later_episodes_have(tmp_path):
    demos = {index: make_robomimic_demo(index) for index in range(6)}
    demos[5]["next_obs/robot0_eef_pos"] = demos[5]["next_obs/robot0_eef_pos"] + 1
    dataset = configured(
        write_tree(tmp_path / "a.hdf5", make_robomimic_tree(demos)), {"steps": {"then": "next_observation"}}
    )
    assert dataset[5].steps["then"]["robot0_eef_pos"][0, 0] == 502.1


def test_config_drops_space_that_no_longer_matches():
    source = make_random_source(metadata={"observation_space": "a", "action_space": "b"})
    assert configured(source, {"steps": {"action": {"dtype": "float64"}}}).metadata == {"observation_space": "a"}


FUNCTION_MODULE_TEXT = """
from pathlib import Path

(Path(__file__).parent / "imported").touch()


def double_actions(episode):
    episode.steps["action"] *= 2
    return episode
"""


def test_config_function_runs_from_config_but_not_from_provenance(demos_directory, tmp_path):
    (tmp_path / "changes.py").write_text(FUNCTION_MODULE_TEXT)
    config = write_config(tmp_path, "function: changes.py:double_actions\nsteps: {action: {dtype: float32}}")
    output = rb.convert(demos_directory, tmp_path / "out", config=config, workers=2)
    assert rb.open(output)[2].steps["action"][0, 0] == np.float32(500.2)
    assert rb.verify(demos_directory, output, config=config)
    assert_source_contract(configured(demos_directory, config).source)

    (tmp_path / "imported").unlink()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        assert not rb.verify(demos_directory, output)
        rb.convert(output, tmp_path / "copy", images="jpeg")
    assert not (tmp_path / "imported").exists()


@given(episode_count=st.integers(1, 30), fraction=st.floats(0, 0.99), seed=st.integers(0, 3))
def test_val_fraction_is_disjoint_and_leaves_training_episodes(episode_count, fraction, seed):
    source = make_random_source(endings=datasets.ALL_ENDINGS[:1] * episode_count, seed=seed)
    splits = configured(source, val_fraction=fraction).source.info.splits
    assert sorted(np.concatenate(list(splits.values()))) == list(range(episode_count))
    assert len(splits["train"])
    assert abs(len(splits.get("val", ())) - fraction * episode_count) <= 1
    assert ("val" in splits) == (fraction > 0 and episode_count > 1)


def test_val_fraction_keeps_chunks_of_an_episode_in_one_split(demos_directory, tmp_path):
    output = rb.convert(demos_directory, tmp_path / "out", split_episodes=1, val_fraction=0.4)
    train_ids, val_ids = (
        {episode["episode_id"].split("/")[0] for episode in rb.open(output, split=name)} for name in ("train", "val")
    )
    assert (len(train_ids), len(val_ids), train_ids & val_ids) == (2, 1, set())
    assert rb.verify(demos_directory, output, val_fraction=0.4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("step: {}", "line 1: step: unknown key. Did you mean steps?"),
        ("steps:\n  a: {form: action}", "line 2: steps.a.form: unknown key. Did you mean from?"),
        ("steps: {a: observation/qpoz}", "steps.a: there is no field observation/qpoz. Did you mean observation/qpos?"),
        ("drop: [reward]", "drop: there is no field reward"),
        ("drop: ['secert*']", "drop: there is no field secert"),
        ("drop: [is_last]", "part of RLDS's structure"),
        ("steps: {action: {dtype: float}}", "line 1: steps.action.dtype: expected one of bool"),
        ("steps: {action: {flip: vertical}}", "flip applies only to image fields of steps"),
        ("steps: {observation: action}", "both a value and the group"),
        ("steps: {a: {text: b, from: action}}", "cannot have any other key"),
        ("images: {rotate: 45}", "line 1: images.rotate: expected 0, 90, 180 or 270"),
        ("images: {quality: 50}", "`quality: 50` requires `codec: jpeg`; got no codec"),
        (
            "steps: {a: {from: [observation/qpos, observation/qvel], dtype: text}}",
            "`dtype: text` is invalid for joining observation/qpos, observation/qvel; expected a numeric dtype",
        ),
        ("images: {resize: 640x480}", "line 1: images.resize: expected [height, width]"),
        ("splits: {a: 'train[:2]', b: 'train[1:]'}", "episode 1 is in a and b"),
        ("val_fraction: 10", "less than 1"),
        ("function: nowhere.py:f", "nowhere.py:f cannot be loaded"),
        ("options: {mask: train}", "no option mask"),
    ],
)
def test_convert_rejects_invalid_config_before_writing(demos_directory, tmp_path, text, message):
    cli_result = run_cli("convert", demos_directory, tmp_path / "out", "--config", write_config(tmp_path, text))
    assert (cli_result.exit_code, (tmp_path / "out").exists()) == (2, False)
    assert message in cli_result.stderr


@pytest.mark.parametrize(("value", "dtype"), [(0.5, "int32"), (300.0, "uint8"), (1e300, "float32")])
def test_config_cast_rejects_unrepresentable_value(tmp_path, value, dtype):
    source = make_random_source(FLAT_FIELDS | {"action": rb.Field("float64", (2,))})
    source.batch.steps["action"][:] = value
    with pytest.raises(rb.DataError, match="field action: expected"):
        rb.convert(source, tmp_path / "out", config={"steps": {"action": {"dtype": dtype}}})


def test_init_writes_config_that_changes_nothing_until_edited(demos_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "--config demos.yaml" in run_cli("init", demos_directory).stdout
    text = (tmp_path / "demos.yaml").read_text()
    assert "observation/images/cam_high}  # uint8 (12, 16, 3), an image" in text
    assert rb.verify(demos_directory, rb.convert(demos_directory, "plain", config="demos.yaml"))
    assert run_cli("init", demos_directory).exit_code == 2

    example_prefixes = ("  # ", "# shift", "# instruction", "# profile", "# splits", "# keep: [")
    edited_lines = [
        line.replace("# ", "", 1) if line.startswith(example_prefixes) else line for line in text.splitlines()
    ]
    assert rb.open(
        rb.convert(demos_directory, "edited", config=write_config(tmp_path, "\n".join(edited_lines)))
    ).splits.keys() == {
        "train",
        "val",
        "test",
    }


def test_init_escapes_data_keys_that_would_inject_config_keys(tmp_path):
    path = write_tree(
        tmp_path / "0.h5", {"obs": np.ones(2), "action": np.ones((2, 1)), "x\nfunction: os:getcwd\n#": np.ones(2)}
    )
    assert rb.verify(
        path, rb.convert(path, tmp_path / "out", config=write_config(tmp_path, run_cli("init", path, "-").stdout))
    )


def test_init_writes_builder_that_tfds_builds(demos_directory, tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    builder_directory = tmp_path / "shared" / "towel_demos"
    assert run_cli("init", demos_directory, builder_directory, "--builder").exit_code == 0
    assert not any(str(tmp_path) in file.read_text() for file in builder_directory.iterdir())
    (builder_directory / "config.yaml").write_text(CONFIG_TEXT)
    (tmp_path / "manual").mkdir()
    moved_demos = demos_directory.rename(tmp_path / "manual" / "demos")
    monkeypatch.syspath_prepend(builder_directory.parent)
    __import__("towel_demos.towel_demos_dataset_builder")
    builder = sys.modules["towel_demos.towel_demos_dataset_builder"].Builder(data_dir=tmp_path / "data")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(manual_dir=moved_demos.parent, try_download_gcs=False)
    )
    assert rb.verify(moved_demos, tmp_path / "data" / "towel_demos", config=builder_directory / "config.yaml")
    info = json.loads((tmp_path / "data/towel_demos/1.0.0/dataset_info.json").read_text())
    assert info["description"].startswith("3 episodes")
