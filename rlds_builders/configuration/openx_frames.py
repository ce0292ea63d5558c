"""Converting cameras to 8-bit RGB, the only pixel format that Open X trainers accept."""

import json
from collections.abc import Iterable

import numpy as np

from rlds_builders.configuration.config_model import ConfigFile, ImageSettings
from rlds_builders.configuration.image_edits import ImageEdit, ImageEditRule
from rlds_builders.configuration.openx import list_camera_paths
from rlds_builders.episodes import images
from rlds_builders.episodes.field_patterns import is_pattern_match
from rlds_builders.episodes.name_tokens import has_word
from rlds_builders.episodes.schema import Array, Field, Schema, is_in_group
from rlds_builders.errors import UsageError
from rlds_builders.formats import key_aliases
from rlds_builders.formats.source import ScannedSource
from rlds_builders.option_syntax import format_flags
from rlds_builders.transforms.projected_source import FieldMapping, project_fields

_SAMPLE_EPISODE_COUNT, _SAMPLE_FRAME_COUNT = 2, 4
_CAMERA_WORDS = (*key_aliases.CAMERA_WORDS, *key_aliases.WRIST_WORDS, *key_aliases.MAIN_VIEW_WORDS)


def with_rgb_cameras(source: ScannedSource, config: ConfigFile) -> ScannedSource:
    """Return `source` with each camera whose name and values determine the conversion converted to 8-bit RGB.

    Raise `UsageError` for an ambiguous array that `config` does not cover and that a trainer would otherwise ignore.
    """
    field_mapping, step_fields = FieldMapping.create_identity(source.schema), source.schema.steps
    candidate_paths = [
        path
        for path in step_fields
        if _is_color_candidate(path, step_fields[path]) and not _is_configured(path, config)
    ]
    camera_named_paths = [path for path in candidate_paths if has_word(path, _CAMERA_WORDS)]
    for path in camera_named_paths or ([] if list_camera_paths(step_fields) else candidate_paths):
        (field_input,), sample = field_mapping.steps[path].inputs, _read_sample_frames(source, path)
        settings = _infer_settings(field_input.field, sample)
        if not (camera_named_paths and _is_unambiguous(settings, sample)):
            raise UsageError(_format_ambiguity_message(source, path, settings, sample))
        image_edit = ImageEdit.from_settings(path, field_input.field, settings)
        field_mapping.steps[path] = ImageEditRule(field_input, image_edit)
        field_mapping.notes.append(
            f"{path}: {', '.join(image_edit.descriptions)}. To keep the array, set its `dtype` in a config."
        )
    return project_fields(source, field_mapping) if field_mapping.notes else source


def _is_color_candidate(path: str, field: Field) -> bool:
    """Return whether `field`, at `path`, could be a color camera that is not stored as 8-bit RGB."""
    uint8_field = images.move_channels_last(field.replace(dtype="uint8"))
    channel_counts = (4,) if field.dtype == "uint8" else (3, 4)
    rgb_field = uint8_field.replace(shape=(*uint8_field.shape[:2], 3))
    return (
        not (field.is_string or field.dtype == "bool" or is_in_group(path, "action", "next_observation"))
        and len(field.shape) == 3
        and uint8_field.shape[2] in channel_counts
        and images.is_image(rgb_field)
        and images.is_jpeg_compatible(path, rgb_field)
        and not has_word(path, key_aliases.GEOMETRY_WORDS)
    )


def _is_configured(path: str, config: ConfigFile) -> bool:
    """Return whether `config` omits the field at `path` or specifies its pixel format."""

    def is_matched_by(names: Iterable[str]) -> bool:
        return any(is_pattern_match(name, path) for name in names)

    if rules := [rule for name, rule in config.steps.items() if is_matched_by(rule.sources or [name])]:
        return any(rule.dtype or rule.pixel_range or rule.channel_order == "rgba" for rule in rules)
    return is_matched_by(config.drop) or (config.keep is not None and not is_matched_by(config.keep))


def _read_sample_frames(source: ScannedSource, path: str) -> Array:
    field, frames = source.schema.steps[path], list[Array]()
    for batch in source.read(
        source.info.episodes.original_order[:_SAMPLE_EPISODE_COUNT], Schema({path: field.as_lazy()}, {})
    ):
        lazy_column = batch.steps[path]
        frames += images.iter_pixels(lazy_column[:: max(1, len(lazy_column) // _SAMPLE_FRAME_COUNT)], field)
    return np.stack(frames)


def _infer_settings(field: Field, sample: Array) -> ImageSettings:
    """Return the settings that convert `field` to 8-bit RGB.

    `pixel_range` is the narrowest standard range that contains `sample` without making the frames nearly black, or else
    the range of `sample`.
    """
    min_value, max_value = float(sample.min()), float(sample.max())
    standard_ranges = [
        (0, 1),
        (-1, 1),
        *((0, white_level) for white_level in (255, 65535) if max_value > white_level / 16),
    ]
    matching_ranges = (
        pixel_range for pixel_range in standard_ranges if pixel_range[0] <= min_value and max_value <= pixel_range[1]
    )
    sample_range = (min_value, max_value) if -np.inf < min_value < max_value < np.inf else (0, 1)
    return ImageSettings(
        pixel_range=None if field.dtype == "uint8" else next(matching_ranges, sample_range),
        channel_order="rgba" if field.shape[2] == 4 else None,
    )


def _is_unambiguous(settings: ImageSettings, sample: Array) -> bool:
    """Return whether `sample` contains floats from 0 to 1, or integers from 0 to 255, as `settings` assume.

    A fourth channel must be opaque, because it could otherwise be depth.
    """
    black_level, white_level = settings.pixel_range or (0, 255)
    if settings.channel_order and (sample[..., 3] != white_level).any():
        return False
    if (black_level, white_level) == (0, 1):
        return sample.dtype.kind == "f" and bool(np.isfinite(sample).all())
    return (black_level, white_level) == (0, 255) and bool((sample == sample.round()).all())


def _format_ambiguity_message(source: ScannedSource, path: str, settings: ImageSettings, sample: Array) -> str:
    field, key = source.schema.steps[path], json.dumps(path)
    range_hint = "; check these black and white levels" if settings.pixel_range else ""
    return (
        f"{source.path}: expected 8-bit RGB frames, found {path} as {field}, with values from {sample.min():g} to "
        f"{sample.max():g}. Save one of these lines as frames.yaml, and pass {format_flags(config='frames.yaml')}:\n"
        f"steps: {{{key}: {json.dumps(settings.specified_values)}}}  # if it is a camera{range_hint}\n"
        f"steps: {{{key}: {json.dumps({'dtype': field.dtype})}}}  # if it is not a camera"
    )
