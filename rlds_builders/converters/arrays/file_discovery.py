"""Discovery of the data files in a directory, and of the episode groups in a file."""

import re
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import h5py

from rlds_builders.converters.arrays.containers import HDF5_SUFFIXES, TABLE_SUFFIXES
from rlds_builders.converters.arrays.demo_trees import ROOT_GROUP
from rlds_builders.converters.arrays.table_files import list_hugging_face_shards, list_json_lines_files
from rlds_builders.errors import DataError
from rlds_builders.formats import key_aliases, registry
from rlds_builders.option_syntax import format_options
from rlds_builders.storage import hdf5, zarr_arrays
from rlds_builders.storage.directory_listing import list_data_files, to_natural_sort_key
from rlds_builders.storage.hdf5_groups import list_member_names

SUFFIXES = (*HDF5_SUFFIXES, ".npz")
_MAX_DIRECTORY_DEPTH = 4
_MAX_GROUP_DEPTH = 3
_EPISODE_NAME = re.compile(r"(ep(isode)?|traj(ectory)?|demo(nstration)?|rollout|run|trial|seq(uence)?)[-_ ]?\d+", re.I)
_DROID_DERIVED_FILE = re.compile(r"trajectory_im\d+\.h5")

FileLister = Callable[[Path], list[Path]]


def list_subdirectories(directory: Path) -> list[Path]:
    subdirectories = (path for path in directory.iterdir() if not path.name.startswith((".", "__")) and path.is_dir())
    return sorted(subdirectories, key=lambda path: to_natural_sort_key(path.name))


def list_array_files(directory: Path) -> list[Path]:
    return list_data_files(directory, *SUFFIXES)


def list_zarr_stores(directory: Path) -> list[Path]:
    return [
        path
        for path in (*list_subdirectories(directory), *list_data_files(directory, ".zip"))
        if zarr_arrays.is_zarr(path)
    ]


def list_table_files(directory: Path) -> list[Path]:
    """Return the table files of a single suffix in `directory`, so that a CSV next to Parquet files is not read."""
    files = next(filter(None, (list_data_files(directory, suffix) for suffix in TABLE_SUFFIXES)), [])
    return files and (list_hugging_face_shards(directory) or files)


def find_episode_files(directory: Path, list_files: FileLister = list_array_files, depth: int = 0) -> list[Path]:
    """Return the files that `list_files` finds in `directory`, or if there are none, in its subdirectories."""
    files = list_files(directory)
    if files or depth == _MAX_DIRECTORY_DEPTH:
        return files
    subdirectories = (
        subdirectory for subdirectory in list_subdirectories(directory) if not zarr_arrays.is_zarr(subdirectory)
    )
    return [file for subdirectory in subdirectories for file in find_episode_files(subdirectory, list_files, depth + 1)]


def find_data_files(path: Path) -> list[Path]:
    """Return the data files or Zarr stores at `path`, for the first format that has any files there."""
    if not path.is_dir() or zarr_arrays.is_zarr(path):
        return [path]
    files_by_format = (
        find_episode_files(path, list_files)
        for list_files in (list_array_files, list_zarr_stores, list_table_files, list_json_lines_files)
    )
    return _remove_derived_files(next(filter(None, files_by_format), []))


def _remove_derived_files(files: list[Path]) -> list[Path]:
    """Return `files` without raw DROID's `trajectory_im<N>.h5`, which duplicate the directory's `trajectory.h5`."""
    droid_directories = {file.parent for file in files if file.name == "trajectory.h5"}
    return [
        file for file in files if not (file.parent in droid_directories and _DROID_DERIVED_FILE.fullmatch(file.name))
    ]


def contains_data_files(directory: Path, list_files: FileLister) -> bool:
    """Return whether `list_files` finds data under `directory`, other than in a nested dataset of another format."""
    data_directories = {file.parent for file in find_episode_files(directory, list_files)[:1]}
    return bool(data_directories) and not any(
        _is_another_format(data_directory) for data_directory in data_directories - {directory}
    )


def _is_another_format(directory: Path) -> bool:
    return any(format.recognises(directory) for format in registry.iter_formats() if not format.fallback)


def find_episode_groups(root: Any, is_only_file: bool) -> list[str]:
    """Return the keys of the episode groups in `root`, which is an HDF5 file or a nested dict.

    Unless `is_only_file`, only groups that are named like episodes count, because groups such as `left_arm` and
    `right_arm` may also contain actions. If there is no episode group, return `[ROOT_GROUP]`.
    """

    def walk_group(group: Any, prefix: str) -> list[str]:
        member_names = sorted(_list_member_names(group), key=to_natural_sort_key)
        if any(map(key_aliases.get_key_role, member_names)):
            return []
        is_numbered = len({re.sub(r"\d+", "0", name) for name in member_names}) == 1 and len(member_names) > 1
        episode_keys = []
        for name in member_names:
            if (member := _get_subgroup(group, name)) is not None:
                has_roles = (is_only_file or name.isdigit()) and any(
                    map(key_aliases.get_key_role, _list_member_names(member))
                )
                if _EPISODE_NAME.fullmatch(name) or has_roles or (is_only_file and is_numbered):
                    episode_keys.append(prefix + name)
                elif prefix.count("/") < _MAX_GROUP_DEPTH:
                    episode_keys += walk_group(member, f"{prefix}{name}/")
        return episode_keys

    return walk_group(root, "") or [ROOT_GROUP]


def is_episode_name(group: str) -> bool:
    name = group.rpartition("/")[2]
    return bool(name.isdigit() or _EPISODE_NAME.fullmatch(name))


def is_episode_file(file: Path) -> bool:
    """Return whether the name of `file` or of its directory indicates that `file` stores one episode."""
    return (
        file.stem in ("trajectory", "episode")
        or is_episode_name(file.stem)
        or bool(_EPISODE_NAME.fullmatch(file.parent.name))
    )


def can_be_shard(file: Path) -> bool:
    """Return whether the name of `file` fits a shard of a table. A numeric stem may name a shard or an episode."""
    return file.stem.isdigit() or not is_episode_file(file)


def _list_member_names(group: Any) -> list[str]:
    return list_member_names(group) if isinstance(group, h5py.Group) else list(group)


def _get_subgroup(parent: Any, name: str) -> Any:
    with suppress(DataError):  # `read_file_metadata` raises the error again, unless the member is ignored.
        member = hdf5.get_member(parent, name) if isinstance(parent, h5py.Group) else parent[name]
        return member if isinstance(member, h5py.Group | dict) else None
    return None


def find_matching_groups(root: Any, pattern: str) -> list[str]:
    """Return the keys of the groups in `root` that match `pattern`, such as `runs/*`."""
    groups = {"": root}
    for component in filter(None, pattern.split("/")):
        members = {
            f"{key}/{name}".lstrip("/"): _get_subgroup(group, name)
            for key, group in groups.items()
            for name in sorted(_list_member_names(group), key=to_natural_sort_key)
            if fnmatchcase(name, component)
        }
        groups = {key: member for key, member in members.items() if member is not None}
    if not groups:
        raise DataError(
            f"{format_options({'episodes': pattern})} matches no group; expected a pattern of group keys, such as "
            "'runs/*'."
        )
    return [key or ROOT_GROUP for key in groups]
