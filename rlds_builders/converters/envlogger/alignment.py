"""Alignment of Envlogger's records to RLDS steps.

Record t contains observation t and the action, reward and discount that preceded it. RLDS step t contains observation t
and the action, reward and discount of record t + 1.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from rlds_builders.converters.envlogger import data_messages, datum_codec
from rlds_builders.converters.envlogger.column_decoder import KeyPath, LeafColumns, PythonTypes
from rlds_builders.converters.envlogger.datum_codec import PYTHON_INT, ColumnSegment
from rlds_builders.converters.envlogger.protobuf_spans import INVALID_LOG_REMEDY, ByteSpans
from rlds_builders.episodes import columns, value_conversion
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import FILLER, HEADER_DTYPE, OUTCOME_GROUPS, RECORDED, create_standard_batch
from rlds_builders.episodes.schema import TEXT, Array, Field, Schema
from rlds_builders.episodes.type_suffixes import add_type_suffix, get_type_class
from rlds_builders.errors import DataError, add_error_context
from rlds_builders.option_syntax import format_options

FIRST, MID, LAST = range(3)
CUSTOM_DATA = "infos"
EPISODE_METADATA = "episode_metadata"
# The key path of the episode metadata entry that an export sets to "filler" if it synthesizes the final observation.
FILLER_MARKER_KEYS = (EPISODE_METADATA, "final_observation")
FIRST_STEP = "first_step"  # The group of episode fields for the values of a first record that belong to no RLDS step.


@dataclass
class AlignedEpisodes:
    """The headers and decoded values of a batch of episodes, before a schema is applied."""

    headers: Array
    steps: dict[KeyPath, list[ColumnSegment]]
    episode: dict[KeyPath, list[ColumnSegment]]
    python_types: PythonTypes

    def to_batch(self, schema: Schema, locations: Mapping[str, Mapping[str, str]] | None = None) -> EpisodeBatch:
        """Return the episodes as a batch with the fields of `schema`.

        `locations` maps "steps" and "episode" to each field's path in the log. If it is None, the field paths are used.
        """
        batch = create_standard_batch(self.headers)
        levels = [
            ("steps", self.steps, schema.steps, batch.steps, int(batch.lengths.sum())),
            ("episode", self.episode, schema.episode, batch.episode, len(batch)),
        ]
        for level, segments_by_keys, fields, batch_columns, row_count in levels:
            segments_by_path = {"/".join(keys): segments for keys, segments in segments_by_keys.items()}
            for keys, segment in (
                (keys, segment) for keys, segments in segments_by_keys.items() for segment in segments
            ):
                if (kind := get_value_kind(keys, segment)) and (
                    path := add_type_suffix("/".join(keys), kind)
                ) in fields:
                    segments_by_path[path] = [*segments_by_path.get(path, []), segment]
            if locations is not None:
                segments_by_path = {
                    path: segments_by_path.get(location, []) for path, location in locations[level].items()
                }
            for path, field in fields.items():
                with add_error_context(f"field {path}"):
                    if path not in segments_by_path and path.startswith("present/"):
                        batch_columns[path] = np.zeros(row_count, bool)
                        for segment in segments_by_path.get(path.removeprefix("present/"), []):
                            batch_columns[path][segment.rows] = True
                    elif path in segments_by_path or path not in batch_columns:
                        batch_columns[path] = _build_column(
                            segments_by_path.get(path, []), field, row_count, batch_columns.get(path)
                        )
        return batch


def get_value_kind(keys: KeyPath, segment: ColumnSegment) -> str:
    """Return the type class of `segment.values`, or "" if `keys` is not under `CUSTOM_DATA` or `EPISODE_METADATA`.

    Only these two groups may have values of several type classes under one name.
    """
    if keys[0] not in (CUSTOM_DATA, EPISODE_METADATA):
        return ""
    field = value_conversion.infer_field(segment.values)
    # Integers over 64 bits are decoded as text.
    return get_type_class(field.replace(dtype="int64") if segment.form == PYTHON_INT else field)


def _build_column(segments: list[ColumnSegment], field: Field, row_count: int, default_column: Array | None) -> Array:
    """Combine `segments` into a column of `field`. Rows without a value get `default_column`'s value, or zeros."""
    cast_segments = [(segment.rows, _cast_to_field(segment.values, field)) for segment in segments]
    if default_column is not None and field.is_dense and not field.shape:
        column = (
            default_column.astype(field.dtype)
            if default_column.dtype != object
            else columns.create_zeros(field, row_count)
        )
    elif len(cast_segments) == 1:
        presence_mask = np.zeros(row_count, bool)
        presence_mask[cast_segments[0][0]] = True
        return columns.scatter_rows(cast_segments[0][1], presence_mask, field)
    else:
        column = columns.create_zeros(field, row_count)
    for rows, segment_values in cast_segments:
        column[rows] = segment_values
    return column


def _cast_to_field(array: Array, field: Field) -> Array:
    # `field` is text because some of its integers need more than 64 bits.
    if field.dtype == TEXT and array.dtype != object:
        array = array.astype(str).astype(object)
    return value_conversion.cast_column(array, field)


def read_step_types(records: ByteSpans) -> Array:
    return _decode_step_types(_split_records(records)["type"])


