"""The base class of sinks that write a single file, with one writer at a time."""

from abc import abstractmethod
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.schema import Array
from rlds_builders.formats.sink import Sink, WriteTask, plan_write_tasks

_TASK_BYTES = 16 << 20
# A task above this size is one long episode. `read_ahead` does not buffer it, so only the writing worker has it in
# memory.
_MAX_READ_AHEAD_BYTES = 256 << 20


class SerialSink(Sink):
    """A sink for a file that only one process at a time can write. The other workers read ahead while they wait."""

    @abstractmethod
    def write_blocks(self, blocks: Iterable[EpisodeBatch], stage: Path) -> Any:
        """Append `blocks`, the batches of one task, to the file in `stage` and close it.

        Return the result for `commit`.
        """

    @cached_property
    def _sizes(self) -> Array:
        """The bytes of each episode as it is written. Decoded images can be larger than in the source."""
        return np.maximum(self.source.info.episodes.sizes, self.source.index.headers["length"] * self.schema.step_bytes)

    def plan(self) -> list[WriteTask]:
        return plan_write_tasks(np.arange(len(self.source)), self._sizes, task_bytes=_TASK_BYTES)

    def read_ahead(self, task: WriteTask) -> Iterable[EpisodeBatch]:
        return list(self.read(task)) if self._sizes[task.indices].sum() <= _MAX_READ_AHEAD_BYTES else self.read(task)

    def write_part(self, part: WriteTask, stage: Path) -> Any:
        return self.write_blocks(self.read_ahead(part), stage)
