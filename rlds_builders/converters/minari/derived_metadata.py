"""Removal of the stored spaces that no longer describe a dataset's fields.

`total_episodes` and `total_steps` need no handling here: the source omits them from the metadata, and the sink
recomputes them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlds_builders.building.execution import Execution
from rlds_builders.converters.minari import spaces
from rlds_builders.converters.minari.layout import to_field_path, to_minari_key
from rlds_builders.converters.minari.metadata import SPACE_BY_KEY
from rlds_builders.episodes.schema import Field, Schema, select_by_prefix
from rlds_builders.errors import DataError
from rlds_builders.formats.source import Source
from rlds_builders.formats.source_info import SourceInfo
from rlds_builders.formats.transform import find_stored_episodes
from rlds_builders.storage import typed_json


def remove_stale_spaces(source: Source, execution: Execution) -> Source:
    """Return `source` without the spaces that a transform invalidated. No episode is read."""
    if not source.info.has_changed_steps or not len(source):
        return source
    info_by_source_id = {
        id(stored_source): stored_source.info
        for stored_source, _ in find_stored_episodes(source, np.arange(len(source)))
    }
    metadata = dict(source.info.metadata)
    for key, metadata_key in SPACE_BY_KEY.items():
        if metadata_key in metadata and _is_space_stale(
            key, metadata[metadata_key], source.schema, list(info_by_source_id.values())
        ):
            del metadata[metadata_key]
    return source.with_info(metadata=metadata)


def _is_space_stale(key: str, space_json: Any, schema: Schema, stored_infos: Sequence[SourceInfo]) -> bool:
    """Return whether the serialized space `space_json` no longer describes the fields of `schema` under `key`.

    Only fields that differ from `stored_infos` are checked, because Minari allows data whose dtype differs from its
    space's.
    """
    fields, original_field_maps = _get_fields(schema, key), [_get_fields(info.schema, key) for info in stored_infos]
    changed_keys = [
        leaf_key
        for leaf_key, field in fields.items()
        if not any(
            leaf_key in original_fields and _is_same_field(field, original_fields[leaf_key])
            for original_fields in original_field_maps
        )
    ]
    if not changed_keys and any(original_fields.keys() == fields.keys() for original_fields in original_field_maps):
        return False
    try:
        space = spaces.parse_space(space_json, key)
    except DataError:  # An unparsable space is kept only if the user supplied it for the changed fields.
        return any(typed_json.is_equal(space_json, info.metadata.get(SPACE_BY_KEY[key])) for info in stored_infos)
    if space.leaves.keys() != fields.keys():
        return True
    return not all(
        _is_field_in_space(
            fields[leaf_key],
            space.leaves[leaf_key].field,
            [original_fields.get(leaf_key) for original_fields in original_field_maps],
        )
        for leaf_key in changed_keys
    )


def _get_fields(schema: Schema, key: str) -> Mapping[str, Field]:
    return {to_minari_key(path): field for path, field in select_by_prefix(schema.steps, to_field_path(key)).items()}


def _is_same_field(field: Field, other_field: Field) -> bool:
    return (field.dtype, field.shape) == (other_field.dtype, other_field.shape) and _has_same_bounds(field, other_field)


def _has_same_bounds(left_field: Field, right_field: Field) -> bool:
    if left_field.is_string or not (left_field.bounds or right_field.bounds):
        return True
    left_bounds, right_bounds = (
        spaces.get_bounds(left_field.replace(bounds=field.bounds)) for field in (left_field, right_field)
    )
    return all(map(np.array_equal, left_bounds, right_bounds))


def _is_field_in_space(field: Field, declared_field: Field, original_fields: Sequence[Field | None]) -> bool:
    """Return whether the space leaf `declared_field` describes `field`, which differs from all `original_fields`."""
    # Minari reads a grayscale image without the channel axis that an encoded image has.
    shapes = (field.shape, field.shape[:2]) if field.image and field.shape[2:] == (1,) else (field.shape,)
    if declared_field.dtype != field.dtype or declared_field.shape not in shapes:
        return False
    if field.is_string:
        return True
    declared_field = field.replace(bounds=declared_field.bounds)
    (low, high), (declared_low, declared_high) = spaces.get_bounds(field), spaces.get_bounds(declared_field)
    if (declared_low <= low).all() and (high <= declared_high).all():
        return True
    # A transform clears `field.bounds` if they may be invalid. If the bounds of `declared_field` differ from the bounds
    # of all `original_fields`, the user declared them for the new values.
    return not field.bounds and not any(
        original_field and _has_same_bounds(declared_field, original_field) for original_field in original_fields
    )
