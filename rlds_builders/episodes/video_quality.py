"""Comparison of the frames of a lossy video with the original frames."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from rlds_builders.episodes.schema import Array

# In dB. Real video has a PSNR of about 38 at LeRobot's settings, and that of a different camera about 10.
MIN_PSNR = 25.0
_MIN_SHIFTED_FRAMES = 3  # A codec may repeat a frame, but not across a key frame.
_SHIFT_ERROR_RATIO = 0.7
_SUBSAMPLE_INDEX = np.s_[::4, ::4]


def compute_psnr(mean_squared_error: float) -> float:
    return 10 * math.log10(255**2 / mean_squared_error) if mean_squared_error else math.inf


def compute_mean_squared_error(image: Array, other_image: Array) -> float:
    difference = np.subtract(image, other_image, dtype=np.float32).ravel()
    return float(np.einsum("i,i", difference, difference)) / difference.size


def compare_lossy_frames(left_frames: Iterator[Array], right_frames: Iterator[Array]) -> tuple[Array, int | None]:
    """Return the PSNR of each pair of `left_frames` and `right_frames`, and the first step of a one-frame offset.

    The step is None if the sequences are aligned. Adjacent frames often differ by less than the codec's error, so a
    PSNR threshold alone would not detect the offset.
    """
    psnr_values = []

    def iter_subsampled_pairs() -> Iterator[tuple[Array, Array]]:
        for left_frame, right_frame in zip(left_frames, right_frames, strict=True):
            psnr_values.append(compute_psnr(compute_mean_squared_error(left_frame, right_frame)))
            yield left_frame[_SUBSAMPLE_INDEX], right_frame[_SUBSAMPLE_INDEX]

    shift_flags = []
    for (left_frame, right_frame), (next_left_frame, next_right_frame) in pairwise(iter_subsampled_pairs()):
        error_threshold = _SHIFT_ERROR_RATIO * min(
            compute_mean_squared_error(left_frame, right_frame),
            compute_mean_squared_error(next_left_frame, next_right_frame),
        )
        shift_flags.append(
            [
                compute_mean_squared_error(left_frame, next_right_frame) < error_threshold,
                compute_mean_squared_error(next_left_frame, right_frame) < error_threshold,
            ]
        )
    window_size = min(_MIN_SHIFTED_FRAMES, len(shift_flags))
    shifted_steps = (
        step_index
        for step_index in range(len(shift_flags) - window_size + 1)
        if np.all(shift_flags[step_index : step_index + window_size], 0).any()
    )
    return np.array(psnr_values), next(shifted_steps, None) if shift_flags else None
