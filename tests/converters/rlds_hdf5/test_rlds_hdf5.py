"""Tests of the rlds-hdf5 format and of reading Kabuki files."""

import json

import h5py
import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.episodes.schema import Field
from rlds_builders.testing import assert_same_batches, assert_same_bits, assert_source_contract
from tests.support.cli_runner import run_cli
from tests.support.datasets import FLAT_FIELDS, make_counter_source, make_random_source, read_all_episodes
from tests.support.stock_tfds import read_with_tfds

IMAGE_FIELD = Field("uint8", (8, 8, 3), image=True)
EDGE_CASE_FIELDS = FLAT_FIELDS | {
    "camera/png": IMAGE_FIELD.replace(codec="png"),
    "camera/jpeg": IMAGE_FIELD.replace(codec="jpeg"),
    "camera/varied": IMAGE_FIELD.replace(codec="png", shape=(None, None, 3)),
    "contacts": Field("float16", (None, 3)),
    "blobs": Field("bytes", (2,)),
    "episodes": Field("int8"),
}


def write_kabuki(path, **changes):
    steps = read_all_episodes(make_counter_source()).steps | changes
    with h5py.File(path, "w") as file:
        for key, values in steps.items():
            if values is not None:
                file.create_dataset(key, data=values, compression="gzip")
    return path


def test_rlds_hdf5_sink_writes_file_that_plain_h5py_reads(tmp_path):
    fields = EDGE_CASE_FIELDS | {"language_instruction": Field("text")}
    splits = {"train": range(6), "val": [6, 7]}
    source = make_random_source(
        fields, episode={"episode_metadata/seed": Field("uint64")}, metadata={"a": [1]}, splits=splits
    )
    path = rb.convert(source, tmp_path / "data.hdf5", "rlds-hdf5").path
    assert rb.verify(source, path)
    original_episode = rb.Dataset(source)[2]
    with h5py.File(path) as file:
        assert (file.attrs["format"], file.attrs["version"]) == ("rlds-hdf5", 1)
        assert json.loads(file.attrs["metadata"]) == {"a": [1]}
        row_slice = slice(*file["episode_offsets"][2:4])
        for key in ("observation", "action", "reward", "discount", "is_first", "is_last", "is_terminal", "camera/png"):
            assert_same_bits(file[key][row_slice], original_episode[f"steps/{key}"], key)
        assert [row.tobytes() for row in file["camera/jpeg"][row_slice]] == list(
            original_episode.steps["camera"]["jpeg"].encoded
        )
        contacts = file["contacts"][row_slice.start].view("float16").reshape(file["shapes/contacts"][row_slice.start])
        assert_same_bits(contacts, original_episode.steps["contacts"][0])
        assert_same_bits(file["steps/episodes"][row_slice], original_episode.steps["episodes"])
        texts = [text.replace("\0", "\ufffd") for text in original_episode.steps["language_instruction"]]
        assert file["language_instruction"].asstr()[row_slice].tolist() == texts
        assert file["episodes/episode_metadata/seed"][2] == original_episode["episode_metadata/seed"]
        assert file["splits/val"][:].tolist() == [6, 7]


def test_rlds_hdf5_round_trip_works_without_export_manifest(tmp_path):
    source = make_random_source(
        EDGE_CASE_FIELDS, metadata={"weight": np.ones(2)}, splits={"train": range(6), "val": [6, 7]}
    )
    path = rb.convert(source, tmp_path / "data.hdf5", "rlds-hdf5").path
    with h5py.File(path, "r+") as file:
        del file.attrs["rlds_builders"]
    assert rb.verify(source, path)
    assert_source_contract(rb.open(path).source)


def test_rlds_hdf5_source_reads_array_added_to_export(tmp_path):
    path = rb.convert(make_counter_source(), tmp_path / "data.hdf5", "rlds-hdf5").path
    with h5py.File(path, "r+") as file:
        file["label"] = np.arange(12)
    assert rb.open(path)[1].steps["label"].tolist() == [4, 5]


def test_rlds_hdf5_source_splits_kabuki_file_at_flags(tmp_path):
    path = write_kabuki(tmp_path / "kabuki.hdf5")
    assert_source_contract(rb.open(path).source)
    episodes = read_with_tfds(rb.convert(path, tmp_path / "rlds"))
    assert [episode["steps"]["action"].ravel().tolist() for episode in episodes[:2]] == [[100, 101, 102, 0], [1100, 0]]
    assert [episode["ending"]["terminated"] for episode in episodes] == [True, False, True]
    assert {episode["ending"]["final_observation"] for episode in episodes} == {b"recorded"}
    assert rb.verify(path, rb.convert(path, tmp_path / "copy.hdf5", "rlds-hdf5"))


def test_rlds_hdf5_source_reads_kabuki_float_flags_and_misspelled_discounts(tmp_path):
    expected_batch = read_all_episodes(make_counter_source())
    flags = {
        key: expected_batch.steps[key].astype(np.float32)[:, None] for key in ("is_first", "is_last", "is_terminal")
    }
    path = write_kabuki(tmp_path / "kabuki.hdf5", discount=None, discounnts=expected_batch.steps["reward"], **flags)
    actual_batch = read_all_episodes(rb.open(path).source)
    assert_same_bits(actual_batch.steps.pop("discounnts"), expected_batch.steps["reward"])
    actual_batch.episode = expected_batch.episode = {}
    assert_same_batches(actual_batch, expected_batch)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward": np.zeros(11)}, "reward: expected 12 rows, found 11"),
        ({"is_last": np.zeros((12, 2))}, "is_last: expected one flag per step"),
        ({"episode_offsets": np.array([0, 6, 4, 12])}, "expected row offsets that ascend from 0"),
        ({"episode_offsets": np.array([0, 4, 20])}, "expected 20 rows, found 12"),
        ({"episode_offsets": np.array([0.0, 12])}, "expected a list of integers"),
        ({"episodes/seed": np.zeros(2)}, "episodes/seed: expected 3 rows, found 2"),
        ({"splits/train": np.array([0, 5])}, "each of the 3 episodes in exactly one split"),
    ],
)
def test_rlds_hdf5_source_names_inconsistent_array(tmp_path, changes, message):
    cli_result = run_cli("convert", write_kabuki(tmp_path / "bad.hdf5", **changes), tmp_path / "out")
    assert cli_result.exit_code == 1
    assert message in cli_result.stderr and "bad.hdf5" in cli_result.stderr
