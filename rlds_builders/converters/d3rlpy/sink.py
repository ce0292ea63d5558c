"""The sink that writes a file for d3rlpy 2's `ReplayBuffer.load`."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from rlds_builders.converters.d3rlpy import dump_file
from rlds_builders.converters.d3rlpy.layout import (
    D3rlpyLayout,
    compute_terminal_flags,
    count_dump_rows,
    format_extra_group_name,
    to_d3rlpy_array,
)
from rlds_builders.converters.lazy_cameras import LazyCameras
from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import FLAG_FIELDS
from rlds_builders.episodes.schema import Array, select_by_prefix
from rlds_builders.formats.export_manifest import MANIFEST_KEY
from rlds_builders.formats.patch import Patch
from rlds_builders.formats.serial_sink import SerialSink
from rlds_builders.formats.sink import WriteTask
from rlds_builders.formats.source import ScannedSource
from rlds_builders.storage.hdf5_groups import GroupContents, is_valid_hdf5_path, write_group
from rlds_builders.storage.hdf5_writing import open_writable_file

_STAGING_NAME = "dump.h5"


class D3rlpySink(SerialSink):
    def __init__(self, target: Path, source: ScannedSource) -> None:
        super().__init__(target, source)
        self.schema = source.schema.map_fields(
            lambda field: field if None in field.shape else field.replace(codec=None)
        )
        self._cameras = LazyCameras(source.schema, self.schema)
        dense_fields = {
            path: field for path, field in self.schema.steps.items() if field.is_dense and is_valid_hdf5_path(path)
        }
        dense_fields = {path: field for path, field in dense_fields.items() if field.row_bytes}
        observation_paths, action_paths = (
            list(select_by_prefix(dense_fields, group)) for group in ("observation", "action")
        )
        key_by_path = {path: f"observations/{index}" for index, path in enumerate(observation_paths)}
        if len(observation_paths) == 1:
            key_by_path = {observation_paths[0]: "observations"}
        elif observation_paths:
            self.notes.append(f"d3rlpy's observations are a tuple of: {', '.join(observation_paths)}.")
        self._concatenated_action_paths = action_paths if len(action_paths) > 1 else []
        if self._concatenated_action_paths:
            self.notes.append(f"d3rlpy's actions are the concatenation of: {', '.join(action_paths)}.")
        elif action_paths:
            key_by_path[action_paths[0]] = "actions"
        if "reward" in dense_fields:
            key_by_path["reward"] = "rewards"
        has_column = {"observations": observation_paths, "actions": action_paths, "rewards": "reward" in dense_fields}
        self._synthesized_columns = [column for column, is_present in has_column.items() if not is_present]
        for column in self._synthesized_columns:
            self.notes.append(
                f"d3rlpy requires {column}, but the dataset has no compatible field, so zeros are written."
            )
        # `FLAG_FIELDS` and `discount` rarely differ from the values that the episode headers imply, so they get no
        # array. The patch stores the differences.
        extra_paths = [
            path for path in dense_fields if path not in key_by_path and path not in (*FLAG_FIELDS, "discount")
        ]
        self._layout = D3rlpyLayout(key_by_path, extra_paths)

    def begin(self, stage: Path) -> None:
        with open_writable_file(stage / _STAGING_NAME, create=True, many_groups=True) as file:
            string_dtype = h5py.string_dtype()
            header_arrays = {
                "columns": np.array(dump_file.COLUMNS, string_dtype),
                "version": np.array(dump_file.VERSION, string_dtype),
            }
            write_group(file, "/", GroupContents(header_arrays | {"num_episodes": np.array(len(self.source))}))

    def read(self, part: WriteTask) -> Iterator[EpisodeBatch]:
        return self.source.read(part.indices, self._cameras.schema, self.threads)

    def write_blocks(self, blocks: Iterable[EpisodeBatch], stage: Path) -> Patch:
        with open_writable_file(stage / _STAGING_NAME, many_groups=True) as file:
            batches = (segment for batch in blocks for segment in (batch.split() if self._cameras.fields else [batch]))
            return Patch.concatenate_patches([self._write_batch(file, batch) for batch in batches])

    def _write_batch(self, file: h5py.File, batch: EpisodeBatch) -> Patch:
        """Write the episodes of `batch` to `file`, and return the patch for the values that the file cannot store."""
        pixels_by_path = {path: self._cameras.read_pixels(path, batch.steps[path]) for path in self._cameras.fields}
        batch = EpisodeBatch(batch.lengths, batch.steps | pixels_by_path, batch.episode, batch.indices)
        headers = self.source.index.headers[batch.indices]
        episode_arrays = list(
            map(self._build_episode_arrays, batch.split(), count_dump_rows(headers), compute_terminal_flags(headers))
        )
        for episode_index, (arrays, extra_arrays) in zip(batch.indices.tolist(), episode_arrays, strict=True):
            write_group(
                file,
                "/",
                GroupContents(
                    {dump_file.format_array_name(key, episode_index): array for key, array in arrays.items()}
                ),
            )
            if extra_arrays:
                write_group(file, format_extra_group_name(episode_index), GroupContents(extra_arrays))
        # The fields in `native_pixels` are not rebuilt, because a copy would double their memory use.
        native_pixels = {
            path: pixels_by_path[path] for path in pixels_by_path.keys() & self._layout.get_native_fields().steps.keys()
        }
        stored_batch = self._layout.rebuild_batch(
            headers, episode_arrays, self.schema.select_fields(self.schema.steps.keys() - native_pixels.keys())
        )
        stored_batch.steps |= native_pixels
        patch = Patch.from_difference(batch, headers, stored_batch, self.schema)
        return self._layout.get_native_fields().validate_patch(batch, patch)

    def _build_episode_arrays(
        self, episode: EpisodeBatch, row_count: int, is_terminated: bool
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """Return the d3rlpy arrays of `episode` by key, with `row_count` rows each, and the extra rows by path."""
        steps, key_by_path = episode.steps, self._layout.keys
        arrays = {
            key: to_d3rlpy_array(steps[path][:row_count], self.schema.steps[path]) for path, key in key_by_path.items()
        }
        arrays |= {column: np.zeros((row_count, 1), np.float32) for column in self._synthesized_columns}
        if self._concatenated_action_paths:
            arrays["actions"] = np.hstack(
                [columns.flatten_rows(steps[path][:row_count]) for path in self._concatenated_action_paths]
            )
        final_rows = {
            path: steps[path][row_count:] for path in key_by_path if steps[path][row_count:].tobytes().strip(b"\0")
        }
        extra_arrays = final_rows | {path: steps[path] for path in self._layout.others}
        extra_arrays = {path: to_d3rlpy_array(rows, self.schema.steps[path]) for path, rows in extra_arrays.items()}
        return arrays | {"terminated": np.array(is_terminated)}, extra_arrays

    def commit(self, written: list[tuple[WriteTask, Any]], stage: Path) -> Path:
        manifest = self.build_export_manifest(
            Patch.concatenate_patches([patch for _, patch in written]), {}, vars(self._layout)
        )
        with open_writable_file(stage / _STAGING_NAME, many_groups=True) as file:
            file.attrs[MANIFEST_KEY] = manifest.dumps()
        return stage / _STAGING_NAME

    def usage(self) -> list[str]:
        open_call = f"open({str(self.destination)!r}, 'rb')"
        return [f"import d3rlpy; d3rlpy.dataset.ReplayBuffer.load({open_call}, d3rlpy.dataset.InfiniteBuffer())"]
