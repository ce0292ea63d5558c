"""In-place modification of an RLDS directory, which is a valid dataset at every moment.

New records are written to files that `dataset_info.json` does not list yet. Replacing that file is the commit.

A recorder commits every episode, and one shard per episode would be too many files. So the last shard of a split may be
open: it has no index, and grows. Committed records never change, and `shard_list.py` makes readers stop after them.
"""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlds_builders.episodes.headers import concatenate_headers, extract_headers, select_header_fields
from rlds_builders.errors import add_error_context, create_read_error
from rlds_builders.formats.provenance import FORMAT_VERSION
from rlds_builders.formats.transform import as_scanned
from rlds_builders.rlds import chunk_table, dataset_paths, metadata_files, shard_list, tfrecord
from rlds_builders.rlds.features import ExampleLayout
from rlds_builders.rlds.shards import Shard, get_episode_ids, locate_shard
from rlds_builders.rlds.source import RldsSource
from rlds_builders.storage import typed_json
from rlds_builders.storage.paths import sync_file
from rlds_builders.storage.permissions import copy_permissions

MAX_OPEN_SHARD_BYTES = 64 << 20  # A reader must scan the open shard, so it is closed at this size.


def get_next_episode_index(source: RldsSource) -> int:
    """Return the highest `episode_index` of `source` plus one, which exceeds `len(source)` after a filter."""
    return int(as_scanned(source).index.headers["index"].max(initial=-1)) + 1


