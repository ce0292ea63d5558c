"""Integration tests in which LeRobot itself loads and edits exported datasets."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.episodes import columns
from rlds_builders.episodes.headers import count_actions
from rlds_builders.episodes.schema import Field
from tests.support import demos
from tests.support.dataset_scan import scan_dataset
from tests.support.datasets import FLAT_FIELDS, make_random_source, read_all_episodes
from tests.support.lerobot import write_camera_demos

LEROBOT_PYTHON = os.environ.get("RLDS_BUILDERS_LEROBOT")
pytestmark = [
    pytest.mark.integration,
    pytest.mark.skipif(
        not LEROBOT_PYTHON, reason="RLDS_BUILDERS_LEROBOT is not set to a Python interpreter with LeRobot"
    ),
]

UNUSUAL_FIELDS = FLAT_FIELDS | {
    "observation": Field("float32", (2, 3)),
    "depth": Field("uint16", (8, 8, 1), image=True),
    "far_depth": Field("float32", (8, 8, 1), image=True),
    "image_features": Field("float32", (4,)),
    "infos/message": Field("text"),
    "infos/blob": Field("bytes"),
}


def run_lerobot_script(script, root):
    environment_variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment_variables |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(root.with_name("hf"))}
    process = subprocess.run(
        [LEROBOT_PYTHON, Path(__file__).with_name(script), root],
        env=environment_variables,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr[-3000:]


def assert_same_cameras(loaded_arrays, dataset, names, tolerance=2):
    """Compare the cameras `names` within `tolerance`: decoders round colors differently, and depth by a millimeter."""
    for name in names:
        frames = np.concatenate([episode.steps["observation"]["images"][name] for episode in dataset])
        loaded_frames = np.moveaxis(loaded_arrays[f"observation.images.{name}"], 1, -1) * (
            255 if frames.dtype == np.uint8 else 1
        )
        np.testing.assert_allclose(loaded_frames, frames, atol=tolerance, err_msg=name)


def assert_lerobot_loads_export(export_input, directory, paths, tasks, **options):
    """Export `export_input`, and compare what LeRobot loads with it. `paths` maps LeRobot keys to field paths."""
    source = scan_dataset(rb.open(export_input).source)
    root = rb.convert(export_input, directory / "export", "lerobot", fps=10, **options).path
    run_lerobot_script("lerobot_load_script.py", root)
    batch, train_indices = read_all_episodes(source), np.sort(source.info.splits["train"])
    steps, action_counts = batch.steps, count_actions(source.index.headers)[train_indices]
    action_rows, first_row_count = (
        columns.concatenate_ranges(batch.starts[train_indices], action_counts),
        action_counts[0],
    )
    for name, rows in {
        "full": action_rows,
        "subset": action_rows[first_row_count:],
        "merged": [*action_rows, *action_rows[first_row_count:]],
    }.items():
        loaded_arrays = dict(np.load(directory / f"{name}.npz"))
        assert loaded_arrays["task"].tolist() == np.broadcast_to(tasks, len(steps["action"]))[rows].tolist()
        assert loaded_arrays["index"].tolist() == list(range(len(rows)))
        for key, path in paths.items():
            expected, loaded_values = steps[path][rows].astype(np.float64), loaded_arrays[key]
            if source.schema.steps[path].image:
                expected /= 255 if steps[path].dtype == np.uint8 else 1
                loaded_values = np.moveaxis(loaded_values, 1, -1)
            np.testing.assert_allclose(loaded_values, expected, rtol=1e-6, err_msg=key)
            values = expected.reshape(-1, expected.shape[-1] if expected.ndim > 1 else 1)
            for statistic_name in ("mean", "std", "min", "max"):
                expected_statistic, tolerance = (
                    getattr(values, statistic_name)(axis=0),
                    2e-4 if path == "far_depth" else 1e-9,
                )
                actual_statistic = loaded_arrays[f"{key}:{statistic_name}"].ravel()
                np.testing.assert_allclose(
                    actual_statistic, expected_statistic, tolerance, tolerance, err_msg=f"{name} {key} {statistic_name}"
                )
    assert "action" in loaded_arrays["policy_features"]
    return loaded_arrays


def test_lerobot_loads_aloha_export(tmp_path):
    paths = {"action": "action", "observation.state": "observation/qpos"}
    paths["observation.images.cam_high"] = "observation/images/cam_high"
    assert_lerobot_loads_export(
        demos.write_aloha(tmp_path / "aloha"), tmp_path, paths, "fold it", instruction="fold it"
    )


def test_lerobot_loads_export_with_depth_matrices_and_unsupported_fields(tmp_path):
    source = make_random_source(UNUSUAL_FIELDS)
    for path, field in UNUSUAL_FIELDS.items():
        if field.dtype == "float32":
            source.batch.steps[path][:] = np.random.default_rng(0).uniform(0.1, 5, source.batch.steps[path].shape)
    paths = {key: key for key in ("observation", "action", "depth", "far_depth")} | {"next.reward": "reward"}
    assert_lerobot_loads_export(rb.convert(source, tmp_path / "odd").path, tmp_path, paths, "")


def test_lerobot_loads_robomimic_export(tmp_path, samples):
    paths = {"action": "action", "next.reward": "reward", "observation.object": "observation/object"}
    source = rb.open(samples / "robomimic/tfds-ph-lift/lift_low_dim.hdf5").source
    # The sample's `train` split has only one episode.
    source = source.with_info(splits={"train": np.arange(len(source))})
    loaded_arrays = assert_lerobot_loads_export(source, tmp_path, paths, "")
    state_columns = [loaded_arrays[f"observation.robot0_{name}"] for name in ("eef_pos", "eef_quat", "gripper_qpos")]
    assert np.array_equal(loaded_arrays["observation.state"], np.hstack(state_columns))


def test_lerobot_loads_octo_bridge_export(tmp_path, samples):
    dataset = rb.open(samples / "rlds/octo-bridge/bridge_dataset/1.0.0")[::4]  # This selects episodes of both splits.
    paths = {"action": "action", "observation.state": "observation/state"}
    paths["observation.images.image_0"] = "observation/image_0"
    tasks = read_all_episodes(dataset.source).steps["language_instruction"]
    assert len(set(tasks)) == 4
    assert_lerobot_loads_export(dataset, tmp_path, paths, tasks)
    (tmp_path / "val").mkdir()
    run_lerobot_script(
        "lerobot_load_script.py", shutil.copytree(tmp_path / "export/splits/val", tmp_path / "val/export")
    )
    val_episodes = dataset[dataset.source.info.splits["val"].tolist()]
    expected_actions = np.concatenate([episode.steps["action"] for episode in val_episodes])
    assert np.array_equal(np.load(tmp_path / "val/full.npz")["action"], expected_actions)
    assert rb.verify(dataset, rb.convert(tmp_path / "export", tmp_path / "back"))


@pytest.mark.parametrize("codec", ["av1", "h264"])
def test_lerobot_loads_encoded_trimmed_and_merged_video(codec, tmp_path):
    def trim_steps(steps):
        return {name: trim_steps(rows) if isinstance(rows, dict) else rows[3:] for name, rows in steps.items()}

    video_conversion = rb.convert(
        write_camera_demos(tmp_path / "demos"), tmp_path / "video", "lerobot", fps=30, codec=codec
    )
    trimmed_dataset = rb.merge([video_conversion] * 6).map(lambda episode: trim_steps(episode.steps))
    assert "Copied the video" in str(rb.convert(trimmed_dataset, tmp_path / "export", "lerobot"))
    run_lerobot_script("lerobot_load_script.py", tmp_path / "export")
    assert_same_cameras(np.load(tmp_path / "full.npz"), trimmed_dataset, ["top", "wrist"])
    assert_same_cameras(np.load(tmp_path / "merged.npz"), [*trimmed_dataset, *trimmed_dataset[1:]], ["top", "wrist"])


def test_open_and_export_dataset_written_by_lerobot(tmp_path):
    run_lerobot_script("lerobot_write_script.py", tmp_path / "reference")
    dataset, loaded_arrays = rb.open(tmp_path / "reference"), np.load(tmp_path / "reference.npz")
    cameras = ["video", "image", "depth_video", "depth_image"]
    assert_same_cameras(loaded_arrays, dataset, cameras)
    assert np.array_equal(np.concatenate([episode.steps["action"] for episode in dataset]), loaded_arrays["action"])
    assert [task for episode in dataset for task in episode.steps["language_instruction"]] == loaded_arrays[
        "task"
    ].tolist()
    assert (dataset.schema.fps, dataset.schema.steps["action"].names) == (10, ("lift", "grip"))
    conversion = rb.convert(dataset[1:], tmp_path / "export", "lerobot")
    assert "Copied the video of observation/images/video, observation/images/depth_video " in str(conversion)
    assert rb.verify(dataset[1:], conversion)
    run_lerobot_script("lerobot_load_script.py", conversion.path)
    assert_same_cameras(np.load(tmp_path / "full.npz"), dataset[1:], cameras)


def test_conversion_usage_examples_run_in_lerobot(tmp_path):
    conversion = rb.convert(make_random_source(FLAT_FIELDS), tmp_path / "export", "lerobot", fps=10, val_fraction=0.25)
    assert len(conversion.usage) == 2
    environment_variables = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hf"), "PYTHONPATH": ""}
    process = subprocess.run(
        [LEROBOT_PYTHON, "-c", "\n".join(conversion.usage)], env=environment_variables, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr[-3000:]
