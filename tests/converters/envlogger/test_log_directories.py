"""Tests of multi-actor log trees, and of the paths that can be opened or overwritten as a log."""

import shutil

import pytest

import rlds_builders as rb
from rlds_builders.episodes.headers import ABSENT, FILLER, RECORDED
from rlds_builders.testing import assert_source_contract
from tests.converters.envlogger.log_helpers import (
    COUNTER_LOGS,
    copy_counter_log,
    get_shard_file,
    make_episode,
    write_with_envlogger,
)
from tests.support import datasets
from tests.support.dataset_scan import scan_dataset
from tests.support.stock_tfds import read_with_tfds


def test_envlogger_source_stores_actor_per_episode_of_log_tree(tmp_path):
    for name, actor in [("flat", "run/actor_10"), ("flat-hard-exit", "run/actor_2"), ("flat", "run/actor_1")]:
        copy_counter_log(name, tmp_path / "tree" / actor)
    (tmp_path / "tree" / "run" / "loop").symlink_to(tmp_path / "tree")
    episodes = read_with_tfds(rb.convert(tmp_path / "tree", tmp_path / "rlds").path)
    assert [episode_dict["actor"].decode() for episode_dict in episodes] == [
        f"run/actor_{actor_index}" for actor_index in (1, 2, 10) for _ in range(3)
    ]
    assert [episode_dict["present"]["episode_metadata"]["last_v"] for episode_dict in episodes] == [
        0,
        0,
        0,
        1,
        1,
        0,
        0,
        0,
        0,
    ]
    assert_source_contract(rb.open(tmp_path / "tree").source)
    assert rb.verify(tmp_path / "tree", rb.convert(tmp_path / "rlds", tmp_path / "log", "envlogger").path)


def test_envlogger_source_keeps_filler_marker_in_tree_of_exports(tmp_path):
    source = datasets.make_random_source(endings=[(ABSENT, False, True), (RECORDED, False, True)])
    for actor in "ab":
        rb.convert(source, tmp_path / actor, "envlogger")
    assert scan_dataset(rb.open(tmp_path)).index.headers["final"].tolist() == [FILLER, RECORDED] * 2


def test_envlogger_source_stores_differing_metadata_per_actor(tmp_path):
    for seed in (1, 2):
        write_with_envlogger(
            tmp_path / f"actor{seed}", [make_episode([0.0, 1.0])], metadata={"env": "catch", "seed": seed}
        )
    assert rb.open(tmp_path).metadata == {"env": "catch", "actors": {"actor1": {"seed": 1}, "actor2": {"seed": 2}}}


def test_envlogger_source_rejects_logs_with_different_specs(tmp_path):
    copy_counter_log("flat", tmp_path / "a")
    copy_counter_log("nested", tmp_path / "b")
    with pytest.raises(rb.DataError, match=r"field action: expected float32 \(1,\) as in .*a, found int"):
        rb.open(tmp_path)


def test_envlogger_source_opens_single_shard_with_log_metadata():
    dataset = rb.open(get_shard_file(COUNTER_LOGS / "nested-sharded" / "log", shard=1).parent)
    assert (len(dataset), dataset.metadata["name"]) == (1, "counter")
    assert "actor" not in dataset.schema.episode


def test_envlogger_source_derives_episode_ids_independently_of_log_path(tmp_path, monkeypatch):
    expected_ids = [episode_dict["episode_id"] for episode_dict in rb.open(COUNTER_LOGS / "flat" / "log")]
    monkeypatch.chdir(copy_counter_log("flat", tmp_path / "moved"))
    assert [episode_dict["episode_id"] for episode_dict in rb.open(".")] == expected_ids


def test_envlogger_source_opens_url():
    import fsspec

    fsspec.filesystem("memory").put(str(COUNTER_LOGS / "nested-sharded" / "log"), "/envlogger-log", recursive=True)
    assert rb.verify("memory://envlogger-log", COUNTER_LOGS / "nested-sharded" / "log")


def test_envlogger_source_rejects_single_file_path():
    with pytest.raises(rb.UsageError, match="Pass the directory"):
        rb.open(get_shard_file(COUNTER_LOGS / "flat" / "log"))


@pytest.mark.parametrize("extra_entry", ["notes.txt", "actor_2"])
def test_envlogger_overwrite_rejects_directory_with_other_entries(tmp_path, extra_entry):
    log = copy_counter_log("flat", tmp_path / "log")
    if extra_entry == "actor_2":
        copy_counter_log("flat", log / extra_entry)
    else:
        shutil.copy(__file__, log / extra_entry)
    with pytest.raises(rb.UsageError, match="contains files that are not part of a dataset"):
        rb.convert(datasets.make_counter_source(), log, "envlogger", overwrite=True)


def test_envlogger_sink_rejects_unknown_compression(tmp_path):
    with pytest.raises(rb.UsageError, match="zstd, brotli, snappy, none"):
        rb.convert(datasets.make_counter_source(), tmp_path / "log", "envlogger", compression="gzip")
