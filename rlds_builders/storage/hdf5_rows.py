"""Fast row slicing of large, compressed HDF5 datasets."""

import itertools
import math
from typing import Any

import h5py
import numpy as np

from rlds_builders.errors import DataError, reraise_storage_error
from rlds_builders.storage.hdf5 import decode_strings
from rlds_builders.storage.row_groups import RowGroupCache, concatenate_slices

_MAX_ROW_GROUP_BYTES = 128 << 20


class Hdf5RowReader:
    """A reader that slices like its dataset. A row group is the set of HDF5 chunks that cover the same rows.

    h5py's automatic chunks are long, narrow columns that overflow its chunk cache, so it would decompress each of them
    again for every episode. This class caches the last row group, and decompresses with libdeflate.
    """

    def __init__(self, dataset: h5py.Dataset) -> None:
        self.shape: tuple[int, ...] = dataset.shape
        self.dtype: np.dtype[Any] = dataset.dtype
        self._dataset = dataset
        self._chunk_shape = dataset.chunks
        properties = dataset.id.get_create_plist()
        self._filters = [properties.get_filter(filter_index)[0] for filter_index in range(properties.get_nfilters())]
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._uses_row_groups = bool(self._filters) and 0 < self._chunk_shape[0] * row_bytes <= _MAX_ROW_GROUP_BYTES
        self._row_groups = RowGroupCache(range(0, self.shape[0], self._chunk_shape[0] if self._uses_row_groups else 1))
        self._is_plain_numeric = self.dtype.kind in "biuf" and dataset.id.get_type() == h5py.h5t.py_create(
            self.dtype, logical=True
        )
        deflate_pipelines = [h5py.h5z.FILTER_DEFLATE], [h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE]
        self._is_deflated = self._is_plain_numeric and self._filters in deflate_pipelines

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def offset(self) -> int | None:
        """The byte offset of the first row in the file, or None unless the rows are contiguous and in memory layout."""
        offset: int | None = self._dataset.id.get_offset()
        return (
            offset if self._is_plain_numeric and self.dtype.isnative and self._dataset.id.get_storage_size() else None
        )

    @property
    def row_group_size(self) -> int:
        return self._chunk_shape[0] if self._filters else 1

    def __getitem__(self, rows: slice) -> np.ndarray:
        """Return `rows`. The result may share memory with the cached row group, so do not modify it."""
        start, stop, _ = rows.indices(len(self))
        if not self._uses_row_groups or start >= stop:
            return self._read_h5py_rows(start, stop)
        return concatenate_slices(self._row_groups.read_slices(start, stop, self._load_row_group))

    def _load_row_group(self, group_index: int) -> np.ndarray:
        start_row = group_index * self._chunk_shape[0]
        row_group = self._decompress_row_group(start_row) if self._is_deflated else None
        return self._read_h5py_rows(start_row, start_row + self._chunk_shape[0]) if row_group is None else row_group

    def _decompress_row_group(self, start_row: int) -> np.ndarray | None:
        """Return the row group at `start_row`, or None if a chunk is unwritten, unfiltered or corrupt."""
        import imagecodecs

        row_group = np.empty((min(self._chunk_shape[0], len(self) - start_row), *self.shape[1:]), self.dtype)
        chunk_bytes = np.empty(math.prod(self._chunk_shape) * self.dtype.itemsize, np.uint8)
        chunk_offset_ranges = (
            range(0, size, chunk_size) for size, chunk_size in zip(self.shape[1:], self._chunk_shape[1:], strict=True)
        )
        for chunk_origin in itertools.product(*chunk_offset_ranges):
            try:
                skipped_filters, compressed_bytes = self._dataset.id.read_direct_chunk((start_row, *chunk_origin))
                if skipped_filters or len(imagecodecs.deflate_decode(compressed_bytes, out=chunk_bytes)) != len(
                    chunk_bytes
                ):
                    return None
            except (RuntimeError, OSError, ValueError, MemoryError):
                return None
            unshuffled_bytes = (
                chunk_bytes.reshape(self.dtype.itemsize, -1).T.ravel() if len(self._filters) == 2 else chunk_bytes
            )
            output_region = row_group[
                :,
                *(
                    slice(offset, offset + size)
                    for offset, size in zip(chunk_origin, self._chunk_shape[1:], strict=True)
                ),
            ]
            output_region[...] = unshuffled_bytes.view(self.dtype).reshape(self._chunk_shape)[
                *map(slice, output_region.shape)
            ]
        return row_group

    def _read_h5py_rows(self, start: int, stop: int) -> np.ndarray:
        try:
            return decode_strings(self._dataset[start:stop], self.dtype)
        except (OSError, ValueError, TypeError, OverflowError, RuntimeError) as error:
            reraise_storage_error(error)
            raise DataError(
                f"{self._dataset.name.lstrip('/')}: rows {start} to {min(stop, len(self))} are corrupt, or use "
                "a compression plugin that is not installed. Copy the file again, or install the plugin. "
                f"({error})"
            ) from None
