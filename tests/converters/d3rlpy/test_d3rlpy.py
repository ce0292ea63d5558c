"""Tests of the d3rlpy format, with the d3rlpy library as the reference writer and reader."""

import h5py
import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.episodes.headers import RECORDED
from rlds_builders.episodes.schema import Field
from rlds_builders.formats import registry
from rlds_builders.testing import assert_same_bits, assert_source_contract
from tests.support.datasets import FLAT_FIELDS, make_random_source
from tests.support.round_trip_cases import NESTED_FIELDS

d3rlpy = pytest.importorskip("d3rlpy")


def write_dump(path, observations=None):
    rng, row_indices = np.random.default_rng(0), np.arange(10)
    observations = rng.random((10, 3), np.float32) if observations is None else observations
    actions, rewards = rng.random((2, 10, 2), np.float32)
    buffer = d3rlpy.dataset.MDPDataset(observations, actions, rewards[:, 0], row_indices == 3, row_indices == 9)
    with path.open("w+b") as file:
        buffer.dump(file)
    return buffer


def load_buffer(path):
    with open(path, "rb") as file:
        return d3rlpy.dataset.ReplayBuffer.load(file, d3rlpy.dataset.InfiniteBuffer())


def test_d3rlpy_source_matches_sampled_transitions(tmp_path):
    buffer = write_dump(tmp_path / "a.h5")
    dataset = rb.open(tmp_path / "a.h5")
    assert_source_contract(dataset.source)
    assert [(episode["ending/terminated"], episode["ending/truncated"]) for episode in dataset] == [
        (True, False),
        (False, True),
    ]
    for actual_episode, expected_episode in zip(dataset, buffer.episodes, strict=True):
        assert len(actual_episode) - 1 == expected_episode.transition_count
        for step_index in range(expected_episode.transition_count):
            transition = buffer.transition_picker(expected_episode, step_index)
            assert_same_bits(
                actual_episode.steps["observation"][step_index : step_index + 2],
                [transition.observation, transition.next_observation],
            )
            assert_same_bits(actual_episode.steps["action"][step_index], transition.action)
            assert_same_bits(actual_episode.steps["reward"][step_index], transition.reward[0])
            assert actual_episode.steps["is_terminal"][step_index + 1] == transition.terminal


@pytest.mark.parametrize("member_count", [0, 12])
def test_d3rlpy_round_trip_through_rlds_preserves_arrays(tmp_path, member_count):
    observations = [np.full((10, 3, 4, 4), index, np.uint8) for index in range(member_count)] or None
    original_buffer = write_dump(tmp_path / "a.h5", observations)
    rb.convert(rb.convert(tmp_path / "a.h5", tmp_path / "data"), tmp_path / "b.h5", "d3rlpy")
    for actual, expected in zip(load_buffer(tmp_path / "b.h5").episodes, original_buffer.episodes, strict=True):
        for column in ("observations", "actions", "rewards"):
            assert_same_bits(getattr(actual, column), getattr(expected, column))
        assert actual.terminated == expected.terminated


@pytest.mark.slow
def test_d3rlpy_sink_writes_camera_data_that_d3rlpy_trains_on(tmp_path):
    camera_field = Field("uint8", (40, 48, 3), image=True, codec="png")
    source = make_random_source(
        FLAT_FIELDS | {"observation": camera_field}, [(RECORDED, True, False), (RECORDED, False, True)], [3, 4]
    )
    source.batch.steps["action"][:] = 0.5
    buffer = load_buffer(rb.convert(source, tmp_path / "a.h5", "d3rlpy"))
    assert buffer.transition_count == 7
    assert_same_bits(buffer.episodes[1].observations, np.moveaxis(rb.Dataset(source)[1].steps["observation"][:], -1, 1))
    algorithm = d3rlpy.algos.BCConfig(observation_scaler=d3rlpy.preprocessing.PixelObservationScaler()).create()
    algorithm.build_with_dataset(buffer)
    assert np.isfinite(algorithm.update(buffer.sample_transition_batch(4))["loss"])


def test_d3rlpy_sink_writes_observation_tuple_and_concatenated_action(tmp_path):
    fields = {path: field for path, field in NESTED_FIELDS.items() if path != "action"}
    source = make_random_source(fields | {"action/arm": Field("float32", (2,)), "action/grip": Field("bool")})
    source.batch.steps["action/arm"][:] = 0.5
    conversion = rb.convert(source, tmp_path / "a.h5", "d3rlpy")
    assert "the concatenation of: action/arm, action/grip" in str(conversion)
    episode, steps = load_buffer(conversion).episodes[0], rb.Dataset(source)[0].steps
    assert [observation.shape[1:] for observation in episode.observations] == [(2,), (1,), (2, 2), (3, 32, 32)]
    assert_same_bits(episode.actions, np.c_[steps["action"]["arm"], steps["action"]["grip"]][:-1])
    assert rb.verify(source, conversion)


def test_d3rlpy_source_reads_or_rejects_custom_columns(tmp_path):
    write_dump(path := tmp_path / "a.h5")
    with h5py.File(path, "a") as file:
        file["columns"] = [*file.pop("columns")[:], b"costs", b"seed", b"goal"]
        for episode_index, row_count in enumerate((4, 6)):
            file.update(
                {
                    f"costs_{episode_index}": np.arange(row_count),
                    f"seed_{episode_index}": 7,
                    f"goal_{episode_index}": np.ones(2),
                }
            )
    with pytest.raises(rb.DataError, match=r"goal_0: expected 4 rows.*ignore='goal'"):
        rb.open(path)
    episode = rb.open(path, ignore="goal")[1]
    assert (episode.steps["infos"]["costs"].tolist(), episode["episode_metadata/seed"]) == ([0, 1, 2, 3, 4, 5], 7)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("version", "2.0", "version 2.1, found 2.0"),
        ("version", 3, "version 2.1, found 3"),
        ("rewards_1", None, "the array rewards_1 is missing"),
        ("terminated_1", 0.5, "expected true or false"),
        ("num_episodes", 10**12, "num_episodes"),
    ],
)
def test_d3rlpy_source_rejects_invalid_dump(tmp_path, key, value, message):
    write_dump(path := tmp_path / "a.h5")
    with h5py.File(path, "a") as file:
        del file[key]
        file.update({} if value is None else {key: value})
    with pytest.raises(rb.DataError, match=message):
        list(rb.open(path))


def test_d3rlpy_detection_requires_columns_key(tmp_path):
    write_dump(path := tmp_path / "a.h5")
    with h5py.File(path, "a") as file:
        del file["columns"]
    assert not registry.get_format("d3rlpy").recognises(path)


def test_d3rlpy_export_reader_suggests_restore_option_after_edit(tmp_path):
    path = rb.convert(make_random_source(), tmp_path / "a.h5", "d3rlpy").path
    with h5py.File(path, "a") as file:
        file["terminated_0"][()] = False
    with pytest.raises(rb.DataError, match=r"terminated_0 is False; expected True.*restore=False"):
        rb.open(path)[0]
    plain_dataset = rb.open(path, restore=False)
    assert not plain_dataset[0]["ending/terminated"]
    assert "not in the file's columns: others." in str(plain_dataset.inspect())