class ShardAppender:
    """Edits the shard list of the RLDS `directory`, whose `DatasetLock` must be held for this object's lifetime."""

    def __init__(self, directory: Path, durable: bool = True, shard_offsets: dict[Path, int] | None = None) -> None:
        """Open the shard list of `directory`.

        Every commit survives a process crash. A `durable` commit also survives a power failure, but is slower.
        `shard_offsets` caches each open shard's byte offset within its split, from one `ShardAppender` to the next.
        """
        self._shard_offsets = {} if shard_offsets is None else shard_offsets
        self._directory = directory
        self._is_durable = durable
        self._info: dict[str, Any] = typed_json.read_json(directory / dataset_paths.INFO_FILE)

    def __len__(self) -> int:
        return sum(self._count_records().values())

    def _count_records(self) -> dict[str, int]:
        return {entry["name"]: sum(map(int, entry.get("shardLengths", []))) for entry in self._info.get("splits", [])}

    def _extend_chunk_table(self, chunks: chunk_table.ChunkTable) -> None:
        """Add the `chunks` of the records about to be appended, and remove the rows that a killed writer left."""
        stored_table = chunk_table.read_table(self._directory)
        table_json = chunk_table.format_table(chunk_table.extend_table(stored_table, self._count_records(), chunks))
        if table_json != chunk_table.format_table(stored_table):
            self._replace_json(dataset_paths.CHUNKS_FILE, table_json)

    def add_shards(self, shards: dict[str, list[Shard]], chunks: chunk_table.ChunkTable) -> None:
        """Move the finished `shards` into the dataset, and commit them atomically.

        The dataset must have no open shard. `chunks` is the chunk table of `shards`.
        """
        self._extend_chunk_table(chunks)
        superseded_paths = []
        for split, split_shards in shards.items():
            entry = metadata_files.ensure_split_entry(self._info, split)
            superseded_paths += self._make_template_extensible(entry)
            for shard_index, shard in enumerate(split_shards, len(entry["shardLengths"])):
                target_shard = self._locate_shard(split, shard_index, shard.record_count)
                target_shard.index_path.parent.mkdir(exist_ok=True)
                sync_file(shard.path)
                self._inherit_permissions(shard.path, shard.index_path)
                shard.path.replace(target_shard.path)
                shard.index_path.replace(target_shard.index_path)
                target_shard.frame_index_path.unlink(missing_ok=True)
                if shard.frame_index_path.exists():
                    self._inherit_permissions(shard.frame_index_path)
                    shard.frame_index_path.replace(target_shard.frame_index_path)
        metadata_files.add_shard_lengths(self._info, shards)
        self._info.pop("alternativeFileFormats", None)  # Copies in other file formats lack the new episodes.
        self._replace_json(dataset_paths.INFO_FILE, self._info)
        for path in superseded_paths:
            path.unlink()

    def _make_template_extensible(self, entry: dict[str, Any]) -> list[Path]:
        """Set a file name template in `entry` that allows more shards. Return the files to delete after the commit."""
        entry.pop("statistics", None)
        if (template := shard_list.get_extensible_template(entry)) == shard_list.get_template(entry):
            return []
        indices = range(len(entry["shardLengths"]))
        old_paths = [self._locate_shard(entry["name"], index, 0).path for index in indices]
        entry["filepathTemplate"] = template
        superseded_paths = []
        for index, old_path in enumerate(old_paths):
            if old_path != (new_path := self._locate_shard(entry["name"], index, 0).path):
                new_path.unlink(missing_ok=True)
                new_path.hardlink_to(old_path)
                superseded_paths.append(old_path)
        return superseded_paths

    def add_record(self, split: str, framed_record: memoryview, layout: ExampleLayout, min_shard_count: int) -> None:
        """Append `framed_record` to the open shard of `split`, or to a new shard, and commit it.

        The shard is closed once it has `1 / min_shard_count` of the split's records, or `MAX_OPEN_SHARD_BYTES`.
        """
        entry = metadata_files.ensure_split_entry(self._info, split)
        record_counts, has_open_shard = shard_list.parse_lengths(entry)
        superseded_paths = []
        if not has_open_shard:
            self._close_shard(entry, layout)  # The last shard's writer may have been killed before saving the index.
            self._extend_chunk_table({})
            superseded_paths = self._make_template_extensible(entry)
            record_counts.append(0)
        shard = self._locate_shard(split, len(record_counts) - 1, record_counts[-1])
        if not has_open_shard:
            for uncommitted_path in (shard.index_path, shard.frame_index_path, shard.path):
                uncommitted_path.unlink(missing_ok=True)
        committed_bytes = self._get_committed_size(
            shard, int(entry["numBytes"]) + sum(record_counts) * tfrecord.FRAMING_BYTES
        )
        with open(shard.path, "ab") as file:
            if not has_open_shard:
                self._inherit_permissions(shard.path)
            if file.tell() < committed_bytes:
                raise create_read_error(
                    shard.path,
                    f"expected {committed_bytes} bytes of committed records, found {file.tell()} bytes: the "
                    "file is truncated. Restore it from a copy, or record to a new directory.",
                )
            if file.tell() > committed_bytes:  # A failed or killed write left an uncommitted record.
                file.truncate(committed_bytes)
            file.write(framed_record)
        self._sync_file_if_durable(shard.path)
        record_counts[-1] += 1
        is_full = committed_bytes + len(framed_record) >= MAX_OPEN_SHARD_BYTES or record_counts[
            -1
        ] * min_shard_count >= sum(record_counts)
        entry["numBytes"] = str(int(entry["numBytes"]) + len(framed_record) - tfrecord.FRAMING_BYTES)
        self._commit_lengths(entry, record_counts, has_open_shard=not is_full)
        for path in superseded_paths:
            path.unlink()
        if is_full:
            self._close_shard(entry, layout)

    def _get_committed_size(self, shard: Shard, split_bytes: int) -> int:
        """Return the size in bytes of the committed records in `shard`, the last shard of a split of `split_bytes`."""
        if not shard.record_count or shard.path not in self._shard_offsets:
            committed_bytes = (
                int(replace(shard, is_open=True).load_sizes().framed_sizes.sum()) if shard.record_count else 0
            )
            self._shard_offsets[shard.path] = split_bytes - committed_bytes
        return split_bytes - self._shard_offsets[shard.path]

    def update_metadata(self, source: RldsSource, metadata: dict[str, Any], changes: Sequence[Any] = ()) -> None:
        """Store `metadata`, and rewrite the dataset manifest in the current version, as modified by `changes`."""
        provenance, is_outdated = source.info.provenance, source.format_version < FORMAT_VERSION
        # `list_chunks` can recover the chunks only while the outdated `MANIFEST_FILE` exists.
        if is_outdated and (chunks := source.list_chunks()):
            self._replace_json(dataset_paths.CHUNKS_FILE, chunk_table.format_table(chunks))
        if (provenance.intact or changes or is_outdated) and source.has_manifest:
            provenance = provenance.replace(intact=False, changes=[*provenance.changes, *changes])
            self._replace_json(dataset_paths.MANIFEST_FILE, metadata_files.build_manifest(source.schema, provenance))
        if not typed_json.is_equal(metadata, source.info.metadata):
            self._replace_json(dataset_paths.METADATA_FILE, typed_json.to_json(metadata))

    def close_shards(self, layout: ExampleLayout) -> None:
        """Sync each open shard and write its index, decoding the records with `layout`.

        A closed shard never changes.
        """
        for entry in self._info.get("splits", []):
            self._close_shard(entry, layout)

    def _close_shard(self, entry: dict[str, Any], layout: ExampleLayout) -> None:
        record_counts, has_open_shard = shard_list.parse_lengths(entry)
        if not record_counts or not (self._directory / dataset_paths.MANIFEST_FILE).exists():
            return
        shard = self._locate_shard(entry["name"], len(record_counts) - 1, record_counts[-1])
        if not has_open_shard and shard.index_path.exists():
            return
        shard = _scan_shard(replace(shard, is_open=has_open_shard).load_sizes(), layout)
        if has_open_shard:
            os.truncate(shard.path, int(shard.framed_sizes.sum()))
        sync_file(shard.path)
        if has_open_shard:
            self._commit_lengths(entry, record_counts, has_open_shard=False)
        sync_file(self._directory / dataset_paths.INFO_FILE)
        # A recorder of release 0.2.0 kept a copy of the open shard at the next shard index. If that recorder was killed
        # during a write, the copy is the last shard, and the original is listed with length 0.
        self._locate_shard(entry["name"], len(record_counts), 0).path.unlink(missing_ok=True)
        if record_counts[-2:-1] == [0]:
            self._locate_shard(entry["name"], len(record_counts) - 2, 0).path.write_bytes(b"")
        shard.save_index()
        self._inherit_permissions(shard.index_path)

    def _inherit_permissions(self, *files: Path) -> None:
        """Copy the permissions of `dataset_info.json` to `files`, so that a private dataset stays private."""
        if (info_path := (self._directory / dataset_paths.INFO_FILE)).exists():
            for file in files:
                copy_permissions(info_path, file)

    def _locate_shard(self, split: str, shard_index: int, record_count: int) -> Shard:
        return locate_shard(self._directory, self._info, split, shard_index, record_count)

    def _commit_lengths(self, entry: dict[str, Any], record_counts: list[int], has_open_shard: bool) -> None:
        entry["shardLengths"] = shard_list.format_lengths(record_counts, has_open_shard)
        self._replace_json(dataset_paths.INFO_FILE, self._info)

    def _replace_json(self, name: str, content: Any) -> None:
        """Atomically replace the file `name` with `content` as JSON."""
        with open(temporary_path := (self._directory / f".{name}"), "wb") as file:
            self._inherit_permissions(temporary_path)
            file.write(json.dumps(content).encode())
        self._sync_file_if_durable(temporary_path)
        temporary_path.replace(self._directory / name)
        if self._is_durable and os.name == "posix":  # The rename is durable only after the directory is synced.
            descriptor = os.open(self._directory, os.O_RDONLY)
            with suppress(OSError):  # Some file systems cannot sync a directory.
                os.fsync(descriptor)
            os.close(descriptor)

    def _sync_file_if_durable(self, file: Path) -> None:
        if self._is_durable:
            sync_file(file)


def _scan_shard(shard: Shard, layout: ExampleLayout) -> Shard:
    """Return `shard` with the episode headers and IDs for its index, which are read from its records."""
    schema, headers, episode_ids = layout.schema, [], []
    with add_error_context(shard.path):
        for batch in shard.read_batches(layout, select_header_fields(schema)):
            headers.append(extract_headers(batch, schema))
            episode_ids += get_episode_ids(batch, schema)
    return replace(shard, headers=concatenate_headers(headers)).with_ids(episode_ids)
