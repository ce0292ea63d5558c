"""Decoding one key of the records as a column. Records store flat lists, so the row shape is inferred."""

import math
from dataclasses import dataclass

import numpy as np

from rlds_builders.converters.rl_unplugged.record_kinds import DMLAB, FINAL_OBSERVATION, RecordKind
from rlds_builders.episodes import images
from rlds_builders.episodes.headers import CORE_GROUPS, FLAG_FIELDS
from rlds_builders.episodes.schema import BYTES, Array, Field, is_in_group
from rlds_builders.errors import DataError, add_error_context
from rlds_builders.rlds.example_parser import ExampleParser
from rlds_builders.rlds.features import BYTES_LIST, INT64_LIST

_CAMERA_FIELD = Field("uint8", (64, 64, 3), image=True)  # Locomotion's camera, which is stored as raw pixels.
_STEP_GROUPS = (*CORE_GROUPS, FINAL_OBSERVATION, "step_type")
_EPISODE_KEYS = (
    *("episode_id", "episode_idx", "checkpoint_idx", "timestamp", "start_idx"),
    *("episode_return", "clipped_episode_return"),
)


@dataclass(frozen=True)
class RecordColumn:
    """One key of the records, and the field that it maps to."""

    key: str
    path: str
    field: Field
    is_step_field: bool
    encoding: str  # "floats", "integers", "strings", "pixels" or "bgr"

    @property
    def width(self) -> int:
        """The number of stored values per row."""
        return 1 if self.encoding == "bgr" else math.prod(self.field.resolve_shape(0))

    def read_values(self, examples: ExampleParser, row_counts: Array, record_indices: Array) -> Array:
        """Decode this column from `examples`, which have `row_counts` rows. `record_indices` are for error messages."""
        row_counts = row_counts if self.is_step_field else np.ones_like(row_counts)
        with add_error_context(f"key {self.key}"):
            values, value_counts = _read_flat_values(examples, self.key, self.encoding)
        for index in np.flatnonzero(value_counts != row_counts * self.width):
            raise DataError(
                f"record {record_indices[index]}: key {self.key}: expected {row_counts[index] * self.width} "
                f"values ({row_counts[index]} rows of {self.field}), found {value_counts[index]}. Store only "
                "records of one task in a shard."
            )
        if self.encoding == "bgr":
            with add_error_context(f"records {record_indices[0]} to {record_indices[-1]}: key {self.key}"):
                return np.ascontiguousarray(images.decode_column(values, self.field)[..., ::-1])
        return values.astype(self.field.row_dtype, copy=False).reshape(row_counts.sum(), *self.field.resolve_shape(0))


def infer_column(
    record: ExampleParser, key: str, list_kind: int | None, row_count: int, kind: RecordKind
) -> RecordColumn:
    """Infer the column for `key` from one `record`, which has `row_count` rows."""
    path = kind.get_field_path(key)
    encoding = {BYTES_LIST: "strings", INT64_LIST: "integers"}.get(list_kind or 0, "floats")
    if encoding == "strings" and path.endswith("/egocentric_camera"):
        return RecordColumn(key, path, _CAMERA_FIELD, True, "pixels")
    values, _ = _read_flat_values(record, key, encoding)
    if not is_in_group(path, *_STEP_GROUPS) and (key in _EPISODE_KEYS or kind.is_transition or len(values) % row_count):
        field = _create_plain_field(encoding, () if len(values) == 1 else (len(values),))
        return RecordColumn(key, f"episode_metadata/{path}", field, False, encoding)
    width, remainder = divmod(len(values), row_count)
    if remainder:
        raise DataError(
            f"expected the same number of values for each of {row_count} steps, found {len(values)} in total, "
            f"which is not a multiple of {row_count}. Check that the file is an RL Unplugged shard."
        )
    if path in FLAG_FIELDS or is_in_group(path, "present"):
        path = f"source/{path}"
    if encoding == "strings" and width and images.detect_codec(values[0]) == "png":
        shape = (*images.decode_field(values[0]).shape, 1)[:3]
        if kind == DMLAB:  # OpenCV encoded DeepMind Lab's PNGs, so other decoders swap red and blue.
            return RecordColumn(key, path, Field("uint8", shape, image=True), True, "bgr")
        field = Field("uint8", shape if width == 1 else (width, *shape), image=True, codec="png")
        return RecordColumn(key, path, field, True, encoding)
    # The environments return continuous observations and actions as vectors, even if `width` is 1.
    is_vector = encoding == "floats" and is_in_group(key.replace(":", "/"), "observation", "action")
    return RecordColumn(
        key, path, _create_plain_field(encoding, (width,) if is_vector or width != 1 else ()), True, encoding
    )


def _create_plain_field(encoding: str, shape: tuple[int, ...]) -> Field:
    return Field({"floats": "float32", "integers": "int64", "strings": BYTES}[encoding], shape)


def _read_flat_values(examples: ExampleParser, key: str, encoding: str) -> tuple[Array, Array]:
    """Return the concatenated values of `key` in `examples`, and the value count of each record."""
    if encoding == "floats":
        return examples.read_floats(key)
    if encoding == "integers":
        return examples.read_integers(key)
    strings, string_counts = examples.read_strings(key)
    if encoding != "pixels":
        return strings, string_counts
    # A record has either one string for all of its images, or one string per image.
    end_offsets = np.cumsum([0, *map(len, strings)])
    return np.frombuffer(bytearray().join(strings), np.uint8), np.diff(end_offsets[np.cumsum(string_counts)], prepend=0)
