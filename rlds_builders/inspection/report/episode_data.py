"""Converts one episode to the JSON that player.js renders."""

import base64
import math
import sys
from typing import Any

import numpy as np

from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import ABSENT, FINAL_OBSERVATION_NAMES, FLAG_FIELDS
from rlds_builders.episodes.schema import TEXT, Array, Schema, get_mask_path, is_in_group
from rlds_builders.errors import add_error_context, truncate_text
from rlds_builders.formats.instructions import choose_step_instructions, decode_text
from rlds_builders.formats.robot_fields import select_instruction_fields
from rlds_builders.formats.source import ScannedSource
from rlds_builders.inspection.report.histograms import get_dimension_names
from rlds_builders.inspection.value_formatting import format_short_value
from rlds_builders.loading.data_selection import compute_valid_row_mask, select_with_masks
from rlds_builders.loading.statistics.parallel_statistics import is_image_like
from rlds_builders.storage.directory_listing import to_natural_sort_key

_MAX_CHART_LINES = 64
_MAX_TEXT_LENGTH = 1000
_LEADING_FIELD_GROUPS = ("reward", "action", "observation")
# A field whose name ends with one of `_AUXILIARY_SUFFIXES` is collapsed by default.
_AUXILIARY_SUFFIXES = ("discount", "timestamp", "index", "id", "embedding")


