"""The TensorFlow, PyTorch and Grain adapters return the same batches as NumPy iteration."""

import gc
import itertools
import weakref

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.episodes.schema import BYTES, TEXT, Field, flatten_tree, nest_by_path
from tests.loading.datasets import add_noise_entry, collect_step_ids, make_step_id_dataset
from tests.loading.oracle import assert_same_batches
from tests.support.datasets import make_random_source

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

MIXED_TYPE_FIELDS = {
    "observation/state": Field("float64", (2,)),
    "observation/camera": Field("uint8", (6, 8, 3), image=True, codec="png"),
    "observation/depth": Field("uint16", (2, 2)),
    "observation/objects": Field("float32", (None, 2)),
    "observation/text": Field(TEXT),
    "observation/blob": Field(BYTES),
    "action": Field("int64"),
    "reward": Field("float16"),
}
LOADER_FACTORIES = [
    lambda ds: ds.steps(4, seed=0, epochs=2),
    lambda ds: ds.transitions(4, seed=0, n_step=2, frame_stack=2, memory=5000, normalize="observation/state"),
    lambda ds: ds.windows(3, 4, seed=0, action_chunk=2, fields=["observation/camera", "action", "episode_id"]),
    lambda ds: ds.transitions(4, goals={"future": 1}, dtype="float32", channels_first=True, transform=add_noise_entry),
    lambda ds: rb.mix({"a": ds.steps(4, fields="action"), "b": ds.steps(4, weights=range(8))}, pad=True),
]


def to_numpy_batches(batches, fields):
    """Yield `batches` as NumPy arrays. TensorFlow represents text as bytes, and PyTorch as lists."""
    for batch in batches:
        arrays = {
            path: np.array(value, object if fields[path].is_string else None)
            for path, value in flatten_tree(batch).items()
        }
        for path in (path for path, field in fields.items() if field.dtype == TEXT):
            arrays[path] = np.frompyfunc(lambda value: value.decode() if isinstance(value, bytes) else value, 1, 1)(
                arrays[path]
            )
        yield nest_by_path(arrays)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.slow
@pytest.mark.parametrize("make_loader", LOADER_FACTORIES)
def test_to_tf_matches_numpy_batches(make_loader):
    loader = make_loader(rb.Dataset(make_random_source(MIXED_TYPE_FIELDS)))
    loader.set_epoch(0)
    assert_same_batches(to_numpy_batches(loader.to_tf().as_numpy_iterator(), loader.fields), loader)


@pytest.mark.slow
@pytest.mark.parametrize("worker_count", [0, 3])
@pytest.mark.parametrize("make_loader", LOADER_FACTORIES)
def test_to_torch_matches_numpy_batches(torch, make_loader, worker_count):
    loader = make_loader(rb.Dataset(make_random_source(MIXED_TYPE_FIELDS)))
    loader.set_epoch(0)
    batches = list(torch.utils.data.DataLoader(loader.to_torch(), batch_size=None, num_workers=worker_count))
    assert isinstance(batches[0]["action"], torch.Tensor)
    assert len(batches) == len(loader.to_torch())
    arrays = [
        nest_by_path(
            {path: value.numpy() if torch.is_tensor(value) else value for path, value in flatten_tree(batch).items()}
        )
        for batch in batches
    ]
    assert_same_batches(to_numpy_batches(arrays, loader.fields), loader)


def test_to_tf_does_not_overwrite_retained_tensors():
    loader = make_step_id_dataset([999] * 40).steps(seed=0, epochs=12)
    loader.set_epoch(0)
    retained_batches = [batch for batch_index, batch in enumerate(loader.to_tf()) if batch_index % 300 == 0]
    assert collect_step_ids(retained_batches) == collect_step_ids(itertools.islice(loader, 0, None, 300))


@pytest.mark.slow
def test_to_tf_returns_tf_dataset_with_static_shapes():
    import tensorflow as tf

    dataset = make_step_id_dataset([9, 9])
    assert dataset.windows(3, 4).to_tf().element_spec["action"] == tf.TensorSpec((None, 3), tf.int64)
    assert dataset.steps(4, epochs=None).to_tf().element_spec["action"].shape == (4,)
    loader = dataset.steps(4, seed=0, drop_remainder=True)
    batches = loader.to_tf()
    assert isinstance(batches, tf.data.Dataset)
    assert batches.element_spec["reward"] == tf.TensorSpec((4,), tf.float32)
    assert type(iter(batches)) is type(iter(tf.data.Dataset.range(1)))
    assert len(batches) == 4 and len(dataset.steps(4).to_tf()) == 5
    assert dataset.steps(epochs=None).to_tf().cardinality() == tf.data.INFINITE_CARDINALITY
    assert collect_step_ids(make_step_id_dataset([1]).steps(seed=0, actor=(0, 2), epochs=None).to_tf()) == []
    loader.set_epoch(0)
    assert collect_step_ids(batches.repeat(2)) == collect_step_ids(loader) * 2
    assert batches.reduce(0.0, lambda reward_sum, batch: reward_sum + tf.reduce_sum(batch["reward"])) == 16
    get_next_batch = tf.function(lambda iterator: next(iterator), autograph=False)
    assert collect_step_ids([get_next_batch(iter(batches))]) == collect_step_ids(loader)[:4]


