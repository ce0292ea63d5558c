"""Extraction of a frame range from a video, with exactly its pixels and no data from any other frame.

Packets are copied wherever they decode without a frame outside the range. The frames before the first key frame and
after the last such packet are re-encoded losslessly.
"""

import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from typing import Any

import av
import numpy as np

from rlds_builders.episodes import h264_pcm, video
from rlds_builders.episodes.frame_readers import FrameReference
from rlds_builders.episodes.schema import Array
from rlds_builders.episodes.video_writing import COLOR_TAGS, VideoSegment, encode_frames, is_encodable
from rlds_builders.errors import DataError
from rlds_builders.option_syntax import format_flags

_COPIED_CODECS = ("av1", "h264", "hevc", "vp9", "mpeg4", "mpeg2video", "mjpeg")
# A packet in one of these codecs can also contain a later frame, which is decoded but not yet shown.
_CODECS_WITH_HIDDEN_FRAMES = ("av1", "vp9")
_LOSSLESS_OPTIONS: dict[str, dict[str, Any]] = {
    "av1": {"preset": 10, "svtav1-params": "lossless=1:lp=1:enable-tf=0:lookahead=0"},
    "vp9": {"lossless": 1, "cpu-used": 5, "lag-in-frames": 0},
}
_LOSSLESS_KEY_FRAME_INTERVAL = 8


class NotCopyableError(Exception):
    """A frame range cannot be copied from its video. The message is the cause, as a clause for the summary."""


@dataclass(frozen=True)
class VideoFrameRange:
    """Consecutive frames of an open video file."""

    frame_reader: video.VideoFrameReader
    stream: Any
    leading_pts: Array  # The frames to re-encode before `packets`.
    packets: list[Any]  # The packets to copy, in decoding order.
    trailing_pts: Array  # The frames to re-encode after `packets`.

    @property
    def codec(self) -> str:
        return _get_codec_name(self.stream)

    @property
    def pixel_format(self) -> str:
        return str(self.stream.codec_context.pix_fmt)

    @property
    def reencoded_frame_count(self) -> int:
        return len(self.leading_pts) + len(self.trailing_pts)

    @contextmanager
    def open_segment(self, fps: float) -> Iterator[VideoSegment]:
        with ExitStack() as stack:
            leading_segments, trailing_segments = (
                [stack.enter_context(self._encode_lossless_segment(pts, fps))] if len(pts) else []
                for pts in (self.leading_pts, self.trailing_pts)
            )
            copied_segments = [VideoSegment.from_packets(self.stream, self.packets)] if self.packets else []
            segments = [*leading_segments, *copied_segments, *trailing_segments]
            offsets = np.cumsum([0, *(len(segment.packets) for segment in segments)])
            yield VideoSegment(
                self.stream,
                [packet for segment in segments for packet in segment.packets],
                np.concatenate(
                    [segment.presentation_indices + offset for segment, offset in zip(segments, offsets, strict=False)]
                ),
            )

    @contextmanager
    def _encode_lossless_segment(self, pts: Array, fps: float) -> Iterator[VideoSegment]:
        context = self.stream.codec_context
        if self.codec == "h264":
            frames = enumerate(self._decode_frames(pts, []))
            yield VideoSegment.from_packets(
                self.stream, [h264_pcm.encode_frame(frame, context, index) for index, frame in frames]
            )
            return
        parameters = {name: getattr(context, name) for name in ("width", "height", "pix_fmt", *COLOR_TAGS)}
        options = _LOSSLESS_OPTIONS[self.codec] | {"g": _LOSSLESS_KEY_FRAME_INTERVAL, "threads": 1}
        checksums: list[int] = []
        with encode_frames(self._decode_frames(pts, checksums), self.codec, fps, options, parameters) as segment:
            decoded_frames = (
                frame for packet in (*segment.packets, None) for frame in segment.stream.codec_context.decode(packet)
            )
            if list(map(_compute_checksum, decoded_frames)) != checksums:
                raise DataError(
                    f"{self.frame_reader.file}: FFmpeg's lossless {self.codec} encoder changed the pixels of a frame "
                    f"at a cut. Pass {format_flags(images='png')} to store PNG images."
                )
            yield segment

    def _decode_frames(self, pts: Array, checksums: list[int]) -> Iterator[Any]:
        """Yield the frames at `pts`, and append the checksum of each to `checksums`."""
        with video.open_video(self.frame_reader.file) as (container, stream):
            packets = video.iter_packets_from(container, stream, float(pts[0] * stream.time_base))
            frames = (frame for packet in packets for frame in packet.decode())
            for expected_pts in pts.tolist():
                if (frame := next((frame for frame in frames if frame.pts == expected_pts), None)) is None:
                    frame_time = float(expected_pts * stream.time_base)
                    raise DataError(
                        f"{self.frame_reader.file}: expected a frame at {frame_time:.3f} s, found none. The file is "
                        "corrupt. Copy or download it again."
                    )
                checksums.append(_compute_checksum(frame))
                yield frame


