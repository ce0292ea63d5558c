"""Validation of HDF5 global heaps, which store strings and other variable-length values.

libhdf5 traverses a heap by adding up the sizes of its objects. A size of zero causes an infinite loop that no signal
interrupts. Its API does not expose heap addresses, so variable-length values are read through a Python stream that
validates each heap first. Numbers, and the structure of a local file, are read natively.
"""

import atexit
import gc
import io
import struct
from functools import cached_property
from pathlib import Path
from typing import IO, Any
from weakref import WeakValueDictionary

import h5py
from h5py import h5i, h5o
from typing_extensions import override

from rlds_builders.errors import DataError

_SIGNATURE = b"GCOL\x01\0\0\0"
# The index and size of a heap object. The heap's own header has the heap size at the same offset.
_OBJECT_HEADER = struct.Struct("<H6xQ")

_local_files: "WeakValueDictionary[int, LocalHdf5File]" = WeakValueDictionary()
_streamed_files: "WeakValueDictionary[int, h5py.File]" = WeakValueDictionary()


class HeapValidatingStream(io.RawIOBase):
    """A stream that raises `DataError` when libhdf5 reads a corrupt global heap from it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file: Any = file
        self._size = file.seek(0, io.SEEK_END)
        self._valid_heap_offsets: set[int] = set()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return int(self._file.seek(offset, whence))

    @override
    def readinto(self, buffer: Any) -> int:
        # h5py holds its lock here, so garbage collection of an h5py object on fsspec's thread would deadlock.
        was_gc_enabled, view = gc.isenabled(), memoryview(buffer)
        gc.disable()
        try:
            byte_count: int = self._file.readinto(view)
            if view[:8] == _SIGNATURE and byte_count >= _OBJECT_HEADER.size:
                self._check_heap(self._file.tell() - byte_count, _OBJECT_HEADER.unpack_from(view)[1])
            return byte_count
        finally:
            if was_gc_enabled:
                gc.enable()

    def _check_heap(self, start: int, size: int) -> None:
        if start not in self._valid_heap_offsets:
            self._file.seek(start)
            if start + size > self._size or not _is_valid_heap(self._file.read(size)):
                raise DataError(
                    f"the file is corrupt: its strings at byte {start:,} cannot be read. Copy or download it again."
                )
            self._valid_heap_offsets.add(start)

    def close(self) -> None:
        self._file.close()


def _is_valid_heap(heap: bytes) -> bool:
    offset = _OBJECT_HEADER.size
    while offset + _OBJECT_HEADER.size <= len(heap):
        object_index, payload_size = _OBJECT_HEADER.unpack_from(heap, offset)
        # Object 0 is the free space.
        object_bytes = _OBJECT_HEADER.size + (payload_size + 7) // 8 * 8 if object_index else payload_size
        if object_bytes < _OBJECT_HEADER.size:
            return False
        offset += object_bytes
    return offset <= len(heap)


def open_stream(stream: HeapValidatingStream) -> h5py.File:
    file = h5py.File(stream, "r")
    _streamed_files[file.id.id] = file
    return file


class LocalHdf5File(h5py.File):
    """A file that is read natively, with a second, validating handle for `reopen_with_heap_checks`."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "r")
        self._stream = HeapValidatingStream(path.open("rb"))  # Open the stream now, because `path` may be replaced.
        # In any other mode this process is writing the file, and only libhdf5 has its latest bytes.
        if self.mode == "r":
            _local_files[self.id.id] = self

    @cached_property
    def validating_file(self) -> h5py.File:
        return open_stream(self._stream)

    def close(self) -> None:
        if "validating_file" in vars(self):
            self.validating_file.close()
        self._stream.close()
        super().close()


def reopen_with_heap_checks(member: Any) -> Any:
    """Return a low-level id for the group or dataset `member` whose variable-length values are safe to read."""
    file = _local_files.get(h5i.get_file_id(member).id)
    return member if file is None else h5o.open(file.validating_file.id, h5i.get_name(member))


@atexit.register
def _close_streamed_files() -> None:
    """Close the files at exit. libhdf5 would close them after interpreter shutdown, and crash on their streams."""
    for file in list(_streamed_files.values()):
        file.close()
