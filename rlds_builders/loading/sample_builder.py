"""The base class of sample builders, and the builder for single steps."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Self

import numpy as np

from rlds_builders.episodes.headers import count_actions
from rlds_builders.episodes.schema import Array, Field, Schema, is_in_group, select_by_prefix
from rlds_builders.errors import UsageError
from rlds_builders.formats.source import ScannedSource
from rlds_builders.loading.chunk_links import find_chunk_links
from rlds_builders.loading.collation import SampleColumns, SampleEntry
from rlds_builders.loading.column_table import ZERO_ROW
from rlds_builders.loading.data_selection import select_with_masks, to_name_list
from rlds_builders.loading.episode_pool import EpisodePool, PoolLoader
from rlds_builders.loading.normalization import Scaling
from rlds_builders.loading.options import LoaderOptions
from rlds_builders.loading.returns_to_go import ReturnsToGo
from rlds_builders.loading.sample_order import SampleAnchors


class SampleBuilder(ABC):
    """Builds one type of sample. Each sample is anchored at a step, and is gathered from a pool by that step's row."""

    anchors: SampleAnchors
    # The paths of boolean entries that loss formulas multiply by, which are therefore cast to `options.dtype`.
    float_flag_paths: tuple[str, ...] = ()
    has_random_entries = False  # Whether `draw_random_columns` returns any entries.
    crosses_episodes = False  # Whether `draw_random_columns` can read from any episode of the pool.
    returns: ReturnsToGo | None = None

    def __init__(
        self, source: ScannedSource, options: LoaderOptions, selected_schema: Schema, required_schema: Schema
    ) -> None:
        """Plan samples with the fields in `selected_schema`. The fields in `required_schema` are also read."""
        self.source, self.options, self.selected_schema = source, options, selected_schema
        step_fields = (
            selected_schema.steps
            | select_with_masks(required_schema.steps, source.schema.steps)
            | required_schema.steps
        )
        read_schema = Schema(step_fields, selected_schema.episode | required_schema.episode)
        self.pool_loader = PoolLoader(source, read_schema, options)
        self.outputs = {path: self.create_entry(path) for path in selected_schema.steps | selected_schema.episode}
        self.stacked_paths = [
            path
            for path in selected_schema.steps
            if options.frame_stack and is_field_or_mask_under(path, "observation")
        ]
        if options.frame_stack and not self.stacked_paths:
            raise UsageError(
                "frame_stack requires the field observation. The loaded step fields are: "
                f"{', '.join(selected_schema.steps)}. Add observation to fields=, or omit frame_stack."
            )
        self.add_axis(self.stacked_paths, options.frame_stack or 1)
        self._renamed_paths: dict[str, str] = {}
        self.chunk_links = find_chunk_links(source)

    def replace_scalings(self, replacements: Mapping[Scaling, Scaling]) -> Self:
        builder = copy.copy(self)
        builder.pool_loader = self.pool_loader.replace_scalings(replacements)
        if self.returns:  # Recreate `returns`, because it may sum normalized rewards.
            builder.returns = ReturnsToGo(self.source, builder.pool_loader, self.chunk_links, self.returns.gamma)
        return builder

    def create_entry(self, path: str) -> SampleEntry:
        pool_schema = self.pool_loader.pool_schema
        return SampleEntry(
            (pool_schema.episode | pool_schema.steps)[path], image_size=self.pool_loader.image_sizes.get(path)
        )

    def add_axis(self, paths: Iterable[str], length: int) -> None:
        for path in paths:
            output = self.outputs[path]
            self.outputs[path] = SampleEntry(output.field, (length, *output.leading_shape), output.image_size)

    def add_output(self, path: str, field: Field) -> None:
        self.outputs[path] = SampleEntry(field)

    def move_conflicting_outputs(self, *names: str) -> None:
        """Move the dataset's fields at `names` under `stored/`, because computed entries use those names."""
        for path in (
            path
            for path in self.selected_schema.steps | self.selected_schema.episode
            if is_field_or_mask_under(path, *names)
        ):
            output, self._renamed_paths[path] = self.outputs.pop(path), f"stored/{path}"
            self.outputs[f"stored/{path}"] = SampleEntry(
                output.field.replace(keys=None), output.leading_shape, output.image_size
            )

    def rename_conflicting_columns(self, gathered_columns: SampleColumns) -> SampleColumns:
        return {self._renamed_paths.get(path, path): column for path, column in gathered_columns.items()}

    def add_derived_columns(self, pool: EpisodePool) -> None:
        """Add to a newly loaded `pool` the columns that are cheaper to compute once than per sample."""
        if self.chunk_links and self.stacked_paths:
            offsets = np.arange(1 - (self.options.frame_stack or 1), 0)
            episode_indices, step_indices = self.chunk_links.locate_steps(pool.episode_indices[:, None], offsets)
            pool.earlier_observations = self.pool_loader.load_steps(
                pool, episode_indices, step_indices, self.stacked_paths
            )

    @abstractmethod
    def gather_columns(self, pool: EpisodePool, rows: Array) -> SampleColumns: ...

    def draw_random_columns(self, pool: EpisodePool, rows: Array, keys: Array) -> SampleColumns:
        """Return the random entries of the samples at `rows` of `pool`, given one random key per sample in `keys`."""
        return {}

    def gather_step_fields(self, pool: EpisodePool, rows: Array, paths: Iterable[str]) -> SampleColumns:
        """Return the step fields `paths` at `rows` of `pool`, with stacked observations if `frame_stack` is set."""
        gathered_columns = pool.steps.gather_rows(rows, [path for path in paths if path not in self.stacked_paths])
        return gathered_columns | (self.gather_stacks(pool, rows, self.stacked_paths) if self.stacked_paths else {})

    def gather_stacks(self, pool: EpisodePool, rows: Array, paths: list[str]) -> SampleColumns:
        """Return a frame stack, oldest first, of the fields `paths` for each of `rows`.

        Steps before the start of an episode repeat its first frame, as in Gymnasium's wrapper.
        """
        row_episodes = pool.row_episodes[rows]
        # `np.minimum` makes the stack for `ZERO_ROW` all zeros.
        min_rows = np.minimum(pool.start_rows[row_episodes], rows)[..., None]
        stack_rows = rows[..., None] + np.arange(1 - (self.options.frame_stack or 1), 1)
        stacks = pool.steps.gather_rows(np.maximum(stack_rows, min_rows), paths)
        if pool.earlier_observations:
            is_earlier = (stack_rows < min_rows) & (min_rows != ZERO_ROW)
            episode_indices, offsets = row_episodes[np.nonzero(is_earlier)[:-1]], (stack_rows - min_rows)[is_earlier]
            for path in paths:
                stacks[path][is_earlier] = pool.earlier_observations[path][episode_indices, offsets]
        return stacks

    def compute_timesteps(self, pool: EpisodePool, rows: Array) -> Array:
        """Return the timestep in the parent episode for each of `rows` in `pool`."""
        row_episodes = pool.row_episodes[rows]
        step_indices = rows - pool.start_rows[row_episodes]
        return (
            step_indices + self.chunk_links.first_timesteps[pool.episode_indices[row_episodes]]
            if self.chunk_links
            else step_indices
        )

    def gather_episode_fields(self, pool: EpisodePool, rows: Array) -> SampleColumns:
        return (
            pool.episode.gather_rows(pool.row_episodes[rows], self.selected_schema.episode)
            if self.selected_schema.episode
            else {}
        )


