"""The contract that every source must meet, for the tests of a format. It needs no test framework."""

import pickle  # noqa: TID251  (only what this process has just pickled)
from typing import Any

import numpy as np

from rlds_builders.building.execution import DEFAULT_EXECUTION
from rlds_builders.building.source_factory import OpenedDataset
from rlds_builders.building.source_scan import scan_source
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import create_standard_batch, extract_headers, has_ending_fields
from rlds_builders.episodes.index import NO_NEXT_CHUNK, EpisodeListing
from rlds_builders.episodes.schema import Array, Schema
from rlds_builders.formats.source import ScannedSource, Source
from rlds_builders.storage import typed_json

__all__ = ["assert_source_contract"]

_IDENTITY_ATTRIBUTES = ("numbers", "parents", "step_offsets", "next_offsets")


def assert_source_contract(source: Source | OpenedDataset) -> None:
    """Raise `AssertionError` unless `source` meets the contract of `Source`. It reads every episode into memory.

    The listing, splits and headers must agree with the episodes, and a scan must not change an episode's identity.
    The schema and metadata must be storable. Reading out of order, from a pickled copy, or one field at a time must
    return the same bits as reading everything. A batch that does not match the schema raises `DataError`.

    Args:
        source: an instance of a format's class, or a `Dataset`, with at least one episode.
    """
    source = source if isinstance(source, Source) else source.source
    _require_true(len(source) > 0, "len(source) is 0; the contract test needs at least one episode.")
    listing = source.info.episodes
    _check_listing(listing, len(source))
    scanned_source = scan_source(source, DEFAULT_EXECUTION)
    _check_listing(scanned_source.index, len(source))
    for name in _IDENTITY_ATTRIBUTES:
        _require_equal(
            getattr(scanned_source.index, name), getattr(listing, name), f"info.episodes.{name} after a scan"
        )
    _check_info(scanned_source)

    batch = EpisodeBatch.join(scanned_source.read())
    batch.validate_columns(scanned_source.schema)
    _require_equal(batch.lengths, scanned_source.index.lengths, "EpisodeBatch.lengths, compared with the headers")
    if has_ending_fields(scanned_source.schema):
        _check_standard_fields(scanned_source, batch)
    _check_partial_reads(scanned_source, batch)


