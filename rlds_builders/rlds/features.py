"""The storage layout of each field in a `tf.train.Example`, and its description in TFDS's `features.json`."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from rlds_builders.episodes.schema import TEXT, Field, Schema, list_parent_groups, nest_by_path
from rlds_builders.errors import DataError

BYTES_LIST, FLOAT_LIST, INT64_LIST = 1, 2, 3  # The field numbers in `tf.train.Feature`.
# A row larger than this many bytes is decoded per step, so that an entire episode of such rows is never in memory.
MAX_COLUMN_ROW_BYTES = 64 << 10

_FEATURES_PACKAGE = "tensorflow_datasets.core.features"


@dataclass(frozen=True)
class FeatureSlot:
    """How one field is stored in a `tf.train.Example`."""

    path: str
    field: Field
    in_steps: bool
    encoding: str = "none"  # For a tensor: "none" (a list of values), "bytes" or "zlib".
    is_sequence: bool = False  # Whether the first dimension is a TFDS `Sequence`.
    # For a list that stores part of a nested `Sequence`: the number of row-length lists that index that list.
    depth: int = 0
    is_optional: bool = False  # Whether a record may lack the field.
    labels_file: str = dataclasses.field(default="", compare=False)  # The file for the field's class names, if any.

    @staticmethod
    def get_labels_file_name(keys: Sequence[str], in_steps: bool) -> str:
        return "-".join(key.replace("/", ".") for key in ("steps",) * in_steps + tuple(keys)) + ".labels.txt"

    @property
    def key(self) -> str:
        return f"steps/{self.path}" if self.in_steps else self.path

    @property
    def element(self) -> Field:
        """The field of one sequence item, or `field` if this is not a sequence."""
        return self.field.replace(shape=self.field.shape[1:]) if self.is_sequence else self.field

    @property
    def list_kind(self) -> int:
        if self.encoding != "none" or self.field.codec or self.field.is_string:
            return BYTES_LIST
        return FLOAT_LIST if self.field.is_float else INT64_LIST

    @property
    def is_fixed_shape_tensor(self) -> bool:
        """Whether the field is a tensor with the same shape in every row."""
        return not (self.is_sequence or self.field.codec or self.field.is_ragged)

    @property
    def stores_shapes(self) -> bool:
        """Whether each row's shape is stored. A single unknown dimension is derived from the data size instead."""
        return self.element.row_shape.count(None) > 1

    @property
    def values_key(self) -> str:
        if self.stores_shapes:
            return f"{self.key}/value"
        return f"{self.key}/ragged_flat_values" if self.is_sequence and self.in_steps and not self.depth else self.key

    @property
    def shapes_key(self) -> str:
        return f"{self.key}/shape"

    @property
    def row_lengths_keys(self) -> list[str]:
        """The keys of the row-length lists of a sequence in the steps, outermost first."""
        parent_key = self.key.rpartition("/")[0] if self.depth else self.key
        return [f"{parent_key}/ragged_row_lengths_{level}" for level in range(self.depth or 1)]

    @property
    def example_keys(self) -> list[str]:
        """All Example keys that are required to decode the field."""
        length_keys = self.row_lengths_keys if self.is_sequence and self.in_steps else []
        return [*length_keys, *[self.shapes_key] * self.stores_shapes, self.values_key]