class StepSampleBuilder(SampleBuilder):
    def __init__(self, source: ScannedSource, options: LoaderOptions, include_padding: bool) -> None:
        super().__init__(source, options, select_loader_fields(source.schema, options, source.schema.steps), Schema({}))
        self.anchors = SampleAnchors(count_sample_steps(source.index.headers, include_padding))

    def gather_columns(self, pool: EpisodePool, rows: Array) -> SampleColumns:
        return self.gather_step_fields(pool, rows, self.selected_schema.steps) | self.gather_episode_fields(pool, rows)


def count_sample_steps(headers: Array, include_padding: bool) -> Array:
    return headers["length"].copy() if include_padding else np.maximum(count_actions(headers), 0)


def is_field_or_mask_under(path: str, *groups: str) -> bool:
    """Return whether `path` is in one of `groups`, or is the presence mask of a field in one of `groups`."""
    return is_in_group(path.removeprefix("present/"), *groups)


def select_loader_fields(
    schema: Schema, options: LoaderOptions, default_paths: Iterable[str], computed_paths: Iterable[str] = ()
) -> Schema:
    """Return the fields of `schema` that `options.fields` selects, or `default_paths` if `options.fields` is None.

    Names in `computed_paths` are ignored, because samples always have those entries.
    """
    if options.fields is None:
        return Schema(select_with_masks(default_paths, schema.steps))
    if not (requested_names := to_name_list(options.fields)):
        raise UsageError("fields is empty; expected at least one field name. Omit fields to load the default fields.")
    names = [name for name in requested_names if not is_in_group(name, *computed_paths)]
    episode_names = [name for name in names if not select_by_prefix(schema.steps, name)]
    for name in episode_names:
        if not select_by_prefix(schema.episode, name):
            raise UsageError(
                f"fields has the unknown field {name!r}. The available fields are: "
                f"{', '.join(schema.steps | schema.episode)}."
            )
    return Schema(select_with_masks(names, schema.steps), select_with_masks(episode_names, schema.episode))
