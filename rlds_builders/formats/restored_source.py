"""Restoration of the original dataset from an export and its manifest."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self, runtime_checkable

from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.chunk_assignment import mark_chunks
from rlds_builders.episodes.index import EpisodeIndex, estimate_sizes, list_episodes
from rlds_builders.episodes.schema import Array, Schema, select_by_prefix
from rlds_builders.errors import add_error_context
from rlds_builders.formats.chunk_recovery import FIRST_VERSION_WITH_TABLE, recover_chunks
from rlds_builders.formats.export_manifest import ExportManifest
from rlds_builders.formats.patch import NativeFields
from rlds_builders.formats.source import Source, require_unchanged_files
from rlds_builders.formats.source_info import SourceInfo
from rlds_builders.formats.transform import SourceTransform, replace_sources


@dataclass(frozen=True)
class ExportContents:
    """The data that the files of an export contain.

    Attributes:
        source: its `read_batch` returns the requested fields that the files contain, by their original paths.
            `describe_export` creates its info, whose metadata is what the format stores natively. Its schema may be a
            guess, with fields that were added to the files.
        native_fields: the values that the format stores natively.
        unpatched_cameras: the cameras that `read_batch` returns in any requested codec.
    """

    source: Source
    native_fields: NativeFields
    unpatched_cameras: Collection[str] = ()


class ExportReader(ABC):
    """Finds the manifest of a format's export, and checks it against the files. `Format.export` names a subclass."""

    compatible_options: ClassVar[Collection[str]] = ()  # With any other option, an export is read as plain data.

    def __init__(self, path: Path, execution: Any) -> None:
        self.path, self.execution = path, execution

    @abstractmethod
    def read_manifest(self) -> str | bytes | None:
        """Return the serialized manifest, or None if `path` is not an export.

        This method runs whenever a dataset of the format is opened, so it must be fast.
        """

    @abstractmethod
    def open_contents(self, manifest: ExportManifest) -> ExportContents | None:
        """Return the contents of the files, or None if they were edited and no longer match `manifest`."""


@runtime_checkable
class NativeValues(Protocol):
    def with_native_values(self) -> Source:
        """Return a copy in which the export manifest does not override the values that the format stores natively."""


class RestoredSource(SourceTransform):
    """The original dataset of an export: the contents of its files, with the manifest's patch applied."""

    def __init__(self, contents: ExportContents, manifest: ExportManifest) -> None:
        self._manifest, self._native_fields = manifest, contents.native_fields
        self._unpatched_cameras, self._uses_native_values = contents.unpatched_cameras, False
        super().__init__(contents.source)

    def transform_info(self) -> SourceInfo:
        info, manifest = self.parent.info, self._manifest
        native_metadata = {key: value for key, value in info.metadata.items() if key not in manifest.synthesized_keys}
        return info.replace(
            episodes=_create_index(manifest, info.episodes.sizes),
            splits=manifest.splits,
            provenance=manifest.provenance,
            metadata=native_metadata | manifest.metadata,
        )

    def copies_field(self, path: str | None) -> bool:
        return path is not None and path not in self._manifest.patch.steps

    def read_batch(self, indices: Array, schema: Schema, threads: int) -> EpisodeBatch:
        # The patch contains images only in their stored codec.
        stored_schema = self.schema.select_fields(schema.steps, schema.episode)
        stored_schema.steps.update(select_by_prefix(schema.steps, *self._unpatched_cameras))
        with require_unchanged_files(self.parent, indices):
            batch = dataclasses.replace(self.parent.read_batch(indices, stored_schema, threads), indices=indices)
        return self._manifest.patch.apply_to_batch(
            batch, stored_schema, self._native_fields if self._uses_native_values else None
        )

    def with_native_values(self) -> Self:
        source = self.with_info()
        source._uses_native_values = True
        return source


def restore_export(reader: ExportReader) -> RestoredSource | str | None:
    """Return the original dataset of the export that `reader` reads, or None if there is no export manifest.

    If the files were edited after the export, return a note for the user that reports the edit instead.
    """
    if (manifest_text := reader.read_manifest()) is None:
        return None
    with add_error_context(reader.path):
        manifest = ExportManifest.loads(manifest_text)
    if (contents := reader.open_contents(manifest)) is None:
        return f"{reader.path} was edited after it was exported, so it is read as plain data of its format."
    source = RestoredSource(contents, manifest)
    if manifest.format_version < FIRST_VERSION_WITH_TABLE:
        ids = source.info.episodes.ids
        chunk_rows = recover_chunks(source, manifest.patch.headers, lambda: [] if ids is None else ids.tolist())
        if len(chunk_rows):
            manifest.chunks = mark_chunks(source.info.episodes, chunk_rows).describe_chunks()
            return RestoredSource(contents, manifest)
    return source


def describe_export(path: Path, manifest: ExportManifest, sizes: Array | None = None, **attributes: Any) -> SourceInfo:
    """Return the `SourceInfo` of an `ExportContents.source` for the export at `path` with `manifest`.

    `sizes` are the bytes of each episode, estimated by default. `attributes` are those of `SourceInfo`, such as
    `snapshot`.
    """
    sizes = estimate_sizes(manifest.patch.headers["length"], manifest.schema.step_bytes) if sizes is None else sizes
    return SourceInfo(
        path, manifest.schema, _create_index(manifest, sizes), provenance=manifest.provenance, **attributes
    )


def use_native_values(source: Source) -> Source:
    """Return `source` with the natively stored values of each export read as the format's own library reads them."""
    return replace_sources(source, lambda node: node.with_native_values() if isinstance(node, NativeValues) else node)


def _create_index(manifest: ExportManifest, sizes: Array) -> EpisodeIndex:
    headers, patched_ids = manifest.patch.headers, manifest.patch.episode.get("episode_id")
    ids = patched_ids[1] if patched_ids and len(patched_ids[0]) == len(headers) else None
    return list_episodes(sizes, ids).replace(ranks=headers["index"], **manifest.chunks).with_headers(headers)
