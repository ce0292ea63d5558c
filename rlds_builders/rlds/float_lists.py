"""Detection of float64 and float16 fields that are lossless as float32 lists, which stock TFDS reads fastest."""

from collections.abc import Iterable

import numpy as np

from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.schema import Array, Schema

ExampleKeys = frozenset[str]  # Field keys in the Example, such as "steps/reward".


def list_candidate_keys(schema: Schema) -> ExampleKeys:
    return frozenset(
        key
        for key, field in schema.get_fields_by_key().items()
        if field.dtype in ("float16", "float64") and field.is_dense and field.row_bytes
    )


def find_exact_keys(batches: Iterable[EpisodeBatch], keys: ExampleKeys) -> ExampleKeys:
    """Return the `keys` whose values are exact in float32 in all `batches`. Stop reading when no key remains."""
    for batch in batches if keys else ():
        columns_by_key = {f"steps/{path}": column for path, column in batch.steps.items()} | batch.episode
        if not (
            keys := frozenset(
                key for key in keys if key not in columns_by_key or _is_exact_in_float32(columns_by_key[key])
            )
        ):
            break
    return keys


def select_fields(schema: Schema, keys: ExampleKeys) -> Schema:
    return schema.select_fields([path for path in schema.steps if f"steps/{path}" in keys], keys)


def _is_exact_in_float32(column: Array) -> bool:
    if column.dtype == object:  # Variable-length rows, which third-party datasets use for episode fields.
        return all(map(_is_exact_in_float32, column))
    with np.errstate(over="ignore", invalid="ignore"):
        float32_values = column.astype(np.float32)
        # TensorFlow's cast flushes subnormal numbers to zero, and may not preserve the payload of a NaN.
        float32_values[np.abs(float32_values) < np.finfo(np.float32).tiny] *= 0
        float32_values[np.isnan(float32_values)] = np.nan
        return float32_values.astype(column.dtype).tobytes() == column.tobytes()
