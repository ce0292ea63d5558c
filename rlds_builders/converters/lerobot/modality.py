"""GR00T's modality.json, which names cameras, annotations and index ranges of the state and the action.

The reader parses each entry into a `Segment` of the field that it refers to, so that the entry is updated when the
field is renamed or concatenated. `metadata["modality"]` stores the entry order and the file's other contents.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

from rlds_builders.converters.lerobot.column_roles import map_feature_keys_to_paths
from rlds_builders.converters.lerobot.task_tables import find_lerobot_info
from rlds_builders.episodes.schema import Field, Schema, Segment
from rlds_builders.errors import format_name_list
from rlds_builders.formats.source import ScannedSource
from rlds_builders.formats.source_info import SourceInfo

MODALITY = "modality"
# By group, the default key of an entry that has no `original_key`. {} is replaced by the entry's name.
_DEFAULT_KEYS = {
    "state": "observation.state",
    "action": "action",
    "video": "observation.images.{}",
    "annotation": "annotation.{}",
}


def attach_segments(schema: Schema, modality: Any, paths: Mapping[str, str]) -> Schema:
    """Return `schema` with its segments replaced by those of `modality`. `paths` maps LeRobot keys to field paths."""
    segments_by_path: dict[str | None, list[Segment]] = {}
    for group, name, entry in _list_entries(modality):
        if (path := paths.get(_get_key(group, name, entry))) in schema.steps:
            segments_by_path.setdefault(path, []).append(_parse_entry(group, name, entry, schema.steps[path]))
    step_fields = {
        path: field.replace(segments=tuple(segments_by_path.get(path, ()))) for path, field in schema.steps.items()
    }
    return dataclasses.replace(schema, steps=step_fields)


def build_modality(info: SourceInfo, keys: Mapping[str, str]) -> tuple[Any, list[str]]:
    """Return modality.json for `info`, and a note that lists omitted entries. `keys` maps paths to LeRobot keys."""
    modality = info.metadata[MODALITY]
    if not isinstance(modality, dict):
        return modality, []
    features = find_lerobot_info(info.metadata).get("features", {})
    feature_paths = {key: path for path, key in keys.items()} | map_feature_keys_to_paths(features)
    new_modality = {
        group: dict(entries) if isinstance(entries, dict) else entries for group, entries in modality.items()
    }
    removed_names = []
    for group, name, entry in _list_entries(modality):
        key = _get_key(group, name, entry)
        path = feature_paths.get(key, key.replace(".", "/"))
        segment_by_path = _find_segments(info.schema, f"{group}.{name}", entry) or {
            field_path: _parse_entry(group, name, entry, info.schema.steps[field_path])
            for field_path in _find_unparsed_fields(info.schema, path, features.get(key, {}), group == "video")
        }
        if candidate_paths := [
            candidate_path
            for candidate_path in (path, *segment_by_path)
            if candidate_path in segment_by_path and candidate_path in keys
        ]:
            updated_entry = _update_entry(
                entry, segment_by_path[candidate_paths[0]], info.schema.steps[candidate_paths[0]], features.get(key)
            )
            new_modality[group][name] = updated_entry | (
                {} if keys[candidate_paths[0]] == key else {"original_key": keys[candidate_paths[0]]}
            )
        # If `provenance.intact` is true, keep an entry whose `key` was never in `features`.
        elif segment_by_path or key in features or not info.provenance.intact:
            del new_modality[group][name]
            removed_names.append(f"{group}.{name}")
    note = f"Omitted {format_name_list(removed_names)} from modality.json: the field was removed or its shape changed."
    return new_modality, [note] if removed_names else []


def update_modality(source: ScannedSource) -> ScannedSource:
    """Return `source` with a `metadata["modality"]` that describes its fields."""
    info = source.info
    if MODALITY not in info.metadata:
        return source
    feature_paths = map_feature_keys_to_paths(find_lerobot_info(info.metadata)["features"])
    keys = {path: path.replace("/", ".") for path in info.schema.steps}
    keys |= {path: key for key, path in feature_paths.items() if path in keys}
    modality, notes = build_modality(info, keys)
    schema = attach_segments(info.schema, modality, {key: path for path, key in keys.items()})
    return source.with_info(*notes, schema=schema, metadata=info.metadata | {MODALITY: modality})


def _list_entries(modality: Any) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield the group, name and content of each entry of `modality` that has GR00T's structure."""
    for group in _DEFAULT_KEYS if isinstance(modality, dict) else ():
        entries = modality[group].items() if isinstance(modality.get(group), dict) else ()
        yield from ((group, name, entry) for name, entry in entries if isinstance(entry, dict))


def _get_key(group: str, name: str, entry: Mapping[str, Any]) -> str:
    return str(entry.get("original_key") or _DEFAULT_KEYS[group].format(name))


def _parse_entry(group: str, name: str, entry: dict[str, Any], field: Field) -> Segment:
    """Return the segment of `field` for `entry`. An entry without a valid range covers the entire field."""
    start, stop = entry.get("start"), entry.get("end")
    is_range = type(start) is int and type(stop) is int and field.contains_range(start, stop)
    return Segment(f"{group}.{name}", entry, *((start, stop) if is_range else ()))


def _find_segments(schema: Schema, name: str, entry: Mapping[str, Any]) -> dict[str, Segment]:
    """Return, by path, the segments that were parsed from `entry`. There are none if a user replaced the entry."""
    return {
        path: segment
        for path, field in schema.steps.items()
        for segment in field.segments
        if segment.name == name and segment.entry == entry
    }


def _find_unparsed_fields(schema: Schema, path: str, feature: Mapping[str, Any], is_camera: bool) -> list[str]:
    """Return the fields whose original path is `path` and whose size still matches `feature`, from info.json.

    A field has no segments if an earlier release stored it, or if `map` changed its dtype.
    """
    shape = feature.get("shape")
    size = math.prod(shape) if isinstance(shape, list) and all(type(length) is int for length in shape) else None
    return [
        field_path
        for field_path, field in schema.steps.items()
        if (field.original_path or field_path) == path
        and (is_camera or size in (None, math.prod(field.resolve_shape(-1))))
    ]


def _update_entry(entry: Mapping[str, Any], segment: Segment, field: Field, feature: Any) -> dict[str, Any]:
    updates: dict[str, Any] = {} if segment.start is None else {"start": segment.start, "end": segment.stop}
    if segment.is_delta:
        updates["absolute"] = False
    if feature and entry.get("dtype", "") == feature.get("dtype") and field.is_dense:
        updates["dtype"] = field.dtype
    return {**entry, **updates}
