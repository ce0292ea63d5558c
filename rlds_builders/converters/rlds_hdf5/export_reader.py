"""Restoring the original dataset from an rlds-hdf5 export and its export manifest."""

import numpy as np

from rlds_builders.converters.file_export import FileExportReader
from rlds_builders.converters.rlds_hdf5 import array_encoding
from rlds_builders.converters.rlds_hdf5.array_encoding import EPISODES
from rlds_builders.converters.rlds_hdf5.episode_file import RldsHdf5File
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.schema import Array, Schema
from rlds_builders.formats.export_manifest import ExportManifest
from rlds_builders.formats.patch import NativeFields
from rlds_builders.formats.restored_source import ExportContents, describe_export
from rlds_builders.formats.source import Source
from rlds_builders.formats.source_info import SourceInfo


class RldsHdf5ExportReader(FileExportReader):
    compatible_options = ("last_step",)

    def open_contents(self, manifest: ExportManifest) -> ExportContents | None:
        file = RldsHdf5File(self.path)
        actual_fields = {file.step_keys[path]: field for path, field in file.schema.steps.items()}
        actual_fields |= {f"{EPISODES}/{path}": field for path, field in file.schema.episode.items()}
        expected_fields = {array_encoding.to_step_key(path): field for path, field in manifest.schema.steps.items()}
        expected_fields |= {f"{EPISODES}/{path}": field for path, field in manifest.schema.episode.items()}
        has_same_fields = actual_fields == {
            key: expected_fields[key].replace(keys=None) for key in manifest.field_locations
        }
        if not has_same_fields or not np.array_equal(np.diff(file.offsets), manifest.patch.headers["length"]):
            return None
        native_fields = NativeFields.from_paths(file.schema.steps, file.schema.episode)
        info = describe_export(self.path, manifest, metadata=file.metadata, snapshot=self.snapshot)
        return ExportContents(_ExportedFileSource(file, info), native_fields)


class _ExportedFileSource(Source):
    def __init__(self, file: RldsHdf5File, info: SourceInfo) -> None:
        self._file = file
        super().__init__(info)

    def read_batch(self, indices: Array, schema: Schema, threads: int) -> EpisodeBatch:
        return self._file.read_batch(indices, schema)
