"""Inference of a container's episode layout from its keys and shapes."""

import math
import shlex
from pathlib import Path

import numpy as np

from rlds_builders.converters.arrays import episode_trees, file_discovery
from rlds_builders.converters.arrays.containers import ArrayContainer, TypesByKey
from rlds_builders.converters.arrays.demo_trees import ROOT_GROUP
from rlds_builders.converters.arrays.environment_streams import find_interleaved_streams
from rlds_builders.converters.arrays.episode_boundaries import EpisodeBoundaries, FlatRows
from rlds_builders.converters.arrays.episode_trees import MembersByEpisode
from rlds_builders.converters.arrays.known_layouts import find_known_boundaries
from rlds_builders.converters.arrays.role_mapping import (
    JUMPS,
    ArrayMapping,
    RoleAssignment,
    create_ambiguity_error,
    find_root_group,
    format_types,
)
from rlds_builders.episodes.images import is_camera
from rlds_builders.episodes.schema import Field, nest_by_path
from rlds_builders.errors import AmbiguousMappingError, DataError, format_count
from rlds_builders.formats import key_aliases
from rlds_builders.option_syntax import format_options, get_command_flags

# The values of the option `episodes`, other than a pattern of group keys.
FIRST_AXIS, ENVIRONMENTS, NUMBERED, ROWS, STEP_FILES = "first_axis", "environments", "numbered", "rows", "step_files"
LAYOUT_KEYWORDS = (FIRST_AXIS, ENVIRONMENTS, NUMBERED, ROWS, STEP_FILES, JUMPS)


def find_separate_episodes(
    arrays: ArrayContainer, mapping: ArrayMapping, is_only_file: bool
) -> tuple[MembersByEpisode, str] | None:
    """Return the episodes of `arrays` and a description of their storage unit, or None if the episodes share flat rows.

    The storage unit is a group, a set of numbered keys or an index on axis 0.
    """
    requested_layout = mapping.episodes
    if mapping.boundary or requested_layout in (ROWS, ENVIRONMENTS, JUMPS, ROOT_GROUP):
        return None
    if requested_layout == FIRST_AXIS:
        episode_count = FlatRows(arrays, mapping, RoleAssignment.from_keys(arrays.types, mapping)).row_count
        return episode_trees.split_by_first_axis(arrays, episode_count), "index on axis 0"
    if requested_layout == NUMBERED or (requested_layout is None and _has_numbered_episodes(arrays)):
        if not (numbered_episodes := episode_trees.split_by_key_suffix(arrays)):
            raise DataError(
                f"{format_options({'episodes': NUMBERED})} requires keys that end in an episode number, such as "
                f"actions_0. The keys are:{format_types(arrays.types)}"
            )
        return numbered_episodes, "set of keys with the same numeric suffix"
    tree = nest_by_path(dict.fromkeys(arrays.types))
    groups = (
        file_discovery.find_episode_groups(tree, is_only_file)
        if requested_layout is None
        else file_discovery.find_matching_groups(tree, requested_layout)
    )
    if groups == [ROOT_GROUP] or (
        requested_layout is None and groups == [find_root_group(arrays.types, mapping).rstrip("/")]
    ):
        return None
    return episode_trees.split_by_group(arrays, groups), f"group, such as {groups[0]},"


def _has_numbered_episodes(arrays: ArrayContainer) -> bool:
    """Return whether keys such as `actions_0` and `actions_1` in `arrays` are episodes, not vector dimensions."""
    episodes = episode_trees.split_by_key_suffix(arrays)
    keys = [key for members in episodes.values() for key, _ in members.values()]
    if (
        any(map(key_aliases.get_key_role, arrays.types))
        or len({frozenset(members) for members in episodes.values()}) != 1
    ):
        return False
    if not any(map(key_aliases.get_key_role, next(iter(episodes.values())))):
        return False
    shapes = {arrays.types[key][0] for key in keys}
    if (
        len(shapes) > 1
        or len(next(iter(shapes))) > 1
        or "reward" in map(key_aliases.get_key_role, next(iter(episodes.values())))
    ):
        return True
    raise create_ambiguity_error(
        f"the number in keys such as {keys[0]!r} may be an episode number or the index of a dimension",
        [
            ({"episodes": NUMBERED}, format_count(len(episodes), "episode")),
            ({"episodes": ROWS}, "the numbered keys are the dimensions of vectors"),
        ],
    )


def create_flat_rows(arrays: ArrayContainer, mapping: ArrayMapping, path: Path, has_all_keys: bool = True) -> FlatRows:
    """Return `arrays` as flat rows. If `has_all_keys`, reject options in `mapping` that match no key."""
    if has_all_keys:
        mapping.require_keys(path, [*arrays.types, *arrays.ignored_keys, *arrays.pickled_keys])
    return FlatRows(
        arrays, mapping, RoleAssignment.from_keys(arrays.types, mapping, find_root_group(arrays.types, mapping))
    )


