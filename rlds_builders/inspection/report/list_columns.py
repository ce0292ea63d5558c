"""Converts the episode table to the JSON columns that list.js renders."""

import math
from typing import Any

import pyarrow as pa

from rlds_builders.inspection.value_formatting import format_short_value

_MAX_TEXT_LENGTH = 300
_SAFE_INTEGER_LIMIT = 2**53  # JavaScript numbers represent smaller integers exactly.


def to_list_columns(table: Any) -> list[dict[str, Any]]:
    """Return the columns of the episode `table` as JSON, omitting those that are entirely null."""
    return [
        {
            "name": name,
            "numeric": pa.types.is_integer(column.type) or pa.types.is_floating(column.type),
            "cells": column.to_pylist() if name == "instruction" else list(map(_to_json_cell, column.to_pylist())),
        }
        for name, column in zip(table.column_names, table.columns, strict=True)
        if column.null_count < len(column) or name == "episode"
    ]


def _to_json_cell(value: Any) -> Any:
    """Convert `value` for JSON. NaN and infinity become their JavaScript names."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value).replace("nan", "NaN").replace("inf", "Infinity")
    if value is None or (type(value) is int and abs(value) < _SAFE_INTEGER_LIMIT):
        return value
    return format_short_value(value, _MAX_TEXT_LENGTH)
