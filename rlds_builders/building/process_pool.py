"""A parallel `map` over worker processes."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

from rlds_builders.errors import Error
from rlds_builders.option_syntax import format_flag_name, get_command_flags, set_command_flags
from rlds_builders.storage.paths import GCS_GRPC_MODULE

START_METHOD = "fork" if sys.platform == "linux" else "loky"  # Forking is faster, but safe only on Linux.


class _WorkQueue:
    """Distributes `items` to workers as `range_count` contiguous index ranges.

    The list of remaining ranges is the only message in `_remaining_ranges`, so receiving the list also acts as a lock.
    """

    def __init__(self, function: Callable[[Any], Any], items: Sequence[Any], range_count: int, context: Any) -> None:
        self.function, self.items = function, items
        self.command_flags = get_command_flags()  # A worker that is not forked does not inherit the command's flags.
        self._range_index: int | None = None
        self._remaining_ranges = context.SimpleQueue()
        self._remaining_ranges.put(
            [
                range(range_index * len(items) // range_count, (range_index + 1) * len(items) // range_count)
                for range_index in range(range_count)
            ]
        )

    def claim_index(self) -> int:
        """Remove and return the next index of this worker's range or, if that range is empty, of the longest range."""
        ranges = self._remaining_ranges.get()
        if self._range_index is None or not ranges[self._range_index]:
            self._range_index = ranges.index(max(ranges, key=len))
        index, ranges[self._range_index] = ranges[self._range_index][0], ranges[self._range_index][1:]
        self._remaining_ranges.put(ranges)
        return index


_work_queue: _WorkQueue  # Set in each worker process. A forked worker inherits it without pickling.
# A worker holds `_queue_access_lock` while it uses the pool's queues, which would stay locked if the worker exited
# during that use.
_queue_access_lock = threading.Lock()


def get_start_method() -> str:
    """Return `START_METHOD`, or "loky" once gcsfs may have opened a gRPC channel, whose locks a fork would copy."""
    return "loky" if GCS_GRPC_MODULE in sys.modules else START_METHOD


def get_process_context() -> Any:
    if get_start_method() == "fork":
        return multiprocessing.get_context("fork")
    from loky.backend import get_context  # loky pickles lambdas, and does not run the user's main script again.

    return get_context("loky")


def map_in_processes(
    function: Callable[[Any], Any],
    items: Sequence[Any],
    worker_count: int,
    in_order: bool = False,
    on_result: Callable[[int, Any], None] = lambda index, item_result: None,
) -> Generator[Any, None, None]:
    """Yield `function(item)` for each of `items` in order, using `worker_count` processes.

    The workers exit when the generator is closed. Each worker processes a contiguous range of `items`, because
    compressed files are fast only when read sequentially. With `in_order`, the items are started in order instead.
    `on_result(index, item_result)` is called as each result is received, which may be before that result is yielded.
    """
    worker_count = min(worker_count, len(items))
    if worker_count <= 1 or multiprocessing.current_process().daemon:  # A daemon process cannot have children.
        for index, item_result in enumerate(map(function, items)):
            on_result(index, item_result)
            yield item_result
        return
    context = get_process_context()
    stop_reader, stop_writer = context.Pipe(duplex=False)
    work_queue = _WorkQueue(function, items, 1 if in_order else worker_count, context)
    if context.get_start_method() == "fork":
        pool = ProcessPoolExecutor(worker_count, context, _initialize_worker, (work_queue, stop_reader, stop_writer))
    else:
        import loky

        pool = loky.ProcessPoolExecutor(
            worker_count, context=context, initializer=_initialize_worker, initargs=(work_queue, stop_reader)
        )
    with pool, stop_writer, stop_reader:
        try:
            with _block_sigint():
                futures = deque(pool.submit(_run_next_item) for _ in items)
            results_by_index: dict[int, Any] = {}
            for index in range(len(items)):
                while index not in results_by_index:
                    finished_index, results_by_index[finished_index] = futures.popleft().result()
                    on_result(finished_index, results_by_index[finished_index])
                yield results_by_index.pop(index)
        except BrokenExecutor:
            raise Error(
                f"A worker process died, possibly because it ran out of memory ({worker_count} workers were "
                f"running). Run the command again, and reduce {format_flag_name('workers')} if the error "
                "repeats."
            ) from None


@contextmanager
def _block_sigint() -> Iterator[None]:
    """Block SIGINT. Workers inherit the signal mask, so Ctrl-C cannot reach a worker before it ignores SIGINT."""
    if sys.platform == "win32":
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _initialize_worker(work_queue: _WorkQueue, stop_reader: Connection, *inherited_writers: Connection) -> None:
    global _work_queue
    _work_queue = work_queue
    set_command_flags(work_queue.command_flags)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Only the parent process reports Ctrl-C.
    for stop_writer in inherited_writers:
        stop_writer.close()
    _queue_access_lock.acquire()
    threading.Thread(target=_exit_on_pipe_close, args=[stop_reader], daemon=True).start()


def _run_next_item() -> tuple[int, Any]:
    _queue_access_lock.release()
    try:
        index = _work_queue.claim_index()
        return index, _work_queue.function(_work_queue.items[index])
    finally:
        _queue_access_lock.acquire()


def _exit_on_pipe_close(stop_reader: Connection) -> None:
    """Exit this worker when `stop_reader` reaches end of file, which also happens if the parent is killed.

    While the parent is alive, wait for `_queue_access_lock`, since a partly sent result would block the parent forever.
    """
    stop_reader.poll(None)
    parent_process: Any = multiprocessing.parent_process()
    while not _queue_access_lock.acquire(timeout=0.05) and os.getppid() == parent_process.pid:
        pass
    os._exit(1)
