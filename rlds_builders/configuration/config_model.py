"""The pydantic models that validate a config."""

import math
import re
from functools import cache
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, model_validator

from rlds_builders.configuration.yaml_files import StrictModel
from rlds_builders.episodes.schema import NUMERIC_DTYPES, TEXT
from rlds_builders.operations.base import Operation
from rlds_builders.operations.option_types import FieldPath
from rlds_builders.operations.registry import list_operation_classes, list_operation_fields

_MAX_IMAGE_SIDE = 16384


def _wrap_string_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _normalize_codec(value: Any) -> Any:
    return value.lower().replace("jpg", "jpeg") if isinstance(value, str) else value


def _parse_degrees(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def _parse_image_size(value: Any) -> Any:
    """Parse `value` as [height, width], or one number as a square. Reject `640x480`, which implies width first."""
    if isinstance(value, str):
        if not (match := re.fullmatch(r"(\d+)(?:, *(\d+))?", value)):
            raise ValueError(f"expected [height, width], such as 480,640, or one number for a square, found {value!r}")
        return [int(match[1]), int(match[2] or match[1])]
    return [value, value] if type(value) in (int, float) else value


def _validate_pixel_range(limits: tuple[float, float]) -> tuple[float, float]:
    if not -math.inf < limits[0] < limits[1] < math.inf:
        raise ValueError(
            f"expected the finite black and white levels in ascending order, such as [0, 1], found {list(limits)}"
        )
    return limits


def _validate_dtype(dtype_name: str) -> str:
    if dtype_name not in (*NUMERIC_DTYPES, TEXT):
        raise ValueError(f"expected one of {', '.join(NUMERIC_DTYPES)} or {TEXT}, found {dtype_name!r}")
    return dtype_name


FieldPaths = Annotated[list[FieldPath], BeforeValidator(_wrap_string_in_list)]
ImageSide = Annotated[int, pydantic.Field(gt=0, le=_MAX_IMAGE_SIDE)]


class ConfigSection(StrictModel):
    """A mapping in a config, in which a key without a value counts as absent."""

    @model_validator(mode="before")
    @classmethod
    def _remove_blank_keys(cls, tree: Any) -> Any:
        """Return `tree` without the known keys whose value is None.

        YAML yields None for a key whose nested lines are all commented out.
        """
        blank_keys = (key for key in cls.model_fields if isinstance(tree, dict) and tree.get(key, "") is None)
        return {key: tree[key] for key in tree.keys() - set(blank_keys)} if isinstance(tree, dict) else tree


class ImageSettings(ConfigSection):
    """The pixel operations and the codec of a camera, which are applied in the order of the attributes below."""

    # The input pixel values that map to black (0) and to white (255).
    pixel_range: Annotated[tuple[float, float], pydantic.AfterValidator(_validate_pixel_range)] | None = None
    channel_order: Literal["rgb", "bgr", "rgba"] | None = None  # The source's order. The output is RGB.
    flip: Literal["vertical", "horizontal"] | None = None
    # The rotation angle in degrees, counterclockwise.
    rotate: Annotated[Literal[0, 90, 180, 270] | None, BeforeValidator(_parse_degrees)] = None
    resize: Annotated[tuple[ImageSide, ImageSide] | None, BeforeValidator(_parse_image_size)] = None  # (height, width)
    codec: Annotated[Literal["png", "jpeg", "video"] | None, BeforeValidator(_normalize_codec)] = None
    quality: Annotated[int, pydantic.Field(ge=1, le=100)] | None = None

    @property
    def specified_values(self) -> dict[str, Any]:
        return {name: value for name in ImageSettings.model_fields if (value := getattr(self, name)) is not None}


class FieldConfig(ImageSettings):
    """The rule under `steps` or `episode` that defines one output field."""

    sources: FieldPaths | None = pydantic.Field(default=None, alias="from", min_length=1)
    text: str | None = None
    dtype: Annotated[str, pydantic.AfterValidator(_validate_dtype)] | None = None

    @model_validator(mode="after")
    def _validate_key_combination(self) -> Self:
        if self.text is not None and (self.sources or self.dtype or self.specified_values):
            other_keys = [key for key, value in (("from", self.sources), ("dtype", self.dtype)) if value]
            raise ValueError(
                "`text` sets a constant value, so the rule cannot have any other key; got "
                f"{', '.join([*other_keys, *self.specified_values])}. Remove either `text` or the other keys"
            )
        if self.codec == "video":
            raise ValueError(
                "codec: video applies to all cameras, so a field rule cannot have it. Set it under `images`"
            )
        return self


def _expand_rule_shorthand(value: Any) -> Any:
    return {"from": value} if isinstance(value, str | list) else value or {}


def _parse_default_image_settings(value: Any) -> Any:
    if isinstance(value, dict) and value.get("pixel_range"):
        raise ValueError("pixel_range converts one array to an image, so set it in that field's rule under `steps`")
    return {"codec": value} if isinstance(value, str) else value


FieldConfigs = dict[FieldPath, Annotated[FieldConfig, BeforeValidator(_expand_rule_shorthand)]]


class ConfigFile(ConfigSection):
    """The config keys that belong to no `Operation`, in the order in which they take effect.

    Configs are validated by the subclass that `get_config_model` returns.
    """

    model_config = pydantic.ConfigDict(defer_build=True)

    description: str = ""
    format: str | None = None
    options: dict[str, Any] = pydantic.Field(default_factory=dict)
    benchmark: Literal["libero"] | None = None
    function: Annotated[str, pydantic.Field(pattern=r"^.+:[A-Za-z_]\w*$")] | None = None
    steps: FieldConfigs = pydantic.Field(default_factory=dict)
    episode: FieldConfigs = pydantic.Field(default_factory=dict)
    keep: FieldPaths | None = None
    drop: FieldPaths = pydantic.Field(default_factory=list)
    images: Annotated[ImageSettings, BeforeValidator(_parse_default_image_settings)] = ImageSettings()
    shift: FieldPaths = pydantic.Field(default_factory=list)
    float32: bool = False
    instruction: Annotated[str, pydantic.Field(pattern=r"\S")] | None = None
    profile: Literal["exact", "openx"] = "exact"
    splits: dict[Annotated[str, pydantic.Field(pattern=r"^[\w-]+$")], str] = pydantic.Field(default_factory=dict)
    val_fraction: Annotated[float, pydantic.Field(ge=0, lt=1)] | None = None

    @property
    def changes(self) -> dict[str, Any]:
        """The non-default keys that change the episodes, as JSON values."""
        reader_keys = {"description", "format", "options"}
        return self.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude=reader_keys)

    @property
    def changes_fields(self) -> bool:
        """Whether `changes` has keys other than episode selection, splits and codecs.

        If not, an export can keep the source's layout.
        """
        image_edit_keys = self.images.specified_values.keys() - {"codec", "quality"}
        selection_keys = {
            key
            for operation_class in list_operation_classes()
            if operation_class.selects_episodes
            for key in operation_class.model_fields
        }
        return bool(image_edit_keys or self.changes.keys() - {"images", "splits", "val_fraction", *selection_keys})

    def list_operations(self) -> list[Operation]:
        """Return the operations that this config requests, in ascending `Operation.order`."""
        return list(
            filter(
                None, (operation_class.create_if_requested(vars(self)) for operation_class in list_operation_classes())
            )
        )


@cache
def get_config_model() -> type[ConfigFile]:
    """Return a subclass of `ConfigFile` that also has the keys of every `Operation`."""
    fields: dict[str, Any] = {key: (field.annotation, field) for key, field in list_operation_fields().items()}
    return pydantic.create_model("ConfigFile", __base__=ConfigFile, **fields)
