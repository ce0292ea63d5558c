"""The inverse of schema widening, for episodes that were originally stored with the narrower schema."""

from collections.abc import Mapping

import numpy as np

from rlds_builders.episodes import columns, images, value_conversion
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.schema import BYTES, TEXT, Array, Field, Schema
from rlds_builders.storage.text_encoding import decode_text


def narrow_batch(batch: EpisodeBatch, wide_schema: Schema, narrow_schema: Schema) -> EpisodeBatch:
    """Return `batch`, which was read under `wide_schema`, with the fields and types of `narrow_schema`."""

    def narrow_columns(
        columns_by_path: Mapping[str, Array], wide_fields: Mapping[str, Field], fields: Mapping[str, Field]
    ) -> dict[str, Array]:
        return {path: _narrow_column(columns_by_path[path], wide_fields[path], field) for path, field in fields.items()}

    step_columns = narrow_columns(batch.steps, wide_schema.steps, narrow_schema.steps)
    episode_columns = narrow_columns(batch.episode, wide_schema.episode, narrow_schema.episode)
    return EpisodeBatch(batch.lengths, step_columns, episode_columns, batch.indices)


def _narrow_column(column: Array, wide_field: Field, field: Field) -> Array:
    if wide_field == field:
        return column
    if not len(column):
        return columns.create_zeros(field, 0)
    if wide_field.is_ragged:
        rows = [_narrow_values(np.asarray(row)[None], wide_field, field)[0] for row in column]
        return columns.to_object_array(rows) if field.is_ragged else np.stack(rows)
    return _narrow_values(column, wide_field, field)


def _narrow_values(column: Array, wide_field: Field, field: Field) -> Array:
    if wide_field.codec:  # If `field` was JPEG and `wide_field` is PNG, encoding as JPEG again would change the pixels.
        return column
    if field.codec:
        return images.encode_column(
            value_conversion.cast_column(column, Field(field.dtype)), field.replace(codec="png")
        )
    if (wide_field.dtype, field.dtype) == (BYTES, TEXT):
        return columns.to_object_array(map(decode_text, column.flat)).reshape(column.shape)
    return value_conversion.cast_column(column, Field(field.dtype))
