"""Discovery and selection of shard files, whose names end like `-00003-of-00050`."""

import re
from pathlib import Path

from rlds_builders.errors import DataError, UsageError
from rlds_builders.formats.shard_names import ShardSelection, format_shard_name, parse_shard_selection
from rlds_builders.option_syntax import format_options
from rlds_builders.storage.directory_listing import to_natural_sort_key

_NUMBERED_PATTERN = re.compile(
    r"(?P<prefix>.*)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})(?P<suffix>(\.tfrecords?)?(\.gz)?)"
)
_UNNUMBERED_PATTERN = re.compile(r".*\.tfrecords?(\.gz)?")
_MAX_DEPTH = 6  # The directory depth of the RL Unplugged bucket.


def find_first_shard_directory(directory: Path) -> Path | None:
    """Descend from `directory` into each first subdirectory, and return the first directory with shards, or None."""
    for _ in range(_MAX_DEPTH):
        shards, subdirectories = _list_entries(directory)
        if shards or not subdirectories:
            return directory if shards else None
        directory = subdirectories[0]
    return None


def find_shards(path: Path, selection: ShardSelection | None) -> list[Path]:
    """Return the shards at `path` that `selection` selects, including missing shards that the file names imply."""
    if not path.is_dir():
        if selection is not None:
            raise UsageError(f"shards requires a directory, but {path} is a file. Pass its directory.")
        return [path]
    if ((directory := _find_single_shard_directory(path)) / "dataset_info.json").exists():
        raise UsageError(f"{path} contains TFDS datasets. Pass the path of one, such as {directory}.")
    shards = _list_entries(directory)[0]
    unnumbered_shards = [shard for shard in shards if not _NUMBERED_PATTERN.fullmatch(shard.name)]
    if unnumbered_shards and selection is not None:
        raise UsageError(
            f"shards requires numbered files, but {unnumbered_shards[0]} has no shard number. Select it by name "
            f"with {format_options({'files': unnumbered_shards[0].name})}."
        )
    matches = filter(None, (_NUMBERED_PATTERN.fullmatch(shard.name) for shard in shards))
    shard_name_templates = dict.fromkeys((match["prefix"], int(match["count"]), match["suffix"]) for match in matches)
    expected_paths = [
        shards[0].with_name(format_shard_name(prefix, shard_number, shard_count) + suffix)
        for prefix, shard_count, suffix in shard_name_templates
        for shard_number in (range(shard_count) if selection is None else parse_shard_selection(selection, shard_count))
    ]
    return (
        expected_paths
        if selection is not None
        else sorted({*expected_paths, *shards}, key=lambda shard: to_natural_sort_key(shard.name))
    )


def _find_single_shard_directory(path: Path) -> Path:
    """Return the directory of shards at or below `path`. Raise `UsageError` if there are several.

    Two games or tasks may have the same fields, so a schema check would not detect a mix of their shards.
    """
    directory = path
    for _ in range(_MAX_DEPTH):
        shards, subdirectories = _list_entries(directory)
        if shards:
            return directory
        dataset_directories = [
            subdirectory for subdirectory in subdirectories if find_first_shard_directory(subdirectory)
        ]
        if len(dataset_directories) > 1:
            raise UsageError(
                f"{directory} contains several datasets. Pass the path of one: "
                f"{', '.join(dataset_directory.name for dataset_directory in dataset_directories)}."
            )
        if not dataset_directories:
            break
        directory = dataset_directories[0]
    raise DataError(
        f"{path}: the directory contains no file named like train-00000-of-00100. Pass a shard, or the directory "
        "that contains the shards."
    )


def _list_entries(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the shards in `directory` and, if it has none, its subdirectories. Hidden entries are skipped."""
    entries = sorted(
        (entry for entry in directory.iterdir() if entry.name[0] != "."),
        key=lambda entry: to_natural_sort_key(entry.name),
    )
    shards = [
        entry
        for entry in entries
        if _NUMBERED_PATTERN.fullmatch(entry.name) or _UNNUMBERED_PATTERN.fullmatch(entry.name)
    ]
    return shards, [] if shards else [entry for entry in entries if entry.is_dir()]
