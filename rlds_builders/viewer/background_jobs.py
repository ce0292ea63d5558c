"""Runs jobs that read the entire dataset in background processes, so that the server stays responsive."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future
from typing import TypeVar

import loky

from rlds_builders.option_syntax import get_command_flags, set_command_flags

T = TypeVar("T")


class BackgroundJobRunner:
    """Runs each job in a new process, because a job forks workers and the multithreaded server cannot safely fork."""

    def __init__(self) -> None:
        self._executors: list[loky.ProcessPoolExecutor] = []
        self._lock, self._is_stopped = threading.Lock(), False

    def start_job(self, job: Callable[[], T]) -> "Future[T]":
        with self._lock:
            if self._is_stopped:
                raise CancelledError
            flags = get_command_flags() or {}  # Only commands start a server, so messages always show flags.
            executor = loky.ProcessPoolExecutor(1, timeout=5, initializer=_init_job_process, initargs=(flags,))
            self._executors.append(executor)
            return executor.submit(job)

    def stop_jobs(self) -> None:
        with self._lock:
            self._is_stopped = True
        for executor in self._executors:
            executor.shutdown(kill_workers=True)


def _init_job_process(flags: Mapping[str, str]) -> None:
    """Set the command's `flags`, lower this process's priority below the server's, and ignore SIGINT.

    The lower priority keeps playback responsive. The server handles SIGINT by killing the job.
    """
    set_command_flags(flags)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform != "win32":
        os.nice(5)
    threading.Thread(target=_exit_when_orphaned, args=[os.getppid()], daemon=True).start()


def _exit_when_orphaned(server_pid: int) -> None:
    """Exit when the process `server_pid` has exited. A killed server cannot stop its jobs, which may run for hours."""
    while os.getppid() == server_pid:
        time.sleep(1)
    os._exit(1)