@dataclass(frozen=True)
class ExampleLayout:
    """The storage layout of all fields of a dataset."""

    slots: list[FeatureSlot]
    features: dict[str, Any]  # The content of `features.json`.

    @property
    def schema(self) -> Schema:
        step_fields, episode_fields = (
            {slot.path: slot.field for slot in self.slots if slot.in_steps == in_steps} for in_steps in (True, False)
        )
        return Schema(step_fields, episode_fields)

    @property
    def step_count_slot(self) -> FeatureSlot:
        """The slot whose row count determines a record's step count."""
        step_slots = [slot for slot in self.slots if slot.in_steps]
        return min(step_slots, key=lambda slot: (slot.path != "is_first", bool(slot.field.codec)))

    @property
    def camera_slots(self) -> list[FeatureSlot]:
        """The slots that have one encoded image per step."""
        return [
            slot
            for slot in self.slots
            if slot.in_steps and slot.field.codec and not (slot.is_sequence or slot.field.row_shape)
        ]

    @property
    def float_list_keys(self) -> frozenset[str]:
        """The keys of the float64 and float16 fields that are stored as float32."""
        return frozenset(
            slot.key for slot in self.slots if slot.list_kind == FLOAT_LIST and slot.field.dtype != "float32"
        )

    @property
    def benefits_from_decoders(self) -> bool:
        """Whether `rb.decoders` eliminates all of TFDS's per-step decoding."""
        decoded_slots = [
            slot for slot in self.slots if slot.in_steps and (slot.encoding != "none" or not slot.is_fixed_shape_tensor)
        ]
        return bool(decoded_slots) and all(
            slot.is_fixed_shape_tensor and slot.field.row_bytes <= MAX_COLUMN_ROW_BYTES for slot in decoded_slots
        )

    @classmethod
    def from_schema(cls, schema: Schema, float_list_keys: Collection[str] = ()) -> Self:
        """Return the lossless layout for `schema` that stock TFDS reads fastest.

        The fields in `float_list_keys` are stored as float32, so their values must be exactly representable.
        """
        slots = [_choose_slot(path, field, True) for path, field in schema.steps.items()]
        slots += [_choose_slot(path, field, False) for path, field in schema.episode.items()]
        slots = [replace(slot, encoding="none") if slot.key in float_list_keys else slot for slot in slots]
        keys = {slot.key for slot in slots}
        for slot in slots:
            if groups := [group for group in list_parent_groups(slot.key) if group in keys]:
                raise DataError(
                    f"field {groups[0]} is both a value and a group (the parent of {slot.key}), which RLDS cannot "
                    "store. Rename or drop one of the two fields in a config."
                )
        step_slot_tree = nest_by_path({slot.path: slot for slot in slots if slot.in_steps}, schema.steps)
        episode_slot_tree = nest_by_path({slot.path: slot for slot in slots if not slot.in_steps}, schema.episode)
        features = _build_feature_tree(episode_slot_tree)
        features["featuresDict"]["features"]["steps"] = _create_sequence_feature(
            "dataset_feature.Dataset", _build_feature_tree(step_slot_tree)
        )
        return cls(slots, features)

    def with_schema(self, schema: Schema) -> "ExampleLayout":
        """Return this layout with the fields of `schema`, which has attributes that `features.json` cannot express."""
        slots_by_path = {(slot.in_steps, slot.path): slot for slot in self.slots}
        fields_by_scope = ((True, schema.steps), (False, schema.episode))
        slot_field_pairs = [
            (slots_by_path[in_steps, path], field)
            for in_steps, fields in fields_by_scope
            for path, field in fields.items()
        ]
        return ExampleLayout([replace(slot, field=field) for slot, field in slot_field_pairs], self.features)


def _choose_slot(path: str, field: Field, in_steps: bool) -> FeatureSlot:
    shape = field.row_shape
    value_count = math.prod(field.resolve_shape(1))
    supports_labels = field.shape[-1] == 1 if field.codec == "png" else field.dtype == "int64"
    if field.labels and supports_labels and shape in ((), (None,)):
        labels_file = FeatureSlot.get_labels_file_name(field.keys or path.split("/"), in_steps)
        return FeatureSlot(path, field, in_steps, is_sequence=bool(shape), labels_file=labels_file)
    if not (field.codec or field.is_string or field.dtype == "uint32"):
        return FeatureSlot(path, field, in_steps, "bytes" if field.is_packed else "none")
    if value_count == 0 or None in shape[1:] or (field.codec and len(shape) > 1):
        raise DataError(
            f"field {path}: stock TFDS cannot read {field}. A string, image or uint32 field must not be empty, and "
            "may vary only in its first dimension; images may have at most one sequence dimension. Reshape or "
            "drop it in a config."
        )
    return FeatureSlot(path, field, in_steps, is_sequence=bool(shape) and (shape[0] is None or field.codec is not None))


def _build_feature_tree(node: FeatureSlot | dict[str, Any]) -> dict[str, Any]:
    if isinstance(node, dict):
        members = {name: _build_feature_tree(member) for name, member in node.items()}
        return _create_feature("features_dict.FeaturesDict", featuresDict={"features": members})
    field = node.element
    dimensions = [str(-1 if size is None else size) for size in field.shape]
    class_label_content = {"numClasses": str(len(field.labels))}
    if field.codec:
        shape = {"dimensions": dimensions + ["1"] * (3 - len(dimensions))}
        image_content = {"shape": shape, "dtype": field.dtype, "encodingFormat": field.codec}
        feature = _create_feature("image_feature.Image", image=image_content)
        if node.labels_file:
            feature = _create_feature(
                "labeled_image.LabeledImage", image=image_content | {"useColormap": True, "label": class_label_content}
            )
    elif node.labels_file:
        feature = _create_feature("class_label_feature.ClassLabel", classLabel=class_label_content)
    elif field.dtype == TEXT and not field.shape:
        feature = _create_feature("text_feature.Text", text={})
    else:
        dtype = "string" if field.is_string else field.dtype
        tensor_content = {
            "shape": {"dimensions": dimensions} if dimensions else {},
            "dtype": dtype,
            "encoding": node.encoding,
        }
        feature = _create_feature("tensor_feature.Tensor", tensor=tensor_content)
    if field.description:
        feature["description"] = field.description
    return _create_sequence_feature("sequence_feature.Sequence", feature) if node.is_sequence else feature


def _create_feature(class_name: str, **content: Any) -> dict[str, Any]:
    return {"pythonClassName": f"{_FEATURES_PACKAGE}.{class_name}", **content}


def _create_sequence_feature(class_name: str, feature: dict[str, Any]) -> dict[str, Any]:
    return _create_feature(class_name, sequence={"feature": feature, "length": "-1"})
