"""Transposed Riegeli chunks, which store the values of each protobuf field in a separate buffer.

A state machine reassembles the records, from the last byte of the last record to the first byte of the first. Each
state emits one field, or opens or closes a message. If a state has several successors, a stream of transitions selects
one.
"""

from functools import lru_cache

import numpy as np

from rlds_builders.errors import DataError
from rlds_builders.storage.array_type import Array
from rlds_builders.storage.jit import (
    BYTES_IN,
    BYTES_OUT,
    INT_TYPE,
    INTS_IN,
    INTS_OUT,
    compile_jit,
    copy_bytes,
    read_varint,
)
from rlds_builders.storage.riegeli.compression import ByteReader

# The action of a state. The first four are stored as these values, and the others are derived from a field's tag.
_NO_OP, _RAW_RECORD, _MESSAGE_START, _RECORD_START, _MESSAGE_END, _STRING, _FIXED, _VARINT, _INLINE, _ERROR = range(10)
_ACTION_BY_WIRE_TYPE = np.array([_VARINT, _FIXED, _STRING, _FIXED, _FIXED, _FIXED, _MESSAGE_END, _ERROR])
_BYTES_BY_WIRE_TYPE = np.array([0, 8, 0, 0, 0, 4, 0, 0])
_FIRST_TAG = 8
# A varint subtype below `_FIRST_INLINE` is the varint's width minus 1. Any other is the varint's value plus
# `_FIRST_INLINE`.
_FIRST_INLINE = 10
_STATE_WIDTH = 5
_MAX_DEPTH = 256  # Riegeli's writer nests at most 100 levels.
_MAX_OVERHEAD = 16  # The max header bytes, and state transitions, per decoded byte.


def decode_chunk(reader: ByteReader, record_count: int, decoded_size: int) -> tuple[Array, Array]:
    """Return the `decoded_size` bytes of `record_count` records, and their start offsets plus the total size."""
    codec, max_bytes = reader.read_codec(), _MAX_OVERHEAD * (decoded_size + record_count) + 1024
    header_reader = ByteReader(codec.decompress(reader.read_bytes(reader.read_varint_value()), max_bytes))
    bucket_count, buffer_count = header_reader.read_varint_value(), header_reader.read_varint_value()
    bucket_sizes, buffer_sizes = (
        header_reader.read_varint_array(bucket_count),
        header_reader.read_varint_array(buffer_count),
    )
    states, initial_state = _read_states(header_reader.read_remaining_bytes().tobytes())

    buckets, remaining_bytes = [np.zeros(0, np.uint8)], min(max_bytes, int(buffer_sizes.sum()))
    for bucket_size in bucket_sizes.tolist():
        buckets.append(codec.decompress(reader.read_bytes(bucket_size), remaining_bytes))
        remaining_bytes -= len(buckets[-1])
    if remaining_bytes:
        raise DataError(
            f"expected {int(buffer_sizes.sum()):,} bytes of buffers, found {sum(map(len, buckets)):,} bytes in "
            "the chunk's buckets."
        )
    buffers = buckets[-1] if bucket_count == 1 else np.concatenate(buckets)
    transitions = codec.decompress(reader.read_remaining_bytes(), max_bytes)

    record_bytes = np.empty(decoded_size, np.uint8)
    record_bounds = np.empty(record_count + 1, np.int64)
    stack = np.empty(2 * _MAX_DEPTH, np.int64)
    buffer_ends = buffer_sizes.cumsum()
    _run_state_machine(
        states,
        initial_state,
        transitions,
        buffers,
        buffer_ends - buffer_sizes,
        buffer_ends,
        stack,
        max_bytes,
        record_bytes,
        record_bounds,
    )
    return record_bytes, record_bounds


