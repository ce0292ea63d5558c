"""Minari's Arrow and Parquet containers: one directory per episode, with a table and a JSON file of attributes.

Every column has one row per observation, so the per-action columns end in one unused row.
"""

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from rlds_builders.converters.minari.directory_layout import METADATA_FILE, get_table_file_name
from rlds_builders.converters.minari.episode_store import PER_ACTION_KEYS, StoredMinariEpisode
from rlds_builders.converters.minari.metadata import to_json_value
from rlds_builders.episodes import arrow, columns, value_conversion
from rlds_builders.episodes.schema import Array, nest_by_keys, nest_by_path
from rlds_builders.errors import (
    DataError,
    add_error_context,
    describe_placeholder_file,
    reraise_storage_error,
    translate_parse_errors,
)
from rlds_builders.formats.key_options import is_ignored
from rlds_builders.option_syntax import format_options
from rlds_builders.storage import typed_json
from rlds_builders.storage.paths import is_local

_MAX_DEPTH = 32
_MIN_MMAP_BYTES = 1 << 20
_CHUNK_BYTES = 1 << 20


class MinariArrowStore:
    def __init__(
        self, data_directory: Path, container: str, shapes: Mapping[str, tuple[int, ...]], ignore: Sequence[str] = ()
    ) -> None:
        """Open `data_directory`. `shapes` has the row shapes that the spaces declare, since tables flatten each row."""
        self._data_directory = data_directory
        self._container = container
        self._table_file = get_table_file_name(container)
        self._shapes = shapes
        self._ignore = ignore

    def list_episode_numbers(self) -> list[int]:
        names = (
            os.listdir(self._data_directory)
            if is_local(self._data_directory)
            else [child.name for child in self._data_directory.iterdir()]
        )
        return [int(name) for name in names if name.isascii() and name.isdigit() and len(name) < 19]

    def describe_location(self, episode_number: int) -> str:
        return f"{self._data_directory}/{episode_number}/{self._table_file}: episode {episode_number}"

    def read_episode(self, episode_number: int, is_requested: Callable[[str], bool]) -> StoredMinariEpisode:
        directory = self._data_directory / str(episode_number)
        table = self._read_table(directory / self._table_file)
        attributes = typed_json.read_json(directory / METADATA_FILE)
        if not isinstance(attributes, dict):
            raise DataError(
                f"{METADATA_FILE}: expected a JSON object, found {type(attributes).__name__}. Copy or download it "
                "again."
            )
        action_count = attributes.get("total_steps")
        if not isinstance(action_count, int) or action_count < 0:
            action_count = max(0, table.num_rows - 1)
        episode = StoredMinariEpisode({}, _flatten_attributes(attributes))
        with translate_parse_errors(pa.ArrowException):
            for field, column in zip(table.schema, table.columns, strict=True):
                if isinstance(column, pa.ChunkedArray):
                    column = column.combine_chunks()
                name = field.name
                self._add_column(
                    episode, name, field, column.slice(0, action_count) if name in PER_ACTION_KEYS else column
                )
        return episode

    def _read_table(self, path: Path) -> Any:
        try:
            with _open_table_file(path) as file:
                if self._container == "parquet":
                    from pyarrow import parquet

                    table = parquet.ParquetFile(file).read(use_threads=False)
                else:
                    reader = pa.ipc.open_file(file)
                    table = reader.get_batch(0) if reader.num_record_batches == 1 else reader.read_all()
            table.validate(full=True)
        except (OSError, ValueError, pa.ArrowException) as error:
            reraise_storage_error(error)
            cause = f"the file is corrupt or truncated. Copy or download it again. ({error})"
            raise DataError(describe_placeholder_file(path) or cause) from None
        return table

    def _add_column(self, episode: StoredMinariEpisode, key: str, field: Any, column: Any) -> None:
        """Add `column` to `episode` under `key`, or its members under nested keys if it is a struct."""
        arrow_type = field.type
        if self._ignore and is_ignored(key, self._ignore):
            episode.ignored_keys.append(key)
            return
        if isinstance(arrow_type, pa.StructType):
            if key.count("/") >= _MAX_DEPTH:
                raise DataError(
                    f"{key}: expected at most {_MAX_DEPTH} levels of nesting, found at least "
                    f"{key.count('/') + 1} levels. To skip this group, pass {format_options({'ignore': key})}."
                )
            for member, child in zip(arrow_type, column.flatten(), strict=True):
                self._add_column(episode, f"{key}/{member.name}", member, child)
            return
        row_count, null_count = len(column), column.null_count
        if null_count == row_count and (null_count or pa.types.is_null(arrow_type)):
            return
        try:
            array = arrow.to_numpy(column.drop_null() if null_count else column)
            if not array.size and _has_null_items(arrow_type):
                array = array.astype(np.float64)
            if isinstance(arrow_type, pa.FixedSizeListType):
                array = array.reshape(len(array), *self._get_row_shape(key, field, array))
        except (ValueError, TypeError, pa.ArrowException, DataError) as error:
            raise DataError(
                f"{key}: expected numbers, text or bytes, found {arrow_type}. ({error}) To skip this column, pass "
                f"{format_options({'ignore': key})}."
            ) from None
        if null_count:
            presence_mask = episode.presence_masks[key] = arrow.to_numpy(column.is_valid())
            with add_error_context(key):
                array = columns.scatter_rows(array, presence_mask, value_conversion.infer_field(array))
        episode.arrays[key] = array

    def _get_row_shape(self, key: str, field: Any, array: Array) -> tuple[int, ...]:
        if (shape_bytes := (field.metadata or {}).get(b"shape")) is not None:
            return tuple(int(size) for size in shape_bytes.split(b",") if size)
        declared_shape = self._shapes.get(key)
        if declared_shape is not None and math.prod(declared_shape) == math.prod(array.shape[1:]):
            return declared_shape
        return array.shape[1:]


