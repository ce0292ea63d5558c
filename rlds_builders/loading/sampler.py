"""The sampler that all framework adapters use, which maps indices of a finite or infinite stream to samples."""

import bisect
import copy
import dataclasses
import secrets
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np

from rlds_builders.episodes.schema import Array, Field
from rlds_builders.errors import UsageError
from rlds_builders.formats.source import ScannedSource
from rlds_builders.loading.change_detection import has_episode_prefix, require_same_selection
from rlds_builders.loading.collation import PendingColumns, SampleColumns, start_collation
from rlds_builders.loading.data_selection import drop_added_fields
from rlds_builders.loading.episode_cache import LoaderEpisodeCache
from rlds_builders.loading.episode_pool import EpisodePool
from rlds_builders.loading.normalization import Scaling
from rlds_builders.loading.options import LoaderOptions
from rlds_builders.loading.postprocessing import SampleFormatter, UserTransformRunner
from rlds_builders.loading.sample_builder import SampleBuilder
from rlds_builders.loading.sample_order import EpisodeGroup, SampleOrder
from rlds_builders.loading.shuffle_buffer import GroupShuffleBuffer
from rlds_builders.loading.shuffle_quality import check_shuffle_quality
from rlds_builders.loading.stateless_random import compute_sample_keys, derive_keys, draw_uniform

SampleReader = Callable[[Array], PendingColumns]  # Returns the samples at ascending stream indices.


class SampleStream(Protocol):
    fields: dict[str, Field]  # The fields of one sample.
    length: int | None  # The number of samples in a pass, or None if it is infinite.
    seeds: list[int]
    epochs: list[int | None]  # The number of epochs per pass, for each dataset.
    digest: str  # A hash that differs between two streams if equal `seeds` could give different sample orders.
    has_background_work: bool  # Whether images are decoded, or a transform runs, on background threads.
    epoch_size: int  # The number of samples in one epoch, over all actors.
    episode_count: int
    is_sharded: bool  # Whether the samples are partitioned among multiple actors.
    can_refresh: bool

    def open_reader(self, seeds: Sequence[int], first_epoch: int) -> SampleReader: ...

    def fetch_samples(self, indices: Array, keys: Array) -> PendingColumns:
        """Return the samples at `indices` in stored order, with one random key per sample in `keys`."""

    def preload_episodes(self) -> None:
        """Load all episodes if they fit in `memory`, so that processes that are forked later share the pool."""

    def refresh_stream(self) -> "SampleStream":
        """Return a stream of the currently stored episodes, or `self` if the stored episodes have not changed."""

    def list_unnamed_samplers(self) -> list["DatasetSampler"]:
        """Return the samplers whose samples have no `dataset_name` entry."""

    def replace_scalings(self, replacements: Mapping[Scaling, Scaling]) -> "SampleStream":
        """Return a stream in which each scaling that is a key of `replacements` is replaced by its value."""


