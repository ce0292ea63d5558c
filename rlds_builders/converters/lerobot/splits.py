"""Storing each split of an export as a separate LeRobot dataset.

LeRobot trains on every episode of a dataset and ignores the splits in info.json. Therefore `train` is the target
directory itself, and each other split is a subdirectory of `splits`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rlds_builders.converters.lerobot import EXPORT_MANIFEST_FILE, INFO_FILE
from rlds_builders.episodes.schema import Array
from rlds_builders.errors import DataError, UsageError
from rlds_builders.option_syntax import format_flags
from rlds_builders.storage import typed_json

SPLITS_DIRECTORY = "splits"
_MAX_NAME_LENGTH = 64


@dataclass(frozen=True)
class SplitDataset:
    """One split of an export."""

    name: str
    prefix: str  # The prefix of the split's file names in the target: "", or for example "splits/val/".
    indices: Array  # The source indices of the split's episodes, in write order.
    row_counts: Array  # Per episode. LeRobot does not load an episode without rows.

    @property
    def episode_count(self) -> int:
        return int(np.count_nonzero(self.row_counts))

    @property
    def row_count(self) -> int:
        return int(self.row_counts.sum())


def plan_split_datasets(splits: Mapping[str, Array], row_counts: Array) -> list[SplitDataset]:
    """Return a dataset for each of `splits` that has episodes.

    The target directory stores `train` or, if there is none, the first split whose `row_counts` are not all zero.
    """
    splits = {name: np.sort(indices) for name, indices in splits.items() if len(indices)}
    root_split_name = (
        "train" if "train" in splits else next((name for name in splits if row_counts[splits[name]].any()), None)
    )
    if root_split_name is None or not row_counts[splits[root_split_name]].any():
        location = f" in the split {root_split_name}" if root_split_name and len(splits) > 1 else ""
        raise DataError(
            f"no step{location} has an action; expected at least one, because LeRobot stores one row per "
            "action. Select episodes with actions, or use another output format."
        )
    datasets, used_names = [], set()
    for name, indices in splits.items():
        directory_name = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:_MAX_NAME_LENGTH] or "_"
        while directory_name.lower() in used_names:  # Some file systems ignore case.
            directory_name += "_"
        used_names.add(directory_name.lower())
        prefix = "" if name == root_split_name else f"{SPLITS_DIRECTORY}/{directory_name}/"
        datasets.append(SplitDataset(name, prefix, indices, row_counts[indices]))
    return datasets


def list_split_directories(directory: Path) -> list[Path]:
    """Return the directories of the other splits of the LeRobot dataset in `directory`."""
    children = (directory / SPLITS_DIRECTORY).iterdir() if (directory / SPLITS_DIRECTORY).is_dir() else ()
    return sorted(child for child in children if (child / INFO_FILE).is_file())


def require_export_root(path: Path) -> None:
    """Raise `UsageError` if `path`, the target of `append`, is the dataset of one split inside an export."""
    export_root = path.parent.parent
    if (
        path.parent.name == SPLITS_DIRECTORY
        and (export_root / EXPORT_MANIFEST_FILE).exists()
        and not (path / EXPORT_MANIFEST_FILE).exists()
    ):
        name = next(iter(typed_json.read_json(path / INFO_FILE).get("splits") or ()), path.name)
        raise UsageError(
            f"{path} is the split {name} of the export {export_root}, whose splits are written together. Append to "
            f"{export_root} with {format_flags(into=name)}."
        )


def remove_split_prefix(name: str) -> str:
    """Return the file name `name` relative to the dataset of its split."""
    return re.sub(rf"^{SPLITS_DIRECTORY}/[^/]+/", "", name)
