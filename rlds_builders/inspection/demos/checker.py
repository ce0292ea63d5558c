"""Runs all demo checks in a single pass over the data."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from rlds_builders.building.source_scan import bisect_failures
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import compute_action_mask, concatenate_headers, count_actions, select_header_fields
from rlds_builders.episodes.idle_detection import IdleDetector, extract_action_vectors
from rlds_builders.episodes.schema import Array, Schema
from rlds_builders.errors import DataError
from rlds_builders.formats.source import Source
from rlds_builders.formats.source_reading import get_batch_headers
from rlds_builders.inspection.demos.camera_checks import create_camera_checks
from rlds_builders.inspection.demos.demo_check import DemoBatch, Measurements
from rlds_builders.inspection.demos.episode_checks import create_episode_checks
from rlds_builders.inspection.demos.motion_checks import create_movement_checks
from rlds_builders.inspection.demos.timestamp_checks import create_timestamp_checks
from rlds_builders.inspection.findings import Finding

# Limits of the episode sample that is read in advance to estimate motion thresholds. The sample consists of runs of
# consecutive episodes, which are much faster to read from a compressed file than single episodes.
_SAMPLE_RUN_COUNT, _MAX_RUN_EPISODES, _MAX_RUN_STEPS = 4, 16, 4000


@dataclass(frozen=True)
class BatchMeasurements:
    episode_numbers: Array
    headers: Array
    measurements: list[Measurements]  # One entry per `DemoCheck`.


class DemoChecker:
    """Measures batches of a source with every applicable `DemoCheck`, and computes findings from the measurements."""

    def __init__(self, source: Source) -> None:
        self._schema = schema = source.schema.as_lazy()
        self._checks = [
            *create_camera_checks(schema, source.info.capabilities.has_video),
            *create_movement_checks(schema),
            *create_timestamp_checks(schema),
            *create_episode_checks(schema),
        ]
        sample_results = bisect_failures(partial(_create_idle_detector, source), _sample_episode_indices(source))
        self._idle_detector = next(
            (
                detector_or_error
                for _, detector_or_error in sample_results
                if isinstance(detector_or_error, IdleDetector)
            ),
            None,
        )

    def measure_batch(
        self, batch: EpisodeBatch, headers: Array, pixel_samples: dict[str, Array]
    ) -> list[BatchMeasurements]:
        """Measure the episodes of `batch` that have an action. `batch.indices` must contain episode numbers."""
        if not (has_actions := (count_actions(headers) > 0)).any():
            return []
        if not has_actions.all():
            pixel_samples = {
                path: values[np.repeat(has_actions, batch.lengths)] for path, values in pixel_samples.items()
            }
            episode_numbers, headers, batch = (
                batch.indices[has_actions],
                headers[has_actions],
                batch.take(np.flatnonzero(has_actions)),
            )
            batch.indices = episode_numbers
        is_moving = compute_action_mask(headers)
        if self._idle_detector:
            actions = extract_action_vectors(batch, headers, self._schema)
            is_idle = self._idle_detector.compute_idle_mask(actions, count_actions(headers))
            is_moving[compute_action_mask(headers)] = ~is_idle
        demo_batch = DemoBatch(batch, headers, is_moving, pixel_samples)
        return [
            BatchMeasurements(
                batch.indices, headers, [demo_check.measure_batch(demo_batch) for demo_check in self._checks]
            )
        ]

    def compute_findings(self, batches: list[BatchMeasurements]) -> list[Finding]:
        if not batches:
            return []
        episode_numbers = np.concatenate([batch.episode_numbers for batch in batches])
        headers = concatenate_headers(batch.headers for batch in batches)
        findings = []
        for demo_check, *batch_measurements in zip(
            self._checks, *(batch.measurements for batch in batches), strict=True
        ):
            measurements = {
                name: np.concatenate([batch_arrays[name] for batch_arrays in batch_measurements])
                for name in batch_measurements[0]
            }
            findings += [
                finding.with_episode_numbers(episode_numbers)
                for finding in demo_check.iter_findings(measurements, headers)
            ]
        return findings


def _sample_episode_indices(source: Source) -> Array:
    estimated_lengths = source.info.episodes.sizes / (source.schema.step_bytes + 1)
    index_runs = (indices[:_MAX_RUN_EPISODES] for indices in np.array_split(np.arange(len(source)), _SAMPLE_RUN_COUNT))
    return np.concatenate(
        [
            run_indices[np.cumsum(estimated_lengths[run_indices]) - estimated_lengths[run_indices] < _MAX_RUN_STEPS]
            for run_indices in index_runs
        ]
    )


def _create_idle_detector(source: Source, indices: Array) -> IdleDetector | None:
    if source.info.headers is not None:
        headers = source.info.headers[indices]
    else:
        headers = concatenate_headers(
            map(partial(get_batch_headers, source), source.read(indices, select_header_fields(source.schema)))
        )

    def read_batches(selected_indices: Array, schema: Schema) -> list[EpisodeBatch]:
        batch = EpisodeBatch.join(source.read(indices[selected_indices], schema))
        if (batch.lengths != headers["length"][selected_indices]).any():
            # `check` reports these episodes and their lengths when it reads the entire dataset.
            raise DataError(
                f"the episode lengths {batch.lengths.tolist()} differ from those in the dataset's index, "
                f"{headers['length'][selected_indices].tolist()}."
            )
        return [batch]

    detector = IdleDetector.from_sample(source.schema, headers, read_batches)
    # If all `thresholds` are 0, the actions are constant placeholders.
    return detector if detector and detector.thresholds.any() else None
