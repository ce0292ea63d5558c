"""ArrayRecord shards, against the `array_record` package, stock TFDS and Grain."""

import io
import json
import os
import shutil

import numpy as np
import pytest
from array_record.python.array_record_module import ArrayRecordWriter
from hypothesis import example, given
from hypothesis import strategies as st

import rlds_builders as rb
from rlds_builders.rlds import array_record
from rlds_builders.rlds.shards import Shard
from rlds_builders.testing import assert_same_batches
from tests.support import datasets
from tests.support.cli_runner import run_python
from tests.support.corruption import flip_random_bit, iter_corrupted_files, truncate_at_random_offset
from tests.support.datasets import make_random_source, read_all_episodes


def write_with_library(path, records, options):
    writer = ArrayRecordWriter(str(path), options)
    for record in records:
        writer.write(record)
    writer.close()
    return path


def read_shard_records(path, record_count):
    shard = Shard(path, record_count, path.with_suffix(".npy"), file_format="array_record").load_sizes()
    return list(map(bytes, shard.read_records(np.arange(record_count))))


# At a record size of about 65,270 bytes, the footer ends too close to a block boundary for a padding chunk. At about
# 65,425 bytes, the record itself ends that close.
@given(st.lists(st.integers(0, 300) | st.integers(65_200, 65_500) | st.just(200_000), min_size=1, max_size=4))
@example([65_270])
@example([65_427, 5])
def test_array_record_matches_library_output_and_reads_compressed_files(tmp_path_factory, sizes):
    path = tmp_path_factory.mktemp("shard") / "file"
    records = [np.random.default_rng(size).bytes(size) for size in sizes]
    file = io.BytesIO()
    file.write(array_record.FILE_HEADER)
    framed_sizes = [array_record.write_record(file, [record], len(record), file.tell()) for record in records]
    file.write(array_record.encode_trailer(framed_sizes, sizes))
    assert file.getvalue() == write_with_library(path, records, "group_size:1,uncompressed").read_bytes()
    assert read_shard_records(path, len(records)) == records
    assert read_shard_records(write_with_library(path, records, "group_size:1"), len(records)) == records


def test_array_record_rejects_grouped_records(tmp_path):
    with pytest.raises(rb.DataError, match="one record per chunk"):
        read_shard_records(write_with_library(tmp_path / "file", [b"a", b"b"], "group_size:2"), 2)


GRAIN_LOAD_SCRIPT = """
import json, sys
sys.modules["rlds_builders"] = None
import grain
import tensorflow_datasets as tfds

def read_rewards(episodes):
    return [[float(step["reward"]) for step in episode["steps"]] for episode in episodes]

source = eval(sys.argv[1].partition("; ")[2])["train"]
print(json.dumps([read_rewards(source), read_rewards(grain.MapDataset.source(source))]))
assert "tensorflow" not in sys.modules
"""


def test_array_record_usage_line_and_grain_work_without_package_or_tensorflow(tmp_path):
    conversion = rb.convert(datasets.make_counter_source(), tmp_path / "counter", file_format="array_record")
    output = run_python(GRAIN_LOAD_SCRIPT, conversion.usage[0], cwd=tmp_path, env=os.environ)
    expected_rewards = [
        [1000 * episode_index + step_index + 200 + 2**-40 for step_index in range(action_count)] + [0]
        for episode_index, action_count in enumerate([3, 1, 5])
    ]
    assert json.loads(output.splitlines()[-1]) == [expected_rewards, expected_rewards]


def test_array_record_round_trip_preserves_tfrecord_bytes(tmp_path):
    original_path = rb.convert(make_random_source(), tmp_path / "first/data").path
    array_record_path = rb.convert(original_path, tmp_path / "between/data", file_format="array_record").path
    round_trip_path = rb.convert(array_record_path, tmp_path / "back/data").path
    assert len(list(array_record_path.glob("*.array_record-*"))) == 8
    assert all(
        shard.read_bytes() == (round_trip_path / shard.name).read_bytes()
        for shard in original_path.glob("*.tfrecord-*")
    )


def test_array_record_is_written_and_read_at_url(tmp_path):
    source = make_random_source()
    conversion = rb.convert(source, f"memory://{tmp_path.name}/data", file_format="array_record", workers=1)
    assert rb.verify(source, conversion.path, workers=1)


def test_episode_writer_appends_to_array_record(tmp_path):
    def record_episode(path, reward):
        with rb.EpisodeWriter(path) as writer:
            writer.add_episode({"observation": np.zeros(3), "reward": np.full(2, reward)}, truncated=True)

    record_episode(tmp_path / "first", 1.0)
    path = rb.convert(tmp_path / "first", tmp_path / "data", file_format="array_record").path
    record_episode(path, 0.1)
    assert [episode.steps["reward"][0] for episode in rb.open(path)] == [1, 0.1]
    assert not list(path.glob("*.tfrecord*"))


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize("corrupt_bytes", [flip_random_bit, truncate_at_random_offset])
def test_array_record_corruption_is_reported_or_harmless(tmp_path, corrupt_bytes, has_index):
    source = make_random_source(
        {"observation": rb.Field("float32", (9000,))}, datasets.ALL_ENDINGS[:2], action_counts=[3, 3]
    )
    path = rb.convert(source, tmp_path / "data", file_format="array_record").path
    if not has_index:
        shutil.rmtree(path / "index")
    error_count = 0
    for file in iter_corrupted_files(path.glob("*.array_record-*"), 10, corrupt_bytes):
        try:
            # If the read succeeds, the corruption was in a padding chunk, so the episodes must be unchanged.
            assert_same_batches(read_all_episodes(rb.open(path).source), source.batch)
        except rb.DataError as error:
            assert str(file) in str(error)
            error_count += 1
    assert error_count >= (10 if corrupt_bytes is truncate_at_random_offset else 1)


def test_convert_rejects_unknown_file_format(tmp_path):
    with pytest.raises(rb.UsageError, match="tfrecord or array_record, not 'parquet'"):
        rb.convert(make_random_source(), tmp_path / "data", file_format="parquet")
