"""Merging and appending datasets."""

import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import tensorflow_datasets as tfds

import rlds_builders as rb
from rlds_builders.episodes.headers import RECORDED
from rlds_builders.rlds import append_sink
from rlds_builders.rlds.shards import Shard
from rlds_builders.rlds.sink import RldsSink
from rlds_builders.testing import assert_same_batches, assert_source_contract
from tests.support.cli_runner import run_cli
from tests.support.datasets import FLAT_FIELDS, make_random_source, read_all_episodes
from tests.support.flat_files import make_flat_arrays, save_arrays
from tests.support.stock_tfds import read_with_tfds


def make_four_episodes(seed=0, **options):
    return rb.Dataset(make_random_source(endings=[(RECORDED, True, False)] * 4, seed=seed, **options))


def make_env_metadata(name, **kwargs):
    return {"env_spec": json.dumps({"id": name, "kwargs": kwargs})}


def list_field_values(dataset, name):
    return [episode[name] for episode in dataset]


def list_observations(*datasets):
    return [episode.steps["observation"].tolist() for dataset in datasets for episode in dataset]


@pytest.fixture
def dataset_paths(tmp_path):
    return [rb.convert(make_four_episodes(seed), tmp_path / name).path for seed, name in enumerate("ab")]


def build_third_party_dataset(directory, last_reward):
    """Build two episodes in two shards with stock TFDS, and return the version directory."""

    class ThirdPartyBuilder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        name, VERSION = "others", tfds.core.Version("1.0.0")

        def _info(self):
            steps = {"observation": np.float64, "reward": np.float32, "is_first": np.bool_}
            features = tfds.features.FeaturesDict({"steps": tfds.features.Dataset(steps)})
            return tfds.core.DatasetInfo(builder=self, features=features, citation="Someone")

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            for key in range(2):
                yield key, {"steps": {"observation": [key, 1.0], "reward": [1, last_reward], "is_first": [True, False]}}

    config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=2)
    ThirdPartyBuilder(data_dir=directory).download_and_prepare(download_config=config)
    return directory / "others/1.0.0"


def test_merge_and_append_require_force_for_different_environments(tmp_path):
    paths = [
        rb.convert(make_four_episodes(metadata=make_env_metadata(name)), tmp_path / name[:4].lower()).path
        for name in ("HalfCheetah", "Walker2d")
    ]
    for command, arguments in (("merge", [*paths, tmp_path / "both"]), ("append", paths[::-1])):
        cli_result = run_cli(command, *arguments)
        assert cli_result.exit_code == 1
        assert all(word in cli_result.stderr for word in ("HalfCheetah", "Walker2d", "--force"))
        assert len(rb.open(paths[0])) == 4
        assert run_cli(command, *arguments, "--force").exit_code == 0
    assert rb.open(tmp_path / "both").metadata == {
        "merged": [make_env_metadata("HalfCheetah"), make_env_metadata("Walker2d")]
    }
    assert rb.open(paths[0]).metadata == make_env_metadata("HalfCheetah") | {
        "appended": [make_env_metadata("Walker2d")]
    }


@pytest.mark.parametrize(
    ("first_metadata", "second_metadata", "is_compatible"),
    [
        (make_env_metadata("Ant", render_mode="human"), make_env_metadata("Ant"), True),
        (make_env_metadata("Ant"), {}, True),
        (make_env_metadata("Ant"), {"environment": "Ant"}, True),
        (make_env_metadata("Ant", gravity=1), make_env_metadata("Ant", gravity=2), False),
        (make_env_metadata("Ant", gravity=1), make_env_metadata("Ant"), False),
        ({"merged": [{}, make_env_metadata("Ant")]}, {"environment": "Hopper"}, False),
        ({"env_args": '{"env_name": "Lift"}'}, {"env_args": {"env_name": "Can"}}, False),
        ({"action_space": '{"n": 2, "start": 0}'}, {"action_space": '{"start":0,"n":2}'}, True),
        ({"action_space": '{"n": 2}'}, {"action_space": '{"n": 3}'}, False),
    ],
)
def test_merge_compares_environments(first_metadata, second_metadata, is_compatible):
    if is_compatible:
        assert (
            len(rb.merge(make_four_episodes(metadata=first_metadata), make_four_episodes(metadata=second_metadata)))
            == 8
        )
    else:
        with pytest.raises(rb.DataError, match="force=True"):
            rb.merge(make_four_episodes(metadata=first_metadata), make_four_episodes(metadata=second_metadata))


