"""Tests of shard selection, corrupt shards and seeking in gzip files."""

import gzip
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlds_builders as rb
from rlds_builders.converters.rl_unplugged.seekable_shard import SeekableShardFile
from tests.support import rl_unplugged as rlu
from tests.support.cli_runner import run_cli
from tests.support.datasets import read_all_episodes


@pytest.fixture
def shards(tmp_path):
    return [
        rlu.write_shard(tmp_path / "in" / f"train-0000{index}-of-00003", [rlu.make_control_record(index, 200)])
        for index in range(3)
    ]


def read_episode_ids(path, **options):
    return read_all_episodes(rb.open(path, **options).source).episode["episode_id"].tolist()


CORRUPTIONS = {
    "truncated": lambda content: content[: len(content) // 2],
    "is truncated": lambda content: content[:-3],
    "corrupt": lambda content: content[:-6] + bytes([content[-6] ^ 1]) + content[-5:],
    "fails its checksum": lambda content: (records := gzip.decompress(content))[:-1] + bytes([records[-1] ^ 1]),
    "Git LFS pointer": lambda _: b"version https://git-lfs.github.com/spec/v1\n",
    "web page": lambda _: b"<html>Not found</html>",
    "empty": lambda _: b"",
}


@pytest.mark.parametrize("cause", [*CORRUPTIONS, "missing"])
def test_rl_unplugged_source_names_or_skips_corrupt_shard(tmp_path, shards, cause):
    if cause == "missing":
        shards[1].unlink()
    else:
        shards[1].write_bytes(CORRUPTIONS[cause](shards[1].read_bytes()))
    cli_result = run_cli("convert", tmp_path / "in", tmp_path / "out")
    assert cli_result.exit_code == 1
    assert cause in cli_result.stderr.partition(str(shards[1]))[2]
    assert not (tmp_path / "out").exists()
    assert "3 found, 2 written, 1 skipped" in run_cli("convert", tmp_path / "in", tmp_path / "out", "--skip-bad").stdout


@pytest.mark.parametrize(
    ("record_overrides", "message"),
    [
        ({"observation/position": np.zeros(7)}, "record 1: key observation/position: expected 8 values .* found 7"),
        ({"action": [1, 2, 3, 4]}, "key action: expected a list of floats, found integers"),
        ({"extra": [1.0]}, "only some have the key extra"),
        ({"discount": np.zeros(0)}, "record 1: key discount: expected one value per step"),
        ({"step_type": [0.0, 2, 0, 2]}, "record 1: key step_type: expected one episode"),
    ],
)
def test_rl_unplugged_source_names_invalid_record(tmp_path, record_overrides, message):
    shard = rlu.write_shard(
        tmp_path / "train", [rlu.make_control_record(0), rlu.make_control_record(1) | record_overrides]
    )
    with pytest.raises(rb.DataError, match=f"train: .*{message}"):
        rb.convert(shard, tmp_path / "out")


def test_rl_unplugged_skip_bad_reserves_number_of_missing_shard(tmp_path, shards):
    shards[1].unlink()
    episodes = rb.open(tmp_path / "in", skip_bad=True).source.info.episodes
    assert (episodes.numbers.tolist(), episodes.skipped_numbers) == ([0, 2], (1,))


def test_rl_unplugged_source_rejects_unknown_incomplete_or_no_records(tmp_path):
    with pytest.raises(rb.DataError, match="expected RL Unplugged records, found the keys image, label"):
        rb.open(rlu.write_shard(tmp_path / "a", [{"image": [b"x"], "label": 1}]))
    with pytest.raises(rb.DataError, match="the key actions is missing"):
        rb.open(
            rlu.write_shard(
                tmp_path / "b", [{key: value for key, value in rlu.make_atari_record(0).items() if key != "actions"}]
            )
        )
    with pytest.raises(rb.DataError, match="the shards contain no records"):
        rb.open(rlu.write_shard(tmp_path / "c", []), format="rl-unplugged")


def test_rl_unplugged_shards_option_selects_shards(tmp_path, shards):
    shards[1].unlink()
    assert read_episode_ids(tmp_path, shards="0, 2") == read_episode_ids(tmp_path, shards=[2, 0]) == ["0", "2"]
    assert (
        read_episode_ids(shards[2])
        == read_episode_ids(tmp_path, shards=2)
        == read_episode_ids(shards[2].parent, files=shards[2].name)
        == ["2"]
    )
    for invalid_selection in ("1-3", "2-1", "", "first"):
        with pytest.raises(rb.UsageError, match="from 0 to 2"):
            rb.open(tmp_path, shards=invalid_selection)


def test_rl_unplugged_source_skips_empty_shards_and_unrelated_files(tmp_path, shards):
    rlu.write_shard(shards[0], [])
    for name in ("README", "._train-00000-of-00003", "train-00000-of-00003_.gstmp"):
        (tmp_path / "in" / name).write_text("x")
    assert read_episode_ids(tmp_path / "in") == ["1", "2"]


def test_rl_unplugged_source_rejects_mixed_datasets(tmp_path, shards):
    rlu.write_shard(shards[2], [rlu.make_control_record(2) | {"observation/touch": np.zeros(8)}])
    with pytest.raises(rb.DataError, match=r"00002-of-00003: key observation/touch: expected float32 \(1,\) as in"):
        rb.open(tmp_path / "in")
    rlu.write_shard(tmp_path / "other" / "train-00000-of-00001", [rlu.make_control_record(0)])
    with pytest.raises(rb.UsageError, match=r"contains several datasets\. Pass the path of one: in, other"):
        rb.open(tmp_path)


def test_rl_unplugged_detection_accepts_uncompressed_shards_with_rlds_like_names(tmp_path):
    shard = rlu.write_shard(
        tmp_path / "episodes.tfrecord-00000-of-00001", [rlu.make_rwrl_record(0), rlu.make_rwrl_record(1)], ""
    )
    original_ids = read_episode_ids(tmp_path)
    assert len(original_ids) == 2
    assert read_episode_ids(shard.rename(tmp_path / "renamed")) == original_ids


def test_rl_unplugged_output_is_independent_of_worker_count(tmp_path, shards):
    outputs = [
        rb.convert(tmp_path / "in", tmp_path / str(worker_count) / "data", workers=worker_count).path
        for worker_count in (1, 2)
    ]
    serial_files, parallel_files = (
        [file.read_bytes() for file in sorted(output.glob("*.tfrecord-*"))] for output in outputs
    )
    assert len(serial_files) == 3
    assert serial_files == parallel_files


@pytest.fixture(scope="module")
def multi_member_gzip(tmp_path_factory):
    """The path of a gzip file with several members, and its uncompressed content."""
    content = np.random.default_rng(0).integers(64, size=1_500_000, dtype=np.uint8).tobytes()
    path = tmp_path_factory.mktemp("gzip") / "file"
    path.write_bytes(
        b"".join(gzip.compress(segment, 1) for segment in (content[:9], b"", content[9:-99], content[-99:]))
    )
    return path, content


@given(st.lists(st.lists(st.tuples(st.integers(0, 1_600_000), st.integers(0, 400_000)), max_size=4), max_size=3))
def test_shard_file_reads_gzip_from_any_offset(multi_member_gzip, read_sequences):
    path, content = multi_member_gzip
    file = SeekableShardFile(path, checkpoint_spacing=200_000)
    for reads in read_sequences:
        with file.open() as stream:
            for offset, size in reads:
                stream.seek(offset)
                assert stream.read(size) == content[offset : offset + size]


def test_shard_file_seeks_backward_from_checkpoints(multi_member_gzip):
    class CountingStream(io.BytesIO):
        byte_count = 0

        def open(self, *_, **__):
            return CountingStream(self.getvalue())

        def read(self, size):
            chunk_bytes = super().read(size)
            CountingStream.byte_count += len(chunk_bytes)
            return chunk_bytes

    compressed_bytes, content = multi_member_gzip[0].read_bytes(), multi_member_gzip[1]
    file = SeekableShardFile(CountingStream(compressed_bytes), checkpoint_spacing=1)
    for offset in range(len(content) - 10, 0, -150_000):
        with file.open() as stream:
            stream.seek(offset)
            assert stream.read(10) == content[offset : offset + 10]
    assert CountingStream.byte_count < 2.5 * len(compressed_bytes)


def test_rl_unplugged_source_rejects_directory_of_tfds_datasets(samples):
    with pytest.raises(rb.UsageError, match=r"Pass the path of one, such as .*bridge_dataset"):
        rb.open(samples / "rlds/octo-bridge")
