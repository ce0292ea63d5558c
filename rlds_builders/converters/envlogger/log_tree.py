"""The shards and episodes of a log, or of a tree of logs from many actors."""

import dataclasses
import hashlib
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rlds_builders.building.execution import Execution
from rlds_builders.building.source_factory import open_files
from rlds_builders.converters.envlogger import data_messages, log_files, specs
from rlds_builders.converters.envlogger.alignment import AlignedEpisodes, align_records
from rlds_builders.converters.envlogger.protobuf_spans import group_by_label
from rlds_builders.converters.envlogger.record_buffer import CachedRecordReader, read_chunk_records
from rlds_builders.converters.envlogger.shard import (
    LOG_EPISODE_DTYPE,
    LogShard,
    count_indexed_episodes,
    is_unflushed_shard,
)
from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.index import EpisodeListing, list_episodes
from rlds_builders.episodes.schema import Array, Schema
from rlds_builders.errors import DataError, UsageError, add_error_context, create_read_error
from rlds_builders.formats.export_manifest import MANIFEST_KEY
from rlds_builders.formats.metadata_merge import factor_common_metadata
from rlds_builders.formats.source import Source
from rlds_builders.formats.source_info import SourceInfo
from rlds_builders.storage.directory_listing import get_relative_path
from rlds_builders.storage.file_handles import PerProcessHandle
from rlds_builders.storage.file_versions import FileSnapshot
from rlds_builders.storage.riegeli.reader import RiegeliReader

_SAMPLE_STEP_COUNT = 32


