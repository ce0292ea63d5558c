"""A randomly truncated or corrupted shard or index results in correct data, or in an error that names the file."""

import io
import shutil

import pytest

import rlds_builders as rb
from rlds_builders.episodes.schema import Field
from rlds_builders.rlds import tfrecord
from rlds_builders.testing import assert_same_batches
from tests.support import datasets
from tests.support.corruption import (
    assert_bounded_memory,
    flip_random_bit,
    iter_corrupted_files,
    replace_random_byte,
    truncate_at_random_offset,
)
from tests.support.dataset_scan import scan_dataset
from tests.support.datasets import FLAT_FIELDS, read_all_episodes

FIELDS = FLAT_FIELDS | {
    "infos/count": Field("int64", (2,)),
    "infos/exact": Field("float64"),
    "infos/text": Field("text"),
    "infos/contacts": Field("float32", (None, 3)),
    "infos/pixels": Field("uint8", (4, 4, 3), image=True),
}


def corrupt_16_bytes(file_bytes, rng):
    start_offset = rng.integers(len(file_bytes) - 16)
    file_bytes[start_offset : start_offset + 16] = rng.choice([b"\xff" * 16, rng.bytes(16)]).ljust(16, b"\0")
    return file_bytes


@pytest.fixture(scope="module")
def original_path(tmp_path_factory):
    source = datasets.make_random_source(FIELDS, datasets.ALL_ENDINGS * 4)
    return rb.convert(source, tmp_path_factory.mktemp("corruption") / "data").path


@pytest.fixture
def dataset_copy(original_path, tmp_path):
    read_all_episodes(rb.open(original_path).source)  # Trigger lazy imports before memory is measured.
    with assert_bounded_memory():
        yield shutil.copytree(original_path, tmp_path / "data" / original_path.name)


@pytest.mark.slow
@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize("corruption_function", [flip_random_bit, truncate_at_random_offset, corrupt_16_bytes])
def test_read_reports_corrupt_shard_by_name(dataset_copy, corruption_function, has_index):
    for index_path in [] if has_index else list(dataset_copy.rglob("*.npy")):
        index_path.unlink()
    for file in iter_corrupted_files(dataset_copy.glob("*.tfrecord-*"), 20, corruption_function):
        with pytest.raises(rb.DataError) as exception_info:
            read_all_episodes(rb.open(dataset_copy).source)
        assert str(file) in str(exception_info.value)


@pytest.mark.slow
@pytest.mark.parametrize("corruption_function", [flip_random_bit, truncate_at_random_offset, corrupt_16_bytes])
def test_read_ignores_corrupt_index(dataset_copy, corruption_function):
    source = scan_dataset(rb.open(dataset_copy).source)
    expected_batch, expected_headers = read_all_episodes(source), source.index.headers
    for _ in iter_corrupted_files(dataset_copy.rglob("*.npy"), 20, corruption_function):
        source = scan_dataset(rb.open(dataset_copy).source)
        assert source.index.headers.tolist() == expected_headers.tolist()
        assert_same_batches(read_all_episodes(source), expected_batch)


@pytest.mark.slow
def test_read_raises_only_data_error_for_invalid_record_with_valid_checksum(dataset_copy):
    """A faulty writer could produce such records. Other corrupt records fail their checksums before decoding."""

    def corrupt_and_update_checksum(file_bytes, rng):
        size = tfrecord.parse_record_size(bytes(file_bytes[: tfrecord.HEADER_BYTES]))
        record, framed_record = file_bytes[tfrecord.HEADER_BYTES :][:size], io.BytesIO()
        replace_random_byte(record, rng)
        tfrecord.write_record(framed_record, [bytes(record)], size)
        return framed_record.getvalue() + file_bytes[size + tfrecord.FRAMING_BYTES :]

    error_count = 0
    for _ in iter_corrupted_files(sorted(dataset_copy.glob("*.tfrecord-*"))[:1], 150, corrupt_and_update_checksum):
        try:
            read_all_episodes(rb.open(dataset_copy)[:1].source)
        except rb.DataError:
            error_count += 1
    assert error_count > 30
