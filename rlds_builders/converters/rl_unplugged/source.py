"""The source that reads RL Unplugged shards as episodes or fragments."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from rlds_builders.building.execution import DEFAULT_EXECUTION, Execution
from rlds_builders.building.skip_policy import assign_numbers_with_gaps
from rlds_builders.building.source_factory import open_files
from rlds_builders.converters.rl_unplugged import record_kinds
from rlds_builders.converters.rl_unplugged.layout import RlUnpluggedLayout
from rlds_builders.converters.rl_unplugged.record_kinds import RecordKind
from rlds_builders.converters.rl_unplugged.seekable_shard import MIN_CHECKPOINT_SPACING, SeekableShardFile
from rlds_builders.converters.rl_unplugged.shard_files import find_shards
from rlds_builders.converters.rl_unplugged.shard_scan import RlUnpluggedShardScan, scan_shard
from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch, find_consecutive_ranges, group_by_partition
from rlds_builders.episodes.index import list_episodes
from rlds_builders.episodes.schema import Array, Schema
from rlds_builders.errors import DataError, UsageError, add_error_context, truncate_text
from rlds_builders.formats.diagnostics import Diagnostics
from rlds_builders.formats.shard_names import ShardSelection
from rlds_builders.formats.source import Source
from rlds_builders.formats.source_info import SourceInfo
from rlds_builders.option_syntax import format_flags, format_options
from rlds_builders.rlds import tfrecord
from rlds_builders.rlds.example_parser import ExampleParser
from rlds_builders.storage.file_versions import FileSnapshot
from rlds_builders.transforms.concatenated_source import deduplicate_ids

_MAX_CHECKPOINTS = 1024  # The maximum number of gzip checkpoints over all shards.


class RlUnpluggedSource(Source):
    """One shard, or a directory of shards.

    `shards` selects shards by number, and `files` by name. `kind` overrides the kind that is detected from the keys.
    """

    def __init__(
        self,
        path: Path,
        *,
        shards: ShardSelection | None = None,
        files: Sequence[str] | str | None = None,
        kind: str | None = None,
        skip_bad: bool = False,
        execution: Execution = DEFAULT_EXECUTION,
    ) -> None:
        if files is not None and shards is not None:
            raise UsageError(
                f"Pass either shards or files, not both; got shards {shards!r} and files {truncate_text(repr(files))}."
            )
        file_names = files if isinstance(files, list | tuple) else [files]
        paths = find_shards(path, shards) if files is None else [path / str(name) for name in file_names]
        snapshot = FileSnapshot(paths)
        shard_scans, skip_reasons = _scan_shards(
            paths, None if kind is None else record_kinds.get_record_kind(str(kind)), skip_bad, execution
        )
        self._layout = _get_common_layout(path, shard_scans)
        self._shards, scans = [file for file, _ in shard_scans], [shard_scan for _, shard_scan in shard_scans]
        sizes = np.concatenate([shard_scan.sizes for shard_scan in scans])
        self._headers = np.concatenate([shard_scan.headers for shard_scan in scans])
        self._headers["index"] = np.arange(len(sizes))
        self._first_indices = np.cumsum([0, *(len(shard_scan.sizes) for shard_scan in scans)])
        self._byte_offsets = columns.compute_starts(sizes)
        self._ids = deduplicate_ids([name for shard_scan in scans for name in shard_scan.ids])
        self._shard_ids = deduplicate_ids([shard_scan.digest for shard_scan in scans])
        episode_counts = ((file.path, len(shard_scan.sizes)) for file, shard_scan in shard_scans)
        episodes = assign_numbers_with_gaps(list_episodes(sizes), paths, episode_counts)
        info = SourceInfo(
            path,
            self._layout.schema,
            episodes.with_headers(self._headers),
            diagnostics=Diagnostics.create([self._layout.kind.note], skip_reasons),
            files=tuple(file.path for file in self._shards),
            snapshot=snapshot,
        )
        super().__init__(info)

    def _list_files(self, indices: Array) -> Sequence[Path]:
        return self.info.files

    def read_batch(self, indices: Array, schema: Schema, threads: int) -> EpisodeBatch:
        sorted_indices, inverse_indices = np.unique(indices, return_inverse=True)  # Seeking backward in gzip is slow.
        shard_index_groups = group_by_partition(sorted_indices, self._first_indices)
        batch = EpisodeBatch.join(
            self._read_shard(shard_index, record_indices + self._first_indices[shard_index], schema)
            for shard_index, record_indices in shard_index_groups
        )
        return batch if np.array_equal(sorted_indices, indices) else batch.take(inverse_indices)

    def _read_shard(self, shard_index: int, indices: Array, schema: Schema) -> EpisodeBatch:
        record_indices = indices - self._first_indices[shard_index]
        with add_error_context(self._shards[shard_index].path):
            examples = ExampleParser(
                self._read_records(shard_index, indices) if self._layout.needs_records(schema) else []
            )
            batch = self._layout.read_batch(examples, self._headers[indices], record_indices, schema)
        if len(self._ids):
            batch.episode["episode_id"] = self._ids[indices]
        else:
            id_prefix = self._shard_ids[shard_index]
            batch.episode["episode_id"] = columns.to_object_array(
                f"{id_prefix}-{index}" for index in record_indices.tolist()
            )
        return batch

    def _read_records(self, shard_index: int, indices: Array) -> list[memoryview]:
        records: list[memoryview] = []
        with self._shards[shard_index].open() as stream:
            for start, stop in find_consecutive_ranges(indices):
                stream.seek(int(self._byte_offsets[start] - self._byte_offsets[self._first_indices[shard_index]]))
                records += islice(tfrecord.read_records(stream), stop - start)
        if len(records) < len(indices):
            raise DataError(
                f"the file was truncated after it was opened: expected {len(indices)} records, read "
                f"{len(records)}. Restore the file, and open the dataset again."
            )
        return records


def _scan_shards(
    paths: list[Path], kind: RecordKind | None, skip_bad: bool, execution: Execution
) -> tuple[list[tuple[SeekableShardFile, RlUnpluggedShardScan]], list[str]]:
    """Scan the shards at `paths`. Return each readable shard with its scan result, and the reason for each skip."""
    missing_paths = [path for path in paths if not path.exists()]
    if missing_paths and not skip_bad:
        raise DataError(
            f"{missing_paths[0]}: the shard is missing ({len(missing_paths)} of {len(paths)} shards are). Copy "
            "or download it again. To read only some shards, select them as in "
            f"{format_options({'shards': '0-4,7'})}, or pass {format_flags(skip_bad=True)}."
        )
    total_bytes = sum(path.stat().st_size for path in set(paths).difference(missing_paths))
    files = [SeekableShardFile(path, max(MIN_CHECKPOINT_SPACING, total_bytes // _MAX_CHECKPOINTS)) for path in paths]
    scans, skip_reasons = open_files(
        range(len(files)), lambda index: (index, scan_shard(files[index], kind)), skip_bad, execution, total_bytes
    )
    return [(files[index], shard_scan) for index, shard_scan in scans], skip_reasons


def _get_common_layout(path: Path, scans: list[tuple[SeekableShardFile, RlUnpluggedShardScan]]) -> RlUnpluggedLayout:
    """Return the layout of the shards in `scans`. Raise `DataError` if two shards differ in kind or fields."""
    layouts = [(file.path, shard_scan.layout) for file, shard_scan in scans if shard_scan.layout]
    if not layouts:
        raise DataError(f"{path}: the shards contain no records; expected at least 1. Copy or download them again.")
    first_path, layout = layouts[0]
    for other_path, other_layout in layouts:
        if other_layout.kind != layout.kind:
            raise DataError(
                f"{other_path}: expected {layout.kind.name} records as in {first_path}, found "
                f"{other_layout.kind.name} records. Keep the shards of each task in a separate directory."
            )
        expected_fields, actual_fields = (
            {column.key: column.field for column in shard_layout.columns_by_path.values()}
            for shard_layout in (layout, other_layout)
        )
        for key in expected_fields | actual_fields:
            if expected_fields.get(key) != actual_fields.get(key):
                raise DataError(
                    f"{other_path}: key {key}: expected {expected_fields.get(key, 'none')} as in {first_path}, found "
                    f"{actual_fields.get(key, 'none')}. Keep the shards of each task in a separate directory."
                )
    return layout
