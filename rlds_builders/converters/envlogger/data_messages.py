"""Envlogger's `Data` message: None, a datum, or a list, tuple or dict of `Data` messages.

This module converts `Data` to and from plain Python values, for metadata. `LeafColumns` decodes steps by column.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlds_builders.converters.envlogger import datum_codec
from rlds_builders.converters.envlogger.datum_codec import ARRAY, PYTHON_INT, SCALAR, ColumnSegment
from rlds_builders.converters.envlogger.protobuf_spans import INVALID_LOG_REMEDY, ByteSpans, group_by_label
from rlds_builders.episodes import columns
from rlds_builders.episodes.schema import BYTES, NUMERIC_DTYPES, TEXT, Array
from rlds_builders.errors import DataError

NONE, DATUM, LIST, TUPLE, DICT = range(5)
MEMBER = 1  # The protobuf field number of the members of a list or tuple.
MAX_DEPTH = 48

_ENTRY, _PAIRS = 1, 2  # The protobuf field numbers of a dict's entries with string keys, and with other keys.
_KEY, _VALUE = 1, 2


def require_kind(kind: int, depth: int) -> None:
    """Raise `DataError` if `kind` is not a field number of `Data`, or if `depth` exceeds `MAX_DEPTH`."""
    if kind > DICT:
        raise DataError(
            f"expected a value, list, tuple or dict (protobuf field {DATUM} to {DICT}), found field {kind}. "
            f"{INVALID_LOG_REMEDY}"
        )
    if depth > MAX_DEPTH:
        raise DataError(
            f"expected at most {MAX_DEPTH} levels of nesting, found at least {depth} levels. Log a flatter structure."
        )


def split_tuples(tuples: ByteSpans, member_count: int) -> list[ByteSpans]:
    """Return one `ByteSpans` per member of `tuples`, each of which must be a tuple of `member_count` members."""
    member_spans = tuples.find_field(TUPLE).find_repeated_field(MEMBER, member_count)
    if not all(np.array_equal(member_spans.rows[index::member_count], tuples.rows) for index in (0, member_count - 1)):
        raise DataError(
            f"expected a tuple of {member_count} members in each message, found {len(member_spans)} members in "
            f"{len(tuples)} messages. {INVALID_LOG_REMEDY}"
        )
    return [member_spans[index::member_count] for index in range(member_count)]


def find_string_key_entries(dicts: ByteSpans) -> tuple[ByteSpans, ByteSpans]:
    """Return the keys, as raw UTF-8, and the values of the entries of `dicts` that have string keys."""
    entries = dicts.find_repeated_field(_ENTRY)
    return entries.find_field(_KEY), entries.find_field(_VALUE)


def find_other_key_entries(dicts: ByteSpans) -> tuple[ByteSpans, ByteSpans]:
    """Return the keys, as `Data` messages, and the values of the entries of `dicts` that have non-string keys."""
    keys, values = split_tuples(dicts.find_repeated_field(_PAIRS).find_repeated_field(MEMBER), 2)
    return keys, values


def decode_trees(messages: ByteSpans, depth: int = 0) -> list[Any]:
    """Decode `messages` as Envlogger's reader does, but with float64 scalars as floats and with sorted dict keys."""
    trees: list[Any] = [None] * len(messages)
    for kind, selection in group_by_label(messages.get_first_field_numbers()):
        require_kind(kind, depth)
        bodies = messages.reset_rows()[selection].find_field(kind)
        if kind == DATUM:
            for segment in datum_codec.decode_datums(bodies):
                for row, value in zip(segment.rows.tolist(), _to_python_values(segment), strict=True):
                    trees[row] = value
        elif kind != NONE:
            items_by_row: dict[int, list[Any]] = {row: [] for row in bodies.rows.tolist()}
            for row, item in _decode_items(bodies, kind, depth + 1):
                items_by_row[row].append(item)
            for row, items in items_by_row.items():
                trees[row] = _to_sorted_dict(items) if kind == DICT else tuple(items) if kind == TUPLE else items
    return trees


def _decode_items(bodies: ByteSpans, kind: int, depth: int) -> list[tuple[int, Any]]:
    if kind != DICT:
        member_spans = bodies.find_repeated_field(MEMBER)
        return list(zip(member_spans.rows.tolist(), decode_trees(member_spans, depth), strict=True))
    (names, name_values), (keys, key_values) = find_string_key_entries(bodies), find_other_key_entries(bodies)
    all_keys = [*datum_codec.decode_strings(names, as_text=True), *decode_trees(keys, depth)]
    pairs = zip(all_keys, decode_trees(name_values, depth) + decode_trees(key_values, depth), strict=True)
    return list(zip(names.rows.tolist() + keys.rows.tolist(), pairs, strict=True))


