"""A columnar parser for `tf.train.Example` records, which reads one key of many records as an array."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from rlds_builders.episodes.columns import to_object_array
from rlds_builders.episodes.schema import Array
from rlds_builders.errors import DataError
from rlds_builders.rlds.encoder import encode_feature_header, encode_field_prefix
from rlds_builders.rlds.features import BYTES_LIST, FLOAT_LIST, INT64_LIST
from rlds_builders.storage import varints
from rlds_builders.storage.text_encoding import decode_text_lossy

_KIND_NAMES = {BYTES_LIST: "bytes", FLOAT_LIST: "floats", INT64_LIST: "integers"}


class ExampleParser:
    """Parses `records`. Each read method returns the concatenated values of a key, and the value count per record."""

    def __init__(self, records: Iterable[Any], optional_keys: Collection[str] = ()) -> None:
        """Parse the keys of `records`.

        A key in `optional_keys` may be missing from a record. That record then has 0 values for the key.
        """
        self._optional_keys = optional_keys
        merged_example = _get_message_class("Example")()
        merged_example.features.entries.SetInParent()
        merged_keys, self._features = merged_example.features.entries.first, merged_example.features.entries.second
        self._record_bounds = [0]
        with _translate_decode_errors():
            for record in records:
                merged_example.MergeFromString(record)
                self._record_bounds.append(len(merged_keys))
        keys = self._keys = merged_keys[:]
        if len(self._features) != len(keys):
            raise DataError(
                f"expected a tf.train.Example, found a key without a value ({len(keys)} keys and "
                f"{len(self._features)} values). Write the file again with a valid tf.train.Example in each record."
            )
        # Fast path: every record has the same keys in the same order.
        keys_per_record = self._record_bounds[1] if len(self) else 0
        self._indices_by_key: dict[bytes, Any] = {}
        if keys == keys[:keys_per_record] * len(self) and len(set(keys[:keys_per_record])) == keys_per_record:
            self._indices_by_key = {
                key: slice(entry_index, None, keys_per_record) for entry_index, key in enumerate(keys[:keys_per_record])
            }
        else:
            for start, stop in pairwise(self._record_bounds):
                for key, entry_index in dict(zip(keys[start:stop], range(start, stop), strict=True)).items():
                    self._indices_by_key.setdefault(key, []).append(entry_index)

    def __len__(self) -> int:
        return len(self._record_bounds) - 1

    def list_keys(self) -> set[str]:
        """Return the keys that occur in any record."""
        return {decode_text_lossy(key) for key in self._indices_by_key}

    def get_list_kinds(self, record_index: int = 0) -> dict[str, int | None]:
        """Return the list type of each key in the record at `record_index`, or None for an empty feature."""
        entry_indices = range(*self._record_bounds[record_index : record_index + 2])
        tags = {
            decode_text_lossy(self._keys[entry_index]): self._features[entry_index][:1] for entry_index in entry_indices
        }
        return {key: tag[0] >> 3 if tag else None for key, tag in tags.items()}

    def read_floats(self, key: str) -> tuple[Array, Array]:
        list_bytes, sizes = self._read_payloads(key, FLOAT_LIST)
        if (sizes % 4).any():
            raise DataError(
                f"expected a list of floats, found {sizes[sizes % 4 != 0][0]} bytes, which is not a multiple "
                f"of the 4 bytes of a float32. Write the file again with a valid float list for the key {key}."
            )
        return list_bytes.view("<f4"), sizes // 4

    def read_integers(self, key: str) -> tuple[Array, Array]:
        """Return the integers of `key` and their count per record. The dtype may be narrower than int64."""
        list_bytes, sizes = self._read_payloads(key, INT64_LIST)
        values, end_offsets = varints.decode_array(list_bytes)
        if end_offsets is None:
            return values, sizes
        return values, np.diff(np.searchsorted(end_offsets, np.cumsum(sizes), side="right"), prepend=0)

    def read_strings(self, key: str) -> tuple[Array, Array]:
        merged_feature, bounds = _get_message_class("Feature")(), [0]
        merged_feature.bytes.SetInParent()
        items = merged_feature.bytes.first
        with _translate_decode_errors():
            for feature in self._get_features(key):
                merged_feature.MergeFromString(feature)
                bounds.append(len(items))
        _require_kind(merged_feature, BYTES_LIST)
        return to_object_array(items[:]), np.diff(bounds)

    def read_fixed_size_strings(self, key: str, width: int) -> tuple[Array, Array]:
        """Return the `width`-byte strings of `key` as the rows of a uint8 array, and their count per record.

        This avoids creating a Python object for each string.
        """
        header = encode_field_prefix(1, width)
        list_bytes, sizes = self._read_payloads(key, BYTES_LIST)
        string_counts, remainders = np.divmod(sizes, len(header) + width)
        if not remainders.any():
            table = list_bytes.view([("header", f"S{len(header)}"), ("row", f"V{width}")])
            if (table["header"] == header).all():
                rows = table["row"].copy().view(np.uint8) if width else list_bytes[:0]
                return rows.reshape(len(table), width), string_counts
        actual_size = next((len(value) for value in self.read_strings(key)[0] if len(value) != width), None)
        actual_description = "a non-canonical encoding" if actual_size is None else f"a value of {actual_size} bytes"
        raise DataError(
            f"expected values of {width} bytes each, found {actual_description}. Check the declared dtype and "
            f"shape of the key {key}."
        )

    def _get_features(self, key: str) -> list[bytes]:
        entry_indices = self._indices_by_key.get(key.encode(), [])
        features = (
            self._features[entry_indices]
            if isinstance(entry_indices, slice)
            else [self._features[entry_index] for entry_index in entry_indices]
        )
        if len(features) == len(self):
            return features
        if key not in self._optional_keys:
            raise DataError(
                f"the key {key} is missing from {len(self) - len(features)} of {len(self)} records; expected it in "
                "every record. Exclude the field, or write the file again with that key."
            )
        features_by_record = dict(
            zip(np.searchsorted(self._record_bounds, entry_indices, side="right") - 1, features, strict=True)
        )
        return [features_by_record.get(record_index, b"") for record_index in range(len(self))]

    def _read_payloads(self, key: str, kind: int) -> tuple[Array, Array]:
        """Return the concatenated list content of `key` in all records, and its byte count per record."""
        features = self._get_features(key)
        sizes = np.fromiter(map(len, features), np.int64, len(features))
        unique_sizes, size_indices = np.unique(sizes, return_inverse=True)
        headers = [_get_canonical_header(kind, size) for size in unique_sizes.tolist()]
        list_bytes = bytearray().join(
            map(bytes.removeprefix, features, to_object_array(headers)[size_indices].tolist())
        )
        sizes -= np.array(list(map(len, headers)), np.int64)[size_indices]
        if len(list_bytes) != sizes.sum():  # A feature does not start with the canonical header.
            payloads = [_extract_payload(feature, kind) for feature in features]
            list_bytes, sizes = bytearray().join(payloads), np.fromiter(map(len, payloads), np.int64)
        return np.frombuffer(list_bytes, np.uint8), sizes


@lru_cache(maxsize=1 << 14)
def _get_canonical_header(kind: int, size: int) -> bytes:
    """Return protobuf's canonical header for a `kind` feature of `size` bytes, or an invalid prefix if none exists."""
    for header_size in range(2, min(size, 12) + 1):
        if len(header := encode_feature_header(kind, size - header_size)) == header_size:
            return header
    return b"\xff"


