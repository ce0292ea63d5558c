"""The rate, in steps per second, that a file declares in an attribute or a scalar array."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rlds_builders.formats.source_info import SourceInfo

RATE_SECTIONS = ("arrays", "attributes")  # The metadata entries that contain a file's scalars and attributes.
RATE_KEYS = ("fps", "frame_rate", "control_freq", "control_frequency")


def _parse_rate(value: Any) -> float | None:
    rate = value.item() if isinstance(value, np.ndarray | np.generic) and value.size == 1 else value
    is_rate = isinstance(rate, int | float) and not isinstance(rate, bool) and 0 < rate < math.inf
    return float(rate) if is_rate else None


def find_declared_rate(values: Mapping[str, Any]) -> float | None:
    """Return the value of the first key of `RATE_KEYS` that is one positive number in `values`, or None."""
    return next(filter(None, (_parse_rate(values.get(key)) for key in RATE_KEYS)), None)


def find_metadata_rate(metadata: Mapping[str, Any]) -> float | None:
    """Return the rate that the file-level arrays or attributes in `metadata` declare, or None."""
    sections = [section for name in RATE_SECTIONS if isinstance(section := metadata.get(name), dict)]
    return find_declared_rate({key: section[key] for section in sections for key in RATE_KEYS if key in section})


def add_declared_rate(info: SourceInfo, episode_rates: Iterable[float | None] = ()) -> SourceInfo:
    """Return `info` with `schema.fps` set to the rate that all `episode_rates` share.

    If no episode has a rate, the rate in `info.metadata` is used. If `episode_rates` differ, `info` is unchanged.
    """
    rates = set(episode_rates) - {None}
    rates = rates or {find_metadata_rate(info.metadata)}
    if len(rates) > 1 or not (rate := rates.pop()):
        return info
    return info.replace(schema=info.schema.with_fps(rate)).add_notes(
        [f"The data declares a rate of {rate:g} steps per second."]
    )


def replace_rate(values: Mapping[str, Any], old_rate: float | None, fps: float | None) -> dict[str, Any]:
    """Return `values` with `fps` in each of `RATE_KEYS` that equals `old_rate`.

    The stored dtype is kept if it represents `fps` exactly.
    """
    updated_values = dict(values)
    for key in RATE_KEYS:
        if fps and old_rate not in (None, fps) and _parse_rate(values.get(key)) == old_rate:
            rate = np.full(np.shape(values[key]), float(fps))
            cast_rate = rate.astype(np.asarray(values[key]).dtype)
            rate = cast_rate if np.array_equal(cast_rate, rate) else rate
            updated_values[key] = rate if isinstance(values[key], np.ndarray) else rate[()]
    return updated_values
