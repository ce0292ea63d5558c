"""Image encoding and decoding."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from rlds_builders.episodes import images
from rlds_builders.episodes.schema import Field
from rlds_builders.testing import assert_same_bits

PIXEL_TYPES = [("uint8", 1), ("uint8", 3), ("uint8", 4), ("uint16", 1), ("float32", 1)]


def make_noisy_image(height, width, channel_count, noise_type, seed=0):
    row_indices, column_indices = np.indices((height, width))
    gradient = 120 + 60 * np.sin(row_indices / 30 + np.arange(channel_count)[:, None, None]) * np.cos(
        column_indices / 45
    )
    noise = np.random.default_rng(seed).normal(0, 2, (channel_count if noise_type == "color" else 1, height, width))
    return np.moveaxis(gradient + noise, 0, -1)


@given(st.sampled_from(PIXEL_TYPES), st.integers(1, 150), st.integers(1, 90), st.sampled_from(["color", "gray"]))
def test_encode_image_png_round_trips_through_tfds(pixel_type, height, width, noise_type):
    import tensorflow_datasets as tfds

    dtype, channel_count = pixel_type
    pixels = make_noisy_image(height, width, channel_count, noise_type).astype(dtype)
    field = Field(dtype, pixels.shape, image=True, codec="png")
    png_bytes = images.encode_image(pixels, field)
    assert_same_bits(images.decode_image(png_bytes, field), pixels)
    assert_same_bits(
        tfds.features.Image(shape=pixels.shape, dtype=np.dtype(dtype)).decode_example(png_bytes).numpy(), pixels
    )


@pytest.mark.parametrize("noise_type", ["color", "gray"])
def test_encode_image_png_size_of_noisy_image_is_close_to_pillow(noise_type):
    pixels = make_noisy_image(240, 320, 3, noise_type).astype(np.uint8)
    Image.fromarray(pixels).save(pillow_png := io.BytesIO(), "PNG")
    assert len(images.encode_image(pixels, Field("uint8", pixels.shape, codec="png"))) < 1.1 * pillow_png.tell()


@pytest.mark.parametrize("size", [(48, 48), (128, 128), (480, 640)])
def test_encode_image_png_size_of_clean_render_is_close_to_pillow(size):
    y, x = np.indices(size) / np.reshape(size, (2, 1, 1))
    pixels = np.stack([40 + 127 * x, 40 + 127 * y, 40 + 64 * (x + y)], -1)
    pixels[y > 0.5] = np.where((x * 10 // 1 + y * 10 // 1)[y > 0.5, None] % 2, (200, 190, 170), (90, 80, 70))
    pixels = pixels.astype(np.uint8)
    Image.fromarray(pixels).save(pillow_png := io.BytesIO(), "PNG")
    png_bytes = images.encode_image(pixels, Field("uint8", pixels.shape, codec="png"))
    assert len(png_bytes) < 1.1 * pillow_png.tell()
    assert_same_bits(np.asarray(Image.open(io.BytesIO(png_bytes))), pixels)


def test_encode_stream_output_is_independent_of_threads():
    frames = [make_noisy_image(200, 400, 3, "color", seed).astype(np.uint8) for seed in range(50)]
    field = Field("uint8", frames[0].shape, image=True, codec="jpeg")
    threaded_column = images.encode_stream(iter(frames), field, thread_count=2)
    assert list(threaded_column) == [images.encode_image(pixels, field) for pixels in frames]
