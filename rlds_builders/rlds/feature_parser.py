"""A parser for `features.json`, in every version that TFDS has written.

TFDS's parser is not used, because TFDS is slow to import and imports any class that the file names.
"""

import copy
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rlds_builders.episodes.schema import BYTES, TEXT, Field, Shape
from rlds_builders.errors import DataError, add_error_context
from rlds_builders.formats.key_options import is_ignored, require_matches
from rlds_builders.option_syntax import format_options
from rlds_builders.rlds.features import ExampleLayout, FeatureSlot
from rlds_builders.storage.text_encoding import decode_text

# A user-defined feature subclass is parsed as the base class that its content key indicates.
_CLASSES_BY_CONTENT_KEY = {
    "featuresDict": "FeaturesDict",
    "sequence": "Sequence",
    "tensor": "Tensor",
    "image": "Image",
    "text": "Text",
    "classLabel": "ClassLabel",
    "video": "Video",
    "audio": "Audio",
    "boundingBox": "BBoxFeature",
    "translation": "Translation",
}
_TEXT_FEATURE = {"pythonClassName": "Text", "text": {}}


def parse_features(features: dict[str, Any], ignore: Sequence[str] = ()) -> ExampleLayout:
    """Return the layout that `features`, the content of `features.json`, describes.

    Fields that match `ignore` are omitted from the layout's `slots` and `features`.
    """
    parser, filtered_features = _FeatureParser(ignore), copy.deepcopy(features)
    try:
        slots = list(parser.iter_slots(filtered_features, _FeatureContext()))
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, RecursionError) as error:
        raise DataError(
            f"the file is not a valid description of TFDS features ({type(error).__name__}: {error}); expected the "
            "JSON that TFDS writes for a FeaturesDict. Copy or download the file again."
        ) from None
    require_matches("RLDS", "ignore", [pattern.removeprefix("steps/") for pattern in ignore], parser.seen_paths)
    if not any(slot.in_steps for slot in slots):
        raise DataError(
            "expected RLDS, found a TFDS dataset with no `steps`. Its top-level features are "
            f"{sorted({slot.path.partition('/')[0] for slot in slots})[:10]}. Open an episodic dataset, or load "
            "this one with TFDS."
        )
    return ExampleLayout(slots, filtered_features if ignore else features)


def with_labels(layout: ExampleLayout, directory: Path) -> ExampleLayout:
    """Return `layout` with the class names that TFDS stores in separate label files in `directory`."""

    def load_labels(slot: FeatureSlot) -> FeatureSlot:
        if not slot.labels_file or not (file := directory / slot.labels_file).exists():
            return slot
        lines = decode_text(file.read_bytes()).split("\n")
        return replace(slot, field=slot.field.replace(labels=tuple(filter(None, map(str.strip, lines)))))

    return replace(layout, slots=list(map(load_labels, layout.slots)))


def iter_feature_classes(tree: Any) -> Iterator[str]:
    """Yield the qualified name of each class that TFDS would import to read the features in `tree`."""
    for key, value in tree.items() if isinstance(tree, dict) else ():
        if key in ("pythonClassName", "python_class_name", "type") and isinstance(value, str):
            yield value
        else:
            yield from iter_feature_classes(
                json.loads(value) if key in ("content", "json") and isinstance(value, str) else value
            )


@dataclass(frozen=True)
class _FeatureContext:
    """The location of a feature in the feature tree, and what it inherits from its ancestors."""

    keys: tuple[str, ...] = ()
    in_steps: bool = False
    sequence_lengths: Shape = ()  # The length of each enclosing `Sequence`.
    description: str = ""  # The feature's description, or that of the nearest enclosing `Sequence`.

    def with_member(self, name: str) -> "_FeatureContext":
        return replace(self, keys=(*self.keys, name), description="")

    def with_sequence(self, length: Any) -> "_FeatureContext":
        return replace(self, sequence_lengths=(*self.sequence_lengths, _parse_dimension(length)))

    def create_slot(self, leaf_field: Field, **slot_options: Any) -> FeatureSlot:
        keys = self.keys if any("/" in key for key in self.keys) else None
        leaf_field = leaf_field.replace(
            shape=self.sequence_lengths + leaf_field.shape, description=self.description, keys=keys
        )
        return FeatureSlot(
            "/".join(self.keys), leaf_field, self.in_steps, is_sequence=bool(self.sequence_lengths), **slot_options
        )