def _open_table_file(path: Path) -> Any:
    """Open `path` for Arrow. A local file of at least `_MIN_MMAP_BYTES` is memory-mapped, to skip unused columns."""
    if not is_local(path):
        return pa.BufferReader(path.read_bytes())
    with pa.OSFile(str(path)) as file:
        return pa.BufferReader(file.read_buffer()) if file.size() < _MIN_MMAP_BYTES else pa.memory_map(str(path))


def _has_null_items(arrow_type: Any) -> bool:
    """Return whether the innermost type of `arrow_type` is null, which Arrow infers for lists that are all empty."""
    return _has_null_items(arrow_type.field(0).type) if arrow_type.num_fields else pa.types.is_null(arrow_type)


def _flatten_attributes(attributes: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the nested `attributes` by path. A dict that paths cannot represent, such as `{}`, stays one value."""
    flat_attributes: dict[str, Any] = {}
    for name, value in attributes.items():
        is_group = isinstance(value, dict) and value and all(key and "/" not in key for key in value)
        if is_group and prefix.count("/") < _MAX_DEPTH:
            flat_attributes |= _flatten_attributes(value, f"{prefix}{name}/")
        else:
            flat_attributes[prefix + name] = value
    return flat_attributes


def write_episode(
    data_directory: Path,
    container: str,
    names: Mapping[str, tuple[str, ...]],
    episode_number: int,
    episode: StoredMinariEpisode,
) -> int:
    """Write `episode` to `data_directory/<episode_number>` and return the byte count.

    `names` has the nested names of each array key.
    """
    tree = nest_by_keys(
        (names[key], _append_unused_row(array) if names[key][0] in PER_ACTION_KEYS else array)
        for key, array in episode.arrays.items()
    )
    fields, arrays = _to_arrow(tree)
    record_batch = pa.RecordBatch.from_arrays(arrays, schema=pa.schema(fields))
    directory = data_directory / str(episode_number)
    directory.mkdir(exist_ok=True)
    with (directory / get_table_file_name(container)).open("wb") as file:
        if container == "parquet":
            from pyarrow import parquet

            # The encoder uses 10 times a chunk's size in memory. The chunks form one row group, as Minari requires.
            chunk_row_count = max(1, len(record_batch) * _CHUNK_BYTES // record_batch.get_total_buffer_size())
            table = pa.Table.from_batches(
                [
                    record_batch.slice(start_row, chunk_row_count)
                    for start_row in range(0, len(record_batch), chunk_row_count)
                ]
            )
            # Dictionary encoding would merge floats that compare equal but differ in their bits.
            parquet.write_table(table, file, use_dictionary=False, write_statistics=False)
        else:
            with pa.ipc.new_file(file, record_batch.schema) as writer:
                writer.write_batch(record_batch)
        table_bytes = file.tell()
    return table_bytes + (directory / METADATA_FILE).write_text(
        json.dumps(to_json_value(nest_by_path(episode.attributes)))
    )


def _append_unused_row(array: Array) -> Array:
    """Return `array` with one more row: zeros, or a null if `array` contains strings."""
    row = (np.empty if array.dtype == object else np.zeros)((1, *array.shape[1:]), array.dtype)
    return np.concatenate([array, row])


def _to_arrow(tree: Mapping[str, Any]) -> tuple[list[Any], list[Any]]:
    fields, arrays = [], []
    for name, node in tree.items():
        metadata = None
        if isinstance(node, dict):
            child_fields, child_arrays = _to_arrow(node)
            array = pa.StructArray.from_arrays(child_arrays, fields=child_fields)
        else:
            array = arrow.from_numpy(columns.flatten_rows(node) if node.ndim > 1 else node)
            if node.ndim > 1:
                metadata = {"shape": ",".join(map(str, node.shape[1:]))}
        fields.append(pa.field(name, array.type, metadata=metadata))
        arrays.append(array)
    return fields, arrays
