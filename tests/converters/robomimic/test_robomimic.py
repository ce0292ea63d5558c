"""Reading and writing robomimic files, including those of LIBERO, robosuite and Isaac Lab."""

import json

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlds_builders as rb
from rlds_builders.testing import assert_same_bits, assert_source_contract
from tests.support import datasets
from tests.support.cli_runner import run_cli
from tests.support.demos import (
    make_libero_tree,
    make_random_frames,
    make_robomimic_demo,
    make_robomimic_tree,
    read_tree,
    write_tree,
)
from tests.support.stock_tfds import read_with_tfds


def assert_round_trip(path, directory, **options):
    conversion = rb.convert(path, directory / "built", **options)
    assert rb.verify(path, conversion)
    export_conversion = rb.convert(conversion, directory / "back.hdf5", "robomimic")
    assert read_tree(export_conversion.path) == read_tree(path)
    return conversion


def assert_episode_matches_demo(episode, demo):
    steps, row_count = episode["steps"], len(demo["actions"])
    for path, key in {"action": "actions", "reward": "rewards", "dones": "dones", "states": "states"}.items():
        assert_same_bits(steps[path][:row_count], demo[key][()], key)
    for key in demo["obs"]:
        assert_same_bits(steps["observation"][key], np.concatenate([demo["obs"][key], demo["next_obs"][key][-1:]]))
    assert steps["is_terminal"].tolist() == [False] * row_count + [True]
    assert steps["present"]["states"].tolist() == [True] * row_count + [False]
    assert episode["episode_metadata"]["model_file"].decode() == demo.attrs["model_file"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tfds-ph-lift/lift_low_dim.hdf5", "tfds-mh-lift-image/lift_image.hdf5"])
def test_convert_round_trips_public_robomimic_samples_and_matches_tfds(samples, tmp_path, name):
    path = samples / "robomimic" / name
    episodes = read_with_tfds(assert_round_trip(path, tmp_path), "all")
    with h5py.File(path) as file:
        assert len(episodes) == len(file["data"])
        for episode in episodes:
            assert_episode_matches_demo(episode, file["data"][episode["episode_id"].decode()])


def test_convert_round_trips_robomimic_demos_and_matches_tfds(tmp_path):
    path = write_tree(
        tmp_path / "a.hdf5", make_robomimic_tree({index: make_robomimic_demo(index, 3 + index) for index in range(3)})
    )
    assert_source_contract(rb.open(path).source)
    conversion = assert_round_trip(path, tmp_path)
    assert "profile='openx'" in str(conversion)
    with h5py.File(path) as file:
        for index, episode in enumerate(read_with_tfds(conversion)):
            assert_episode_matches_demo(episode, file[f"data/demo_{index}"])


def test_convert_round_trips_single_file_robomimic_directory_through_png(tmp_path):
    path = write_tree(tmp_path / "demos" / "a.hdf5", make_robomimic_tree({7: make_robomimic_demo(7)}, train=[7, 8]))
    conversion = rb.convert(path.parent, tmp_path / "built", images="png")
    actual_tree = dict(read_tree(rb.convert(conversion, tmp_path / "back.hdf5", "robomimic").path))
    assert actual_tree.pop("@rlds_builders")  # The export manifest, which stores the conversion options.
    assert actual_tree == dict(read_tree(path))


def test_robomimic_source_sorts_demos_numerically_and_adds_no_reward(tmp_path):
    def make_minimal_demo(index):
        return {
            key: value
            for key, value in make_robomimic_demo(index).items()
            if key.startswith(("actions", "obs", "states"))
        }

    path = write_tree(tmp_path / "a.hdf5", make_robomimic_tree({10: make_minimal_demo(10), 2: make_minimal_demo(2)}))
    episodes = read_with_tfds(assert_round_trip(path, tmp_path))
    assert [episode["episode_id"] for episode in episodes] == [b"demo_2", b"demo_10"]
    assert set(episodes[0]["steps"]) == {
        "action",
        "observation",
        "states",
        "discount",
        "is_first",
        "is_last",
        "is_terminal",
    }
    assert episodes[1]["steps"]["action"][-1, 0] == 1003.1


def test_convert_stores_robomimic_demo_in_nine_masks_once_and_round_trips_masks(tmp_path):
    masks = {f"{index}0_percent": [1, 77] for index in range(1, 9)} | {"train": [2, 1, 99], "valid": [0, 98]}
    path = write_tree(
        tmp_path / "a.hdf5", make_robomimic_tree({index: make_robomimic_demo(index) for index in range(3)}, **masks)
    )
    converted_dataset = rb.open(assert_round_trip(path, tmp_path))
    assert converted_dataset.splits == {"train": 2, "valid": 1}
    assert [episode["episode_id"] for episode in converted_dataset if episode["episode_metadata/masks/30_percent"]] == [
        "demo_1"
    ]

    assert run_cli("convert", path, tmp_path / "part", "--mask", "30_percent").exit_code == 0
    assert [episode["episode_id"] for episode in rb.open(tmp_path / "part")] == ["demo_1"]
    assert rb.verify(path, tmp_path / "part")
    with pytest.raises(rb.UsageError, match="The masks are: 10_percent"):
        rb.open(path, mask="nothing")


def test_robomimic_source_excludes_demos_outside_train_mask_from_train_split(tmp_path):
    tree = make_robomimic_tree({index: make_robomimic_demo(index) for index in range(4)}, train=[0, 1], valid=[1, 2])
    conversion = assert_round_trip(write_tree(tmp_path / "a.hdf5", tree), tmp_path)
    ids_by_split = {
        name: [episode["episode_id"] for episode in rb.open(conversion, split=name)]
        for name in rb.open(conversion).splits
    }
    assert ids_by_split == {"train": ["demo_0"], "valid": ["demo_1", "demo_2"], "unassigned": ["demo_3"]}


def test_robomimic_sink_regenerates_masks_and_total_for_subset(tmp_path):
    tree = make_robomimic_tree(
        {index: make_robomimic_demo(index) for index in range(4)}, train=[0, 1, 2], valid=[3], good=[0, 3, 9]
    )
    subset = rb.open(write_tree(tmp_path / "a.hdf5", tree))[2:]
    path = rb.convert(subset, tmp_path / "part.hdf5", "robomimic").path
    with h5py.File(path) as file:
        assert (list(file["data"]), file["data"].attrs["total"]) == (["demo_0", "demo_1"], 8)
        masks = {name: list(mask) for name, mask in file["mask"].items()}
        assert masks == {"train": [b"demo_0"], "valid": [b"demo_1"], "good": [b"demo_1"]}
    assert rb.verify(subset, path)


@pytest.mark.slow
@pytest.mark.parametrize("key", ["robot0_eef_pos", "agentview_image"])
@pytest.mark.parametrize("modified_index", [0, 5])
def test_robomimic_source_keeps_next_observations_that_are_not_a_shifted_copy(tmp_path, key, modified_index):
    demos = {index: make_robomimic_demo(index) for index in range(6)}
    demos[modified_index][f"next_obs/{key}"] = demos[modified_index][f"next_obs/{key}"][::-1]
    path = write_tree(tmp_path / "a.hdf5", make_robomimic_tree(demos))
    assert list(rb.open(assert_round_trip(path, tmp_path))[0].steps["next_observation"]) == [key]
    assert_source_contract(rb.open(path).source)
    assert rb.verify(path, rb.convert(path, tmp_path / "jpeg", images="jpeg"), images="jpeg")


def test_convert_preserves_instruction_of_each_libero_task(tmp_path):
    for name, instruction in {"bowl": "pick up the bowl", "drawer": '"open the drawer"'}.items():
        path = write_tree(tmp_path / "suite" / f"{name}_demo.hdf5", make_libero_tree(instruction))
    assert_round_trip(path, tmp_path / "one")
    assert_source_contract(rb.open(tmp_path / "suite").source)
    conversion = rb.convert(tmp_path / "suite", tmp_path / "libero")
    instructions_by_id = {
        episode["episode_id"]: episode["episode_metadata"]["language_instruction"]
        for episode in read_with_tfds(conversion)
    }
    assert instructions_by_id[b"bowl_demo/demo_1"] == b"pick up the bowl"
    assert instructions_by_id[b"drawer_demo/demo_1"] == b"open the drawer"
    assert rb.verify(tmp_path / "suite", rb.convert(conversion, tmp_path / "all.hdf5", "robomimic"))


def make_isaac_demo(row_count):
    tree = {
        "actions": np.ones((row_count, 7), "f4"),
        "obs/eef_pos": np.ones((row_count, 3), "f4"),
        "@seed": row_count,
        "@success": True,
    }
    return tree | {
        "initial_state/robot/joints": np.ones((1, 9), "f4"),
        "states/robot/joints": np.ones((row_count, 9), "f4"),
    }


def make_robosuite_demo(row_count):
    return {
        "actions": np.ones((row_count, 7)),
        "states": np.arange((row_count + 1.0) * 4).reshape(-1, 4),
        "@model_file": "<a/>",
    }


def make_irregular_demo(row_count):
    blobs = np.fromiter((np.zeros(row + 1, np.uint8) for row in range(row_count)), h5py.vlen_dtype(np.uint8))
    tree = {"actions": np.ones((row_count, 2), ">f4"), "obs": np.ones((row_count, 2), "f4" if row_count == 1 else "f8")}
    tree["contacts"] = np.fromiter((np.ones(row + 1, "f4") for row in range(row_count)), h5py.vlen_dtype("f4"))
    tree |= {
        "labels": np.array([b"ab"] * row_count, "S5"),
        "blobs": blobs,
        "empty": None,
        "note": "größer",
        "scale": 2.5,
    }
    return tree | {
        "obs@unit": np.bytes_(b"m" * row_count),
        "@ep_meta": json.dumps({"lang": "wave"}),
        "is_first": np.ones(row_count),
    }


@pytest.mark.parametrize("make_demo", [make_isaac_demo, make_robosuite_demo, make_irregular_demo])
def test_convert_round_trips_third_party_robomimic_files_exactly(tmp_path, make_demo):
    tree = make_robomimic_tree({index: make_demo(row_count) for index, row_count in enumerate([1, 3, 4], 1)})
    tree |= {
        "@version": 2,
        "data@masks": "an attribute",
        "extra/table": np.eye(2),
        "extra@of": "all",
        "data/note": b"x",
    }
    path = write_tree(tmp_path / "a.hdf5", tree)
    assert_source_contract(rb.open(path).source)
    assert_round_trip(path, tmp_path)


def test_robomimic_source_treats_initial_state_as_metadata_despite_one_step_demo(tmp_path):
    path = write_tree(tmp_path / "a.hdf5", make_robomimic_tree({0: make_isaac_demo(1), 1: make_isaac_demo(3)}))
    assert rb.open(path)[0]["episode_metadata/initial_state/robot/joints"].shape == (1, 9)


@pytest.mark.slow
@given(
    st.lists(
        st.tuples(st.integers(1, 5), st.booleans(), st.sets(st.sampled_from(["rewards", "states", "@model_file"]))),
        min_size=1,
        max_size=4,
    )
)
def test_convert_round_trips_robomimic_demos_with_different_keys_exactly(tmp_path_factory, demo_specs):
    directory = tmp_path_factory.mktemp("demos")
    demos = {
        3 * index: {
            key: value
            for key, value in make_robomimic_demo(index, row_count, has_next_observations).items()
            if key not in missing_keys
        }
        for index, (row_count, has_next_observations, missing_keys) in enumerate(demo_specs)
    }
    assert_round_trip(write_tree(directory / "a.hdf5", make_robomimic_tree(demos)), directory)


def test_robomimic_sink_adds_keys_that_the_loader_requires(tmp_path):
    source = datasets.make_counter_source().with_info(splits={"train": np.array([0, 2]), "val": np.array([1])})
    with h5py.File(rb.convert(source, tmp_path / "a.hdf5", "robomimic").path) as file:
        demo = file["data/demo_0"]
        assert json.loads(file["data"].attrs["env_args"]).keys() == {"env_name", "type", "env_kwargs"}
        assert (file["data"].attrs["total"], demo.attrs["num_samples"]) == (9, 3)
        assert [demo[key][:, 0].tolist() for key in ("obs/flat", "next_obs/flat")] == [[0, 1, 2], [1, 2, 3]]
        assert (demo["dones"][()].tolist(), list(file["mask/valid"])) == ([0, 0, 1], [b"demo_1"])


def test_open_reads_edited_robomimic_export_as_plain_file(tmp_path):
    path = rb.convert(datasets.make_counter_source(), tmp_path / "a.hdf5", "robomimic").path
    with h5py.File(path, "r+") as file:
        del file["data/demo_1"]
    dataset = rb.open(path)
    assert [episode.steps["action"][0, 0] for episode in dataset] == [100, 2100]
    assert "edited" in dataset.notes[0]


def test_robomimic_source_reports_or_skips_demo_with_short_array(tmp_path):
    demos = {index: make_robomimic_demo(index, 4 + index) for index in range(3)}
    demos[1]["obs/agentview_image"] = make_random_frames(2)
    path = write_tree(tmp_path / "a.hdf5", make_robomimic_tree(demos))
    cli_result = run_cli("convert", path, tmp_path / "out")
    assert cli_result.exit_code == 1
    expected_message = "a.hdf5: episode data/demo_1: array 'obs/agentview_image' has 2 rows; expected 5 for 5 actions"
    assert expected_message in cli_result.stderr
    assert "3 found, 2 written, 1 skipped" in run_cli("convert", path, tmp_path / "out", "--skip-bad").stdout
