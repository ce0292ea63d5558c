"""robomimic's HDF5, which LIBERO, robosuite, MimicGen, RoboCasa and Isaac Lab also write."""

from pathlib import Path

import numpy as np

from rlds_builders.episodes.headers import count_actions
from rlds_builders.formats.component_metadata import list_component_metadata
from rlds_builders.formats.registry import DerivedMetadata, Format, probe_data_files
from rlds_builders.formats.source_info import SourceInfo

SUFFIXES = (".hdf5", ".h5")
TOTAL, MASKS = "total", "masks"  # Metadata entries: the total action count, and each mask's demo names.
MASK_FIELDS = f"episode_metadata/{MASKS}"


def _is_robomimic(path: Path) -> bool:
    from rlds_builders.converters.robomimic.demo_file import contains_demos

    return probe_data_files(path, SUFFIXES, contains_demos)


def _is_from_robomimic(info: SourceInfo) -> bool:
    has_origin = info.provenance.origin.get("format") == "robomimic"
    return has_origin or any("env_args" in section for section in list_component_metadata(info.metadata))


def _has_stale_metadata(info: SourceInfo) -> bool:
    """Return whether `total` or the masks in `info` cover demos excluded by `mask` or by an earlier release."""
    if "mask" in info.provenance.origin.get("options", {}):
        return True
    if info.headers is None or TOTAL not in info.metadata:
        return False
    return not np.array_equal(info.metadata[TOTAL], count_actions(info.headers).sum())


FORMATS = [
    Format(
        "robomimic",
        f"{__name__}.source:RobomimicSource",
        f"{__name__}.sink:RobomimicSink",
        _is_robomimic,
        export=f"{__name__}.export_reader:RobomimicExportReader",
        derived_metadata=DerivedMetadata(
            _is_from_robomimic,
            f"{__name__}.derived_metadata:regenerate_metadata",
            is_stored_stale=_has_stale_metadata,
        ),
    )
]
