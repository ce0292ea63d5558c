"""Conversion of one episode to the tree of arrays that an HDF5 sink writes."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import h5py
import numpy as np

from rlds_builders.converters.arrays.declared_rate import RATE_KEYS, find_declared_rate, replace_rate
from rlds_builders.converters.arrays.demo_scan import BLOB, VARYING, ValueLocation
from rlds_builders.converters.arrays.key_map import KeyMap
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import FLAG_FIELDS, RECORDED, count_actions
from rlds_builders.episodes.schema import TEXT, Array, Field, Schema, get_mask_path, is_in_group
from rlds_builders.storage import hdf5
from rlds_builders.storage.hdf5_groups import GroupContents, is_valid_hdf5_path, to_vlen_bytes

_MAX_ATTRIBUTE_BYTES = 1024


def create_key_map(
    schema: Schema, layout: Mapping[str, Any], get_default_key: Callable[[str], str], implied_paths: Collection[str]
) -> KeyMap:
    """Return the location of each field of `schema`: the location in `layout`, or else `get_default_key(path)`.

    Episode fields under `implied_paths` are omitted, because a reader derives those fields from other data in the
    files.
    """
    key_map = KeyMap()
    keys_by_path = {
        path: layout.get("steps", {}).get(path) or get_default_key(path)
        for path in schema.steps
        if path in layout.get("steps", {}) or not is_in_group(path, *FLAG_FIELDS, "discount", "present")
    }
    key_map.steps = {path: key for path, key in keys_by_path.items() if is_valid_hdf5_path(key)}
    for path, field in schema.episode.items():
        name = path.removeprefix("episode_metadata/")
        if path in layout.get("episode", {}):
            key_map.episode[path] = layout["episode"][path]
        elif (
            name != path
            and not is_in_group(path, *implied_paths)
            and is_valid_hdf5_path(name)
            and _can_be_attribute(field)
        ):
            key_map.episode[path] = "", name
    return key_map


def _can_be_attribute(field: Field) -> bool:
    return not field.is_ragged and field.row_bytes <= _MAX_ATTRIBUTE_BYTES


def build_group_contents(
    episode: EpisodeBatch, header: Any, key_map: KeyMap, demo_layout: Mapping[str, Any]
) -> GroupContents:
    """Return the arrays and attributes of `episode`, at the locations in `key_map`.

    `demo_layout` is the original demo's entry in the layout, if the episode is unchanged.
    """
    dtypes = get_stored_dtypes(demo_layout)
    contents = GroupContents(groups=list(demo_layout.get("groups", ())))

    def store_column(location: ValueLocation, column: Array, is_single_value: bool = False) -> None:
        key, name = location
        if (array := _to_hdf5_array(column, dtypes.get(location))) is not None:
            destination = contents.arrays if name is None else contents.attributes.setdefault(key, {})
            destination[key if name is None else name] = array[0, ...] if is_single_value else array

    for path in filter(episode.steps.__contains__, key_map.steps):
        for key, row_range in get_row_ranges(path, episode, header, key_map, demo_layout).items():
            store_column((key, None), episode.steps[path][row_range])
    for path, location in key_map.episode.items():
        if np.all(episode.episode.get(get_mask_path(path), True)):
            store_column(location, episode.episode[path], is_single_value=True)
    return contents


def write_declared_rate(contents: GroupContents, fps: float | None) -> None:
    """Replace the rate in the arrays and attributes of `contents` with `fps`."""
    attributes = contents.attributes.get("", {})
    old_rate = find_declared_rate(contents.arrays | attributes)
    contents.arrays |= replace_rate(contents.arrays, old_rate, fps)
    attributes |= replace_rate(attributes, old_rate, fps)


def remove_rate_fields(key_map: KeyMap) -> KeyMap:
    """Return `key_map` without the episode fields that `write_declared_rate` replaces.

    The export manifest stores the original values of those fields.
    """
    locations = [location for key in RATE_KEYS for location in ((key, None), ("", key))]
    episode_locations = {
        path: location for path, location in key_map.episode.items() if tuple(location) not in locations
    }
    return KeyMap(key_map.steps, key_map.finals, episode_locations)


def get_stored_dtypes(demo_layout: Mapping[str, Any]) -> dict[ValueLocation, str]:
    return {(key, name): dtype for key, name, dtype in demo_layout.get("dtypes", ())}


def get_row_ranges(
    path: str, episode: EpisodeBatch, header: Any, key_map: KeyMap, demo_layout: Mapping[str, Any]
) -> dict[str, slice]:
    """Map each key to the range of steps of the field at `path` in `episode` that is written under that key."""
    length, key, presence_mask = int(header["length"]), key_map.steps[path], episode.steps.get(get_mask_path(path))
    action_count = int(count_actions(header))
    row_count = length if presence_mask is None or presence_mask.shape != (length,) else int(presence_mask.sum())
    if row_count < action_count:
        return {}  # An array cannot represent a missing row.
    has_final_row = header["final"] == RECORDED and row_count > action_count
    if has_final_row and key in demo_layout.get("longer", ()):
        return {key: slice(0, length)}
    next_ranges = (
        {key_map.finals[path]: slice(1, length)}
        if has_final_row and action_count and key_map.is_next_redundant(path)
        else {}
    )
    return {key: slice(0, action_count)} | next_ranges


def _to_hdf5_array(column: Array, dtype: str | None) -> Array | None:
    """Return `column` as an array with the stored `dtype`, or None if HDF5 has no type for its rows."""
    first_item = column.flat[0] if column.size else None
    if isinstance(first_item, np.ndarray):
        if dtype != VARYING and len({row.shape for row in column}) == 1:  # The shape varies only between episodes.
            return _to_hdf5_array(np.stack(list(column)), dtype)
        # Variable-length uint8 would be read back as bytes.
        is_vector = first_item.ndim == 1 and first_item.dtype not in (object, np.uint8)
        return column.view(h5py.vlen_dtype(first_item.dtype)) if is_vector else None
    if dtype == TEXT:  # The field is bytes only because other demos store bytes.
        return hdf5.to_hdf5_value(np.fromiter((item.decode() for item in column.flat), object).reshape(column.shape))
    if dtype and dtype != BLOB:
        return column.astype(dtype)
    array = None if dtype else hdf5.to_hdf5_value(column)
    return (
        to_vlen_bytes(column.flat).reshape(column.shape) if array is None and isinstance(first_item, bytes) else array
    )


def decode_contents(contents: GroupContents) -> GroupContents:
    """Return a copy of `contents` with UTF-8 strings decoded to text, as `read_group` returns them."""

    def decode_values(values: Mapping[str, Array]) -> dict[str, Array]:
        return {name: hdf5.decode_strings(value, value.dtype) for name, value in values.items()}

    return GroupContents(
        decode_values(contents.arrays),
        {key: decode_values(attributes) for key, attributes in contents.attributes.items()},
    )
