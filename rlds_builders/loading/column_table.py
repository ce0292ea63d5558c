"""An in-memory table whose layout is optimized for gathering random rows."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from rlds_builders.episodes import columns
from rlds_builders.episodes.schema import LAZY_CODEC, Array, Field
from rlds_builders.loading.buffer_pool import BufferPool
from rlds_builders.loading.frame_column import FrameColumn

ZERO_ROW = -1  # The index of a table's last row, which is all zeros and is gathered for nonexistent steps.

_MAX_PACKED_FIELD_BYTES = 256
_TILE_BYTES = 1 << 20  # Packed rows are unpacked in tiles of this size, so that a tile fits in the CPU cache.


class ColumnTable:
    """A table that packs narrow columns into one struct per row, so that a random row causes only one cache miss."""

    def __init__(self, fields: Mapping[str, Field], row_count: int, buffer_pool: BufferPool) -> None:
        self._fields, self._buffer_pool = fields, buffer_pool
        self._packed_field_bytes = {
            path: field.row_bytes
            for path, field in fields.items()
            if field.is_dense and 0 < field.row_bytes <= _MAX_PACKED_FIELD_BYTES
        }
        # Use void dtypes in `_packed_dtype`, which NumPy copies several times faster than small subarrays.
        self._packed_dtype = np.dtype([(path, f"V{size}") for path, size in self._packed_field_bytes.items()])
        self._packed_rows = np.empty((row_count + 1, self._packed_dtype.itemsize), np.uint8)
        self._unpacked_columns: dict[str, Any] = {}
        for path, field in fields.items():
            zero_row = columns.create_zeros(field, 1)
            if field.codec == LAZY_CODEC:
                self._unpacked_columns[path] = FrameColumn(row_count + 1)
            elif path not in self._packed_field_bytes:
                self._unpacked_columns[path] = np.empty((row_count + 1, *zero_row.shape[1:]), zero_row.dtype)
            self.write_column(path, row_count, zero_row)

    def __contains__(self, path: str) -> bool:
        return path in self._fields

    def __getitem__(self, path: str) -> Array:
        """Return the entire column at `path`. The caller must not modify it."""
        if path in self._unpacked_columns:
            return self._unpacked_columns[path]
        return self._to_field_dtype(path, self._packed_rows.view(self._packed_dtype)[path])

    def write_column(self, path: str, start_row: int, column: Array) -> None:
        if path in self._unpacked_columns:
            self._unpacked_columns[path][start_row : start_row + len(column)] = column
        else:
            values = np.ascontiguousarray(column, self._fields[path].dtype).reshape(-1).view(self._packed_dtype[path])
            self._packed_rows.view(self._packed_dtype)[path][start_row : start_row + len(column), 0] = values

    def copy_rows_from(self, source_table: "ColumnTable") -> None:
        """Copy the rows of `source_table`, which has the same fields, to the start of this table."""
        for path in self._fields:
            self.write_column(path, 0, source_table[path][:ZERO_ROW])

    def gather_rows(self, rows: Array, paths: Collection[str]) -> dict[str, Array]:
        gathered_columns = {
            path: self._unpacked_columns[path].take(rows, axis=0) for path in paths if path in self._unpacked_columns
        }
        if packed_paths := [path for path in paths if path in self._packed_field_bytes]:
            raw_columns = self._gather_packed_columns(rows.reshape(-1), packed_paths)
            gathered_columns |= {
                path: self._to_field_dtype(path, column.reshape(*rows.shape, 1)) for path, column in raw_columns.items()
            }
        return gathered_columns

    def _gather_packed_columns(self, rows: Array, paths: list[str]) -> dict[str, Array]:
        raw_columns = {path: self._buffer_pool.allocate_array(len(rows), self._packed_dtype[path]) for path in paths}
        tile_buffer = self._buffer_pool.allocate_array(
            max(1, min(len(rows), _TILE_BYTES // self._packed_dtype.itemsize)), self._packed_dtype
        )
        for tile_offset in range(0, len(rows), len(tile_buffer)):
            tile_rows = rows[tile_offset : tile_offset + len(tile_buffer)]
            packed_rows = tile_buffer[: len(tile_rows)]
            # mode="wrap" avoids the temporary array that `ndarray.take` fills in its default mode.
            self._packed_rows.take(tile_rows, axis=0, out=packed_rows[:, None].view(np.uint8), mode="wrap")
            for path, column in raw_columns.items():
                column[tile_offset : tile_offset + len(tile_rows)] = packed_rows[path]
        return raw_columns

    def _to_field_dtype(self, path: str, raw_column: Array) -> Array:
        field = self._fields[path]
        return raw_column.view(field.dtype).reshape(raw_column.shape[:-1] + field.resolve_shape(0))
