"""Updating LeRobot's metadata and timestamps for a new frame rate."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlds_builders.building.execution import Execution
from rlds_builders.building.source_scan import scan_source
from rlds_builders.converters.lerobot.annotations import PERSISTENT_LANGUAGE, remap_language_timestamps
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.schema import TEXT, Array, Field, Schema
from rlds_builders.formats.source import ScannedSource, Source
from rlds_builders.formats.transform import ScannedTransform

_TIMESTAMP = "timestamp"


class RetimedSource(ScannedTransform):
    """`source` with its timestamps, and the annotations that refer to them, multiplied by `factor`."""

    def __init__(self, source: ScannedSource, factor: float) -> None:
        self._factor = factor
        super().__init__(source)

    def copies_field(self, path: str | None) -> bool:
        return path not in (None, _TIMESTAMP, PERSISTENT_LANGUAGE)

    def read_batch(self, indices: Array, schema: Schema, threads: int) -> EpisodeBatch:
        fields = schema.steps | {_TIMESTAMP: self.schema.steps[_TIMESTAMP]}
        batch = EpisodeBatch.join(self.parent.read(indices, Schema(fields, schema.episode), threads))
        old_timestamps = batch.steps[_TIMESTAMP]
        new_timestamps = batch.steps[_TIMESTAMP] = (old_timestamps.astype(np.float64) * self._factor).astype(
            old_timestamps.dtype
        )
        if fields.get(PERSISTENT_LANGUAGE) == Field(TEXT):
            column = batch.steps[PERSISTENT_LANGUAGE] = batch.steps[PERSISTENT_LANGUAGE].copy()
            for span in map(slice, batch.starts, batch.starts + batch.lengths):
                column[span] = remap_language_timestamps(column[span], old_timestamps[span], new_timestamps[span])
        return batch

    def compute_cache_key(self) -> Any:
        key = super().compute_cache_key()
        return key and [key, self._factor]


def update_frame_rate(source: Source, info: Mapping[str, Any], execution: Execution) -> Source:
    """Return `source` with each frame rate in `info`, the contents of its info.json, set to `source.schema.fps`.

    Resampled steps already have correct timestamps. If the rate was corrected instead, the timestamps are scaled.
    """
    fps = source.schema.fps
    # A merged dataset has a top-level `metadata["fps"]`, but no `metadata["info"]` if its inputs' `info` differ.
    if not fps or (old_fps := float(info.get("fps", source.info.metadata.get("fps", fps)))) == fps:
        return source
    info = copy.deepcopy(dict(info)) | {"fps": fps} if info else {}
    for feature in info.get("features", {}).values():
        for entry in filter(None, (feature, feature.get("info"), feature.get("video_info"))):
            entry |= {key: fps for key in ("fps", "video.fps") if key in entry}
    metadata: dict[str, Any] = (
        source.info.metadata
        | ({"info": info} if info else {})
        | ({"fps": fps} if "fps" in source.info.metadata else {})
    )
    if _has_timestamps_at_rate(source, old_fps, fps):
        source = RetimedSource(scan_source(source, execution), factor := old_fps / fps)
        match metadata:
            case {"stats": {"timestamp": dict() as timestamp_statistics} as statistics}:
                scaled_statistics = {
                    name: np.multiply(timestamp_statistics[name], factor).tolist()
                    for name in timestamp_statistics.keys() - {"count"}
                }
                metadata["stats"] = statistics | {_TIMESTAMP: timestamp_statistics | scaled_statistics}
    return source.with_info(metadata=metadata)


def _has_timestamps_at_rate(source: Source, fps: float, other_fps: float) -> bool:
    """Return whether the median timestamp interval of `source` is closer to `1 / fps` than to `1 / other_fps`.

    Only the largest episode is read.
    """
    field = source.schema.steps.get(_TIMESTAMP)
    if not (field and field.is_scalar_like and field.is_float and len(source)):
        return False
    (episode,) = source.read([int(source.info.episodes.sizes.argmax())], Schema({_TIMESTAMP: field}))
    intervals = np.diff(episode.steps[_TIMESTAMP].ravel().astype(np.float64))
    median_interval = np.median(intervals) if len(intervals) else np.nan
    return bool(median_interval > 0 and abs(median_interval - 1 / fps) < abs(median_interval - 1 / other_fps))