def _extract_payload(feature: bytes, kind: int) -> bytes:
    """Return the list content of `feature`, which is re-serialized first if it is empty, unpacked or fragmented."""
    if not feature.startswith(_get_canonical_header(kind, len(feature))):
        with _translate_decode_errors():
            parsed_feature = _get_message_class("Feature").FromString(feature)
        _require_kind(parsed_feature, kind)
        parsed_feature.DiscardUnknownFields()
        feature = parsed_feature.SerializeToString()
    return feature[len(_get_canonical_header(kind, len(feature))) :]


def _require_kind(feature: Any, kind: int) -> None:
    for other_kind, name in _KIND_NAMES.items():
        if other_kind != kind and feature.HasField(name):
            raise DataError(
                f"expected a list of {_KIND_NAMES[kind]}, found {name}. The list type must match the field's dtype "
                "in every record."
            )


@contextmanager
def _translate_decode_errors() -> Iterator[None]:
    try:
        yield
    except message.DecodeError:
        raise DataError(
            "the record is not a valid tf.train.Example: protobuf cannot parse it. Check the dataset's format, or "
            "write the file again."
        ) from None


@cache
def _get_message_class(name: str) -> Any:
    return message_factory.GetMessageClass(_build_descriptor_pool().FindMessageTypeByName(name))


@cache
def _build_descriptor_pool() -> descriptor_pool.DescriptorPool:
    """Declare a shallow Example message, in which each feature is parsed only as bytes.

    The feature map is declared as a single entry, not a repeated one. Protobuf then merges all entries, also across
    records, which produces one list of keys and one list of features in native code.
    """
    proto = descriptor_pb2.FieldDescriptorProto
    fields_by_message: dict[str, dict[str, Any]] = {
        "Strings": {"first": proto.TYPE_BYTES, "second": proto.TYPE_BYTES},
        "Floats": {"values": proto.TYPE_FLOAT},
        "Integers": {"values": proto.TYPE_INT64},
        "Feature": {"bytes": "Strings", "floats": "Floats", "integers": "Integers"},
        "Features": {"entries": "Strings"},
        "Example": {"features": "Features"},
    }
    file_proto = descriptor_pb2.FileDescriptorProto(name="shallow_example.proto", syntax="proto3")
    for name, fields in fields_by_message.items():
        field_protos = file_proto.message_type.add(name=name).field
        for field_number, (field_name, field_type) in enumerate(fields.items(), 1):
            if isinstance(field_type, str):
                field_protos.add(name=field_name, number=field_number, type=proto.TYPE_MESSAGE, type_name=field_type)
            else:
                field_protos.add(name=field_name, number=field_number, type=field_type, label=proto.LABEL_REPEATED)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file_proto)
    return pool
