"""Lazy access to the frames of a camera in a demo's file."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from rlds_builders.episodes.frame_readers import FrameReader
from rlds_builders.episodes.schema import Array
from rlds_builders.formats.source_reading import wrap_lazy_read
from rlds_builders.storage.byte_ranges import read_ranges
from rlds_builders.storage.hdf5_rows import Hdf5RowReader

if TYPE_CHECKING:
    from rlds_builders.converters.arrays.demo_source import DemoSource

# Min decoded bytes per frame for random access. For a smaller frame, opening the file takes longer than reading the
# frame.
_MIN_RANDOM_ACCESS_FRAME_BYTES = 128 << 10
_MAX_ROWS_PER_HDF5_CHUNK = 4  # Reading one row decompresses its entire HDF5 chunk.


@dataclass(eq=False)
class DemoFrameReader(FrameReader):
    """Reads the camera at `path` in episode `index` of `source`."""

    source: "DemoSource"
    index: int
    path: str
    # Not a `cached_property`, because a forked process could inherit its lock in the locked state.
    _cached_storage: tuple[int | None, bool] | None = None

    def iter_frames(self, indices: Array) -> Iterator[Array]:
        return self.source.read_stored_frames(self.index, self.path, indices)

    def read_encoded_images(self, indices: Array) -> list[bytes] | None:
        if not self.source.schema.steps[self.path].codec:
            return None
        return list(self.source.read_stored_frames(self.index, self.path, indices, as_encoded=True))

    def fetch_frames(self, indices: Array, size: tuple[int, int] | None) -> Iterator[Array]:
        """Return the frames at `indices`. Contiguous pixels are read without libhdf5, which holds a global lock."""
        scan = self.source.scans[self.index]
        array_type, byte_offset = scan.array_types[self.source.key_map.steps[self.path]], self._storage[0]
        # An index at or above `row_count` is the final observation, which is stored under another key.
        if byte_offset is None or array_type.image_field or indices[-1] >= (array_type.row_count or 0):
            return self.iter_frames(indices)
        row_field, byte_counts = array_type.row_field, np.full(len(indices), array_type.row_field.row_bytes)
        with wrap_lazy_read(self.source, self.index, str(scan.location)):
            buffers = read_ranges(scan.location.file, byte_offset + indices * byte_counts, byte_counts)
            return iter(
                [
                    np.frombuffer(frame_bytes, row_field.dtype).reshape(row_field.resolve_shape(0))
                    for frame_bytes in buffers
                ]
            )

    def has_fast_random_access(self) -> bool:
        byte_offset, has_row_access = self._storage
        field = self.source.schema.steps[self.path]
        if byte_offset is not None and not field.codec:
            return True
        return has_row_access and field.replace(codec=None).row_bytes >= _MIN_RANDOM_ACCESS_FRAME_BYTES

    @property
    def _storage(self) -> tuple[int | None, bool]:
        """A tuple of the rows' byte offset (None unless contiguous and uncompressed) and whether single-row reads are
        fast.
        """
        if self._cached_storage is None:
            with self.source.open_camera_file(self.index, self.path) as file:
                row_reader = file.open_rows(
                    self.source.scans[self.index].location.group, self.source.key_map.steps[self.path]
                )
                has_row_access = (
                    isinstance(row_reader, Hdf5RowReader) and row_reader.row_group_size <= _MAX_ROWS_PER_HDF5_CHUNK
                )
                self._cached_storage = (row_reader.offset, True) if has_row_access else (None, False)
        return self._cached_storage
