"""The source that reads one tree of arrays with arbitrary keys per episode."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from rlds_builders.building.execution import Execution
from rlds_builders.converters.arrays.autoreset import make_autoreset_error
from rlds_builders.converters.arrays.channel_order import FrameDecoder, choose_channel_order, describe_channel_orders
from rlds_builders.converters.arrays.containers import is_hdf5
from rlds_builders.converters.arrays.declared_rate import add_declared_rate
from rlds_builders.converters.arrays.demo_inference import DemoInference, require_keys
from rlds_builders.converters.arrays.demo_listing import DemoListing
from rlds_builders.converters.arrays.demo_scan import DemoScan, scan_demos
from rlds_builders.converters.arrays.demo_trees import ROOT_GROUP
from rlds_builders.converters.arrays.episode_trees import ContainerTreeOpener
from rlds_builders.converters.arrays.inferred_source import InferredDemoSource
from rlds_builders.converters.arrays.role_mapping import create_ambiguity_error
from rlds_builders.converters.arrays.sidecars import SidecarReader
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.schema import Array, Schema
from rlds_builders.errors import AmbiguousMappingError, DataError, add_error_context
from rlds_builders.formats.key_aliases import UNASSIGNED_SPLIT
from rlds_builders.formats.provenance import Provenance
from rlds_builders.formats.source_info import SourceInfo
from rlds_builders.storage.directory_listing import get_relative_path
from rlds_builders.storage.file_versions import FileSnapshot

_SPLIT_NAMES = {name: name for name in ("train", "val", "valid", "validation", "eval", "test")} | {"training": "train"}
# The layouts are separate so that a merge keeps `KEYS_LAYOUT` even if its inputs differ in `FILES_LAYOUT`.
KEYS_LAYOUT, FILES_LAYOUT = "hdf5", "hdf5 files"


class MultipleEpisodesError(AmbiguousMappingError):
    """A file that was read as one episode has a flag or a key that may mark several."""


class TreeSource(InferredDemoSource):
    """Reads the demos in `listing`, inferring their fields, rate, channel order and splits.

    `outer_keys` are the ignored keys outside the episodes. `sidecars` is None for arrays in memory.
    """

    def __init__(
        self,
        listing: DemoListing,
        opener: ContainerTreeOpener,
        sidecars: SidecarReader | None,
        execution: Execution,
        *,
        outer_keys: Iterable[str],
        metadata: dict[str, Any],
        snapshot: FileSnapshot | None,
    ) -> None:
        mapping, path = opener.mapping, listing.path
        scan_results = scan_demos(listing.locations, opener, mapping, execution, detect_images=True)
        if mapping.episodes is None and mapping.autoreset is None and sidecars:
            scan_results = list(map(_reject_multiple_episodes, scan_results))
        scans = listing.remove_failures(scan_results)
        require_keys(path, mapping, scans, outer_keys)
        metadata = metadata | (sidecars.read_metadata(scans) if sidecars else {})
        with add_error_context(path):
            decoder = FrameDecoder(choose_channel_order(scans, mapping.channel_order))
        inference = DemoInference(listing, scans, mapping, decoder)
        self.roles = inference.roles
        super().__init__(inference, opener, metadata=metadata, snapshot=snapshot)
        self.info = self.info.replace(
            diagnostics=self.info.diagnostics.replace(inferred_options=self.roles.to_options())
        )
        self.info = add_declared_rate(self._add_channel_orders(), (scan.fps for scan in self.scans))
        if sidecars:
            self.info = self._add_directory_splits(mapping.directory_splits)
            if all(location.group == ROOT_GROUP and is_hdf5(location.file) for location in listing.locations):
                self.info = self.info.replace(provenance=Provenance(self._describe_layouts()))

    def read_batch(self, indices: Array, schema: Schema, threads: int) -> EpisodeBatch:
        """Return the episodes `indices`, with discount 0 where a terminal flag precedes the last row, as in Minari."""
        batch = super().read_batch(indices, schema, threads)
        if "discount" in batch.steps and "discount" not in self.key_map.steps:
            for index, start, length in zip(indices.tolist(), batch.starts, batch.lengths, strict=True):
                if terminal_rows := self.scans[index].terminal_rows:
                    batch.steps["discount"][
                        start + np.array([row for row in terminal_rows if row < length], np.int64)
                    ] = 0
        return batch

    def _describe_layouts(self) -> dict[str, Any]:
        """Return the provenance layouts from which the `hdf5` sink restores the original keys and files."""
        encodings = {self.key_map.steps[path]: encoding for path, encoding in self.describe_encodings().items()}
        layouts = {KEYS_LAYOUT: asdict(self.key_map) | {"encoded": encodings}}
        if not self.info.diagnostics.skipped:
            file_names = [get_relative_path(scan.location.file, self.path).as_posix() for scan in self.scans]
            layouts[FILES_LAYOUT] = self._describe_demos() | {
                "files": file_names if self.path.is_dir() else [self.path.name],
                "fps": self.schema.fps,
            }
        return layouts

    def _add_directory_splits(self, directory_splits: bool | None) -> SourceInfo:
        """Return `self.info` with the splits that directory names imply.

        A directory matches at any depth, as in `pick/val`.
        """
        split_names = infer_directory_splits([scan.location.file for scan in self.scans], self.path, directory_splits)
        if not split_names:
            return self.info
        splits = {name: np.flatnonzero(np.array(split_names) == name) for name in dict.fromkeys(split_names)}
        note = f"The directories {', '.join(name for name in splits if name != UNASSIGNED_SPLIT)} are the splits."
        note += f" Episodes in other directories are in the split {UNASSIGNED_SPLIT}." * (UNASSIGNED_SPLIT in splits)
        return self.info.replace(splits=splits).add_notes([note])

    def _add_channel_orders(self) -> SourceInfo:
        channel_orders = {
            path: "bgr" if encoding["bgr"] else "rgb" for path, encoding in self.describe_encodings().items()
        }
        metadata = self.info.metadata | ({"source_channel_order": channel_orders} if channel_orders else {})
        return self.info.replace(metadata=metadata).add_notes(describe_channel_orders(channel_orders))


def infer_directory_splits(files: Sequence[Path], root: Path, directory_splits: bool | None) -> list[str]:
    """Return the split of each of `files`, or [] if no directory under `root` is named like a split.

    Without a directory `train`, `directory_splits` is required, since `test` may be the name of a task.
    """
    split_names_by_file = (
        [_SPLIT_NAMES.get(name.lower()) for name in get_relative_path(file, root).parts[:-1]] for file in files
    )
    splits = [next(filter(None, split_names), UNASSIGNED_SPLIT) for split_names in split_names_by_file]
    if directory_splits is False or set(splits) <= {UNASSIGNED_SPLIT}:
        return []
    if "train" in splits:
        return splits
    if directory_splits is None:
        name = min(set(splits) - {UNASSIGNED_SPLIT})
        raise create_ambiguity_error(
            f"{root}: the directory {name!r} is named like a split, but there is no directory 'train'",
            [
                ({"directory_splits": True}, f"{name} is a split, and the other directories are train"),
                ({"directory_splits": False}, "all episodes are train"),
            ],
        )
    return ["train" if split == UNASSIGNED_SPLIT else split for split in splits]


def _reject_multiple_episodes(scan: DemoScan | DataError) -> DemoScan | DataError:
    """Return `scan`, or an ambiguity error if the scanned file or group appears to contain several episodes."""
    if isinstance(scan, DemoScan) and scan.has_multiple_episodes and scan.location.group == ROOT_GROUP:
        return create_ambiguity_error(
            f"{scan.location}: an ending flag or a boundary key marks several episodes in this file; expected one",
            [
                ({"episodes": ROOT_GROUP}, "each file is one episode"),
                ({"episodes": "rows"}, "each file has several consecutive episodes"),
            ],
            MultipleEpisodesError,
        )
    # ManiSkill's ending flags equal `success`, which can become false again within an episode.
    if isinstance(scan, DemoScan) and scan.has_inner_ending and "success" not in scan.array_types:
        return make_autoreset_error(f"{scan.location}: an ending flag is set before the last row; expected one episode")
    return scan
