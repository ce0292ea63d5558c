"""Compatibility checks and merging of dataset metadata, for `merge` and `append`."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import combinations
from typing import Any

import numpy as np

from rlds_builders.errors import DataError, truncate_text
from rlds_builders.storage import typed_json

Metadata = dict[str, Any]

REFERENCE_SCORE_KEYS = ("ref_min_score", "ref_max_score")  # The returns of a random policy and of an expert.
MERGED_KEY, APPENDED_KEY = "merged", "appended"
# Keys that a recorder stores in addition to `env_spec`, if `env_spec` does not describe the environment exactly.
EXACT_SPEC_KEY = "env_spec_exact"  # `env_spec` with its tuples and arrays preserved, which JSON converts to lists.
OMITTED_SPEC_KEY = "env_spec_omitted"  # A signature of each function or object that `env_spec` omits.
# Gymnasium wrappers that change no observation, reward or ending.
PASSIVE_WRAPPERS = ("HumanRendering", "RecordEpisodeStatistics", "RecordVideo", "RenderCollection")
_DISPLAY_OPTIONS = ("render_mode", "has_renderer", "has_offscreen_renderer")
_STEP_LIMIT = "step limit"  # The property's name, and its key in `OMITTED_SPEC_KEY` for an unregistered environment.


def intersect_metadata(dicts: Sequence[Metadata]) -> Metadata:
    """Return the entries that are equal in all `dicts`."""
    first_dict, *other_dicts = dicts
    return {
        key: value
        for key, value in first_dict.items()
        if all(key in other_dict and typed_json.is_equal(value, other_dict[key]) for other_dict in other_dicts)
    }


def factor_common_metadata(metadata_by_name: Mapping[str, Metadata], key: str, fallback_key: str = "") -> Metadata:
    """Return the entries that all of `metadata_by_name` share, with the remaining entries by name under `key`.

    If `key` is itself a shared entry, `fallback_key` is used.
    """
    common_entries = intersect_metadata(list(metadata_by_name.values()))
    specific_entries = {
        name: {entry_key: entry_value for entry_key, entry_value in metadata.items() if entry_key not in common_entries}
        for name, metadata in metadata_by_name.items()
    }
    return (
        common_entries | {fallback_key if key in common_entries and fallback_key else key: specific_entries}
        if any(specific_entries.values())
        else common_entries
    )


def merge_metadata(metadata_list: Sequence[Metadata]) -> Metadata:
    """Return the common entries of `metadata_list`, with each dataset's remaining entries listed under `MERGED_KEY`."""
    common_entries = {key: value for key, value in intersect_metadata(metadata_list).items() if key != MERGED_KEY}
    specific_entries = [
        {key: value for key, value in metadata.items() if key not in common_entries} for metadata in metadata_list
    ]
    return common_entries | {MERGED_KEY: specific_entries} if any(specific_entries) else common_entries


def append_metadata(existing_metadata: Metadata, added_metadata: Metadata) -> Metadata:
    """Return `existing_metadata`, with the differing entries of `added_metadata` as a new item under `APPENDED_KEY`."""
    common_entries, earlier_entries = (
        intersect_metadata([added_metadata, existing_metadata]),
        _get_components(existing_metadata, APPENDED_KEY),
    )
    differing_entries = {key: value for key, value in added_metadata.items() if key not in common_entries}
    if not differing_entries or any(typed_json.is_equal(differing_entries, entry) for entry in earlier_entries):
        return existing_metadata
    return existing_metadata | {APPENDED_KEY: [*earlier_entries, differing_entries]}


def require_same_environment(expected: Metadata, actual: Metadata, expected_source: object, remedy: str) -> None:
    """Raise `DataError`, ending in `remedy`, if `expected` and `actual` describe different environments.

    Only properties that both specify are compared. `expected_source` is the dataset that has `expected`.
    """
    for name, *values in _find_differences(expected, actual):
        texts = [truncate_text(str(value), 120) for value in values]
        raise DataError(f"expected the {name} {texts[0]} as in {expected_source}, found {texts[1]}. {remedy}")


def is_same_environment(metadata_list: Sequence[Metadata]) -> bool:
    metadata_by_key = {compute_environment_key(metadata): metadata for metadata in metadata_list}
    return not any(any(_find_differences(*pair)) for pair in combinations(metadata_by_key.values(), 2))


