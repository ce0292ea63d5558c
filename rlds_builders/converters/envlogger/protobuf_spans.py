"""Columnar protobuf parsing and serialization: each call processes one field of many messages."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlds_builders.episodes.schema import Array
from rlds_builders.errors import DataError
from rlds_builders.storage import varints
from rlds_builders.storage.jit import BYTES_IN, INT_TYPE, INTS_IN, INTS_OUT, compile_jit, copy_byte_ranges, read_varint

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
INVALID_LOG_REMEDY = "Check that Envlogger wrote this log, or record it again."
_MALFORMED_MESSAGE = (
    "the protobuf message is malformed: a field has an unknown wire type or extends past the message's end. "
    + INVALID_LOG_REMEDY
)


@dataclass(frozen=True)
class ByteSpans:
    """Byte ranges of `buffer`, each of which is a message or a value. An empty range means that the value is absent."""

    buffer: Array
    starts: Array
    stops: Array
    rows: Array  # The index of the record that each range belongs to, ascending.

    @staticmethod
    def from_sizes(buffer: Array, sizes: Array) -> "ByteSpans":
        stops = np.cumsum(sizes, dtype=np.int64)
        return ByteSpans(buffer, stops - sizes, stops, np.arange(len(sizes)))

    @staticmethod
    def from_bytes(values: Sequence[bytes]) -> "ByteSpans":
        return ByteSpans.from_sizes(np.frombuffer(b"".join(values), np.uint8), np.fromiter(map(len, values), np.int64))

    @staticmethod
    def from_varints(values: Array) -> "ByteSpans":
        varint_bytes, widths = varints.encode_array(values)
        return ByteSpans.from_sizes(varint_bytes, np.ones(len(values), np.int64) if widths is None else widths)

    @staticmethod
    def from_repeated_value(value: bytes, span_count: int) -> "ByteSpans":
        starts = np.zeros(span_count, np.int64)
        return ByteSpans(np.frombuffer(value, np.uint8), starts, starts + len(value), np.arange(span_count))

    @staticmethod
    def concatenate_spans_by_row(components: Sequence["ByteSpans"]) -> "ByteSpans":
        """Concatenate the corresponding spans of `components` for each row, into a new contiguous buffer."""
        sizes = [component.sizes for component in components]
        total_sizes = sum(sizes[1:], sizes[0])
        output_spans = ByteSpans.from_sizes(np.empty(total_sizes.sum(), np.uint8), total_sizes)
        write_offsets = output_spans.starts.copy()
        for component, component_sizes in zip(components, sizes, strict=True):
            copy_byte_ranges(component.buffer, component.starts, component_sizes, output_spans.buffer, write_offsets)
            write_offsets += component_sizes
        return output_spans

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, selection: Any) -> "ByteSpans":
        return ByteSpans(
            self.buffer, *(np.ascontiguousarray(array[selection]) for array in (self.starts, self.stops, self.rows))
        )

    def __iter__(self) -> Iterator[bytes]:
        view = self.buffer.data
        return (bytes(view[start:stop]) for start, stop in zip(self.starts.tolist(), self.stops.tolist(), strict=True))

    @property
    def sizes(self) -> Array:
        return self.stops - self.starts

    def reset_rows(self) -> "ByteSpans":
        return ByteSpans(self.buffer, self.starts, self.stops, np.arange(len(self)))

    def get_first_field_numbers(self) -> Array:
        """Return the number of each message's first field, which must be below 16, or 0 for an empty message."""
        if not len(self.buffer):
            return np.zeros(len(self), np.uint8)
        return (self.buffer.take(self.starts, mode="clip") >> 3) * (self.stops > self.starts)

    def find_field(self, field_number: int) -> "ByteSpans":
        """Return the value of field `field_number` in each message, or an empty span where it is absent."""
        return self._find_values(field_number, is_singular=True, capacity=len(self))

    def find_repeated_field(self, field_number: int, estimated_count: int = 1) -> "ByteSpans":
        """Return every value of the repeated field `field_number`. `estimated_count`, per message, sizes the buffer."""
        return self._find_values(field_number, is_singular=False, capacity=len(self) * estimated_count)

    def _find_values(self, field_number: int, is_singular: bool, capacity: int) -> "ByteSpans":
        starts, stops, rows = np.empty((3, capacity), np.int64)
        try:
            value_count = _scan_field_values(
                self.buffer, self.starts, self.stops, self.rows, field_number, is_singular, starts, stops, rows
            )
        except IndexError:
            raise DataError(_MALFORMED_MESSAGE) from None
        if value_count > capacity:
            return self._find_values(field_number, is_singular, value_count)
        return ByteSpans(self.buffer, starts[:value_count], stops[:value_count], rows[:value_count])

    def label_duplicates(self) -> Array:
        """Return, for each span, the index of the first span with the same bytes."""
        labels = np.empty(len(self), np.int64)
        _assign_labels(self.buffer, self.starts, self.stops, np.zeros(2 << len(self).bit_length(), np.int64), labels)
        return labels

    def as_field(self, field_number: int) -> "ByteSpans":
        """Serialize each span as the value of the length-delimited field `field_number`."""
        tag, sizes = bytes([field_number << 3 | _DELIMITED]), self.sizes
        if len(self) and (sizes == sizes[0]).all():
            return ByteSpans.concatenate_spans_by_row(
                [ByteSpans.from_repeated_value(tag + varints.encode_scalar(int(sizes[0])), len(self)), self]
            )
        return ByteSpans.concatenate_spans_by_row(
            [ByteSpans.from_repeated_value(tag, len(self)), ByteSpans.from_varints(sizes), self]
        )

    def merge_adjacent_spans(self, run_lengths: Array) -> "ByteSpans":
        """Merge each run of `run_lengths[i]` consecutive spans into one. The spans must cover `buffer` in order."""
        return ByteSpans.from_sizes(self.buffer, np.diff(np.append(0, self.stops)[np.cumsum(run_lengths)], prepend=0))

    def apply_mask(self, presence_mask: Array) -> "ByteSpans":
        """Return a copy of these spans that is empty wherever `presence_mask` is false."""
        return ByteSpans(self.buffer, self.starts, np.where(presence_mask, self.stops, self.starts), self.rows)

    def repeat_span(self, repeat_count: int) -> "ByteSpans":
        """Return this object's single span, repeated `repeat_count` times."""
        (value,) = self
        return ByteSpans.from_repeated_value(value, repeat_count)

    def scatter_to_mask(self, mask: Array) -> "ByteSpans":
        """Return one span per element of `mask`: these spans at its true elements, and empty spans elsewhere."""
        starts, stops = np.zeros((2, len(mask)), np.int64)
        starts[mask], stops[mask] = self.starts, self.stops
        return ByteSpans(self.buffer, starts, stops, np.arange(len(mask)))


