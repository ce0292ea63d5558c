"""The size limit for arrays that have no step axis. They become metadata, which is kept entirely in memory."""

import math
import os
from collections.abc import Mapping
from typing import Any

from rlds_builders.errors import DataError, UsageError
from rlds_builders.option_syntax import format_options

_LIMIT_VARIABLE = "RLDS_BUILDERS_MAX_METADATA_MB"
_DEFAULT_LIMIT_MB = 64


def compute_array_bytes(shape: tuple[int, ...] | None, dtype: Any) -> int:
    return math.prod(shape or ()) * int(dtype.itemsize)


def require_within_metadata_limit(sizes: Mapping[str, int]) -> None:
    """Raise `DataError` if `sizes`, the bytes by key of one file's or episode's metadata arrays, exceed the limit.

    Call this function before reading any of those arrays.
    """
    limit_mb = os.environ.get(_LIMIT_VARIABLE) or str(_DEFAULT_LIMIT_MB)
    if not limit_mb.isdecimal():
        raise UsageError(f"{_LIMIT_VARIABLE} must be an integer count of megabytes, not {limit_mb!r}.")
    if (total_bytes := sum(sizes.values())) > int(limit_mb) * 10**6:
        largest_key = max(sizes, key=sizes.__getitem__)
        raise DataError(
            f"{largest_key}: expected at most {limit_mb} MB of arrays without a row for each step, which "
            f"become metadata, found {math.ceil(total_bytes / 1e6):,} MB. To skip this array, pass "
            f"{format_options({'ignore': largest_key})}. To load them all into memory, increase the "
            f"environment variable {_LIMIT_VARIABLE}."
        )
