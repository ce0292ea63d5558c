"""Collation of gathered rows into dense arrays: decodes images and pads values of varying shape."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from rlds_builders.episodes import columns
from rlds_builders.episodes.schema import Array, Field
from rlds_builders.loading.image_decoding import BatchImageDecoder, ImageSize, get_resized_field

SampleColumns = dict[str, Array]
# A function that blocks until the images are decoded, and returns the columns.
PendingColumns = Callable[[], SampleColumns]


@dataclass(frozen=True)
class SampleEntry:
    """One entry of a sample: an array of `field` values with the leading axes `leading_shape`, such as a time axis."""

    field: Field
    leading_shape: tuple[int, ...] = ()
    image_size: ImageSize | None = None

    @property
    def decoded_field(self) -> Field:
        """`field` after decoding, and after resizing to `image_size`."""
        return get_resized_field(self.field, self.image_size).replace(codec=None)


def get_collated_fields(outputs: Mapping[str, SampleEntry]) -> dict[str, Field]:
    """Return the fields of a collated sample with the entries `outputs`, plus `shapes/PATH` for each ragged entry."""
    fields = {}
    for path, output in outputs.items():
        decoded_field = output.decoded_field
        fields[path] = Field(decoded_field.dtype, output.leading_shape + decoded_field.shape, keys=decoded_field.keys)
        if decoded_field.is_ragged:
            fields[f"shapes/{path}"] = Field("int64", (*output.leading_shape, len(decoded_field.shape)))
    return fields


def start_collation(
    gathered_columns: SampleColumns, outputs: Mapping[str, SampleEntry], source_path: object
) -> PendingColumns:
    """Start decoding the images in `gathered_columns`, and return a function that waits for the collated columns.

    `source_path` is the prefix of decoding errors.
    """
    decoder = BatchImageDecoder()
    pending_images = {
        path: _schedule_images(gathered_columns[path], path, output, decoder)
        for path, output in outputs.items()
        if output.field.codec
    }
    wait_functions = decoder.start_decode_tasks(source_path)

    def wait_for_columns() -> SampleColumns:
        for wait_for_task in wait_functions:
            wait_for_task()
        collated_columns = gathered_columns | {path: get_pixels() for path, get_pixels in pending_images.items()}
        for path, output in outputs.items():
            if None in output.field.shape and (decoded_field := output.decoded_field).is_ragged:
                values, leading_shape = collated_columns[path].ravel(), collated_columns[path].shape
                padded_values = stack_with_padding(list(values), decoded_field)
                collated_columns[path] = padded_values.reshape(leading_shape + padded_values.shape[1:])
                collated_columns[f"shapes/{path}"] = np.array([value.shape for value in values], np.int64).reshape(
                    *leading_shape, -1
                )
        return collated_columns

    return wait_for_columns


def _schedule_images(column: Array, path: str, output: SampleEntry, decoder: BatchImageDecoder) -> Callable[[], Array]:
    """Add the images in `column` to `decoder`, and return a function that returns the decoded pixels.

    If `output.decoded_field` is ragged, the pixels are an object array with one array per value.
    """
    field, decoded_field = output.field, output.decoded_field
    if not decoded_field.is_ragged or len(decoded_field.shape) <= 3:
        pixels = decoder.add_images(column.ravel(), path, field, output.image_size)
        return partial(pixels.reshape, column.shape + pixels.shape[1:])
    leading_shape = column.shape[: 1 + len(output.leading_shape)]
    sequences = list(column.reshape(-1, *column.shape[len(leading_shape) :]))
    pixels = decoder.add_images(np.concatenate(sequences), path, field, output.image_size)
    sequence_pixels = np.split(pixels, np.cumsum([len(sequence) for sequence in sequences])[:-1])
    image_field = decoded_field.replace(shape=decoded_field.image_shape)
    return lambda: columns.to_object_array(
        stack_with_padding(list(frames), image_field) for frames in sequence_pixels
    ).reshape(leading_shape)


def stack_with_padding(values: Sequence[Array], field: Field) -> Array:
    """Stack `values` of `field`, padding each with zeros to the largest shape among them."""
    padded_column = allocate_padded_column([value.shape for value in values], field, len(values))
    for row, value in zip(padded_column, values, strict=True):
        row[tuple(map(slice, value.shape))] = value
    return padded_column


def allocate_padded_column(shapes: Sequence[tuple[int, ...]], field: Field, row_count: int) -> Array:
    """Return a zero column of `field` with `row_count` rows, each large enough for any of `shapes`."""
    max_shape = np.array([field.resolve_shape(0), *shapes]).max(axis=0)
    return columns.create_zeros(field.replace(shape=tuple(max_shape.tolist())), row_count)
