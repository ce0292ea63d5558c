"""Conversion of image columns between pixels, encoded PNG or JPEG images, and lazy frame references."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np

from rlds_builders.episodes.frame_readers import ArrayFrameReader, FrameReader, FrameReference
from rlds_builders.episodes.name_tokens import has_word
from rlds_builders.episodes.schema import LAZY_CODEC, Array, Field
from rlds_builders.errors import DataError
from rlds_builders.threads import map_in_threads

_SLICE_BYTES = 16 << 20
_MIN_IMAGE_SIDE = 32
_TASK_BYTES = 2 << 20  # Pixel bytes per thread task, enough to amortize the scheduling overhead.
_EXACT_VALUE_WORDS = ("depth", "mask", "label", "seg", "segm", "semseg", "segment", "segmented", "segmentation")


def is_image(field: Field, has_cameras: bool = False) -> bool:
    """Return whether `field` has the shape of one grayscale or RGB image with channels last.

    Frame stacks and images smaller than `_MIN_IMAGE_SIDE` are excluded. If `has_cameras` is true, the dataset is known
    to have cameras, and any image that PNG can store is accepted, including depth, RGBA and very small frames.
    """
    if len(field.shape) != 3:
        return False
    if has_cameras:
        channel_counts = {"uint8": (1, 3, 4), "uint16": (1,)}.get(field.dtype, ())
        return field.shape[2] in channel_counts and all(side is None or side > 1 for side in field.shape[:2])
    is_large = all(side is not None and side >= _MIN_IMAGE_SIDE for side in field.shape[:2])
    return field.dtype == "uint8" and field.shape[2] in (1, 3) and is_large


def mark_image(field: Field) -> Field:
    """Return `field`, of a dataset that is known to have cameras, with `image` set if PNG can store its values."""
    return field.replace(image=is_image(field, has_cameras=True))


def is_single_image(field: Field) -> bool:
    """Return whether `field` is declared as one image per step, and not as a stack of images."""
    return field.image and len(field.shape) <= 3


def is_2d_image(field: Field) -> bool:
    """Return whether `field` has no channel axis, and PNG can store it once one is added."""
    return len(field.shape) == 2 and field.dtype in ("uint8", "uint16")


def move_channels_last(field: Field) -> Field:
    """Return `field` as (height, width, 3) if it is a color image in PyTorch's (3, height, width) layout."""
    transposed_field = field.replace(shape=(*field.shape[1:], 3))
    return transposed_field if field.shape[:1] == (3,) and not field.image and is_image(transposed_field) else field


def is_camera(field: Field) -> bool:
    return field.image or is_image(move_channels_last(field), has_cameras=True)


def is_jpeg_compatible(path: str, field: Field) -> bool:
    """Return whether `field`, at `path`, can be stored as JPEG. Depth maps and labels need exact values."""
    return (
        field.dtype == "uint8" and field.image_shape[2:] in ((), (1,), (3,)) and not has_word(path, _EXACT_VALUE_WORDS)
    )


def detect_codec(image_bytes: bytes) -> str | None:
    """Return "png" or "jpeg" from the signature of `image_bytes`, or None for other bytes."""
    if image_bytes.startswith(b"\x89PNG"):
        return "png"
    return "jpeg" if image_bytes.startswith(b"\xff\xd8") else None


def decode_field(image_bytes: bytes) -> Field:
    """Return the field of the image in `image_bytes`, with no channel axis if the image is grayscale.

    Raise `DataError` if `image_bytes` is not a valid PNG or JPEG image.
    """
    pixels = _decode_pixels(image_bytes)
    return Field(pixels.dtype.name, pixels.shape, image=True, codec=detect_codec(image_bytes))


def infer_image_field(image_bytes: bytes) -> Field | None:
    """Return the field of the image in `image_bytes`, with a channel axis, or None if it is not valid PNG or JPEG."""
    if detect_codec(image_bytes):
        with suppress(DataError):
            field = decode_field(image_bytes)
            return field.replace(shape=(*field.shape, 1)[:3])
    return None


