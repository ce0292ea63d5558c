"""The sink that writes a dataset as one rlds-hdf5 file."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import h5py

from rlds_builders.converters.rlds_hdf5 import array_encoding
from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.schema import TEXT, Array, Field
from rlds_builders.formats.export_manifest import MANIFEST_KEY
from rlds_builders.formats.patch import NativeFields, Patch
from rlds_builders.formats.serial_sink import SerialSink
from rlds_builders.formats.sink import WriteTask
from rlds_builders.formats.source import ScannedSource
from rlds_builders.storage import typed_json
from rlds_builders.storage.hdf5_groups import is_valid_hdf5_path, sanitize_strings
from rlds_builders.storage.hdf5_writing import open_writable_file

_STAGING_NAME = "episodes.hdf5"


class RldsHdf5Sink(SerialSink):
    def __init__(self, target: Path, source: ScannedSource) -> None:
        super().__init__(target, source)
        self.schema = source.schema.map_fields(_to_stored_field)
        self._offsets = columns.compute_bounds(source.index.headers["length"])
        step_fields, episode_fields = self.schema.steps, self.schema.episode
        self._step_keys = {
            path: array_encoding.to_step_key(path)
            for path in step_fields
            if array_encoding.can_store_field(path, step_fields[path])
        }
        self._episode_keys = {
            path: f"{array_encoding.EPISODES}/{path}"
            for path in episode_fields
            if array_encoding.can_store_field(path, episode_fields[path])
        }

    def begin(self, stage: Path) -> None:
        with open_writable_file(stage / _STAGING_NAME, create=True) as file:
            file.attrs.update(
                format="rlds-hdf5", version=array_encoding.VERSION, metadata=typed_json.dumps(self.source.info.metadata)
            )
            file[array_encoding.OFFSETS] = self._offsets
            for path, key in self._step_keys.items():
                array_encoding.create_array(file, key, self.schema.steps[path], self._offsets[-1])
            for path, key in self._episode_keys.items():
                array_encoding.create_array(file, key, self.schema.episode[path], len(self.source))
            for name, indices in self.source.info.splits.items():
                if is_valid_hdf5_path(name):
                    file[f"{array_encoding.SPLITS}/{name}"] = indices

    def write_blocks(self, blocks: Iterable[EpisodeBatch], stage: Path) -> Patch:
        patches = []
        with open_writable_file(stage / _STAGING_NAME) as file:
            for batch in blocks:
                first_index = int(batch.indices[0])
                step_columns = _write_columns(
                    file, self._step_keys, self.schema.steps, int(self._offsets[first_index]), batch.steps
                )
                episode_columns = _write_columns(
                    file, self._episode_keys, self.schema.episode, first_index, batch.episode
                )
                stored_batch = EpisodeBatch(batch.lengths, step_columns, episode_columns)
                patch = Patch.from_difference(
                    batch, self.source.index.headers[batch.indices], stored_batch, self.schema
                )
                patches.append(NativeFields.from_paths(step_columns, episode_columns).validate_patch(batch, patch))
        return Patch.concatenate_patches(patches)

    def commit(self, written: list[tuple[WriteTask, Any]], stage: Path) -> Path:
        keys = [*self._step_keys.values(), *self._episode_keys.values()]
        manifest = self.build_export_manifest(
            Patch.concatenate_patches([patch for _, patch in written]), self.source.info.metadata, keys
        )
        with open_writable_file(stage / _STAGING_NAME) as file:
            file.attrs[MANIFEST_KEY] = manifest.dumps()
        return stage / _STAGING_NAME

    def usage(self) -> list[str]:
        return [f"import h5py; h5py.File({str(self.destination)!r})"]


def _to_stored_field(field: Field) -> Field:
    """Return `field` without its codec if it is a fixed-size PNG, so that h5py alone can read the pixels.

    JPEG fields keep their codec, because their pixels are about 20 times larger.
    """
    return field.replace(codec=None) if field.codec == "png" and None not in field.shape else field


def _write_columns(
    file: h5py.File, keys: dict[str, str], fields: dict[str, Field], first_row: int, columns_by_path: dict[str, Array]
) -> dict[str, Array]:
    """Write `columns_by_path` to the arrays at `keys` from `first_row` on. Return the columns as `file` stores them."""
    stored_columns = {
        path: sanitize_strings(columns_by_path[path]) if fields[path].dtype == TEXT else columns_by_path[path]
        for path in keys
    }
    for path, key in keys.items():
        array_encoding.write_column(file, key, fields[path], first_row, stored_columns[path])
    return stored_columns