def _split_records(records: ByteSpans) -> dict[str, ByteSpans]:
    """Split `records` into the messages of the step type, reward, discount, observation, action and custom data."""
    with add_error_context("not a valid Envlogger step"):
        timestep, action, custom_data = data_messages.split_tuples(records, 3)
        components = dict(
            zip(("type", "reward", "discount", "observation"), data_messages.split_tuples(timestep, 4), strict=True)
        )
    return components | {"action": action, CUSTOM_DATA: custom_data}


def _decode_step_types(messages: ByteSpans) -> Array:
    step_types = np.full(len(messages), -1, np.int8)
    for segment in datum_codec.decode_datums(messages.find_field(data_messages.DATUM)):
        if segment.values.dtype.kind in "iu" and segment.values.ndim == 1:
            step_types[segment.rows] = np.where(
                (segment.values >= FIRST) & (segment.values <= LAST), segment.values, -1
            )
    if (invalid_rows := np.flatnonzero(step_types < 0)).size:
        raise DataError(
            f"expected the step type FIRST (0), MID (1) or LAST (2); {len(invalid_rows)} of {len(messages)} "
            f"records read have another value. {INVALID_LOG_REMEDY}"
        )
    return step_types


def align_records(records: ByteSpans, lengths: Array, metadata: ByteSpans) -> AlignedEpisodes:
    """Align `records`, which are complete episodes with `lengths` records each, to RLDS steps.

    `metadata.rows` has the indices of the episodes that have episode metadata.
    """
    components = _split_records(records)
    step_types = _decode_step_types(components.pop("type"))
    last_rows = np.cumsum(lengths) - 1
    first_rows = last_rows - lengths + 1
    if (np.delete(step_types, first_rows) == FIRST).any() or (np.delete(step_types, last_rows) == LAST).any():
        raise DataError(
            f"one entry of the episode index contains several episodes. Omit {format_options({'scan': False})} to "
            "split them by step type."
        )
    episode_indices = np.full(len(records), -1)  # The episode index at each of `first_rows`, and -1 elsewhere.
    episode_indices[first_rows] = np.arange(len(lengths))

    step_columns, episode_columns = LeafColumns(), LeafColumns()
    episode_columns.add_messages((EPISODE_METADATA,), metadata)
    for name, messages in components.items():
        if name in OUTCOME_GROUPS:
            episode_columns.add_messages((FIRST_STEP, name), messages[first_rows].reset_rows())
            non_first_messages = messages[episode_indices < 0]
            messages = dataclasses.replace(non_first_messages, rows=non_first_messages.rows - 1)
        step_columns.add_messages((name,), messages)
    irregular_episode_indices = np.flatnonzero(step_types[first_rows] != FIRST)
    episode_columns.add_segment(
        (FIRST_STEP, "type"),
        ColumnSegment(irregular_episode_indices, step_types[first_rows[irregular_episode_indices]], PYTHON_INT),
    )
    episode_indices[first_rows[metadata.rows[metadata.sizes > 0]]] = -1
    _move_episode_metadata(step_columns, episode_columns, episode_indices)

    headers = np.zeros(len(lengths), HEADER_DTYPE)
    headers["length"], headers["final"] = lengths, RECORDED
    for segment in episode_columns.segments.get(FILLER_MARKER_KEYS, []):
        if segment.values.dtype == object and segment.values.ndim == 1:
            headers["final"][segment.rows[segment.values == "filler"]] = FILLER
    has_last_step = step_types[last_rows] == LAST
    headers["terminated"] = (
        has_last_step & (lengths > 1) & _has_zero_discount(step_columns, len(records))[last_rows - 1]
    )
    headers["truncated"] = has_last_step & ~headers["terminated"]
    return AlignedEpisodes(
        headers,
        step_columns.segments,
        episode_columns.segments,
        step_columns.python_types | episode_columns.python_types,
    )


def _move_episode_metadata(steps: LeafColumns, episode: LeafColumns, episode_indices: Array) -> None:
    """Move episode metadata that a log stores in the first step's custom data from `steps` to `episode`.

    `episode_indices` has the episode's index for each such first record, and -1 for all other records.
    """
    for keys in [keys for keys in steps.segments if keys[:2] == (CUSTOM_DATA, EPISODE_METADATA)]:
        for segment in steps.segments.pop(keys):
            is_moved = episode_indices[segment.rows] >= 0
            episode.add_segment(
                keys[1:],
                dataclasses.replace(
                    segment, rows=episode_indices[segment.rows[is_moved]], values=segment.values[is_moved]
                ),
            )
            steps.add_segment(
                keys, dataclasses.replace(segment, rows=segment.rows[~is_moved], values=segment.values[~is_moved])
            )


def _has_zero_discount(steps: LeafColumns, row_count: int) -> Array:
    """Return a mask of the `row_count` rows of `steps` that have a discount whose components are all zero."""
    has_discount, is_nonzero = np.zeros((2, row_count), bool)
    for segment in (
        segment for keys, segments in steps.segments.items() if keys[0] == "discount" for segment in segments
    ):
        has_discount[segment.rows] = True
        is_nonzero[segment.rows] |= (segment.values != 0).reshape(len(segment.rows), -1).any(axis=1)
    return has_discount & ~is_nonzero
