"""The byte ranges of each field and camera frame in a TFRecord shard, for partial reads of a record."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import google_crc32c
import numpy as np

from rlds_builders.episodes import columns, images
from rlds_builders.episodes.frame_readers import FrameReader, FrameReference
from rlds_builders.episodes.schema import Array, Field
from rlds_builders.errors import DataError
from rlds_builders.rlds import tfrecord
from rlds_builders.rlds.features import BYTES_LIST, ExampleLayout
from rlds_builders.storage import varints
from rlds_builders.storage.byte_ranges import read_ranges

EXTENT_DTYPE = np.dtype([("offset", "<i8"), ("size", "<u4"), ("crc32c", "<u4")])  # The field names are stored on disk.

_FIELD_1_TAG, _FIELD_2_TAG = 1 << 3 | 2, 2 << 3 | 2  # The protobuf tags of length-delimited fields 1 and 2.


@dataclass(frozen=True, eq=False)
class ShardFrameIndex:
    """The byte range and checksum of each Example entry and each camera frame in one shard."""

    keys: Array  # The Example keys, in column order.
    entry_extents: Array  # An `EXTENT_DTYPE` per record and key, with `size` 0 if the record lacks the key.
    frame_counts: Array  # The frame count per record and key; 0 for keys that are not cameras.
    frame_extents: Array  # An `EXTENT_DTYPE` per frame, ordered by record and then by key.

    @cached_property
    def columns_by_key(self) -> dict[str, int]:
        return {key: column for column, key in enumerate(self.keys.tolist())}

    @cached_property
    def _frame_stops(self) -> Array:
        return np.cumsum(self.frame_counts, dtype=np.int64).reshape(self.frame_counts.shape)

    def get_frame_extents(self, record_index: int, key: str) -> Array:
        cell_index = record_index, self.columns_by_key[key]
        return self.frame_extents[
            self._frame_stops[cell_index] - self.frame_counts[cell_index] : self._frame_stops[cell_index]
        ]


def read_extents(path: Path, extents: Array) -> Iterator[memoryview]:
    """Like `read_ranges`, but verify each of `extents` against its checksum."""
    return map(_verify_checksum, read_ranges(path, extents["offset"], extents["size"]), extents["crc32c"].tolist())


def _verify_checksum(extent_bytes: memoryview, expected_crc: int) -> memoryview:
    if (actual_crc := tfrecord.compute_crc32c(extent_bytes)) != expected_crc:
        raise DataError(
            f"a value fails its checksum (expected CRC32C {expected_crc:#010x}, found {actual_crc:#010x}): the file is "
            "corrupt. Copy or download it again."
        )
    return extent_bytes


@dataclass(eq=False)
class ShardFrameReader(FrameReader):
    """Reads the frames of one camera of one episode from the byte ranges `extents` of `shard_path`."""

    shard_path: Path
    extents: Array
    field: Field
    # Called with a read error. Returns the episode's frames if the shard was rewritten, and otherwise raises the error
    # with the episode's name.
    reread_frames: Callable[[Exception], Array]
    _successor: "ShardFrameReader | None" = None

    def read_encoded_images(self, indices: Array) -> list[bytes]:
        if self._successor:
            return self._successor.read_encoded_images(indices)
        try:
            return list(map(bytes, read_extents(self.shard_path, self.extents.take(indices))))
        except (DataError, OSError) as error:
            # Check for a rewritten shard only after an error, since frames that pass their checksums are valid.
            column = self.reread_frames(error)
        if not isinstance(column[0], FrameReference):
            return column[indices].tolist()
        self._successor = cast(ShardFrameReader, column[0].frame_reader)
        return self.read_encoded_images(indices)

    def iter_frames(self, indices: Array) -> Iterator[Array]:
        for index_slice in np.array_split(indices, 1 + len(indices) // 64):
            yield from (
                images.decode_image(encoded_image, self.field)
                for encoded_image in self.read_encoded_images(index_slice)
            )


class FrameIndexBuilder:
    """Builds a `ShardFrameIndex` from a shard's records, which `add_record` must receive in order."""

    def __init__(self, layout: ExampleLayout) -> None:
        self._keys = [key for slot in layout.slots for key in slot.example_keys]
        self._columns_by_key = {key.encode(): column for column, key in enumerate(self._keys)}
        self._camera_columns = [self._columns_by_key[slot.key.encode()] for slot in layout.camera_slots]
        self._record_extents: list[tuple[Array, Array, Array]] = []
        self._is_canonical = True

    def add_record(
        self, buffers: Sequence[Any], offset: int, encoded_images: Mapping[str, Sequence[bytes]] | None = None
    ) -> None:
        """Index the record whose framing starts at `offset`. `buffers` is the entire record, or as from `encode_batch`.

        `encoded_images` optionally maps each camera's key to its frames, which avoids parsing them from the record.
        """
        try:
            header, *entry_buffers = _split_record(memoryview(buffers[0])) if len(buffers) == 1 else buffers
            entries = zip(entry_buffers[::2], entry_buffers[1::2], strict=True)
            self._add_entries(entries, offset + tfrecord.HEADER_BYTES + len(header), encoded_images)
        except (IndexError, ValueError):
            self._is_canonical = False

    def _add_entries(
        self, entries: Iterable[tuple[Any, Any]], offset: int, encoded_images: Mapping[str, Sequence[bytes]] | None
    ) -> None:
        extents, frame_extents = [(0, 0, 0)] * len(self._keys), dict[int, Array]()
        for entry_header, values in entries:
            entry_start = varints.find_content_range(entry_header, 0)[0]
            key = bytes(entry_header[slice(*varints.find_content_range(entry_header, entry_start))])
            if (column := self._columns_by_key.get(key)) is not None:
                extents[column] = (
                    offset,
                    len(entry_header) + len(values),
                    tfrecord.compute_crc32c(values, tfrecord.compute_crc32c(entry_header)),
                )
                if column in self._camera_columns:
                    camera_images = encoded_images[key.decode()] if encoded_images else _split_encoded_images(values)
                    frame_extents[column] = _compute_frame_extents(camera_images, values, offset + len(entry_header))
            offset += len(entry_header) + len(values)
        frame_counts = np.zeros(len(self._keys), "<u4")
        frame_counts[self._camera_columns] = [
            len(frame_extents.setdefault(column, np.zeros(0, EXTENT_DTYPE))) for column in self._camera_columns
        ]
        self._record_extents.append(
            (
                np.array(extents, EXTENT_DTYPE),
                frame_counts,
                np.concatenate([frame_extents[camera_column] for camera_column in self._camera_columns]),
            )
        )

    def build_index(self) -> ShardFrameIndex | None:
        """Return the frame index, or None if there are no records or a record is not in canonical protobuf encoding."""
        if not (self._is_canonical and self._record_extents):
            return None
        entry_extents, frame_counts, frame_extents = zip(*self._record_extents, strict=True)
        return ShardFrameIndex(
            np.array(self._keys), np.stack(entry_extents), np.stack(frame_counts), np.concatenate(frame_extents)
        )


