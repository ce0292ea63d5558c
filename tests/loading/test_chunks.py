"""Samples of chunked episodes equal those of the whole episodes."""

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.building.execution import SERIAL_EXECUTION
from rlds_builders.building.source_scan import scan_source
from rlds_builders.episodes.headers import ABSENT
from rlds_builders.episodes.schema import Field, Schema
from rlds_builders.transforms.chunked_source import ChunkedEpisodeSource
from tests.loading.datasets import make_step_id_dataset
from tests.loading.oracle import assert_same_samples, iter_samples
from tests.support.datasets import FLAT_FIELDS, make_random_source

pytestmark = pytest.mark.filterwarnings("ignore:.*memory budget fits about")
parametrize_memory = pytest.mark.parametrize("memory", [1, "1GB"])


def make_dataset(fields=FLAT_FIELDS):
    """Return episodes with every ending, and with stored discounts of 0, 0.5 and 1."""
    source = make_random_source(fields, action_counts=[7, 1, 2, 5, 6, 3, 9, 4])
    discounts = source.batch.steps["discount"]
    discounts[:] = np.random.default_rng(0).choice([0, 0.5, 0.5, 1, 1, 1, 1, 1], len(discounts))
    return rb.Dataset(source)


def split_episodes(dataset, action_count):
    return rb.Dataset(ChunkedEpisodeSource(scan_source(dataset.source, SERIAL_EXECUTION), action_count))


def assert_same_arrays(actual, expected):
    assert_same_samples(iter_samples([actual]), iter_samples([expected]), tolerance=1e-5)


@parametrize_memory
@pytest.mark.parametrize("frame_stack", [None, 1, 4])
@pytest.mark.parametrize(
    "fields", [FLAT_FIELDS, FLAT_FIELDS | {"next_observation": FLAT_FIELDS["observation"]}], ids=["flat", "next"]
)
def test_transitions_of_chunks_equal_those_of_parent_episodes(fields, frame_stack, memory):
    dataset = make_dataset(fields)
    options = {"gamma": 0.9, "returns_to_go": True, "timestep": True, "goals": {"final": 1}, "frame_stack": frame_stack}
    actual = split_episodes(dataset, 2).transitions(memory=memory, **options).to_arrays()
    assert_same_arrays(actual, dataset.transitions(**options).to_arrays())


@parametrize_memory
def test_returns_to_go_sum_normalized_vector_rewards_across_chunks(memory):
    dataset = make_dataset(FLAT_FIELDS | {"reward": Field("float32", (2,))})
    options = {"returns_to_go": True, "normalize": "reward", "stats": dataset.stats()}
    actual = split_episodes(dataset, 2).transitions(memory=memory, **options).to_arrays()
    assert_same_arrays(actual, dataset.transitions(**options).to_arrays())


def test_returns_to_go_discount_across_chunks_without_padding_step():
    source = make_random_source(endings=[(ABSENT, False, True)], action_counts=[7])
    source.batch.steps["reward"][:], source.batch.steps["discount"][:] = 1, 0.5
    dataset_without_endings = rb.Dataset(source.with_info(schema=Schema(source.schema.steps)))
    chunks = split_episodes(dataset_without_endings, 3)
    assert [len(episode) for episode in chunks] == [3, 3, 1]
    arrays = chunks.transitions(gamma=1, returns_to_go=True, timestep=True).to_arrays()
    np.testing.assert_allclose(arrays["returns_to_go"], 2 - 0.5 ** (6 - arrays["timestep"]))
    assert chunks.windows(1, returns_to_go=True).to_arrays()["returns_to_go"].ravel().tolist() == [7, 6, 5, 4, 3, 2, 1]


@parametrize_memory
@pytest.mark.parametrize("fill", ["zeros", "edge"])
def test_windows_of_chunks_have_parent_returns_timesteps_and_stacks(fill, memory):
    dataset = make_dataset()
    options = {"returns_to_go": True, "fill": fill, "frame_stack": 3, "fields": "observation"}
    actual = split_episodes(dataset, 2).windows(2, memory=memory, **options).to_arrays()
    expected, mask = dataset.windows(2, **options).to_arrays(), actual.pop("mask")
    assert not mask.all()
    for path, values in actual.items():
        np.testing.assert_allclose(values[mask], expected[path][mask], 1e-5, 1e-5)
        fill_values = values[~mask]
        np.testing.assert_array_equal(
            fill_values, values[~mask[:, 0], 1] if fill == "edge" else np.zeros_like(fill_values)
        )


