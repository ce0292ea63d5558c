"""Restoring the original dataset from a D4RL export and its export manifest."""

from collections.abc import Sequence
from pathlib import Path

from rlds_builders.building.execution import Execution
from rlds_builders.converters.d4rl import file_metadata
from rlds_builders.converters.d4rl.layout import D4rlArraySpec, D4rlLayout
from rlds_builders.converters.d4rl.native_fields import get_native_fields, has_matching_flags
from rlds_builders.converters.d4rl.source import FlatFileSource, has_row_per_action, hash_flags, read_flags
from rlds_builders.converters.file_export import FileExportReader
from rlds_builders.converters.flat_arrays import ArrayFile, open_arrays
from rlds_builders.errors import add_error_context
from rlds_builders.formats.export_manifest import ExportManifest
from rlds_builders.formats.restored_source import ExportContents, describe_export
from rlds_builders.storage.file_handles import PerProcessHandle


class D4rlExportReader(FileExportReader):
    """The reader of D4RL exports. If `ignore` matches a key, the file is read as plain data instead."""

    def __init__(self, path: Path, execution: Execution, ignore: Sequence[str] = ()) -> None:
        super().__init__(path, execution)
        self._arrays = PerProcessHandle(open_arrays, path, ignore)

    def read_manifest(self) -> str | bytes | None:
        manifest = super().read_manifest()
        return None if manifest is None or self._arrays().ignored_keys else manifest

    def open_contents(self, manifest: ExportManifest) -> ExportContents | None:
        arrays, layout = self._arrays(), D4rlLayout.from_tree(manifest.field_locations["layout"])
        with add_error_context(self.path):
            if not _is_export_unedited(arrays, layout, manifest):
                return None
            static_keys = (key for key in arrays.types if key not in layout.arrays)
            metadata = file_metadata.read_metadata(arrays, file_metadata.assign_metadata_paths(static_keys))
        info = describe_export(self.path, manifest, metadata=metadata, snapshot=self.snapshot)
        return ExportContents(FlatFileSource(info, self._arrays, layout), get_native_fields(layout))


def _is_export_unedited(arrays: ArrayFile, layout: D4rlLayout, manifest: ExportManifest) -> bool:
    """Return whether the keys, shapes, dtypes and flags of `arrays` still match `layout` and `manifest`."""
    row_count = int(layout.count_rows(manifest.patch.headers).sum())
    expected_types = {key: ((row_count, *spec.shape), spec.dtype) for key, spec in layout.arrays.items()}
    actual_types = {key: (shape, D4rlArraySpec.format_dtype(dtype)) for key, (shape, dtype) in arrays.types.items()}
    added_keys = actual_types.keys() - expected_types.keys() - layout.statics.keys()
    return (
        not any(has_row_per_action(key, arrays, row_count) for key in added_keys)
        and all(actual_types.get(key) == expected_types[key] for key in expected_types)
        and manifest.field_locations["flags"] == hash_flags(flags := read_flags(arrays))
        and has_matching_flags(layout, flags, manifest.patch.headers)
    )
