"""Parsing and inference of Gymnasium spaces in Minari's JSON serialization."""

import dataclasses
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlds_builders.episodes import images
from rlds_builders.episodes.schema import TEXT, Array, Field
from rlds_builders.errors import DataError, truncate_text

_MAX_DEPTH = 32
_MAX_DISCRETE_VALUE = 2**31  # Larger integers are counts or IDs, not the values of a Discrete space.
_MAX_BOUNDS_SIZE = 1024  # Larger bounds arrays are not stored in the schema.


@dataclass(frozen=True)
class SpaceLeaf:
    names: tuple[str, ...]  # The nested names, starting with `observations` or `actions`.
    kind: str  # Box, Discrete, MultiDiscrete, MultiBinary or Text.
    field: Field
    is_image: bool = False  # Whether Minari decodes this leaf as JPEG if `jpeg_encoding` is true.


@dataclass
class MinariSpace:
    """A space as its leaves by key, and the keys of its tuples."""

    leaves: dict[str, SpaceLeaf] = dataclasses.field(default_factory=dict)
    tuples: set[str] = dataclasses.field(default_factory=set)
    is_complete: bool = True  # False if the space has an empty group, or a type that Minari does not support.


def parse_space(space_json: Any, key: str) -> MinariSpace:
    """Parse `space_json` as the space under `key`. Raise `DataError` if the space is invalid."""
    space = MinariSpace()
    try:
        _add_subspace(json.loads(space_json), (key,), space)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, DataError) as error:
        cause = f"the key {error} is missing" if isinstance(error, KeyError) else str(error)
        raise DataError(
            f"expected a space in Minari's JSON format, but parsing it failed: {truncate_text(cause, 200)}. Replace "
            "the entry with the output of Minari's `serialize_space`."
        ) from None
    return space


def _add_subspace(node: dict[str, Any], names: tuple[str, ...], space: MinariSpace) -> None:
    kind, key = node["type"], "/".join(names)
    if len(names) > _MAX_DEPTH:
        raise ValueError(f"{key} has more than {_MAX_DEPTH} levels of nesting")
    if kind in ("Dict", "Tuple"):
        members = node["subspaces"]
        space.is_complete &= bool(members)
        if kind == "Tuple":
            space.tuples.add(key)
        for name, member in members.items() if kind == "Dict" else enumerate(members):
            _add_subspace(member, (*names, str(name)), space)
    elif kind == "Box":
        field = Field(node["dtype"], tuple(map(int, node["shape"])))
        low, high = np.asarray(node["low"]), np.asarray(node["high"])
        is_image = _has_jpeg_shape(field) and not low.any() and bool((high == 255).all())
        if low.size <= _MAX_BOUNDS_SIZE and low.dtype != object and high.dtype != object:
            field = field.replace(bounds=(low, high))
        space.leaves[key] = SpaceLeaf(names, kind, field, is_image)
    elif declared_field := _parse_non_box_field(node):
        space.leaves[key] = SpaceLeaf(names, kind, declared_field)
    else:
        space.is_complete = False


def _parse_non_box_field(node: dict[str, Any]) -> Field | None:
    match node["type"]:
        case "Discrete":
            return Field(node.get("dtype", "int64"), bounds=(node["start"], node["start"] + node["n"] - 1))
        case "MultiDiscrete":
            return Field(node["dtype"], np.shape(node["nvec"]))
        case "MultiBinary":
            return Field("int8", tuple(np.atleast_1d(node["n"]).tolist()))
        case "Text":
            return Field(TEXT)
    return None


def _has_jpeg_shape(field: Field) -> bool:
    """Return whether `field` is a grayscale image without a channel axis, or an RGB image."""
    return field.shape[2:] in ((), (3,)) and images.is_image(field.replace(shape=(*field.shape[:2], 3)))


def can_describe_field(field: Field) -> bool:
    return field == Field(TEXT, keys=field.keys) or not (field.is_string or None in field.shape or 0 in field.shape)


