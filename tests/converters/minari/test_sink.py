"""Tests of writing Minari datasets, with the Minari library as the reference reader."""

import json

import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from minari.serialization import serialize_space

import rlds_builders as rb
from rlds_builders.episodes.headers import ABSENT, FILLER, RECORDED
from rlds_builders.episodes.schema import NUMERIC_DTYPES, Field, Schema
from rlds_builders.testing import assert_same_bits
from tests.support import datasets
from tests.support.datasets import ALL_ENDINGS, FLAT_FIELDS, BatchBackedSource, make_random_source
from tests.support.real_minari import FORMAT_BY_CONTAINER, load_minari_dataset, make_episode_buffer

parametrize_containers = pytest.mark.parametrize("container", FORMAT_BY_CONTAINER)
JPEG_FIELD = Field("uint8", (32, 32, 3), image=True, codec="jpeg")


def export_and_verify(source, directory, container="hdf5"):
    conversion = rb.convert(source, directory / "data-v0", FORMAT_BY_CONTAINER[container])
    assert rb.verify(source, conversion)
    return conversion


def select_row(tree, index):
    if isinstance(tree, dict):
        return {key: select_row(member, index) for key, member in tree.items()}
    return tuple(select_row(member, index) for member in tree) if isinstance(tree, tuple) else tree[index]


@parametrize_containers
def test_minari_sink_synthesizes_final_observation_only_after_termination(tmp_path, container):
    source = make_random_source(action_counts=[3] * 8)
    conversion = export_and_verify(source, tmp_path, container)
    dataset = load_minari_dataset(conversion)
    markers = [entry.get("final_observation") for entry in dataset.storage.get_episode_metadata(range(8))]
    for ending, original_episode, episode, marker in zip(
        ALL_ENDINGS, rb.Dataset(source), dataset, markers, strict=True
    ):
        final_kind, terminated, truncated = ending
        is_filler = final_kind != RECORDED and terminated
        assert marker == ("filler" if is_filler else None)
        assert len(episode) == (2 if final_kind == ABSENT and not terminated else 3)
        assert_same_bits(episode.actions, original_episode.steps["action"][: len(episode)])
        recorded_count = len(episode) + (not is_filler)
        assert_same_bits(episode.observations[:recorded_count], original_episode.steps["observation"][:recorded_count])
        assert not episode.observations[recorded_count:].any()
        assert episode.terminations.tolist() == [False] * (len(episode) - 1) + [terminated]
        assert episode.truncations.tolist() == [False] * (len(episode) - 1) + [truncated or not terminated]
    assert dataset.total_steps == 22
    assert "2 of 8 episodes have no final observation" in str(conversion)
    plain_markers = [episode["ending/final_observation"] for episode in rb.open(conversion, restore=False)]
    assert plain_markers == [marker or "recorded" for marker in markers]


@pytest.mark.slow
@given(
    st.lists(st.tuples(st.sampled_from(ALL_ENDINGS), st.integers(1, 3)), min_size=1),
    st.sampled_from(list(FORMAT_BY_CONTAINER)),
)
def test_minari_round_trip_preserves_any_length_and_ending(tmp_path_factory, episodes, container):
    endings, action_counts = zip(*episodes, strict=True)
    fields = FLAT_FIELDS | {"infos/text": Field("text"), "states": Field("float32", (None,))}
    source = make_random_source(fields, endings, action_counts, episode={"episode_metadata/task": Field("text")})
    dataset = load_minari_dataset(export_and_verify(source, tmp_path_factory.mktemp("endings"), container))
    lengths = [
        action_count - (final_kind == ABSENT and not terminated)
        for (final_kind, terminated, _), action_count in episodes
    ]
    assert [len(episode) for episode in dataset] == [length for length in lengths if length]
    assert dataset.total_steps == sum(lengths)


