"""Tests of logs with irregular values, such as steps that differ in dtype, shape or keys."""

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.converters.envlogger import source as source_module
from rlds_builders.episodes.schema import flatten_tree
from rlds_builders.testing import assert_source_contract
from tests.converters.envlogger.log_helpers import (
    FIRST,
    LAST,
    MID,
    assert_same_tree,
    make_episode,
    make_step,
    read_with_envlogger,
    write_with_envlogger,
)
from tests.support.datasets import read_all_episodes
from tests.support.stock_tfds import read_with_tfds


def read_log_batch(log, **options):
    return read_all_episodes(rb.open(log, **options).source)


def assert_round_trip(log, directory):
    """Assert that Envlogger's reader sees no change after converting `log` to RLDS and back. Return the RLDS path."""
    rlds_output = rb.convert(log, directory / "rlds").path
    assert_same_tree(
        read_with_envlogger(rb.convert(rlds_output, directory / "again", "envlogger").path)[1:],
        read_with_envlogger(log)[1:],
    )
    assert rb.verify(log, directory / "again")
    return rlds_output


@pytest.mark.parametrize(
    ("input_values", "dtype", "stored_values"),
    [
        ([0, -1, 128, -(2**63), 2**63 - 1], "int64", None),
        ([0, 2**64 - 1], "uint64", None),
        ([-1, 2**63], "text", ["-1", "9223372036854775808"]),
        ([7, 2**127], "text", ["7", str(2**127)]),
        ([0, 0.5], "float64", None),
        ([np.float32(0.5), 0.1], "float64", None),
        ([np.int64(1), np.uint64(2**63 + 1)], "uint64", None),
    ],
)
def test_envlogger_source_preserves_large_and_mixed_numbers(tmp_path, input_values, dtype, stored_values):
    log = write_with_envlogger(tmp_path / "log", [make_episode([value, value]) for value in input_values])
    assert rb.open(log).schema.steps["observation"].dtype == dtype
    assert read_log_batch(log).steps["observation"][::2].tolist() == (stored_values or input_values)


def test_envlogger_source_reads_scalar_lists_as_arrays_and_other_lists_as_groups(tmp_path):
    def make_custom_data(t):
        return {
            "tags": ["a", "b", "c"][: t + 1],
            "grid": [[t, 1], [2, 3]],
            "mixed": [np.zeros(2), np.ones(3)],
            "contacts": [{"force": 1.0}] * (t + 1),
            "by_number": {1: t, (2, 3): 0.5},
            "never": None,
        }

    log = write_with_envlogger(
        tmp_path / "log", [make_episode([0.0, 1.0, 2.0], custom_data=[make_custom_data(t) for t in range(3)])]
    )
    steps = read_log_batch(log).steps
    assert [row.tolist() for row in steps["infos/tags"]] == [["a"], ["a", "b"], ["a", "b", "c"]]
    assert steps["infos/grid"][2].tolist() == [[2, 1], [2, 3]]
    assert steps["infos/mixed/1"].shape == (3, 3)
    assert steps["infos/by_number/1"].tolist() == [0, 1, 2]
    assert_round_trip(log, tmp_path)


def test_envlogger_source_adds_masks_and_ragged_shapes_for_optional_values(tmp_path):
    custom_data = [None, {"contacts": np.ones((2, 3))}, {"contacts": np.ones((1, 3)), "success": True}]
    log = write_with_envlogger(tmp_path / "log", [make_episode([0.0, 1.0, 2.0], custom_data=custom_data)])
    steps = read_log_batch(log).steps
    assert [row.shape for row in steps["infos/contacts"]] == [(0, 3), (2, 3), (1, 3)]
    assert steps["present/infos/contacts"].tolist() == [False, True, True]
    assert steps["present/infos/success"].tolist() == steps["infos/success"].tolist() == [False, False, True]
    assert_round_trip(log, tmp_path)


def test_envlogger_source_keeps_key_containing_slash(tmp_path):
    log = write_with_envlogger(tmp_path / "log", [make_episode([{"walker/joints": np.ones(2)}] * 2)])
    (actual,) = read_with_tfds(assert_round_trip(log, tmp_path))
    assert list(actual["steps"]["observation"]) == ["walker/joints"]


def test_envlogger_source_stores_first_step_reward_as_episode_field(tmp_path):
    log = write_with_envlogger(
        tmp_path / "log", [[make_step(FIRST, 0.0, None, 7.0, 1.0), make_step(LAST, 1.0, 5, 2.0, 1.0)]]
    )
    batch = read_log_batch(log)
    assert (batch.steps["reward"].tolist(), batch.episode["first_step/reward"].tolist()) == ([2, 0], [7])
    assert_round_trip(log, tmp_path)


def test_envlogger_source_terminates_only_if_nested_discount_is_all_zero(tmp_path):
    episodes = [
        make_episode([0.0, 1.0], discount={"a": 0.0, "b": np.array([0.0, last_value])}) for last_value in (0.0, 1.0)
    ]
    log = write_with_envlogger(tmp_path / "log", episodes)
    assert read_log_batch(log).episode["ending/terminated"].tolist() == [True, False]
    assert_round_trip(log, tmp_path)


