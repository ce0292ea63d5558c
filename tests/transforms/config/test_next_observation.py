"""Field rules change a stored `next_observation` in the same way as its observation."""

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.episodes.headers import ABSENT
from rlds_builders.episodes.rollout import Rollout
from rlds_builders.episodes.schema import Field, Schema, flatten_tree
from tests.support.datasets import make_source_from_rollouts


@pytest.fixture(scope="module")
def dataset():
    rng = np.random.default_rng(0)
    values = {
        "arm": rng.random((5, 2)),
        "hand": rng.random((5, 1)),
        "top": rng.integers(0, 256, (5, 32, 32, 3), np.uint8),
    }
    steps = {f"observation/{name}": column[:-1] for name, column in values.items()}
    steps |= {f"next_observation/{name}": column[1:] for name, column in values.items()}
    steps |= {"action": np.ones(4), "goal": np.ones((4, 2))}
    camera = Field("uint8", (32, 32, 3), image=True)
    declared_schema = Schema({"observation/top": camera, "next_observation/top": camera})
    return rb.Dataset(make_source_from_rollouts([Rollout("a", 4, ABSENT, steps)], declared_schema))


@pytest.mark.parametrize(
    "config",
    [
        {"steps": {"observation/joints": "observation/arm"}},
        {"steps": {"observation/state": ["observation/arm", "observation/hand"]}},
        {"steps": {"observation": ["observation/arm", "observation/hand"]}, "drop": ["observation/top"]},
        {"steps": {"observation/arm": "observation/hand", "observation/hand": "observation/arm"}},
        {"steps": {"observation/arm": {"dtype": "float16"}}},
        {"steps": {"observation/arm": {"dtype": "float64"}}, "float32": True},
        {"steps": {"observation/top": {"flip": "vertical", "resize": 16}}},
        {"steps": {"observation/top": {"codec": "jpeg", "quality": 30}}},
        {"steps": {"observation/top": {"rotate": 90}}, "keep": ["observation", "next_observation"]},
        {"steps": {"proprio": "observation/arm"}},
        {"drop": ["observation/top"]},
        {"images": {"rotate": 180}},
    ],
    ids=str,
)
def test_plan_fields_changes_next_observation_like_observation(config, dataset):
    steps = rb.configured(dataset, config)[0].steps
    observations, next_observations = flatten_tree(steps["observation"]), flatten_tree(steps["next_observation"])
    assert observations.keys() == next_observations.keys()
    for path, column in observations.items():
        np.testing.assert_array_equal(np.asarray(next_observations[path])[:-1], np.asarray(column)[1:], strict=True)


def test_plan_fields_omits_next_observation_without_next_inputs(dataset):
    configured_dataset = rb.configured(dataset, steps={"observation/arm": "goal"})
    assert set(configured_dataset[0].steps["next_observation"]) == {"hand", "top"}
    assert "next_observation/arm" in next(note for note in configured_dataset.notes if note.startswith("Omitted"))


def test_plan_fields_prefers_explicit_next_observation_rule(dataset):
    rules = {"observation/arm": {"dtype": "float16"}, "next_observation/arm": {"dtype": "float32"}}
    assert rb.configured(dataset, steps=rules).schema.steps["next_observation/arm"].dtype == "float32"
    rename_rules = {"observation/joints": "observation/arm"}
    assert "next_observation" not in rb.configured(dataset, steps=rename_rules, drop=["next_observation"])[0].steps
    assert len(rb.configured(dataset, keep=["next_observation"])[0].steps["next_observation"]) == 3
