"""The writer loses no episode if it is too large for a record, the disk is full, or the dataset rejects it."""

import errno
import re
import signal
import tempfile
from contextlib import contextmanager

import gymnasium
import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.recording import serialization
from rlds_builders.rlds import appender, tfrecord
from rlds_builders.testing import assert_source_contract
from tests.support.stock_tfds import read_with_tfds

pytestmark = pytest.mark.usefixtures("no_min_shard_count")

FRAMES = np.random.default_rng(0).integers(0, 256, (41, 32, 32, 3), np.uint8)


def record_demo(writer, frames=FRAMES, **extra_fields):
    for t, frame in enumerate(frames[:-1]):
        writer.add_step(observation=frame, action=t + 1, reward=1.0, **extra_fields)
    writer.end_episode(frames[-1], terminated=True, metadata={"task": "pick"})


def read_episode_lengths(target):
    """Return the episode lengths of the dataset at `target`, as read by stock TFDS."""
    return [len(episode["steps"]["action"]) for episode in read_with_tfds(target)]


def parse_rescue_path(error):
    return re.search(r"in (\S+) instead", str(error.value))[1]


@contextmanager
def limit_file_size(max_bytes):
    """Make the kernel fail writes beyond `max_bytes` in any file, which simulates a full disk."""
    resource = pytest.importorskip("resource")
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)


@pytest.mark.parametrize("black_frame_count", [0, 33])
def test_writer_splits_oversized_episode_like_convert(black_frame_count, tmp_path, monkeypatch):
    frames = FRAMES.copy()
    frames[:black_frame_count] = 0  # Makes step sizes uneven, so that chunks sized by the average do not fit.
    with rb.EpisodeWriter(tmp_path / "whole") as unsplit_writer:
        record_demo(unsplit_writer, frames)
    monkeypatch.setattr(tfrecord, "MAX_RECORD_BYTES", 20_000)
    with rb.EpisodeWriter(tmp_path / "cut") as writer:
        for demo_frames in (frames[:3], frames, frames[:3]):
            record_demo(writer, demo_frames)
    monkeypatch.undo()
    dataset = rb.open(writer.path)
    chunks = dataset[1:-1]
    expected = rb.open(unsplit_writer.path, split_episodes=len(chunks[0]) - 1)
    assert len(chunks) == len(expected) > 2
    parent_id = chunks[0]["episode_id"].removesuffix("/0")
    for chunk_index, (chunk, expected_chunk) in enumerate(zip(chunks, expected, strict=True)):
        assert chunk["episode_id"] == f"{parent_id}/{chunk_index}"
        assert (chunk["ending"], chunk["episode_metadata"]) == (expected_chunk["ending"], {"task": "pick"})
        for key, column in expected_chunk.steps.items():
            assert np.array_equal(chunk.steps[key], column)
    assert [episode["episode_index"] for episode in dataset] == list(range(len(dataset)))
    assert sum(length - 1 for length in read_episode_lengths(writer.path)) == 2 + 40 + 2
    episodes, offsets = dataset.source.info.episodes, expected.source.info.episodes.step_offsets.tolist()
    assert episodes.compute_group_ranks().tolist() == [0, *[1] * len(chunks), 2]
    assert episodes.step_offsets.tolist() == [0, *offsets, 0]
    assert episodes.next_offsets.tolist() == [-1, *offsets[1:], -1, -1]
    assert_source_contract(dataset.source)


@pytest.mark.slow
@pytest.mark.parametrize("recovery", ["retry", "checkpoint", "next_episode"])
@pytest.mark.parametrize("limit", [None, (tfrecord, "MAX_RECORD_BYTES"), (serialization, "MAX_APPENDED_RECORD_BYTES")])
def test_writer_loses_nothing_on_full_disk(recovery, limit, tmp_path, monkeypatch):
    if limit:
        monkeypatch.setattr(*limit, 20_000)
    with rb.EpisodeWriter(tmp_path / "full") as writer:
        record_demo(writer, FRAMES[:3])
        with pytest.raises(OSError, match="Pending in memory: 1 episode"), limit_file_size(60_000):
            record_demo(writer)
        assert read_episode_lengths(writer.path) == [3]
        if recovery == "retry":
            writer.end_episode(FRAMES[-1], terminated=True)
        elif recovery == "checkpoint":
            writer.checkpoint()
        record_demo(writer, FRAMES[:2])
    actions = np.concatenate([episode.steps["action"][:-1] for episode in rb.open(writer.path)])
    assert actions.tolist() == [1, 2, *range(1, 41), 1]


