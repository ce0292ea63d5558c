"""Returns-to-go: the sum of the rewards from each step to the end of its episode."""

import numpy as np

from rlds_builders.episodes.batch import split_into_batches
from rlds_builders.episodes.headers import ABSENT, compute_action_mask
from rlds_builders.episodes.schema import Array, Schema
from rlds_builders.errors import UsageError
from rlds_builders.formats.result_cache import ResultCache
from rlds_builders.formats.source import ScannedSource, Source
from rlds_builders.loading.chunk_links import NO_CHUNK, ChunkLinks
from rlds_builders.loading.episode_pool import EpisodePool, PoolLoader
from rlds_builders.storage import typed_json


def select_return_fields(source: Source) -> Schema:
    """Return the fields of `source` that returns-to-go need. Raise `UsageError` if `reward` is not a numeric field."""
    if not ((reward := source.schema.steps.get("reward")) and reward.is_dense):
        raise UsageError(
            f"{source.path}: returns_to_go requires a numeric step field reward; found "
            f"{reward or 'no such field'}. Add a reward with Dataset.map, or pass returns_to_go=False."
        )
    return source.schema.select_fields(["reward"], ["fragment"])


class ReturnsToGo:
    """Computes returns-to-go, discounted by `gamma` and the stored discounts, or undiscounted if `gamma` is None.

    If `source` has chunks, the constructor reads their rewards once, so that a pool needs no later chunks.
    """

    def __init__(
        self, source: ScannedSource, pool_loader: PoolLoader, links: ChunkLinks | None, gamma: float | None
    ) -> None:
        self._source, self.gamma = source, gamma
        self._later_returns: Array | None = None  # For each episode, the return from the start of its next chunk.
        if links:
            links.require_later_chunks("returns_to_go")
            reward_loader = pool_loader.select_fields(["reward"] if gamma is None else ["reward", "discount"])
            self._later_returns = self._load_later_returns(reward_loader, links)

    def compute_column(self, pool: EpisodePool, dtype: str) -> Array:
        """Return the return-to-go of each row of `pool` as `dtype`, summed in float64."""
        if "fragment" in pool.episode and pool.episode["fragment"].any():
            raise UsageError(
                f"{self._source.path}: returns_to_go requires whole episodes, but the episode field fragment "
                "is true, which marks episodes as fragments. Load unfragmented episodes, or pass "
                "returns_to_go=False."
            )
        later_returns = None if self._later_returns is None else self._later_returns[pool.episode_indices]
        return _sum_rewards(pool, dtype, self._compute_discounts(pool), later_returns)

    def _compute_discounts(self, pool: EpisodePool) -> Array | None:
        """Return the discount factor between each row of `pool` and the next row, or None if `gamma` is None."""
        if self.gamma is None:
            return None
        if "discount" not in pool.steps:
            return np.full(len(pool.steps["reward"]), self.gamma, np.float64)
        return pool.steps["discount"].reshape(-1).astype(np.float64) * self.gamma

    def _load_later_returns(self, reward_loader: PoolLoader, links: ChunkLinks) -> Array:
        cache = ResultCache(self._source, "chunk-returns")
        scalings = {
            path: [scaling.offset, scaling.scale, scaling.is_clipped]
            for path, scaling in reward_loader.scalings.items()
        }
        cache_key, cached_returns = typed_json.dumps([self.gamma, scalings]), cache.load_results()
        if cache_key not in cached_returns:
            cached_returns[cache_key] = self._compute_later_returns(reward_loader, links)
            cache.save_results(cached_returns)
        return cached_returns[cache_key]

    def _compute_later_returns(self, reward_loader: PoolLoader, links: ChunkLinks) -> Array:
        shape = (len(self._source), *self._source.schema.steps["reward"].resolve_shape(0))
        chunk_returns, later_returns, chunk_discounts = np.zeros(shape), np.zeros(shape), np.ones(len(self._source))
        for indices in split_into_batches(np.flatnonzero(links.previous_indices != NO_CHUNK), self._source.index.sizes):
            pool = reward_loader.load_pool(indices)
            discounts = self._compute_discounts(pool)
            chunk_returns[indices] = _sum_rewards(pool, "float64", discounts, None)[pool.start_rows]
            if discounts is not None:
                factors = np.where(compute_action_mask(pool.headers), discounts[:-1], 1)
                chunk_discounts[indices] = np.multiply.reduceat(factors, pool.start_rows)
        for chunk_index in links.linked_indices[::-1]:
            next_index = links.next_indices[chunk_index]
            later_returns[chunk_index] = chunk_returns[next_index]
            if chunk_discounts[next_index]:  # A discount of 0 excludes all later returns, even NaN.
                later_returns[chunk_index] += chunk_discounts[next_index] * later_returns[next_index]
        return later_returns


def _sum_rewards(pool: EpisodePool, dtype: str, discounts: Array | None, later_returns: Array | None) -> Array:
    """Return the reverse cumulative sum of the rewards in each episode of `pool`, weighted by `discounts`.

    `later_returns` contains, for each episode, the return that follows the episode's last action.
    """
    reward, lengths = pool.steps["reward"], pool.headers["length"]
    action_row_indices = np.flatnonzero(compute_action_mask(pool.headers))
    returns = np.zeros(reward.shape, dtype)
    returns[action_row_indices] = reward[action_row_indices]
    # Each episode is summed separately, because one cumulative sum would propagate rounding errors and NaN across
    # episodes.
    for length in np.unique(lengths):
        is_selected = lengths == length
        reversed_rows = pool.start_rows[is_selected, None] + np.arange(length)[::-1]
        reversed_rewards = returns[reversed_rows].astype(np.float64)
        if later_returns is not None:
            # A padding step is the first step of the next chunk, so its return is not discounted.
            last_discounts = 1 if discounts is None else discounts[reversed_rows[:, 0]]
            boundary_discounts = np.where(pool.headers["final"][is_selected] == ABSENT, last_discounts, 1)
            reversed_rewards[:, 0] += np.where(
                boundary_discounts != 0, boundary_discounts * later_returns[is_selected].T, 0
            ).T
        reversed_returns = (
            reversed_rewards.cumsum(axis=1)
            if discounts is None
            else _compute_discounted_sums(reversed_rewards, discounts[reversed_rows])
        )
        returns[reversed_rows] = reversed_returns
    return returns


def _compute_discounted_sums(values: Array, factors: Array) -> Array:
    """Compute `sums[:, t] = values[:, t] + factors[:, t] * sums[:, t - 1]` in place, with a parallel prefix scan."""
    factors, shift = factors.reshape(factors.shape + (1,) * (values.ndim - 2)), 1
    while shift < values.shape[1]:
        values[:, shift:] += np.where(factors[:, shift:] != 0, factors[:, shift:] * values[:, :-shift], 0)
        factors[:, shift:] *= factors[:, :-shift]
        shift *= 2
    return values
