"""`Patch`, the difference between episodes and what a format stores of them.

A sink compares each batch with what its format's reader will return for the written data, and stores the values that
differ. The reader restores them. So no format depends on the features of another.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import RECORDED, count_actions
from rlds_builders.episodes.schema import Array, Field, Schema, get_mask_path
from rlds_builders.errors import Error
from rlds_builders.storage.typed_json import UNSTORABLE_CHARACTER

# By path: ascending row indices in the dataset, and the values of those rows.
RowPatches = dict[str, tuple[Array, Array]]


@dataclass
class Patch:
    """The episode headers of a dataset, and the step and episode rows that a format does not store exactly."""

    headers: Array
    steps: RowPatches
    episode: RowPatches

    @staticmethod
    def from_difference(batch: EpisodeBatch, headers: Array, native_batch: EpisodeBatch, schema: Schema) -> "Patch":
        """Return the patch that converts `native_batch` to `batch`.

        `native_batch` has the same episodes and paths, but may lack fields or have other lengths.
        """

        def compare_columns(original_columns: Mapping[str, Array], stored_columns: Mapping[str, Array]) -> RowPatches:
            differing_rows = {
                path: columns.find_differing_rows(original_columns[path], stored_columns[path])
                for path in stored_columns
                if original_columns[path] is not stored_columns[path]
            }
            return {path: (rows, original_columns[path][rows]) for path, rows in differing_rows.items() if len(rows)}

        stored_batch = _resize_batch(native_batch, batch.lengths, schema)
        return Patch(
            headers,
            compare_columns(batch.steps, stored_batch.steps),
            compare_columns(batch.episode, stored_batch.episode),
        )

    @staticmethod
    def concatenate_patches(patches: Sequence["Patch"]) -> "Patch":
        def concatenate_rows(row_patches: Sequence[RowPatches], row_counts: Sequence[int]) -> RowPatches:
            pairs_by_path: dict[str, list[tuple[Array, Array]]] = {}
            for row_patch, offset in zip(row_patches, np.cumsum([0, *row_counts]), strict=False):
                for path, (rows, values) in row_patch.items():
                    pairs_by_path.setdefault(path, []).append((rows + offset, values))
            return {
                path: (
                    np.concatenate([rows for rows, _ in pairs]),
                    np.concatenate([row_values for _, row_values in pairs]),
                )
                for path, pairs in pairs_by_path.items()
            }

        return Patch(
            np.concatenate([patch.headers for patch in patches]),
            concatenate_rows([patch.steps for patch in patches], [patch.headers["length"].sum() for patch in patches]),
            concatenate_rows([patch.episode for patch in patches], [len(patch.headers) for patch in patches]),
        )

    def __post_init__(self) -> None:
        self._start_rows = columns.compute_starts(self.headers["length"])

    @property
    def is_empty(self) -> bool:
        return not self.steps and not self.episode

    def apply_to_batch(
        self, native_batch: EpisodeBatch, schema: Schema, native_fields: "NativeFields | None" = None
    ) -> EpisodeBatch:
        """Return the original episodes, given the `native_batch` that the format stores.

        The rows of `native_fields`, if given, keep their stored values.
        """
        headers = self.headers[native_batch.indices]
        resized_batch = _resize_batch(native_batch, headers["length"], schema)
        batch = EpisodeBatch(
            resized_batch.lengths, dict(resized_batch.steps), dict(resized_batch.episode), resized_batch.indices
        )
        _overwrite_rows(batch.steps, self.steps, self._start_rows[native_batch.indices], batch.lengths)
        _overwrite_rows(batch.episode, self.episode, native_batch.indices, np.ones(len(batch), np.int64))
        for level, path, rows in native_fields.iter_native_rows(batch, headers, self) if native_fields else ():
            getattr(batch, level)[path][rows] = getattr(resized_batch, level)[path][rows]
        return batch


class WriteMismatchError(Error):
    """A sink wrote a value that differs from its input."""


@dataclass(frozen=True)
class NativeFields:
    """The values that a format stores natively. A patch must not change them, because that could hide a sink's bug."""

    # By path, a function from headers to each episode's count of native leading rows. For an episode field, any
    # positive count means that the value is native.
    steps: Mapping[str, Callable[[Array], Array]]
    episode: Mapping[str, Callable[[Array], Array]]
    # Whether an episode's other rows of a field stay native if the format cannot store some of them.
    allows_gaps: bool = True

    @staticmethod
    def from_paths(steps: Iterable[str], episode: Iterable[str]) -> "NativeFields":
        return NativeFields(dict.fromkeys(steps, count_all_steps), dict.fromkeys(episode, count_all_steps))

    def iter_native_rows(self, batch: EpisodeBatch, headers: Array, patch: Patch) -> Iterator[tuple[str, str, Array]]:
        """Yield the level, the path and a mask of the native rows of `batch`, for each field that `patch` changes."""
        for level, lengths in (("steps", batch.lengths), ("episode", np.ones(len(batch), np.int64))):
            level_columns, row_counters = getattr(batch, level), getattr(self, level)
            for path in sorted(level_columns.keys() & row_counters.keys() & getattr(patch, level).keys()):
                native_row_counts = np.minimum(row_counters[path](headers), lengths)
                episode_indices = np.repeat(np.arange(len(batch)), lengths)
                is_native = columns.compute_step_indices(lengths) < native_row_counts[episode_indices]
                mask = level_columns.get(get_mask_path(path))
                is_present = (
                    mask if mask is not None and mask.shape == is_native.shape and mask.dtype == bool else is_native
                )
                is_storable = is_present & _compute_storable_mask(
                    level_columns[path], episode_indices, level == "episode"
                )
                if not self.allows_gaps:
                    is_storable = ~np.isin(episode_indices, episode_indices[is_native & ~is_storable])
                yield level, path, is_native & is_storable

    def validate_patch(self, batch: EpisodeBatch, patch: Patch) -> Patch:
        """Return `patch`, the patch of `batch`. Raise `WriteMismatchError` if it changes a native row."""
        for level, path, is_native in self.iter_native_rows(batch, patch.headers, patch):
            patched_rows = getattr(patch, level)[path][0]
            if (mismatched_rows := patched_rows[is_native[patched_rows]]).size:
                episode_index, step = (
                    batch.locate_row(mismatched_rows[0]) if level == "steps" else (mismatched_rows[0], 0)
                )
                raise WriteMismatchError(
                    f"episode {batch.indices[episode_index]}, step {step}, field {path}: the written value differs "
                    "from the source value, so the output is discarded. This is a bug in rlds-builders: "
                    "please report it."
                )
        return patch


