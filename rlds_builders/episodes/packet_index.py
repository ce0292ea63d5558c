"""Random access to the frames of an MP4 file by packet byte offset, without opening or seeking the container."""

import threading
import zlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from rlds_builders.episodes.schema import Array
from rlds_builders.errors import DataError
from rlds_builders.storage.byte_ranges import read_ranges

PACKET_DTYPE = np.dtype([("offset", "i8"), ("size", "u4"), ("crc32", "u4"), ("pts", "i8"), ("is_key", "?")])

_MAX_DECODERS_PER_THREAD = 4

_thread_state = threading.local()


@dataclass
class VideoDecoder:
    context: Any = None
    converter: Any = None


def get_thread_decoder(codec_parameters: Hashable, open_context: Callable[[], Any]) -> VideoDecoder:
    """Return the calling thread's decoder for `codec_parameters`, which all files with those parameters share."""
    if not hasattr(_thread_state, "decoders"):
        _thread_state.decoders = lru_cache(_MAX_DECODERS_PER_THREAD)(lambda _: VideoDecoder())
    decoder: VideoDecoder = _thread_state.decoders(codec_parameters)
    if decoder.context is None:
        decoder.context, decoder.converter = open_context(), VideoReformatter()
    return decoder


def get_codec_parameters(stream: Any) -> Hashable:
    """Return the decoder parameters of `stream` that come from the container and not from the packets."""
    context = stream.codec_context
    return (
        context.name,
        context.extradata,
        context.width,
        context.height,
        context.pix_fmt,
        context.colorspace,
        context.color_range,
    )


@dataclass(frozen=True, eq=False)
class PacketIndex:
    """The byte ranges, checksums and timestamps of a sequence of packets."""

    table: Array  # One `PACKET_DTYPE` row per packet, in decoding order, starting at a key frame.
    time_base: float  # Seconds per unit of `pts`.
    codec_parameters: Hashable

    @property
    def mean_gop_length(self) -> float:
        """The mean frame count of a group of pictures (GOP), from one key frame to the next."""
        return len(self.table) / max(1, self.table["is_key"].sum())

    def decode_frames(self, file: Path, times: Array, context: Any) -> Iterator[Any]:
        """Yield the frames of `file` at the distinct, ascending `times`.

        Each GOP is decoded once, up to its last requested frame.
        """
        stored_pts, key_rows = self.table["pts"], np.flatnonzero(self.table["is_key"])
        requested_pts = np.rint(times / self.time_base).astype(np.int64)
        # Search by presentation time: a frame that is decoded after a key frame may depend on the previous GOP.
        gop_starts = key_rows[np.maximum(np.searchsorted(stored_pts[key_rows], requested_pts, side="right") - 1, 0)]
        for gop_start, gop_requests in groupby(
            zip(gop_starts.tolist(), requested_pts.tolist(), strict=True), lambda pair: pair[0]
        ):
            gop_pts = [pts for _, pts in gop_requests]
            last_row = max(int((stored_pts == pts).argmax()) for pts in gop_pts)
            context.flush_buffers()
            # A final None packet flushes the decoder.
            packets = chain(_read_packets(file, self.table[gop_start : last_row + 1]), [None])
            decoded_frames = (frame for packet in packets for frame in context.decode(packet))
            for pts in gop_pts:
                if (frame := next((frame for frame in decoded_frames if frame.pts == pts), None)) is None:
                    raise DataError(
                        f"{file}: expected a frame at {pts * self.time_base:.3f} s, found none. The file is "
                        "corrupt. Copy or download it again."
                    )
                yield frame


def _read_packets(file: Path, rows: Array) -> Iterator[Any]:
    for packet_bytes, row in zip(read_ranges(file, rows["offset"], rows["size"]), rows, strict=True):
        if zlib.crc32(packet_bytes) != row["crc32"]:
            raise DataError(
                f"{file}: the frame at byte {row['offset']:,} fails its checksum: the file is corrupt. Copy or "
                "download it again."
            )
        packet = av.Packet(len(packet_bytes))  # FFmpeg allocates this buffer with the padding that decoders over-read.
        packet.update(packet_bytes)
        packet.pts = int(row["pts"])
        yield packet
