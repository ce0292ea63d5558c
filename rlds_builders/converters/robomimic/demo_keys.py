"""The key under which robomimic stores each field in a demo's group."""

from collections.abc import Mapping
from typing import Any

from rlds_builders.converters.arrays import hdf5_serialization as writing
from rlds_builders.converters.arrays.key_map import KeyMap
from rlds_builders.converters.robomimic import MASK_FIELDS
from rlds_builders.episodes.schema import Schema, is_in_group
from rlds_builders.formats.key_aliases import EPISODE_INSTRUCTION_PATH

NUM_SAMPLES = "num_samples"
_KEYS_BY_ROLE = {"observation": "obs", "next_observation": "next_obs", "action": "actions", "reward": "rewards"}
_FLAT_OBSERVATION_KEY = "flat"  # robomimic's key for an observation that is a single array.


def create_demo_key_map(schema: Schema, layout: Mapping[str, Any], is_original: bool) -> KeyMap:
    """Return the location of each field of `schema`: the location in `layout`, or else robomimic's default.

    `is_original` means that the export reproduces the original file.
    """
    key_map = writing.create_key_map(
        schema, layout, _get_default_key, [MASK_FIELDS, *[EPISODE_INSTRUCTION_PATH] * is_original]
    )
    key_map.finals = {path: f"next_{key}" for path, key in key_map.steps.items() if is_in_group(key, "obs")}
    if not is_original:  # The sink recomputes `num_samples`, so the export manifest must store the field's value.
        key_map.episode = {path: key for path, key in key_map.episode.items() if tuple(key) != ("", NUM_SAMPLES)}
    return key_map


def _get_default_key(path: str) -> str:
    group, slash, subpath = path.partition("/")
    if group in _KEYS_BY_ROLE:
        return _KEYS_BY_ROLE[group] + (
            f"/{_FLAT_OBSERVATION_KEY}" if group.endswith("observation") and not subpath else slash + subpath
        )
    return f"source/{path}" if group in (*_KEYS_BY_ROLE.values(), "source") else path
