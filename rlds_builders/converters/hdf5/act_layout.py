"""The layout that ACT's loader reads: `action`, `observations/qpos`, `qvel` and `images/NAME`, and `sim`."""

from collections.abc import Mapping, Sequence

import numpy as np

from rlds_builders.converters.arrays.key_map import KeyMap
from rlds_builders.episodes import images
from rlds_builders.episodes.schema import Field, Schema, is_in_group, list_parent_groups, select_by_prefix
from rlds_builders.formats import key_aliases
from rlds_builders.formats.robot_fields import find_robot_state_paths
from rlds_builders.storage.hdf5_groups import GroupContents

ACTION, QPOS, QVEL, IMAGES = "action", "observations/qpos", "observations/qvel", "observations/images"


def assign_keys(fields: Mapping[str, Field]) -> dict[str, str]:
    """Return the key of each step field in `fields`. A field whose default key is in use is stored under `source/`."""
    default_keys = {path: _get_default_key(path, field) for path, field in fields.items()}
    keys: dict[str, str] = {}
    used_keys, used_groups = set[str](), set[str]()
    for path in sorted(
        default_keys, key=lambda path: default_keys[path] != path.replace("observation", "observations", 1)
    ):
        key = default_keys[path]
        parent_groups = set(list_parent_groups(key))
        if key in used_keys or key in used_groups or not used_keys.isdisjoint(parent_groups):
            keys[path] = f"source/{path}"
        else:
            keys[path] = key
            used_keys.add(key)
            used_groups |= parent_groups
    return keys


def _get_default_key(path: str, field: Field) -> str:
    group, _, subpath = path.partition("/")
    if group == "observation":
        if field.image or images.is_image(field):
            return f"{IMAGES}/{subpath.removeprefix('images/').replace('/', '_') or 'image'}"
        return f"observations/{subpath}" if subpath else QPOS
    is_reserved = (
        group == "source" or key_aliases.get_key_role(group) not in (None, group) or (group == ACTION and subpath)
    )
    return f"source/{path}" if is_reserved else path


def find_joined_keys(key_map: KeyMap, schema: Schema) -> dict[str, list[str]]:
    """Return the keys that ACT's loader requires and `key_map` lacks, each with the keys to concatenate for it."""

    def list_vector_keys(group: str) -> list[str]:
        fields = select_by_prefix(schema.steps, group)
        vector_paths = (path for path, field in fields.items() if field.is_dense and len(field.shape) <= 1)
        return [key_map.steps[path] for path in vector_paths if path in key_map.steps]

    observation_keys = list_vector_keys("observation")
    component_keys_by_key = {
        ACTION: list_vector_keys("action"),
        QPOS: find_robot_state_paths(dict.fromkeys(observation_keys), "observations/") or observation_keys,
    }
    return {
        key: component_keys
        for key, component_keys in component_keys_by_key.items()
        if component_keys and not any(is_in_group(step_key, key) for step_key in key_map.steps.values())
    }


def add_required_arrays(contents: GroupContents, joined_keys: Mapping[str, Sequence[str]]) -> None:
    """Add what ACT's loader requires to `contents`, where missing: `joined_keys`, `QVEL` and the attribute `sim`."""
    arrays = contents.arrays
    for key, component_keys in joined_keys.items():
        if arrays.keys() >= set(component_keys):
            row_count = min(len(arrays[component_key]) for component_key in component_keys)
            arrays[key] = np.column_stack(
                [arrays[component_key][:row_count].astype(np.float32) for component_key in component_keys]
            )
    if QPOS in arrays and not select_by_prefix(arrays, QVEL):
        arrays[QVEL] = np.zeros(arrays[QPOS].shape, np.float32)  # ACT's loader reads `QVEL` without using it.
    # If `sim` is false, the loader pairs each observation with the preceding action.
    contents.attributes.setdefault("", {}).setdefault("sim", np.asarray(True))


def describe_layout(key_map: KeyMap, joined_keys: Mapping[str, Sequence[str]], has_equal_lengths: bool) -> list[str]:
    """Return summary notes on the synthesized `joined_keys` and `QVEL`, and on ACT's requirements that are not met."""
    keys = dict.fromkeys([*key_map.steps.values(), *joined_keys])
    notes = [
        f"{key} is the concatenation of {', '.join(component_keys)}, as float32."
        for key, component_keys in joined_keys.items()
    ]
    if QPOS in keys and not select_by_prefix(keys, QVEL):
        notes.append(
            f"{QVEL} is filled with zeros: the source has no such field, and ACT's loader reads it without using it."
        )
    if missing_keys := [key for key in (ACTION, QPOS, IMAGES) if not select_by_prefix(keys, key)]:
        notes.append(f"ACT's loader also requires {' and '.join(missing_keys)}, for which the source has no field.")
    if not has_equal_lengths:
        notes.append(
            "The episodes differ in length, but ACT's get_norm_stats stacks them. Change it to concatenate them."
        )
    return notes