@pytest.mark.slow
def test_state_dict_requires_batch_count_with_to_tf():
    loader = make_step_id_dataset([40]).steps(2, seed=0)
    batches = loader.to_tf().map(lambda batch: batch).prefetch(5)
    list(batches)
    later_step_ids = collect_step_ids(make_step_id_dataset([40]).steps(seed=0, epochs=3))[40:]
    assert collect_step_ids(itertools.islice(batches, 3)) == later_step_ids[:6]
    with pytest.raises(rb.UsageError, match=r"state_dict\(batches=n\)"):
        loader.state_dict()
    with pytest.raises(rb.UsageError, match=r"must be at most 20, .*; got 23"):
        loader.state_dict(batches=23)
    for consumed_count, expected in ((3, later_step_ids[6:40]), (20, later_step_ids[40:]), (0, later_step_ids[40:])):
        resumed_loader = make_step_id_dataset([40]).steps(2)
        batches = resumed_loader.to_tf()
        resumed_loader.load_state_dict(loader.state_dict(batches=consumed_count))
        assert collect_step_ids(batches) == expected


def test_to_tf_iterators_are_independent(monkeypatch):
    monkeypatch.setattr("rlds_builders.loading.loader._MIN_BATCH_BYTES", 8 << 20)
    batches = make_step_id_dataset([20, 21]).steps(2, seed=0, memory=1).to_tf()
    first_iterator = iter(batches)
    initial_batches = list(itertools.islice(first_iterator, 3))
    second_step_ids = collect_step_ids(batches)
    assert collect_step_ids([*initial_batches, *first_iterator]) + second_step_ids == collect_step_ids(
        make_step_id_dataset([20, 21]).steps(seed=0, memory=1, epochs=2)
    )


@pytest.mark.parametrize("memory", [1, "1GB"])
def test_to_tf_frees_episodes_with_last_iterator(monkeypatch, memory):
    monkeypatch.setattr("rlds_builders.loading.loader._MIN_BATCH_BYTES", 16 << 20)
    loader = make_step_id_dataset([50, 50]).steps(2, memory=memory)
    sampler_reference = weakref.ref(loader.stream)
    batches = iter(loader.to_tf().map(lambda batch: batch))
    del loader
    gc.collect()
    assert len(list(itertools.islice(batches, 9))) == 9
    del batches
    gc.collect()
    gc.collect()  # During the first collection, a read-ahead call still referenced the loader.
    assert sampler_reference() is None


@pytest.mark.slow
def test_to_tf_works_inside_flat_map():
    import tensorflow as tf

    loaders = [make_step_id_dataset([5]).steps(2, seed=0)]
    tf_dataset = tf.data.Dataset.range(2).flat_map(lambda _: loaders[0].to_tf())
    loaders.clear()
    gc.collect()
    assert collect_step_ids(tf_dataset) == collect_step_ids(make_step_id_dataset([5]).steps(seed=0, epochs=2))


@pytest.mark.slow
@pytest.mark.parametrize("has_persistent_workers", [False, True])
def test_to_torch_workers_resume_once_and_follow_set_epoch(torch, has_persistent_workers):
    loader = make_step_id_dataset([11, 12]).steps(2, memory=1)
    reference_loader = make_step_id_dataset([11, 12]).steps(epochs=3, memory=1, seed=loader.state_dict()["seeds"][0])
    first_epoch, second_epoch, third_epoch = np.reshape(collect_step_ids(reference_loader), (3, -1)).tolist()
    batches = torch.utils.data.DataLoader(
        loader.to_torch(), None, num_workers=2, persistent_workers=has_persistent_workers
    )
    assert [collect_step_ids(batches), collect_step_ids(batches)] == [first_epoch, second_epoch]
    with pytest.raises(rb.UsageError, match="read ahead"):
        loader.state_dict()
    loader.load_state_dict(loader.state_dict(batches=3))
    assert [collect_step_ids(batches), collect_step_ids(batches)] == [second_epoch[6:], third_epoch]
    loader.set_epoch(1)
    assert collect_step_ids(batches) == collect_step_ids(batches) == second_epoch


@pytest.mark.slow
def test_to_torch_supports_spawned_workers(torch, tmp_path):
    loader = rb.open(rb.convert(make_step_id_dataset([5, 6]), tmp_path / "data")).steps(3, seed=0)
    batches = torch.utils.data.DataLoader(loader.to_torch(), None, num_workers=1, multiprocessing_context="spawn")
    assert collect_step_ids(batches) + collect_step_ids(loader) == collect_step_ids(
        make_step_id_dataset([5, 6]).steps(seed=0, epochs=2)
    )


def test_dataset_is_valid_grain_source(tmp_path):
    grain = pytest.importorskip("grain")
    dataset = rb.open(rb.convert(make_step_id_dataset([1, 2, 3, 4]), tmp_path / "data"))
    lengths = grain.MapDataset.source(dataset).shuffle(seed=0).map(lambda episode: len(episode.steps["action"]))
    assert sorted(lengths.to_iter_dataset()) == [2, 3, 4, 5]
