import itertools
import tracemalloc
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlds_builders as rb
from rlds_builders.episodes import batch as batch_module
from rlds_builders.episodes.schema import BYTES, TEXT, Field, flatten_tree
from tests.loading import oracle
from tests.loading.datasets import collect_step_ids, make_step_id_dataset
from tests.support.datasets import ALL_ENDINGS, FLAT_FIELDS, make_random_source


@pytest.mark.slow
@settings(max_examples=10)
@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=4))
def test_mix_follows_weights_and_preserves_each_loader_order(weights):
    loaders = [
        make_step_id_dataset([7, 9], first_episode=10 * index).steps(50, epochs=None) for index in range(len(weights))
    ]
    step_ids = np.reshape(collect_step_ids(itertools.islice(rb.mix(loaders, weights), 6)), (6, 50))
    for loader_index, loader in enumerate(loaders):
        is_from_loader = step_ids // 10_000 == loader_index
        assert np.abs(is_from_loader.sum(axis=1) - 50 * weights[loader_index] / sum(weights)).max() <= len(weights)
        assert (
            step_ids[is_from_loader].tolist() == collect_step_ids(itertools.islice(loader, 6))[: is_from_loader.sum()]
        )


def test_mix_ends_when_first_loader_is_exhausted():
    finite_loader, infinite_loader = (
        make_step_id_dataset([10]).steps(4),
        make_step_id_dataset([3], first_episode=1).steps(4, epochs=None),
    )
    mixed_loader = rb.mix(
        [finite_loader, infinite_loader, make_step_id_dataset([1], first_episode=2).steps(4)], [1, 3, 0]
    )
    sample_counts = np.bincount(np.array(collect_step_ids(mixed_loader)) // 1000)
    assert sample_counts.tolist() == [10, pytest.approx(30, abs=3)]
    assert len(mixed_loader) == len(list(mixed_loader))
    assert len(
        collect_step_ids(rb.mix([rb.mix([finite_loader, finite_loader]), finite_loader], [2, 1]))
    ) == pytest.approx(30, abs=2)


@pytest.mark.slow
def test_mix_of_image_datasets_respects_memory_budget_and_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(batch_module, "BATCH_BYTES", 100_000)
    monkeypatch.setattr("rlds_builders.loading.loader._BATCH_GROUP_BYTES", 1)
    loaders = []
    for dataset_index, (shape, codec) in enumerate([((48, 48, 3), "png"), ((40, 56, 3), "jpeg")]):
        fields = {"observation": Field("uint8", shape, image=True, codec=codec), "action": Field("int64")}
        source = make_random_source(fields, ALL_ENDINGS * 6, [10] * 48)
        source.batch.steps["action"][:] = dataset_index
        dataset = rb.open(rb.convert(source, tmp_path / f"data_{dataset_index}"))
        assert dataset.source.info.episodes.sizes.sum() > 1e6
        loaders.append(dataset.steps(16, epochs=None, memory="300kB", image_size=(40, 40)))
    batches = iter(rb.mix(loaders, [3, 1]))
    next(batches)  # Import the decoders before tracing allocations.
    tracemalloc.start()
    second_dataset_fractions = [batch["action"].mean() for batch in itertools.islice(batches, 300)]
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert set(second_dataset_fractions) == {0.25}
    assert peak_bytes < 2 * 300e3 + 900e3  # The episodes, plus the decoded batches in flight.


CAMERA = Field("uint8", (4, 6, 3), image=True, codec="png")
ROBOT_FIELDS = {
    "arm": {"observation/top": CAMERA, "action": Field("float32", (2,)), "reward": Field("float32")},
    "two arms": {
        "observation/top": CAMERA,
        "observation/wrist": CAMERA,
        "action": Field("float32", (5,)),
        "reward": Field("float64"),
    },
    "blind": {"observation/state": Field("int8", (3,)), "action": Field("float64", (3,)), "reward": Field("float32")},
}


@pytest.mark.parametrize("memory", [1, "1GB"])
def test_mix_with_pad_matches_oracle(memory):
    datasets = {
        name: rb.Dataset(make_random_source(fields, action_counts=[2] * 8)) for name, fields in ROBOT_FIELDS.items()
    }
    options = {"action_chunk": 3, "fill": "edge"}
    expected = list(
        oracle.zero_extend_samples({name: list(oracle.iter_windows(ds, 2, **options)) for name, ds in datasets.items()})
    )
    expected = [{path: value for path, value in sample.items() if path != "returns_to_go"} for sample in expected]
    options |= {"shuffle": False, "memory": memory}
    mixed_loader = rb.mix({name: ds.windows(2, 5, **options) for name, ds in datasets.items()}, pad=True)
    sorted_samples = sorted(
        oracle.iter_samples(mixed_loader), key=lambda sample: list(ROBOT_FIELDS).index(sample["dataset_name"])
    )
    oracle.assert_same_samples(sorted_samples, expected)
    oracle.assert_same_samples(map(flatten_tree, mixed_loader.samples()), expected)


def test_mix_of_named_loaders_keeps_separate_statistics():
    datasets = {name: rb.Dataset(make_random_source(fields)) for name, fields in ROBOT_FIELDS.items()}
    loaders = {name: ds.steps(shuffle=False, normalize="action") for name, ds in datasets.items()}
    mixed_loader = rb.mix(loaders, {"blind": 1, "arm": 2, "two arms": 1}, pad=True)
    (batch,) = mixed_loader
    assert (batch["dataset_name"] == "arm").mean() == pytest.approx(0.5, abs=0.03)
    for name, dataset in datasets.items():
        assert mixed_loader.stats[name].to_json() == dataset.stats("action").to_json()
        first_row = list(batch["dataset_name"]).index(name)
        action = batch["action"][first_row, batch["pad_mask"]["action"][first_row]]
        assert mixed_loader.normalization[name]["action"].invert(action) == pytest.approx(
            dataset[0].steps["action"][0], 1e-4
        )


def test_mix_synthesizes_presence_mask_for_dataset_without_one():
    unmasked_dataset = make_step_id_dataset([2])
    masked_dataset = rb.merge(unmasked_dataset).map(
        lambda episode: {**episode.steps, "present": {"reward": np.array([True, False, False])}}
    )
    loaders = [
        ds.steps(shuffle=False, fields=fields)
        for ds, fields in ((unmasked_dataset, None), (masked_dataset, None), (unmasked_dataset, "action"))
    ]
    assert rb.mix(loaders, pad=True).to_arrays()["present"]["reward"].tolist() == [True] * 3 + [False] * 3


def test_mix_samples_follow_weights_and_eventually_cover_all_samples():
    samples = rb.mix(
        [make_step_id_dataset([4]).steps(seed=0), make_step_id_dataset([12], first_episode=1).steps()], [3, 1]
    ).samples()
    seen_step_ids = set()
    for epoch in range(40):
        samples.set_epoch(epoch)
        step_ids = [sample["action"] for sample in samples.__getitems__(range(16))]
        assert step_ids[:12] == np.repeat(range(4), 3).tolist() and min(step_ids[12:]) >= 1000
        seen_step_ids.update(step_ids)
    assert len(seen_step_ids) == 16


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"action": Field("int64", (2,))}, r"field action: expected float32 \(2,\) as in loader a, found int64"),
        ({"observation": Field("float32", (2, 3))}, "image_size="),
        ({"observation/state": Field("float32")}, "is an array in one loader"),
        ({"dataset_name": Field("int8")}, "mix adds dataset_name"),
    ],
)
def test_mix_with_pad_rejects_incompatible_fields(fields, message):
    with pytest.raises(rb.UsageError, match=message):
        rb.mix(
            {
                "a": rb.Dataset(make_random_source(FLAT_FIELDS)).steps(),
                "b": rb.Dataset(make_random_source(fields)).steps(),
            },
            pad=True,
        )


