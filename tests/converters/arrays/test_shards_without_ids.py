"""Directories whose files each contain several episodes and no episode id."""

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.errors import AmbiguousMappingError
from tests.converters.arrays.test_table_shards import ROWS, read_actions, split_rows, write_shards

OBSERVATIONS = ROWS + 100.0 * (ROWS // 6)
IS_LAST = ROWS % 6 == 5


@pytest.mark.parametrize("rows_per_shard", [3, 4, 5])
@pytest.mark.parametrize("flag", ["terminated", "truncated"])
def test_open_joins_shards_by_next_observation(rows_per_shard, flag, tmp_path):
    write_shards(tmp_path, rows_per_shard, obs=OBSERVATIONS, next_obs=OBSERVATIONS + 1, **{flag: IS_LAST})
    assert read_actions(tmp_path) == split_rows(6, 6)


def test_open_joins_shards_by_start_flag(tmp_path):
    write_shards(tmp_path, 4, first=ROWS % 6 == 0, truncated=IS_LAST)
    assert read_actions(tmp_path, episode_starts="first") == split_rows(6, 6)


@pytest.mark.parametrize("options", [{}, {"episodes": "rows"}])
def test_open_requires_join_files_for_unfinished_episode(options, tmp_path):
    write_shards(tmp_path, 4, truncated=IS_LAST)
    with pytest.raises(AmbiguousMappingError, match="join_files=True"):
        rb.open(tmp_path, **options)
    assert read_actions(tmp_path, **options, join_files=True) == split_rows(6, 6)
    assert read_actions(tmp_path, **options, join_files=False) == split_rows(4, 2, 2, 4)


@pytest.mark.parametrize("rows_per_shard", [4, 5])
def test_open_joins_shards_of_interleaved_environments(rows_per_shard, tmp_path):
    observations = ROWS // 2 + 100.0 * (ROWS % 2) + 1000 * (ROWS >= 6)
    columns = {"obs": observations, "next_obs": observations + 1, "terminated": ROWS // 2 % 3 == 2}
    write_shards(tmp_path, rows_per_shard, env_id=ROWS % 2, **columns)
    assert read_actions(tmp_path) == [[0, 2, 4], [6, 8, 10], [1, 3, 5], [7, 9, 11]]


def test_open_splits_array_files_at_inner_truncations(tmp_path):
    for index in range(2):
        np.savez(tmp_path / f"{index}.npz", obs=OBSERVATIONS, action=ROWS, truncated=IS_LAST)
    assert read_actions(tmp_path) == 2 * split_rows(6, 6)


def test_open_takes_autoreset_mode_from_other_files(tmp_path):
    def write_rollout(name, step_count):
        """Write `step_count` steps of two environments with `next_step` autoreset and a time limit of 5 steps."""
        step_indices = np.repeat(np.arange(step_count + 1)[:, None] % 6, 2, axis=1)
        observations = step_indices + np.array([0.0, 50.0])
        step_columns = {
            "action": step_indices[:-1],
            "reward": 1.0 * (step_indices[:-1] < 5),
            "truncated": step_indices[:-1] == 4,
        }
        np.savez(tmp_path / name, obs=observations[:-1], next_obs=observations[1:], **step_columns)

    write_rollout("0.npz", 5)
    with pytest.raises(AmbiguousMappingError, match="autoreset"):
        rb.open(tmp_path, episodes="environments")
    write_rollout("1.npz", 36)
    assert read_actions(tmp_path, episodes="environments") == 14 * [[0, 1, 2, 3, 4]]
