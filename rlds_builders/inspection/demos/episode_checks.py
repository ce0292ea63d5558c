"""Checks for duplicate episodes, outlier lengths and missing instructions."""

from collections.abc import Iterator
from dataclasses import dataclass

import google_crc32c
import numpy as np

from rlds_builders.episodes.headers import count_actions
from rlds_builders.episodes.schema import Array, Schema, select_by_prefix
from rlds_builders.errors import format_count
from rlds_builders.formats.instructions import choose_episode_instructions
from rlds_builders.formats.robot_fields import select_instruction_fields
from rlds_builders.inspection.demos.camera_checks import find_live_cameras
from rlds_builders.inspection.demos.demo_check import (
    LONG_RUN_STEP_COUNT,
    MIN_STEP_COUNT,
    DemoBatch,
    DemoCheck,
    Measurements,
    compute_lower_median,
)
from rlds_builders.inspection.findings import Finding
from rlds_builders.option_syntax import format_flag_name

_MIN_EPISODE_COUNT = 5  # The minimum number of episodes for estimating the typical episode length.
_LENGTH_FACTOR = 2
# Multiples of the median absolute deviation (MAD) of the lengths, on a logarithmic and a linear scale.
_LOG_MAD_FACTOR, _LINEAR_MAD_FACTOR = 6, 4


def create_episode_checks(schema: Schema) -> list[DemoCheck]:
    dense_fields = {
        path: field for path, field in select_by_prefix(schema.steps, "observation", "action").items() if field.is_dense
    }
    camera_paths = find_live_cameras(schema)
    # In a small discrete environment, episodes can be identical by chance.
    can_detect_duplicates = camera_paths or any(field.is_float for field in dense_fields.values())
    return [
        *([DuplicateEpisodeCheck([*dense_fields], camera_paths)] if can_detect_duplicates else []),
        LengthAndInstructionCheck(select_instruction_fields(schema)),
    ]


@dataclass(frozen=True)
class DuplicateEpisodeCheck(DemoCheck):
    """Detects episodes whose `array_paths` or `camera_paths` fields are identical to those of an earlier episode."""

    array_paths: list[str]
    camera_paths: list[str]

    def measure_batch(self, demo_batch: DemoBatch) -> Measurements:
        batch = demo_batch.batch
        compared_columns = [
            *(batch.steps[path] for path in self.array_paths),
            *(demo_batch.pixel_samples[path] for path in self.camera_paths),
        ]
        row_ranges = list(zip(batch.starts.tolist(), (batch.last_rows + 1).tolist(), strict=True))
        checksums = [
            [google_crc32c.value(column[start:stop].tobytes()) for start, stop in row_ranges]
            for column in compared_columns
        ]
        has_changes = [
            (
                demo_batch.pixel_samples[path][batch.starts]
                != demo_batch.pixel_samples[path][batch.starts + batch.lengths // 2]
            ).any(axis=1)
            for path in self.camera_paths
        ]
        return {
            "checksums": np.stack([batch.lengths, *checksums], axis=1),
            "changes": np.array(has_changes, bool).reshape(len(has_changes), len(batch)).T,
            "number": batch.indices,
        }

    def iter_findings(self, measurements: Measurements, headers: Array) -> Iterator[Finding]:
        checksums, lengths = measurements["checksums"], headers["length"]

        def find_duplicates(keys: Array, is_eligible: Array, message_prefix: str) -> list[Finding]:
            _, first_indices, group_indices = np.unique(keys, axis=0, return_index=True, return_inverse=True)
            original_indices = first_indices[group_indices.ravel()]
            is_duplicate = is_eligible & (original_indices != np.arange(len(keys)))
            original_numbers = measurements["number"][original_indices]
            return Finding.from_demo_mask(
                lambda worst_index: f"{message_prefix} episode {original_numbers[worst_index]}.", is_duplicate, lengths
            )

        is_candidate = count_actions(headers) >= MIN_STEP_COUNT
        for finding in find_duplicates(checksums, is_candidate, "it is a duplicate of"):
            is_candidate[list(finding.numbers)] = False
            yield finding
        for index, path in enumerate(self.camera_paths):
            keys = checksums[:, [0, 1 + len(self.array_paths) + index]]
            yield from find_duplicates(
                keys, is_candidate & measurements["changes"][:, index], f"camera {path} repeats its frames of"
            )


@dataclass(frozen=True)
class LengthAndInstructionCheck(DemoCheck):
    """Detects episodes that have an outlier length or a blank instruction."""

    instruction_schema: Schema

    def measure_batch(self, demo_batch: DemoBatch) -> Measurements:
        return {"instruction": choose_episode_instructions(demo_batch.batch, self.instruction_schema)}

    def iter_findings(self, measurements: Measurements, headers: Array) -> Iterator[Finding]:
        action_counts, instructions = count_actions(headers), measurements["instruction"]
        is_outlier = _find_length_outliers(action_counts)
        # Episodes with a different instruction or ending may have a different typical length.
        indices_by_group: dict[object, list[int]] = {}
        for index, group_key in enumerate(zip(instructions, headers["terminated"].tolist(), strict=True)):
            indices_by_group.setdefault(group_key, []).append(index)
        for group_indices in indices_by_group.values():
            if len(group_indices) >= _MIN_EPISODE_COUNT:
                is_outlier[group_indices] &= _find_length_outliers(action_counts[group_indices])
        yield from Finding.from_demo_mask(
            lambda worst_index: (
                f"its length is {format_count(action_counts[worst_index], 'action')}, "
                f"far from the usual {compute_lower_median(action_counts):,}."
            ),
            is_outlier,
            np.abs(np.log(action_counts / compute_lower_median(action_counts))),
        )
        if self.instruction_schema.get_fields_by_key():
            yield from Finding.from_demo_mask(
                lambda _: f"the episode has no instruction. Set it with {format_flag_name('instructions')}.",
                ~instructions.astype(bool),
                action_counts,
            )


def _find_length_outliers(lengths: Array) -> Array:
    """Return a mask of the `lengths` that are far from the median on both a logarithmic and a linear scale."""
    log_deviations = np.abs(np.log(lengths / compute_lower_median(lengths)))
    is_log_outlier = log_deviations >= max(np.log(_LENGTH_FACTOR), _LOG_MAD_FACTOR * float(np.median(log_deviations)))
    # If lengths vary widely, a very short episode is within the normal range.
    linear_deviations = np.abs(lengths - compute_lower_median(lengths))
    is_linear_outlier = linear_deviations >= max(
        LONG_RUN_STEP_COUNT, _LINEAR_MAD_FACTOR * float(np.median(linear_deviations))
    )
    is_outlier: Array = is_log_outlier & is_linear_outlier & (len(lengths) >= _MIN_EPISODE_COUNT)
    return is_outlier
