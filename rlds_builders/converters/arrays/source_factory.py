"""`open_arrays`, and the selection of a source for the episode layout of the files."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlds_builders.building.execution import DEFAULT_EXECUTION, Execution
from rlds_builders.converters.arrays import ambiguity_checks, episode_layout, file_discovery
from rlds_builders.converters.arrays.containers import is_hdf5, is_table
from rlds_builders.converters.arrays.demo_trees import ROOT_GROUP
from rlds_builders.converters.arrays.episode_layout import ENVIRONMENTS, ROWS, STEP_FILES
from rlds_builders.converters.arrays.file_set import ArrayFileSet
from rlds_builders.converters.arrays.known_layouts import CALVIN_EPISODES_FILE
from rlds_builders.converters.arrays.role_mapping import (
    FLAG_ROLES,
    ROLES,
    ArrayMapping,
    create_ambiguity_error,
    format_types,
)
from rlds_builders.converters.arrays.table_options import TableOptions
from rlds_builders.converters.arrays.table_shards import is_declared_one_table
from rlds_builders.converters.arrays.tree_source import MultipleEpisodesError
from rlds_builders.errors import DataError, UsageError, add_error_context
from rlds_builders.formats.key_aliases import BOUNDARY_KEYS, COUNTER_KEYS
from rlds_builders.formats.key_options import KeyOption, to_pattern_list
from rlds_builders.formats.source import Source
from rlds_builders.option_syntax import format_options


def open_arrays(
    path: Path,
    *,
    observation: KeyOption = None,
    action: KeyOption = None,
    reward: KeyOption = None,
    next_observation: KeyOption = None,
    terminated: KeyOption = None,
    truncated: KeyOption = None,
    episodes: str | None = None,
    episode_id: str | None = None,
    episode_starts: str | None = None,
    episode_ends: str | None = None,
    episode_lengths: str | None = None,
    order: str | None = None,
    constants: KeyOption = None,
    per_step: KeyOption = None,
    ignore: KeyOption = None,
    channel_order: str | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    text: KeyOption = None,
    join_files: bool | None = None,
    autoreset: str | None = None,
    environment_count: int | None = None,
    horizon: int | None = None,
    shift: bool | None = None,
    directory_splits: bool | None = None,
    skip_bad: bool = False,
    execution: Execution = DEFAULT_EXECUTION,
) -> Source:
    """Open the arrays at `path`, which may have any keys. An omitted option is inferred if the data is unambiguous.

    Args:
        observation: the key or group of the observation. A list of keys is concatenated, and [] means no observation.
        action: the key, group or list of keys of the action.
        reward: the key, group or list of keys of the reward.
        next_observation: the key, group or list of keys of the observation that follows each step.
        terminated: the key of the flag that marks a terminal state.
        truncated: the key of the flag that marks a truncation, such as by a time limit.
        episodes: a pattern of group keys, or / (files), rows, numbered, first_axis, environments, step_files or jumps.
        episode_id: the key with each row's episode id.
        episode_starts: the key that marks each episode's first row, with flags or row indices.
        episode_ends: the key that marks each episode's last row with flags, or its end with row indices.
        episode_lengths: the key with each episode's row count.
        order: the key by which the rows of each episode id are sorted.
        constants: keys that are metadata and not step fields, regardless of their length.
        per_step: keys that are step fields although they have no row for the last step.
        ignore: keys to omit.
        channel_order: the channel order in which a standard decoder returns the encoded frames: rgb or bgr.
        header: whether the first row of a CSV file has the column names. Otherwise they are column_0, column_1, ...
        decimal: the decimal separator in CSV and JSON lines: point or comma.
        text: columns of CSV and JSON lines that stay text, even if their values can be parsed as numbers.
        join_files: whether the files are shards of one table, so that an episode can continue in the next file.
        autoreset: the environment's autoreset mode: next_step, same_step or none.
        environment_count: the number of environments whose steps are interleaved in flat rows.
        horizon: the time limit, in steps. An episode of this length ends as truncated.
        shift: whether each row has the action and reward that led to its observation. If so, they move one row earlier.
        directory_splits: whether directories such as val and test are splits.
    """
    mapping = create_mapping(locals())
    if not (files := file_discovery.find_data_files(path)):
        raise DataError(
            f"{path}: the directory contains no HDF5, .npz, Zarr or table files. Pass a data file, or a directory "
            "that contains data files."
        )
    return create_source(ArrayFileSet(path, files, mapping, skip_bad, execution, is_tabular=is_table(files[0])))


def create_mapping(options: Mapping[str, Any]) -> ArrayMapping:
    """Return the mapping for `options`, which are the keyword arguments of `open_arrays`."""
    explicit_options = {name: value for name, value in options.items() if value is not None}
    boundary_options = [(option, explicit_options[option]) for option in BOUNDARY_KEYS if option in explicit_options]
    if len(boundary_options) + (explicit_options.get("episodes", ROWS) not in (ROWS, STEP_FILES, ENVIRONMENTS)) > 1:
        conflicting_options = {
            name: explicit_options[name] for name in ("episodes", *BOUNDARY_KEYS) if name in explicit_options
        }
        raise UsageError(
            f"Only one of episodes, {', '.join(BOUNDARY_KEYS)} may specify the episode boundaries; "
            f"got {format_options(conflicting_options)}."
        )
    scalar_options: dict[str, Any] = {
        name: explicit_options.get(name) for name in ("episodes", "order", "channel_order")
    }
    scalar_options |= {
        name: explicit_options.get(name)
        for name in ("autoreset", "environment_count", "horizon", "shift", "directory_splits")
    }
    pattern_options: dict[str, Any] = {
        name: to_pattern_list(explicit_options.get(name)) for name in ("constants", "per_step", "ignore")
    }
    roles = {
        role: to_pattern_list(explicit_options[role]) for role in (*ROLES, *FLAG_ROLES) if role in explicit_options
    }
    if roles.get("observation") == []:
        scalar_options["default_observation"] = "none"
    return ArrayMapping(
        roles,
        next(iter(boundary_options), None),
        table=TableOptions.from_keywords(explicit_options),
        **pattern_options | scalar_options,
    )


def create_source(files: ArrayFileSet) -> Source:
    """Return the source for `files`, with the episode layout that is inferred from the first readable file."""
    mapping, paths = files.mapping, files.paths
    if replace(mapping.table, join_files=None) != TableOptions() and (files.memory_container or not files.is_tabular):
        raise UsageError(
            f"The options header, decimal and text apply only to table files; got {files.path}. Remove these options."
        )
    if mapping.episodes == STEP_FILES or (
        not files.memory_container and (paths[0].parent / CALVIN_EPISODES_FILE).exists()
    ):
        return files.open_as_steps()
    if files.has_streams_on_first_axis():
        return files.open_as_rows(try_single_table=False)
    (first_file, rows), is_only_file = files.open_first_rows(), len(paths) == 1
    if rows is None:
        return files.read_group_streams() if mapping.has_resets or mapping.is_interleaved else files.open_as_trees()
    if mapping.episodes == ENVIRONMENTS:
        return files.open_as_rows(try_single_table=False)
    is_sharded = mapping.episodes != ROOT_GROUP and is_declared_one_table(paths, mapping.table.join_files)
    with add_error_context(first_file):
        if is_only_file or is_sharded:
            episode_layout.require_steps_first(rows)
        is_flat = bool(
            episode_layout.infer_boundaries(rows, use_flags=is_only_file)
            or mapping.episodes == ROWS
            or mapping.boundary
        )
    is_flat = (
        is_flat
        or is_sharded
        or mapping.is_interleaved
        or mapping.has_resets
        or (is_only_file and bool(mapping.horizon) and mapping.episodes is None)
    )
    has_roles = {"observation", "action"} & rows.list_step_groups() or mapping.episodes == ROOT_GROUP
    if not has_roles and (is_flat or is_only_file or files.is_tabular):
        raise episode_layout.create_missing_roles_error(files.path, rows.arrays.types)
    has_ids = (
        files.is_tabular
        and mapping.episodes is None
        and rows.select_row_keys(rows.iter_named_keys(BOUNDARY_KEYS["episode_id"]))
    )
    is_flat = is_flat or files.has_continued_episode(first_file)
    if is_flat or has_ids or (rows.roles.root and (files.memory_container or not is_hdf5(first_file))):
        return files.open_as_rows(
            try_single_table=files.is_tabular and bool(mapping.order or any(rows.iter_named_keys(COUNTER_KEYS)))
        )
    can_be_step_files = not (is_only_file or files.is_tabular or mapping.episodes)
    if can_be_step_files and episode_layout.can_be_single_step(rows) and files.has_uniform_shapes():
        raise create_ambiguity_error(
            f"{files.path}: these arrays may have no time axis:{format_types(rows.arrays.types)}\n"
            "Each file may be one step",
            [
                ({"episodes": STEP_FILES}, "each file is a step, and each directory is an episode"),
                ({"episodes": ROOT_GROUP}, "each file is an episode"),
            ],
        )
    try:
        source = files.open_as_trees()
    except MultipleEpisodesError:
        if not files.has_inner_resets():
            raise
        with add_error_context(first_file):
            episode_layout.require_steps_first(rows)
        return files.open_as_rows(try_single_table=False)
    if is_only_file and mapping.episodes is None and not file_discovery.is_episode_file(first_file):
        with add_error_context(first_file):
            ambiguity_checks.require_single_episode(rows)
    return source
