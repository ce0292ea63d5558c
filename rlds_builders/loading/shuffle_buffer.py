"""A shuffle buffer that slides over an epoch's episode groups, while the next groups are prefetched.

In phase p the buffer contains `buffered_group_count` groups, starting with group p. A group's samples are divided
equally among the phases that contain the group, and the samples of a phase are fully shuffled.
"""

import bisect
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future

import numpy as np

from rlds_builders.episodes.schema import Array
from rlds_builders.loading.episode_pool import EpisodePool
from rlds_builders.loading.sample_order import EpisodeGroup, SampleOrder


class GroupShuffleBuffer:
    """The shuffle buffer for one epoch."""

    def __init__(
        self, order: SampleOrder, groups: list[EpisodeGroup], load_pool: Callable[[Array], EpisodePool]
    ) -> None:
        self._groups, self._load_pool = groups, load_pool
        self._buffered_group_count = min(order.buffered_group_count, len(groups))
        self._prefetched_group_count = order.prefetched_group_count
        self._sample_counts = np.diff([*(group.start_offset for group in groups), order.actor_sample_count]).tolist()
        self._phase_count = len(groups) - self._buffered_group_count + 1
        self._buffered_groups: dict[int, tuple[EpisodePool, Array]] = {}  # The pool and shuffled rows, by group index.
        self._pool_futures: dict[int, Future[EpisodePool]] = {}
        self._phase_offset, self._row_groups, self._rows = 0, np.zeros(0, np.int64), np.zeros(0, np.int64)

    def locate_samples(self, sample_indices: Array) -> Iterator[tuple[EpisodePool, Array, Array]]:
        """Yield `(pool, pool_rows, output_rows)` for the samples at `sample_indices`, which must be ascending."""
        located_count = 0
        while located_count < len(sample_indices):
            sample_index = sample_indices[located_count]
            if not self._phase_offset <= sample_index < self._phase_offset + len(self._rows):
                phase = bisect.bisect(range(self._phase_count), sample_index, key=self._compute_phase_offset) - 1
                self._enter_phase(phase)
            stop_index = np.searchsorted(sample_indices, self._phase_offset + len(self._rows))
            phase_indices = sample_indices[located_count:stop_index] - self._phase_offset
            group_indices = self._row_groups[phase_indices]
            for group_index in self._buffered_groups:
                if len(matching_rows := np.flatnonzero(group_indices == group_index)):
                    yield (
                        self._buffered_groups[group_index][0],
                        self._rows[phase_indices[matching_rows]],
                        located_count + matching_rows,
                    )
            located_count += len(phase_indices)

    def _count_samples_before(self, phase: int, group_index: int) -> int:
        """Return how many samples the group at `group_index` contributes to the phases before `phase`."""
        first_phase = max(0, group_index - self._buffered_group_count + 1)
        last_phase = min(group_index, self._phase_count - 1)
        return int(self._sample_counts[group_index] * (phase - first_phase) // (last_phase - first_phase + 1))

    def _compute_phase_offset(self, phase: int) -> int:
        return self._groups[phase].start_offset + sum(
            self._count_samples_before(phase, phase + group_offset)
            for group_offset in range(self._buffered_group_count)
        )

    def _enter_phase(self, phase: int) -> None:
        group_indices = range(phase, phase + self._buffered_group_count)
        self._buffered_groups = {
            group_index: self._buffered_groups[group_index]
            for group_index in group_indices
            if group_index in self._buffered_groups
        }
        self._buffered_groups |= {
            group_index: self._load_group(group_index)
            for group_index in group_indices
            if group_index not in self._buffered_groups
        }
        group_rows = [
            self._buffered_groups[index][1][
                self._count_samples_before(phase, index) : self._count_samples_before(phase + 1, index)
            ]
            for index in group_indices
        ]
        self._phase_offset, self._rows = self._compute_phase_offset(phase), np.concatenate(group_rows)
        self._row_groups = np.repeat(group_indices, list(map(len, group_rows)))
        if entropy := self._groups[phase].entropy:
            permutation = np.random.default_rng((*entropy, 1)).permutation(len(self._rows))
            self._rows, self._row_groups = self._rows[permutation], self._row_groups[permutation]

    def _load_group(self, group_index: int) -> tuple[EpisodePool, Array]:
        """Return the pool and shuffled rows of the group at `group_index`, and prefetch the following groups."""
        self._pool_futures = {
            index: self._pool_futures.get(index)
            or _start_prefetch(self._load_pool, self._groups[index].episode_indices)
            for index in range(group_index, min(group_index + self._prefetched_group_count + 1, len(self._groups)))
        }
        group, pool = self._groups[group_index], self._pool_futures.pop(group_index).result()
        return pool, group.compute_rows(pool.get_start_rows(group.episode_indices))


def _start_prefetch(load_pool: Callable[[Array], EpisodePool], episode_indices: Array) -> Future[EpisodePool]:
    """Call `load_pool` on `episode_indices` in a daemon thread, so that storage retries cannot block the exit."""
    future = Future[EpisodePool]()

    def run_load() -> None:
        try:
            future.set_result(load_pool(episode_indices))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_load, daemon=True).start()
    return future
