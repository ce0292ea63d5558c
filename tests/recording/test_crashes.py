"""Recorders that are killed, that run concurrently, or whose dataset is read while they write."""

import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.rlds import appender
from rlds_builders.testing import assert_source_contract
from tests.support.cli_runner import build_subprocess_env

pytestmark = pytest.mark.usefixtures("no_min_shard_count")

ACTOR_SCRIPT = """
import itertools, sys, numpy as np, rlds_builders as rb
from rlds_builders.recording import store
from rlds_builders.rlds import appender

appender.MAX_OPEN_SHARD_BYTES, store.MIN_TASK_COUNT = 20_000, 2
actor, episode_count = int(sys.argv[2]), int(sys.argv[3])
with rb.EpisodeWriter(sys.argv[1]) as writer:
    for index in range(episode_count):
        metadata = {f"actor{actor}": 1} if index == 3 and episode_count < 100 else {}
        steps = {"observation": np.full((9, 4), index), "action": np.full(8, actor)}
        writer.add_episode(steps, metadata=metadata)
        print(index, flush=True)
"""


def start_actor(target, actor, episode_count):
    command = [sys.executable, "-c", ACTOR_SCRIPT, str(target), str(actor), str(episode_count)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, env=build_subprocess_env())


def list_actor_episode_indices(dataset, actor):
    return [episode.steps["observation"][0, 0] for episode in dataset if episode.steps["action"][0] == actor]


def count_with_tfds(directory):
    import tensorflow_datasets as tfds

    return sum(1 for _ in tfds.builder_from_directory(str(directory)).as_dataset(split="train"))


def add_indexed_episode(writer, episode_index):
    writer.add_episode({"observation": np.full((2, 4), episode_index), "action": [0]})


@pytest.mark.slow
def test_writer_loses_no_finished_episode_on_sigkill(tmp_path):
    rng, output_directory = random.Random(0), tmp_path / "killed"
    for actor_indices in ((0, 1), (2, 3)):
        processes = {actor: start_actor(output_directory, actor, 10**6) for actor in actor_indices}
        for process in processes.values():
            assert process.stdout.readline()
        for process in processes.values():
            time.sleep(rng.uniform(0.02, 0.1))
            process.kill()
        finished_counts = {actor: 1 + process.stdout.read().count(b"\n") for actor, process in processes.items()}
        for process in processes.values():
            process.communicate()
        dataset = rb.open(output_directory)
        for actor, episode_count in finished_counts.items():
            assert list_actor_episode_indices(dataset, actor) in (
                list(range(episode_count)),
                list(range(episode_count + 1)),
            )
        assert count_with_tfds(output_directory / "1.0.0") == len(dataset)
        assert_source_contract(dataset.source)


@pytest.mark.slow
def test_writer_leaves_valid_dataset_between_any_two_renames(tmp_path, monkeypatch):
    monkeypatch.setattr(appender, "MAX_OPEN_SHARD_BYTES", 1500)
    snapshots, replace = [], os.replace
    with rb.EpisodeWriter(tmp_path / "live") as writer:
        add_indexed_episode(writer, 0)

        def replace_with_snapshots(*paths):
            for operation in (lambda: replace(*paths), lambda: None):
                snapshots.append(
                    (writer.episodes, shutil.copytree(tmp_path / "live", tmp_path / f"m{len(snapshots)}/live"))
                )
                operation()

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", replace_with_snapshots)
            for episode_index in range(1, 5):
                add_indexed_episode(writer, episode_index)
    assert len(list(writer.path.glob("*.tfrecord*"))) == 2
    for finished_count, snapshot_path in snapshots:
        episode_count = len(rb.open(snapshot_path))
        assert episode_count in (finished_count, finished_count + 1)
        assert count_with_tfds(snapshot_path / "1.0.0") == episode_count
        with rb.EpisodeWriter(snapshot_path) as resumed_writer:
            add_indexed_episode(resumed_writer, episode_count)
        assert list_actor_episode_indices(rb.open(snapshot_path), 0) == list(range(episode_count + 1))
        assert len(list(snapshot_path.rglob("*.tfrecord*"))) == len(list(snapshot_path.rglob("index/*.npy")))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="finds files by their descriptors")
