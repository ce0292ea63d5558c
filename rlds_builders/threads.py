"""Thread pools for codecs, hashes and storage clients, which all release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

CONCURRENT_REQUESTS = 32
_LOADER_THREADS = 16


def count_usable_cores() -> int:
    """Return the count of cores that the CPU affinity and a container's CPU quota allow."""
    from loky import cpu_count  # Slow to import, and small jobs do not need it.

    return cpu_count()


def map_in_threads(
    function: Callable[[T], R],
    items: Iterable[T],
    thread_count: int,
    prefetch_per_thread: int = 2,
    on_exit: Callable[[], None] = lambda: None,
) -> Generator[R, None, None]:
    """Like `map`, on `thread_count` threads, with at most `prefetch_per_thread` pending items per thread.

    `on_exit` is called before waiting for the running calls, so that it can signal them to stop.
    """
    if thread_count == 1:
        yield from map(function, items)
        return
    pool, pending_futures = ThreadPoolExecutor(thread_count), deque[Future[R]]()
    try:
        for item in items:
            pending_futures.append(pool.submit(function, item))
            if len(pending_futures) > prefetch_per_thread * thread_count:
                yield pending_futures.popleft().result()
        while pending_futures:
            yield pending_futures.popleft().result()
    finally:
        on_exit()
        pool.shutdown(cancel_futures=True)


def get_background_pool(max_threads: int, spare_cores: int = 0) -> ThreadPoolExecutor:
    """Return this process's pool for work that runs concurrently with a training or control loop.

    It has at most `max_threads` threads, and leaves `spare_cores` cores unused.
    """
    return _create_background_pool(os.getpid(), max_threads, spare_cores)


def run_in_background(task: Callable[[], R]) -> Callable[[], R]:
    """Start `task` on the loader thread pool, and return a function that waits for the result of `task`."""
    try:
        return get_background_pool(_LOADER_THREADS).submit(task).result
    except RuntimeError:  # The main thread has exited and shut down all pools, but another thread is still reading.
        return cache(task)


def get_request_pool() -> ThreadPoolExecutor:
    """Return this process's pool for remote storage requests. Its tasks must not wait for each other."""
    return _create_request_pool(os.getpid())


@cache
def _create_request_pool(process_id: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(CONCURRENT_REQUESTS)


@cache
def _create_background_pool(process_id: int, max_threads: int, spare_cores: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(1, min(max_threads, count_usable_cores() - spare_cores)))
