"""Detection of stored next observations that duplicate the observations."""

import numpy as np
import pytest

from rlds_builders.episodes.next_observations import is_shifted_copy


@pytest.mark.parametrize("to_column", [np.float32, lambda values: np.array(list(map(str, values)), object)])
def test_is_shifted_copy_ignores_only_last_rows(to_column):
    next_observations, following_observations = to_column([1, 2, 9, 4]), to_column([1, 2, 3, 4])
    assert is_shifted_copy(next_observations, following_observations, np.array([2, 4]))
    assert not is_shifted_copy(next_observations, following_observations, np.array([1, 4]))
    assert not is_shifted_copy(next_observations, following_observations)


def test_is_shifted_copy_compares_bits():
    assert is_shifted_copy(np.array([[np.nan]]), np.array([[np.nan]]))
    assert not is_shifted_copy(np.array([[0.0]]), np.array([[-0.0]]))
