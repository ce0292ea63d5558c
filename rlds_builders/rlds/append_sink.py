"""`append` for RLDS, which adds shards to an existing directory."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlds_builders.building.execution import Execution
from rlds_builders.building.interrupts import defer_signals_during_commit
from rlds_builders.building.source_scan import complete_info
from rlds_builders.building.staging_directories import create_append_lock, open_staging_root
from rlds_builders.building.task_runner import write_staged_output
from rlds_builders.errors import LossError, add_error_context
from rlds_builders.formats.sink import WriteTask
from rlds_builders.formats.source import ScannedSource, Source
from rlds_builders.formats.transform import as_scanned
from rlds_builders.rlds import dataset_paths, float_lists
from rlds_builders.rlds.appender import ShardAppender, get_next_episode_index
from rlds_builders.rlds.features import ExampleLayout
from rlds_builders.rlds.record_copier import RecordCopier, create_copier
from rlds_builders.rlds.schema_widening import plan_widening, rewrite_dataset
from rlds_builders.rlds.sink import RldsSink
from rlds_builders.rlds.source import RldsSource

_MAX_SINGLE_SHARD_BYTES = 8 << 20  # A smaller append writes one shard per split, to limit the shard count.


class _RldsAppendSink(RldsSink):
    """Writes `new_source` as shards in the layout of `existing_source`, and commits the shards to `existing_source`."""

    def __init__(self, existing_source: RldsSource, new_source: Source) -> None:
        self._existing_source = existing_source
        super().__init__(
            Path("added"), new_source, file_format=dataset_paths.get_file_format(existing_source.dataset_info)
        )

    def _choose_layout(self) -> tuple[ExampleLayout, RecordCopier | None]:
        return self._existing_source.layout, create_copier(self.source, self._existing_source.layout)

    def _create_layout(self, keys: frozenset[str]) -> ExampleLayout:
        """Raise `LossError` for a field outside `keys`, because the layout of `_existing_source` cannot change."""
        raise _create_rounding_error(self._existing_source, keys)

    def plan(self) -> list[WriteTask]:
        if self.source.info.episodes.sizes.sum() > _MAX_SINGLE_SHARD_BYTES:
            return super().plan()
        return [WriteTask(0, indices, split) for split, indices in self.source.info.splits.items()]

    def commit(self, written: list[tuple[WriteTask, Any]], stage: Path) -> Path:
        appender = ShardAppender(self._existing_source.path)
        with defer_signals_during_commit(f"All episodes were appended to {self._existing_source.path}."):
            # Update the metadata first, because only that step is safe to repeat after a crash.
            appender.update_metadata(self._existing_source, self.source.info.metadata)
            appender.add_shards(self.unify_shard_layouts(written), self.list_chunks())
        return self._existing_source.path


def append_to_rlds(
    path: Path, create_new_source: Callable[[ScannedSource, int], Source], execution: Execution, last_step: str | None
) -> tuple[Source, Source]:
    """Append episodes to the dataset at `path`. Return the dataset before the append, and the appended episodes.

    `create_new_source` returns the episodes to append, given the dataset and its first unused `episode_index`.
    """
    directory = dataset_paths.resolve_source_directory(path)
    with create_append_lock(directory):
        ShardAppender(directory).close_shards(RldsSource(directory).layout)
        existing_source = complete_info(RldsSource(directory, last_step), execution)
        new_source = create_new_source(as_scanned(existing_source), get_next_episode_index(existing_source))
        if len(new_source):
            existing_source = _widen_dataset_if_needed(new_source, existing_source)
            with open_staging_root(directory) as staging_root:
                write_staged_output(_RldsAppendSink(existing_source, new_source), staging_root, execution, {})
    return existing_source, new_source


def _widen_dataset_if_needed(new_source: Source, existing_source: RldsSource) -> RldsSource:
    """Return `existing_source`, rewritten if `new_source` has masks, or values that float32 lists would round."""
    if new_source.schema == existing_source.schema and create_copier(new_source, existing_source.layout):
        return existing_source
    exact_keys = plan_widening(
        existing_source,
        new_source.schema,
        lambda keys: new_source.read(schema=float_lists.select_fields(new_source.schema, keys)),
    )
    if exact_keys is None:
        return existing_source
    if exact_keys != existing_source.layout.float_list_keys and not existing_source.has_manifest:
        # A third-party dataset's readers may depend on its features.
        raise _create_rounding_error(existing_source, exact_keys)
    with add_error_context(existing_source.path):
        rewrite_dataset(existing_source, new_source.schema, exact_keys)
    return RldsSource(existing_source.path)


def _create_rounding_error(existing_source: RldsSource, exact_keys: frozenset[str]) -> LossError:
    key = min(existing_source.layout.float_list_keys - exact_keys)
    return LossError(
        f"{existing_source.path}: field {key} is {existing_source.schema.get_fields_by_key()[key].dtype} stored as "
        "float32, which would round the new values. Merge the datasets into a new one instead."
    )
