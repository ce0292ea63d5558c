"""Sources for data in no declared format: a container of arrays, and a mapping from its keys to episode fields."""

from pathlib import Path

from rlds_builders.converters.arrays.declared_rate import RATE_KEYS, RATE_SECTIONS, find_metadata_rate
from rlds_builders.formats.component_metadata import list_component_metadata
from rlds_builders.formats.registry import DerivedMetadata, Format
from rlds_builders.formats.source_info import SourceInfo

OPEN_ARRAYS = f"{__name__}.source_factory:open_arrays"
FILES, SIDECARS = PER_EPISODE_KEYS = "files", "sidecars"  # The metadata entries that can name individual episodes.


def _has_episode_entries(info: SourceInfo) -> bool:
    has_demo_layout = any(isinstance(layout, dict) and "demos" in layout for layout in info.provenance.layouts.values())
    return has_demo_layout or any(
        key in section for section in list_component_metadata(info.metadata) for key in PER_EPISODE_KEYS
    )


EPISODE_ENTRIES = DerivedMetadata(_has_episode_entries, f"{__name__}.derived_metadata:remove_excluded_entries")
# The rate entries are stale only while the rate in `info.metadata` differs from `schema.fps`. Earlier releases stored
# stale entries after `every`, often without a rate to regenerate them from, so `verify` accepts them.
_DECLARED_RATE = DerivedMetadata(
    lambda info: find_metadata_rate(info.metadata) not in (None, info.schema.fps),
    f"{__name__}.derived_metadata:regenerate_declared_rate",
    optional_keys=tuple(f"{section}/{key}" for section in RATE_SECTIONS for key in RATE_KEYS),
)


def _is_zarr(path: Path) -> bool:
    from rlds_builders.converters.arrays import file_discovery
    from rlds_builders.storage.zarr_arrays import is_zarr

    return is_zarr(path) or (
        path.is_dir()
        and file_discovery.contains_data_files(path, file_discovery.list_zarr_stores)
        and not file_discovery.find_episode_files(path)
    )


FORMATS = [
    Format(
        "zarr",
        OPEN_ARRAYS,
        None,
        _is_zarr,
        fallback=True,
        holds="Zarr 2 or 3 with any keys, as a directory or a zip file.",
        # `derived_metadata` applies to sources of any format, so hdf5 registers `EPISODE_ENTRIES` for both formats.
        derived_metadata=_DECLARED_RATE,
    ),
]
