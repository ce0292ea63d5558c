import json
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlds_builders as rb
from rlds_builders.episodes import batch as batch_module
from rlds_builders.episodes.headers import ABSENT, RECORDED
from rlds_builders.episodes.rollout import Rollout
from rlds_builders.episodes.schema import TEXT, Field, flatten_tree
from rlds_builders.rlds.source import RldsSource
from tests.support.cli_runner import run_cli
from tests.support.dataset_scan import scan_dataset
from tests.support.datasets import (
    ALL_ENDINGS,
    FLAT_FIELDS,
    make_counter_source,
    make_random_source,
    make_source_from_rollouts,
)


def collect_valid_values(dataset, path):
    segments = []
    for episode, final_observation in zip(dataset, scan_dataset(dataset).info.headers["final"], strict=True):
        steps = flatten_tree(episode.steps)
        is_last_step_valid = final_observation == ABSENT or (
            final_observation == RECORDED and path.split("/")[0] == "observation"
        )
        is_valid = np.arange(len(episode)) < len(episode) - (not is_last_step_valid)
        segments.append(steps[path][is_valid & steps.get(f"present/{path}", True)])
    return np.concatenate(segments).astype(np.float64)


def assert_equals_numpy(dataset, **options):
    stats = dataset.stats(**options)
    assert stats
    for path, actual in stats.items():
        values = collect_valid_values(dataset, path)
        assert actual.count == len(values), path
        p01, p99 = np.percentile(values, [1, 99], axis=0)
        expected = {name: getattr(values, name)(axis=0) for name in ("mean", "std", "min", "max")}
        for name, value in (expected | {"p01": p01, "p99": p99}).items():
            assert getattr(actual, name).shape == value.shape
            tolerance = 1e-12 * np.nan_to_num(np.abs(values).max())
            np.testing.assert_allclose(
                getattr(actual, name), value, rtol=1e-9, atol=tolerance, err_msg=f"{path} {name}"
            )


@given(st.lists(st.tuples(st.sampled_from(ALL_ENDINGS), st.integers(1, 150)), min_size=1, max_size=12))
def test_stats_match_numpy_for_every_ending_and_dtype(episodes):
    fields = FLAT_FIELDS | {
        "infos/count": Field("int64"),
        "infos/grid": Field("float16", (2, 2)),
        "infos/on": Field("bool"),
    }
    endings, action_counts = zip(*episodes, strict=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batch_module, "BATCH_BYTES", 2000)
        assert_equals_numpy(rb.Dataset(make_random_source(fields, endings, list(action_counts))))


def test_stats_are_identical_for_any_worker_count(monkeypatch):
    monkeypatch.setattr(batch_module, "BATCH_BYTES", 2000)
    dataset = rb.Dataset(make_random_source(action_counts=[300] * 8))
    assert_equals_numpy(dataset, workers=3)
    assert dataset.stats(workers=1).to_json() == dataset.stats(workers=3).to_json()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "d4rl/agilerl-cartpole",
        "d4rl/guda-soccer-5k",
        "envlogger/robosuite-can-human",
        "lerobot/rebot-v3",
        "minari/agilerl-door-human-v2/D4RL/door/human-v2",
        "rlds/octo-bridge/bridge_dataset",
        "rlu/control-suite",
        "robomimic/tfds-ph-lift/lift_low_dim.hdf5",
    ],
)
def test_stats_match_numpy_on_sample_datasets(samples, name):
    assert_equals_numpy(rb.open(samples / name, split="all"))


def make_single_episode_dataset(**steps):
    return rb.Dataset(make_source_from_rollouts([Rollout("only", len(steps["action"]), ABSENT, steps)]))


def test_stats_keep_precision_at_large_offset_and_confine_nan_to_its_dimension():
    action = np.random.default_rng(0).standard_normal((5000, 3)) + 1e9
    action[7, 1] = np.nan
    dataset = make_single_episode_dataset(action=action)
    assert_equals_numpy(dataset)
    assert dataset.stats()["action"].std[0] == pytest.approx(action[:, 0].std(), rel=1e-6)
    assert dataset.stats().to_json()["action"]["min"][1] is None


def test_stats_exclude_absent_values():
    force_stats = make_single_episode_dataset(action=np.zeros(4), force=np.array([3.0, 5.0])).stats()["force"]
    assert (force_stats.count, force_stats.mean, force_stats.min) == (2, 4, 3)


def test_stats_exclude_images_text_and_flags_by_default():
    extra_fields = {
        "depth": Field("float32", (80, 80)),
        "camera": Field("uint8", (4, 4, 3), image=True),
        "note": Field(TEXT),
    }
    dataset = rb.Dataset(make_random_source(FLAT_FIELDS | extra_fields))
    assert set(dataset.stats()) == {*FLAT_FIELDS, "discount"}
    assert_equals_numpy(dataset, fields="depth")
    with pytest.raises(rb.UsageError, match="note is text"):
        dataset.stats("note")
    with pytest.raises(rb.UsageError, match="no step field 'actoin'"):
        dataset.stats("actoin")


def test_stats_use_only_train_split_by_default():
    dataset = rb.Dataset(make_random_source(action_counts=[5] * 8, splits={"train": range(6), "val": [6, 7]}))
    assert (dataset.stats()["action"].count, dataset[6:].stats()["action"].count) == (30, 10)
    assert dataset[:0].stats()["action"].count == 0


def test_stats_are_cached_until_data_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.fspath(tmp_path / "cache"))
    path = rb.convert(make_counter_source(), tmp_path / "data").path
    expected = rb.open(path).stats().to_json()
    with monkeypatch.context() as patch:
        patch.setattr(RldsSource, "read_batch", None)
        assert rb.open(path).stats().to_json() == expected
        assert rb.open(path).stats("action").to_json() == {"action": expected["action"]}
    for file in (tmp_path / "cache").rglob("*.json"):
        file.write_text('{"cut": ')
    assert rb.open(path).stats().to_json() == expected
    assert rb.open(path)[:1].stats()["action"].count == 3
    rb.convert(make_random_source(), tmp_path / "data", overwrite=True)
    assert_equals_numpy(rb.open(path))


def test_stats_command_prints_table_and_json(tmp_path):
    path = rb.convert(make_counter_source(), tmp_path / "data").path
    assert json.loads(run_cli("stats", path, "--json").stdout) == rb.open(path).stats().to_json()
    header, row = run_cli("stats", path, "--field", "action", "--split", "train[:1]").stdout.splitlines()
    assert header.split() == ["field", "count", "mean", "std", "min", "p01", "p99", "max"]
    assert row.split() == ["action[0]", "3", "101", "0.8165", "100", "100.02", "101.98", "102"]
    assert run_cli("stats", path, "--field", "nothing").exit_code == 2
