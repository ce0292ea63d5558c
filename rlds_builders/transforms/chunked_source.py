"""Splitting long episodes into chunks, so that each record stays within TFRecord's size limit."""

from collections.abc import Collection, Iterator
from typing import Protocol, runtime_checkable

import numpy as np

from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import (
    ABSENT,
    RECORDED,
    apply_headers,
    clear_padding_step,
    count_actions,
    has_ending_fields,
)
from rlds_builders.episodes.index import NOT_CUT, estimate_sizes
from rlds_builders.episodes.schema import Array, Schema
from rlds_builders.errors import UsageError
from rlds_builders.formats.key_aliases import ENDING_KEYS
from rlds_builders.formats.source import ScannedSource, Source, conform_batch
from rlds_builders.formats.source_info import SourceInfo
from rlds_builders.formats.transform import ScannedTransform, StepRangeReader, find_readers
from rlds_builders.transforms.concatenated_source import deduplicate_ids
from rlds_builders.transforms.subset import select_episodes


@runtime_checkable
class _ChunkProvider(Protocol):
    def select_parent_episodes(self, indices: Array) -> ScannedSource:
        """Return the episodes that the chunks at `indices` were cut from."""


class ChunkedEpisodeSource(ScannedTransform):
    """The episodes of `parent` in chunks of at most `max_action_count` actions.

    Each chunk except the last is truncated, and ends with the first observation of the next chunk.
    """

    def __init__(self, parent: ScannedSource, max_action_count: int) -> None:
        if max_action_count < 1:
            raise UsageError(f"split_episodes must be at least 1 action per chunk; got {max_action_count}.")
        self._max_action_count = max_action_count
        chunk_counts = np.maximum(1, -(-count_actions(parent.index.headers) // max_action_count))
        self._parent_indices = np.repeat(np.arange(len(parent)), chunk_counts)
        self._chunk_numbers = columns.compute_step_indices(chunk_counts)
        self._is_cut = chunk_counts[self._parent_indices] > 1
        self._is_continued = self._chunk_numbers < chunk_counts[self._parent_indices] - 1
        self._cached_episode: tuple[int, Schema, EpisodeBatch] | None = None
        super().__init__(parent)

    def transform_info(self) -> SourceInfo:
        info, episodes = self.parent.info, self.parent.index.take(self._parent_indices)
        headers, offsets = (
            self._create_chunk_headers(),
            episodes.step_offsets + self._chunk_numbers * self._max_action_count,
        )
        episodes = episodes.replace(
            headers=headers,
            sizes=estimate_sizes(headers["length"], info.schema.step_bytes),
            step_offsets=offsets,
            next_offsets=np.where(self._is_continued, offsets + self._max_action_count, episodes.next_offsets),
            cut_offsets=np.where(self._is_cut, self._chunk_numbers * self._max_action_count, NOT_CUT),
            ranks=headers["index"],
            ids=self._create_ids(),
        )
        reads_ranges = len(self.parent) and self._read_step_range(0, 0, 1, Schema({})) is not None
        capabilities = info.capabilities.replace(
            has_random_access=False,
            is_prefetchable=False,  # Threads would evict each other's cached episode.
            max_reader_count=None if reads_ranges else len(self.parent),
        )
        splits = {
            name: np.flatnonzero(np.isin(self._parent_indices, split_indices))
            for name, split_indices in info.splits.items()
        }
        if cut_count := len(np.unique(self._parent_indices[self._is_cut])):
            info = info.add_notes([f"Cut {cut_count} episodes into chunks of {self._max_action_count} actions."])
            info = info.replace(
                provenance=info.provenance.replace(intact=False), has_stale_metadata=True, has_changed_steps=True
            )
        return info.replace(episodes=episodes, splits=splits, capabilities=capabilities)

    def map_indices(self, indices: Array) -> Iterator[tuple[Source, Array]]:
        yield self.parent, self._parent_indices[indices]

    def select_parent_episodes(self, indices: Array) -> ScannedSource:
        return select_episodes(self.parent, np.array(list(dict.fromkeys(self._parent_indices[indices].tolist())), int))

    def list_addressable_cameras(self) -> Collection[str]:
        return ()  # Each chunk would store the frame addresses of its entire episode.

    def _create_ids(self) -> Array | None:
        """Return unique chunk IDs, or None if `parent.index.ids` is None or `parent` has no ending fields.

        IDs are deduplicated, because a new chunk ID may equal a stored one.
        """
        if (ids := self.parent.index.ids) is None or not has_ending_fields(self.parent.schema):
            return None
        ids = ids[self._parent_indices]
        ids[self._is_cut] += columns.to_object_array(
            f"/{chunk_number}" for chunk_number in self._chunk_numbers[self._is_cut]
        )
        order = np.argsort(self._is_cut, kind="stable")  # Uncut episodes come first, so that they keep their IDs.
        ids[order] = deduplicate_ids(ids[order].tolist())
        return ids

    def _create_chunk_headers(self) -> Array:
        headers, is_continued = self.parent.index.headers[self._parent_indices], self._is_continued
        headers["length"] -= self._chunk_numbers * self._max_action_count
        # If endings are inferred, one padding step among last steps with actions would be misread as having an action.
        has_overlap_step = has_ending_fields(self.parent.schema) | (headers["final"] != ABSENT)
        headers["length"][is_continued] = self._max_action_count + has_overlap_step[is_continued]
        headers["final"][is_continued & has_overlap_step] = RECORDED
        headers["terminated"][is_continued] = headers["invalid"][is_continued] = False
        headers["truncated"][is_continued] = True
        headers["index"] = np.arange(len(headers))
        return headers

    def read_batch(self, indices: Array, schema: Schema, threads: int) -> EpisodeBatch:
        return EpisodeBatch.join(self._read_chunk(index, schema, threads) for index in indices.tolist())

    def _read_chunk(self, index: int, schema: Schema, threads: int) -> EpisodeBatch:
        chunk_number, header = int(self._chunk_numbers[index]), self.index.headers[[index]]
        start_step = chunk_number * self._max_action_count
        step_batch = self._read_steps(
            int(self._parent_indices[index]), start_step, start_step + header["length"].item(), schema, threads
        )
        step_batch = conform_batch(step_batch, self.schema, schema, threads)
        steps = {path: column.copy() for path, column in step_batch.steps.items()}
        chunk = EpisodeBatch(header["length"], steps, dict(step_batch.episode))
        apply_headers(chunk, header, self.schema, ("is_first", "is_last") if self._is_cut[index] else ())
        if self.index.ids is not None:
            chunk.episode["episode_id"] = self.index.ids[[index]]
        elif self._is_cut[index] and has_ending_fields(self.schema) and "episode_id" in chunk.episode:
            chunk.episode["episode_id"] = chunk.episode["episode_id"] + f"/{chunk_number}"
        if self._is_continued[index]:
            clear_padding_step(chunk, header, schema, ENDING_KEYS)
        return chunk

    def _read_step_range(self, parent_index: int, start: int, stop: int, schema: Schema) -> EpisodeBatch | None:
        """Read steps `start` to `stop` of episode `parent_index`. Return None if `parent` cannot read a step range."""
        if not (reader_runs := find_readers(self.parent, np.array([parent_index]), StepRangeReader)):
            return None
        ((reader, indices),) = reader_runs
        step_batch, ids = reader.read_steps(int(indices[0]), start, stop, schema), self.parent.index.ids
        if step_batch and ids is not None:  # A concatenation may have added a suffix to `episode_id`.
            step_batch.episode["episode_id"] = ids[[parent_index]]
        return step_batch

    def _read_steps(self, parent_index: int, start: int, stop: int, schema: Schema, threads: int) -> EpisodeBatch:
        if step_batch := self._read_step_range(parent_index, start, stop, schema):
            return step_batch
        if self._cached_episode is None or self._cached_episode[:2] != (parent_index, schema):
            self._cached_episode = None  # Release the cached episode first, so that only one is in memory.
            lazy_schema = self.schema.select_fields(schema.steps, schema.episode).as_lazy()
            episode = EpisodeBatch.join(self.parent.read([parent_index], lazy_schema, threads))
            self._cached_episode = parent_index, schema, episode
        episode = self._cached_episode[2]
        steps = {path: column[start:stop] for path, column in episode.steps.items()}
        return EpisodeBatch(episode.lengths, steps, episode.episode)


def join_chunks(source: ScannedSource) -> ScannedSource:
    """Return the parent episodes if `split_episodes` is the only transform of `source`, and otherwise `source`."""
    match find_readers(source, np.arange(len(source)), _ChunkProvider):
        case [(chunk_provider, indices)]:
            return chunk_provider.select_parent_episodes(indices)
    return source
