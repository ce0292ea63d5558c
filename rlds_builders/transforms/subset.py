"""Selecting episodes of a source, in any order, without copying them."""

from collections.abc import Iterator, Mapping
from typing import Any, overload

import numpy as np

from rlds_builders.episodes.schema import Array
from rlds_builders.formats.source import ScannedSource, Source
from rlds_builders.formats.source_info import SourceInfo
from rlds_builders.formats.transform import SourceTransform, as_scanned


class SubsetSource(SourceTransform):
    """The episodes of `parent` at `indices`. Unless `keeps_order` is set, an export restores their original order."""

    def __init__(self, parent: Source, indices: Array, keeps_order: bool = False) -> None:
        self._indices, self._keeps_order = np.asarray(indices, np.int64), keeps_order
        super().__init__(parent)

    def transform_info(self) -> SourceInfo:
        info, indices = self.parent.info, self._indices
        episodes, is_complete = (
            info.episodes.take(indices),
            np.array_equal(np.sort(indices), np.arange(len(self.parent))),
        )
        if self._keeps_order and (np.diff(episodes.ranks) < 0).any():
            episodes, is_complete = episodes.replace(ranks=np.arange(len(indices)), is_reordered=True), False
        splits = {name: np.flatnonzero(np.isin(indices, split_indices)) for name, split_indices in info.splits.items()}
        return info.replace(
            episodes=episodes,
            has_stale_metadata=info.has_stale_metadata or not is_complete,
            splits={name: split_indices for name, split_indices in splits.items() if len(split_indices)},
            provenance=info.provenance if is_complete else info.provenance.replace(intact=False),
        )

    def map_indices(self, indices: Array) -> Iterator[tuple[Source, Array]]:
        yield self.parent, self._indices[indices]

    def copies_field(self, path: str | None) -> bool:
        return True

    def compute_cache_key(self) -> Any:
        parent_key = super().compute_cache_key()
        return parent_key and [parent_key, self._indices, self._keeps_order]


@overload
def select_episodes(source: ScannedSource, indices: Array, keeps_order: bool = False) -> ScannedSource: ...
@overload
def select_episodes(source: Source, indices: Array, keeps_order: bool = False) -> Source: ...
def select_episodes(source: Source, indices: Array, keeps_order: bool = False) -> Source:
    """Return the `SubsetSource` of `source` at `indices`, as a `ScannedSource` if `source` is scanned."""
    subset = SubsetSource(source, indices, keeps_order)
    return as_scanned(subset) if isinstance(source, ScannedSource) else subset


@overload
def with_splits(source: ScannedSource, splits: Mapping[str, Array]) -> ScannedSource: ...
@overload
def with_splits(source: Source, splits: Mapping[str, Array]) -> Source: ...
def with_splits(source: Source, splits: Mapping[str, Array]) -> Source:
    """Return `source` with `splits` replacing its splits. Episodes that are in no split are excluded."""
    indices = np.sort(np.concatenate(list(splits.values())))
    subset_splits = {name: np.searchsorted(indices, split_indices) for name, split_indices in splits.items()}
    return select_episodes(source, indices).with_info(splits=subset_splits, has_stale_metadata=True)


@overload
def undo_shuffle(source: ScannedSource) -> ScannedSource: ...
@overload
def undo_shuffle(source: Source) -> Source: ...
def undo_shuffle(source: Source) -> Source:
    order = source.info.episodes.original_order
    return source if np.array_equal(order, np.arange(len(source))) else select_episodes(source, order)