def _to_sorted_dict(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    try:
        return dict(sorted(pairs, key=lambda pair: str(pair[0])))
    except TypeError as error:
        raise DataError(
            f"expected a hashable dict key, found an array, list or dict ({error}). {INVALID_LOG_REMEDY}"
        ) from None


def _to_python_values(segment: ColumnSegment) -> list[Any]:
    if segment.form == ARRAY:
        return [segment.values[row, ...] for row in range(len(segment.values))]
    if segment.form == PYTHON_INT:
        return [int(value) for value in segment.values.ravel()[:: segment.values[:1].size]]
    return segment.values.tolist() if segment.values.dtype in (np.float64, bool) else list(segment.values)


def encode_tree(tree: Any) -> ByteSpans:
    """Encode `tree` as one message. A value of a type that Envlogger does not support is encoded as None."""
    if isinstance(tree, dict) and tree:
        return encode_dict([(key, encode_tree(value)) for key, value in tree.items()])
    if isinstance(tree, list | tuple) and tree:
        kind = LIST if isinstance(tree, list) else TUPLE
        if len({type(member) for member in tree}) == 1 and isinstance(tree[0], int | float | str):
            return encode_lists(_encode_scalars(tree), np.array([len(tree)]), kind)
        return encode_sequence([encode_tree(member) for member in tree], kind)
    if isinstance(tree, np.ndarray) and (dtype := _infer_dtype(tree)):
        return datum_codec.encode_datums(tree.ravel(), np.array([tree.shape], np.int64), dtype, ARRAY).as_field(DATUM)
    if isinstance(tree, int | float | str | bytes | np.generic):
        return _encode_scalars([tree])
    return ByteSpans.from_repeated_value(b"", 1)


def _encode_scalars(values: Sequence[Any]) -> ByteSpans:
    form = PYTHON_INT if type(values[0]) is int else SCALAR
    flat_values = (
        columns.to_object_array(values)
        if form == PYTHON_INT or isinstance(values[0], str | bytes)
        else np.array(values)
    )
    dtype = "int64" if form == PYTHON_INT else _infer_dtype(flat_values)
    if dtype is None:
        return ByteSpans.from_repeated_value(b"", len(values))
    return datum_codec.encode_datums(flat_values, np.zeros((len(values), 0), np.int64), dtype, form).as_field(DATUM)


def _infer_dtype(array: Array) -> str | None:
    if array.dtype.name in NUMERIC_DTYPES:
        return array.dtype.name
    python_types = {TEXT: str, BYTES: bytes}
    return next(
        (
            dtype
            for dtype, python_type in python_types.items()
            if all(isinstance(value, python_type) for value in array.flat)
        ),
        None,
    )


def encode_sequence(member_spans: Sequence[ByteSpans], kind: int) -> ByteSpans:
    """Encode, per row, a list or tuple (`kind`) with one member from each of `member_spans`."""
    return ByteSpans.concatenate_spans_by_row([member.as_field(MEMBER) for member in member_spans]).as_field(kind)


def encode_uneven_lists(member_spans: Sequence[ByteSpans]) -> ByteSpans:
    """Encode one list per row from `member_spans`, omitting each list's trailing None members."""
    member_masks = np.logical_or.accumulate([member.sizes > 0 for member in reversed(member_spans)])[::-1]
    return ByteSpans.concatenate_spans_by_row(
        [member.as_field(MEMBER).apply_mask(mask) for member, mask in zip(member_spans, member_masks, strict=True)]
    ).as_field(LIST)


def encode_lists(items: ByteSpans, item_counts: Array, kind: int = LIST) -> ByteSpans:
    """Encode `items` as lists or tuples (`kind`), of which the i-th has `item_counts[i]` consecutive items."""
    return items.as_field(MEMBER).merge_adjacent_spans(item_counts).as_field(kind)


def encode_dict(entries: Sequence[tuple[Any, ByteSpans]], optional_keys: Sequence[Any] = ()) -> ByteSpans:
    """Encode one dict per row from `entries`. A key in `optional_keys` is omitted where its value is None."""
    encoded_entries = []
    for key, values in entries:
        if isinstance(key, str):
            key_spans = ByteSpans.from_bytes([key.encode()]).as_field(_KEY).repeat_span(len(values))
            encoded_entry = ByteSpans.concatenate_spans_by_row([key_spans, values.as_field(_VALUE)]).as_field(_ENTRY)
        else:
            encoded_pair = encode_sequence([encode_tree(key).repeat_span(len(values)), values], TUPLE)
            encoded_entry = encoded_pair.as_field(MEMBER).as_field(_PAIRS)
        encoded_entries.append(encoded_entry.apply_mask(values.sizes > 0) if key in optional_keys else encoded_entry)
    return ByteSpans.concatenate_spans_by_row(encoded_entries).as_field(DICT)
