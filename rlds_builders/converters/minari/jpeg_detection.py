"""Detection of JPEG-encoded arrays from their content. Minari before 0.5.3 stores raw pixels without declaring it."""

import math
from dataclasses import dataclass

import numpy as np

from rlds_builders.episodes import columns, images
from rlds_builders.episodes.schema import Array, Field
from rlds_builders.errors import DataError


@dataclass(frozen=True)
class JpegArrayEncoding:
    """The encoding of an array that is stored as one JPEG per row."""

    image_field: Field  # The field of a decoded row.
    field: Field  # Equal to `image_field`, unless the space is not an image: Minari 0.5.3 also encodes uint8 vectors.

    @staticmethod
    def from_array(array: Array, declared_field: Field | None) -> "JpegArrayEncoding | None":
        """Return the encoding if the first row of `array` is a JPEG, and otherwise None.

        `declared_field` is the field that the array's space declares, if any.
        """
        first_rows = _to_byte_strings(array[:1]) if array.ndim and len(array) else None
        if first_rows is None or images.detect_codec(first_rows[0]) != "jpeg":
            return None
        if declared_field and (
            declared_field.dtype != "uint8" or (array.dtype != object and array.shape[1:] == declared_field.shape)
        ):
            return None
        try:
            image_field = images.decode_field(first_rows[0])
        except DataError as error:
            if not declared_field:
                return None
            raise DataError(f"expected a JPEG image, but decoding failed: {error}") from None
        shape = image_field.replace(codec=None).resolve_shape(0)
        if (
            declared_field
            and declared_field.shape != shape
            and math.prod(declared_field.resolve_shape(0)) == math.prod(shape)
        ):
            return JpegArrayEncoding(image_field, Field("uint8", declared_field.shape))
        return JpegArrayEncoding(image_field, image_field)

    def to_column(self, array: Array) -> Array:
        encoded_images = _to_byte_strings(array)
        if encoded_images is None:
            raise DataError(
                f"expected JPEG as in the first episode, found {array.dtype} {array.shape}. Store this array with "
                "one encoding in all episodes."
            )
        if self.field.codec:
            return encoded_images
        return images.decode_column(encoded_images, self.image_field).reshape(len(array), *self.field.resolve_shape(0))


def _to_byte_strings(array: Array) -> Array | None:
    """Return each row of `array` as bytes, or None if the rows are not byte strings.

    Arrow stores bytes. HDF5 stores rows of uint8, which form a 2-D array if their lengths are equal.
    """
    if array.ndim != (1 if array.dtype == object else 2):
        return None
    if all(isinstance(row, bytes) for row in array):
        return array
    if all(isinstance(row, np.ndarray) and row.dtype == np.uint8 for row in array):
        return columns.to_object_array(row.tobytes() for row in array)
    return None
