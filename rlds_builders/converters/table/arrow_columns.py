"""Conversion between columns and Arrow arrays, with types that data frame libraries display well."""

from typing import Any

import numpy as np
import pyarrow as pa

from rlds_builders.converters import arrow_cells
from rlds_builders.episodes import arrow, columns
from rlds_builders.episodes.schema import TEXT, Array, Field


def _uses_list_type(field: Field) -> bool:
    """Return whether `field` is stored as Arrow lists, not JSON. Parquet lists would lose an empty array's shape."""
    return 0 not in field.row_shape and None not in field.row_shape[1:]


def to_cells(field: Field, column: Array, nullable: bool = False) -> Any:
    """Return `column` as an Arrow array, with one list level per dimension.

    Lists have a fixed size unless the field is ragged or `nullable`, because Parquet has no null fixed-size list.
    """
    if not _uses_list_type(field):
        return arrow_cells.to_strings(field, column)
    rows = np.concatenate(list(column)) if field.is_ragged else column
    if field.dtype == TEXT:
        rows = arrow_cells.sanitize_texts(rows.ravel()).reshape(rows.shape)
    leaf_type = None if rows.dtype != object else pa.string() if field.dtype == TEXT else pa.binary()
    cells = arrow.from_numpy(rows, leaf_type, is_fixed_size=not nullable)
    if field.is_ragged:
        return arrow.create_variable_lists(cells, np.cumsum([0, *map(len, column)]), pa.list_(cells.type))
    return cells


def from_cells(field: Field, cells: Any) -> Array:
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if not _uses_list_type(field):
        return arrow_cells.from_strings(field, cells)
    rows = arrow.to_flat_numpy(cells).reshape(-1, *field.resolve_shape(0)[field.is_ragged :])
    if field.is_ragged:
        return columns.to_object_array(np.split(rows, np.cumsum(arrow.to_numpy(cells.value_lengths())))[:-1])
    return rows
