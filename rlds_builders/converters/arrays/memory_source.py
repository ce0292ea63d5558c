"""Sources for arrays, data frames and lists of steps that are in memory."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlds_builders.building.source_factory import emit_warnings
from rlds_builders.converters.arrays import episode_trees
from rlds_builders.converters.arrays.containers import ArrayContainer, MemoryArrays
from rlds_builders.converters.arrays.file_set import ArrayFileSet
from rlds_builders.converters.arrays.role_mapping import ArrayMapping
from rlds_builders.converters.arrays.source_factory import create_mapping, create_source, open_arrays
from rlds_builders.episodes.schema import flatten_tree
from rlds_builders.episodes.value_conversion import copy_value
from rlds_builders.errors import DataError, UsageError, add_error_context
from rlds_builders.formats import registry
from rlds_builders.formats.key_options import is_ignored
from rlds_builders.formats.source import Source

_MEMORY_PATH = Path("<memory>")


def create_array_source(arrays: Any, options: dict[str, Any]) -> Source:
    """Return a source for `arrays`, a dict of arrays or a data frame.

    `options` has keyword arguments of `open_arrays`.
    """
    mapping = _parse_options(options)
    is_tabular = not isinstance(arrays, Mapping)
    container = _open_data_frame(arrays, mapping) if is_tabular else MemoryArrays(arrays, mapping.ignore)
    return emit_warnings(
        create_source(
            ArrayFileSet(_MEMORY_PATH, [_MEMORY_PATH], mapping, memory_container=container, is_tabular=is_tabular)
        )
    )


def create_episode_source(episodes: Iterable[Any], options: dict[str, Any]) -> Source:
    """Return a source with a copy of each of `episodes`. `options` has keyword arguments of `open_arrays`."""
    mapping, trees = _parse_options(options), {}
    if isinstance(episodes, Mapping):
        raise UsageError(
            f"from_episodes requires an iterable of episodes; got a {type(episodes).__name__}. For one dict of "
            "arrays, use from_arrays."
        )
    for index, episode in enumerate(episodes):
        with add_error_context(f"episode {index}"):
            tree = _flatten_episode(episode, mapping)
        trees[str(index)] = {
            key: copy_value(value) for key, value in tree.items() if not is_ignored(key, mapping.ignore)
        }
    if not trees:
        raise DataError("`episodes` is empty; expected at least one episode.")
    arrays = MemoryArrays(trees)
    mapping = dataclasses.replace(mapping, ignore=())
    file_set = ArrayFileSet(_MEMORY_PATH, [_MEMORY_PATH], mapping, memory_container=arrays)
    groups = episode_trees.split_by_group(arrays, list(trees))
    return emit_warnings(
        file_set.read_group_streams(groups)
        if mapping.has_resets or mapping.is_interleaved
        else file_set.open_as_trees(groups)
    )


def _parse_options(options: dict[str, Any]) -> ArrayMapping:
    typed_options = registry.select_accepted_options(open_arrays, options)
    if unknown_names := options.keys() - typed_options.keys():
        raise UsageError(
            f"There is no option {', '.join(sorted(unknown_names))} for arrays. The valid options are those of the "
            "format hdf5, such as observation, action and episode_id."
        )
    return create_mapping(typed_options)


def _flatten_episode(episode: Any, mapping: ArrayMapping) -> dict[str, Any]:
    """Return the arrays of `episode` by key.

    The caller must copy the arrays, because a generator may reuse its buffers.
    """
    if isinstance(episode, Mapping):
        return flatten_tree(episode, tuples=set())
    if not isinstance(episode, list | tuple):
        table = _open_data_frame(episode, mapping)
        return {key: table.read_value(key) for key in table.types}
    if invalid_steps := [step for step in episode if not isinstance(step, Mapping)]:
        raise UsageError(
            f"An episode that is a list must have one dict per step, such as {{'obs': ..., 'action': ...}}; got a step "
            f"of type {type(invalid_steps[0]).__name__}."
        )
    steps = [flatten_tree(step, tuples=set()) for step in episode]
    keys = dict.fromkeys(key for step in steps for key in step)
    if incomplete_keys := [key for key in keys if any(key not in step for step in steps[:-1])]:
        step_index = next(index for index, step in enumerate(steps) if incomplete_keys[0] not in step)
        raise DataError(
            f"step {step_index} has no key {incomplete_keys[0]!r}; only the last step may omit a key. Add the key "
            "to every step, or remove it from all steps."
        )
    return {key: np.array([step[key] for step in steps if key in step]) for key in keys}


def _open_data_frame(data_frame: Any, mapping: ArrayMapping) -> ArrayContainer:
    """Return a container for `data_frame`, which may be any object that `pyarrow.table` accepts."""
    import pyarrow as pa

    from rlds_builders.converters.arrays.tables import open_arrow_table

    try:
        table = pa.table(data_frame)
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise UsageError(
            f"expected a dict of arrays or a data frame; got {type(data_frame).__name__} ({error})."
        ) from None
    return open_arrow_table(table, lambda key: not is_ignored(key, mapping.ignore))
