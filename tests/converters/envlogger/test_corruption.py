"""Tests that a crashed log keeps every complete step, and that corruption yields correct data or names the file."""

import shutil

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.converters.envlogger import data_messages
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.storage.riegeli import framing
from rlds_builders.storage.riegeli.compression import CODECS
from rlds_builders.storage.riegeli.highway_hash import compute_checksum
from rlds_builders.storage.riegeli.reader import RiegeliReader
from rlds_builders.storage.riegeli.writer import RiegeliWriter
from rlds_builders.testing import assert_same_batches
from tests.converters.envlogger.log_helpers import (
    COUNTER_LOGS,
    copy_counter_log,
    get_shard_file,
    import_envlogger,
    make_episode,
    write_with_envlogger,
)
from tests.support.cli_runner import run_cli, run_python
from tests.support.corruption import (
    assert_bounded_memory,
    flip_random_bit,
    iter_corrupted_files,
    replace_random_byte,
    truncate_at_random_offset,
)

LOG_NAMES = [
    "flat",
    "flat-hard-exit",
    "nested-sharded",
    "nested-uncompressed",
    "nested-zstd",
    "nested-transpose-snappy",
]


def read_log(log, **options):
    source = rb.open(log, format="envlogger", **options).source
    return EpisodeBatch.join(source.read()) if len(source) else None


@pytest.fixture
def memory_limit():
    read_log(COUNTER_LOGS / "nested" / "log")  # Triggers the imports before memory is measured.
    with assert_bounded_memory():
        yield


@pytest.mark.slow
@pytest.mark.parametrize("name", [*LOG_NAMES, "long-frames"])
def test_envlogger_source_names_file_with_flipped_bit(tmp_path, name, memory_limit):
    log = copy_counter_log(name, tmp_path / "log")
    for file in iter_corrupted_files(log.rglob("*.riegeli"), 40, flip_random_bit):
        with pytest.raises(rb.DataError, match="corrupt") as exception_info:
            read_log(log, scan=False)
        assert str(file) in str(exception_info.value)


def test_envlogger_source_rejects_flipped_bit_in_block_header(tmp_path):
    file = get_shard_file(copy_counter_log("long-frames", tmp_path / "log"))
    file_bytes = bytearray(file.read_bytes())
    file_bytes[65536 + 10] ^= 1
    file.write_bytes(file_bytes)
    with pytest.raises(rb.DataError, match="fails its checksum"):
        read_log(tmp_path / "log")


@pytest.mark.slow
@pytest.mark.parametrize("name", LOG_NAMES)
def test_envlogger_source_reads_all_steps_or_names_truncated_file(tmp_path, name, memory_limit):
    log = copy_counter_log(name, tmp_path / "log")
    expected_batch = read_log(log)
    for file in iter_corrupted_files(log.rglob("*.riegeli"), 25, truncate_at_random_offset):
        try:
            actual_batch = read_log(log, scan=False)
        except rb.DataError as error:
            assert str(file) in str(error)
            assert "truncated" in str(error) or "is empty" in str(error)
            continue
        if name == "flat-hard-exit":  # If the index is truncated too, the metadata cannot be assigned to episodes.
            actual_batch.episode = expected_batch.episode
        assert_same_batches(actual_batch, expected_batch)


def simulate_crash(log, step_count, index_chunk_count, make_tail=b""):
    """Truncate `log`, which was flushed after every step, to its state after `step_count` steps."""
    for name, chunk_count in [
        ("steps", step_count),
        ("step_offsets", step_count),
        ("episode_index", index_chunk_count),
    ]:
        file = get_shard_file(log, name)
        file_bytes, chunk_offsets = file.read_bytes(), RiegeliReader(file).chunk_table[:, 0]
        end_offset = chunk_offsets[chunk_count] if chunk_count < len(chunk_offsets) else len(file_bytes)
        file.write_bytes(file_bytes[:end_offset] + (make_tail(file_bytes[end_offset:]) if name == "steps" else b""))