def test_envlogger_source_marks_last_step_without_discount_as_truncated(tmp_path):
    steps = [make_step(FIRST, 0.0), make_step(MID, 1.0, 1, 1.0, 0.5), make_step(LAST, 2.0, 1, 1.0, None)]
    batch = read_log_batch(write_with_envlogger(tmp_path / "log", [steps]))
    assert batch.steps["discount"].tolist() == [0.5, 1, 0]
    assert batch.episode["ending/truncated"].tolist() == [True]


def test_envlogger_source_reads_episode_metadata_from_first_custom_data(tmp_path):
    custom_data = [{"episode_metadata": {"agent": "old"}, "x": 1}, {"x": 2}]
    batch = read_log_batch(write_with_envlogger(tmp_path / "log", [make_episode([0.0, 1.0], custom_data=custom_data)]))
    assert batch.episode["episode_metadata/agent"].tolist() == ["old"]
    assert [path for path in batch.steps if "infos" in path] == ["infos/x"]


@pytest.mark.parametrize("batch_bytes", [0, 1 << 20])
def test_envlogger_source_creates_field_per_kind_of_custom_data(tmp_path, monkeypatch, batch_bytes):
    monkeypatch.setattr(source_module, "BATCH_BYTES", batch_bytes)
    episodes = [make_episode([0.0] * 4, custom_data=[{"x": 7}] * 4) for _ in range(6)]
    episodes[4] = make_episode([0.0] * 4, custom_data=[{"x": value} for value in (1, np.ones(2), "far", {"a": 2})])
    log = write_with_envlogger(tmp_path / "log", episodes)
    rlds_output = rb.convert(log, tmp_path / "built")
    steps = rb.open(rlds_output)[4].steps
    infos, masks = flatten_tree(steps["infos"]), flatten_tree(steps["present"]["infos"])
    actual = {path: (np.flatnonzero(mask).tolist(), infos[path][mask].tolist()) for path, mask in masks.items()}
    assert actual == {
        "x#number": ([0], [1]),
        "x#number_1d": ([1], [[1, 1]]),
        "x#text": ([2], ["far"]),
        "x/a": ([3], [2]),
    }
    assert rb.verify(log, rb.convert(rlds_output, tmp_path / "again", to="envlogger"))


def test_envlogger_source_prefers_step_types_to_episode_index(tmp_path):
    log = write_with_envlogger(
        tmp_path / "log", [make_episode([0.0, 1.0], MID) + make_episode([2.0, 3.0, 4.0]), make_episode([5.0, 6.0])]
    )
    assert read_log_batch(log).lengths.tolist() == [2, 3, 2]
    with pytest.raises(rb.DataError, match="scan=False"):
        read_log_batch(log, scan=False)


def test_envlogger_source_prefers_step_types_to_episode_index_in_large_log(tmp_path):
    random_observations = list(np.random.default_rng(0).integers(0, 256, (5, 1 << 20), np.uint8))
    episodes = [
        make_episode(random_observations[:2], MID) + make_episode(random_observations[2:]),
        make_episode(random_observations[:2]),
    ]
    rlds_output = rb.convert(
        write_with_envlogger(tmp_path / "log", episodes, writer_options="uncompressed"), tmp_path / "built"
    )
    assert read_log_batch(rlds_output).lengths.tolist() == [2, 3, 2]


@pytest.mark.slow
@pytest.mark.usefixtures("scan_mode")
def test_envlogger_scan_adds_field_from_late_episode(tmp_path, monkeypatch):
    monkeypatch.setattr(source_module, "BATCH_BYTES", 0)  # Simulates a log that is too large to scan when it is opened.
    episodes = [make_episode([0, 1]) for _ in range(9)]
    episodes[6] = make_episode([0.0, 1.0], custom_data=[None, {"rare": 5}])
    log = write_with_envlogger(tmp_path / "log", episodes)
    assert "infos/rare" not in rb.open(log).source.schema.steps
    dataset = rb.open(rb.convert(log, tmp_path / "rlds", workers=2).path)
    assert dataset.schema.steps["observation"].dtype == "float64"
    assert dataset[6].steps["infos"]["rare"].tolist() == [0, 5]
    assert_source_contract(rb.open(log).source)


@pytest.mark.parametrize(
    ("observations", "message"),
    [
        ([1.0, "one"], "field observation: expected float64 as before, found text"),
        ([1.0, {"a": 1.0}], "field observation: expected either a value or a group"),
        ([{1: 0.0, "1": 0.0}], "found '1' twice"),
        ([{"a/b": 0.0, "a": {"b": 0.0}}], "field observation/a/b: expected one field"),
        ([2**60 + 1, 0.5], "cannot represent exactly"),
        ([tuple(range(10_001))], "at most 10,000"),
    ],
)
def test_envlogger_source_rejects_values_without_common_schema(tmp_path, observations, message):
    log = write_with_envlogger(tmp_path / "log", [make_episode(observations)])
    with pytest.raises(rb.DataError, match=message) as exception_info:
        rb.convert(log, tmp_path / "rlds")
    assert str(log) in str(exception_info.value)
