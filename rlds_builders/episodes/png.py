"""A PNG encoder that is about ten times faster than libpng's defaults, with nearly the same output size.

libpng tries five filters on every row and searches extensively for matches. This encoder samples a few rows of each
image to choose one of three filters and one of two fast compressors. Sensor noise has no matches, so run-length coding
is best. Rendered scenes and decoded video have many, which libdeflate finds. Flat areas and clean gradients have long
matches, which only a higher compression level finds.
"""

import struct
import zlib
from typing import Any

import imagecodecs
import numpy as np

from rlds_builders.episodes.schema import Array

_PAETH, _AVERAGE, _UP = imagecodecs.PNG.FILTER.PAETH, imagecodecs.PNG.FILTER.AVG, imagecodecs.PNG.FILTER.UP
_SAMPLE_ROWS = 12
_MIN_SAMPLED_HEIGHT = 64  # For smaller images, choosing the settings takes longer than encoding.
_FAST_LEVEL, _HIGH_LEVEL = 4, 7
_SYNTHETIC_COMPRESSION_RATIO = 8  # A sample that compresses by this factor is not a photograph.
_SIGNATURE_BYTES = 8


def encode_png(pixels: Array) -> bytes:
    """Return `pixels` as a PNG file. The output is deterministic."""
    row_filter, compression_level = (
        _choose_settings(pixels) if len(pixels) >= _MIN_SAMPLED_HEIGHT else (_PAETH, _FAST_LEVEL)
    )
    if compression_level is None:
        return bytes(_encode_libpng_image(pixels, level=1, strategy=imagecodecs.PNG.STRATEGY.RLE, filter=row_filter))
    header, filtered_rows, trailer = _filter_rows(pixels, row_filter)
    return b"".join(
        [
            header,
            _add_length_and_crc(b"IDAT" + imagecodecs.deflate_encode(filtered_rows, level=compression_level)),
            trailer,
        ]
    )


def _choose_settings(pixels: Array) -> tuple[Any, int | None]:
    """Return the row filter for `pixels`, and libdeflate's level or None for run-length coding."""
    sampled_rows = ((2 * index + 1) * len(pixels) // (2 * _SAMPLE_ROWS) for index in range(_SAMPLE_ROWS))
    row_pairs = pixels[[row + offset for row in sampled_rows for offset in (-1, 0)]]  # Filters read the previous row.

    def filter_sample(row_filter: Any) -> bytes:
        return _filter_rows(row_pairs, row_filter)[1][1::2].tobytes()

    samples = {row_filter: filter_sample(row_filter) for row_filter in (_PAETH, _AVERAGE)}
    rle_size, row_filter = min(
        (_measure_rle_size(sample_bytes), row_filter) for row_filter, sample_bytes in samples.items()
    )
    deflate_size = _measure_deflate_size(samples[_PAETH])
    if min(rle_size, deflate_size) * _SYNTHETIC_COMPRESSION_RATIO < len(samples[_PAETH]):
        return _PAETH, _HIGH_LEVEL
    if rle_size <= deflate_size:
        return row_filter, None
    return _UP if _measure_deflate_size(filter_sample(_UP)) < deflate_size else _PAETH, _FAST_LEVEL


def _measure_rle_size(sample_bytes: bytes) -> int:
    compressor = zlib.compressobj(1, strategy=zlib.Z_RLE)
    return len(compressor.compress(sample_bytes) + compressor.flush())


def _measure_deflate_size(sample_bytes: bytes) -> int:
    return len(imagecodecs.deflate_encode(sample_bytes, level=_FAST_LEVEL))


def _filter_rows(pixels: Array, row_filter: Any) -> tuple[bytes, Array, bytes]:
    """Return the PNG bytes before the image data, the filtered rows of `pixels`, and the bytes after the data.

    libpng applies `row_filter` much faster than NumPy can.
    """
    uncompressed_png = _encode_libpng_image(pixels, level=0, filter=row_filter)
    header_chunks, idat_payloads, offset = [uncompressed_png[:_SIGNATURE_BYTES]], [], _SIGNATURE_BYTES
    while True:
        payload_size, chunk_type = struct.unpack_from(">I4s", uncompressed_png, offset)
        if chunk_type == b"IEND":
            break
        if chunk_type == b"IDAT":
            idat_payloads.append(uncompressed_png[offset + 8 : offset + 8 + payload_size])
        else:
            header_chunks.append(uncompressed_png[offset : offset + 12 + payload_size])
        offset += 12 + payload_size
    filtered_bytes = imagecodecs.deflate_decode(b"".join(idat_payloads), out=pixels.nbytes + len(pixels))
    return (
        b"".join(header_chunks),
        np.frombuffer(filtered_bytes, np.uint8).reshape(len(pixels), -1),
        bytes(uncompressed_png[offset:]),
    )


def _encode_libpng_image(pixels: Array, **options: Any) -> memoryview:
    """Encode `pixels` into an oversized buffer. imagecodecs' default is too small for narrow, incompressible images."""
    buffer = np.empty(2 * (pixels.nbytes + len(pixels)) + 1024, np.uint8)
    return memoryview(imagecodecs.png_encode(pixels, out=buffer, **options))


def encode_png_fast(pixels: Array) -> bytes:
    """Encode `pixels` in a third of the time of `encode_png`, with up to 20% larger output, for live recording."""
    if pixels.shape[2:] not in ((1,), (3,)):
        return encode_png(np.ascontiguousarray(pixels))
    height, width, channel_count = pixels.shape
    pixel_rows = pixels.reshape(height, -1)
    filtered_rows = np.empty((height, 1 + width * channel_count), np.uint8)
    filtered_rows[:, 0], filtered_rows[0, 1:] = 2, pixel_rows[0]  # 2 is the filter type Up.
    np.subtract(pixel_rows[1:], pixel_rows[:-1], out=filtered_rows[1:, 1:])
    header = struct.pack(">IIBB3x", width, height, 8, channel_count - 1)
    chunks = b"IHDR" + header, b"IDAT" + imagecodecs.deflate_encode(filtered_rows, level=1), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(_add_length_and_crc, chunks))


def _add_length_and_crc(chunk: bytes) -> bytes:
    return struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", imagecodecs.deflate_crc32(chunk))