@pytest.mark.parametrize("delayed_data", ["contents", "names"])
def test_writer_loses_no_finished_episode_on_power_failure(delayed_data, tmp_path, monkeypatch):
    """`delayed_data` selects what is persisted only on fsync: file contents or directory entries."""
    monkeypatch.setattr(appender, "MAX_OPEN_SHARD_BYTES", 1500)
    writer = rb.EpisodeWriter(tmp_path / "live")
    fsync, synced_contents, synced_names, snapshots, descriptors = os.fsync, {}, {}, [], {}

    def list_inodes():
        """Return the inodes by file name. Each file stays open, so that it stays readable if it is replaced.

        An open descriptor also prevents reuse of the inode.
        """
        inodes = {file.name: file.stat().st_ino for file in writer.path.glob("[!.]*") if file.is_file()}
        descriptors.update(
            {
                inode: os.open(writer.path / name, os.O_RDONLY)
                for name, inode in inodes.items()
                if inode not in descriptors
            }
        )
        return inodes

    def simulate_power_failure():
        current_inodes = list_inodes()
        if writer.episodes:
            snapshots.append((writer.episodes, snapshot_path := tmp_path / f"m{len(snapshots)}/live/1.0.0"))
            snapshot_path.mkdir(parents=True)
            for name, inode in (current_inodes if delayed_data == "contents" else synced_names).items():
                file_bytes = (
                    synced_contents.get(inode, b"")
                    if delayed_data == "contents"
                    else os.pread(descriptors[inode], 1 << 20, 0)
                )
                (snapshot_path / name).write_bytes(file_bytes)

    def sync_with_snapshot(descriptor):
        simulate_power_failure()
        fsync(descriptor)
        if (synced_path := Path(f"/proc/self/fd/{descriptor}")).is_dir():
            synced_names.clear()
            synced_names.update(list_inodes())
        else:
            if (inode := synced_path.stat().st_ino) not in descriptors:
                descriptors[inode] = os.open(synced_path, os.O_RDONLY)
            synced_contents[inode] = synced_path.read_bytes()

    with monkeypatch.context() as patch, writer:
        patch.setattr(os, "fsync", sync_with_snapshot)
        for episode_index in range(5):
            add_indexed_episode(writer, episode_index)
            simulate_power_failure()
    for descriptor in descriptors.values():
        os.close(descriptor)
    for finished_count, snapshot_path in snapshots:
        episode_count = count_with_tfds(snapshot_path)
        assert episode_count in (finished_count, finished_count + 1)
        with rb.EpisodeWriter(snapshot_path) as resumed_writer:
            add_indexed_episode(resumed_writer, episode_count)
        assert list_actor_episode_indices(rb.open(snapshot_path), 0) == list(range(episode_count + 1))


@pytest.mark.slow
def test_writer_supports_concurrent_actors_that_add_fields(tmp_path):
    processes = [start_actor(tmp_path / "shared", actor, 40) for actor in range(3)]
    assert [process.communicate() and process.returncode for process in processes] == [0] * 3
    dataset = rb.open(tmp_path / "shared")
    assert [list_actor_episode_indices(dataset, actor) for actor in range(3)] == [list(range(40))] * 3
    assert [episode["episode_index"] for episode in dataset] == list(range(120))
    assert sum(episode["present/episode_metadata/actor1"] for episode in dataset) == 1
    assert_source_contract(dataset.source)


def test_open_during_recording_returns_snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr(appender, "MAX_OPEN_SHARD_BYTES", 1500)
    datasets = []
    with rb.EpisodeWriter(tmp_path / "live") as writer:
        for episode_index in range(8):
            add_indexed_episode(writer, episode_index)
            datasets.append(rb.open(tmp_path / "live"))
    assert [list_actor_episode_indices(dataset, 0) for dataset in datasets] == [
        list(range(episode_count + 1)) for episode_count in range(8)
    ]


def test_writer_rejects_truncated_open_shard(tmp_path):
    writer = rb.EpisodeWriter(tmp_path / "live")
    add_indexed_episode(writer, 0)
    truncated_path = shutil.copytree(tmp_path / "live", tmp_path / "cut")
    writer.close()
    os.truncate(next(truncated_path.rglob("*.tfrecord*")), 100)
    with pytest.raises(rb.DataError, match=r"tfrecord-00000: .*the file is truncated"):
        rb.EpisodeWriter(truncated_path)
