"""Tests of the Riegeli reader and writer."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlds_builders.converters.envlogger.protobuf_spans import ByteSpans
from rlds_builders.converters.envlogger.record_buffer import read_chunk_records
from rlds_builders.errors import DataError
from rlds_builders.storage.riegeli import framing, transposed_chunks
from rlds_builders.storage.riegeli.compression import CODECS, ByteReader
from rlds_builders.storage.riegeli.reader import RiegeliReader
from rlds_builders.storage.riegeli.writer import RiegeliWriter
from tests.converters.envlogger.log_helpers import COUNTER_LOGS, get_shard_file


def write_batches(path, batches, codec="none"):
    with RiegeliWriter(path, CODECS[codec]) as writer:
        return np.concatenate(
            [writer.write_records(spans.buffer, spans.sizes) for spans in map(ByteSpans.from_bytes, batches)]
        )


def assert_file_has_records(path, batches, record_offsets):
    reader, records = RiegeliReader(path), [record for batch in batches for record in batch]
    assert list(read_chunk_records(reader, range(len(reader.chunk_table)))) == records
    assert reader.find_record_indices(record_offsets).tolist() == list(range(len(records)))


def test_riegeli_framing_reproduces_reference_bytes():
    path = get_shard_file(COUNTER_LOGS / "long-frames" / "log")
    file_bytes, offset, chunk_count = path.read_bytes(), 0, 0
    while offset < len(file_bytes):
        chunk_header = framing.ChunkHeader.from_bytes(
            offset, file_bytes[offset : framing.advance_offset(offset, framing.HEADER_BYTES)]
        )
        assert (
            chunk_header.build_stored_chunk(bytes(chunk_header.extract_data(file_bytes[offset : chunk_header.end])))
            == file_bytes[offset : chunk_header.end]
        )
        offset, chunk_count = chunk_header.end, chunk_count + 1
    assert chunk_count == 7


@given(st.lists(st.lists(st.binary(max_size=40), min_size=1), min_size=1), st.sampled_from(list(CODECS)))
def test_riegeli_records_round_trip(tmp_path_factory, batches, codec):
    path = tmp_path_factory.mktemp("riegeli") / "file"
    assert_file_has_records(path, batches, write_batches(path, batches, codec))


def test_riegeli_writer_ends_chunk_at_any_offset_near_block_header(tmp_path):
    for record_size in range(65536 - 170, 65536 - 80):
        batches = [[b"x" * record_size], [b"next"]]
        assert_file_has_records(tmp_path / "file", batches, write_batches(tmp_path / "file", batches))


@pytest.mark.parametrize("record_count", [1000, 65536 - 64, 65536 - 60, 200_000])
def test_riegeli_padding_assigns_distinct_positions_to_empty_records(tmp_path, record_count):
    batches = [[b""] * record_count, [b"next"]]
    assert_file_has_records(tmp_path / "file", batches, write_batches(tmp_path / "file", batches, "zstd"))


def make_transposed_chunk(header, buffers=b""):
    return ByteReader(np.frombuffer(bytes([0, len(header), *header]) + buffers, np.uint8))


def test_riegeli_transposed_chunk_decodes_non_protobuf_record():
    size_table, state_table = [1, 2, 4, 3, 1], [1, 1, 0, 0, 0]
    record_bytes, bounds = transposed_chunks.decode_chunk(
        make_transposed_chunk(size_table + state_table, b"abc\x03"), record_count=1, decoded_size=3
    )
    assert (record_bytes.tobytes(), bounds.tolist()) == (b"abc", [0, 3])


def test_riegeli_transposed_decoder_rejects_state_cycle():
    with pytest.raises(DataError, match="does not produce the record count and size"):
        transposed_chunks.decode_chunk(make_transposed_chunk([0, 0, 1, 0, 1, 0]), record_count=1, decoded_size=1)


def test_riegeli_codec_checks_declared_size_before_allocating():
    with pytest.raises(DataError, match="found a declared size"):
        CODECS["zstd"].decompress(np.frombuffer(b"\xff" * 7 + b"\x01", np.uint8), max_bytes=100)
