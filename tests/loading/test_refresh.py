"""`Loader.refresh` on a dataset that is being recorded."""

import itertools
import warnings

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.rlds.source import RldsSource
from tests.loading.datasets import add_noise_entry, collect_step_ids, list_all_step_ids, make_step_id_dataset
from tests.loading.oracle import assert_same_batches


@pytest.fixture
def path(tmp_path):
    return tmp_path / "live"


@pytest.fixture
def record_episode(path):
    """A function that appends an episode with three actions and step IDs as values. Two episodes already exist."""
    episode_indices = itertools.count()
    with rb.EpisodeWriter(path, durable=False) as writer:

        def add_episode(**extra_fields):
            step_ids = 1000 * next(episode_indices) + np.arange(4)
            steps = {"observation": step_ids.astype(np.float32), "action": step_ids[:-1], "reward": np.ones(3)}
            writer.add_episode(steps | extra_fields, truncated=True)

        add_episode.checkpoint = writer.checkpoint
        add_episode()
        add_episode()
        yield add_episode


@pytest.mark.parametrize("memory", [1, "1GB"])
def test_refresh_matches_new_loader_with_previous_statistics(path, record_episode, memory):
    options = {"seed": 0, "n_step": 2, "returns_to_go": True, "goals": {"random": 1}, "transform": add_noise_entry}
    options |= {"normalize": True, "memory": memory, "fields": "episode_id"}
    loader = rb.open(path).transitions(4, **options)
    list(loader)
    assert loader.refresh() == 0
    record_episode()
    record_episode.checkpoint()
    record_episode()
    assert loader.refresh() == 2
    new_loader = rb.open(path).transitions(4, stats=loader.stats, **options)
    new_loader.load_state_dict(loader.state_dict())
    assert len(loader) == 3
    assert_same_batches(loader, new_loader)
    assert loader.stats["observation"].count == 8


def test_refresh_loads_only_new_episodes(path, record_episode, monkeypatch):
    loader, read_indices = rb.open(path).steps(transform=add_noise_entry), []
    list(loader)
    read_batch = RldsSource.read_batch

    def track_read_batch(self, indices, schema, threads):
        read_indices.extend(indices if schema.steps else [])
        return read_batch(self, indices, schema, threads)

    monkeypatch.setattr(RldsSource, "read_batch", track_read_batch)
    for episode_count in (3, 4):
        record_episode()
        loader.refresh()
        assert sorted(collect_step_ids(loader)) == list_all_step_ids([3] * episode_count)
        record_episode.checkpoint()
    assert read_indices == [2, 3]


def test_refresh_continues_infinite_pass_with_new_episodes_and_resumes(path, record_episode):
    loader = rb.open(path).steps(3, epochs=None)
    batches = iter(loader)
    for episode_count in (3, 4):
        record_episode()
        next(batches)
        loader.refresh()
        assert sorted(collect_step_ids(itertools.islice(batches, episode_count))) == list_all_step_ids(
            [3] * episode_count
        )
    resumed_loader = rb.open(path).steps(3, epochs=None)
    resumed_loader.load_state_dict(loader.state_dict())
    assert collect_step_ids(itertools.islice(resumed_loader, 5)) == collect_step_ids(itertools.islice(batches, 5))


def test_refresh_does_not_change_current_finite_pass(path, record_episode):
    loader, batches = rb.open(path).steps(2), []
    for batch in loader:
        batches.append(batch)
        record_episode()
        loader.refresh()
    assert sorted(collect_step_ids(batches)) == list_all_step_ids([3] * 2)
    assert sorted(collect_step_ids(loader)) == list_all_step_ids([3] * 5)


def test_refresh_keeps_actors_disjoint(path, record_episode):
    loaders = [rb.open(path).steps(2, seed=0, actor=(index, 2)) for index in range(2)]
    list(map(list, loaders))
    record_episode()
    assert [loader.refresh() for loader in loaders] == [1, 1]
    assert sorted(collect_step_ids(loaders[0]) + collect_step_ids(loaders[1])) == list_all_step_ids([3] * 3)


def test_refresh_updates_refreshable_loader_of_mixture(path, record_episode):
    mixed_loader = rb.mix(
        [make_step_id_dataset([3], first_episode=9).steps(6, epochs=None), rb.open(path).steps(6, epochs=None)]
    )
    record_episode()
    assert mixed_loader.refresh() == 1
    assert set(collect_step_ids(itertools.islice(mixed_loader, 3))) == {*list_all_step_ids([3] * 3), 9000, 9001, 9002}


