"""Encoding of frames into video segments, and concatenation of segments without re-encoding."""

import io
import os
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from rlds_builders.episodes.packet_index import get_codec_parameters
from rlds_builders.episodes.schema import Array, Field
from rlds_builders.storage.paths import write_atomically

# The AV1 settings are LeRobot's defaults. A key frame every 2 frames makes random access fast.
ENCODERS: dict[str, tuple[str, dict[str, Any]]] = {
    "av1": ("libsvtav1", {"g": 2, "crf": 30, "preset": 12}),
    "h264": ("libx264", {"g": 2, "crf": 23, "preset": "veryfast"}),
}
# `append` also encodes in these codecs, to match video that was copied from a source.
APPEND_ENCODERS: dict[str, tuple[str, dict[str, Any]]] = ENCODERS | {
    "hevc": ("libx265", {"g": 2, "crf": 23, "preset": "veryfast"}),
    "vp9": ("libvpx-vp9", {"g": 2, "crf": 30, "b": 0, "cpu-used": 5}),
    "mpeg4": ("mpeg4", {"g": 2, "qmin": 2, "qmax": 3}),
}
PIXEL_FORMAT = "yuv420p"
COLOR_TAGS = ("color_range", "colorspace", "color_primaries", "color_trc")
_JOINABLE_CODECS = ("av1", "h264", "vp9", "mjpeg")
_MIN_TIMESCALE = 10_000
_MIN_SIDE = 64  # The smallest width and height that all SVT-AV1 releases accept.


@dataclass(frozen=True)
class VideoSegment:
    """Packets that decode independently of any others. They are valid while their source file is open."""

    stream: Any
    packets: list[Any]  # In decoding order.
    presentation_indices: Array  # The index of each packet's frame in presentation order.

    @staticmethod
    def from_packets(stream: Any, packets: list[Any]) -> "VideoSegment":
        return VideoSegment(stream, packets, np.argsort(np.argsort([packet.pts for packet in packets])))

    @property
    def codec(self) -> str:
        return str(self.stream.codec_context.codec.canonical_name)

    @property
    def reorder_delay(self) -> int:
        """The maximum count of frames by which decoding precedes presentation."""
        return int((np.arange(len(self.presentation_indices)) - self.presentation_indices).max())


def can_encode_field(field: Field) -> bool:
    sides = field.shape[:2]
    return field.shape[2:] == (3,) and all(side and side >= _MIN_SIDE and not side % 2 for side in sides)


def to_rational_rate(fps: float) -> Fraction:
    return Fraction(fps).limit_denominator(1001)


def _get_encoder_tuning(codec: str, thread_count: int) -> dict[str, Any]:
    options: dict[str, dict[str, Any]] = {
        # Without `enable-tf=0` and `lookahead=0`, SVT-AV1 4 has a lower PSNR than version 3, which LeRobot uses.
        "av1": {"svtav1-params": f"lp={thread_count}:enable-tf=0:lookahead=0"},
        # x264's default output depends on the thread count and, with AVX-512, on uninitialized memory.
        "h264": {"threads": 1, "x264-params": "cpu-independent=1"},
        "hevc": {"x265-params": "log-level=error:open-gop=0:pools=none"},
    }
    return options.get(codec, {"threads": 1})


def is_encodable(codec: str, pixel_format: str) -> bool:
    """Return whether this build of FFmpeg has an encoder for `codec` that accepts `pixel_format`."""
    if codec not in APPEND_ENCODERS or APPEND_ENCODERS[codec][0] not in av.codecs_available:
        return False
    return any(format.name == pixel_format for format in av.Codec(APPEND_ENCODERS[codec][0], "w").video_formats or ())


@contextmanager
def encode_rgb_frames(
    frames: Iterable[Array],
    field: Field,
    codec: str,
    fps: float,
    thread_count: int,
    pixel_format: str = PIXEL_FORMAT,
    settings: Mapping[str, Any] | None = None,
) -> Iterator[VideoSegment]:
    """Encode the RGB `frames` as a lossy video segment. `settings` override the default options of `codec`."""
    options = APPEND_ENCODERS[codec][1] | dict(settings or {}) | _get_encoder_tuning(codec, thread_count)
    converter = VideoReformatter()
    rgb_frames = (av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(pixels)) for pixels in frames)
    converted_frames = (converter.reformat(frame, format=pixel_format, interpolation="AREA") for frame in rgb_frames)
    parameters = {"height": field.shape[0], "width": field.shape[1], "pix_fmt": pixel_format}
    with encode_frames(converted_frames, codec, fps, options, parameters) as segment:
        yield segment