@parametrize_containers
def test_minari_sink_infers_spaces_that_contain_data(tmp_path, container):
    fields = {f"observation/{dtype}": Field(dtype, (2,)) for dtype in NUMERIC_DTYPES}
    fields |= {
        "observation/pair/0": Field("int64"),
        "observation/pair/1": Field("text"),
        "reward": Field("float32", (1,)),
    }
    source = make_random_source(fields | {"action": Field("int32", bounds=(0, 5))}, tuples=["observation/pair"])
    dataset = load_minari_dataset(export_and_verify(source, tmp_path, container))
    assert dataset.action_space == spaces.Discrete(6)
    assert isinstance(dataset.observation_space["pair"], spaces.Tuple)
    for episode in dataset:
        assert episode.rewards.shape == (len(episode),)
        for step_index in range(len(episode) + 1):
            observation = select_row(episode.observations, step_index)
            observation["pair"] = np.asarray(observation["pair"][0]), observation["pair"][1]
            assert observation in dataset.observation_space


@pytest.mark.parametrize(("shape", "is_kept"), [((3,), True), ((4,), False)])
def test_minari_sink_reuses_stored_space_only_if_compatible(tmp_path, shape, is_kept):
    space = spaces.Box(-9, 9, shape)
    dataset = load_minari_dataset(
        export_and_verify(make_random_source(metadata={"observation_space": serialize_space(space)}), tmp_path)
    )
    assert dataset.observation_space == (space if is_kept else spaces.Box(-np.inf, np.inf, (3,)))


@parametrize_containers
def test_minari_export_loads_without_environment_and_keeps_reference_scores(tmp_path, monkeypatch, container):
    metadata = {"ref_min_score": np.float32(-20), "ref_max_score": 3180.0, "author": "A. Person", "env_spec": "unknown"}
    source = make_random_source(endings=ALL_ENDINGS[:3], action_counts=[3, 1, 5], metadata=metadata)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    assert "minari.load_dataset('lab/arm/data-v0')" in str(
        export_and_verify(source, tmp_path / "lab" / "arm", container)
    )
    dataset = minari.load_dataset("lab/arm/data-v0")
    assert (dataset.env_spec, dataset.spec.total_episodes, dataset.spec.total_steps) == (None, 3, 9)
    assert minari.get_normalized_score(dataset, np.array([1580.0])) == [0.5]
    assert dataset.storage.metadata["author"] == {"A. Person"}
    assert list(minari.list_local_datasets()) == ["lab/arm/data-v0"]
    assert minari.namespace.list_local_namespaces() == ["lab", "lab/arm"]


@parametrize_containers
@pytest.mark.parametrize("second_codec", ["jpeg", "png"])
def test_minari_sink_enables_jpeg_only_if_all_images_are_jpeg(tmp_path, container, second_codec):
    fields = {
        "observation/a": JPEG_FIELD,
        "observation/b": JPEG_FIELD.replace(codec=second_codec),
        "infos/c": JPEG_FIELD,
        "goal": JPEG_FIELD,
    }
    source = make_random_source(fields | {"action": FLAT_FIELDS["action"]})
    dataset = load_minari_dataset(export_and_verify(source, tmp_path, container))
    assert dataset.storage.jpeg_encoding == (second_codec == "jpeg")
    original_steps = rb.Dataset(source)[0].steps
    assert_same_bits(dataset[0].observations["a"], original_steps["observation"]["a"])
    assert_same_bits(dataset[0].observations["b"], original_steps["observation"]["b"])
    assert_same_bits(dataset[0].infos["c"], original_steps["infos"]["c"])


@parametrize_containers
def test_minari_export_loads_with_unsupported_fields(tmp_path, container):
    fields = {
        "observation/pair/0": Field("bytes"),
        "observation/pair/1": Field("float32", (2,)),
        "observation/none": Field("float32", (0,)),
        "observation/varied": JPEG_FIELD.replace(shape=(None, None, 3)),
        "reward/task": Field("float32"),
        "infos": Field("int64"),
        "rewards": Field("text", (2,)),
        "terminations": Field("float32"),
        "words": Field("text", (None,)),
    }
    episode_fields = {f"episode_metadata/{name}": Field("text") for name in ("id", "seed")}
    episode_fields |= {"episode_metadata/map": Field("float64", (100, 100)), "episode_metadata/goal": JPEG_FIELD}
    dataset = load_minari_dataset(
        export_and_verify(
            make_random_source(fields, episode=episode_fields, tuples=["observation/pair"]), tmp_path, container
        )
    )
    first_episode = dataset[0]
    assert first_episode.observations["pair"]["1"].shape == (len(first_episode) + 1, 2)
    assert dataset.action_space == spaces.Discrete(1) and not first_episode.rewards.any()
    assert [entry["id"] for entry in dataset.storage.get_episode_metadata([0, 1])] == [0, 1]


