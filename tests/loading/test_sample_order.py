"""Shuffling, actors, the memory budget and resuming."""

import itertools
import json
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlds_builders as rb
from rlds_builders.episodes import batch as batch_module
from rlds_builders.episodes.schema import Field
from rlds_builders.formats import sink
from tests.loading.datasets import add_noise_entry, collect_step_ids, list_all_step_ids, make_step_id_dataset
from tests.loading.oracle import assert_same_batches
from tests.support.cli_runner import build_subprocess_env
from tests.support.datasets import ALL_ENDINGS, make_random_source

action_count_lists = st.lists(st.integers(1, 30), min_size=1, max_size=9)
memory_budgets = st.sampled_from([1, 3000, "1GB"])


@given(action_count_lists, st.integers(1, 5), memory_budgets, st.booleans())
def test_actor_partitions_each_epoch_evenly(action_counts, actor_count, memory, shuffle):
    dataset, options = make_step_id_dataset(action_counts), {"seed": 3, "epochs": 2, "shuffle": shuffle}
    # Actors may have different memory budgets.
    actor_step_ids = [
        collect_step_ids(
            dataset.steps(4, actor=(actor_index, actor_count), memory=memory if actor_index else 2000, **options)
        )
        for actor_index in range(actor_count)
    ]
    assert max(map(len, actor_step_ids)) - min(map(len, actor_step_ids)) <= 2
    for epoch in (0, 1):
        epoch_step_ids = [np.split(np.array(step_ids), 2)[epoch] for step_ids in actor_step_ids]
        assert sorted(np.concatenate(epoch_step_ids)) == list_all_step_ids(action_counts)


@given(action_count_lists, st.integers(1, 5), st.booleans())
def test_equal_batches_drops_less_than_one_sample_per_actor(action_counts, actor_count, drop_remainder):
    options = {"seed": 0, "equal_batches": True, "drop_remainder": drop_remainder}
    loaders = [
        make_step_id_dataset(action_counts).steps(3, actor=(actor_index, actor_count), **options)
        for actor_index in range(actor_count)
    ]
    assert len({(len(loader), *(len(batch["action"]) for batch in loader)) for loader in loaders}) == 1
    assert len(loaders[0]) == len(list(loaders[0]))
    for loader in loaders:
        loader.set_epoch(0)
    step_ids = [step_id for loader in loaders for step_id in collect_step_ids(loader)]
    assert len(set(step_ids)) == len(step_ids) > sum(action_counts) - actor_count * (3 if drop_remainder else 1)


ACTOR_SCRIPT = """
import sys, rlds_builders as rb
loader = rb.open(sys.argv[1]).steps(4, seed=5, actor=(int(sys.argv[2]), 3))
print(*(step_id for batch in loader for step_id in batch["action"]))
assert not {"tensorflow", "tensorflow_datasets", "torch"} & set(sys.modules)
"""


@pytest.mark.slow
@pytest.mark.parametrize("action_counts", [[5, 1, 9, 30, 2, 2, 7], [4, 3]])
def test_actor_processes_cover_each_step_once(tmp_path, monkeypatch, action_counts):
    monkeypatch.setattr(sink, "MIN_TASK_COUNT", 1)
    path = rb.convert(make_step_id_dataset(action_counts), tmp_path / "data").path
    assert len(list(path.glob("*.tfrecord*"))) == 1
    commands = [[sys.executable, "-c", ACTOR_SCRIPT, path, str(index)] for index in range(3)]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, env=build_subprocess_env()) for command in commands]
    actor_step_ids = [process.communicate(timeout=120)[0].split() for process in processes]
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert sorted(int(step_id) for step_ids in actor_step_ids for step_id in step_ids) == list_all_step_ids(
        action_counts
    )
    assert all(actor_step_ids)


def test_loader_terminates_with_infinite_epochs_if_actor_has_no_samples():
    assert list(make_step_id_dataset([1]).steps(seed=0, actor=(0, 2), epochs=None)) == []


def test_shuffle_produces_distinct_permutation_for_each_seed_and_epoch():
    dataset = make_step_id_dataset([20] * 5)
    loaders = [
        dataset.steps(seed=0),
        dataset.steps(seed=1),
        dataset.steps(seed=2**32),
        dataset.steps(),
        dataset.steps(),
    ]
    orders = [collect_step_ids(loader) for loader in loaders]
    assert collect_step_ids(dataset.steps(7, seed=0)) == orders[0]
    orders.append(collect_step_ids(loaders[0]))
    assert collect_step_ids(dataset.steps(seed=0, epochs=2)) == orders[0] + orders[-1]
    assert len(set(map(tuple, orders))) == len(orders)
    assert all(sorted(order) == list_all_step_ids([20] * 5) for order in orders)