def _split_record(record: memoryview) -> list[memoryview]:
    """Return the Example header of `record`, followed by each entry's header and list content, alternating."""
    offset = _find_content_start(record, 0, _FIELD_1_TAG, len(record))
    buffers = [record[:offset]]
    while offset < len(record):
        stop = varints.find_content_range(record, offset)[1]
        key_offset = _find_content_start(record, offset, _FIELD_1_TAG, stop)
        values_offset = _find_content_start(
            record, varints.find_content_range(record, key_offset)[1], _FIELD_2_TAG, stop
        )
        if values_offset < stop and record[values_offset] >> 3 == BYTES_LIST:
            values_offset = _find_content_start(record, values_offset, _FIELD_1_TAG, stop)
        buffers += record[offset:values_offset], record[values_offset:stop]
        offset = stop
    return buffers


def _find_content_start(record: memoryview, offset: int, tag: int, stop: int) -> int:
    """Return the content offset of the protobuf field at `offset` in `record`.

    Raise `ValueError` unless the field has `tag` and ends at `stop`.
    """
    content_start, content_end = varints.find_content_range(record, offset)
    if record[offset] != tag or content_end != stop or stop > len(record):
        raise ValueError
    return content_start


def _split_encoded_images(values: Any) -> list[Array]:
    list_bytes, encoded_images, offset = np.frombuffer(values, np.uint8), [], 0
    while offset < len(list_bytes):
        start, stop = varints.find_content_range(values, offset)
        if values[offset] != _FIELD_1_TAG:
            raise ValueError
        encoded_images.append(list_bytes[start:stop])
        offset = stop
    return encoded_images


def _compute_frame_extents(encoded_images: Sequence[Any], values: Any, offset: int) -> Array:
    """Return the extent of each of `encoded_images` in the serialized bytes list `values`, which starts at `offset`."""
    extents = np.empty(len(encoded_images), EXTENT_DTYPE)
    sizes = np.fromiter(map(len, encoded_images), np.int64, len(encoded_images))
    varint_widths = varints.encode_array(sizes)[1]
    bounds = columns.compute_bounds(1 + (1 if varint_widths is None else varint_widths) + sizes)
    list_bytes = np.frombuffer(values, np.uint8)
    start_offsets = bounds[1:] - sizes
    is_bitmap = (list_bytes.take(start_offsets, mode="clip") == ord("B")) & (
        list_bytes.take(start_offsets + 1, mode="clip") == ord("M")
    )
    # A BMP frame must be converted to PNG when it is read, so it cannot be read directly from its extent.
    if bounds[-1] != len(list_bytes) or is_bitmap.any():
        raise ValueError
    extents["offset"] = offset + start_offsets
    extents["size"] = sizes
    extents["crc32c"] = list(map(google_crc32c.value, encoded_images))
    return extents
