"""Tests of episode boundaries in D4RL files, and of exact round trips through RLDS."""

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlds_builders as rb
from rlds_builders.building.execution import DEFAULT_EXECUTION
from rlds_builders.episodes.headers import ABSENT, RECORDED
from rlds_builders.testing import assert_source_contract
from rlds_builders.transforms.concatenated_source import concatenate_sources
from tests.support import datasets
from tests.support.cli_runner import run_cli
from tests.support.flat_files import describe_file_contents, load_arrays, make_flat_arrays, save_arrays


@pytest.fixture
def round_trip(tmp_path):
    """A function that converts `arrays` to RLDS, asserts an exact round trip, and returns the episodes."""

    def run_round_trip(arrays, suffix=".hdf5", **options):
        original_path = save_arrays(tmp_path / f"original{suffix}", arrays)
        rlds_output = rb.convert(original_path, tmp_path / "data", **options)
        export_path = rb.convert(rlds_output, tmp_path / f"back{suffix}", "d4rl").path
        start_index = 1 if options else 0  # With `options`, the root attributes include the export manifest.
        assert describe_file_contents(export_path)[start_index:] == describe_file_contents(original_path)[start_index:]
        assert rb.verify(original_path, rlds_output)
        assert rb.verify(export_path, rlds_output)
        assert_source_contract(rb.open(original_path, **options).source)
        return list(rb.open(rlds_output))

    return run_round_trip


def list_endings(episodes):
    return [
        (len(episode), episode["ending/final_observation"], episode["ending/terminated"], episode["ending/truncated"])
        for episode in episodes
    ]


def test_d4rl_source_takes_final_observation_from_next_observations(round_trip):
    first_episode, second_episode = round_trip(
        make_flat_arrays([0, 0, 1, 0, 0, 0], [0, 0, 0, 0, 0, 1], next_observations=True)
    )
    assert list_endings([first_episode, second_episode]) == [(4, "recorded", True, False), (4, "recorded", False, True)]
    assert first_episode.steps["observation"][:, 0].tolist() == [0, 1, 2, 2.5]
    assert second_episode.steps["observation"][:, 0].tolist() == [3, 4, 5, 5.5]
    assert second_episode.steps["action"][:, 0].tolist() == [103, 104, 105, 0]
    assert second_episode.steps["reward"].tolist() == [203, 204, 205, 0]
    assert (first_episode.steps["discount"].tolist(), second_episode.steps["discount"].tolist()) == (
        [1, 1, 0, 0],
        [1, 1, 1, 0],
    )
    assert first_episode.steps["is_terminal"].tolist() == [False, False, False, True]
    assert not second_episode.steps["is_terminal"].any()
    assert "next_observation" not in first_episode.steps


def test_d4rl_source_marks_filler_without_next_observations(round_trip):
    first_episode, second_episode = round_trip(make_flat_arrays([0, 0, 1, 0, 0, 0], [0, 0, 0, 0, 0, 1]))
    assert list_endings([first_episode, second_episode]) == [(4, "filler", True, False), (3, "absent", False, True)]
    assert first_episode.steps["observation"][:, 0].tolist() == [0, 1, 2, 0]
    assert second_episode.steps["reward"].tolist() == [203, 204, 205]
    assert second_episode.steps["is_last"].tolist() == [False, False, True]


def test_d4rl_source_assigns_no_ending_to_unflagged_last_episode(round_trip):
    assert list_endings(round_trip(make_flat_arrays([0, 0, 1, 0, 0]))) == [
        (4, "filler", True, False),
        (2, "absent", False, False),
    ]


def test_d4rl_source_treats_terminal_and_timeout_on_one_row_as_one_boundary(round_trip):
    episodes = round_trip(make_flat_arrays([0, 1, 0], [0, 1, 1]))
    assert list_endings(episodes) == [(3, "filler", True, True), (1, "absent", False, True)]


def test_antmaze_rule_maps_terminals_to_zero_discount(round_trip):
    (episode,) = round_trip(make_flat_arrays([0, 0, 1, 1, 1, 0], [0, 0, 0, 0, 0, 1], infos__goal=np.ones((6, 2))))
    assert episode.steps["discount"].tolist() == [1, 1, 0, 0, 0, 1]
    assert not episode.steps["is_terminal"].any()


def make_antmaze_arrays(start_positions, length, timeout_period):
    row_count = len(start_positions) * length
    observations = np.zeros((row_count, 29), np.float32)
    observations[:, 0] = np.repeat(start_positions, length) + np.tile(np.linspace(0, 10, length), len(start_positions))
    timeouts = np.arange(1, row_count + 1) % timeout_period == 0
    ant_arrays = {
        "observations": observations,
        "actions": np.ones((row_count, 8), np.float32),
        "rewards": np.zeros(row_count),
    }
    return make_flat_arrays(np.zeros(row_count), timeouts) | ant_arrays