def test_refresh_reloads_replaced_dataset(path):
    loader = rb.open(rb.convert(make_step_id_dataset([2]), path)).steps(shuffle=False)
    list(loader)
    rb.convert(make_step_id_dataset([2, 2], first_episode=5), path, overwrite=True)
    loader.refresh()
    assert collect_step_ids(loader) == [5000, 5001, 6000, 6001]


@pytest.mark.filterwarnings("ignore:.*memory budget fits about")
@pytest.mark.parametrize("memory", [1, "1GB"])
@pytest.mark.parametrize("added_fields", [{"speed": np.ones(4)}, {"reward": np.full(3, 0.1)}], ids=["field", "float64"])
def test_refresh_keeps_fields_after_schema_promotion(path, record_episode, added_fields, memory):
    loader = rb.open(path).steps(memory=memory)
    batch_keys = list(next(iter(loader)))
    for episode_count, extra_fields in ((3, added_fields), (4, {})):
        record_episode(**extra_fields)
        assert loader.refresh() == 1
        assert list(next(iter(loader))) == batch_keys
        assert sorted(collect_step_ids(loader)) == list_all_step_ids([3] * episode_count)
    assert loader.to_arrays()["reward"][6] == added_fields.get("reward", [1.0])[0]


def test_refresh_keeps_float_dtype_and_warns_once(path, record_episode):
    loader = rb.open(path).steps()
    record_episode(observation=np.full(4, 0.1))
    with pytest.warns(UserWarning, match="field observation is stored with a wider dtype"):
        assert loader.refresh() == 1
    record_episode()
    with warnings.catch_warnings(action="error"):
        assert loader.refresh() == 1
    observations = loader.to_arrays()["observation"]
    assert (observations.dtype, observations[6]) == (np.float32, np.float32(0.1))


def test_refresh_rejects_fractions_in_integer_field_and_loader_continues(path, record_episode):
    loader = rb.open(path).steps()
    record_episode(action=np.full(3, 0.5))
    with pytest.raises(rb.UsageError, match="field action: expected int64 as before the refresh, found float64"):
        loader.refresh()
    assert sorted(collect_step_ids(loader)) == list_all_step_ids([3] * 2)


def test_refresh_rejects_sliced_or_weighted_loader(path, record_episode):
    for loader in (rb.open(path)[:1].steps(), rb.open(path).steps(weights=[1, 2])):
        with pytest.raises(rb.UsageError, match="open the dataset again"):
            loader.refresh()


@pytest.mark.parametrize("split", ["train[:80%]", "train[:4]", "train[1:]", "val+train[-1:]"])
def test_refresh_rejects_sliced_split_and_loader_keeps_its_episodes(path, split):
    rb.convert(make_step_id_dataset([2] * 6).with_splits({"train": 5, "val": 1}), path)
    loader = rb.open(path, split=split).steps()
    expected = sorted(collect_step_ids(loader))
    rb.append(make_step_id_dataset([2] * 5, first_episode=6), path)
    with pytest.raises(rb.UsageError, match=r"slice \(also in split=\)"):
        loader.refresh()
    assert rb.mix([loader, rb.open(path).steps()]).refresh() == 0
    assert sorted(collect_step_ids(loader)) == expected


@pytest.mark.parametrize("split, expected", [(None, {0, 1, 4}), ("train", {0, 1, 4}), ("train+val", {0, 1, 2, 4})])
def test_refresh_supports_unsliced_splits(path, split, expected):
    rb.convert(make_step_id_dataset([2] * 4).with_splits({"train": 2, "val": 1, "test": 1}), path)
    loader = rb.open(path, split=split).steps()
    rb.append(make_step_id_dataset([2], first_episode=4), path)
    assert loader.refresh() == 1
    assert {step_id // 1000 for step_id in collect_step_ids(loader)} == expected


@pytest.mark.parametrize("split", [None, "train"])
def test_refresh_rejects_rewritten_dataset_with_validation_split(path, split):
    rb.convert(make_step_id_dataset([2] * 3).with_splits({"train": 2, "val": 1}), path)
    loader = rb.open(path, split=split).steps()
    list(loader)
    rb.convert(make_step_id_dataset([2] * 4).with_splits({"train": 3, "val": 1}), path, overwrite=True)
    with pytest.raises(rb.UsageError, match="was rewritten after it was opened"):
        loader.refresh()
    assert sorted(collect_step_ids(loader)) == list_all_step_ids([2] * 2)