class EpisodeDisplayData:
    """The displayable fields of one episode of a scanned source. Its frames are lazy, and are not decoded here."""

    def __init__(self, source: ScannedSource, index: int) -> None:
        self.episode_number = int(source.info.episodes.numbers[index])
        self._headers, self._schema = source.index.headers[[index]], source.schema
        self._instruction_schema = select_instruction_fields(source.schema)
        lazy_fields = source.schema.as_lazy().steps
        fields = {
            path: lazy_fields[path]
            for path in sorted(lazy_fields, key=_get_sort_key)
            if not is_in_group(path, "present", *FLAG_FIELDS)
        }
        self.cameras = {
            path: field for path, field in fields.items() if (field.image or field.codec) and len(field.shape) > 1
        }
        self._curve_paths = [
            path for path, field in fields.items() if field.is_dense and field.row_bytes and not is_image_like(field)
        ]
        self._text_paths = [
            path for path, field in fields.items() if field.dtype == TEXT or path in self._instruction_schema.steps
        ]
        requested_schema = Schema(
            select_with_masks([*self.cameras, *self._curve_paths, *self._text_paths], lazy_fields),
            source.schema.episode,
        )
        with add_error_context(f"{source.path}: episode {self.episode_number}"):
            self.batch = EpisodeBatch.join(source.read([index], requested_schema))

    @property
    def length(self) -> int:
        return int(self.batch.lengths[0])

    @property
    def line_count(self) -> int:
        """The total number of lines in all charts."""
        return sum(min(_MAX_CHART_LINES, math.prod(self.batch.steps[path].shape[1:])) for path in self._curve_paths)

    def select_steps(self, step_count: int) -> Array:
        """Return about `step_count` evenly spaced steps, plus the last action's step and each chart's extremes."""
        steps = select_spaced_indices(self.length, step_count)
        return np.union1d(steps, [max(0, steps[-1] - 1), *self._find_extreme_steps()])

    def _find_extreme_steps(self) -> list[int]:
        """Return the steps at which each chart has its minimum and its maximum."""
        step_indices = []
        for path in self._curve_paths:
            rows = columns.flatten_rows(self.batch.steps[path])[:, :_MAX_CHART_LINES]
            step_indices += [int(flat_index) // rows.shape[1] for flat_index in (rows.argmin(), rows.argmax())]
        return step_indices

    def to_json(self, steps: Array | None = None) -> dict[str, Any]:
        """Return the episode as JSON for player.js.

        If `steps` is set, it must ascend from 0. The curves then contain only those steps, and the minimum and maximum
        of each interval between them.
        """
        header, rows = self._headers[0], slice(None) if steps is None else steps
        changes_by_path = {
            path: _find_text_changes(self.batch.steps[path][rows], self._get_text_limit(path))
            for path in self._text_paths
        }
        episode_texts = {
            path: _format_text(column[0], self._get_text_limit(path))
            for path, column in self.batch.episode.items()
            if not is_in_group(path, "ending", "invalid", "present")
            and np.all(self.batch.episode.get(get_mask_path(path), True))
        }
        changes_by_path |= {path: [(0, text)] for path, text in episode_texts.items() if path not in changes_by_path}
        instructions = choose_step_instructions(self.batch, self._instruction_schema)[rows]
        instruction_changes = _find_text_changes(instructions, sys.maxsize) if instructions.astype(bool).any() else None
        instruction_paths = self._instruction_schema.steps | self._instruction_schema.episode
        changes_by_path.pop(
            next(
                (
                    path
                    for path in instruction_paths
                    if path in changes_by_path and changes_by_path[path] == instruction_changes
                ),
                "",
            ),
            None,
        )
        return {
            "number": self.episode_number,
            "length": self.length,
            "steps": None if steps is None else steps.tolist(),
            "fps": self._schema.fps,
            "endings": [name for name in ("terminated", "truncated", "invalid") if header[name]],
            "finalObservation": None if header["final"] == ABSENT else FINAL_OBSERVATION_NAMES[header["final"]],
            "instruction": instruction_changes,
            "cameras": [{"path": path} for path in self.cameras],
            "curves": [self._encode_curve(path, steps) for path in self._curve_paths],
            "texts": [
                {"path": path, "changes": changes, "folded": _is_auxiliary_field(path)}
                for path, changes in changes_by_path.items()
            ],
        }

    def _get_text_limit(self, path: str) -> int:
        """Return how many characters of the field `path` are shown. An instruction is never truncated."""
        is_instruction = path in self._instruction_schema.steps or path in self._instruction_schema.episode
        return sys.maxsize if is_instruction else _MAX_TEXT_LENGTH

    def _encode_curve(self, path: str, steps: Array | None) -> dict[str, Any]:
        field, rows = self._schema.steps[path], columns.flatten_rows(self.batch.steps[path])
        is_real = compute_valid_row_mask(path, self.batch.steps, self._headers)
        values = rows[:, :_MAX_CHART_LINES].astype("<f4" if np.can_cast(rows.dtype, np.float32) else "<f8")
        values[~is_real] = np.nan
        arrays = {"values": values, "real": is_real}
        if steps is not None and len(steps) < self.length:
            finite_values = np.where(np.isfinite(values), values, np.nan)
            arrays = {name: array[steps] for name, array in arrays.items()}
            arrays |= {"lows": np.fmin.reduceat(finite_values, steps), "highs": np.fmax.reduceat(finite_values, steps)}
        return {
            "path": path,
            "names": get_dimension_names(field, values.shape[1]),
            "dimensions": rows.shape[1],
            "folded": _is_auxiliary_field(path),
            "bits": 8 * values.itemsize,
        } | {name: base64.b64encode(array.T.tobytes()).decode() for name, array in arrays.items()}


def select_spaced_indices(length: int, max_count: int) -> Array:
    """Return at most `max_count` evenly spaced indices below `length`, including the first and the last."""
    return np.unique(np.linspace(0, length - 1, min(length, max_count)).round().astype(np.int64))


def _get_sort_key(path: str) -> tuple[int, list[str | int]]:
    group_ranks = (rank for rank, group in enumerate(_LEADING_FIELD_GROUPS) if is_in_group(path, group))
    return next(group_ranks, len(_LEADING_FIELD_GROUPS)), to_natural_sort_key(path)


def _is_auxiliary_field(path: str) -> bool:
    return is_in_group(path, "next_observation") or path.replace("/", "_").rpartition("_")[2] in _AUXILIARY_SUFFIXES


def _find_text_changes(column: Array, max_length: int) -> list[tuple[int, str]]:
    """Return (row, text) for the first row of `column` and for each row that differs from the previous one."""
    rows = [0, *(columns.find_differing_rows(column[:-1], column[1:]) + 1).tolist()]
    return [(row, _format_text(column[row], max_length)) for row in rows[: len(column)]]


def _format_text(value: Any, max_length: int) -> str:
    if isinstance(value, np.ndarray) and value.shape == (1,):
        value = value[0]
    return (
        truncate_text(decode_text(value), max_length)
        if isinstance(value, str)
        else format_short_value(value, _MAX_TEXT_LENGTH)
    )
