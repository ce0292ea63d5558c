"""The user's options for arrays, and the inference of each key's role where no option specifies it."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from rlds_builders.converters.arrays.table_options import TableOptions
from rlds_builders.episodes import images
from rlds_builders.episodes.headers import FLAG_FIELDS
from rlds_builders.episodes.schema import Field, is_in_group
from rlds_builders.errors import AmbiguousMappingError, UsageError
from rlds_builders.formats import key_aliases
from rlds_builders.formats.key_options import is_ignored, require_matches
from rlds_builders.option_syntax import format_options
from rlds_builders.storage.directory_listing import to_natural_sort_key

ROLES = ("observation", "action", "reward", "next_observation")
FLAG_ROLES = ("terminated", "truncated")
AUTORESET_MODES = ("next_step", "same_step", "none")
NEXT_STEP, SAME_STEP, NO_AUTORESET = AUTORESET_MODES
JUMPS = "jumps"  # The value of `episodes` that splits the rows wherever the observation jumps.
_RESERVED_NAMES = (*ROLES, *FLAG_FIELDS, "discount", "present", "source")
_MAX_OPTION_WIDTH = 48
_ROLE_NAMES = sorted(key_aliases.ROLE_BY_KEY, key=len, reverse=True)
_PREFIXED_KEY = re.compile(rf"({'|'.join(_ROLE_NAMES)})(?:[_ ](.+)|(\d+)|\[(\d+)\])", re.IGNORECASE)
_DIMENSION_SUFFIX = re.compile(r"((dim|feature|joint)_?)?\d+")
_ROLE_UNDER_NEXT = {"reward": "next/reward", "next_observation": "next/observation"}  # LeRobot, TorchRL
_STATE_KEY_PATTERNS = {
    "observation": re.compile(r"states?_?(.*\d)"),
    "next_observation": re.compile(r"next_states?_?(.*\d)"),
}

Interpretation = tuple[Mapping[str, Any], str]  # The options that select the interpretation, and its description.


@dataclass(frozen=True)
class ArrayMapping:
    """The parsed options of `open_arrays`. See that function for each option."""

    # The keys for each of `ROLES` and `FLAG_ROLES`.
    roles: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    boundary: tuple[str, str] | None = None  # An option in `key_aliases.BOUNDARY_KEYS`, and its value.
    episodes: str | None = None
    order: str | None = None
    constants: Sequence[str] = ()
    per_step: Sequence[str] = ()
    ignore: Sequence[str] = ()
    channel_order: str | None = None
    table: TableOptions = dataclasses.field(default_factory=TableOptions)
    autoreset: str | None = None
    environment_count: int | None = None
    horizon: int | None = None
    shift: bool | None = None
    directory_splits: bool | None = None
    is_tabular: bool = False  # Whether keys are a table's columns, so that `action_0` alone is a vector.
    # Which keys become the observation if no key has that role: "none" (no keys), "sensors" (cameras and robot state)
    # or "all" (all keys without a role).
    default_observation: Literal["none", "sensors", "all"] = "sensors"

    def __post_init__(self) -> None:
        if self.channel_order not in (None, "rgb", "bgr"):
            raise UsageError(f"channel_order must be 'rgb' or 'bgr'; got {self.channel_order!r}.")
        if self.autoreset not in (None, *AUTORESET_MODES):
            raise UsageError(f"autoreset must be one of {', '.join(AUTORESET_MODES)}; got {self.autoreset!r}.")
        if self.has_resets and self.episodes == "/":
            raise UsageError(
                f"{format_options({'autoreset': self.autoreset})} splits a file at each ending flag, which "
                f"conflicts with {format_options({'episodes': '/'})}. Remove one of the two options."
            )
        for name, value in (("horizon", self.horizon), ("environment_count", self.environment_count)):
            if value is not None and value < 1:
                raise UsageError(f"{name} must be an integer of at least 1; got {value!r}.")
        if self.is_interleaved and (self.boundary or self.episodes not in (None, "rows")):
            name, argument = self.boundary or ("episodes", self.episodes)
            raise UsageError(
                f"{format_options({'environment_count': self.environment_count})} applies only to flat rows, and "
                f"conflicts with {format_options({name: argument})}. Remove one of the two options."
            )

    @property
    def is_interleaved(self) -> bool:
        return (self.environment_count or 1) > 1

    @property
    def has_resets(self) -> bool:
        return self.autoreset in (NEXT_STEP, SAME_STEP)

    @property
    def has_key_options(self) -> bool:
        return any((self.roles, self.boundary, self.order, self.constants, self.per_step, self.ignore))

    def require_keys(self, path: object, keys: Collection[str]) -> None:
        """Raise `UsageError` if an option matches none of `keys`. `path` is the prefix of the message."""
        patterns_by_option = {
            "ignore": self.ignore,
            "constants": self.constants,
            "per_step": self.per_step,
            **self.roles,
        }
        patterns_by_option |= {
            option: [key] for option, key in (self.boundary or ("", ""), ("order", self.order)) if key
        }
        for option, patterns in patterns_by_option.items():
            if option in ROLES:
                patterns = [pattern for pattern in patterns if not _find_members(pattern, keys)]
            require_matches(path, option, patterns, keys)

    def get_flag_meaning(self, key: str, root: str = "") -> str | None:
        """Return the meaning of `key` under `root`: "terminated", "truncated", "done", or None if it is not a flag."""
        if explicit_meaning := next((flag for flag in FLAG_ROLES if key in self.roles.get(flag, ())), None):
            return explicit_meaning
        flag_meaning = key_aliases.get_flag_meaning(key.removeprefix(root))
        return None if flag_meaning in self.roles or self.boundary == ("episode_starts", key) else flag_meaning


@dataclass(frozen=True)
class RoleAssignment:
    """The step field path of each key that has a role.

    Calling an instance with a key returns the key's role or None.
    """

    paths: dict[str, str]
    # The keys of each role that is concatenated into one vector. `paths` maps them to `action/0`, `action/1`, ...
    joined_keys: dict[str, tuple[str, ...]]
    root: str = ""  # The group that contains all step arrays, such as `data/`.

    @staticmethod
    def from_keys(keys: Collection[str], mapping: ArrayMapping, root: str = "") -> "RoleAssignment":
        """Assign roles to `keys`: first as `mapping` specifies, then by inference for the keys under `root`."""
        roles = RoleAssignment({}, {}, root)
        for role in ROLES:
            previous_paths = dict(roles.paths)
            roles._assign_role(role, mapping.roles.get(role, ()), keys)
            if reassigned_keys := [key for key, path in previous_paths.items() if roles.paths[key] != path]:
                raise UsageError(
                    f"the key {reassigned_keys[0]!r} cannot be the {role}, because it is already the "
                    f"{previous_paths[reassigned_keys[0]].partition('/')[0]}. To copy it, use `steps` in a config."
                )
        unassigned_keys = [key for key in keys if key not in roles.paths and key.startswith(root)]
        unassigned_keys = [
            key for key in unassigned_keys if not is_ignored(key, mapping.constants) or key_aliases.get_key_role(key)
        ]
        for role in (role for role in ROLES if role not in mapping.roles):
            roles._infer_role(role, unassigned_keys, mapping.is_tabular)
        return roles

    def _assign_role(self, role: str, names: Sequence[str], keys: Collection[str]) -> None:
        if len(names) == 1 and (members := _find_members(names[0], keys)):
            self.paths.update({key: role + _get_suffix(key, len(names[0])) for key in members})
        elif names:
            sorted_keys = sorted(keys, key=to_natural_sort_key)
            self._join_keys(
                role,
                [key for name in names for key in _find_members(name, sorted_keys) or _match_keys(name, sorted_keys)],
            )

    def _join_keys(self, role: str, keys: list[str]) -> None:
        self.paths.update({key: f"{role}/{index}" for index, key in enumerate(keys)})
        self.joined_keys[role] = tuple(keys)

    def _infer_role(self, role: str, keys: list[str], is_tabular: bool) -> None:
        """Assign `role` to the `keys` whose names match it: a key or group, numbered dimensions, or prefixed keys."""
        top_groups = {key: key_aliases.get_top_group(key.removeprefix(self.root)) for key in keys}
        if role_groups := sorted(key_aliases.list_role_groups(top_groups.values(), role)):
            if len(role_groups) > 1:
                raise create_ambiguity_error(
                    f"the keys {' and '.join(map(repr, role_groups))} could each be the {role}",
                    [({role: self.root + top_group}, "") for top_group in role_groups],
                )
            self._assign_role(role, [self.root + role_groups[0]], keys)
            return
        if role in _ROLE_UNDER_NEXT and (members := _find_members(self.root + _ROLE_UNDER_NEXT[role], keys)):
            self._assign_role(role, [self.root + _ROLE_UNDER_NEXT[role]], members)
            return
        matches = {key: _PREFIXED_KEY.fullmatch(top_group) for key, top_group in top_groups.items()}
        name_suffixes = {
            key: match[match.lastindex or 0]
            for key, match in matches.items()
            if match and key_aliases.get_key_role(match[1]) == role
        }
        state_suffixes = {
            key: match[1]
            for key, top_group in top_groups.items()
            if role in _STATE_KEY_PATTERNS and (match := _STATE_KEY_PATTERNS[role].fullmatch(top_group))
        }
        if (
            is_tabular
            and role == "action"
            and [*name_suffixes.values()] == ["0"]
            and "/" not in next(iter(name_suffixes))
        ):
            self._join_keys(role, [*name_suffixes])  # A vector with one dimension, such as Pendulum's action.
        elif dimension_keys := _sort_dimension_keys(name_suffixes or state_suffixes):
            self._join_keys(role, dimension_keys)
        elif role != "reward":  # A key such as `reward_ctrl` is only one term of the reward.
            subpaths = {key: _get_suffix(key, len(self.root + top_groups[key])) for key in name_suffixes}
            self.paths.update(
                {key: f"{role}/{name_suffix}{subpaths[key]}" for key, name_suffix in name_suffixes.items()}
            )

    def to_options(self) -> dict[str, Any]:
        """Return the options that would request this assignment, for roles that are one key, group or joined vector."""
        names_by_role = {
            self(key): key.removesuffix(path.removeprefix(str(self(key)))) for key, path in self.paths.items()
        }
        options = {
            role: name
            for role, name in names_by_role.items()
            if role
            and all(path == role + key.removeprefix(name) for key, path in self.paths.items() if self(key) == role)
        }
        return options | {role: list(keys) for role, keys in self.joined_keys.items()}

    def __call__(self, key: str) -> str | None:
        return self.paths[key].partition("/")[0] if key in self.paths else None

    def map_step_paths(self, fields: Mapping[str, Field], default_observation: str) -> dict[str, str]:
        """Return the key of each step field by path, where `fields` has the row field of each per-step key.

        `default_observation` selects the observation keys if no key has that role.
        """
        names = {key: key.removeprefix(self.root) for key in fields}
        observation_names = set()
        if default_observation != "none" and "observation" not in map(self, fields):
            observation_names = {
                name for key, name in names.items() if default_observation == "all" or _is_sensor_key(name, fields[key])
            }

        def get_path(key: str, name: str) -> str:
            if key in self.paths:
                return self.paths[key]
            if name in ("discount", "discounts") and fields[key] in (Field("float32"), Field("float64")):
                return "discount"
            if name.startswith("next_") and (observation_name := name.removeprefix("next_")) in observation_names:
                return f"next_observation/{_to_nested_key(observation_name, observation_names)}"
            if name in observation_names:
                return f"observation/{_to_nested_key(name, observation_names)}"
            return f"source/{name}" if is_in_group(name, *_RESERVED_NAMES) else name

        paths: dict[str, str] = {}
        for key, name in names.items():
            paths[f"source/{key}" if (path := get_path(key, name)) in paths else path] = key
        return paths


def _find_members(name: str, keys: Iterable[str]) -> list[str]:
    """Return the key `name`, or else the keys in the group `name`. Dots and slashes are equivalent."""
    group = key_aliases.normalize_key(name)
    members = [key for key in keys if is_in_group(key_aliases.normalize_key(key), group)]
    return [name] if name in members else members


def _match_keys(pattern: str, keys: Iterable[str]) -> list[str]:
    return [key for key in keys if is_ignored(key_aliases.normalize_key(key), [key_aliases.normalize_key(pattern)])]


def _get_suffix(key: str, prefix_length: int) -> str:
    """Return the subpath of `key` after `prefix_length` characters.

    If the subpath starts with a dot, dots become slashes.
    """
    suffix = key[prefix_length:]
    return key_aliases.normalize_key(suffix) if suffix.startswith(".") else suffix


def _to_nested_key(key: str, keys: Collection[str]) -> str:
    """Return `key` with dots as slashes, unless one of `keys` would then be both an array and a group."""
    path = key_aliases.normalize_key(key)
    return (
        key
        if "/" in key
        or any(other_key != key and is_in_group(path, key_aliases.normalize_key(other_key)) for other_key in keys)
        else path
    )


def _sort_dimension_keys(name_suffixes: Mapping[str, str]) -> list[str]:
    """Return the keys of `name_suffixes` in numeric order if the suffixes number a vector's dimensions, or else []."""
    is_vector = (
        len(name_suffixes) > 1
        and len({re.sub(r"\d+$", "0", name_suffix) for name_suffix in name_suffixes.values()}) == 1
    )
    return (
        sorted(name_suffixes, key=lambda key: to_natural_sort_key(name_suffixes[key]))
        if is_vector and _DIMENSION_SUFFIX.fullmatch(min(name_suffixes.values()))
        else []
    )


