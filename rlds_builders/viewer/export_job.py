"""The Export button of `view`: runs one conversion at a time, with a snapshot of the marks."""

import json
import tempfile
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rlds_builders.api.conversion import convert
from rlds_builders.building.dataset_lock import lock_dataset_for_replacement
from rlds_builders.building.execution import Execution, progress_callback
from rlds_builders.building.overwrite_policy import is_system_file, list_file_names
from rlds_builders.configuration.marks import apply_marks
from rlds_builders.configuration.marks_file import EpisodeMarks
from rlds_builders.errors import Error
from rlds_builders.formats import registry
from rlds_builders.formats.source import Source
from rlds_builders.storage import typed_json
from rlds_builders.storage.file_versions import FileSnapshot
from rlds_builders.storage.paths import as_path, get_cache_path, resolve_symlinks, write_atomically
from rlds_builders.viewer.background_jobs import BackgroundJobRunner

MarksByEpisode = Mapping[int, EpisodeMarks]

# The files through which the server and the export's process communicate.
_PROGRESS_FILE = "progress.json"
_CANCEL_FILE = "cancel"


@dataclass(frozen=True)
class ExportJob:
    """The conversion that the background process runs. `options` are keywords of `convert`."""

    source: Source
    marks_path: Path
    output_path: Path
    options: dict[str, Any]

    def run_conversion(self, marks: MarksByEpisode, status_directory: Path) -> str:
        """Write the dataset with `marks` applied, report progress in `status_directory`, and return the summary.

        A fingerprint of the written output is stored in the cache. The next run may replace the output only if it still
        matches that fingerprint.
        """
        progress_callback.set(partial(_report_progress, status_directory))
        source, execution = self.source, Execution(self.options.get("workers"))
        if marks:
            source = apply_marks(source, marks, self.marks_path, execution)
        sink_class = registry.get_format(self.options.get("to", registry.DEFAULT_FORMAT)).load_sink_class()
        destination = sink_class.resolve_destination(as_path(self.output_path))
        fingerprint_path = get_cache_path("exports", str(resolve_symlinks(destination)), ".json")
        options = dict(self.options)
        # Hold the lock so that other writers' changes to `destination` are neither overwritten nor included in its
        # fingerprint.
        with lock_dataset_for_replacement(destination):
            if fingerprint_path.exists() and fingerprint_path.read_bytes() == self._compute_output_fingerprint(
                destination
            ):
                options["overwrite"] = True
            conversion = convert(source, self.output_path, **options)
            # If `fingerprint_path` cannot be written, the next run needs `overwrite`.
            with suppress(OSError), write_atomically(fingerprint_path) as file:
                file.write(self._compute_output_fingerprint(destination))
        return str(conversion)

    def _compute_output_fingerprint(self, destination: Path) -> bytes:
        """Return bytes that identify `self.source`, `self.marks_path` and the version of each file at `destination`."""
        destination = resolve_symlinks(as_path(destination))
        file_names = sorted(name for name in list_file_names(destination) if not is_system_file(destination, name))
        files = [destination / name for name in file_names] or [destination]
        origin = [
            str(resolve_symlinks(self.source.path)),
            sorted(self.source.info.splits),
            str(resolve_symlinks(self.marks_path)),
        ]
        # `version[:-1]` omits the inode's change time, which chmod also updates.
        file_versions = [(name, version and version[:-1]) for name, version in FileSnapshot(files).compute_key()]
        return typed_json.dumps([origin, file_versions]).encode()


def _report_progress(status_directory: Path, description: str, completed_count: int, total_count: int | None) -> None:
    if description == "Writing" and (status_directory / _CANCEL_FILE).exists():  # Never cancel during the commit.
        raise CancelledError
    with suppress(OSError), write_atomically(status_directory / _PROGRESS_FILE) as file:
        file.write(
            json.dumps({"description": description, "completed": completed_count, "total": total_count}).encode()
        )


@dataclass(frozen=True)
class _ExportRun:
    marks: MarksByEpisode
    status_directory: Path
    summary_future: "Future[str]"


class Exporter:
    """Stores the state of the latest export, so that every tab can show it, even after a reload."""

    def __init__(self, job: ExportJob, job_runner: BackgroundJobRunner) -> None:
        self._job, self._job_runner = job, job_runner
        self._executor, self._lock = ThreadPoolExecutor(1), threading.Lock()
        self._temporary_directory: tempfile.TemporaryDirectory[str] | None = None
        self._latest_export: _ExportRun | None = None

    def start_export(self, read_marks: Callable[[], MarksByEpisode]) -> None:
        """Export the marks that `read_marks` returns.

        A running export continues if its marks are equal, and is cancelled otherwise.
        """
        with self._lock:
            marks = read_marks()
            if (previous_export := self._latest_export) and not previous_export.summary_future.done():
                if previous_export.marks == marks:
                    return
                previous_export.summary_future.cancel()
                (previous_export.status_directory / _CANCEL_FILE).touch()
            self._temporary_directory = self._temporary_directory or tempfile.TemporaryDirectory(prefix="rlds-view-")
            status_directory = Path(tempfile.mkdtemp(dir=self._temporary_directory.name))
            run_job = partial(self._job.run_conversion, marks, status_directory)
            summary_future = self._executor.submit(lambda: self._job_runner.start_job(run_job).result())
            self._latest_export = _ExportRun(marks, status_directory, summary_future)

    def get_status(self, read_marks: Callable[[], MarksByEpisode]) -> dict[str, Any]:
        with self._lock:
            if not (export := self._latest_export):
                return {"state": "idle"}
            is_done = export.summary_future.done()
        status: dict[str, Any] = {"isOutdated": export.marks != read_marks()}
        if not is_done:
            progress_path = export.status_directory / _PROGRESS_FILE
            progress = typed_json.read_json(progress_path) if progress_path.exists() else None
            return status | {"state": "running", "progress": progress}
        if error := export.summary_future.exception():
            message = str(error) if isinstance(error, Error | OSError) else repr(error)
            return status | {"state": "failed", "text": message}
        return status | {"state": "done", "text": export.summary_future.result()}

    def close(self) -> None:
        """Delete the temporary files. Call `BackgroundJobRunner.stop_jobs` first, which terminates a running export."""
        self._executor.shutdown(cancel_futures=True)
        if self._temporary_directory:
            self._temporary_directory.cleanup()
