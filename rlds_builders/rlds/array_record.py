"""The ArrayRecord container, as TFDS uses it: a Riegeli file with one record per Riegeli chunk.

A footer lists the chunks, and the last block of the file, the postscript, has the footer's offset. The `array_record`
package is not used, because it opens files by name and so cannot access object storage.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import IO, Any

import numpy as np

from rlds_builders.episodes.schema import Array
from rlds_builders.errors import DataError
from rlds_builders.rlds.encoder import encode_field_prefix
from rlds_builders.storage import varints
from rlds_builders.storage.riegeli import framing, simple_chunks
from rlds_builders.storage.riegeli.compression import ByteReader
from rlds_builders.storage.riegeli.framing import ChunkHeader
from rlds_builders.storage.riegeli.highway_hash import compute_checksum

FILE_HEADER = framing.FILE_SIGNATURE
FRAMING_BYTES = framing.HEADER_BYTES + 4

_BLOCK_BYTES, _BLOCK_HEADER_BYTES = 1 << 16, 24
_PADDING_CHUNK_TYPE = ord("p")
_POSTSCRIPT_MAGIC = 0x71930E704FDAE05E
_WRITER_OPTIONS = b"group_size:1,transpose:false,pad_to_block_boundary:false,uncompressed,max_parallelism:1"
_MISSING_POSTSCRIPT_MESSAGE = (
    "the file has no valid ArrayRecord postscript: it is truncated or corrupt. Copy or download it again."
)


def write_record(file: IO[bytes], buffers: Sequence[Any], size: int, offset: int) -> int:
    file.write(framed_record := _encode_chunk(offset, buffers, [size]))
    return len(framed_record)


def encode_trailer(framed_sizes: Sequence[int], record_sizes: Sequence[int]) -> bytes:
    """Return the footer and the postscript for records with `framed_sizes` in the file and `record_sizes` decoded."""
    *offsets, footer_offset = accumulate(framed_sizes, initial=len(FILE_HEADER))
    # The leading 1 is the footer version.
    footer_metadata = (
        _encode_integer_message(1, len(offsets), len(offsets))
        + encode_field_prefix(4, len(_WRITER_OPTIONS))
        + _WRITER_OPTIONS
    )
    entries = [_encode_integer_message(offset, size, 1) for offset, size in zip(offsets, record_sizes, strict=True)]
    footer = _encode_padded_chunk(
        footer_offset, [encode_field_prefix(1, len(footer_metadata)) + footer_metadata, *entries]
    )
    return footer + _encode_padded_chunk(
        footer_offset + len(footer), [_encode_integer_message(footer_offset, _POSTSCRIPT_MAGIC)] * 3
    )


def is_complete(file_size: int, records_end: int) -> bool:
    return file_size % _BLOCK_BYTES == 0 and file_size - _BLOCK_BYTES > records_end


def iter_framed_sizes(file: IO[bytes]) -> Iterator[int]:
    if not is_complete(file_size := file.seek(0, 2), 0):
        raise DataError(_MISSING_POSTSCRIPT_MESSAGE)
    postscript = _decode_integer_messages(_read_chunk(file, file_size - _BLOCK_BYTES, file_size)[0])
    if len(postscript) < 2 or postscript[1] != _POSTSCRIPT_MAGIC or not 0 < postscript[0] < file_size - _BLOCK_BYTES:
        raise DataError(_MISSING_POSTSCRIPT_MESSAGE)
    footer, record_bounds = _read_chunk(file, footer_offset := int(postscript[0]), file_size - _BLOCK_BYTES)
    entries = _decode_integer_messages(footer[record_bounds[1] :])
    chunk_offsets = np.append(entries[::3], footer_offset)
    if (entries[2::3] != 1).any():
        record_count = entries[2::3][entries[2::3] != 1][0]
        raise DataError(
            f"expected one record per chunk, as TFDS writes (group_size:1), found a chunk of {record_count} "
            "records. Write the file again with the ArrayRecord option group_size:1."
        )
    if chunk_offsets[0] != len(FILE_HEADER) or (np.diff(chunk_offsets) <= 0).any():
        raise DataError(
            f"expected chunk offsets in the footer that increase from byte {len(FILE_HEADER)}, found "
            f"{chunk_offsets[:5].tolist()} (first 5 of {len(chunk_offsets)}): the file is corrupt. Copy or "
            "download it again."
        )
    return iter(np.diff(chunk_offsets).tolist())


def extract_record(framed_record: memoryview, offset: int) -> memoryview:
    return _decode_chunk(framed_record, offset)[0].data


def _encode_chunk(offset: int, buffers: Sequence[Any], record_sizes: Sequence[int]) -> bytes:
    """Return an uncompressed chunk at `offset`, whose records have `record_sizes` and consist of `buffers`."""
    encoded_sizes = b"".join(map(varints.encode_scalar, record_sizes))
    chunk_content = b"".join([b"\0", varints.encode_scalar(len(encoded_sizes)), encoded_sizes, *buffers])
    return ChunkHeader(
        offset,
        framing.SIMPLE_CHUNK,
        len(record_sizes),
        len(chunk_content),
        sum(record_sizes),
        compute_checksum(chunk_content),
    ).build_stored_chunk(chunk_content)


def _encode_padded_chunk(offset: int, records: list[bytes]) -> bytes:
    """Return a chunk of `records` at `offset`, followed by a padding chunk up to the next block boundary."""
    chunk = _encode_chunk(offset, records, list(map(len, records)))
    end_offset = offset + len(chunk)
    if not (padding_bytes := -end_offset % _BLOCK_BYTES):
        return chunk
    # If `padding_bytes` cannot contain a chunk header, the padding chunk also fills the next block.
    if padding_bytes < framing.HEADER_BYTES:
        padding_bytes += _BLOCK_BYTES - _BLOCK_HEADER_BYTES
    padding_content = bytes(padding_bytes - framing.HEADER_BYTES)
    return chunk + ChunkHeader(
        end_offset, _PADDING_CHUNK_TYPE, 0, len(padding_content), 0, compute_checksum(padding_content)
    ).build_stored_chunk(padding_content)


def _encode_integer_message(*values: int) -> bytes:
    """Return a protobuf message whose fields 1, 2, ... are `values`."""
    return b"".join(
        bytes([field_number << 3]) + varints.encode_scalar(value) for field_number, value in enumerate(values, 1)
    )


def _decode_integer_messages(messages: Array) -> Array:
    """Return the integer values in `messages`, which are concatenated results of `_encode_integer_message`."""
    return varints.decode_array(messages)[0][1::2].astype(np.int64)


def _read_chunk(file: IO[bytes], start: int, stop: int) -> tuple[Array, Array]:
    file.seek(start)
    return _decode_chunk(file.read(stop - start), start)


def _decode_chunk(buffer: Any, offset: int) -> tuple[Array, Array]:
    """Return the record data and the record boundaries of the chunk at the start of `buffer`, read from `offset`."""
    header = ChunkHeader.from_bytes(
        offset, bytes(buffer[: framing.advance_offset(offset, framing.HEADER_BYTES) - offset])
    )
    chunk_content = np.frombuffer(header.extract_data(buffer[: header.end - offset]), np.uint8)
    try:
        if header.chunk_type == framing.SIMPLE_CHUNK and header.record_count:
            return simple_chunks.decode_chunk(ByteReader(chunk_content), header.record_count, header.decoded_bytes)
    except IndexError:
        pass
    raise DataError(
        f"expected a valid simple chunk with records at byte {offset:,}, found chunk type "
        f"{header.chunk_type:#x} with {header.record_count} records. Copy or download the file again, or write "
        "it with the ArrayRecord option transpose:false."
    )
