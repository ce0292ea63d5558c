"""Logic shared by the recording wrappers, which translate an environment's resets and steps into writer calls."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rlds_builders.episodes.schema import flatten_tree
from rlds_builders.recording.writer import EpisodeWriter

RecordingCallback = Callable[[Any, Any, Any], Any]  # Called with (timestep, action, environment), as in Envlogger.


class EnvironmentRecorder:
    """The callbacks, metadata and writer options that were passed to `rb.record`."""

    def __init__(
        self,
        step_fn: RecordingCallback | None,
        episode_fn: RecordingCallback | None,
        metadata: Mapping[str, Any],
        **options: Any,
    ) -> None:
        self.has_callbacks = bool(step_fn or episode_fn)
        self._step_fn = step_fn
        self._episode_fn = episode_fn
        self._metadata = metadata
        self._options = options

    def open_writer(self, schema: Any, env_metadata: Mapping[str, Any]) -> EpisodeWriter:
        """Open an `EpisodeWriter` for the environment's `schema` and `env_metadata`.

        The writer has `strict=False`, because an environment's specs may be inaccurate.
        """
        self._writer = EpisodeWriter(
            schema=schema, metadata={**env_metadata, **self._metadata}, strict=False, **self._options
        )
        return self._writer

    def run_callbacks(self, timestep: Any, action: Any, env: Any) -> None:
        """Record the results of `step_fn` and `episode_fn`. Call this after adding the observation of `timestep`."""
        if self._step_fn:
            self._writer.update_step(infos=_wrap_callback_result(self._step_fn(timestep, action, env)))
        if self._episode_fn:
            self._writer.update_metadata(_wrap_callback_result(self._episode_fn(timestep, action, env)))


def _wrap_callback_result(callback_result: Any) -> Any:
    """Return `callback_result` if it is a mapping or None, and otherwise `{"custom": callback_result}`.

    The key is required because `infos` also contains Gymnasium's `info`, and `episode_metadata` also contains `seed`.
    """
    return (
        callback_result
        if callback_result is None or isinstance(callback_result, Mapping)
        else {"custom": callback_result}
    )


def end_episode_before_reset(writer: EpisodeWriter) -> None:
    """End the current episode of `writer` as truncated, because an early reset acts like a time limit."""
    try:
        if writer.steps > 1:
            writer.end_episode(truncated=True)
    finally:
        writer.abandon_episode()  # Clears any steps that `end_episode` did not store.


def end_dm_env_episode(writer: EpisodeWriter, discount: Any) -> None:
    """End the episode of `writer` as terminated if the last `discount` is 0, as in dm_env, or else as truncated."""
    discount_values = flatten_tree(discount, tuples=set()).values()
    terminated = discount is not None and not any(np.any(value) for value in discount_values)
    writer.end_episode(terminated=terminated, truncated=not terminated)
