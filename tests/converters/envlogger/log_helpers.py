"""Helpers for the counter logs that Envlogger 1.2 wrote, and for writing new logs if envlogger is installed."""

import shutil
from pathlib import Path
from unittest import mock

import dm_env
import numpy as np
import pytest

from rlds_builders.testing import assert_same_bits

COUNTER_LOGS = Path(__file__).parents[2] / "data" / "envlogger"
FIRST, MID, LAST = dm_env.StepType


def copy_counter_log(name, directory):
    return Path(shutil.copytree(COUNTER_LOGS / name / "log", directory))


def get_shard_file(log, name="steps", shard=0):
    return sorted(log.glob(f"*/{name}.riegeli"))[shard]


def import_envlogger():
    return pytest.importorskip("envlogger", exc_type=ImportError)


def make_step(step_type, observation, action=None, reward=None, discount=None, custom_data=None):
    return dm_env.TimeStep(step_type, reward, discount, observation), action, custom_data


def make_episode(observations, ending=LAST, discount=0.0, custom_data=None):
    """Return one step per element of `observations`. The action at index i is i, and its reward is i / 2."""
    steps = []
    for step_index, observation in enumerate(observations):
        is_last = step_index == len(observations) - 1
        outcome = (np.int32(step_index - 1), (step_index - 1) / 2, discount if is_last else 1.0) if step_index else ()
        step_type = FIRST if step_index == 0 else ending if is_last else MID
        steps.append(make_step(step_type, observation, *outcome, custom_data=custom_data and custom_data[step_index]))
    return steps


def write_with_envlogger(directory, episodes, episode_metadata=(), flush=lambda _: False, **options):
    envlogger = import_envlogger()
    from envlogger.backends.riegeli_backend_writer import RiegeliBackendWriter

    directory.mkdir(parents=True, exist_ok=True)
    # Envlogger 1.2 uses `np.unicode_`, which NumPy 2 removed.
    with mock.patch.object(np, "unicode_", np.str_, create=True):
        writer = RiegeliBackendWriter(str(directory), flush_scheduler=flush, **options)
        for episode_index, steps in enumerate(episodes):
            for step_index, step_values in enumerate(steps):
                writer.record_step(envlogger.StepData(*step_values), is_new_episode=step_index == 0)
            if episode_metadata and episode_metadata[episode_index] is not None:
                writer.set_episode_metadata(episode_metadata[episode_index])
        writer.close()
    return directory


def read_with_envlogger(directory):
    """Return the metadata, the episode metadata and the steps per episode of the log in `directory`."""
    with import_envlogger().Reader(str(directory)) as reader:
        return reader.metadata(), list(reader.episode_metadata()), [list(steps) for steps in reader.episodes]


def assert_same_tree(actual, expected, path=""):
    """Assert that `actual` and `expected` have the same Python types, dtypes and bits."""
    assert type(actual) is type(expected), path
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_same_tree(actual[key], expected[key], f"{path}/{key}")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), path
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same_tree(*pair, f"{path}/{index}")
    elif isinstance(expected, np.ndarray | np.generic):
        assert_same_bits(actual, expected, path)
    else:
        assert actual == expected, path
