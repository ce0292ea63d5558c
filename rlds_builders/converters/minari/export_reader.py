"""Restoring the original dataset from a Minari export and its export manifest."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, Self

import numpy as np

from rlds_builders.converters.minari import directory_layout
from rlds_builders.converters.minari.dataset_files import MinariFiles, MinariFilesSource
from rlds_builders.converters.minari.episode_attributes import (
    ATTRIBUTE_PREFIX,
    MinariAttributeScan,
    build_exact_column,
    remove_redundant_attributes,
)
from rlds_builders.converters.minari.episode_store import FLAG_KEYS, StoredMinariEpisode
from rlds_builders.converters.minari.export_layout import (
    MinariExportLayout,
    RowsWithCounts,
    assign_episode_numbers,
    count_transitions,
)
from rlds_builders.episodes import columns, value_conversion
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.schema import BYTES, Array, Field, Schema, get_mask_path
from rlds_builders.errors import DataError, add_error_context
from rlds_builders.formats.export_manifest import ExportManifest
from rlds_builders.formats.restored_source import ExportContents, ExportReader, describe_export
from rlds_builders.option_syntax import format_options
from rlds_builders.storage.hdf5_groups import from_vlen_bytes


class _EditedMinariExportError(DataError):
    """An episode's structure or flags differ from what was exported."""

    @staticmethod
    def from_reason(reason: str) -> "_EditedMinariExportError":
        return _EditedMinariExportError(
            f"{reason}: it was edited after the export. To read it as plain Minari data, pass "
            f"{format_options({'restore': False})}."
        )


class MinariExportReader(ExportReader):
    def read_manifest(self) -> bytes | None:
        directories = directory_layout.find_data_directories(self.path)
        if len(directories) != 1 or not (file := directories[0] / directory_layout.MANIFEST_FILE).exists():
            return None
        return file.read_bytes()

    def open_contents(self, manifest: ExportManifest) -> ExportContents | None:
        """Return the contents, or None if the episode list or the first episode differs from `manifest`.

        An edit of another episode raises when that episode is read.
        """
        files, layout = MinariFiles(self.path), MinariExportLayout(**manifest.field_locations)
        if files.episode_numbers == list(range(np.count_nonzero(count_transitions(manifest.patch.headers)))):
            with suppress(_EditedMinariExportError):
                return ExportContents(_ExportedMinariSource(files, manifest, layout), layout.get_native_fields())
        return None


