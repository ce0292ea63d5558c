"""The recording wrapper for Gymnasium environments."""

import copy
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from rlds_builders.episodes.schema import Field, Schema
from rlds_builders.episodes.schema_inference import MASK_FIELD
from rlds_builders.errors import UsageError
from rlds_builders.recording.env_spec import build_environment_metadata, iter_wrappers
from rlds_builders.recording.recorder import EnvironmentRecorder, end_episode_before_reset
from rlds_builders.recording.specs import build_declared_schema, build_space_metadata

_SEED_FIELDS = {"episode_metadata/seed": Field("uint64"), "present/episode_metadata/seed": MASK_FIELD}


class GymnasiumTimeStep(NamedTuple):
    """The `timestep` argument of `step_fn` and `episode_fn`. After a reset, `reward` is None."""

    observation: Any
    reward: Any
    terminated: bool
    truncated: bool
    info: dict[str, Any]


class GymnasiumRecordingWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Any, recorder: EnvironmentRecorder, records_infos: bool) -> None:
        super().__init__(env)
        spaces = {"observation": env.observation_space, "action": env.action_space}
        declared_types = build_declared_schema(spaces | {"reward": Field("float64")})
        schema = Schema(declared_types.steps, _SEED_FIELDS, declared_types.tuples)
        self.writer = recorder.open_writer(schema, build_environment_metadata(env) | build_space_metadata(spaces))
        self._recorder = recorder
        self._records_infos = records_infos
        self._has_autoreset = any(isinstance(wrapper, gymnasium.wrappers.Autoreset) for wrapper in iter_wrappers(env))
        # Set between the end of an episode and the next reset.
        self._final_observation_and_info: tuple[Any, dict[str, Any]] | None = None

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """The spec of the wrapped `env`, so that `gymnasium.make(spec)` creates an environment that does not record."""
        return self.env.spec

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        end_episode_before_reset(self.writer)
        # Record `options` and `seed` before the reset, because the environment may modify `options`.
        self.writer.update_metadata({"options": options} | _build_seed_metadata(seed))
        observation, info = self.env.reset(seed=seed, options=options)
        self._begin_episode(observation, info)
        return observation, info

    def _begin_episode(self, observation: Any, info: dict[str, Any]) -> None:
        self._final_observation_and_info = None
        self.writer.add_step(observation=observation, infos=info if self._records_infos else None)
        self._recorder.run_callbacks(GymnasiumTimeStep(observation, None, False, False, info), None, self.env)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        writer = self.writer
        if not writer.steps:
            if self._final_observation_and_info is None:
                raise UsageError("step() was called with no episode in progress. Call reset() first.")
            if self._has_autoreset:  # With `Autoreset`, this step is a reset, which ignores the action.
                step_result = self.env.step(action)
                self._begin_episode(step_result[0], step_result[4])
                return step_result
            self._begin_episode(*self._final_observation_and_info)
        try:
            # Record `action` before the step, because the environment may modify `action` in place.
            writer.update_step(action=action)
            step_result = observation, reward, terminated, truncated, info = self.env.step(action)
            # A reward computed from an action array often has shape (1,).
            is_single_element_array = type(reward) is np.ndarray and reward.size == 1
            writer.update_step(reward=np.asarray(reward).item() if is_single_element_array else reward)
            writer.add_step(observation=observation, infos=info if info and self._records_infos else None)
            if self._recorder.has_callbacks:
                self._recorder.run_callbacks(GymnasiumTimeStep(*step_result), action, self.env)
        except BaseException:
            writer.abandon_episode()
            raise
        if terminated or truncated:
            self._final_observation_and_info = copy.deepcopy(observation), info
            writer.end_episode(terminated=terminated, truncated=truncated)
        return step_result

    def close(self) -> None:
        try:
            self.writer.close()
        finally:
            self.env.close()


def _build_seed_metadata(seed: int | None) -> dict[str, Any]:
    """Return the episode metadata for `seed`. Gymnasium accepts any integer size, so a seed outside uint64 is text."""
    if seed is None:
        return {}
    return {"seed": np.uint64(seed)} if 0 <= seed < 2**64 else {"long_seed": str(seed)}
