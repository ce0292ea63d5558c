"""Estimates of a build's size and duration, extrapolated from the first parts, since compression ratios vary."""

import os
import shutil
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np

from rlds_builders.episodes import images
from rlds_builders.errors import StorageError
from rlds_builders.formats.sink import Sink, WriteTask
from rlds_builders.formats.source import Source
from rlds_builders.option_syntax import format_flags
from rlds_builders.storage.paths import is_local

MIN_REPORTED_SECONDS = 10
MIN_REPORTED_GROWTH_FACTOR = 5
MIN_REPORTED_BYTES = 50e6


class InsufficientDiskSpaceError(StorageError):
    """The remaining parts of a build would not fit on the disk."""


@runtime_checkable
class SizeAdvisor(Protocol):
    """A sink with its own image and video storage options.

    `list_smaller_options` is called instead of `_list_default_options` for such a sink.
    """

    def list_smaller_options(self) -> list[str]:
        """Return the options that make the output smaller, formatted for the user. Call this after `Sink.begin`."""


class BuildEstimator:
    """Prints the estimated size and duration of a long build, and stops a build that would fill the disk."""

    def __init__(
        self, sink: Sink[Source], tasks: Sequence[WriteTask], staging_directory: Path, worker_count: int
    ) -> None:
        self._sink, self._staging_directory, self._worker_count = sink, staging_directory, worker_count
        self._task_sizes = np.array([sink.source.info.episodes.sizes[task.indices].sum() for task in tasks])
        self._is_finished = np.zeros(len(tasks), bool)
        self._start_time = time.monotonic()
        self._next_estimate_count = worker_count
        self._is_enabled = is_local(staging_directory)
        # Some sinks allocate their entire file in `begin`.
        self._preallocated_bytes = _measure_disk_usage(staging_directory) if self._is_enabled else 0

    def record_finished_task(self, index: int, outcome: tuple[Any, bool]) -> None:
        """Mark task `index` as finished, and update the estimate each time the number of finished tasks has doubled.

        `outcome` is `(task_result, is_reused)`, from `PartWriter`. A reused part disables estimates, since the
        interrupted run already made them.
        """
        self._is_finished[index] = True
        self._is_enabled &= not outcome[1]
        if not self._is_enabled or self._is_finished.sum() < self._next_estimate_count or self._is_finished.all():
            return
        used_bytes = _measure_disk_usage(self._staging_directory)
        free_bytes = shutil.disk_usage(self._staging_directory).free
        written_bytes = used_bytes - self._preallocated_bytes
        total_input_bytes, finished_input_bytes = self._task_sizes.sum(), self._task_sizes[self._is_finished].sum()
        estimated_bytes = self._preallocated_bytes + written_bytes * total_input_bytes / finished_input_bytes
        # `started_input_bytes` includes the tasks in progress, whose parts are partly written.
        started_input_bytes = min(total_input_bytes, finished_input_bytes + self._worker_count * self._task_sizes.max())
        if written_bytes * (total_input_bytes / started_input_bytes - 1) > free_bytes:
            raise InsufficientDiskSpaceError(
                f"{self._sink.destination} requires about {_format_size(estimated_bytes)}, but its disk has "
                f"{_format_size(used_bytes + free_bytes)} free. Free some space, or write to another disk. "
                f"{_format_size_advice(self._sink)}".strip()
            )
        if self._next_estimate_count == self._worker_count:
            _print_estimate(
                self._sink,
                estimated_bytes,
                (time.monotonic() - self._start_time) * (~self._is_finished).sum() / self._is_finished.sum(),
            )
        self._next_estimate_count *= 2


def _print_estimate(sink: Sink[Source], estimated_bytes: float, remaining_seconds: float) -> None:
    growth_messages = _describe_growth(sink, estimated_bytes)
    if growth_messages or remaining_seconds > MIN_REPORTED_SECONDS:
        remaining_text = (
            f"{remaining_seconds:.0f} s" if remaining_seconds < 100 else f"{remaining_seconds / 60:,.0f} min"
        )
        print(
            *growth_messages,
            f"Estimated size: {_format_size(estimated_bytes)}. Estimated time remaining: {remaining_text}.",
            sep="\n",
            file=sys.stderr,
        )


def list_growth_notes(sink: Sink[Source], output: Path) -> list[str]:
    """Return a note for the summary if `output` exceeds `MIN_REPORTED_GROWTH_FACTOR` times the source's size."""
    return _describe_growth(sink, _measure_disk_usage(output)) if _format_size_advice(sink) and is_local(output) else []


def _describe_growth(sink: Sink[Source], output_bytes: float) -> list[str]:
    files = sink.source.info.files
    if output_bytes < MIN_REPORTED_BYTES or not (advice := _format_size_advice(sink)) or not all(map(is_local, files)):
        return []
    source_bytes = sum(map(_measure_disk_usage, files))
    message = (
        f"{advice} With the current options, the size grows from {_format_size(source_bytes)} to "
        f"{_format_size(output_bytes)}."
    )
    return [message] if output_bytes > MIN_REPORTED_GROWTH_FACTOR * source_bytes > 0 else []


def _format_size_advice(sink: Sink[Source]) -> str:
    options = sink.list_smaller_options() if isinstance(sink, SizeAdvisor) else _list_default_options(sink)
    return f"To reduce the size: {'; '.join(options)}." if options else ""


def _list_default_options(sink: Sink[Source]) -> list[str]:
    jpeg_compatible_fields = [
        field for path, field in sink.schema.steps.items() if field.image and images.is_jpeg_compatible(path, field)
    ]
    if sink.source.info.capabilities.has_video:
        options = [f"{format_flags(to='lerobot')} copies video without re-encoding"]
    else:
        options = [format_flags(to="lerobot", images="video")]
    if any(field.codec == "png" for field in jpeg_compatible_fields):
        options.append(format_flags(images="jpeg"))
    return [*options, format_flags(resize=256)] if jpeg_compatible_fields else []


def _measure_disk_usage(path: Path) -> int:
    """Return the number of bytes allocated to the files at `path`.

    This may be less than the file sizes, because HDF5 files are sparse until their data is written.
    """
    files = [os.path.join(directory, name) for directory, _, names in os.walk(path) for name in names]
    total_bytes = 0
    for file in files if path.is_dir() else [str(path)]:
        try:
            stat = os.stat(file)
        except FileNotFoundError:
            continue  # A worker renamed the file after it was listed.
        total_bytes += min(stat.st_size, 512 * getattr(stat, "st_blocks", stat.st_size))
    return total_bytes


def _format_size(byte_count: float) -> str:
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:,.0f} MB"
