"""`end_episode(wait=False)` returns while a background thread stores the episode, and loses no episodes."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.recording import episode_queue, image_encoder, serialization
from rlds_builders.recording.store import RecordingStore
from rlds_builders.testing import assert_source_contract
from tests.recording.test_failures import FRAMES, limit_file_size, parse_rescue_path, read_episode_lengths

pytestmark = pytest.mark.usefixtures("no_min_shard_count")


def record_demo(writer, frames=FRAMES):
    for t, frame in enumerate(frames[:-1]):
        writer.add_step(observation=frame, action=t + 1)
    writer.end_episode(frames[-1], terminated=True, metadata={"goal": frames[0]}, wait=False)


def wait_for_background_thread(writer):
    writer._queue._latest_future.exception()


@pytest.fixture
def store_enabled(monkeypatch):
    """An event that blocks the storing of episodes until it is set."""
    event, add_episode = threading.Event(), RecordingStore.add_episode

    def add_when_enabled(*arguments):
        assert event.wait(20)
        add_episode(*arguments)

    monkeypatch.setattr(RecordingStore, "add_episode", add_when_enabled)
    yield event
    event.set()


def test_end_episode_without_wait_preserves_order_and_pixels(store_enabled, tmp_path):
    with rb.EpisodeWriter(tmp_path / "robot") as writer:
        for length in (5, 41, 3):
            record_demo(writer, FRAMES[:length])
        assert writer.episodes == 0
        store_enabled.set()
        writer.add_episode({"observation": FRAMES[:2], "action": [1]})
    assert read_episode_lengths(writer.path) == [5, 41, 3, 2]
    for episode in rb.open(writer.path)[:3]:
        assert np.array_equal(episode.steps["observation"], FRAMES[: len(episode)])
        assert np.array_equal(episode["episode_metadata/goal"], FRAMES[0])


def test_end_episode_without_wait_encodes_images_in_background(tmp_path, monkeypatch):
    threads, original_encode = set(), image_encoder.PendingImage.encode
    monkeypatch.setattr(
        image_encoder.PendingImage,
        "encode",
        lambda image: threads.add(threading.current_thread()) or original_encode(image),
    )
    with rb.EpisodeWriter(tmp_path / "robot") as writer:
        record_demo(writer)
    assert threads
    assert threading.current_thread() not in threads


def test_writer_stores_large_episode_in_separate_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "MAX_APPENDED_RECORD_BYTES", 50_000)
    with rb.EpisodeWriter(tmp_path / "robot") as writer:
        for length in (2, 3, 41, 40, 4):
            record_demo(writer, FRAMES[:length])
    dataset = rb.open(writer.path)
    assert [shard.record_count for shard in dataset.source.shards["train"]] == [2, 1, 1, 1]
    assert [episode["episode_index"] for episode in dataset] == [0, 1, 2, 3, 4]
    assert read_episode_lengths(writer.path) == [2, 3, 41, 40, 4]
    assert_source_contract(dataset.source)


def test_end_episode_without_wait_blocks_when_queue_is_full(store_enabled, tmp_path):
    with rb.EpisodeWriter(tmp_path / "robot") as writer:
        for _ in range(episode_queue.MAX_PENDING_EPISODES):
            record_demo(writer)
        threading.Timer(0.1, store_enabled.set).start()
        record_demo(writer)
        assert writer.episodes == episode_queue.MAX_PENDING_EPISODES + 1


@pytest.mark.parametrize("method_name", ["add_step", "end_episode"])
def test_writer_raises_background_disk_error_once_and_loses_nothing(method_name, store_enabled, tmp_path):
    with rb.EpisodeWriter(tmp_path / "full") as writer:
        record_demo(writer)
        writer.add_step(observation=FRAMES[0], action=1)
        with limit_file_size(60_000):
            store_enabled.set()
            wait_for_background_thread(writer)
        call_method = {
            "add_step": lambda: writer.add_step(observation=FRAMES[1]),
            "end_episode": lambda: writer.end_episode(FRAMES[1], wait=False),
        }[method_name]
        with pytest.raises(OSError, match="Pending in memory"):
            call_method()
        call_method()
    assert read_episode_lengths(writer.path) == [41, 2]


def test_writer_close_rescues_pending_episodes_on_full_disk(store_enabled, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "other"))
    store_enabled.set()
    writer = rb.EpisodeWriter(tmp_path / "full")
    for _ in range(2):
        record_demo(writer)
    wait_for_background_thread(writer)
    store_enabled.clear()
    record_demo(writer)
    record_demo(writer, FRAMES[:30])
    with pytest.raises(OSError, match="other/rescued_") as error, limit_file_size(300_000), writer:
        store_enabled.set()
    assert (read_episode_lengths(writer.path), read_episode_lengths(parse_rescue_path(error))) == ([41, 41], [41, 30])


def test_writer_reports_every_rejected_episode(store_enabled, tmp_path):
    store_enabled.set()
    with rb.EpisodeWriter(tmp_path / "demos") as writer:
        record_demo(writer)
    store_enabled.clear()
    writer = rb.EpisodeWriter(tmp_path / "demos")
    for _ in range(2):
        record_demo(writer, FRAMES[:, :, :8])
    with pytest.raises(rb.DataError) as error, writer:
        store_enabled.set()
    assert [str(path) in str(error.value) for path in tmp_path.glob("rescued_*")] == [True, True]


def test_writer_close_stores_each_episode_once_after_keyboard_interrupt(store_enabled, tmp_path, monkeypatch):
    writer = rb.EpisodeWriter(tmp_path / "stopped")
    record_demo(writer)
    record_demo(writer, FRAMES[:2])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Future, "exception", lambda _: signal.default_int_handler(signal.SIGINT, None))
        writer.close()
    store_enabled.set()
    writer.close()
    assert read_episode_lengths(writer.path) == [41, 2]


WRITER_SCRIPT = """
import os, signal, sys, threading, time
import numpy as np
import rlds_builders as rb
from rlds_builders.recording.store import RecordingStore

add_episode = RecordingStore.add_episode
RecordingStore.add_episode = lambda *arguments: (time.sleep(0.1), add_episode(*arguments))
writer = rb.EpisodeWriter(sys.argv[1])

def record_demo():
    for _ in range(3):
        writer.add_step(observation=np.zeros((480, 640, 3), np.uint8), action=1)
    writer.end_episode(wait=False)

record_demo()
record_demo()
"""
EXIT_MODES = {
    "exit": ("", 2),
    "ctrl_c": ("signal.default_int_handler(signal.SIGINT, None)", 2),
    "outliving_thread": (
        "threading.Thread(target=lambda: (threading.main_thread().join(), record_demo())).start()",
        3,
    ),
    "fork": ("if not os.fork():\n    writer.close()\n    os._exit(0)\nos.wait()", 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("exit_mode", [name for name in EXIT_MODES if name != "fork" or hasattr(os, "fork")])
def test_writer_stores_each_episode_once_at_exit_without_close(exit_mode, tmp_path):
    code, episode_count = EXIT_MODES[exit_mode]
    subprocess.run(
        [sys.executable, "-c", WRITER_SCRIPT + code, tmp_path / "robot"], timeout=60, check=exit_mode != "ctrl_c"
    )
    assert [(len(episode), episode["invalid"]) for episode in rb.open(tmp_path / "robot")] == [
        (3, False)
    ] * episode_count
