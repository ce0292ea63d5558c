"""Sources of randomness other than the sample order: transforms, weights, goals and a random `map`."""

import threading
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlds_builders as rb
from rlds_builders.episodes.headers import FILLER
from rlds_builders.episodes.schema import TEXT, Field
from tests.loading import oracle
from tests.loading.datasets import add_noise_entry, collect_step_ids, list_all_step_ids, make_step_id_dataset
from tests.loading.oracle import assert_same_samples, iter_samples
from tests.support.datasets import make_random_source

memory_budgets = st.sampled_from([1, 1000, "1GB"])
CAMERA = Field("uint8", (6, 8, 3), image=True, codec="png")


def concatenate_entry(batches, name):
    return np.concatenate([batch[name] for batch in batches])


@pytest.mark.parametrize("memory", [1, "1GB"])
def test_transform_matches_oracle_and_runs_on_background_threads(memory):
    dataset, threads = rb.Dataset(make_random_source({"observation": CAMERA, "note": Field(TEXT)})), []

    def crop_observation(sample, rng):
        threads.append(threading.current_thread())
        return {"pixels": sample["observation"][:, 1:5] / 255, "words": {"loud": sample["note"] + "!"}}

    loader = dataset.steps(
        5, shuffle=False, memory=memory, transform=crop_observation, channels_first=True, dtype="float32"
    )
    assert loader.fields == {"pixels": Field("float32", (3, 4, 8)), "words/loud": Field(TEXT)}
    threads.clear()
    expected = [
        {"pixels": np.float32(np.moveaxis(step["observation"][1:5], -1, 0) / 255), "words/loud": step["note"] + "!"}
        for step in oracle.iter_steps(dataset)
    ]
    assert_same_samples(iter_samples(loader), expected)
    assert len(threads) == len(expected) and threading.current_thread() not in threads


def test_transform_rng_is_per_sample_and_independent_of_batch_size():
    def collect_noise(batch_size=4, **options):
        return concatenate_entry(
            make_step_id_dataset([9, 11]).steps(batch_size, transform=add_noise_entry, epochs=2, **options), "noise"
        ).tolist()

    assert collect_noise(seed=1) == collect_noise(7, seed=1)
    actor_noise = [value for actor_index in range(2) for value in collect_noise(seed=1, actor=(actor_index, 2))]
    assert len(set(actor_noise + collect_noise(seed=2))) == 80


def test_transform_receives_unpadded_copy_of_sample():
    def scale_points(sample, rng):
        sample["points"] *= 2
        return sample | {"count": len(sample["points"])}

    dataset = rb.Dataset(make_random_source({"points": Field("int64", (None, 2))}))
    loader, original_arrays = dataset.steps(shuffle=False, transform=scale_points), dataset.steps().to_arrays()
    for batch in (*loader, *loader):
        np.testing.assert_array_equal(batch["count"], original_arrays["shapes"]["points"][:, 0])
        np.testing.assert_array_equal(batch["points"], 2 * original_arrays["points"])


def test_transform_receives_variable_size_images_channels_first():
    dataset = rb.Dataset(make_random_source({"observation": CAMERA.replace(shape=(None, None, 3))}))
    loader = dataset.steps(
        channels_first=True, transform=lambda sample, rng: sample | {"seen": sample["observation"].shape}
    )
    actual, original_arrays = loader.to_arrays(), dataset.steps().to_arrays()
    np.testing.assert_array_equal(actual["observation"], np.moveaxis(original_arrays["observation"], -1, 1))
    for shapes in (actual["seen"], actual["shapes"]["observation"]):
        np.testing.assert_array_equal(shapes, original_arrays["shapes"]["observation"][:, [2, 0, 1]])


@pytest.mark.parametrize(
    "later_result, message",
    [
        ({"y": 1}, "entries y; expected the entries x"),
        ({"x": [1]}, r"entry x is int64 \(1,\)"),
        ({"x": 0.5}, "expected int64, as for"),
    ],
)
def test_transform_rejects_inconsistent_results(later_result, message):
    with pytest.raises(rb.UsageError, match=message):
        list(
            make_step_id_dataset([3]).steps(
                transform=lambda sample, rng: later_result if sample["action"] else {"x": 1}
            )
        )


