"""The identity of episodes and chunks in stored RLDS."""

import json
import shutil

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.episodes.headers import RECORDED
from rlds_builders.episodes.rollout import Rollout
from rlds_builders.rlds import dataset_paths
from rlds_builders.rlds.appender import ShardAppender
from rlds_builders.transforms.chunked_source import ChunkedEpisodeSource
from tests.support.chunks import list_chunk_groups
from tests.support.datasets import make_source_from_rollouts
from tests.support.stock_tfds import read_with_tfds

GROUPS = [[(0, 0, 2), (2, 2, 4), (4, 4, -1)], [(100, 0, -1)], [(200, 0, 2), (202, 2, -1)]]


def make_source(dtype="float32", **options):
    """Return a source with rewards of `dtype`, in which step `t` of episode `e` has the reward `100 * e + t`."""
    rollouts = []
    for index, action_count in enumerate([5, 2, 4]):
        values = 100 * index + np.arange(action_count + 1, dtype="float32")
        steps = {"observation": values.astype(dtype) / 3, "action": values[:-1], "reward": values[:-1]}
        rollouts.append(Rollout(f"episode-{index}", action_count + 1, RECORDED, steps, {}, False, True))
    return make_source_from_rollouts(rollouts, **options)


def make_chunks(**options):
    return ChunkedEpisodeSource(make_source(**options), 2)


def record_episode(directory):
    with rb.EpisodeWriter(directory) as writer:
        values = np.float32([7, 8])
        writer.add_episode({"observation": values, "action": values[:1], "reward": values[:1]})


@pytest.fixture(scope="module")
def original_path(tmp_path_factory):
    return rb.convert(make_chunks(), tmp_path_factory.mktemp("chunks") / "data").path


@pytest.fixture
def dataset_copy(original_path, tmp_path):
    return shutil.copytree(original_path, tmp_path / "stored" / original_path.name)


def test_convert_stores_chunks_beside_unchanged_features(original_path, tmp_path):
    unchunked_path = rb.convert(make_source(), tmp_path / "data").path
    assert list_chunk_groups(rb.open(original_path)) == GROUPS
    assert (original_path / dataset_paths.FEATURES_FILE).read_bytes() == (
        unchunked_path / dataset_paths.FEATURES_FILE
    ).read_bytes()
    assert not (unchunked_path / dataset_paths.CHUNKS_FILE).exists()


@pytest.mark.slow
def test_stock_tfds_reads_chunks(original_path):
    assert [episode["steps"]["reward"][0] for episode in read_with_tfds(original_path)] == [0, 2, 4, 100, 200, 202]


def test_open_identifies_chunks_without_index(dataset_copy):
    shutil.rmtree(dataset_copy / dataset_paths.INDEX_DIRECTORY)
    assert list_chunk_groups(rb.open(dataset_copy)) == GROUPS


@pytest.mark.parametrize("make_input", [make_source, make_chunks])
def test_convert_shuffle_preserves_parents_and_ranks(make_input, tmp_path):
    unshuffled_path = rb.convert(make_input(), tmp_path / "plain").path
    expected_listing = rb.open(unshuffled_path).source.info.episodes
    actual_listing = rb.open(rb.convert(unshuffled_path, tmp_path / "shuffled", shuffle=0).path).source.info.episodes
    assert actual_listing.ranks.tolist() != expected_listing.ranks.tolist()
    for name in ("parents", "ranks", "step_offsets", "next_offsets"):
        assert (
            getattr(actual_listing, name)[actual_listing.original_order].tolist()
            == getattr(expected_listing, name).tolist()
        )


def test_convert_subset_preserves_offsets_of_remaining_chunks(original_path, tmp_path):
    filtered_path = rb.convert(rb.open(original_path)[[1, 2, 4]], tmp_path / "data").path
    assert list_chunk_groups(rb.open(filtered_path)) == [GROUPS[0][1:], GROUPS[2][:1]]


def test_convert_preserves_chunks_in_each_split(tmp_path):
    dataset_path = rb.convert(make_chunks(splits={"val": [2], "train": [0, 1]}), tmp_path / "data").path
    assert list_chunk_groups(rb.open(dataset_path)) == GROUPS
    assert list_chunk_groups(rb.open(dataset_path, split="val")) == GROUPS[2:]


@pytest.mark.parametrize("dtype", ["float32", "float64"])  # float64 widens the dataset.
def test_append_assigns_new_parents_to_chunks(dataset_copy, dtype):
    rb.append(rb.Dataset(make_chunks(dtype=dtype)), dataset_copy)
    assert rb.open(dataset_copy).schema.steps["observation"].dtype == dtype
    assert list_chunk_groups(rb.open(dataset_copy)) == 2 * GROUPS


