"""Probing a camera's video format, and matching video frames to rows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rlds_builders.converters.lerobot.depth_quantization import infer_depth_encoding
from rlds_builders.converters.lerobot.metadata_reader import VideoSpan
from rlds_builders.episodes import video
from rlds_builders.episodes.schema import Array, Field
from rlds_builders.errors import DataError, add_error_context
from rlds_builders.formats.source import Source
from rlds_builders.formats.source_reading import wrap_lazy_read
from rlds_builders.storage.paths import is_local

_TIMESTAMP_TOLERANCE_SECONDS = 1e-4  # LeRobot's default `tolerance_s`.
_MAX_GOP_LENGTH = 32  # Random access to a frame decodes half of its group of pictures (GOP) on average.
_SAMPLED_SECONDS = 20


@dataclass(frozen=True, eq=False)
class EpisodeFrameReader(video.VideoFrameReader):
    """Reads one episode's video frames.

    `row_timestamps` and `exported_feature` are the values on disk, which may differ from restored values.
    """

    row_timestamps: Array  # The `timestamp` column of the data file, with one value for each frame.
    exported_feature: Mapping[str, Any] | None  # The camera's entry in info.json, if the dataset is an export.


@dataclass(frozen=True)
class VideoCamera:
    field: Field
    depth: video.DepthEncoding | None
    fps: float

    @staticmethod
    def from_video_file(file: Path, key: str, info: Mapping[str, Any]) -> "VideoCamera":
        """Probe the camera `key` in the video `file`.

        The image size comes from the video, because the shape in `info` is often stale or channels-first.
        """
        with video.open_video(file) as (container, stream):
            for frame in container.decode(stream):
                components, feature = frame.format.components, info["features"][key]
                depth_encoding = (
                    None
                    if frame.format.is_rgb
                    else infer_depth_encoding(key, feature, components[0].bits, len(components) == 1)
                )
                dtype, channel_count = (depth_encoding.dtype, 1) if depth_encoding else ("uint8", 3)
                field = Field(dtype, (frame.height, frame.width, channel_count), image=dtype != "float32")
                return VideoCamera(field, depth_encoding, float(info["fps"]))
        raise DataError(
            f"{file}: the video has no frames; expected at least one. Download the file again, or exclude the "
            f"camera {key}."
        )

    def read_column(self, span: VideoSpan, timestamps: Array, source: Source, index: int, error_context: str) -> Array:
        """Return a lazy frame reference for each row. `timestamps` is NaN for rows that have no timestamp."""
        return self._create_frame_reader(span, timestamps, source, index, error_context).create_references(
            len(timestamps)
        )

    def read_exported_column(
        self,
        span: VideoSpan,
        timestamps: Array,
        feature: Mapping[str, Any],
        source: Source,
        index: int,
        error_context: str,
    ) -> Array:
        """Like `read_column`, but for an export, where row n always has frame n regardless of `timestamps`."""
        frame_reader = self._create_frame_reader(
            span, np.arange(len(timestamps)) / self.fps, source, index, error_context
        )
        return replace(frame_reader, row_timestamps=timestamps, exported_feature=feature).create_references(
            len(timestamps)
        )

    def _create_frame_reader(
        self, span: VideoSpan, timestamps: Array, source: Source, index: int, error_context: str
    ) -> EpisodeFrameReader:
        with add_error_context(error_context), video.open_video(span.file) as (container, stream):
            margin = 0.499 / max(self.fps, float(stream.average_rate or 0))
            stop_time = float("inf") if span.next_start is None else span.next_start - margin
            frame_times, packets = video.index_frames(container, stream, span.start - margin, stop_time)
            row_frame_times = _match_frames_to_rows(span, frame_times, timestamps, self.fps, margin)
        read_guard = partial(wrap_lazy_read, source, index, error_context)
        return EpisodeFrameReader(
            span.file, row_frame_times, self.field, self.depth, read_guard, packets, timestamps, None
        )


def supports_fast_random_access(span: VideoSpan) -> bool:
    """Return whether the mean GOP length at the start of `span` is at most `_MAX_GOP_LENGTH`.

    Return False for a remote file.
    """
    if not is_local(span.file):
        return False
    with video.open_video(span.file) as (container, stream):
        packets = video.index_frames(container, stream, span.start, span.start + _SAMPLED_SECONDS)[1]
    return packets is not None and packets.mean_gop_length <= _MAX_GOP_LENGTH


def _match_frames_to_rows(span: VideoSpan, frame_times: Array, timestamps: Array, fps: float, margin: float) -> Array:
    """Return the time of each row's frame, selected from `frame_times`.

    `frame_times` are sorted, and range from the start of `span` to the start of the next episode. Times that differ by
    less than `margin` refer to the same frame.
    """
    # Writers differ in whether `to_timestamp` is the time of the last frame or one frame later.
    end_times = () if span.end is None else (span.end - margin, span.end + margin)
    for candidate_times in (*(frame_times[frame_times < end_time] for end_time in end_times), frame_times):
        if len(candidate_times) == len(timestamps):
            nearest_times = _find_nearest_times(candidate_times, span.start + timestamps)
            has_exact_timestamps = (
                np.ptp(timestamps) > 0
                and np.abs(nearest_times - span.start - timestamps).max() < _TIMESTAMP_TOLERANCE_SECONDS
            )
            # Inexact timestamps are from a drifting wall clock. The counts match, so pair frames and rows in order.
            return nearest_times if has_exact_timestamps else candidate_times
    count_description = f"{len(frame_times)} frames for {len(timestamps)} rows"
    if not np.isfinite(timestamps).all() or not len(frame_times):
        raise DataError(
            f"{span.file}: expected one frame per row, or finite timestamps to match them by; found "
            f"{count_description}. Download the video again, or correct the timestamp column."
        )
    tolerance, target_times = 0.501 / fps, span.start + timestamps
    if timestamps[0] >= 0.5 / fps and target_times[-1] > frame_times[-1] + tolerance:
        target_times -= timestamps[0]  # The clock started before the first frame, as in a simulator.
    matched_times = _find_nearest_times(frame_times, target_times)
    if len(unmatched_rows := np.flatnonzero(np.abs(matched_times - target_times) > tolerance)):
        raise DataError(
            f"{span.file}: expected a frame at {target_times[unmatched_rows[0]]:.3f} s, but the nearest is at "
            f"{matched_times[unmatched_rows[0]]:.3f} s ({count_description}). The video may be truncated. "
            "Download it again."
        )
    return matched_times


def _find_nearest_times(frame_times: Array, times: Array) -> Array:
    nearest_times: Array = frame_times[np.searchsorted((frame_times[:-1] + frame_times[1:]) / 2, times)]
    return nearest_times
