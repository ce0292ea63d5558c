"""The base class of sources that read one tree of arrays per episode."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import numpy as np

from rlds_builders.converters.arrays.channel_order import FrameDecoder
from rlds_builders.converters.arrays.demo_frame_reader import DemoFrameReader
from rlds_builders.converters.arrays.demo_scan import BLOB, ArrayType, DemoScan
from rlds_builders.converters.arrays.demo_trees import TreeFile, TreeFileOpener
from rlds_builders.converters.arrays.key_map import KeyMap
from rlds_builders.episodes import columns, images
from rlds_builders.episodes.batch import EpisodeBatch, find_consecutive_ranges
from rlds_builders.episodes.rollout import Rollout
from rlds_builders.episodes.schema import LAZY_CODEC, Array, Schema
from rlds_builders.errors import add_error_context
from rlds_builders.formats.source import Source, require_unchanged_files
from rlds_builders.formats.source_info import SourceInfo
from rlds_builders.storage.hdf5_groups import GroupContents

_SEGMENT_BYTES = 4 << 20
_ALL_ROWS = slice(None)


class DemoSource(Source):
    """Reads the demos of `scans` using the keys in `key_map`. `info` must include their episode headers."""

    def __init__(
        self,
        info: SourceInfo,
        scans: Sequence[DemoScan],
        key_map: KeyMap,
        opener: TreeFileOpener,
        decoder: FrameDecoder,
        ignore_patterns: Sequence[str] = (),
    ) -> None:
        self.scans, self.key_map = scans, key_map
        self._opener, self._decoder, self._ignore_patterns = opener, decoder, ignore_patterns
        super().__init__(info)

    @abstractmethod
    def _assemble_batch(self, rollouts: list[Rollout], indices: Array, schema: Schema) -> EpisodeBatch: ...

    def _is_streamed(self, path: str) -> bool:
        """Return whether the step field at `path` is read frame by frame."""
        return self.schema.steps[path].image

    def _get_header(self, index: int) -> Any:
        assert self.info.headers is not None
        return self.info.headers[index]

    def _list_files(self, indices: Array) -> list[Path]:
        return list({self.scans[index].location.file for index in indices.tolist()})

    def _open_files(self, indices: Array) -> Iterator[tuple[int, TreeFile]]:
        for path, file_indices in groupby(indices.tolist(), lambda index: self.scans[index].location.file):
            with self._opener(path, self._ignore_patterns) as file:
                yield from ((index, file) for index in file_indices)

    def read_batch(self, indices: Array, schema: Schema, threads: int) -> EpisodeBatch:
        rollouts = []
        for index, file in self._open_files(indices):
            with add_error_context(self.scans[index].location):
                rollouts.append(self._read_rollout(file, index, schema, threads))
        with add_error_context(f"{self.path}: episodes {rollouts[0].id} to {rollouts[-1].id}"):
            return self._assemble_batch(rollouts, indices, schema)

    def _read_contents(self, file: TreeFile, index: int, schema: Schema) -> GroupContents:
        """Return the contents of demo `index`, with the values that `schema` requires, except for streamed fields."""
        paths = [path for path in self.key_map.steps if path in schema.steps and not self._is_streamed(path)]
        keys = {self.key_map.steps[path] for path in paths} | {self.key_map.finals.get(path) for path in paths}
        keys |= {key for path, (key, name) in self.key_map.episode.items() if name is None and path in schema.episode}
        return file.read_group(self.scans[index].location.group, keys.__contains__)

    def _read_rollout(self, file: TreeFile, index: int, schema: Schema, threads: int) -> Rollout:
        """Return the fields `schema` of demo `index`, with each camera in the codec that `schema` requests."""
        scan, header, camera_columns = self.scans[index], self._get_header(index), {}
        for path in filter(self._is_streamed, self.key_map.steps.keys() & schema.steps.keys()):
            if keys := self.key_map.get_step_keys(path, scan.array_types, header["final"]):
                field, row_count = schema.steps[path], (scan.array_types[keys[0]].row_count or 0) + len(keys) - 1
                with add_error_context(keys[0]):
                    if field.codec and field.codec == self.schema.steps[path].codec:
                        camera_columns[path] = columns.to_object_array(self._read_encoded_rows(file, index, path))
                    elif field.codec == LAZY_CODEC:
                        camera_columns[path] = DemoFrameReader(self, index, path).create_references(row_count)
                    elif field.codec:
                        camera_columns[path] = images.encode_stream(
                            self._read_pixels(file, index, path), field, threads
                        )
                    else:
                        camera_columns[path] = images.stack_images(
                            self._read_pixels(file, index, path), row_count, field
                        )
        contents = self._read_contents(file, index, schema)
        return self.key_map.build_rollout(
            contents, scan.location.id, header, schema, camera_columns, self.info.is_schema_guessed
        )

    def _read_segments(
        self, file: TreeFile, index: int, path: str, contents: GroupContents | None = None, row_range: slice = _ALL_ROWS
    ) -> Iterator[Array]:
        """Yield the rows `row_range` of the step field at `path` in demo `index`, about `_SEGMENT_BYTES` at a time."""
        scan, field = self.scans[index], self.schema.steps[path]
        if keys := self.key_map.get_step_keys(path, scan.array_types, self._get_header(index)["final"]):
            read_rows = (
                partial(file.open_rows, scan.location.group) if field.image or not contents else contents.arrays.get
            )
            rows_per_segment = max(1, _SEGMENT_BYTES // max(1, scan.array_types[keys[0]].row_field.row_bytes))
            yield from self.key_map.iter_segments(
                path, list(map(read_rows, keys)), self.info.is_schema_guessed, rows_per_segment, row_range
            )

    @contextmanager
    def open_camera_file(self, index: int, path: str) -> Iterator[TreeFile]:
        location = self.scans[index].location
        with (
            require_unchanged_files(self, np.array([index])),
            self._opener(location.file, self._ignore_patterns) as file,
            add_error_context(f"{location}: {self.key_map.steps[path]}"),
        ):
            yield file

    def read_stored_frames(self, index: int, path: str, step_indices: Array, as_encoded: bool = False) -> Iterator[Any]:
        """Yield the frames at `step_indices` of the camera at `path`: pixels, or the stored bytes if `as_encoded`."""
        read_rows = self._read_encoded_rows if as_encoded else self._read_pixels
        with self.open_camera_file(index, path) as file:
            for start, stop in find_consecutive_ranges(step_indices):
                yield from read_rows(file, index, path, slice(start, stop))

    def read_encoded_frames(self, index: int, path: str) -> Iterator[bytes]:
        return self.read_stored_frames(index, path, np.arange(self._get_header(index)["length"]), as_encoded=True)

    def describe_encodings(self) -> dict[str, dict[str, Any]]:
        """Return the storage type and channel order of each step field whose rows are encoded images, by path."""
        encoded_array_types = {
            key: array_type
            for scan in self.scans
            for key, array_type in scan.array_types.items()
            if array_type.image_field
        }
        return {
            path: {
                "type": _get_storage_type(encoded_array_types[key]),
                "bgr": self._decoder.is_bgr(encoded_array_types[key]),
            }
            for path, key in self.key_map.steps.items()
            if key in encoded_array_types
        }

    def _read_pixels(self, file: TreeFile, index: int, path: str, row_range: slice = _ALL_ROWS) -> Iterator[Array]:
        array_type = self.scans[index].array_types.get(self.key_map.steps[path])
        if array_type and array_type.image_field:
            yield from (
                self._decoder.decode_row(row, array_type)
                for row in self._read_encoded_rows(file, index, path, row_range)
            )
        else:
            yield from chain.from_iterable(self._read_segments(file, index, path, row_range=row_range))

    def _read_encoded_rows(
        self, file: TreeFile, index: int, path: str, row_range: slice = _ALL_ROWS
    ) -> Iterator[bytes]:
        for segment in self._read_segments(file, index, path, row_range=row_range):
            is_padded = self.scans[index].array_types[self.key_map.steps[path]].is_zero_padded
            # No JPEG or PNG ends in a zero byte.
            yield from (bytes(row).rstrip(b"\0") if is_padded else bytes(row) for row in segment)


def estimate_demo_sizes(scans: Sequence[DemoScan], decoder: FrameDecoder) -> Array:
    """Return the decoded size in bytes of each demo in `scans`.

    The size is computed from `scan.array_types`, because a shape in the schema may have variable dimensions.
    """

    def count_bytes(array_type: ArrayType) -> int:
        return (array_type.row_count or 1) * (
            decoder.get_row_field(array_type) if array_type.image_field else array_type.row_field
        ).row_bytes

    return np.array([sum(map(count_bytes, scan.array_types.values())) + 256 for scan in scans])


def _get_storage_type(array_type: ArrayType) -> str:
    return BLOB if not array_type.is_zero_padded else "uint8" if array_type.row_field.shape else "S"
