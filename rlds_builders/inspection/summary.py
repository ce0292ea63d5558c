"""`Summary`, the result of `rb.inspect`, and its text and JSON output."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rich.filesize import decimal

from rlds_builders.episodes.headers import FINAL_OBSERVATION_NAMES, count_actions
from rlds_builders.episodes.schema import Array, Field, Schema, flatten_tree
from rlds_builders.errors import escape_unprintable
from rlds_builders.inspection.value_formatting import format_short_value, to_json_value

_MAX_PRINTED_METADATA_ENTRIES = 20


@dataclass(frozen=True, eq=False)
class Summary:
    """The result of `inspect`. It prints as a short text summary.

    Attributes:
        format: the name of the format, or None for an in-memory dataset.
        size: the total size of the files, in bytes.
        episodes: the number of episodes.
        returns: the return of each episode, or None if the dataset has no scalar reward.
    """

    path: Path
    format: str | None
    size: int
    splits: dict[str, int]
    schema: Schema
    metadata: dict[str, Any]
    notes: list[str]
    headers: Array
    returns: Array | None

    @property
    def episodes(self) -> int:
        return len(self.headers)

    @property
    def steps(self) -> int:
        """The number of stored steps, including padding steps."""
        return int(self.headers["length"].sum())

    @property
    def actions(self) -> int:
        return int(self.lengths.sum())

    @property
    def lengths(self) -> Array:
        """The number of actions in each episode."""
        return count_actions(self.headers)

    @property
    def endings(self) -> dict[str, int]:
        """The number of episodes with each ending. An episode that is terminated and truncated counts in both."""
        terminated, truncated = self.headers["terminated"], self.headers["truncated"]
        masks = {"terminated": terminated, "truncated": truncated, "both": terminated & truncated}
        masks |= {"neither": ~(terminated | truncated), "invalid": self.headers["invalid"]}
        return {name: int(mask.sum()) for name, mask in masks.items()}

    @property
    def final_observations(self) -> dict[str, int]:
        episode_counts = np.bincount(self.headers["final"], minlength=len(FINAL_OBSERVATION_NAMES))
        return dict(zip(FINAL_OBSERVATION_NAMES, episode_counts.tolist(), strict=True))

    def to_json(self) -> dict[str, Any]:
        """Return the summary as JSON-serializable values, with None for NaN and infinity."""
        fields_by_level = {"steps": self.schema.steps, "episode": self.schema.episode}
        return {
            "path": str(self.path),
            "format": self.format,
            "episodes": self.episodes,
            "steps": self.steps,
            "actions": self.actions,
            "bytes": self.size,
            "splits": self.splits,
            "endings": self.endings,
            "final_observations": self.final_observations,
            "lengths": to_json_value(summarize_values(self.lengths)),
            "returns": to_json_value(summarize_values(self.returns)),
            "schema": {
                level: {path: _describe_field(field) for path, field in fields.items()}
                for level, fields in fields_by_level.items()
            },
            "metadata": to_json_value(self.metadata),
            "notes": self.notes,
        }

    def __repr__(self) -> str:
        return f"Summary({str(self.path)!r}, {self.episodes:,} episodes, {self.steps:,} steps; print() shows the rest)"

    def __str__(self) -> str:
        return "\n".join(map(escape_unprintable, self._format_lines()))

    def _format_lines(self) -> Iterator[str]:
        yield f"{self.path} ({self.format}, {decimal(self.size)})" if self.format else str(self.path)
        overview_rows = {
            "episodes": f"{self.episodes:,} ({_format_numbers(self.splits)})",
            "steps": f"{self.steps:,}, of which {self.actions:,} have an action",
            "endings": _format_numbers(_drop_zero_counts(self.endings)),
            "final observation": _format_numbers(_drop_zero_counts(self.final_observations)),
            "length in actions": _format_numbers(summarize_values(self.lengths)),
            "return": _format_numbers(summarize_values(self.returns)),
        }
        yield from _align_rows(overview_rows)
        metadata = {path: format_short_value(value) for path, value in flatten_tree(self.metadata).items()}
        if (omitted_count := len(metadata) - _MAX_PRINTED_METADATA_ENTRIES) > 0:
            metadata = dict(list(metadata.items())[:_MAX_PRINTED_METADATA_ENTRIES]) | {
                "...": f"{omitted_count:,} more, which the JSON output includes"
            }
        sections: dict[str, Any] = {"Step fields": self.schema.steps, "Episode fields": self.schema.episode}
        for title, rows in (sections | {"Metadata": metadata}).items():
            yield from ["", title, *_align_rows(rows)] if rows else []
        yield from ["", *self.notes] if self.notes else []


def summarize_values(values: Array | None) -> dict[str, float] | None:
    """Return the min, median, mean, std and max of `values`, or None if there are no values."""
    if values is None or not len(values):
        return None
    with np.errstate(all="ignore"):
        reducers = {"min": np.min, "median": np.median, "mean": np.mean, "std": np.std, "max": np.max}
        return {name: reducer(values).item() for name, reducer in reducers.items()}  # type: ignore[operator]


def _describe_field(field: Field) -> dict[str, Any]:
    return {"dtype": field.dtype, "shape": list(field.shape), "image": field.image, "codec": field.codec}


def _format_numbers(values_by_name: dict[str, Any] | None) -> str:
    named_values = (values_by_name or {}).items()
    return ", ".join(
        f"{name} {value:,}" if isinstance(value, int) else f"{name} {value:,.6g}" for name, value in named_values
    )


def _drop_zero_counts(episode_counts: dict[str, int]) -> dict[str, int]:
    return {name: episode_count for name, episode_count in episode_counts.items() if episode_count}


def _align_rows(rows: dict[str, Any]) -> Iterator[str]:
    name_width = max(map(len, rows))
    return (f"  {name:{name_width}}  {value}" for name, value in rows.items() if str(value))
