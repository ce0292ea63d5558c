"""Containers for tables: Parquet, Arrow IPC, CSV, JSON lines and data frames."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial, reduce
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rlds_builders.converters.arrays import text_columns
from rlds_builders.converters.arrays.containers import ArrayContainer, is_parquet
from rlds_builders.converters.arrays.imitation_table import ImitationArrays, has_final_observations, is_imitation_schema
from rlds_builders.converters.arrays.role_mapping import ArrayMapping
from rlds_builders.converters.parquet_files import open_parquet, read_footer, translate_arrow_errors
from rlds_builders.episodes import arrow, columns, value_conversion
from rlds_builders.episodes.schema import Array, Field
from rlds_builders.errors import DataError, add_error_context
from rlds_builders.formats import key_aliases
from rlds_builders.option_syntax import format_options
from rlds_builders.storage.compressed_text import get_content_suffix
from rlds_builders.storage.paths import is_local
from rlds_builders.storage.row_groups import RowGroupCache, concatenate_slices

_SEGMENT_BYTES, _MAX_SEGMENT_ROWS = 2 << 20, 1 << 14


class TableArrays:
    """A container that reads a table one segment of rows at a time. Structs and dotted names become groups."""

    pickled_keys: Sequence[str] = ()

    def __init__(
        self,
        schema: Any,
        row_counts: list[int],
        read_segment: Callable[[int, str], Any],
        is_included: Callable[[str], bool],
        keys_with_nulls: Collection[str] = (),
    ) -> None:
        """Create the container for segments with `row_counts` rows.

        `read_segment(index, name)` returns the column `name` of one segment.
        Integer columns in `keys_with_nulls` become float64, so that a null can be NaN.
        """
        self._read_segment, self._row_offsets = read_segment, list(accumulate(row_counts, initial=0))
        if len(set(schema.names)) < len(schema.names):
            raise DataError(
                f"the columns are {', '.join(schema.names)}; expected unique names. Rename the duplicate columns."
            )
        column_paths = {key: column_path for field in schema for key, column_path in _iter_leaf_columns(field, ())}
        for key in [key for key in column_paths if any(other_key.startswith(f"{key}/") for other_key in column_paths)]:
            # `key` cannot be both an array and a group, so the column names that start with `key` keep their dot.
            column_paths = {
                other_key.replace(f"{key}/", f"{key}.", 1): column_path
                for other_key, column_path in column_paths.items()
            }
        self.ignored_keys = [key for key in column_paths if not is_included(key)]
        self._column_paths = {key: column_path for key, column_path in column_paths.items() if is_included(key)}
        self._caches = {key: RowGroupCache(self._row_offsets[:-1]) for key in self._column_paths}
        self._fields: dict[str, Field] = {}
        for key in self._column_paths if row_counts else ():
            self._fields[key] = value_conversion.infer_field(self.read_rows(key, 0, row_counts[0]))
            if key in keys_with_nulls and self._fields[key].dtype.startswith(("int", "uint")):
                self._fields[key], self._caches[key] = (
                    self._fields[key].replace(dtype="float64"),
                    RowGroupCache(self._row_offsets[:-1]),
                )
        self.types = {
            key: ((self._row_offsets[-1], *_get_row_shape(field)), _get_row_dtype(field))
            for key, field in self._fields.items()
        }

    def read_rows(self, key: str, start: int, stop: int) -> Array:
        segments = self._caches[key].read_slices(start, stop, lambda index: self._load_segment(key, index))
        return concatenate_slices(segments) if segments else columns.create_zeros(self._fields[key], 0)

    def _load_segment(self, key: str, index: int) -> Array:
        """Return segment `index` of the column `key` as an array, cast to `_fields[key]` if that field is known."""
        name, *members = self._column_paths[key]
        try:
            cells = (
                pc.struct_field(self._read_segment(index, name), members)
                if members
                else self._read_segment(index, name)
            )
            column = arrow.to_column(_to_numpy_compatible(cells.combine_chunks(), is_numeric=_has_role_name(key)))
            if field := self._fields.get(key):
                columns.validate_column(column := value_conversion.cast_column(column, field), field, len(column))
        except DataError as error:
            raise DataError(f"{key}: {error} To omit it, pass {format_options({'ignore': key})}.") from None
        return column

    def read_value(self, key: str) -> Array:
        return self.read_rows(key, 0, self._row_offsets[-1])

    def read_attributes(self) -> dict[str, dict[str, Any]]:
        return {}


def _has_role_name(key: str) -> bool:
    """Return whether `key` is named after a role, as `reward`, `next_obs/arm` and `action_0` are."""
    return bool(key_aliases.get_key_role(key) or key_aliases.get_key_role(key.rpartition("_")[0]))


def _get_row_shape(field: Field) -> tuple[int, ...]:
    return () if field.is_ragged else field.resolve_shape(0)


def _get_row_dtype(field: Field) -> np.dtype[Any]:
    return np.dtype(object) if field.is_ragged else field.row_dtype


def _iter_leaf_columns(field: Any, parent_path: tuple[str, ...]) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield the key and column path of each non-struct column in the Arrow `field`, which is under `parent_path`."""
    column_path = (*parent_path, field.name)
    key = "/".join(column_path).replace(".", "/")
    if not pa.types.is_struct(field.type):
        yield key, column_path
    elif {member.name for member in field.type} == {"bytes", "path"}:  # Hugging Face's struct for an image.
        yield key, (*column_path, "bytes")
    else:
        yield from (leaf for member in field.type for leaf in _iter_leaf_columns(member, column_path))


