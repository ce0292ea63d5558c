"""An executor that runs the write tasks of a build as an Apache Beam pipeline."""

import json
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import cloudpickle

from rlds_builders.building.staging_directories import remove_staging_directory
from rlds_builders.errors import DataError, Error, SchemaMismatchError, UsageError, import_extra
from rlds_builders.option_syntax import get_command_flags, set_command_flags
from rlds_builders.storage import typed_json
from rlds_builders.storage.directory_listing import list_files_recursively
from rlds_builders.storage.paths import is_local, write_atomically

_FAILURES_DIRECTORY = "failures"


@dataclass(frozen=True)
class BeamExecutor:
    """Runs write tasks on the Beam `runner`, with the pipeline `options`.

    Every worker must have this package installed, and must access the source and the target by the same paths.
    """

    options: Any = None  # An instance of Beam's `PipelineOptions`.
    runner: Any = None

    @classmethod
    def from_flags(cls, flags: Sequence[str]) -> Self:
        """Return an executor whose pipeline options are parsed from Beam's command-line `flags`."""
        return cls(import_extra("apache_beam.options.pipeline_options", "beam").PipelineOptions(list(flags)))

    def __call__(
        self, part_writer: Any, tasks: Sequence[Any], description: str
    ) -> Generator[tuple[int, Any], None, None]:
        sink, staging_directory = part_writer.sink, part_writer.staging_directory
        if not sink.distributed:
            raise UsageError(
                f"Beam supports only RLDS output, not {type(sink).__name__}. Convert to other formats without Beam."
            )
        remove_staging_directory(staging_directory / _FAILURES_DIRECTORY)
        self._run_pipeline(part_writer, tasks, description)
        if not is_local(staging_directory):
            staging_directory.fs.invalidate_cache()
        if failure_files := [
            file for file in list_files_recursively(staging_directory / _FAILURES_DIRECTORY) if file.suffix == ".json"
        ]:
            error_name, message = typed_json.read_json(failure_files[0])
            remove_staging_directory(staging_directory / _FAILURES_DIRECTORY)
            error_types = {error_type.__name__: error_type for error_type in (DataError, SchemaMismatchError)}
            raise error_types.get(error_name, Error)(message)
        for index, write_task in enumerate(tasks):
            if (task_result := sink.collect_task_result(write_task, staging_directory)) is None:
                raise Error(
                    f"{staging_directory}: the pipeline finished without writing part {write_task.number} of split "
                    f"{write_task.split!r}. Beam's workers must access this directory by the same path: use a shared "
                    "disk or a URL."
                )
            yield index, (task_result, False)

    def _run_pipeline(self, part_writer: Any, tasks: Sequence[Any], description: str) -> None:
        beam = import_extra("apache_beam", "beam")
        pickled_writer = cloudpickle.dumps((part_writer, get_command_flags()))
        try:
            pipeline = beam.Pipeline(*self._resolve_runner_and_options())
            _ = pipeline | "Parts" >> beam.Create(tasks) | description >> beam.Map(_run_write_task, pickled_writer)
            pipeline.run().wait_until_finish()
        except Error:
            raise
        except Exception as error:  # Each runner has its own exception types.
            raise Error(
                f"The Beam pipeline failed: {error}\nRun the same command again to resume from the finished parts."
            ) from error

    def _resolve_runner_and_options(self) -> tuple[Any, Any]:
        options = self.options or self.from_flags([]).options
        explicit_options = options.get_all_options(drop_default=True)
        runner = self.runner or explicit_options.get("runner")
        if runner is None:  # Beam's default runner would download an executable.
            runner = "FnApiRunner"
        runner_name = runner if isinstance(runner, str) else type(runner).__name__
        if runner_name.lower().removesuffix("runner").endswith("dask"):
            dask_runner_module = import_extra("apache_beam.runners.dask.dask_runner", "dask")
            runner, dask_options = dask_runner_module.DaskRunner(), options.view_as(dask_runner_module.DaskOptions)
            if not dask_options.npartitions and not dask_options.partition_size:
                dask_options.partition_size = 1  # With Dask's default `partition_size`, one worker would get 128 tasks.
        return runner, options


def _run_write_task(write_task: Any, pickled_writer: bytes) -> int:
    """Run `write_task` on a Beam worker. Store any `Error` in the staging directory, for the driver to raise."""
    # Unpickle a writer for each task, because runners share one function between threads.
    part_writer, command_flags = cloudpickle.loads(pickled_writer)
    set_command_flags(command_flags)
    try:
        part_writer(write_task)
    except Error as error:  # A retry would fail again, and runners wrap the message in their own errors.
        with write_atomically(
            part_writer.staging_directory / _FAILURES_DIRECTORY / f"{write_task.split}-{write_task.number:05}.json"
        ) as file:
            file.write(json.dumps([type(error).__name__, str(error)]).encode())
    return write_task.number