def _compute_storable_mask(column: Array, episode_indices: Array, is_json: bool) -> Any:
    """Return a mask of the rows of `column` that every format can store exactly."""
    if column.dtype != object:
        is_nan = column != column if is_json or column.dtype == np.float16 else np.zeros(len(column), bool)
        return ~is_nan.reshape(len(column), -1).any(axis=1) if is_nan.size else np.zeros(len(column), bool)
    if column.size and isinstance(column.flat[0], np.ndarray):  # Only rows of one shape can be stacked.
        is_unstorable = [row.size == 0 or row.dtype in (object, np.float16) for row in column]
        shape_change_rows = [
            row_index for row_index in range(1, len(column)) if column[row_index].shape != column[row_index - 1].shape
        ]
        ragged_episodes = [
            episode_indices[row_index]
            for row_index in shape_change_rows
            if episode_indices[row_index] == episode_indices[row_index - 1]
        ]
        return ~np.isin(episode_indices, [*episode_indices[is_unstorable], *ragged_episodes])
    texts = (value for row in column.reshape(len(column), -1) for value in row)
    is_unstorable = [isinstance(text, str) and bool(UNSTORABLE_CHARACTER.search(text)) for text in texts]
    return ~np.array(is_unstorable, bool).reshape(len(column), -1).any(axis=1) & (column.size > 0)


def count_all_steps(headers: Array) -> Array:
    return headers["length"]


def count_observed_steps(headers: Array) -> Array:
    """Return the count of real observations of each episode in `headers`.

    It applies to a format that stores the final observation together with the last action.
    """
    action_counts = count_actions(headers)
    return action_counts + ((headers["final"] == RECORDED) & (action_counts > 0))


def _overwrite_rows(output_columns: dict[str, Array], patches: RowPatches, starts: Array, lengths: Array) -> None:
    row_offsets = starts - (columns.compute_starts(lengths))
    for path in output_columns.keys() & patches.keys():
        patched_rows, patched_values = patches[path]
        first_indices = np.searchsorted(patched_rows, starts)
        patched_row_counts = np.searchsorted(patched_rows, starts + lengths) - first_indices
        patch_indices = columns.concatenate_ranges(first_indices, patched_row_counts)
        output_columns[path] = output_columns[path].copy()
        output_columns[path][patched_rows[patch_indices] - np.repeat(row_offsets, patched_row_counts)] = patched_values[
            patch_indices
        ]


def _resize_batch(native_batch: EpisodeBatch, lengths: Array, schema: Schema) -> EpisodeBatch:
    """Return `native_batch` with the fields of `schema`, and its episodes truncated or zero-filled to `lengths`."""
    batch = EpisodeBatch(lengths, {}, {}, native_batch.indices)
    row_count = int(lengths.sum())
    common_lengths = np.minimum(lengths, native_batch.lengths)
    is_resized = not np.array_equal(lengths, native_batch.lengths)
    if is_resized:
        target_rows = columns.concatenate_ranges(batch.starts, common_lengths)
        source_rows = columns.concatenate_ranges(native_batch.starts, common_lengths)
    for path, field in schema.steps.items():
        column = _cast_compatible_column(native_batch.steps.get(path), field)
        if column is None or is_resized:
            batch.steps[path] = columns.create_zeros(field, row_count)
            if column is not None:
                batch.steps[path][target_rows] = column[source_rows]
        else:
            batch.steps[path] = column
    for path, field in schema.episode.items():
        column = _cast_compatible_column(native_batch.episode.get(path), field)
        batch.episode[path] = columns.create_zeros(field, len(lengths)) if column is None else column
    return batch


def _cast_compatible_column(column: Array | None, field: Field) -> Array | None:
    if column is None or column.shape[1:] != (() if field.is_ragged else field.row_shape):
        return None
    if (column.dtype == object) == field.is_dense:
        return None
    return column.astype(field.dtype, copy=False) if field.is_dense else column
