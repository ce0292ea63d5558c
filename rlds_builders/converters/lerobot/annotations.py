"""Updating annotations that refer to a timestamp or a row index, after an episode's rows are renumbered."""

import json
from contextlib import suppress

import numpy as np

from rlds_builders.episodes import arrow, columns
from rlds_builders.episodes.schema import Array

PERSISTENT_LANGUAGE = "language_persistent"
SUB_TASKS = "episode_metadata/sub_tasks"


def remap_language_timestamps(column: Array, source_timestamps: Array, written_timestamps: Array) -> Array:
    """Return `column`, the `language_persistent` of one episode, with its times mapped to `written_timestamps`.

    Each entry becomes active at the same step as it did with `source_timestamps`.
    """
    source_timestamps, written_timestamps = source_timestamps.ravel(), written_timestamps.ravel()

    def remap_entries(text: str) -> str:
        with suppress(ValueError, TypeError, KeyError):  # Text that does not have LeRobot's structure is unchanged.
            entries = json.loads(text)
            for entry in entries:
                if (is_active := source_timestamps >= np.float32(entry["timestamp"])).any():
                    entry["timestamp"] = float(written_timestamps[is_active.argmax()])
                else:  # The entry starts after the last step.
                    entry["timestamp"] += float(written_timestamps[-1] - source_timestamps[-1])
            return arrow.format_json(entries)
        return text

    remapped_texts = {text: remap_entries(text) for text in set(column)}
    return columns.to_object_array(remapped_texts[text] for text in column)


def remap_sub_task_spans(text: str, frame_indices: Array) -> str:
    """Return GR00T's `sub_tasks` JSON `text`, renumbered for the remaining `frame_indices`. Empty spans are removed."""
    with suppress(ValueError, TypeError, KeyError):  # Text that does not have GR00T's structure is unchanged.
        spans = [
            span | {key: int((frame_indices < span[key]).sum()) for key in ("start", "end")}
            for span in json.loads(text)
        ]
        return arrow.format_json([span for span in spans if span["start"] < span["end"]])
    return text