def _find_differences(expected: Metadata, actual: Metadata) -> Iterator[tuple[str, Any, Any]]:
    """Yield the name and both values of each environment property that differs between `expected` and `actual`."""
    actual_properties = list(_iter_environment_properties(actual))
    for name, value in _iter_environment_properties(expected):
        yield from (
            (name, value, actual_value)
            for key, actual_value in actual_properties
            if key == name and not _is_equivalent(value, actual_value)
        )


def list_step_limits(metadata_list: Sequence[Metadata]) -> list[int | None]:
    """Return the distinct step limits of `metadata_list` in ascending order. None means no limit, and sorts last."""
    limit_values = (
        value
        for metadata in metadata_list
        for name, value in _iter_environment_properties(metadata)
        if name == _STEP_LIMIT
    )
    limits = {value for value in limit_values if value is None or isinstance(value, int)}
    return sorted(limits, key=lambda limit: math.inf if limit is None else limit)


def apply_largest_step_limit(metadata_list: Sequence[Metadata]) -> list[Metadata]:
    """Return `metadata_list` with each step limit replaced by the largest one, as Minari's `combine_datasets` does."""
    limits = list_step_limits(metadata_list)
    return [_replace_step_limit(metadata, limits[-1]) if len(limits) > 1 else metadata for metadata in metadata_list]


def _replace_step_limit(metadata: Metadata, limit: int | None) -> Metadata:
    updated_metadata = dict(metadata)
    for key, limit_key in (
        ("env_spec", "max_episode_steps"),
        (EXACT_SPEC_KEY, "max_episode_steps"),
        (OMITTED_SPEC_KEY, _STEP_LIMIT),
    ):
        if isinstance(spec := _try_parse_json(metadata.get(key)), dict) and spec.get(limit_key, limit) != limit:
            spec = spec | {limit_key: limit}
            updated_metadata[key] = json.dumps(spec) if isinstance(metadata[key], str) else spec
    for key in (MERGED_KEY, APPENDED_KEY):
        if isinstance(components := metadata.get(key), list):
            updated_metadata[key] = [
                _replace_step_limit(component, limit) if isinstance(component, dict) else component
                for component in components
            ]
    return updated_metadata


def share_environment_spec(metadata_list: Sequence[Metadata]) -> list[Metadata]:
    """Return `metadata_list` with the first `env_spec` in all items that have one, so that merging preserves it.

    All items must describe the same environment. The specs may differ in JSON formatting, or in options such as
    `render_mode`.
    """
    keys = ("env_spec", EXACT_SPEC_KEY)
    first_metadata = next((metadata for metadata in metadata_list if _has_environment_spec(metadata)), {})
    spec = {key: first_metadata[key] for key in keys if key in first_metadata}
    return [
        {key: value for key, value in metadata.items() if key in spec or key not in keys} | spec
        if _has_environment_spec(metadata)
        else metadata
        for metadata in metadata_list
    ]


def _has_environment_spec(metadata: Metadata) -> bool:
    return isinstance(spec := _try_parse_json(metadata.get("env_spec")), dict) and "id" in spec


def compute_environment_key(metadata: Metadata) -> str:
    """Return a key that is equal for datasets whose `metadata` has identical environment properties."""
    return repr(list(_iter_environment_properties(metadata)))


def get_control_frequency(env_args: Any) -> float | None:
    """Return `control_freq`, in steps per second, from robosuite's `env_args`, or None if it is missing or invalid."""
    match _try_parse_json(env_args):
        case {"env_kwargs": {"control_freq": int(frequency) | float(frequency)}} if 0 < frequency < math.inf:
            return float(frequency)
    return None


def _is_equivalent(value: Any, other_value: Any) -> bool:
    if isinstance(value, str) and isinstance(other_value, str):
        return value == other_value or _try_parse_json(value) == _try_parse_json(other_value)
    return typed_json.is_equal(value, other_value)


