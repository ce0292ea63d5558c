"""The transform that drops steps."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import compute_action_mask, count_actions
from rlds_builders.episodes.schema import LAZY_CODEC, Array, Field, Schema, is_in_group
from rlds_builders.formats import key_aliases
from rlds_builders.formats.source import ScannedSource
from rlds_builders.formats.source_info import SourceInfo
from rlds_builders.formats.transform import ScannedTransform, derive_info
from rlds_builders.transforms.field_rules import FieldInput, FieldRule
from rlds_builders.transforms.parent_episodes import ParentEpisodes
from rlds_builders.transforms.projected_source import FieldMapping, project_fields

_ENDING_FLAG_NAMES = ("is_last", "success", "is_success", *key_aliases.ENDING_KEYS)


def filter_steps(
    parents: ParentEpisodes, keep_mask: Array, note: str, sum_masks: Mapping[str, Array] | None = None, stride: int = 0
) -> ScannedSource:
    """Return the `StepFilterSource` of `parents.source`. `keep_mask` has a flag per action of the parent episodes.

    Each chunk has its kept steps, with the values that they would have in the parent episode. A chunk without a kept
    step is removed.
    """
    filtered_parents = StepFilterSource(parents.joined, keep_mask, note, sum_masks, stride)
    episodes = parents.source.index
    if not episodes.is_chunk.any():
        return filtered_parents
    # Each chunk is moved to start at a kept step, so that no run of dropped steps crosses a boundary.
    kept_rows = np.append(np.flatnonzero(keep_mask), len(keep_mask))
    start_offsets = kept_rows[np.searchsorted(kept_rows, parents.action_starts)] - parents.action_starts
    indices = np.flatnonzero((start_offsets < count_actions(episodes.headers)) | ~episodes.is_chunk)
    chunks = parents.move_boundaries(indices, start_offsets[indices] * episodes.is_chunk[indices])
    chunk_keep_mask = keep_mask[columns.concatenate_ranges(chunks.action_starts, count_actions(chunks.index.headers))]
    filtered_chunks = StepFilterSource(chunks, chunk_keep_mask, note, sum_masks, stride)
    filtered_chunks = filtered_chunks.with_info(
        episodes=chunks.update_offsets(filtered_chunks.index, count_actions(filtered_chunks.index.headers))
    )
    clock_fields = {path: field for path, field in filtered_chunks.schema.steps.items() if _is_clock(path, field)}
    if not clock_fields:
        return filtered_chunks
    # A timestamp or step counter depends on every earlier dropped step, so `clock_fields` are read from
    # `filtered_parents`.
    clock_batch = EpisodeBatch.join(filtered_parents.read(schema=Schema(clock_fields)))
    start_rows = clock_batch.starts[parents.parent_indices[indices]] + filtered_chunks.index.step_offsets
    field_mapping = FieldMapping.create_identity(filtered_chunks.schema)
    field_mapping.steps |= {
        path: _PrecomputedColumnRule(FieldInput(path, clock_fields[path]), clock_batch.steps[path], start_rows)
        for path in clock_fields
    }
    return project_fields(filtered_chunks, field_mapping)


class _PrecomputedColumnRule(FieldRule):
    """A rule that replaces `field_input` by `values`, in which each episode begins at its element of `starts`."""

    def __init__(self, field_input: FieldInput, values: Array, starts: Array) -> None:
        self.inputs, self.field, self._values, self._starts = [field_input], field_input.field, values, starts

    def compute_column(self, batch: EpisodeBatch, requested_field: Field, per_step: bool, threads: int) -> Array:
        return self._values[columns.concatenate_ranges(self._starts[batch.indices], batch.lengths)]


def _is_clock(path: str, field: Field) -> bool:
    return field.is_scalar_like and key_aliases.normalize_name(path) in (
        *key_aliases.CLOCK_KEYS,
        *key_aliases.COUNTER_KEYS,
    )


class StepFilterSource(ScannedTransform):
    """A source in which each kept step represents itself and the dropped steps that follow.

    `keep_mask` has a flag per action of `source`, with at least one flag set in each episode with actions. A final
    observation is always kept. `sum_masks` selects the dimensions to sum in each action field. A nonzero `stride`
    multiplies the step duration. If `stride` is 0, the duration of the dropped steps is removed from the clocks.
    """

    def __init__(
        self,
        source: ScannedSource,
        keep_mask: Array,
        note: str,
        sum_masks: Mapping[str, Array] | None = None,
        stride: int = 0,
    ) -> None:
        lengths = source.index.lengths
        self._keep_mask = np.ones(lengths.sum(), bool)
        self._keep_mask[compute_action_mask(source.index.headers)] = keep_mask
        self._starts, self._sum_masks, self._stride, self._note = (
            columns.compute_starts(lengths),
            sum_masks or {},
            stride,
            note,
        )
        super().__init__(source)

    def transform_info(self) -> SourceInfo:
        info, index, schema = derive_info(self.parent.info, notes=[self._note]), self.parent.index, self.parent.schema
        headers = index.headers.copy()
        headers["length"] = np.diff(
            np.searchsorted(np.flatnonzero(self._keep_mask), [*self._starts, len(self._keep_mask)])
        )
        sizes = np.ceil(index.sizes * ((headers["length"] + 1) / (index.lengths + 1))).astype(np.int64)
        max_count = self._stride or int((count_actions(index.headers) - count_actions(headers)).max()) + 1
        step_fields = {path: self._widen_field(path, field, max_count) for path, field in schema.steps.items()}
        return info.replace(
            schema=Schema(step_fields, schema.episode, schema.tuples, schema.fps and schema.fps / (self._stride or 1)),
            episodes=index.replace(headers=headers, sizes=sizes),
        )

    def _widen_field(self, path: str, field: Field, max_count: int) -> Field:
        """Return `field` with a dtype and bounds that fit the sum of `max_count` steps."""
        if is_reward := is_in_group(path, "reward") and field.is_dense:
            field = field if field.is_float else field.replace(dtype="int64")
        if not field.bounds or not (is_reward or path in self._sum_masks):
            return field
        factor = (
            max_count if is_reward else np.where(self._sum_masks[path], max_count, 1).reshape(field.resolve_shape(0))
        )
        lower_bound, upper_bound = (np.asarray(bound, np.float64) for bound in field.bounds)
        summed_bounds = np.minimum(lower_bound, lower_bound * factor), np.maximum(upper_bound, upper_bound * factor)
        return field.replace(bounds=tuple(np.asarray(bound, field.dtype) for bound in summed_bounds))

    def read_batch(self, indices: Array, schema: Schema, threads: int) -> EpisodeBatch:
        lazy_schema = self.parent.schema.select_fields(schema.steps, schema.episode).as_lazy()
        # Read encoded images lazily too, so that a source with frame addresses reads only the kept frames.
        lazy_schema.steps.update(
            {
                field_path: field.replace(codec=LAZY_CODEC)
                for field_path, field in lazy_schema.steps.items()
                if field.codec and not field.row_shape
            }
        )
        batches = []
        for batch in self.parent.read(indices, lazy_schema, threads):
            keep_mask = self._keep_mask[columns.concatenate_ranges(self._starts[batch.indices], batch.lengths)]
            runs = _StepRuns(batch, keep_mask, self.index.lengths[batch.indices])
            steps = {path: self._reduce_column(path, column, runs) for path, column in batch.steps.items()}
            batches.append(EpisodeBatch(runs.lengths, steps, batch.episode, batch.indices))
        return EpisodeBatch.join(batches)

    def _reduce_column(self, path: str, column: Array, runs: "_StepRuns") -> Array:
        """Reduce `column` to one row for each of `runs`, by the rule for the field at `path`."""
        field, value_path = self.schema.steps[path], path.removeprefix("present/")
        name = key_aliases.normalize_name(value_path.rpartition("/")[2])
        is_flag = name in _ENDING_FLAG_NAMES and not is_in_group(value_path, "observation", "action")
        if not field.is_dense or field.image:
            return column[runs.last_rows if is_in_group(path, "next_observation") else runs.kept_rows]
        if is_in_group(path, "reward"):
            return np.add.reduceat(column, runs.first_rows, dtype="f8" if field.is_float else "i8").astype(field.dtype)
        if is_flag or is_in_group(value_path, "reward") or path == "is_first":
            return np.maximum.reduceat(column, runs.first_rows)
        if is_in_group(path, "discount"):
            return runs.compute_products(column)
        if is_in_group(value_path, "next_observation", "next"):
            return column[runs.last_rows]
        if path in self._sum_masks:
            sums = np.add.reduceat(column, runs.first_rows, dtype=np.float64).astype(field.dtype)
            return np.where(self._sum_masks[path].reshape(column.shape[1:]), sums, column[runs.last_rows])
        if _is_clock(path, field):
            is_counter = name in key_aliases.COUNTER_KEYS and not field.is_float
            if is_counter or not self._stride:
                return runs.remove_time_gaps(column.ravel()).reshape(-1, *column.shape[1:])
        return column[runs.kept_rows]

    def compute_cache_key(self) -> Any:
        parent_key = super().compute_cache_key()
        return parent_key and [parent_key, np.packbits(self._keep_mask)]


class _StepRuns:
    """The run of rows in `batch` that each kept row represents."""

    def __init__(self, batch: EpisodeBatch, keep_mask: Array, lengths: Array) -> None:
        self._batch, self._keep_mask, self.lengths = batch, keep_mask, lengths
        self.kept_rows = np.flatnonzero(keep_mask)
        # An episode's first run also includes the dropped rows before its first kept row.
        self.first_rows = self.kept_rows.copy()
        self.first_rows[columns.compute_starts(lengths)[lengths > 0]] = batch.starts[lengths > 0]
        self.last_rows = np.append(self.first_rows, len(keep_mask))[1:] - 1

    def compute_products(self, column: Array) -> Array:
        """Return the product of `column` over each run, ignoring the rows before an episode's first kept row."""
        factors = column.copy()
        factors[columns.concatenate_ranges(self.first_rows, self.kept_rows - self.first_rows)] = 1
        return np.multiply.reduceat(factors, self.first_rows, dtype=column.dtype)

    def remove_time_gaps(self, clock: Array) -> Array:
        """Return the kept rows of `clock`, minus the duration of dropped rows. Wall-clock values are not adjusted."""
        episode_times = []
        for times, keep_mask in zip(
            *(np.split(array, self._batch.starts[1:]) for array in (clock, self._keep_mask)), strict=True
        ):
            intervals = np.diff(times.astype(np.float64))
            if len(intervals) and abs(times[0]) <= intervals[0]:
                dropped_time = np.append(0, np.cumsum(np.where(keep_mask[:-1], 0, intervals)))
                # The time of a padding step may also be 0.
                times = np.where(times == 0, 0, times - dropped_time).astype(clock.dtype)
            episode_times.append(times[keep_mask])
        return np.concatenate(episode_times)