@pytest.mark.parametrize(
    "make_other_loader, weights, message",
    [
        (lambda ds: ds.steps(8), None, "batch_size 8"),
        (
            lambda ds: ds.steps(fields="action"),
            None,
            "field observation: expected float32 as in loader 0, found no such field",
        ),
        (lambda ds: ds.steps(fields="action"), None, "pass pad=True"),
        (lambda ds: ds.steps(), {"a": 1}, "must have the loader names"),
        (lambda ds: ds, None, "list of loaders"),
        (lambda ds: ds.steps(), [1], "must be 2 numbers"),
        (lambda ds: ds.steps(), [2, -1], "nonnegative"),
        (lambda ds: ds.steps(), [1, float("nan")], "must be 2 numbers"),
    ],
)
def test_mix_rejects_invalid_loaders_and_weights(make_other_loader, weights, message):
    with pytest.raises(rb.UsageError, match=message):
        rb.mix([make_step_id_dataset([3]).steps(), make_other_loader(make_step_id_dataset([3]))], weights)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("method", ["standard", "range", "percentile"])
def test_mix_pools_statistics_of_listed_loaders(method):
    datasets = [
        make_step_id_dataset([150, 7]),
        make_step_id_dataset([40], first_episode=2),
        make_step_id_dataset([9], first_episode=3),
    ]
    loaders = [dataset.transitions(normalize={"observation": method}) for dataset in datasets]
    original_arrays = loaders[0].to_arrays()
    expected = rb.merge(datasets).transitions(normalize={"observation": method})
    flat_mixture, nested_mixture = rb.mix(loaders, [1, 2, 3]), rb.mix([rb.mix(loaders[:2]), loaders[2]])
    for mixed_loader in (flat_mixture, nested_mixture):
        (batch,) = mixed_loader
        for path, raw_values in {"observation": batch["action"], "next_observation": batch["action"] + 1}.items():
            np.testing.assert_allclose(batch[path], expected.normalization["observation"].apply(raw_values), atol=1e-6)
    for stats in (*flat_mixture.stats.values(), nested_mixture.stats[0][1], nested_mixture.stats[1]):
        assert stats["observation"].to_json() == pytest.approx(expected.stats["observation"].to_json())
    np.testing.assert_array_equal(loaders[0].to_arrays()["observation"], original_arrays["observation"])


