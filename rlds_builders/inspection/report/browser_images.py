"""Encodes camera frames of any dtype and shape as images that a browser can display."""

import base64
from collections.abc import Iterator

import numpy as np

from rlds_builders.episodes import images
from rlds_builders.episodes.image_resize import resize_image
from rlds_builders.episodes.schema import Array, Field

_MAX_PNG_PIXELS = 48 * 48


def iter_step_images(column: Array, field: Field) -> Iterator[Array]:
    """Yield one image per row of `column`. If a row has a sequence of images, yield its last one."""
    if field.codec and not field.row_shape:
        yield from images.iter_pixels(column, field)
        return
    for row in range(len(column)):
        pixels = images.decode_column(column[row : row + 1], field)[0] if field.codec else column[row]
        while pixels.size and (pixels.ndim > 3 or pixels.dtype == object):
            pixels = pixels[-1]
        yield pixels


def encode_browser_image(pixels: Array, quality: int = 90, max_side: int | None = None) -> bytes:
    """Encode `pixels` as JPEG with `quality`, or as PNG if the image has at most `_MAX_PNG_PIXELS` pixels.

    If `max_side` is set, first downscale the image so that its longer side has at most that many pixels.
    """
    if not pixels.size:
        pixels = np.zeros((1, 1), np.uint8)
    if pixels.ndim == 3:
        pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    scale = min(1, max_side / max(pixels.shape[:2])) if max_side else 1
    height, width = (max(1, round(side_length * scale)) for side_length in pixels.shape[:2])
    pixels = _scale_to_uint8(resize_image(pixels, (height, width)))
    codec = "png" if height * width <= _MAX_PNG_PIXELS else "jpeg"
    return images.encode_image(pixels, Field("uint8", pixels.shape, image=True, codec=codec, quality=quality))


def to_data_url(image_bytes: bytes) -> str:
    return f"data:image/{images.detect_codec(image_bytes)};base64,{base64.b64encode(image_bytes).decode()}"


def _scale_to_uint8(pixels: Array) -> Array:
    """Return `pixels` as uint8. Other dtypes, such as depth, are scaled so that min and max map to 0 and 255."""
    if pixels.dtype == np.uint8:
        return pixels
    values = np.nan_to_num(pixels.astype(np.float64) / 2, posinf=0, neginf=0)
    return ((values - values.min()) / (np.ptp(values) or 1) * 255).astype(np.uint8)
