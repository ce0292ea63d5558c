"""The source for episodes that are ranges of rows in shared arrays."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from rlds_builders.converters.arrays import demo_trees as trees
from rlds_builders.converters.arrays.containers import ContainerFactory
from rlds_builders.converters.arrays.declared_rate import add_declared_rate
from rlds_builders.converters.arrays.episode_boundaries import EpisodeBoundaries, FlatRows
from rlds_builders.converters.arrays.key_map import KeyMap
from rlds_builders.episodes import columns, images, value_conversion
from rlds_builders.episodes.batch import BATCH_BYTES, EpisodeBatch, find_consecutive_ranges, split_into_batches
from rlds_builders.episodes.frame_readers import FrameReader
from rlds_builders.episodes.headers import (
    ABSENT,
    DISCOUNT_FIELD,
    EPISODE_FIELDS,
    FLAG_FIELDS,
    HEADER_DTYPE,
    OUTCOME_GROUPS,
    RECORDED,
    compute_action_mask,
    create_standard_batch,
)
from rlds_builders.episodes.index import EpisodeIndex, estimate_sizes, list_episodes
from rlds_builders.episodes.next_observations import is_shifted_copy
from rlds_builders.episodes.schema import BYTES, LAZY_CODEC, Array, Field, Schema, is_in_group, select_by_prefix
from rlds_builders.episodes.schema_inference import add_mask_fields
from rlds_builders.errors import DataError, SchemaMismatchError, add_error_context, format_count
from rlds_builders.formats import key_aliases
from rlds_builders.formats.diagnostics import Diagnostics
from rlds_builders.formats.key_options import is_ignored
from rlds_builders.formats.source import Source, require_unchanged_files
from rlds_builders.formats.source_info import SourceCapabilities, SourceInfo
from rlds_builders.option_syntax import format_options
from rlds_builders.storage import row_groups
from rlds_builders.storage.file_versions import FileSnapshot
from rlds_builders.storage.metadata_limit import compute_array_bytes, require_within_metadata_limit
from rlds_builders.storage.text_encoding import decode_text_lossy

_PER_EPISODE_KEY = re.compile(r"(^|/)(ep|episode|traj|trajectory)s?_|^meta/", re.IGNORECASE)
_SAMPLED_ROW_COUNT = 256  # The number of rows from which the field of an object array is inferred.


class FlatArraySource(Source):
    """Reads the episodes that `boundaries` delimits in flat rows, a batch at a time."""

    def __init__(
        self,
        path: Path,
        snapshot: FileSnapshot | None,
        reopen: ContainerFactory,
        rows: FlatRows,
        boundaries: EpisodeBoundaries,
    ) -> None:
        self.roles = rows.roles
        self._get_container, self._lengths, self._row_order, self._episode_ids = (
            reopen,
            boundaries.lengths,
            boundaries.row_order,
            boundaries.episode_ids,
        )
        self._starts, self._final_rows = columns.compute_starts(boundaries.lengths), boundaries.final_rows
        is_scattered = (
            boundaries.row_order is not None
            and (np.diff(boundaries.row_order) != 1).sum() > 2 * len(boundaries.lengths) + 64
        )
        # If `is_scattered`, rows are gathered from entire arrays that are cached in memory.
        self._array_cache: dict[str, Array] | None = {} if is_scattered else None
        step_keys, metadata = self._classify_keys(rows, boundaries)
        self._fields = {key: self._infer_field(key) for key in step_keys}
        self._key_map = KeyMap(rows.roles.map_step_paths(self._fields, rows.mapping.default_observation))
        self._key_map.pair_next_observations(
            lambda key, next_key: key not in self._keys_with_final_row and self._fields[key] == self._fields[next_key]
        )
        self._headers = self._make_headers(rows, boundaries)
        self._terminal_rows = self._find_terminal_rows(rows)
        schema = self._make_schema(path, self._key_map)
        notes = [
            f"Found {format_count(len(boundaries.lengths), 'episode')}, delimited by {boundaries.description}.",
            *self._key_map.describe_mapping(self._headers),
        ]
        info = SourceInfo(
            path,
            schema,
            self._list_episodes(schema),
            # Until a scan confirms it, `_key_map.finals` assumes that the next observations are a shifted copy of the
            # observations.
            is_schema_guessed=bool(self._key_map.finals),
            metadata=metadata,
            diagnostics=Diagnostics.create(notes, inferred_options=rows.roles.to_options() | boundaries.options),
            capabilities=SourceCapabilities(contains_demos=any(field.image for field in schema.steps.values())),
            snapshot=snapshot,
        )
        super().__init__(add_declared_rate(info))

    def __len__(self) -> int:
        return len(self._lengths)

    def _list_episodes(self, schema: Schema) -> EpisodeIndex:
        return list_episodes(estimate_sizes(self._headers["length"], schema.step_bytes)).with_headers(self._headers)

    def _classify_keys(self, rows: FlatRows, boundaries: EpisodeBoundaries) -> tuple[list[str], dict[str, Any]]:
        """Return the keys of `rows` with one row per step, and the dataset's metadata.

        Keys with one row per episode are stored in `_episode_columns`.
        """
        arrays, step_keys, metadata_keys = rows.arrays, [], []
        self._keys_with_final_row, self._episode_columns = set[str](), dict[str, Array]()
        for key, (shape, _) in arrays.types.items():
            length, role = shape[0] if shape and not is_ignored(key, rows.mapping.constants) else None, rows.roles(key)
            if length == rows.row_count + len(self) and role == "observation" and self._row_order is None:
                self._keys_with_final_row.add(key)
            if length == rows.row_count or key in self._keys_with_final_row:
                step_keys += [key] * (key != boundaries.id_key)
            elif role and length is not None:
                raise DataError(
                    f"array {key!r} has {length:,} rows; expected {rows.row_count:,}, one per step. If it is not a "
                    f"step field, pass {format_options({'constants': key})}."
                )
            elif (
                length == len(self)
                and self._row_order is None
                and (key in rows.flag_meanings or _PER_EPISODE_KEY.search(key))
            ):
                self._episode_columns[f"episode_metadata/{key}"] = trees.to_column(np.asarray(arrays.read_value(key)))
            else:
                metadata_keys.append(key)
        require_within_metadata_limit({key: compute_array_bytes(*arrays.types[key]) for key in metadata_keys})
        attributes = dict(arrays.read_attributes())
        sections = {
            "attributes": attributes.pop("/", None),
            "arrays": {key: arrays.read_value(key) for key in metadata_keys},
        }
        return step_keys, {
            name: section for name, section in (sections | {"attributes_by_key": attributes}).items() if section
        }

    def _infer_field(self, key: str) -> Field:
        shape, dtype = self._get_container().types[key]
        with add_error_context(key):
            if dtype.kind in "biuf":
                return images.mark_image(Field(dtype.name, shape[1:]))
            sample = trees.to_column(self._get_container().read_rows(key, 0, _SAMPLED_ROW_COUNT))
            field = value_conversion.infer_field(sample)
        return (field == Field(BYTES) and images.infer_image_field(sample[0])) or field

    def _find_terminal_rows(self, rows: FlatRows) -> Array:
        """Return the stored indices of the terminal `rows` that are not last in their episode. Each has discount 0."""
        row_order = slice(None) if self._row_order is None else self._row_order
        keys = [] if "discount" in self._key_map.steps else rows.select_row_keys(iter(rows.flag_meanings))
        flags = [(rows.flag_meanings[key], rows.read_flag(key)[row_order]) for key in keys]
        return self._get_stored_rows(key_aliases.find_inner_terminals(flags, self._lengths))

    def _make_headers(self, rows: FlatRows, boundaries: EpisodeBoundaries) -> Array:
        """Return the header of each episode in `boundaries`, with the ending from the flags in its last row."""
        headers, last_rows = np.zeros(len(self), HEADER_DTYPE), self._get_stored_rows(self._starts + self._lengths - 1)
        flags = [(flag_meaning, rows.read_flag(key)) for key, flag_meaning in rows.flag_meanings.items()]
        last_flags = [
            (flag_meaning, is_set[last_rows] if len(is_set) == rows.row_count else is_set)
            for flag_meaning, is_set in flags
        ]
        episode_flags = [(flag_meaning, is_set) for flag_meaning, is_set in last_flags if len(is_set) == len(self)]
        if rows.mapping.horizon:
            episode_flags.append(("truncated", self._lengths == rows.mapping.horizon))
        headers["terminated"], headers["truncated"] = key_aliases.compute_endings(episode_flags, len(self))
        has_final = np.full(len(self), bool(self._keys_with_final_row or self._key_map.finals))
        if boundaries.has_final is not None:
            has_final &= boundaries.has_final
        if boundaries.final_rows is not None:
            has_final = boundaries.final_rows >= 0
        self._has_reset_observations = boundaries.has_final is not None and not boundaries.has_final.all()
        headers["length"], headers["final"] = self._lengths + has_final, np.where(has_final, RECORDED, ABSENT)
        headers["index"] = np.arange(len(self))
        return headers

    def _make_schema(self, file: Path, key_map: KeyMap) -> Schema:
        """Return the schema for `key_map`, with presence masks for the fields that have no value in the final step."""
        has_final = (self._headers["final"] == RECORDED).any()
        if self._has_reset_observations and (keys := [*select_by_prefix(key_map.steps, "next_observation").values()]):
            raise DataError(
                f"{file}: {keys[0]!r} is not a shifted copy of the observation, so its reset observations "
                f"cannot be omitted separately. Pass {format_options({'ignore': keys[0]})}."
            )
        step_fields = {path: self._fields[key] for path, key in key_map.steps.items()}
        paths_without_final_row = [
            path
            for path, key in key_map.steps.items()
            if path not in key_map.finals and key not in self._keys_with_final_row and not self._has_final_rows(path)
        ]
        step_fields = add_mask_fields(
            step_fields,
            (path for path in paths_without_final_row if has_final and not is_in_group(path, *OUTCOME_GROUPS)),
        )
        episode_fields = {path: value_conversion.infer_field(column) for path, column in self._episode_columns.items()}
        return Schema({"discount": DISCOUNT_FIELD} | step_fields | FLAG_FIELDS, EPISODE_FIELDS | episode_fields)

    def _has_final_rows(self, path: str) -> bool:
        return self._final_rows is not None and is_in_group(path, "observation")

    def _get_stored_rows(self, indices: Array) -> Array:
        return indices if self._row_order is None else self._row_order[indices]

    def _list_files(self, indices: Array) -> Sequence[Path]:
        # Check only the first and last of `info.files`. With one file per step, checking all files on each read is too
        # slow.
        return self.info.files[:1] + self.info.files[-1:]

    def read_column(self, key: str, row_indices: Array) -> Array:
        """Return the `row_indices` of the array `key` as a validated column that owns its memory."""
        arrays, field = self._get_container(), self._fields[key]
        if self._array_cache is None:
            stored_rows = row_groups.concatenate_slices(
                [arrays.read_rows(key, start, stop) for start, stop in find_consecutive_ranges(row_indices)]
            )
        else:
            if key not in self._array_cache:
                self._array_cache[key] = arrays.read_rows(key, 0, arrays.types[key][0][0])
            stored_rows = self._array_cache[key][row_indices]
        with add_error_context(key):
            column = (
                value_conversion.cast_column(trees.to_column(stored_rows), field)
                if not field.codec
                else trees.to_column(stored_rows)
            )
            columns.validate_column(column, field, len(row_indices))
        return column if column.flags.owndata and self._array_cache is not None else column.copy()

    def read_batch(self, indices: Array, schema: Schema, threads: int) -> EpisodeBatch:
        headers, lengths = self._headers[indices], self._lengths[indices]
        batch, is_action_row = create_standard_batch(headers), compute_action_mask(headers)
        row_indices = self._get_stored_rows(columns.concatenate_ranges(self._starts[indices], lengths))
        batch.episode |= {path: column[indices] for path, column in self._episode_columns.items()}
        batch.episode["episode_id"] = self._get_episode_ids(indices)
        with add_error_context(self.path):
            for path, field in schema.steps.items():
                if path in self._key_map.steps:
                    field_rows = self._add_final_rows(path, row_indices, indices)
                    batch.steps[path] = self._read_step_column(path, field_rows, batch, is_action_row, field, threads)
                elif is_in_group(path, "present"):
                    batch.steps[path] = is_action_row.copy()
        if len(self._terminal_rows):
            batch.steps["discount"][np.flatnonzero(is_action_row)[np.isin(row_indices, self._terminal_rows)]] = 0
        return batch

    def _add_final_rows(self, path: str, rows: Array, indices: Array) -> Array:
        """Return `rows` with the row index of each final observation inserted, for the episodes `indices`.

        If the field at `path` stores no final observations, return `rows` unchanged.
        """
        lengths = self._lengths[indices]
        if self._key_map.steps[path] in self._keys_with_final_row:
            return columns.concatenate_ranges(self._starts[indices] + indices, lengths + 1)
        if self._final_rows is None or not self._has_final_rows(path):
            return rows
        final_rows = self._final_rows[indices]
        return np.insert(rows, np.cumsum(lengths)[final_rows >= 0], final_rows[final_rows >= 0])

    def _get_episode_ids(self, indices: Array) -> Array:
        ids = (indices if self._episode_ids is None else self._episode_ids[indices]).tolist()
        return columns.to_object_array(
            decode_text_lossy(episode_id) if isinstance(episode_id, bytes) else str(episode_id) for episode_id in ids
        )

    def _read_step_column(
        self, path: str, rows: Array, batch: EpisodeBatch, is_action_row: Array, requested_field: Field, threads: int
    ) -> Array:
        """Return the stored `rows` of the field at `path` as a column of `batch`, in the codec of `requested_field`."""
        key, field = self._key_map.steps[path], self.schema.steps[path]
        if path in self._key_map.finals:
            return self._read_with_final_observations(path, rows, batch, is_action_row)
        if field.image and requested_field.codec and not field.codec:
            lazy_frames, field = (
                _FlatRowFrameReader(self, key, rows).create_references(len(rows)),
                field.replace(codec=LAZY_CODEC),
            )
            return images.transcode_column(
                columns.scatter_rows(lazy_frames, is_action_row, field), field, requested_field, threads
            )
        return columns.scatter_rows(self.read_column(key, rows), is_action_row, field)

    def _read_with_final_observations(self, path: str, rows: Array, batch: EpisodeBatch, is_action_row: Array) -> Array:
        """Return the observation column at `path`, with each episode's last next observation as its final step."""
        key, next_key = self._key_map.steps[path], self._key_map.finals[path]
        observations, next_observations = self.read_column(key, rows), self.read_column(next_key, rows)
        has_final = ~is_action_row[batch.last_rows]
        last_rows = np.cumsum(batch.lengths - has_final) - 1
        if self.info.is_schema_guessed and not is_shifted_copy(next_observations[:-1], observations[1:], last_rows):
            raise SchemaMismatchError(f"{next_key!r} is not a shifted copy of {key!r}.")
        column = columns.scatter_rows(observations, is_action_row, self._fields[key])
        column[batch.last_rows[has_final]] = next_observations[last_rows[has_final]]
        return column

    def scan_partition(self, indices: Array) -> set[str]:
        """Return the observation paths whose next observations are not a shifted copy in the episodes `indices`."""
        differing_paths: set[str] = set()
        for batch_indices in split_into_batches(indices, self.info.episodes.sizes):
            for path in self._key_map.finals.keys() - differing_paths:
                with suppress(DataError):  # The error is raised again when the episodes are read.
                    try:
                        self.with_info(is_schema_guessed=True).read_batch(
                            batch_indices, self.schema.select_fields([path]), 1
                        )
                    except SchemaMismatchError:
                        differing_paths.add(path)
        return differing_paths

    def merge_scan_results(self, results: list[set[str]]) -> Self:
        key_map, notes = self._key_map.with_next_observations(set().union(*results))
        schema = self._make_schema(self.path, key_map).with_fps(self.schema.fps)
        episodes = self.info.episodes.replace(sizes=estimate_sizes(self._headers["length"], schema.step_bytes))
        source = self.with_info(*notes, schema=schema, episodes=episodes, is_schema_guessed=False)
        source._key_map = key_map
        return source

    def keep_next_observations(self, paths: Collection[str]) -> Self:
        """Return a copy with `is_schema_guessed` false, in which the next observations in `paths` are step fields."""
        return self.merge_scan_results([{path for path in self._key_map.finals if f"next_{path}" in paths}])


@dataclass(frozen=True, eq=False)
class _FlatRowFrameReader(FrameReader):
    """Reads frames from the `rows` of the array `key` in `source`."""

    source: FlatArraySource
    key: str
    rows: Array

    def iter_frames(self, indices: Array) -> Iterator[Array]:
        shape, dtype = self.source._get_container().types[self.key]
        frames_per_read = max(1, BATCH_BYTES // max(1, compute_array_bytes(shape[1:], dtype)))
        for start in range(0, len(indices), frames_per_read):
            with require_unchanged_files(self.source, indices[:0]):
                frames = self.source.read_column(self.key, self.rows[indices[start : start + frames_per_read]])
            yield from frames