class _ExportedMinariSource(MinariFilesSource):
    """The contents of an export, including edited array values and attributes that were added to episodes."""

    def __init__(self, files: MinariFiles, manifest: ExportManifest, layout: MinariExportLayout) -> None:
        self._files, self._layout, self._exported_schema = files, layout, manifest.schema
        self._headers = headers = manifest.patch.headers
        self._transition_counts, self._endings = count_transitions(headers), layout.compute_ending_flags(headers)
        self._episode_numbers = assign_episode_numbers(headers)
        self._indices = np.flatnonzero(self._episode_numbers >= 0)
        self._added_attributes = self.scan_partition(self._indices[:1])
        info = describe_export(files.path, manifest, **files.get_info_attributes())
        super().__init__(info.replace(schema=self._extend_schema(self._added_attributes)))

    def merge_scan_results(self, results: list[MinariAttributeScan]) -> Self:
        added_attributes = MinariAttributeScan()
        for scan_result in results:
            added_attributes.merge_scan(scan_result)
        source = self.with_info(schema=self._extend_schema(added_attributes), is_schema_guessed=False)
        source._added_attributes = added_attributes
        return source

    def _extend_schema(self, added_attributes: MinariAttributeScan) -> Schema:
        return replace(self._exported_schema, episode=self._exported_schema.episode | added_attributes.infer_fields())

    def _is_validated_key(self, key: str) -> bool:
        return key in FLAG_KEYS or self._layout.paths.get(key, key) is None

    def _validate_episode(self, episode_number: int, episode: StoredMinariEpisode) -> StoredMinariEpisode:
        """Return `episode`. Raise `_EditedMinariExportError` if its length, flags or keys differ from the manifest."""
        index, layout = self._indices[episode_number], self._layout
        if (action_count := episode.count_actions()) != self._transition_counts[index]:
            raise _EditedMinariExportError.from_reason(
                f"expected {self._transition_counts[index]} actions, found {action_count}"
            )
        for key, array in episode.arrays.items():
            if key in FLAG_KEYS:
                actual_flag, expected_flag = episode.get_flags(key)[-1], self._endings[key][index]
                # If the export stores discounts, a last discount of 0 also sets `terminations`.
                if actual_flag != expected_flag and not (
                    actual_flag and key == "terminations" and "discount" in episode.arrays
                ):
                    raise _EditedMinariExportError.from_reason(
                        f"expected {key} to end in {expected_flag}, found {actual_flag}"
                    )
                allows_inner_flags = layout.paths[key] or (key == "terminations" and "discount" in episode.arrays)
                if not allows_inner_flags and episode.get_flags(key)[:-1].any():
                    raise _EditedMinariExportError.from_reason(f"{key} is set before the last action")
            elif key not in layout.shown and (key not in layout.paths or (self._is_validated_key(key) and array.any())):
                raise _EditedMinariExportError.from_reason(f"{key} has values that were not exported")
        return episode

    def _get_added_attributes(self, episode_number: int, episode: StoredMinariEpisode) -> dict[str, Any]:
        return {
            name: value
            for name, value in remove_redundant_attributes(dict(episode.attributes), episode_number).items()
            if ATTRIBUTE_PREFIX + name not in self._exported_schema.episode and name not in self._layout.shown
        }

    def scan_partition(self, indices: Array) -> MinariAttributeScan:
        """Scan the episodes at `indices` for added attributes. A corrupt episode is skipped, and raises when read."""
        scan_result = MinariAttributeScan()
        for episode_number in self._episode_numbers[indices][self._episode_numbers[indices] >= 0].tolist():
            try:
                scan_result.add_attributes(
                    self._get_added_attributes(
                        episode_number,
                        self._files.read_episode(episode_number, self._is_validated_key, self._validate_episode),
                    )
                )
            except _EditedMinariExportError:
                raise
            except DataError:
                continue
        return scan_result

    def read_batch(self, indices: Array, schema: Schema, threads: int) -> EpisodeBatch:
        paths, headers = self._layout.paths, self._headers[indices]
        path_by_key = {
            key: path for key, path in paths.items() if path and schema.steps.keys() & {path, get_mask_path(path)}
        }
        is_requested = lru_cache(lambda key: key in path_by_key or self._is_validated_key(key))
        episode_numbers = self._episode_numbers[indices].tolist()
        episodes = [
            self._files.read_episode(episode_number, is_requested, self._validate_episode)
            if episode_number >= 0
            else StoredMinariEpisode({}, {})
            for episode_number in episode_numbers
        ]
        with add_error_context(f"{self.path}: episodes {max(0, min(episode_numbers))} to {max(episode_numbers)}"):
            arrays = {
                key: _concatenate_rows(episodes, key, headers["length"], self.schema.steps[path_by_key[key]])
                for key in path_by_key
            }
            batch = self._layout.rebuild_batch(headers, arrays, self.schema.steps)
            for name, path in self._layout.attributes.items():
                field = self.schema.episode[path]
                presence_mask = np.array([name in episode.attributes for episode in episodes])
                with add_error_context(f"attribute {name}"):
                    column = build_exact_column(
                        [episode.attributes[name] for episode in episodes if name in episode.attributes], field
                    )
                batch.episode |= {
                    path: columns.scatter_rows(column, presence_mask, field),
                    get_mask_path(path): presence_mask,
                }
            is_stored = self._episode_numbers[indices] >= 0
            added_attributes = self._added_attributes.build_columns(
                [
                    self._get_added_attributes(episode_number, episode)
                    for episode_number, episode in zip(episode_numbers, episodes, strict=True)
                    if episode_number >= 0
                ]
            )
            batch.episode |= {
                path: columns.scatter_rows(column, is_stored, self.schema.episode[path])
                for path, column in added_attributes.items()
            }
        return batch


def _concatenate_rows(
    episodes: Sequence[StoredMinariEpisode], key: str, lengths: Array, field: Field
) -> RowsWithCounts:
    """Return the rows of `key` in `episodes`, limited to `lengths` and cast to `field`, and their row counts."""
    segments, row_counts = [columns.create_zeros(field, 0)], np.zeros(len(episodes), np.int64)
    with add_error_context(key):
        for index, (episode, length) in enumerate(zip(episodes, lengths.tolist(), strict=True)):
            if key in episode.arrays:
                array = episode.get_flags(key) if key in FLAG_KEYS else np.atleast_1d(episode.arrays[key])
                segments.append(_cast_to_field(array[:length], field))
                row_counts[index] = len(segments[-1])
    return np.concatenate(segments), row_counts


def _cast_to_field(array: Array, field: Field) -> Array:
    if array.dtype != object and array.dtype == field.row_dtype and array.shape[1:] == field.row_shape:
        return array
    if field.codec or field.dtype == BYTES:  # HDF5 stores bytes that contain NUL as rows of uint8.
        array = from_vlen_bytes(array)
    elif field.is_dense and array.size == len(array) == len(array) * math.prod(field.resolve_shape(0)):
        array = array.reshape(len(array), *field.resolve_shape(0))
    column = array if field.codec else value_conversion.cast_column(value_conversion.as_column(array), field)
    columns.validate_column(column, field, len(array))
    return column