def test_merge_renumbers_filtered_episodes(dataset_paths, tmp_path):
    first_dataset, second_dataset = map(rb.open, dataset_paths)
    merged_dataset = rb.open(
        rb.convert(
            rb.merge([first_dataset.filter(lambda episode: episode["episode_index"] % 2), second_dataset]),
            tmp_path / "merged",
        )
    )
    assert list_field_values(merged_dataset, "episode_index") == list(range(6))
    assert list_field_values(merged_dataset, "episode_id") == [
        f"episode-{suffix}" for suffix in (1, 3, 0, "1#2", 2, "3#2")
    ]
    actual, expected = read_all_episodes(merged_dataset[:2].source), read_all_episodes(first_dataset[1::2].source)
    for batch in (actual, expected):
        del batch.episode["episode_index"]
    assert_same_batches(actual, expected)
    assert_source_contract(merged_dataset.source)


def test_merge_does_not_reencode_records(dataset_paths, tmp_path, monkeypatch):
    monkeypatch.setattr("rlds_builders.rlds.shards.ShardWriter.write_batch", None)
    nested_merge = rb.merge(rb.merge(dataset_paths)[::-1], dataset_paths[0])
    episodes = read_with_tfds(rb.convert(nested_merge, tmp_path / "nested"))
    assert [episode["steps"]["observation"].tolist() for episode in episodes] == list_observations(nested_merge)
    assert [episode["episode_index"] for episode in episodes] == list(range(12))
    assert [episode["episode_id"].decode() for episode in episodes] == list_field_values(nested_merge, "episode_id")
    assert len(set(list_field_values(nested_merge, "episode_id"))) == 12
    assert rb.append(dataset_paths[1], dataset_paths[0]).total == 8


def test_merge_and_append_read_only_the_copied_records(dataset_paths, tmp_path, monkeypatch):
    half_paths = [
        rb.convert(rb.open(path)[::2], tmp_path / f"half_{dataset_index}").path
        for dataset_index, path in enumerate(dataset_paths)
    ]
    with rb.EpisodeWriter(half_paths[1]) as writer:
        writer.add_episode({key: make_four_episodes()[0].steps[key] for key in ("observation", "action", "reward")})
    read_indices, read_records = [], Shard.read_records
    monkeypatch.setattr(
        Shard, "read_records", lambda shard, indices: read_indices.extend(indices) or read_records(shard, indices)
    )
    merged_path = rb.convert(rb.merge(half_paths), tmp_path / "merged", workers=1).path
    assert len(read_indices) == 5
    rb.append(half_paths[0], merged_path, workers=1)
    assert len(read_indices) == 7
    assert_source_contract(rb.open(merged_path).source)


def test_merge_reads_ids_that_shard_index_lacks(dataset_paths):
    expected = list_field_values(rb.merge(dataset_paths), "episode_id")
    for shard in rb.open(dataset_paths[1]).source.shards["train"][1:]:
        replace(shard, packed_ids=None).save_index()
    assert list_field_values(rb.merge(dataset_paths), "episode_id") == expected


def test_merge_keeps_episodes_without_endings_separate(tmp_path):
    paths = [save_arrays(tmp_path / f"{name}.hdf5", make_flat_arrays([0, 0, 0])) for name in "ab"]
    assert run_cli("merge", *paths, tmp_path / "both.hdf5", "--to", "d4rl").exit_code == 0
    assert [len(episode) for episode in rb.open(tmp_path / "both.hdf5")] == [3, 3]


def test_merge_rejects_different_fields_even_with_force():
    with pytest.raises(rb.DataError, match=r"steps/action: expected float32 \(2,\) as in memory, found float32 \(3,\)"):
        rb.merge(
            make_four_episodes(),
            make_four_episodes(fields=FLAT_FIELDS | {"action": rb.Field("float32", (3,))}),
            force=True,
        )


def test_merge_fills_mask_that_one_dataset_lacks(tmp_path):
    unmasked_dataset = make_four_episodes().map(lambda episode: {"steps": episode.steps, "score": 1})
    masked_dataset = make_four_episodes(1).map(
        lambda episode: {"steps": episode.steps, "score": episode["episode_index"] or None}
    )
    rb.append(masked_dataset, rb.convert(unmasked_dataset, tmp_path / "grown"))
    for dataset in (rb.merge(unmasked_dataset, masked_dataset), rb.open(tmp_path / "grown")):
        assert list_field_values(dataset, "present/score") == [True] * 4 + [False, True, True, True]
        assert_source_contract(dataset.source)


