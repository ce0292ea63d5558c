"""Schema inference from rollouts."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlds_builders as rb
from rlds_builders.episodes.headers import ABSENT
from rlds_builders.episodes.rollout import Rollout
from rlds_builders.episodes.schema_inference import SchemaScan

COLUMNS = st.builds(
    lambda row_count, width, dtype: np.zeros((row_count, width), dtype),
    st.integers(0, 2),
    st.integers(1, 2),
    st.sampled_from(["int16", "float32", "float64"]),
)
ROLLOUTS = st.builds(
    lambda steps, episode_values: Rollout("some", 2, ABSENT, steps, episode_values),
    st.dictionaries(st.sampled_from(["observation", "action", "infos/x"]), COLUMNS),
    st.dictionaries(st.just("episode_metadata/seed"), st.sampled_from([1, 0.5, None])),
)


def scan_partitions(partitions):
    merged_scan = SchemaScan(rb.Schema({}))
    for partition in partitions:
        partition_scan = SchemaScan(rb.Schema({}))
        for rollout in partition:
            partition_scan.add_rollout(rollout)
        merged_scan.merge_scan(partition_scan)
    return merged_scan.build_schema()


@given(st.lists(st.lists(ROLLOUTS, max_size=3), max_size=4))
def test_schema_scan_of_partitions_matches_single_scan(partitions):
    expected_schema = SchemaScan(
        rb.Schema({}), [rollout for partition in partitions for rollout in partition]
    ).build_schema()
    actual_schema = scan_partitions(partitions)
    assert actual_schema == expected_schema
    assert list(actual_schema.steps) == list(expected_schema.steps)


def test_schema_scan_names_episode_and_field_of_conflict():
    step_columns_by_id = {"first": {"x": np.zeros(2)}, "second": {}, "third": {"x": np.zeros((2, 3))}}
    first_rollout, *later_rollouts = (
        Rollout(episode_id, 2, ABSENT, step_columns) for episode_id, step_columns in step_columns_by_id.items()
    )
    with pytest.raises(rb.DataError, match="episode third: field x: expected"):
        scan_partitions([[first_rollout], later_rollouts])
