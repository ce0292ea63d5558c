"""Opening and traversal of HDF5 files, and lossless conversion of small values to and from HDF5."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from rlds_builders.errors import (
    DataError,
    add_error_context,
    create_read_error,
    reraise_storage_error,
    translate_parse_errors,
    truncate_text,
)
from rlds_builders.option_syntax import format_options
from rlds_builders.storage.hdf5_heaps import HeapValidatingStream, LocalHdf5File, open_stream, reopen_with_heap_checks
from rlds_builders.storage.paths import is_local
from rlds_builders.storage.text_encoding import decode_text, encode_text

MAX_DEPTH = 32
_SURROGATE_ESCAPE = re.compile("[\udc80-\udcff]")
CYCLE_MESSAGE = (
    f"this group is linked twice or nested over {MAX_DEPTH} levels deep; expected a tree of groups. "
    "Remove the extra link, or reduce the nesting."
)

KeyPredicate = Callable[[str], bool]


def open_file(path: Path) -> h5py.File:
    try:
        return LocalHdf5File(path) if is_local(path) else open_stream(HeapValidatingStream(path.open("rb")))
    except BlockingIOError:
        raise DataError(f"{path}: another program is writing this file. Close it there first.") from None
    except (OSError, ValueError, OverflowError) as error:
        reraise_storage_error(error)
        if "already open for write" in str(error):
            raise DataError(
                f"{path}: another program is writing this file, or exited without closing it. Close it there "
                "first, or if that program has exited, run `h5clear -s` on the file."
            ) from None
        if "truncated file" in str(error):
            raise create_read_error(path, f"the file is truncated. Copy or download it again. ({error})") from None
        raise create_read_error(
            path, f"the file is corrupt or not HDF5. Copy or download it again. ({error})"
        ) from None


def list_root_keys(path: Path) -> set[str]:
    """Return the top-level names of the file at `path`, for format detection. The set is empty if it is not HDF5."""
    if not path.is_file() or not (h5py.is_hdf5(path) if is_local(path) else _has_hdf5_signature(path)):
        return set()
    with open_file(path) as file, add_error_context(path), translate_parse_errors():
        return set(map(decode_name, file))


def _has_hdf5_signature(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"\x89HDF"


def decode_name(name: str | bytes) -> str:
    """Return `name` as text. h5py returns a name that is not valid UTF-8 as bytes."""
    return name if isinstance(name, str) else decode_text(name)


def require_utf8(key: str) -> None:
    if not key.isascii() and _SURROGATE_ESCAPE.search(key):
        raise DataError(
            f"expected names in UTF-8, found {encode_text(key)!r}. Rename it, or pass "
            f"{format_options({'ignore': _SURROGATE_ESCAPE.sub('?', key)})} to skip it."
        )


def create_external_data_error(key: str, actual_storage: str) -> DataError:
    """Return the error for the member at `key`, which is `actual_storage` and not data in its own file."""
    return DataError(
        f"{key}: expected a dataset or group stored in this file, found {actual_storage}. Copy its data into the file."
    )


def get_member(group: h5py.Group, name: str, key: str = "") -> Any:
    """Return `group[name]`, if it is stored in this file and is safe to read. Errors refer to it as `key`."""
    require_utf8(key := key or name)
    link = group.get(name, getlink=True)
    if isinstance(link, h5py.ExternalLink) or (isinstance(link, h5py.SoftLink) and group.get(name) is None):
        raise create_external_data_error(key, f"an external or dangling link to {truncate_text(repr(link.path))}")
    member = group[name]
    if isinstance(member, h5py.Dataset) and member.dtype.hasobject:
        member = h5py.Dataset(reopen_with_heap_checks(member.id))
    if isinstance(member, h5py.Dataset) and (member.external or member.is_virtual):
        raise create_external_data_error(key, "a virtual dataset" if member.is_virtual else "external storage")
    return member


def walk_group(
    group: h5py.Group,
    is_ignored: KeyPredicate | None = None,
    list_names: Callable[[str, Any], Iterable[str]] = lambda _, group: group,
) -> Iterator[tuple[str, Any]]:
    """Yield (path, member) for every group and dataset below `group`.

    A path for which `is_ignored` is true is not opened, and its member is None. `list_names` takes a group's prefix and
    the group, and returns the names to visit. The default is all of them, in the file's order.
    """
    return _walk_members(group, is_ignored, "", list_names, {group.id})


def _walk_members(
    group: h5py.Group, is_ignored: KeyPredicate | None, prefix: str, list_names: Any, visited_ids: set[Any]
) -> Iterator[Any]:
    for name in map(decode_name, list_names(prefix, group)):
        key = prefix + name
        member = None if is_ignored and is_ignored(key) else get_member(group, name, key)
        if member is None or isinstance(member, h5py.Dataset):
            yield key, member
        elif isinstance(member, h5py.Group):
            if member.id in visited_ids or key.count("/") >= MAX_DEPTH:
                raise DataError(f"{key}: {CYCLE_MESSAGE}")
            visited_ids.add(member.id)
            yield key, member
            yield from _walk_members(member, is_ignored, f"{key}/", list_names, visited_ids)


def decode_strings(values: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """Return `values` as text if `dtype` is a variable-length UTF-8 string. h5py reads every string as bytes."""
    string_info = h5py.check_string_dtype(dtype)
    if not string_info or string_info.length is not None or string_info.encoding != "utf-8":
        return values
    texts = map(decode_text, values.flat)
    return np.fromiter(texts, object).reshape(values.shape)


def read_value(dataset: h5py.Dataset) -> Any:
    """Read all of `dataset`, as a value that `to_hdf5_value` converts back to the same dtype and shape."""
    if dataset.shape is None:
        return _create_empty_marker(dataset.dtype)
    array = decode_strings(dataset[...], dataset.dtype)
    if array.ndim == 0 and (array.dtype == object or np.asarray(array[()]).dtype == array.dtype):
        return array[()]
    return array


def read_attributes(member: Any) -> dict[str, Any]:
    attributes = member.attrs
    if any(attributes.get_id(name).dtype.hasobject for name in attributes):
        member_class = h5py.Dataset if isinstance(member, h5py.Dataset) else h5py.Group
        attributes = member_class(reopen_with_heap_checks(member.id)).attrs
    return {
        attribute_name: _create_empty_marker(value.dtype) if isinstance(value, h5py.Empty) else value
        for attribute_name, value in attributes.items()
    }


def _create_empty_marker(dtype: np.dtype[Any]) -> dict[str, str]:
    return {"$empty": dtype.str}


def to_hdf5_value(value: Any) -> Any | None:
    """Return `value` in the form that h5py accepts for a dataset or attribute, or None if HDF5 has no such type."""
    if isinstance(value, Mapping):
        return h5py.Empty(value["$empty"]) if list(value) == ["$empty"] else None
    if type(value) in (str, bytes):
        value = np.array(value, object)
    if isinstance(value, bool | float) or (isinstance(value, int) and -(2**63) <= value < 2**64):
        return np.asarray(value)
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind in "UMm":
        return None
    if value.dtype != object:
        return value
    items: list[Any] = list(np.asarray(value).flat)
    if all(isinstance(item, str) for item in items):
        encoding, items = "utf-8", list(map(encode_text, items))
    else:
        encoding = "ascii"
    if not all(isinstance(item, bytes) and b"\0" not in item for item in items):
        return None
    return np.array(items, h5py.string_dtype(encoding)).reshape(value.shape)


def write_attributes(member: Any, attributes: Mapping[str, Any]) -> None:
    """Write the `attributes` that HDF5 can store to `member`. The export manifest stores the others."""
    for name, value in attributes.items():
        if (hdf5_value := to_hdf5_value(value)) is not None:
            try:
                member.attrs.create(name, hdf5_value)
            except (OSError, RuntimeError) as error:
                if "message is too large" not in str(error):  # The oldest object header format is limited to 64 kB.
                    raise
