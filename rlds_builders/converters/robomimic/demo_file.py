"""The file-level contents of a robomimic file: demo names, masks and metadata."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from rlds_builders.converters.arrays import FILES, file_metadata
from rlds_builders.converters.arrays.demo_scan import get_json_text, to_text
from rlds_builders.converters.robomimic import MASKS, SUFFIXES
from rlds_builders.errors import DataError, add_error_context, translate_parse_errors
from rlds_builders.formats.export_manifest import MANIFEST_KEY
from rlds_builders.storage import hdf5
from rlds_builders.storage.directory_listing import list_data_files, to_natural_sort_key
from rlds_builders.storage.hdf5_groups import GroupContents, is_valid_hdf5_path, list_member_names

DATA, MASK = "data", "mask"
_DEMO_NAME = re.compile(r"demo_\d+")
# The reserved metadata keys. All other keys are attributes of the group `data`.
_METADATA_SECTIONS = (MASKS, "attributes", "arrays", "attributes_by_key", FILES)


@dataclass
class DemoFile:
    """The demo names and the metadata of one robomimic file."""

    path: Path
    demo_names: list[str]
    metadata: dict[str, Any]
    groups: list[str]  # The groups outside the demos.
    ignored_keys: list[str]  # The omitted keys outside the demos.

    @property
    def masks(self) -> dict[str, set[str | None]]:
        return {
            name: set(map(to_text, np.ravel(demo_names))) for name, demo_names in self.metadata.get(MASKS, {}).items()
        }

    @property
    def instruction(self) -> str | None:
        """LIBERO's `language_instruction` without enclosing quotes, or else `lang` in `env_args`."""
        text = get_json_text(self.metadata.get("problem_info"), "language_instruction")
        return text.strip('"') if text else get_json_text(self.metadata.get("env_args"), "lang")


def contains_demos(path: Path) -> bool | None:
    """Return whether the file at `path` contains robomimic demos, or None if it is not HDF5."""
    if DATA not in (keys := hdf5.list_root_keys(path)):
        return False if keys else None
    with hdf5.open_file(path) as file, add_error_context(path), translate_parse_errors():
        data_group = hdf5.get_member(file, DATA)
        return isinstance(data_group, h5py.Group) and (
            "env_args" in data_group.attrs or any(map(_DEMO_NAME.fullmatch, list_member_names(data_group)))
        )


def list_demo_files(path: Path) -> list[Path]:
    return list_data_files(path, *SUFFIXES) if path.is_dir() else [path]


def read_demo_file(path: Path, ignore_patterns: Sequence[str] = ()) -> DemoFile:
    """Return the demo names and metadata of the file at `path`, without the keys that match `ignore_patterns`."""
    with hdf5.open_file(path) as file, add_error_context(path), translate_parse_errors():
        data_group = hdf5.get_member(file, DATA) if DATA in file else None
        if not isinstance(data_group, h5py.Group):
            raise DataError(
                f"expected the group {DATA!r} with one group per demo; the top-level keys are: "
                f"{', '.join(file) or 'none'}."
            )
        names = sorted(list_member_names(data_group), key=to_natural_sort_key)
        demo_names = [
            name for name in names if _DEMO_NAME.fullmatch(name) or _is_demo(hdf5.get_member(data_group, name))
        ]
        outer_contents = file_metadata.read_file_metadata(
            file, {f"{DATA}/{name}" for name in demo_names}, ignore_patterns
        )
    if not demo_names:
        raise DataError(
            f"{path}: the group {DATA!r} contains no demos; expected groups such as 'demo_0'. Pass a file with at "
            "least one demo."
        )
    outer_contents.attributes.get("", {}).pop(MANIFEST_KEY, None)
    return DemoFile(path, demo_names, _to_metadata(outer_contents), outer_contents.groups, outer_contents.ignored_keys)


def _is_demo(member: Any) -> bool:
    return isinstance(member, h5py.Group) and ("actions" in member or "obs" in member)


def _to_metadata(outer_contents: GroupContents) -> dict[str, Any]:
    """Return `outer_contents` as metadata, with the attributes of `data` at the top level and masks in `MASKS`."""
    data_attributes = outer_contents.attributes.get(DATA, {})
    metadata = {name: data_attributes.pop(name) for name in list(data_attributes) if name not in _METADATA_SECTIONS}
    if keys := [key for key in outer_contents.arrays if key.rpartition("/")[0] == MASK]:
        metadata[MASKS] = {key.removeprefix(f"{MASK}/"): outer_contents.arrays.pop(key) for key in keys}
    return metadata | file_metadata.to_metadata(outer_contents)


def write_metadata(file: h5py.File, metadata: Mapping[str, Any], groups: list[str]) -> None:
    """Write `metadata` and `groups` to `file`, inverting `read_demo_file`. Values without an HDF5 type are omitted."""

    def get_section(name: str) -> dict[str, Any]:
        section = metadata.get(name)
        return {key: value for key, value in section.items() if is_valid_key(key)} if isinstance(section, dict) else {}

    for key in groups:
        file.require_group(key)
    for key, value in (
        get_section("arrays") | {f"{MASK}/{name}": entry for name, entry in get_section(MASKS).items()}
    ).items():
        if (array := hdf5.to_hdf5_value(value)) is not None and key not in file and not _DEMO_NAME.search(key):
            file.create_dataset(key, data=array)
    hdf5.write_attributes(
        file[DATA],
        {name: entry for name, entry in metadata.items() if name not in _METADATA_SECTIONS and is_valid_key(name)},
    )
    hdf5.write_attributes(file, get_section("attributes"))
    for key, attributes in get_section("attributes_by_key").items():
        if key in file and isinstance(attributes, dict):
            hdf5.write_attributes(file[key], attributes)


def is_valid_key(key: Any) -> bool:
    return isinstance(key, str) and is_valid_hdf5_path(key)
