"""The sink that writes a log, with one shard per write task."""

from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Self

import numpy as np

from rlds_builders.converters.envlogger import data_messages, datum_codec, log_files, specs
from rlds_builders.converters.envlogger.alignment import AlignedEpisodes, align_records
from rlds_builders.converters.envlogger.column_decoder import PythonTypes
from rlds_builders.converters.envlogger.encoder import EnvloggerEncoder
from rlds_builders.converters.envlogger.log_tree import compute_digest, read_metadata
from rlds_builders.converters.envlogger.native_fields import get_native_fields, has_matching_endings
from rlds_builders.converters.envlogger.protobuf_spans import ByteSpans
from rlds_builders.converters.lazy_cameras import LazyCameras
from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import RECORDED
from rlds_builders.episodes.schema import Array, get_mask_path
from rlds_builders.errors import UsageError, add_error_context
from rlds_builders.formats.export_manifest import MANIFEST_KEY
from rlds_builders.formats.patch import Patch, WriteMismatchError
from rlds_builders.formats.sink import Sink, WriteTask
from rlds_builders.formats.source import ScannedSource
from rlds_builders.storage.riegeli.compression import CODECS
from rlds_builders.storage.riegeli.reader import RiegeliReader
from rlds_builders.storage.riegeli.writer import RiegeliWriter

# Shard names are timestamps. Starting at the Unix epoch sorts the exported shards before any that Envlogger appends.
_FIRST_SHARD_TIME = datetime(1970, 1, 1)
_STAGING_NAME = "log"


