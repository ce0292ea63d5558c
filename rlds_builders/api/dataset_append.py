"""`rb.append`: adding episodes to an existing dataset."""

import pkgutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlds_builders.api.conversion import rewrite_for_append
from rlds_builders.api.dataset_merge import open_sources
from rlds_builders.building.execution import Execution
from rlds_builders.building.overwrite_policy import list_file_names, list_replaceable_files, require_only_dataset_files
from rlds_builders.building.source_factory import DatasetLike, OpenedDataset, locate_dataset, open_source
from rlds_builders.building.source_scan import scan_source
from rlds_builders.building.staging_directories import create_append_lock
from rlds_builders.errors import UsageError, format_count
from rlds_builders.formats.registry import Format
from rlds_builders.formats.sink import AppendTargetReader
from rlds_builders.formats.source import Source
from rlds_builders.storage.paths import PathLike
from rlds_builders.transforms.append_settings import inherit_provenance, match_jpeg_cameras
from rlds_builders.transforms.derived_metadata import regenerate_metadata
from rlds_builders.transforms.merge_checks import build_appended_metadata, merge_sources
from rlds_builders.transforms.subset import select_episodes, undo_shuffle, with_splits


@dataclass(frozen=True)
class AppendResult:
    """The result of `append`. It can be used as the dataset's path, and prints as a summary."""

    path: Path
    episodes: int
    total: int
    notes: list[str]

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        summary = f"Added {format_count(self.episodes, 'episode')} to {self.path}, which has {self.total:,} now."
        return "\n".join([*self.notes, summary])


def append(
    src: DatasetLike | Iterable[DatasetLike],
    dst: PathLike,
    *,
    into: str | None = None,
    force: bool = False,
    workers: int | None = None,
    **options: Any,
) -> AppendResult:
    """Atomically add the episodes of `src` to the existing dataset at `dst`.

    The datasets must meet the conditions of `merge`. An RLDS dataset gets new shards; any other format is rewritten.

    Args:
        src: one dataset or several, in any formats.
        dst: the path of the dataset to extend.
        into: the split that receives all new episodes. By default, each episode keeps its split.
        force: append even if the stored environments differ.
        workers: the maximum number of worker processes.
        options: keywords of `open`, for the datasets that are passed as paths.
    """
    if isinstance(dst, OpenedDataset | list | tuple):
        raise UsageError(
            f"append takes the new episodes first and the target's path second; got a {type(dst).__name__} as dst."
        )
    locate_dataset(dst)  # Report a missing `dst` before `src` is read.
    execution = Execution(workers)
    new_sources = [regenerate_metadata(source, execution) for source in open_sources([src], execution, options)]
    if not new_sources:
        raise UsageError("There is nothing to append: src is empty. Pass at least one dataset.")
    if into is not None:
        new_sources = [with_splits(source, {into: np.arange(len(source))}) for source in new_sources]

    def merge_with_existing(existing_source: Source, first_index: int = 0) -> Source:
        merged_source = merge_sources([existing_source, *new_sources], force, execution, first_index)
        return regenerate_metadata(
            scan_source(merged_source, execution).with_info(metadata=build_appended_metadata(merged_source)),
            execution,
            is_append=True,
        )

    def select_new_episodes(existing_source: Source, next_episode_index: int) -> Source:
        merged_source = merge_with_existing(existing_source, next_episode_index - len(existing_source))
        return select_episodes(merged_source, np.arange(len(existing_source), len(merged_source)))

    with _lock_dataset(dst) as (path, format):
        if format.append:
            existing_source, appended_source = pkgutil.resolve_name(format.append)(
                path, select_new_episodes, execution, options.get("last_step")
            )
            return AppendResult(
                existing_source.path,
                len(appended_source),
                len(existing_source) + len(appended_source),
                appended_source.info.diagnostics.notes,
            )
        if format.sink is None:
            raise UsageError(
                f"{path} is in the format {format.name}, which can only be read. Merge it into a new dataset instead."
            )
        sink_class = format.load_sink_class()
        append_reader = sink_class if isinstance(sink_class, AppendTargetReader) else None
        if path.is_dir():
            user_file_names = append_reader.list_user_files(path) if append_reader else set()
            require_only_dataset_files(
                path, list_file_names(path), list_replaceable_files(path, format.name) | user_file_names
            )
        existing_source = (
            append_reader.open_append_source(path) if append_reader else open_source(path, format, execution)
        )
        existing_source = regenerate_metadata(existing_source, execution, is_append=True)
        if any(field.codec == "jpeg" for field in existing_source.schema.steps.values()):
            new_sources = [
                match_jpeg_cameras(scan_source(source, execution), existing_source) for source in new_sources
            ]
        merged_source = inherit_provenance(merge_with_existing(undo_shuffle(existing_source)), existing_source)
        # If `existing_source` is shuffled, keep both its stored order and the `episode_index` that undoes the shuffle.
        stored_order = np.concatenate(
            [
                np.argsort(existing_source.info.episodes.original_order),
                np.arange(len(existing_source), len(merged_source)),
            ]
        )
        notes = rewrite_for_append(select_episodes(merged_source, stored_order), path, format, execution)
    return AppendResult(path, len(merged_source) - len(existing_source), len(merged_source), notes)


@contextmanager
def _lock_dataset(dst: PathLike) -> Iterator[tuple[Path, Format]]:
    """Lock the dataset at `dst`, and yield its path and format.

    The format is detected again after the lock is acquired, because another writer may have changed it.
    """
    path, format = locate_dataset(dst)
    root_directory = format.folder.find_root(path) if format.folder and format.folder.find_root else None
    with create_append_lock(root_directory or path):
        yield locate_dataset(dst)
