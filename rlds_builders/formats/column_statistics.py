"""The column statistics that datasets store, with LeRobot's key names."""

import numpy as np

from rlds_builders.episodes.schema import Array

ColumnStatistics = dict[str, Array]

QUANTILES = {"min": 0, "max": 1, "q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}


def compute_column_statistics(column: Array) -> ColumnStatistics:
    """Return the quantiles, extremes, mean, standard deviation and row count of `column`, per last-axis index."""
    # Sorting is several times faster than `np.quantile`, which selects each rank separately.
    sorted_values = column.reshape(-1, column.shape[-1] if column.ndim > 1 else 1).T.copy()
    sorted_values.sort()
    with np.errstate(invalid="ignore", over="ignore"):
        sorted_values = sorted_values.astype(np.float64, copy=False)
        sorted_values[np.isnan(sorted_values[:, -1])] = np.nan
        ranks = np.array(list(QUANTILES.values())) * (sorted_values.shape[1] - 1)
        quantiles = dict(zip(QUANTILES, interpolate_at_rank(sorted_values, ranks).T, strict=True))
        extremes = {"min": sorted_values[:, 0].copy(), "max": sorted_values[:, -1].copy()}
        return (
            quantiles
            | extremes
            | {"mean": sorted_values.mean(1), "std": sorted_values.std(1), "count": np.array([len(column)])}
        )


def interpolate_at_rank(sorted_values: Array, rank: Array | float) -> Array:
    """Return the value at the fractional `rank` in each row of `sorted_values`, by linear interpolation."""
    lower_values, upper_values = (
        sorted_values[:, np.floor(rank).astype(int)],
        sorted_values[:, np.ceil(rank).astype(int)],
    )
    return lower_values + (upper_values - lower_values) * (rank % 1)