@parametrize_memory
def test_frame_stack_and_final_goal_decode_images_of_other_chunks(memory):
    dataset = make_dataset(FLAT_FIELDS | {"observation": Field("uint8", (4, 6, 3), image=True, codec="png")})[:1]
    options = {"frame_stack": 3, "goals": {"final": 1}}
    actual = split_episodes(dataset, 2).transitions(memory=memory, **options).to_arrays()
    assert_same_arrays(actual, dataset.transitions(**options).to_arrays())


@parametrize_memory
@pytest.mark.parametrize("format", ["rlds", "minari"])
def test_returns_to_go_of_stored_shuffled_chunks_for_every_actor(tmp_path, format, memory):
    parent_path = rb.convert(make_step_id_dataset([10, 3, 7]), tmp_path / "parents").path
    path = rb.convert(parent_path, tmp_path / "chunks", split_episodes=3, shuffle=1).path
    if format != "rlds":
        path = rb.convert(path, tmp_path / "export-v0", to=format).path
    options = {"gamma": 0.5, "returns_to_go": True, "timestep": True, "seed": 0, "memory": memory}
    loaders = [rb.open(path).transitions(4, actor=(index, 3), **options) for index in range(3)]
    samples = [sample for loader in loaders for sample in iter_samples(loader)]
    assert len(samples) == 20
    for sample in samples:
        episode_index, timestep = divmod(sample["action"], 1000)
        assert sample["timestep"] == timestep
        assert sample["returns_to_go"] == pytest.approx(2 - 2 * 0.5 ** ([10, 3, 7][episode_index] - timestep))


def test_steps_to_goal_counts_across_chunks_of_one_episode():
    goals = {"random": 1, "future": 1, "final": 1, "current": 1}
    arrays = split_episodes(make_step_id_dataset([20, 20]), 3).transitions(goals=goals, seed=0).to_arrays()
    distances = arrays["goal"] - arrays["observation"]
    expected = np.where((distances >= 0) & (distances <= 20), distances, -1)
    np.testing.assert_array_equal(arrays["steps_to_goal"], expected)
    assert expected.max() > 3


def test_n_step_bootstraps_at_chunk_boundary():
    arrays = split_episodes(make_step_id_dataset([5]), 3).transitions(n_step=4, gamma=0.5).to_arrays()
    step_counts = arrays["next_observation"] - arrays["observation"]
    assert step_counts.tolist() == [3, 2, 1, 2, 1] and not arrays["terminal"].any()
    np.testing.assert_allclose([arrays["discount"], arrays["reward"]], [0.5**step_counts, 2 - 2 * 0.5**step_counts])


@pytest.mark.parametrize(
    "make_loader",
    [
        lambda dataset: dataset.transitions(returns_to_go=True),
        lambda dataset: dataset.windows(2, returns_to_go=True),
        lambda dataset: dataset.transitions(goals={"final": 1}),
    ],
)
def test_loader_rejects_missing_later_chunk(make_loader):
    with pytest.raises(rb.UsageError, match=r"episode 0 is a chunk whose continuation from step 3 is not .* weights="):
        make_loader(split_episodes(make_step_id_dataset([9]), 3)[[0, 2]])


def test_loader_accepts_missing_earlier_chunk_and_reads_zero_weight_chunks():
    chunks, options = (
        split_episodes(make_step_id_dataset([9]), 3),
        {"gamma": 1, "returns_to_go": True, "timestep": True},
    )
    arrays = chunks[2:].transitions(frame_stack=2, **options).to_arrays()
    assert (arrays["timestep"].tolist(), arrays["returns_to_go"].tolist()) == ([6, 7, 8], [3, 2, 1])
    assert arrays["observation"].tolist() == [[6, 6], [6, 7], [7, 8]]
    assert chunks.transitions(weights=[1, 0, 0], **options).to_arrays()["returns_to_go"].tolist() == [9, 8, 7]


def test_timestep_counts_remaining_steps_after_subsampling_chunks():
    arrays = (
        split_episodes(make_step_id_dataset([12]), 4)
        .every(2, delta_dims="none")
        .windows(1, returns_to_go=True)
        .to_arrays()
    )
    assert arrays["timestep"].ravel().tolist() == [0, 1, 2, 3, 4, 5]
    assert arrays["returns_to_go"].ravel().tolist() == [12, 10, 8, 6, 4, 2]


def test_returns_to_go_cache_depends_on_gamma_and_normalization(tmp_path):
    path = rb.convert(make_step_id_dataset([4]), tmp_path / "data").path
    for options, expected in [({}, 4), ({"gamma": 0.5}, 1.875), ({"normalize": "reward"}, 0), ({}, 4)]:
        loader = rb.open(path, split_episodes=1).transitions(returns_to_go=True, **{"gamma": 1} | options)
        assert loader.to_arrays()["returns_to_go"][0] == expected
