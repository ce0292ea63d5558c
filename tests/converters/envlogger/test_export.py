"""Tests of exporting schemas that are edge cases for Envlogger, in addition to the cases shared by all formats."""

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.episodes.headers import ABSENT, FLAG_FIELDS, RECORDED
from rlds_builders.episodes.schema import Field, Schema
from rlds_builders.testing import assert_same_batches
from tests.converters.envlogger.log_helpers import read_with_envlogger
from tests.support import random_columns
from tests.support.datasets import FLAT_FIELDS, BatchBackedSource, make_random_source, read_all_episodes


def make_third_party_source():
    step_fields = FLAT_FIELDS | FLAG_FIELDS | {"language_instruction": Field("text"), "discount": Field("float64")}
    schema = Schema(step_fields, {"episode_id": Field("int64"), "episode_metadata/file": Field("text")})
    return BatchBackedSource(random_columns.generate_batch(schema, [3, 1, 0, 2], np.random.default_rng(0)), schema)


CASES = {
    "no actions": lambda: make_random_source(endings=[(RECORDED, True, False)] * 2, action_counts=[0, 0]),
    "no observations": lambda: make_random_source({"action": FLAT_FIELDS["action"]}),
    "zero width": lambda: make_random_source(
        FLAT_FIELDS | {"infos/none": Field("float32", (0,)), "action": Field("int8", (2, 0))}
    ),
    "arrays of text": lambda: make_random_source(
        FLAT_FIELDS | {"infos/a": Field("text", (None,)), "action": Field("bytes", (2, 2))}
    ),
    "ragged actions": lambda: make_random_source(FLAT_FIELDS | {"action": Field("int64", (None, None))}),
    "jpeg": lambda: make_random_source(
        FLAT_FIELDS | {"infos/camera": Field("uint8", (8, 8, 3), image=True, codec="jpeg")}
    ),
    "duplicate name": lambda: make_random_source(FLAT_FIELDS | {"infos/x": Field("int32"), "x": Field("float32")}),
    "scalar infos": lambda: make_random_source(FLAT_FIELDS | {"infos": Field("int32"), "x": Field("float32")}),
    "reserved names": lambda: make_random_source(
        FLAT_FIELDS | {"infos/episode_metadata/x": Field("int32")},
        [(ABSENT, False, True), (RECORDED, True, False)],
        episode={"episode_metadata/final_observation": Field("float32", (2,))},
    ),
    "third-party dataset": make_third_party_source,
}


@pytest.mark.parametrize("case", CASES)
def test_envlogger_export_round_trips_and_opens_in_reference_reader(tmp_path, case):
    source = CASES[case]()
    log = rb.convert(source, tmp_path / "log", "envlogger").path
    assert_same_batches(read_all_episodes(rb.open(log).source), read_all_episodes(source))
    assert len(read_with_envlogger(log)[2]) == len(source)