@contextmanager
def encode_frames(
    frames: Iterable[Any], codec: str, fps: float, options: Mapping[str, Any], parameters: Mapping[str, Any]
) -> Iterator[VideoSegment]:
    """Encode PyAV `frames` with the encoder's `options`. `parameters` are attributes of its codec context."""
    # Log only errors. By default SVT-AV1 prints its configuration for each segment.
    os.environ.setdefault("SVT_LOG", "1")
    file, frame_rate = io.BytesIO(), to_rational_rate(fps)
    with av.open(file, "w", format="mp4") as container:
        stream: Any = container.add_stream(
            APPEND_ENCODERS[codec][0],
            frame_rate,
            {option_name: str(option_value) for option_name, option_value in options.items()},
        )
        for name, value in parameters.items():
            setattr(stream.codec_context, name, value)
        with _preserve_scheduling_policy():
            container.start_encoding()
        for index, frame in enumerate(frames):
            frame.pts, frame.time_base, frame.pict_type = index, 1 / frame_rate, av.video.frame.PictureType.NONE
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    file.seek(0)
    with av.open(file, "r") as encoded_container:
        yield VideoSegment.from_packets(
            encoded_container.streams.video[0], [packet for packet in encoded_container.demux() if packet.size]
        )


@contextmanager
def _preserve_scheduling_policy() -> Iterator[None]:
    """Undo SVT-AV1's switch of the calling thread and its own threads to SCHED_FIFO, which starves other processes."""
    if sys.platform != "linux" or (policy := os.sched_getscheduler(0)) == os.SCHED_FIFO:
        yield
        return
    scheduling_parameters, other_thread_ids = os.sched_getparam(0), _list_thread_ids() - {threading.get_native_id()}
    try:
        yield
    finally:
        for thread_id in _list_thread_ids() - other_thread_ids:
            with suppress(OSError):  # The thread may have exited.
                if os.sched_getscheduler(thread_id) == os.SCHED_FIFO:
                    os.sched_setscheduler(thread_id, policy, scheduling_parameters)


def _list_thread_ids() -> set[int]:
    return {int(task.name) for task in Path("/proc/self/task").glob("*")} | {threading.get_native_id()}


def _compute_timescale(fps: float) -> int:
    """Return FFmpeg's default ticks per second for `fps`, which LeRobot's recordings have.

    LeRobot's `merge_datasets` concatenates files without rescaling, so any other value shifts the frames' timestamps.
    """
    timescale = to_rational_rate(fps).numerator
    while timescale < _MIN_TIMESCALE:
        timescale *= 2
    return timescale


class VideoFileWriter(ExitStack):
    """A writer that concatenates segments into an MP4 file at a constant frame rate. It creates the file on close."""

    def __init__(self, path: Path, template: VideoSegment, fps: float) -> None:
        super().__init__()
        self._time_base = 1 / to_rational_rate(fps)
        self._codec_parameters = get_codec_parameters(template.stream)
        self._reorder_delay = template.reorder_delay
        options = {"video_track_timescale": str(_compute_timescale(fps))}
        file = self.enter_context(write_atomically(path))
        self._container = self.enter_context(av.open(file, "w", "mp4", options))
        self._stream = self._container.add_stream_from_template(template.stream, opaque=True)
        self._frame_count = 0

    def can_append(self, segment: VideoSegment) -> bool:
        """Return whether `segment` can be appended to this file.

        An HEVC or MPEG segment never can, because its key frames continue the frame count of the previous frames.
        """
        return (
            get_codec_parameters(segment.stream) == self._codec_parameters
            and segment.reorder_delay <= self._reorder_delay
            and segment.codec in _JOINABLE_CODECS
        )

    def append_segment(self, segment: VideoSegment) -> int:
        """Append the packets of `segment`, and return the index of its first frame in this file."""
        start_index = self._frame_count
        for decoding_index, (packet, presentation_index) in enumerate(
            zip(segment.packets, segment.presentation_indices.tolist(), strict=True)
        ):
            packet.stream, packet.time_base, packet.duration = self._stream, self._time_base, 1
            packet.pts = start_index + presentation_index
            packet.dts = start_index + decoding_index - self._reorder_delay
            self._container.mux(packet)
        self._frame_count += len(segment.packets)
        return start_index
