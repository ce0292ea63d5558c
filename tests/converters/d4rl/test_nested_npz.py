"""Tests of D4RL exports to .npz whose observations are a group of arrays."""

import numpy as np

import rlds_builders as rb


def test_d4rl_export_reader_restores_npz_with_nested_observations(tmp_path):
    values = np.ones((4, 2), np.float32)
    dataset = rb.from_episodes([{"observation": {"state": values}, "action": values, "reward": np.ones(4)}] * 2)
    output = rb.convert(dataset, tmp_path / "data.npz", "d4rl")
    assert len(rb.open(output)) == 2 and rb.verify(dataset, output)
