"""Detecting and applying a user's edits of the columns that an export derives from its export manifest.

The sink stores a checksum per episode for each such column. Checksums are compared only for files whose size or
modification time has changed, so opening an unedited export reads no rows.
"""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import numpy as np

from rlds_builders.converters.lerobot import EXPORT_MANIFEST_FILE
from rlds_builders.converters.lerobot.layout import ENDING_COLUMNS, LeRobotLayout
from rlds_builders.converters.lerobot.table_files import TableFiles
from rlds_builders.converters.lerobot.tables import read_table
from rlds_builders.converters.lerobot.task_planning import invert_mapping
from rlds_builders.converters.lerobot.task_tables import TASK_INDEX, remap_indices
from rlds_builders.episodes import arrow, columns, value_conversion
from rlds_builders.episodes.flags import as_flags
from rlds_builders.episodes.headers import ABSENT, count_actions, has_ending_fields
from rlds_builders.episodes.schema import Array, Field
from rlds_builders.errors import DataError, add_error_context
from rlds_builders.formats.export_manifest import ExportManifest
from rlds_builders.formats.key_aliases import ENDING_KEYS, compute_episode_ending
from rlds_builders.formats.patch import RowPatches
from rlds_builders.formats.robot_fields import select_instruction_fields
from rlds_builders.storage.paths import is_local


def compute_checksums(column: Array, row_counts: Array) -> Array:
    """Return a dtype-independent checksum of each episode's rows in `column`. `row_counts` has the episode lengths."""
    rows, bounds = np.asarray(column, np.float64), columns.compute_bounds(row_counts).tolist()
    return np.array([zlib.crc32(rows[start:stop].tobytes()) for start, stop in pairwise(bounds)], np.uint32)


def get_ending_name(key: str) -> str | None:
    """Return the name of the column `key` in `ENDING_KEYS`, or None if it is not an ending flag."""
    name = key.removeprefix("next.").removeprefix("next/")
    return name if name in ENDING_KEYS else None


def get_written_tasks(manifest: ExportManifest) -> dict[int, str]:
    """Return the task texts that the sink wrote, by task index, from `manifest`."""
    tasks = manifest.field_locations["tasks"]
    return dict(zip(manifest.field_locations.get("task_indices", range(len(tasks))), tasks, strict=True))


def get_source_indices(manifest: ExportManifest) -> dict[str, dict[int, int]]:
    """Return, for each field in `manifest` that indexes a task table, the source's index by the written index."""
    return {
        path: invert_mapping(mapping) for path, mapping in manifest.field_locations.get("index_mappings", {}).items()
    }


