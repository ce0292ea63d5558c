"""Deciding whether an episode keeps its original LeRobot timestamps in an export."""

import numpy as np

from rlds_builders.converters.lerobot.video_alignment import EpisodeFrameReader
from rlds_builders.episodes.schema import Array
from rlds_builders.episodes.video_cutting import find_video_reader

_TOLERANCE_SECONDS = 1e-4  # LeRobot's default `tolerance_s`.


def choose_timestamps(
    timestamps: Array, fps: float, version: str, has_video: bool, keeps_video_timestamps: bool
) -> Array:
    """Return one episode's `timestamps` if the export's readers accept them, and otherwise multiples of 1 / `fps`.

    LeRobot looks up video frames by timestamp, and LeRobot 2 rejects rows that are not 1 / `fps` apart.
    `keeps_video_timestamps` means that `timestamps` select the same frames from the export as from the source.
    """
    regular_timestamps = (np.arange(len(timestamps)) / fps).reshape(timestamps.shape)
    if has_video:
        is_valid = keeps_video_timestamps or (np.abs(timestamps - regular_timestamps) < _TOLERANCE_SECONDS).all()
    else:
        is_valid = version == "3.0" or (np.abs(np.diff(timestamps.ravel()) - 1 / fps) <= _TOLERANCE_SECONDS).all()
    return timestamps if is_valid else regular_timestamps.astype(timestamps.dtype)


def has_stored_timing(frames: Array, timestamps: Array, fps: float) -> bool:
    """Return whether a copy of the lazy `frames` with `timestamps` has exactly the timing of the source's files.

    That requires an entire episode whose video starts at 0 and has the rate `fps`, and the timestamps of its data file.
    Timestamps that are restored from an export manifest can differ: an episode chunk gets those of its recording.
    """
    frame_reader = find_video_reader(frames)
    return (
        isinstance(frame_reader, EpisodeFrameReader)
        and np.array_equal(timestamps.ravel(), frame_reader.row_timestamps)
        and bool((np.abs(frame_reader.times - np.arange(len(frames)) / fps) < _TOLERANCE_SECONDS).all())
    )
