"""LeRobot datasets, versions 2 and 3: Parquet tables, with cameras stored as videos or as embedded images."""

from pathlib import Path
from typing import Any

from rlds_builders.converters.lerobot.hub_tag import read_hub_tag
from rlds_builders.formats.registry import DerivedMetadata, DirectoryFormat, Format

INFO_FILE = "meta/info.json"
EXPORT_MANIFEST_FILE = "meta/rlds_builders/record"
EXTRAS_KEY = "lerobot"


def _is_lerobot_dataset(path: Path) -> bool:
    return path.is_dir() and (path / INFO_FILE).is_file()


def list_exported_files(path: Path) -> set[str]:
    """Return the file names in the export manifest at `path`, or an empty set for a third-party dataset.

    A third-party dataset is never replaced, because rewriting it could convert its videos to images.
    """
    from rlds_builders.formats.export_manifest import ExportManifest

    manifest_file = path / EXPORT_MANIFEST_FILE
    return (
        set(ExportManifest.loads(manifest_file.read_bytes()).field_locations["files"])
        if manifest_file.exists()
        else set()
    )


def _has_lerobot_metadata(info: Any) -> bool:
    from rlds_builders.converters.lerobot.task_tables import find_lerobot_info

    return bool(find_lerobot_info(info.metadata))


def _has_unpruned_tasks(info: Any) -> bool:
    """Return whether `info` may be from release 0.2.0, which wrote no `EXTRAS_KEY` and did not prune the task table."""
    return EXTRAS_KEY not in info.metadata and not info.provenance.intact


_SOURCE, _SINK = f"{__name__}.split_reader:open_lerobot", f"{__name__}.sink:LeRobotSink"
FORMATS = [
    Format(
        "lerobot",
        _SOURCE,
        _SINK,
        _is_lerobot_dataset,
        folder=DirectoryFormat(list_exported_files, ("info.json",), read_hub_tag=read_hub_tag),
        export=f"{__name__}.export_reader:LeRobotExportReader",
        derived_metadata=DerivedMetadata(
            _has_lerobot_metadata,
            regenerate=f"{__name__}.derived_metadata:regenerate_metadata",
            merge=f"{__name__}.derived_metadata:merge_metadata",
            optional_keys=(EXTRAS_KEY,),
            regenerate_appended=f"{__name__}.derived_metadata:regenerate_appended_metadata",
            is_stored_stale=_has_unpruned_tasks,
        ),
    )
]