def group_by_label(labels: Array) -> Iterator[tuple[int, Any]]:
    """Yield each distinct value of `labels` in ascending order, with a slice or the indices that select it."""
    if len(labels) and (labels == labels[0]).all():
        yield int(labels[0]), slice(None)
    elif len(labels):
        # NumPy sorts 16-bit integers in linear time.
        order = np.argsort(labels.astype(np.uint16) if labels.max() < 1 << 16 else labels, kind="stable")
        sorted_labels = labels[order]
        for indices in np.split(order, np.flatnonzero(sorted_labels[1:] != sorted_labels[:-1]) + 1):
            yield int(labels[indices[0]]), indices


@compile_jit(BYTES_IN, INTS_IN, INTS_IN, INTS_IN, INT_TYPE, INT_TYPE, INTS_OUT, INTS_OUT, INTS_OUT)
def _scan_field_values(
    buffer: Array,
    starts: Array,
    stops: Array,
    rows: Array,
    field_number: int,
    is_singular: int,
    value_starts: Array,
    value_stops: Array,
    value_rows: Array,
) -> int:
    """Return the number of values of field `field_number`, and store as many as fit in the `value_*` arrays."""
    value_count = 0
    for index in range(len(starts)):
        offset, stop = starts[index], stops[index]
        if is_singular:
            value_starts[value_count], value_stops[value_count], value_rows[value_count] = offset, offset, rows[index]
        while offset < stop:
            tag, start = read_varint(buffer, offset)
            if tag & 7 == _DELIMITED:
                size, start = read_varint(buffer, start)
            elif tag & 7 == _VARINT:
                size = read_varint(buffer, start)[1] - start
            else:
                size = 8 if tag & 7 == _FIXED64 else 4 if tag & 7 == _FIXED32 else -1
            if not 0 <= size <= stop - start:
                raise DataError(_MALFORMED_MESSAGE)
            offset = start + size
            if tag >> 3 == field_number:
                if value_count < len(value_starts):
                    value_starts[value_count] = start
                    value_stops[value_count] = offset
                    value_rows[value_count] = rows[index]
                value_count += 1 - is_singular
        value_count += is_singular
    return value_count


@compile_jit(BYTES_IN, INTS_IN, INTS_IN, INTS_OUT, INTS_OUT)
def _assign_labels(buffer: Array, starts: Array, stops: Array, hash_table: Array, labels: Array) -> None:
    """Fill `labels` with the index of the first span that equals each span.

    `hash_table` must be zeroed, and stores label + 1. Its length must be a power of two, and at least
    `2 * len(starts)`.
    """
    for index in range(len(starts)):
        start, size = starts[index], stops[index] - starts[index]
        slot = 0
        for offset in range(size):
            slot = (slot * 16777619 ^ buffer[start + offset]) & 0xFFFFFFFF
        while True:
            slot &= len(hash_table) - 1
            if not hash_table[slot]:
                hash_table[slot] = index + 1
            other_index = hash_table[slot] - 1
            if stops[other_index] - starts[other_index] == size:
                offset, other_start = 0, starts[other_index]
                while offset < size and buffer[start + offset] == buffer[other_start + offset]:
                    offset += 1
                if offset == size:
                    break
            slot += 1
        labels[index] = other_index
