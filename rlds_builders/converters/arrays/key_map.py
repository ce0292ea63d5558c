"""The mapping from the keys of a tree of arrays to the fields of an episode."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlds_builders.converters.arrays import demo_trees as trees
from rlds_builders.converters.arrays.demo_scan import ValueLocation
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import RECORDED
from rlds_builders.episodes.next_observations import is_shifted_copy
from rlds_builders.episodes.rollout import Rollout, assemble_batch
from rlds_builders.episodes.schema import Array, Field, Schema, get_mask_path, is_in_group
from rlds_builders.errors import SchemaMismatchError
from rlds_builders.formats import key_aliases
from rlds_builders.storage.hdf5_groups import GroupContents


@dataclass
class KeyMap:
    """The location of each field in a tree of arrays. The attribute names are JSON keys in the export manifest."""

    steps: dict[str, str] = dataclasses.field(default_factory=dict)  # The key of each step field, by path.
    # Maps each observation path to the key of its next observations, whose last row is the final observation.
    finals: dict[str, str] = dataclasses.field(default_factory=dict)
    episode: dict[str, ValueLocation] = dataclasses.field(default_factory=dict)

    def is_next_redundant(self, path: str) -> bool:
        """Return whether the next observation of `path` is omitted from the fields because it is a shifted copy."""
        return path in self.finals and f"next_{path}" not in self.steps

    def pair_next_observations(self, is_compatible: Callable[[str, str], bool]) -> None:
        """Assume that each next observation is a shifted copy of its observation, if `is_compatible(key, next_key)`."""
        for path, key in list(self.steps.items()):
            if (
                is_in_group(path, "observation")
                and f"next_{path}" in self.steps
                and is_compatible(key, self.steps[f"next_{path}"])
            ):
                self.finals[path] = self.steps.pop(f"next_{path}")

    def with_next_observations(self, paths: Collection[str]) -> tuple["KeyMap", list[str]]:
        """Return a copy in which the next observations of `paths` are step fields, and notes that report it."""
        next_keys = {f"next_{path}": key for path, key in self.finals.items() if path in paths}
        notes = [f"Kept {', '.join(next_keys)}, since the values differ from the following step's observation."] * bool(
            next_keys
        )
        return dataclasses.replace(self, steps=self.steps | next_keys), notes

    def describe_mapping(self, headers: Array) -> list[str]:
        """Return the summary notes on how the keys map to step fields, for episodes with `headers`."""
        key_path_pairs = dict.fromkeys(_strip_common_suffix(key, path) for path, key in self.steps.items())
        notes = [f"Steps: {', '.join(key if key == path else f'{key} as {path}' for key, path in key_path_pairs)}."]
        if (headers["final"] == RECORDED).any():
            notes.append("Each final observation is an additional step with a zero action.")
        if flag_keys := [key for key in self.steps.values() if key in key_aliases.ENDING_KEYS]:
            notes.append(f"Only the last row of {', '.join(flag_keys)} determines how an episode ends.")
        return notes

    def get_step_keys(self, path: str, arrays: Mapping[str, Any], final_kind: int) -> list[str]:
        """Return the keys in `arrays` that store the step field at `path`: `steps[path]`, then any `finals[path]`."""
        if self.steps.get(path) not in arrays:
            return []
        has_final_row = final_kind == RECORDED and self.finals.get(path) in arrays
        return [self.steps[path], self.finals[path]] if has_final_row else [self.steps[path]]

    def iter_segments(
        self,
        path: str,
        arrays: Sequence[Any],
        check_next: bool,
        rows_per_segment: int | None = None,
        row_range: slice = slice(None),
    ) -> Iterator[Array]:
        """Yield the rows `row_range` of the step field at `path`, `rows_per_segment` at a time.

        `arrays` has the array of each key that `get_step_keys` returns. If `check_next`, raise `SchemaMismatchError`
        where omitted next observations are not a shifted copy.
        """
        array, *next_arrays = arrays
        first_row, stop, _ = row_range.indices(len(array) + len(next_arrays))
        rows_per_segment = rows_per_segment or max(1, len(array))
        for start in range(first_row, min(stop, len(array)), rows_per_segment):
            segment = trees.to_column(array[start : min(start + rows_per_segment, stop)])
            if check_next and next_arrays and self.is_next_redundant(path):
                next_rows = trees.to_column(next_arrays[0][max(0, start - 1) : start + len(segment) - 1])
                if not is_shifted_copy(next_rows, segment[len(segment) - len(next_rows) :]):
                    raise SchemaMismatchError(
                        f"{self.finals[path]!r} is not a shifted copy of {self.steps[path]!r}, unlike in earlier "
                        "episodes."
                    )
            yield segment
        if stop > len(array):
            yield trees.to_column(next_arrays[0][len(array) - 1 :])

    def build_rollout(
        self,
        contents: GroupContents,
        episode_id: str,
        header: Any,
        requested_schema: Schema,
        loaded_columns: dict[str, Array],
        check_next: bool = False,
    ) -> Rollout:
        """Return the rollout in `contents`, with the fields whose values or masks are in `requested_schema`.

        The step fields in `loaded_columns` are not read again. `check_next` is passed to `iter_segments`.
        """
        step_columns: dict[str, Any] = dict(loaded_columns)
        for path in self.steps:
            keys = [] if path in loaded_columns else self.get_step_keys(path, contents.arrays, header["final"])
            arrays = [contents.arrays[key] for key in keys]
            if arrays and path in requested_schema.steps and len(arrays[0]):
                first_segment, *later_segments = self.iter_segments(path, arrays, check_next)
                step_columns[path] = (
                    np.concatenate([first_segment, *later_segments]) if later_segments else first_segment
                )
            elif arrays and get_mask_path(path) in requested_schema.steps:
                step_columns[path] = range(len(arrays[0]) + len(arrays) - 1)  # The presence mask needs only the length.
        values_by_location = trees.index_by_location(contents)
        episode_values = {
            path: trees.to_single_row(values_by_location[location])[0]
            for path, location in self.episode.items()
            if location in values_by_location
            and (path in requested_schema.episode or get_mask_path(path) in requested_schema.episode)
        }
        flags = {name: bool(header[name]) for name in ("terminated", "truncated", "invalid")}
        return Rollout(episode_id, int(header["length"]), int(header["final"]), step_columns, episode_values, **flags)

    def assemble_stored_batch(
        self, rollouts: Sequence[Rollout], indices: Array, requested_schema: Schema
    ) -> EpisodeBatch:
        """Return a batch with the fields of `requested_schema` that the exported `rollouts` store.

        Any field may have missing rows, which the export manifest supplies.
        """

        def select_fields(mapped_paths: Mapping[str, Any], fields: Mapping[str, Field]) -> tuple[dict[str, Field], ...]:
            masks = {get_mask_path(path): Field("bool") for path in mapped_paths}
            stored_fields = masks | {path: fields.get(path, Field("bool")) for path in mapped_paths}
            return stored_fields, {path: field for path, field in fields.items() if stored_fields.get(path) == field}

        step_field_sets, episode_field_sets = (
            select_fields(self.steps, requested_schema.steps),
            select_fields(self.episode, requested_schema.episode),
        )
        return assemble_batch(
            rollouts,
            indices,
            Schema(step_field_sets[0], episode_field_sets[0]),
            Schema(step_field_sets[1], episode_field_sets[1]),
        )


def _strip_common_suffix(key: str, path: str) -> tuple[str, str]:
    """Return `key` and `path` without their common trailing components, so that a note lists each group once."""
    while "/" in key and "/" in path and key.rpartition("/")[2] == path.rpartition("/")[2]:
        key, path = key.rpartition("/")[0], path.rpartition("/")[0]
    return key, path.partition("/")[0] if path.rpartition("/")[2].isdecimal() else path
