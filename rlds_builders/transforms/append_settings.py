"""The settings of a stored dataset that `append` also applies to the new episodes."""

from collections.abc import Collection
from dataclasses import replace

from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.schema import Array, Field, Schema
from rlds_builders.formats.provenance import LOSSY_VIDEO_KEY
from rlds_builders.formats.source import ScannedSource, Source
from rlds_builders.formats.source_info import SourceInfo
from rlds_builders.formats.transform import ScannedTransform, derive_info


class _JpegEncodedSource(ScannedTransform):
    """A transform that encodes the step fields of `parent` as the JPEG fields in `cameras`."""

    def __init__(self, parent: ScannedSource, cameras: dict[str, Field]) -> None:
        self._cameras = cameras
        super().__init__(parent)

    def transform_info(self) -> SourceInfo:
        info = self.parent.info
        note = f"{', '.join(self._cameras)}: the new episodes were encoded as JPEG to match, which is lossy."
        return derive_info(info, replace(info.schema, steps=info.schema.steps | self._cameras), [note])

    def list_addressable_cameras(self) -> Collection[str]:
        return ()

    def read_batch(self, indices: Array, schema: Schema, threads: int) -> EpisodeBatch:
        step_fields = {path: self._cameras.get(path, field) for path, field in schema.steps.items()}
        return EpisodeBatch.join(self.parent.read(indices, replace(schema, steps=step_fields), threads))


def match_jpeg_cameras(source: ScannedSource, target: Source) -> Source:
    """Return `source` with each camera that `target` stores as JPEG encoded with the same settings."""
    camera_fields = {
        path: field
        for path, field in target.schema.steps.items()
        if field.codec == "jpeg"
        and (source_field := source.schema.steps.get(path))
        and source_field.codec != "jpeg"
        and (source_field.dtype, source_field.shape) == (field.dtype, field.shape)
    }
    return _JpegEncodedSource(source, camera_fields) if camera_fields else source


def inherit_provenance(merged_source: Source, target: Source) -> Source:
    """Return `merged_source` with the layouts, attribution and lossy video changes of `target`, which a merge drops."""
    lossy_changes = [
        provenance_change
        for provenance_change in target.info.provenance.changes
        if isinstance(provenance_change, dict) and LOSSY_VIDEO_KEY in provenance_change
    ]
    provenance = merged_source.info.provenance.replace(layouts=target.info.provenance.layouts, changes=lossy_changes)
    return merged_source.with_info(provenance=provenance, attribution=target.info.attribution)
