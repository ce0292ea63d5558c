"""Mapping LeRobot column keys to field paths, including non-standard keys for the action, observation and reward."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from rlds_builders.episodes.headers import FLAG_FIELDS
from rlds_builders.errors import DataError
from rlds_builders.formats import key_aliases
from rlds_builders.option_syntax import format_options

_RESERVED_GROUPS = (*FLAG_FIELDS, "present", "source")


def standardize_keys(keys: Collection[str], cameras: Collection[str]) -> dict[str, str]:
    """Map each of `keys` to LeRobot's standard key, such as `actions.arm` to `action.arm`.

    A group is not renamed if `keys` already contains the standard group.
    """
    group_by_key = {key: key_aliases.get_top_group(key) for key in keys}
    group_by_role = {}
    for role in dict.fromkeys(key_aliases.ROLE_BY_KEY.values()):
        group_names = key_aliases.list_role_groups(keys, role)
        preferred_groups = [role] * (role in group_names) + ["next.reward"] * (
            role == "reward" and "next.reward" in keys
        )
        if candidate_groups := preferred_groups + group_names:
            group_by_role[role] = candidate_groups[0]
    role_by_group = {group: role for role, group in group_by_role.items()}

    def standardize_key(key: str, group: str) -> str:
        if group in role_by_group:
            return role_by_group[group] + key.removeprefix(group)
        if "observation" not in group_by_role and (key in cameras or key_aliases.is_state_key(key)):
            return f"observation.{key}"
        return role_by_group.get(key, key)

    return {key: standardize_key(key, group) for key, group in group_by_key.items()}


def map_keys_to_paths(keys: list[str], cameras: Collection[str]) -> dict[str, str]:
    """Return the field path of each of `keys`, with dots converted to slashes.

    A key keeps its dot if its prefix is also a column, such as `action.left` when there is an `action` column.
    """
    standard_key_by_key = standardize_keys(keys, cameras)
    standard_keys = set(standard_key_by_key.values())

    def convert_key_to_path(key: str) -> str:
        if key.partition(".")[0] in _RESERVED_GROUPS:
            return f"source/{key}"
        parent_key = next(
            (
                key[:offset]
                for offset, character in enumerate(key)
                if character == "." and key[:offset] in standard_keys
            ),
            None,
        )
        return (
            key.replace(".", "/") if parent_key is None else parent_key.replace(".", "/") + key.removeprefix(parent_key)
        )

    paths, key_by_path = (
        {key: convert_key_to_path(standard_key) for key, standard_key in standard_key_by_key.items()},
        dict[str, str](),
    )
    for key, path in paths.items():
        if key_by_path.setdefault(path, key) != key:
            raise DataError(
                f"expected one column for the field {path}, found {key_by_path[path]} and {key}. Pass "
                f"{format_options({'ignore': key})}."
            )
    return paths


def map_feature_keys_to_paths(features: Mapping[str, Any]) -> dict[str, str]:
    """Return the field path that the reader assigns to each key of `features`, an entry of info.json."""
    camera_keys = [key for key, feature in features.items() if feature.get("dtype") in ("image", "video")]
    with suppress(DataError):  # Two keys have one path, so the dataset was read with one of them ignored.
        return map_keys_to_paths(list(features), camera_keys)
    return {key: key.replace(".", "/") for key in features}
