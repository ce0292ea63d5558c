"""Converts dm_env specs and Gymnasium spaces to fields and metadata, without importing dm_env or Gymnasium."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlds_builders.episodes.schema import BYTES, TEXT, Field, Schema
from rlds_builders.errors import UsageError

_MAX_BOUND_ELEMENTS = 1024  # Larger bounds arrays are omitted, to keep the schema small.
_SPACE_KINDS = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Text", "Dict", "Tuple")


def build_declared_schema(specs: Schema | Mapping[str, Any] | None) -> Schema:
    """Return the schema for `specs`, which maps step names to possibly nested `Field`s, specs or spaces."""
    if isinstance(specs, Schema):
        return specs
    if not isinstance(specs, Mapping | None):
        raise UsageError(f"schema must be a Schema or a dict such as {{'observation': spec}}; got {specs!r}.")
    fields: dict[str, Field] = {}
    tuple_paths: set[str] = set()

    def add_spec(path: str, spec: Any) -> None:
        if _get_space_kind(spec) in ("Dict", "Tuple"):
            spec = spec.spaces
        if isinstance(spec, list | tuple):
            tuple_paths.add(path)
            spec = dict(enumerate(spec))
        if not isinstance(spec, Mapping):
            fields[path] = _convert_spec_to_field(path, spec)
            return
        for name, member in spec.items():
            add_spec(f"{path}/{name}", member)

    for name, spec in (specs or {}).items():
        if spec is not None:
            add_spec(name, spec)
    return Schema(fields, {}, frozenset(tuple_paths))


def _convert_spec_to_field(path: str, spec: Any) -> Field:
    if isinstance(spec, Field):
        return spec
    space_kind = _get_space_kind(spec)
    if space_kind == "Text":
        return Field(TEXT)
    if getattr(spec, "shape", None) is None or getattr(spec, "dtype", None) is None:
        raise UsageError(
            f"field {path}: expected a Field, a dm_env spec or a Gymnasium space of the kinds "
            f"{', '.join(_SPACE_KINDS)}, found {spec!r}. Wrap the environment so that it returns arrays."
        )
    shape, dtype = tuple(map(int, spec.shape)), np.dtype(spec.dtype)
    if dtype.kind in "OSU":
        return Field(BYTES if dtype.kind == "S" or getattr(spec, "string_type", str) is bytes else TEXT, shape)
    bounds: Any = None
    if space_kind == "Discrete":
        bounds = int(spec.start), int(spec.start + spec.n - 1)
    elif space_kind == "Box":
        bounds = spec.low, spec.high
    elif hasattr(spec, "minimum"):
        bounds = spec.minimum, spec.maximum
    return Field(dtype.name, shape, bounds=bounds if bounds and np.size(bounds[0]) <= _MAX_BOUND_ELEMENTS else None)


def _get_space_kind(spec: Any) -> str | None:
    classes = (cls for cls in type(spec).__mro__ if cls.__module__.partition(".")[0] in ("gymnasium", "gym"))
    return next((cls.__name__ for cls in classes if cls.__name__ in _SPACE_KINDS), None)


def build_space_metadata(specs: Schema | Mapping[str, Any] | None) -> dict[str, str]:
    """Return the observation and action spaces in `specs`, serialized in Minari's JSON format."""
    named_specs = specs.items() if isinstance(specs, Mapping) else ()
    spaces = {name: spec for name, spec in named_specs if name in ("observation", "action") and _get_space_kind(spec)}
    return {f"{name}_space": json.dumps(_serialize_space(space)) for name, space in spaces.items()}


def _serialize_space(space: Any) -> dict[str, Any]:
    space_kind, dtype = _get_space_kind(space), str(space.dtype)
    attributes: dict[str, Any]
    match space_kind:
        case "Box":
            attributes = {"dtype": dtype, "shape": space.shape, "low": space.low.tolist(), "high": space.high.tolist()}
        case "Discrete":
            attributes = {"dtype": dtype, "start": int(space.start), "n": int(space.n)}
        case "MultiDiscrete":
            attributes = {"dtype": dtype, "nvec": space.nvec.tolist(), "start": space.start.tolist()}
        case "MultiBinary":
            attributes = {"n": space.n}
        case "Text":
            attributes = {"max_length": space.max_length, "min_length": space.min_length, "charset": space.characters}
        case "Dict":
            attributes = {"subspaces": {name: _serialize_space(member) for name, member in space.spaces.items()}}
        case "Tuple":
            attributes = {"subspaces": [_serialize_space(member) for member in space.spaces]}
        case _:
            attributes = {"dtype": dtype, "shape": space.shape}
    return {"type": space_kind or type(space).__name__, **attributes}


def serialize_dm_env_spec(spec: Any) -> Any:
    """Return the possibly nested dm_env `spec` in the format of Envlogger's `environment_specs`."""
    if isinstance(spec, Mapping):
        return {name: serialize_dm_env_spec(member) for name, member in spec.items()}
    if isinstance(spec, list | tuple):
        members = [serialize_dm_env_spec(member) for member in spec]
        return members if isinstance(spec, list) else tuple(members)
    if spec is None:
        return None
    tree = {"shape": np.array(spec.shape, np.int64), "dtype": str(spec.dtype), "name": spec.name}
    return tree | {name: getattr(spec, name) for name in ("minimum", "maximum", "num_values") if hasattr(spec, name)}
