"""Detection of stored next observations that duplicate the observations, so that a reader can omit them."""

import numpy as np

from rlds_builders.episodes import columns
from rlds_builders.episodes.schema import Array

_NO_ROWS = np.zeros(0, np.int64)


def is_shifted_copy(next_observations: Array, following_observations: Array, last_rows: Array = _NO_ROWS) -> bool:
    """Return whether `next_observations` and `following_observations` are bitwise equal, except at `last_rows`.

    `last_rows` are the last rows of episodes, whose following observation belongs to the next episode.
    """
    last_rows = last_rows[last_rows < len(next_observations)]
    if next_observations.dtype.hasobject:
        return bool(np.isin(columns.find_differing_rows(next_observations, following_observations), last_rows).all())
    unsigned_dtype = f"u{next_observations.itemsize}"
    is_unequal = next_observations.view(unsigned_dtype) != following_observations.view(unsigned_dtype)
    is_unequal[last_rows] = False  # Faster than listing the differing rows, because every last row differs.
    return not is_unequal.any()
