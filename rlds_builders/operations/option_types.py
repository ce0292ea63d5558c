"""Validated types that several config keys share."""

import re
from typing import Annotated, Any

import numpy as np
import pydantic

_MAX_RANGE_LENGTH = 1_000_000


def _normalize_field_path(text: str) -> str:
    """Return `text` as a field path, without the slashes of an HDF5 path or the `steps/` prefix of a schema key."""
    path = text.strip().strip("/").removeprefix("steps/")
    if not all(path.split("/")):
        raise ValueError(f"expected the path of a field, such as observation/state, found {text!r}")
    return path


def parse_items(value: Any) -> list[Any]:
    """Parse `value`, a list or a comma-separated string, into integers and names. `7-9` expands to 7, 8 and 9."""
    if isinstance(value, str):
        item_texts = [element.strip() for element in value.split(",") if element.strip()]
        if len(item_texts) != 1:
            return parse_items(item_texts)
        if range_match := re.fullmatch(r"(\d+) *- *(\d+)", item_texts[0]):
            if not 0 <= int(range_match[2]) - int(range_match[1]) < _MAX_RANGE_LENGTH:
                raise ValueError(
                    f"expected a range START-END, such as 7-9, with START <= END and at most {_MAX_RANGE_LENGTH:,} "
                    f"values, found {item_texts[0]!r}"
                )
            return list(range(int(range_match[1]), int(range_match[2]) + 1))
        return [int(item_texts[0]) if re.fullmatch(r"-?\d+", item_texts[0]) else item_texts[0]]
    if isinstance(value, list | tuple | set | range):
        return [item for element in value for item in parse_items(element)]
    python_value = np.asarray(value).tolist()
    if isinstance(python_value, list):
        return parse_items(python_value)
    if type(python_value) is float and python_value.is_integer():
        return [int(python_value)]
    if type(python_value) is not int:
        raise ValueError(f"expected integers, such as 3,7-9, found {python_value!r}")
    return [python_value]


def _parse_dimensions(value: Any) -> list[Any]:
    return [] if str(value) == "none" else parse_items(value)


DimensionList = Annotated[list[int | str], pydantic.BeforeValidator(_parse_dimensions)]
FieldPath = Annotated[str, pydantic.AfterValidator(_normalize_field_path)]
