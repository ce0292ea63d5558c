"""The TFRecord container. Each record is stored as its length, the length's checksum, the data and its checksum."""

import struct
from collections.abc import Iterator, Sequence
from functools import lru_cache, reduce
from typing import IO, Any

import google_crc32c
import numpy as np

from rlds_builders.errors import DataError

MAX_RECORD_BYTES = 2**31 - 1  # The size limit of a protobuf message.
HEADER_BYTES = 12
FRAMING_BYTES = HEADER_BYTES + 4
FILE_HEADER = b""

_MAX_JOINED_WRITE_BYTES = 64 << 10


def _encode_masked_crc(crc: int) -> bytes:
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


def compute_crc32c(buffer: Any, crc: int = 0) -> int:
    """Return `crc` extended with `buffer`. A memoryview is wrapped in an array, as google-crc32c < 1.9.1 requires."""
    return google_crc32c.extend(
        crc, buffer if isinstance(buffer, bytes | np.ndarray) else np.frombuffer(buffer, np.uint8)
    )


def _encode_checksum(buffer: Any) -> bytes:
    return _encode_masked_crc(compute_crc32c(buffer))


def write_record(file: IO[bytes], buffers: Sequence[Any], size: int, offset: int = 0) -> int:
    if size < _MAX_JOINED_WRITE_BYTES:
        record = b"".join(buffers)
        file.write(_encode_header(size) + record + _encode_checksum(record))
    else:
        file.writelines(
            [
                _encode_header(size),
                *buffers,
                _encode_masked_crc(reduce(lambda crc, buffer: compute_crc32c(buffer, crc), buffers, 0)),
            ]
        )
    return size + FRAMING_BYTES


def encode_trailer(framed_sizes: Sequence[int], record_sizes: Sequence[int]) -> bytes:
    return b""


def is_complete(file_size: int, records_end: int) -> bool:
    return file_size == records_end


@lru_cache(maxsize=1 << 12)
def _encode_header(size: int) -> bytes:
    length_bytes = struct.pack("<Q", size)
    return length_bytes + _encode_checksum(length_bytes)


def parse_record_size(header: Any) -> int:
    """Validate a record's `header`, and return the size of the data that follows it."""
    if len(header) < HEADER_BYTES:
        raise DataError(
            f"the file is truncated: a record header has {len(header)} of {HEADER_BYTES} bytes. Copy or download "
            "it again."
        )
    (size,) = struct.unpack_from("<Q", header)
    if _encode_header(size) != header[:HEADER_BYTES] or size > MAX_RECORD_BYTES:
        raise DataError(
            f"a record's length fails its checksum or exceeds {MAX_RECORD_BYTES:,} bytes (the header declares "
            f"{size:,} bytes): the file is corrupt or not a TFRecord file. Copy or download it again."
        )
    return size


def extract_record(framed_record: memoryview, offset: int = 0) -> memoryview:
    record = framed_record[HEADER_BYTES:-4]
    if framed_record[:HEADER_BYTES] == _encode_header(len(record)) and framed_record[-4:] == _encode_checksum(record):
        return record
    # The checksums do not match, so call the slower functions that raise a specific `DataError`.
    return _verify_payload(framed_record[HEADER_BYTES:], parse_record_size(framed_record[:HEADER_BYTES]))


def _verify_payload(payload: memoryview, size: int) -> memoryview:
    """Return the first `size` bytes of `payload`, after verifying the checksum that follows them."""
    if len(payload) < size + 4:
        raise DataError(
            f"the file is truncated: a record has {len(payload)} of {size + 4} bytes. Copy or download it again."
        )
    if _encode_checksum(payload[:size]) != payload[size : size + 4]:
        raise DataError(
            f"the record fails its checksum (expected masked CRC32C {payload[size : size + 4].hex()}, found "
            f"{_encode_checksum(payload[:size]).hex()}): the file is corrupt. Copy or download it again."
        )
    return payload[:size]


def read_records(file: IO[bytes]) -> Iterator[memoryview]:
    """Yield each record of `file`, starting at its current offset."""
    while header := file.read(HEADER_BYTES):
        size = parse_record_size(header)
        yield _verify_payload(memoryview(file.read(size + 4)), size)


def iter_framed_sizes(file: IO[bytes]) -> Iterator[int]:
    while header := file.read(HEADER_BYTES):
        size = parse_record_size(header)
        file.seek(size + 3, 1)
        if not file.read(1):
            raise DataError(
                f"the file is truncated: it ends inside a record of {size} bytes. Copy or download it again."
            )
        yield size + FRAMING_BYTES
