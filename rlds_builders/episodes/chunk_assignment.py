"""Assignment of the chunks in an `EpisodeListing` to their parent episodes."""

from collections.abc import Hashable, Sequence
from typing import TypeVar

import numpy as np

from rlds_builders.episodes.index import EpisodeListing
from rlds_builders.episodes.schema import Array

ListingT = TypeVar("ListingT", bound=EpisodeListing)

# The field names are stored on disk.
CHUNK_DTYPE = np.dtype([(name, "<i8") for name in ("records", "parents", "step_offsets", "next_offsets")])


def mark_chunks(episodes: ListingT, rows: Array) -> ListingT:
    """Return a copy of the listing `episodes`, which has no chunks yet, with the chunks that `rows` describes.

    `rows` has the dtype `CHUNK_DTYPE`, and `rows["records"]` are indices into `episodes`.
    """
    indices = rows["records"]
    columns = {name: getattr(episodes, name).copy() for name in ("parents", "step_offsets", "next_offsets")}
    columns["parents"][indices] = find_group_minima(episodes.parents[indices], rows["parents"])
    columns["step_offsets"][indices], columns["next_offsets"][indices] = rows["step_offsets"], rows["next_offsets"]
    return episodes.replace(**columns)


def join_partial_parents(episodes: ListingT, keys: Sequence[Hashable] | None = None) -> ListingT:
    """Return `episodes` with one parent for the chunks of an episode that were merged or appended separately.

    Parents are joined if they have no step offset in common and their chunks have the same key: by default the
    id without its final `/N`, and otherwise the episode's element of `keys`.
    """
    is_chunk = episodes.is_chunk
    if np.isin(episodes.parents[is_chunk], episodes.parents[episodes.step_offsets == 0]).all():
        return episodes
    if episodes.ids is not None:
        keys = [episode_id.rpartition("/")[0] for episode_id in episodes.ids]
    if keys is None:
        return episodes
    indices_by_parent: dict[int, list[int]] = {}
    for index in np.flatnonzero(is_chunk).tolist():
        indices_by_parent.setdefault(int(episodes.parents[index]), []).append(index)
    parents = episodes.parents.copy()
    offsets_by_key: dict[Hashable, dict[int, set[int]]] = {}  # The step offsets that each resulting parent has.
    for parent, indices in sorted(indices_by_parent.items()):
        offsets = set(episodes.step_offsets[indices].tolist())
        offsets_by_parent = offsets_by_key.setdefault(keys[indices[0]], {})
        parents[indices] = joined_parent = next(
            (
                candidate_parent
                for candidate_parent, used_offsets in offsets_by_parent.items()
                if used_offsets.isdisjoint(offsets)
            ),
            parent,
        )
        offsets_by_parent.setdefault(joined_parent, set()).update(offsets)
    return episodes.replace(parents=parents)


def find_group_minima(values: Array, groups: Array) -> Array:
    """Return, for each element of `values`, the minimum of all values that have the same label in `groups`."""
    order = np.argsort(values, kind="stable")
    _, first_offsets = np.unique(groups[order], return_index=True)
    return values[order][first_offsets][np.unique(groups, return_inverse=True)[1]]