def test_antmaze_rule_splits_v0_at_position_jumps(round_trip):
    assert [len(episode) for episode in round_trip(make_antmaze_arrays([0, 0], 1001, 999))] == [1001, 1001]


def test_antmaze_rule_infers_reset_without_jump_from_period(round_trip):
    episodes = round_trip(make_antmaze_arrays([0, 0, 0, 10, 0, 0], 101, 99))
    assert [len(episode) for episode in episodes] == [101] * 6


def test_antmaze_rule_splits_v2_at_timeouts(round_trip):
    assert [len(episode) for episode in round_trip(make_antmaze_arrays([0, 10, 0], 101, 101))] == [101] * 3


def test_d4rl_source_splits_maze2d_at_timeouts(round_trip):
    episodes = round_trip(make_flat_arrays([0] * 5, [0, 1, 1, 0, 1], infos__goal=np.ones((5, 2))))
    assert list_endings(episodes) == [(length, "absent", False, True) for length in (2, 1, 2)]


def test_d4rl_summary_suggests_horizon_without_boundaries(tmp_path):
    output = run_cli("convert", save_arrays(tmp_path / "a.hdf5", make_flat_arrays([0] * 7)), tmp_path / "data").stdout
    assert "No boundary was found" in output
    assert "--horizon" in output


def test_d4rl_horizon_counts_rows_from_each_boundary(round_trip):
    episodes = round_trip(make_flat_arrays([0, 1] + [0] * 7), horizon=3)
    assert [len(episode) for episode in episodes] == [2 + 1, 3, 3, 1]
    assert [episode["ending/truncated"] for episode in episodes] == [False, True, True, False]


def test_d4rl_boundaries_option_selects_rule(round_trip):
    assert len(round_trip(make_flat_arrays([1, 0, 1, 0], [0, 0, 0, 1]), boundaries="timeouts")) == 1


def test_d4rl_source_keeps_metadata_group_out_of_steps(round_trip, tmp_path):
    weight = np.arange(6.0).reshape(3, 2)
    (episode,) = round_trip(
        make_flat_arrays([0, 0, 1], metadata__algorithm=np.bytes_("SAC"), metadata__policy__w=weight)
    )
    metadata = rb.open(tmp_path / "data").metadata
    assert (metadata["algorithm"], metadata["policy"]["w"].tolist()) == (b"SAC", weight.tolist())
    assert set(episode.steps) == {"observation", "action", "reward", "discount", "is_first", "is_last", "is_terminal"}


def test_d4rl_round_trip_preserves_unusual_shapes_and_dtypes(round_trip):
    arrays = make_flat_arrays([0, 1, 0, 0], infos=np.arange(4))
    arrays |= {"rewards": np.ones((4, 1)), "terminals": np.array([[0.0], [1], [0], [0]]), "timeouts": np.eye(4)[3]}
    arrays |= {"actions": np.arange(4, dtype=">i2"), "discount": np.full(4, 0.99), "name": np.array([b"a", b""] * 2)}
    first_episode, second_episode = round_trip(arrays)
    assert (first_episode.steps["reward"].shape, second_episode.steps["infos"].tolist()) == ((3,), [2, 3])
    assert second_episode.steps["source"]["discount"].tolist() == [0.99, 0.99]
    assert second_episode.steps["name"].tolist() == [b"a", b""]


def test_d4rl_round_trip_preserves_non_binary_flags(round_trip):
    assert len(round_trip(make_flat_arrays([0, 1, 1]) | {"terminals": np.array([-0.0, 2, 1])})) == 2


def test_d4rl_source_splits_d3rlpy_layout_at_episode_terminals(round_trip):
    arrays = make_flat_arrays([0, 1, 1, 0, 0], episode_terminals=np.array([0, 0, 1, 0, 1], np.float32), version="1.0")
    first_episode, second_episode = round_trip(arrays)
    assert list_endings([first_episode, second_episode]) == [(4, "filler", True, False), (2, "absent", False, True)]
    assert first_episode.steps["discount"].tolist() == [1, 1, 0, 0]
    assert first_episode.steps["terminals"].tolist() == [False, True, True, False]


