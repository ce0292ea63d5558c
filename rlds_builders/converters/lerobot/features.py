"""Building the `features` entry of an export's info.json."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlds_builders.converters.lerobot import arrow_columns
from rlds_builders.converters.lerobot.camera_planning import VideoPlan
from rlds_builders.converters.lerobot.info_file import VersionChoice
from rlds_builders.converters.lerobot.layout import CAMERA_TYPES, COUNTER_KEYS, ENDING_COLUMNS, STATE_KEY, LeRobotLayout
from rlds_builders.episodes import images
from rlds_builders.episodes.headers import count_actions
from rlds_builders.episodes.schema import Field, Schema
from rlds_builders.formats.source import ScannedSource


@dataclass(frozen=True)
class LeRobotFeatureBuilder:
    source: ScannedSource
    schema: Schema  # The schema that is written.
    layout: LeRobotLayout
    videos: Mapping[str, VideoPlan]
    fps: float
    version: VersionChoice
    original_info: Mapping[str, Any]  # The info.json of the original LeRobot dataset, or {}.

    def build_features(self) -> dict[str, dict[str, Any]]:
        fields = {key: (path, self.schema.steps[path]) for path, key in self.layout.keys.items()}
        original_features = self.original_info.get("features", {})
        derived_fields = {} if self.original_info else dict.fromkeys(ENDING_COLUMNS, Field("bool"))
        if state_paths := self.layout.state:
            derived_fields[STATE_KEY] = Field(
                "float32",
                (sum(math.prod(self.schema.steps[state_path].resolve_shape(0)) for state_path in state_paths),),
            )
        derived_fields |= dict.fromkeys(COUNTER_KEYS, Field("int64")) | {"timestamp": Field("float32")}
        is_version_2_source = self.version.is_default and original_features and not self.layout.file_layout.shares_files
        if is_version_2_source and "frame_index" not in self.schema.steps and "frame_index" not in original_features:
            del derived_fields["frame_index"]  # GR00T's datasets omit `frame_index`.
        fields |= {key: (key, field) for key, field in derived_fields.items() if key not in fields}
        features, typed_keys = {}, self.layout.get_arrow_fields().keys()
        for key in dict.fromkeys(key for key in (*original_features, *fields) if key in fields):
            (path, field), original_feature = fields[key], original_features.get(key, {})
            feature = self._describe_field(key, path, field)
            if path in self.videos and (exported_feature := self.videos[path].exported_feature):
                original_feature = _update_frame_rates(exported_feature, self.fps)
            if feature["dtype"] in CAMERA_TYPES:
                has_same_storage = self.videos[path].is_copied if path in self.videos else field.dtype == "uint8"
                is_unchanged = has_same_storage and self.version.is_source_version
            else:
                is_described = all(original_feature.get(name) == feature[name] for name in ("dtype", "shape"))
                can_keep_declaration = field.is_string or field.is_ragged or self.source.info.provenance.intact
                is_unchanged = is_described or (key in typed_keys and can_keep_declaration)
            features[key] = _merge_feature(original_feature, feature, is_unchanged)
            if original_feature and self.fps != self.original_info.get("fps"):
                features[key] = _update_frame_rates(features[key], self.fps)
        return features

    def _describe_field(self, key: str, path: str, field: Field) -> dict[str, Any]:
        """Return the info.json entry for the LeRobot `key` that stores `field`."""
        original_feature = self.original_info.get("features", {}).get(key, {})
        if not arrow_columns.is_embedded_image(path, field):
            shape = list(field.shape or (1,))
            dimension_names = (
                original_feature.get("names") if original_feature.get("shape") == shape else None
            ) or field.names
            return {"dtype": "string" if field.is_string else field.dtype, "shape": shape, "names": dimension_names}
        image_shape = field.shape
        if None in image_shape:
            (first_batch,) = self.source.read(
                [int(np.argmax(count_actions(self.source.index.headers) > 0))], Schema({path: field})
            )
            image_shape = images.decode_image(first_batch.steps[path][0], field).shape
        feature = {"dtype": "image", "shape": [*image_shape, 1][:3], "names": ["height", "width", "channels"]}
        if path in self.videos:
            return feature | {"dtype": "video", "info": self.videos[path].build_feature_info(field, self.fps)}
        if field.dtype == "uint8":
            return feature
        # LeRobot rescales floats whose declared unit is meters, so declare a unit only if it is known.
        depth_unit = "mm" if field.dtype == "uint16" else None
        if original_feature.get("dtype") == "image":
            depth_unit = (original_feature.get("info") or {}).get("depth_unit", depth_unit)
        return feature | {"info": {"is_depth_map": True} | ({"depth_unit": depth_unit} if depth_unit else {})}


def _merge_feature(
    original_feature: Mapping[str, Any], feature: Mapping[str, Any], is_unchanged: bool
) -> dict[str, Any]:
    """Return the info.json entry to write, from the source's `original_feature` and the generated `feature`.

    `is_unchanged` means that the values are stored as in the source, even if `original_feature` describes them
    differently.
    """
    if "shape" not in original_feature:
        return dict(feature)
    is_camera = feature["dtype"] in CAMERA_TYPES
    has_same_shape = sorted(original_feature["shape"]) == sorted(feature["shape"]) if is_camera else True
    if is_unchanged and has_same_shape and (not is_camera or original_feature["dtype"] == feature["dtype"]):
        return dict(original_feature)
    stale_keys = ("info", "video_info") if is_camera else ()
    return {key: value for key, value in original_feature.items() if key not in stale_keys} | dict(feature)


def _update_frame_rates(feature: Mapping[str, Any], fps: float) -> dict[str, Any]:
    """Return `feature` with each of its frame rate entries set to `fps`."""
    nested_sections = {
        key: _update_frame_rates(feature[key], fps) for key in ("info", "video_info") if feature.get(key)
    }
    return {**feature, **nested_sections, **{key: fps for key in ("fps", "video.fps") if feature.get(key, fps) != fps}}
