"""Conversion of stored numbers to boolean flags."""

import numpy as np

from rlds_builders.episodes.schema import Array
from rlds_builders.errors import DataError


def as_flags(key: str, values: Array, first_row: int = 0) -> Array:
    """Return `values != 0`. Raise `DataError` for NaN, which does not specify whether an episode ends."""
    if values.dtype.kind == "f" and (is_nan := np.isnan(values)).any():
        row_index = first_row + np.argwhere(np.atleast_1d(is_nan))[0, 0]
        raise DataError(
            f"{key}: expected 0 or 1 in row {row_index}, found NaN. Set it to 1 if the episode ends there, and to 0 "
            "otherwise."
        )
    flags: Array = values != 0
    return flags
