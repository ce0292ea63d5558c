"""Pools of whole episodes in memory, stored as columns from which samples are gathered."""

import copy
import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import split_into_batches
from rlds_builders.episodes.headers import RECORDED
from rlds_builders.episodes.schema import LAZY_CODEC, TEXT, Array, Field, Schema
from rlds_builders.formats.source import ScannedSource
from rlds_builders.formats.transform import list_addressable_cameras
from rlds_builders.loading.buffer_pool import BufferPool
from rlds_builders.loading.column_table import ZERO_ROW, ColumnTable
from rlds_builders.loading.data_selection import compute_valid_row_mask, has_next_field, select_with_masks
from rlds_builders.loading.episode_fetcher import fetch_episodes
from rlds_builders.loading.image_decoding import resolve_image_sizes, to_image_objects
from rlds_builders.loading.normalization import Scaling, compute_scalings, get_result_dtype
from rlds_builders.loading.options import LoaderOptions

_STEP_OVERHEAD_BYTES = 40  # Bytes per step for its entry in the sample order, episode index and derived columns.
_TEXT_BYTES = 192  # The estimated size of one Python string.
_OBJECT_BYTES = 128  # Python's overhead for one encoded image or ragged array.
_ADDRESS_BYTES = 48  # The size of a lazy frame's reference in the pool plus its file address.
_FRAME_READER_BYTES = 2048
_SAMPLED_EPISODE_COUNT = 8


@dataclass
class EpisodePool:
    episode_indices: Array  # Indices into the source, in ascending order.
    headers: Array
    steps: ColumnTable
    episode: ColumnTable
    # Output columns that the sample builder computes for each step, by path.
    derived_columns: dict[str, Array] = dataclasses.field(default_factory=dict)
    # Step columns that the sample builder uses to locate other rows. Lookup columns are never outputs, so their names
    # cannot conflict with a dataset's fields.
    lookup_columns: dict[str, Array] = dataclasses.field(default_factory=dict)
    # Observations that may be in chunks outside `episode_indices`, by path, with one row per episode.
    earlier_observations: dict[str, Array] = dataclasses.field(default_factory=dict)
    final_observations: dict[str, Array] = dataclasses.field(default_factory=dict)

    @cached_property
    def start_rows(self) -> Array:
        return columns.compute_starts(self.headers["length"])

    def get_start_rows(self, episode_indices: Array) -> Array:
        """Return the first pool row of each episode in `episode_indices`, which are indices into the source."""
        return self.start_rows[np.searchsorted(self.episode_indices, episode_indices)]

    @cached_property
    def row_episodes(self) -> Array:
        """For each row of `steps`, the index of its episode in `headers`."""
        return np.repeat(np.arange(len(self.headers), dtype=np.int32), self.headers["length"])