class RowEditApplier:
    """Updates the export manifest in place, so that restoring the export does not override edited rows."""

    def __init__(self, directory: Path, layout: LeRobotLayout, manifest: ExportManifest) -> None:
        self._directory, self._layout, self._manifest = directory, layout, manifest
        self._tasks, self._task_mapping = get_written_tasks(manifest), get_source_indices(manifest).get(TASK_INDEX, {})
        self._headers = manifest.patch.headers
        self._row_counts, self._starts = count_actions(self._headers), columns.compute_starts(self._headers["length"])
        self._paths = {key: path for path, key in layout.keys.items()}
        self._updates: dict[tuple[str, str], list[tuple[Array, Array]]] = {}

    def apply_edits(self, data_files: TableFiles) -> bool:
        """Apply the edits in `data_files` to the manifest.

        Return False if an edit cannot be represented in any field.
        """
        for index, rows, edited_keys in self._find_edited_episodes(data_files):
            ending_keys = {key for key in edited_keys if get_ending_name(key)}
            if edited_keys - ending_keys - {TASK_INDEX, *self._paths}:
                return False
            if ending_keys and not self._apply_ending(index, rows):
                return False
            if TASK_INDEX in edited_keys and not self._apply_tasks(index, rows[TASK_INDEX]):
                return False
            for key in edited_keys & self._paths.keys():
                self._set_steps(self._paths[key], index, rows[key])
            self._manifest.provenance = self._manifest.provenance.replace(intact=False)
        for (level, path), updates in self._updates.items():
            _update_patch(getattr(self._manifest.patch, level), path, updates)
        return True

    def _find_edited_episodes(self, data_files: TableFiles) -> Iterator[tuple[int, dict[str, Array], set[str]]]:
        """Yield the index, the rows by key, and the edited column keys of each edited episode in `data_files`."""
        checksums = self._manifest.field_locations.get("checksums") or self._compute_ending_checksums()
        keys = {*checksums, self._layout.keys.get("discount")}
        first_episodes = data_files.first_episodes
        stop_indices = [*first_episodes[1:].tolist(), len(self._headers)]
        for file_index, file in self._list_rewritten_files(data_files.names) if checksums else ():
            start, stop = int(first_episodes[file_index]), stop_indices[file_index]
            row_counts, file_columns = self._row_counts[start:stop], None
            with suppress(DataError, TypeError, ValueError):  # Corruption is reported when the episodes are read.
                table = read_table(file, keys.__contains__)
                if len(table) == row_counts.sum():
                    file_columns = {
                        key: arrow.to_flat_numpy(table[key].combine_chunks()).astype(np.float64).reshape(len(table), -1)
                        for key in table.column_names
                    }
            if file_columns is None:
                continue
            is_edited = {
                key: compute_checksums(column, row_counts) != checksums[key][start:stop]
                for key, column in file_columns.items()
                if key in checksums
            }
            bounds = columns.compute_bounds(row_counts)
            for offset in np.flatnonzero(np.any(list(is_edited.values()), axis=0)).tolist():
                rows = {key: column[bounds[offset] : bounds[offset + 1]] for key, column in file_columns.items()}
                yield start + offset, rows, {key for key, flags in is_edited.items() if flags[offset]}

    def _compute_ending_checksums(self) -> dict[str, Array]:
        """Compute the checksums of the ending flags from the episode headers, for a manifest that has no checksums."""
        row_counts = self._row_counts
        is_last = columns.compute_step_indices(row_counts) == np.repeat(row_counts - 1, row_counts)
        return {
            key: compute_checksums(is_last & np.repeat(self._headers[ending], row_counts), row_counts)
            for key, ending in ENDING_COLUMNS.items()
            if key not in self._paths
        }

    def _list_rewritten_files(self, names: list[str]) -> Iterator[tuple[int, Path]]:
        file_sizes = self._manifest.field_locations.get("data_file_sizes", {})
        manifest_mtime = (self._directory / EXPORT_MANIFEST_FILE).stat().st_mtime if is_local(self._directory) else None
        for file_index, name in enumerate(names):
            try:
                file_stat = (self._directory / name).stat()
            except FileNotFoundError:
                continue
            if file_stat.st_size != file_sizes.get(name) or (
                manifest_mtime is not None and file_stat.st_mtime > manifest_mtime
            ):
                yield file_index, self._directory / name

    def _apply_ending(self, index: int, rows: Mapping[str, Array]) -> bool:
        """Update the header of episode `index` from its edited `rows`.

        Return False for an ending flag before the last row.
        """
        header, schema = self._headers[index], self._manifest.schema
        was_terminated, last_row = bool(header["terminated"]), self._starts[index] + self._row_counts[index] - 1
        with add_error_context(f"{self._directory}: episode {index}"):
            if derived_keys := [key for key in ENDING_COLUMNS if key in rows and key not in self._paths]:
                flags = {ENDING_COLUMNS[key]: as_flags(key, rows[key]).ravel() for key in derived_keys}
                if any(column[:-1].any() for column in flags.values()):
                    return False
                for ending, column in flags.items():
                    header[ending] = column[-1]
            else:
                flags = {name: column for key, column in rows.items() if (name := get_ending_name(key))}
                header["terminated"], header["truncated"] = compute_episode_ending(flags)
        if (is_terminated := bool(header["terminated"])) == was_terminated:
            return True
        if "is_terminal" not in self._layout.keys:
            is_terminal = is_terminated and (header["final"] != ABSENT or not has_ending_fields(schema))
            self._set_rows(
                "steps", "is_terminal", [self._starts[index] + header["length"] - 1], np.array([is_terminal])
            )
        discounts = rows.get(self._layout.keys.get("discount", ""))
        if discounts is not None and discounts[-1].tolist() == [float(not was_terminated)]:
            self._set_rows("steps", "discount", [last_row], np.array([float(not is_terminated)]))
        return True

    def _apply_tasks(self, index: int, column: Array) -> bool:
        """Update episode `index` from its edited `task_index` column. Return False if no field can store the tasks."""
        if unknown_indices := set(np.unique(column).tolist()) - self._tasks.keys():
            raise DataError(
                f"episode {index}: task_index is {min(unknown_indices):g}; expected one of the {len(self._tasks)} "
                f"indices in {self._layout.file_layout.tasks_file}. Add the task there, or correct task_index."
            )
        task_indices = column.ravel().astype(np.int64)
        texts = columns.to_object_array(map(self._tasks.__getitem__, task_indices.tolist()))
        if has_index_field := TASK_INDEX in self._layout.others:
            self._set_steps(TASK_INDEX, index, remap_indices(task_indices, self._task_mapping))
        fields = select_instruction_fields(self._manifest.schema)
        if self._layout.task:
            self._set_steps(self._layout.task, index, texts)
        elif not fields.steps and fields.episode and len(set(texts)) == 1:
            self._set_rows("episode", next(iter(fields.episode)), [index], texts[:1])
        else:
            return has_index_field
        return True

    def _set_steps(self, path: str, index: int, column: Array) -> None:
        self._set_rows("steps", path, self._starts[index] + np.arange(len(column)), column)

    def _set_rows(self, level: str, path: str, rows: Array | list[int], column: Array) -> None:
        field: Field | None = getattr(self._manifest.schema, level).get(path)
        if field:
            column = value_conversion.cast_column(column, field).reshape(len(column), *field.resolve_shape(0))
            self._updates.setdefault((level, path), []).append((np.asarray(rows, np.int64), column))


def _update_patch(patches: RowPatches, path: str, updates: list[tuple[Array, Array]]) -> None:
    """Add the (rows, values) pairs in `updates` to `patches[path]`, replacing existing entries for the same rows."""
    pairs = [*updates, *([patches[path]] if path in patches else [])]
    rows, first_offsets = np.unique(np.concatenate([rows for rows, _ in pairs]), return_index=True)
    patches[path] = rows, np.concatenate([column for _, column in pairs])[first_offsets]
