"""The file and directory names of a TFDS dataset."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlds_builders.errors import DataError, UsageError
from rlds_builders.formats.dataset_names import as_tfds_name, is_tfds_name, is_version
from rlds_builders.option_syntax import format_flag_name
from rlds_builders.rlds.containers import FILE_FORMATS, TFRECORD
from rlds_builders.rlds.feature_parser import parse_features
from rlds_builders.storage.typed_json import read_json

INFO_FILE = "dataset_info.json"
FEATURES_FILE = "features.json"
METADATA_FILE = "metadata.json"
MANIFEST_FILE = "rlds_builders.json"
CHUNKS_FILE = "rlds_builders_chunks.json"
LINEAGE_FILE = ".lineage.json"  # Hidden, so that `push` omits this file, which describes local files.
INDEX_DIRECTORY = "index"
DEFAULT_VERSION = "1.0.0"
# `SHARD_TEMPLATE` omits the shard count, so that a dataset can grow without renaming its shards.
SHARD_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_INDEX}"
TFDS_SHARD_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


def get_file_format(info: Mapping[str, Any]) -> str:
    if (file_format := info.get("fileFormat", TFRECORD)) not in FILE_FORMATS:
        raise DataError(
            f"expected the file format {' or '.join(FILE_FORMATS)}, found {file_format}. Rebuild the dataset "
            "with one of those as file_format."
        )
    return file_format


def format_shard_name(
    info: Mapping[str, Any], split: str, shard_index: int, template: str = SHARD_TEMPLATE, shard_count: int = 0
) -> str:
    """Return the file name of shard `shard_index` of `split`. `info` needs only the keys `name` and `fileFormat`."""
    values = {"DATASET": info["name"], "SPLIT": split, "FILEFORMAT": info.get("fileFormat", TFRECORD)}
    values |= {"SHARD_INDEX": f"{shard_index:05}"}
    values |= {"NUM_SHARDS": f"{shard_count:05}", "SHARD_X_OF_Y": f"{shard_index:05}-of-{shard_count:05}"}
    name = re.sub(r"\{(\w+)\}", lambda match: values.get(match[1], match[0]), template)
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise DataError(
            f"expected shards inside the dataset's directory, found the name {name!r}. Correct the name and "
            f"filepathTemplate keys in {INFO_FILE}."
        )
    return name


def format_index_name(split: str, shard_index: int) -> str:
    return f"{INDEX_DIRECTORY}/{split}-{shard_index:05}.npy"


def list_index_names(directory: Path) -> set[str]:
    """Return the names of the index files in `directory`.

    This function uses only `iterdir`, because remote storage caches listings and reuses them for later metadata
    requests.
    """
    has_index_directory = any(file.name == INDEX_DIRECTORY and file.is_dir() for file in directory.iterdir())
    return (
        {f"{INDEX_DIRECTORY}/{file.name}" for file in (directory / INDEX_DIRECTORY).iterdir()}
        if has_index_directory
        else set()
    )


def get_frame_index_path(index_path: Path) -> Path:
    return index_path.with_suffix(".addresses")


def require_split_name(split: str) -> None:
    if not re.fullmatch(r"[\w-]+", split) or split.lower() == "all":
        raise DataError(f"{split!r} is not a valid split name: use letters, digits, '_' and '-', and not 'all'.")


def resolve_target_directory(target: Path) -> Path:
    """Return the version directory to write. `target` is that directory or its parent, the dataset directory."""
    directory = target if is_version(target.name) else target / DEFAULT_VERSION
    name = directory.absolute().parent.name
    if not is_tfds_name(name):
        advice = f" To write another format, specify it with {format_flag_name('to')}." if "." in name else ""
        raise UsageError(
            f"{target}: TFDS uses the directory name {name!r} as the dataset name, which must consist of "
            "lower-case letters, digits and '_', and start with a letter. Try "
            f"{directory.parent.parent / as_tfds_name(name)}.{advice}"
        )
    return directory


def find_version_directories(path: Path) -> list[Path]:
    """Return `[path]` if `path` is a version directory, or else the newest version under `path` or each config."""
    # Hugging Face's `save_to_disk` also writes a dataset_info.json, beside a state.json.
    if (path / FEATURES_FILE).exists() or ((path / INFO_FILE).exists() and not (path / "state.json").exists()):
        return [path]
    if newest_version := _find_newest_version(path):
        return [newest_version]
    config_versions = [
        newest_version
        for config_directory in sorted(path.iterdir())
        if config_directory.is_dir() and (newest_version := _find_newest_version(config_directory))
    ]
    # Exclude datasets that are not configs, because such a dataset may be the output of converting `path` itself.
    return [
        directory
        for directory in config_versions
        if read_json(directory / INFO_FILE).get("configName") == directory.parent.name
    ]


def list_version_subdirectories(path: Path) -> list[Path]:
    return [directory for directory in path.iterdir() if is_version(directory.name) and directory.is_dir()]


def list_dataset_files(directory: Path) -> set[str]:
    """Return the file names of the dataset in `directory`: its metadata files and listed shards.

    The names include the next shard of each split, which a killed writer may have left.
    """
    info = read_json(directory / INFO_FILE)
    names = {INFO_FILE, FEATURES_FILE, METADATA_FILE, MANIFEST_FILE, CHUNKS_FILE}
    names |= {f".{name}" for name in names}  # Temporary files that a killed recorder may leave.
    names.add(LINEAGE_FILE)
    if info.get("redistributionInfo", {}).get("license"):
        names.add("LICENSE")
    with suppress(DataError):
        slots = parse_features(read_json(directory / FEATURES_FILE)).slots
        names |= {slot.labels_file for slot in slots if slot.labels_file}
    for split in info.get("splits", []):
        template, shard_count = split.get("filepathTemplate", TFDS_SHARD_TEMPLATE), len(split.get("shardLengths", []))
        for shard_index in range(shard_count + 1):
            names.add(format_shard_name(info, split["name"], shard_index, template, shard_count))
            index_file = format_index_name(split["name"], shard_index)
            names |= {index_file, get_frame_index_path(Path(index_file)).as_posix()}
    return names


def _find_newest_version(path: Path) -> Path | None:
    versions = [directory for directory in list_version_subdirectories(path) if (directory / INFO_FILE).exists()]
    return max(
        versions, key=lambda directory: [int(component) for component in directory.name.split(".")], default=None
    )


def resolve_source_directory(path: Path) -> Path:
    """Return the one version directory at or under `path`. Among several configs, TFDS's default config is used."""
    directories = find_version_directories(path) if path.is_dir() else []
    if not directories:
        raise DataError(
            f"{path}: expected a TFDS directory, found no {INFO_FILE} or {FEATURES_FILE} in or under it. Pass the "
            "directory that contains those files, or copy them again."
        )
    if len(directories) > 1 and (defaults_path := path / ".config" / METADATA_FILE).exists():
        default_config = read_json(defaults_path).get("default_config_name")
        directories = [directory for directory in directories if directory.parent.name == default_config] or directories
    if len(directories) > 1:
        raise UsageError(
            f"{path} contains several datasets. Specify one: "
            f"{', '.join(str(candidate.parent) for candidate in directories)}."
        )
    return directories[0]


def find_dataset_root(path: Path) -> Path | None:
    """Return the version directory of the dataset at `path`, or None if there is none."""
    return resolve_source_directory(path) if path.is_dir() and find_version_directories(path) else None


def choose_version_directory(original_path: Path, target: Path) -> Path:
    """Return the version directory at or under `target` for a copy of the dataset at `original_path`."""
    if is_version(target.name) or (target / INFO_FILE).exists():
        return target
    return target / (original_path.name if is_version(original_path.name) else DEFAULT_VERSION)


def count_episodes(directory: Path) -> int | None:
    try:
        return sum(
            int(record_count)
            for split in read_json(directory / INFO_FILE)["splits"]
            for record_count in split["shardLengths"]
        )
    except (DataError, KeyError, TypeError, ValueError):
        return None