@given(
    st.lists(st.tuples(st.integers(1, 12), st.sampled_from([0, 0.1, 1, 1, 7])), min_size=1, max_size=7).filter(
        lambda episodes: any(weight for _, weight in episodes)
    ),
    st.integers(1, 3),
    memory_budgets,
)
def test_weights_produce_expected_sample_counts_across_actors(episodes, actor_count, memory):
    action_counts, weights = zip(*episodes, strict=True)
    dataset, sample_weights = make_step_id_dataset(action_counts), np.repeat(weights, action_counts)
    expected_counts = sample_weights / sample_weights.sum() * np.count_nonzero(sample_weights)
    single_actor_counts = Counter(collect_step_ids(dataset.steps(4, weights=weights, seed=0)))
    actual_counts = np.array([single_actor_counts[step_id] for step_id in list_all_step_ids(action_counts)])
    assert actual_counts.sum() == np.count_nonzero(sample_weights)
    assert (np.floor(expected_counts + 1e-4) - 1e-3 <= actual_counts).all() and (
        actual_counts <= np.ceil(expected_counts - 1e-4)
    ).all()
    loaders = [
        dataset.steps(3, weights=weights, seed=0, actor=(actor_index, actor_count), memory=memory)
        for actor_index in range(actor_count)
    ]
    assert Counter(step_id for loader in loaders for step_id in collect_step_ids(loader)) == single_actor_counts


def test_weights_sample_low_weight_episodes_over_many_epochs():
    options = {"weights": [1, 0, 3], "seed": 0}
    samples, indexed_step_ids = make_step_id_dataset([4, 2, 4]).windows(1, stride=2, **options).samples(), []
    for epoch in range(400):
        samples.set_epoch(epoch)
        indexed_step_ids += [sample["action"][0] for sample in samples.__getitems__(range(4))]
    iterated_step_ids = concatenate_entry(
        make_step_id_dataset([4, 2, 4]).windows(1, stride=2, epochs=400, **options), "action"
    )[:, 0]
    for step_ids in (indexed_step_ids, iterated_step_ids):
        assert Counter(step_ids) == pytest.approx({1: 200, 3: 200, 2001: 600, 2003: 600}, abs=40)


def test_weights_cover_all_episodes_when_only_train_is_loaded():
    dataset = make_step_id_dataset([2, 2, 2], splits={"val": [0], "train": [1, 2]})
    assert sorted(collect_step_ids(dataset.steps(weights=[True, False, True]))) == [2000, 2001]


@pytest.mark.slow
def test_goals_are_uniform_and_resampled_each_epoch():
    loader = make_step_id_dataset([3, 4]).transitions(seed=0, epochs=3000, goals={"future": 0.8, "random": 0.2})
    (batch,) = make_step_id_dataset([3, 4]).transitions(
        21_000, seed=0, epochs=3000, goals={"future": 0.8, "random": 0.2}
    )
    np.testing.assert_array_equal(concatenate_entry(loader, "goal"), batch["goal"])
    observation_step_ids = list_all_step_ids([4, 5])
    for current_id in list_all_step_ids([3, 4]):
        future_ids = [step_id for step_id in observation_step_ids if current_id < step_id < current_id + 10]
        expected_counts = {
            step_id: 3000 * (0.2 / 9 + 0.8 / len(future_ids) * (step_id in future_ids))
            for step_id in observation_step_ids
        }
        assert Counter(batch["goal"][batch["observation"] == current_id].tolist()) == pytest.approx(
            expected_counts, rel=0.1, abs=30
        )
    distances = batch["goal"] - batch["observation"]
    np.testing.assert_array_equal(batch["steps_to_goal"], np.where((distances >= 0) & (distances < 10), distances, -1))


def test_goals_exclude_filler_observations():
    dataset = rb.Dataset(make_random_source(endings=[(FILLER, True, False)] * 3))
    goals = concatenate_entry(
        dataset.transitions(seed=0, epochs=20, goals={"future": 1, "final": 1, "random": 1}), "goal"
    )
    assert goals.any(axis=1).all()


@pytest.mark.parametrize("memory", [1, "1GB"])
def test_loader_reevaluates_random_map_with_any_memory_budget(memory):
    rng = np.random.default_rng(0)
    noisy_dataset = make_step_id_dataset([3, 3]).map(
        lambda episode: {**episode.steps, "noise": rng.random(len(episode))}
    )
    loader = rb.merge(noisy_dataset[:1], noisy_dataset[1:]).steps(4, memory=memory, epochs=2)
    samples = loader.samples()
    noise_values = [
        *concatenate_entry(loader, "noise"),
        *concatenate_entry(loader, "noise"),
        samples[0]["noise"],
        samples[0]["noise"],
    ]
    assert len(set(noise_values)) == 26


def test_loader_runs_deterministic_map_only_in_first_epoch():
    map_calls = []
    dataset = rb.Dataset(
        make_random_source({"observation": CAMERA, "points": Field("float32", (None,)), "note": Field(TEXT)})
    )
    loader = dataset.map(lambda episode: map_calls.append(1) or episode).steps()
    list(loader)
    map_calls.clear()
    assert list(loader) and not map_calls
