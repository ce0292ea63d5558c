"""The scan of a shard. A shard has no index, so even its record count requires reading all of it."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from rlds_builders.converters.rl_unplugged import record_kinds
from rlds_builders.converters.rl_unplugged.layout import RlUnpluggedLayout
from rlds_builders.converters.rl_unplugged.record_kinds import RecordKind
from rlds_builders.converters.rl_unplugged.seekable_shard import SeekableShardFile
from rlds_builders.episodes.headers import HEADER_DTYPE
from rlds_builders.episodes.schema import Array
from rlds_builders.errors import DataError, create_read_error, describe_placeholder_file
from rlds_builders.rlds import tfrecord
from rlds_builders.rlds.example_parser import ExampleParser

_BATCH_BYTES = 1 << 20


@dataclass(frozen=True)
class RlUnpluggedShardScan:
    layout: RlUnpluggedLayout | None  # None for a shard with no records.
    sizes: Array  # The size of each record in bytes, including its framing.
    headers: Array
    ids: list[str]  # Empty if the records have no IDs.
    digest: str  # A hash of the first record, which identifies the shard regardless of its file name.


def scan_shard(file: SeekableShardFile, kind: RecordKind | None) -> RlUnpluggedShardScan:
    """Read every record of `file`, and return the shard's layout and headers. If `kind` is None, detect the kind."""
    layout, digest, record_count = None, "", 0
    sizes, header_arrays, ids = [np.zeros(0, np.int64)], [np.zeros(0, HEADER_DTYPE)], []
    try:
        if cause := describe_placeholder_file(file.path):
            raise DataError(cause)
        with file.open() as stream:
            for records in _batch_records(tfrecord.read_records(stream)):
                examples, record_indices = ExampleParser(records), np.arange(record_count, record_count + len(records))
                if layout is None:
                    layout = RlUnpluggedLayout.from_records(records, kind or record_kinds.detect_record_kind(examples))
                    digest = hashlib.sha256(records[0]).hexdigest()[:12]
                sizes.append(np.fromiter(map(len, records), np.int64) + tfrecord.FRAMING_BYTES)
                header_arrays.append(layout.read_headers(examples, record_indices))
                ids += layout.read_ids(examples, record_indices) or []
                record_count += len(records)
    except DataError as error:
        raise create_read_error(file.path, str(error)) from None
    return RlUnpluggedShardScan(layout, np.concatenate(sizes), np.concatenate(header_arrays), ids, digest)


def _batch_records(records: Iterable[memoryview]) -> Iterator[list[memoryview]]:
    batch, byte_count = [], 0
    for record in records:
        batch.append(record)
        byte_count += len(record)
        if byte_count >= _BATCH_BYTES:
            yield batch
            batch, byte_count = [], 0
    if batch:
        yield batch