class DatasetSampler:
    """The sample stream of one dataset."""

    def __init__(
        self,
        create_builder: Callable[[ScannedSource, LoaderOptions], SampleBuilder],
        source: ScannedSource,
        options: LoaderOptions,
        reopen_source: Callable[[], ScannedSource] | None,
        transform_runner: UserTransformRunner | None = None,
        previous_fields: dict[str, Field] | None = None,
    ) -> None:
        self._create_builder, self._options, self._reopen = create_builder, options, reopen_source
        builder = self.builder = create_builder(source, options)
        order = self.order = SampleOrder(
            builder.anchors,
            builder.pool_loader.estimate_episode_bytes(),
            options,
            source.info.capabilities.is_prefetchable,
        )
        if not order.total_sample_count:
            condition = "" if options.weights is None else " has a positive weight and"
            raise UsageError(
                f"{source.path}: none of its {len(source)} episodes{condition} is long enough for one sample. "
                "Select episodes with more steps or, for windows, reduce size or set pad."
            )
        if options.shuffle:
            check_shuffle_quality(source, order, options.batch_size)
        self.episode_cache = LoaderEpisodeCache(builder, order)
        self.length = (
            None
            if options.epochs is None and order.actor_sample_count
            else order.actor_sample_count * int(options.epochs or 0)
        )
        # The default seed has 53 bits, because every JSON parser represents a 53-bit integer exactly.
        self.seeds = [secrets.randbits(53) if options.seed is None else int(options.seed)]
        self.epochs = [options.epochs and int(options.epochs)]
        self.digest = order.compute_digest(builder.crosses_episodes)
        self.has_background_work = bool(options.transform) or any(
            output.field.codec for output in builder.outputs.values()
        )
        self.needs_random_keys = bool(options.transform) or builder.has_random_entries
        self.epoch_size, self.episode_count = order.total_sample_count, len(source)
        self.is_sharded = order.actor_count > 1
        self.can_refresh = reopen_source is not None and options.weights is None
        self._formatter = SampleFormatter(builder.outputs, options, builder.float_flag_paths, previous_fields or {})
        self._transform_runner = transform_runner
        if options.transform and not transform_runner:
            example = self._load_example()
            self._transform_runner = UserTransformRunner(
                options.transform, self._formatter.fields, example, options.float_dtype
            )
        self.fields = (self._transform_runner or self._formatter).fields

    @property
    def scalings(self) -> dict[str, Scaling]:
        return self.builder.pool_loader.scalings

    @property
    def stats_source(self) -> ScannedSource | None:
        """The episodes that `scalings` were computed from, or None if the `stats` option was passed."""
        return (self._options.stats_source or self.builder.source) if self._options.stats is None else None

    def list_unnamed_samplers(self) -> list["DatasetSampler"]:
        return [self]

    def replace_scalings(self, replacements: Mapping[Scaling, Scaling]) -> "DatasetSampler":
        if replacements.keys().isdisjoint(self.scalings.values()):
            return self
        sampler = copy.copy(self)
        sampler.builder = self.builder.replace_scalings(replacements)
        sampler.episode_cache = LoaderEpisodeCache(sampler.builder, self.order)
        return sampler

    def _load_example(self) -> SampleColumns:
        episode_indices, step_indices = self.order.locate_samples(np.zeros(1, np.int64), np.zeros(1))
        keys = np.zeros(1, np.uint64)
        return self.start_postprocessing(
            self.gather_columns(self.episode_cache.load_pool(episode_indices), step_indices, keys), keys
        )()

    def open_reader(self, seeds: Sequence[int], first_epoch: int) -> SampleReader:
        return (_ShuffleBufferReader if self.order.uses_shuffle_buffer else _GroupReader)(self, seeds[0], first_epoch)

    def fetch_samples(self, indices: Array, keys: Array) -> PendingColumns:
        if self.builder.crosses_episodes and not self.episode_cache.get_full_pool():
            raise UsageError(
                'goals={"random": ...} with samples() or to_arrays() requires a deterministic map and '
                f"memory >= {int(self.order.episode_bytes.sum())}; got memory={self._options.memory!r}. Increase "
                "memory, or iterate over the loader."
            )
        (episode_indices, step_indices), keys = (
            self.order.locate_samples(indices, draw_uniform(keys, 0)),
            derive_keys(keys, 1),
        )
        pools = self.episode_cache.iter_covering_pools(episode_indices)
        return self.collect_samples(
            (
                (pool, pool.get_start_rows(episode_indices[output_rows]) + step_indices[output_rows], output_rows)
                for pool, output_rows in pools
            ),
            keys,
        )

    def collect_samples(self, locations: Iterable[tuple[EpisodePool, Array, Array]], keys: Array) -> PendingColumns:
        """Gather samples from several pools. Each of `locations` is a pool, rows in it, and their output rows."""
        pool_columns, pool_output_rows = [], []
        for pool, rows, output_rows in locations:
            pool_columns.append(self.gather_columns(pool, rows, keys[output_rows] if self.needs_random_keys else keys))
            pool_output_rows.append(output_rows)
        gathered_columns = _concatenate_columns(pool_columns)
        if len(pool_columns) > 1:
            inverse_permutation = np.argsort(np.concatenate(pool_output_rows))
            gathered_columns = {path: column[inverse_permutation] for path, column in gathered_columns.items()}
        return self.start_postprocessing(gathered_columns, keys)

    def compute_keys(self, stream_indices: Array, seed: int, first_epoch: int) -> Array:
        if not self.needs_random_keys:
            return np.zeros(0, np.uint64)
        epochs, sample_indices = np.divmod(stream_indices, self.order.actor_sample_count)
        return compute_sample_keys(seed, first_epoch + epochs, self.order.actor_offset + sample_indices)

    def gather_columns(self, pool: EpisodePool, rows: Array, keys: Array) -> SampleColumns:
        return self.builder.gather_columns(pool, rows) | self.builder.draw_random_columns(pool, rows, keys)

    def start_postprocessing(self, gathered_columns: SampleColumns, keys: Array) -> PendingColumns:
        formatted_columns = self._formatter.start_formatting(
            start_collation(gathered_columns, self.builder.outputs, self.builder.source.path)
        )
        return (
            self._transform_runner.start_transform(formatted_columns, keys)
            if self._transform_runner
            else formatted_columns
        )

    def preload_episodes(self) -> None:
        self.episode_cache.get_full_pool()

    def refresh_stream(self) -> "DatasetSampler":
        if not self.can_refresh or not self._reopen:
            return self
        previous_source, source = self.builder.source, self._reopen()
        if not (is_append_only := has_episode_prefix(source, previous_source)):
            require_same_selection(previous_source)
        if is_append_only and len(source) == len(previous_source):
            return self
        if is_append_only:
            source = drop_added_fields(source, previous_source.schema)
        # Keep the previous `stats`, because the policy was trained with the previous normalization.
        stats = {path: scaling.stats for path, scaling in self.scalings.items()}
        options = dataclasses.replace(self._options, stats=stats or None, stats_source=None)
        previous_fields = self._formatter.fields
        new_sampler = DatasetSampler(
            self._create_builder,
            source,
            options,
            self._reopen,
            self._transform_runner,
            previous_fields if is_append_only else None,
        )
        new_fields = new_sampler._formatter.fields
        if changed_paths := [
            path for path in previous_fields | new_fields if previous_fields.get(path) != new_fields.get(path)
        ]:
            raise UsageError(
                f"{source.path}: field {changed_paths[0]}: expected "
                f"{previous_fields.get(changed_paths[0], 'no such field')} as before the refresh, found "
                f"{new_fields.get(changed_paths[0], 'no such field')}. Create a new loader, and pass fields= "
                "and dtype= to keep the batch structure fixed."
            )
        if rounded_paths := sorted(new_sampler._formatter.rounded_paths - self._formatter.rounded_paths):
            warnings.warn(
                f"{source.path}: field {rounded_paths[0]} is stored with a wider dtype since the refresh. This "
                f"loader keeps dtype {new_fields[rounded_paths[0]].dtype}, which rounds the new values. Create "
                "a new loader to read the values exactly.",
                stacklevel=3,
            )
        if is_append_only and source.schema == previous_source.schema:
            new_sampler.episode_cache.reuse_episodes(self.episode_cache)
        return new_sampler


