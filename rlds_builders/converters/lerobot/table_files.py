"""Mapping the episodes of an export to the files that contain their rows."""

from dataclasses import dataclass

import numpy as np

from rlds_builders.converters.lerobot.layout import DATA_TABLE, FINAL_STEPS_TABLE, OTHER_FIELDS_TABLE, LeRobotLayout
from rlds_builders.episodes.headers import count_actions
from rlds_builders.episodes.schema import Array
from rlds_builders.formats.export_manifest import ExportManifest


@dataclass(frozen=True)
class TableFiles:
    """The files of one table, in the order of the episodes. A file that would have no rows does not exist."""

    names: list[str]
    first_episodes: Array


def list_split_prefixes(manifest: ExportManifest) -> dict[str, int]:
    """Return each split's episode count in `manifest` by directory prefix, in order.

    Release 0.2.0 has only prefix "".
    """
    return dict(manifest.field_locations.get("split_sizes") or {"": len(manifest.patch.headers)})


def list_table_files(layout: LeRobotLayout, manifest: ExportManifest) -> dict[str, TableFiles]:
    """Return the files of each table of the export with `layout` and `manifest`.

    Each split numbers its files from 0.
    """
    episode_counts, tables = list_split_prefixes(manifest), {}
    bounds = np.cumsum([0, *episode_counts.values()])
    for table in (DATA_TABLE, FINAL_STEPS_TABLE, OTHER_FIELDS_TABLE):
        first_episodes = manifest.field_locations["firsts"]
        if table == DATA_TABLE and not layout.file_layout.shares_files:
            first_episodes = np.flatnonzero(count_actions(manifest.patch.headers))
        file_counts = zip(episode_counts, np.diff(np.searchsorted(first_episodes, bounds)), strict=True)
        names = [
            prefix + layout.format_table_file_name(table, file_number)
            for prefix, file_count in file_counts
            for file_number in range(file_count)
        ]
        tables[table] = TableFiles(names, first_episodes)
    return tables