def _compute_checksum(frame: Any) -> int:
    """Return the CRC-32 of the planes of `frame`, without the padding of their rows."""
    checksum, sample_bytes = 0, -(-frame.format.components[0].bits // 8)
    for plane in frame.planes:
        plane_rows = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)
        checksum = zlib.crc32(plane_rows[:, : plane.width * sample_bytes].tobytes(), checksum)
    return checksum


def find_video_reader(column: Array) -> video.VideoFrameReader | None:
    """Return the `VideoFrameReader` that all lazy frames in `column` refer to, or None if there is no single one."""
    frame_readers = {frame.frame_reader if isinstance(frame, FrameReference) else None for frame in column}
    frame_reader = frame_readers.pop() if len(frame_readers) == 1 else None
    return frame_reader if isinstance(frame_reader, video.VideoFrameReader) else None


@contextmanager
def open_frame_range(column: Array) -> Iterator[VideoFrameRange]:
    """Locate the lazy frames of `column` in their video, without decoding. Raise `NotCopyableError` on failure."""
    if not (frame_reader := find_video_reader(column)):
        raise NotCopyableError("its pixels were changed, or do not come from one video")
    with frame_reader.read_context(), video.open_video(frame_reader.file) as (container, stream):
        if (codec := _get_codec_name(stream)) not in _COPIED_CODECS:
            raise NotCopyableError(f"its codec is {codec}, and only {', '.join(_COPIED_CODECS)} are copied to MP4")
        frame_times = frame_reader.times[[frame.index for frame in column]]
        pts = np.round(frame_times / float(stream.time_base)).astype(np.int64)
        timestamped_packets = (
            packet for packet in video.iter_packets_from(container, stream, frame_times[0]) if packet.pts is not None
        )
        packets = list(takewhile(lambda packet: not (packet.is_keyframe and packet.pts > pts[-1]), timestamped_packets))
        stored_pts = np.array([packet.pts for packet in packets], np.int64)
        is_in_range = (stored_pts >= pts[0]) & (stored_pts <= pts[-1])
        if (np.diff(pts) <= 0).any() or not np.isin(stored_pts[is_in_range], pts).all():
            raise NotCopyableError("its steps skip, repeat or reorder frames of the video")
        start_index, stop_index = _find_copyable_packets(packets, pts, codec)
        if stop_index - start_index < len(pts):
            _require_lossless_encoder(stream)
        leading_count = int(np.searchsorted(pts, packets[start_index].pts)) if stop_index > start_index else len(pts)
        trailing_pts = pts[leading_count + stop_index - start_index :]
        yield VideoFrameRange(frame_reader, stream, pts[:leading_count], packets[start_index:stop_index], trailing_pts)


def _find_copyable_packets(packets: list[Any], pts: Array, codec: str) -> tuple[int, int]:
    """Return the bounds of the longest run of `packets` that decodes by itself to consecutive frames of `pts`."""
    stored_pts = np.array([packet.pts for packet in packets], np.int64)
    is_key_frame = np.array([packet.is_keyframe for packet in packets], bool)
    # In an open GOP, frames that are presented before the key frame reference the previous GOP.
    is_closed_gop = stored_pts == np.minimum.accumulate(stored_pts[::-1])[::-1]
    start_indices = np.flatnonzero(is_key_frame & is_closed_gop & (stored_pts >= pts[0]))
    if not len(start_indices):
        return 0, 0
    start_index = int(start_indices[0])
    latest_pts = np.maximum.accumulate(stored_pts[start_index:])
    expected_pts = pts[pts >= stored_pts[start_index]][: len(latest_pts)]
    can_stop = latest_pts[: len(expected_pts)] == expected_pts
    if codec in _CODECS_WITH_HIDDEN_FRAMES:
        is_gop_end = np.append(is_key_frame[1:], True)
        can_stop &= (is_key_frame | is_gop_end)[start_index : start_index + len(can_stop)]
    return start_index, start_index + int(np.flatnonzero(can_stop)[-1]) + 1


@cache
def has_lossless_mode(codec: str) -> bool:
    """Return whether the encoder for `codec` reproduces a test frame. Old SVT-AV1 ignores its lossless option."""
    samples = np.random.default_rng(0).integers(256, size=(96, 64), dtype=np.uint8)
    frames = [av.VideoFrame.from_ndarray(samples, format="yuv420p")]
    parameters = {"width": 64, "height": 64, "pix_fmt": "yuv420p"}
    with encode_frames(iter(frames), codec, 30, _LOSSLESS_OPTIONS[codec] | {"threads": 1}, parameters) as segment:
        decoded_frames = [
            frame for packet in (*segment.packets, None) for frame in segment.stream.codec_context.decode(packet)
        ]
        return np.array_equal(decoded_frames[0].to_ndarray(), samples)


def _require_lossless_encoder(stream: Any) -> None:
    codec, context = _get_codec_name(stream), stream.codec_context
    has_encoder = codec in _LOSSLESS_OPTIONS and is_encodable(codec, context.pix_fmt) and has_lossless_mode(codec)
    if not (has_encoder or (codec == "h264" and h264_pcm.supports_track(context))):
        raise NotCopyableError(
            f"it is cut between key frames, where its codec, {codec} in {context.pix_fmt}, cannot be cut losslessly"
        )


def _get_codec_name(stream: Any) -> str:
    return str(stream.codec_context.codec.canonical_name)
