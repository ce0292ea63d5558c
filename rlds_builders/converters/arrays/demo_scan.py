"""Scans of demos: their keys, shapes, dtypes and endings, collected without reading the large arrays."""

import dataclasses
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import groupby
from typing import Any

import numpy as np

from rlds_builders.building.execution import DEFAULT_EXECUTION, Execution
from rlds_builders.converters.arrays import demo_trees as trees
from rlds_builders.converters.arrays.declared_rate import RATE_KEYS, find_declared_rate
from rlds_builders.converters.arrays.demo_trees import DemoLocation, TreeFile, TreeFileOpener
from rlds_builders.converters.arrays.role_mapping import ArrayMapping
from rlds_builders.episodes import images, value_conversion
from rlds_builders.episodes.schema import Array, Field
from rlds_builders.errors import DataError, add_error_context
from rlds_builders.formats import key_aliases
from rlds_builders.formats.instructions import choose_instruction
from rlds_builders.option_syntax import format_options
from rlds_builders.storage.text_encoding import decode_text_lossy

BLOB, VARYING = "blob", "varying"  # HDF5's variable-length rows of bytes and of numbers.
RGB_MARKER = b"\xff\xfe\x00\x0aXPL-RGB1"  # The JPEG comment segment with which RoboTwin declares standard RGB.
# The flag keys from which `DemoScan.digest_terminated` is computed. Digests stored in exports depend on this tuple, so
# do not extend it when `aliases` gains a flag name.
_DIGEST_FLAGS = (
    *("is_terminal", "terminals", "terminal", "terminated", "terminations", "terminateds", "ending/terminated"),
    *("timeouts", "timeout", "truncated", "truncations", "truncateds", "ending/truncated", "dones", "done"),
)
_DEMOS_PER_TASK = 64
_SCAN_COST_BYTES = 32 << 10  # Scanning one demo takes about as long as reading this many bytes.
_MIN_IMAGE_BYTES = 64
_BOUNDARY_KEYS = {key: option for option, keys in key_aliases.BOUNDARY_KEYS.items() for key in keys}
# The keys of the non-flag arrays that a scan reads.
_SCANNED_KEYS = {*key_aliases.INSTRUCTION_KEYS, *_BOUNDARY_KEYS, *RATE_KEYS}

ValueLocation = tuple[str, str | None]  # A key, and the name of one of its attributes or None for the array itself.


@dataclass(frozen=True)
class ArrayType:
    """The type of an array or an attribute."""

    row_count: int | None  # None for a scalar.
    row_field: Field
    file_dtype: str | None = None  # The stored dtype, if `row_field` does not determine it.
    image_field: Field | None = None  # The decoded field, if each row is an encoded image.
    is_zero_padded: bool = False  # Whether the encoded images are zero-padded to one length.
    has_rgb_marker: bool = False  # Whether the first row contains `RGB_MARKER`.

    @property
    def full_field(self) -> Field:
        """The field of the entire array as a single value."""
        if self.row_field.is_ragged:
            raise DataError(
                f"the array has {self.row_count} variable-length rows; expected one row per step, or rows of "
                "equal length. Pad the rows to one length, or omit the array with "
                f"{format_options({'ignore': 'KEY'})}."
            )
        return (
            self.row_field
            if self.row_count is None
            else self.row_field.replace(shape=(self.row_count, *self.row_field.shape))
        )


@dataclass
class DemoScan:
    """The array types and the ending of one demo."""

    location: DemoLocation
    types: dict[ValueLocation, ArrayType]
    empty_groups: list[str]
    terminated: bool
    truncated: bool
    has_multiple_episodes: bool  # Whether an ending flag is set and then cleared, or a key marks several episodes.
    digest_terminated: bool = False  # `terminated` according to `_DIGEST_FLAGS` only.
    terminal_rows: tuple[int, ...] = ()  # The rows before the last that a flag marks as terminal.
    has_inner_ending: bool = False  # Whether an ending flag is set and then cleared.
    fps: float | None = None  # Steps per second, if an attribute or a scalar declares it.
    # Derived episode fields, such as the instruction.
    implied_fields: dict[str, Any] = dataclasses.field(default_factory=dict)
    ignored_keys: list[str] = dataclasses.field(default_factory=list)  # The keys and attributes that were omitted.
    pickled_keys: list[str] = dataclasses.field(default_factory=list)

    @cached_property
    def array_types(self) -> dict[str, ArrayType]:
        return {key: array_type for (key, name), array_type in self.types.items() if name is None}


