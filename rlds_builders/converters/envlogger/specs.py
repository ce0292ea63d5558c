"""The dm_env specs in a log's metadata."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from rlds_builders.episodes.headers import CORE_GROUPS
from rlds_builders.episodes.schema import Field

SPECS_KEY = "environment_specs"


def flatten_specs(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the leaf specs in `metadata` by field path."""
    specs = metadata.get(SPECS_KEY)
    if not isinstance(specs, dict):
        return {}
    return dict(pair for group in CORE_GROUPS for pair in _iter_leaf_specs(group, specs.get(f"{group}_spec")))


def _iter_leaf_specs(path: str, spec: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(spec, dict) and isinstance(spec.get("dtype"), str):
        yield path, spec
    elif isinstance(spec, dict | list | tuple):
        for name, member in spec.items() if isinstance(spec, dict) else enumerate(spec):
            yield from _iter_leaf_specs(f"{path}/{name}", member)


def map_specs(transform_spec: Callable[[str, Any], Any], path: str, nested_specs: Any) -> Any:
    """Return `nested_specs`, which is located at `path`, with each leaf replaced by `transform_spec(path, spec)`."""
    if isinstance(nested_specs, dict) and isinstance(nested_specs.get("dtype"), str):
        return transform_spec(path, nested_specs)
    if isinstance(nested_specs, dict):
        return {name: map_specs(transform_spec, f"{path}/{name}", member) for name, member in nested_specs.items()}
    return type(nested_specs)(
        map_specs(transform_spec, f"{path}/{index}", member) for index, member in enumerate(nested_specs)
    )


def format_spec(spec: Mapping[str, Any]) -> str:
    shape = spec.get("shape")
    return f"{spec['dtype']} {() if shape is None else tuple(np.ravel(shape).tolist())}"


def create_spec(name: str, field: Field) -> dict[str, Any]:
    dtype = "object" if field.is_string else "float32" if field.dtype == "float16" else field.dtype
    spec = {"shape": np.array(field.resolve_shape(-1), np.int64), "dtype": dtype, "name": name}
    if field.bounds and field.is_dense:
        spec["minimum"], spec["maximum"] = (np.asarray(bound).astype(dtype) for bound in field.bounds)
    return spec