def infer_boundaries(rows: FlatRows, use_flags: bool = True) -> EpisodeBoundaries | None:
    """Return the episode boundaries in `rows`, or None for a single episode. `use_flags` enables ending flags."""
    if not rows.row_count or rows.mapping.episodes == ROOT_GROUP:
        return None
    if rows.mapping.boundary or rows.mapping.episodes == JUMPS:
        return rows.find_boundaries()
    return (
        find_known_boundaries(rows) or (use_flags and find_interleaved_streams(rows)) or rows.find_boundaries(use_flags)
    )


def has_inner_resets(rows: FlatRows) -> bool:
    """Return whether `rows` continues after an ending that implies a reset, unlike a success flag.

    An ending implies a reset if it is a truncation, or if the next observation differs from the following row's
    observation.
    """
    is_flagged = rows.find_flagged_rows()
    endings = np.flatnonzero(is_flagged[:-1] & ~is_flagged[1:])
    if not len(endings):
        return False
    is_truncated = rows.find_flagged_rows(flag_meanings=("truncated",))
    return bool(is_truncated[endings].any() or np.isin(endings, rows.find_discontinuities()).all())


def require_steps_first(rows: FlatRows) -> None:
    """Raise an ambiguity error if the first two axes of the arrays in `rows` could be episodes and steps."""
    shapes = [shape for key, (shape, _) in rows.arrays.types.items() if rows.roles(key) or key in rows.flag_meanings]
    action_shapes = [shape for key, (shape, _) in rows.arrays.types.items() if rows.roles(key) == "action"]
    step_count = action_shapes[0][1] if action_shapes and len(action_shapes[0]) > 1 else 0
    shares_second_axis = step_count > 1 and all(
        len(shape) == 1 or shape[1] in (step_count, step_count + 1) for shape in shapes
    )
    has_extra_axis = any(len(shape) > 2 and not is_camera(Field("uint8", shape[1:])) for shape in shapes) or any(
        rows.arrays.types[key][0][1:] == (step_count,)
        for key in rows.arrays.types
        if key in rows.flag_meanings or rows.roles(key) == "reward"
    )
    if rows.mapping.episodes or rows.mapping.boundary:
        return
    ragged_action_keys = (
        key
        for key, (shape, dtype) in rows.arrays.types.items()
        if rows.roles(key) == "action" and shape and dtype.hasobject
    )
    if rows.row_count and any(
        isinstance(rows.arrays.read_rows(key, 0, 1)[0], np.ndarray) for key in ragged_action_keys
    ):
        raise create_ambiguity_error(
            "each row of the action is a variable-length list, so a row may be an entire episode",
            [({"episodes": FIRST_AXIS}, "each row is an episode"), ({"episodes": ROWS}, "each row is a step")],
        )
    if shares_second_axis and has_extra_axis:
        raise create_ambiguity_error(
            f"the arrays have these shapes:{format_types(rows.arrays.types)}\nAxis 0 may index episodes or steps",
            [
                ({"episodes": FIRST_AXIS}, f"{format_count(rows.row_count, 'episode')} of {step_count:,} steps"),
                (
                    {"episodes": ENVIRONMENTS},
                    f"{format_count(rows.row_count, 'step')} in each of {step_count:,} environments",
                ),
                ({"episodes": ROWS}, f"{format_count(rows.row_count, 'step')}, with {step_count:,} values in each"),
            ],
        )


def can_be_single_step(rows: FlatRows) -> bool:
    """Return whether the shapes in `rows` fit a file that stores one step and has no time axis."""
    shapes = {key: shape for key, (shape, _) in rows.arrays.types.items()}
    has_rows = any(len(shape) > 1 and shape[0] - rows.row_count in (0, 1) for shape in shapes.values())
    reward_and_flag_shapes = [
        shape for key, shape in shapes.items() if rows.roles(key) == "reward" or key in rows.flag_meanings
    ]
    action_shapes = [shape for key, shape in shapes.items() if rows.roles(key) == "action"]
    return bool(action_shapes) and (
        action_shapes[0] == () or not (has_rows or any(math.prod(shape) > 1 for shape in reward_and_flag_shapes))
    )


def create_missing_roles_error(path: Path, types: TypesByKey) -> AmbiguousMappingError:
    """Return the error for `types` without an observation or action key.

    The example in the message uses the two numeric arrays with the most values per row.
    """
    numeric_keys = [key for key, (shape, dtype) in types.items() if shape and dtype.kind in "biuf"]
    keys_by_width = sorted(numeric_keys, key=lambda key: -math.prod(types[key][0][1:]))
    example_text = format_options(dict(zip(("observation", "action"), keys_by_width, strict=False)))
    if get_command_flags() is not None:
        example_text = f"{shlex.join(['rlds-builders', 'convert', str(path), 'out/data'])} {example_text}".rstrip()
    return AmbiguousMappingError(
        f"{path}: cannot infer the observation or the action from these keys:{format_types(types)}\n"
        f"Specify their keys, for example:\n  {example_text}"
    )