def _concatenate_columns(segments: list[SampleColumns]) -> SampleColumns:
    if len(segments) == 1:
        return segments[0]
    return {path: np.concatenate([segment[path] for segment in segments]) for path in segments[0]}


class _GroupReader:
    """Reads the samples of one pass, with one `EpisodeGroup` in memory at a time."""

    def __init__(self, sampler: DatasetSampler, seed: int, first_epoch: int) -> None:
        self._sampler, self._seed, self._first_epoch = sampler, seed, first_epoch
        self._epoch_groups: tuple[int, list[EpisodeGroup]] | None = None
        self._pool: EpisodePool | None = None
        self._group_offset, self._rows = 0, np.zeros(0, np.int64)

    def __call__(self, stream_indices: Array) -> PendingColumns:
        sampler, group_rows = self._sampler, self._iter_group_rows(stream_indices)
        keys = sampler.compute_keys(stream_indices, self._seed, self._first_epoch)
        if sampler.episode_cache.get_full_pool():  # Gather once, even if `stream_indices` span many short epochs.
            group_rows = iter([np.concatenate(list(group_rows))])
        segments, row_offset = [], 0
        for rows in group_rows:
            segments.append(sampler.gather_columns(self._get_pool(), rows, keys[row_offset : row_offset + len(rows)]))
            row_offset += len(rows)
        return sampler.start_postprocessing(_concatenate_columns(segments), keys)

    def _get_pool(self) -> EpisodePool:
        assert self._pool
        return self._pool

    def _iter_group_rows(self, stream_indices: Array) -> Iterator[Array]:
        """Yield the pool rows for `stream_indices`, one group at a time. Each array refers to the current `_pool`."""
        while len(stream_indices):
            if not self._group_offset <= stream_indices[0] < self._group_offset + len(self._rows):
                self._load_group_at(int(stream_indices[0]))
            count_in_group = np.searchsorted(stream_indices, self._group_offset + len(self._rows))
            yield self._rows[stream_indices[:count_in_group] - self._group_offset]
            stream_indices = stream_indices[count_in_group:]

    def _load_group_at(self, stream_index: int) -> None:
        order = self._sampler.order
        epoch, sample_index = divmod(stream_index, order.actor_sample_count)
        if not self._epoch_groups or self._epoch_groups[0] != epoch:
            self._epoch_groups = epoch, order.plan_groups(self._seed, self._first_epoch + epoch)
        groups = self._epoch_groups[1]
        group = groups[bisect.bisect(groups, sample_index, key=lambda group: group.start_offset) - 1]
        # Release the previous `_pool` first, because two pools would exceed `memory`.
        self._pool, self._rows = None, np.zeros(0, np.int64)
        cache = self._sampler.episode_cache
        pool = self._pool = cache.get_full_pool() or cache.load_pool(group.episode_indices)
        self._group_offset = epoch * order.actor_sample_count + group.start_offset
        self._rows = group.compute_rows(pool.get_start_rows(group.episode_indices))


