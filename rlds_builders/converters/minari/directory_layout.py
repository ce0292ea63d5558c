"""The directory layout of Minari datasets: `ROOT/[namespace/]name-vN/data`."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlds_builders.errors import DataError, UsageError
from rlds_builders.storage import typed_json
from rlds_builders.storage.paths import is_local

DATA_DIRECTORY = "data"
METADATA_FILE = "metadata.json"
HDF5_FILE = "main_data.hdf5"
MANIFEST_FILE = "_rlds_builders"  # Minari's Arrow reader skips names that start with an underscore.
_NAMESPACE_FILE = "namespace_metadata.json"
_MAX_NAMESPACE_DEPTH = 8


def get_table_file_name(container: str) -> str:
    """Return the file name of the table in an episode's directory, for `container`."""
    return f"part-0.{container}"


def detect_container(data_directory: Path) -> str | None:
    """Return "hdf5", "arrow" or "parquet" for a complete or incomplete Minari `data_directory`, and otherwise None."""
    if (data_directory / HDF5_FILE).exists():
        return "hdf5"
    if (data_directory / METADATA_FILE).exists():
        for container in ("arrow", "parquet"):
            if (data_directory / "0" / get_table_file_name(container)).exists():
                return container
        with suppress(DataError):
            metadata = typed_json.read_json(data_directory / METADATA_FILE)
            if isinstance(metadata, dict) and metadata.get("data_format") in ("hdf5", "arrow", "parquet"):
                return metadata["data_format"]
        return None
    for container in ("arrow", "parquet"):
        if (data_directory / "0" / get_table_file_name(container)).exists() and (
            data_directory / "0" / METADATA_FILE
        ).exists():
            return container
    return None


def list_dataset_files(dataset_directory: Path) -> set[str]:
    """Return the relative paths of the files in `dataset_directory`, without episodes from `total_episodes` on."""
    data_directory, file_names = dataset_directory / DATA_DIRECTORY, {METADATA_FILE, MANIFEST_FILE}
    if (container := detect_container(data_directory)) is None:
        return set()
    if container == "hdf5":
        file_names.add(HDF5_FILE)
    else:
        episode_count = typed_json.read_json(data_directory / METADATA_FILE)["total_episodes"]
        episode_directory_names = [
            child.name
            for child in data_directory.iterdir()
            if child.name.isdecimal() and int(child.name) < episode_count
        ]
        file_names |= {
            f"{directory_name}/{name}"
            for directory_name in episode_directory_names
            for name in (get_table_file_name(container), METADATA_FILE)
        }
    return {f"{DATA_DIRECTORY}/{name}" for name in file_names}


def find_dataset_root(path: Path) -> Path | None:
    """Return the directory of the dataset at `path`, or the data directory if `path` is inside the data directory."""
    return next(
        (
            data_directory
            if data_directory.name != DATA_DIRECTORY or path.is_relative_to(data_directory)
            else data_directory.parent
            for data_directory in find_data_directories(path)
        ),
        None,
    )


def find_data_directories(path: Path, depth: int = 0) -> list[Path]:
    """Return the data directories at `path`: of one dataset, of a namespace, or of a root with only datasets."""
    if not path.is_dir():
        return [path.parent] if path.name in (HDF5_FILE, METADATA_FILE) and detect_container(path.parent) else []
    for data_directory in (path / DATA_DIRECTORY, path):
        if detect_container(data_directory):
            return [data_directory]
    is_namespace = (path / _NAMESPACE_FILE).exists()
    if depth >= _MAX_NAMESPACE_DEPTH or (depth and not is_namespace):
        return []
    directories = []
    for child in path.iterdir():
        if not child.name.startswith(".") and child.name != _NAMESPACE_FILE:
            child_directories = find_data_directories(child, depth + 1) if child.is_dir() else []
            if not child_directories and not is_namespace:
                return []
            directories += child_directories
    return sorted(directories)


def read_namespaces(dataset_directory: Path, dataset_id: Any) -> dict[str, Any]:
    """Return the metadata of each namespace in `dataset_id` that a parent of `dataset_directory` has."""
    namespaces = _list_namespaces(dataset_id) if isinstance(dataset_id, str) else []
    parents = (dataset_directory.resolve() if is_local(dataset_directory) else dataset_directory).parents
    return {
        namespace: typed_json.read_json(directory / _NAMESPACE_FILE)
        for namespace, directory in zip(namespaces, parents, strict=False)
        if directory.name == namespace.rpartition("/")[2] and (directory / _NAMESPACE_FILE).exists()
    }


def write_namespaces(dataset_directory: Path, dataset_id: str, metadata_by_namespace: Mapping[str, Any]) -> None:
    """Write the namespace file in each parent of `dataset_directory` that `dataset_id` names, if missing."""
    for namespace, directory in zip(
        _list_namespaces(dataset_id), _to_absolute_path(dataset_directory).parents, strict=False
    ):
        if not (directory / _NAMESPACE_FILE).exists():
            (directory / _NAMESPACE_FILE).write_text(json.dumps(metadata_by_namespace.get(namespace, {})))


def _list_namespaces(dataset_id: str) -> list[str]:
    """Return the namespaces of `dataset_id`, innermost first."""
    names = dataset_id.split("/")[:-1]
    return ["/".join(names[:depth]) for depth in range(len(names), 0, -1)]


def derive_dataset_id(target: Path, original_id: Any) -> str:
    """Return the dataset ID for `target`. Minari lists a dataset only if its ID equals its relative path."""
    target = _to_absolute_path(target)
    if not re.fullmatch(r"[-\w]+-v\d+", target.name):
        suggested_name = re.sub(r"[^-\w]", "_", target.name) or "data"
        suggested_name += "" if re.search(r".-v\d+$", suggested_name) else "-v0"
        raise UsageError(
            f"{target}: expected a directory name like name-v0, of letters, digits, _ and -, as Minari "
            f"requires. Write to {target.parent / suggested_name}."
        )
    namespace = "/".join(
        reversed([directory.name for directory in target.parents[: _count_namespace_levels(target, original_id)]])
    )
    if namespace and not re.fullmatch(r"[-\w][-\w/]*[-\w]", namespace):
        raise UsageError(
            f"{target}: {namespace!r} is not a valid Minari namespace; expected two or more letters, digits, _ "
            "or -. Choose another path."
        )
    return f"{namespace}/{target.name}" if namespace else target.name


def _count_namespace_levels(target: Path, original_id: Any) -> int:
    """Return how many of the parent directories of `target` are namespaces."""
    if is_local(target):
        root = _to_absolute_path(Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser())
        if root in target.parents:
            return target.parents.index(root)
        has_namespace_file = [
            (directory / _NAMESPACE_FILE).exists() for directory in target.parents[:_MAX_NAMESPACE_DEPTH]
        ]
        if any(has_namespace_file):
            return len(has_namespace_file) - has_namespace_file[::-1].index(True)
    original_namespaces = tuple(original_id.split("/")[:-1]) if isinstance(original_id, str) else ()
    return (
        len(original_namespaces)
        if original_namespaces and target.parent.parts[-len(original_namespaces) :] == original_namespaces
        else 0
    )


def get_datasets_root(target: Path, dataset_id: str) -> Path:
    return _to_absolute_path(target).parents[dataset_id.count("/")]


def _to_absolute_path(path: Path) -> Path:
    """Return `path` as an absolute path. Unlike `resolve`, this does not follow symbolic links."""
    return Path(os.path.abspath(path)) if is_local(path) else path
