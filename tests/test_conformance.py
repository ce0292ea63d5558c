"""Every writable format returns the data that was written, directly and through each other format."""

import gc
from itertools import permutations

import numpy as np
import psutil
import pytest

import rlds_builders as rb
from rlds_builders.episodes.headers import RECORDED
from rlds_builders.episodes.schema import Field
from rlds_builders.errors import LossError
from rlds_builders.formats import registry
from rlds_builders.storage import typed_json
from rlds_builders.testing import assert_same_batches, assert_same_bits, assert_source_contract
from tests.support import datasets
from tests.support.datasets import FLAT_FIELDS, make_random_source, read_all_episodes
from tests.support.formats import WRITABLE_FORMATS, write_dataset
from tests.support.reference_readers import REFERENCE_READERS
from tests.support.round_trip_cases import METADATA, NESTED_FIELDS, ROUND_TRIP_CASES


def assert_round_trip(path, format, expected):
    assert registry.detect_format(path).name.split("-")[0] == format.split("-")[0]
    actual = rb.open(path).source
    order = actual.info.episodes.original_order
    assert_same_batches(read_all_episodes(actual).take(order), read_all_episodes(expected))
    assert actual.schema.tuples == expected.schema.tuples
    assert typed_json.is_equal(actual.info.metadata, expected.info.metadata)
    assert {name: sorted(np.argsort(order)[indices]) for name, indices in actual.info.splits.items()} == {
        name: sorted(indices) for name, indices in expected.info.splits.items()
    }
    assert rb.verify(expected, path)


@pytest.mark.parametrize("case", ROUND_TRIP_CASES)
@pytest.mark.parametrize("format", WRITABLE_FORMATS)
def test_format_round_trip_preserves_episodes(tmp_path, format, case):
    source = ROUND_TRIP_CASES[case]()
    path = write_dataset(source, tmp_path, format)
    assert_round_trip(path, format, source)
    assert_source_contract(rb.open(path).source)


@pytest.mark.parametrize("format", WRITABLE_FORMATS)
def test_native_client_reads_every_transition_without_export_manifest(tmp_path, format):
    source = make_random_source(
        FLAT_FIELDS | {"reward": Field("float64")}, [(RECORDED, True, False), (RECORDED, False, True)] * 3
    )
    native_episodes = REFERENCE_READERS[format](write_dataset(source, tmp_path, format))
    for (observations, actions, rewards, terminated), episode in zip(native_episodes, rb.Dataset(source), strict=True):
        assert_same_bits(observations, episode.steps["observation"])
        assert_same_bits(actions, episode.steps["action"][:-1])
        assert_same_bits(rewards, episode.steps["reward"][:-1])
        assert terminated == episode["ending/terminated"]


@pytest.mark.slow
@pytest.mark.parametrize(("first_format", "second_format"), list(permutations(WRITABLE_FORMATS, 2)))
@pytest.mark.sweep
def test_convert_between_two_formats_is_lossless(tmp_path, first_format, second_format):
    source = make_random_source(NESTED_FIELDS, tuples=["observation/arm"], metadata=METADATA)
    assert_round_trip(
        write_dataset(write_dataset(source, tmp_path / "a", first_format), tmp_path / "b", second_format),
        second_format,
        source,
    )


@pytest.mark.parametrize("format", WRITABLE_FORMATS)
def test_convert_preserves_or_rejects_ragged_rows(tmp_path, format):
    source = make_random_source(FLAT_FIELDS | {"infos/contacts": Field("float32", (None, 3))})
    try:
        assert_round_trip(write_dataset(source, tmp_path, format), format, source)
    except LossError as error:
        assert "infos/contacts" in str(error)
        assert not any(tmp_path.iterdir())
        stored_schema = rb.open(write_dataset(source, tmp_path, format, allow_loss=True)).schema
        assert set(stored_schema.steps) == set(source.schema.steps) - {"infos/contacts"}


@pytest.mark.slow
@pytest.mark.parametrize("format", WRITABLE_FORMATS)
def test_convert_output_is_independent_of_worker_count(tmp_path, format):
    source = make_random_source(endings=datasets.ALL_ENDINGS * 3)
    assert_round_trip(write_dataset(source, tmp_path, format, workers=2), format, source)


@pytest.mark.slow
@pytest.mark.parametrize("format", WRITABLE_FORMATS)
def test_verify_accepts_shuffled_copy(tmp_path, format):
    source = make_random_source()
    path = write_dataset(source, tmp_path, format, shuffle=1)
    assert [episode["episode_index"] for episode in rb.open(path)] != list(range(len(source)))
    assert_round_trip(path, format, source)


@pytest.mark.slow
@pytest.mark.parametrize("format", WRITABLE_FORMATS)
def test_convert_replaces_target_only_with_overwrite(tmp_path, format):
    old_source, new_source = make_random_source(seed=1), make_random_source(seed=2)
    path = write_dataset(old_source, tmp_path, format)
    with pytest.raises(rb.UsageError, match="overwrite=True"):
        write_dataset(new_source, tmp_path, format)
    assert_round_trip(path, format, old_source)
    assert_round_trip(write_dataset(new_source, tmp_path, format, overwrite=True), format, new_source)
    assert not list(tmp_path.rglob(".*.partial"))


@pytest.mark.slow
@pytest.mark.parametrize("format", WRITABLE_FORMATS)
def test_source_closes_files_without_garbage_collection(tmp_path, format):
    """HDF5 locks an open file against writers."""
    gc.disable()
    try:
        path = write_dataset(make_random_source(NESTED_FIELDS), tmp_path / "a", format)
        assert rb.verify(path, rb.convert(path, tmp_path / "data"))
        assert sum(len(episode) for episode in rb.open(path)) > len(rb.open(path)[0])
        assert not [file.path for file in psutil.Process().open_files() if str(tmp_path) in file.path]
    finally:
        gc.enable()
