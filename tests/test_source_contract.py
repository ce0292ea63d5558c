"""The shipped contract test fails on sources that break the contract."""

import ast
import dataclasses
from pathlib import Path

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders import testing
from tests.support.datasets import make_random_source


class ForwardingSource(rb.Source):
    """Uses only the supported interface."""

    def __init__(self, episodes=None, **attributes):
        source = make_random_source()
        self.batch = rb.EpisodeBatch.join(source.read())
        episodes = episodes or rb.list_episodes(self.batch.lengths * 100)
        super().__init__(rb.SourceInfo(Path("memory"), source.schema, episodes, **attributes))

    def read_batch(self, indices, schema, threads):
        return self.batch.take(indices)


class SortingSource(ForwardingSource):
    def read_batch(self, indices, schema, threads):
        return self.batch.take(np.sort(indices))


def test_assert_source_contract_accepts_a_correct_source():
    testing.assert_source_contract(ForwardingSource())
    testing.assert_source_contract(ForwardingSource(rb.list_episodes(np.ones(8), skipped_numbers=(2,))))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sizes": np.zeros(8)}, "sizes must be positive"),
        ({"numbers": np.arange(7)}, "shape of info.episodes.numbers"),
        ({"numbers": np.arange(1, 9)}, r"numbers \[8\] are outside range\(8\)"),
        ({"numbers": np.zeros(8, int)}, "same value in info.episodes.parents"),
        ({"skipped_numbers": (3,)}, "both listed and in skipped_numbers"),
        ({"next_offsets": np.zeros(8, int)}, "next_offsets must be"),
        ({"ids": np.array(list("abcdefgh"), object)}, "info.episodes.ids"),
    ],
)
def test_assert_source_contract_rejects_a_wrong_listing(changes, message):
    source = ForwardingSource(dataclasses.replace(rb.list_episodes(np.ones(8)), **changes))
    with pytest.raises(AssertionError, match=message):
        testing.assert_source_contract(source)


def test_assert_source_contract_rejects_overlapping_splits():
    with pytest.raises(AssertionError, match=r"info\.splits"):
        testing.assert_source_contract(ForwardingSource(splits={"train": np.arange(8), "val": np.arange(1)}))


def test_assert_source_contract_rejects_a_source_that_ignores_the_requested_order():
    with pytest.raises(AssertionError, match="expected"):
        testing.assert_source_contract(SortingSource())


def test_testing_module_has_no_assert_statement_that_optimization_would_remove():
    tree = ast.parse(Path(testing.__file__).read_text())
    assert not [node for node in ast.walk(tree) if isinstance(node, ast.Assert)]
