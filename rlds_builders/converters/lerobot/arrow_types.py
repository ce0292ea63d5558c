"""Encoding columns with the Arrow types that they had in the original LeRobot dataset."""

import ast
import base64
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rlds_builders.converters.arrow_cells import is_text
from rlds_builders.episodes import arrow, value_conversion
from rlds_builders.episodes.schema import BYTES, TEXT, Array, Field
from rlds_builders.errors import DataError


def serialize_schema(schema: Any) -> str:
    """Return the fields of `schema` as base64 text, without table-level metadata such as a pandas index."""
    return base64.b64encode(schema.remove_metadata().serialize().to_pybytes()).decode()


def parse_arrow_fields(serialized_schemas: Sequence[str]) -> dict[str, Any]:
    """Return the Arrow fields in `serialized_schemas` by name.

    If the schemas have different types for one name, the types are unified. A field with incompatible types is omitted.
    """
    schemas_by_name: dict[str, list[Any]] = {}
    for text in serialized_schemas:
        try:
            schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))
        except (ValueError, OSError, pa.ArrowException) as error:
            raise DataError(
                f"metadata['lerobot'] contains an invalid Arrow schema ({error}). Remove that key."
            ) from None
        for arrow_field in schema:
            schemas_by_name.setdefault(arrow_field.name, []).append(pa.schema([arrow_field]))
    arrow_fields = {}
    for name, schemas in schemas_by_name.items():
        try:
            arrow_fields[name] = pa.unify_schemas(schemas, promote_options="permissive").field(0)
        except pa.ArrowException:
            continue
    return arrow_fields


def can_store(arrow_type: Any, field: Field) -> bool:
    """Return whether a column of `arrow_type` is read as `field`. A transform may have changed the field."""
    leaf_type, list_sizes = _get_storage_type(arrow_type), []
    while _is_list(leaf_type):
        list_sizes.append(leaf_type.list_size if pa.types.is_fixed_size_list(leaf_type) else None)
        leaf_type = leaf_type.value_type
    if field.codec or field.image:
        return False
    if pa.types.is_struct(leaf_type) or pa.types.is_map(leaf_type):
        return is_text(field)
    if len(list_sizes) != len(field.shape) or any(
        arrow_size not in (None, field_size) for arrow_size, field_size in zip(list_sizes, field.shape, strict=True)
    ):
        return False
    if pa.types.is_dictionary(leaf_type):
        leaf_type = leaf_type.value_type
    if field.dtype == TEXT:
        is_naive_time = pa.types.is_date(leaf_type) or (pa.types.is_timestamp(leaf_type) and not leaf_type.tz)
        return leaf_type in (pa.string(), pa.large_string()) or is_naive_time
    if field.dtype == BYTES:
        return _is_binary(leaf_type)
    return bool(leaf_type == pa.from_numpy_dtype(np.dtype(field.dtype)))


def encode_column(column: Array, field: Field, arrow_field: Any) -> Any:
    """Return `column` as an array of the type of `arrow_field`. Requires `can_store(arrow_field.type, field)`."""
    storage_type = _get_storage_type(arrow_field.type)
    try:
        if _has_structs(storage_type):
            values_by_text = {text: _restore_value(json.loads(text or "null"), storage_type) for text in set(column)}
            array = pa.array([values_by_text[text] for text in column], storage_type)
        elif field.is_ragged:
            array = pa.array([row.tolist() for row in column], storage_type)
        else:
            array = _build_nested_lists(column, storage_type)
        return array.cast(arrow_field.type)
    except (ValueError, TypeError, SyntaxError, AttributeError, pa.ArrowException) as error:
        raise DataError(
            f"column {arrow_field.name}: a value does not fit its original type {arrow_field.type} ({error}). "
            "Rename the field to store it as text."
        ) from None


def decode_column(array: Any, field: Field) -> Array:
    """Decode `array`, a result of `encode_column`, into a column of `field`."""
    return value_conversion.cast_column(arrow.to_column(array), field)


def _build_nested_lists(column: Array, arrow_type: Any) -> Any:
    if not _is_list(arrow_type):
        return arrow.from_numpy(column).cast(arrow_type)
    row_count, size = column.shape[:2]
    items = _build_nested_lists(column.reshape(row_count * size, *column.shape[2:]), arrow_type.value_type)
    return arrow.create_lists(items, row_count, size, arrow_type)


def _restore_value(value: Any, arrow_type: Any) -> Any:
    """Convert the JSON `value` back to `arrow_type`. `arrow.format_json` writes non-JSON types with `str`."""
    if value is None:
        return None
    if pa.types.is_struct(arrow_type):
        return {member.name: _restore_value(value.get(member.name), member.type) for member in arrow_type}
    if pa.types.is_map(arrow_type):
        return [(key, _restore_value(item, arrow_type.item_type)) for key, item in value]
    if _is_list(arrow_type):
        return [_restore_value(item, arrow_type.value_type) for item in value]
    if _is_binary(arrow_type):
        return ast.literal_eval(value)
    if pa.types.is_temporal(arrow_type) or pa.types.is_decimal(arrow_type):
        return pa.scalar(value).cast(arrow_type).as_py()
    return value


def _get_storage_type(arrow_type: Any) -> Any:
    """Return `arrow_type` with each extension type, at any depth, replaced by its storage type."""
    if isinstance(arrow_type, pa.BaseExtensionType):
        return _get_storage_type(arrow_type.storage_type)
    if pa.types.is_struct(arrow_type):
        return pa.struct([member.with_type(_get_storage_type(member.type)) for member in arrow_type])
    if not _is_list(arrow_type):
        return arrow_type
    item_field = arrow_type.value_field.with_type(_get_storage_type(arrow_type.value_type))
    if pa.types.is_large_list(arrow_type):
        return pa.large_list(item_field)
    return pa.list_(item_field, arrow_type.list_size if pa.types.is_fixed_size_list(arrow_type) else -1)


def _has_structs(arrow_type: Any) -> bool:
    if _is_list(arrow_type):
        return _has_structs(arrow_type.value_type)
    return bool(pa.types.is_struct(arrow_type) or pa.types.is_map(arrow_type))


def _is_list(arrow_type: Any) -> bool:
    predicates = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
    return any(predicate(arrow_type) for predicate in predicates)


def _is_binary(arrow_type: Any) -> bool:
    return arrow_type in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(arrow_type)
