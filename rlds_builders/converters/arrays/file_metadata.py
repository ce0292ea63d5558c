"""Dataset metadata from the arrays and attributes that an HDF5 file stores outside its episodes."""

from collections.abc import Collection, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import h5py

from rlds_builders.episodes.schema import list_parent_groups
from rlds_builders.formats.export_manifest import MANIFEST_KEY
from rlds_builders.formats.key_options import is_ignored
from rlds_builders.storage import hdf5
from rlds_builders.storage.directory_listing import get_relative_path
from rlds_builders.storage.hdf5_groups import GroupContents, list_member_names
from rlds_builders.storage.metadata_limit import compute_array_bytes, require_within_metadata_limit


def read_file_metadata(
    file: h5py.File, episode_groups: Collection[str], ignore_patterns: Sequence[str] = ()
) -> GroupContents:
    """Return the contents of `file`, except `episode_groups` and the absolute keys that match `ignore_patterns`."""
    parent_groups = {group for key in episode_groups for group in list_parent_groups(key)}
    contents, is_ignored_key = GroupContents(), partial(is_ignored, patterns=ignore_patterns)

    def list_metadata_members(prefix: str, group: h5py.Group) -> Iterable[str]:
        contains_episodes = prefix[:-1] in ("", *parent_groups)
        return (
            sorted(name for name in list_member_names(group) if prefix + name not in episode_groups)
            if contains_episodes
            else group
        )

    members = {
        "": file,
        **dict(
            hdf5.walk_group(file, lambda key: key not in parent_groups and is_ignored_key(key), list_metadata_members)
        ),
    }
    datasets = {key: member for key, member in members.items() if isinstance(member, h5py.Dataset)}
    if MANIFEST_KEY not in file.attrs:  # The arrays in an export were already accepted as metadata.
        require_within_metadata_limit(
            {key: compute_array_bytes(dataset.shape, dataset.dtype) for key, dataset in datasets.items()}
        )
    contents.arrays = {key: hdf5.read_value(dataset) for key, dataset in datasets.items()}
    for key, member in members.items():
        if member is None:
            contents.ignored_keys.append(key)
            continue
        if key and key not in parent_groups and isinstance(member, h5py.Group):
            contents.groups.append(key)
        for name, value in hdf5.read_attributes(member).items():
            if is_ignored_key(label := f"{key}@{hdf5.decode_name(name)}"):
                contents.ignored_keys.append(label)
            else:
                contents.attributes.setdefault(key, {})[name] = value
    return contents


def to_metadata(contents: GroupContents) -> dict[str, Any]:
    """Return `contents` as metadata, with each non-empty section of "attributes", "arrays" and "attributes_by_key"."""
    attributes_by_key = {key: attributes for key, attributes in contents.attributes.items() if key and attributes}
    sections = {
        "attributes": contents.attributes.get(""),
        "arrays": contents.arrays,
        "attributes_by_key": attributes_by_key,
    }
    return {name: section for name, section in sections.items() if section}


def get_file_names(files: Collection[Path], directory: Path) -> dict[Path, str]:
    """Return a unique name for each of `files`: its path relative to `directory`, without the suffix if possible."""
    stems = {file: get_relative_path(file, directory).with_suffix("").as_posix() for file in files}
    return (
        stems if len(set(stems.values())) == len(files) else {file: stem + file.suffix for file, stem in stems.items()}
    )
