"""Planning the storage of each exported camera: copied video, encoded video or images."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rlds_builders.building.execution import Execution
from rlds_builders.building.source_scan import map_partitions
from rlds_builders.converters.lerobot.video_alignment import EpisodeFrameReader
from rlds_builders.episodes import images, video_writing
from rlds_builders.episodes.headers import count_actions
from rlds_builders.episodes.schema import Array, Field, Schema
from rlds_builders.episodes.video_cutting import NotCopyableError, VideoFrameRange, open_frame_range
from rlds_builders.errors import DataError, format_count
from rlds_builders.formats.source import ScannedSource
from rlds_builders.option_syntax import format_flags, format_options


@dataclass(frozen=True)
class VideoPlan:
    """The video format of one camera. Unless `is_copied`, episodes in another format are encoded to match it."""

    codec: str
    pixel_format: str
    is_copied: bool
    depth_scale: Mapping[str, Any] | None = None
    encoder_options: Mapping[str, Any] | None = None  # Overrides of the codec's defaults.
    # The camera's info.json entry in the source export. The video file does not store the encoder settings.
    exported_feature: Mapping[str, Any] | None = dataclasses.field(default=None, compare=False)
    # The number of frames that are re-encoded because a copy starts or ends between key frames.
    reencoded_frame_count: int = dataclasses.field(default=0, compare=False)

    @staticmethod
    def from_frames(frames: VideoFrameRange) -> "VideoPlan":
        depth = frames.frame_reader.depth
        return VideoPlan(
            frames.codec,
            frames.pixel_format,
            is_copied=True,
            depth_scale=depth.scale if depth else None,
            exported_feature=frames.frame_reader.exported_feature
            if isinstance(frames.frame_reader, EpisodeFrameReader)
            else None,
            reencoded_frame_count=frames.reencoded_frame_count,
        )

    def can_copy(self, frames: VideoFrameRange) -> bool:
        return replace(self, is_copied=True, encoder_options=None) == VideoPlan.from_frames(frames)

    def build_feature_info(self, field: Field, fps: float) -> dict[str, Any]:
        """Return the `info` entry of the camera's feature in info.json."""
        properties: dict[str, Any] = dict(zip(("height", "width", "channels"), field.shape, strict=True))
        properties |= {"codec": self.codec, "pix_fmt": self.pixel_format, "fps": fps, **(self.depth_scale or {})}
        properties |= (
            {} if self.is_copied else video_writing.APPEND_ENCODERS[self.codec][1] | dict(self.encoder_options or {})
        )
        depth_info = {"is_depth_map": True, "depth_unit": "mm"} if self.depth_scale else {"is_depth_map": False}
        return {f"video.{name}": value for name, value in properties.items()} | {"has_audio": False} | depth_info


@dataclass(frozen=True)
class _VideoCopyCheck:
    """The result of checking a camera for stream copy: a `plan`, or None and the `cause`."""

    plan: VideoPlan | None
    cause: str = ""

    def merge_result(self, other_check: "_VideoCopyCheck") -> "_VideoCopyCheck":
        if not (self.plan and other_check.plan):
            return other_check if self.plan else self
        if self.plan == other_check.plan:
            frame_count = self.plan.reencoded_frame_count + other_check.plan.reencoded_frame_count
            return _VideoCopyCheck(replace(self.plan, reencoded_frame_count=frame_count))
        formats = dict.fromkeys(f"{plan.codec} in {plan.pixel_format}" for plan in (self.plan, other_check.plan))
        difference = f"codec ({' and '.join(formats)})" if len(formats) > 1 else "depth scale"
        return _VideoCopyCheck(None, f"its episodes differ in {difference}")


