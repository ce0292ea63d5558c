"""The order of the samples in an epoch, as a function of the seed, the epoch and the episodes' sample counts.

Each epoch permutes the episodes, and each actor takes an equal contiguous range of their samples. That range is
partitioned into groups of episodes that fit in memory, and each group is fully shuffled. For remote storage the groups
are smaller, and `GroupShuffleBuffer` mixes several at a time.
"""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from rlds_builders.episodes import columns
from rlds_builders.episodes.schema import Array
from rlds_builders.loading.options import LoaderOptions
from rlds_builders.loading.weighted_sampling import SystematicSampler

_MAX_CACHED_GROUPS = 9  # Most cached groups are in the shuffle buffer, and the remaining groups are being prefetched.
_RUN_BYTES = 1 << 20  # Bytes of adjacent episodes that are read together, to amortize the cost of a request.
_MIN_CACHED_RUNS = 64  # Limits the bytes per run to `budget_bytes / _MIN_CACHED_RUNS`.


@dataclass(frozen=True)
class SampleAnchors:
    """The steps at which each episode has a sample: `counts` steps, starting at `first_steps` and `stride` apart."""

    counts: Array
    first_steps: Array | int = 0
    stride: int = 1

    def compute_rows(self, start_rows: Array) -> Array:
        """Return the pool row of each sample, given the first row of each episode in `start_rows`."""
        # Accumulate `rows` in place, because it is a loader's largest array.
        rows = np.full(self.counts.sum(), self.stride)
        first_rows = start_rows + self.first_steps
        last_rows = first_rows + (self.counts - 1) * self.stride
        rows[columns.compute_starts(self.counts)] = first_rows - np.concatenate([[0], last_rows[:-1]])
        return np.cumsum(rows, out=rows)


@dataclass(frozen=True)
class EpisodeGroup:
    start_offset: int  # The offset of the group's first sample in the actor's epoch.
    episode_indices: Array
    compute_unshuffled_rows: Callable[[Array], Array]
    entropy: tuple[int, ...] | None

    def compute_rows(self, start_rows: Array) -> Array:
        """Return the pool row of each sample in sampling order, given each episode's first row in `start_rows`."""
        rows = self.compute_unshuffled_rows(start_rows)
        if self.entropy:
            np.random.default_rng(self.entropy).shuffle(rows)
        return rows


