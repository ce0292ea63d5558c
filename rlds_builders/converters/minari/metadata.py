"""Minari's dataset-level metadata."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from rlds_builders.storage.text_encoding import decode_text_lossy

SPACE_BY_KEY = {"observations": "observation_space", "actions": "action_space"}
# `_STORAGE_KEYS` describe the files and not the data, so every export recomputes their values.
_STORAGE_KEYS = ("total_episodes", "total_steps", "data_format", "jpeg_encoding", "dataset_size")
_STRING_LIST_KEYS = ("author", "author_email", "requirements", "combined_datasets")
_LOADABLE_VERSIONS = re.compile(r"0\.(4\.[0-3]|5\.[0-4]|6\.0)")
_FALLBACK_VERSION = "0.5.0"  # Every Minari release since 0.5.0 accepts this version.
_MAX_ARRAY_SIZE = 256  # Minari parses its metadata on every access, so large arrays such as weights are omitted.


def remove_storage_keys(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in metadata.items() if key not in _STORAGE_KEYS}


def to_json_value(value: Any) -> Any:
    """Convert `value` to the closest plain JSON value. The conversion may be lossy."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): to_json_value(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(member) for member in value]
    if isinstance(value, bytes):
        return decode_text_lossy(value)
    return value if value is None or isinstance(value, bool | int | float | str) else str(value)


def to_loadable_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return `metadata` as plain JSON, without the values that would make Minari fail to load the dataset."""
    json_metadata = to_json_value(_remove_large_arrays(dict(metadata)))
    for key in json_metadata.keys() & _STRING_LIST_KEYS:
        items = json_metadata[key] if isinstance(json_metadata[key], list) else [json_metadata[key]]
        json_metadata[key] = [item for item in items if isinstance(item, str)]
    for key in ("env_spec", "eval_env_spec"):
        if not _is_env_spec(json_metadata.get(key)):
            json_metadata.pop(key, None)
    if not _LOADABLE_VERSIONS.fullmatch(str(json_metadata.get("minari_version"))):
        json_metadata["minari_version"] = _FALLBACK_VERSION
    return json_metadata


def _remove_large_arrays(tree: dict[Any, Any]) -> dict[Any, Any]:
    return {
        key: _remove_large_arrays(value) if isinstance(value, dict) else value
        for key, value in tree.items()
        if not (isinstance(value, np.ndarray) and value.size > _MAX_ARRAY_SIZE)
    }


def _is_env_spec(text: Any) -> bool:
    with suppress(TypeError, ValueError, RecursionError):
        spec = json.loads(text)
        return isinstance(spec, dict) and spec.keys() >= {"id", "entry_point", "additional_wrappers"}
    return False
