"""Operations as flags and config keys, on stored formats, and their error cases."""

import inspect
import json
import shlex

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.cli.options import ChangeOptionGroup
from rlds_builders.configuration.config_model import get_config_model
from rlds_builders.configuration.options import list_change_options
from rlds_builders.episodes import images, video
from rlds_builders.episodes.headers import ABSENT, RECORDED
from rlds_builders.episodes.rollout import Rollout
from rlds_builders.episodes.schema import Field, Schema
from tests.support.cli_runner import run_cli
from tests.support.datasets import BatchBackedSource, make_random_source, make_source_from_rollouts
from tests.support.idle_episodes import make_idle_source
from tests.support.lerobot import write_camera_demos


@pytest.fixture(scope="module")
def stored_path(tmp_path_factory):
    return rb.convert(make_idle_source("delta"), tmp_path_factory.mktemp("cleaning") / "demos").path


@pytest.fixture(scope="module")
def video_dataset(tmp_path_factory):
    """A LeRobot video dataset in which each episode has three idle steps at its start and two at its end."""

    def add_idle_steps(episode):
        joint_positions = np.clip(np.arange(len(episode)), 2, len(episode) - 3)[:, None] + np.float32([20, 50, 80])
        episode.steps["action"] = episode.steps["observation"]["qpos"] = joint_positions / 100
        return episode

    demos_path = write_camera_demos(tmp_path_factory.mktemp("video_demos") / "demos")
    conversion = rb.convert(
        rb.open(demos_path).map(add_idle_steps), demos_path.with_name("video"), "lerobot", fps=30, images="video"
    )
    return rb.open(conversion, restore=False)


def test_change_options_match_flags_config_keys_and_keywords():
    assert set(ChangeOptionGroup.list_parameters()) == set(list_change_options())
    assert list_change_options().keys() - get_config_model().model_fields.keys() == {"config", "resize"}
    for function in (rb.convert, rb.verify):
        assert inspect.signature(function).parameters.keys() >= list_change_options().keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "config"),
    [
        ("--exclude 1,3-4 --exclude 7", "exclude: [1, 3-4, 7]"),
        ("--top-return 50%", "top_return: 0.5"),
        ("--trim-idle --every 2 --combine sum", "{trim_idle: true, every: 2, combine: sum}"),
        ("--drop-noops --invert-gripper -1", "{drop_noops: true, invert_gripper: -1}"),
        ("--binarize-gripper 2 --reward-shift -1", "{binarize_gripper: [2], reward_shift: -1}"),
        ("--to-deltas 0-1 --relative-to observation/state", "{to_deltas: 0-1, relative_to: observation/state}"),
    ],
)
def test_verify_accepts_only_the_applied_operation(options, config, stored_path, tmp_path):
    output_path, options = tmp_path / "out", shlex.split(options)
    (tmp_path / "clean.yaml").write_text(config)
    assert run_cli("convert", stored_path, output_path, *options).exit_code == 0
    assert run_cli("verify", stored_path, output_path, *options).exit_code == 0
    assert rb.verify(output_path, stored_path, config=tmp_path / "clean.yaml")
    assert "has the changes" in str(rb.verify(stored_path, output_path))
    assert not rb.verify(stored_path, output_path, config=tmp_path / "clean.yaml", reward_scale=2)
    assert not rb.check(output_path).errors


@pytest.mark.slow
@pytest.mark.parametrize("format", ["minari", "d4rl", "hdf5", "lerobot", "envlogger", "robomimic"])
def test_convert_exports_cleaned_data_to_each_format(format, stored_path, tmp_path):
    changes = {"exclude": 2, "trim_idle": True, "every": 2, "combine": "sum"}
    conversion = rb.convert(stored_path, tmp_path / "out-v0", format, **changes)
    assert rb.verify(stored_path, conversion, **changes) and rb.open(conversion).schema.fps == 4


def test_every_on_deltas_fails_with_working_remedies(stored_path, tmp_path):
    cli_result = run_cli("convert", stored_path, tmp_path / "out", "--every", 2)
    assert cli_result.exit_code == 2 and "dimensions 0,1" in cli_result.stderr and not (tmp_path / "out").exists()
    remedies = [line.split()[:2] for line in cli_result.stderr.splitlines() if line.startswith("  --")]
    assert len(remedies) == 3
    for remedy in remedies:
        assert run_cli("convert", stored_path, tmp_path / "out", "--every", 2, *remedy, "--overwrite").exit_code == 0


def test_to_deltas_marks_smooth_actions_as_deltas_for_later_operations():
    sinusoidal_actions = np.sin(np.arange(90)[:, None] / 15 + [0, 1])
    dataset = rb.from_episodes([{"observation": np.zeros(90), "action": sinusoidal_actions}])
    assert len(dataset.every(2)[0]) == 45
    with pytest.raises(rb.UsageError, match="combine='sum'"):
        dataset.to_deltas([0, 1]).every(2)


