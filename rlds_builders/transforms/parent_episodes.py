"""Grouping the chunks of a source into parent episodes, for operations that depend on an entire episode."""

from collections.abc import Collection, Iterator

import numpy as np

from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import ABSENT, apply_headers, clear_padding_step, count_actions
from rlds_builders.episodes.index import NO_NEXT_CHUNK, NOT_CUT, EpisodeListing
from rlds_builders.episodes.schema import Array, Schema
from rlds_builders.errors import UsageError
from rlds_builders.formats.key_aliases import ENDING_KEYS
from rlds_builders.formats.source import ScannedSource, Source
from rlds_builders.formats.source_info import SourceInfo
from rlds_builders.formats.transform import ScannedTransform, derive_info
from rlds_builders.option_syntax import format_flags


class ParentEpisodes:
    """The chunks of `source`, grouped by episode. A missing chunk raises `UsageError`, prefixed with `key`.

    The *action sequence* is the concatenation of the actions of all parent episodes.

    Attributes:
        parent_indices: for each episode of `source`, the index of its parent episode in `joined`.
        joined: the parent episodes, in the order of their first chunks. It is `source` if that has no chunks.
        chunk_order: the indices of `source` in the order of the action sequence.
        action_starts: for each episode of `source`, the offset of its first action in the action sequence.
    """

    def __init__(self, source: ScannedSource, key: str) -> None:
        episodes, self.source = source.index, source
        self.parent_indices = _group_chunks(episodes)
        self.chunk_order = np.lexsort((episodes.step_offsets, self.parent_indices))
        _require_all_chunks(episodes.take(self.chunk_order), self.parent_indices[self.chunk_order], key)
        self.action_starts = np.empty(len(source), np.int64)
        self.action_starts[self.chunk_order] = columns.compute_starts(count_actions(episodes.headers)[self.chunk_order])
        first_chunks = self.chunk_order[episodes.step_offsets[self.chunk_order] == 0]
        self.joined = (
            self.move_boundaries(first_chunks, np.zeros_like(first_chunks)) if episodes.is_chunk.any() else source
        )

    def move_boundaries(self, chunk_indices: Array, start_offsets: Array) -> "RecutChunkSource":
        """Return the episodes that start `start_offsets` actions into the chunks at `chunk_indices`.

        Each new episode has the identity and episode fields of its chunk, and ends where the next new episode of the
        same parent starts. Every parent needs at least one entry in `chunk_indices`, and its first new episode starts
        at step 0 regardless of `start_offsets`.
        """
        return RecutChunkSource(self, chunk_indices, start_offsets)