@dataclass
class _FeatureParser:
    ignore: Sequence[str]
    seen_paths: set[str] = field(default_factory=set)

    def iter_slots(self, node: dict[str, Any], context: _FeatureContext) -> Iterator[FeatureSlot]:
        class_name, content = _unpack_feature(node)
        context = replace(context, description=node.get("description", context.description))
        if class_name == "FeaturesDict":
            is_flat = "type" in node and not node.get("proto_cls")
            yield from self._iter_member_slots(content if is_flat else content.get("features", {}), context)
        elif class_name in ("Dataset", "Sequence") and context.keys == ("steps",) and not context.in_steps:
            yield from self.iter_slots(content["feature"], _FeatureContext(in_steps=True))
        elif class_name in ("Dataset", "Sequence"):
            yield from self.iter_slots(content["feature"], context.with_sequence(content.get("length")))
        elif class_name == "TranslationVariableLanguages" or content.get("variableLanguagesPerExample"):
            for name in ("language", "translation"):
                yield from self.iter_slots(_TEXT_FEATURE, context.with_sequence(None).with_member(name))
        elif class_name == "Translation":
            for name in content["languages"]:
                yield from self.iter_slots(_TEXT_FEATURE, context.with_member(name))
        else:
            with add_error_context(f"field {'/'.join(context.keys)}"):
                yield from _iter_leaf_slots(class_name, content, context)

    def _iter_member_slots(self, members: dict[str, Any], context: _FeatureContext) -> Iterator[FeatureSlot]:
        for name, member in list(members.items()):
            self.seen_paths.add(path := "/".join((*context.keys, name)))
            aliases = {path, path.removeprefix("present/")}  # Ignoring a field also ignores its mask.
            aliases |= {f"steps/{alias}" for alias in aliases if context.in_steps}
            is_excluded = any(is_ignored(alias, self.ignore) for alias in aliases)
            slots = [] if is_excluded else list(self.iter_slots(member, context.with_member(name)))
            if not slots:
                del members[name]
            yield from slots


def _unpack_feature(node: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the class name and the content of the feature `node`."""
    class_name = node.get("pythonClassName", node.get("type", "")).rpartition(".")[2]
    if "type" in node:  # The format of TFDS 4.5 and earlier.
        if isinstance(node["content"], str):
            node["content"] = json.loads(node["content"])
        return class_name, node["content"]
    content_key = next((content_key for content_key in _CLASSES_BY_CONTENT_KEY if content_key in node), None)
    return (
        (_CLASSES_BY_CONTENT_KEY[content_key], node[content_key])
        if content_key
        else (class_name, json.loads(node["jsonFeature"]["json"]))
    )


def _iter_leaf_slots(class_name: str, content: dict[str, Any], context: _FeatureContext) -> Iterator[FeatureSlot]:
    leaf_field = _parse_field(class_name, content)
    encoding = "none" if leaf_field.is_string else (content.get("encoding") or "none").lower()
    if class_name == "Video":
        context, leaf_field = context.with_sequence(leaf_field.shape[0]), leaf_field.replace(shape=leaf_field.shape[1:])
    # Sequence items with different shapes cannot form an array, so each item is returned as its stored bytes.
    if context.sequence_lengths and leaf_field.is_ragged:
        if leaf_field.shape.count(None) > 1:
            yield from _iter_sequence_slots(Field("int32", (len(leaf_field.shape),)), context.with_member("shape"))
            context = context.with_member("value")
        yield from _iter_sequence_slots(Field(BYTES), context)
        return
    has_labels = class_name in ("ClassLabel", "LabeledImage") or "label" in content
    labels_file = FeatureSlot.get_labels_file_name(context.keys, context.in_steps) if has_labels else ""
    yield from _iter_sequence_slots(
        leaf_field, context, encoding=encoding, is_optional=bool(content.get("optional")), labels_file=labels_file
    )


def _iter_sequence_slots(leaf_field: Field, context: _FeatureContext, **slot_options: Any) -> Iterator[FeatureSlot]:
    """Yield the slots for `leaf_field`.

    Nested sequences are stored like a RaggedTensor: flat values and row lengths.
    """
    if len(context.sequence_lengths) < 2:
        yield context.create_slot(leaf_field, **slot_options)
        return
    flat_context = replace(context, sequence_lengths=(None,))
    level_count = len(context.sequence_lengths) - 1 + context.in_steps
    for level in range(context.in_steps, level_count):
        yield flat_context.with_member(f"ragged_row_lengths_{level}").create_slot(Field("int64"), depth=level)
    yield flat_context.with_member("ragged_flat_values").create_slot(leaf_field, depth=level_count, **slot_options)


def _parse_field(class_name: str, content: dict[str, Any]) -> Field:
    if class_name == "Text" and not content.get("use_encoder"):
        return Field(TEXT)
    if class_name == "ClassLabel":
        return Field("int64")
    if class_name == "BBoxFeature":
        return Field("float32", (4,))
    if class_name == "Audio" and (content.get("lazyDecode") or content.get("lazy_decode")):
        return Field(BYTES)  # The content of an audio file.
    if class_name not in ("Tensor", "Scalar", "Audio", "Image", "LabeledImage", "Video"):
        raise DataError(
            f"expected a built-in TFDS feature class, found {class_name}. "
            f"Exclude the field with {format_options({'ignore': 'NAME'})}."
        )
    dimensions = content.get("shape", {})
    shape = tuple(
        map(_parse_dimension, dimensions.get("dimensions", []) if isinstance(dimensions, dict) else dimensions)
    )
    if class_name in ("Tensor", "Scalar", "Audio"):
        return Field(BYTES if content["dtype"] in ("string", "str", "object") else content["dtype"], shape)
    codec = content.get("encodingFormat") or content.get("encoding_format") or "png"
    return Field(content.get("dtype") or "uint8", shape, image=True, codec=codec)


def _parse_dimension(dimension: Any) -> int | None:
    return None if dimension is None or int(dimension) < 0 else int(dimension)
