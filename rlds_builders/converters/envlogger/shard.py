"""The episode boundaries in one shard of a log, including recovery after a writer crash.

The writer flushes the steps, then their offsets, then the episode metadata, then the index. An episode enters the index
only when the next one starts, so a crash leaves unindexed steps. An offset past the end of a file means that the file
was truncated later.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from rlds_builders.building.execution import Execution
from rlds_builders.building.source_scan import bisect_failures
from rlds_builders.converters.envlogger import alignment, datum_codec, log_files
from rlds_builders.converters.envlogger.alignment import FIRST, LAST
from rlds_builders.converters.envlogger.protobuf_spans import INVALID_LOG_REMEDY
from rlds_builders.converters.envlogger.record_buffer import read_chunk_records
from rlds_builders.episodes.batch import split_into_batches
from rlds_builders.episodes.schema import Array
from rlds_builders.errors import DataError, add_error_context, create_read_error, truncate_text
from rlds_builders.storage.riegeli.reader import RiegeliReader

LOG_EPISODE_DTYPE = np.dtype(
    [
        ("number", "<i8"),  # The episode's index within the shard.
        ("first", "<i8"),  # The record index of the episode's first step.
        ("length", "<i8"),
        ("metadata", "<i8"),  # The record index of the episode's metadata, or -1.
        ("invalid", "?"),
    ]
)
_CORRUPT_STEP_TYPE = -1  # The step type assigned to the records of a corrupt chunk.
_TRUNCATED_MESSAGE = "the file is truncated: the shard's other files point past its end. Copy or download it again."


class LogShard:
    """The files and episodes of the shard in `directory`.

    With `scan`, every step's type is read. Otherwise only the steps from the last indexed episode on are read. With
    `skip_bad`, episodes in corrupt chunks are listed in `skip_reasons`, and other corruption in `notes`.
    """

    def __init__(self, directory: Path, scan: bool, skip_bad: bool, execution: Execution) -> None:
        self._execution = execution
        self.directory = directory
        self.notes: list[str] = []
        self.skip_reasons: list[str] = []
        self.metadata: RiegeliReader | None = None
        self._skip_bad = skip_bad
        # Files are opened in the reverse of the flush order, so that a shard that is being written is as consistent as
        # a shard after a crash.
        try:
            first_records, metadata_indices, last_offset = self._read_index()
        except DataError as error:
            self._raise_or_note_error(error, "Its episodes are read without their metadata.")
            first_records = metadata_indices = last_offset = np.zeros(0, np.int64)
            self.metadata = None
        self.steps = RiegeliReader(directory / log_files.STEPS_FILE, skip_bad)
        is_truncated = (first_records >= len(self.steps)).any() or (
            self.steps.find_record_indices(last_offset) < 0
        ).any()
        missing_episode_count = int((first_records >= len(self.steps)).sum())
        if is_truncated:
            self._raise_or_note_error(
                create_read_error(self.steps.path, _TRUNCATED_MESSAGE), "The steps before the truncation are read."
            )
            metadata_indices, first_records = (
                metadata_indices[first_records < len(self.steps)],
                first_records[first_records < len(self.steps)],
            )
        self.episodes = self._find_episodes(first_records, metadata_indices, scan or skip_bad, bool(is_truncated))
        # `total_episode_count` includes the corrupt episodes, and the indexed episodes that start after the end of a
        # truncated steps file.
        self.total_episode_count = len(self.episodes) + len(self.skip_reasons) + missing_episode_count

    def _raise_or_note_error(self, error: DataError, consequence: str) -> None:
        if not self._skip_bad:
            raise error
        self.notes.append(f"{error} {consequence}")

    def _read_index(self) -> tuple[Array, Array, Array]:
        """Return the indexed episodes' first steps and metadata indices, and the last step's byte offset, if any."""
        index_reader = RiegeliReader(self.directory / log_files.INDEX_FILE)
        first_records, metadata_offsets = _read_integer_tables(
            index_reader, range(len(index_reader.chunk_table)), width=2
        ).T
        if (np.diff(first_records, prepend=-1) <= 0).any():
            raise DataError(
                f"{index_reader.path}: expected strictly ascending, non-negative first steps, found the record "
                f"indices {truncate_text(str(first_records))}. {INVALID_LOG_REMEDY}"
            )
        self.metadata = RiegeliReader(self.directory / log_files.EPISODE_METADATA_FILE)
        self.metadata.verify_checksums()
        metadata_indices = self.metadata.find_record_indices(metadata_offsets)
        if (metadata_indices[metadata_offsets > 0] < 0).any():
            raise create_read_error(self.metadata.path, _TRUNCATED_MESSAGE)
        offsets_reader = RiegeliReader(self.directory / log_files.OFFSETS_FILE)
        offsets_reader.verify_checksums()
        return (
            first_records,
            metadata_indices,
            _read_integer_tables(offsets_reader, range(len(offsets_reader.chunk_table))[-1:], width=1)[-1:, 0],
        )

    def _find_episodes(self, indexed_starts: Array, metadata_indices: Array, scan: bool, is_truncated: bool) -> Array:
        """Return a `LOG_EPISODE_DTYPE` entry per episode, from `indexed_starts` and the step types.

        Episodes with a step in a corrupt chunk are excluded, and listed in `skip_reasons`.
        """
        step_count = len(self.steps)
        if not step_count:
            return np.zeros(0, LOG_EPISODE_DTYPE)
        first_scanned_record = 0 if scan else int(indexed_starts.max(initial=0))
        step_types = self._scan_step_types(first_scanned_record)
        is_episode_start = (step_types == FIRST) | np.append(False, step_types[:-1] == LAST)
        first_records = np.union1d(
            np.append(0, indexed_starts), first_scanned_record + np.flatnonzero(is_episode_start)
        )
        episodes = np.zeros(len(first_records), LOG_EPISODE_DTYPE)
        episodes["number"], episodes["first"] = np.arange(len(first_records)), first_records
        episodes["length"] = np.diff(first_records, append=step_count)
        episodes["metadata"] = -1
        episodes["metadata"][first_records.searchsorted(indexed_starts)] = metadata_indices
        unindexed_episodes = episodes[first_records.searchsorted(indexed_starts.max(initial=-1), side="right") :]
        episodes["invalid"][-1] = (is_truncated or len(unindexed_episodes) > 0) and step_types[-1] != LAST
        if len(unindexed_episodes):
            self._recover_metadata(unindexed_episodes, int(metadata_indices.max(initial=-1)) + 1)
        corrupt_indices = np.unique(
            first_records.searchsorted(
                first_scanned_record + np.flatnonzero(step_types == _CORRUPT_STEP_TYPE), side="right"
            )
            - 1
        )
        self.skip_reasons = [f"{self.steps.path}: episode {index} is in a corrupt chunk." for index in corrupt_indices]
        return np.delete(episodes, corrupt_indices)

    def _recover_metadata(self, unindexed_episodes: Array, first_unassigned_index: int) -> None:
        """Assign the metadata records from `first_unassigned_index` on to `unindexed_episodes`, if the counts are
        equal.
        """
        note = (
            f"{self.directory} was not closed. Episodes found in its steps but not in its index: "
            f"{len(unindexed_episodes)}."
        )
        unassigned_count = len(self.metadata or ()) - first_unassigned_index
        if unassigned_count == len(unindexed_episodes):
            unindexed_episodes["metadata"] = first_unassigned_index + np.arange(unassigned_count)
        elif unassigned_count > 0:
            note += f" Metadata is omitted for {unassigned_count} of them, because the log does not identify which."
        self.notes.append(
            note + " The last one is incomplete, and is marked invalid." * bool(unindexed_episodes["invalid"][-1])
        )

    def _scan_step_types(self, start: int) -> Array:
        """Return the types of the steps from record index `start` on."""
        chunk_indices = np.array(self.steps.find_chunk_range(start, len(self.steps)))
        sizes = self.steps.chunk_bytes
        step_types = np.concatenate(
            list(
                self._execution.map(
                    self._read_types_marking_corrupt,
                    split_into_batches(chunk_indices, sizes),
                    sizes[chunk_indices].sum(),
                )
            )
        )
        return step_types[start - self.steps.record_bounds[chunk_indices[0]] :]

    def _read_types_marking_corrupt(self, chunk_indices: Array) -> Array:
        """Return the step types in `chunk_indices`. With `skip_bad`, a corrupt chunk yields `_CORRUPT_STEP_TYPE`."""
        if not self._skip_bad:
            return self._read_step_types(chunk_indices)
        record_counts = np.diff(self.steps.record_bounds)
        return np.concatenate(
            [
                np.full(record_counts[chunk_range[0]], _CORRUPT_STEP_TYPE, np.int8)
                if isinstance(types_or_error, DataError)
                else types_or_error
                for chunk_range, types_or_error in bisect_failures(self._read_step_types, chunk_indices)
            ]
        )

    def _read_step_types(self, chunk_indices: Array) -> Array:
        records = read_chunk_records(self.steps, chunk_indices.tolist())
        with add_error_context(self.steps.path):
            return alignment.read_step_types(records)


def count_indexed_episodes(directory: Path) -> int | None:
    """Return the number of episodes in the index of the shard in `directory`, or None if the index is unreadable."""
    try:
        index_reader = RiegeliReader(directory / log_files.INDEX_FILE)
        return len(_read_integer_tables(index_reader, range(len(index_reader.chunk_table)), width=2))
    except DataError:
        return None


def is_unflushed_shard(directory: Path) -> bool:
    """Return whether the writer exited before it first flushed the shard in `directory`."""
    return not any((directory / name).exists() and (directory / name).stat().st_size for name in log_files.SHARD_FILES)


def _read_integer_tables(file: RiegeliReader, chunk_indices: Iterable[int], width: int) -> Array:
    """Return the concatenated rows of the int64 tables, `width` columns wide, in `chunk_indices` of `file`."""
    records = read_chunk_records(file, chunk_indices)
    with add_error_context(file.path):
        segments = list(datum_codec.decode_datums(records))
        for segment in segments:
            if segment.values.dtype != np.int64 or segment.values[0].size % width:
                actual_type = f"{segment.values.dtype} {segment.values.shape[1:]}"
                raise DataError(
                    f"expected an int64 table with {width} values per row, found {actual_type}. {INVALID_LOG_REMEDY}"
                )
    tables = {
        row: table for segment in segments for row, table in zip(segment.rows.tolist(), segment.values, strict=True)
    }
    return np.concatenate([np.zeros(0, np.int64), *(tables[row].ravel() for row in sorted(tables))]).reshape(-1, width)