def test_drop_noops_requires_combine_for_small_nonzero_deltas():
    action = np.float32([[1, -1], [-0.8, 0.7], [0.001, 0], [0.001, 0], [0.6, 0.2], [-0.3, -0.5]])
    dataset = rb.from_episodes([{"observation": np.zeros(6), "action": action}])
    with pytest.raises(rb.UsageError, match="combine='sum'"):
        dataset.drop_noops()
    summed_actions = dataset.drop_noops(combine="sum")[0].steps["action"]
    assert len(summed_actions) == 4 and np.allclose(summed_actions.sum(axis=0), action.sum(axis=0))


def test_trim_idle_and_drop_noops_keep_and_report_stationary_episode():
    def clear_actions_of_episode_3(episode):
        episode.steps["action"][:] *= episode["episode_index"] != 3
        return episode

    dataset = rb.Dataset(make_idle_source("delta")).map(clear_actions_of_episode_3)[2:]
    for cleaned_dataset in (dataset.trim_idle(), dataset.drop_noops()):
        assert len(cleaned_dataset[1]) == len(dataset[1]) and "unless you exclude them: 3." in str(
            cleaned_dataset.notes
        )


def test_every_moves_third_party_terminal_flag_to_last_kept_step():
    source = make_idle_source("absolute", endings=[(ABSENT, True, False)] * 3)
    batch = source.batch.take(np.arange(3))
    batch.episode, batch.steps["is_terminal"] = {}, batch.steps["is_last"]
    subsampled_dataset = rb.Dataset(BatchBackedSource(batch, Schema(source.schema.steps))).every(4)
    for episode in subsampled_dataset:
        assert np.flatnonzero(episode.steps["is_terminal"]).tolist() == [len(episode) - 1]
    assert subsampled_dataset.table()["ending"].to_pylist() == ["terminated"] * 3


def test_every_handles_empty_episodes_and_all_field_types():
    fields = {
        "observation/points": Field("float32", (None, 2)),
        "observation/image": Field("uint8", (8, 8, 3), image=True),
        "action": Field("int64"),
        "reward": Field("bool"),
    }
    dataset = rb.Dataset(make_random_source(fields, [(RECORDED, True, False)] * 3, action_counts=[7, 0, 1]))
    subsampled_dataset = dataset.every(3)
    assert subsampled_dataset.table()["return"] == dataset.table()["return"]
    assert np.array_equal(
        subsampled_dataset[0].steps["observation"]["image"], dataset[0].steps["observation"]["image"][[0, 3, 6, 7]]
    )
    assert list(map(len, subsampled_dataset)) == [4, 1, 2]
    with pytest.raises(rb.UsageError, match="expected floating-point actions, found action as int64"):
        dataset.trim_idle()


def test_trim_idle_copies_encoded_video(video_dataset, tmp_path):
    conversion = rb.convert(video_dataset, tmp_path / "out", "lerobot", trim_idle=True)
    assert "Copied the video of observation/images/top, observation/images/wrist" in str(conversion)
    for original_episode, trimmed_episode in zip(video_dataset, rb.open(conversion, restore=False), strict=True):
        assert np.array_equal(
            original_episode["steps/observation/images/top"][3:-2], trimmed_episode["steps/observation/images/top"]
        )
    assert rb.verify(video_dataset, conversion, trim_idle=True)


def test_operations_decode_no_frames(video_dataset, tmp_path, monkeypatch):
    jpeg_conversion = rb.convert(video_dataset, tmp_path / "jpeg", images="jpeg")
    monkeypatch.setattr(video.VideoFrameReader, "iter_frames", None)
    monkeypatch.setattr(images, "decode_image", None)
    assert len(video_dataset.trim_idle().every(2).to_deltas(0)[0]) == 5
    conversion = rb.convert(jpeg_conversion, tmp_path / "out", trim_idle=True, instructions={0: "go"})
    original_frames, trimmed_frames = (
        rb.open(path)[0]["steps/observation/images/top"].encoded for path in (jpeg_conversion, conversion)
    )
    assert trimmed_frames.tolist() == original_frames[3:-2].tolist()


def test_operations_update_rate_timestamps_and_stored_statistics(video_dataset, tmp_path):
    original_metadata = json.dumps(video_dataset.metadata)
    cleaned_dataset = rb.open(rb.convert(video_dataset, tmp_path / "out", exclude=1, trim_idle=True, every=2))
    metadata, actions = (
        cleaned_dataset.metadata,
        np.concatenate([episode.steps["action"] for episode in cleaned_dataset]),
    )
    assert cleaned_dataset.schema.fps == metadata["fps"] == metadata["info"]["fps"] == 15
    assert (metadata["info"]["total_episodes"], metadata["info"]["total_frames"]) == (2, 9)
    assert np.allclose(cleaned_dataset[0].steps["timestamp"], np.arange(5) / 15)
    assert np.allclose(metadata["stats"]["action"]["mean"], actions.mean(axis=0))
    assert metadata["stats"]["action"]["count"] == [9] and "observation.images.top" not in metadata["stats"]
    assert json.dumps(video_dataset.metadata) == original_metadata