def test_d4rl_round_trip_supports_npz(round_trip):
    arrays = make_flat_arrays([0, 1, 0], [0, 0, 1], next_observations=True, seed=np.int64(3))
    arrays["observations"] = np.asfortranarray(arrays["observations"])
    assert list_endings(round_trip(arrays, ".npz")) == [(3, "recorded", True, False), (2, "recorded", False, True)]


def test_ogbench_rule_treats_terminal_row_as_final_observation(round_trip):
    arrays = make_flat_arrays([0, 0, 1, 0, 1], qpos=np.arange(5.0))
    del arrays["rewards"]
    first_episode, second_episode = round_trip(arrays, ".npz")
    assert list_endings([first_episode, second_episode]) == [(3, "recorded", False, True), (2, "recorded", False, True)]
    assert first_episode.steps["action"][:, 0].tolist() == [100, 101, 0]
    assert first_episode.steps["qpos"].tolist() == [0, 1, 2]
    assert "reward" not in first_episode.steps


def test_d4rl_source_stores_unshifted_next_observations_as_field(round_trip):
    arrays = make_flat_arrays([0] * 39 + [1], np.arange(40) % 2, next_observations=True)
    arrays["next_observations"][38, 1] = 7
    assert round_trip(arrays)[-1].steps["next_observation"].tolist() == [[39, 7], [39.5, -39.5], [0, 0]]


def test_d4rl_round_trip_preserves_attributes_empty_groups_and_key_order(tmp_path):
    with h5py.File(tmp_path / "a.hdf5", "w", track_order=True) as file:
        for key, values in reversed(make_flat_arrays([0, 1]).items()):
            file[key] = values
        file.create_group("infos")
        file["labels"] = np.array(["größe", ""], h5py.string_dtype())
        file.attrs.update(env="hopper", seed=np.int16(4), nothing=h5py.Empty("f4"), names=["a", "b"])
        file["rewards"].attrs["unit"] = np.bytes_("m")
    conversion = rb.convert(
        rb.convert(tmp_path / "a.hdf5", tmp_path / "data"), tmp_path / "b.hdf5", "d4rl", compress=True
    )
    assert describe_file_contents(conversion.path) == describe_file_contents(tmp_path / "a.hdf5")


@pytest.mark.parametrize("key", ["observations", "actions"])
def test_d4rl_source_reads_array_group_in_file_with_timeouts(tmp_path, key):
    arrays = make_flat_arrays([0, 1, 0, 0], [0, 0, 0, 1])
    arrays[f"{key}/x"] = arrays.pop(key)
    episodes = list(rb.open(save_arrays(tmp_path / "a.hdf5", arrays)))
    assert list_endings(episodes) == [(3, "filler", True, False), (2, "absent", False, True)]
    assert episodes[1].steps[key[:-1]]["x"].tolist() == arrays[f"{key}/x"][2:].tolist()


def test_d4rl_sink_separates_merged_episodes_without_ending(tmp_path):
    sources = [
        rb.open(save_arrays(tmp_path / f"{row_count}.hdf5", make_flat_arrays([0] * row_count))).source
        for row_count in (2, 3)
    ]
    conversion = rb.convert(concatenate_sources(sources, DEFAULT_EXECUTION), tmp_path / "merged.hdf5", "d4rl")
    assert load_arrays(conversion.path)["timeouts"].tolist() == [False, True, False, False, True]
    assert list_endings(rb.open(conversion)) == [(2, "absent", False, False), (3, "absent", False, False)]


def test_d4rl_sink_flags_unflagged_episode_after_shuffle(tmp_path):
    original_path = save_arrays(tmp_path / "a.hdf5", make_flat_arrays([0, 1, 1, 1, 0, 0]))
    arrays = load_arrays(rb.convert(original_path, tmp_path / "b.hdf5", "d4rl", shuffle=3).path)
    assert (arrays["terminals"] | arrays["timeouts"]).sum() == 4


def test_d4rl_sink_writes_keys_that_d4rl_loader_requires(tmp_path):
    arrays = load_arrays(rb.convert(datasets.make_counter_source(), tmp_path / "a.hdf5", "d4rl").path)
    assert set(arrays) == {"observations", "actions", "rewards", "terminals", "timeouts", "next_observations"}
    counter_values = np.array([0, 1, 2, 1000, 2000, 2001, 2002, 2003, 2004])
    assert arrays["observations"][:, 0].tolist() == counter_values.tolist()
    assert arrays["next_observations"][:, 0].tolist() == (counter_values + 1).tolist()
    assert arrays["actions"].tolist() == (counter_values[:, None] + 100).tolist()
    assert arrays["rewards"].tolist() == (counter_values + 200 + 2**-40).tolist()
    assert np.flatnonzero(arrays["terminals"]).tolist() == [2, 8]
    assert np.flatnonzero(arrays["timeouts"]).tolist() == [3, 8]