def assert_same_bits(actual: Any, expected: Any, label: str = "array") -> None:
    """Raise `AssertionError`, prefixed with `label`, unless `actual` and `expected` match in dtype, shape and bits."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    _require_equal((actual.dtype, actual.shape), (expected.dtype, expected.shape), f"{label}: dtype and shape")
    if actual.dtype != object:
        if actual.tobytes() != expected.tobytes():
            raise AssertionError(f"{label}: got {actual}; expected {expected}.")
        return
    for actual_item, expected_item in zip(actual.flat, expected.flat, strict=True):
        if isinstance(expected_item, np.ndarray):
            assert_same_bits(actual_item, expected_item, label)
        else:
            _require_equal((type(actual_item), actual_item), (type(expected_item), expected_item), label)


def assert_same_batches(actual: EpisodeBatch, expected: EpisodeBatch) -> None:
    """Raise `AssertionError` unless the batches `actual` and `expected` have the same lengths, fields and bits."""
    _require_equal(actual.lengths, expected.lengths, "EpisodeBatch.lengths")
    for actual_columns, expected_columns in ((actual.steps, expected.steps), (actual.episode, expected.episode)):
        _require_equal(sorted(actual_columns), sorted(expected_columns), "field paths")
        for path, column in expected_columns.items():
            assert_same_bits(actual_columns[path], column, path)


def _check_listing(listing: EpisodeListing, episode_count: int) -> None:
    for name, value in vars(listing).items():
        if isinstance(value, np.ndarray):
            _require_equal(value.shape, (episode_count,), f"shape of info.episodes.{name}")
    _require_true(
        (listing.sizes > 0).all(), f"info.episodes.sizes must be positive; got a size of {listing.sizes.min()}."
    )

    episode_numbers, skipped_numbers = set(listing.numbers.tolist()), set(listing.skipped_numbers)
    out_of_range_numbers = sorted(
        episode_number
        for episode_number in episode_numbers | skipped_numbers
        if not 0 <= episode_number < listing.number_count
    )
    _require_true(
        not out_of_range_numbers, f"Episode numbers {out_of_range_numbers} are outside range({listing.number_count})."
    )
    _require_equal(sorted(episode_numbers & skipped_numbers), [], "numbers that are both listed and in skipped_numbers")
    _require_true(
        len(set(zip(listing.numbers.tolist(), listing.parents.tolist(), strict=True))) == len(episode_numbers),
        "Episodes with the same value in info.episodes.numbers must have the same value in info.episodes.parents.",
    )
    _require_true(
        (listing.step_offsets >= 0).all(),
        f"info.episodes.step_offsets must not be negative. The minimum is {listing.step_offsets.min()}.",
    )
    _require_true(
        ((listing.next_offsets == NO_NEXT_CHUNK) | (listing.next_offsets > listing.step_offsets)).all(),
        f"Each of info.episodes.next_offsets must be {NO_NEXT_CHUNK} or greater than the episode's step offset.",
    )


def _check_info(source: ScannedSource) -> None:
    schema, metadata = source.schema, source.info.metadata
    split_indices = np.sort(np.concatenate(list(source.info.splits.values())))
    _require_equal(split_indices, np.arange(len(source)), "sorted indices of all info.splits")
    _require_equal(
        Schema.from_tree(typed_json.loads(typed_json.dumps(schema.to_tree()))), schema, "schema after serialization"
    )
    _require_true(
        typed_json.is_equal(typed_json.loads(typed_json.dumps(metadata)), metadata),
        "info.metadata changes when it is serialized. Use only values that `typed_json` can serialize losslessly.",
    )


def _check_standard_fields(source: ScannedSource, batch: EpisodeBatch) -> None:
    scanned_listing, episode_ids = source.index, batch.episode["episode_id"]
    _require_equal(
        scanned_listing.headers, extract_headers(batch, source.schema), "headers, compared with the episode fields"
    )
    _require_equal(len(set(episode_ids)), len(source), "count of distinct episode_id values")
    if scanned_listing.ids is not None:
        _require_equal(scanned_listing.ids, episode_ids, "info.episodes.ids, compared with the episode_id fields")
    expected_flags = create_standard_batch(scanned_listing.headers).steps
    for flag in ("is_first", "is_last", "is_terminal"):
        assert_same_bits(batch.steps[flag], expected_flags[flag], flag)


def _check_partial_reads(source: ScannedSource, batch: EpisodeBatch) -> None:
    indices: Array = np.random.default_rng(0).integers(len(source), size=3)
    unpickled_source = pickle.loads(pickle.dumps(source))
    assert_same_batches(EpisodeBatch.join(unpickled_source.read(indices)), batch.take(indices))

    first_episode = batch.slice(0, 1)
    for path, field in source.schema.steps.items():
        (projected_batch,) = source.read([0], Schema({path: field}))
        _require_equal(
            [*projected_batch.steps, *projected_batch.episode], [path], f"fields read when only {path!r} is requested"
        )
        assert_same_bits(projected_batch.steps[path], first_episode.steps[path], path)


def _require_true(condition: Any, message: str) -> None:
    """Raise `AssertionError` with `message` if `condition` is false. Unlike `assert`, it runs under `python -O`."""
    if not condition:
        raise AssertionError(message)


def _require_equal(actual: Any, expected: Any, label: str) -> None:
    actual, expected = (value.tolist() if isinstance(value, np.ndarray) else value for value in (actual, expected))
    if actual != expected:
        raise AssertionError(f"{label}: got {actual!r}; expected {expected!r}.")
