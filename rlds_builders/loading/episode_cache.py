"""A loader's episode cache: all episodes if they fit in the memory budget, otherwise an LRU cache for random access."""

import threading
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from rlds_builders.episodes.schema import Array
from rlds_builders.loading.change_detection import is_nondeterministic
from rlds_builders.loading.episode_pool import EpisodePool
from rlds_builders.loading.sample_builder import SampleBuilder
from rlds_builders.loading.sample_order import SampleOrder
from rlds_builders.storage.lru_cache import LruCache


class LoaderEpisodeCache:
    def __init__(self, builder: SampleBuilder, order: SampleOrder) -> None:
        self._builder, self._order = builder, order
        self._full_pool: EpisodePool | None = None
        self._lru_cache: LruCache[int, EpisodePool] = LruCache(
            order.budget_bytes, lambda episode_index: order.episode_bytes[episode_index]
        )
        self._lock = threading.Lock()  # Grain requests samples from multiple threads.

    @cached_property
    def _is_nondeterministic(self) -> bool:
        return is_nondeterministic(self._builder.source, self._order.episode_indices)

    def get_full_pool(self) -> EpisodePool | None:
        """Return a cached pool of all episodes, or None if the episodes exceed `memory` or have a random `map`."""
        with self._lock:
            if self._full_pool is None and self._order.fits_in_memory and not self._is_nondeterministic:
                self._full_pool = self.load_pool(self._order.episode_indices)
            return self._full_pool

    def reuse_episodes(self, previous_cache: "LoaderEpisodeCache") -> None:
        """Reuse the pool of `previous_cache`, so that only appended episodes are read.

        The episodes of `previous_cache` must be a prefix of `self._order.episode_indices`.
        """
        if (
            previous_cache._full_pool
            and self._order.fits_in_memory
            and previous_cache._builder.pool_loader.pool_schema == self._builder.pool_loader.pool_schema
        ):
            self._full_pool = self.load_pool(self._order.episode_indices, previous_cache._full_pool)

    def load_pool(self, episode_indices: Array, prefix_pool: EpisodePool | None = None) -> EpisodePool:
        pool = self._builder.pool_loader.load_pool(episode_indices, prefix_pool)
        self._builder.add_derived_columns(pool)
        return pool

    def iter_covering_pools(self, episode_indices: Array) -> Iterator[tuple[EpisodePool, Array]]:
        """Yield pools that together contain `episode_indices`, each with the indices of `episode_indices` it covers."""
        if full_pool := self.get_full_pool():
            yield full_pool, np.arange(len(episode_indices))
            return
        sort_order = np.argsort(episode_indices, kind="stable")
        for indices in np.split(sort_order, np.flatnonzero(np.diff(episode_indices[sort_order])) + 1):
            yield self._get_episode_pool(int(episode_indices[indices[0]])), indices

    def _get_episode_pool(self, episode_index: int) -> EpisodePool:
        with self._lock:
            if self._is_nondeterministic:
                return self.load_pool(np.array([episode_index]))
            return self._lru_cache.get_or_load(episode_index, lambda index: self.load_pool(np.array([index])))

    def __reduce__(self) -> tuple[Any, ...]:
        return LoaderEpisodeCache, (self._builder, self._order)
