"""Detection of the chunks in a dataset of format version 1 or 2, which stored no chunk table.

In those versions, the `episode_id` of chunk `N` is `<parent's episode_id>/N`. The IDs of many complete episodes also
have that form, and an episode that a time limit truncated has the same length and ending as a chunk. So IDs alone are
not sufficient.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.chunk_assignment import CHUNK_DTYPE
from rlds_builders.episodes.headers import RECORDED, count_actions, has_ending_fields, has_episode_ids
from rlds_builders.episodes.index import NO_NEXT_CHUNK
from rlds_builders.episodes.schema import Array, Schema, select_by_prefix
from rlds_builders.errors import DataError
from rlds_builders.formats.source import Source
from rlds_builders.storage import typed_json
from rlds_builders.storage.checksummed_arrays import load_checksummed_arrays, save_checksummed_arrays
from rlds_builders.storage.paths import get_cache_path
from rlds_builders.version import __version__

FIRST_VERSION_WITH_TABLE = 3

_CHUNK_ID = re.compile(r"(.+)/(0|[1-9][0-9]{0,8})", re.DOTALL)
_RECORDED_CHUNK_ID = re.compile(r"([0-9a-f]{32})/(0|[1-9][0-9]{0,8})")  # A recorder's ids are 16 random bytes.

ChunkIndices = dict[int, int]  # The index of each chunk of one episode, by its `N`, in ascending order of `N`.


def recover_chunks(source: Source, headers: Array, list_ids: Callable[[], Sequence[str]]) -> Array:
    """Return the `CHUNK_DTYPE` rows, with indices of `source` as `records`, of the episodes that are certainly chunks.

    `list_ids` returns the ids that are known without reading an episode, and "" for the others.
    """
    provenance = source.info.provenance
    if provenance.intact or not (has_episode_ids(source.schema) and has_ending_fields(source.schema)):
        return np.zeros(0, CHUNK_DTYPE)
    max_action_count = provenance.origin.get("options", {}).get("split_episodes")
    if not isinstance(max_action_count, int):
        if recorded_groups := _find_candidates(list_ids(), _RECORDED_CHUNK_ID, headers):
            return _create_rows(recorded_groups)
        if not _find_candidates(list_ids(), _CHUNK_ID, headers):
            return np.zeros(0, CHUNK_DTYPE)
    with suppress(DataError):  # A corrupt record is reported when its episode is read.
        return _recover_cached_chunks(source, headers, max_action_count)
    return np.zeros(0, CHUNK_DTYPE)


def _find_candidates(
    ids: Sequence[str], pattern: re.Pattern[str], headers: Array, max_action_count: int | None = None
) -> list[tuple[ChunkIndices, int]]:
    """Return the groups of episodes whose `ids` match `pattern` and whose `headers` are those of chunks.

    Each group is paired with the action count of its full chunks, which is `max_action_count` if that is given.
    """
    groups = _group_by_id(ids, pattern).values()
    sized_groups = (
        (group, max_action_count or int(count_actions(headers[next(iter(group.values()))]))) for group in groups
    )
    return [
        (group, action_count)
        for group, action_count in sized_groups
        if _has_chunk_headers(group, headers, action_count)
    ]


def _recover_cached_chunks(source: Source, headers: Array, max_action_count: int | None) -> Array:
    cache_path = get_cache_path("chunks", typed_json.dumps([__version__, source.compute_cache_key()]), ".npy")
    with suppress(OSError, ValueError):
        return load_checksummed_arrays(cache_path)[0]
    chunk_rows = _create_rows(list(_find_split_episodes(source, headers, max_action_count)))
    with suppress(OSError):  # The cache is optional.
        save_checksummed_arrays(cache_path, [chunk_rows])
    return chunk_rows


def _find_split_episodes(
    source: Source, headers: Array, max_action_count: int | None
) -> Iterator[tuple[ChunkIndices, int]]:
    """Yield the chunk groups of `source` in which a chunk's last observation equals the next chunk's first.

    If `max_action_count` is None, that observation must also differ from the chunk's own first observation.
    """
    if (ids := source.info.episodes.ids) is None:
        batches = source.read(schema=source.schema.select_fields(episode=["episode_id"]))
        ids = np.array([episode_id for batch in batches for episode_id in batch.episode["episode_id"]], object)
    for group, action_count in _find_candidates(ids.tolist(), _CHUNK_ID, headers, max_action_count):
        adjacent_pairs = [
            (group[chunk_index], group[chunk_index + 1]) for chunk_index in group if chunk_index + 1 in group
        ]
        if adjacent_pairs:
            first_observation, last_observation, next_observation = _read_boundary_observations(
                source, *adjacent_pairs[0]
            )
            if (
                last_observation
                and last_observation == next_observation
                and (max_action_count or last_observation != first_observation)
            ):
                yield group, action_count


def _group_by_id(ids: Sequence[str], pattern: re.Pattern[str]) -> dict[str, ChunkIndices]:
    """Return the groups of at least two episodes whose `ids` match `pattern` and differ only in the chunk index."""
    groups: dict[str, ChunkIndices] = {}
    for index, episode_id in enumerate(ids):
        if match := pattern.fullmatch(episode_id):
            groups.setdefault(match[1], {})[int(match[2])] = index
    return {episode_id: dict(sorted(group.items())) for episode_id, group in groups.items() if len(group) > 1}


def _has_chunk_headers(group: ChunkIndices, headers: Array, max_action_count: int) -> bool:
    """Return whether each chunk of `group` but the last has `max_action_count` actions and a chunk's ending.

    In `headers`, that ending is truncated, with a recorded final observation.
    """
    group_headers = headers[list(group.values())]
    action_counts, nonfinal_headers = count_actions(group_headers), group_headers[:-1]
    is_cut = (nonfinal_headers["final"] == RECORDED) & nonfinal_headers["truncated"] & ~nonfinal_headers["terminated"]
    return bool(
        is_cut.all() and (action_counts[:-1] == max_action_count).all() and action_counts[-1] <= max_action_count
    )


def _read_boundary_observations(source: Source, index: int, next_index: int) -> list[list[object]]:
    """Return the first and the last observation of the episode at `index`, and the first one at `next_index`."""
    fields = select_by_prefix(source.schema.steps, "observation")
    fields = {path: field for path, field in fields.items() if field.is_dense} or fields
    batch = EpisodeBatch.join(source.read([index, next_index], Schema(fields)))
    boundary_row = int(batch.lengths[0])
    observation_columns = batch.steps.values() if batch.lengths.all() else ()
    return [
        [_to_bytes(column[row_index]) for column in observation_columns]
        for row_index in (0, boundary_row - 1, boundary_row)
    ]


def _to_bytes(row: object) -> object:
    """Return `row` in a form that compares bitwise, so that NaN equals NaN."""
    array = np.asarray(row)
    return array.tolist() if array.dtype == object else array.tobytes()


def _create_rows(groups: Sequence[tuple[ChunkIndices, int]]) -> Array:
    """Return the `CHUNK_DTYPE` rows for `groups`, each paired with the action count of its full chunks.

    The last chunk of a group is treated as the end of its episode.
    """
    chunk_rows = []
    for parent, (group, action_count) in enumerate(groups):
        last_chunk_index = max(group)
        for chunk_index, index in group.items():
            chunk_rows.append(
                (
                    index,
                    parent,
                    chunk_index * action_count,
                    (chunk_index + 1) * action_count if chunk_index < last_chunk_index else NO_NEXT_CHUNK,
                )
            )
    return np.array(chunk_rows, CHUNK_DTYPE)
