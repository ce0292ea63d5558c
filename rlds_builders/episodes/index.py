"""Per-episode identity and size, which every transform propagates."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from rlds_builders.episodes.schema import Array

NO_NEXT_CHUNK = -1
NOT_CUT = -1


@dataclass(frozen=True, eq=False, kw_only=True)
class EpisodeListing:
    """The properties of episodes that are known without a scan. Each array has one element per episode.

    An episode is a *chunk* if it is a range of the steps of a longer one, its *parent episode*.

    Attributes:
        sizes: approximate bytes in memory.
        numbers: the episode numbers that users see. They are assigned when a dataset is listed, before any episode is
            skipped, cut or filtered, so the chunks that `split_episodes` makes of one episode share its number.
        parents: integers that are equal for the chunks and the copies of one episode, and differ otherwise.
        step_offsets: the index of the first step in the parent episode.
        next_offsets: the step offset of the following chunk of the parent episode, or `NO_NEXT_CHUNK`.
        cut_offsets: the index of the first step in the episode that has this number, or `NOT_CUT` if it is uncut.
        ranks: sort keys for the order that the episodes had before any shuffle.
        ids: the `episode_id` fields, or None if they have to be read.
        number_count: the count of assigned numbers, including those of skipped and filtered episodes.
        skipped_numbers: the sorted numbers of the episodes that could not be read.
        parent_namespace: identifies the dataset within which `parents` are comparable, if its path does not.
        is_reordered: whether a user chose an order other than that of the `episode_index` fields.
    """

    sizes: Array
    numbers: Array
    parents: Array
    step_offsets: Array
    next_offsets: Array
    cut_offsets: Array
    ranks: Array
    ids: Array | None
    number_count: int
    skipped_numbers: tuple[int, ...] = ()
    parent_namespace: str = ""
    is_reordered: bool = False

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def is_chunk(self) -> Array:
        return (self.step_offsets > 0) | (self.next_offsets != NO_NEXT_CHUNK)

    @property
    def original_order(self) -> Array:
        """The indices of the episodes, in the order that they had before any shuffle."""
        return np.argsort(self.ranks, kind="stable")

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def take(self, indices: Array) -> Self:
        """Return the listing of the episodes at `indices`."""
        return self.replace(
            **{name: array[indices] for name, array in vars(self).items() if isinstance(array, np.ndarray)}
        )

    def with_headers(self, headers: Array) -> "EpisodeIndex":
        return EpisodeIndex(**vars(self.to_listing()), headers=headers)

    def to_listing(self) -> "EpisodeListing":
        return EpisodeListing(**{name: value for name, value in vars(self).items() if name != "headers"})

    def describe_chunks(self) -> dict[str, Array]:
        """Return `parents`, `step_offsets` and `next_offsets` by name, for a writer to store, or {} without chunks."""
        if not self.is_chunk.any():
            return {}
        return {"parents": self.parents, "step_offsets": self.step_offsets, "next_offsets": self.next_offsets}

    def group_chunks(self, indices: Array) -> Array:
        """Return a group number, from 0 in order of appearance, for each episode at `indices`.

        The chunks of one parent episode have the same group number.
        """
        if not self.is_chunk.any():
            return np.arange(len(indices))
        _, first_indices, groups = np.unique(self.parents[indices], return_index=True, return_inverse=True)
        return np.argsort(np.argsort(first_indices))[groups]

    def compute_group_ranks(self) -> Array:
        """Return each episode's group number from `group_chunks`, with the groups numbered in `original_order`."""
        group_ranks = np.empty(len(self), np.int64)
        group_ranks[self.original_order] = self.group_chunks(self.original_order)
        return group_ranks


@dataclass(frozen=True, eq=False, kw_only=True)
class EpisodeIndex(EpisodeListing):
    """A listing that also has each episode's length and ending, as a `HEADER_DTYPE` row of `headers`."""

    headers: Array

    @property
    def lengths(self) -> Array:
        """The step count of each episode, including its padding step."""
        return self.headers["length"]


def list_episodes(sizes: Array, ids: Array | None = None, skipped_numbers: tuple[int, ...] = ()) -> EpisodeListing:
    """Return the listing of a format's episodes, numbered in order. None of them is a chunk.

    Args:
        sizes: the approximate bytes of each episode in memory.
        ids: each episode's `episode_id`, if they are known without reading the episodes.
        skipped_numbers: the numbers of the episodes that `skip_bad` skipped. They are not assigned to other episodes.
    """
    episode_count, number_count = len(sizes), len(sizes) + len(skipped_numbers)
    indices = np.arange(episode_count)
    return EpisodeListing(
        sizes=np.asarray(sizes),
        numbers=np.delete(np.arange(number_count), skipped_numbers) if skipped_numbers else indices,
        parents=indices,
        step_offsets=np.zeros(episode_count, np.int64),
        next_offsets=np.full(episode_count, NO_NEXT_CHUNK),
        cut_offsets=np.full(episode_count, NOT_CUT),
        ranks=indices,
        ids=ids,
        number_count=number_count,
        skipped_numbers=tuple(sorted(skipped_numbers)),
    )


def estimate_sizes(lengths: Array, step_bytes: int) -> Array:
    """Return the approximate bytes in memory of episodes with `lengths` steps."""
    return lengths * step_bytes + 256