class SampleOrder:
    def __init__(
        self, anchors: SampleAnchors, episode_bytes: Array, options: LoaderOptions, is_prefetchable: bool = False
    ) -> None:
        """Plan the order of `anchors` under `options`. `episode_bytes` is each episode's size in memory."""
        self._weights = None if options.weights is None else np.asarray(options.weights)
        self._sample_counts = anchors.counts if self._weights is None else anchors.counts * (self._weights > 0)
        self.episode_indices, self._stride = np.flatnonzero(self._sample_counts), anchors.stride
        self._first_steps = np.broadcast_to(anchors.first_steps, anchors.counts.shape)
        self.episode_bytes, self.budget_bytes = episode_bytes, options.memory_bytes
        self._shuffle = bool(options.shuffle)
        self.fits_in_memory = bool(episode_bytes[self.episode_indices].sum() <= self.budget_bytes)
        self.uses_shuffle_buffer = is_prefetchable and not self.fits_in_memory
        self.buffered_group_count, self.prefetched_group_count = 1, 0
        if self.uses_shuffle_buffer:
            group_count = int(
                np.clip(self.budget_bytes // episode_bytes[self.episode_indices].max(), 2, _MAX_CACHED_GROUPS)
            )
            self.prefetched_group_count = max(1, group_count // 4) if self._shuffle else group_count - 1
            self.buffered_group_count = group_count - self.prefetched_group_count
        self.group_budget_bytes = self.budget_bytes / (self.buffered_group_count + self.prefetched_group_count)
        self._actor_index, self.actor_count = map(int, options.actor or (0, 1))
        self.total_sample_count = int(self._sample_counts.sum())
        self.actor_offset, stop_offset = (
            actor_index * self.total_sample_count // self.actor_count
            for actor_index in (self._actor_index, self._actor_index + 1)
        )
        # With `equal_batches`, every actor has the same `actor_sample_count`, so the remaining samples are dropped.
        self.actor_sample_count = (
            self.total_sample_count // self.actor_count if options.equal_batches else stop_offset - self.actor_offset
        )

    def compute_digest(self, samples_depend_on_group: bool) -> str:
        """Return a hash that is equal for two `SampleOrder`s only if every seed produces the same samples in both.

        `samples_depend_on_group` is true if a sample's content depends on the other episodes in its `EpisodeGroup`.
        """
        digest = hashlib.sha256(
            repr((self._stride, self._shuffle, self._actor_index, self.actor_offset, self.actor_sample_count)).encode()
        )
        digest.update(self._sample_counts.tobytes() + self._first_steps.astype(np.int64).tobytes())
        if (self._shuffle or samples_depend_on_group) and not self.fits_in_memory:
            digest.update(
                self.episode_bytes.tobytes()
                + repr(self.group_budget_bytes).encode()
                + bytes(self.prefetched_group_count)
            )
        if self._weights is not None:
            digest.update(self._weights.tobytes())
        return digest.hexdigest()

    def plan_groups(self, seed: int, epoch: int) -> list[EpisodeGroup]:
        """Return this actor's episode groups for `seed` and `epoch`, in order."""
        # `seed` always takes two 32-bit words of `entropy`, so that distinct (seed, epoch) pairs cannot collide.
        entropy = (*divmod(seed, 2**32), epoch)
        rng = np.random.default_rng(entropy)
        permuted_episodes = self._shuffle_episodes(rng) if self._shuffle else self.episode_indices
        sampler, offset = None if self._weights is None else self._create_sampler(permuted_episodes), rng.random()
        sample_counts = sampler.count_draws(offset) if sampler else self._sample_counts[permuted_episodes]
        stop_offsets = np.cumsum(sample_counts) - self.actor_offset
        selected_indices = np.flatnonzero(
            (stop_offsets > 0) & (stop_offsets - sample_counts < self.actor_sample_count) & (sample_counts > 0)
        )
        episode_indices = permuted_episodes[selected_indices]
        start_offsets = (stop_offsets - sample_counts)[selected_indices]
        stop_offsets = np.minimum(stop_offsets[selected_indices], self.actor_sample_count)
        first_steps = self._first_steps[episode_indices] + np.maximum(-start_offsets, 0) * self._stride
        start_offsets = np.maximum(start_offsets, 0)

        def compute_weighted_rows(sampler: SystematicSampler, group_slice: slice, first_rows: Array) -> Array:
            permutation_indices, sample_indices = sampler.locate_draws(
                self.actor_offset + np.arange(start_offsets[group_slice][0], stop_offsets[group_slice][-1]), offset
            )
            return np.repeat(first_rows, stop_offsets[group_slice] - start_offsets[group_slice]) + self._compute_steps(
                permuted_episodes[permutation_indices], sample_indices
            )

        return [
            EpisodeGroup(
                int(start_offsets[group_slice.start]),
                episode_indices[group_slice],
                partial(compute_weighted_rows, sampler, group_slice)
                if sampler
                else SampleAnchors(
                    stop_offsets[group_slice] - start_offsets[group_slice], first_steps[group_slice], self._stride
                ).compute_rows,
                (*entropy, 1 + self._actor_index, group_index) if self._shuffle else None,
            )
            for group_index, group_slice in enumerate(
                _partition_by_size(self.episode_bytes[episode_indices], self.group_budget_bytes)
            )
        ]

    def _shuffle_episodes(self, rng: np.random.Generator) -> Array:
        """Return `episode_indices` permuted with `rng`.

        If `uses_shuffle_buffer` is true, small episodes stay in contiguous runs of about `run_bytes`, whose boundaries
        vary by epoch.
        """
        if not self.uses_shuffle_buffer:
            return rng.permutation(self.episode_indices)
        run_bytes = min(_RUN_BYTES, self.budget_bytes / _MIN_CACHED_RUNS)
        run_coordinates = np.cumsum(self.episode_bytes[self.episode_indices]) / run_bytes + rng.random()
        run_indices = np.unique(run_coordinates.astype(np.int64), return_inverse=True)[1]
        return self.episode_indices[np.argsort(rng.permutation(run_indices[-1] + 1)[run_indices], kind="stable")]

    def locate_samples(self, indices: Array, offsets: Array) -> tuple[Array, Array]:
        """Return the episode index and step index of the samples at `indices` in stored order.

        `offsets`, in [0, 1), affect the result only if `options.weights` is set.
        """
        item_indices, sample_indices = self._stored_order_sampler.locate_draws(indices, offsets)
        episode_indices = self.episode_indices[item_indices]
        return episode_indices, self._compute_steps(episode_indices, sample_indices)

    @cached_property
    def _stored_order_sampler(self) -> SystematicSampler:
        return self._create_sampler(self.episode_indices)

    def _create_sampler(self, episode_indices: Array) -> SystematicSampler:
        sample_counts = self._sample_counts[episode_indices]
        return SystematicSampler(
            sample_counts, sample_counts if self._weights is None else sample_counts * self._weights[episode_indices]
        )

    def _compute_steps(self, episode_indices: Array, sample_indices: Array) -> Array:
        return self._first_steps[episode_indices] + sample_indices * self._stride


def _partition_by_size(episode_bytes: Array, budget_bytes: float) -> list[slice]:
    """Partition `episode_bytes` into slices of at most `budget_bytes`, each with at least one episode.

    The slices have about equal size, because a small last group would be shuffled over few episodes.
    """
    cumulative_bytes = np.concatenate([[0.0], np.cumsum(episode_bytes)])
    slices, start_index = [], 0
    while start_index < len(episode_bytes):
        remaining_bytes = cumulative_bytes[-1] - cumulative_bytes[start_index]
        balanced_stop = np.searchsorted(
            cumulative_bytes,
            cumulative_bytes[start_index] + remaining_bytes / max(1, math.ceil(remaining_bytes / budget_bytes)),
        )
        max_stop = np.searchsorted(cumulative_bytes, cumulative_bytes[start_index] + budget_bytes, side="right") - 1
        slices.append(slice(start_index, max(start_index + 1, int(min(balanced_stop, max_stop)))))
        start_index = slices[-1].stop
    return slices
