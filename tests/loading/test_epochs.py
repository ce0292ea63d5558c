"""Each pass uses the next epoch's order, with every framework adapter."""

import itertools

import numpy as np
import pytest

import rlds_builders as rb
from tests.loading.datasets import collect_step_ids, list_all_step_ids, make_step_id_dataset

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

ACTION_COUNTS = [11, 12, 7]


def make_plain_loader(**options):
    return make_step_id_dataset(ACTION_COUNTS).steps(4, seed=0, **options)


def make_mixed_loader():
    return rb.mix([make_plain_loader(), make_step_id_dataset([20, 20], first_episode=5).steps(4, seed=1)])


def read_epoch(epoch_index, make_loader=make_plain_loader):
    loader = make_loader()
    loader.set_epoch(epoch_index)
    return collect_step_ids(loader)


def make_data_loader(loader, **options):
    return pytest.importorskip("torch").utils.data.DataLoader(loader.to_torch(), None, **options)


ADAPTERS = {
    "numpy": lambda loader: loader,
    "tf": lambda loader: loader.to_tf().prefetch(3),
    "torch": make_data_loader,
    "workers": lambda loader: make_data_loader(loader, num_workers=2),
    "persistent": lambda loader: make_data_loader(loader, num_workers=2, persistent_workers=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("make_loader", [make_plain_loader, make_mixed_loader])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_loader_advances_epoch_each_pass_until_set_epoch(adapter, make_loader):
    loader = make_loader()
    batches = ADAPTERS[adapter](loader)
    assert [collect_step_ids(batches) for _ in range(3)] == [
        read_epoch(epoch_index, make_loader) for epoch_index in range(3)
    ]
    loader.set_epoch(1)
    assert (
        collect_step_ids(batches)
        == collect_step_ids(batches)
        == read_epoch(1, make_loader)
        != read_epoch(0, make_loader)
    )


def test_loader_continues_with_new_epochs_after_multi_epoch_pass():
    loader = make_plain_loader(epochs=2)
    assert collect_step_ids(loader) + collect_step_ids(loader) == collect_step_ids(make_plain_loader(epochs=4))
    infinite_loader = make_plain_loader(epochs=None)
    orders = np.reshape([collect_step_ids(itertools.islice(infinite_loader, 15)) for _ in range(3)], (6, 30))
    assert len(np.unique(orders, axis=0)) == 6


def test_to_tf_repeat_advances_epochs():
    assert collect_step_ids(make_plain_loader().to_tf().repeat(3)) == collect_step_ids(make_plain_loader(epochs=3))


@pytest.mark.slow
@pytest.mark.parametrize("restored_batch_count", [0, 3])
def test_keras_fit_advances_epochs(restored_batch_count, recwarn):
    import keras
    import tensorflow as tf

    step_ids = []

    class RecordingModel(keras.Model):
        def train_step(self, batch):
            tf.numpy_function(lambda actions: step_ids.extend(actions.tolist()), [batch["action"]], [])
            return {}

    loader, previous_loader = make_plain_loader(), make_plain_loader()
    list(itertools.islice(previous_loader, restored_batch_count))
    loader.load_state_dict(previous_loader.state_dict())
    model = RecordingModel()
    model.compile(jit_compile=False)
    model.fit(loader.to_tf().prefetch(2), epochs=3, shuffle=False, verbose=0)
    assert step_ids == collect_step_ids(make_plain_loader(epochs=3))[4 * restored_batch_count :]
    assert restored_batch_count or not [warning for warning in recwarn if "ran out of data" in str(warning.message)]


@pytest.mark.parametrize("adapter", ["numpy", "torch"])
@pytest.mark.parametrize("batch_size", [4, 15])
def test_loader_peek_by_one_actor_keeps_actors_disjoint(adapter, batch_size):
    actor_loaders = [
        ADAPTERS[adapter](make_step_id_dataset(ACTION_COUNTS).steps(batch_size, seed=0, actor=(index, 2)))
        for index in range(2)
    ]
    for _ in range(3):
        iter(actor_loaders[0])
        next(iter(actor_loaders[0]))
        assert sorted(collect_step_ids(actor_loaders[0]) + collect_step_ids(actor_loaders[1])) == list_all_step_ids(
            ACTION_COUNTS
        )


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["tf", "workers", "persistent"])
def test_loader_read_ahead_keeps_actors_on_same_epoch_after_early_exit(adapter):
    actor_loaders = [ADAPTERS[adapter](make_plain_loader(actor=(index, 2))) for index in range(2)]
    next(iter(actor_loaders[0]))
    list(actor_loaders[1])
    assert sorted(collect_step_ids(actor_loaders[0]) + collect_step_ids(actor_loaders[1])) == list_all_step_ids(
        ACTION_COUNTS
    )


def test_loader_peek_keeps_restored_position_and_repeated_peeks_advance():
    loader, resumed_loader = make_plain_loader(), make_plain_loader()
    list(itertools.islice(loader, 2))
    resumed_loader.load_state_dict(loader.state_dict())
    next(iter(resumed_loader))
    assert collect_step_ids(resumed_loader) == read_epoch(0)[8:]
    assert [collect_step_ids([next(iter(resumed_loader))]) for _ in range(4)] == [
        read_epoch(epoch_index)[:4] for epoch_index in (1, 1, 2, 3)
    ]


@pytest.mark.parametrize("make_loader", [make_plain_loader, make_mixed_loader])
def test_state_dict_at_end_of_epoch_resumes_with_next_epoch(make_loader):
    loader, resumed_loader = make_loader(), make_loader()
    list(itertools.islice(loader, len(loader)))  # Like Lightning, which does not exhaust the iterator.
    resumed_loader.load_state_dict(loader.state_dict())
    assert collect_step_ids(resumed_loader) == collect_step_ids(loader) == read_epoch(1, make_loader)


def test_to_torch_order_is_independent_of_worker_count_and_seed():
    torch, loader = pytest.importorskip("torch"), make_plain_loader()
    for epoch_index, worker_count in enumerate([1, 3, 0, 2, 3]):
        generator = torch.Generator().manual_seed(0)
        assert collect_step_ids(make_data_loader(loader, num_workers=worker_count, generator=generator)) == read_epoch(
            epoch_index
        )


def test_cursor_resynchronizes_worker_that_missed_pass():
    cursor = make_plain_loader().cursor
    cursor.begin_pass(0, 2, worker_group_id=1)
    assert [cursor.begin_pass(worker_index, 2, worker_group_id=2).epoch for worker_index in range(2)] == [1, 1]


@pytest.mark.filterwarnings("ignore:.*memory budget fits about")
@pytest.mark.parametrize(
    "memory, order, expected",
    [
        ("1GB", "c4d3098786b3969f", [1, 31, 10, 21, 30, 12, 32, 2]),
        (600, "8e73b04beaaf8baf", [32, 2, 11, 21, 22, 12, 20, 10]),
    ],
)
def test_load_state_dict_resumes_state_of_previous_release(memory, order, expected):
    """`order` and `expected` are the results of release 0.2.0 for these episodes."""
    steps = {"observation": np.zeros((4, 1), np.float32), "reward": np.ones(3)}
    dataset = rb.from_episodes([steps | {"action": np.arange(3) + 10 * episode_index} for episode_index in range(4)])
    loader = dataset.transitions(4, memory=memory)
    loader.load_state_dict({"seeds": [1], "epoch": 0, "samples": 4, "order": order})
    assert collect_step_ids(loader) == expected
