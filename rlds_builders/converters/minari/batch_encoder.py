"""Conversion of an `EpisodeBatch` to Minari's per-episode arrays and attributes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rlds_builders.converters.minari.episode_store import (
    CORE_KEYS,
    FILLER_MARKER_ATTRIBUTE,
    FLAG_KEYS,
    StoredMinariEpisode,
    is_per_action,
)
from rlds_builders.converters.minari.export_layout import (
    RowsWithCounts,
    count_transitions,
    is_last_action_dropped,
    mask_leading_steps,
)
from rlds_builders.converters.minari.export_plan import MAX_ATTRIBUTE_BYTES, MinariExportPlan
from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import FILLER, create_standard_batch, has_ending_fields
from rlds_builders.episodes.schema import LAZY_CODEC, TEXT, Array, get_mask_path, is_in_group
from rlds_builders.formats.patch import Patch
from rlds_builders.storage import typed_json
from rlds_builders.storage.hdf5_groups import sanitize_strings
from rlds_builders.storage.text_encoding import encode_text_lossy
from rlds_builders.transforms.stored_statistics import REWARD_STATISTICS


class MinariBatchEncoder:
    """The arrays and attributes that `plan` specifies for one batch. Camera fields remain lazy frames."""

    def __init__(self, plan: MinariExportPlan, batch: EpisodeBatch, headers: Array) -> None:
        self._plan = plan
        self._batch = batch
        self._headers = headers
        self._transition_counts = count_transitions(headers)
        self._lengths = np.where(self._transition_counts > 0, batch.lengths, 0)
        self.arrays = {
            key: self._build_flags(key) if key in FLAG_KEYS else self._extract_rows(key) for key in plan.paths
        }
        self._attributes = {name: self._extract_attribute(path) for name, path in plan.attributes.items()}
        if plan.paths["rewards"]:
            for name in REWARD_STATISTICS.keys() & plan.export_layout.attributes.keys():
                self._recompute_statistic(name)

    def _extract_rows(self, key: str) -> RowsWithCounts:
        path, field = self._plan.paths[key], self._plan.fields[key]
        row_counts = self._count_rows(key, path)
        if path is None:
            return columns.create_zeros(field, row_counts.sum()), row_counts
        column = self._batch.steps[path]
        if row_counts.sum() < len(column):
            column = columns.select_rows(column, mask_leading_steps(self._batch.lengths, row_counts))
        return self._sanitize_text(column) if field.dtype == TEXT else column, row_counts

    def _count_rows(self, key: str, path: str | None) -> Array:
        """Return the number of leading steps of each episode that the array `key` stores."""
        if is_per_action(key):
            return self._transition_counts
        batch, row_counts = self._batch, self._lengths
        if path is None or is_in_group(key, *CORE_KEYS):
            return row_counts
        field, column = self._plan.fields[key], batch.steps[path]
        if path == "discount" and field.is_dense and not field.shape:
            default_discounts = create_standard_batch(self._headers).steps[path].astype(column.dtype)
            return np.where(
                self._count_steps_through_last(columns.find_differing_rows(column, default_discounts)) > 0,
                row_counts,
                0,
            )
        if get_mask_path(path) in batch.steps and get_mask_path(path) not in self._plan.paths:
            present_counts = self._count_steps_through_last(np.flatnonzero(batch.steps[get_mask_path(path)]))
            # All columns of an Arrow table have the same length, so in Arrow and Parquet an array is complete or
            # omitted.
            row_counts = (
                np.minimum(row_counts, present_counts)
                if self._plan.is_hdf5
                else np.where(present_counts > 0, row_counts, 0)
            )
        if field.is_ragged:
            rows_by_episode = (
                column[start_row : start_row + row_count]
                for start_row, row_count in zip(batch.starts, row_counts, strict=True)
            )
            is_stackable = [len({row.shape for row in rows}) == 1 and rows[0].size > 0 for rows in rows_by_episode]
            return np.where(is_stackable, row_counts, 0)
        return row_counts

    def _count_steps_through_last(self, rows: Array) -> Array:
        """Return, per episode, the step count up to and including its last step in `rows`, an ascending index array."""
        rows = np.concatenate([[-1], rows])
        last_rows = rows[np.searchsorted(rows, self._batch.last_rows, side="right") - 1]
        return np.maximum(0, last_rows + 1 - self._batch.starts)

    def _build_flags(self, key: str) -> RowsWithCounts:
        plan, row_counts = self._plan, self._transition_counts
        is_transition = mask_leading_steps(self._batch.lengths, row_counts)
        discount = self._batch.steps.get("discount")
        if path := plan.paths[key]:
            flags = self._batch.steps[path][is_transition]
        elif key == "terminations" and "discount" in plan.paths.values() and has_ending_fields(plan.schema):
            # A `discount` of 0 sets `terminations`, as in antmaze, where reaching the goal stops bootstrapping but does
            # not end the episode.
            flags = (
                discount[is_transition] == 0
                if discount is not None and discount.ndim == 1
                else np.zeros(row_counts.sum(), bool)
            )
        else:
            flags = np.zeros(row_counts.sum(), bool)
        is_exported = row_counts > 0
        ending_flags = plan.export_layout.compute_ending_flags(self._headers)[key]
        flags[np.cumsum(row_counts)[is_exported] - 1] |= ending_flags[is_exported]
        return flags, row_counts

    def _sanitize_text(self, texts: Array) -> Array:
        """Replace the characters in `texts` that the container cannot store. The patch stores the original text."""
        if self._plan.is_hdf5:
            return sanitize_strings(texts)
        return columns.to_object_array(encode_text_lossy(text).decode() for text in texts.flat).reshape(texts.shape)

    def _extract_attribute(self, path: str) -> tuple[Array, Array]:
        """Return the column of the episode field `path`, and a mask of the episodes that get an attribute for it."""
        field, column = self._plan.schema.episode[path], self._batch.episode[path]
        presence_mask = self._transition_counts > 0
        if (mask := self._batch.episode.get(get_mask_path(path))) is not None and mask.dtype == bool and mask.ndim == 1:
            presence_mask &= mask
        return self._sanitize_text(column) if field.dtype == TEXT and not field.is_ragged else column, presence_mask

    def _recompute_statistic(self, name: str) -> None:
        """Recompute the reward statistic `name` for the episodes whose last action is not exported.

        The patch stores the original values.
        """
        (column, presence_mask), (rewards, row_counts) = self._attributes[name], self.arrays["rewards"]
        if column.ndim == 1 and column.dtype.kind == "f":
            column, start_rows = column.copy(), columns.compute_starts(row_counts)
            for index in np.flatnonzero(is_last_action_dropped(self._headers) & presence_mask):
                column[index] = REWARD_STATISTICS[name](
                    rewards[start_rows[index] :][: row_counts[index]].astype(np.float64)
                )
            self._attributes[name] = column, presence_mask

    def compute_patch(self) -> Patch:
        plan = self._plan
        stored_batch = plan.export_layout.rebuild_batch(self._headers, self.arrays, plan.cameras.schema.steps)
        for name, path in plan.export_layout.attributes.items():
            column, presence_mask = self._attributes[name]
            # JSON does not preserve NaN payloads.
            is_exact = presence_mask & (column == column).reshape(len(column), -1).all(axis=1)
            stored_batch.episode[path] = columns.scatter_rows(
                columns.select_rows(column, is_exact), is_exact, plan.schema.episode[path]
            )
            stored_batch.episode[get_mask_path(path)] = presence_mask
        patch = Patch.from_difference(self._batch, self._headers, stored_batch, plan.cameras.schema)
        return plan.cameras.decode_patch(plan.export_layout.get_native_fields().validate_patch(self._batch, patch))

    def iter_episodes(self, episode_numbers: Array) -> Iterator[tuple[int, StoredMinariEpisode]]:
        """Yield each exported episode with its number from `episode_numbers`.

        Episodes without a transition are skipped.
        """
        arrays = [
            (key, self._to_stored_type(key, rows), [0, *np.cumsum(row_counts).tolist()])
            for key, (rows, row_counts) in self.arrays.items()
        ]
        is_filler = ((self._headers["final"] == FILLER) | (self._transition_counts == self._batch.lengths)).tolist()
        for index, (episode_number, action_count) in enumerate(
            zip(episode_numbers.tolist(), self._transition_counts.tolist(), strict=True)
        ):
            if not action_count:
                continue
            episode_arrays = {
                key: rows[offsets[index] : offsets[index + 1]]
                for key, rows, offsets in arrays
                if offsets[index] < offsets[index + 1]
            }
            episode = StoredMinariEpisode(
                episode_arrays, {"id": episode_number, "total_steps": action_count}, self._plan.tuples
            )
            episode.has_infos = self._plan.layout.has_infos
            if is_filler[index]:
                episode.attributes[FILLER_MARKER_ATTRIBUTE] = "filler"
            if self._batch.lengths[index] == action_count:
                self._append_filler_step(episode_arrays, action_count)
            for key in self._plan.ragged_keys & episode_arrays.keys():
                episode_arrays[key] = np.stack(list(episode_arrays[key]))
            for name, (column, presence_mask) in self._attributes.items():
                if presence_mask[index]:
                    self._add_attribute(episode, name, column[index])
            yield episode_number, episode

    def _to_stored_type(self, key: str, rows: Array) -> Array:
        if key not in self._plan.stored_types:
            return rows
        dtype, shape = self._plan.stored_types[key]
        return (rows.astype(dtype) if key in FLAG_KEYS else rows).reshape(len(rows), *shape)

    def _append_filler_step(self, arrays: dict[str, Array], action_count: int) -> None:
        """Append a row of zeros to the per-step `arrays` of a terminated episode that has no final observation."""
        plan = self._plan
        for key, rows in arrays.items():
            if len(rows) == action_count and not is_per_action(key):
                field = plan.fields[key]
                if key in plan.lazy_keys:
                    field = field.replace(codec=LAZY_CODEC)
                zero_row = (
                    columns.to_object_array([np.zeros_like(rows[0])])
                    if field.is_ragged
                    else columns.create_zeros(field, 1)
                )
                arrays[key] = np.concatenate([rows, self._to_stored_type(key, zero_row)])

    def _add_attribute(self, episode: StoredMinariEpisode, name: str, value: Any) -> None:
        plan = self._plan
        if plan.attributes[name] in plan.layout.as_json:
            value = typed_json.loads(value)
        if plan.is_hdf5 and name in plan.layout.statics:
            episode.arrays[name] = np.asarray(value, object if isinstance(value, str | bytes) else None)
        elif not plan.is_hdf5 or not isinstance(value, np.ndarray) or value.nbytes <= MAX_ATTRIBUTE_BYTES:
            episode.attributes[name] = value