def test_append_matches_merge_and_modifies_no_existing_shard(dataset_paths, tmp_path, monkeypatch):
    monkeypatch.setattr(append_sink, "_MAX_SINGLE_SHARD_BYTES", 0)
    d4rl_path = rb.convert(make_four_episodes(2), tmp_path / "c.hdf5", to="d4rl").path
    merge_conversion = rb.convert(rb.merge(*dataset_paths, d4rl_path), tmp_path / "merged")
    modification_times = {path: path.stat().st_mtime_ns for path in dataset_paths[0].glob("*.tfrecord*")}
    assert (
        "Added 8 episodes"
        in run_cli("append", dataset_paths[1], d4rl_path, dataset_paths[0].parent, "--workers", 2).stdout
    )
    assert rb.verify(merge_conversion, dataset_paths[0]).differences == []
    assert modification_times == {path: path.stat().st_mtime_ns for path in modification_times}
    assert len({episode["episode_id"] for episode in read_with_tfds(dataset_paths[0])}) == 12


def test_append_after_filter_exports_in_order(tmp_path):
    target = rb.convert(make_four_episodes()[2:], tmp_path / "grown", shuffle=3)
    rb.append(make_four_episodes(1), target, into="val")
    dataset = rb.open(target)
    assert dataset.splits == {"train": 2, "val": 4}
    assert sorted(list_field_values(dataset, "episode_index")) == [2, 3, 4, 5, 6, 7]
    assert list_observations(rb.open(rb.convert(target, tmp_path / "flat.hdf5", to="d4rl"))) == list_observations(
        make_four_episodes()[2:], make_four_episodes(1)
    )


def test_append_rewrites_non_rlds_target(tmp_path):
    target = rb.convert(make_four_episodes(), tmp_path / "a.hdf5", to="d4rl")
    rb.append(make_four_episodes(1), target)
    assert list_observations(rb.open(target)) == list_observations(make_four_episodes(), make_four_episodes(1))


def test_append_rejects_target_with_extra_files_or_checksums(dataset_paths, tmp_path):
    target = rb.convert(make_four_episodes(), tmp_path / "root/four-v0", to="minari").path
    assert rb.append(make_four_episodes(1), target).total == 8
    (target / "README.md").write_text("mine")
    with pytest.raises(rb.UsageError, match=r"README\.md"):
        rb.append(make_four_episodes(1), target)
    rb.push(dataset_paths[0], tmp_path / "shared/a")
    with pytest.raises(rb.UsageError, match="was pushed"):
        rb.append(dataset_paths[1], tmp_path / "shared/a")


def test_append_is_atomic(dataset_paths, tmp_path, monkeypatch):
    snapshots, replace = [], os.replace

    def copy_and_replace(*paths):
        snapshots.append(shutil.copytree(dataset_paths[0].parent, tmp_path / f"m{len(snapshots)}/a"))
        replace(*paths)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_and_replace)
        rb.append(dataset_paths[1], dataset_paths[0])
    snapshots.append(dataset_paths[0])
    assert {len(rb.open(snapshot)) for snapshot in snapshots} == {4, 8}
    for snapshot in snapshots:
        if len(rb.open(snapshot)) == 4:
            assert rb.verify(make_four_episodes(), snapshot)
            rb.append(dataset_paths[1], snapshot)
        assert rb.verify(snapshot, dataset_paths[0])


