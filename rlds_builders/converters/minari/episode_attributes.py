"""Conversion of episode attributes, such as the seed and the reset options, to fields under `episode_metadata`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache, reduce
from typing import Any

import numpy as np

from rlds_builders.converters.minari.episode_store import FILLER_MARKER_ATTRIBUTE
from rlds_builders.episodes import columns, value_conversion
from rlds_builders.episodes.schema import NUMERIC_DTYPES, TEXT, Array, Field, get_mask_path
from rlds_builders.errors import DataError, SchemaMismatchError, add_error_context, truncate_text
from rlds_builders.storage import typed_json

ATTRIBUTE_PREFIX = "episode_metadata/"
_UNSET_VALUES: tuple[Any, ...] = (None, "None", {})  # How Minari's releases store an absent seed or options.

# A pair: the `Field` of an attribute value (None if no field can store the value), and whether the value is a negative
# integer.
_ValueType = tuple[Field | None, bool]


def remove_redundant_attributes(attributes: dict[str, Any], episode_number: int) -> dict[str, Any]:
    """Remove the `attributes` that are unset or derivable from the episode, in place, and return the dict."""
    attributes.pop("total_steps", None)
    if isinstance(stored_id := attributes.get("id"), int | np.integer) and stored_id == episode_number:
        del attributes["id"]
    for name, unset_values in (
        ("seed", _UNSET_VALUES),
        ("options", _UNSET_VALUES),
        (FILLER_MARKER_ATTRIBUTE, ("filler",)),
    ):
        if name in attributes and isinstance(attributes[name], str | dict | None) and attributes[name] in unset_values:
            del attributes[name]
    return attributes


class MinariAttributeScan:
    """The attribute types that a scan found, from which a field is inferred for each attribute.

    An attribute with values that no field can store, such as null, becomes JSON text.
    """

    def __init__(self) -> None:
        self._value_types: dict[str, set[_ValueType]] = {}
        self._presence_counts = Counter[str]()
        self._episode_count = 0

    def add_attributes(self, attributes: Mapping[str, Any]) -> None:
        self._episode_count += 1
        self._presence_counts.update(attributes.keys())
        for name, value in attributes.items():
            self._value_types.setdefault(name, set()).add(_get_value_type(value))

    def merge_scan(self, other_scan: "MinariAttributeScan") -> None:
        self._episode_count += other_scan._episode_count
        self._presence_counts += other_scan._presence_counts
        for name, value_types in other_scan._value_types.items():
            self._value_types.setdefault(name, set()).update(value_types)

    def _get_path(self, name: str) -> str:
        """Return the field path of the attribute `name`, with the suffix `_value` if `name` is also a group."""
        return (
            ATTRIBUTE_PREFIX
            + name
            + "_value" * any(other_name.startswith(name + "/") for other_name in self._value_types)
        )

    def _get_field(self, name: str, *extra_types: _ValueType) -> Field | None:
        return (
            _infer_common_field(name, self._value_types[name].union(extra_types))
            if self._get_path(name) == ATTRIBUTE_PREFIX + name
            else None
        )

    def get_json_attributes(self) -> dict[str, str]:
        """Return the names of the attributes that are stored as JSON text, by field path."""
        return {self._get_path(name): name for name in self._value_types if self._get_field(name) is None}

    def infer_fields(self) -> dict[str, Field]:
        fields = {self._get_path(name): self._get_field(name) or Field(TEXT) for name in sorted(self._value_types)}
        optional_names = [
            name for name in sorted(self._value_types) if self._presence_counts[name] < self._episode_count
        ]
        return fields | {get_mask_path(self._get_path(name)): Field("bool") for name in optional_names}

    def build_columns(self, episodes: Sequence[Mapping[str, Any]]) -> dict[str, Array]:
        """Return the attribute columns of `episodes`, by field path.

        Raise `SchemaMismatchError` if the attributes of `episodes` do not match the scanned attributes.
        """
        for name in set().union(*episodes) - self._value_types.keys():
            raise SchemaMismatchError(
                f"attribute {name} is not in the schema, because earlier episodes do not have it."
            )
        columns_by_path = {}
        for name, value_types in self._value_types.items():
            path, field = self._get_path(name), self._get_field(name)
            presence_mask = np.array([name in episode for episode in episodes])
            attribute_values = [episode[name] for episode in episodes if name in episode]
            if self._presence_counts[name] < self._episode_count:
                columns_by_path[get_mask_path(path)] = presence_mask
            elif not presence_mask.all():
                raise SchemaMismatchError(
                    f"attribute {name} is missing in {np.count_nonzero(~presence_mask)} of "
                    f"{len(presence_mask)} episodes; expected it in all, as in earlier episodes."
                )
            if (
                actual_field := self._get_field(name, *set(map(_get_value_type, attribute_values)) - value_types)
            ) != field:
                raise SchemaMismatchError(
                    f"attribute {name}: expected {field} as in earlier episodes, found "
                    f"{actual_field or 'values that require JSON text'}."
                )
            with add_error_context(f"attribute {name}"):
                column = (
                    build_exact_column(attribute_values, field)
                    if field
                    else columns.to_object_array(map(typed_json.dumps, attribute_values))
                )
            columns_by_path[path] = columns.scatter_rows(column, presence_mask, field or Field(TEXT))
        return columns_by_path


def build_exact_column(attribute_values: Sequence[Any], field: Field) -> Array:
    """Return `attribute_values` as a column of `field`. Raise `DataError` if a value would change.

    Integers are converted directly to the field's dtype, because NumPy would infer float64 for large ones.
    """
    if not attribute_values:
        return columns.create_zeros(field, 0)
    if field.is_dense and not field.shape:
        python_values = [value.item() if isinstance(value, np.generic) else value for value in attribute_values]
        try:
            column = np.array(attribute_values if field.is_float else python_values, field.dtype)
        except (ValueError, TypeError, OverflowError):
            column = np.zeros(0)
        if column.shape == (len(attribute_values),) and all(
            original_value == converted_value or original_value != original_value
            for original_value, converted_value in zip(python_values, column.tolist(), strict=True)
        ):
            return column
        raise DataError(
            f"expected {field}, found a value that it cannot store exactly in "
            f"{truncate_text(repr(python_values))}. Use one type for this attribute in all episodes."
        )
    rows = [value_conversion.cast_column(_as_row(value, field), field) for value in attribute_values]
    for row in rows:
        columns.validate_column(row, field, 1)
    return np.concatenate(rows)


def _as_row(value: Any, field: Field) -> Array:
    if field.is_dense and field.dtype == "uint64" and isinstance(value, list):
        return np.array([value], np.uint64)
    return value_conversion.as_column(value[None] if isinstance(value, np.ndarray) else [value])


def _get_value_type(value: Any) -> _ValueType:
    python_type: Any = type(value)
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            return (_get_scalar_field(np.uint64) if 0 <= value < 2**64 else None), False
        return _get_scalar_field(python_type), bool(value < 0)
    if isinstance(value, bool | float | str | bytes | np.floating | np.bool_):
        return _get_scalar_field(python_type), False
    return _infer_array_field(value) if isinstance(value, list | np.ndarray) else None, False


def _infer_array_field(value: list[Any] | Array) -> Field | None:
    if len(value) and all(isinstance(item, str) for item in value):
        return Field(TEXT, (len(value),))
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    is_exact = array.dtype.name in NUMERIC_DTYPES and (array is value or array.tolist() == value)
    return Field(array.dtype.name, array.shape) if is_exact else None


@cache
def _get_scalar_field(python_type: Any) -> Field:
    return value_conversion.infer_field(value_conversion.as_column([python_type()]))


def _infer_common_field(name: str, value_types: set[_ValueType]) -> Field | None:
    """Return the field that stores all `value_types` of the attribute `name` exactly, or None if there is none."""
    fields = [field for field, _ in value_types if field]
    dtypes = {field.dtype for field in fields}
    if len(fields) < len(value_types) or len({len(field.shape) for field in fields}) > 1:
        return None
    is_unsigned = all("int" in dtype for dtype in dtypes) and not any(is_negative for _, is_negative in value_types)
    # `seed` is always uint64, so that its dtype does not depend on whether a dataset has a seed over 2**63.
    if is_unsigned and not fields[0].shape and (name == "seed" or "uint64" in dtypes):
        return Field("uint64")
    if len(dtypes) > 1 and dtypes & {"bool", "uint64", "text", "bytes"}:
        return None
    return reduce(value_conversion.promote_field, fields)
