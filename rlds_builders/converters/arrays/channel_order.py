"""Inference of the channel order (RGB or BGR) of arrays whose rows are encoded images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from rlds_builders.converters.arrays.demo_scan import RGB_MARKER, ArrayType, DemoScan
from rlds_builders.converters.arrays.role_mapping import create_ambiguity_error
from rlds_builders.converters.arrays.time_axis import ALOHA_LENGTHS_KEY
from rlds_builders.episodes import images
from rlds_builders.episodes.schema import Array, Field
from rlds_builders.formats.diagnostics import Diagnostic


@dataclass(frozen=True)
class FrameDecoder:
    """Decodes encoded image rows to RGB. If `channel_order` is None, zero-padded rows are assumed to be BGR, as in
    ALOHA, and all other rows RGB.
    """

    channel_order: str | None = None

    def is_bgr(self, array_type: ArrayType) -> bool:
        if not array_type.image_field or array_type.image_field.shape[2] != 3:
            return False
        return self.channel_order == "bgr" if self.channel_order else array_type.is_zero_padded

    def get_row_field(self, array_type: ArrayType) -> Field:
        """Return the field that describes one row of `array_type`."""
        if not array_type.image_field:
            return images.mark_image(array_type.row_field)
        return array_type.image_field.replace(codec=None) if self.is_bgr(array_type) else array_type.image_field

    def decode_row(self, encoded_image: bytes, array_type: ArrayType) -> Array:
        assert array_type.image_field
        pixels = images.decode_image(encoded_image, array_type.image_field)
        return pixels.take([2, 1, 0], axis=2) if self.is_bgr(array_type) and RGB_MARKER not in encoded_image else pixels


def choose_channel_order(scans: Sequence[DemoScan], requested_order: str | None) -> str | None:
    """Return the channel order of the encoded images in `scans`, or None to let `FrameDecoder` infer it per array.

    `requested_order` applies unless every image has `RGB_MARKER`. Recorders that zero-pad encoded frames often, but not
    always, pass RGB to OpenCV, which expects BGR. Padded frames from an unknown recorder therefore raise an ambiguity
    error.
    """
    array_types = {key: array_type for scan in scans for key, array_type in scan.array_types.items()}
    has_marker_values = {
        array_type.has_rgb_marker
        for scan in scans
        for array_type in scan.array_types.values()
        if array_type.image_field
    }
    if has_marker_values == {True}:
        return "rgb"
    if requested_order or not has_marker_values:
        return requested_order
    if "joint_action/vector" in array_types or (
        "data_format_version" in array_types and any(fnmatchcase(key, "vision/*/colors") for key in array_types)
    ):
        return "bgr"  # RoboTwin
    padded_keys = [
        key
        for key, array_type in array_types.items()
        if array_type.image_field and array_type.is_zero_padded and array_type.image_field.shape[2] == 3
    ]
    is_aloha = ALOHA_LENGTHS_KEY in array_types or any(("", "compress") in scan.types for scan in scans)
    if padded_keys and not is_aloha:
        raise create_ambiguity_error(
            f"cannot infer the channel order of {padded_keys[0]!r}, which has zero-padded frames of unknown origin",
            [
                ({"channel_order": "rgb"}, "encoded by Pillow, or captured and encoded by OpenCV"),
                ({"channel_order": "bgr"}, "RGB frames encoded by OpenCV, as in ALOHA; red and blue are swapped back"),
            ],
        )
    return None


def describe_channel_orders(orders: Mapping[str, str]) -> list[Diagnostic]:
    """Return summary notes for `orders`, which maps the path of each encoded camera to "rgb" or "bgr"."""
    notes = []
    if paths := [path for path, order in orders.items() if order == "bgr"]:
        message = (
            f"Decoded {', '.join(paths)} as OpenCV's BGR frames, and converted them to RGB. If red and blue "
            f"are swapped, pass {{remedy}}."
        )
        notes.append(Diagnostic(message, {"channel_order": "rgb"}))
    if paths := [path for path, order in orders.items() if order == "rgb"]:
        message = (
            f"The frames of {', '.join(paths)} are already encoded, and are read as RGB. If red and blue are "
            f"swapped, pass {{remedy}}."
        )
        notes.append(Diagnostic(message, {"channel_order": "bgr"}))
    return notes