def scan_demos(
    locations: Sequence[DemoLocation],
    opener: TreeFileOpener,
    mapping: ArrayMapping,
    execution: Execution = DEFAULT_EXECUTION,
    *,
    detect_images: bool,
) -> list[DemoScan | DataError]:
    """Return a scan or a `DataError` for each of `locations`. If `detect_images`, probe the rows for encoded images."""
    location_groups = [
        locations[start : start + _DEMOS_PER_TASK] for start in range(0, len(locations), _DEMOS_PER_TASK)
    ]
    scan_group = partial(_scan_locations, opener=opener, mapping=mapping, detect_images=detect_images)
    return [
        scan
        for group_scans in execution.map(scan_group, location_groups, len(locations) * _SCAN_COST_BYTES)
        for scan in group_scans
    ]


def describe_structure(scans: Sequence[DemoScan]) -> list[Any]:
    """Return the digest input for `scans`, which changes with the demo ids, keys, shapes and terminations."""
    return [
        [
            scan.location.id,
            scan.digest_terminated,
            sorted(
                (str(location), array_type.row_count, str(array_type.row_field))
                for location, array_type in scan.types.items()
            ),
        ]
        for scan in scans
    ]


def _scan_locations(
    locations: Sequence[DemoLocation], opener: TreeFileOpener, mapping: ArrayMapping, detect_images: bool
) -> list[DemoScan | DataError]:
    """Return a scan or a `DataError` for each of `locations`, opening each file once."""
    scan_results: list[DemoScan | DataError] = []
    for path, group in groupby(locations, lambda location: location.file):
        file_locations = list(group)
        try:
            with opener(path, mapping.ignore) as file:
                scan_results += [_try_scan_demo(file, location, mapping, detect_images) for location in file_locations]
        except DataError as error:
            scan_results += [error] * len(file_locations)
    return scan_results


def _try_scan_demo(
    file: TreeFile, location: DemoLocation, mapping: ArrayMapping, detect_images: bool
) -> DemoScan | DataError:
    try:
        with add_error_context(location):
            return _scan_demo(file, location, mapping, detect_images)
    except DataError as error:
        return error


def _scan_demo(file: TreeFile, location: DemoLocation, mapping: ArrayMapping, detect_images: bool) -> DemoScan:
    """Return the scan of the demo at `location` in `file`.

    The only numeric arrays read are flags and `_SCANNED_KEYS`.
    """
    contents = file.read_group(
        location.group,
        lambda key: key in _SCANNED_KEYS or bool(mapping.get_flag_meaning(key)),
    )
    types = {}
    for (key, name), value in trees.index_by_location(contents).items():
        label = key if name is None else f"{key}@{name}"
        try:
            types[key, name] = array_type = _infer_array_type(value)
        except DataError as error:
            raise DataError(f"{label}: {error} To omit it, pass {format_options({'ignore': label})}.") from None
        if detect_images and name is None and array_type.row_count and _can_be_encoded_image(array_type):
            first_row = bytes(trees.to_column(file.open_rows(location.group, key)[:1])[0])
            types[key, name] = dataclasses.replace(
                array_type,
                image_field=images.infer_image_field(first_row),
                is_zero_padded=value.dtype != object,
                has_rgb_marker=RGB_MARKER in first_row,
            )
    arrays = contents.arrays
    flag_meanings = {key: flag_meaning for key in arrays if (flag_meaning := mapping.get_flag_meaning(key))}
    flags = {key: np.atleast_1d(arrays[key]) for key in flag_meanings if arrays[key].dtype.kind in "biuf"}
    has_multiple_episodes = has_inner_ending = any(
        (np.diff((flag != 0).astype(np.int8), axis=0) < 0).any() for flag in flags.values()
    )
    markers_by_key = {
        key: np.ravel(arrays[key]) for key in arrays.keys() & _BOUNDARY_KEYS.keys() if arrays[key].dtype.kind in "biuf"
    }
    has_multiple_episodes |= any(
        len(np.unique(markers) if _BOUNDARY_KEYS[key] == "episode_id" else markers[markers != 0]) > 1
        for key, markers in markers_by_key.items()
    )
    parent_keys = {key.rpartition("/")[0] for key in (*arrays, *contents.groups, *contents.ignored_keys)}
    empty_groups = [key for key in contents.groups if key not in parent_keys]
    values_by_name = arrays | contents.attributes.get("", {})
    scan = DemoScan(
        location,
        types,
        empty_groups,
        *key_aliases.compute_episode_ending(flags, flag_meanings),
        has_multiple_episodes,
        key_aliases.compute_episode_ending(
            {key: flags[key] for key in flags if key_aliases.normalize_name(key) in _DIGEST_FLAGS}, flag_meanings
        )[0],
        _find_terminal_rows(flags, flag_meanings),
        has_inner_ending,
        find_declared_rate(values_by_name),
        ignored_keys=contents.ignored_keys + contents.pickled_keys,
        pickled_keys=contents.pickled_keys,
    )
    if instruction := _find_instruction(values_by_name):
        scan.implied_fields[key_aliases.EPISODE_INSTRUCTION_PATH] = instruction
    return scan


