"""Merging and appending datasets whose environments differ in the step limit."""

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.wrappers import TimeLimit

import rlds_builders as rb
from rlds_builders.formats.metadata_merge import EXACT_SPEC_KEY, OMITTED_SPEC_KEY
from rlds_builders.recording.env_spec import build_environment_metadata
from tests.support.datasets import make_random_source


def create_dataset(step_limit, **options):
    environment = gymnasium.make("Pendulum-v1", max_episode_steps=step_limit, **options)
    return rb.Dataset(make_random_source(metadata=build_environment_metadata(environment)))


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize(("limits", "expected"), [((8, 50, 20), 50), ((50, 8), 50), ((8, -1), None)])
def test_merge_keeps_the_largest_step_limit(limits, expected, force):
    merged_dataset = rb.merge(*(create_dataset(limit, g=2.0) for limit in limits), force=force)
    environment = merged_dataset.recover_environment()
    assert (environment.spec.max_episode_steps, environment.unwrapped.g) == (expected, 2.0)
    assert sum(f"The result has {expected or 'none'}." in note for note in merged_dataset.notes) == 1


@pytest.mark.parametrize(("format", "name"), [("rlds", "swing"), ("minari", "swing-v0")])
@pytest.mark.parametrize("limits", [(8, 50), (50, 8)])
def test_append_stores_the_largest_step_limit(tmp_path, format, name, limits):
    path = rb.convert(create_dataset(limits[0]), tmp_path / name, format).path
    rb.append(create_dataset(limits[1]), path)
    assert rb.open(path).recover_environment().spec.max_episode_steps == 50


def test_merge_keeps_options_that_json_cannot_represent():
    merged_dataset = rb.merge(*(create_dataset(limit, g=np.array([2.0], np.float32)) for limit in (8, 50)))
    assert merged_dataset.metadata[EXACT_SPEC_KEY]["max_episode_steps"] == 50
    assert merged_dataset.recover_environment().unwrapped.g.dtype == np.float32


def test_merge_keeps_an_environment_whose_render_mode_differs():
    merged_dataset = rb.merge(create_dataset(8), create_dataset(8, render_mode="rgb_array"))
    assert merged_dataset.recover_environment().spec.max_episode_steps == 8


def test_merge_keeps_the_largest_step_limit_of_an_unregistered_environment():
    sources = [
        make_random_source(metadata=build_environment_metadata(TimeLimit(PendulumEnv(), limit))) for limit in (3, 4)
    ]
    assert rb.merge(*sources).metadata[OMITTED_SPEC_KEY]["step limit"] == 4


def test_merge_changes_no_step_limit_of_different_environments():
    datasets = create_dataset(8, g=1.0), create_dataset(50, g=2.0)
    with pytest.raises(rb.DataError, match=r"option g = 1\.0"):
        rb.merge(*datasets)
    merged_metadata = rb.merge(*datasets, force=True).metadata["merged"]
    assert [source_metadata["env_spec"] for source_metadata in merged_metadata] == [
        dataset.metadata["env_spec"] for dataset in datasets
    ]
