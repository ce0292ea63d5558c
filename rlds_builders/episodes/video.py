"""Decoding of video frames with PyAV."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, VideoReformatter

from rlds_builders.episodes.frame_readers import FrameReader
from rlds_builders.episodes.packet_index import PACKET_DTYPE, PacketIndex, get_codec_parameters, get_thread_decoder
from rlds_builders.episodes.schema import Array, Field
from rlds_builders.errors import DataError, create_read_error

# Allow only container formats: a playlist with a video's file name would make FFmpeg open other files and URLs.
_CONTAINER_OPTIONS = {"format_whitelist": "mov,mp4,matroska,webm,avi"}
_PYAV_MAJOR_VERSION = int(av.__version__.partition(".")[0])
# PyAV 18, the newest for Python 3.11, rejects non-UTF-8 tags by default. Later versions accept them.
_METADATA_OPTIONS: dict[str, Any] = {"metadata_errors": "replace"} if _PYAV_MAJOR_VERSION < 19 else {}
_SEEK_THRESHOLD_SECONDS = 2
_TIME_TOLERANCE_SECONDS = 1e-6


@dataclass(frozen=True, eq=False)
class DepthEncoding:
    """The encoding of a depth camera, whose video stores one quantized distance per pixel."""

    millimeters: Array | None = None  # The distance for each level, or None if only the levels are known.
    scale: Mapping[str, Any] | None = None  # The quantization parameters that the distances were computed from.

    @property
    def dtype(self) -> str:
        return "uint16" if self.millimeters is None else self.millimeters.dtype.name


@dataclass(frozen=True, eq=False)
class VideoFrameReader(FrameReader):
    """A frame reader over a range of a video file."""

    file: Path
    times: Array  # The presentation time of each frame, in seconds.
    field: Field
    depth: DepthEncoding | None
    read_context: Callable[[], AbstractContextManager[None]]  # Adds the episode to errors, and detects a changed file.
    packet_index: PacketIndex | None

    def iter_frames(self, indices: Array) -> Iterator[Array]:
        with self.read_context(), open_video(self.file) as (container, stream):
            converter = VideoReformatter()
            decoded_frames: Iterator[Any] = iter(())
            frame, previous_time = None, -float("inf")
            for frame_time in self.times[indices].tolist():
                if not 0 <= frame_time - previous_time <= _SEEK_THRESHOLD_SECONDS:
                    decoded_frames = (
                        packet_frame
                        for packet in iter_packets_from(container, stream, frame_time)
                        for packet_frame in packet.decode()
                    )
                    frame = next(decoded_frames, None)
                while frame is not None and frame.time < frame_time - _TIME_TOLERANCE_SECONDS:
                    frame = next(decoded_frames, None)
                if frame is None or frame.time > frame_time + _TIME_TOLERANCE_SECONDS:
                    raise DataError(
                        f"{self.file}: expected a frame at {frame_time:.3f} s, found none. The file is corrupt or "
                        "truncated. Copy or download it again."
                    )
                previous_time = frame_time
                yield self._convert_frame(frame, converter)

    def fetch_frames(self, indices: Array, size: tuple[int, int] | None) -> Iterator[Array]:
        if not self.packet_index:
            return self.iter_frames(indices)
        times, inverse_indices = np.unique(self.times[indices], return_inverse=True)  # Several rows may share a frame.
        try:
            with _translate_ffmpeg_errors(self.file):
                decoder = get_thread_decoder(self.packet_index.codec_parameters, self._open_codec_context)
                frames = self.packet_index.decode_frames(self.file, times, decoder.context)
                frame_pixels = [self._convert_frame(frame, decoder.converter, size) for frame in frames]
        except (DataError, OSError):
            with self.read_context():  # Check for a changed file only on failure, because the packets have checksums.
                raise
        return map(frame_pixels.__getitem__, inverse_indices.tolist())

    def _open_codec_context(self) -> Any:
        with open_video(self.file) as (_, stream):
            return stream.codec_context

    def _convert_frame(self, frame: Any, converter: Any, size: tuple[int, int] | None = None) -> Array:
        if (frame_size := (frame.height, frame.width)) != self.field.shape[:2]:
            raise DataError(
                f"{self.file}: expected frames of size {self.field.shape[:2]} as before, found {frame_size}. "
                "All videos of a camera must have the same (height, width). Re-encode this file at that size."
            )
        return (
            _read_depth_plane(self.file, frame, self.depth)
            if self.depth
            else _to_rgb(converter, frame, size or frame_size)
        )


@contextmanager
def open_video(path: Path) -> Iterator[tuple[Any, Any]]:
    """Open the video at `path`, and yield its container and its first video stream."""
    with (
        _translate_ffmpeg_errors(path),
        path.open("rb") as file,
        av.open(file, "r", container_options=_CONTAINER_OPTIONS, **_METADATA_OPTIONS) as container,
    ):
        if not container.streams.video:
            raise DataError(f"{path}: expected a video stream, found none. Replace the file with the camera's video.")
        stream = container.streams.video[0]
        # The workers already use all cores, so decoder threads only add overhead.
        stream.codec_context.thread_count = 1
        yield container, stream


@contextmanager
def _translate_ffmpeg_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (av.FFmpegError, FileNotFoundError) as error:
        raise create_read_error(
            path, f"expected a video, found a corrupt or truncated file ({error.strerror}). Copy or download it again."
        ) from None


def iter_packets_from(container: Any, stream: Any, time: float) -> Iterator[Any]:
    """Return the packets of `stream`, starting at a key frame whose presentation time is at most `time`.

    FFmpeg seeks by decoding time and can overshoot, so the seek is retried at earlier targets.
    """
    requested_pts = seek_pts = max(0, round(time / stream.time_base))
    while True:
        container.seek(seek_pts, stream=stream)
        packets = container.demux(stream)
        first_packets = list(islice(packets, 1))
        if not (seek_pts and first_packets and (first_packets[0].pts or 0) > requested_pts):
            return chain(first_packets, packets)
        seek_pts = max(0, seek_pts - 2 * (first_packets[0].pts - seek_pts))


def index_frames(container: Any, stream: Any, start: float, stop: float) -> tuple[Array, PacketIndex | None]:
    """Return the presentation times in `stream` from `start` to before `stop` seconds, and a packet index.

    The packet index is None unless `container` is MP4. No frame is decoded.
    """
    times, packet_rows, time_base = [], [], float(stream.time_base)
    for packet in iter_packets_from(container, stream, start):
        if packet.dts is not None and packet.dts * time_base > stop:  # pts >= dts, so no later packet is in the range.
            break
        if packet.pts is not None:
            packet_rows.append((packet.pos or 0, packet.size, zlib.crc32(packet), packet.pts, packet.is_keyframe))
            if not packet.is_discard and start <= packet.pts * time_base < stop:
                times.append(packet.pts * time_base)
    packet_table = np.array(packet_rows, PACKET_DTYPE)
    has_byte_offsets = "mp4" in container.format.name and packet_table["is_key"][:1].any()
    return np.sort(times), PacketIndex(
        packet_table, time_base, get_codec_parameters(stream)
    ) if has_byte_offsets else None


def _to_rgb(converter: Any, frame: Any, size: tuple[int, int]) -> Array:
    options: dict[str, Any] = {"threads": 1}
    if _PYAV_MAJOR_VERSION < 17:
        # PyAV before 17 applies the stream's color range only if it differs from the target's, which RGB ignores.
        is_full_range = frame.color_range == ColorRange.JPEG or frame.format.name.startswith(("yuvj", "gray"))
        options = {
            "src_color_range": "JPEG" if is_full_range else "MPEG",
            "dst_color_range": "MPEG" if is_full_range else "JPEG",
        }
    pixels: Array = converter.reformat(frame, size[1], size[0], "rgb24", **options).to_ndarray()
    return pixels


def _read_depth_plane(file: Path, frame: Any, depth: DepthEncoding) -> Array:
    """Return the depth values of `frame` from its raw first plane, because conversion would rescale or round them."""
    plane, bit_depth = frame.planes[0], frame.format.components[0].bits
    if bit_depth <= 8 if depth.millimeters is None else 1 << bit_depth != len(depth.millimeters):
        expected_bits = "more than 8" if depth.millimeters is None else len(depth.millimeters).bit_length() - 1
        raise DataError(
            f"{file}: expected depth with {expected_bits} bits as in the first episode, found {bit_depth} bits. "
            "Re-encode this file with the first episode's pixel format."
        )
    dtype = "u1" if bit_depth <= 8 else ">u2" if frame.format.is_big_endian else "<u2"
    quantized_depths = np.frombuffer(plane, dtype).reshape(frame.height, -1)[:, : frame.width, None]
    return (
        quantized_depths.astype(np.uint16)
        if depth.millimeters is None
        else depth.millimeters.take(quantized_depths, mode="clip")
    )
