"""How a split's entry in `dataset_info.json` lists shards, so that a stock TFDS builder stays valid as they grow.

A builder caches the file names and lengths that it read at construction. It reads each file to its end, unless the
requested range ends inside a shard: then it applies `take` to every file. So an open shard with `n` committed records
is listed as two lengths, `n + 1` and `-1`. Their sum is `n`, which ends the split inside the open shard, and TFDS stops
after `n` records however many follow. It never opens a file for the `-1`.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rlds_builders.rlds.dataset_paths import SHARD_TEMPLATE, TFDS_SHARD_TEMPLATE

_GENERATION_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-g%d-{SHARD_INDEX}"


class ShardLengths(NamedTuple):
    record_counts: list[int]  # The number of committed records in each shard.
    has_open_shard: bool  # Whether the last shard may contain bytes after its committed records.


def parse_lengths(entry: Mapping[str, Any]) -> ShardLengths:
    record_counts = [int(listed_length) for listed_length in entry.get("shardLengths", [])]
    if len(record_counts) > 1 and record_counts[-1] == -1:
        return ShardLengths([*record_counts[:-2], record_counts[-2] - 1], True)
    return ShardLengths(record_counts, False)


def format_lengths(record_counts: Sequence[int], has_open_shard: bool) -> list[str]:
    return list(map(str, [*record_counts[:-1], record_counts[-1] + 1, -1] if has_open_shard else record_counts))


def get_template(entry: Mapping[str, Any]) -> str:
    return entry.get("filepathTemplate", TFDS_SHARD_TEMPLATE)


def get_extensible_template(entry: Mapping[str, Any]) -> str:
    """Return a template for the split `entry` that can name additional shards.

    The existing names are preserved if the current template contains a shard index.
    """
    template = get_template(entry).replace("{SHARD_X_OF_Y}", "{SHARD_INDEX}-of-{NUM_SHARDS}")
    if "{SHARD_INDEX}" not in template:
        return SHARD_TEMPLATE
    return template.replace("{NUM_SHARDS}", f"{len(entry.get('shardLengths', [])):05}")


def get_next_generation_template(entry: Mapping[str, Any]) -> str:
    """Return a template whose file names the split `entry` has never listed."""
    generation_match = re.search(r"-g(\d+)-\{SHARD_INDEX\}$", get_template(entry))
    return _GENERATION_TEMPLATE % (int(generation_match[1]) + 1 if generation_match else 2)
