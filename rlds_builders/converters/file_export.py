"""The base class for readers of exports that consist of one HDF5 or .npz file."""

from rlds_builders.converters.flat_arrays import read_manifest
from rlds_builders.formats.restored_source import ExportReader
from rlds_builders.storage.file_versions import FileSnapshot


class FileExportReader(ExportReader):
    snapshot: FileSnapshot  # Taken before the export manifest is read.

    def read_manifest(self) -> str | bytes | None:
        if self.path.is_dir():
            return None
        self.snapshot = FileSnapshot([self.path])
        return read_manifest(self.path)
