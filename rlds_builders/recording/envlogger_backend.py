"""An `envlogger.EnvLogger` backend that writes RLDS."""

import atexit
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlds_builders.episodes.headers import CORE_GROUPS
from rlds_builders.episodes.schema import Field, Schema
from rlds_builders.errors import UsageError, import_extra
from rlds_builders.formats.dataset_names import is_version
from rlds_builders.recording.recorder import end_dm_env_episode, end_episode_before_reset
from rlds_builders.recording.specs import build_declared_schema
from rlds_builders.recording.writer import EpisodeWriter
from rlds_builders.rlds.feature_parser import parse_features
from rlds_builders.storage.paths import PathLike, as_path

_BackendWriter: Any = import_extra("envlogger.backends.backend_writer", "envlogger").BackendWriter
_spec_codec = import_extra("envlogger.converters.spec_codec", "envlogger")


class EnvloggerBackend(_BackendWriter):
    """An Envlogger backend that writes RLDS: `EnvLogger(env, backend=rb.EnvloggerBackend, data_directory=dst)`.

    The constructor accepts the options of Envlogger's Riegeli and TFDS backends. `options` are passed to
    `EpisodeWriter`. `writer_options` and `flush_scheduler` are ignored, because there is no Riegeli file and no buffer
    to flush.
    """

    def __init__(
        self,
        data_directory: PathLike,
        metadata: Mapping[str, Any] | None = None,
        scheduler: Any = None,
        *,
        max_episodes_per_file: int | None = None,
        writer_options: str | None = None,
        flush_scheduler: Any = None,
        ds_config: Any = None,
        split_name: str | None = None,
        version: str | None = None,
        store_ds_metadata: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(metadata=metadata, scheduler=scheduler)
        specs = _spec_codec.decode_environment_specs((metadata or {}).get("environment_specs"))
        schema = build_declared_schema({name.removesuffix("_spec"): spec for name, spec in specs.items()})
        schema = Schema(schema.steps | _parse_config_fields(ds_config), {}, schema.tuples)
        options = {"schema": schema, "strict": False, "split": split_name or "train", **options}
        output_directory = _resolve_version_directory(as_path(data_directory), version)
        self.writer = EpisodeWriter(output_directory, metadata=metadata if store_ds_metadata else None, **options)
        # In Envlogger, a `max_episodes_per_file` of 0 or less means no limit.
        self._max_episodes_per_shard = max(0, max_episodes_per_file or 0)
        self._checkpointed_episode_count = 0
        self._pending_last_timestep: Any = None  # Set while a finished episode awaits `set_episode_metadata`.
        atexit.register(self._end_episode)

    def record_step(self, data: Any, is_new_episode: bool) -> None:
        """Record `data`, an Envlogger `StepData`.

        `is_new_episode` ends the previous episode even if `scheduler` skips this step, so that consecutive episodes are
        not concatenated.
        """
        self._end_episode()
        if is_new_episode or data.timestep.first():
            end_episode_before_reset(self.writer)
            self._close_shard_if_full()
        super().record_step(data, is_new_episode)

    def _record_step(self, data: Any, is_new_episode: bool) -> None:
        timestep, writer = data.timestep, self.writer
        try:
            if writer.steps:
                writer.update_step(action=data.action, reward=timestep.reward, discount=timestep.discount)
            writer.add_step(observation=timestep.observation, infos=data.custom_data)
        except BaseException:
            writer.abandon_episode()
            raise
        if timestep.last():
            self._pending_last_timestep = timestep
            if not _can_receive_metadata_later():
                self._end_episode()

    def set_episode_metadata(self, data: Any) -> None:
        self.writer.update_metadata(data, replace=True)
        self._end_episode()

    def _end_episode(self) -> None:
        last_timestep, self._pending_last_timestep = self._pending_last_timestep, None
        if last_timestep is not None and self.writer.steps > 1:
            end_dm_env_episode(self.writer, last_timestep.discount)

    def _close_shard_if_full(self) -> None:
        if 0 < self._max_episodes_per_shard <= self.writer.episodes - self._checkpointed_episode_count:
            self.writer.checkpoint()
            self._checkpointed_episode_count = self.writer.episodes

    def close(self) -> None:
        atexit.unregister(self._end_episode)
        try:
            self._end_episode()
        finally:
            self.writer.close()

    def __del__(self) -> None:
        """Do nothing. The base class calls `close` during garbage collection, but `writer` closes itself at exit."""


def _resolve_version_directory(directory: Path, version: str | None) -> Path:
    if version is None or directory.name == version:
        return directory
    if not is_version(version) or is_version(directory.name):
        raise UsageError(
            f"{directory}: version must have the form 1.0.0, and data_directory must not end in another version; "
            f"got version={version!r}."
        )
    return directory / version


def _parse_config_fields(config: Any) -> dict[str, Field]:
    """Return the step fields that `config`, a `tfds.rlds.rlds_base.DatasetConfig`, declares."""
    if config is None:
        return {}
    import tensorflow_datasets as tfds
    from google.protobuf.json_format import MessageToDict

    declared_features = {name: getattr(config, f"{name}_info") for name in CORE_GROUPS} | {
        "infos": config.step_metadata_info or None
    }
    step_features = {name: feature for name, feature in declared_features.items() if feature is not None}
    if not step_features:
        return {}
    features = tfds.features.FeaturesDict({"steps": tfds.features.Dataset(step_features)})
    fields = parse_features(MessageToDict(features.to_proto())).schema.steps
    # Omit string fields, because TFDS does not distinguish text from bytes.
    return {path: field for path, field in fields.items() if field.codec or not field.is_string}


def _can_receive_metadata_later() -> bool:
    """Return whether the calling `EnvLogger` may have an `episode_fn`, which runs after an episode's last step.

    The backend API does not expose `episode_fn`, so the `EnvLogger` is found on the call stack. Always waiting for the
    next reset would lose a finished episode in a crash.
    """
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") != "envlogger.environment_logger":
        frame = frame.f_back
    return frame is None or getattr(frame.f_locals.get("self"), "_episode_fn", True) is not None
