"""Columnar decoding of many `Data` messages into one column per leaf path."""

import dataclasses
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from rlds_builders.converters.envlogger import data_messages, datum_codec
from rlds_builders.converters.envlogger.data_messages import DATUM, DICT, LIST, MEMBER, NONE
from rlds_builders.converters.envlogger.datum_codec import ARRAY, ColumnSegment
from rlds_builders.converters.envlogger.protobuf_spans import ByteSpans, group_by_label
from rlds_builders.episodes import columns
from rlds_builders.errors import DataError, add_error_context

KeyPath = tuple[str, ...]

MAX_PATHS = 10_000
_MAX_LIST_DIMENSIONS = 8


@dataclass
class PythonTypes:
    """The Python types of a log's values by path. A schema omits these types, and an export needs them.

    The attribute names are keys that `Provenance.layouts` stores.
    """

    # The pair (`ColumnSegment.form`, `ColumnSegment.is_nested_list`) of each leaf, by path.
    forms: dict[str, tuple[str, bool]] = dataclasses.field(default_factory=dict)
    sequences: dict[str, int] = dataclasses.field(default_factory=dict)  # LIST or TUPLE.
    keys: dict[str, Any] = dataclasses.field(default_factory=dict)  # The dict keys that are not strings.
    nones: dict[str, KeyPath] = dataclasses.field(default_factory=dict)  # The values that were None, not omitted.

    def __or__(self, other: "PythonTypes") -> "PythonTypes":
        return PythonTypes(
            **{name: dict(sorted((vars(other)[name] | entries).items())) for name, entries in vars(self).items()}
        )


class LeafColumns:
    """The decoded values at each path. A row without a value at a path is in none of that path's segments."""

    def __init__(self) -> None:
        self.segments: dict[KeyPath, list[ColumnSegment]] = {}
        self.python_types = PythonTypes()
        self._visited_keys: set[KeyPath] = set()

    def add_messages(self, keys: KeyPath, messages: ByteSpans) -> None:
        """Decode `messages`, which are located at `keys`, and all messages nested in them."""
        path = "/".join(keys)
        self._visited_keys.add(keys)
        if len(self._visited_keys) > MAX_PATHS:
            raise DataError(
                f"field {path}: expected at most {MAX_PATHS:,} fields, found at least "
                f"{len(self._visited_keys):,}. Log large collections as arrays."
            )
        children: list[tuple[str, ByteSpans]] = []
        with add_error_context(f"field {path}"):
            for kind, selection in group_by_label(messages.get_first_field_numbers()):
                data_messages.require_kind(kind, len(keys))
                children += self._decode_node(keys, kind, messages[selection].find_field(kind))
        for name, child in children:
            self.add_messages((*keys, name), child)

    def add_segment(self, keys: KeyPath, segment: ColumnSegment) -> None:
        if len(segment.rows):
            self.segments.setdefault(keys, []).append(segment)
            self.python_types.forms.setdefault("/".join(keys), (segment.form, segment.is_nested_list))

    def _decode_node(self, keys: KeyPath, kind: int, bodies: ByteSpans) -> list[tuple[str, ByteSpans]]:
        """Store the values in `bodies` at `keys` if `kind` is a leaf.

        Otherwise, return the members of `bodies` by name.
        """
        path = "/".join(keys)
        if kind == NONE:
            self.python_types.nones[path] = keys
            return []
        if kind == DICT:
            return self._split_dict_entries(path, bodies)
        segments = (
            list(datum_codec.decode_datums(bodies))
            if kind == DATUM
            else _decode_lists_as_arrays(bodies)
            if kind == LIST
            else None
        )
        if segments is not None:
            for segment in segments:
                self.add_segment(keys, segment)
            return []
        self.python_types.sequences[path] = kind
        members = bodies.find_repeated_field(MEMBER)
        member_indices = np.arange(len(members)) - members.rows.searchsorted(members.rows)
        return [(str(index), members[selection]) for index, selection in _group_labels_with_limit(member_indices)]

    def _split_dict_entries(self, path: str, dicts: ByteSpans) -> list[tuple[str, ByteSpans]]:
        """Return the values of `dicts` grouped by key, because the entry order may differ between records."""
        entries = []
        names, values = data_messages.find_string_key_entries(dicts)
        for first_index, selection in _group_labels_with_limit(names.label_duplicates()):
            entries.append(
                (datum_codec.decode_strings(names[first_index : first_index + 1], as_text=True)[0], values[selection])
            )
        keys, values = data_messages.find_other_key_entries(dicts)
        for first_index, selection in _group_labels_with_limit(keys.label_duplicates()):
            (key,) = data_messages.decode_trees(keys[first_index : first_index + 1])
            name = str(key)
            self.python_types.keys[f"{path}/{name}"] = key
            entries.append((name, values[selection]))
        rows_by_name: dict[str, Any] = {}
        for name, entry_values in entries:
            rows = rows_by_name[name] = (
                np.append(rows_by_name[name], entry_values.rows) if name in rows_by_name else entry_values.rows
            )
            if (np.diff(rows if rows is entry_values.rows else np.sort(rows)) == 0).any():
                raise DataError(
                    f"expected dict keys that are distinct as strings, found {name!r} twice. Rename one of the keys."
                )
        return entries


def _group_labels_with_limit(labels: Any) -> list[tuple[int, Any]]:
    """Return the groups of `group_by_label(labels)`. Raise `DataError` if there are more than `MAX_PATHS`."""
    groups = list(islice(group_by_label(labels), MAX_PATHS + 1))
    if len(groups) > MAX_PATHS:
        raise DataError(
            f"expected at most {MAX_PATHS:,} members, found {len(np.unique(labels)):,} members. Log large "
            "collections as arrays."
        )
    return groups


def _decode_lists_as_arrays(lists: ByteSpans, dimension_count: int = 1) -> list[ColumnSegment] | None:
    """Decode `lists` as arrays if they contain scalars, or equally long lists of scalars. Otherwise return None."""
    items = lists.reset_rows().find_repeated_field(MEMBER)
    item_kinds = items.get_first_field_numbers()
    if (item_kinds == DATUM).all():
        item_segments: list[ColumnSegment] | None = list(
            datum_codec.decode_datums(items.reset_rows().find_field(DATUM))
        )
    elif (item_kinds == LIST).all() and dimension_count < _MAX_LIST_DIMENSIONS:
        item_segments = _decode_lists_as_arrays(items.reset_rows().find_field(LIST), dimension_count + 1)
    else:
        return None
    if item_segments is None or sum(len(segment.rows) for segment in item_segments if segment.form != ARRAY) != len(
        items
    ):
        return None
    lengths, segments = np.bincount(items.rows, minlength=len(lists)), []
    for segment in item_segments:
        list_indices, first_item_indices, item_counts = np.unique(
            items.rows[segment.rows], return_index=True, return_counts=True
        )
        if (item_counts != lengths[list_indices]).any():
            return None
        for item_count, selection in group_by_label(item_counts):
            values = segment.values[columns.concatenate_ranges(first_item_indices[selection], item_counts[selection])]
            shaped_values = values.reshape(-1, item_count, *values.shape[1:])
            segments.append(
                ColumnSegment(lists.rows[list_indices[selection]], shaped_values, segment.form, is_nested_list=True)
            )
    return segments
