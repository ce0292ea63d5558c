"""The reader that restores the original dataset from an `hdf5` export."""

from rlds_builders.converters.arrays.demo_export_source import open_exported_demos
from rlds_builders.converters.arrays.demo_scan import DemoScan, scan_demos
from rlds_builders.converters.arrays.demo_trees import open_hdf5
from rlds_builders.converters.arrays.file_discovery import find_episode_files
from rlds_builders.converters.arrays.role_mapping import ArrayMapping
from rlds_builders.converters.hdf5 import INDEX_FILE
from rlds_builders.converters.hdf5.export_index import compute_structure_digest, list_locations, read_index
from rlds_builders.formats.export_manifest import ExportManifest
from rlds_builders.formats.restored_source import ExportContents, ExportReader
from rlds_builders.storage.file_versions import FileSnapshot


class EpisodeFilesExportReader(ExportReader):
    """Reads the export manifest from `INDEX_FILE`, and the episodes from the files that `INDEX_FILE` lists."""

    def read_manifest(self) -> str | None:
        if not (index := read_index(self.path)):
            return None
        self._file_names = index.files
        return index.record

    def open_contents(self, manifest: ExportManifest) -> ExportContents | None:
        locations = list_locations(self.path, self._file_names)
        files = [location.file for location in locations]
        if set(map(str, files)) != set(map(str, find_episode_files(self.path))):
            return None
        snapshot, has_encoded_rows = (
            FileSnapshot([*files, self.path / INDEX_FILE]),
            bool(manifest.field_locations["encoded"]),
        )
        scan_results = scan_demos(locations, open_hdf5, ArrayMapping(), self.execution, detect_images=has_encoded_rows)
        if compute_structure_digest(scan_results) != manifest.field_locations["digest"]:
            return None
        scans = [scan_result for scan_result in scan_results if isinstance(scan_result, DemoScan)]
        return open_exported_demos(self.path, manifest, scans, snapshot=snapshot)
