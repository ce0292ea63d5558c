"""Columnar encoding of RLDS steps as Envlogger's records."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from rlds_builders.converters.envlogger import data_messages, datum_codec, specs
from rlds_builders.converters.envlogger.alignment import (
    CUSTOM_DATA,
    EPISODE_METADATA,
    FILLER_MARKER_KEYS,
    FIRST,
    FIRST_STEP,
    LAST,
    MID,
)
from rlds_builders.converters.envlogger.column_decoder import KeyPath, PythonTypes
from rlds_builders.converters.envlogger.data_messages import DATUM, LIST, TUPLE
from rlds_builders.converters.envlogger.datum_codec import ARRAY, PYTHON_INT, SCALAR
from rlds_builders.converters.envlogger.protobuf_spans import ByteSpans
from rlds_builders.episodes import columns, images
from rlds_builders.episodes.batch import BATCH_BYTES, EpisodeBatch
from rlds_builders.episodes.headers import (
    ABSENT,
    CORE_GROUPS,
    EPISODE_FIELDS,
    FLAG_FIELDS,
    OUTCOME_GROUPS,
    RECORDED,
    compute_action_mask,
    has_ending_fields,
)
from rlds_builders.episodes.schema import TEXT, Array, Field, Schema, get_mask_path

_FINAL_OBSERVATION_MARKERS = columns.to_object_array(["filler", "recorded"])


class EncodedLogBatch(NamedTuple):
    full_records: Iterable[ByteSpans]  # The records to write.
    records: ByteSpans  # `full_records` without the camera fields.
    lengths: Array  # The record count of each episode.
    metadata: ByteSpans  # One message per episode.


@dataclass(frozen=True)
class EnvloggerEncoder:
    """An encoder of batches of `schema` as Envlogger's step records and episode metadata."""

    schema: Schema
    cameras: dict[str, Field]  # The fields that batches contain as lazy frames, and that are written as pixels.
    steps: dict[str, KeyPath]  # The keys in the log, by field path.
    episode: dict[str, KeyPath]
    python_types: PythonTypes
    marks_fillers: bool

    @staticmethod
    def from_schema(
        schema: Schema, cameras: dict[str, Field], python_types: PythonTypes, has_fillers: bool
    ) -> "EnvloggerEncoder":
        step_locations = _assign_locations(schema.steps, FLAG_FIELDS, CORE_GROUPS, CUSTOM_DATA)
        header_fields = EPISODE_FIELDS if has_ending_fields(schema) else {}
        episode_locations = _assign_locations(
            schema.episode, header_fields, (FIRST_STEP,) if header_fields else (), EPISODE_METADATA
        )
        sequence_kinds = dict.fromkeys(schema.tuples, TUPLE)
        sequence_kinds |= {f"{CUSTOM_DATA}/{path}": TUPLE for path in schema.tuples}
        is_marker_key_unused = not any(
            keys[:2] in (FILLER_MARKER_KEYS, FILLER_MARKER_KEYS[:1]) for keys in episode_locations.values()
        )
        python_types |= PythonTypes(sequences=sequence_kinds)
        return EnvloggerEncoder(
            schema, cameras, step_locations, episode_locations, python_types, has_fillers and is_marker_key_unused
        )

    @property
    def field_locations(self) -> dict[str, dict[str, str]]:
        levels = {"steps": self.steps, "episode": self.episode}
        return {
            level: {path: "/".join(keys) for path, keys in keys_by_path.items()}
            for level, keys_by_path in levels.items()
        }

    def encode_batch(self, batch: EpisodeBatch, headers: Array) -> EncodedLogBatch:
        episode_leaves, step_leaves = (
            self._encode_episode_leaves(batch, headers),
            self._encode_step_leaves(batch, headers),
        )
        first_record_fields = self._encode_first_outcomes(headers, episode_leaves)
        records = self._assemble_records(step_leaves, first_record_fields, _compute_step_types(headers))
        full_records = (
            self._iter_records_with_cameras(batch, headers, step_leaves, first_record_fields)
            if self.cameras
            else [records]
        )
        return EncodedLogBatch(
            full_records,
            records,
            _count_records(headers),
            self._encode_group((EPISODE_METADATA,), episode_leaves, len(batch)),
        )

    def _iter_records_with_cameras(
        self,
        batch: EpisodeBatch,
        headers: Array,
        leaves: Mapping[KeyPath, ByteSpans],
        first_record_fields: Mapping[str, ByteSpans],
    ) -> Iterator[ByteSpans]:
        """Yield the full records of `batch` in groups of `records_per_group`, to limit the decoded frames in memory."""
        step_types, is_step = _compute_step_types(headers), _mask_step_records(headers)
        frame_iterators = {path: images.iter_pixels(batch.steps[path], field) for path, field in self.cameras.items()}
        masks = {path: mask for path in frame_iterators if (mask := self.get_presence_mask(batch, path)) is not None}
        record_masks = {path: columns.scatter_rows(mask, is_step, Field("bool")) for path, mask in masks.items()}
        records_per_group = max(1, BATCH_BYTES // sum(self.schema.steps[path].row_bytes for path in frame_iterators))
        for start_record in range(0, len(step_types), records_per_group):
            row_slice = slice(start_record, start_record + records_per_group)
            group_leaves = {keys: messages[row_slice] for keys, messages in leaves.items()}
            frame_count = int(is_step[row_slice].sum())
            for path, frame_iterator in frame_iterators.items():
                keys, field = self.steps[path], self.schema.steps[path]
                pixels = columns.scatter_rows(
                    images.stack_images(islice(frame_iterator, frame_count), frame_count, field),
                    is_step[row_slice],
                    field,
                )
                messages = self._encode_column(keys, pixels, field)
                group_leaves[keys] = (
                    messages.apply_mask(record_masks[path][row_slice]) if path in record_masks else messages
                )
            yield self._assemble_records(
                group_leaves,
                {name: messages[row_slice] for name, messages in first_record_fields.items()},
                step_types[row_slice],
            )

    def get_presence_mask(self, batch: EpisodeBatch, path: str) -> Array | None:
        """Return the mask of the steps of `batch` at which the log stores `path`, or None for every step."""
        return _get_implicit_mask(batch.steps, path, self.steps)

    def _encode_first_outcomes(self, headers: Array, episode: Mapping[KeyPath, ByteSpans]) -> dict[str, ByteSpans]:
        """Encode the action, reward and discount of each episode's first record from the leaves in `episode`.

        The messages of the other records are empty.
        """
        is_first = _mask_first_records(headers)
        return {
            name: self._encode_group((FIRST_STEP, name), episode, len(headers)).scatter_to_mask(is_first)
            for name in OUTCOME_GROUPS
        }

    def _assemble_records(
        self, leaves: Mapping[KeyPath, ByteSpans], first_record_fields: Mapping[str, ByteSpans], step_types: Array
    ) -> ByteSpans:
        row_count = len(step_types)
        components = {name: self._encode_group((name,), leaves, row_count) for name in (*CORE_GROUPS, CUSTOM_DATA)}
        for name, first_messages in first_record_fields.items():
            components[name] = ByteSpans.concatenate_spans_by_row(
                [first_messages, components[name].apply_mask(step_types != FIRST)]
            )
        components["type"] = datum_codec.encode_datums(
            step_types, np.zeros((row_count, 0), np.int64), "int8", PYTHON_INT
        ).as_field(DATUM)
        timestep = data_messages.encode_sequence(
            [components[name] for name in ("type", "reward", "discount", "observation")], TUPLE
        )
        return data_messages.encode_sequence([timestep, components["action"], components[CUSTOM_DATA]], TUPLE)

    def _encode_step_leaves(self, batch: EpisodeBatch, headers: Array) -> dict[KeyPath, ByteSpans]:
        """Encode each step field of `batch` as one message per record. The messages of camera fields are empty."""
        has_action = compute_action_mask(headers)
        is_first = _mask_first_records(headers)
        is_step = _mask_step_records(headers)
        leaves = {}
        for path, keys in self.steps.items():
            field, column, mask = self.schema.steps[path], batch.steps[path], self.get_presence_mask(batch, path)
            if path in self.cameras:
                messages = ByteSpans.from_repeated_value(b"", len(is_step))
            elif keys[0] in OUTCOME_GROUPS:
                messages = self._encode_column(keys, columns.select_rows(column, has_action), field).scatter_to_mask(
                    ~is_first
                )
            else:
                messages = self._encode_column(keys, columns.scatter_rows(column, is_step, field), field)
            if mask is not None:
                is_present, record_mask = (
                    (mask[has_action], ~is_first) if keys[0] in OUTCOME_GROUPS else (mask, is_step)
                )
                messages = messages.apply_mask(columns.scatter_rows(is_present, record_mask, Field("bool")))
            leaves[keys] = messages
        return leaves

    def _encode_episode_leaves(self, batch: EpisodeBatch, headers: Array) -> dict[KeyPath, ByteSpans]:
        leaves = {}
        for path, keys in self.episode.items():
            messages = self._encode_column(keys, batch.episode[path], self.schema.episode[path])
            mask = _get_implicit_mask(batch.episode, path, self.episode)
            leaves[keys] = messages if mask is None else messages.apply_mask(mask)
        if self.marks_fillers:
            markers = _FINAL_OBSERVATION_MARKERS[(headers["final"] == RECORDED).astype(int)]
            leaves[FILLER_MARKER_KEYS] = self._encode_column(FILLER_MARKER_KEYS, markers, Field(TEXT))
        return leaves

    def _encode_column(self, keys: KeyPath, column: Array, field: Field) -> ByteSpans:
        """Encode each row of `column` as a `Data` message, with the type that `python_types` specifies for `keys`."""
        form, is_nested_list = self.python_types.forms.get("/".join(keys), (SCALAR, False))
        if field.is_ragged:
            shapes = np.array([row.shape for row in column], np.int64).reshape(len(column), len(field.shape))
            flat_values = np.concatenate([np.zeros(0, field.row_dtype), *(row.ravel() for row in column)])
        else:
            shapes = np.broadcast_to(np.array(field.shape, np.int64), (len(column), len(field.shape)))
            flat_values = column.ravel()
        # Other values may have promoted `field.dtype` to a dtype that cannot be encoded as `PYTHON_INT`.
        if form == PYTHON_INT and field.dtype not in ("int8", "int64", "uint64", TEXT):
            form = SCALAR
        if not is_nested_list:
            messages = datum_codec.encode_datums(
                flat_values, shapes, field.dtype, ARRAY if field.shape else form
            ).as_field(DATUM)
        else:
            messages = datum_codec.encode_datums(
                flat_values, np.zeros((len(flat_values), 0), np.int64), field.dtype, form
            ).as_field(DATUM)
            for axis in reversed(range(len(field.shape))):
                messages = data_messages.encode_lists(
                    messages, np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
                )
        return messages.apply_mask(shapes.prod(axis=1) > 0)

    def _encode_group(self, keys: KeyPath, leaves: Mapping[KeyPath, ByteSpans], row_count: int) -> ByteSpans:
        """Encode the group at `keys` from the `leaves` below it. A row in which no leaf has a value encodes None."""
        if keys in leaves:
            return leaves[keys]
        leaves_by_member = _group_by_member(keys, leaves)
        if not leaves_by_member:
            return ByteSpans.from_repeated_value(b"", row_count)
        none_names = [none_keys[-1] for none_keys in self.python_types.nones.values() if none_keys[:-1] == keys]
        leaves_by_member |= {name: {} for name in none_names if name not in leaves_by_member}
        members = {
            name: self._encode_group((*keys, name), member_leaves, row_count)
            for name, member_leaves in leaves_by_member.items()
        }
        presence_mask = np.logical_or.reduce([messages.sizes > 0 for messages in members.values()])
        container = self._restore_container(keys, members)
        if isinstance(container, dict):
            optional_keys = [key for key in container if str(key) not in none_names]
            return data_messages.encode_dict(list(container.items()), optional_keys).apply_mask(presence_mask)
        if isinstance(container, list) and not none_names:
            return data_messages.encode_uneven_lists(container).apply_mask(presence_mask)
        return data_messages.encode_sequence(container, LIST if isinstance(container, list) else TUPLE).apply_mask(
            presence_mask
        )

    def _restore_container(self, keys: KeyPath, members: dict[str, Any]) -> Any:
        """Return `members` as the dict, list or tuple that the original log had at `keys`."""
        path, index_names = "/".join(keys), [str(index) for index in range(len(members))]
        if path in self.python_types.sequences and members.keys() == set(index_names):
            return (tuple if self.python_types.sequences[path] == TUPLE else list)(
                members[index] for index in index_names
            )
        return {self.python_types.keys.get(f"{path}/{name}", name): member for name, member in members.items()}

    def build_specs(self) -> dict[str, Any] | None:
        """Return the dm_env specs of `CORE_GROUPS`, or None if one is empty: Envlogger requires all or none."""
        leaves = {keys: specs.create_spec(keys[-1], self.schema.steps[path]) for path, keys in self.steps.items()}
        for name in ("reward", "discount"):
            if not any(keys[0] == name for keys in leaves):
                leaves[name,] = specs.create_spec(name, Field("float64"))

        def build_nested_specs(keys: KeyPath, group_leaves: Mapping[KeyPath, Any]) -> Any:
            members = {
                name: build_nested_specs((*keys, name), member_leaves)
                for name, member_leaves in _group_by_member(keys, group_leaves).items()
            }
            return group_leaves.get(keys) or self._restore_container(keys, members)

        specs_by_group = {f"{group}_spec": build_nested_specs((group,), leaves) for group in CORE_GROUPS}
        return specs_by_group if all(specs_by_group.values()) else None


def _count_records(headers: Array) -> Array:
    """Return the record count of each episode in `headers`. A missing final observation adds a record of zeros."""
    return headers["length"] + (headers["final"] == ABSENT)


def _mask_first_records(headers: Array) -> Array:
    record_counts = _count_records(headers)
    is_first = np.zeros(record_counts.sum(), bool)
    is_first[columns.compute_starts(record_counts)] = True
    return is_first


def _mask_step_records(headers: Array) -> Array:
    """Return a mask of the records of the episodes in `headers` whose observation belongs to an RLDS step."""
    record_counts = _count_records(headers)
    is_step = np.ones(record_counts.sum(), bool)
    is_step[np.cumsum(record_counts) - 1] = headers["final"] != ABSENT
    return is_step


def _compute_step_types(headers: Array) -> Array:
    record_counts = _count_records(headers)
    step_types = np.full(record_counts.sum(), MID, np.int8)
    step_types[(np.cumsum(record_counts) - 1)[headers["terminated"] | headers["truncated"]]] = LAST
    step_types[_mask_first_records(headers)] = FIRST
    return step_types


def _group_by_member(group: KeyPath, leaves: Mapping[KeyPath, Any]) -> dict[str, dict[KeyPath, Any]]:
    """Return the `leaves` below `group`, grouped by the name of the direct member of `group` that contains each."""
    leaves_by_member: dict[str, dict[KeyPath, Any]] = {}
    for keys, leaf in leaves.items():
        if keys[: len(group)] == group and keys != group:
            leaves_by_member.setdefault(keys[len(group)], {})[keys] = leaf
    return leaves_by_member


def _assign_locations(
    fields: Mapping[str, Field], derived_fields: Mapping[str, Field], native_groups: KeyPath, default_group: str
) -> dict[str, KeyPath]:
    """Return the keys in the log for each of `fields`, except `derived_fields` and presence masks.

    Fields in `native_groups` keep their paths, and all other fields move into `default_group`. Masks need no location,
    because a log omits absent values.
    """
    flag_paths = {path for path, field in fields.items() if (field.dtype, field.shape) == ("bool", ())}
    mask_paths = flag_paths & {get_mask_path(path) for path in fields}
    locations = {
        path: field.keys or tuple(path.split("/"))
        for path, field in fields.items()
        if path not in derived_fields and path not in mask_paths
    }
    other_groups = {keys[0] for keys in locations.values()} - {*native_groups, default_group}
    has_collision = any(
        keys[0] == default_group and (len(keys) == 1 or keys[1] in other_groups) for keys in locations.values()
    )
    unchanged_groups = native_groups if other_groups and has_collision else (*native_groups, default_group)
    return {path: keys if keys[0] in unchanged_groups else (default_group, *keys) for path, keys in locations.items()}


def _get_implicit_mask(
    columns_by_path: Mapping[str, Array], path: str, locations: Mapping[str, KeyPath]
) -> Array | None:
    return None if get_mask_path(path) in locations else columns_by_path.get(get_mask_path(path))
