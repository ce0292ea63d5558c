"""Reading and writing of an entire HDF5 group, for formats that have one group per episode.

Such groups contain many small arrays, for which h5py's `Group` and `Dataset` take several times as long as libhdf5
itself. This module uses h5py's low-level API instead.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5o, h5p, h5s, h5t

from rlds_builders.errors import DataError, reraise_storage_error
from rlds_builders.storage import hdf5
from rlds_builders.storage.hdf5 import KeyPredicate
from rlds_builders.storage.hdf5_heaps import reopen_with_heap_checks
from rlds_builders.storage.metadata_limit import compute_array_bytes, require_within_metadata_limit
from rlds_builders.storage.text_encoding import encode_text
from rlds_builders.storage.typed_json import UNSTORABLE_CHARACTER


@dataclass
class GroupContents:
    """The contents of a group, by relative path such as `obs/state`. The key of the group itself is ""."""

    # UTF-8 strings are `str`, and other strings are `bytes`.
    arrays: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    attributes: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)  # Only for members that have any.
    groups: list[str] = dataclasses.field(default_factory=list)  # For writing, only empty groups must be listed.
    # The keys that were skipped when reading. The key of an attribute is `key@name`.
    ignored_keys: list[str] = dataclasses.field(default_factory=list)
    pickled_keys: list[str] = dataclasses.field(default_factory=list)  # Skipped, because unpickling would execute code.


def list_member_names(group: h5py.Group) -> list[str]:
    """Return the names in `group`, in arbitrary order. Unlike `list(group)`, it takes linear time."""
    names: list[bytes] = []
    group.id.links.iterate(names.append, order=h5py.h5.ITER_NATIVE)
    return [hdf5.decode_name(name) for name in names]


def read_group(
    parent: h5py.Group, name: str, is_requested: KeyPredicate = lambda key: True, is_ignored: KeyPredicate | None = None
) -> GroupContents:
    """Read the members of `parent[name]`, except those for which `is_ignored` is true.

    A numeric array for which `is_requested` is false is replaced by a placeholder of the same shape and dtype.
    """
    contents = GroupContents()
    try:
        links, encoded_name = parent.id.links, _encode_name(name)
        if not links.exists(encoded_name):
            raise DataError(f"expected a group, found none named {name!r}. Restore the group, or copy the file again.")
        if name != "/" and links.get_info(encoded_name).type != h5l.TYPE_HARD:
            raise DataError("expected a group, found a soft or external link. Copy the data into this file.")
        _read_members(h5g.open(parent.id, encoded_name), "", contents, is_requested, is_ignored, set())
    except (OSError, KeyError, ValueError, RuntimeError, TypeError, OverflowError, MemoryError) as error:
        reraise_storage_error(error)
        raise DataError(
            "the group is corrupt, or needs a compression plugin that is not installed. Copy the file again, "
            f"or install the plugin. ({error})"
        ) from None
    return contents


def _read_members(
    group: Any,
    key: str,
    contents: GroupContents,
    is_requested: KeyPredicate,
    is_ignored: KeyPredicate | None,
    visited_addresses: set[int],
) -> None:
    _read_attributes(group, key, contents, is_ignored)
    links: list[tuple[bytes, int, int]] = []
    group.links.iterate(lambda name, info: links.append((name, info.type, info.u)), info=True)
    for name, link_type, address in links:
        member_key = f"{key}/{hdf5.decode_name(name)}" if key else hdf5.decode_name(name)
        if is_ignored and is_ignored(member_key):
            contents.ignored_keys.append(member_key)
            continue
        hdf5.require_utf8(member_key)
        member = h5o.open(group, name) if link_type in (h5l.TYPE_HARD, h5l.TYPE_SOFT) else None
        if member is None or (link_type == h5l.TYPE_SOFT and member.fileno != group.fileno):
            raise hdf5.create_external_data_error(member_key, "an external or dangling link")
        if isinstance(member, h5d.DatasetID):
            contents.arrays[member_key] = _read_dataset(member, member_key, is_requested(member_key))
            _read_attributes(member, member_key, contents, is_ignored)
        elif isinstance(member, h5g.GroupID):
            if link_type == h5l.TYPE_SOFT or address in visited_addresses or member_key.count("/") >= hdf5.MAX_DEPTH:
                raise DataError(f"{member_key}: {hdf5.CYCLE_MESSAGE}")
            visited_addresses.add(address)
            contents.groups.append(member_key)
            _read_members(member, member_key, contents, is_requested, is_ignored, visited_addresses)


def _read_dataset(dataset: Any, key: str, is_requested: bool) -> np.ndarray:
    dtype, memory_type = _decode_type(dataset.get_type().encode())
    shape = dataset.shape
    if shape is None:  # HDF5's null dataspace.
        return np.zeros(0, dtype)
    if not is_requested and not dtype.hasobject:
        return create_placeholder_array(shape, dtype)
    if dtype.hasobject:
        if not is_requested:
            require_within_metadata_limit({key: compute_array_bytes(shape, dtype)})
        dataset = reopen_with_heap_checks(dataset)
    properties = dataset.get_create_plist()
    if properties.get_external_count() or properties.get_layout() == h5d.VIRTUAL:
        actual_storage = "external storage" if properties.get_external_count() else "a virtual dataset"
        raise hdf5.create_external_data_error(key, actual_storage)
    array = np.empty(shape, dtype)
    if array.size:
        dataset.read(h5s.ALL, h5s.ALL, array, memory_type)
    return hdf5.decode_strings(array, dtype) if dtype.hasobject else array


def _read_attributes(member: Any, key: str, contents: GroupContents, is_ignored: KeyPredicate | None) -> None:
    if not h5a.get_num_attrs(member):
        return
    names: list[bytes] = []
    h5a.iterate(member, names.append)
    attributes = contents.attributes[key] = {}
    checked_member = None
    for name in names:
        attribute_key = f"{key}@{hdf5.decode_name(name)}"
        if is_ignored and is_ignored(attribute_key):
            contents.ignored_keys.append(attribute_key)
            continue
        hdf5.require_utf8(attribute_key)
        attribute = h5a.open(member, name)
        dtype, memory_type = _decode_type(attribute.get_type().encode())
        if dtype.hasobject:
            checked_member = reopen_with_heap_checks(member) if checked_member is None else checked_member
            attribute = h5a.open(checked_member, name)
        shape = attribute.shape
        array = np.empty((0,) if shape is None else shape, dtype)
        if array.size:
            attribute.read(array, memory_type)
        attributes[hdf5.decode_name(name)] = (hdf5.decode_strings(array, dtype) if dtype.hasobject else array)[()]


@lru_cache(maxsize=256)
def _decode_type(encoded_type: bytes) -> tuple[np.dtype[Any], Any]:
    """Return the NumPy dtype for the serialized HDF5 type `encoded_type`, and the memory type for reading it."""
    dtype = h5t.decode(encoded_type).dtype
    return dtype, h5t.py_create(dtype)


@lru_cache(maxsize=4096)
def create_placeholder_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """Return read-only zeros of `shape` and `dtype` that use no memory, for an array that was not requested."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def write_group(parent: h5py.Group, name: str, contents: GroupContents) -> None:
    """Create `parent[name]` with `contents`, or add them to the root if `name` is "/".

    Values must be numeric, or results of `hdf5.to_hdf5_value` or `to_vlen_bytes`.
    """
    members = {
        "": parent.id
        if name == "/"
        else h5g.create(parent.id, _encode_name(name), gcpl=_get_creation_properties(h5p.GROUP_CREATE))
    }

    for key in contents.groups:
        _ensure_member(members, key)
    for key, array in contents.arrays.items():
        parent_key, _, array_name = key.rpartition("/")
        stored_type, memory_type = _get_hdf5_types(array.dtype)
        properties = _get_creation_properties(h5p.DATASET_CREATE)
        members[key] = h5d.create(
            _ensure_member(members, parent_key),
            _encode_name(array_name),
            stored_type,
            _get_dataspace(array.shape),
            properties,
        )
        if array.size:
            members[key].write(h5s.ALL, h5s.ALL, np.asarray(array, order="C"), memory_type)
    for key, attributes in contents.attributes.items():
        _write_attributes(_ensure_member(members, key), attributes)


