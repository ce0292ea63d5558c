"""Measuring the time and memory of subprocesses, and printing the results as a Markdown table."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

REPOSITORY_ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class ProcessMeasurement:
    seconds: float
    peak_megabytes: float = 0


def build_cli_command(*arguments: object) -> list[object]:
    return [sys.executable, "-m", "rlds_builders", *arguments]


def build_python_command(*arguments: object) -> list[object]:
    return [sys.executable, *arguments]


def measure_time(
    command: Sequence[object], repeats: int = 1, setup: Callable[[], object] = lambda: None
) -> ProcessMeasurement:
    """Return the median wall time of `repeats` runs of `command`.

    `setup` is called before each run and is not timed.
    """
    return measure_interleaved_times([(command, setup)], repeats)[0]


def measure_interleaved_times(
    jobs: Sequence[tuple[Sequence[object], Callable[[], object]]], repeats: int
) -> list[ProcessMeasurement]:
    """Return the median wall time of each (command, setup) pair in `jobs`.

    The runs are interleaved, so that drift in the machine's speed affects all commands equally.
    """
    durations_by_job: list[list[float]] = [[] for _ in jobs]
    for _ in range(repeats):
        for (command, setup), job_durations in zip(jobs, durations_by_job, strict=True):
            setup()
            start_time = time.perf_counter()
            with _run_process(command) as process:
                process.wait()
            job_durations.append(time.perf_counter() - start_time)
    return [ProcessMeasurement(statistics.median(job_durations)) for job_durations in durations_by_job]


def measure_memory(command: Sequence[object]) -> ProcessMeasurement:
    """Return the peak resident memory of `command`, summed over its process tree. The sampling slows the run."""
    start_time, peak_bytes = time.perf_counter(), 0
    with _run_process(command) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                parent = psutil.Process(process.pid)
                peak_bytes = max(
                    peak_bytes,
                    sum(tree_process.memory_info().rss for tree_process in [parent, *parent.children(recursive=True)]),
                )
            time.sleep(0.02)
    return ProcessMeasurement(time.perf_counter() - start_time, peak_bytes / 1e6)


@contextmanager
def _run_process(command: Sequence[object]) -> Iterator[subprocess.Popen]:
    environment_variables = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT), "TF_CPP_MIN_LOG_LEVEL": "3"}
    with tempfile.TemporaryFile() as log_file:
        process = subprocess.Popen(
            list(map(str, command)), stdout=log_file, stderr=subprocess.STDOUT, env=environment_variables
        )
        yield process
        if process.returncode:
            log_file.seek(0)
            raise SystemExit(
                f"The command {command} failed with exit code {process.returncode}:\n"
                f"{log_file.read().decode(errors='replace')[-3000:]}"
            )


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="rlds-builders-benchmark-") as directory:
        yield Path(directory)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print("|" + "---|" * len(titles))
