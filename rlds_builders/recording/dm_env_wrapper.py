"""The recording wrapper for dm_env environments."""

from typing import Any

import dm_env

from rlds_builders.episodes.headers import CORE_GROUPS
from rlds_builders.recording.recorder import EnvironmentRecorder, end_dm_env_episode, end_episode_before_reset
from rlds_builders.recording.specs import serialize_dm_env_spec


class DmEnvRecordingWrapper(dm_env.Environment):
    def __init__(self, env: Any, recorder: EnvironmentRecorder) -> None:
        self.environment = env
        specs = {name: getattr(env, f"{name}_spec")() for name in CORE_GROUPS}
        env_metadata = {
            "environment_specs": {f"{name}_spec": serialize_dm_env_spec(spec) for name, spec in specs.items()}
        }
        self.writer = recorder.open_writer(specs, env_metadata)
        self._recorder = recorder

    def reset(self) -> Any:
        end_episode_before_reset(self.writer)
        return self._begin_episode(self.environment.reset())

    def _begin_episode(self, timestep: Any) -> Any:
        self.writer.add_step(observation=timestep.observation)
        self._recorder.run_callbacks(timestep, None, self.environment)
        return timestep

    def step(self, action: Any) -> Any:
        writer = self.writer
        if not writer.steps:
            return self.reset()
        try:
            # Record `action` before the step, because the environment may modify `action` in place.
            writer.update_step(action=action)
            timestep = self.environment.step(action)
            if timestep.step_type == dm_env.StepType.FIRST:  # The environment reset itself.
                writer.abandon_episode()
                return self._begin_episode(timestep)
            writer.update_step(reward=timestep.reward, discount=timestep.discount)
            writer.add_step(observation=timestep.observation)
            if self._recorder.has_callbacks:
                self._recorder.run_callbacks(timestep, action, self.environment)
        except BaseException:
            writer.abandon_episode()
            raise
        if timestep.step_type == dm_env.StepType.LAST:
            end_dm_env_episode(writer, timestep.discount)
        return timestep

    def observation_spec(self) -> Any:
        return self.environment.observation_spec()

    def action_spec(self) -> Any:
        return self.environment.action_spec()

    def reward_spec(self) -> Any:
        return self.environment.reward_spec()

    def discount_spec(self) -> Any:
        return self.environment.discount_spec()

    def close(self) -> None:
        try:
            self.writer.close()
        finally:
            self.environment.close()

    def __getattr__(self, name: str) -> Any:
        if name == "environment" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.environment, name)
