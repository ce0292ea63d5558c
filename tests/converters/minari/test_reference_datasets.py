"""Tests on datasets with known values, which Minari 0.3 to 0.6 recorded in the counter environment."""

import hashlib
import json

import h5py
import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.testing import assert_same_bits, assert_source_contract
from tests.support import real_minari
from tests.support.cli_runner import run_python
from tests.support.real_minari import COUNTER_DATASETS_DIRECTORY, FORMAT_BY_CONTAINER
from tests.support.stock_tfds import read_with_tfds

DATASET_NAMES = sorted(directory.name for directory in COUNTER_DATASETS_DIRECTORY.iterdir() if directory.is_dir())


def load_expected_values(name):
    expected = json.loads((COUNTER_DATASETS_DIRECTORY / name / "expected.json").read_text())
    return COUNTER_DATASETS_DIRECTORY / name / expected["path"], expected


def unflatten_observation(rows, columns):
    slices = {name: rows[:, start:end] for name, (start, end) in columns.items()}
    arm_observation = {"0": slices["arm/0"].argmax(axis=1), "1": slices["arm/1"].reshape(-1, 2, 2).astype(np.float32)}
    return {"state": slices["state"], "arm": arm_observation, "pixels": slices["pixels"].astype(np.uint8)}


@pytest.mark.slow
@pytest.mark.parametrize("name", DATASET_NAMES)
def test_minari_conversion_of_counter_dataset_has_expected_values_in_tfds(tmp_path, name):
    path, expected = load_expected_values(name)
    assert_source_contract(rb.open(path).source)
    rlds_path = rb.convert(path, tmp_path / "counter").path
    assert rb.verify(path, rlds_path)
    for index, (episode, expected_episode) in enumerate(
        zip(read_with_tfds(rlds_path), expected["episodes"], strict=True)
    ):
        steps, counter_values = episode["steps"], np.array(expected_episode["observations"])
        observation = steps["observation"]
        if "flattened_columns" in expected:
            observation = unflatten_observation(observation, expected["flattened_columns"])
        is_nested = expected["variant"] == "nested"
        assert_same_bits(
            observation["state"] if is_nested else observation, np.stack([counter_values, counter_values + 0.1], axis=1)
        )
        actions = np.array([*expected_episode["actions"], 0])
        assert_same_bits(steps["action"], actions if is_nested else actions[:, None].astype(np.float32))
        assert_same_bits(steps["reward"], np.array([*map(float, expected_episode["rewards"]), 0]))
        assert steps["is_terminal"].tolist() == [False] * expected_episode["num_actions"] + [
            expected_episode["terminated"]
        ]
        assert steps["discount"].tolist() == [1] * (expected_episode["num_actions"] - 1) + [
            not expected_episode["terminated"],
            0,
        ]
        ending = {
            "final_observation": b"recorded",
            "terminated": expected_episode["terminated"],
            "truncated": expected_episode["truncated"],
        }
        assert episode["ending"] == ending
        has_seed = episode["present"]["episode_metadata"]["seed"]
        assert (int(episode["episode_metadata"]["seed"]) if has_seed else None) == expected_episode["seed"]
        assert episode["episode_metadata"]["rewards_max"] == float(expected_episode["rewards"][-1])
        if not is_nested:
            continue
        assert_same_bits(observation["arm"]["0"], counter_values)
        assert_same_bits(observation["arm"]["1"], np.repeat(counter_values, 4).reshape(-1, 2, 2).astype(np.float32))
        assert_same_bits(steps["infos"]["success"], counter_values % 2 == 1)
        assert_same_bits(steps["infos"]["phys"]["qpos"], counter_values[:, None] + [0, 0.25, 0.5])
        if "flattened_columns" not in expected:
            assert observation["text"].tolist() == [
                f"ep{index} t{step_index}".encode() for step_index in range(len(counter_values))
            ]
        assert expected_episode["pixels_sha256"] in (
            "lossy",
            hashlib.sha256(observation["pixels"].tobytes()).hexdigest(),
        )


@pytest.mark.slow
@pytest.mark.parametrize("container", FORMAT_BY_CONTAINER)
@pytest.mark.parametrize("name", DATASET_NAMES)
def test_minari_round_trip_supports_every_version_and_container(tmp_path, name, container):
    path, expected = load_expected_values(name)
    export_path = rb.convert(
        rb.convert(path, tmp_path / "counter"), tmp_path / path.name, FORMAT_BY_CONTAINER[container]
    ).path
    assert rb.verify(path, export_path)
    dataset = real_minari.load_minari_dataset(export_path)
    assert (dataset.spec.total_steps, dataset.storage.metadata["author"]) == (9, {"Test Author"})
    assert dataset.storage.jpeg_encoding == name.endswith("jpeg")
    seeds = [entry.get("seed") for entry in dataset.storage.get_episode_metadata(range(3))]
    assert seeds == [episode["seed"] for episode in expected["episodes"]]
    if (path / "data" / "metadata.json").exists():
        real_minari.assert_same_minari_dataset(export_path, path)
    else:
        assert [entry.actions.ravel().tolist() for entry in dataset] == [
            entry["actions"] for entry in expected["episodes"]
        ]


def test_minari_conversion_copies_jpegs_and_encodes_raw_pixels_as_png(tmp_path):
    path, _ = load_expected_values("0.5.4-hdf5-nested-jpeg")
    with h5py.File(path / "data" / "main_data.hdf5") as file:
        stored_jpegs = [row.tobytes() for row in file["episode_2/observations/pixels"]]
    rlds_output = rb.convert(path, tmp_path / "jpeg")
    for conversion in (rlds_output, rb.convert(rlds_output, tmp_path / "back-v0", "minari-arrow")):
        assert rb.open(conversion)[2].steps["observation"]["pixels"].encoded.tolist() == stored_jpegs
    raw_dataset = rb.open(rb.convert(load_expected_values("0.4.3-nested")[0], tmp_path / "raw"))
    assert raw_dataset.schema.steps["observation/pixels"].codec == "png"
    assert raw_dataset.schema.tuples == {"observation/arm"}


@pytest.mark.slow
def test_minari_conversion_imports_neither_minari_nor_environment(tmp_path):
    code = """
import sys, rlds_builders as rb
for index, path in enumerate(sys.argv[2:]):
    rb.convert(path, f"{sys.argv[1]}/copy-v{index}", "minari")
print(*sorted(sys.modules.keys() & {"minari", "gymnasium", "counter_env", "tensorflow"}))
"""
    assert (
        run_python(
            code, tmp_path, load_expected_values("0.3.1-flat")[0], load_expected_values("0.6.0-arrow-nested-raw")[0]
        ).strip()
        == ""
    )
