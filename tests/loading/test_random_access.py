"""Behavior of `samples()` that the oracle tests do not cover."""

import pickle

import numpy as np
import pytest

from tests.loading.datasets import add_noise_entry, list_all_step_ids, make_step_id_dataset


def collect_noise(samples):
    return [float(sample["noise"]) for sample in samples]


def test_samples_indexes_all_samples_regardless_of_actor():
    samples = make_step_id_dataset([2, 3]).steps(seed=0, actor=(1, 2), epochs=None).samples()
    assert [sample["action"] for sample in samples] == list_all_step_ids([2, 3])
    assert (len(samples), samples[-1]["action"], samples[np.int32(2)]["action"]) == (5, 1002, 1000)
    with pytest.raises(IndexError, match="index -6 is out of range for 5 samples"):
        samples[-6]


def test_samples_use_new_random_numbers_until_set_epoch():
    samples, other_samples = (
        make_step_id_dataset([4]).steps(seed=0, transform=add_noise_entry).samples() for _ in range(2)
    )
    assert len(set(collect_noise(samples) + collect_noise(samples))) == 8
    samples.set_epoch(1)
    other_samples.set_epoch(1)
    assert (
        collect_noise(samples)
        == collect_noise(other_samples.__getitems__([3, 2, 1, 0]))[::-1]
        == collect_noise(pickle.loads(pickle.dumps(other_samples)))
    )
    other_samples.set_epoch(2)
    assert len(set(collect_noise(samples) + collect_noise(other_samples))) == 8


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_samples_set_epoch_reaches_persistent_workers(start_method):
    torch = pytest.importorskip("torch")
    samples = make_step_id_dataset([4]).steps(seed=0, transform=add_noise_entry).samples()
    batches = torch.utils.data.DataLoader(
        samples, 4, num_workers=1, persistent_workers=True, multiprocessing_context=start_method
    )
    for epoch in range(2):
        samples.set_epoch(epoch)
        assert [batch["noise"].tolist() for batch in batches] == [collect_noise(samples)]


def test_samples_use_lru_episode_cache_if_data_exceeds_memory(monkeypatch):
    dataset, read_indices = make_step_id_dataset([10] * 3), []
    read_batch = dataset.source.read_batch
    samples = dataset.steps(fields="action", memory=2.5 * 11 * 48).samples()
    monkeypatch.setattr(
        dataset.source,
        "read_batch",
        lambda indices, *arguments: read_indices.extend(indices) or read_batch(indices, *arguments),
    )
    assert [samples[sample_index]["action"] for sample_index in (0, 10, 1, 20, 2, 11)] == [0, 1000, 1, 2000, 2, 1001]
    assert read_indices == [0, 1, 2, 1]