def test_operations_update_bounds_spaces_scores_and_reward_statistics():
    action, reward = np.float32([[1, 0], [0.5, 0], [-1, 1], [-0.5, 1]]), np.float32([0, 1, 1, 0])
    episode_fields = {"episode_metadata/rewards_sum": 2.0, "episode_metadata/rewards_max": 1.0}
    declared_schema = Schema(
        {"action": Field("float32", (2,), bounds=(-1, 1)), "reward": Field("float32", bounds=(0, 1))}
    )
    metadata = {"action_space": "box", "ref_min_score": 0.0, "ref_max_score": 4.0}
    rollout = Rollout("a", 4, ABSENT, {"action": action, "reward": reward}, episode_fields)
    dataset = rb.Dataset(make_source_from_rollouts([rollout], declared_schema, metadata=metadata))
    for changed_dataset in (dataset.every(2, combine="sum", delta_dims=0), dataset.to_deltas(0)):
        assert np.array_equal(changed_dataset.schema.steps["action"].bounds, [[-2, -1], [2, 1]])
        assert "action_space" not in changed_dataset.metadata
    scaled_dataset, shifted_dataset = dataset.scale_rewards(-3), dataset.scale_rewards(shift=1)
    assert scaled_dataset.schema.steps["reward"].bounds == (-3, 0) and scaled_dataset.metadata["action_space"] == "box"
    assert scaled_dataset.normalized_score().tolist() == dataset.normalized_score().tolist() == [50]
    assert shifted_dataset[0].metadata["episode_metadata"] == {"rewards_sum": 6, "rewards_max": 2}
    with pytest.raises(rb.UsageError, match="ref_min_score"):
        shifted_dataset.normalized_score()


def test_action_dimensions_resolve_names_and_field_paths():
    steps = {"action/arm": np.float32([[1, 2], [3, 5]]), "action/gripper": np.float32([-1, 1])}
    declared_schema = Schema({"action/arm": Field("float32", (2,), names=("x", "y"))})
    dataset = rb.Dataset(make_source_from_rollouts([Rollout("a", 2, ABSENT, steps)], declared_schema))
    action = dataset.to_deltas("y").invert_gripper("action/gripper")[0].steps["action"]
    assert (action["arm"].tolist(), action["gripper"].tolist()) == ([[1, 0], [3, 3]], [1, -1])
    with pytest.raises(rb.UsageError, match=r"no dimension -1.*x, y, action/gripper"):
        dataset.invert_gripper()


def test_to_deltas_subtracts_relative_to_field():
    absolute_dataset, delta_dataset = rb.Dataset(make_idle_source("absolute")), rb.Dataset(make_idle_source("delta"))
    for actual, expected in zip(
        absolute_dataset.to_deltas("0-1", relative_to="observation/state"), delta_dataset, strict=True
    ):
        assert np.allclose(actual.steps["action"], expected.steps["action"])


def test_operations_on_subset_use_original_episode_numbers(stored_path):
    subset = rb.open(stored_path)[4:]
    assert subset.exclude([5]).exclude(np.array([7])).table()["episode"].to_pylist() == [4, 6]
    assert subset.with_instructions({0: "a", 5: "b"}).table()["instruction"].to_pylist() == [
        "reach",
        "b",
        "reach",
        "reach",
    ]
    with pytest.raises(rb.UsageError, match="no episode 0 among these 4"):
        subset.exclude([0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--exclude 3,8", "no episode 8"),
        ("--exclude -1", "no episode -1"),
        ("--exclude 0-7", "all 8 episodes are excluded"),
        ("--exclude 5-2", "expected a range"),
        ("--exclude three", "valid integer"),
        ("--top-return 10", "less than or equal to 1"),
        ("--every 0", "greater than or equal to 1"),
        ("--every 2 --combine sum --delta-dims none", "combine is sum, but no action dimension is a delta"),
        ("--invert-gripper 3", "no dimension 3"),
        ("--reward-scale nan", "finite"),
        ("--relative-to observation/state", "--to-deltas"),
        ("--to-deltas 0-2 --relative-to observation/state", "3 or more"),
        ("--instructions missing.csv", "no such file"),
    ],
)
def test_convert_rejects_invalid_operation_flags(options, message, stored_path, tmp_path):
    cli_result = run_cli("convert", stored_path, tmp_path / "out", *options.split())
    assert cli_result.exit_code == 2 and message in cli_result.stderr
