"""Lossy conversion of arbitrary values to JSON and to short text. `typed_json` serializes values losslessly."""

import math
from typing import Any

import numpy as np

from rlds_builders.errors import truncate_text

_MAX_ARRAY_SIZE = 1024


def to_json_value(value: Any) -> Any:
    """Convert `value` to JSON types. NaN and infinity become None; large arrays and binary data become descriptions."""
    if isinstance(value, np.ndarray | np.generic):
        return to_json_value(value.tolist()) if value.size <= _MAX_ARRAY_SIZE else f"{value.dtype} {value.shape}"
    if isinstance(value, dict):
        return {str(to_json_value(key)): to_json_value(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(member) for member in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return f"{len(value):,} bytes"
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if value is None or isinstance(value, bool | int | float | str) else str(value)


def format_short_value(value: Any, max_length: int = 80) -> str:
    """Return `value` as text of at most `max_length` characters. A large array is shown as its dtype and shape."""
    if isinstance(value, np.ndarray) and value.size > 8:
        return f"{value.dtype} {value.shape}"
    text = str(value if isinstance(value, float | np.floating) else to_json_value(value))
    return truncate_text(text, max_length)
