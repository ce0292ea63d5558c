"""The queue of episodes that have ended but are not yet stored.

An episode that the destination dataset rejects is written to a separate rescue dataset.
"""

import os
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import CORE_GROUPS, EPISODE_FIELDS, FLAG_FIELDS
from rlds_builders.episodes.schema import Schema
from rlds_builders.errors import Error, format_count
from rlds_builders.recording.image_encoder import encode_pending_images
from rlds_builders.recording.store import RecordingStore

# If more episodes are pending, `flush_in_background` blocks until all are stored, which bounds memory use.
MAX_PENDING_EPISODES = 4


class PendingEpisodeQueue:
    def __init__(self, store: RecordingStore, open_store: Callable[[Path], RecordingStore], strict: bool) -> None:
        self._store = store
        self._open_store = open_store
        self._strict = strict
        self._reset_state()

    def _reset_state(self) -> None:
        self.episodes: deque[tuple[EpisodeBatch, Schema]] = deque()
        self._rejections: deque[Error] = deque()  # Errors that have not been raised to the caller yet.
        self._store_lock = threading.Lock()
        self._executor: ThreadPoolExecutor | None = None
        # Each `_store_all_episodes` call also retries the episodes that earlier calls failed to store.
        self._latest_future: Future[None] | None = None
        self._process_id = os.getpid()

    def _reset_after_fork(self) -> None:
        """Empty the queue in a forked child, which inherits `episodes` but not the thread of `_executor`."""
        if self._process_id != os.getpid():
            self._reset_state()

    def enqueue_episode(self, episode: tuple[EpisodeBatch, Schema]) -> None:
        self._reset_after_fork()
        self.episodes.append(episode)

    def flush(self) -> None:
        """Store all pending `episodes` in order. After `OSError` or Ctrl-C, the unstored episodes stay queued."""
        self._reset_after_fork()
        if self._latest_future:
            self._latest_future.exception()  # Wait without raising, because failed episodes are retried below.
        self._latest_future = self._executor = None
        self._store_all_episodes()
        self._raise_rejections()

    def flush_in_background(self) -> None:
        if len(self.episodes) > MAX_PENDING_EPISODES:
            self.flush()
            return
        try:
            self.raise_background_error()
        finally:
            self._executor = self._executor or ThreadPoolExecutor(1, "rlds-builders-recorder")
            try:
                self._latest_future = self._executor.submit(self._store_all_episodes)
            except RuntimeError:  # The interpreter is shutting down, so executors accept no new work.
                self.flush()

    def raise_background_error(self) -> None:
        """Raise each pending error from the background thread once, without blocking."""
        if self._latest_future or self._rejections:
            self._reset_after_fork()
            self._raise_rejections()
            if (future := self._latest_future) and future.done():
                self._latest_future = None
                future.result()

    def flush_with_fallback(self) -> None:
        """Flush the queue. On `OSError`, store `episodes` in the temporary directory, which may be on another disk."""
        try:
            self.flush()
        except OSError as error:
            with suppress(OSError, Error), self._store_lock:
                if self.episodes:
                    rescue_store = self._open_rescue_store(Path(tempfile.gettempdir()))
                    while self.episodes:
                        self._store_oldest_episode(rescue_store)
                    rescue_store.checkpoint()
                    message = (
                        f"Cannot write to {self._store.path}. The pending episodes are in {rescue_store.path} instead."
                    )
                    error = OSError(
                        error.errno, f"{message} Add these episodes to the dataset with `rlds-builders append`."
                    )
            while self._rejections:
                error.add_note(str(self._rejections.popleft()))
            raise error from None

    def _store_all_episodes(self) -> None:
        with self._store_lock:
            while self.episodes:
                try:
                    if rejection := self._store_or_rescue_episode():
                        self._rejections.append(rejection)
                except OSError as error:
                    raise OSError(
                        error.errno,
                        f"Cannot write to {self._store.path}: {error.strerror or error}. Pending in memory: "
                        f"{format_count(len(self.episodes), 'episode')}. Fix the cause, then continue recording or "
                        "call checkpoint().",
                    ) from None

    def _raise_rejections(self) -> None:
        if rejections := [self._rejections.popleft() for _ in range(len(self._rejections))]:
            raise type(rejections[0])("\n".join(map(str, rejections)))

    def _store_oldest_episode(self, store: RecordingStore) -> None:
        encode_pending_images(self.episodes[0][0])
        previous_count = store.episode_count
        try:
            store.add_episode(*self.episodes[0], self._strict)
        finally:
            # An error may occur after the commit, and the episode must not be stored twice.
            if store.episode_count > previous_count:
                self.episodes.popleft()

    def _store_or_rescue_episode(self) -> Error | None:
        """Store `episodes[0]`, and return the `Error` that the dataset raised, or None.

        A rejected episode is moved to a rescue dataset, so that it does not block later episodes.
        """
        previous_count = self._store.episode_count
        try:
            self._store_oldest_episode(self._store)
        except Error as rejection:
            if self._store.episode_count > previous_count:
                return rejection
            return type(rejection)(f"{rejection} {self._rescue_episode()}")
        return None

    def _rescue_episode(self) -> str:
        """Move `episodes[0]` to a new dataset next to the destination, and return a message that states the outcome."""
        rescue_store = self._open_rescue_store(self._store.path.parent.parent)
        batch, schema = self.episodes[0]
        # `core_schema` is the fallback if RLDS cannot represent a field under `infos`.
        core_schema = schema.select_fields([*CORE_GROUPS, *FLAG_FIELDS], EPISODE_FIELDS)
        for candidate_schema, message_prefix in (
            (schema, "The episode is"),
            (core_schema, "Its observations, actions and rewards are"),
        ):
            with suppress(Error):
                rescue_store.add_episode(batch, candidate_schema, self._strict)
                self.episodes.popleft()
                rescue_store.checkpoint()
                return f"{message_prefix} in {rescue_store.path} instead."
        self.episodes.popleft()
        return "The episode was discarded, because RLDS cannot represent it."

    def _open_rescue_store(self, parent_directory: Path) -> RecordingStore:
        return self._open_store(parent_directory / f"rescued_{os.urandom(4).hex()}")
