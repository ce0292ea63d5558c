"""The contents of an existing LeRobot export that `append` preserves: video settings and the user's edits."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlds_builders.building.execution import SERIAL_EXECUTION
from rlds_builders.building.overwrite_policy import list_file_names
from rlds_builders.building.source_factory import open_source
from rlds_builders.converters.lerobot import EXPORT_MANIFEST_FILE, INFO_FILE, list_exported_files
from rlds_builders.converters.lerobot.camera_planning import VideoPlan
from rlds_builders.converters.lerobot.dataset_card import CARD_FILE, update_card
from rlds_builders.converters.lerobot.export_reader import LeRobotExportReader
from rlds_builders.converters.lerobot.extra_metadata import is_extra_file
from rlds_builders.converters.lerobot.layout import (
    COUNTER_KEYS,
    DATA_TABLE,
    FINAL_STEPS_TABLE,
    OTHER_FIELDS_TABLE,
    LeRobotLayout,
)
from rlds_builders.converters.lerobot.meta_files import MODALITY_FILE
from rlds_builders.converters.lerobot.splits import list_split_directories, remove_split_prefix
from rlds_builders.converters.lerobot.task_tables import find_lerobot_info, is_statistics_file
from rlds_builders.episodes import video
from rlds_builders.episodes.headers import count_actions
from rlds_builders.episodes.schema import Schema
from rlds_builders.episodes.video_cutting import find_video_reader
from rlds_builders.errors import UsageError
from rlds_builders.formats import registry
from rlds_builders.formats.export_manifest import ExportManifest
from rlds_builders.formats.restored_source import restore_export
from rlds_builders.formats.source import Source
from rlds_builders.storage import typed_json

# The entries of info.json that describe the data files. Users may edit any other entry.
_STRUCTURAL_KEYS = (
    *("codebase_version", "fps", "splits", "features", "chunks_size", "data_path", "video_path"),
    *("total_episodes", "total_frames", "total_tasks", "total_videos", "total_chunks", "discarded_episode_indices"),
)
_FILE_SIZE_DEFAULTS = {"data_files_size_in_mb": 100, "video_files_size_in_mb": 200}
_ROW_COUNTERS = set(COUNTER_KEYS) - {"timestamp"}
_ENCODER_OPTIONS = ("g", "crf", "preset")


class _EditedInfoReader(LeRobotExportReader):
    """Restores an export although descriptive entries of its info.json, such as `robot_type`, were edited."""

    def _has_matching_digest(self, layout: LeRobotLayout, manifest: ExportManifest) -> bool:
        info = typed_json.read_json(self.path / INFO_FILE)
        written_text = manifest.field_locations.get("info") or _rebuild_info_text(info, manifest)
        if layout.compute_digest(self.path, written_text.encode()) != manifest.field_locations["digest"]:
            return False
        return _extract_structure(info) == _extract_structure(json.loads(written_text))


def open_append_target(path: Path) -> tuple[Source, bool]:
    """Open the export at `path` for `append`, or raise `UsageError` if rewriting it would delete steps.

    Return the restored source, and whether info.json has edits that the source does not include.
    """
    for reader_class in (LeRobotExportReader, _EditedInfoReader):
        if isinstance(restored_source := restore_export(reader_class(path, SERIAL_EXECUTION)), Source):
            return restored_source, reader_class is _EditedInfoReader
    source = open_source(path, registry.get_format("lerobot"))
    if not (path / EXPORT_MANIFEST_FILE).exists():
        return source, False
    file_names = list_exported_files(path)
    manifest = ExportManifest.loads((path / EXPORT_MANIFEST_FILE).read_bytes())
    # The data files have their own `_ROW_COUNTERS` columns, so discarding the source's copies loses nothing.
    other_paths = set(manifest.field_locations["layout"]["others"])
    has_only_counters = other_paths == _ROW_COUNTERS and bool(find_lerobot_info(manifest.metadata))
    data_tables = (FINAL_STEPS_TABLE,) if has_only_counters else (FINAL_STEPS_TABLE, OTHER_FIELDS_TABLE)
    if tables := [table for table in data_tables if any(table in name for name in file_names)]:
        raise UsageError(
            f"{path} was edited after it was exported, so {' and '.join(tables)} can no longer be matched to its rows, "
            "and append would delete that data. Undo the edit, or merge the datasets into a new one instead."
        )
    return source, False


def list_user_files(path: Path) -> set[str]:
    """Return the files that were added to the export at `path`, such as LICENSE or GR00T's meta/modality.json.

    Files that may contain episodes or statistics are excluded, because they would be stale after `append`.
    """

    def is_user_file(name: str) -> bool:
        name = remove_split_prefix(name)
        directory, _, relative_name = name.partition("/")
        if directory != "meta" or not relative_name:
            return directory not in (DATA_TABLE, "meta", "videos", "images")
        return name == MODALITY_FILE or (is_extra_file(relative_name, False) and not is_statistics_file(relative_name))

    written_names = list_exported_files(path)
    return set(filter(is_user_file, list_file_names(path) - written_names)) if written_names else set()


@dataclass(frozen=True)
class ExistingExport:
    videos: dict[str, VideoPlan]  # By field path.
    info: dict[str, Any]
    has_edited_info: bool  # Whether `info` has edits that the appended source does not include.
    card: bytes | None
    user_files: set[str]

    @staticmethod
    def from_directory(path: Path) -> "ExistingExport":
        (source, has_edited_info), info = open_append_target(path), typed_json.read_json(path / INFO_FILE)
        card = (path / CARD_FILE).read_bytes() if (path / CARD_FILE).is_file() else None
        return ExistingExport(_read_video_plans(source, info), info, has_edited_info, card, list_user_files(path))

    def update_info(self, info: Mapping[str, Any]) -> dict[str, Any]:
        """Return the existing info.json with the counts, paths and changed features of `info`."""
        existing_features = self.info["features"]
        features = {
            key: existing_features[key]
            if _describe_storage(existing_features.get(key, {})) == _describe_storage(feature)
            else feature
            for key, feature in info["features"].items()
        }
        return self.info | {key: info[key] for key in _STRUCTURAL_KEYS if key in info} | {"features": features}

    def prepare_files(self, directory: Path) -> None:
        """Copy the card and info.json into the staged export in `directory`, before its manifest is written."""
        info = typed_json.read_json(directory / INFO_FILE)
        for name in self.user_files:  # The commit keeps the original files.
            (directory / name).unlink(missing_ok=True)
        if self.card is None:
            (directory / CARD_FILE).unlink(missing_ok=True)
        elif (directory / CARD_FILE).exists():
            (directory / CARD_FILE).write_bytes(update_card(self.card, self.info, info))
        if not self.has_edited_info:
            self._write_info(directory)
        for split_directory in list_split_directories(directory):
            self._write_info(split_directory)

    def restore_edits(self, directory: Path) -> None:
        """Write the edited info.json to `directory`.

        Call it after writing the manifest, so that readers detect the edits.
        """
        if self.has_edited_info:
            self._write_info(directory)

    def _write_info(self, directory: Path) -> None:
        info = self.update_info(typed_json.read_json(directory / INFO_FILE))
        (directory / INFO_FILE).write_bytes(json.dumps(info, indent=4).encode())


def _describe_storage(feature: Mapping[str, Any]) -> tuple[Any, list[Any]]:
    """Return the dtype and the sorted shape of `feature`. Sorting matches channels-first and channels-last shapes."""
    return feature.get("dtype"), sorted(feature.get("shape") or (), key=str)


def _extract_structure(info: Mapping[str, Any]) -> dict[str, Any]:
    features = {key: _describe_storage(feature) for key, feature in info["features"].items()}
    return {key: info.get(key) for key in _STRUCTURAL_KEYS} | {"features": features}


def _rebuild_info_text(info: Mapping[str, Any], manifest: ExportManifest) -> str:
    """Reconstruct the exported text of info.json if `manifest` has no copy. The caller checks it against the digest."""
    defaults = _FILE_SIZE_DEFAULTS | {"robot_type": find_lerobot_info(manifest.metadata).get("robot_type")}
    keys = [key for key in info if key in _STRUCTURAL_KEYS or key in defaults]
    return json.dumps({key: defaults.get(key, info[key]) for key in keys}, indent=4)


def _read_video_plans(source: Source, info: Mapping[str, Any]) -> dict[str, VideoPlan]:
    """Return the `VideoPlan` of each video camera of `source`, from its first video file and its options in `info`."""
    if not source.info.capabilities.has_video:
        return {}
    camera_fields = {path: field for path, field in source.schema.as_lazy().steps.items() if field.image}
    episode_index = 0 if source.info.headers is None else int(np.argmax(count_actions(source.info.headers) > 0))
    (episode,) = source.read([episode_index], Schema(camera_fields))
    plans = {}
    for path in camera_fields:
        if frame_reader := find_video_reader(episode.steps[path][:1]):
            with video.open_video(frame_reader.file) as (_, stream):
                codec, pixel_format = stream.codec_context.codec.canonical_name, stream.codec_context.pix_fmt
            feature: Any = next(
                (entry for key, entry in info["features"].items() if key in frame_reader.file.parts), {}
            )
            feature_info = feature.get("info") or {}
            declared_options = {name: feature_info.get(f"video.{name}") for name in _ENCODER_OPTIONS}
            encoder_options = {
                name: value for name, value in declared_options.items() if isinstance(value, int | float | str)
            }
            # Depth video can only be copied.
            plans[path] = VideoPlan(
                codec,
                pixel_format,
                bool(frame_reader.depth),
                frame_reader.depth.scale if frame_reader.depth else None,
                encoder_options,
            )
    return plans
