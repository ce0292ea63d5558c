"""Applying a config's image settings to one camera."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rlds_builders.configuration.config_model import ImageSettings
from rlds_builders.episodes import image_resize, images
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.frame_readers import FrameReader
from rlds_builders.episodes.images import move_channels_last
from rlds_builders.episodes.schema import LAZY_CODEC, Array, Field
from rlds_builders.errors import DataError, UsageError
from rlds_builders.transforms.field_rules import FieldInput, FieldRule

_EMPTY_SETTINGS = ImageSettings()


@dataclass(frozen=True)
class ImageEdit:
    """A callable that applies `settings` to one frame.

    Attributes:
        settings: the resolved settings of the camera.
        is_interpolated: whether resizing interpolates pixels. Depth maps and labels use the nearest pixel.
        is_transposed: whether the stored frames are channels-first, and are converted to channels-last.
    """

    settings: ImageSettings
    is_interpolated: bool
    is_transposed: bool

    @staticmethod
    def from_settings(
        path: str,
        field: Field,
        camera_settings: ImageSettings = _EMPTY_SETTINGS,
        default_settings: ImageSettings = _EMPTY_SETTINGS,
    ) -> "ImageEdit":
        """Return the edit for the camera `field` at `path`. Raise `UsageError` if a setting does not fit the field.

        `camera_settings` override `default_settings`. Defaults that do not suit the field, such as JPEG for a depth
        map, are ignored.
        """
        if camera_settings.pixel_range and not (field.is_dense and images.is_camera(field.replace(dtype="uint8"))):
            raise UsageError(
                f"{path}: pixel_range requires the shape (height, width, channels), but the field is {field}. "
                "Remove `pixel_range` from the rule."
            )
        stored_field = field.replace(dtype="uint8") if camera_settings.pixel_range else field
        field = move_channels_last(stored_field)
        has_alpha = field.image_shape[2:] == (4,)
        if has_alpha and (camera_settings.channel_order or default_settings.channel_order) == "rgba":
            stored_field = field = field.replace(shape=(*field.shape[:-1], 3))
        is_jpeg_compatible, is_color = images.is_jpeg_compatible(path, field), field.image_shape[2:] == (3,)
        default_values = default_settings.specified_values
        if default_values.get("codec") == "video":
            del default_values["codec"]  # The sink encodes the video, and needs lossless frames as input.
        if not is_jpeg_compatible and default_values.get("codec") == "jpeg":
            default_values = {name: value for name, value in default_values.items() if name not in ("codec", "quality")}
        if not (has_alpha if default_values.get("channel_order") == "rgba" else is_color):
            default_values.pop("channel_order", None)
        if camera_settings.codec == "png":
            default_values.pop("quality", None)
        merged_settings = default_values | camera_settings.specified_values
        if (
            field.image
            and merged_settings.get("resize") == field.image_shape[:2]
            and merged_settings.get("rotate") not in (90, 270)
        ):
            del merged_settings["resize"]  # A no-op resize would re-encode the stored images.
        settings = ImageSettings(**merged_settings)
        if settings.codec == "jpeg" and not images.is_jpeg_compatible("", field):
            raise UsageError(
                f"{path}: codec: jpeg requires uint8 with 1 or 3 channels, but the field is {field}. Use `codec: png`."
            )
        if settings.channel_order == "bgr" and not is_color:
            raise UsageError(
                f"{path}: channel_order: bgr requires 3 channels, but the field is {field}. Remove `channel_order`."
            )
        if settings.channel_order == "rgba" and not has_alpha:
            raise UsageError(
                f"{path}: channel_order: rgba requires 4 channels, but the field is {field}. Remove `channel_order`."
            )
        if settings.quality and settings.codec != "jpeg" and (is_jpeg_compatible or camera_settings.quality):
            raise UsageError(
                f"{path}: `quality: {settings.quality}` requires `codec: jpeg`; got "
                f"{f'codec {settings.codec}' if settings.codec else 'no codec'}. Set the codec or remove `quality`."
            )
        return ImageEdit(settings, is_jpeg_compatible, field != stored_field)

    @property
    def descriptions(self) -> list[str]:
        """A description of each pixel operation, for the summary."""
        settings = self.settings
        settings_by_description = {
            "values from {:g} to {:g} scaled to 8 bits".format(*settings.pixel_range or (0, 0)): settings.pixel_range,
            "channels moved last": self.is_transposed,
            "alpha channel removed": settings.channel_order == "rgba",
            "red and blue swapped": settings.channel_order == "bgr",
            f"flipped {settings.flip}ly": settings.flip,
            f"rotated by {settings.rotate} degrees": settings.rotate,
            "resized to {} x {}".format(*settings.resize or (0, 0)): settings.resize,
        }
        return [description for description, is_requested in settings_by_description.items() if is_requested]

    def derive_field(self, input_field: Field) -> Field:
        """Return the output field for `input_field`. Edited pixels are stored losslessly unless a codec is set."""
        settings = self.settings
        input_field = move_channels_last(
            input_field.replace(dtype="uint8", bounds=None) if settings.pixel_range else input_field
        )
        size = input_field.shape[1::-1] if settings.rotate in (90, 270) else input_field.shape[:2]
        codec = settings.codec or (None if self.descriptions else input_field.codec)
        shape = (*(settings.resize or size), *((3,) if settings.channel_order == "rgba" else input_field.shape[2:]))
        return input_field.replace(
            shape=shape, image=True, codec=codec, quality=settings.quality or input_field.quality
        )

    def __call__(self, pixels: Array) -> Array:
        settings = self.settings
        if settings.pixel_range:
            pixels = _scale_to_uint8(pixels, *settings.pixel_range)
        if self.is_transposed:
            pixels = np.stack(list(pixels), axis=2)
        if settings.channel_order == "rgba":
            pixels = pixels.take([0, 1, 2], axis=2)
        if settings.channel_order == "bgr":
            pixels = pixels.take([2, 1, 0], axis=2)
        if settings.flip:
            pixels = _reverse_axis(pixels, 0 if settings.flip == "vertical" else 1)
        if settings.rotate == 180:
            pixels = _reverse_axis(pixels[::-1], 1)
        elif settings.rotate:
            pixels = np.rot90(pixels, settings.rotate // 90)
        if settings.resize:
            pixels = (
                image_resize.resize_image if self.is_interpolated else image_resize.resize_image_nearest_neighbor
            )(pixels, settings.resize)
        return pixels


class ImageEditRule(FieldRule):
    """A rule that decodes each image of `field_input`, applies `image_edit`, and encodes the result."""

    def __init__(self, field_input: FieldInput, image_edit: ImageEdit) -> None:
        self.inputs = [field_input]
        self.field = image_edit.derive_field(field_input.field)
        self.image_edit = image_edit

    def list_required_inputs(self, requested_field: Field) -> Sequence[FieldInput]:
        (field_input,) = self.inputs
        return [FieldInput(field_input.path, field_input.field.as_lazy())]

    def compute_column(self, batch: EpisodeBatch, requested_field: Field, per_step: bool, threads: int) -> Array:
        (field_input,), field = self.inputs, self.field if self.field.codec == "jpeg" else requested_field
        lazy_column = batch.steps[field_input.path]
        if field.codec not in (None, LAZY_CODEC):
            return images.encode_stream(
                images.iter_pixels(lazy_column, field_input.field), field, threads, self.image_edit
            )
        return images.transcode_column(
            _EditedFrameReader(lazy_column, field_input.field, self.image_edit).create_references(len(lazy_column)),
            self.field,
            field,
        )


@dataclass(frozen=True, eq=False)
class _EditedFrameReader(FrameReader):
    """A frame reader that applies `image_edit` to each frame of `lazy_column`."""

    lazy_column: Array
    field: Field
    image_edit: ImageEdit

    def iter_frames(self, indices: Array) -> Iterator[Array]:
        return map(self.image_edit, images.iter_pixels(self.lazy_column[indices], self.field))


def _scale_to_uint8(pixels: Array, black_level: float, white_level: float) -> Array:
    """Scale `pixels` from [`black_level`, `white_level`] to [0, 255]. Raise `DataError` for a value out of range."""
    scaled_pixels = np.rint((pixels.astype(np.float32) - black_level) * (255 / (white_level - black_level)))
    if not 0 <= scaled_pixels.min() <= scaled_pixels.max() <= 255:
        raise DataError(
            f"expected pixels from {black_level:g} to {white_level:g}, found values from {pixels.min():g} to "
            f"{pixels.max():g}. Set this camera's pixel_range under `steps` in a config."
        )
    return scaled_pixels.astype(np.uint8)


def _reverse_axis(pixels: Array, axis: int) -> Array:
    """Return `pixels` reversed along `axis`. `take` is several times faster than copying a negative-stride view."""
    return pixels.take(np.arange(pixels.shape[axis])[::-1], axis)