@lru_cache(maxsize=4)  # A writer that flushes often repeats one state machine in thousands of small chunks.
def _read_states(state_bytes: bytes) -> tuple[Array, int]:
    """Parse `state_bytes` into a flat array of states, and the index of the initial state.

    Each state has `_STATE_WIDTH` values: its action, tag, operand, buffer and successor.
    """
    reader = ByteReader(np.frombuffer(state_bytes, np.uint8))
    state_count = reader.read_varint_value()
    tags, successors = reader.read_varint_array(state_count), reader.read_varint_array(state_count)
    wire_types = tags & 7
    actions = np.where(tags < _FIRST_TAG, tags, _ACTION_BY_WIRE_TYPE[wire_types])
    if (is_unknown := (actions == _ERROR) | ((tags > _RECORD_START) & (tags < _FIRST_TAG))).any():
        raise DataError(
            f"a state has an unknown tag, {tags[is_unknown][0]}; expected 0 to {_RECORD_START}, or a protobuf tag "
            "with a wire type below 7."
        )
    tags[actions == _MESSAGE_END] -= 4  # Wire type 6 denotes a length-delimited submessage.

    operands = _BYTES_BY_WIRE_TYPE[wire_types]
    varint_states = np.flatnonzero(actions == _VARINT)
    subtypes = reader.read_bytes(len(varint_states)).astype(np.int64)
    operands[varint_states] = np.where(subtypes < _FIRST_INLINE, subtypes + 1, subtypes - _FIRST_INLINE)
    actions[varint_states[subtypes >= _FIRST_INLINE]] = _INLINE
    actions[(actions == _FIXED) & (operands == 0)] = _NO_OP  # The start or end of a group consists only of its tag.

    buffer_indices = np.zeros(state_count, np.int64)
    has_buffer = np.isin(actions, (_RAW_RECORD, _STRING, _FIXED, _VARINT))
    buffer_indices[has_buffer] = reader.read_varint_array(int(has_buffer.sum()))
    return np.stack([actions, tags, operands, buffer_indices, successors], axis=1).ravel(), int(
        reader.read_varint_array(1)[0]
    )


@compile_jit(BYTES_OUT, INT_TYPE, INT_TYPE)
def _prepend_varint(buffer: Array, offset: int, value: int) -> int:
    shift = continuation_bit = 0
    while value >> shift > 0x7F:
        shift += 7
    while shift >= 0:
        offset -= 1
        buffer[offset] = value >> shift & 0x7F | continuation_bit
        shift, continuation_bit = shift - 7, 0x80
    return offset


@compile_jit(INTS_IN, INT_TYPE, BYTES_IN, BYTES_IN, INTS_OUT, INTS_IN, INTS_OUT, INT_TYPE, BYTES_OUT, INTS_OUT)
def _run_state_machine(
    states: Array,
    state: int,
    transitions: Array,
    buffers: Array,
    cursors: Array,
    buffer_ends: Array,
    stack: Array,
    remaining_iterations: int,
    record_bytes: Array,
    bounds: Array,
) -> None:
    """Fill `record_bytes` and `bounds` backward. `remaining_iterations` prevents an infinite loop on corrupt input."""
    state_count = len(states) // _STATE_WIDTH
    offset, remaining_records = len(record_bytes), len(bounds) - 1
    bounds[remaining_records] = offset
    depth = transition_index = repeat_count = 0
    while remaining_iterations > 0 and offset >= 0 and depth >= 0 and remaining_records >= 0:
        remaining_iterations -= 1
        row = state * _STATE_WIDTH
        action, tag, operand, buffer = states[row], states[row + 1], states[row + 2], states[row + 3]
        if action == _MESSAGE_END:
            stack[depth], stack[depth + 1] = offset, tag
            depth, tag = depth + 2, 0
        elif action == _MESSAGE_START:
            depth -= 2
            tag = stack[depth + 1]
            offset = _prepend_varint(record_bytes, offset, stack[depth] - offset)
        elif action == _INLINE:
            offset = _prepend_varint(record_bytes, offset, operand)
        elif action != _NO_OP and action != _RECORD_START:
            start = cursors[buffer]
            if action == _STRING:
                operand, content_start = read_varint(buffers, start)
                operand += content_start - start
            elif action == _RAW_RECORD:  # The last buffer has the sizes of the non-protobuf records.
                operand, cursors[-1] = read_varint(buffers, cursors[-1])
            if operand < 0 or operand > buffer_ends[buffer] - start:
                break
            offset -= operand
            copy_bytes(buffers, start, record_bytes, offset, operand)
            cursors[buffer] = start + operand
            if action == _VARINT:  # Varints are stored without their continuation bits.
                for byte_index in range(offset, offset + operand - 1):
                    record_bytes[byte_index] |= 0x80
        if tag >= _FIRST_TAG:
            offset = _prepend_varint(record_bytes, offset, tag)
        elif action == _RECORD_START or action == _RAW_RECORD:  # noqa: SIM109  # `in` is slow to compile
            if depth:
                break
            remaining_records -= 1
            bounds[remaining_records] = offset

        state = states[row + 4]
        if state >= state_count:  # An implicit successor, which consumes no transition.
            state -= state_count
        elif repeat_count:
            repeat_count -= 1
        elif transition_index < len(transitions):
            # The byte has an offset from the first successor, and the count of following transitions with offset 0.
            state += transitions[transition_index] >> 2
            repeat_count = transitions[transition_index] & 3
            transition_index += 1
        elif offset == 0 and remaining_records == 0 and depth == 0 and bounds[0] == 0:
            return
        else:
            break
    raise DataError("its state machine does not produce the record count and size that its header declares.")
