"""Decoding TIFF images, which LeRobot uses for depth cameras that are not stored as video."""

from collections.abc import Iterator
from dataclasses import dataclass

import imagecodecs
import numpy as np

from rlds_builders.episodes import images
from rlds_builders.episodes.frame_readers import FrameReader
from rlds_builders.episodes.schema import Array, Field
from rlds_builders.errors import DataError, add_error_context


def infer_tiff_field(image_bytes: bytes) -> Field | None:
    """Return the field of `image_bytes`, or None if it is not TIFF. The field has no codec, because RLDS lacks TIFF."""
    if not image_bytes.startswith((b"II*\0", b"MM\0*")):
        return None
    pixels = _decode_tiff(image_bytes)
    field = Field(pixels.dtype.name, pixels.shape)
    return images.mark_image(field)


@dataclass(frozen=True, eq=False)
class TiffFrameReader(FrameReader):
    encoded_images: Array
    field: Field
    error_context: str

    def iter_frames(self, indices: Array) -> Iterator[Array]:
        with add_error_context(self.error_context):
            for pixels in map(_decode_tiff, self.encoded_images[indices]):
                if (pixels.dtype.name, pixels.shape) != (self.field.dtype, self.field.shape):
                    raise DataError(
                        f"an image has dtype {pixels.dtype} and shape {pixels.shape}; "
                        f"expected {self.field}, like the first image. Resize or convert the images to match."
                    )
                yield pixels


def _decode_tiff(image_bytes: bytes) -> Array:
    try:
        return np.atleast_3d(imagecodecs.tiff_decode(image_bytes))
    except (RuntimeError, ValueError, IndexError) as error:
        raise DataError(
            f"cannot decode the TIFF image ({error}). Download the data file again, or exclude the camera."
        ) from None
