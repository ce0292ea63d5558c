"""Restoring the original dataset from an Envlogger export and its export manifest."""

from rlds_builders.converters.envlogger import log_files
from rlds_builders.converters.envlogger.log_tree import LogSource, LogTree, compute_digest
from rlds_builders.converters.envlogger.native_fields import get_native_fields
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.schema import Array, Schema
from rlds_builders.errors import DataError, add_error_context
from rlds_builders.formats.diagnostics import Diagnostics
from rlds_builders.formats.export_manifest import MANIFEST_KEY, ExportManifest
from rlds_builders.formats.restored_source import ExportContents, ExportReader, describe_export


class EnvloggerExportReader(ExportReader):
    compatible_options = ("scan",)

    def read_manifest(self) -> bytes | None:
        shards_by_log = log_files.find_logs(self.path) if self.path.is_dir() else {}
        return next((file.read_bytes() for log in shards_by_log if (file := log / MANIFEST_KEY).exists()), None)

    def open_contents(self, manifest: ExportManifest) -> ExportContents | None:
        try:
            # An export's episode index is complete, so `scan` is not needed.
            logs = LogTree(self.path, scan=False, skip_bad=False, execution=self.execution)
        except DataError:  # `EnvloggerSource` reports or skips the corrupt data.
            return None
        digest = compute_digest(file for shard in logs.shards for file in (shard.steps, shard.metadata) if file)
        is_edited = digest != manifest.field_locations["digest"] or len(logs.episodes) != len(manifest.patch.headers)
        if logs.log_count > 1 or is_edited:
            return None
        return ExportContents(_ExportedLogSource(logs, manifest), get_native_fields(manifest.field_locations["places"]))


class _ExportedLogSource(LogSource):
    def __init__(self, logs: LogTree, manifest: ExportManifest) -> None:
        self._locations = manifest.field_locations["places"]
        attributes = {"metadata": logs.metadata, "diagnostics": Diagnostics.create(logs.notes)}
        super().__init__(
            logs, describe_export(logs.path, manifest, logs.listing.sizes, snapshot=logs.snapshot, **attributes)
        )

    def _read_sorted_episodes(self, indices: Array, schema: Schema) -> EpisodeBatch:
        episodes = self._logs.load_episodes(indices)
        with add_error_context(self._logs.describe_location(indices)):
            return episodes.to_batch(schema.as_decoded(), self._locations)
