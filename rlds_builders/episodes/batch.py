"""`EpisodeBatch`, the columnar representation in which episodes pass between sources, transforms and sinks."""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from rlds_builders.episodes import columns
from rlds_builders.episodes.schema import Array, Schema
from rlds_builders.errors import add_error_context

BATCH_BYTES = 4 << 20  # Large enough to amortize Python overhead, and small enough for the CPU cache.


@dataclass
class EpisodeBatch:
    """Complete episodes, stored as one array per field.

    Attributes:
        lengths: the step count of each episode.
        steps: the step columns by path. Each has one row per step, with the episodes concatenated.
        episode: the episode columns by path. Each has one row per episode.
        indices: the indices of the episodes in their source. `Source.read` sets them.
    """

    lengths: Array
    steps: dict[str, Array]
    episode: dict[str, Array]
    indices: Array = dataclasses.field(default_factory=lambda: np.zeros(0, np.int64))

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def starts(self) -> Array:
        """The row index of each episode's first step."""
        return columns.compute_starts(self.lengths)

    @property
    def last_rows(self) -> Array:
        """The row index of each episode's last step."""
        return np.cumsum(self.lengths) - 1

    def slice(self, start: int, stop: int) -> "EpisodeBatch":
        """Return the episodes from index `start` to before `stop`, without copying their columns."""
        start_row = int(self.lengths[:start].sum())
        stop_row = start_row + int(self.lengths[start:stop].sum())
        return EpisodeBatch(
            self.lengths[start:stop],
            {path: column[start_row:stop_row] for path, column in self.steps.items()},
            {path: column[start:stop] for path, column in self.episode.items()},
            self.indices[start:stop],
        )

    def take(self, indices: Array) -> "EpisodeBatch":
        """Return a copy of the episodes at `indices` of this batch."""
        rows = columns.concatenate_ranges(self.starts[indices], self.lengths[indices])
        return EpisodeBatch(
            self.lengths[indices],
            {path: column[rows] for path, column in self.steps.items()},
            {path: column[indices] for path, column in self.episode.items()},
        )

    def split(self) -> Iterator["EpisodeBatch"]:
        """Yield a single-episode batch for each episode, without copying its columns."""
        for index, (start_row, last_row) in enumerate(zip(self.starts.tolist(), self.last_rows.tolist(), strict=True)):
            episode_slice = slice(index, index + 1)
            yield EpisodeBatch(
                self.lengths[episode_slice],
                {path: column[start_row : last_row + 1] for path, column in self.steps.items()},
                {path: column[episode_slice] for path, column in self.episode.items()},
                self.indices[episode_slice],
            )

    def locate_row(self, row: int) -> tuple[int, int]:
        """Return the index of the episode that contains `row`, and the step index within that episode."""
        index = int(np.searchsorted(self.last_rows, row))
        return index, row - int(self.starts[index])

    def validate_columns(self, schema: Schema) -> None:
        """Raise `DataError` if a column's row count, dtype or shape differs from its field in `schema`."""
        levels = [
            ("steps/", self.steps, schema.steps, int(self.lengths.sum())),
            ("", self.episode, schema.episode, len(self)),
        ]
        for prefix, level_columns, fields, row_count in levels:
            for path, field in fields.items():
                with add_error_context(f"field {prefix}{path}"):
                    columns.validate_column(level_columns.get(path, np.zeros(0)), field, row_count)

    @staticmethod
    def join(blocks: Iterable["EpisodeBatch"]) -> "EpisodeBatch":
        """Return the concatenation of the batches in `blocks`, which must have the same fields."""
        first_batch, *other_batches = batches = list(blocks)
        if not other_batches:
            return first_batch
        return EpisodeBatch(
            np.concatenate([batch.lengths for batch in batches]),
            {path: np.concatenate([batch.steps[path] for batch in batches]) for path in first_batch.steps},
            {path: np.concatenate([batch.episode[path] for batch in batches]) for path in first_batch.episode},
            np.concatenate([batch.indices for batch in batches]),
        )


def split_into_batches(indices: Array, sizes: Array) -> list[Array]:
    """Split `indices` into groups of about `BATCH_BYTES`. `sizes` has the bytes of each episode in the source."""
    selected_sizes = sizes[indices]
    batch_ids = columns.compute_starts(selected_sizes) // BATCH_BYTES
    return np.split(indices, np.flatnonzero(np.diff(batch_ids)) + 1) if len(indices) else []


def group_by_partition(indices: Array, partition_starts: Array) -> Iterator[tuple[int, Array]]:
    """Yield (partition index, local indices) for each run of `indices` that is inside one partition.

    `partition_starts` has the first global index of each partition, in ascending order.
    """
    partition_ids = np.searchsorted(partition_starts, indices, side="right") - 1
    for run_offsets in (
        np.split(np.arange(len(indices)), np.flatnonzero(np.diff(partition_ids)) + 1) if len(indices) else ()
    ):
        yield int(partition_ids[run_offsets[0]]), indices[run_offsets] - partition_starts[partition_ids[run_offsets[0]]]


def find_consecutive_ranges(indices: Array) -> list[tuple[int, int]]:
    """Return (start, stop) for each run of consecutive values in `indices`."""
    index_runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    return [(int(index_run[0]), int(index_run[-1]) + 1) for index_run in index_runs if len(index_run)]
