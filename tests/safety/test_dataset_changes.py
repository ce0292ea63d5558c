"""Detection of data that changes while a reader, a cache or a resumed build depends on it."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.storage import file_versions
from rlds_builders.storage.paths import as_path
from tests.support.cli_runner import COMMAND, build_subprocess_env
from tests.support.datasets import ALL_ENDINGS, make_random_source
from tests.support.flat_files import make_flat_arrays, save_arrays
from tests.support.formats import WRITABLE_FORMATS, write_dataset

CHANGED_MESSAGE = "changed after it was opened"


def make_32_episode_source(seed=0):
    return make_random_source(endings=ALL_ENDINGS * 4, action_counts=[6] * 32, seed=seed)


def start_streaming_loader(path):
    """Return a started batch iterator over `path` that has only a few episodes in memory at a time."""
    batches = iter(rb.open(path).steps(4, memory=1000, epochs=40, seed=0))
    next(batches)
    return batches


@pytest.mark.slow
@pytest.mark.parametrize("format", WRITABLE_FORMATS)
def test_loader_raises_when_dataset_is_replaced(tmp_path, format):
    old_actions = {row.tobytes() for row in make_32_episode_source().batch.steps["action"]}
    batches = start_streaming_loader(write_dataset(make_32_episode_source(), tmp_path, format))
    write_dataset(make_32_episode_source(seed=1), tmp_path, format, overwrite=True)
    with pytest.raises(rb.Error, match=CHANGED_MESSAGE) as exception_info:
        for batch in batches:
            assert {row.tobytes() for row in batch["action"]} <= old_actions
    assert not isinstance(exception_info.value, rb.DataError)


@pytest.mark.parametrize("format", ["rlds", "d4rl", "minari-arrow"])
def test_remote_dataset_raises_when_replaced(s3, monkeypatch, format):
    monkeypatch.setattr(file_versions, "_RECHECK_INTERVAL_SECONDS", 0)
    dataset = rb.open(write_dataset(make_random_source(), as_path(s3), format))
    write_dataset(make_random_source(seed=1), as_path(s3), format, overwrite=True)
    with pytest.raises(rb.Error, match=CHANGED_MESSAGE):
        list(dataset)


@pytest.mark.slow
def test_loader_continues_after_append_and_chmod(tmp_path):
    path = write_dataset(make_32_episode_source(), tmp_path, "rlds")
    expected_actions, batches = (
        [batch["action"] for batch in start_streaming_loader(path)],
        start_streaming_loader(path),
    )
    rb.append(rb.Dataset(make_32_episode_source(seed=1)), path)
    for file in path.glob("*.tfrecord-*"):
        file.chmod(0o640)
    assert np.array_equal([batch["action"] for batch in batches], expected_actions)


@pytest.mark.slow
def test_append_keeps_tfds_shard_names_for_open_loader(tmp_path):
    path = write_dataset(make_32_episode_source(), tmp_path, "rlds")
    for shard_path in list(path.glob("*.tfrecord-*")):
        shard_path.rename(f"{shard_path}-of-00016")
    info = json.loads((path / "dataset_info.json").read_text())
    info["splits"][0]["filepathTemplate"] = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
    (path / "dataset_info.json").write_text(json.dumps(info))
    expected_actions, batches = (
        [batch["action"] for batch in start_streaming_loader(path)],
        start_streaming_loader(path),
    )
    rb.append(rb.Dataset(make_32_episode_source(seed=1)), path)
    assert np.array_equal([batch["action"] for batch in batches], expected_actions)
    assert len(rb.open(path)) == 64


def test_open_dataset_continues_when_recorder_adds_field(tmp_path):
    steps = {"observation": [0.0, 1.0], "action": [1]}
    with rb.EpisodeWriter(tmp_path / "data") as writer:
        writer.add_episode(steps)
        dataset = rb.open(tmp_path / "data")
        writer.add_episode(steps)
        assert [len(episode) for episode in dataset] == [2]
        writer.add_episode(steps | {"infos": {"new": [1, 2]}})
        assert [(len(episode), "infos/new" in episode.steps) for episode in dataset] == [(2, False)]


def test_caches_detect_replaced_file_with_same_size_and_mtime(tmp_path):
    arrays = make_flat_arrays([0, 1] * 20)
    first_path = save_arrays(tmp_path / "a.hdf5", arrays)
    second_path = save_arrays(tmp_path / "b.hdf5", arrays | {"observations": arrays["observations"] + 5})
    for file in (first_path, second_path):
        os.utime(file, (1, 1))
    data_path = shutil.copy2(first_path, tmp_path / "data.hdf5")
    initial_mean = rb.open(data_path).stats()["observation"].mean

    def run_tasks_then_interrupt(function, items, description):
        yield from enumerate(map(function, items[:8]))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        rb.convert(data_path, tmp_path / "out", executor=run_tasks_then_interrupt)
    shutil.copy2(second_path, data_path)
    assert np.allclose(rb.open(data_path).stats()["observation"].mean, initial_mean + 5)
    assert rb.convert(data_path, tmp_path / "out").reused_parts == 0
    assert rb.verify(second_path, tmp_path / "out")


def test_verify_reads_data_pushed_by_another_process(tmp_path, s3):
    for seed in (0, 1):
        path = write_dataset(make_random_source(seed=seed), tmp_path, "rlds", overwrite=True)
        subprocess.run([*COMMAND, "push", path, f"{s3}/data", "--overwrite"], check=True, env=build_subprocess_env())
        assert rb.verify(path, f"{s3}/data")