@parametrize_containers
def test_minari_sink_keeps_terminal_last_action_of_third_party_rlds(tmp_path, container):
    source = make_random_source(endings=[(ABSENT, False, False)] * 3, action_counts=[2, 3, 4])
    batch = datasets.read_all_episodes(source)
    batch.steps["is_terminal"][batch.last_rows[0]] = True
    batch.episode = {}
    third_party_rlds = rb.convert(BatchBackedSource(batch, Schema(source.schema.steps)), tmp_path / "foreign")
    assert [
        len(episode)
        for episode in load_minari_dataset(export_and_verify(rb.open(third_party_rlds), tmp_path, container))
    ] == [2, 2, 3]


def test_minari_sink_writes_inner_zero_discount_as_termination(tmp_path):
    source = make_random_source(endings=[(RECORDED, False, True), (FILLER, True, False)], action_counts=[4, 2])
    source.batch.steps["discount"][[1, 3]] = 0
    actual_terminations = [
        episode.terminations.tolist() for episode in load_minari_dataset(export_and_verify(source, tmp_path))
    ]
    assert actual_terminations == [[False, True, False, True], [False, True]]


@pytest.mark.parametrize(("name", "suggested_name"), [("hopper", "hopper-v0"), ("my data-v1", "my_data-v1")])
def test_minari_sink_rejects_invalid_directory_name_with_suggestion(tmp_path, name, suggested_name):
    with pytest.raises(rb.UsageError, match=suggested_name):
        rb.convert(make_random_source(), tmp_path / name, "minari")
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
@parametrize_containers
@pytest.mark.usefixtures("scan_mode")
def test_minari_export_reader_includes_metadata_and_episodes_added_by_minari(tmp_path, container):
    path = export_and_verify(make_random_source(action_counts=[2] * 8), tmp_path, container).path
    storage = load_minari_dataset(path).storage
    storage.update_metadata({"description": "tagged"})
    storage.update_episode_metadata([{"quality": 0.5}], [5])
    for dataset_path in (path, rb.convert(path, tmp_path / "rlds")):
        dataset = rb.open(dataset_path)
        assert dataset.metadata == {"description": "tagged"}
        assert [episode["episode_metadata/quality"] for episode in dataset] == [0] * 5 + [0.5, 0, 0]
        assert dataset[5]["ending/final_observation"] == "absent"

    observations, actions = np.ones((4, 3), np.float32), np.ones((3, 2), np.float32)
    load_minari_dataset(path).update_dataset_from_buffer(
        [make_episode_buffer(observations=observations, actions=actions)]
    )
    dataset = rb.open(path)
    assert len(dataset) == 9 and "was edited" in dataset.notes[0]
    assert_same_bits(dataset[8].steps["observation"], observations)


def test_minari_export_reader_detects_edited_arrays(tmp_path):
    source = make_random_source(endings=ALL_ENDINGS[:3], action_counts=[2] * 3)
    path = export_and_verify(source, tmp_path).path
    with h5py.File(path / "data" / "main_data.hdf5", "r+") as file:
        file["episode_1/rewards"][1] = 7
    assert "episode 1, step 1, field reward" in str(rb.verify(source, path))
    with h5py.File(path / "data" / "main_data.hdf5", "r+") as file:
        file["episode_1/terminations"][1] = True
    with pytest.raises(rb.DataError, match=r"episode_1.*restore=False"):
        rb.verify(source, path)
    assert rb.open(path, restore=False)[1]["ending/terminated"]


def test_minari_sink_omits_large_arrays_from_metadata_json(tmp_path):
    path = export_and_verify(
        make_random_source(metadata={"policy": {"weight": np.ones((99, 99)), "name": b"tanh"}}), tmp_path
    ).path
    assert json.loads((path / "data" / "metadata.json").read_text())["policy"] == {"name": "tanh"}
