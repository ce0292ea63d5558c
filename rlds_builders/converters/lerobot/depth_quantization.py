"""Mapping the quantized levels of a depth video to millimeters."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlds_builders.episodes import images
from rlds_builders.episodes.schema import Array, Field
from rlds_builders.episodes.video import DepthEncoding
from rlds_builders.errors import DataError

_DEFAULT_SCALE = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}  # LeRobot's defaults, in meters.
_LEROBOT_BIT_DEPTH = 12


def infer_depth_encoding(
    key: str, feature: Mapping[str, Any], bit_depth: int, is_grayscale: bool
) -> DepthEncoding | None:
    """Return the depth encoding for the info.json entry `feature` and the video's pixel format, or None for color."""
    sections = (section for name in ("video_info", "info") if isinstance(section := feature.get(name), dict))
    info = {name.removeprefix("video."): value for section in sections for name, value in section.items()}
    declared_scale = {name: info[name] for name in _DEFAULT_SCALE if info.get(name) is not None}
    if info.get("is_depth_map") and (declared_scale or bit_depth == _LEROBOT_BIT_DEPTH):
        return DepthEncoding(
            _compute_millimeter_table(key, bit_depth, _DEFAULT_SCALE | declared_scale), _DEFAULT_SCALE | declared_scale
        )
    is_depth_camera = info.get("is_depth_map") or not images.is_jpeg_compatible(key, Field("uint8"))
    return DepthEncoding() if bit_depth > 8 and (is_grayscale or is_depth_camera) else None


def _compute_millimeter_table(key: str, bit_depth: int, scale: Mapping[str, Any]) -> Array:
    """Return the distance in millimeters for each level of `bit_depth` bits, as uint16 if it fits, or else float32."""
    depth_min, depth_max, shift = scale["depth_min"], scale["depth_max"], scale["shift"]
    are_numbers = all(isinstance(value, int | float) and np.isfinite(value) for value in (depth_min, depth_max, shift))
    if not (are_numbers and 0 <= depth_min < depth_max and (depth_min + shift > 0 or not scale["use_log"])):
        raise DataError(
            f"{key}: depth_min is {depth_min!r}, depth_max is {depth_max!r} and shift is {shift!r}; expected 0 <= "
            "depth_min < depth_max and depth_min + shift > 0. Correct them in meta/info.json."
        )
    level_count = 1 << bit_depth
    depths_in_meters = (
        np.geomspace(depth_min + shift, depth_max + shift, level_count) - shift
        if scale["use_log"]
        else np.linspace(depth_min, depth_max, level_count)
    )
    depths_in_millimeters: Array = 1000 * depths_in_meters
    return (
        np.rint(depths_in_millimeters).astype(np.uint16)
        if depths_in_millimeters[-1] <= np.iinfo(np.uint16).max
        else depths_in_millimeters.astype(np.float32)
    )
