"""`SourceTransform`, the base class of sources that are derived from other sources."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, Protocol, Self, TypeVar, runtime_checkable

import numpy as np

from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.schema import Array, Schema
from rlds_builders.formats.diagnostics import Diagnostic
from rlds_builders.formats.source import ScannedSource, Source
from rlds_builders.formats.source_info import SourceInfo

ReaderT = TypeVar("ReaderT")


@runtime_checkable
class AddressableCameras(Protocol):
    def list_addressable_cameras(self) -> Collection[str]:
        """Return the step fields whose lazy frames use almost no memory and have fast random access.

        The first call may read the entire source.
        """


@runtime_checkable
class StepRangeReader(Protocol):
    def read_steps(self, index: int, start: int, stop: int, schema: Schema) -> EpisodeBatch | None:
        """Return steps `start` to `stop` of the episode at `index`, or None if it cannot be read partially.

        The batch includes the episode fields.
        """


class SourceTransform(Source):
    """A source that is computed from its `parents`. By default it has the episodes of its one parent, unchanged.

    A subclass sets its own attributes and then calls `__init__`, which calls `transform_info`. Only this module and the
    scan traverse `parents`: everything else that a caller needs is in `info`.
    """

    def __init__(self, *parents: Source) -> None:
        self.parents = parents
        super().__init__(self.transform_info().replace(snapshot=None, is_origin=False))

    @property
    def parent(self) -> Source:
        return self.parents[0]

    def transform_info(self) -> SourceInfo:
        """Return the `SourceInfo` of this source, computed from that of `parents`.

        It is called again after their scan.
        """
        return self.parent.info

    def map_indices(self, indices: Array) -> Iterator[tuple[Source, Array]]:
        """Yield (parent, parent indices) for each run of the episodes at `indices` that comes from one parent, in
        order.
        """
        yield self.parent, indices

    def copies_field(self, path: str | None) -> bool:
        """Return whether the step field at `path` is the parent's, unchanged. If `path` is None, all fields must be.

        `episode_index` and `episode_id` may differ in either case; `info.episodes` then has the new values.
        """
        return False

    def read_batch(self, indices: Array, schema: Schema, threads: int) -> EpisodeBatch:
        parent_runs = self.map_indices(indices)
        return EpisodeBatch.join(
            batch for parent, parent_indices in parent_runs for batch in parent.read(parent_indices, schema, threads)
        )

    def with_parents(self, parents: Iterable[Source]) -> Self:
        """Return a copy with the same info that reads from `parents`, which have the same episodes."""
        source = self.with_info()
        source.parents = tuple(parents)
        return source

    def list_addressable_cameras(self) -> Collection[str]:
        return set.intersection(*(set(list_addressable_cameras(parent)) for parent in self.parents))

    def compute_cache_key(self) -> Any:
        keys, info = [parent.compute_cache_key() for parent in self.parents], self.info
        return [keys, info.provenance.changes, info.episodes.sizes, info.splits] if all(keys) else None


class ScannedTransform(SourceTransform, ScannedSource):
    """A transform of one scanned source, which knows the lengths and endings of its own episodes."""

    def __init__(self, parent: ScannedSource) -> None:
        super().__init__(parent)

    @property
    def parent(self) -> ScannedSource:
        parent = self.parents[0]
        assert isinstance(parent, ScannedSource)
        return parent


class _IndexedSource(SourceTransform, ScannedSource):
    """A source whose info is complete, as a `ScannedSource`."""

    def __init__(self, parent: Source) -> None:
        super().__init__(parent)
        self.info = self.info.replace(is_origin=parent.info.is_origin)

    def copies_field(self, path: str | None) -> bool:
        return True

    def read(
        self, indices: Array | Sequence[int] | None = None, schema: Schema | None = None, threads: int = 1
    ) -> Iterator[EpisodeBatch]:
        return self.parent.read(indices, schema or self.schema, threads)

    def compute_cache_key(self) -> Any:
        return self.parent.compute_cache_key()

    def with_info(self, *notes: Diagnostic | str, **changes: Any) -> Self:
        return type(self)(self.parent.with_info(*notes, **changes))

    def with_parents(self, parents: Iterable[Source]) -> Self:
        return type(self)(*parents)


def as_scanned(source: Source) -> ScannedSource:
    """Return `source`, whose info must be complete, as a `ScannedSource`. It reads nothing."""
    assert source.info.is_complete, f"{source.path} has no headers or a guessed schema; call scan_source first."
    return source if isinstance(source, ScannedSource) else _IndexedSource(source)


def derive_info(info: SourceInfo, schema: Schema | None = None, notes: Iterable[Diagnostic | str] = ()) -> SourceInfo:
    """Return the info of a transform that changes the values of the episodes of `info`, and their fields to `schema`.

    The episodes keep their identity and headers. A transform that changes `episode_id` must replace `ids`.
    """
    schema = (schema or info.schema).with_fps(info.schema.fps)
    # Scale `episodes.sizes` and do not replace it, because an encoded source's own sizes are more accurate than an
    # estimate.
    sizes = np.ceil(info.episodes.sizes * ((schema.step_bytes + 1) / (info.schema.step_bytes + 1))).astype(np.int64)
    ids = info.episodes.ids if "episode_id" in schema.episode else None
    return info.add_notes(notes).replace(
        schema=schema,
        has_stale_metadata=True,
        has_changed_steps=True,
        episodes=info.episodes.replace(sizes=sizes, ids=ids),
        capabilities=info.capabilities.replace(has_random_access=False),
    )


def list_addressable_cameras(source: Source) -> Collection[str]:
    return source.list_addressable_cameras() if isinstance(source, AddressableCameras) else ()


def find_readers(
    source: Source, indices: Array, protocol: Callable[..., ReaderT], path: str | None = None
) -> list[tuple[ReaderT, Array]] | None:
    """Return the sources that implement `protocol` and contain the episodes at `indices` unchanged.

    Each is paired with a run of its own indices. `protocol` must be runtime-checkable. If `path` is given, only that
    step field has to be unchanged. Return None if some episode has no such source.
    """
    if isinstance(source, protocol):  # type: ignore[arg-type]
        return [(source, indices)]  # type: ignore[list-item]
    if not isinstance(source, SourceTransform) or not source.copies_field(path):
        return None
    reader_runs = []
    for parent, parent_indices in source.map_indices(indices):
        if (parent_runs := find_readers(parent, parent_indices, protocol, path)) is None:
            return None
        reader_runs += parent_runs
    return reader_runs


def find_stored_episodes(
    source: Source, indices: Array, protocol: Callable[..., Any] | None = None
) -> Iterator[tuple[Source, Array]]:
    """Yield the underlying format sources of the episodes at `indices`, changed or not, each with its own indices.

    A transform that implements the runtime-checkable `protocol` is yielded instead of its parents.
    """
    if isinstance(source, SourceTransform) and not (protocol and isinstance(source, protocol)):  # type: ignore[arg-type]
        for parent, parent_indices in source.map_indices(indices):
            yield from find_stored_episodes(parent, parent_indices, protocol)
    else:
        yield source, indices


def replace_sources(source: Source, replace_source: Callable[[Source], Source]) -> Source:
    """Return `source` with `replace_source` applied to each of its ancestors, parents first, and then to itself."""
    if isinstance(source, SourceTransform):
        source = source.with_parents(replace_sources(parent, replace_source) for parent in source.parents)
    return replace_source(source)
