"""A thread pool for per-file operations. Hashing and all storage backends release the GIL."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from contextlib import closing
from typing import TypeVar

from rlds_builders.building.execution import track_progress
from rlds_builders.threads import map_in_threads

T = TypeVar("T")
NameT = TypeVar("NameT")
CancellationCheck = Callable[[], None]  # Raises `CancelledError` after the operation is cancelled.

FILE_THREAD_COUNT = 8


def map_files(
    function: Callable[[NameT, CancellationCheck], T],
    names: Iterable[NameT],
    description: str,
    thread_count: int = FILE_THREAD_COUNT,
) -> dict[NameT, T]:
    """Return `function(name, check_cancelled)` for each of `names`, computed on `thread_count` threads.

    After an error or Ctrl-C, each running call stops at its next `check_cancelled()`.
    """
    names, cancel_event = list(names), threading.Event()

    def check_cancelled() -> None:
        if cancel_event.is_set():
            raise CancelledError

    with closing(
        map_in_threads(lambda name: function(name, check_cancelled), names, thread_count, len(names), cancel_event.set)
    ) as file_results:
        return dict(zip(names, track_progress(file_results, description, len(names)), strict=True))
