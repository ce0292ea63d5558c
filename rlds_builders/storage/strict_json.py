"""Parsing JSON that users edit. `json.loads` keeps only the last value of a repeated key."""

import json
from collections.abc import Iterator
from typing import Any

from rlds_builders.errors import DataError


class DuplicateKeyError(DataError):
    """A JSON object has two different values for one key."""


def parse_json(text: str | bytes, location: object) -> Any:
    """Like `json.loads`, but raise `DuplicateKeyError`, prefixed by `location`, rather than discard a value."""
    has_repeated_key = False

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        nonlocal has_repeated_key
        members = dict(pairs)
        has_repeated_key |= len(members) < len(pairs)
        return members

    tree = json.loads(text, object_pairs_hook=build_object)
    if has_repeated_key and (keys := next(_find_conflicts(json.loads(text, object_pairs_hook=tuple), ()), None)):
        raise DuplicateKeyError(
            f"{location}: the key {'.'.join(keys)!r} appears twice, with different values; expected it once. "
            "Merge the two entries, or delete one."
        )
    return tree


def _find_conflicts(node: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Yield the path of each key that is repeated with another value. In `node`, an object is a tuple of pairs."""
    if isinstance(node, tuple | list):
        first_values: dict[Any, Any] = {}
        for key, value in node if isinstance(node, tuple) else enumerate(node):
            if first_values.setdefault(key, value) is not value and first_values[key] != value:
                yield *keys, str(key)
            yield from _find_conflicts(value, (*keys, str(key)))
