"""Uncompressed H.264 key frames (I_PCM macroblocks), which can be spliced between the packets of any H.264 track.

x264's lossless frames cannot be spliced: FFmpeg decodes them wrongly after a lossy frame, and hardware lacks their
profile. Section numbers refer to ITU-T H.264.
"""

import re
from fractions import Fraction
from typing import Any

import av
import numpy as np

PIXEL_FORMATS = ("yuv420p", "yuvj420p")
# Differs from the IDs of the track's own parameter sets, so that the new sets do not overwrite them.
_PARAMETER_SET_ID = 31
_MACROBLOCK_SIDE = 16
_I_PCM = 25
_START_CODE_PREFIX = re.compile(b"\x00\x00(?=[\x00-\x03])")


def supports_track(context: Any) -> bool:
    """Return whether the track with the codec context `context` is 8-bit 4:2:0 and has 4-byte NAL unit lengths."""
    avc_configuration = context.extradata or b""
    has_four_byte_lengths = len(avc_configuration) > 4 and avc_configuration[0] == 1 and avc_configuration[4] & 3 == 3
    return has_four_byte_lengths and context.pix_fmt in PIXEL_FORMATS


def encode_frame(frame: Any, context: Any, index: int) -> Any:
    """Return a packet with the exact samples of `frame`, and parameter sets with the color tags of `context`."""
    macroblocks = _split_macroblocks(frame)
    macroblock_type = _pack_bits(_encode_golomb(_I_PCM))
    type_prefixes = np.tile(np.frombuffer(macroblock_type, np.uint8), (len(macroblocks), 1))
    # 7.3.3: first macroblock, slice type I, parameter set, frame_num, idr_pic_id, marking, QP delta, no deblocking.
    slice_header_bits = _encode_golomb(0, 7, _PARAMETER_SET_ID) + "0000" + _encode_golomb(2 + index % 2) + "00"
    slice_header_bits += _encode_golomb(0, 1, _I_PCM)
    slice_payload = (
        _pack_bits(slice_header_bits)
        + np.hstack([type_prefixes, macroblocks]).tobytes()[len(macroblock_type) :]
        + b"\x80"
    )
    nal_units = (0x67, _build_sps(frame, context)), (0x68, _build_pps()), (0x65, slice_payload)
    packet_bytes = b"".join(_build_nal_unit(*nal_unit) for nal_unit in nal_units)
    packet = av.Packet(len(packet_bytes))
    packet.update(packet_bytes)
    packet.pts, packet.is_keyframe = index, True
    return packet


def _split_macroblocks(frame: Any) -> Any:
    """Return one row per macroblock of `frame`, in raster order, with 256 luma and 2 x 64 chroma samples."""
    plane_samples = []
    for plane, block_size in zip(frame.planes, (_MACROBLOCK_SIDE, 8, 8), strict=True):
        samples = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width]
        samples = np.pad(samples, [(0, -size % block_size) for size in samples.shape], "edge")
        plane_samples.append(
            samples.reshape(len(samples) // block_size, block_size, -1, block_size)
            .swapaxes(1, 2)
            .reshape(-1, block_size * block_size)
        )
    return np.hstack(plane_samples)


def _build_sps(frame: Any, context: Any) -> bytes:
    """Return a High profile, level 5.1 sequence parameter set (7.3.2.1.1 and E.1.1) for `frame` and `context`."""
    bits = f"{100:08b}{0:08b}{51:08b}" + _encode_golomb(_PARAMETER_SET_ID, 1, 0, 0) + "00"  # 4:2:0, 8 bits
    bits += _encode_golomb(0, 2, 1) + "0"  # frame_num length, picture order type, reference frames, no gaps
    bits += _encode_golomb(*((size - 1) // _MACROBLOCK_SIDE for size in (frame.width, frame.height))) + "11"
    bits += "1" + _encode_golomb(0, -frame.width % _MACROBLOCK_SIDE // 2, 0, -frame.height % _MACROBLOCK_SIDE // 2)
    aspect_ratio = Fraction(context.sample_aspect_ratio or 0)
    bits += "1" + (f"1{255:08b}{aspect_ratio.numerator:016b}{aspect_ratio.denominator:016b}" if aspect_ratio else "0")
    is_full_range = context.pix_fmt == "yuvj420p" or context.color_range == 2
    bits += f"01101{is_full_range:b}1{context.color_primaries:08b}{context.color_trc:08b}{context.colorspace:08b}"
    return _pack_bits(bits + "000000" + "1")  # No chroma location, timing, HRD or restrictions; the stop bit.


def _build_pps() -> bytes:
    """Return a picture parameter set (7.3.2.2): CAVLC, deblocking control in slices, and otherwise defaults."""
    bits = _encode_golomb(_PARAMETER_SET_ID, _PARAMETER_SET_ID) + "00" + _encode_golomb(0, 0, 0) + "000"
    return _pack_bits(bits + _encode_golomb(0, 0, 0) + "100" + "1")


def _build_nal_unit(header: int, payload: bytes) -> bytes:
    escaped_unit = bytes([header]) + _START_CODE_PREFIX.sub(b"\x00\x00\x03", payload)
    return len(escaped_unit).to_bytes(4, "big") + escaped_unit


def _encode_golomb(*values: int) -> str:
    return "".join(f"{value + 1:b}".zfill(2 * (value + 1).bit_length() - 1) for value in values)


def _pack_bits(bits: str) -> bytes:
    """Return the bytes of the binary string `bits`, zero-padded to a byte boundary."""
    return np.packbits([int(bit) for bit in bits]).tobytes()
