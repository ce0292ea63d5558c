import json

import gymnasium
import pytest

import rlds_builders as rb
from tests.support.datasets import make_random_source
from tests.support.real_minari import COUNTER_DATASETS_DIRECTORY


def make_spec_json(name, **options):
    return gymnasium.make(name, **options).spec.to_json()


def test_recover_environment_uses_stored_spec(tmp_path):
    removed_spec_keys = {"autoreset": False, "apply_api_compatibility": False}
    metadata = {
        "env_spec": json.dumps(
            json.loads(make_spec_json("Pendulum-v1", g=3.0, max_episode_steps=7)) | removed_spec_keys
        ),
        "eval_env_spec": make_spec_json("Pendulum-v1", g=5.0),
    }
    dataset = rb.open(rb.convert(make_random_source(metadata=metadata), tmp_path / "data"))
    environment = dataset.recover_environment()
    assert (environment.unwrapped.g, environment.spec.max_episode_steps) == (3.0, 7)
    assert dataset.recover_environment(g=1.0).unwrapped.g == 1.0
    assert dataset.recover_environment(eval_env=True).unwrapped.g == 5.0


def test_recover_environment_accepts_environment_name():
    dataset = rb.Dataset(make_random_source(metadata={"environment": "CartPole-v1"}))
    assert dataset.recover_environment(eval_env=True).spec.id == "CartPole-v1"


def test_recover_environment_names_missing_module():
    with pytest.raises(rb.UsageError, match=r"Cannot make Counter-v0.*counter_env"):
        rb.open(COUNTER_DATASETS_DIRECTORY / "0.3.1-flat" / "counter-flat-v0").recover_environment()


@pytest.mark.parametrize(
    ("metadata", "message"), [({}, "neither env_spec nor environment"), ({"env_spec": "[1]"}, "expected Gymnasium's")]
)
def test_recover_environment_rejects_missing_or_invalid_spec(metadata, message):
    with pytest.raises(rb.Error, match=message):
        rb.Dataset(make_random_source(metadata=metadata)).recover_environment()
