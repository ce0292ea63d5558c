"""Decoding of `tf.train.Example` records into an `EpisodeBatch`."""

import io
import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlds_builders.episodes import images
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.columns import to_object_array
from rlds_builders.episodes.schema import TEXT, Array, Field, Schema
from rlds_builders.errors import DataError, add_error_context
from rlds_builders.option_syntax import format_options
from rlds_builders.rlds.example_parser import ExampleParser
from rlds_builders.rlds.features import FLOAT_LIST, INT64_LIST, ExampleLayout, FeatureSlot
from rlds_builders.rlds.tfrecord import MAX_RECORD_BYTES
from rlds_builders.storage.text_encoding import decode_text


def decode_batch(records: Sequence[Any], layout: ExampleLayout, requested_schema: Schema) -> EpisodeBatch:
    """Decode the fields of `requested_schema` from `records`, which are stored in `layout`."""
    examples = ExampleParser(records, {slot.values_key for slot in layout.slots if slot.is_optional})
    with add_error_context(f"field {layout.step_count_slot.key}"):
        batch = EpisodeBatch(_decode_column(examples, layout.step_count_slot)[1], {}, {})
    for slot in layout.slots:
        if slot.path not in (requested_schema.steps if slot.in_steps else requested_schema.episode):
            continue
        with add_error_context(f"field {slot.key}"):
            column, row_counts = _decode_column(examples, slot)
            expected_counts = batch.lengths if slot.in_steps else np.ones_like(row_counts)
            if (is_mismatched := row_counts != expected_counts).any():
                raise DataError(
                    f"expected {expected_counts[is_mismatched][0]} rows, found {row_counts[is_mismatched][0]} "
                    "rows. A step field must have one row per step, and an episode field one row per record. "
                    f"Exclude the field with {format_options({'ignore': 'NAME'})}."
                )
        (batch.steps if slot.in_steps else batch.episode)[slot.path] = column
    return batch


def _decode_column(examples: ExampleParser, slot: FeatureSlot) -> tuple[Array, Array]:
    """Return the column of `slot`, and its row count in each record."""
    try:
        column, row_counts = _decode_elements(examples, slot)
        if not slot.is_sequence:
            return (
                _fill_missing_values(column, row_counts, slot.field)
                if slot.is_optional and not slot.in_steps
                else (column, row_counts)
            )
        item_counts, row_counts = (
            _read_item_counts(examples, slot) if slot.in_steps else (row_counts, np.ones_like(row_counts))
        )
        if item_counts.sum() != len(column):
            raise DataError(
                f"expected {item_counts.sum()} sequence items, the sum of the stored row lengths, found "
                f"{len(column)} items. Exclude the field with {format_options({'ignore': 'NAME'})}."
            )
        if slot.field.is_ragged:
            return _split_values_by_counts(column, item_counts), row_counts
        return column.reshape(len(item_counts), *slot.field.resolve_shape(0)), row_counts
    except (ValueError, zlib.error) as error:
        raise DataError(
            f"the stored values cannot be decoded as {slot.field}, which features.json declares ({error}). Exclude "
            f"the field with {format_options({'ignore': 'NAME'})}."
        ) from None


def _read_item_counts(examples: ExampleParser, slot: FeatureSlot) -> tuple[Array, Array]:
    """Return the item count of the sequence `slot` in each step, and the step count of each record."""
    (item_counts, row_counts), *nested_levels = map(examples.read_integers, slot.row_lengths_keys)
    for lengths, _ in nested_levels:
        if item_counts.sum() != len(lengths):
            raise DataError(
                f"expected {item_counts.sum()} row lengths, one per item of the enclosing sequence, found "
                f"{len(lengths)} row lengths. Exclude the field with {format_options({'ignore': 'NAME'})}."
            )
        item_counts = np.array(
            [step_lengths.sum() for step_lengths in _split_values_by_counts(lengths, item_counts)], np.int64
        )
    return item_counts, row_counts


def _fill_missing_values(column: Array, row_counts: Array, field: Field) -> tuple[Array, Array]:
    """Fill the missing rows of an optional `field` as TFDS does: with the dtype's minimum, or an empty string."""
    if row_counts.all():
        return column, row_counts
    dtype_kind = field.row_dtype.kind
    fill_value = (
        np.finfo(field.dtype).min if dtype_kind == "f" else np.iinfo(field.dtype).min if dtype_kind == "i" else 0
    )
    filled_column = np.full((len(row_counts), *column.shape[1:]), fill_value, column.dtype)
    if field.is_string:
        filled_column.fill(b"")
    filled_column[row_counts > 0] = column
    return filled_column, np.ones_like(row_counts)