@pytest.mark.parametrize(
    "make_tail",
    [lambda tail: b"", lambda tail: tail[:25], lambda tail: tail[:90], lambda _: bytes(99)],
)
@pytest.mark.parametrize(
    ("step_count", "index_chunk_count", "lengths", "invalid_flags"),
    [
        (1, 0, [1], [True]),
        (4, 0, [4], [False]),
        (5, 0, [4, 1], [False, True]),
        (9, 0, [4, 2, 3], [False, False, True]),
        (11, 2, [4, 2, 5], [False, False, True]),
    ],
)
def test_envlogger_source_recovers_complete_steps_after_crash(
    tmp_path, step_count, index_chunk_count, lengths, invalid_flags, make_tail
):
    log = copy_counter_log("flat-hard-exit", tmp_path / "log")
    complete_batch = read_log(log)
    simulate_crash(log, step_count, index_chunk_count, make_tail)
    recovered_batch = read_log(log, scan=False)
    assert (recovered_batch.lengths.tolist(), recovered_batch.episode["invalid"].tolist()) == (lengths, invalid_flags)
    assert recovered_batch.steps["observation"].tolist() == complete_batch.steps["observation"][:step_count].tolist()
    assert not recovered_batch.episode["ending/terminated"][invalid_flags].any()
    assert not recovered_batch.episode["ending/truncated"][invalid_flags].any()


