"""Columns and batches of random values."""

from collections.abc import Sequence

import numpy as np

from rlds_builders.episodes import images
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.columns import to_object_array
from rlds_builders.episodes.schema import TEXT, Array, Field, Schema


def generate_column(field: Field, row_count: int, rng: np.random.Generator) -> Array:
    """Return `row_count` random rows for `field`, including edge cases of its type."""
    if field.is_ragged:
        image_shape = field.shape[len(field.row_shape) :]
        shapes = (field.resolve_shape(int(rng.integers(1, 4))) + image_shape for _ in range(row_count))
        return to_object_array(generate_column(field.replace(shape=shape), 1, rng)[0] for shape in shapes)
    shape = (row_count, *(8 if size is None else size for size in field.shape))
    if field.is_string:
        texts = to_object_array(["", "pick up the cube", "größer 世界", "a\0b"])
        byte_strings = to_object_array([b"", b"\xff\0ends in zeros\0\0", b"plain"])
        choices = texts if field.dtype == TEXT else byte_strings
        return choices[rng.integers(len(choices), size=shape)]
    if field.dtype == "bool":
        return rng.random(shape) < 0.5
    if field.bounds:
        min_value, max_value = (np.nan_to_num(bound, posinf=1e3, neginf=-1e3) for bound in field.bounds)
        return rng.uniform(min_value, max_value, shape).astype(field.dtype)
    if field.dtype.startswith("float"):
        values = rng.standard_normal(shape).astype(field.dtype)
    else:
        limits = np.iinfo(field.dtype)
        values = rng.integers(limits.min, limits.max, shape, np.dtype(field.dtype), endpoint=True)
    return images.encode_column(values, field) if field.codec else values


def generate_batch(schema: Schema, lengths: Sequence[int], rng: np.random.Generator) -> EpisodeBatch:
    """Return random episodes with `schema` and `lengths`."""
    return EpisodeBatch(
        np.array(lengths, np.int64),
        {path: generate_column(field, sum(lengths), rng) for path, field in schema.steps.items()},
        {path: generate_column(field, len(lengths), rng) for path, field in schema.episode.items()},
    )