@pytest.mark.filterwarnings("error")
def test_mix_pools_training_statistics_for_validation_and_keeps_them_on_refresh(tmp_path):
    datasets = [
        make_step_id_dataset([3, 4], first_episode=2 * index).with_splits({"train": 1, "val": 1}) for index in range(3)
    ]
    paths = [rb.convert(dataset, tmp_path / f"data_{index}").path for index, dataset in enumerate(datasets)]

    def mix_split(split, indices):
        return rb.mix([rb.open(paths[index], split=split).steps(normalize=True) for index in indices])

    training_loader = mix_split("train", [0, 1])
    assert (
        training_loader.stats[0]["observation"].mean == mix_split("val", [0, 1]).stats[1]["observation"].mean == 1001.5
    )
    assert mix_split("train", [0, 2]).stats[0]["observation"].mean == 2001.5
    rb.append(make_step_id_dataset([3], first_episode=9), paths[0])
    assert training_loader.refresh() == 1
    arrays = training_loader.to_arrays()
    np.testing.assert_array_equal(
        arrays["observation"], training_loader.normalization[0]["observation"].apply(arrays["action"])
    )


@pytest.mark.filterwarnings("error")
def test_mix_keeps_shared_explicit_statistics_and_does_not_pool_different_shapes():
    offline_loader = make_step_id_dataset([5]).steps(normalize=True)
    mixed_loader = rb.mix(
        [offline_loader, make_step_id_dataset([5], first_episode=1).steps(normalize=True, stats=offline_loader.stats)]
    )
    assert mixed_loader.stats[0].to_json() == mixed_loader.stats[1].to_json() == offline_loader.stats.to_json()
    loaders = [
        rb.Dataset(make_random_source(ROBOT_FIELDS[name])).steps(normalize="action") for name in ("arm", "two arms")
    ]
    assert rb.mix(loaders, pad=True).stats[1].to_json() == loaders[1].stats.to_json()


@pytest.mark.parametrize("normalize, has_stats", [(False, False), ({"observation": "range"}, False), (True, True)])
def test_mix_warns_if_listed_loaders_keep_different_scales(normalize, has_stats):
    dataset = make_step_id_dataset([5], first_episode=1)
    stats = dataset.stats() if has_stats else None
    loaders = [make_step_id_dataset([5]).steps(normalize=True), dataset.steps(normalize=normalize, stats=stats)]
    with pytest.warns(UserWarning, match="normalize observation differently"):
        rb.mix(loaders)
    with warnings.catch_warnings(action="error"):
        assert rb.mix(dict(zip("ab", loaders, strict=True))).stats["a"].to_json() == loaders[0].stats.to_json()


@pytest.mark.parametrize(
    "other_instruction, expected",
    [("stack", {"pick \u00e9", "\ufffd", "", "stack"}), (b"stack", {b"pick \xc3\xa9", b"\xff", b"", b"stack"})],
)
def test_mix_decodes_bytes_only_if_another_loader_has_text(other_instruction, expected):
    instructions = ["pick \u00e9".encode(), b"\xff"]
    episodes = [
        {"action": np.ones(2), "language_instruction": values} for values in (instructions, [other_instruction] * 2)
    ]
    mixed_loader = rb.mix([rb.from_episodes([episode]).windows(2) for episode in episodes])
    assert mixed_loader.fields["language_instruction"].dtype == (TEXT if isinstance(other_instruction, str) else BYTES)
    for batch in (next(iter(mixed_loader)), mixed_loader.to_arrays()):
        assert set(batch["language_instruction"].flat) == expected
