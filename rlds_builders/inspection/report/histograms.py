"""Per-dimension histograms, computed from a sample of episodes and combined with the exact statistics."""

import itertools
from typing import Any

import numpy as np

from rlds_builders.episodes import columns
from rlds_builders.episodes.schema import Array, Field, Schema
from rlds_builders.formats.source import ScannedSource
from rlds_builders.loading.data_selection import compute_valid_row_mask, select_with_masks
from rlds_builders.loading.statistics.result_types import MEASURES, Stats

_BIN_COUNT = 32
_MAX_DIMENSIONS = 1024  # The maximum number of dimensions per field that get a histogram.
_MAX_SAMPLE_STEPS = 200_000
_MAX_SAMPLE_BYTES = 256 << 20


def compute_histogram(values: Array) -> dict[str, Any] | None:
    """Return a histogram of the finite `values`, or None if there are none.

    Integers get an integer bin width, so that every bin covers the same number of possible values.
    """
    values = values[np.isfinite(values)].astype(np.float64)
    if not len(values):
        return None
    min_value, max_value = float(values.min()), float(values.max())
    half_span = max_value / 2 - min_value / 2  # `max_value - min_value` can overflow.
    is_integer = half_span < 2**50 and bool((values == np.round(values)).all())
    bin_width = (
        float(np.ceil((max_value - min_value + 1) / _BIN_COUNT)) if is_integer else half_span / (_BIN_COUNT / 2) or 1.0
    )
    bin_indices = ((values / 2 - min_value / 2) / bin_width * 2).astype(np.int64)
    bin_counts = np.bincount(np.minimum(bin_indices, _BIN_COUNT - 1)).tolist()
    return {"low": min_value, "high": max_value, "width": bin_width, "whole": is_integer, "counts": bin_counts}


def compute_field_distributions(source: ScannedSource, stats: Stats) -> list[dict[str, Any]]:
    if not stats or not len(source):
        return []
    samples = _sample_columns(source, list(stats))
    return [
        {
            "path": path,
            "names": get_dimension_names(source.schema.steps[path], samples[path].shape[1]),
            "total": field_stats.mean.size,
            "count": field_stats.count,
            "sampled": len(samples[path]),
            "dimensions": [
                _describe_dimension(values, {name: getattr(field_stats, name).flat[index] for name in MEASURES})
                for index, values in enumerate(np.ascontiguousarray(samples[path].T))
            ],
        }
        for path, field_stats in stats.items()
    ]


def _describe_dimension(sample: Array, statistics: dict[str, Any]) -> dict[str, Any]:
    """Return `statistics` with a histogram of `sample`, extended by the exact min and max so that it spans the data."""
    missing_extremes = [statistics[name] for name in ("min", "max") if not (sample == statistics[name]).any()]
    return statistics | {"histogram": compute_histogram(np.append(sample, missing_extremes))}


def get_dimension_names(field: Field, dimension_count: int) -> list[str]:
    """Return the names of the first `dimension_count` dimensions of `field`, or their indices if it has no names."""
    index_labels = (str(list(index)) if index else "" for index in np.ndindex(field.resolve_shape(0)))
    return list(itertools.islice(field.names or index_labels, dimension_count))


def _sample_columns(source: ScannedSource, paths: list[str]) -> dict[str, Array]:
    """Return the real values of each field in `paths` from a random sample of episodes, shaped (steps, dimensions)."""
    requested_schema = Schema(select_with_masks(paths, source.schema.steps))
    shuffled_indices = np.random.default_rng(0).permutation(len(source))
    max_steps = min(_MAX_SAMPLE_STEPS, _MAX_SAMPLE_BYTES // requested_schema.step_bytes)
    episode_count = 1 + np.searchsorted(np.cumsum(source.index.headers["length"][shuffled_indices]), max_steps)
    arrays_by_path: dict[str, list[Array]] = {path: [] for path in paths}
    for batch in source.read(np.sort(shuffled_indices[:episode_count]), requested_schema):
        for path in paths:
            rows = columns.flatten_rows(batch.steps[path])[:, :_MAX_DIMENSIONS]
            arrays_by_path[path].append(
                rows[compute_valid_row_mask(path, batch.steps, source.index.headers[batch.indices])]
            )
    return {path: np.concatenate(arrays) for path, arrays in arrays_by_path.items()}
