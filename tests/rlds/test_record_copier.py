"""Records are copied without decoding only if that produces the same episodes."""

import shutil

import pytest

import rlds_builders as rb
from rlds_builders.rlds import dataset_paths, record_copier
from rlds_builders.rlds.record_copier import create_copier
from rlds_builders.testing import assert_same_batches
from tests.support.dataset_scan import scan_dataset
from tests.support.datasets import FLAT_FIELDS, make_random_source, read_all_episodes


@pytest.fixture(scope="module")
def dataset_path(tmp_path_factory):
    return rb.convert(make_random_source(), tmp_path_factory.mktemp("copying") / "data").path


@pytest.fixture(scope="module")
def third_party_path(dataset_path, tmp_path_factory):
    """A dataset with no manifest or index, whose `episode_index` fields differ from the record indices."""
    directory = rb.convert(rb.open(dataset_path)[3:], tmp_path_factory.mktemp("copying") / "data").path
    (directory / dataset_paths.MANIFEST_FILE).unlink()
    shutil.rmtree(directory / dataset_paths.INDEX_DIRECTORY)
    return directory


@pytest.mark.parametrize(
    "make_dataset",
    [
        lambda native_dataset, third_party_dataset: native_dataset[[1, 4]],
        lambda native_dataset, third_party_dataset: native_dataset[[4, 1]],
        lambda native_dataset, third_party_dataset: rb.merge(native_dataset, native_dataset),
        lambda native_dataset, third_party_dataset: rb.merge(native_dataset[2:], native_dataset)[[9, 0, 8, 1]],
        lambda native_dataset, third_party_dataset: third_party_dataset,
        lambda native_dataset, third_party_dataset: rb.merge(third_party_dataset, native_dataset),
        lambda native_dataset, third_party_dataset: rb.merge(
            rb.merge(native_dataset[:2], native_dataset[:2]), third_party_dataset
        ),
    ],
    ids=["subset", "reordered", "merge", "reordered_merge", "third_party", "third_party_merge", "nested_merge"],
)
def test_copier_output_matches_decoding(dataset_path, third_party_path, make_dataset, tmp_path, monkeypatch):
    dataset = make_dataset(rb.open(dataset_path), rb.open(third_party_path))
    assert create_copier(scan_dataset(dataset))
    copied_path = rb.convert(dataset, tmp_path / "copied").path
    monkeypatch.setattr(record_copier, "find_readers", lambda *_: None)
    decoded_path = rb.convert(dataset, tmp_path / "decoded").path
    assert_same_batches(read_all_episodes(rb.open(copied_path)), read_all_episodes(rb.open(decoded_path)))


def test_copier_encodes_nothing_for_shuffle(dataset_path, tmp_path, monkeypatch):
    monkeypatch.delattr(record_copier, "encode_batch")
    monkeypatch.delattr("rlds_builders.rlds.shards.encode_batch")
    shuffled_path = rb.convert(dataset_path, tmp_path / "data", shuffle=0).path
    monkeypatch.undo()
    assert rb.verify(dataset_path, shuffled_path)


def test_create_copier_rejects_chunks(dataset_path):
    assert create_copier(scan_dataset(rb.open(dataset_path, split_episodes=2))) is None


def test_create_copier_rejects_restored_export(dataset_path, tmp_path):
    assert (
        create_copier(scan_dataset(rb.open(rb.convert(dataset_path, tmp_path / "data.h5", "rlds-hdf5").path))) is None
    )


def test_create_copier_rejects_changed_schema(dataset_path, tmp_path):
    wider_path = rb.convert(make_random_source(FLAT_FIELDS | {"reward": rb.Field("float64")}), tmp_path / "data").path
    assert create_copier(scan_dataset(rb.merge(dataset_path, wider_path))) is None
    assert create_copier(scan_dataset(rb.open(dataset_path).scale_rewards(2))) is None
