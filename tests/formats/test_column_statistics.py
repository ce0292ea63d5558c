"""Column statistics, compared with NumPy's."""

import numpy as np
import pytest

from rlds_builders.formats.column_statistics import QUANTILES, compute_column_statistics


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(1,), (2, 3), (101,), (50, 4, 3)])
def test_compute_column_statistics_matches_numpy(dtype, shape):
    column = np.random.default_rng(0).integers(0, 200 if dtype != "bool" else 2, shape).astype(dtype)
    original_column, values = column.copy(), column.reshape(-1, shape[-1] if shape[1:] else 1).astype(float)
    expected_statistics = {name: np.quantile(values, quantile, axis=0) for name, quantile in QUANTILES.items()}
    expected_statistics |= {"mean": values.mean(0), "std": values.std(0), "count": [len(column)]}
    actual_statistics = compute_column_statistics(column)
    assert list(actual_statistics) == list(expected_statistics)
    for name, value in expected_statistics.items():
        np.testing.assert_allclose(actual_statistics[name], value, rtol=1e-12, err_msg=name)
    assert np.array_equal(column, original_column)


def test_compute_column_statistics_confines_nan_and_infinity_to_their_dimension():
    column_statistics = compute_column_statistics(np.array([[1, np.nan, -np.inf], [3, 2, 5], [2, 4, 6]]))
    np.testing.assert_array_equal(column_statistics["min"], [1, np.nan, -np.inf])
    np.testing.assert_array_equal(column_statistics["q50"], [2, np.nan, 5])