def test_d4rl_sink_omits_next_observations_if_final_observation_is_absent(tmp_path):
    source = datasets.make_random_source(endings=[(RECORDED, False, True), (ABSENT, False, True)])
    assert "next_observations" not in load_arrays(rb.convert(source, tmp_path / "a.hdf5", "d4rl").path)


def test_d4rl_export_reader_reflects_edits(tmp_path):
    path = rb.convert(datasets.make_counter_source(), tmp_path / "a.hdf5", "d4rl").path
    with h5py.File(path, "r+") as file:
        file["rewards"][0] = -1
    assert (rb.open(path)[0]["episode_id"], rb.open(path)[0].steps["reward"][0]) == ("counter-0", -1)
    with h5py.File(path, "r+") as file:
        file["timeouts"][0] = True
    assert len(rb.open(path)) == 4
    assert "edited" in rb.open(path).notes[0]


@pytest.mark.slow
@given(
    flags=st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=40),
    has_next_observations=st.booleans(),
    chunk_shape=st.tuples(st.integers(1, 7), st.integers(1, 2)),
    shuffle=st.booleans(),
)
def test_d4rl_round_trip_preserves_random_flags_and_hdf5_chunks(
    tmp_path_factory, flags, has_next_observations, chunk_shape, shuffle
):
    directory = tmp_path_factory.mktemp("flags")
    terminals, timeouts = zip(*flags, strict=True)
    arrays = make_flat_arrays(terminals, timeouts, has_next_observations)
    observations = arrays.pop("observations")
    with h5py.File(save_arrays(directory / "a.hdf5", arrays, compression="lzf"), "r+") as file:
        chunks = (min(chunk_shape[0], len(flags)), chunk_shape[1])
        file.create_dataset("observations", data=observations, chunks=chunks, compression="gzip", shuffle=shuffle)
    dataset = rb.open(directory / "a.hdf5")
    assert len(dataset) == 1 + sum(map(any, flags[:-1]))
    memory_source = datasets.BatchBackedSource(datasets.read_all_episodes(dataset.source), dataset.schema)
    memory_dataset = rb.Dataset(memory_source.with_info(provenance=dataset.source.info.provenance))
    assert describe_file_contents(
        rb.convert(memory_dataset, directory / "b.hdf5", "d4rl").path
    ) == describe_file_contents(directory / "a.hdf5")


def test_dataset_slice_includes_d4rl_field_added_by_later_scan(tmp_path):
    arrays = make_flat_arrays([0, 1] * 3, next_observations=True)
    arrays["next_observations"][4] = 7
    dataset = rb.open(save_arrays(tmp_path / "a.hdf5", arrays))
    full_slice = dataset[:]
    assert "next_observation" in dataset.schema.steps
    conversion = rb.convert(rb.convert(full_slice, tmp_path / "data"), tmp_path / "b.hdf5", "d4rl")
    assert describe_file_contents(conversion.path) == describe_file_contents(tmp_path / "a.hdf5")


def test_d4rl_detection_ignores_output_subdirectory(tmp_path):
    save_arrays(tmp_path / "a.hdf5", make_flat_arrays([0, 1]))
    rb.convert(tmp_path, tmp_path / "out")
    save_arrays(tmp_path / "b.hdf5", make_flat_arrays([1]))
    assert len(rb.open(tmp_path)) == 2


def test_d4rl_source_file_is_closed_after_convert(tmp_path):
    rlds_output = rb.convert(save_arrays(tmp_path / "a.hdf5", make_flat_arrays([0, 1])), tmp_path / "data")
    with h5py.File(tmp_path / "a.hdf5", "r+") as file:
        file["rewards"][0] = 0
    assert not rb.verify(tmp_path / "a.hdf5", rlds_output)


def test_d4rl_source_uses_union_of_fields_of_files_in_directory(tmp_path):
    base_arrays = make_flat_arrays([0, 0, 0], [0, 0, 1], next_observations=True, infos__goal=np.ones((3, 2)))
    save_arrays(tmp_path / "0.hdf5", base_arrays)
    save_arrays(
        tmp_path / "1.hdf5",
        base_arrays | {"terminals": np.array([True, True, False]), "next_observations": np.ones((3, 2))},
    )
    first_episode, second_episode = rb.open(tmp_path)
    assert (first_episode.steps["terminals"].sum(), second_episode.steps["terminals"].sum()) == (0, 2)
    assert first_episode.steps["next_observation"][:, 0].tolist() == [1, 2, 2.5, 0]