class RecutChunkSource(ScannedTransform):
    """The steps of a chunked source, cut at other boundaries. See `ParentEpisodes.move_boundaries`.

    Attributes:
        action_starts: for each episode, the offset of its first action in the action sequence.
    """

    def __init__(self, parents: ParentEpisodes, chunk_indices: Array, start_offsets: Array) -> None:
        episodes, order = parents.source.index, parents.chunk_order
        self._chunk_indices, self._chunk_order = chunk_indices, order
        self._chunk_starts = parents.action_starts[order]
        self._chunk_stops = self._chunk_starts + count_actions(episodes.headers)[order]
        # Offsets in `order` of the first and last chunk of each new episode's parent episode.
        sorted_parents, self._parent_indices = parents.parent_indices[order], parents.parent_indices[chunk_indices]
        self._first_chunks = np.searchsorted(sorted_parents, self._parent_indices)
        self._last_chunks = np.searchsorted(sorted_parents, self._parent_indices, "right") - 1
        action_starts = parents.action_starts[chunk_indices] + start_offsets
        self._order = np.lexsort((action_starts, self._parent_indices))
        has_successor = np.diff(self._parent_indices[self._order], append=-1) == 0
        self._is_continued = np.empty(len(action_starts), bool)
        self._is_continued[self._order] = has_successor
        first_indices = self._order[~np.roll(has_successor, 1)]
        action_starts[first_indices] = self._chunk_starts[self._first_chunks[first_indices]]
        self.action_starts, self._action_stops = action_starts, self._chunk_stops[self._last_chunks]
        self._action_stops[self._order[has_successor]] = action_starts[self._order[np.roll(has_successor, 1)]]
        self._cached_chunk: tuple[Schema, EpisodeBatch] | None = None
        super().__init__(parents.source)

    def transform_info(self) -> SourceInfo:
        info, chunks, indices = derive_info(self.parent.info), self.parent.index, self._chunk_indices
        ending_indices = np.where(self._is_continued, indices, self._chunk_order[self._last_chunks])
        headers, action_counts = chunks.headers[ending_indices], self._action_stops - self.action_starts
        headers["length"], headers["index"] = (
            action_counts + (headers["final"] != ABSENT),
            chunks.headers["index"][indices],
        )
        episodes = chunks.take(indices)
        sizes = np.ceil(episodes.sizes * ((headers["length"] + 1) / (episodes.lengths + 1))).astype(np.int64)
        splits = {name: np.flatnonzero(np.isin(indices, split_indices)) for name, split_indices in info.splits.items()}
        return info.replace(
            episodes=self.update_offsets(episodes.replace(sizes=sizes), action_counts).with_headers(headers),
            splits={name: split_indices for name, split_indices in splits.items() if len(split_indices)},
        )

    def update_offsets(self, episodes: EpisodeListing, action_counts: Array) -> EpisodeListing:
        """Return `episodes`, this source's listing, with the offsets recomputed from `action_counts`."""
        order = self._order
        action_starts = columns.compute_starts(action_counts[order])

        def compute_offsets(is_first: Array) -> Array:
            offsets = np.empty(len(order), np.int64)
            offsets[order] = action_starts - np.maximum.accumulate(np.where(is_first, action_starts, 0))
            return offsets

        is_first_chunk = np.diff(self._parent_indices[order], prepend=-1) != 0
        step_offsets = compute_offsets(is_first_chunk)
        cut_offsets = compute_offsets(is_first_chunk | (np.diff(episodes.numbers[order], prepend=-1) != 0))
        return episodes.replace(
            step_offsets=step_offsets,
            next_offsets=np.where(self._is_continued, step_offsets + action_counts, NO_NEXT_CHUNK),
            cut_offsets=np.where(episodes.cut_offsets == NOT_CUT, NOT_CUT, cut_offsets),
        )

    def map_indices(self, indices: Array) -> Iterator[tuple[Source, Array]]:
        yield self.parent, self._chunk_indices[indices]

    def list_addressable_cameras(self) -> Collection[str]:
        return ()

    def compute_cache_key(self) -> object:
        parent_key = super().compute_cache_key()
        return parent_key and [parent_key, self.action_starts]

    def read_batch(self, indices: Array, schema: Schema, threads: int) -> EpisodeBatch:
        return EpisodeBatch.join(self._read_episode(index, schema, threads) for index in indices.tolist())

    def _read_episode(self, index: int, schema: Schema, threads: int) -> EpisodeBatch:
        header, start_offset, last_chunk = (
            self.index.headers[[index]],
            self.action_starts[index],
            self._last_chunks[index],
        )
        stop_offset = start_offset + header["length"].item()
        candidate_offsets = np.arange(self._first_chunks[index], last_chunk + 1)
        # Only `last_chunk` contributes its padding step: the padding step of any other chunk repeats the next chunk's
        # first step.
        row_stops = np.where(candidate_offsets == last_chunk, stop_offset, self._chunk_stops[candidate_offsets])
        is_read = np.maximum(self._chunk_starts[candidate_offsets], start_offset) < np.minimum(row_stops, stop_offset)
        is_read |= self._chunk_order[candidate_offsets] == self._chunk_indices[index]
        chunks = self._read_chunks(self._chunk_order[candidate_offsets[is_read]], schema, threads)
        column_slices: dict[str, list[Array]] = {path: [] for path in schema.steps}
        episode = EpisodeBatch(header["length"], {}, {})
        for chunk, offset, row_stop in zip(
            chunks, self._chunk_starts[candidate_offsets[is_read]], row_stops[is_read], strict=True
        ):
            for path, slices in column_slices.items():
                slices.append(chunk.steps[path][max(start_offset - offset, 0) : min(row_stop, stop_offset) - offset])
            if chunk.indices[0] == self._chunk_indices[index]:
                episode.episode = {path: column.copy() for path, column in chunk.episode.items()}
        episode.steps = {path: np.concatenate(slices) for path, slices in column_slices.items()}
        if len(candidate_offsets) > 1:
            apply_headers(episode, header, self.schema)
        if self._is_continued[index]:
            clear_padding_step(episode, header, schema, ENDING_KEYS)
        return episode

    def _read_chunks(self, indices: Array, schema: Schema, threads: int) -> Iterator[EpisodeBatch]:
        """Yield the chunks at `indices` one by one. Cache the last chunk, in which the next episode usually starts."""
        cached_chunk = self._cached_chunk
        if cached_chunk and cached_chunk[0] == schema and cached_chunk[1].indices[0] == indices[0]:
            yield cached_chunk[1]
            indices = indices[1:]
        for batch in self.parent.read(indices, schema, threads):
            for chunk in batch.split():
                self._cached_chunk = schema, chunk
                yield chunk


def _group_chunks(episodes: EpisodeListing) -> Array:
    """Return the group index of each of `episodes`. Unlike in `group_chunks`, duplicates form separate groups."""
    if not episodes.is_chunk.any():
        return np.arange(len(episodes))
    order = np.lexsort((episodes.step_offsets, episodes.parents))
    keys = np.stack([episodes.parents, episodes.step_offsets], axis=1)
    copy_numbers = np.empty(len(episodes), np.int64)
    copy_numbers[order] = columns.compute_step_indices(np.unique(keys, axis=0, return_counts=True)[1])
    disambiguated_episodes = episodes.replace(parents=episodes.parents * (copy_numbers.max() + 1) + copy_numbers)
    return disambiguated_episodes.group_chunks(np.arange(len(episodes)))


def _require_all_chunks(chunks: EpisodeListing, parent_indices: Array, key: str) -> None:
    """Raise `UsageError` if a chunk is missing. `chunks` and `parent_indices` are sorted by parent, then by offset."""
    is_first = np.diff(parent_indices, prepend=-1) != 0
    expected_next_offsets = np.where(np.roll(is_first, -1), NO_NEXT_CHUNK, np.roll(chunks.step_offsets, -1))
    lacks_start = is_first & (chunks.step_offsets > 0)
    if (gap_indices := np.flatnonzero(lacks_start | (chunks.next_offsets != expected_next_offsets))).size:
        offset = 0 if lacks_start[gap_indices[0]] else chunks.next_offsets[gap_indices[0]]
        incomplete_numbers = np.unique(chunks.numbers[np.isin(parent_indices, parent_indices[gap_indices])])
        raise UsageError(
            f"{key} depends on whole episodes, and episode {chunks.numbers[gap_indices[0]]} lacks its chunk at step "
            f"{offset}. Apply {key} before you select chunks, or remove the incomplete episodes with "
            f"{format_flags(exclude=','.join(map(str, incomplete_numbers)))}."
        )
