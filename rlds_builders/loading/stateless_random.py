"""Stateless random numbers that depend only on the sample, not on its batch, thread or process.

Each sample has a 64-bit key. Creating a generator per sample would cost more than the sample itself, so the keys are
hashed as arrays.
"""

import numpy as np

from rlds_builders.episodes.schema import Array


def derive_keys(keys: Array, *salts: Array | int) -> Array:
    """Hash `keys` with each of `salts` using SplitMix64. Different salts produce independent keys."""
    for salt in salts:
        keys = keys + (np.atleast_1d(salt).astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(factor)
    return keys


def compute_sample_keys(seed: int, epochs: Array | int, sample_indices: Array) -> Array:
    return derive_keys(np.array([seed], np.uint64), 0, epochs, sample_indices)


def draw_uniform(keys: Array, salt: int) -> Array:
    """Return a uniform value in [0, 1) for each of `keys`. Each `salt` produces an independent value."""
    return (derive_keys(keys, salt) >> np.uint64(11)) * 2.0**-53
