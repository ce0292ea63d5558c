"""`Field` and `Schema`, which describe the columns of a dataset, and functions on field paths."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from rlds_builders.errors import DataError, UsageError
from rlds_builders.storage.array_type import Array as Array

Shape = tuple[int | None, ...]

TEXT = "text"
BYTES = "bytes"
LAZY_CODEC = "held"  # A pseudo-codec: frames stay in the source's representation, and are neither decoded nor encoded.
NUMERIC_DTYPES = (
    *("bool", "float16", "float32", "float64"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
)


class Segment(NamedTuple):
    """A named part of a field, as a format's metadata declares it.

    Attributes:
        name: unique within the dataset, such as `state.left_arm`.
        entry: the declaration that it was parsed from, which only that format interprets.
        start: the first of its dimensions, or None if it is the whole field.
        stop: the dimension after its last.
        is_delta: whether its values were replaced by differences since it was parsed.
    """

    name: str
    entry: dict[str, Any]
    start: int | None = None
    stop: int | None = None
    is_delta: bool = False


@dataclass(frozen=True)
class Field:
    """The type of one value of a step or an episode.

    Its column is always a NumPy array with one row per step (or per episode). Text, bytes and encoded images are
    objects in that array. If the shape varies, each row is an object that contains a separate array.

    Attributes:
        dtype: NumPy's name for a boolean, integer or float type, or "text" or "bytes".
        shape: the shape of one value, with None for a variable dimension. For an image, the shape of its pixels.
        image: whether it is an image, (H, W) or (..., H, W, C), and not a plain array of that shape.
        codec: "png" or "jpeg" if the column contains encoded images.
        quality: the JPEG quality for encoding.
        bounds: the minimum and maximum allowed values.
        keys: the nested keys, if a key in the path itself contains a slash.
        names: the names of a vector's dimensions.
        labels: the class names, if the values are class indices.
        segments: its named parts, which are preserved when it is renamed or concatenated.
        original_path: its path before a field rule renamed it, if one did. It is not stored.
    """

    dtype: str
    shape: Shape = ()
    image: bool = False
    codec: str | None = None
    quality: int = dataclasses.field(default=95, compare=False)
    bounds: tuple[Any, Any] | None = dataclasses.field(default=None, compare=False)
    description: str = dataclasses.field(default="", compare=False)
    keys: tuple[str, ...] | None = None
    names: tuple[str, ...] | None = dataclasses.field(default=None, compare=False)
    labels: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    segments: tuple[Segment, ...] = dataclasses.field(default=(), compare=False, repr=False)
    original_path: str | None = dataclasses.field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.dtype not in (*NUMERIC_DTYPES, TEXT, BYTES):
            raise DataError(
                f"expected booleans, integers, floats, text or bytes, found {self.dtype}. Convert the values to "
                "one of these types."
            )
        if self.names and self.shape != (len(self.names),):  # `names` has the wrong length after a change of `shape`.
            object.__setattr__(self, "names", None)
        if self.segments:
            # `from_tree` passes each segment as a plain tuple.
            segments = (Segment(*values) for values in self.segments)
            valid_segments = tuple(
                segment
                for segment in segments
                if segment.start is None or self.contains_range(segment.start, segment.stop or 0)
            )
            object.__setattr__(self, "segments", valid_segments)

    def contains_range(self, start: int, stop: int) -> bool:
        """Return whether this field is a scalar or vector that has the dimensions from `start` to before `stop`."""
        return self.is_dense and len(self.shape) <= 1 and 0 <= start < stop <= math.prod(self.resolve_shape(0))

    def mark_deltas(self, dimensions: Iterable[int]) -> Self:
        """Return a copy in which each segment that is entirely within `dimensions` has `is_delta` set."""
        delta_dimensions = set(dimensions)
        segments = (
            segment._replace(is_delta=True)
            if segment.start is not None and delta_dimensions.issuperset(range(segment.start, segment.stop or 0))
            else segment
            for segment in self.segments
        )
        return self.replace(segments=tuple(segments))

    @property
    def is_string(self) -> bool:
        return self.dtype in (TEXT, BYTES)

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def image_shape(self) -> Shape:
        return self.shape[-3:]

    @property
    def row_shape(self) -> Shape:
        """The shape of one row of the column: an encoded image counts as one value."""
        return self.shape[:-3] if self.codec else self.shape

    @property
    def row_dtype(self) -> np.dtype[Any]:
        return np.dtype(object if self.codec or self.is_string else self.dtype)

    @property
    def is_ragged(self) -> bool:
        return None in self.row_shape

    @property
    def is_dense(self) -> bool:
        """Whether the column is a plain numeric array."""
        return not (self.codec or self.is_string or self.is_ragged)

    @property
    def is_scalar_like(self) -> bool:
        return self.is_dense and self.shape in ((), (1,))

    @property
    def row_bytes(self) -> int:
        """The bytes of one row in memory: exact if the field is dense, and otherwise an estimate."""
        value_count = math.prod(64 if size is None else size for size in self.shape)
        if self.is_string:
            return 64 * value_count
        raw_bytes = value_count * np.dtype(self.dtype).itemsize
        return raw_bytes // {None: 1, LAZY_CODEC: 1, "png": 2, "jpeg": 10}[self.codec]

    @property
    def is_packed(self) -> bool:
        """Whether this field is stored as raw bytes, because a float32 or int64 list would be lossy or too large."""
        if self.codec or self.is_string or self.dtype == "uint32":  # TFDS cannot read uint32 from bytes.
            return False
        value_count = math.prod(self.resolve_shape(1))
        is_large = self.dtype in ("int8", "uint8", "int16", "uint16") and value_count >= 256
        return self.dtype in ("float16", "float64") or self.is_ragged or value_count == 0 or is_large

    def resolve_shape(self, variable_size: int) -> tuple[int, ...]:
        """Return `row_shape` with `variable_size` for each variable dimension."""
        return tuple(variable_size if size is None else size for size in self.row_shape)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def as_lazy(self) -> Self:
        """Return the field that requests each image without decoding it: as encoded bytes or as a frame reference."""
        return self.replace(codec=self.codec or LAZY_CODEC)

    def __str__(self) -> str:
        shape = str(self.shape).replace("None", "?") if self.shape else ""
        return " ".join(attribute_text for attribute_text in (self.dtype, shape, self.codec) if attribute_text)


@dataclass(frozen=True)
class Schema:
    """The fields of each step and of each episode, by path, such as `observation/arm/0`.

    Attributes:
        steps: the step fields.
        episode: the episode fields.
        tuples: the groups of step fields that were tuples and not dicts.
        fps: the steps per second, if known.
    """

    steps: dict[str, Field]
    episode: dict[str, Field] = dataclasses.field(default_factory=dict)
    tuples: frozenset[str] = frozenset()
    fps: float | None = dataclasses.field(default=None, compare=False)

    def select_fields(self, steps: Iterable[str] = (), episode: Iterable[str] = ()) -> "Schema":
        """Return a schema with only the fields and groups in `steps` and `episode`. Unknown names are ignored."""
        return Schema(
            select_by_prefix(self.steps, *steps), select_by_prefix(self.episode, *episode), self.tuples, self.fps
        )

    def get_fields_by_key(self) -> dict[str, Field]:
        """Return all fields in one dict, with the paths of step fields prefixed by `steps/`."""
        return {f"steps/{path}": field for path, field in self.steps.items()} | self.episode

    def map_fields(self, transform: Callable[[Field], Field]) -> "Schema":
        steps = {path: transform(field) for path, field in self.steps.items()}
        return Schema(steps, {path: transform(field) for path, field in self.episode.items()}, self.tuples, self.fps)

    def with_fps(self, fps: float | None) -> "Schema":
        """Return a copy with the rate `fps`, or this schema if `fps` is None."""
        return self if fps is None else dataclasses.replace(self, fps=fps)

    def as_lazy(self) -> "Schema":
        """Return a copy that requests lazy frames for each camera."""
        cameras = {path: field.as_lazy() for path, field in self.steps.items() if field.image and len(field.shape) <= 3}
        return dataclasses.replace(self, steps=self.steps | cameras)

    def as_decoded(self) -> "Schema":
        """Return a copy that requests all images as pixels."""
        return self.map_fields(lambda field: field.replace(codec=None))

    def as_encoded(self) -> "Schema":
        """Return a copy that requests PNG for each image field that has no codec."""
        return self.map_fields(lambda field: field.replace(codec=field.codec or "png") if field.image else field)

    @property
    def step_bytes(self) -> int:
        return sum(field.row_bytes for field in self.steps.values())

    def require_step_fields(self, paths: Iterable[str]) -> None:
        for path in paths:
            if not select_by_prefix(self.steps, path):
                raise UsageError(f"There is no step field {path!r}. The fields are: {', '.join(self.steps)}.")

    def to_tree(self) -> dict[str, Any]:
        def serialize_fields(fields: dict[str, Field]) -> dict[str, Any]:
            defaults = vars(Field("bool"))
            return {
                path: {
                    name: value
                    for name, value in vars(field.replace(original_path=None)).items()
                    if name == "dtype" or value != defaults[name]
                }
                for path, field in fields.items()
            }

        return {
            "steps": serialize_fields(self.steps),
            "episode": serialize_fields(self.episode),
            "tuples": sorted(self.tuples),
        } | ({"fps": self.fps} if self.fps else {})

    @classmethod
    def from_tree(cls, tree: Mapping[str, Any]) -> Self:
        steps, episode = (
            {path: Field(**attributes) for path, attributes in tree[level].items()} for level in ("steps", "episode")
        )
        return cls(steps, episode, frozenset(tree["tuples"]), tree.get("fps"))

    def __str__(self) -> str:
        return "\n".join(f"{key}: {field}" for key, field in self.get_fields_by_key().items())


def join_segments(fields: Iterable[Field]) -> tuple[Segment, ...]:
    """Return the segments of `fields` that have a `start` and `stop`, offset as if the fields were concatenated.

    Each field is flattened before the concatenation.
    """
    segments, offset = [], 0
    for field in fields:
        for segment in field.segments:
            if segment.start is not None and segment.stop is not None:
                segments.append(segment._replace(start=segment.start + offset, stop=segment.stop + offset))
        offset += math.prod(field.resolve_shape(0))
    return tuple(segments)


def is_in_group(path: str, *groups: str) -> bool:
    """Return whether `path` is one of `groups` or is nested in one."""
    return any(path == group or path.startswith(group + "/") for group in groups)


def select_by_prefix(values_by_path: Mapping[str, Any], *groups: str) -> dict[str, Any]:
    """Return the entries of `values_by_path` whose path is one of `groups` or is nested in one."""
    group_set = set(groups)  # A set is needed for speed, because there may be as many `groups` as paths.

    def is_selected(path: str) -> bool:
        return path in group_set or ("/" in path and is_selected(path.rpartition("/")[0]))

    return {path: value for path, value in values_by_path.items() if is_selected(path)}


def list_parent_groups(path: str) -> list[str]:
    """Return the groups that contain `path`: `a` and `a/b` for `a/b/c`."""
    return [path[:index] for index, character in enumerate(path) if character == "/"]


def rename_top_group(path: str, new_names: Mapping[str, str]) -> str:
    """Return `path` with its first component replaced by its entry in `new_names`, if it has one."""
    group, slash, subpath = path.partition("/")
    return new_names.get(group, group) + slash + subpath


def get_mask_path(path: str) -> str:
    """Return the path of the presence mask, which is true for the steps or episodes that have a value for `path`."""
    return f"present/{path}"


def nest_by_path(values_by_path: Mapping[str, Any], fields: Mapping[str, Field] | None = None) -> dict[str, Any]:
    """Convert `{"a/b": x}` to `{"a": {"b": x}}`.

    An entry of `fields` that has `keys` overrides the split at slashes.
    """

    def get_keys(path: str) -> Sequence[str]:
        field = fields.get(path) if fields else None
        return field.keys if field and field.keys else path.split("/")

    return nest_by_keys(zip(map(get_keys, values_by_path), values_by_path.values(), strict=True))


def nest_by_keys(leaves: Iterable[tuple[Sequence[str], Any]]) -> dict[str, Any]:
    """Convert `leaves` such as `[(("a", "b"), x)]` to `{"a": {"b": x}}`."""
    root: dict[str, Any] = {}
    for (*groups, name), value in leaves:
        node = root
        for group in groups:
            node = node.setdefault(group, {})
        node[name] = value
    return root


def flatten_tree(tree: Any, path: str = "", tuples: set[str] | None = None) -> dict[str, Any]:
    """Return the leaves of the dicts in `tree`, by path.

    If `tuples` is a set, tuples are flattened too, and their paths are added to it.
    """
    if isinstance(tree, Mapping):
        members: Iterable[tuple[Any, Any]] = tree.items()
    elif isinstance(tree, tuple) and tuples is not None:
        members = enumerate(tree)
        tuples.add(path)
    else:
        return {path: tree}
    leaves: dict[str, Any] = {}
    for name, member in members:
        leaves |= flatten_tree(member, f"{path}/{name}" if path else str(name), tuples)
    return leaves
