"""`rb.record`, which wraps an environment so that its episodes are recorded."""

import sys
from collections.abc import Mapping
from typing import Any

from rlds_builders.errors import UsageError
from rlds_builders.recording.recorder import EnvironmentRecorder, RecordingCallback
from rlds_builders.storage.paths import PathLike


def record(
    env: Any,
    dst: PathLike,
    *,
    step_fn: RecordingCallback | None = None,
    episode_fn: RecordingCallback | None = None,
    metadata: Mapping[str, Any] | None = None,
    split: str = "train",
    images: str | None = "png",
    infos: bool = True,
    durable: bool = True,
    float32: bool = False,
) -> Any:
    """Wrap the dm_env or Gymnasium `env` so that each episode is added to the RLDS dataset `dst` when it ends.

    Args:
        step_fn: called with `(timestep, action, env)` after every reset and step. Its result is stored under `infos`,
            in the same step as that observation.
        episode_fn: like `step_fn`, but its result is stored in `episode_metadata`. Later values replace earlier ones.
        infos: whether to store Gymnasium's `info`. A value that is not an array, a number or text is stored as its
            `str`.

    The other options are those of `EpisodeWriter`.
    """
    recorder = EnvironmentRecorder(
        step_fn, episode_fn, metadata or {}, dst=dst, split=split, images=images, durable=durable, float32=float32
    )
    gymnasium = sys.modules.get("gymnasium")  # If `env` is a Gymnasium environment, the package is already imported.
    if gymnasium and isinstance(env, gymnasium.Env):
        from rlds_builders.recording.gymnasium_wrapper import GymnasiumRecordingWrapper

        return GymnasiumRecordingWrapper(env, recorder, infos)
    if gymnasium and isinstance(env, gymnasium.vector.VectorEnv):
        raise UsageError(
            "env is a vector environment. Wrap each of its sub-environments instead, with the same dst: "
            "SyncVectorEnv([lambda: rb.record(gymnasium.make(name), dst)] * n)."
        )
    if hasattr(env, "observation_spec"):
        from rlds_builders.recording.dm_env_wrapper import DmEnvRecordingWrapper

        return DmEnvRecordingWrapper(env, recorder)
    raise UsageError(
        f"env must be a dm_env or Gymnasium environment; got {type(env).__name__}. Use rb.EpisodeWriter to "
        "record any other environment."
    )