class _ShuffleBufferReader:
    """Reads one pass from remote storage through a shuffle buffer."""

    def __init__(self, sampler: DatasetSampler, seed: int, first_epoch: int) -> None:
        self._sampler, self._seed, self._first_epoch = sampler, seed, first_epoch
        self._buffer: tuple[int, GroupShuffleBuffer] | None = None

    def __call__(self, stream_indices: Array) -> PendingColumns:
        keys = self._sampler.compute_keys(stream_indices, self._seed, self._first_epoch)
        return self._sampler.collect_samples(self._locate_samples(stream_indices), keys)

    def _locate_samples(self, stream_indices: Array) -> Iterator[tuple[EpisodePool, Array, Array]]:
        order = self._sampler.order
        epochs, sample_indices = np.divmod(stream_indices, order.actor_sample_count)
        for epoch in np.unique(epochs).tolist():
            if not self._buffer or self._buffer[0] != epoch:
                groups = order.plan_groups(self._seed, self._first_epoch + epoch)
                self._buffer = epoch, GroupShuffleBuffer(order, groups, self._sampler.episode_cache.load_pool)
            epoch_rows = np.flatnonzero(epochs == epoch)
            yield from (
                (pool, rows, epoch_rows[output_rows])
                for pool, rows, output_rows in self._buffer[1].locate_samples(sample_indices[epoch_rows])
            )