def _iter_environment_properties(metadata: Metadata) -> Iterator[tuple[str, Any]]:
    if isinstance(metadata.get("environment"), str):
        yield "environment", metadata["environment"]
    for key, name_key, options_key in (("env_spec", "id", "kwargs"), ("env_args", "env_name", "env_kwargs")):
        if isinstance(spec := _try_parse_json(metadata.get(key)), dict) and name_key in spec:
            yield "environment", spec[name_key]
            if isinstance(spec.get(options_key), dict):
                for option, value in spec[options_key].items():
                    if option not in _DISPLAY_OPTIONS:
                        yield f"environment option {option} =", value
                yield "environment options", sorted(spec[options_key].keys() - set(_DISPLAY_OPTIONS))
    yield from _iter_gymnasium_properties(_try_parse_json(metadata.get("env_spec")), metadata.get(OMITTED_SPEC_KEY))
    yield from _iter_robot_properties(metadata.get("info"))
    if isinstance(specs := metadata.get("environment_specs"), dict):
        for name_key, spec in specs.items():
            with suppress(TypeError):
                yield str(name_key).replace("_", " "), to_plain_json(spec)
    for key in ("observation_space", "action_space"):
        if metadata.get(key) is not None:
            yield key.replace("_", " "), metadata[key]
    for component in (*_get_components(metadata, MERGED_KEY), *_get_components(metadata, APPENDED_KEY)):
        if isinstance(component, dict):
            # A merged or appended `component` stores only the entries that differ from `metadata`.
            yield from _iter_environment_properties({OMITTED_SPEC_KEY: metadata.get(OMITTED_SPEC_KEY)} | component)


def _iter_gymnasium_properties(spec: Any, omitted_signatures: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(spec, dict):
        yield from (
            omitted_signatures.items() if isinstance(omitted_signatures, dict) else ()
        )  # An unregistered environment.
        return
    if "max_episode_steps" in spec:
        yield _STEP_LIMIT, spec["max_episode_steps"]
    if isinstance(wrappers := spec.get("additional_wrappers"), list):
        active_wrappers = [
            wrapper for wrapper in wrappers if isinstance(wrapper, dict) and wrapper.get("name") not in PASSIVE_WRAPPERS
        ]
        yield "wrappers", [wrapper.get("name") for wrapper in active_wrappers]
        for index, wrapper in enumerate(active_wrappers):
            yield f"wrapper {index}, {wrapper.get('name')}, with", wrapper.get("kwargs")
    yield "functions and objects", omitted_signatures or {}


def _iter_robot_properties(info: Any) -> Iterator[tuple[str, Any]]:
    """Yield the robot type, frame rate and dimension names from `info`, the content of LeRobot's `info.json`."""
    if not isinstance(info, dict) or not isinstance(info.get("features"), dict):
        return
    if info.get("robot_type") not in (None, "", "unknown"):
        yield "robot_type", info["robot_type"]
    with suppress(KeyError, TypeError, ValueError):
        yield "frame rate", float(info["fps"])
    for key, feature in info["features"].items():
        if isinstance(feature, dict) and feature.get("dtype") not in ("image", "video"):
            names = flatten_dimension_names(feature.get("names"))
            if len(names) > 1:  # A single name labels the entire vector.
                yield from ((f"name of {key}[{index}] to be", name) for index, name in enumerate(names))


def flatten_dimension_names(names: Any) -> list[str]:
    """Return `names` as a flat list. It is a list, a dict of lists such as `motors`, or a dict of indices by name."""
    if isinstance(names, dict):
        has_indices = all(isinstance(value, int) for value in names.values())
        names = sorted(names, key=names.__getitem__) if has_indices else list(names.values())
    if isinstance(names, list):
        return [name for member in names for name in flatten_dimension_names(member)]
    return [names] if isinstance(names, str) else []


def _get_components(metadata: Metadata, key: str) -> list[Any]:
    components = metadata.get(key, [])
    return components if isinstance(components, list) else [components]


def _try_parse_json(value: Any) -> Any:
    """Return `value` parsed as JSON if possible, so that spacing and key order do not affect comparisons."""
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    return value


def to_plain_json(tree: Any) -> str:
    """Return `tree` as standard JSON, in which arrays and tuples become lists."""

    def convert_numpy(value: Any) -> Any:
        if not isinstance(value, np.ndarray | np.generic):
            raise TypeError(
                f"JSON cannot represent a {type(value).__name__}; expected a dict, list, string, number or array."
            )
        return value.tolist()

    return json.dumps(tree, default=convert_numpy)
