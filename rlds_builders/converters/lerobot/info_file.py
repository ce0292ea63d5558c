"""Building an export's info.json. Entries of the original LeRobot dataset are kept if they are still valid."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlds_builders.converters.lerobot import INFO_FILE
from rlds_builders.converters.lerobot.layout import FILES_PER_CHUNK, VERSIONS, LeRobotLayout
from rlds_builders.converters.lerobot.task_tables import find_lerobot_info
from rlds_builders.errors import UsageError
from rlds_builders.formats.source import Source
from rlds_builders.option_syntax import format_flag_name
from rlds_builders.storage import typed_json

_VERSION_2_KEYS = ("total_videos", "total_chunks")
_VERSION_3_DEFAULTS = {"data_files_size_in_mb": 100, "video_files_size_in_mb": 200}


@dataclass(frozen=True)
class VersionChoice:
    layout_version: str  # A key of `VERSIONS`.
    codebase_version: str
    is_source_version: bool  # Whether the source has the same `codebase_version`.
    is_default: bool  # Whether no version was requested.


def choose_version(source: Source, requested_version: str | None) -> VersionChoice:
    """Resolve `requested_version`. None selects the LeRobot version of `source` or of its origin, or else 3.0."""
    info_file: Path = source.path / INFO_FILE
    source_version = (
        str(typed_json.read_json(info_file).get("codebase_version", "v3.0")) if info_file.is_file() else None
    )
    source_version = source_version or get_metadata_version(source)
    if requested_version is None:
        return VersionChoice("2.1" if source_version.startswith("v2.") else "3.0", source_version, True, True)
    version = next(
        (candidate for candidate in VERSIONS if requested_version.removeprefix("v") in (candidate, candidate[0])), None
    )
    if version is None:
        raise UsageError(f"version must be {' or '.join(VERSIONS)}; got {requested_version!r}.")
    return VersionChoice(version, f"v{version}", source_version == f"v{version}", False)


def get_metadata_version(source: Source) -> str:
    """Return `codebase_version` from the metadata of `source`. An export to another version does not update it."""
    return str(find_lerobot_info(source.info.metadata).get("codebase_version", "v3.0"))


def get_frame_rate(source: Source) -> float:
    fps = source.schema.fps or source.info.metadata.get("fps")
    if not isinstance(fps, int | float) or not 0 < fps < math.inf:
        raise UsageError(
            f"LeRobot requires a positive frame rate, but the source's fps is {fps!r}. Pass {format_flag_name('fps')}."
        )
    return int(fps) if fps == int(fps) else fps


def build_info(
    original_info: Mapping[str, Any], layout: LeRobotLayout, entries: Mapping[str, Any], is_copy: bool
) -> dict[str, Any]:
    """Return `original_info` updated with `entries`: the export's version, counts, frame rate, splits and features."""
    file_layout, episode_count = layout.file_layout, entries["total_episodes"]
    info: dict[str, Any] = dict(original_info) or {"codebase_version": None, "robot_type": None}
    # A float `fps` such as 30.0 is kept only if `is_copy`, because LeRobot's video encoder requires an integer.
    if is_copy and info.get("fps") == entries["fps"]:
        entries = {**entries, "fps": info["fps"]}
    info |= entries
    info |= {"chunks_size": FILES_PER_CHUNK, "data_path": file_layout.data_path}
    info["video_path"] = file_layout.video_path if layout.videos or original_info.get("video_path") else None
    if file_layout.shares_files:
        info |= {key: info.get(key, default) for key, default in _VERSION_3_DEFAULTS.items()}
    else:
        info |= {
            "total_videos": episode_count * len(layout.videos),
            "total_chunks": -(-episode_count // FILES_PER_CHUNK),
        }
    obsolete_keys = _VERSION_2_KEYS if file_layout.shares_files else _VERSION_3_DEFAULTS
    return {key: value for key, value in info.items() if key not in obsolete_keys}
