"""The RLDS sink, which writes one shard per write task."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlds_builders.episodes.batch import split_into_batches
from rlds_builders.errors import UsageError, add_error_context
from rlds_builders.formats.sink import Sink, WriteTask, plan_write_tasks
from rlds_builders.formats.source import Source
from rlds_builders.formats.source_reading import get_batch_headers
from rlds_builders.rlds import chunk_table, dataset_paths, float_lists, metadata_files, tfrecord
from rlds_builders.rlds.containers import FILE_FORMATS, TFRECORD, load_container
from rlds_builders.rlds.example_parser import ExampleParser
from rlds_builders.rlds.features import FLOAT_LIST, ExampleLayout
from rlds_builders.rlds.record_copier import RecordCopier, create_copier
from rlds_builders.rlds.shards import Shard, ShardWriter, create_record_size_error, locate_shard


class WrittenShard(NamedTuple):
    shard: Shard
    float_list_keys: frozenset[str]  # The fields that this shard stores as float32 lists.


class RldsSink(Sink[Source]):
    """Writes RLDS. `file_format` is "tfrecord" or "array_record".

    Whether a field is lossless as a float32 list depends on its values. Each task decides for its own shard, and
    `unify_shard_layouts` then converts all shards to one layout.
    """

    distributed = True
    keeps_shuffle = True
    stores_splits = True
    takes_guess = True
    resolve_destination = staticmethod(dataset_paths.resolve_target_directory)

    def __init__(self, target: Path, source: Source, *, file_format: str = TFRECORD) -> None:
        super().__init__(target, source)
        if file_format not in FILE_FORMATS:
            raise UsageError(f"file_format must be {' or '.join(FILE_FORMATS)}, not {file_format!r}.")
        load_container(file_format)  # Import the container's module once here, rather than in each worker.
        self.info = metadata_files.create_dataset_info(self.destination, source.info.attribution, file_format)
        with add_error_context(source.path):
            self.schema = source.schema.as_encoded()
            self.layout, self._copier = self._choose_layout()
            self._ids = source.info.episodes.ids if self._copier else None
            for split in source.info.splits:
                dataset_paths.require_split_name(split)
            if not self._copier:
                self._reject_oversized_episodes()

    def _choose_layout(self) -> tuple[ExampleLayout, RecordCopier | None]:
        """Return the layout, and a copier if the source's RLDS records can be copied without decoding."""
        if copier := create_copier(self.source):
            return copier.layout, copier
        return self._create_layout(float_lists.list_candidate_keys(self.schema)), None

    def _create_layout(self, keys: frozenset[str]) -> ExampleLayout:
        return ExampleLayout.from_schema(self.schema, keys)

    def _reject_oversized_episodes(self) -> None:
        """Raise `DataError` before writing if the longest episode's record would exceed `MAX_RECORD_BYTES`."""
        headers, sizes = self.source.info.headers, self.source.info.episodes.sizes
        if headers is not None and sizes.max(initial=0) > tfrecord.MAX_RECORD_BYTES // 2:
            step_bytes = sum(field.row_bytes for field in self.schema.steps.values() if field.is_dense)
            longest_header = headers[np.argmax(headers["length"])]
            if (record_bytes := int(longest_header["length"]) * step_bytes) > tfrecord.MAX_RECORD_BYTES:
                raise create_record_size_error(longest_header, record_bytes)

    def plan(self) -> list[WriteTask]:
        splits = self.source.info.splits.items()
        return [
            task
            for split, indices in splits
            for task in plan_write_tasks(indices, self.source.info.episodes.sizes, split)
        ]

    def _locate_shard(self, task: WriteTask, staging_directory: Path) -> Shard:
        return locate_shard(staging_directory, self.info, task.split, task.number, len(task.indices))

    def recover_task_result(self, task: WriteTask, staging_directory: Path) -> WrittenShard | None:
        shard = self._locate_shard(task, staging_directory).load_index()
        return self._detect_float_lists(shard) if shard and shard.is_intact() else None

    def collect_task_result(self, task: WriteTask, staging_directory: Path) -> WrittenShard | None:
        shard = self._locate_shard(task, staging_directory).load_index()
        return self._detect_float_lists(shard) if shard else None

    def _detect_float_lists(self, shard: Shard) -> WrittenShard:
        """Return the existing `shard` with the keys that it stores as float lists, detected from its first record."""
        if self._copier or not (keys := self.layout.float_list_keys):
            return WrittenShard(shard, self.layout.float_list_keys)
        list_kinds = ExampleParser(shard.read_records(np.arange(1))).get_list_kinds()
        return WrittenShard(shard, frozenset(key for key in keys if list_kinds.get(key, FLOAT_LIST) == FLOAT_LIST))

    def write_part(self, part: WriteTask, stage: Path) -> WrittenShard:
        if not self._copier:
            return self._encode_part(part, stage, self.layout)
        headers = self.source.info.headers
        assert headers is not None
        with ShardWriter(self._locate_shard(part, stage)) as writer:
            for indices in split_into_batches(part.indices, self.source.info.episodes.sizes):
                ids = () if self._ids is None else self._ids[indices]
                writer.copy_records(self._copier.read_records(indices), headers[indices], self.layout, ids)
            return WrittenShard(writer.finish_shard(), self.layout.float_list_keys)

    def _encode_part(self, task: WriteTask, staging_directory: Path, layout: ExampleLayout) -> WrittenShard:
        """Encode the shard for `task`, and restart with a new layout if a float list field turns out to be inexact."""
        with ShardWriter(self._locate_shard(task, staging_directory)) as writer:
            for batch_index, batch in enumerate(self.read(task)):
                if (
                    exact_keys := float_lists.find_exact_keys([batch], layout.float_list_keys)
                ) != layout.float_list_keys:
                    layout = self._create_layout(exact_keys)
                    if batch_index:  # The earlier batches were written with the previous layout.
                        break
                with add_error_context(self.source.path):
                    writer.write_batch(batch, get_batch_headers(self.source, batch), layout)
            else:
                return WrittenShard(writer.finish_shard(), layout.float_list_keys)
        return self._encode_part(task, staging_directory, layout)

    def unify_shard_layouts(self, task_results: list[tuple[WriteTask, WrittenShard]]) -> dict[str, list[Shard]]:
        """Re-encode the shards in `task_results` that differ from the common layout, and update `layout`.

        Return the shards by split.
        """
        exact_keys = self.layout.float_list_keys.intersection(
            *(written_shard.float_list_keys for _, written_shard in task_results)
        )
        if exact_keys != self.layout.float_list_keys:
            self.layout = self._create_layout(exact_keys)
        mismatched_shards = [
            written_shard for _, written_shard in task_results if written_shard.float_list_keys != exact_keys
        ]
        total_bytes = sum(written_shard.shard.record_bytes for written_shard in mismatched_shards)
        reencoded_shards = (
            {shard.path: shard for shard in self.execution.map(self._reencode_shard, mismatched_shards, total_bytes)}
            if mismatched_shards
            else {}
        )
        shards: dict[str, list[Shard]] = {}
        for task, (shard, _) in task_results:
            shards.setdefault(task.split, []).append(reencoded_shards.get(shard.path, shard))
        return shards

    def _reencode_shard(self, written_shard: WrittenShard) -> Shard:
        shard = written_shard.shard
        assert shard.headers is not None
        with ShardWriter(shard) as writer:
            for batch in shard.read_batches(self._create_layout(written_shard.float_list_keys), self.schema):
                writer.write_batch(batch, shard.headers[batch.indices], self.layout)
            return writer.finish_shard()

    def commit(self, written: list[tuple[WriteTask, Any]], stage: Path) -> Path:
        info = dict(self.info)
        metadata_files.add_shard_lengths(info, self.unify_shard_layouts(written))
        metadata, provenance = self.source.info.metadata, self.source.info.provenance
        metadata_files.write_metadata_files(
            stage, info, self.layout, self.schema, metadata, provenance, self.list_chunks()
        )
        return stage

    def list_chunks(self) -> chunk_table.ChunkTable:
        return chunk_table.create_table(self.source.info.episodes, self.source.info.splits)

    def count_steps(self, task_results: list[tuple[WriteTask, Any]]) -> int:
        return sum(int(written_shard.shard.headers["length"].sum()) for _, written_shard in task_results)

    def usage(self) -> list[str]:
        name, root = f"{self.info['name']}:{self.destination.name}", self.destination.parent.parent
        if not self.destination.parent.name:
            root = self.destination.absolute().parent.parent
        return format_load_calls(name, root, self.info["fileFormat"], self.layout)


def format_load_calls(name: str, data_dir: Path, file_format: str, layout: ExampleLayout) -> list[str]:
    """Return self-contained lines of Python that each load the dataset `name` from `data_dir`.

    The first line requires only TFDS.
    """
    imports = "import tensorflow_datasets as tfds"
    arguments = f"{_quote_string(name)}, data_dir={_quote_string(data_dir)}"
    if file_format != TFRECORD:
        return [f"{imports}; tfds.data_source({arguments})"]
    lines = [f"{imports}; tfds.load({arguments})"]
    if layout.benefits_from_decoders:
        lines.append(f"{imports}, rlds_builders as rb; tfds.load({arguments}, decoders=rb.decoders())  # faster")
    return lines


def _quote_string(text: object) -> str:
    literal = repr(str(text))
    return literal if '"' in literal else f'"{literal[1:-1]}"'