def test_append_leaves_target_unchanged_when_interrupted(dataset_paths, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    original_contents = {path: path.read_bytes() for path in dataset_paths[0].rglob("*") if path.is_file()}
    monkeypatch.setattr(RldsSink, "write_part", raise_interrupt)
    assert run_cli("append", dataset_paths[1], dataset_paths[0]).exit_code == 130
    assert original_contents == {path: path.read_bytes() for path in dataset_paths[0].rglob("*") if path.is_file()}


def with_finer_observations(episode):
    episode.steps["observation"] += 2.0**-40
    return episode


def test_merge_and_append_handle_third_party_datasets(tmp_path):
    unpadded_path, padded_path = (
        build_third_party_dataset(tmp_path / "real", 1.0),
        build_third_party_dataset(tmp_path / "padded", 0.0),
    )
    with pytest.raises(rb.DataError, match="last steps that are padding"):
        rb.merge(unpadded_path, padded_path)
    merge_conversion = rb.convert(rb.merge(unpadded_path, unpadded_path), tmp_path / "merged")
    assert tfds.builder_from_directory(str(merge_conversion.path)).info.citation == "Someone"
    with pytest.raises(rb.Error, match="float64 stored as float32"):
        rb.append(rb.open(unpadded_path).map(with_finer_observations), unpadded_path)
    rb.append(unpadded_path, unpadded_path)
    assert len(read_with_tfds(unpadded_path)) == 4
    assert rb.verify(unpadded_path, merge_conversion).differences == []
    suffixes = sorted(path.suffix for path in unpadded_path.glob("*.tfrecord*"))
    assert suffixes == [f".tfrecord-{index:05}-of-00002" for index in range(3)]


def test_merge_keeps_bounds_only_if_all_datasets_agree():
    def make_bounded_dataset(bounds):
        dataset = make_four_episodes()
        dataset.schema.steps["action"] = dataset.schema.steps["action"].replace(bounds=bounds)
        return dataset

    assert rb.merge(make_bounded_dataset((-1, 1)), make_bounded_dataset((-1, 1))).schema.steps["action"].bounds == (
        -1,
        1,
    )
    assert rb.merge(make_bounded_dataset((-1, 1)), make_bounded_dataset((-9, 9))).schema.steps["action"].bounds is None


def test_merge_loaders_read_explicitly_selected_splits(tmp_path):
    def count_steps(dataset):
        return sum(len(batch["reward"]) for batch in dataset.steps(batch_size=64, seed=0))

    path = rb.convert(make_four_episodes().with_splits({"train": 2, "val": 2}), tmp_path / "partitioned")
    train_dataset, val_dataset = rb.open(path, split="train"), rb.open(path, split="val")
    assert count_steps(rb.merge(train_dataset, val_dataset)) == count_steps(train_dataset) + count_steps(val_dataset)
    assert count_steps(rb.merge(make_four_episodes(), val_dataset)) == count_steps(make_four_episodes()) + count_steps(
        val_dataset
    )
    assert count_steps(rb.merge(path, train_dataset)) == 2 * count_steps(train_dataset)


class LoadCountingSource(rb.RolloutSource):
    """A source of twelve episodes that logs its loads. Those at `irregular_indices` also have `extra_fields`."""

    def __init__(self, path, irregular_indices=(), **extra_fields):
        super().__init__(path)
        self.irregular_indices, self.extra_fields, self.loaded_indices = irregular_indices, extra_fields, []
        self.guess_schema(
            rb.Schema({}), rb.list_episodes(np.full(12, 100), np.array(list(map(str, range(12))), object))
        )

    def __len__(self):
        return 12

    def load(self, index, schema):
        self.loaded_indices.append(index)
        steps = {"observation": np.full(3, index, np.float32), "action": np.ones(2, np.float32)}
        return rb.Rollout(
            str(index), 3, RECORDED, steps | (self.extra_fields if index in self.irregular_indices else {})
        )


def test_merge_reads_each_episode_once_with_guessed_schemas(tmp_path):
    (directory := tmp_path / "source").mkdir()
    sources = [LoadCountingSource(directory), LoadCountingSource(directory)]
    for source in sources:
        source.loaded_indices.clear()
    merged_dataset = rb.open(rb.convert(rb.merge(sources), tmp_path / "merged", workers=1))
    assert [sorted(source.loaded_indices) for source in sources] == [list(range(12))] * 2
    assert list_field_values(merged_dataset, "episode_id")[11:14] == ["11", "0#2", "1#2"]
    assert list_field_values(merged_dataset, "episode_index") == list(range(24))


@pytest.mark.parametrize("irregular_index", [0, 9])
def test_merge_keeps_fields_that_only_later_episodes_have(irregular_index, tmp_path):
    extra_fields = {"observation": np.full(3, 0.1), "rare": np.arange(3)}
    (directory := tmp_path / "source").mkdir()
    sources = [
        LoadCountingSource(directory, [irregular_index], **extra_fields),
        LoadCountingSource(directory, [10], **extra_fields),
    ]
    merged_dataset = rb.open(rb.convert(rb.merge(sources), tmp_path / "merged"))
    assert [index for index, episode in enumerate(merged_dataset) if episode.steps["present"]["rare"].any()] == [
        irregular_index,
        22,
    ]
    assert merged_dataset[22].steps["observation"].tolist() == [0.1] * 3
    assert_source_contract(rb.merge(sources).source)


def test_merge_rejects_late_field_that_only_one_dataset_has(tmp_path):
    (directory := tmp_path / "source").mkdir()
    with pytest.raises(rb.DataError, match="field steps/rare: expected no such field"):
        rb.convert(
            rb.merge(LoadCountingSource(directory), LoadCountingSource(directory, [10], rare=np.arange(3))),
            tmp_path / "merged",
        )
    assert not (tmp_path / "merged").exists()
