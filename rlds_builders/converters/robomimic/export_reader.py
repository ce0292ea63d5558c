"""The reader that restores the original dataset from a `robomimic` export."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress

from rlds_builders.building.execution import Execution
from rlds_builders.converters.arrays.demo_export_source import open_exported_demos
from rlds_builders.converters.arrays.demo_scan import DemoScan, describe_structure, scan_demos
from rlds_builders.converters.arrays.demo_trees import DemoLocation, open_hdf5
from rlds_builders.converters.arrays.role_mapping import ArrayMapping
from rlds_builders.converters.robomimic.demo_file import DATA, DemoFile, list_demo_files, read_demo_file
from rlds_builders.errors import DataError, translate_parse_errors
from rlds_builders.formats.export_manifest import MANIFEST_KEY, ExportManifest
from rlds_builders.formats.restored_source import ExportContents, ExportReader
from rlds_builders.storage import hdf5
from rlds_builders.storage.file_versions import FileSnapshot


class RobomimicExportReader(ExportReader):
    """Reads the export manifest from the root attribute `MANIFEST_KEY`, and the demos that the manifest lists."""

    def read_manifest(self) -> str | None:
        if len(files := list_demo_files(self.path)) != 1:
            return None
        self._snapshot = FileSnapshot(files)
        # Suppress `DataError`, because `RobomimicSource` raises it again for an unreadable file.
        with suppress(DataError), hdf5.open_file(files[0]) as file, translate_parse_errors():
            return hdf5.read_attributes(file).get(MANIFEST_KEY)
        return None

    def open_contents(self, manifest: ExportManifest) -> ExportContents | None:
        file = read_demo_file(self._snapshot.files[0])
        scans = scan_demo_file(file, self.execution)
        if len(scans) < len(file.demo_names) or manifest.field_locations["digest"] != compute_digest(file, scans):
            return None
        scans_by_name = {scan.location.id: scan for scan in scans}
        scans = [scans_by_name[name] for name in manifest.field_locations["demos"]]
        return open_exported_demos(self.path, manifest, scans, metadata=file.metadata, snapshot=self._snapshot)


def scan_demo_file(file: DemoFile, execution: Execution) -> list[DemoScan]:
    """Return the scans of the demos in `file` that can be read."""
    locations = [DemoLocation(file.path, f"{DATA}/{name}", name) for name in file.demo_names]
    scan_results = scan_demos(locations, open_hdf5, ArrayMapping(), execution, detect_images=False)
    return [scan_result for scan_result in scan_results if isinstance(scan_result, DemoScan)]


def compute_digest(file: DemoFile, scans: Sequence[DemoScan]) -> str:
    """Return a hash of the demo ids, keys, shapes and endings in `scans`, and of the masks in `file`."""
    masks = sorted((name, sorted(map(str, demo_names))) for name, demo_names in file.masks.items())
    return hashlib.sha256(repr([describe_structure(scans), masks]).encode()).hexdigest()[:16]