def plan_cameras(
    source: ScannedSource,
    codec: str | None,
    may_encode: bool,
    existing_plans: Mapping[str, VideoPlan],
    execution: Execution,
) -> tuple[dict[str, VideoPlan], list[str]]:
    """Return the `VideoPlan` of each video camera of `source` by field path, and the notes for the summary.

    A camera is copied if every episode's frames can be copied and, if `codec` is specified, are in that codec.
    `existing_plans` has the video cameras of the append target, which remain video.
    """
    camera_fields = {
        path: field for path, field in source.schema.as_lazy().steps.items() if field.image and len(field.shape) == 3
    }
    copy_checks = _check_copies(source, Schema(camera_fields), execution) if source.info.capabilities.has_video else {}
    plans, notes = {}, []
    for path, field in camera_fields.items():
        copy_check = copy_checks.get(path, _VideoCopyCheck(None))
        is_encodable = images.is_jpeg_compatible(path, field) and video_writing.can_encode_field(field)
        if copy_check.plan and not (is_encodable and codec not in (None, copy_check.plan.codec)):
            plans[path] = copy_check.plan
        elif path in existing_plans:
            plans[path] = _require_encoder(path, existing_plans[path], copy_check.cause)
            notes.append(f"{path}: the new episodes were encoded as {plans[path].codec} to match, which is lossy.")
        elif may_encode and is_encodable:
            plans[path] = VideoPlan(codec or "av1", video_writing.PIXEL_FORMAT, is_copied=False)
        elif copy_check.cause and not source.schema.steps[path].codec:
            advice = f" {format_flags(images='video')} is smaller." if is_encodable else ""
            notes.append(f"{path}: stored as images, because {copy_check.cause}.{advice}")
    if encoded_paths := [path for path, plan in plans.items() if not plan.is_copied and path not in existing_plans]:
        notes.append(f"{', '.join(encoded_paths)}: encoded as {plans[encoded_paths[0]].codec} video, which is lossy.")
    if may_encode and (
        image_paths := [
            image_path for image_path, field in source.schema.steps.items() if field.image and image_path not in plans
        ]
    ):
        notes.append(
            f"{', '.join(image_paths)}: stored as images. Video requires color images with an even height and "
            "width of at least 64."
        )
    return plans, [*_describe_copies({path: plan for path, plan in plans.items() if plan.is_copied}), *notes]


def list_smaller_options(schema: Schema, videos: Mapping[str, VideoPlan]) -> list[str]:
    """Return the options that would reduce the size of an export with `schema` and the video cameras in `videos`."""
    color_cameras = {
        path: field for path, field in schema.steps.items() if field.image and images.is_jpeg_compatible(path, field)
    }
    encodable_paths = {path for path, field in color_cameras.items() if video_writing.can_encode_field(field)}
    image_fields = [field for path, field in color_cameras.items() if path not in videos]
    options = [format_flags(images="video")] if encodable_paths - videos.keys() else []
    # A video in the requested codec is copied, so only another codec replaces its lossless frames.
    if codecs := {
        plan.codec for path, plan in videos.items() if plan.reencoded_frame_count and path in encodable_paths
    }:
        options += [format_options({"codec": codec}) for codec in video_writing.ENCODERS if codec not in codecs][:1]
    if image_fields and not videos:  # `images="jpeg"` and `resize` would convert copied video to images.
        options += [format_flags(images="jpeg")] * any(field.codec == "png" for field in image_fields)
        options.append(format_flags(resize=256))
    return options


def _describe_copies(plans: Mapping[str, VideoPlan]) -> list[str]:
    notes = [f"Copied the video of {', '.join(plans)} in its original encoding, with no loss."] if plans else []
    if frame_count := sum(plan.reencoded_frame_count for plan in plans.values()):
        notes.append(f"Re-encoded {format_count(frame_count, 'frame')} losslessly, where a cut is between key frames.")
    return notes


def _require_encoder(path: str, plan: VideoPlan, cause: str) -> VideoPlan:
    """Return `plan`, or raise `DataError` if its format cannot be encoded.

    `cause` is why the frames cannot be copied.
    """
    if plan.is_copied or not video_writing.is_encodable(plan.codec, plan.pixel_format):
        video_kind = "depth video" if plan.is_copied else "video"
        raise DataError(
            f"field {path}: the target stores it as {plan.codec} {video_kind} in {plan.pixel_format}, which cannot be "
            f"encoded, and it cannot be copied because {cause}. Merge the datasets into a new one instead."
        )
    return plan


def _check_copies(source: ScannedSource, cameras: Schema, execution: Execution) -> dict[str, _VideoCopyCheck]:
    """Return, for each field of `cameras`, whether its video can be copied in all episodes of `source`."""

    def check_episodes(indices: Array) -> list[tuple[str, _VideoCopyCheck]]:
        episodes = (episode for batch in source.read(indices, cameras) for episode in batch.split())
        return [
            (path, _check_copy(column[: count_actions(source.index.headers[episode.indices[0]])]))
            for episode in episodes
            for path, column in episode.steps.items()
        ]

    checks_by_path: dict[str, _VideoCopyCheck] = {}
    for partition_results in map_partitions(
        source, np.flatnonzero(count_actions(source.index.headers)), check_episodes, execution
    ):
        for path, copy_check in partition_results:
            checks_by_path[path] = (
                checks_by_path[path].merge_result(copy_check) if path in checks_by_path else copy_check
            )
    return checks_by_path


def _check_copy(column: Array) -> _VideoCopyCheck:
    try:
        with open_frame_range(column) as frames:
            if frames.frame_reader.depth and not frames.frame_reader.depth.scale:
                return _VideoCopyCheck(None, "it is depth video and info.json does not specify its scale")
            return _VideoCopyCheck(VideoPlan.from_frames(frames))
    except NotCopyableError as error:
        return _VideoCopyCheck(None, str(error))
