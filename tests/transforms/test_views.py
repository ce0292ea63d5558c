"""`Dataset.filter`, `sample`, `split` and `map`, and the `filter` and `split` commands."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlds_builders as rb
from rlds_builders.episodes.headers import RECORDED
from rlds_builders.errors import SchemaMismatchError
from rlds_builders.testing import assert_source_contract
from tests.support.cli_runner import run_cli
from tests.support.dataset_scan import scan_dataset
from tests.support.datasets import FLAT_FIELDS, make_counter_source, make_random_source
from tests.support.stock_tfds import read_with_tfds


def list_episode_indices(dataset):
    return [int(episode["episode_index"]) for episode in dataset]


def make_dataset(episode_count):
    return rb.Dataset(
        make_random_source(endings=[(RECORDED, False, True)] * episode_count, action_counts=[1] * episode_count)
    )


@pytest.fixture(scope="module")
def stored_path(tmp_path_factory):
    return rb.convert(make_random_source(), tmp_path_factory.mktemp("stored") / "eight").path


@pytest.mark.parametrize(
    ("conditions", "expected_indices"),
    [
        ({"min_return": 1200}, [1, 2]),
        ({"max_return": 603.5}, [0]),
        ({"min_length": 3, "max_length": 3}, [0]),
        ({"ending": "terminated"}, [0, 2]),
        ({"ending": ["neither", "invalid"]}, []),
        ({"ending": "truncated", "function": lambda episode: episode.steps["observation"][0, 0] > 1500}, [2]),
        ({"min_length": 99, "min_return": 0, "function": bool}, []),
    ],
)
def test_filter_selects_matching_episodes(conditions, expected_indices):
    assert list_episode_indices(rb.Dataset(make_counter_source()).filter(**conditions)) == expected_indices


def test_filter_return_includes_last_action_and_excludes_padding_step():
    source = make_random_source(action_counts=[2] * 8)
    source.batch.steps["reward"][:] = 1
    assert len(rb.Dataset(source).filter(min_return=2, max_return=2)) == 8


@given(st.integers(1, 40), st.lists(st.integers(0, 9), min_size=1, max_size=4).filter(any), st.integers(0, 9))
def test_split_by_fractions_assigns_each_episode_once(episode_count, weights, seed):
    fractions = [weight / sum(weights) for weight in weights]
    partitions = [list_episode_indices(partition) for partition in make_dataset(episode_count).split(fractions, seed)]
    assert sorted(episode_index for partition in partitions for episode_index in partition) == list(
        range(episode_count)
    )
    assert all(
        abs(len(partition) - fraction * episode_count) < 1
        for partition, fraction in zip(partitions, fractions, strict=True)
    )


def test_sample_and_split_select_requested_sizes():
    dataset = make_dataset(20)
    assert (
        list_episode_indices(dataset.sample(5, seed=1))
        == list_episode_indices(dataset.sample(0.25, seed=1))
        != list_episode_indices(dataset.sample(5, 2))
    )
    assert len(set(list_episode_indices(dataset.sample(20)))) == 20
    assert {name: list_episode_indices(partition) for name, partition in dataset.split({"a": 2, "b": 1}).items()} == {
        "a": [0, 1],
        "b": [2],
    }
    assert_source_contract(dataset.with_splits({"train": 0.5, "val": 0.2}, seed=0).source)


@pytest.mark.parametrize(
    ("call_method", "message"),
    [
        (lambda dataset: dataset.sample(4), "4 episodes were requested, but the dataset has 3"),
        (lambda dataset: dataset.sample(1, seed=-1), "0 or greater"),
        (lambda dataset: dataset.split([0.9, 0.2]), "at most 1"),
        (lambda dataset: dataset.split([-1, 2]), "Sizes must be non-negative"),
        (lambda dataset: dataset.split(0.5), "a size for each part"),
        (lambda dataset: dataset.with_splits({"train": 0.99, "val": 0.01}), "val would get 0 of the"),
        (lambda dataset: dataset.filter(ending="done"), "The endings are"),
        (lambda dataset: dataset.filter(min_return=2, max_return=1), "greater than the maximum"),
        (lambda dataset: dataset.filter(lambda episode: episode.steps["reward"] > 0), "got 4 values"),
        (lambda dataset: dataset.map(lambda episode: None), "got NoneType"),
        (
            lambda dataset: dataset.map(lambda episode: {"action": episode.steps["action"]}).filter(min_return=0),
            "the field is missing",
        ),
        (
            lambda dataset: dataset.map(lambda episode: episode.steps | {"reward": [1]}),
            "episode 0: field steps/reward: expected 4 rows",
        ),
        (
            lambda dataset: dataset.map(lambda episode: episode.steps | {"task": "pick"}),
            "steps/task: expected an array",
        ),
    ],
)
def test_dataset_methods_reject_invalid_arguments(call_method, message):
    with pytest.raises(rb.Error, match=message):
        call_method(rb.Dataset(make_counter_source()))


def test_filter_command_copies_records_without_decoding(stored_path, tmp_path, monkeypatch):
    monkeypatch.setattr("rlds_builders.rlds.source.decode_batch", None)
    cli_result = run_cli("filter", stored_path, tmp_path / "ended", "--ending", "terminated")
    assert "Kept 4 of 8 episodes." in cli_result.stdout
    monkeypatch.undo()
    assert [episode["episode_index"] for episode in read_with_tfds(tmp_path / "ended/1.0.0")] == [0, 2, 4, 7]
    assert rb.verify(rb.open(stored_path).filter(ending="terminated"), tmp_path / "ended")


def test_filter_command_writes_other_formats(stored_path, tmp_path):
    cli_result = run_cli(
        "filter", stored_path, tmp_path / "half.hdf5", "--sample", "50%", "--to", "d4rl", "-o", "compress=true"
    )
    assert cli_result.exit_code == 0
    assert rb.verify(rb.open(stored_path).sample(4, seed=0), tmp_path / "half.hdf5")
    cli_result = run_cli("filter", tmp_path / "half.hdf5", tmp_path / "none", "--min-return", "1e9")
    assert (cli_result.exit_code, "none of its 4 episodes" in cli_result.stderr) == (1, True)
    assert not (tmp_path / "none").exists()


def test_split_command_writes_requested_splits(stored_path, tmp_path):
    cli_result = run_cli("split", stored_path, tmp_path / "partitioned", "train=5", "val=2", "--seed", "3")
    assert "train: 5, val: 2, omitted: 1" in cli_result.stdout
    for name, partition in rb.open(stored_path).split({"train": 5, "val": 2}, seed=3).items():
        assert [
            episode["episode_index"] for episode in read_with_tfds(tmp_path / "partitioned/1.0.0", name)
        ] == list_episode_indices(partition)
    for sizes in (["90%"], ["a=1", "a=2"], ["a=most"]):
        assert run_cli("split", stored_path, tmp_path / "wrong", *sizes).exit_code == 2


def test_map_with_identity_function_changes_nothing(tmp_path):
    fields = FLAT_FIELDS | {
        "frame": rb.Field("uint8", (8, 8, 3), True, "jpeg"),
        "points": rb.Field("float32", (None, 3)),
    }
    source = make_random_source(
        fields, episode={"episode_metadata/task": rb.Field("text")}, splits={"a": [0, 1], "b": range(2, 8)}
    )
    for function in (lambda episode: episode, lambda episode: episode.steps):
        mapped_dataset = rb.Dataset(source).map(function)
        assert_source_contract(mapped_dataset.source)
        assert mapped_dataset.schema == source.schema
        assert rb.verify(source, mapped_dataset).differences == []


def test_convert_stores_mapped_dataset(tmp_path):
    def transform_episode(episode):
        episode.steps["reward"] += 1
        episode.steps["observation"] = {"first": episode.steps["observation"][:, 0].astype(np.float32)}
        if episode["episode_index"] == 2:  # The schema is guessed from episodes 0 and 1.
            episode.metadata["episode_metadata"] = {"best": True}
        return episode

    original_dataset = rb.Dataset(make_counter_source())
    original_dataset.metadata.update(observation_space="{}", action_space="{}")
    episodes = read_with_tfds(rb.convert(original_dataset.map(transform_episode), tmp_path / "mapped", workers=2))
    assert episodes[1]["steps"]["reward"].tolist() == [1201 + 2**-40, 0]
    assert episodes[1]["steps"]["observation"]["first"].tolist() == [1000, 1001]
    assert [episode["present"]["episode_metadata"]["best"] for episode in episodes] == [False, False, True]
    assert list(rb.open(tmp_path / "mapped").metadata) == ["action_space"]
    assert rb.verify(
        original_dataset.map(transform_episode),
        rb.convert(original_dataset.map(transform_episode), tmp_path / "mapped.hdf5", to="d4rl"),
    )
    assert original_dataset[1].steps["reward"][0] == 1200 + 2**-40


def test_map_scan_does_not_hide_wrong_schema_guess():
    source = (
        rb.Dataset(make_counter_source())
        .map(lambda episode: {"steps": episode.steps, "late": episode["episode_index"] == 2 or None})
        .source
    )
    guessed_schema = source.schema
    assert scan_dataset(source).index.headers["length"].tolist() == [4, 2, 6]
    with pytest.raises(SchemaMismatchError):
        list(source.read(schema=guessed_schema))


def test_map_updates_ending_when_dropping_steps():
    def get_ending_after_slice(step_slice):
        mapped_dataset = rb.Dataset(make_counter_source())[2:].map(
            lambda episode: {name: column[step_slice] for name, column in episode.steps.items()}
        )
        assert_source_contract(mapped_dataset.source)
        return list(mapped_dataset[0]["ending"].values())

    assert get_ending_after_slice(slice(2, None)) == ["recorded", True, True]
    assert get_ending_after_slice(slice(0, 3)) == ["absent", False, True]
    assert get_ending_after_slice(slice(0, -1)) == ["absent", True, True]


@pytest.mark.parametrize(("scale", "is_kept"), [(0.5, True), (100, False)])
def test_map_drops_space_when_values_leave_its_bounds(scale, is_kept):
    source = make_random_source({"observation": rb.Field("float32", (3,)), "action": rb.Field("float32", (2,))})
    source.schema.steps["action"] = rb.Field("float32", (2,), bounds=(-1, 1))
    source.info.metadata.update(observation_space="{}", action_space="{}")
    mapped_dataset = rb.Dataset(source).map(lambda episode: episode.steps | {"action": episode.steps["action"] * scale})
    assert ("observation_space" in mapped_dataset.metadata, "action_space" in mapped_dataset.metadata) == (
        True,
        is_kept,
    )


def test_map_rejects_stale_next_observation():
    source = make_random_source(
        {name: rb.Field("float32", (3,)) for name in ("observation", "next_observation", "action")}
    )

    def scale_fields(episode, *names):
        return episode.steps | {name: episode.steps[name] * 100 for name in names}

    with pytest.raises(rb.UsageError, match="changes observation but not next_observation"):
        list(rb.Dataset(source).map(lambda episode: scale_fields(episode, "observation")))
    for names in (["action"], ["observation", "next_observation"]):
        mapped_dataset = rb.Dataset(source).map(lambda episode, names=names: scale_fields(episode, *names))
        assert np.array_equal(mapped_dataset[0].steps[names[-1]], rb.Dataset(source)[0].steps[names[-1]] * 100)

    def scale_observation_and_delete_next(episode):
        episode.steps["observation"] = episode.steps["observation"] * 100
        del episode.steps["next_observation"]
        return episode

    assert "next_observation" not in rb.Dataset(source).map(scale_observation_and_delete_next).schema.steps