def _ensure_member(members: dict[str, Any], key: str) -> Any:
    """Return the member at `key`, creating it and its parents as groups if they do not exist."""
    if key not in members:
        parent_key, _, member_name = key.rpartition("/")
        parent, name = _ensure_member(members, parent_key), _encode_name(member_name)
        is_existing_member = parent.links.exists(name)
        members[key] = (
            h5o.open(parent, name)
            if is_existing_member
            else h5g.create(parent, name, gcpl=_get_creation_properties(h5p.GROUP_CREATE))
        )
    return members[key]


def to_vlen_bytes(values: Iterable[bytes]) -> np.ndarray:
    """Return `values` as variable-length uint8 rows. HDF5 strings would end at the first NUL."""
    return np.fromiter((np.frombuffer(value, np.uint8) for value in values), object).view(h5py.vlen_dtype(np.uint8))


def from_vlen_bytes(column: np.ndarray) -> np.ndarray:
    """Return `column` with each uint8 row, as `to_vlen_bytes` creates them, converted to `bytes`."""
    rows = (value.tobytes() if isinstance(value, np.ndarray) else value for value in column.flat)
    return np.fromiter(rows, object).reshape(column.shape)


def sanitize_strings(texts: np.ndarray) -> np.ndarray:
    """Return `texts` with U+FFFD for each NUL or lone surrogate, which HDF5 strings cannot store."""
    if not UNSTORABLE_CHARACTER.search("".join(texts.flat)):
        return texts
    return np.fromiter((UNSTORABLE_CHARACTER.sub("\ufffd", text) for text in texts.flat), object).reshape(texts.shape)


def is_valid_hdf5_path(path: str) -> bool:
    """Return whether `path` is printable and has no empty or "." component, which HDF5 would drop."""
    return path.isprintable() and not {"", "."} & set(path.split("/"))


def _write_attributes(member: Any, attributes: Mapping[str, Any]) -> None:
    for name, value in attributes.items():
        array = np.asarray(value, order="C")
        stored_type, memory_type = _get_hdf5_types(array.dtype)
        attribute = h5a.create(member, _encode_name(name), stored_type, _get_dataspace(array.shape))
        if array.size:
            attribute.write(array, memory_type)


def _get_hdf5_types(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """Return the file and memory types for `dtype`. Its metadata is a separate cache key, because `==` ignores it."""
    return _create_hdf5_types(dtype, repr(dtype.metadata))


@lru_cache(maxsize=256)
def _create_hdf5_types(dtype: np.dtype[Any], metadata_key: str) -> tuple[Any, Any]:
    return h5t.py_create(dtype, logical=True), h5t.py_create(dtype)


@lru_cache(maxsize=4096)
def _get_dataspace(shape: tuple[int, ...]) -> Any:
    return h5s.create_simple(shape)


@cache
def _get_creation_properties(property_class: Any) -> Any:
    """Return creation properties of `property_class` without timestamps, so equal data produces identical files."""
    properties = h5p.create(property_class)
    properties.set_obj_track_times(False)
    return properties


def _encode_name(name: str) -> bytes:
    return encode_text(name)
