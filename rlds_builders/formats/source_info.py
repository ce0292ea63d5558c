"""`SourceInfo`, the immutable description of a source."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from rlds_builders.episodes.index import EpisodeIndex, EpisodeListing
from rlds_builders.episodes.schema import Array, Schema
from rlds_builders.formats.diagnostics import Diagnostic, Diagnostics
from rlds_builders.formats.provenance import Provenance
from rlds_builders.storage.file_versions import FileSnapshot


@dataclass(frozen=True)
class SourceCapabilities:
    """The properties of a source that determine how to read it efficiently.

    Attributes:
        has_random_access: reading episodes in any order is as fast as in stored order.
        is_prefetchable: it is remote, and several threads may read it concurrently.
        is_slow_to_scan: a single episode should be read with the guessed schema, without a scan.
        has_video: at least one camera is stored as video.
        calls_user_function: reading an episode twice may return different values.
        contains_demos: it has robot demos in a layout that no Open X trainer reads.
        max_reader_count: the process count above which some processes would load the same episode, if below `len`.
    """

    has_random_access: bool = False
    is_prefetchable: bool = False
    is_slow_to_scan: bool = False
    has_video: bool = False
    calls_user_function: bool = False
    contains_demos: bool = False
    max_reader_count: int | None = None

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


@dataclass(frozen=True, eq=False)
class SourceInfo:
    """The description of a source. Reading an attribute does no I/O.

    Attributes:
        path: the path that was opened.
        schema: the step fields and episode fields.
        episodes: the result of `list_episodes`. Add the headers with `with_headers` if they are known without a scan.
        is_schema_guessed: whether `schema` was inferred from only some episodes.
        splits: the indices in each split; every episode is in exactly one. By default all are in `train`.
        has_selected_splits: whether the user named the splits, so that training reads all of them.
        metadata: the dataset-level metadata.
        has_stale_metadata: whether the episodes changed after the derived entries of `metadata` were computed.
        has_changed_steps: whether steps changed too, which makes the derived episode fields stale.
        provenance: the origin of the episodes, and the changes to them.
        is_origin: whether this dataset is itself the origin that `provenance` names.
        attribution: TFDS's description, citation, homepage and license.
        diagnostics: what was inferred, changed or skipped.
        capabilities: the properties that determine how to read it efficiently.
        files: the files that the episodes are read from.
        snapshot: the versions of `files` from before they were first read. A later change is an error.
    """

    path: Path
    schema: Schema
    episodes: EpisodeListing
    _: dataclasses.KW_ONLY
    is_schema_guessed: bool = False
    splits: dict[str, Array] = None  # type: ignore[assignment]
    has_selected_splits: bool = False
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
    has_stale_metadata: bool = False
    has_changed_steps: bool = False
    provenance: Provenance = dataclasses.field(default_factory=Provenance)
    is_origin: bool = False
    attribution: dict[str, Any] = dataclasses.field(default_factory=dict)
    diagnostics: Diagnostics = dataclasses.field(default_factory=Diagnostics)
    capabilities: SourceCapabilities = dataclasses.field(default_factory=SourceCapabilities)
    files: tuple[Path, ...] = ()
    snapshot: FileSnapshot | None = None

    def __post_init__(self) -> None:
        if self.splits is None:
            object.__setattr__(self, "splits", {"train": np.arange(len(self.episodes))})
        if self.snapshot and not self.files:
            object.__setattr__(self, "files", tuple(self.snapshot.files))

    @property
    def headers(self) -> Array | None:
        """Each episode's length and ending, if they are known without a scan."""
        return self.episodes.headers if isinstance(self.episodes, EpisodeIndex) else None

    @property
    def is_complete(self) -> bool:
        """Whether the headers are known and the schema is final, so that no scan is needed."""
        return self.headers is not None and not self.is_schema_guessed

    @property
    def episode_schema(self) -> Schema:
        """The schema of the episodes that users get. Video frames are lazy, because they rarely fit in memory."""
        return self.schema.as_lazy() if self.capabilities.has_video else self.schema

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def add_notes(self, notes: Iterable[Diagnostic | str]) -> Self:
        """Return a copy whose diagnostics end with `notes`."""
        return self.replace(diagnostics=self.diagnostics.add_notes(*notes))
