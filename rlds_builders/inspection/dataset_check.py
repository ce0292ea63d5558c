"""`rb.check`: reads an entire dataset, and continues after each error so that all are reported."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from rlds_builders.building.checksums import list_changed_files
from rlds_builders.building.dataset_files import locate_dataset_files
from rlds_builders.building.execution import Execution
from rlds_builders.building.source_factory import DatasetLike, OpenedDataset
from rlds_builders.building.source_scan import bisect_failures, can_skip_scan, run_with_schema_retry, scan_source
from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch, split_into_batches
from rlds_builders.episodes.headers import concatenate_headers, extract_headers, has_ending_fields
from rlds_builders.episodes.schema import Array
from rlds_builders.errors import DataError, SchemaMismatchError, add_error_context
from rlds_builders.formats.sink import WriteTask, plan_write_tasks
from rlds_builders.formats.source import Source
from rlds_builders.inspection import boundary_checks, image_sampling, validity_checks
from rlds_builders.inspection.demos.checker import BatchMeasurements, DemoChecker
from rlds_builders.inspection.findings import Check, Finding, merge_findings
from rlds_builders.storage.paths import PathLike, as_path
from rlds_builders.transforms.common_options import as_source


def check(data: DatasetLike, *, workers: int | None = None, **options: Any) -> Check:
    """Check `data` for missing or corrupt files, RLDS rule violations, NaN, infinity, suspect boundaries and bad demos.

    Problems in the data are returned as findings, and never raised. `workers` is the maximum number of worker
    processes, and `options` are keywords of `rb.open`.
    """
    file_errors: list[str] = []
    execution = Execution(workers)
    try:
        if not isinstance(data, OpenedDataset | Source) and as_path(data).exists():
            file_errors += _verify_push_checksums(data)
        source, open_errors = _open_readable_files(data, options | {"execution": execution})
        file_errors += open_errors
        if not can_skip_scan(source):
            with suppress(DataError):  # A scan stops at the first error; `_check_all_episodes` reports every error.
                source = scan_source(source, execution)
        source, check_result = run_with_schema_retry(
            partial(_check_all_episodes, execution), source, execution=execution
        )
    except DataError as error:
        return Check(0, 0, merge_findings(map(_create_file_finding, [*file_errors, str(error)])), [])
    findings = [
        *map(_create_file_finding, file_errors),
        *validity_checks.check_flag_fields(source.schema),
        *check_result.findings,
    ]
    notes = list(source.info.diagnostics.notes)
    if not len(source):
        findings.append(Finding("error", "episodes", "the dataset has 0 episodes; expected at least 1."))
    if len(check_result.headers) == len(source):
        dataset_findings = [
            *boundary_checks.check_endings(check_result.headers, source.schema, source.info.metadata),
            *_check_duplicate_ids(check_result.episode_ids),
            *_check_indexed_ids(check_result.episode_ids, source.info.episodes.ids),
        ]
        findings += [finding.with_episode_numbers(source.info.episodes.numbers) for finding in dataset_findings]
    return Check(len(check_result.headers), int(check_result.headers["length"].sum()), merge_findings(findings), notes)


def _open_readable_files(dataset_input: DatasetLike, options: dict[str, Any]) -> tuple[Source, list[str]]:
    """Open `dataset_input`, skipping unreadable files. Return the source and an error message for each such file."""
    try:
        source = as_source(dataset_input, **options)
        return source, list(source.info.diagnostics.skipped)
    except DataError as error:
        if isinstance(dataset_input, OpenedDataset | Source):
            raise
        options["skip_bad"] = True
        source = as_source(dataset_input, **options)
        # With `skip_bad`, a source may recover from a missing file without skipping anything.
        return source, list(source.info.diagnostics.skipped or [str(error)])


def _verify_push_checksums(path: PathLike) -> list[str]:
    """Return an error message for each file of a pushed copy at `path` that does not match its checksum."""
    try:
        return list_changed_files(locate_dataset_files(as_path(path)))
    except DataError as error:
        return [str(error)]


def _create_file_finding(message: str) -> Finding:
    return Finding("error", "files", message)


@dataclass
class _CheckResult:
    """The headers, IDs, findings and demo measurements of the readable episodes."""

    headers: Array
    episode_ids: list[Any]
    findings: list[Finding]
    demo_measurements: list[BatchMeasurements]

    @staticmethod
    def merge_results(check_results: "list[_CheckResult]") -> "_CheckResult":
        headers = concatenate_headers(check_result.headers for check_result in check_results)
        episode_ids = [episode_id for check_result in check_results for episode_id in check_result.episode_ids]
        findings = merge_findings(finding for check_result in check_results for finding in check_result.findings)
        measurements = [measurement for check_result in check_results for measurement in check_result.demo_measurements]
        return _CheckResult(headers, episode_ids, findings, measurements)


def _check_all_episodes(execution: Execution, source: Source) -> tuple[Source, _CheckResult]:
    demo_checker = DemoChecker(source)
    check_episodes = partial(_check_episodes, source, source.info.episodes.numbers, demo_checker)

    def check_task(task: WriteTask) -> _CheckResult:
        batch_results = []
        for indices in split_into_batches(task.indices, source.info.episodes.sizes):
            for _, result_or_error in bisect_failures(check_episodes, indices):
                if isinstance(result_or_error, SchemaMismatchError) and source.info.is_schema_guessed:
                    raise result_or_error
                batch_results.append(
                    result_or_error
                    if not isinstance(result_or_error, DataError)
                    else _CheckResult(concatenate_headers([]), [], [_create_file_finding(str(result_or_error))], [])
                )
        return _CheckResult.merge_results(batch_results)

    tasks = plan_write_tasks(np.arange(len(source)), source.info.episodes.sizes)
    total_result = _CheckResult.merge_results(
        list(execution.map(check_task, tasks, source.info.episodes.sizes.sum(), "Checking"))
    )
    total_result.findings += demo_checker.compute_findings(total_result.demo_measurements)
    return source, total_result


def _check_episodes(source: Source, episode_numbers: Array, demo_checker: DemoChecker, indices: Array) -> _CheckResult:
    """Read and check the episodes at `indices`. Raise `DataError` if one disagrees with the dataset's index."""
    schema = source.schema.as_lazy()
    batch = replace(EpisodeBatch.join(source.read(indices, schema)), indices=episode_numbers[indices])
    with add_error_context(f"{source.path}: episode {batch.indices[0]}"):
        actual_headers = extract_headers(batch, schema)
        headers = source.info.headers[indices] if source.info.headers is not None else actual_headers
        compared_fields = ["length", "final", "terminated", "truncated"] if has_ending_fields(schema) else ["length"]
        if (mismatch_indices := np.flatnonzero(actual_headers[compared_fields] != headers[compared_fields])).size:
            actual = actual_headers[compared_fields][mismatch_indices[0]].item()
            expected = headers[compared_fields][mismatch_indices[0]].item()
            raise DataError(
                f"its ({', '.join(compared_fields)}) is {actual}, but the dataset's index has {expected}. The "
                "index is corrupt. Copy or convert the dataset again."
            )
    pixel_samples, image_findings = image_sampling.decode_and_sample_images(batch, schema, headers)
    findings = [
        *validity_checks.check_flag_values(batch, schema, headers),
        *validity_checks.check_numeric_values(batch, schema, headers),
        *image_findings,
        *boundary_checks.check_step_continuity(batch, schema, headers),
    ]
    id_column = batch.episode.get("episode_id", np.zeros(0))
    episode_ids = id_column.tolist() if id_column.ndim == 1 and id_column.size and np.isscalar(id_column[0]) else []
    return _CheckResult(headers, episode_ids, findings, demo_checker.measure_batch(batch, headers, pixel_samples))


def _check_duplicate_ids(episode_ids: list[Any]) -> list[Finding]:
    first_indices: dict[Any, int] = {}
    duplicate_indices = [
        index for index, episode_id in enumerate(episode_ids) if first_indices.setdefault(episode_id, index) != index
    ]
    return Finding.from_episodes(
        "warning", "episodes", "an earlier episode has the same episode_id.", np.array(duplicate_indices)
    )


def _check_indexed_ids(episode_ids: list[Any], indexed_ids: Array | None) -> list[Finding]:
    if indexed_ids is None or not episode_ids:
        return []
    mismatch_indices = np.flatnonzero(indexed_ids != columns.to_object_array(episode_ids))
    return Finding.from_episodes(
        "error", "files", "the field episode_id differs from the ID in the dataset's index.", mismatch_indices
    )