def is_space_compatible(space: MinariSpace, fields: Mapping[str, Field], strict: bool) -> bool:
    """Return whether `space` describes `fields`.

    Unless `strict`, dtypes and axes of length 1 may differ, as in Minari.
    """

    def get_signature(field: Field) -> tuple[Any, ...]:
        if not strict:
            return field.is_string, [size for size in field.shape if size != 1]
        return field.is_string, field.shape, field.is_float

    has_same_keys = space.is_complete and space.leaves.keys() == fields.keys()
    return has_same_keys and all(
        get_signature(leaf.field) == get_signature(fields[key]) for key, leaf in space.leaves.items()
    )


def is_inferred_as_image(field: Field) -> bool:
    return _has_jpeg_shape(field) and get_bounds(field)[0].max() == 0 and get_bounds(field)[1].min() == 255


@dataclass(frozen=True)
class ValueRange:
    """The range of a column of scalar integers or text. For text, `low` and `high` are lengths."""

    low: int
    high: int
    characters: frozenset[str] = frozenset()

    @staticmethod
    def is_required_for_field(field: Field) -> bool:
        return not field.shape and (field.dtype == TEXT or "int" in field.dtype)

    @staticmethod
    def from_column(column: Array) -> "ValueRange":
        if column.dtype != object:
            return ValueRange(int(column.min()), int(column.max()))
        lengths = list(map(len, column))
        return ValueRange(min(lengths), max(lengths), frozenset("".join(column)))

    def __or__(self, other: "ValueRange") -> "ValueRange":
        return ValueRange(min(self.low, other.low), max(self.high, other.high), self.characters | other.characters)


def infer_space(
    key: str, fields: Mapping[str, Field], tuples: Collection[str], value_ranges: Mapping[str, ValueRange]
) -> Any:
    """Return a space that contains every value of the `fields` under `key`, given their `value_ranges`."""
    if key in fields:
        return _infer_leaf(fields[key], value_ranges.get(key, ValueRange(0, 0)))
    names = dict.fromkeys(
        leaf_key[len(key) + 1 :].split("/")[0] for leaf_key in fields if leaf_key.startswith(key + "/")
    )
    members = {name: infer_space(f"{key}/{name}", fields, tuples, value_ranges) for name in names}
    if key in tuples:
        return {"type": "Tuple", "subspaces": [members[str(index)] for index in range(len(members))]}
    return {"type": "Dict", "subspaces": members}


def _infer_leaf(field: Field, value_range: ValueRange) -> dict[str, Any]:
    if field.dtype == TEXT:
        charset = "".join(sorted(value_range.characters))
        return {
            "type": "Text",
            "max_length": max(1, value_range.high),
            "min_length": value_range.low,
            "charset": charset,
        }
    low, high = get_bounds(field)
    if ValueRange.is_required_for_field(field) and field.dtype != "uint64":
        min_value, max_value = (int(low), int(high)) if field.bounds else (0, value_range.high)
        if 0 <= min_value <= value_range.low and value_range.high <= max_value < _MAX_DISCRETE_VALUE:
            return {"type": "Discrete", "dtype": "int64", "start": min_value, "n": max_value - min_value + 1}
    return {"type": "Box", "dtype": field.dtype, "shape": field.shape, "low": low.tolist(), "high": high.tolist()}


def get_bounds(field: Field) -> list[Array]:
    """Return `field.bounds`, or else the range of `field.dtype`, broadcast to the field's shape."""
    dtype_bounds: tuple[Any, Any] = (-np.inf, np.inf) if field.is_float else (0, 1)
    if "int" in field.dtype:
        dtype_bounds = np.iinfo(field.dtype).min, np.iinfo(field.dtype).max
    shape = field.replace(codec=None).resolve_shape(0)
    try:
        return [np.broadcast_to(np.array(bound, field.dtype), shape) for bound in field.bounds or dtype_bounds]
    except (ValueError, OverflowError):
        return [np.broadcast_to(np.array(bound, field.dtype), shape) for bound in dtype_bounds]