def _find_terminal_rows(flags: dict[str, Array], flag_meanings: dict[str, str]) -> tuple[int, ...]:
    """Return the rows before the last in which one of `flags` marks a terminal state."""
    row_count = max(map(len, flags.values()), default=0)
    if not any(flag_values[:-1].any() for flag_values in flags.values()):
        return ()
    step_flags = [
        (flag_meanings[key], flag_values != 0) for key, flag_values in flags.items() if len(flag_values) == row_count
    ]
    return tuple(key_aliases.find_inner_terminals(step_flags, np.array([row_count])).tolist())


def _infer_array_type(value: Any) -> ArrayType:
    """Return the type of `value`, which is a stored array or attribute."""
    array = np.array(value, object) if type(value) in (str, bytes) else np.asarray(value)
    if array.dtype != object:
        return _infer_fixed_size_type(array.shape, array.dtype)
    row_field = value_conversion.infer_field(trees.to_column(np.atleast_1d(array)))
    return ArrayType(
        len(array) if array.ndim else None,
        row_field,
        BLOB if trees.is_blob(array) else VARYING if row_field.is_ragged else None,
    )


@lru_cache(maxsize=4096)
def _infer_fixed_size_type(shape: tuple[int, ...], dtype: np.dtype[Any]) -> ArrayType:
    row_field = value_conversion.infer_field(value_conversion.as_column(np.zeros(1, dtype))).replace(shape=shape[1:])
    return ArrayType(
        shape[0] if shape else None, row_field, dtype.str if row_field.is_string or not dtype.isnative else None
    )


def _can_be_encoded_image(array_type: ArrayType) -> bool:
    row_field = array_type.row_field
    is_byte_vector = (
        row_field.dtype == "uint8" and len(row_field.shape) == 1 and row_field.row_bytes >= _MIN_IMAGE_BYTES
    )
    return is_byte_vector or row_field == Field("bytes")


def _find_instruction(values_by_name: dict[str, Any]) -> str | None:
    """Return the instruction in `values_by_name`, from a key in `INSTRUCTION_KEYS` or from RoboCasa's or RoboTwin's
    JSON.
    """
    texts = (to_text(values_by_name[key]) for key in key_aliases.INSTRUCTION_KEYS if key in values_by_name)
    return (
        choose_instruction(texts)
        or get_json_text(values_by_name.get("ep_meta"), "lang")
        or _get_first_instruction(values_by_name.get("instructions"))
    )


def _get_first_instruction(document: Any) -> str | None:
    """Return the first non-blank string in `document`, which is RoboTwin's JSON list `instructions`, or None."""
    with suppress(ValueError, RecursionError):
        if isinstance(texts := json.loads(to_text(document) or ""), list):
            return choose_instruction(texts)
    return None


def to_text(value: Any) -> str | None:
    """Return `value` as a string if it has exactly one `str` or `bytes` item, and otherwise None."""
    array: Array = np.asarray(value, object)
    item = array.flat[0] if array.size == 1 else None
    return decode_text_lossy(item) if isinstance(item, bytes) else str(item) if isinstance(item, str) else None


def get_json_text(document: Any, key: str) -> str | None:
    """Return the string under `key` in the JSON object `document`, or None if there is none."""
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        return "".join(json.loads(to_text(document) or "")[key])  # Some LIBERO files store a list of substrings.
    return None
