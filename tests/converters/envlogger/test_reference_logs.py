"""Tests that convert logs written by Envlogger, read them with TFDS, and compare with the writer's input."""

import hashlib
import json

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.episodes.schema import flatten_tree
from rlds_builders.testing import assert_same_bits, assert_source_contract
from tests.converters.envlogger.log_helpers import COUNTER_LOGS, assert_same_tree, read_with_envlogger
from tests.support.cli_runner import run_cli, run_python
from tests.support.stock_tfds import read_with_tfds

COUNTER_LOG_NAMES = sorted(directory.name for directory in COUNTER_LOGS.iterdir() if directory.is_dir())
PUBLIC_LOG_NAMES = ["locomotion-ant", "locomotion-halfcheetah", "locomotion-hopper", "robosuite-can-human"]


def make_expected_nested_steps(counter_values):
    texts = [f"ep{value // 1000} t{value % 1000}".encode() for value in counter_values]
    pairs = {
        "int8": [counter_values % 100, -(counter_values % 100) - 1],
        "int16": [counter_values, -counter_values - 1],
        "uint16": [counter_values, 65535 - counter_values],
        "uint64": [counter_values.astype(np.uint64), counter_values.astype(np.uint64) + np.uint64(2**63)],
        "bool": [counter_values % 2 == 1, counter_values % 2 == 0],
    }
    return {
        **{f"observation/{dtype}": np.stack(pair, axis=1).astype(dtype) for dtype, pair in pairs.items()},
        "observation/arm/0": counter_values,
        "observation/arm/1": np.tile(counter_values[:, None, None], (1, 2, 2)).astype(np.float32),
        "observation/text": np.fromiter(texts, object),
        "observation/bytes": np.fromiter((b"\xff\0" + text + b"\0" for text in texts), object),
        "infos/success": counter_values % 2 == 1,
        "infos/phys/qpos": counter_values[:, None] + [0, 0.25, 0.5],
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", COUNTER_LOG_NAMES)
def test_envlogger_conversion_of_counter_log_has_expected_values_in_tfds(tmp_path, name):
    expected = json.loads((COUNTER_LOGS / name / "expected.json").read_text())
    rlds_path = rb.convert(COUNTER_LOGS / name / "log", tmp_path / "counter").path
    dataset_metadata = {key: value for key, value in rb.open(rlds_path).metadata.items() if key != "environment_specs"}
    assert dataset_metadata == expected["metadata"]
    for actual_episode, expected_episode in zip(read_with_tfds(rlds_path), expected["episodes"], strict=True):
        steps, counter_values = flatten_tree(actual_episode["steps"]), np.array(expected_episode["observations"])
        assert_same_bits(steps.get("observation", steps.get("observation/state")), counter_values[:, None] + [0, 0.1])
        assert steps["action"].ravel().tolist() == [*expected_episode["actions"], 0]
        assert steps["reward"].tolist() == [*map(float, expected_episode["rewards"]), 0]
        assert steps["discount"].tolist() == [1] * (len(counter_values) - 2) + [not expected_episode["terminated"], 0]
        assert steps["is_terminal"].tolist() == [False] * (len(counter_values) - 1) + [expected_episode["terminated"]]
        assert (
            steps["is_first"].tolist()
            == steps["is_last"].tolist()[::-1]
            == [True] + [False] * (len(counter_values) - 1)
        )
        ending = {
            "final_observation": b"recorded",
            **{key: expected_episode[key] for key in ("terminated", "truncated")},
        }
        assert (actual_episode["ending"], actual_episode["invalid"]) == (ending, False)
        if expected_episode["pixels_sha256"]:
            assert (
                hashlib.sha256(steps["observation/pixels"].tobytes()).hexdigest() == expected_episode["pixels_sha256"]
            )
        if name.startswith("nested"):
            for path, column in make_expected_nested_steps(counter_values).items():
                assert_same_bits(steps[path], column, path)
        presence_flags = actual_episode.get("present", {}).get("episode_metadata", {})
        metadata = {
            key: int(value)
            for key, value in actual_episode.get("episode_metadata", {}).items()
            if presence_flags.get(key, 1)
        }
        stored_metadata = (expected_episode["indexed"] and expected_episode["episode_metadata"]) or {}
        assert metadata == {key: value for key, value in stored_metadata.items() if value is not None}
    assert rb.verify(COUNTER_LOGS / name / "log", rlds_path)


@pytest.mark.parametrize("scan", [True, False])
@pytest.mark.parametrize("name", COUNTER_LOG_NAMES)
def test_envlogger_source_satisfies_contract(name, scan):
    source = rb.open(COUNTER_LOGS / name / "log", scan=scan).source
    assert len(source) == 3
    assert_source_contract(source)


def test_envlogger_schema_has_bounds_tuples_and_images():
    schema = rb.open(COUNTER_LOGS / "nested" / "log").schema
    assert [int(bound) for bound in schema.steps["action"].bounds] == [0, 9999]
    assert schema.tuples == {"observation/arm"}
    assert [path for path, field in schema.steps.items() if field.image] == ["observation/pixels"]


@pytest.mark.slow
def test_envlogger_conversion_imports_neither_envlogger_nor_tensorflow(tmp_path):
    code = """
import sys
sys.modules["envlogger"] = None
import rlds_builders as rb
print(rb.convert(sys.argv[1], sys.argv[2]).steps, "tensorflow" in sys.modules)
"""
    assert run_python(code, COUNTER_LOGS / "nested" / "log", tmp_path / "counter").split() == ["12", "False"]


def test_envlogger_summary_reports_unclosed_log(tmp_path):
    cli_result = run_cli("convert", COUNTER_LOGS / "flat-hard-exit" / "log", tmp_path / "counter")
    assert cli_result.exit_code == 0
    assert "was not closed" in cli_result.output
    assert "3 episodes (12 steps)" in cli_result.output


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLIC_LOG_NAMES)
def test_envlogger_conversion_of_public_log_matches_reference_reader(tmp_path, samples, name):
    log = samples / "envlogger" / name
    _, episode_metadata, episodes = read_with_envlogger(log)
    rlds_path = rb.convert(log, tmp_path / "public").path
    for actual_episode, metadata, records in zip(read_with_tfds(rlds_path), episode_metadata, episodes, strict=True):
        steps = flatten_tree(actual_episode["steps"])
        for step_index, (timestep, action, custom_data) in enumerate(records):
            for path, value in flatten_tree({"observation": timestep.observation, "infos": custom_data or {}}).items():
                assert_same_bits(steps[path][step_index], value, path)
            for path, value in {"action": action, "reward": timestep.reward, "discount": timestep.discount}.items():
                if step_index:
                    assert_same_bits(steps[path][step_index - 1], value, path)
        assert len(steps["reward"]) == len(records)
        expected_metadata = {
            key: value.encode() if isinstance(value, str) else value for key, value in (metadata or {}).items()
        }
        assert actual_episode.get("episode_metadata", {}) == expected_metadata
    assert_same_tree(
        read_with_envlogger(rb.convert(rlds_path, tmp_path / "again", "envlogger").path), read_with_envlogger(log)
    )
