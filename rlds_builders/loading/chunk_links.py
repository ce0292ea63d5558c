"""Links between consecutive chunks of an episode, so that samples refer to the parent episode."""

import numpy as np

from rlds_builders.episodes.headers import count_actions
from rlds_builders.episodes.index import NO_NEXT_CHUNK
from rlds_builders.episodes.schema import Array
from rlds_builders.errors import UsageError
from rlds_builders.formats.source import ScannedSource

NO_CHUNK = -1


class ChunkLinks:
    """The previous and next chunk of each episode of a source. An unchunked episode counts as a single chunk.

    Attributes:
        next_indices: the index of the following chunk, or `NO_CHUNK` if the source has none.
        previous_indices: the index of the preceding chunk, or `NO_CHUNK` if the source has none.
        last_indices: the index of the last chunk that is reachable through `next_indices`.
        action_counts: the number of steps that the chunk does not share with the following chunk.
        first_timesteps: the timestep of the chunk's first step in the parent episode.
        linked_indices: the indices of the chunks that have a following chunk, in ascending order of step offset.
    """

    def __init__(self, source: ScannedSource) -> None:
        index = self._index = source.index
        self._path, chunk_indices = source.path, np.flatnonzero(index.is_chunk)
        chunk_indices = chunk_indices[np.argsort(index.step_offsets[chunk_indices], kind="stable")]
        parents, offsets, next_offsets = (
            values[chunk_indices].tolist() for values in (index.parents, index.step_offsets, index.next_offsets)
        )
        index_by_start = dict(zip(zip(parents, offsets, strict=True), chunk_indices.tolist(), strict=True))
        index_by_stop = dict(zip(zip(parents, next_offsets, strict=True), chunk_indices.tolist(), strict=True))
        self.next_indices, self.previous_indices = np.full((2, len(source)), NO_CHUNK)
        self.action_counts, self.first_timesteps = count_actions(index.headers), index.step_offsets.copy()
        for chunk_index, parent, offset, next_offset in zip(chunk_indices, parents, offsets, next_offsets, strict=True):
            if next_offset > offset:
                self.next_indices[chunk_index] = index_by_start.get((parent, next_offset), NO_CHUNK)
            previous_index = index_by_stop.get((parent, offset), NO_CHUNK)
            if previous_index != NO_CHUNK and index.step_offsets[previous_index] < offset:
                self.previous_indices[chunk_index] = previous_index
                # `step_offsets` cannot be used here, because it still counts the steps that an operation dropped.
                self.first_timesteps[chunk_index] = (
                    self.first_timesteps[previous_index] + self.action_counts[previous_index]
                )
        self.linked_indices = chunk_indices[self.next_indices[chunk_indices] != NO_CHUNK]
        self.last_indices = np.arange(len(source))
        for chunk_index in self.linked_indices[::-1]:
            self.last_indices[chunk_index] = self.last_indices[self.next_indices[chunk_index]]

    def require_later_chunks(self, option_name: str) -> None:
        """Raise `UsageError` for `option_name` unless every chunk is followed by all later chunks of its episode."""
        index = self._index
        is_incomplete = (index.next_offsets != NO_NEXT_CHUNK) & (self.next_indices == NO_CHUNK)
        if is_incomplete.any():
            chunk_index = is_incomplete.argmax()
            raise UsageError(
                f"{self._path}: {option_name} requires the end of each episode, but episode "
                f"{index.numbers[chunk_index]} is a chunk whose continuation from step "
                f"{index.next_offsets[chunk_index]} is not in the dataset. Select all chunks of an episode, "
                "for example with split() or split=, or keep all chunks and pass weights= with 0 for the "
                "chunks to exclude."
            )

    def locate_steps(self, indices: Array, steps: Array) -> tuple[Array, Array]:
        """Return the chunk indices and step indices for `steps` of the chunks at `indices`.

        A negative step refers to an earlier chunk. A step before the earliest chunk in the source is clamped to that
        chunk's first step.
        """
        indices, steps = (values.copy() for values in np.broadcast_arrays(indices, steps))
        while (is_earlier := (steps < 0) & (self.previous_indices[indices] != NO_CHUNK)).any():
            indices[is_earlier] = self.previous_indices[indices[is_earlier]]
            steps[is_earlier] += self.action_counts[indices[is_earlier]]
        return indices, np.maximum(steps, 0)


def find_chunk_links(source: ScannedSource) -> ChunkLinks | None:
    """Return the `ChunkLinks` of `source`, or None if it has no chunks."""
    return ChunkLinks(source) if source.index.is_chunk.any() else None
