"""Samples of consecutive steps, for sequence models and action chunking."""

import numpy as np

from rlds_builders.episodes.schema import Array, Field, Schema
from rlds_builders.errors import UsageError
from rlds_builders.formats.source import ScannedSource
from rlds_builders.loading.collation import SampleColumns
from rlds_builders.loading.column_table import ZERO_ROW
from rlds_builders.loading.episode_pool import EpisodePool
from rlds_builders.loading.normalization import get_result_dtype
from rlds_builders.loading.options import LoaderOptions, require_integer
from rlds_builders.loading.returns_to_go import ReturnsToGo, select_return_fields
from rlds_builders.loading.sample_builder import (
    SampleBuilder,
    count_sample_steps,
    is_field_or_mask_under,
    select_loader_fields,
)
from rlds_builders.loading.sample_order import SampleAnchors

_COMPUTED_PATHS = ("timestep", "mask", "action_mask", "returns_to_go")


class WindowBuilder(SampleBuilder):
    """Builds windows. A window is anchored at its last step if `pad` is "left", and otherwise at its first step."""

    def __init__(
        self,
        source: ScannedSource,
        options: LoaderOptions,
        size: int,
        stride: int,
        pad: str | None,
        fill: str,
        action_chunk: int | None,
        returns_to_go: bool,
        include_padding: bool,
    ) -> None:
        self._window_size, stride = require_integer("size", size), require_integer("stride", stride)
        self._action_chunk_size = None if action_chunk is None else require_integer("action_chunk", action_chunk)
        self._include_padding, self._has_returns_to_go = include_padding, returns_to_go
        if pad not in ("left", "right", None):
            raise UsageError(f"pad must be 'left', 'right' or None; got {pad!r}.")
        if self._action_chunk_size and pad == "right":
            raise UsageError(
                "With action_chunk, pad must be 'left' or None, because the chunk starts at the window's last "
                "step; got 'right'."
            )
        if fill not in ("zeros", "edge"):
            raise UsageError(f"fill must be 'zeros' or 'edge'; got {fill!r}.")
        self._repeats_edge = fill == "edge"
        selected_schema = select_loader_fields(source.schema, options, source.schema.steps, _COMPUTED_PATHS)
        required_schema = select_return_fields(source) if returns_to_go else Schema({})
        super().__init__(source, options, selected_schema, required_schema)
        self._action_chunk_paths = [
            path for path in selected_schema.steps if self._action_chunk_size and is_field_or_mask_under(path, "action")
        ]
        self._window_paths = [path for path in selected_schema.steps if path not in self._action_chunk_paths]
        self._anchor_offset = self._window_size - 1 if pad == "left" else 0
        self.anchors = self._compute_anchors(count_sample_steps(source.index.headers, include_padding), stride, pad)
        self._declare_outputs()
        if returns_to_go:
            self.returns = ReturnsToGo(source, self.pool_loader, self.chunk_links, None)

    def _compute_anchors(self, episode_lengths: Array, stride: int, pad: str | None) -> SampleAnchors:
        span_length = 1 if pad else self._window_size + (self._action_chunk_size or 1) - 1
        window_counts = np.maximum((episode_lengths - span_length) // stride + 1, 0)
        # Left-padded windows are aligned to the end, so that the last step and its reward are in a window for any
        # `stride`.
        return SampleAnchors(window_counts, (episode_lengths - 1) % stride if pad == "left" else 0, stride)

    def _declare_outputs(self) -> None:
        self.add_axis(self._window_paths, self._window_size)
        self.move_conflicting_outputs(
            "timestep",
            "mask",
            *["action_mask"] * bool(self._action_chunk_size),
            *["returns_to_go"] * self._has_returns_to_go,
        )
        self.add_output("timestep", Field("int64", (self._window_size,)))
        self.add_output("mask", Field("bool", (self._window_size,)))
        if self._action_chunk_size:
            if not self._action_chunk_paths:
                raise UsageError(
                    "action_chunk requires the field action. The loaded step fields are: "
                    f"{', '.join(self.selected_schema.steps)}. Add action to fields=, or omit action_chunk."
                )
            self.add_axis(self._action_chunk_paths, self._action_chunk_size)
            self.add_output("action_mask", Field("bool", (self._action_chunk_size,)))
        if self._has_returns_to_go:
            reward_field = self.pool_loader.pool_schema.steps["reward"]
            self.add_output(
                "returns_to_go",
                Field(get_result_dtype(reward_field.dtype), (self._window_size, *reward_field.resolve_shape(0))),
            )

    def add_derived_columns(self, pool: EpisodePool) -> None:
        super().add_derived_columns(pool)
        if self.returns:
            pool.derived_columns["returns_to_go"] = self.returns.compute_column(
                pool, self.outputs["returns_to_go"].field.dtype
            )

    def gather_columns(self, pool: EpisodePool, rows: Array) -> SampleColumns:
        row_episodes = pool.row_episodes[rows]
        start_rows, headers = pool.start_rows[row_episodes], pool.headers.take(row_episodes)
        first_steps = rows - start_rows - self._anchor_offset
        window_rows, timesteps, mask = self._compute_spans(
            first_steps, self._window_size, start_rows, count_sample_steps(headers, self._include_padding)
        )
        if self.chunk_links:
            timesteps += self.compute_timesteps(pool, start_rows)[:, None] * (mask | self._repeats_edge)
        gathered_columns = self.gather_step_fields(pool, window_rows, self._window_paths)
        gathered_columns |= self.gather_episode_fields(pool, rows)
        gathered_columns = self.rename_conflicting_columns(gathered_columns)
        gathered_columns |= {path: column.take(window_rows, axis=0) for path, column in pool.derived_columns.items()}
        if self._action_chunk_size:
            chunk_rows, _, chunk_mask = self._compute_spans(
                first_steps + self._window_size - 1,
                self._action_chunk_size,
                start_rows,
                count_sample_steps(headers, False),
            )
            gathered_columns |= pool.steps.gather_rows(chunk_rows, self._action_chunk_paths)
            gathered_columns["action_mask"] = chunk_mask
        return gathered_columns | {"timestep": timesteps, "mask": mask}

    def _compute_spans(
        self, first_steps: Array, length: int, start_rows: Array, episode_lengths: Array
    ) -> tuple[Array, Array, Array]:
        """Return the pool rows, timesteps and validity mask of spans of `length` steps that begin at `first_steps`.

        `start_rows` and `episode_lengths` have the first row and the step count of each span's episode.
        """
        rows, timesteps = (
            np.add.outer(span_starts, np.arange(length)) for span_starts in (start_rows + first_steps, first_steps)
        )
        mask = np.ones(rows.shape, bool)
        # Only the spans at `edge_indices`, which cross an episode boundary, need masking.
        edge_indices = np.flatnonzero((first_steps < 0) | (first_steps + length > episode_lengths))
        is_in_episode = mask[edge_indices] = (timesteps[edge_indices] >= 0) & (
            timesteps[edge_indices] < episode_lengths[edge_indices, None]
        )
        if self._repeats_edge:
            timesteps[edge_indices] = timesteps[edge_indices].clip(
                0, np.maximum(episode_lengths[edge_indices, None] - 1, 0)
            )
            rows[edge_indices] = start_rows[edge_indices, None] + timesteps[edge_indices]
        else:
            rows[edge_indices] = np.where(is_in_episode, rows[edge_indices], ZERO_ROW)
            timesteps[edge_indices] *= is_in_episode
        return rows, timesteps, mask