def _convert_bmp_to_png(bitmap: bytes, field: Field) -> bytes:
    """Return `bitmap` as PNG. TFDS accepts BMP in any image feature, but this package requires PNG or JPEG."""
    from PIL import Image

    try:
        with Image.open(io.BytesIO(bitmap), formats=["BMP"]) as image:
            pixels = np.asarray(image.convert({1: "L", 4: "RGBA"}.get(field.shape[-1] or 3, "RGB")))
    except (OSError, Image.DecompressionBombError) as error:
        raise DataError(
            f"the BMP image of {len(bitmap):,} bytes cannot be decoded ({error}). Exclude the field with "
            f"{format_options({'ignore': 'NAME'})}."
        ) from None
    return images.encode_image(np.atleast_3d(pixels), field.replace(codec="png"))


def _decode_elements(examples: ExampleParser, slot: FeatureSlot) -> tuple[Array, Array]:
    field = slot.element
    if slot.encoding != "none":
        return _decode_packed_tensors(examples, slot, field)
    if slot.list_kind == FLOAT_LIST:
        flat_values, value_counts = examples.read_floats(slot.values_key)
    elif slot.list_kind == INT64_LIST:
        flat_values, value_counts = examples.read_integers(slot.values_key)
    else:
        flat_values, value_counts = examples.read_strings(slot.values_key)
        if field.dtype == TEXT:
            flat_values = to_object_array(map(decode_text, flat_values))
        elif field.codec:
            flat_values = to_object_array(
                _convert_bmp_to_png(image, field) if image.startswith(b"BM") else image for image in flat_values
            )
    flat_values = flat_values.astype(field.row_dtype, copy=False)
    if field.is_ragged:  # Only an episode field can be an unpacked list of variable length.
        rows = (row.reshape(field.resolve_shape(-1)) for row in _split_values_by_counts(flat_values, value_counts))
        return to_object_array(rows), np.ones_like(value_counts)
    values_per_row = math.prod(field.resolve_shape(0))
    row_counts, remainders = (
        np.divmod(value_counts, values_per_row) if values_per_row else (np.ones_like(value_counts), value_counts)
    )
    if remainders.any():
        raise DataError(
            f"expected a multiple of {values_per_row} values, the row size of {field}, found "
            f"{value_counts[remainders != 0][0]} values. Exclude the field with "
            f"{format_options({'ignore': 'NAME'})}."
        )
    return flat_values.reshape(row_counts.sum(), *field.resolve_shape(0)), row_counts


def _decode_packed_tensors(examples: ExampleParser, slot: FeatureSlot, field: Field) -> tuple[Array, Array]:
    if slot.encoding == "bytes" and not field.is_ragged:
        byte_rows, row_counts = examples.read_fixed_size_strings(slot.values_key, field.row_bytes)
        return byte_rows.ravel().view(field.dtype).reshape(len(byte_rows), *field.resolve_shape(0)), row_counts
    items, row_counts = examples.read_strings(slot.values_key)
    if slot.encoding == "zlib":
        max_bytes = MAX_RECORD_BYTES if field.is_ragged else field.row_bytes + 1
        items = to_object_array(zlib.decompressobj().decompress(item, max_bytes) for item in items)
    if not field.is_ragged:
        flat_values = np.frombuffer(bytearray().join(items), field.dtype)
        return flat_values.reshape(len(items), *field.resolve_shape(0)), row_counts
    shapes: Any = [field.resolve_shape(-1)] * len(items)
    if slot.stores_shapes:
        shapes = examples.read_integers(slot.shapes_key)[0].reshape(len(items), len(field.shape)).tolist()
    item_shape_pairs = zip(items, shapes, strict=True)
    rows = (np.frombuffer(bytearray(item), field.dtype).reshape(shape) for item, shape in item_shape_pairs)
    return to_object_array(rows), row_counts


def _split_values_by_counts(flat_values: Array, value_counts: Array) -> Array:
    return to_object_array(np.split(flat_values, np.cumsum(value_counts, dtype=np.int64))[:-1])