def encode_image(pixels: Array, field: Field) -> bytes:
    import imagecodecs

    from rlds_builders.episodes import png

    pixels = pixels.ravel().reshape(pixels.shape)  # The codecs also check the strides of dimensions of size 1.
    if field.codec == "jpeg":
        return bytes(imagecodecs.jpeg8_encode(pixels, level=field.quality))
    if pixels.dtype == np.float32:
        pixels = pixels.view(np.uint8)  # TFDS stores the four bytes of a float as RGBA.
    return png.encode_png(pixels)


def _decode_pixels(image_bytes: bytes) -> Array:
    import imagecodecs

    # Detect the codec, because TFDS stores encoded images without checking them against the declared codec.
    decode_function = imagecodecs.jpeg8_decode if detect_codec(image_bytes) == "jpeg" else imagecodecs.png_decode
    try:
        return decode_function(image_bytes)
    except (RuntimeError, ValueError) as error:
        raise DataError(
            f"expected a PNG or JPEG image, found {len(image_bytes):,} bytes that do not decode ({error}). Replace the "
            "image, or exclude its episode."
        ) from None


def decode_image(image_bytes: bytes, field: Field) -> Array:
    pixels, shape = _decode_pixels(image_bytes), field.image_shape
    if field.dtype == "float32":
        pixels = pixels.view(np.float32)
    elif pixels.ndim < len(shape):
        pixels = np.repeat(pixels[..., None], shape[-1] or 1, axis=-1)
    elif pixels.shape[2:] == (4,) and shape[-1] == 3:
        pixels = pixels[..., :3]
    is_shape_valid = pixels.ndim == len(shape) and all(
        expected_size in (None, size) for expected_size, size in zip(shape, pixels.shape, strict=True)
    )
    if not is_shape_valid or pixels.dtype != field.dtype:
        raise DataError(
            f"expected an image of {field.dtype} {shape}, found {pixels.dtype} {pixels.shape}. All images of a "
            "field must have its dtype and shape."
        )
    return pixels


def create_black_image(field: Field) -> bytes | FrameReference:
    frame_reader = _get_black_frame_reader(tuple(size or 1 for size in field.image_shape), field.dtype)
    return FrameReference(frame_reader, 0) if field.codec == LAZY_CODEC else encode_image(frame_reader.pixels[0], field)


@lru_cache(maxsize=16)
def _get_black_frame_reader(shape: tuple[int, ...], dtype: str) -> ArrayFrameReader:
    """Return a reader of one black frame of `shape` and `dtype`. It is cached, so padding steps share that frame."""
    return ArrayFrameReader(np.zeros((1, *shape), dtype))


def _group_by_reader(column: Iterable[Any]) -> Iterator[tuple[FrameReader | None, Iterator[Any]]]:
    return itertools.groupby(column, lambda frame: frame.frame_reader if isinstance(frame, FrameReference) else None)


def _resolve_encoded_images(column: Array) -> Iterator[bytes | FrameReference]:
    """Yield the elements of `column`, replacing each reference to a stored PNG or JPEG image with its bytes."""
    for frame_reader, reader_frames in _group_by_reader(column.flat):
        frames = list(reader_frames)
        yield from (
            frame_reader and frame_reader.read_encoded_images(np.array([frame.index for frame in frames]))
        ) or frames


def iter_pixels(column: Iterable[bytes | FrameReference], field: Field) -> Iterator[Array]:
    """Yield the pixels of each encoded image or frame reference in `column`."""
    for frame_reader, frames in _group_by_reader(column):
        if frame_reader is None:
            yield from (decode_image(image_bytes, field) for image_bytes in frames)
        else:
            yield from frame_reader.iter_frames(np.array([frame.index for frame in frames]))


def stack_images(pixels: Iterable[Array], row_count: int, field: Field) -> Array:
    """Return the `row_count` images in `pixels` as one array, or as an object array if their sizes vary."""
    if None in field.image_shape:
        return np.fromiter(pixels, object)
    column = np.empty((row_count, *(size or 0 for size in field.image_shape)), field.dtype)
    for row_index, image in enumerate(pixels):
        column[row_index] = image
    return column


