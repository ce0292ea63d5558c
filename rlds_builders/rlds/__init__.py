"""RLDS as TFDS stores it: one `tf.train.Example` per episode, in TFRecord or ArrayRecord shards."""

import re
from pathlib import Path

from rlds_builders.formats.registry import DEFAULT_FORMAT, DirectoryFormat, Format
from rlds_builders.rlds.containers import FILE_FORMATS
from rlds_builders.rlds.dataset_paths import (
    INFO_FILE,
    METADATA_FILE,
    choose_version_directory,
    count_episodes,
    find_dataset_root,
    find_version_directories,
    list_dataset_files,
    list_version_subdirectories,
)


def _is_rlds_directory(path: Path) -> bool:
    """Return whether `path` contains RLDS. Shards alone suffice, so that opening reports the missing JSON file."""
    return path.is_dir() and (
        bool(find_version_directories(path)) or any(map(_has_shards, [path, *list_version_subdirectories(path)]))
    )


def _has_shards(directory: Path) -> bool:
    return any(
        re.fullmatch(rf".+-.+\.({'|'.join(FILE_FORMATS)})-\d+(-of-\d+)?", file.name) for file in directory.iterdir()
    )


FORMATS = [
    Format(
        DEFAULT_FORMAT,
        f"{__name__}.source:open_rlds",
        f"{__name__}.sink:RldsSink",
        _is_rlds_directory,
        folder=DirectoryFormat(
            list_dataset_files, (INFO_FILE, METADATA_FILE), find_dataset_root, choose_version_directory, count_episodes
        ),
        append=f"{__name__}.append_sink:append_to_rlds",
        opens_in_tfds=True,
    )
]