def _to_numpy_compatible(cells: Any, is_numeric: bool = False) -> Any:
    """Return `cells` without nulls, in a type that NumPy supports. Nulls become NaN, false or the empty string.

    A decimal becomes a float if `is_numeric`, and otherwise text, which preserves all digits.
    """
    data_type = cells.type
    if pa.types.is_dictionary(data_type):
        return _to_numpy_compatible(cells.dictionary_decode())
    if pa.types.is_decimal(data_type) and is_numeric:
        # Arrow's direct cast from decimal to float64 is not correctly rounded.
        return _to_numpy_compatible(cells.cast(pa.string()).cast(pa.float64()))
    if _is_list(data_type):
        cells = _fill_elements(cells)
    if pa.types.is_temporal(data_type) or pa.types.is_decimal(data_type):
        return _to_numpy_compatible(cells.cast(pa.string()))
    if not cells.null_count:
        return cells
    if pa.types.is_integer(data_type) or pa.types.is_null(data_type):
        return _to_numpy_compatible(cells.cast(pa.float64()))
    if pa.types.is_floating(data_type) or pa.types.is_boolean(data_type):
        return cells.fill_null(False if pa.types.is_boolean(data_type) else np.nan)
    if not data_type.num_fields:
        return cells.fill_null("")
    sample = arrow.to_column(cells.drop_null()[:1])
    if sample.dtype.kind not in "iuf" or not len(sample):
        return cells
    if sample.dtype.kind != "f":
        float_type = reduce(lambda element_type, _: pa.large_list(element_type), sample.shape[1:], pa.float64())
        cells, sample = cells.cast(float_type), sample.astype(np.float64)
    return pc.if_else(cells.is_valid(), cells, pa.scalar(np.full_like(sample[0], np.nan).tolist(), cells.type))


def _fill_elements(cells: Any) -> Any:
    """Return the list array `cells` with null elements filled, and decimals converted to floats."""
    elements = cells.flatten()
    if (
        pa.types.is_struct(elements.type)
        or (filled_elements := _to_numpy_compatible(elements, is_numeric=True)) is elements
    ):
        return cells
    offsets = np.append(0, np.cumsum(pc.list_value_length(cells).fill_null(0).to_numpy(), dtype=np.int64))
    return pa.LargeListArray.from_arrays(offsets, filled_elements, mask=cells.is_null())


def _is_list(data_type: Any) -> bool:
    return pa.types.is_list(data_type) or pa.types.is_large_list(data_type) or pa.types.is_fixed_size_list(data_type)


def open_arrow_table(table: Any, is_included: Callable[[str], bool]) -> TableArrays:
    return TableArrays(table.schema, [len(table)] if len(table) else [], lambda _, name: table[name], is_included)


