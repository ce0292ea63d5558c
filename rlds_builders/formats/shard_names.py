"""Shard file names such as `data-00003-of-00050`, and parsing of the `shards` option."""

import re
from collections.abc import Sequence

from rlds_builders.errors import UsageError

ShardSelection = str | int | Sequence[int]


MAX_SHARDS = 99_999


def format_shard_name(prefix: str, shard_index: int, shard_count: int) -> str:
    return f"{prefix}-{shard_index:05}-of-{shard_count:05}"


def parse_shard_selection(selection: ShardSelection, shard_count: int) -> list[int]:
    """Return the sorted shard indices in a `selection` such as `3`, `[0, 2]` or `"0-4,7"`."""
    text = ",".join(map(str, selection)) if isinstance(selection, list | tuple | range) else str(selection)
    shard_indices: set[int] = set()
    for item in re.split("[,+]", text):
        match = re.fullmatch(r"\s*([0-9]{1,5})\s*(?:-\s*([0-9]{1,5})\s*)?", item)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < shard_count:
            raise UsageError(
                f"shards: expected numbers or ranges from 0 to {shard_count - 1}, like 0-4,7; found {item!r}."
            )
        shard_indices.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(shard_indices)
