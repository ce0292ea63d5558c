"""Rewards that are float32 in one dataset and float64 in another are combined without loss."""

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.episodes.schema import Field
from rlds_builders.testing import assert_same_bits
from tests.support.datasets import FLAT_FIELDS, make_random_source


def load_rewards(dataset):
    return dataset.steps().to_arrays()["reward"]


@pytest.mark.parametrize("dtypes", [("float32", "float64"), ("float64", "float32")])
def test_mix_merge_and_append_promote_float32_to_float64(tmp_path, dtypes):
    sources = [
        make_random_source(FLAT_FIELDS | {"reward": Field(dtype)}, episode={"score": Field(dtype)}) for dtype in dtypes
    ]
    paths = [rb.convert(source, tmp_path / dtype).path for source, dtype in zip(sources, dtypes, strict=True)]
    expected = np.concatenate([load_rewards(rb.open(path)) for path in paths])
    scores = [episode["score"] for path in paths for episode in rb.open(path)]
    assert (expected != expected.astype(np.float32)).any()

    assert_same_bits(rb.mix([rb.open(path).steps() for path in paths]).to_arrays()["reward"], expected)
    assert_same_bits(load_rewards(rb.merge(paths)), expected)
    assert_same_bits(load_rewards(rb.open(rb.convert(rb.merge(paths), tmp_path / "merged"))), expected)
    rb.append(paths[1], paths[0])
    assert_same_bits(load_rewards(rb.open(paths[0])), expected)
    assert_same_bits([episode["score"] for episode in rb.open(paths[0])], scores)
