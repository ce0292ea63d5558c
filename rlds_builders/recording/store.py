"""The RLDS dataset that recorders append to, one episode at a time, from any number of processes."""

from pathlib import Path
from typing import Any

import numpy as np

from rlds_builders.building.commit import commit_output
from rlds_builders.building.execution import Execution
from rlds_builders.building.source_scan import complete_info
from rlds_builders.building.staging_directories import (
    create_append_lock,
    create_empty_staging_directory,
    open_staging_root,
)
from rlds_builders.episodes import images, schema_inference
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import CORE_GROUPS, EPISODE_FIELDS
from rlds_builders.episodes.schema import Field, Schema, is_in_group
from rlds_builders.errors import DataError, UsageError, add_error_context
from rlds_builders.formats.metadata_merge import append_metadata, require_same_environment
from rlds_builders.formats.provenance import Provenance
from rlds_builders.formats.sink import MIN_TASK_COUNT
from rlds_builders.recording.serialization import serialize_framed_record, write_episode_shard
from rlds_builders.recording.type_conflicts import rename_conflicting_fields
from rlds_builders.rlds import appender, chunk_table, dataset_paths, float_lists, metadata_files
from rlds_builders.rlds.appender import ShardAppender
from rlds_builders.rlds.features import ExampleLayout
from rlds_builders.rlds.schema_widening import plan_widening, rewrite_dataset
from rlds_builders.rlds.source import RldsSource
from rlds_builders.storage import typed_json
from rlds_builders.storage.file_handles import PerProcessHandle
from rlds_builders.storage.paths import sync_file
from rlds_builders.transforms.float32_rounding import round_batch, to_float32_schema

_MISMATCH_REMEDY = "Record into another dataset."
_FLOAT32_CHANGE = {"config": {"float32": True}}  # The same provenance entry that `convert` writes.


