"""Checking a requested frame rate against the declared or measured rate of a source."""

import math
from contextlib import suppress

import numpy as np

from rlds_builders.episodes.schema import Schema
from rlds_builders.errors import DataError, UsageError
from rlds_builders.formats import key_aliases
from rlds_builders.formats.source import Source
from rlds_builders.option_syntax import format_flags, format_options

_DECLARED_RATE_TOLERANCE = 0.01  # Relative, so that `fps` 30 is accepted for a declared 29.97.
_MEASURED_RATE_TOLERANCE = 0.1  # A recorder's loop often runs somewhat slower than its nominal rate.
_TICKS_PER_SECOND = (1, 1e3, 1e6, 1e9)
_MIN_RATE, _MAX_RATE = 1.0, 1000.0  # At most one unit in `_TICKS_PER_SECOND` yields a rate in this range.


def require_same_rate(source: Source, fps: float) -> None:
    """Raise `UsageError` if the metadata or the timestamps of `source` indicate a rate other than `fps`."""
    if source.schema.fps:
        rate, rate_origin, tolerance = source.schema.fps, "the dataset has", _DECLARED_RATE_TOLERANCE
    elif measurement := _measure_rate(source):
        rate, rate_origin, tolerance = measurement[1], f"field {measurement[0]} shows", _MEASURED_RATE_TOLERANCE
    else:
        return
    if math.isclose(rate, fps, rel_tol=tolerance):
        return
    stride = max(2, round(rate / fps))
    resampling_options = {"every": stride} | ({} if source.schema.fps else {"fps": round(rate, 2)})
    raise UsageError(
        f"{source.path}: fps is {fps:g}, but {rate_origin} {rate:.4g} steps per second, so its motion would change "
        "speed.\n"
        f"  To resample to {rate / stride:.4g}, convert with {format_flags(**resampling_options)} instead.\n"
        f"  If {rate:.4g} is wrong and {fps:g} is its true rate, add {format_options({'correct_fps': True})}."
    )


def _measure_rate(source: Source) -> tuple[str, float] | None:
    """Return the path of a clock field of `source` and the rate measured from it in the first episode, or None."""
    clock_fields = {
        path: field
        for path, field in source.schema.steps.items()
        if field.is_scalar_like and key_aliases.normalize_name(path.rpartition("/")[2]) in key_aliases.CLOCK_KEYS
    }
    if not clock_fields or not len(source):
        return None
    with suppress(DataError):  # The later pass that reads this episode reports the error, or skips the episode.
        for path, column in next(source.read([0], Schema(clock_fields))).steps.items():
            intervals = np.diff(column.ravel()[:-1].astype(np.float64))  # The last step may be a padding step.
            # An `interval` of 1 indicates a step counter, not a clock.
            if len(intervals) and (interval := float(np.median(intervals))) > 0 and interval != 1:
                for rate in (ticks_per_second / interval for ticks_per_second in _TICKS_PER_SECOND):
                    if _MIN_RATE <= rate < _MAX_RATE:
                        return path, rate
    return None
