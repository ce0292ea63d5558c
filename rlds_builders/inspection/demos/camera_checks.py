"""Checks for cameras that are black, frozen, or a duplicate of another camera."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from rlds_builders.episodes import columns, images
from rlds_builders.episodes.name_tokens import has_word
from rlds_builders.episodes.schema import Array, Schema, is_in_group
from rlds_builders.errors import format_count
from rlds_builders.inspection.demos.demo_check import (
    LONG_RUN_STEP_COUNT,
    MIN_STEP_COUNT,
    DemoBatch,
    DemoCheck,
    Measurements,
    compute_lower_median,
    find_episode_maxima,
    find_outlier_counts,
    sum_per_episode,
)
from rlds_builders.inspection.findings import Finding
from rlds_builders.loading.data_selection import compute_valid_row_mask

# A frame is black if its maximum pixel value is at most this fraction of the upper quartile of all frames' maximum
# pixel values.
_DARK_FRACTION = 0.15
_BLACK_LEVEL = 4  # A frame whose maximum pixel value (0 to 255) is at most this is always black.
# A frame is static if its distance (mean absolute pixel difference) from the previous frame is at most this fraction of
# the upper quartile of those distances.
_STATIC_CHANGE_FRACTION = 0.03
# Replaces `_STATIC_CHANGE_FRACTION` at a video keyframe, whose encoding noise differs from the previous frame's.
_KEYFRAME_CHANGE_FRACTION = 0.4
# The fraction of an episode's frames that may be repeats. 0.5 is common if a camera is slower than the control loop.
_MAX_REPEATED_FRACTION = 0.6
# Two cameras are duplicates in an episode if their mean absolute pixel difference is at most this fraction of the upper
# quartile of that difference over all episodes.
_DUPLICATE_DISTANCE_FRACTION = 0.1


def create_camera_checks(schema: Schema, has_video: bool) -> list[DemoCheck]:
    camera_paths = find_live_cameras(schema)
    path_pairs = [
        (first_path, second_path)
        for first_path, second_path in combinations(camera_paths, 2)
        if schema.steps[first_path].shape == schema.steps[second_path].shape
    ]
    return [
        *(CameraFailureCheck(path, has_video) for path in camera_paths),
        *(DuplicateCameraCheck(*path_pair) for path_pair in path_pairs),
    ]


def find_live_cameras(schema: Schema) -> list[str]:
    """Return the paths of the cameras in `schema`, except static goal images and the redundant `next_observation`."""
    return [
        path
        for path, field in schema.steps.items()
        if field.codec and not field.row_shape and images.is_jpeg_compatible(path, field)
        if not is_in_group(path, "next_observation") and not has_word(path, ["goal"])
    ]


@dataclass(frozen=True)
class CameraFailureCheck(DemoCheck):
    """Detects black, frozen and repeated frames in the camera `path`."""

    path: str
    has_video: bool

    def measure_batch(self, demo_batch: DemoBatch) -> Measurements:
        pixel_samples, start_rows = demo_batch.pixel_samples[self.path], demo_batch.batch.starts
        frame_distances = np.full(len(pixel_samples), np.inf, np.float32)
        frame_distances[1:] = _compute_row_distances(pixel_samples[1:], pixel_samples[:-1])
        frame_distances[start_rows] = np.inf
        is_real = compute_valid_row_mask(self.path, demo_batch.batch.steps, demo_batch.headers)
        return {
            "level": pixel_samples.max(axis=1),
            "change": frame_distances,
            "real": is_real,
            "moved": np.roll(demo_batch.is_moving, 1),
        }

    def iter_findings(self, measurements: Measurements, headers: Array) -> Iterator[Finding]:
        lengths, is_real, brightness = headers["length"], measurements["real"], measurements["level"]
        is_black = is_real & (
            brightness <= max(_BLACK_LEVEL, _DARK_FRACTION * _compute_upper_quartile(brightness[is_real]))
        )
        black_counts = sum_per_episode(is_black, lengths).astype(int)
        yield from Finding.from_demo_mask(
            lambda worst_index: (
                f"camera {self.path} is black in {black_counts[worst_index]:,} "
                f"of {format_count(lengths[worst_index], 'frame')}."
            ),
            find_outlier_counts(black_counts, 1, sum_per_episode(is_real, lengths) / 2),
            black_counts,
            find_episode_maxima(is_black, lengths)[1],
        )
        frame_distances = measurements["change"]
        is_comparable = is_real & ~is_black & np.isfinite(frame_distances)
        should_change = is_comparable & measurements["moved"]  # A static image is normal while the robot is idle.
        typical_distance = _compute_upper_quartile(frame_distances[should_change])
        is_static = is_comparable & (frame_distances <= _STATIC_CHANGE_FRACTION * typical_distance)
        if self.has_video:
            is_static |= (
                is_comparable
                & (frame_distances <= _KEYFRAME_CHANGE_FRACTION * typical_distance)
                & np.roll(is_static, 1)
                & np.roll(is_static, -1)
            )
        yield from self._check_static_frames(is_static, should_change, lengths)

    def _check_static_frames(self, is_static: Array, should_change: Array, lengths: Array) -> Iterator[Finding]:
        """Yield warnings for episodes with many frames for which both `is_static` and `should_change` are true."""
        rows, cumulative_static_counts = np.arange(len(is_static)), np.cumsum(is_static & should_change)
        last_change_rows = np.maximum.accumulate(np.where(is_static, 0, rows))
        max_static_counts, run_end_rows = find_episode_maxima(
            cumulative_static_counts - cumulative_static_counts[last_change_rows], lengths
        )
        run_end_rows = run_end_rows + np.cumsum(lengths) - lengths
        run_lengths = run_end_rows - last_change_rows[run_end_rows]
        expected_change_counts = sum_per_episode(should_change, lengths)
        is_long = (max_static_counts >= LONG_RUN_STEP_COUNT) | (max_static_counts == expected_change_counts)
        is_frozen = is_long & find_outlier_counts(max_static_counts, MIN_STEP_COUNT, expected_change_counts / 2)
        yield from Finding.from_demo_mask(
            lambda worst_index: (
                f"camera {self.path} is frozen for {format_count(run_lengths[worst_index], 'step')} "
                "while the robot moves."
            ),
            is_frozen,
            max_static_counts,
            last_change_rows[run_end_rows] - (columns.compute_starts(lengths)),
        )
        repeat_counts = sum_per_episode(is_static & should_change, lengths)
        repeat_fractions = repeat_counts / np.maximum(expected_change_counts, 1)
        yield from Finding.from_demo_mask(
            lambda worst_index: (
                f"camera {self.path} repeats {repeat_fractions[worst_index]:.0%} of its frames while the robot moves."
            ),
            ~is_frozen
            & (repeat_counts >= LONG_RUN_STEP_COUNT)
            & (repeat_fractions > max(_MAX_REPEATED_FRACTION, float(compute_lower_median(repeat_fractions)) + 0.25)),
            repeat_fractions,
        )


@dataclass(frozen=True)
class DuplicateCameraCheck(DemoCheck):
    """Detects episodes in which the cameras `first_path` and `second_path` have nearly identical frames."""

    first_path: str
    second_path: str

    def measure_batch(self, demo_batch: DemoBatch) -> Measurements:
        first_samples = demo_batch.pixel_samples[self.first_path]
        second_samples = demo_batch.pixel_samples[self.second_path]
        lengths = demo_batch.batch.lengths
        is_non_black = first_samples.max(axis=1) > _BLACK_LEVEL
        non_black_counts = sum_per_episode(is_non_black, lengths)
        total_distances = sum_per_episode(_compute_row_distances(first_samples, second_samples) * is_non_black, lengths)
        return {"distance": np.where(non_black_counts, total_distances / np.maximum(non_black_counts, 1), np.inf)}

    def iter_findings(self, measurements: Measurements, headers: Array) -> Iterator[Finding]:
        distances = measurements["distance"]
        yield from Finding.from_demo_mask(
            lambda _: f"camera {self.second_path} repeats camera {self.first_path}.",
            distances <= _DUPLICATE_DISTANCE_FRACTION * _compute_upper_quartile(distances[np.isfinite(distances)]),
            -distances,
        )


def _compute_row_distances(first_samples: Array, second_samples: Array) -> Array:
    """Return the mean absolute difference between each row of the uint8 arrays `first_samples` and `second_samples`."""
    differences = np.maximum(first_samples, second_samples)
    differences -= np.minimum(first_samples, second_samples)
    mean_differences: Array = differences.sum(axis=1, dtype=np.uint32) / first_samples.shape[1]
    return mean_differences


def _compute_upper_quartile(values: Array) -> float:
    """Return the 75th percentile of `values`, which represents a working camera even if half the frames are faulty."""
    return float(np.quantile(values, 0.75)) if len(values) else 0
