"""The server side of `view`: the HTTP routes that its page calls."""

import json
from collections.abc import Callable
from concurrent.futures import Future
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Self

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rlds_builders.building.execution import Execution
from rlds_builders.building.source_scan import scan_source
from rlds_builders.configuration.yaml_files import validate_tree
from rlds_builders.episodes import images
from rlds_builders.errors import UsageError
from rlds_builders.formats.source import ScannedSource, Source
from rlds_builders.inspection.dataset_check import check
from rlds_builders.inspection.dataset_inspection import inspect
from rlds_builders.inspection.episode_table import build_episode_table
from rlds_builders.inspection.report.episode_data import EpisodeDisplayData
from rlds_builders.inspection.report.list_columns import to_list_columns
from rlds_builders.inspection.report.overview import describe_schema, describe_statistics
from rlds_builders.inspection.report.page import get_dataset_name
from rlds_builders.storage.paths import PathLike, as_path
from rlds_builders.transforms.chunked_source import join_chunks
from rlds_builders.viewer.background_jobs import BackgroundJobRunner
from rlds_builders.viewer.export_job import Exporter, ExportJob
from rlds_builders.viewer.frame_cache import FrameCache
from rlds_builders.viewer.marks_store import (
    MarksEdit,
    MarksStore,
    get_default_export_path,
    get_default_marks_path,
    require_outside_dataset,
)

_MAX_CACHED_EPISODES = 2
_MAX_STEPS = 250_000  # Longer episodes are subsampled, because a browser cannot chart many more steps.


