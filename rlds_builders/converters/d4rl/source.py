"""The sources that read a flat file as episodes."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np

from rlds_builders.converters.d4rl import boundaries, file_metadata
from rlds_builders.converters.d4rl.boundaries import FLAG_KEYS, D4rlBoundaries
from rlds_builders.converters.d4rl.layout import FIELD_BY_KEY, FINAL_ACTION, D4rlArraySpec, D4rlLayout
from rlds_builders.converters.flat_arrays import (
    ArrayFile,
    compute_content_id,
    copy_column_if_view,
    list_row_spans,
    open_arrays,
    read_row_spans,
)
from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import BATCH_BYTES, EpisodeBatch
from rlds_builders.episodes.flags import as_flags
from rlds_builders.episodes.headers import (
    ABSENT,
    DISCOUNT_FIELD,
    EPISODE_FIELDS,
    FILLER,
    FLAG_FIELDS,
    HEADER_DTYPE,
    RECORDED,
)
from rlds_builders.episodes.index import estimate_sizes, list_episodes
from rlds_builders.episodes.next_observations import is_shifted_copy
from rlds_builders.episodes.schema import Array, Schema, is_in_group
from rlds_builders.errors import DataError, SchemaMismatchError, add_error_context
from rlds_builders.formats.diagnostics import Diagnostic, Diagnostics
from rlds_builders.formats.key_aliases import map_key_to_path
from rlds_builders.formats.provenance import Provenance
from rlds_builders.formats.source import Source, conform_batch, require_unchanged_files
from rlds_builders.formats.source_info import SourceInfo
from rlds_builders.option_syntax import format_options
from rlds_builders.storage.file_handles import PerProcessHandle
from rlds_builders.storage.file_versions import FileSnapshot

_ROW_KEYS = (*FIELD_BY_KEY, *FLAG_KEYS, "infos")
_EXAMPLE_HORIZON = {"horizon": 1000}


def hash_flags(flags: Mapping[str, Array]) -> str:
    digest = hashlib.sha256()
    for key in sorted(flags):
        digest.update(np.packbits(flags[key] != 0).tobytes() + str(len(flags[key])).encode())
    return digest.hexdigest()[:16]


class FlatFileSource(Source):
    """The arrays of one file, split into the episodes that the headers of `info` describe.

    The schema is provisional while next observations are only assumed to equal the following observations.
    """

    def __init__(self, info: SourceInfo, arrays: PerProcessHandle[ArrayFile], layout: D4rlLayout) -> None:
        assert info.headers is not None
        self.arrays, self.layout, self._headers = arrays, layout, info.headers
        self.keys = [*arrays().order, *arrays().ignored_keys]
        self.row_counts = layout.count_rows(info.headers)
        self._row_offsets = columns.compute_bounds(self.row_counts)
        super().__init__(info.replace(is_schema_guessed=bool(layout.implied_next_keys)))

    def read_batch(self, indices: Array, schema: Schema, threads: int) -> EpisodeBatch:
        headers = self._headers[indices]
        spans = list_row_spans(self._row_offsets, indices)
        with add_error_context(self.path):
            rows = {key: read_row_spans(self.arrays(), key, spans) for key in self.layout.list_required_keys(schema)}
        if self.info.is_schema_guessed:
            for key in self._find_unequal_next_keys(rows, np.cumsum(self.layout.count_rows(headers)) - 1):
                raise SchemaMismatchError(
                    f"{self.path}: {key} differs from the following observations; expected them to be equal within "
                    "each episode."
                )
        batch = self.layout.to_steps(rows, headers)
        batch.steps = {path: copy_column_if_view(column) for path, column in batch.steps.items()}
        return batch

    def _find_unequal_next_keys(self, rows: Mapping[str, Array], last_rows: Array) -> list[str]:
        """Return the keys of the next-observation arrays in `rows` that differ from the following observations.

        Only `layout.implied_next_keys` are compared, and `last_rows` are excluded.
        """
        unequal_keys = []
        for key, next_key in self.layout.implied_next_keys.items():
            if key in rows:
                spec = self.layout.arrays[key]
                if not is_shifted_copy(
                    spec.decode_rows(rows[next_key][:-1]), spec.decode_rows(rows[key][1:]), last_rows
                ):
                    unequal_keys.append(next_key)
        return unequal_keys

    def scan_partition(self, indices: Array) -> set[str]:
        """Return the result of `_find_unequal_next_keys` for the episodes at `indices`.

        Rows are read in ranges of `rows_per_read`, because one episode may fill the file.
        """
        unequal_keys: set[str] = set()
        keys = [key for pair in self.layout.implied_next_keys.items() for key in pair]
        last_rows = self._row_offsets[1:] - 1
        rows_per_read = max(1, BATCH_BYTES // max(1, self.schema.step_bytes))
        end_row = int(self._row_offsets[indices[-1] + 1])
        for start_row in range(self._row_offsets[indices[0]], end_row, rows_per_read):
            with suppress(DataError):  # `read_batch` raises the same error when the episodes are read.
                rows = {
                    key: self.arrays().read_rows(key, start_row, min(start_row + rows_per_read + 1, end_row))
                    for key in keys
                }
                inner_last_rows = last_rows[slice(*np.searchsorted(last_rows, [start_row, start_row + rows_per_read]))]
                unequal_keys.update(self._find_unequal_next_keys(rows, inner_last_rows - start_row))
        return unequal_keys

    def merge_scan_results(self, results: list[set[str]]) -> Self:
        unequal_keys = sorted(set().union(*results))
        notes = (
            f"{key} is not always the following observation, so it is stored as {map_key_to_path(key, FIELD_BY_KEY)}."
            for key in unequal_keys
        )
        return self.with_array_fields(unequal_keys).with_info(*notes, is_schema_guessed=False)

    def with_array_fields(self, keys: Collection[str]) -> Self:
        """Return a copy in which each derived array in `keys` has a field."""
        derived_specs = {
            key: replace(spec, path=map_key_to_path(key, FIELD_BY_KEY))
            for key, spec in self.layout.arrays.items()
            if key in keys and not spec.path
        }
        fields = {map_key_to_path(key, FIELD_BY_KEY): spec.field for key, spec in derived_specs.items()}
        source = self.with_info(schema=replace(self.schema, steps=self.schema.steps | fields))
        source.layout = replace(self.layout, arrays=self.layout.arrays | derived_specs)
        return source


class D4rlSource(FlatFileSource):
    """A `StepRangeReader` for the file at `path`, whose layout and episodes are inferred from its arrays."""

    def __init__(
        self, path: Path, rule: str | None = None, horizon: int | None = None, ignore: Sequence[str] = ()
    ) -> None:
        snapshot, handle = FileSnapshot([path]), PerProcessHandle(open_arrays, path, ignore)
        arrays = handle()
        with add_error_context(path):
            layout, episode_boundaries, summary = _infer_layout(arrays, rule, horizon, path.stem)
            metadata = file_metadata.read_metadata(arrays, layout.statics)
        headers, schema = _create_headers(episode_boundaries, layout), _create_schema(layout)
        info = SourceInfo(
            path,
            schema,
            list_episodes(estimate_sizes(headers["length"], schema.step_bytes)).with_headers(headers),
            metadata=metadata,
            provenance=Provenance({"d4rl": layout.to_tree()}),
            diagnostics=Diagnostics.create([summary]),
            snapshot=snapshot,
        )
        super().__init__(info, handle, layout)

    def read_steps(self, index: int, start: int, stop: int, schema: Schema) -> EpisodeBatch | None:
        """Read steps `start` to `stop` of episode `index`, or return None under the ogbench rule.

        The steps are decoded as a shorter episode that includes the following row, if any, so that no requested step
        becomes a padding step.
        """
        if self.layout.rule == "ogbench":
            return None
        headers, (first_row, end_row) = self._headers[[index]], self._row_offsets[index : index + 2].tolist()
        skipped_row_count = min(start, end_row - first_row - 1)
        if first_row + stop < end_row:
            headers["length"] = stop + 1
            headers["final"] = ABSENT
            headers["terminated"] = False
            end_row = first_row + stop + 1
        headers["length"] -= skipped_row_count
        with require_unchanged_files(self, np.array([index])), add_error_context(self.path):
            rows = {
                key: self.arrays().read_rows(key, first_row + skipped_row_count, end_row)
                for key in self.layout.list_required_keys(schema)
            }
        batch = self.layout.to_steps(rows, headers)
        requested_slice = slice(start - skipped_row_count, stop - skipped_row_count)
        steps = {path: batch.steps[path][requested_slice] for path in schema.steps}
        return conform_batch(EpisodeBatch(batch.lengths, steps, batch.episode), self.schema, schema)

    def with_array_fields(self, keys: Collection[str]) -> Self:
        source = super().with_array_fields(keys)
        if source.layout == self.layout:
            return source
        schema = _create_schema(source.layout).with_fps(self.schema.fps)
        return source.with_info(
            schema=schema,
            episodes=self.info.episodes.replace(sizes=estimate_sizes(self._headers["length"], schema.step_bytes)),
            provenance=self.info.provenance.replace(layouts={"d4rl": source.layout.to_tree()}),
        )


def _infer_layout(
    arrays: ArrayFile, requested_rule: str | None, horizon: int | None, file_stem: str
) -> tuple[D4rlLayout, D4rlBoundaries, Diagnostic]:
    """Return the layout of `arrays`, the episode boundaries, and a note that describes the boundary rule."""
    specs = _infer_array_specs(arrays)
    raw_flags = read_flags(arrays)
    flags = {key: as_flags(key, values) for key, values in raw_flags.items()}
    rule = boundaries.choose_rule(arrays, flags, requested_rule, file_stem)
    episode_boundaries = boundaries.find_boundaries(arrays, flags, rule, horizon)
    for key, derived_flags in boundaries.derive_flags(episode_boundaries, rule).items():
        if (
            key in flags
            and not columns.find_differing_rows(derived_flags.astype(raw_flags[key].dtype), raw_flags[key]).size
        ):
            specs[key] = replace(specs[key], path=None)
    static_paths = file_metadata.assign_metadata_paths(key for key in arrays.types if key not in specs)
    id_fields = {key: specs[key].field for key in sorted(specs) if is_in_group(key, "actions", "rewards")}
    id_prefix = compute_content_id(arrays, hash_flags(raw_flags).encode(), id_fields)
    layout = D4rlLayout(specs, rule, static_paths, arrays.order, id_prefix)
    for key, next_key in layout.next_keys.items() if rule != "ogbench" else ():
        if specs[next_key].field != specs[key].field:
            raise DataError(
                f"{next_key}: expected {specs[key].field}, as in {key}, found {specs[next_key].field}. To skip "
                f"this array, pass {format_options({'ignore': next_key})}."
            )
        layout = layout.with_array(next_key, replace(specs[next_key], path=None))
    return layout, episode_boundaries, _describe_boundaries(rule, horizon, flags)


def _create_schema(layout: D4rlLayout) -> Schema:
    fields = {spec.path: spec.field for spec in layout.arrays.values() if spec.path}
    core_fields = {path: fields[path] for group in FIELD_BY_KEY.values() for path in fields if is_in_group(path, group)}
    final_action_fields = {FINAL_ACTION: fields["action"]} if layout.rule == "ogbench" else {}
    return Schema(
        core_fields | {"discount": DISCOUNT_FIELD} | FLAG_FIELDS | fields, EPISODE_FIELDS | final_action_fields
    )


def _get_row_type(arrays: ArrayFile, key: str) -> tuple[str, tuple[int, ...]]:
    shape, dtype = arrays.types[key]
    return D4rlArraySpec.format_dtype(dtype), shape[1:]


def has_row_per_action(key: str, arrays: ArrayFile, row_count: int) -> bool:
    shape = arrays.types[key][0]
    if is_in_group(key, "metadata") or (not shape and key not in (*FIELD_BY_KEY, *FLAG_KEYS)):
        return False
    return shape[:1] == (row_count,) or is_in_group(key, *_ROW_KEYS)


def _infer_array_specs(arrays: ArrayFile) -> dict[str, D4rlArraySpec]:
    """Validate the members of `arrays` that have one row per action, and return their specs by key."""
    root_names = dict.fromkeys(key.split("/")[0] for key in arrays.types)
    for key in ("observations", "actions", "terminals"):
        if key not in (arrays.types if key == "terminals" else root_names):
            raise DataError(
                f"the key {key} is missing. D4RL requires it; this file has: {', '.join(root_names)}. For other key "
                "names, use the format hdf5."
            )
    action_key = next(key for key in arrays.types if is_in_group(key, "actions"))
    row_count = (arrays.types[action_key][0] or (0,))[0]
    specs = {}
    for key, (shape, _) in arrays.types.items():
        if not has_row_per_action(key, arrays, row_count):
            continue
        if shape[:1] != (row_count,):
            raise DataError(
                f"{key}: expected {row_count} rows, as in {action_key}, found "
                f"{shape[0] if shape else 'a scalar'}. Store one row per action in this array."
            )
        specs[key] = D4rlArraySpec(map_key_to_path(key, FIELD_BY_KEY), *_get_row_type(arrays, key))
        with add_error_context(key):
            field = specs[key].field
            if key in FLAG_KEYS and (field.shape or field.is_string):
                raise DataError(
                    f"expected one flag per row, found {field}. If axis 0 is the episode axis, pass "
                    f"{format_options({'episodes': 'first_axis'})}. If axis 1 is the environment axis, pass "
                    f"{format_options({'episodes': 'environments'})}."
                )
    if not row_count:
        raise DataError(f"{action_key} has no rows, so there is nothing to convert; expected at least 1 row.")
    return specs


def read_flags(arrays: ArrayFile) -> dict[str, Array]:
    keys = [key for key in FLAG_KEYS if key in arrays.types]
    return {key: arrays.read_rows(key, 0, arrays.types[key][0][0]).ravel() for key in keys}


def _create_headers(episode_boundaries: D4rlBoundaries, layout: D4rlLayout) -> Array:
    headers = np.zeros(len(episode_boundaries.last_rows), HEADER_DTYPE)
    headers["index"] = np.arange(len(headers))
    headers["terminated"], headers["truncated"] = episode_boundaries.terminated, episode_boundaries.truncated
    observation_keys = [key for key in layout.arrays if is_in_group(key, "observations")]
    if layout.rule == "ogbench" or len(layout.next_keys) == len(observation_keys):
        headers["final"] = RECORDED
    else:
        headers["final"] = np.where(episode_boundaries.terminated, FILLER, ABSENT)
    headers["length"] = episode_boundaries.row_counts + (headers["final"] != ABSENT) * (layout.rule != "ogbench")
    return headers


def _describe_boundaries(rule: str, horizon: int | None, flags: Mapping[str, Array]) -> Diagnostic:
    """Return the note that describes where episodes end under `rule` and `horizon`."""
    if not horizon and not any(values.any() for values in flags.values()):
        message = "No boundary was found, so the file is one episode. If episodes have a fixed length, "
        return Diagnostic(message + "pass it, as in {remedy}.", _EXAMPLE_HORIZON)
    description = "at terminals" if rule == "flags" and "timeouts" not in flags else boundaries.RULES[rule]
    summary = f"Episodes end {description}" + (f", and after {horizon} rows." if horizon else ".")
    if description == "at terminals" and not horizon:
        return Diagnostic(summary + " If they also have a time limit, pass it, as in {remedy}.", _EXAMPLE_HORIZON)
    return Diagnostic(summary)
