"""`Sink`, the interface for writing a format."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, runtime_checkable

import numpy as np
from typing_extensions import TypeVar

from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.schema import Array
from rlds_builders.formats.export_manifest import ExportManifest
from rlds_builders.formats.patch import Patch
from rlds_builders.formats.source import ScannedSource, Source
from rlds_builders.formats.transform import as_scanned
from rlds_builders.storage import typed_json

# The type of `Sink.source`: `Source` if the sink sets `takes_guess`, and otherwise `ScannedSource`.
SourceT = TypeVar("SourceT", bound=Source, default=ScannedSource, covariant=True)

TASK_BYTES = 128 << 20
MIN_TASK_COUNT = 16  # Enough for several workers, and for several readers of RLDS shards.


@dataclass(frozen=True)
class WriteTask:
    """The episodes that one call of `Sink.write_part` writes.

    Attributes:
        number: the task's index within its split.
        indices: the indices of the episodes in the sink's source.
        split: the name of their split.
    """

    number: int
    indices: Array
    split: str = "train"


class Sink(ABC, Generic[SourceT]):
    """Writes a source into a staging directory, one task at a time. The build then moves the output to its target.

    A subclass takes the target and the source, followed by its options as keyword-only parameters. It must be
    picklable, and its `__init__` must not write anything.
    """

    distributed: ClassVar[bool] = False  # Whether other machines can run tasks. `stage` may then be a URL.
    # Whether a shuffled source is written in stored order, and not in its original order.
    keeps_shuffle: ClassVar[bool] = False
    stores_splits: ClassVar[bool] = False  # Whether the format stores splits. If not, they need an export manifest.
    # Whether the sink accepts an unscanned source, whose schema may be provisional.
    takes_guess: ClassVar[bool] = False

    @staticmethod
    def resolve_destination(target: Path) -> Path:
        """Return the file or directory that the commit creates or replaces for `target`."""
        return target

    def __init__(self, target: Path, source: SourceT) -> None:
        self.source = source
        self.destination = self.resolve_destination(target)
        self.threads = 1  # For encoding images. The build sets it.
        self.execution: Any = None  # For a commit that reads the source again. The build sets it.
        self.schema = source.schema  # The fields and image codecs that are read and written.
        # Descriptions of the data that the format cannot store. Any entry fails the build unless `allow_loss` is set.
        self.losses: list[str] = []
        self.notes: list[str] = []

    def plan(self) -> list[WriteTask]:
        """Return the write tasks. They must not depend on the worker count, so that the output is reproducible."""
        return plan_write_tasks(np.arange(len(self.source)), self.source.info.episodes.sizes)

    def begin(self, stage: Path) -> None:
        """Prepare `stage`, once, before `plan`. It may contain files from an interrupted run of the same job."""

    def recover_task_result(self, task: WriteTask, staging_directory: Path) -> Any | None:
        """Return the result of `write_part` if an interrupted run completed `task` in `staging_directory`, or None."""
        return None

    def collect_task_result(self, task: WriteTask, staging_directory: Path) -> Any | None:
        """Like `recover_task_result`, for a `task` that another machine has just written, without full validation."""
        return self.recover_task_result(task, staging_directory)

    def read(self, part: WriteTask) -> Iterator[EpisodeBatch]:
        """Yield the batches of `part`, with the fields and codecs of `self.schema`."""
        return self.source.read(part.indices, self.schema, self.threads)

    @abstractmethod
    def write_part(self, part: WriteTask, stage: Path) -> Any:
        """Write the episodes of `part` to `stage`, and return the result for `commit`. It must be idempotent."""

    @abstractmethod
    def commit(self, written: list[tuple[WriteTask, Any]], stage: Path) -> Path:
        """Finalize the output from the tasks and results in `written`, and return its path inside `stage`."""

    def update_external_files(self) -> None:
        """Update any files that the format stores outside the output. The build calls this after moving the output."""

    def count_steps(self, task_results: list[tuple[WriteTask, Any]]) -> int:
        """Return the step count of `task_results` for the summary. Override this if the source may have no headers."""
        return int(as_scanned(self.source).index.lengths.sum())

    def usage(self) -> list[str]:
        """Return lines of Python that open a local output. Each must run alone, so it includes its imports."""
        return []

    def build_export_manifest(
        self, patch: Patch, native_metadata: dict[str, Any], field_locations: Any
    ) -> ExportManifest:
        """Return the export manifest with `patch` and `field_locations`.

        `native_metadata` is the metadata that the format's reader returns without the manifest.
        """
        info, metadata = self.source.info, self.source.info.metadata
        chunks = info.episodes.describe_chunks()
        extra_metadata = {
            key: value
            for key, value in metadata.items()
            if key not in native_metadata or not typed_json.is_equal(value, native_metadata[key])
        }
        synthesized_keys = [key for key in native_metadata if key not in metadata]
        schema = self.schema.with_fps(self.source.schema.fps)
        return ExportManifest(
            info.provenance, schema, info.splits, patch, extra_metadata, synthesized_keys, field_locations, chunks
        )


# Optional class methods of a sink. Test for one with `isinstance(sink_class, protocol)`.


@runtime_checkable
class SourceFileReader(Protocol):
    def requires_source_files(self, source: Source) -> bool:
        """Return whether the output uses data of `source` that an intermediate RLDS copy would lose."""


@runtime_checkable
class AppendSinkFactory(Protocol):
    def create_append_sink(self, target: Path, source: Any) -> Sink[Source]:
        """Return a sink that rewrites the dataset at `target` with the settings that it was written with.

        `source` has the episodes of `target`, followed by the appended ones.
        """


@runtime_checkable
class AppendTargetReader(Protocol):
    def open_append_source(self, target: Path) -> Source:
        """Return the episodes of `target` that `append` rewrites."""

    def list_user_files(self, target: Path) -> set[str]:
        """Return the names of the files that were added to `target` and that stay valid after `append`."""


def plan_write_tasks(
    indices: Array, sizes: Array, split: str = "train", task_bytes: int = TASK_BYTES
) -> list[WriteTask]:
    """Split `indices` into nonempty tasks of about equal bytes. `sizes` has the bytes of each episode of the source."""
    cumulative_bytes = np.cumsum(sizes[indices])
    if not len(cumulative_bytes):
        return []
    task_count = min(len(cumulative_bytes), max(MIN_TASK_COUNT, math.ceil(cumulative_bytes[-1] / task_bytes)))
    min_offsets = np.arange(1, task_count)
    boundaries = np.searchsorted(cumulative_bytes, cumulative_bytes[-1] * min_offsets / task_count, side="right")
    # Every task gets at least one episode, however unequal the sizes are.
    boundaries = (
        np.maximum.accumulate(np.clip(boundaries - min_offsets, 0, len(cumulative_bytes) - task_count)) + min_offsets
    )
    return [
        WriteTask(task_index, task_indices, split)
        for task_index, task_indices in enumerate(np.split(indices, boundaries))
    ]