class ViewApp:
    """The routes of `view`. Requests identify episodes and steps by number, never by file path.

    `convert_options` are keywords of `convert`, for the export.
    """

    def __init__(
        self,
        source: Source,
        execution: Execution,
        marks: PathLike | None = None,
        output_path: PathLike | None = None,
        is_check_enabled: bool = True,
        **convert_options: Any,
    ) -> None:
        export_source = scan_source(source, execution)
        # Marks apply to entire episodes, so `_source` joins episode chunks. Only `export_source` keeps them.
        self._source = source = join_chunks(export_source)
        marks_path = require_outside_dataset(
            as_path(marks) if marks else get_default_marks_path(source), source, "--marks"
        )
        self.marks_store = MarksStore(source, marks_path)
        self._output_path: Path = require_outside_dataset(
            as_path(output_path) if output_path else get_default_export_path(source), source, "--out"
        )
        self._columns = to_list_columns(build_episode_table(source, execution))
        self._indices_by_number = {
            episode_number: index for index, episode_number in enumerate(source.info.episodes.numbers.tolist())
        }
        self._get_cached_episode: Callable[[int], tuple[EpisodeDisplayData, list[FrameCache]]] = lru_cache(
            _MAX_CACHED_EPISODES
        )(self._load_episode)
        self._job_runner, self._is_check_enabled = BackgroundJobRunner(), is_check_enabled
        self._execution = execution
        self._exporter = Exporter(
            ExportJob(export_source, marks_path, self._output_path, convert_options), self._job_runner
        )
        self._jobs: dict[Callable[..., Any], Future[Any]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._job_runner.stop_jobs()
        self._exporter.close()

    @property
    def routes(self) -> list[Route]:
        return [
            Route("/dataset", self._get_dataset),
            Route("/marks", self._get_marks),
            Route("/findings", partial(self._poll_job, _compute_findings)),
            Route("/statistics", partial(self._poll_job, _compute_statistics)),
            Route("/episodes/{number:int}", self._get_episode),
            Route("/episodes/{number:int}/cameras/{camera:int}/{step:int}", self._get_frame),
            Route("/episodes/{number:int}/marks", self._patch_marks, methods=["PATCH"]),
            Route("/export", self._handle_export, methods=["GET", "POST"]),
        ]

    def _get_dataset(self, request: Request) -> Response:
        source = self._source
        return _create_json_response(
            {
                **describe_schema(source),
                "name": get_dataset_name(source.path),
                "steps": int(source.index.headers["length"].sum()),
                "notes": source.info.diagnostics.notes,
                "columns": self._columns,
                "marks": self._describe_marks(),
                "marksFile": str(self.marks_store.path),
                "out": str(self._output_path),
                "checks": self._is_check_enabled,
            }
        )

    def _describe_marks(self) -> dict[int, dict[str, Any]]:
        return {
            episode_number: marks.annotations
            for episode_number, marks in self.marks_store.load_marks().items()
            if episode_number in self._indices_by_number
        }

    def _get_marks(self, request: Request) -> Response:
        return _create_json_response(self._describe_marks())

    async def _poll_job(self, job_function: Callable[[ScannedSource, Execution], Any], request: Request) -> Response:
        """Start `job_function` on the first request, and respond with null until it is done.

        After a failure, the next request starts the job again.
        """
        if job_function not in self._jobs:
            self._jobs[job_function] = self._job_runner.start_job(partial(job_function, self._source, self._execution))
        if not (job_future := self._jobs[job_function]).done():
            return _create_json_response(None)
        if job_future.exception():
            del self._jobs[job_function]
        return _create_json_response(job_future.result())

    def _get_episode_index(self, request: Request) -> int:
        if (episode_number := request.path_params["number"]) not in self._indices_by_number:
            raise HTTPException(404, f"The dataset has no episode with the number {episode_number}.")
        return self._indices_by_number[episode_number]

    def _load_episode(self, index: int) -> tuple[EpisodeDisplayData, list[FrameCache]]:
        episode = EpisodeDisplayData(self._source, index)
        return episode, [FrameCache(episode.batch.steps[path], field) for path, field in episode.cameras.items()]

    def _get_episode(self, request: Request) -> Response:
        episode = self._get_cached_episode(self._get_episode_index(request))[0]
        return _create_json_response(
            episode.to_json(episode.select_steps(_MAX_STEPS) if episode.length > _MAX_STEPS else None)
        )

    def _get_frame(self, request: Request) -> Response:
        episode, frame_caches = self._get_cached_episode(self._get_episode_index(request))
        camera_index, step = request.path_params["camera"], request.path_params["step"]
        if camera_index >= len(frame_caches) or step >= episode.length:
            raise HTTPException(
                404,
                f"There is no frame for camera {camera_index} at step {step}: "
                f"the episode has {len(frame_caches)} cameras and {episode.length} steps.",
            )
        frame = frame_caches[camera_index].get_frame(step)
        return Response(frame, media_type=f"image/{images.detect_codec(frame)}")

    async def _patch_marks(self, request: Request) -> Response:
        try:
            request_body = dict(await request.json())
        except (ValueError, TypeError):
            raise UsageError("Invalid marks: expected a JSON object as the request body.") from None
        marks_edit = validate_tree(request_body, MarksEdit, "Invalid marks")
        return _create_json_response(
            (
                await run_in_threadpool(self.marks_store.apply_edit, self._get_episode_index(request), marks_edit)
            ).annotations
        )

    def _handle_export(self, request: Request) -> Response:
        """Return the status of the latest export.

        If `request` is a POST, first start an export of the current marks.
        """
        if request.method == "POST":
            self._exporter.start_export(self.marks_store.load_marks)
        return _create_json_response(self._exporter.get_status(self.marks_store.load_marks))


def _compute_findings(source: ScannedSource, execution: Execution) -> list[dict[str, Any]]:
    findings = check(source, workers=execution.workers).findings
    return [finding.to_json() | {"text": str(finding)} for finding in findings]


def _compute_statistics(source: ScannedSource, execution: Execution) -> dict[str, Any]:
    return describe_statistics(source, inspect(source, workers=execution.workers), execution)


def _create_json_response(tree: Any) -> Response:
    """Return `tree` as ASCII-escaped JSON, because names from files may not be valid Unicode."""
    return Response(json.dumps(tree, allow_nan=False, separators=(",", ":")), media_type="application/json")
