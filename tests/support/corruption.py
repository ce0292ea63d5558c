"""Seeded corruption of files, and a limit on the memory that reading them may use."""

import tracemalloc
from contextlib import contextmanager

import numpy as np

MAX_BYTES = 32 << 20


def iter_corrupted_files(files, round_count, corruption_function):
    """For `round_count` rounds, apply `corruption_function` to a random one of `files`, yield it, and restore it."""
    rng, files = np.random.default_rng(0), sorted(files)
    for _ in range(round_count):
        file = files[rng.integers(len(files))]
        original_bytes = file.read_bytes()
        file.write_bytes(corruption_function(bytearray(original_bytes), rng))
        yield file
        file.write_bytes(original_bytes)


def flip_random_bit(file_bytes, rng):
    file_bytes[rng.integers(len(file_bytes))] ^= 1 << rng.integers(8)
    return file_bytes


def truncate_at_random_offset(file_bytes, rng):
    return file_bytes[: rng.integers(len(file_bytes))]


def replace_random_byte(file_bytes, rng):
    """Replace one byte of `file_bytes`, usually with a boundary value for a length field."""
    file_bytes[rng.integers(len(file_bytes))] = rng.choice([0, 1, 0x7F, 0x80, 0xFF, rng.integers(256)])
    return file_bytes


@contextmanager
def assert_bounded_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < MAX_BYTES
    finally:
        tracemalloc.stop()
