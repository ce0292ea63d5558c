"""Opening a plain LeRobot dataset and the datasets of its other splits as one source."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rlds_builders.building.execution import DEFAULT_EXECUTION, Execution
from rlds_builders.building.source_scan import run_with_schema_retry
from rlds_builders.converters.lerobot.source import LeRobotSource
from rlds_builders.converters.lerobot.splits import list_split_directories
from rlds_builders.converters.lerobot.task_tables import EXTRAS, SUBTASKS, TASKS
from rlds_builders.episodes import columns
from rlds_builders.errors import DataError, SchemaMismatchError
from rlds_builders.formats.key_options import KeyOption
from rlds_builders.formats.source import Source
from rlds_builders.option_syntax import format_options


def open_lerobot(
    path: Path, *, ignore: KeyOption = None, skip_bad: bool = False, execution: Execution = DEFAULT_EXECUTION
) -> Source:
    """Each row is a step, and `next.reward` is the reward for its action. Dots in column names become nested groups.

    `ignore` lists the columns and cameras to exclude.
    """
    root_source = LeRobotSource(path, ignore=ignore, skip_bad=skip_bad)
    if not (directories := list_split_directories(path)):
        return root_source
    sources = [
        root_source,
        *(
            LeRobotSource(split_directory, ignore=ignore, skip_bad=skip_bad, is_split=True)
            for split_directory in directories
        ),
    ]
    try:
        return _concatenate_splits(sources, execution)
    except SchemaMismatchError as error:
        raise DataError(
            f"{path}: expected the same fields in each split. Apply the same edit to all splits, or exclude "
            f"the field with {format_options({'ignore': 'KEY'})}. {error}"
        ) from None


def _concatenate_splits(sources: Sequence[LeRobotSource], execution: Execution) -> Source:
    """Concatenate `sources`. The result has the first source's metadata, with the totals and tasks of all of them."""
    from rlds_builders.converters.lerobot.derived_metadata import merge_metadata, update_split_ranges
    from rlds_builders.transforms.concatenated_source import ConcatenatedSource

    episode_ids = columns.to_object_array(
        f"{source.path.name}/{entry.id}" if index else entry.id
        for index, source in enumerate(sources)
        for entry in source.entries
    )

    def concatenate_parents(parents: Sequence[Source]) -> Source:
        return run_with_schema_retry(
            lambda *candidate_sources: ConcatenatedSource(candidate_sources, episode_ids), *parents, execution=execution
        )

    root_info, merged_source = sources[0].info, merge_metadata(sources, concatenate_parents, execution)
    metadata = root_info.metadata | {
        name: table for name, table in merged_source.info.metadata.items() if name in (TASKS, SUBTASKS)
    }
    extras = merged_source.info.metadata[EXTRAS]
    metadata[EXTRAS] = (
        extras | {"files": root_info.metadata[EXTRAS]["files"]} if "files" in root_info.metadata[EXTRAS] else extras
    )
    row_count = int(np.sum([entry.length for source in sources for entry in source.entries]))
    totals = {"total_episodes": len(merged_source), "total_frames": row_count, "total_tasks": len(metadata[TASKS])}
    metadata["info"] = {key: totals.get(key, value) for key, value in metadata["info"].items()}
    notes = dict.fromkeys(note for source in sources for note in source.info.diagnostics.entries)
    diagnostics = merged_source.info.diagnostics.replace(entries=tuple(notes))
    capabilities = merged_source.info.capabilities.replace(contains_demos=True)
    return update_split_ranges(
        merged_source.with_info(metadata=metadata, diagnostics=diagnostics, capabilities=capabilities)
    )
