"""A loader's position in its sample stream, stored as an integer array that worker processes can share."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlds_builders.episodes.schema import Array

_MAX_WORKERS = 1024
# Each worker has a row with the start positions of its latest and next pass. A worker advances only its own row, which
# avoids race conditions.
_COLUMNS = _EPOCH, _START_OFFSET, _WORKER_GROUP_ID, _NEXT_EPOCH, _NEXT_START_OFFSET = range(5)
_WORKER_ROWS = slice(_MAX_WORKERS * len(_COLUMNS))
_CONSUMED_OFFSET, _HAS_CONSUMED_OFFSET, _IS_PINNED = range(_WORKER_ROWS.stop, _WORKER_ROWS.stop + 3)
_SEEDS = slice(_IS_PINNED + 1, None)


@dataclass(frozen=True)
class StreamPosition:
    seeds: tuple[int, ...]
    epoch: int  # The first epoch of the pass.
    sample_offset: int  # The number of samples from the start of the pass.


class LoaderCursor:
    """The start positions of each worker's latest and next pass, and the consumed offset in the latest pass."""

    def __init__(self, seeds: Sequence[int], epochs_per_pass: int) -> None:
        """Start at epoch 0 with `seeds`. Each pass begins `epochs_per_pass` epochs after the previous pass."""
        self.state_array: Array = np.zeros(_SEEDS.start + len(seeds), np.uint64)
        self.epochs_per_pass = epochs_per_pass
        self.seek_to(StreamPosition(tuple(seeds), 0, 0))

    def seek_to(self, stream_position: StreamPosition) -> None:
        """Make the next pass start at `stream_position`."""
        self.state_array[_SEEDS] = np.array(stream_position.seeds, np.uint64)
        self._worker_rows[:] = (
            stream_position.epoch,
            stream_position.sample_offset,
            0,
            stream_position.epoch,
            stream_position.sample_offset,
        )
        self.set_consumed_offset(stream_position.sample_offset)

    def pin_epoch(self, epoch: int) -> None:
        """Make every pass start at `epoch`. A position within `epoch` that `seek_to` restored is preserved."""
        if epoch != self.start_position.epoch:
            self.seek_to(self._make_position(epoch, 0))
        self.state_array[_IS_PINNED] = True

    def get_next_position(self, worker_index: int = 0) -> StreamPosition:
        return self._make_position(
            *self._worker_rows[worker_index, [_EPOCH if self.is_pinned else _NEXT_EPOCH, _NEXT_START_OFFSET]]
        )

    def begin_pass(self, worker_index: int = 0, worker_count: int = 1, worker_group_id: int = 0) -> StreamPosition:
        """Start a pass for `worker_index` of `worker_count` workers, and return its start position.

        The consumed offset is unknown until the consumer calls `set_consumed_offset`. `worker_group_id` is a nonzero ID
        shared by workers that were started together.
        """
        worker_rows, start_position = self._worker_rows, self.get_next_position(worker_index)
        # This worker may have been stopped before the previous pass, which leaves its row stale. It therefore copies
        # `start_position` from the first worker with the same `worker_group_id` that began the current pass.
        if (
            worker_group_id
            and worker_rows[worker_index, _WORKER_GROUP_ID] != worker_group_id
            and len(started_rows := worker_rows[worker_rows[:, _WORKER_GROUP_ID] == worker_group_id])
        ):
            start_position = self._make_position(*started_rows[0, [_EPOCH, _START_OFFSET]])
        row_slice = slice(worker_index, None if worker_index == worker_count - 1 else worker_index + 1)
        next_epoch = start_position.epoch + self.epochs_per_pass
        worker_rows[row_slice] = start_position.epoch, start_position.sample_offset, worker_group_id, next_epoch, 0
        self.state_array[_HAS_CONSUMED_OFFSET] = False
        return start_position

    def set_consumed_offset(self, sample_offset: int) -> None:
        self.state_array[_CONSUMED_OFFSET], self.state_array[_HAS_CONSUMED_OFFSET] = sample_offset, True

    @property
    def is_pinned(self) -> bool:
        return bool(self.state_array[_IS_PINNED])

    @property
    def has_workers(self) -> bool:
        """Whether worker processes began the latest pass."""
        return bool(self._worker_rows[0, _WORKER_GROUP_ID])

    @property
    def start_position(self) -> StreamPosition:
        """The position at which the latest pass began."""
        return self._make_position(*self._worker_rows[0, [_EPOCH, _START_OFFSET]])

    @property
    def consumed_position(self) -> StreamPosition | None:
        if not self.state_array[_HAS_CONSUMED_OFFSET]:
            return None
        return self._make_position(self.start_position.epoch, self.state_array[_CONSUMED_OFFSET])

    @property
    def _worker_rows(self) -> Array:
        return self.state_array[_WORKER_ROWS].reshape(_MAX_WORKERS, -1)

    def _make_position(self, epoch: int, sample_offset: int) -> StreamPosition:
        return StreamPosition(tuple(self.state_array[_SEEDS].tolist()), int(epoch), int(sample_offset))
