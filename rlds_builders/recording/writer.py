"""`rb.EpisodeWriter`, which records episodes from a custom loop or from arrays."""

import atexit
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

from rlds_builders.episodes import value_conversion
from rlds_builders.episodes.headers import OUTCOME_GROUPS
from rlds_builders.episodes.schema import Schema, flatten_tree, select_by_prefix
from rlds_builders.errors import DataError, UsageError, add_error_context
from rlds_builders.recording.episode_assembly import EndingFlags, RecordedColumn, assemble_episode
from rlds_builders.recording.episode_queue import PendingEpisodeQueue
from rlds_builders.recording.specs import build_declared_schema, build_space_metadata
from rlds_builders.recording.step_buffer import StepBuffer
from rlds_builders.recording.store import RecordingStore
from rlds_builders.recording.typing_rules import TypingRules, reject_reserved_path
from rlds_builders.storage.paths import PathLike, as_path


class EpisodeWriter:
    """Writes episodes to the RLDS dataset `dst`, creating it or appending to it. A stored episode survives a crash.

    Fields are inferred from the values, and every value is copied when it is passed. Any number of writers, in any
    processes, may write to one dataset concurrently.

    Args:
        schema: declares some or all fields: a `Schema`, or a dict of `Field`s, dm_env specs or Gymnasium spaces.
        split: the split to append to.
        metadata: dataset-level metadata.
        images: the codec for uint8 arrays of shape (H, W, 1 or 3) with H and W of at least 32, or None to store arrays.
            "jpeg" is lossy, so depth, masks and labels stay PNG. Such fields are detected by name.
        strict: whether a value that does not fit `schema` is an error.
        durable: False skips disk syncs. That is faster, but a power failure may then corrupt the dataset.
        float32: round float64 fields to float32, so that stock TFDS reads them at full speed without a decoder.
    """

    def __init__(
        self,
        dst: PathLike,
        schema: Schema | Mapping[str, Any] | None = None,
        *,
        split: str = "train",
        metadata: Mapping[str, Any] | None = None,
        images: str | None = "png",
        strict: bool = True,
        durable: bool = True,
        float32: bool = False,
    ) -> None:
        self._rules = TypingRules(build_declared_schema(schema), strict, images)
        self._step_buffer = StepBuffer(self._rules)
        declared_fields = self._rules.declared_schema.episode
        optional_fields = {
            path: field for path, field in declared_fields.items() if f"present/{path}" in declared_fields
        }
        initial_episode_fields = optional_fields | select_by_prefix(
            declared_fields, *(f"present/{path}" for path in optional_fields)
        )
        metadata = build_space_metadata(schema) | dict(metadata or {})
        open_store = partial(
            RecordingStore,
            split=split,
            metadata=metadata,
            initial_episode_fields=initial_episode_fields,
            durable=durable,
        )
        # Only `_store` receives `float32`, so rescued episodes are not rounded.
        self._store = open_store(as_path(dst).absolute(), float32=float32)
        self._queue = PendingEpisodeQueue(self._store, open_store, strict)
        self._metadata_buffer = StepBuffer(self._rules)
        self._is_closed = False
        self._has_failed_flush = False
        self._process_id = os.getpid()
        atexit.register(self._close_at_exit)

    @property
    def path(self) -> Path:
        """The dataset's version directory, which is created when the first episode is stored."""
        return self._store.path

    @property
    def episodes(self) -> int:
        """The number of episodes that this writer has stored in the dataset."""
        return self._store.episode_count

    @property
    def steps(self) -> int:
        """The number of steps in the current episode."""
        return self._step_buffer.step_count

    def add_step(self, step: Mapping[str, Any] | None = None, /, **fields: Any) -> None:
        """Start a step with the values in `step` and `fields`.

        The values are an `observation`, the `action` taken on it, its `reward` and `discount`, and any other fields.
        """
        if self._is_closed:
            self._require_open()
        self._queue.raise_background_error()
        self._step_buffer.add_step(fields if step is None else {**step, **fields})

    def update_step(self, **fields: Any) -> None:
        """Add `fields` to the current step, such as a reward that is known only after the action."""
        if not self._step_buffer.step_count:
            raise UsageError("update_step() was called with no current step. Call add_step() first.")
        self._step_buffer.update_step(fields)

    def update_metadata(self, metadata: Any, *, replace: bool = False) -> None:
        """Merge `metadata` into the current episode's `episode_metadata`, or overwrite it if `replace` is true."""
        if replace:
            self._metadata_buffer.truncate_steps(0)
        self._metadata_buffer.step_count = 1
        self._metadata_buffer.update_step({"episode_metadata": metadata})

    def end_episode(
        self,
        final_observation: Any = None,
        *,
        terminated: bool = False,
        truncated: bool = False,
        metadata: Any = None,
        wait: bool = True,
        **final_fields: Any,
    ) -> None:
        """End and store the episode. `final_observation` and `final_fields` are shorthand for one more `add_step`.

        Without a final observation, the episode's last step has a real action. With `wait=False` a background thread
        stores the episode, and any error is raised by the next call that adds or stores data. The call still blocks if
        four earlier episodes are pending.
        """
        self._require_open()
        # A retry after a failed flush has no steps, because its episode is already queued.
        if self.steps or not self._has_failed_flush:
            self.update_metadata(metadata)
            step_count = self.steps
            if final_observation is not None or final_fields:
                self._step_buffer.add_step({"observation": final_observation, **final_fields})
            try:
                self._enqueue_episode(EndingFlags(bool(terminated), bool(truncated), invalid=False))
            except DataError:
                self._step_buffer.truncate_steps(step_count)  # Remove the final step, so that the call can be retried.
                raise
        self._has_failed_flush = True
        if wait:
            self._queue.flush()
        else:
            self._queue.flush_in_background()
        self._has_failed_flush = False

    def add_episode(
        self, steps: Mapping[str, Any], *, terminated: bool = False, truncated: bool = False, metadata: Any = None
    ) -> None:
        """Store an episode from `steps`, a dict of arrays with a time axis: T actions, and T or T + 1 observations."""
        self._require_open()
        if not isinstance(steps, Mapping):
            raise UsageError(f"steps must be a dict of arrays with a time axis; got {type(steps).__name__}.")
        tuple_paths: set[str] = set()
        flat_steps = {
            path: step_values
            for path, step_values in flatten_tree(steps, tuples=tuple_paths).items()
            if step_values is not None
        }
        recorded_columns = {path: self._convert_column(path, step_values) for path, step_values in flat_steps.items()}
        reference_columns = (
            select_by_prefix(recorded_columns, "observation")
            or select_by_prefix(recorded_columns, *OUTCOME_GROUPS)
            or recorded_columns
        )
        step_count = max((len(recorded_column.column) for recorded_column in reference_columns.values()), default=0)
        for path, recorded_column in recorded_columns.items():
            if len(recorded_column.column) > step_count:
                raise DataError(
                    f"field {path}: expected at most {step_count} values, one per step, found "
                    f"{len(recorded_column.column)} values. Trim the array to the episode's length."
                )
        metadata_buffer = StepBuffer(self._rules)
        metadata_buffer.add_step({"episode_metadata": metadata})
        ending = EndingFlags(bool(terminated), bool(truncated), invalid=False)
        episode = assemble_episode(
            recorded_columns, metadata_buffer.to_recorded_columns(), step_count, ending, frozenset(tuple_paths)
        )
        self._queue.flush()
        # `episode` is not queued, because the caller still has `steps` after an error and can retry.
        self._store.add_episode(*episode, self._rules.strict)

    def _convert_column(self, path: str, step_values: Any) -> RecordedColumn:
        reject_reserved_path(path)
        with add_error_context(f"field {path}"):
            if not (isinstance(step_values, list) or getattr(step_values, "shape", None)) or not len(step_values):
                raise DataError(
                    f"expected an array or list with one value per step, found {step_values!r:.80}. Pass "
                    "per-episode values in metadata."
                )
            column, field = self._rules.resolve_column_type(
                path, value_conversion.as_column(step_values), allow_rounding=not hasattr(step_values, "dtype")
            )
            return RecordedColumn(field, value_conversion.cast_column(column, field))

    def abandon_episode(self) -> None:
        """Store the current episode's steps with `invalid` set, which marks an interrupted recording."""
        self._enqueue_invalid_episode()
        self._queue.flush()

    def _enqueue_invalid_episode(self) -> None:
        self._step_buffer.drop_incomplete_step()
        try:
            if self._step_buffer.step_count > 1:  # A single step contains no transition.
                self._enqueue_episode(EndingFlags(terminated=False, truncated=False, invalid=True))
        except DataError:  # The episode cannot be stored, and must not block later episodes.
            self.discard_episode()
            raise
        self.discard_episode()

    def discard_episode(self) -> None:
        """Discard the current episode without storing it."""
        self._step_buffer.truncate_steps(0)
        self._metadata_buffer.truncate_steps(0)

    def _enqueue_episode(self, ending: EndingFlags) -> None:
        step_buffer = self._step_buffer
        episode = assemble_episode(
            step_buffer.to_recorded_columns(),
            self._metadata_buffer.to_recorded_columns(),
            step_buffer.step_count,
            ending,
            frozenset(step_buffer.tuple_paths),
        )
        self._queue.enqueue_episode(episode)
        self.discard_episode()

    def checkpoint(self) -> None:
        """Store the pending episodes, then close and sync the open shard."""
        self._queue.flush()
        self._store.checkpoint()

    def close(self) -> None:
        """Abandon any episode in progress, then checkpoint. After an error, `close` can be called again."""
        if self._is_closed:
            return
        try:
            self._enqueue_invalid_episode()
        finally:
            try:
                self._queue.flush_with_fallback()
            finally:
                if not (self._queue.episodes or self.steps):
                    self._is_closed = True
                    atexit.unregister(self._close_at_exit)
        self._store.checkpoint()

    def _close_at_exit(self) -> None:
        # A forked child has only a copy of the current episode, and a deleted dataset must not be recreated.
        if os.getpid() == self._process_id and self.path.parent.exists():
            self.close()

    def _require_open(self) -> None:
        if self._is_closed:
            raise UsageError(
                f"The writer for {self.path} is closed. Create a new EpisodeWriter to append to the dataset."
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