def test_append_to_earlier_split_keeps_chunks_of_later_split(tmp_path):
    dataset_path = rb.convert(make_chunks(splits={"train": [0, 1], "val": [2]}), tmp_path / "data").path
    rb.append(dataset_path, dataset_path, into="train")
    assert list_chunk_groups(rb.open(dataset_path, split="val")) == GROUPS[2:]
    assert list_chunk_groups(rb.open(dataset_path)) == 2 * GROUPS


def test_append_stores_chunks_without_manifest(tmp_path):
    dataset_path = rb.convert(make_source(), tmp_path / "data").path
    (dataset_path / dataset_paths.MANIFEST_FILE).unlink()
    rb.append(rb.Dataset(make_chunks()), dataset_path)
    assert list_chunk_groups(rb.open(dataset_path)) == [[(0, 0, -1)], [(100, 0, -1)], [(200, 0, -1)], *GROUPS]


@pytest.mark.parametrize("add_episode", [record_episode, lambda path: rb.append(rb.Dataset(make_source())[:1], path)])
def test_shard_appender_removes_chunk_rows_of_uncommitted_append(dataset_copy, add_episode, monkeypatch):
    def raise_error(*_):
        raise OSError("no space")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="no space"):
        patch.setattr(ShardAppender, "_make_template_extensible", raise_error)
        rb.append(rb.Dataset(make_chunks()), dataset_copy)
    assert len(json.loads((dataset_copy / dataset_paths.CHUNKS_FILE).read_text())["train"]["records"]) == 10
    assert list_chunk_groups(rb.open(dataset_copy)) == GROUPS
    add_episode(dataset_copy)
    *existing_groups, added_group = list_chunk_groups(rb.open(dataset_copy))
    assert existing_groups == GROUPS
    assert [chunk[1:] for chunk in added_group] == [(0, -1)]


def test_convert_overwrite_removes_chunk_table(dataset_copy):
    rb.convert(make_source(), dataset_copy, overwrite=True)
    assert not (dataset_copy / dataset_paths.CHUNKS_FILE).exists()


def test_push_and_pull_keep_chunks(original_path, tmp_path):
    rb.push(original_path, url := f"memory://{tmp_path.name}/data")
    assert list_chunk_groups(rb.open(url)) == GROUPS
    assert list_chunk_groups(rb.open(rb.pull(url, tmp_path / "data").path)) == GROUPS


@pytest.mark.slow
def test_builder_stores_chunks(original_path, tmp_path):
    builder = rb.RldsBuilder.from_source(original_path, "built", data_dir=tmp_path)
    builder.download_and_prepare()
    assert list_chunk_groups(rb.open(builder.data_dir)) == GROUPS


def test_open_skip_bad_preserves_chunks_of_other_shards(dataset_copy):
    next(dataset_copy.glob("*.tfrecord-00001")).unlink()
    assert list_chunk_groups(rb.open(dataset_copy, skip_bad=True)) == [GROUPS[0][::2], *GROUPS[1:]]


def test_open_skip_bad_reserves_episode_number_for_each_skipped_record(dataset_copy):
    for _ in range(2):  # Each iteration adds one shard of three records.
        rb.append(rb.Dataset(make_source()), dataset_copy)
    next(dataset_copy.glob("*.tfrecord-00006")).write_bytes(b"")
    episode_listing = rb.open(dataset_copy, skip_bad=True).source.info.episodes
    assert episode_listing.numbers.tolist() == [0, 1, 2, 3, 4, 5, 9, 10, 11]
    assert (episode_listing.skipped_numbers, episode_listing.number_count) == ((6, 7, 8), 12)
    assert [episode["episode_index"] for episode in rb.open(dataset_copy, skip_bad=True).exclude([10])][-2:] == [9, 11]


@pytest.mark.parametrize(
    "table_change",
    [{"records": [0, 0, 1, 2, 3]}, {"parents": [0]}, {"step_offsets": [-1] * 5}, {"next_offsets": ["2"] * 5}, None],
)
def test_open_reports_corrupt_chunk_table(dataset_copy, table_change):
    table_path = dataset_copy / dataset_paths.CHUNKS_FILE
    table_path.write_text(
        json.dumps({"train": table_change and json.loads(table_path.read_text())["train"] | table_change})
    )
    with pytest.raises(rb.DataError, match=f"{dataset_paths.CHUNKS_FILE}: the chunk table is corrupt"):
        rb.open(dataset_copy)


def test_open_separates_episodes_with_equal_episode_index(tmp_path):
    source = make_source()
    source.batch.episode["episode_index"][:] = 5
    episode_listing = rb.open(rb.convert(source, tmp_path / "data").path).source.info.episodes
    assert episode_listing.ranks.tolist() == [5, 5, 5]
    assert len(set(episode_listing.parents)) == 3