class RecordingStore:
    """Appends episodes to a dataset directory, which stores all state. Caches are reloaded if the manifest changes."""

    def __init__(
        self,
        destination: Path,
        split: str,
        metadata: dict[str, Any],
        initial_episode_fields: dict[str, Field],
        durable: bool,
        float32: bool = False,
    ) -> None:
        """Open `destination`. A new dataset is created with `initial_episode_fields`, which avoids a later rewrite."""
        try:
            dataset_paths.require_split_name(split)
        except DataError as error:
            raise UsageError(str(error)) from None
        self.path = dataset_paths.find_dataset_root(destination) or dataset_paths.resolve_target_directory(destination)
        self._manifest_path = self.path / dataset_paths.MANIFEST_FILE
        self._split = split
        # The JSON round trip copies `metadata` and checks that it is serializable.
        self._metadata = typed_json.loads(typed_json.dumps(metadata))
        self._initial_episode_fields = initial_episode_fields
        self._durable = durable
        self._float32 = float32
        self._lock = PerProcessHandle(create_append_lock, self.path)
        self._source: RldsSource | None = None
        # The manifest's inode and mtime when `_source` was opened.
        self._manifest_version: tuple[int, int] | None = None
        self._shard_offsets: dict[Path, int] = {}
        self._index_gap = 0
        self._has_merged_metadata = False
        self.episode_count = 0  # Episodes committed by this instance.
        with self._lock():
            self._get_current_source()

    def add_episode(self, batch: EpisodeBatch, episode_schema: Schema, strict: bool) -> None:
        """Commit the episode in `batch`, with `episode_schema`. Unless `strict`, conflicting fields are renamed."""
        if self._float32:
            float32_schema = to_float32_schema(episode_schema)
            batch = round_batch(
                batch,
                episode_schema,
                float32_schema,
                "Record without float32, or subtract an offset so that the values are closer to zero.",
            )
            episode_schema = float32_schema
        with self._lock():
            if (source := self._get_current_source()) is None:
                source = self._create_dataset(batch, episode_schema)
            if not strict:
                batch, episode_schema = rename_conflicting_fields(batch, episode_schema, source.schema)
            with add_error_context(self.path):
                _require_same_core_fields(source.schema, episode_schema)
                schema = schema_inference.promote_schema(source.schema, batch, episode_schema).as_encoded()
                batch = schema_inference.cast_batch(batch, episode_schema, schema)
            # Merge the metadata after validation, so that a dataset that rejects the episode stays unchanged.
            if not self._has_merged_metadata:
                self._merge_metadata()
            if (exact_keys := plan_widening(source, schema, lambda _: [batch])) is not None:
                ShardAppender(self.path).close_shards(source.layout)
                with add_error_context(self.path):
                    rewrite_dataset(RldsSource(self.path), schema, exact_keys)
                source = self._open_source()
            self._commit_episode(batch, source.layout, dataset_paths.get_file_format(source.dataset_info))

    def _commit_episode(self, batch: EpisodeBatch, layout: ExampleLayout, file_format: str) -> None:
        appender = ShardAppender(self.path, self._durable, self._shard_offsets)
        previous_count = len(appender)
        batch.episode["episode_index"] = np.array([previous_count + self._index_gap])
        framed_record, record_bytes = serialize_framed_record(batch, layout, file_format)
        try:
            if framed_record is not None:
                # `MIN_TASK_COUNT` ensures enough shards for parallel readers.
                appender.add_record(self._split, framed_record, layout, MIN_TASK_COUNT)
            else:  # A single commit adds the shard, even if the episode is split into chunks.
                appender.close_shards(layout)
                with open_staging_root(self.path) as staging_root:
                    shard, episodes = write_episode_shard(
                        batch, record_bytes, layout, create_empty_staging_directory(staging_root), file_format
                    )
                    chunk_entries = chunk_table.create_table(episodes, {self._split: np.arange(shard.record_count)})
                    appender.add_shards({self._split: [shard]}, chunk_entries)
        except BaseException:
            self.episode_count += len(ShardAppender(self.path)) > previous_count
            raise
        self.episode_count += 1

    def checkpoint(self) -> None:
        """Close the open shards, unless the dataset was replaced and so has no episodes from this recorder."""
        if self._source is not None and self.path.exists():
            with self._lock():
                if not self._source.is_replaced() and (source := self._get_current_source()) is not None:
                    ShardAppender(self.path).close_shards(source.layout)

    def _get_current_source(self) -> RldsSource | None:
        """Return the dataset, reopened if its manifest has changed, or None if it does not exist yet."""
        try:
            stat = self._manifest_path.stat()
        except FileNotFoundError:
            # `open_staging_root` restores a dataset whose rewrite was killed during the final rename.
            with open_staging_root(self.path):
                is_empty = not self.path.exists() or not any(self.path.iterdir())
            return None if is_empty else self._open_source()
        return self._source if self._manifest_version == (stat.st_ino, stat.st_mtime_ns) else self._open_source()

    def _open_source(self) -> RldsSource:
        source = RldsSource(self.path) if self._manifest_path.exists() else None
        if source is None or any(source.schema.episode.get(path) != field for path, field in EPISODE_FIELDS.items()):
            raise UsageError(
                f"{self.path} is not empty, and is not a dataset that rlds-builders built. {_MISMATCH_REMEDY}"
            )
        self._require_same_environment(source)
        ShardAppender(self.path).close_shards(source.layout)
        if self._source is not None and self._source.is_replaced():
            self._has_merged_metadata = False
        self._shard_offsets.clear()
        self._source = source = RldsSource(self.path)
        # A shard's index file may be missing after a power failure.
        full_info = complete_info(source, Execution(workers=1))
        self._index_gap = appender.get_next_episode_index(full_info) - len(source)
        stat = self._manifest_path.stat()
        self._manifest_version = stat.st_ino, stat.st_mtime_ns
        return source

    def _create_dataset(self, batch: EpisodeBatch, episode_schema: Schema) -> RldsSource:
        schema = Schema(
            episode_schema.steps, episode_schema.episode | self._initial_episode_fields, episode_schema.tuples
        )
        with add_error_context(self.path):
            layout = ExampleLayout.from_schema(
                schema, float_lists.find_exact_keys([batch], float_lists.list_candidate_keys(schema))
            )
        provenance = Provenance(intact=False, origin={"format": "recording", "name": self.path.absolute().parent.name})
        with open_staging_root(self.path) as staging_root:
            staging_directory = create_empty_staging_directory(staging_root)
            info = metadata_files.create_dataset_info(self.path, {})
            metadata_files.write_metadata_files(
                staging_directory, info, layout, schema, self._metadata, provenance, chunks={}
            )
            # Without `sync_file`, a power failure could empty the metadata files even long after a checkpoint.
            for file in staging_directory.iterdir():
                sync_file(file)
            commit_output(staging_directory, self.path, staging_root, ())
        return self._open_source()

    def _merge_metadata(self) -> None:
        """Merge `_metadata` into the dataset's metadata, before this recorder's first episode is committed."""
        source = RldsSource(self.path)  # Reopen the dataset, because other recorders may have added metadata.
        self._require_same_environment(source)
        metadata = append_metadata(self._metadata | source.info.metadata, self._metadata)
        has_float32_change = any(
            typed_json.is_equal(change, _FLOAT32_CHANGE) for change in source.info.provenance.changes
        )
        ShardAppender(self.path).update_metadata(
            source, metadata, [_FLOAT32_CHANGE] if self._float32 and not has_float32_change else []
        )
        self._has_merged_metadata = True

    def _require_same_environment(self, source: RldsSource) -> None:
        with add_error_context("the recording"):
            require_same_environment(source.info.metadata, self._metadata, self.path, _MISMATCH_REMEDY)


def _require_same_core_fields(dataset_schema: Schema, episode_schema: Schema) -> None:
    """Raise `DataError` if the core fields of `episode_schema` are incompatible with `dataset_schema`.

    Fields outside `CORE_GROUPS` may vary between episodes, but a difference in a core field indicates a user error.
    """
    for path in dataset_schema.steps | episode_schema.steps:
        expected, actual = dataset_schema.steps.get(path), episode_schema.steps.get(path)
        if expected != actual and is_in_group(path, *CORE_GROUPS):
            if not (expected and actual and schema_inference.is_shape_compatible(expected, actual)):
                raise DataError(
                    f"field steps/{path}: expected {expected or 'no such field'}, found "
                    f"{actual or 'no such field'}. Observations, actions, rewards and discounts must match the "
                    f"dataset's fields. {_MISMATCH_REMEDY}"
                )
            if expected.codec == "jpeg" and actual.codec != "jpeg" and images.is_jpeg_compatible(path, actual):
                raise DataError(
                    f"field steps/{path}: the dataset stores lossy JPEG, but the episode has codec "
                    f"{actual.codec!r}. Pass images='jpeg' to accept the loss."
                )
