"""Image resizing. Pillow releases the GIL, so these functions run in parallel on threads."""

import io
from contextlib import suppress

import numpy as np
from PIL import Image, JpegImagePlugin

from rlds_builders.episodes import images
from rlds_builders.episodes.schema import Array, Field

ImageSize = tuple[int, int]  # height, width


def resize_image(pixels: Array, size: ImageSize) -> Array:
    """Return the (H, W) or (H, W, C) image `pixels` resized to `size`, with antialiasing.

    Depth maps (any dtype but uint8) use nearest-neighbor sampling, because interpolation across an edge produces
    distances at which there is no surface.
    """
    if pixels.shape[:2] == tuple(size):
        return pixels
    if pixels.dtype != np.uint8:
        return resize_image_nearest_neighbor(pixels, size)
    if pixels.shape[2:] in ((), (3,)):
        return _resample_bilinear(Image.fromarray(pixels), size)
    # Resize each channel separately, because Pillow would treat a fourth channel as alpha and premultiply by it.
    return np.stack([resize_image(channel, size) for channel in np.moveaxis(pixels, -1, 0)], axis=-1)


def resize_image_nearest_neighbor(pixels: Array, size: ImageSize) -> Array:
    """Resize `pixels` to `size` by nearest-neighbor sampling, for labels and other values that must stay exact."""
    row_indices, column_indices = (
        ((np.arange(size[axis]) + 0.5) * pixels.shape[axis] / size[axis]).astype(int) for axis in (0, 1)
    )
    return pixels[row_indices[:, None], column_indices]


def decode_resized_image(image_bytes: bytes, field: Field, size: ImageSize) -> Array:
    """Decode `image_bytes` and resize the image to `size`. A JPEG is decoded at the smallest sufficient scale."""
    if images.detect_codec(image_bytes) == "jpeg" and field.image_shape[2:] == (3,):
        with suppress(OSError, SyntaxError, ValueError):  # `decode_image` below reports the error.
            image = JpegImagePlugin.JpegImageFile(io.BytesIO(image_bytes))
            if image.mode == "RGB" and field.image_shape[:2] in ((None, None), image.size[::-1]):
                image.decodermaxblock = len(image_bytes)
                draft_result = image.draft("RGB", size[::-1])
                return _resample_bilinear(image, size, draft_result[1] if draft_result else None)
    return resize_image(images.decode_image(image_bytes, field), size)


def _resample_bilinear(
    image: Image.Image, size: ImageSize, box: tuple[float, float, float, float] | None = None
) -> Array:
    return np.asarray(image.resize((size[1], size[0]), Image.Resampling.BILINEAR, box))
