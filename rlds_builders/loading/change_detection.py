"""Detects whether cached episodes are stale, because the source's files changed or its `map` is random."""

from typing import Any

import numpy as np

from rlds_builders.episodes.schema import Array
from rlds_builders.errors import UsageError
from rlds_builders.formats.source import ScannedSource, Source, require_unchanged_files
from rlds_builders.formats.transform import find_stored_episodes
from rlds_builders.storage.file_versions import DatasetChangedError

_MAX_TRIALS = 64
_MIN_TRIALS = 4
_TRIAL_BYTES = 32 << 20


def is_nondeterministic(source: Source, episode_indices: Array) -> bool:
    """Return whether a `map` in `source` returns different values on two reads, for a sample of `episode_indices`."""
    if not source.info.capabilities.calls_user_function:
        return False
    trial_count = int(
        np.clip(_TRIAL_BYTES // source.info.episodes.sizes[episode_indices].mean(), _MIN_TRIALS, _MAX_TRIALS)
    )
    for episode_index in episode_indices[np.arange(trial_count) * len(episode_indices) // trial_count]:
        (first_batch,), (second_batch,) = source.read([episode_index]), source.read([episode_index])
        column_pairs = (first_batch.steps, second_batch.steps), (first_batch.episode, second_batch.episode)
        if not all(
            _is_bitwise_equal(first_columns[path], second_columns[path])
            for first_columns, second_columns in column_pairs
            for path in first_columns
        ):
            return True
    return False


def _is_bitwise_equal(first_value: Any, second_value: Any) -> bool:
    if not isinstance(first_value, np.ndarray):
        return bool(first_value == second_value)
    if first_value.shape != second_value.shape:
        return False
    return (
        all(map(_is_bitwise_equal, first_value.flat, second_value.flat))
        if first_value.dtype == object
        else first_value.tobytes() == second_value.tobytes()
    )


def has_episode_prefix(source: ScannedSource, previous_source: ScannedSource) -> bool:
    """Return whether the reopened `source` starts with the episodes of `previous_source`. Dtypes may be wider."""
    return has_unchanged_files(previous_source) and np.array_equal(
        source.index.headers[: len(previous_source)], previous_source.index.headers
    )


def require_same_selection(previous_source: Source) -> None:
    """Raise `UsageError` if `previous_source` excludes stored episodes that reopening its path could now select."""
    stored_episodes = find_stored_episodes(previous_source, np.arange(len(previous_source)))
    is_subset = any(len(np.unique(indices)) < len(stored_source) for stored_source, indices in stored_episodes)
    if is_subset and not has_unchanged_files(previous_source):
        raise UsageError(
            f"{previous_source.path}: the dataset was rewritten after it was opened, so episodes may have "
            "moved between splits, and refresh() could load held-out episodes. Open the dataset again and "
            "create a new loader."
        )


def has_unchanged_files(source: Source) -> bool:
    """Return whether every episode of `source` is in files that have not changed since `source` was opened."""
    try:
        for stored_source, indices in find_stored_episodes(source, np.arange(len(source))):
            with require_unchanged_files(stored_source, indices):
                if not stored_source.info.files:
                    return False
    except DatasetChangedError:
        return False
    return True
