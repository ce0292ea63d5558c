"""Tests of `environment_specs` after transforms change the episodes."""

import numpy as np
import pytest
from dm_env import specs

import rlds_builders as rb
from rlds_builders.recording.specs import serialize_dm_env_spec
from tests.converters.envlogger.log_helpers import (
    FIRST,
    LAST,
    MID,
    assert_same_tree,
    import_envlogger,
    make_step,
    write_with_envlogger,
)


@pytest.fixture
def dataset(tmp_path):
    """A dataset whose observation has a position and a velocity, and whose action bounds are -1 and 1."""
    environment_specs = {
        "observation_spec": {name: specs.Array((2,), np.float32, name) for name in ("position", "velocity")},
        "action_spec": specs.BoundedArray((1,), np.float32, -1, 1, "torque"),
        "reward_spec": specs.Array((), np.float64, "points"),
        "discount_spec": specs.BoundedArray((), np.float64, 0, 1, "discount"),
    }
    observation = {name: np.ones(2, np.float32) for name in ("position", "velocity")}
    steps = [
        make_step(FIRST, observation),
        *(make_step(step_type, observation, np.float32([0.75]), 1.0, 1.0) for step_type in (MID, LAST)),
    ]
    return rb.open(
        write_with_envlogger(
            tmp_path / "log", [steps] * 2, metadata={"environment_specs": serialize_dm_env_spec(environment_specs)}
        )
    )


def replace_steps(dataset, **functions):
    def transform_episode(episode):
        for name, function in functions.items():
            episode.steps[name] = function(episode.steps[name])
        return episode

    return dataset.map(transform_episode)


def test_regenerate_specs_keeps_valid_specs(dataset):
    for transformed_dataset in (dataset[:1], replace_steps(dataset, reward=lambda reward: reward + 1)):
        assert_same_tree(transformed_dataset.metadata["environment_specs"], dataset.metadata["environment_specs"])


def test_regenerate_specs_matches_steps_that_envlogger_reads(dataset, tmp_path):
    transformed_dataset = replace_steps(
        dataset,
        observation=lambda observation: {"position": observation["position"], "x": observation["position"][:, 0]},
        action=lambda action: action.astype(np.float64),
    )
    with import_envlogger().Reader(
        str(rb.convert(transformed_dataset, tmp_path / "changed", "envlogger").path)
    ) as reader:
        step = reader.episodes[0][1]
        assert reader.observation_spec().keys() == step.timestep.observation.keys() == {"position", "x"}
        for name, spec in reader.observation_spec().items():
            spec.validate(step.timestep.observation[name])
        reader.action_spec().validate(step.action)
        assert reader.reward_spec().name == "points"


def test_regenerate_specs_removes_bounds_exceeded_by_map(dataset):
    transformed_dataset = replace_steps(dataset, action=lambda action: action * 2)
    assert transformed_dataset.metadata["environment_specs"]["action_spec"].keys() == {"shape", "dtype", "name"}


def test_regenerate_specs_uses_bounds_from_operation(dataset):
    transformed_dataset = dataset.to_deltas("0")
    spec = transformed_dataset.metadata["environment_specs"]["action_spec"]
    assert (np.ravel(spec["minimum"]).tolist(), np.ravel(spec["maximum"]).tolist()) == ([-2], [2])


def test_regenerate_specs_removes_all_specs_without_action(dataset):
    transformed_dataset = dataset.map(lambda episode: {"steps": {"observation": episode["steps"]["observation"]}})
    assert "environment_specs" not in transformed_dataset.metadata
