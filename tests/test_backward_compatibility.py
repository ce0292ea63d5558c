"""Data of each released format version still opens completely. Never rebuild the files in data/released*.

Commit 34c2988 writes version 1, and commit 2248cf6 version 2. The directories `2/rlds` and `2/rlds-array-record` are
from before the index had ids.
"""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.formats.export_manifest import MANIFEST_KEY
from rlds_builders.formats.provenance import FORMAT_VERSION
from rlds_builders.rlds import dataset_paths as rlds_files
from rlds_builders.rlds.source import RldsSource
from rlds_builders.testing import assert_same_batches
from tests.support.chunks import list_chunk_groups
from tests.support.datasets import read_all_episodes
from tests.support.flat_files import describe_file_contents

RELEASED = Path(__file__).parent / "data/released"
CAMERAS = RELEASED.with_name("released_cameras")
CHUNKS = RELEASED.with_name("released_chunks")
DIRECTORIES = sorted(directory for directory in RELEASED.glob("*/*") if directory.is_dir())
RLDS_DIRECTORIES = [path for path in DIRECTORIES if (path / "data/1.0.0").exists() and path.name != "rlds-pushed"]

VERSION_1_FORMATS = {"rlds", "d4rl", "envlogger", "minari", "minari-arrow", "minari-parquet", "rlds-hdf5", "robomimic"}
VERSION_2_FORMATS = VERSION_1_FORMATS | {"d3rlpy", "hdf5", "lerobot", "table"}

# With split_episodes=2. The two whole episodes have the ids, lengths and endings of chunks.
CHUNK_GROUPS = [[(1, 0, -1)], [(101, 0, -1)], [(201, 0, 2), (203, 2, 4), (205, 4, -1)]]


def format_id(directory):
    return f"{directory.parent.name}-{directory.name}"


def record_matching_episode(directory):
    """Record one episode with the fields of the first one in `directory`."""
    steps = rb.open(directory)[0].steps
    with rb.EpisodeWriter(directory) as writer:
        outcomes = {"action": steps["action"][:-1], "reward": np.full_like(steps["reward"][:-1], -7)}
        writer.add_episode({"observation": steps["observation"], **outcomes}, truncated=True)


def test_released_data_includes_current_version():
    assert (RELEASED / str(FORMAT_VERSION)).is_dir()


@pytest.mark.parametrize(("version", "formats"), [("1", VERSION_1_FORMATS), ("2", VERSION_2_FORMATS)])
def test_released_data_includes_every_writable_format(version, formats):
    assert {directory.name for directory in (RELEASED / version).iterdir()} >= formats


@pytest.mark.parametrize("directory", DIRECTORIES, ids=format_id)
def test_convert_restores_original_file_from_released_data(tmp_path, directory):
    (stored_path,) = directory.iterdir()
    original_path = directory.parent / "original.hdf5"
    assert rb.verify(original_path, stored_path)
    restored_path = rb.convert(stored_path, tmp_path / "back.hdf5", "d4rl").path
    if directory.name.startswith("lerobot"):  # LeRobot data has an fps, which D4RL stores only in the export manifest.
        assert rb.open(restored_path).schema.fps == 10
        with h5py.File(restored_path, "r+") as file:
            del file.attrs[MANIFEST_KEY]
    assert describe_file_contents(restored_path) == describe_file_contents(original_path)


@pytest.mark.parametrize("name", ["1-rlds", "2-rlds", "2-lerobot", "2-lerobot-video"])
def test_open_reads_released_cameras(name):
    with h5py.File(CAMERAS / "original.hdf5") as file:
        for episode, demo in zip(rb.open(CAMERAS / name / "data"), file["data"].values(), strict=True):
            frames, expected = np.asarray(episode.steps["observation"]["top_image"]), demo["obs/top_image"][()]
            assert frames.shape == expected.shape
            np.testing.assert_allclose(frames.astype(int), expected, atol=3 if name.endswith("video") else 0)
            np.testing.assert_array_equal(episode.steps["observation"]["state"], demo["obs/state"])
            np.testing.assert_array_equal(episode.steps["action"], demo["actions"])