def _open_in_slices(table: Any, is_included: Callable[[str], bool]) -> TableArrays:
    """Return a container that converts `table` in slices of about `_SEGMENT_BYTES`.

    The first slice determines each type.
    """
    rows_per_slice = max(1, _SEGMENT_BYTES * len(table) // max(1, table.nbytes))
    slices = [table.slice(start, rows_per_slice) for start in range(0, len(table), rows_per_slice)]
    return TableArrays(table.schema, list(map(len, slices)), lambda index, name: slices[index][name], is_included)


def open_table(paths: Sequence[Path], is_included: Callable[[str], bool], mapping: ArrayMapping) -> ArrayContainer:
    """Return the concatenated rows of the table files `paths`.

    Parquet is read in segments of about `_SEGMENT_BYTES`.
    """
    if has_parquet := paths[0].suffix.lower() in (".parquet", ".pq") or is_parquet(paths[0]):
        reader = _ParquetSegmentReader(paths)
        if not is_imitation_schema(reader.schema):
            with add_error_context(paths[0]):
                return TableArrays(
                    reader.schema, reader.row_counts, reader.read_segment, is_included, reader.keys_with_nulls
                )
    tables = []
    for path in paths:
        with translate_arrow_errors(path):
            tables.append(_read_parquet(path) if has_parquet else _read_table(path, mapping))
    try:
        table = pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise DataError(
            f"{paths[0].parent}: column types differ between files ({error}); expected the same types in each "
            "file. Cast the columns to one type, or convert the files separately."
        ) from None
    with translate_arrow_errors(paths[0]), add_error_context(paths[0]):
        if is_imitation_schema(table.schema) and has_final_observations(table):
            return ImitationArrays(table, partial(_open_in_slices, is_included=is_included))
        return open_arrow_table(table, is_included)


def _read_parquet(path: Path) -> Any:
    with open_parquet(path) as file:
        return file.read(use_threads=False)


class _ParquetSegmentReader:
    """Reads Parquet row groups in segments. Each column is read sequentially, continuing from its last segment."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.row_counts: list[int] = []
        # Each segment's file, row group, rows per segment, and index within the row group.
        self._segments: list[tuple[Path, int, int, int]] = []
        self.keys_with_nulls: set[str] = set()
        self._footers = {path: read_footer(path) for path in paths}
        self._readers: dict[str, tuple[tuple[Path, int], Iterator[tuple[int, Any]], int]] = {}
        self.schema = self._footers[paths[0]].schema.to_arrow_schema()
        for path, footer in self._footers.items():
            if set(names := footer.schema.to_arrow_schema().names) != set(self.schema.names):
                raise DataError(
                    f"{path}: the columns are {', '.join(names)}; expected {', '.join(self.schema.names)}, as "
                    f"in {paths[0].name}. Write the same columns to every file, or convert the files "
                    "separately."
                )
            for group_index, group in enumerate(map(footer.row_group, range(footer.num_row_groups))):
                column_chunks = (chunk for chunk in map(group.column, range(group.num_columns)) if chunk.is_stats_set)
                self.keys_with_nulls |= {
                    chunk.path_in_schema.replace(".", "/") for chunk in column_chunks if chunk.statistics.null_count
                }
                rows_per_segment = int(
                    np.clip(_SEGMENT_BYTES * group.num_rows // max(1, group.total_byte_size), 1, _MAX_SEGMENT_ROWS)
                )
                for segment_index, start in enumerate(range(0, group.num_rows, rows_per_segment)):
                    self.row_counts.append(min(rows_per_segment, group.num_rows - start))
                    self._segments.append((path, group_index, rows_per_segment, segment_index))

    def read_segment(self, index: int, name: str) -> Any:
        """Return the column `name` of the segment at `index`."""
        path, group_index, rows_per_segment, segment_index = self._segments[index]
        open_group, batches, next_index = self._readers.pop(name, (None, iter(()), 0))
        with translate_arrow_errors(path):
            if open_group != (path, group_index) or segment_index < next_index:
                batches = enumerate(self._iter_batches(path, group_index, rows_per_segment, name))
            batch = next(record_batch for batch_index, record_batch in batches if batch_index == segment_index)
        self._readers[name] = (path, group_index), batches, segment_index + 1
        return pa.Table.from_batches([batch])[name]

    def _iter_batches(self, path: Path, group_index: int, rows_per_segment: int, name: str) -> Iterator[Any]:
        input_stream = pa.OSFile(str(path)) if is_local(path) else path.open("rb")
        file = pq.ParquetFile(input_stream, metadata=self._footers[path], buffer_size=1 << 20, pre_buffer=False)
        # `use_threads` is false, because a forked worker does not inherit Arrow's threads.
        return iter(file.iter_batches(rows_per_segment, [group_index], [name], use_threads=False))


def _read_table(path: Path, mapping: ArrayMapping) -> Any:
    """Read the CSV, JSON lines or Arrow IPC file at `path` as an Arrow table."""
    if (suffix := get_content_suffix(path)) in (".csv", ".tsv"):
        return text_columns.read_csv_table(path, mapping)
    if suffix not in (".arrow", ".feather", ".ipc"):
        return text_columns.read_json_table(path, mapping)
    stream = pa.memory_map(str(path)) if is_local(path) else pa.BufferReader(path.read_bytes())
    open_ipc = pa.ipc.open_file if stream.read_at(6, 0) == b"ARROW1" else pa.ipc.open_stream
    table = open_ipc(stream, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()
    table.validate(full=True)
    return table
