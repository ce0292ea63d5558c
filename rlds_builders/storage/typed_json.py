"""Bit-exact JSON serialization of nested dicts, lists, scalars and arrays.

Values that JSON supports are stored unchanged. Any other value becomes an object with a `$type` key.
"""

import base64
import json
import math
import re
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from rlds_builders.errors import DataError, create_read_error
from rlds_builders.storage.strict_json import parse_json

UNSTORABLE_CHARACTER = re.compile("[\0\ud800-\udfff]")  # Not valid in C strings or in UTF-8.
_MAX_DEPTH = 64
_MAX_READABLE_VALUES = 256  # Larger arrays are stored in base64, which is smaller and faster.


def to_json(tree: Any, depth: int = 0) -> Any:
    if depth > _MAX_DEPTH:
        raise DataError(
            f"metadata is nested more than {_MAX_DEPTH} levels deep, which is the limit. Flatten it, or remove any "
            "reference cycle."
        )
    if isinstance(tree, np.ndarray | np.generic):
        return _serialize_array(tree, depth)
    if isinstance(tree, float) and not math.isfinite(tree):
        return {"$type": "float", "hex": struct.pack(">d", tree).hex()}
    if tree is None or isinstance(tree, bool | int | float | str):
        return tree
    if isinstance(tree, bytes):
        return {"$type": "bytes", "base64": base64.b64encode(tree).decode()}
    if isinstance(tree, list | tuple):
        items = [to_json(item, depth + 1) for item in tree]
        return items if isinstance(tree, list) else {"$type": "tuple", "items": items}
    if not isinstance(tree, dict):
        raise DataError(
            f"metadata contains a {type(tree).__name__}, which cannot be stored. Convert it to a dict, list, "
            "tuple, array, number, string or bytes."
        )
    if all(type(key) is str and key != "$type" for key in tree):
        return {key: to_json(value, depth + 1) for key, value in tree.items()}
    return {"$type": "dict", "items": [to_json(list(item), depth) for item in tree.items()]}


def _serialize_array(value: Any, depth: int) -> dict[str, Any]:
    array = np.asarray(value)
    type_name = "array" if isinstance(value, np.ndarray) else "scalar"
    header = {
        "$type": type_name,
        "dtype": dtype_to_descr(np.lib.format.drop_metadata(array.dtype)),
        "shape": array.shape,
    }
    if array.dtype == object:
        return header | {"values": to_json(list(array.flat), depth)}
    if array.dtype.hasobject:
        raise DataError(
            f"metadata contains an array of {array.dtype}, which cannot be stored. Convert the structured array "
            "with object fields to a dict of arrays."
        )
    if array.size <= _MAX_READABLE_VALUES:
        if array.dtype.kind in "biuU" or (array.dtype.char in "efd" and np.isfinite(array).all()):
            return header | {"values": array.ravel().tolist()}
        if array.dtype.kind == "S" and array.tobytes().isascii():
            return header | {"values": [text.decode() for text in array.flat]}
    return header | {"base64": base64.b64encode(array.tobytes()).decode()}


def from_json(node: Any) -> Any:
    if isinstance(node, list):
        return [from_json(item) for item in node]
    if not isinstance(node, dict):
        return node
    match node.get("$type"):
        case "float":
            return struct.unpack(">d", bytes.fromhex(node["hex"]))[0]
        case "bytes":
            return base64.b64decode(node["base64"])
        case "tuple":
            return tuple(from_json(node["items"]))
        case "dict":
            return dict(from_json(node["items"]))
        case "array" | "scalar" as type_name:
            dtype = descr_to_dtype(node["dtype"])
            if "base64" in node:
                flat_array = np.frombuffer(base64.b64decode(node["base64"]), dtype).copy()
            else:
                flat_array = np.fromiter(from_json(node["values"]), dtype)
            return flat_array.reshape(node["shape"]) if type_name == "array" else flat_array[0]
    return {key: from_json(value) for key, value in node.items()}


def dumps(tree: Any, indent: int | None = None) -> str:
    return json.dumps(to_json(tree), indent=indent)


def loads(text: str | bytes) -> Any:
    return from_json(json.loads(text))


def is_equal(tree: Any, other_tree: Any) -> bool:
    """Return whether `tree` and `other_tree` have the same types and bits, ignoring the order of dict keys."""
    return json.dumps(to_json(tree), sort_keys=True) == json.dumps(to_json(other_tree), sort_keys=True)


def read_json(path: Path) -> Any:
    """Parse the file at `path` as plain JSON. Raise a `DataError` that names `path` if it is missing or invalid."""
    try:
        return parse_json(path.read_bytes(), path)
    except (FileNotFoundError, ValueError, RecursionError) as error:
        raise create_read_error(
            path, f"expected JSON, found a corrupt or truncated file ({error}). Correct it, or copy it again."
        ) from None