def test_envlogger_source_recovers_log_of_killed_writer(tmp_path):
    import_envlogger()
    code = """
import os, sys, numpy as np
from envlogger import StepData
from envlogger.backends.riegeli_backend_writer import RiegeliBackendWriter
writer = RiegeliBackendWriter(sys.argv[1], flush_scheduler=lambda step: step.timestep[3][0] == 249)
noise = np.random.default_rng(0)
for t in range(700):
    timestep = (0 if t % 100 == 0 else 2 if t % 100 == 99 else 1, 0.0, 1.0, (t, noise.bytes(10_000)))
    writer.record_step(StepData(timestep, 0), is_new_episode=t % 100 == 0)
os._exit(0)
"""
    run_python(code, tmp_path)
    recovered_batch = read_log(tmp_path)
    step_count = recovered_batch.lengths.sum()
    assert 500 < step_count < 700  # Full chunks are written to disk without a flush.
    assert recovered_batch.steps["observation/0"].tolist() == list(range(step_count))
    assert recovered_batch.lengths.tolist() == [100] * (step_count // 100) + [step_count % 100]
    assert recovered_batch.episode["invalid"].tolist() == [False] * (step_count // 100) + [True]


def test_envlogger_conversion_rejects_log_without_steps(tmp_path):
    log = copy_counter_log("flat", tmp_path / "log")
    shutil.rmtree(get_shard_file(log).parent)
    with pytest.raises(rb.DataError, match="found 0 episodes to write"):
        rb.convert(log, tmp_path / "rlds")


def test_envlogger_source_skips_unflushed_shard(tmp_path):
    log = copy_counter_log("flat", tmp_path / "log")
    (log / "30000101T000000000000").mkdir()
    (log / "30000101T000000000000" / "steps.riegeli").touch()
    dataset = rb.open(log)
    assert len(dataset) == 3
    assert "never flushed" in dataset.notes[0]


@pytest.mark.parametrize("name", ["metadata", "steps", "episode_index"])
@pytest.mark.parametrize(
    ("content", "cause"), [(None, "missing"), (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer")]
)
def test_envlogger_source_names_missing_or_placeholder_file(tmp_path, name, content, cause):
    (file,) = copy_counter_log("flat", tmp_path / "log").rglob(f"{name}.riegeli")
    file.write_bytes(content) if content else file.unlink()
    cli_result = run_cli("convert", tmp_path / "log", tmp_path / "rlds")
    assert cli_result.exit_code == 1
    assert str(file) in cli_result.stderr
    assert cause in cli_result.stderr


def test_envlogger_skip_bad_keeps_episodes_around_corrupt_chunk(tmp_path):
    log = copy_counter_log("flat-hard-exit", tmp_path / "log")
    file_bytes = bytearray(get_shard_file(log).read_bytes())
    file_bytes[RiegeliReader(get_shard_file(log)).chunk_table[5, 0] + 50] ^= 1
    get_shard_file(log).write_bytes(file_bytes)
    conversion = rb.convert(log, tmp_path / "rlds", skip_bad=True)
    assert "3 found, 2 written, 1 skipped" in str(conversion)
    assert [episode.steps["observation"][0, 0] for episode in rb.open(conversion.path)] == [0, 2000]


def list_numbers_by_id(log, **options):
    episodes = rb.open(log, **options).source.info.episodes
    return dict(zip(episodes.ids.tolist(), episodes.numbers.tolist(), strict=True))


def corrupt_steps_chunk(log):
    file_bytes = bytearray(get_shard_file(log).read_bytes())
    file_bytes[RiegeliReader(get_shard_file(log)).chunk_table[5, 0] + 50] ^= 1
    get_shard_file(log).write_bytes(file_bytes)


def truncate_steps(log):
    get_shard_file(log).write_bytes(
        get_shard_file(log).read_bytes()[: RiegeliReader(get_shard_file(log)).chunk_table[2, 0]]
    )


@pytest.mark.parametrize(
    ("name", "corrupt_log"),
    [
        ("flat-hard-exit", corrupt_steps_chunk),
        ("flat", lambda log: get_shard_file(log).write_bytes(b"corrupt")),
        ("flat", lambda log: (log / "metadata.riegeli").unlink()),
    ],
)
def test_envlogger_skip_bad_preserves_episode_numbers(tmp_path, name, corrupt_log):
    logs = [copy_counter_log(name, tmp_path / actor) for actor in "abc"]
    expected_numbers = list_numbers_by_id(tmp_path)
    corrupt_log(logs[1])
    actual_numbers = list_numbers_by_id(tmp_path, skip_bad=True)
    assert actual_numbers.items() < expected_numbers.items()
    assert max(actual_numbers.values()) == 8


def test_envlogger_skip_bad_preserves_episode_numbers_after_truncated_shard(tmp_path):
    logs = [copy_counter_log("flat-hard-exit", tmp_path / actor) for actor in "ab"]
    truncate_steps(logs[0])
    indexed_count = len(RiegeliReader(get_shard_file(logs[0], "episode_index")))
    assert list(list_numbers_by_id(tmp_path, skip_bad=True).values()) == [0, *range(indexed_count, indexed_count + 3)]


def test_envlogger_skip_bad_reads_truncated_file_up_to_truncation(tmp_path):
    file = get_shard_file(copy_counter_log("long-frames", tmp_path / "log"))
    file.write_bytes(file.read_bytes()[:900_000])
    recovered_batch = read_log(tmp_path / "log", skip_bad=True)
    assert (recovered_batch.lengths[0], recovered_batch.episode["invalid"].tolist()) == (31, [False, True])


@pytest.mark.slow
@pytest.mark.parametrize("options", ["transpose,uncompressed", "uncompressed", "transpose", "zstd", "transpose,snappy"])
def test_envlogger_source_raises_only_data_error_for_invalid_data_with_valid_checksums(tmp_path, options, memory_limit):
    """Simulate a faulty writer: its checksums are valid, so the corrupt data reaches the decoders."""
    observations = [
        {"a": np.arange(step_index, step_index + 3) * 999, "b": [f"t{step_index}"], 1: (2**70, np.float32(step_index))}
        for step_index in range(5)
    ]
    log = write_with_envlogger(
        tmp_path / "log", [make_episode(observations)] * 2, [{"x": 1}] * 2, writer_options=options
    )

    def corrupt_with_valid_checksum(file_bytes, rng):
        chunk_offset = len(framing.FILE_SIGNATURE)
        chunk_header = framing.ChunkHeader.from_bytes(
            chunk_offset, bytes(file_bytes[chunk_offset : chunk_offset + framing.HEADER_BYTES])
        )
        content = file_bytes[chunk_offset + framing.HEADER_BYTES :][: chunk_header.stored_bytes]
        for _ in range(rng.integers(1, 4)):
            replace_random_byte(content, rng)
        return (
            file_bytes[:chunk_offset]
            + chunk_header._replace(checksum=compute_checksum(content)).build_stored_chunk(bytes(content))
            + file_bytes[chunk_header.end :]
        )

    rejected_count = 0
    for _ in iter_corrupted_files(log.rglob("*.riegeli"), 150, corrupt_with_valid_checksum):
        try:
            read_log(log)
        except rb.DataError:
            rejected_count += 1
    assert rejected_count > 50


def test_envlogger_source_rejects_deep_nesting(tmp_path):
    log, tree = copy_counter_log("flat", tmp_path / "log"), 1.0
    for _ in range(60):
        tree = {"a": tree}
    with RiegeliWriter(log / "metadata.riegeli", CODECS["none"]) as file:
        file.write_record(*data_messages.encode_tree(tree))
    with pytest.raises(rb.DataError, match="levels of nesting"):
        read_log(log)