def test_loader_yields_partial_batch_only_at_end_of_pass():
    assert [len(batch["action"]) for batch in make_step_id_dataset([5]).steps(4, epochs=3)] == [4, 4, 4, 3]
    assert len(list(make_step_id_dataset([5]).steps(4, epochs=3, drop_remainder=True))) == 3
    assert {
        len(batch["action"]) for batch in itertools.islice(make_step_id_dataset([5]).steps(64, epochs=None), 200)
    } == {64}


def test_shuffle_mixes_many_episodes_per_batch_under_small_budget():
    dataset = make_step_id_dataset([100] * 203)
    for batch in dataset.steps(seed=0, memory=203 * 100 * 70 // 10, drop_remainder=True):
        assert len(set(batch["action"] // 1000)) >= 15


def test_loader_reads_dataset_once_if_it_fits_in_memory(monkeypatch):
    dataset = make_step_id_dataset([5, 5])
    loader = dataset.steps(epochs=3)
    first_pass_step_ids = sorted(collect_step_ids(loader))
    monkeypatch.setattr(dataset.source, "read_batch", None)
    assert sorted(collect_step_ids(loader)) == first_pass_step_ids


@pytest.mark.slow
def test_loader_stays_within_memory_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(batch_module, "BATCH_BYTES", 100_000)
    source = make_random_source({"action": Field("float32", (256,))}, ALL_ENDINGS * 50, [100] * 400)
    dataset = rb.open(rb.convert(source, tmp_path / "data").path)
    loader = dataset.steps(seed=0, epochs=3, memory="10MB")
    tracemalloc.start()
    sample_count = sum(len(batch["action"]) for batch in loader)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sample_count == 120_000
    assert peak_bytes < 10e6 + 7e6  # The episodes, plus the batches in flight.


@pytest.mark.slow
@pytest.mark.parametrize("memory", [900, "1GB"])
@pytest.mark.parametrize(
    "make_loader",
    [
        lambda ds, **options: ds.steps(4, **options),
        lambda ds, **options: ds.transitions(3, n_step=2, seed=1, actor=(1, 2), drop_remainder=True, **options),
        lambda ds, **options: ds.windows(3, 4, stride=2, **options),
        lambda ds, **options: rb.mix([ds.steps(5, **options), ds[2:].steps(5, **options)], [3, 2]),
        lambda ds, **options: ds.steps(4, weights=[1, 9, 0.3, 0, 2], transform=add_noise_entry, **options),
        lambda ds, **options: ds.transitions(4, goals={"future": 1, "random": 1}, seed=1, actor=(1, 2), **options),
        lambda ds, **options: rb.mix(
            {"a": ds.steps(9, fields="action", **options), "b": ds.steps(9, transform=add_noise_entry, **options)},
            pad=True,
        ),
    ],
)
def test_load_state_dict_resumes_at_any_position(make_loader, memory):
    dataset = make_step_id_dataset([5, 1, 9, 3, 7])
    loader = make_loader(dataset, epochs=2, memory=memory)
    states, batches = [loader.state_dict()], []
    for batch in loader:
        batches.append(batch)
        states.append(loader.state_dict())
    next_pass_batches = list(loader)
    for consumed_count, state in enumerate(states):
        assert len(json.dumps(state)) < 150
        resumed_loader = make_loader(dataset, epochs=2, memory=memory)
        resumed_loader.load_state_dict(json.loads(json.dumps(state)))
        assert resumed_loader.state_dict() == state
        assert_same_batches(resumed_loader, batches[consumed_count:])
        assert resumed_loader.state_dict() == states[-1]
        assert_same_batches(resumed_loader, next_pass_batches)


def test_set_epoch_with_same_epoch_keeps_restored_position():
    loader = make_step_id_dataset([8]).steps(2, seed=0)
    loader.set_epoch(3)
    batches = iter(loader)
    next(batches)
    resumed_loader = make_step_id_dataset([8]).steps(2, seed=0)
    resumed_loader.load_state_dict(loader.state_dict())
    resumed_loader.set_epoch(3)
    assert collect_step_ids(resumed_loader) == collect_step_ids(batches)


def test_load_state_dict_rejects_state_of_different_order():
    state = make_step_id_dataset([5, 5]).steps(seed=0).state_dict()
    for other_loader in (
        make_step_id_dataset([5, 6]).steps(),
        make_step_id_dataset([5, 5]).steps(seed=0, actor=(0, 2)),
        make_step_id_dataset([5, 5]).steps(memory=1),
        make_step_id_dataset([5, 5]).steps(shuffle=False),
        make_step_id_dataset([5, 5]).steps(weights=[1, 2]),
    ):
        with pytest.raises(rb.UsageError, match="different sample order"):
            other_loader.load_state_dict(state)
    with pytest.raises(rb.UsageError, match="state_dict"):
        make_step_id_dataset([5]).steps().load_state_dict({"step": 3})


def test_loader_is_picklable():
    loader = make_step_id_dataset([5, 5]).steps(3)
    list(loader)
    assert collect_step_ids(pickle.loads(pickle.dumps(loader))) == collect_step_ids(loader)