def encode_column(images: Any, field: Field) -> Array:
    """Encode the sliceable array `images` in the codec of `field`, in slices, so it need not fit in memory."""
    if field.codec == LAZY_CODEC:
        return ArrayFrameReader(images).create_references(len(images))
    if images.dtype == object:
        image_field = field.replace(shape=field.image_shape)
        if field.is_ragged:
            return np.fromiter((encode_column(row, image_field) for row in images), object)
        return _map_elements(lambda pixels: encode_image(pixels, field), images)
    leading_shape = images.shape[: len(images.shape) - len(field.image_shape)]
    encoded_images = np.empty(leading_shape, object)
    rows_per_slice = max(1, _SLICE_BYTES // max(1, field.replace(codec=None).row_bytes))
    for start_row in range(0, len(images), rows_per_slice):
        pixel_slice, output_slice = (
            images[start_row : start_row + rows_per_slice],
            encoded_images[start_row : start_row + rows_per_slice],
        )
        for index in np.ndindex(output_slice.shape):
            output_slice[index] = encode_image(pixel_slice[index], field)
    return encoded_images


def encode_stream(
    images: Iterable[Array], field: Field, thread_count: int, transform: Callable[[Array], Array] = np.asarray
) -> Array:
    """Return a column of `field` with `transform` applied to each of `images`, encoded on `thread_count` threads.

    Only a few decoded images are in memory at a time.
    """
    images = iter(images)
    batches = ([first_image, *islice(images, _TASK_BYTES // first_image.nbytes)] for first_image in images)
    encoded_batches = map_in_threads(
        lambda batch: [encode_image(transform(pixels), field) for pixels in batch], batches, thread_count
    )
    return np.fromiter(itertools.chain.from_iterable(encoded_batches), object)


def decode_column(column: Array, field: Field) -> Array:
    """Return the pixels of `column`, whose `field` has a codec."""
    if column.size and isinstance(column.flat[0], np.ndarray):
        image_field = field.replace(shape=field.image_shape)
        return np.fromiter((decode_column(row, image_field) for row in column), object)
    pixels = stack_images(iter_pixels(column.flat, field), column.size, field)
    return pixels.reshape(column.shape + pixels.shape[1:])


def transcode_column(column: Array, stored_field: Field, requested_field: Field, thread_count: int = 1) -> Array:
    """Return `column` in the codec of `requested_field`, or as pixels if that has no codec.

    Images that already have the requested codec are not re-encoded.
    """
    first_image = column.flat[0] if column.size else None
    while isinstance(first_image, np.ndarray) and first_image.size:
        first_image = first_image.flat[0]
    if not isinstance(first_image, bytes | FrameReference):
        return encode_column(column, requested_field) if requested_field.codec else column
    if requested_field.codec == LAZY_CODEC or (
        requested_field.codec and requested_field.codec == stored_field.codec and isinstance(first_image, bytes)
    ):
        return column
    if not requested_field.codec or requested_field.is_ragged:
        has_requested_codec = (
            isinstance(first_image, bytes)
            and detect_codec(first_image) == requested_field.codec
            and requested_field.codec
        )
        return (
            column
            if has_requested_codec
            else transcode_column(decode_column(column, stored_field), stored_field, requested_field)
        )
    transcoded_images = np.fromiter(_resolve_encoded_images(column), object)
    needs_encoding = np.array(
        [
            isinstance(image, FrameReference) or detect_codec(image) != requested_field.codec
            for image in transcoded_images
        ]
    )
    transcoded_images[needs_encoding] = encode_stream(
        iter_pixels(transcoded_images[needs_encoding], stored_field), requested_field, thread_count
    )
    return transcoded_images.reshape(column.shape)


def _map_elements(function: Callable[[Any], Any], column: Array) -> Array:
    return np.fromiter(map(function, column.flat), object).reshape(column.shape)
