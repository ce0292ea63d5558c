"""Tests of the Minari formats on published third-party datasets."""

import json

import h5py
import minari
import pytest

import rlds_builders as rb
from rlds_builders.storage import hdf5
from rlds_builders.testing import assert_same_bits
from tests.support import real_minari
from tests.support.real_minari import FORMAT_BY_CONTAINER

DOOR_DATASET_ID = "D4RL/door/human-v2"


@pytest.mark.slow
@pytest.mark.parametrize("container", FORMAT_BY_CONTAINER)
def test_minari_round_trip_preserves_door_dataset(samples, tmp_path, monkeypatch, container):
    root = samples / "minari" / "agilerl-door-human-v2"
    rlds_output = rb.convert(root, tmp_path / "door")
    assert (rlds_output.episodes, rlds_output.steps) == (25, 6729 + 25)
    export_path = rb.convert(rlds_output, tmp_path / "root" / DOOR_DATASET_ID, FORMAT_BY_CONTAINER[container]).path
    assert rb.verify(root / DOOR_DATASET_ID, export_path)
    real_minari.assert_same_minari_dataset(export_path, root / DOOR_DATASET_ID)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "root"))
    assert (
        list(minari.list_local_datasets())
        == [minari.load_dataset(DOOR_DATASET_ID).spec.dataset_id]
        == [DOOR_DATASET_ID]
    )
    for namespace in ("D4RL", "D4RL/door"):
        expected_metadata = json.loads((root / namespace / "namespace_metadata.json").read_text())
        assert minari.namespace.get_namespace_metadata(namespace) == expected_metadata


@pytest.mark.slow
@pytest.mark.parametrize("container", FORMAT_BY_CONTAINER)
def test_minari_round_trip_preserves_d4rl_samples(samples, tmp_path, container):
    files = [file for file in sorted((samples / "d4rl").rglob("*.*5")) if file.name != "scoring.hdf5"]
    assert len(files) > 25
    for index, file in enumerate(files):
        export_path = rb.convert(file, tmp_path / f"data-v{index}", FORMAT_BY_CONTAINER[container]).path
        dataset = real_minari.load_minari_dataset(export_path)
        last_episode = dataset[-1]
        assert last_episode.observations[-1] in dataset.observation_space
        assert last_episode.terminations[-1] or last_episode.truncations[-1]
        d4rl_path = rb.convert(
            rb.convert(export_path, tmp_path / f"rlds{index}"), tmp_path / f"{index}.hdf5", "d4rl"
        ).path
        with h5py.File(file) as original_file, h5py.File(d4rl_path) as exported_file:
            expected_members, actual_members = (
                dict(hdf5.walk_group(original_file)),
                dict(hdf5.walk_group(exported_file)),
            )
            assert actual_members.keys() == expected_members.keys(), file
            for key, member in expected_members.items():
                if isinstance(member, h5py.Dataset):
                    assert_same_bits(actual_members[key][...], member[...], f"{file}: {key}")
