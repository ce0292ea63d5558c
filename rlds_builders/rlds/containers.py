"""The file formats that store records. A framed record is a record plus the container's header and checksums.

A shard consists of `FILE_HEADER`, the framed records, and the trailer. The shard index stores the framed sizes, which
determine each record's offset, so any record can be read as a byte range and verified independently.
"""

import importlib
from collections.abc import Iterator, Sequence
from typing import IO, Any, Protocol

TFRECORD = "tfrecord"
FILE_FORMATS = (TFRECORD, "array_record")  # TFDS's names, which are also the names of the modules that implement them.


class RecordContainer(Protocol):
    """The interface that the `tfrecord` and `array_record` modules implement."""

    FILE_HEADER: bytes
    FRAMING_BYTES: int  # The approximate overhead per record.

    def write_record(self, file: IO[bytes], buffers: Sequence[Any], size: int, offset: int) -> int:
        """Write the record that consists of `buffers`, `size` bytes in total, at `offset`. Return its framed size."""

    def encode_trailer(self, framed_sizes: Sequence[int], record_sizes: Sequence[int]) -> bytes:
        """Return the bytes that follow the last record."""

    def is_complete(self, file_size: int, records_end: int) -> bool:
        """Return whether a file of `file_size` bytes has a trailer after records that end at offset `records_end`."""

    def iter_framed_sizes(self, file: IO[bytes]) -> Iterator[int]:
        """Yield the framed size of each record in `file`, without reading the record data."""

    def extract_record(self, framed_record: memoryview, offset: int) -> memoryview:
        """Verify the checksums of `framed_record`, which was read from `offset`, and return the record."""


def load_container(file_format: str) -> RecordContainer:
    """Return the module for `file_format`. It is imported on first use, because ArrayRecord's checksum needs Numba."""
    assert file_format in FILE_FORMATS
    return importlib.import_module(f"{__package__}.{file_format}")
