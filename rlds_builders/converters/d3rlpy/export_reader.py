"""Restoring the original dataset from a d3rlpy export and its export manifest."""

from rlds_builders.converters.d3rlpy.dump_file import COLUMNS, D3rlpyDump
from rlds_builders.converters.d3rlpy.layout import D3rlpyLayout, compute_terminal_flags, format_extra_group_name
from rlds_builders.converters.file_export import FileExportReader
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.schema import Array, Schema
from rlds_builders.errors import DataError, add_error_context, translate_parse_errors
from rlds_builders.formats.export_manifest import ExportManifest
from rlds_builders.formats.restored_source import ExportContents, describe_export
from rlds_builders.formats.source import Source
from rlds_builders.option_syntax import format_options
from rlds_builders.storage.file_versions import FileSnapshot
from rlds_builders.storage.hdf5_groups import read_group


class D3rlpyExportReader(FileExportReader):
    def open_contents(self, manifest: ExportManifest) -> ExportContents | None:
        dump = D3rlpyDump(self.path)
        if dump.episode_count != len(manifest.patch.headers) or dump.columns != list(COLUMNS):
            return None
        source = _ExportedDumpSource(dump, manifest, self.snapshot)
        return ExportContents(source, source.layout.get_native_fields())


class _ExportedDumpSource(Source):
    """The contents of an exported dump. Array values that were edited after the export are read as edited."""

    def __init__(self, dump: D3rlpyDump, manifest: ExportManifest, snapshot: FileSnapshot) -> None:
        self._dump, self._headers, self.layout = dump, manifest.patch.headers, D3rlpyLayout(**manifest.field_locations)
        super().__init__(describe_export(dump.path, manifest, snapshot=snapshot))

    def read_batch(self, indices: Array, schema: Schema, threads: int) -> EpisodeBatch:
        headers = self._headers[indices]
        episode_arrays = [self._read_arrays(episode_index, schema) for episode_index in indices.tolist()]
        try:
            expected_flags = compute_terminal_flags(headers).tolist()
            for episode_index, expected_flag in zip(indices.tolist(), expected_flags, strict=True):
                if (actual_flag := self._dump.is_terminated(episode_index)) != expected_flag:
                    raise DataError(
                        f"terminated_{episode_index} is {actual_flag}; expected {expected_flag}, as exported."
                    )
            return self.layout.rebuild_batch(headers, episode_arrays, schema)
        except DataError as error:
            raise DataError(
                f"{self.path}: episodes {indices[0]} to {indices[-1]}: {error} If the file was edited, pass "
                f"{format_options({'restore': False})} to read it as plain d3rlpy data."
            ) from None

    def _read_arrays(self, episode_index: int, schema: Schema) -> tuple[dict[str, Array], dict[str, Array]]:
        """Return the d3rlpy arrays by key and the extra rows by path of episode `episode_index`, for `schema.steps`."""
        dump, group_name = self._dump, format_extra_group_name(episode_index)
        with add_error_context(dump.describe_location(episode_index)), translate_parse_errors():
            arrays = {
                key: dump.read_array(key, episode_index)
                for path, key in self.layout.keys.items()
                if path in schema.steps
            }
            if group_name not in dump.file():
                return arrays, {}
            return arrays, read_group(dump.file(), group_name, schema.steps.__contains__).arrays
