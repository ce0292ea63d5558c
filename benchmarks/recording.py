"""Recording overhead per step, compared with Envlogger and Minari's collector, all with default options."""

import argparse
import importlib.util
import math
import os
import time
from collections.abc import Callable
from typing import Any

import dm_env
import envlogger
import gymnasium
import minari
import numpy as np
from dm_env import specs

import rlds_builders as rb
from benchmarks.harness import create_temporary_directory, print_header, print_row

np.unicode_ = np.str_  # Envlogger 1.2 uses this alias, which NumPy 2 removed.

_ACTIONS = np.random.default_rng(1).uniform(-1, 1, (1000, 6)).astype(np.float32)
_MINARI_STEP_DIVISOR = (
    5  # Minari runs fewer steps: it is slower, and its cost per step does not depend on the step count.
)


class ReplayEnvironment:
    """Returns precomputed observations, so that the environment's cost is negligible."""

    def __init__(self, observations: np.ndarray, length: int) -> None:
        self.observations, self.length, self.observation_count, self.step_index = list(observations), length, 0, 0

    def get_observation(self, step_index: int) -> np.ndarray:
        self.step_index, self.observation_count = step_index, self.observation_count + 1
        return self.observations[self.observation_count % len(self.observations)]


class DmReplayEnvironment(ReplayEnvironment, dm_env.Environment):
    def reset(self) -> Any:
        return dm_env.restart(self.get_observation(0))

    def step(self, action: Any) -> Any:
        observation = self.get_observation(self.step_index + 1)
        return (dm_env.truncation if self.step_index == self.length else dm_env.transition)(
            1 / self.observation_count, observation
        )

    def observation_spec(self) -> Any:
        return specs.Array(self.observations[0].shape, self.observations[0].dtype)

    def action_spec(self) -> Any:
        return specs.Array((6,), np.float32)


class GymnasiumReplayEnvironment(ReplayEnvironment, gymnasium.Env):
    def __init__(self, observations: np.ndarray, length: int) -> None:
        super().__init__(observations, length)
        bounds = (0, 255) if observations.dtype == np.uint8 else (-np.inf, np.inf)
        self.observation_space = gymnasium.spaces.Box(*bounds, observations.shape[1:], observations.dtype)
        self.action_space = gymnasium.spaces.Box(-1, 1, (6,), np.float32)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        return self.get_observation(0), {}

    def step(self, action: Any) -> Any:
        return (
            self.get_observation(self.step_index + 1),
            1 / self.observation_count,
            False,
            self.step_index == self.length,
            {},
        )


def generate_frames(frame_count: int) -> np.ndarray:
    """Return `frame_count` frames of a horizontally scrolling texture of single-color tiles."""
    tiles = np.random.default_rng(0).integers(0, 256, (14, frame_count // 6 + 15, 3), np.uint8)
    texture = tiles.repeat(6, axis=0).repeat(6, axis=1)
    return np.stack([texture[:, start : start + 84] for start in range(frame_count)])


def measure_step_microseconds(create_env: Callable[[], Any], step_count: int, length: int) -> float:
    """Return the microseconds per step, measured from `create_env` to `close`."""
    actions, episode_count = list(_ACTIONS[:length]), max(1, step_count // length)
    start_time = time.perf_counter()
    env = create_env()
    for _ in range(episode_count):
        env.reset()
        for action in actions:
            env.step(action)
    env.close()
    return (time.perf_counter() - start_time) / (episode_count * length) * 1e6


def compare_recorders(title: str, observations: np.ndarray, length: int, step_count: int) -> None:
    def measure_overhead(env_class: type, wrap_env: Callable[[Any, str], Any], step_count: int = step_count) -> float:
        with create_temporary_directory() as directory:
            os.environ["MINARI_DATASETS_PATH"] = str(directory)
            wrapped_microseconds = measure_step_microseconds(
                lambda: wrap_env(env_class(observations, length), str(directory)), step_count, length
            )
        return wrapped_microseconds - measure_step_microseconds(
            lambda: env_class(observations, length), step_count, length
        )

    def wrap_with_backend(env: Any, directory: str) -> Any:
        return envlogger.EnvLogger(env, backend=rb.EnvloggerBackend, data_directory=f"{directory}/log")

    baseline_overheads = [
        measure_overhead(
            DmReplayEnvironment, lambda env, directory: envlogger.EnvLogger(env, data_directory=directory)
        ),
        math.inf,
    ]
    if importlib.util.find_spec("jax"):
        baseline_overheads[1] = measure_overhead(
            GymnasiumReplayEnvironment, lambda env, _: minari.DataCollector(env), step_count // _MINARI_STEP_DIVISOR
        )
    recorder_overheads = [
        measure_overhead(env_class, lambda env, directory: rb.record(env, f"{directory}/log"))
        for env_class in (DmReplayEnvironment, GymnasiumReplayEnvironment)
    ]
    non_durable_overhead = measure_overhead(
        DmReplayEnvironment, lambda env, directory: rb.record(env, f"{directory}/log", durable=False)
    )
    overheads = (
        *baseline_overheads,
        *recorder_overheads,
        measure_overhead(DmReplayEnvironment, wrap_with_backend),
        non_durable_overhead,
    )
    overhead_cells = [f"{overhead:.1f} µs" if math.isfinite(overhead) else "needs JAX" for overhead in overheads]
    print_row(title, f"{step_count:,}", *overhead_cells, f"{max(recorder_overheads) / min(baseline_overheads):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    step_count = parser.parse_args().steps
    states = np.random.default_rng(0).standard_normal((50_000, 17), np.float32)
    with create_temporary_directory() as directory:  # Warm up, so that imports are not timed for any recorder.
        for env_class in (DmReplayEnvironment, GymnasiumReplayEnvironment):
            measure_step_microseconds(
                lambda env_class=env_class: rb.record(
                    env_class(generate_frames(2), 1), directory / env_class.__name__.lower()
                ),
                1,
                1,
            )
    if importlib.util.find_spec("jax"):
        importlib.import_module("jax.tree_util")
    recorder_titles = "`rb.record`, dm_env", "`rb.record`, Gymnasium", "`rb.EnvloggerBackend`", "`durable=False`"
    print_header("Overhead per step", "Steps", "Envlogger", "Minari", *recorder_titles, "`rb.record` / faster baseline")
    compare_recorders("17 floats, episodes of 1,000", states, 1000, step_count)
    compare_recorders("17 floats, episodes of 200", states, 200, step_count // 5)
    compare_recorders("17 floats, episodes of 20", states, 20, step_count // 20)
    compare_recorders("84 x 84 RGB, episodes of 200", generate_frames(1000), 200, step_count // 100)


if __name__ == "__main__":
    main()