def test_pull_checks_released_push(tmp_path):
    transfer = rb.pull(RELEASED / "2/rlds-pushed/data", tmp_path / "data")
    assert transfer.checksummed
    assert rb.verify(RELEASED / "2/original.hdf5", tmp_path / "data")


@pytest.mark.parametrize("directory", RLDS_DIRECTORIES, ids=format_id)
def test_append_extends_released_rlds(tmp_path, directory):
    copy_path, original_path = (
        shutil.copytree(directory / "data", tmp_path / "data"),
        directory.parent / "original.hdf5",
    )
    rb.append(original_path, copy_path)
    assert len(rb.open(copy_path)) == 2 * len(rb.open(original_path))
    assert_same_batches(
        read_all_episodes(rb.open(copy_path)), read_all_episodes(rb.merge(original_path, original_path))
    )


@pytest.mark.parametrize("directory", RLDS_DIRECTORIES, ids=format_id)
def test_episode_writer_extends_released_rlds(tmp_path, directory):
    copy_path = shutil.copytree(directory / "data", tmp_path / "data")
    record_matching_episode(copy_path)
    dataset, expected = rb.open(copy_path), rb.open(directory / "data")
    recorded_episode = dataset[-1]
    assert recorded_episode["episode_index"] == 2
    assert (recorded_episode.steps["reward"][:-1] == -7).all()
    assert_same_batches(next(dataset[:-1].source.read(schema=expected.schema)), read_all_episodes(expected))


@pytest.mark.parametrize("version", ["1", "2", "3"])
def test_open_identifies_released_chunks(version):
    for _ in range(2):  # The second call reads the cache.
        assert list_chunk_groups(rb.open(CHUNKS / version / "data")) == CHUNK_GROUPS


def test_open_identifies_released_chunks_of_recording():
    uncut, chunks = list_chunk_groups(rb.open(CHUNKS / "2-recording/data"))
    offsets = [int(first_reward) - 1001 for first_reward, _, _ in chunks]  # Step t has the reward 1001 + t.
    assert uncut == [(1, 0, -1)]
    assert len(chunks) > 2
    assert [chunk[1:] for chunk in chunks] == list(zip(offsets, [*offsets[1:], -1], strict=True))


def test_open_identifies_chunks_of_released_export():
    assert list_chunk_groups(rb.open(CHUNKS / "2-export/data.hdf5")) == CHUNK_GROUPS


def test_open_identifies_released_chunks_without_the_recorded_option(tmp_path):
    manifest = shutil.copytree(CHUNKS / "2/data", tmp_path / "data") / "1.0.0" / rlds_files.MANIFEST_FILE
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"origin": {"format": "d4rl", "options": {}}}))
    assert list_chunk_groups(RldsSource(manifest.parent)) == CHUNK_GROUPS


@pytest.mark.parametrize("version", ["1", "2"])
def test_append_keeps_released_chunks(tmp_path, version):
    copy_path = shutil.copytree(CHUNKS / version / "data", tmp_path / "data")
    rb.append(CHUNKS / "original.hdf5", copy_path, split_episodes=2)
    assert list_chunk_groups(rb.open(copy_path)) == 2 * CHUNK_GROUPS
    assert RldsSource(copy_path).format_version == FORMAT_VERSION


@pytest.mark.parametrize("version", ["1", "2", "2-recording"])
def test_episode_writer_keeps_released_chunks(tmp_path, version):
    copy_path = shutil.copytree(CHUNKS / version / "data", tmp_path / "data")
    expected = [*list_chunk_groups(rb.open(copy_path)), [(-7, 0, -1)]]
    record_matching_episode(copy_path)
    assert list_chunk_groups(rb.open(copy_path)) == expected
