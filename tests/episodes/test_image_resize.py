"""Image resizing."""

import numpy as np
import pytest

from rlds_builders.episodes import images
from rlds_builders.episodes.image_resize import decode_resized_image, resize_image
from rlds_builders.episodes.schema import Field
from rlds_builders.errors import DataError


@pytest.mark.parametrize("channels", [(), (1,), (3,), (4,)])
def test_resize_image_antialiases_fine_stripes(channels):
    striped_image = np.zeros((60, 90, *channels), np.uint8)
    striped_image[:, ::2] = 200
    resized_image = resize_image(striped_image, (7, 11))
    assert resized_image.shape == (7, 11, *channels)
    assert np.abs(resized_image.astype(int) - 100).max() < 10


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_resize_image_does_not_interpolate_depth(dtype):
    depth_image = np.full((30, 40, 1), 500, dtype)
    depth_image[:, 17:] = 3000
    resized_image = resize_image(depth_image, (9, 9))
    assert (resized_image.shape, resized_image.dtype, set(resized_image.flat)) == ((9, 9, 1), dtype, {500, 3000})


@pytest.mark.parametrize("codec", ["jpeg", "png"])
@pytest.mark.parametrize("size", [(20, 30), (50, 60), (101, 135), (150, 140)])
def test_decode_resized_image_matches_decode_then_resize(codec, size):
    row_indices, column_indices = np.indices((101, 135))
    field = Field("uint8", (101, 135, 3), image=True, codec=codec)
    image_bytes = images.encode_image(
        np.stack([row_indices * 2, column_indices, row_indices + column_indices], -1).astype(np.uint8), field
    )
    expected_pixels = resize_image(images.decode_image(image_bytes, field), size)
    assert np.abs(decode_resized_image(image_bytes, field, size).astype(int) - expected_pixels).mean() < 1


def test_decode_resized_image_rejects_image_of_undeclared_size():
    field = Field("uint8", (16, 16, 3), image=True, codec="jpeg")
    with pytest.raises(DataError, match="expected an image of"):
        decode_resized_image(images.create_black_image(field), field.replace(shape=(32, 32, 3)), (8, 8))
