"""The location of each field in a Minari export, and the conversion of its arrays back to steps."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlds_builders.converters.minari.episode_store import FLAG_KEYS, is_per_action
from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import ABSENT, count_actions, create_standard_batch
from rlds_builders.episodes.schema import Array, Field, get_mask_path
from rlds_builders.formats.patch import NativeFields
from rlds_builders.transforms.stored_statistics import REWARD_STATISTICS

RowsWithCounts = tuple[Array, Array]  # The concatenated rows of an array, and the row count of each episode.


def count_transitions(headers: Array) -> Array:
    """Return the number of exported actions for each of `headers`. An episode with 0 exported actions is omitted.

    Minari requires an observation after every action. A missing final observation is synthesized as zeros if the
    episode terminated, because no value is bootstrapped from a terminal state. Otherwise the last action is dropped.
    """
    return np.maximum(0, headers["length"] - 1 + ((headers["final"] == ABSENT) & headers["terminated"]))


def is_last_action_dropped(headers: Array) -> Array:
    """Return, for each of `headers`, whether the episode is exported without its last action."""
    transition_counts = count_transitions(headers)
    return (transition_counts > 0) & (transition_counts < count_actions(headers))


def _count_transitions_if_complete(headers: Array) -> Array:
    return np.where(is_last_action_dropped(headers), 0, count_transitions(headers))


def _count_steps(headers: Array) -> Array:
    return np.where(count_transitions(headers) > 0, headers["length"], 0)


def assign_episode_numbers(headers: Array) -> Array:
    """Return the Minari episode number for each of `headers`, or -1 for an episode that is omitted."""
    is_exported = count_transitions(headers) > 0
    return np.where(is_exported, np.cumsum(is_exported) - 1, -1)


def mask_leading_steps(lengths: Array, leading_counts: Array) -> Array:
    """Return a step mask for episodes with `lengths` that selects the first `leading_counts[i]` steps of episode i."""
    run_lengths = np.stack([leading_counts, lengths - leading_counts], axis=1).ravel()
    return np.repeat(np.tile([True, False], len(lengths)), run_lengths)


@dataclass(frozen=True)
class MinariExportLayout:
    """The location of each field in an export. The attribute names are keys of the export manifest."""

    paths: dict[str, str | None]  # The field path of each array by key, or None if the array is synthesized.
    attributes: dict[str, str]  # The episode fields that are read back from attributes, by attribute name.
    shown: list[str]  # The attributes and arrays that are written for Minari's users and never read back.
    marks_cuts: bool  # Whether an episode with no ending is marked as truncated.

    def to_tree(self) -> dict[str, Any]:
        return dict(vars(self))

    def get_native_fields(self) -> NativeFields:
        """Return a `NativeFields` that maps each path in `self.paths` and `self.attributes` to a count function.

        Each function counts, per episode, the rows that Minari stores natively. `discount` and `FLAG_KEYS` are omitted.
        """
        key_by_path = {
            path: key for key, path in self.paths.items() if path and path != "discount" and key not in FLAG_KEYS
        }
        step_count_functions = {
            path: count_transitions if is_per_action(key) else _count_steps for path, key in key_by_path.items()
        }
        episode_count_functions = {
            path: _count_transitions_if_complete if name in REWARD_STATISTICS else count_transitions
            for name, path in self.attributes.items()
        }
        return NativeFields(step_count_functions, episode_count_functions)

    def compute_ending_flags(self, headers: Array) -> dict[str, Array]:
        """Return the `terminations` and `truncations` value at the last action of each of `headers`."""
        return {
            "terminations": headers["terminated"],
            "truncations": headers["truncated"] | (self.marks_cuts & ~headers["terminated"]),
        }

    def rebuild_batch(
        self, headers: Array, arrays: Mapping[str, RowsWithCounts], fields: Mapping[str, Field]
    ) -> EpisodeBatch:
        """Return a batch with `headers` and `fields`, rebuilt from `arrays`, by key.

        If an array has fewer rows than its episode, its `row_counts` determine the field's presence mask.
        """
        batch = create_standard_batch(headers)
        stored_paths = set(self.paths.values())
        for key, (rows, row_counts) in arrays.items():
            if (path := self.paths[key]) is None:
                continue
            has_row = mask_leading_steps(batch.lengths, row_counts)
            if path == "discount" and fields[path].is_dense and not fields[path].shape:
                batch.steps[path] = batch.steps[path].astype(rows.dtype)
                batch.steps[path][has_row] = rows
            else:
                batch.steps[path] = columns.scatter_rows(rows, has_row, fields[path])
            if get_mask_path(path) in fields and get_mask_path(path) not in stored_paths:
                batch.steps[get_mask_path(path)] = has_row
        return batch