def _is_sensor_key(name: str, field: Field) -> bool:
    """Return whether the key `name`, whose rows are `field`, is a camera or a proprioceptive state."""
    is_state = key_aliases.is_state_key(name) or re.match(r"robot\d_", name)
    return bool(is_state or field.codec or images.is_image(images.move_channels_last(field)))


def find_root_group(keys: Iterable[str], mapping: ArrayMapping) -> str:
    """Return the single group of `keys` that contains the steps, such as `data/`, or "" for the top level."""
    keys = list(keys)
    if any(map(key_aliases.get_key_role, keys)):
        return ""
    explicit_keys = [key for role in ("action", "observation") for key in mapping.roles.get(role, ())]
    group_name_pairs = [key.split("/")[:2] for key in keys if "/" in key and not key.startswith("next/")]
    groups = {
        top_group
        for top_group, name in group_name_pairs
        if key_aliases.get_key_role(name) or (top_group == "data" and not explicit_keys)
    }
    return f"{groups.pop()}/" if len(groups) == 1 else ""


def create_ambiguity_error(
    problem: str,
    interpretations: Sequence[Interpretation],
    error_type: type[AmbiguousMappingError] = AmbiguousMappingError,
) -> AmbiguousMappingError:
    """Return an `error_type` that reports `problem` and lists the options for each of `interpretations`."""
    descriptions = {format_options(options): description for options, description in interpretations}
    width = min(max(map(len, descriptions)), _MAX_OPTION_WIDTH)
    lines = "".join(f"\n  {option:{width}}  {description}".rstrip() for option, description in descriptions.items())
    return error_type(f"{problem}. Specify one of these options:{lines}")


def format_types(types: Mapping[str, tuple[tuple[int, ...], Any]], max_lines: int = 30) -> str:
    """Return one line with the dtype and shape of each key in `types`, truncated to `max_lines` lines."""
    lines = [f"\n  {key}: {'text' if dtype.kind in 'OSUT' else dtype} {shape}" for key, (shape, dtype) in types.items()]
    return "".join(lines[:max_lines]) + f"\n  and {len(lines) - max_lines:,} more" * (len(lines) > max_lines)
