"""Conversion between columns and Arrow string arrays: text, bytes, or JSON for values that have no Arrow type."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from rlds_builders.episodes import columns
from rlds_builders.episodes.schema import BYTES, TEXT, Array, Field
from rlds_builders.storage import typed_json
from rlds_builders.storage.text_encoding import decode_text_lossy, encode_text_lossy


def is_text(field: Field) -> bool:
    return field == Field(TEXT, keys=field.keys)


def sanitize_texts(texts: Array) -> Array:
    """Return `texts` as strings that are valid UTF-8, with invalid characters replaced."""
    byte_strings = (text if isinstance(text, bytes) else encode_text_lossy(text) for text in texts)
    return columns.to_object_array(map(decode_text_lossy, byte_strings))


def to_strings(field: Field, column: Array) -> Any:
    """Return `column` as an Arrow string or binary array.

    Rows that are not scalar text or bytes are encoded as JSON.
    """
    if is_text(field):
        return pa.array(sanitize_texts(column), pa.string())
    if field == Field(BYTES):
        return pa.array(column, pa.binary())
    return pa.array(map(typed_json.dumps, column), pa.string())


def from_strings(field: Field, cells: Any) -> Array:
    """Decode `cells`, an Arrow array from `to_strings`, into a column of `field`."""
    if is_text(field) or field == Field(BYTES):
        return columns.to_object_array(cells.to_pylist())
    rows = list(map(typed_json.loads, cells.to_pylist()))
    if field.is_ragged or not field.row_shape:
        return columns.to_object_array(rows)
    return np.stack(rows) if len(rows) * math.prod(field.resolve_shape(0)) else columns.create_zeros(field, len(rows))