def test_record_stores_pending_episode_at_next_reset(tmp_path):
    with rb.record(gymnasium.make("CartPole-v1", max_episode_steps=1), tmp_path / "pole") as env:
        env.reset()
        with pytest.raises(OSError, match="Pending in memory"), limit_file_size(100):
            env.step(0)
        env.reset()
        assert [episode["invalid"] for episode in rb.open(tmp_path / "pole")] == [False]


def test_writer_close_falls_back_to_temporary_directory_on_full_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "other"))
    writer = rb.EpisodeWriter(tmp_path / "full")
    for _ in range(2):
        record_demo(writer)
    with pytest.raises(OSError, match="other/rescued_") as error, limit_file_size(300_000), writer:
        record_demo(writer)
    assert (read_episode_lengths(writer.path), read_episode_lengths(parse_rescue_path(error))) == ([41, 41], [41])


def test_writer_close_can_be_retried_if_all_disks_are_full(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "other"))
    writer = rb.EpisodeWriter(tmp_path / "full")
    with pytest.raises(OSError, match="Pending in memory") as error, limit_file_size(60_000), writer:
        record_demo(writer)
    assert error.value.errno == errno.EFBIG
    writer.close()
    assert read_episode_lengths(writer.path) == [41]


@pytest.mark.parametrize("is_committed", [False, True])
def test_writer_stores_episode_once_after_keyboard_interrupt(is_committed, tmp_path, monkeypatch):
    add_record = appender.ShardAppender.add_record

    def raise_interrupt(*arguments):
        monkeypatch.undo()
        if is_committed:
            add_record(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(appender.ShardAppender, "add_record", raise_interrupt)
    with pytest.raises(KeyboardInterrupt), rb.EpisodeWriter(tmp_path / "stopped") as writer:
        record_demo(writer)
    assert [(len(episode), episode["invalid"]) for episode in rb.open(writer.path)] == [(41, False)]


@pytest.mark.parametrize(
    ("frames", "extra_fields", "message"),
    [
        (FRAMES[:, :, :8], {}, "steps/observation: expected.*The episode is in"),
        (FRAMES, {"infos": {"ids": np.zeros(0, np.uint32)}}, "infos/ids.*actions and rewards are in"),
    ],
)
def test_writer_rescues_rejected_episode_in_sibling_dataset(frames, extra_fields, message, tmp_path):
    with rb.EpisodeWriter(tmp_path / "demos") as writer:
        record_demo(writer)
    with rb.EpisodeWriter(tmp_path / "demos") as writer, pytest.raises(rb.DataError, match=message) as error:
        record_demo(writer, frames, **extra_fields)
    assert read_episode_lengths(writer.path) == [41]
    assert np.array_equal(rb.open(parse_rescue_path(error))[0].steps["observation"], frames)


def test_end_episode_can_be_retried_after_rejection(tmp_path):
    with rb.EpisodeWriter(tmp_path / "late") as writer:
        writer.add_step(observation={"arm": 1, "hand": 1}, action=1, infos={"hash": -1})
        with pytest.raises(rb.DataError, match="observation/hand"):
            writer.end_episode({"arm": 2})
        writer.end_episode({"arm": 2, "hand": 2}, infos={"hash": 2**63 + 1})
    steps = rb.open(writer.path)[0].steps
    assert (steps["observation"]["hand"].tolist(), steps["infos"]["hash"].tolist()) == ([1, 2], ["-1", str(2**63 + 1)])
