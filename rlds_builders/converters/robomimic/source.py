"""The source for one robomimic file, or for a directory of them such as a LIBERO suite."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rlds_builders.building.execution import DEFAULT_EXECUTION, Execution
from rlds_builders.building.source_factory import open_files
from rlds_builders.converters.arrays import FILES, file_metadata
from rlds_builders.converters.arrays.channel_order import FrameDecoder
from rlds_builders.converters.arrays.demo_inference import DemoInference, require_keys
from rlds_builders.converters.arrays.demo_listing import DemoListing
from rlds_builders.converters.arrays.demo_scan import DemoScan, scan_demos
from rlds_builders.converters.arrays.demo_trees import DemoLocation, open_hdf5
from rlds_builders.converters.arrays.inferred_source import InferredDemoSource
from rlds_builders.converters.arrays.role_mapping import ArrayMapping
from rlds_builders.converters.robomimic import MASK_FIELDS, MASKS, SUFFIXES
from rlds_builders.converters.robomimic.demo_file import DATA, DemoFile, list_demo_files, read_demo_file
from rlds_builders.errors import DataError, UsageError
from rlds_builders.formats.diagnostics import Diagnostic
from rlds_builders.formats.key_aliases import EPISODE_INSTRUCTION_PATH, UNASSIGNED_SPLIT
from rlds_builders.formats.key_options import KeyOption, to_pattern_list
from rlds_builders.formats.metadata_merge import factor_common_metadata, get_control_frequency
from rlds_builders.formats.provenance import Provenance
from rlds_builders.formats.source_info import SourceInfo
from rlds_builders.option_syntax import format_options
from rlds_builders.storage.file_versions import FileSnapshot


class RobomimicSource(InferredDemoSource):
    """Reads robomimic demos.

    `mask` selects the demos in that mask. `constants` and `ignore` are as in `open_arrays`.
    """

    def __init__(
        self,
        path: Path,
        *,
        mask: str | None = None,
        constants: KeyOption = None,
        ignore: KeyOption = None,
        skip_bad: bool = False,
        execution: Execution = DEFAULT_EXECUTION,
    ) -> None:
        ignore_patterns = to_pattern_list(ignore)
        mapping = ArrayMapping(constants=to_pattern_list(constants), ignore=ignore_patterns, default_observation="none")
        snapshot = FileSnapshot(list_demo_files(path))
        if not (paths := snapshot.files):
            raise DataError(
                f"{path}: the directory contains no {' or '.join(SUFFIXES)} files. Pass a robomimic file, or a "
                "directory that contains such files."
            )
        read_one_file = partial(read_demo_file, ignore_patterns=ignore_patterns)
        files, skip_reasons = (
            open_files(paths, read_one_file, skip_bad) if path.is_dir() else ([read_one_file(path)], [])
        )
        file_names = file_metadata.get_file_names(paths, path) if paths[1:] else {paths[0]: ""}
        masks_by_file = {file.path: file.masks for file in files}
        locations_by_file = {
            file.path: [
                DemoLocation(file.path, f"{DATA}/{demo_name}", f"{file_names[file.path]}/{demo_name}".lstrip("/"))
                for demo_name in file.demo_names
                if mask is None or demo_name in masks_by_file[file.path].get(str(mask), ())
            ]
            for file in files
        }
        listing = DemoListing(path, paths, locations_by_file, skip_reasons, skip_bad)
        if not listing.locations:
            mask_names = (
                ", ".join(dict.fromkeys(name for file_masks in masks_by_file.values() for name in file_masks)) or "none"
            )
            raise UsageError(f"{path}: {format_options({'mask': mask})} selects no demo. The masks are: {mask_names}.")
        scans = listing.remove_failures(
            scan_demos(listing.locations, open_hdf5, mapping, execution, detect_images=False)
        )
        require_keys(path, mapping, scans, [key for file in files for key in file.ignored_keys])
        _add_implied_fields(scans, files, masks_by_file)
        metadata = factor_common_metadata({file_names[file.path]: file.metadata for file in files}, FILES)
        inference = DemoInference(listing, scans, mapping, FrameDecoder())
        super().__init__(inference, open_hdf5, metadata=metadata, snapshot=snapshot)
        rates = {get_control_frequency(file.metadata.get("env_args")) for file in files}
        schema = self.schema.with_fps(rates.pop() if len(rates) == 1 else None)
        self.info = self._add_mask_splits().replace(schema=schema)
        is_unmodified = len(paths) == 1 and mask is None and not ignore and not listing.skip_reasons
        layouts = {"robomimic": self._describe_layout(files[0], is_unmodified)}
        self.info = self.info.replace(provenance=Provenance(layouts, intact=is_unmodified))

    def _add_mask_splits(self) -> SourceInfo:
        """Return `self.info` with splits from the masks `train` and `valid`.

        Demos in neither mask are in `UNASSIGNED_SPLIT`.
        """

        def get_mask(mask_name: str) -> Any:
            return np.array([scan.implied_fields.get(f"{MASK_FIELDS}/{mask_name}", False) for scan in self.scans])

        notes: list[Diagnostic | str] = []
        is_train, is_validation = get_mask("train"), get_mask("valid")
        if (is_in_both := is_train & is_validation).any():
            split = "valid" if (is_train & ~is_validation).any() else "train"
            is_train, is_validation = (
                (is_train & ~is_in_both, is_validation) if split == "valid" else (is_train, is_validation & ~is_in_both)
            )
            notes.append(
                f"{is_in_both.sum()} demos are in both the masks train and valid. They are assigned only to the split "
                f"{split}."
            )
        if not is_train.any():
            is_train = ~is_validation
        membership_by_split = {"train": is_train, "valid": is_validation, UNASSIGNED_SPLIT: ~is_train & ~is_validation}
        splits = {name: np.flatnonzero(is_member) for name, is_member in membership_by_split.items() if is_member.any()}
        if UNASSIGNED_SPLIT in splits:
            unassigned_count = len(splits[UNASSIGNED_SPLIT])
            notes.append(
                f"{unassigned_count} demos are in neither the mask train nor valid. They are assigned to the split "
                f"{UNASSIGNED_SPLIT}."
            )
        if MASKS in self.info.metadata:
            message = f"Each episode's masks are under {MASK_FIELDS}. To convert only one mask, pass {{remedy}}."
            notes.append(Diagnostic(message, {"mask": "NAME"}))
        return self.info.replace(splits=splits).add_notes(notes)

    def _describe_layout(self, file: DemoFile, is_intact: bool) -> dict[str, Any]:
        """Return the storage details of `file` that the schema omits.

        Per-demo entries are included only if `is_intact`.
        """
        layout: dict[str, Any] = {"steps": dict(self.key_map.steps), "episode": dict(self.key_map.episode)}
        return layout | {"groups": file.groups} | self._describe_demos() if is_intact else layout


def _add_implied_fields(scans: Sequence[DemoScan], files: Sequence[DemoFile], masks: dict[Path, Any]) -> None:
    """Add each demo's instruction and its membership in each of `masks` to its scan, as episode fields."""
    instructions = {file.path: file.instruction for file in files}
    mask_names = list(dict.fromkeys(name for file_masks in masks.values() for name in file_masks))
    for scan in scans:
        path, demo_name = scan.location.file, scan.location.group.removeprefix(f"{DATA}/")
        if instructions[path]:
            scan.implied_fields.setdefault(EPISODE_INSTRUCTION_PATH, instructions[path])
        scan.implied_fields |= {f"{MASK_FIELDS}/{name}": demo_name in masks[path].get(name, ()) for name in mask_names}