class PoolLoader:
    """Reads the fields of `read_schema` from `source` into pools, in the representation of `pool_schema`.

    Frames are loaded lazily if the episodes exceed `options.memory` and `source` supports random access to frames.
    """

    def __init__(self, source: ScannedSource, read_schema: Schema, options: LoaderOptions) -> None:
        self._source, self._buffer_pool = source, BufferPool()
        self.scalings = compute_scalings(source, read_schema.steps, options)
        self._scalings_with_next: dict[str, Scaling] = _extend_to_next_observation(self.scalings, read_schema)
        self.image_sizes = _extend_to_next_observation(resolve_image_sizes(read_schema, options), read_schema)
        self._set_schema(read_schema)
        if not self._is_within_budget(options) and (lazy_paths := self._find_lazy_cameras()):
            lazy_fields = {path: read_schema.steps[path].replace(codec=LAZY_CODEC) for path in lazy_paths}
            self._set_schema(Schema(read_schema.steps | lazy_fields, read_schema.episode))

    def replace_scalings(self, replacements: Mapping[Scaling, Scaling]) -> Self:
        pool_loader = copy.copy(self)
        pool_loader.scalings = {path: replacements.get(scaling, scaling) for path, scaling in self.scalings.items()}
        pool_loader._scalings_with_next = _extend_to_next_observation(pool_loader.scalings, self._read_schema)
        return pool_loader

    def select_fields(self, paths: Iterable[str]) -> Self:
        """Return a copy of this `PoolLoader` that loads only the step fields at `paths` and their presence masks."""
        pool_loader = copy.copy(self)
        pool_loader._set_schema(Schema(select_with_masks(paths, self._read_schema.steps)))
        pool_loader.scalings = {
            path: scaling for path, scaling in self.scalings.items() if path in pool_loader.pool_schema.steps
        }
        return pool_loader

    def _set_schema(self, read_schema: Schema) -> None:
        self._read_schema = read_schema
        self.pool_schema = Schema(
            {path: self._get_pool_field(path, field) for path, field in read_schema.steps.items()},
            {path: self._get_pool_field(path, field) for path, field in read_schema.episode.items()},
        )

    def _is_within_budget(self, options: LoaderOptions) -> bool:
        return bool(self.estimate_episode_bytes().sum() <= options.memory_bytes)

    def _find_lazy_cameras(self) -> set[str]:
        """Return the paths of the image fields whose frames can be read lazily by address."""
        step_fields = self._read_schema.steps
        camera_paths = {
            path for path, field in step_fields.items() if field.image and path not in self._scalings_with_next
        }
        camera_paths = camera_paths and camera_paths.intersection(list_addressable_cameras(self._source))
        # `observation` and a stored `next_observation` share an output array, so both or neither must be lazy.
        path_pairs = ({path, f"next_{path}"} for path in step_fields if has_next_field(self._read_schema, path))
        return camera_paths.difference(*(path_pair for path_pair in path_pairs if not path_pair <= camera_paths))

    def _get_pool_field(self, path: str, field: Field) -> Field:
        # A field in `image_sizes` is stored as one object per image, even if the source has raw pixels.
        if path in self.image_sizes:
            return field.replace(image=True, codec=field.codec or "png")
        return field.replace(dtype=get_result_dtype(field.dtype)) if path in self._scalings_with_next else field

    def estimate_episode_bytes(self) -> Array:
        """Return a conservative estimate of each episode's size in a pool, in bytes."""
        source, lengths = self._source, self._source.index.headers["length"]
        episode_bytes, variable_schema = lengths * _STEP_OVERHEAD_BYTES, Schema({}, {})
        for row_counts, read_fields, pool_fields, variable_fields in (
            (lengths, self._read_schema.steps, self.pool_schema.steps, variable_schema.steps),
            (1, self._read_schema.episode, self.pool_schema.episode, variable_schema.episode),
        ):
            for path, field in read_fields.items():
                element_count = int(np.prod(field.resolve_shape(1)))
                if field.is_dense:
                    episode_bytes += row_counts * (element_count * np.dtype(pool_fields[path].dtype).itemsize)
                elif field.codec == LAZY_CODEC:
                    episode_bytes += row_counts * _ADDRESS_BYTES + _FRAME_READER_BYTES
                    if source.info.capabilities.has_video:  # A final observation is then stored as an encoded image.
                        image_bytes = field.replace(codec="png").row_bytes
                        episode_bytes += (source.index.headers["final"] == RECORDED) * image_bytes
                elif field.dtype == TEXT and not field.is_ragged:
                    episode_bytes += row_counts * element_count * _TEXT_BYTES
                else:
                    episode_bytes += row_counts * _OBJECT_BYTES
                    variable_fields[path] = field
        if not variable_schema.get_fields_by_key():
            return episode_bytes
        has_lazy_frames = any(field.codec == LAZY_CODEC for field in self._read_schema.steps.values())
        return episode_bytes + (
            lengths * self._estimate_step_bytes(variable_schema) if has_lazy_frames else source.info.episodes.sizes
        )

    def _estimate_step_bytes(self, schema: Schema) -> int:
        """Estimate the bytes per step of the fields in `schema`, from up to `_SAMPLED_EPISODE_COUNT` episodes.

        `info.episodes.sizes` cannot be used with lazy frames, because those sizes consist mostly of frame bytes.
        """
        episode_count, total_bytes, step_count = len(self._source), 0, 0
        sampled_indices = np.unique(np.arange(_SAMPLED_EPISODE_COUNT) * episode_count // _SAMPLED_EPISODE_COUNT)
        for episode_batch in self._source.read(sampled_indices, schema):
            total_bytes += sum(
                map(_count_content_bytes, [*episode_batch.steps.values(), *episode_batch.episode.values()])
            )
            step_count += int(episode_batch.lengths.sum())
        return 2 * total_bytes // step_count

    def load_pool(self, episode_indices: Array, prefix_pool: EpisodePool | None = None) -> EpisodePool:
        """Return a pool of the episodes at `episode_indices`.

        If `prefix_pool` is given, it must contain the lowest of `episode_indices`, which are copied instead of read.
        """
        episode_indices = np.sort(episode_indices)
        headers = self._source.index.headers[episode_indices]
        row_count = int(headers["length"].sum())
        step_table = ColumnTable(self.pool_schema.steps, row_count, self._buffer_pool)
        episode_table = ColumnTable(self.pool_schema.episode, len(episode_indices), self._buffer_pool)
        row_offset = episode_offset = 0
        if prefix_pool:
            step_table.copy_rows_from(prefix_pool.steps)
            episode_table.copy_rows_from(prefix_pool.episode)
            row_offset, episode_offset = int(prefix_pool.headers["length"].sum()), len(prefix_pool.episode_indices)
        for episode_batch in fetch_episodes(self._source, episode_indices[episode_offset:], self._read_schema):
            for path, column in episode_batch.steps.items():
                if scaling := self._scalings_with_next.get(path):
                    column = scaling.apply(column)
                    batch_headers = headers[episode_offset : episode_offset + len(episode_batch)]
                    column[~compute_valid_row_mask(path, episode_batch.steps, batch_headers)] = 0
                step_table.write_column(
                    path, row_offset, self._to_pool_column(path, column, self._read_schema.steps[path])
                )
            for path, column in episode_batch.episode.items():
                episode_table.write_column(
                    path, episode_offset, self._to_pool_column(path, column, self._read_schema.episode[path])
                )
            row_offset += int(episode_batch.lengths.sum())
            episode_offset += len(episode_batch)
        return EpisodePool(episode_indices, headers, step_table, episode_table)

    def load_steps(
        self, pool: EpisodePool, episode_indices: Array, step_indices: Array, paths: list[str]
    ) -> dict[str, Array]:
        """Return the fields at `paths` for `step_indices` of `episode_indices`, reading episodes that `pool` lacks."""
        is_pooled, field_loader = np.isin(episode_indices, pool.episode_indices), self.select_fields(paths)
        rows = np.full(episode_indices.shape, ZERO_ROW)
        rows[is_pooled] = pool.get_start_rows(episode_indices[is_pooled]) + step_indices[is_pooled]
        step_columns = pool.steps.gather_rows(rows, paths)
        for indices in split_into_batches(np.unique(episode_indices[~is_pooled]), self._source.index.sizes):
            temporary_pool, is_loaded = field_loader.load_pool(indices), np.isin(episode_indices, indices)
            rows = temporary_pool.get_start_rows(episode_indices[is_loaded]) + step_indices[is_loaded]
            for path, column in temporary_pool.steps.gather_rows(rows, paths).items():
                step_columns[path][is_loaded] = column
        return step_columns

    def _to_pool_column(self, path: str, column: Array, read_field: Field) -> Array:
        return to_image_objects(column, read_field) if path in self.image_sizes and not read_field.codec else column


def _count_content_bytes(value: Any) -> int:
    if not isinstance(value, np.ndarray):
        return len(value)
    return sum(map(_count_content_bytes, value.flat)) if value.dtype == object else value.nbytes


def _extend_to_next_observation(values_by_path: dict[str, Any], schema: Schema) -> dict[str, Any]:
    """Return `values_by_path` with each observation's value also under its `next_observation` path in `schema`."""
    return values_by_path | {
        f"next_{path}": value for path, value in values_by_path.items() if has_next_field(schema, path)
    }
