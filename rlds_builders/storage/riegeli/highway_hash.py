"""The 64-bit HighwayHash with Riegeli's key, which checksums every header and chunk."""

from typing import Any

import numpy as np
from numba import types

from rlds_builders.storage.array_type import Array
from rlds_builders.storage.jit import INT_TYPE, compile_jit

_PACKET_BYTES = 32
_FINAL_ROUNDS = 4
_WORDS_IN = types.Array(types.uint64, 1, "C", readonly=True)
_HALF_BITS, _LOW_MASK, _BYTE_MASK = np.uint64(32), np.uint64(0xFFFFFFFF), np.uint64(0xFF)
# The offsets in the state of its four vectors of four words, and of the current packet.
_V0, _V1, _MUL0, _MUL1, _PACKET = range(0, 20, 4)
# The zipper merge permutation: one hexadecimal digit with the source index of each of 16 bytes.
_ZIPPER = 0x3C25E1F0B4AD9687


def _create_keyed_state() -> Array:
    key = np.frombuffer(b"Riegeli/records\n" * 2, "<u8")
    mul0 = np.array([0xDBE6D5D5FE4CCE2F, 0xA4093822299F31D0, 0x13198A2E03707344, 0x243F6A8885A308D3], np.uint64)
    mul1 = np.array([0x3BD39E10CB0EF593, 0xC0ACF169B5F18A8C, 0xBE5466CF34E90C6C, 0x452821E638D01377], np.uint64)
    return np.concatenate(
        [mul0 ^ key, mul1 ^ (key >> _HALF_BITS | key << _HALF_BITS), mul0, mul1, np.zeros(4, np.uint64)]
    )


_KEYED_STATE = _create_keyed_state()


def compute_checksum(buffer: Any) -> int:
    remainder_size = len(buffer) % _PACKET_BYTES
    words = np.frombuffer(buffer, "<u8", (len(buffer) - remainder_size) // 8)
    last_packet = np.frombuffer(_pad_last_packet(bytes(buffer[len(buffer) - remainder_size :])), "<u8")
    return _compute_hash(_KEYED_STATE.copy(), words, last_packet, remainder_size)


def _pad_last_packet(remainder_bytes: bytes) -> bytes:
    aligned_bytes, unaligned_bytes = (
        remainder_bytes[: len(remainder_bytes) // 4 * 4],
        remainder_bytes[len(remainder_bytes) // 4 * 4 :],
    )
    if len(remainder_bytes) >= 16:
        return aligned_bytes.ljust(28, b"\0") + remainder_bytes[-4:]
    sampled_bytes = (
        bytes([unaligned_bytes[0], unaligned_bytes[len(unaligned_bytes) // 2], unaligned_bytes[-1]])
        if unaligned_bytes
        else b""
    )
    return aligned_bytes.ljust(16, b"\0") + sampled_bytes.ljust(16, b"\0")


# No bounds checks: indices are constants or below `len(words)`, and none depends on the data.
@compile_jit(types.uint64[::1], _WORDS_IN, _WORDS_IN, INT_TYPE, check_bounds=False)
def _compute_hash(state: Array, words: Array, last_packet: Array, remainder_size: int) -> int:
    full_packet_count = len(words) // 4
    rotation = np.uint64(remainder_size)
    for packet_index in range(full_packet_count + (remainder_size > 0) + _FINAL_ROUNDS):
        for lane in range(4):
            if packet_index < full_packet_count:
                word = words[4 * packet_index + lane]
            elif packet_index == full_packet_count and remainder_size:
                word = last_packet[lane]
                state[_V0 + lane] += rotation << _HALF_BITS | rotation
                low_bits, high_bits = state[_V1 + lane] & _LOW_MASK, state[_V1 + lane] >> _HALF_BITS
                low_bits, high_bits = (
                    low_bits << rotation | low_bits >> (_HALF_BITS - rotation),
                    high_bits << rotation | high_bits >> (_HALF_BITS - rotation),
                )
                state[_V1 + lane] = high_bits << _HALF_BITS | low_bits & _LOW_MASK
            else:
                word = state[_V0 + (lane ^ 2)]
                word = word >> _HALF_BITS | word << _HALF_BITS
            state[_PACKET + lane] = word
        for lane in range(4):
            v0, v1 = state[_V0 + lane], state[_V1 + lane] + state[_MUL0 + lane] + state[_PACKET + lane]
            state[_MUL0 + lane] ^= (v1 & _LOW_MASK) * (v0 >> _HALF_BITS)
            v0 += state[_MUL1 + lane]
            state[_MUL1 + lane] ^= (v0 & _LOW_MASK) * (v1 >> _HALF_BITS)
            state[_V0 + lane], state[_V1 + lane] = v0, v1
        for target_index in range(0, 8, 2):  # Add each shuffled pair of v1 to v0, and then the reverse.
            low_bits, high_bits = state[target_index ^ 4], state[(target_index ^ 4) + 1]
            shuffled_low_bits = shuffled_high_bits = np.uint64(0)
            for byte_index in range(16):
                source_index = _ZIPPER >> 4 * (15 - byte_index) & 15
                byte = (low_bits if source_index < 8 else high_bits) >> np.uint64(8 * (source_index & 7)) & _BYTE_MASK
                if byte_index < 8:
                    shuffled_low_bits |= byte << np.uint64(8 * byte_index)
                else:
                    shuffled_high_bits |= byte << np.uint64(8 * (byte_index - 8))
            state[target_index] += shuffled_low_bits
            state[target_index + 1] += shuffled_high_bits
    return state[_V0] + state[_V1] + state[_MUL0] + state[_MUL1]
