"""`rb.from_arrays` and `rb.from_episodes`: datasets over in-memory data."""

from collections.abc import Iterable
from typing import Any

from rlds_builders.api.dataset import Dataset


def from_arrays(arrays: Any, **mapping: Any) -> Dataset:
    """Return a dataset over `arrays`: a possibly nested dict of arrays, or a data frame with one row per step.

    The arrays are not copied. `mapping` has the same options as a file of arrays, such as `observation="state"` or
    `episode_id="run"`.
    """
    from rlds_builders.converters.arrays.memory_source import create_array_source

    return Dataset(create_array_source(arrays, mapping))


def from_episodes(episodes: Iterable[Any], **mapping: Any) -> Dataset:
    """Return a dataset of `episodes`, each a dict of arrays, a list of step dicts, or a data frame.

    All episodes are loaded into memory. Use an `EpisodeWriter` for data that does not fit.
    """
    from rlds_builders.converters.arrays.memory_source import create_episode_source

    return Dataset(create_episode_source(episodes, mapping))