class LogTree:
    """The logs at or below `path`. Episodes are ordered by log path, then by shard.

    Attributes:
        has_actors: whether the logs are below `path`, in which case their relative paths name the actors.
        episodes: one `LOG_EPISODE_DTYPE` entry per episode.
        shard_indices: the index in `shards` of each episode.
    """

    def __init__(self, path: Path, scan: bool, skip_bad: bool, execution: Execution) -> None:
        if not path.is_dir():
            raise UsageError(
                f"{path} is one file of a log. Pass the directory that contains {log_files.METADATA_FILE}."
            )
        if not (shards_by_log := log_files.find_logs(path)):
            raise DataError(
                f"{path}: there is no {log_files.METADATA_FILE} in this directory or its subdirectories. Pass the "
                "directory of an Envlogger log."
            )
        self.path, self.log_count = path, len(shards_by_log)
        self.has_actors = any(log != path and path not in shards for log, shards in shards_by_log.items())
        directories = [directory for shards in shards_by_log.values() for directory in shards]
        files = [log / name for log in shards_by_log for name in (log_files.METADATA_FILE, MANIFEST_KEY)]
        files += [directory / name for directory in directories for name in log_files.SHARD_FILES]
        self.snapshot = FileSnapshot(file for file in files if file.exists())
        log_metadata_pairs, self.skip_reasons = open_files(
            list(shards_by_log), lambda log: (log, read_metadata(log)), skip_bad
        )
        unflushed_directories = set(filter(is_unflushed_shard, directories))
        self.notes = [
            f"{directory} is empty: the shard was never flushed." for directory in sorted(unflushed_directories)
        ]
        readable_directories = [
            directory
            for log, _ in log_metadata_pairs
            for directory in shards_by_log[log]
            if directory not in unflushed_directories
        ]
        open_shard = partial(LogShard, scan=scan, skip_bad=skip_bad, execution=execution)
        self.shards, shard_skip_reasons = open_files(readable_directories, open_shard, skip_bad)
        self.skip_reasons += shard_skip_reasons + [reason for shard in self.shards for reason in shard.skip_reasons]
        self.notes += [note for shard in self.shards for note in shard.notes]
        self.episodes = np.concatenate([np.zeros(0, LOG_EPISODE_DTYPE), *(shard.episodes for shard in self.shards)])
        self.shard_indices = np.repeat(np.arange(len(self.shards)), [len(shard.episodes) for shard in self.shards])
        self.listing = self._list_episodes(
            [directory for directory in directories if directory not in unflushed_directories]
        )
        self.metadata = self._merge_metadata(dict(log_metadata_pairs))
        self._step_records = PerProcessHandle(CachedRecordReader)
        self._metadata_records = PerProcessHandle(CachedRecordReader)

    def _list_episodes(self, directories: Sequence[Path]) -> EpisodeListing:
        """List the episodes of the shard `directories`. A skipped shard reserves an episode number per index entry."""
        shard_by_directory, skipped_numbers, next_number = (
            {shard.directory: shard for shard in self.shards},
            list[int](),
            0,
        )
        for directory in directories:
            shard = shard_by_directory.get(directory)
            episode_count = shard.total_episode_count if shard else count_indexed_episodes(directory) or 1
            missing_numbers = (
                np.setdiff1d(np.arange(episode_count), shard.episodes["number"]) if shard else np.arange(episode_count)
            )
            skipped_numbers += (next_number + missing_numbers).tolist()
            next_number += episode_count
        step_bytes = np.array([shard.steps.chunk_bytes.sum() // max(1, len(shard.steps)) for shard in self.shards])
        sizes = self.episodes["length"] * step_bytes.astype(np.int64)[self.shard_indices] + 256
        return list_episodes(sizes, skipped_numbers=tuple(skipped_numbers))

    def _merge_metadata(self, metadata_by_log: dict[Path, dict[str, Any]]) -> dict[str, Any]:
        """Merge `metadata_by_log`.

        Entries that all logs share stay at the top level, and the rest go under `actors`.
        """
        first_specs: dict[str, tuple[Path, str]] = {}
        for log, metadata in metadata_by_log.items():
            for path, spec in specs.flatten_specs(metadata).items():
                first_log, expected = first_specs.setdefault(path, (log, actual := specs.format_spec(spec)))
                if actual != expected:
                    raise DataError(
                        f"{log}: field {path}: expected {expected} as in {first_log}, found {actual}. Convert the "
                        "logs of different environments separately."
                    )
        metadata_by_actor = {self.get_actor(log): metadata for log, metadata in metadata_by_log.items()}
        return factor_common_metadata(metadata_by_actor, "actors", "metadata_of_actors")

    def get_actor(self, log: Path) -> str:
        return get_relative_path(log, self.path).as_posix()

    def list_metadata_files(self, indices: Array) -> list[Path]:
        """Return the metadata files of the logs that contain the episodes at `indices`.

        Only these files must not change, because a running logger appends to the shard files.
        """
        shards = (self.shards[shard_index] for shard_index in np.unique(self.shard_indices[indices]))
        return [shard.directory.parent / log_files.METADATA_FILE for shard in shards]

    def load_episodes(self, indices: Array, sample_only: bool = False) -> AlignedEpisodes:
        """Load the episodes at the ascending `indices`.

        With `sample_only`, load at most `_SAMPLE_STEP_COUNT` steps of each episode: its first steps and its last step.
        """
        episodes, shard_indices = self.episodes[indices], self.shard_indices[indices]
        lengths = np.minimum(episodes["length"], _SAMPLE_STEP_COUNT) if sample_only else episodes["length"]
        step_requests, metadata_requests = [], []
        for shard_index, selection in group_by_label(shard_indices):
            shard, shard_episodes, record_counts = self.shards[shard_index], episodes[selection], lengths[selection]
            record_indices = columns.concatenate_ranges(shard_episodes["first"], record_counts)
            record_indices[np.cumsum(record_counts) - 1] = shard_episodes["first"] + shard_episodes["length"] - 1
            step_requests.append((shard.steps, record_indices))
            if shard.metadata:
                metadata_requests.append((shard.metadata, shard_episodes["metadata"][shard_episodes["metadata"] >= 0]))
        records = self._step_records().read_records(step_requests)
        metadata_records = self._metadata_records().read_records(metadata_requests)
        with add_error_context(self.describe_location(indices)):
            aligned_episodes = align_records(
                records, lengths, dataclasses.replace(metadata_records, rows=np.flatnonzero(episodes["metadata"] >= 0))
            )
        aligned_episodes.headers["index"], aligned_episodes.headers["invalid"] = indices, episodes["invalid"]
        return aligned_episodes

    def describe_location(self, indices: Array) -> str:
        first_number, last_number = self.listing.numbers[indices[[0, -1]]]
        first_shard_index, last_shard_index = self.shard_indices[indices[[0, -1]]]
        directory = self.shards[first_shard_index].directory if first_shard_index == last_shard_index else self.path
        return f"{directory}: " + (
            f"episode {first_number}" if first_number == last_number else f"episodes {first_number} to {last_number}"
        )


class LogSource(Source):
    """The episodes of a `LogTree`."""

    def __init__(self, logs: LogTree, info: SourceInfo) -> None:
        self._logs = logs
        super().__init__(info)

    def read_batch(self, indices: Array, schema: Schema, threads: int) -> EpisodeBatch:
        if not (np.diff(indices) <= 0).any():
            return self._read_sorted_episodes(indices, schema)
        sorted_indices, inverse_indices = np.unique(
            indices, return_inverse=True
        )  # Ascending order decodes each chunk once.
        return self._read_sorted_episodes(sorted_indices, schema).take(inverse_indices)

    @abstractmethod
    def _read_sorted_episodes(self, indices: Array, schema: Schema) -> EpisodeBatch: ...

    def _list_files(self, indices: Array) -> list[Path]:
        return self._logs.list_metadata_files(indices)


def read_metadata(log: Path) -> dict[str, Any]:
    reader = RiegeliReader(log / log_files.METADATA_FILE)
    if not len(reader):
        raise create_read_error(
            reader.path, "the file is truncated: expected 1 metadata record, found 0. Copy or download it again."
        )
    record = read_chunk_records(reader, [0])[:1]
    with add_error_context(reader.path):
        (tree,) = data_messages.decode_trees(record)
    return tree if isinstance(tree, dict) else {} if tree is None else {"metadata": tree}


def compute_digest(files: Iterable[RiegeliReader]) -> str:
    """Return a hash of the records of `files`, computed from the chunk checksums in their tables."""
    return hashlib.sha256(b"".join(file.chunk_table.tobytes() for file in files)).hexdigest()[:16]
