"""Encoding of entire columns in the wire format of `tf.train.Example`.

An Example consists of nested length-prefixed fields. Each column is converted once per batch, and a record is then a
list of slices of the converted columns, with a few header bytes between them.
"""

import math
import zlib
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.schema import TEXT, Array
from rlds_builders.rlds.features import BYTES_LIST, FLOAT_LIST, INT64_LIST, ExampleLayout, FeatureSlot
from rlds_builders.storage import varints
from rlds_builders.storage.text_encoding import encode_text

Payloads = Sequence[Any]  # The serialized content of one feature list, per episode.

_MIN_VIEW_BYTES = 2048


def encode_batch(batch: EpisodeBatch, layout: ExampleLayout) -> Iterator[tuple[list[Any], int]]:
    """Yield the record of each episode in `batch`, as a list of buffers to concatenate, and its total size."""
    buffers: list[Payloads] = []
    sizes = np.zeros(len(batch), np.int64)
    for slot in layout.slots:
        column = batch.steps[slot.path] if slot.in_steps else batch.episode[slot.path]
        row_counts = batch.lengths if slot.in_steps else np.ones(len(batch), np.int64)
        for key, kind, payloads in _encode_lists(slot, column, row_counts):
            lengths = list(map(len, payloads))
            headers_by_length = {length: _encode_entry_header(key, kind, length) for length in set(lengths)}
            headers = list(map(headers_by_length.__getitem__, lengths))
            sizes += lengths
            sizes += list(map(len, headers))
            buffers += headers, payloads
    for size, record in zip(sizes.tolist(), zip(*buffers, strict=True), strict=True):
        header = encode_field_prefix(1, size)
        yield [header, *record], len(header) + size


def join_buffers(buffers: Sequence[Any]) -> memoryview:
    return memoryview(buffers[0] if len(buffers) == 1 else b"".join(buffers))


@lru_cache(maxsize=1 << 14)
def encode_field_prefix(field_number: int, length: int) -> bytes:
    """Return the tag and the varint `length` that precede a nested message or a string in field `field_number`."""
    return bytes([field_number << 3 | 2]) + varints.encode_scalar(length)


def encode_feature_header(kind: int, length: int) -> bytes:
    """Return the bytes that precede `length` bytes of list values inside a `tf.train.Feature` of type `kind`."""
    packed_prefix = encode_field_prefix(1, length) if kind != BYTES_LIST and length else b""
    return encode_field_prefix(kind, len(packed_prefix) + length) + packed_prefix


@lru_cache(maxsize=1 << 14)
def _encode_entry_header(key: str, kind: int, length: int) -> bytes:
    key_bytes, feature_header = key.encode(), encode_feature_header(kind, length)
    entry_prefix = (
        encode_field_prefix(1, len(key_bytes))
        + key_bytes
        + encode_field_prefix(2, len(feature_header) + length)
        + feature_header
    )
    return encode_field_prefix(1, len(entry_prefix) + length) + entry_prefix


def _encode_lists(slot: FeatureSlot, column: Array, row_counts: Array) -> Iterator[tuple[str, int, Payloads]]:
    """Yield the key, the list type and the payloads of each list that stores `slot`. `row_counts` is per episode."""
    if slot.is_sequence:
        item_counts = np.fromiter(map(len, column), np.int64, len(column))
        if slot.in_steps and slot.depth < 2:  # More deeply nested lists have separate slots for their row lengths.
            yield slot.row_lengths_keys[0], INT64_LIST, _encode_integers(item_counts, row_counts)
        row_counts = np.diff(columns.compute_bounds(item_counts)[columns.compute_bounds(row_counts)])
        column = np.concatenate(list(column)) if len(column) else column
    if slot.stores_shapes:
        shapes = np.array([row.shape for row in column], np.int64).ravel()
        yield slot.shapes_key, INT64_LIST, _encode_integers(shapes, row_counts * len(slot.field.shape))
    yield slot.values_key, slot.list_kind, _encode_values(slot, column, row_counts)


def _encode_values(slot: FeatureSlot, column: Array, row_counts: Array) -> Payloads:
    field = slot.element
    if slot.encoding == "zlib":
        return _encode_strings([zlib.compress(row.tobytes()) for row in column], row_counts)
    if slot.encoding == "bytes":
        return (
            _encode_strings([row.tobytes() for row in column], row_counts)
            if field.is_ragged
            else _encode_raw_rows(column, row_counts)
        )
    if field.is_ragged:  # Only an episode field can be an unpacked list of variable length.
        value_counts = np.array([row.size for row in column])
        flat_values = np.concatenate([row.ravel() for row in column])
    else:
        value_counts, flat_values = row_counts * math.prod(field.resolve_shape(0)), column.ravel()
    if slot.list_kind == FLOAT_LIST:
        return _slice_payloads(
            flat_values.astype("<f4", copy=False).view(np.uint8), columns.compute_bounds(value_counts) * 4
        )
    if slot.list_kind == INT64_LIST:
        return _encode_integers(flat_values, value_counts)
    if field.dtype == TEXT:
        return _encode_strings(list(map(encode_text, flat_values)), value_counts)
    return _encode_strings(flat_values.tolist(), value_counts)


def _encode_integers(flat_values: Array, value_counts: Array) -> Payloads:
    varint_bytes, varint_widths = varints.encode_array(flat_values)
    bounds = columns.compute_bounds(value_counts)
    return _slice_payloads(
        varint_bytes, bounds if varint_widths is None else columns.compute_bounds(varint_widths)[bounds]
    )


def _encode_raw_rows(column: Array, row_counts: Array) -> Payloads:
    """Encode the fixed-size rows of `column` as bytes lists, using a table in which each row has the same prefix."""
    row_bytes = math.prod(column.shape[1:]) * column.itemsize
    header = encode_field_prefix(1, row_bytes)
    table = np.empty(len(column), [("header", f"V{len(header)}"), ("row", f"V{row_bytes}")])
    table["header"] = np.void(header)
    if row_bytes:
        table["row"] = np.ascontiguousarray(column).reshape(-1).view(f"V{row_bytes}")
    return _slice_payloads(table.view(np.uint8), columns.compute_bounds(row_counts) * table.itemsize)


def _encode_strings(items: list[bytes], item_counts: Array) -> Payloads:
    lengths = list(map(len, items))
    headers_by_length = {length: encode_field_prefix(1, length) for length in set(lengths)}
    buffers = [b""] * (2 * len(items))
    buffers[::2], buffers[1::2] = map(headers_by_length.__getitem__, lengths), items
    return [
        b"".join(buffers[start:stop]) for start, stop in pairwise((2 * columns.compute_bounds(item_counts)).tolist())
    ]


def _slice_payloads(list_bytes: Array, bounds: Array) -> Payloads:
    # A memoryview avoids a copy, but is slower to create than a short bytes object.
    view = list_bytes.data if len(list_bytes) > _MIN_VIEW_BYTES * len(bounds) else list_bytes.tobytes()
    return [view[start:stop] for start, stop in pairwise(bounds.tolist())]
