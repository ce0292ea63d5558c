"""Execution of a sink's write tasks in a staging directory."""

import hashlib
import math
import uuid
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlds_builders.building.build_estimates import BuildEstimator, InsufficientDiskSpaceError
from rlds_builders.building.execution import Execution, track_progress
from rlds_builders.building.process_pool import get_process_context, map_in_processes
from rlds_builders.building.staging_directories import create_staging_directory, remove_staging_directory
from rlds_builders.errors import DataError
from rlds_builders.formats.patch import WriteMismatchError
from rlds_builders.formats.serial_sink import SerialSink
from rlds_builders.formats.sink import Sink, WriteTask
from rlds_builders.formats.source import Source
from rlds_builders.storage import typed_json
from rlds_builders.storage.file_handles import PerProcessHandle
from rlds_builders.storage.file_versions import DatasetChangedError
from rlds_builders.storage.paths import remove_temporary_files
from rlds_builders.version import __version__

# More workers would mostly wait for their semaphore, each with one task's batches in memory.
_MAX_SERIAL_SINK_WORKERS = 4


@dataclass(frozen=True)
class StagedOutput:
    path: Path
    step_count: int
    reused_part_count: int  # The number of parts that an interrupted run had finished.


@dataclass(frozen=True)
class PartWriter:
    """The callable that every executor runs for a `WriteTask` of `sink`. A finished part is not rewritten."""

    sink: Sink[Source]
    staging_directory: Path
    # For a `SerialSink`: one semaphore per worker, used cyclically. Each task releases the next task's semaphore.
    semaphores: Sequence[Any] = ()

    def __call__(self, task: WriteTask) -> tuple[Any, bool]:
        """Write the part for `task`. Return the sink's result, and whether an existing part was reused."""
        if self.semaphores and isinstance(self.sink, SerialSink):
            batches = self.sink.read_ahead(task)
            self.semaphores[task.number % len(self.semaphores)].acquire()
            task_result = self.sink.write_blocks(batches, self.staging_directory)
            self.semaphores[(task.number + 1) % len(self.semaphores)].release()
            return task_result, False
        recovered_result = self.sink.recover_task_result(task, self.staging_directory)
        return (
            (self.sink.write_part(task, self.staging_directory), False)
            if recovered_result is None
            else (recovered_result, True)
        )


def write_parts(
    sink: Sink[Source], staging_directory: Path, execution: Execution
) -> tuple[list[tuple[WriteTask, Any]], int]:
    """Run all tasks of `sink`. Return each task with its result, and the number of reused parts."""
    core_count = execution.choose_worker_count(sink.source.info.episodes.sizes.sum())
    reader_count = max(1, min(len(sink.source), sink.source.info.capabilities.max_reader_count or len(sink.source)))
    # If `reader_count` is less than `core_count`, only `sink.threads` can use the remaining cores.
    sink.threads = min(core_count, math.ceil(2 * core_count / reader_count))
    sink.execution = Execution(execution.workers)
    sink.begin(staging_directory)
    tasks, worker_count, semaphores = sink.plan(), min(core_count, reader_count), []
    if execution.executor:
        outcomes_by_index = dict(
            track_progress(
                execution.executor(PartWriter(sink, staging_directory), tasks, "Writing"), "Writing", len(tasks)
            )
        )
        task_outcomes = [outcomes_by_index[index] for index in range(len(tasks))]
    else:
        if isinstance(sink, SerialSink) and (worker_count := min(worker_count, _MAX_SERIAL_SINK_WORKERS)) > 1:
            semaphores = [get_process_context().Semaphore(not worker_index) for worker_index in range(worker_count)]
        estimator = BuildEstimator(sink, tasks, staging_directory, worker_count)
        outcome_iterator = map_in_processes(
            PartWriter(sink, staging_directory, semaphores),
            tasks,
            worker_count,
            bool(semaphores),
            estimator.record_finished_task,
        )
        with closing(outcome_iterator):
            task_outcomes = list(track_progress(outcome_iterator, "Writing", len(tasks)))
    remove_temporary_files(staging_directory)
    task_results = [(task, task_result) for task, (task_result, _) in zip(tasks, task_outcomes, strict=True)]
    return task_results, sum(is_reused for _, is_reused in task_outcomes)


def write_staged_output(
    sink: Sink[Source], staging_root: Path, execution: Execution, options: dict[str, Any]
) -> StagedOutput:
    """Write the output of `sink` in `staging_root`, reusing the parts of a run with the same input and `options`."""
    staging_directory = create_staging_directory(staging_root, _compute_build_key(sink, options), sink.distributed)
    try:
        task_results, reused_part_count = write_parts(sink, staging_directory, execution)
        return StagedOutput(
            sink.commit(task_results, staging_directory), sink.count_steps(task_results), reused_part_count
        )
    except (DataError, DatasetChangedError, InsufficientDiskSpaceError, WriteMismatchError):
        remove_staging_directory(staging_directory)  # Resuming this build cannot succeed.
        raise
    finally:
        PerProcessHandle.close_all_handles()  # HDF5 cannot write to a file that is open for reading.


def _compute_build_key(sink: Sink[Source], options: dict[str, Any]) -> str:
    source_key = sink.source.compute_cache_key() or uuid.uuid4().hex
    key_components = [__version__, type(sink).__name__, source_key, sink.schema.to_tree(), options]
    return hashlib.sha256(typed_json.dumps(key_components).encode()).hexdigest()[:16]