class EnvloggerSink(Sink):
    @classmethod
    def create_append_sink(cls, target: Path, source: ScannedSource) -> Self:
        shards = (shard for shards in log_files.find_logs(target).values() for shard in shards)
        codec = next(filter(None, (RiegeliReader(shard / log_files.STEPS_FILE).read_codec() for shard in shards)), None)
        return cls(target, source, compression=next((name for name in CODECS if CODECS[name] == codec), "zstd"))

    def __init__(self, target: Path, source: ScannedSource, *, compression: str = "zstd") -> None:
        """Prepare to write `source` to `target`. `compression` is zstd, brotli, snappy or none."""
        if compression not in CODECS:
            raise UsageError(f"compression must be one of {', '.join(CODECS)}; got {compression!r}.")
        super().__init__(target, source)
        self.schema = source.schema.as_decoded()
        self._compression = compression
        filler_count = int((source.index.headers["final"] != RECORDED).sum())
        self._cameras = LazyCameras(source.schema, self.schema)
        python_types = PythonTypes(**source.info.provenance.layouts.get("envlogger", {}))
        self._encoder = EnvloggerEncoder.from_schema(self.schema, self._cameras.fields, python_types, filler_count > 0)
        if filler_count:
            self.notes.append(
                f"Envlogger stores each action with the following observation, but {filler_count:,} episodes have "
                'no final observation. Zeros are written for it, marked by final_observation="filler" in the '
                "episode metadata."
            )

    def _open_writer(self, path: Path) -> RiegeliWriter:
        return RiegeliWriter(path, CODECS[self._compression])

    def write_part(self, part: WriteTask, stage: Path) -> Patch:
        directory = _get_shard_directory(part, stage)
        directory.mkdir(parents=True, exist_ok=True)
        patches, record_count = [], 0
        with (
            self._open_writer(directory / log_files.STEPS_FILE) as steps_writer,
            self._open_writer(directory / log_files.OFFSETS_FILE) as offsets_writer,
            self._open_writer(directory / log_files.EPISODE_METADATA_FILE) as metadata_writer,
            self._open_writer(directory / log_files.INDEX_FILE) as index_writer,
        ):
            for batch in self.source.read(part.indices, self._cameras.schema, self.threads):
                headers = self.source.index.headers[batch.indices]
                full_records, records, lengths, metadata = self._encoder.encode_batch(batch, headers)
                metadata = metadata.reset_rows()[metadata.sizes > 0]
                with add_error_context(self.source.path):
                    _write_table(
                        offsets_writer,
                        np.concatenate(
                            [steps_writer.write_records(spans.buffer, spans.sizes) for spans in full_records]
                        ),
                    )
                    decoded_episodes = align_records(records, lengths, metadata)
                index_table = np.stack([record_count + np.cumsum(lengths) - lengths, np.full(len(batch), -1)], axis=1)
                index_table[metadata.rows, 1] = metadata_writer.write_records(
                    ByteSpans.concatenate_spans_by_row([metadata]).buffer, metadata.sizes
                )
                _write_table(index_writer, index_table)
                record_count += len(records)
                decoded_episodes.headers["index"] = batch.indices
                if not has_matching_endings(decoded_episodes.headers, headers):
                    raise WriteMismatchError(
                        "The step types that were written do not match the episode endings. This is a bug in "
                        "rlds-builders. Please report it."
                    )
                patches.append(self._compute_patch(batch, headers, decoded_episodes))
        return Patch.concatenate_patches(patches)

    def _compute_patch(self, batch: EpisodeBatch, headers: Array, decoded_episodes: AlignedEpisodes) -> Patch:
        """Return the patch that restores `batch` from `decoded_episodes`.

        `decoded_episodes` has no camera fields. The log stores every frame that is present, so the frames are taken
        from `batch`.
        """
        schema, locations = self._cameras.schema, self._encoder.field_locations
        stored_batch = decoded_episodes.to_batch(schema, locations)
        row_indices = columns.concatenate_ranges(stored_batch.starts, batch.lengths)
        for path in self._cameras.fields:
            mask = self._encoder.get_presence_mask(batch, path)
            step_selection = slice(None) if mask is None else mask
            stored_batch.steps[path][row_indices[step_selection]] = batch.steps[path][step_selection]
            if mask is not None:
                stored_batch.steps[get_mask_path(path)][row_indices] = mask
        patch = get_native_fields(locations).validate_patch(
            batch, Patch.from_difference(batch, headers, stored_batch, schema)
        )
        return self._cameras.decode_patch(patch)

    def commit(self, written: list[tuple[WriteTask, Any]], stage: Path) -> Path:
        log_directory = stage / _STAGING_NAME
        metadata = self.source.info.metadata
        if specs.SPECS_KEY not in metadata and (environment_specs := self._encoder.build_specs()):
            metadata = metadata | {specs.SPECS_KEY: environment_specs}
        with self._open_writer(log_directory / log_files.METADATA_FILE) as metadata_writer:
            metadata_writer.write_record(*data_messages.encode_tree(metadata))
        file_names = (log_files.STEPS_FILE, log_files.EPISODE_METADATA_FILE)
        readers = (
            RiegeliReader(_get_shard_directory(task, stage) / name) for task, _ in written for name in file_names
        )
        field_locations = {"places": self._encoder.field_locations, "digest": compute_digest(readers)}
        manifest = self.build_export_manifest(
            Patch.concatenate_patches([patch for _, patch in written]), read_metadata(log_directory), field_locations
        )
        (log_directory / MANIFEST_KEY).write_text(manifest.dumps())
        return log_directory

    def usage(self) -> list[str]:
        return [f"import envlogger; envlogger.Reader({str(self.destination)!r})"]


def _get_shard_directory(task: WriteTask, staging_directory: Path) -> Path:
    return (
        staging_directory / _STAGING_NAME / f"{_FIRST_SHARD_TIME + timedelta(microseconds=task.number):%Y%m%dT%H%M%S%f}"
    )


def _write_table(file: RiegeliWriter, table: Array) -> None:
    file.write_record(*datum_codec.encode_datums(table.ravel(), np.array([table.shape]), "int64", datum_codec.ARRAY))
