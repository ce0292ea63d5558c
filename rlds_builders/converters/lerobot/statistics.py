"""Computing LeRobot's normalization statistics over all rows and all pixels."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from PIL import Image

from rlds_builders.episodes import arrow
from rlds_builders.episodes.schema import Array
from rlds_builders.formats.column_statistics import QUANTILES, ColumnStatistics, compute_column_statistics
from rlds_builders.threads import map_in_threads

Histogram = list[tuple[Array, Array]]  # For each channel, the levels and their counts.

_COLOR_LEVELS = np.arange(256) / 255
# Pillow copies its input, and copying an entire frame would allocate new memory pages each time.
_STRIP_BYTES = 256 << 10
_MAX_VALUES_IN_MEMORY = 8 << 20
_ROUNDED_BITS = 11  # Low mantissa bits to round off, so that a float32 depth map has thousands of levels, not millions.


def compute_parquet_statistics(
    files: Sequence[Path], key: str, row_count: int, shape: Sequence[int]
) -> ColumnStatistics:
    """Return the statistics of the column `key` in the Parquet `files`.

    Exact quantiles require all values of a dimension, so a large column is read a few dimensions at a time.
    """
    dimension_count = shape[-1]
    slice_width = max(1, _MAX_VALUES_IN_MEMORY * dimension_count // (row_count * int(np.prod(shape))))

    def iter_dimension_slices(start: int) -> Iterable[Array]:
        for path in files:
            with pq.ParquetFile(path) as file:
                for group_index in range(file.num_row_groups):
                    for chunk in file.read_row_group(group_index, [key], use_threads=False)[key].chunks:
                        yield (
                            arrow.to_flat_numpy(chunk)
                            .reshape(-1, dimension_count)[:, start : start + slice_width]
                            .copy()
                        )

    slice_statistics = [
        compute_column_statistics(np.concatenate(list(iter_dimension_slices(start))))
        for start in range(0, dimension_count, slice_width)
    ]
    return {
        name: np.concatenate([statistics[name] for statistics in slice_statistics]) for name in slice_statistics[0]
    } | {"count": np.array([row_count])}


def compute_histogram(pixels: Array) -> Histogram:
    """Return the histogram of `pixels` in the units that LeRobot loads: colors from 0 to 1, and depth as stored."""
    if pixels.dtype == np.uint8:
        row_slices = np.array_split(
            pixels[..., 0] if pixels.shape[2:] == (1,) else pixels, 1 + pixels.size // _STRIP_BYTES
        )
        pixel_counts = np.sum([Image.fromarray(row_slice).histogram() for row_slice in row_slices], axis=0)
        return [(_COLOR_LEVELS, channel_counts) for channel_counts in pixel_counts.reshape(-1, 256)]
    if pixels.dtype == np.uint16:
        pixel_counts = np.bincount(pixels.ravel())
        return [(np.flatnonzero(pixel_counts).astype(np.float64), pixel_counts[pixel_counts > 0])]
    bit_patterns = pixels[np.isfinite(pixels)].view(np.uint32) + np.uint32(1 << _ROUNDED_BITS - 1)
    levels, pixel_counts = np.unique(bit_patterns >> _ROUNDED_BITS << _ROUNDED_BITS, return_counts=True)
    return [(levels.view(np.float32).astype(np.float64), pixel_counts)]


class PixelHistogramAccumulator:
    """Accumulates the histogram of the frames that `accumulate_frames` yields."""

    def __init__(self) -> None:
        self.histogram: Histogram = []

    def accumulate_frames(self, frames: Iterable[Array], threads: int) -> Iterator[Array]:
        """Yield `frames` unchanged, adding each one to `histogram`."""
        for pixels, frame_histogram in map_in_threads(
            lambda pixels: (pixels, compute_histogram(pixels)), frames, threads
        ):
            self.histogram = merge_histograms(self.histogram, frame_histogram)
            yield pixels


def merge_histograms(histogram: Histogram, added_histogram: Histogram) -> Histogram:
    if not histogram:
        return added_histogram
    merged_histogram = []
    for (old_levels, old_counts), (added_levels, added_counts) in zip(histogram, added_histogram, strict=True):
        if old_levels is added_levels:
            merged_histogram.append((old_levels, old_counts + added_counts))
            continue
        levels, inverse = np.unique(np.concatenate([old_levels, added_levels]), return_inverse=True)
        merged_histogram.append((levels, np.bincount(inverse, np.concatenate([old_counts, added_counts]))))
    return merged_histogram


def compute_histogram_statistics(histogram: Histogram, frame_count: int) -> ColumnStatistics:
    def compute_channel_statistics(levels: Array, pixel_counts: Array) -> list[float]:
        if not len(levels):
            levels, pixel_counts = np.zeros(1), np.ones(1)  # The depth camera has no finite values.
        sort_order = np.argsort(levels)
        cumulative_counts = np.cumsum(pixel_counts[sort_order])
        ranks = np.round(np.array(list(QUANTILES.values())) * (cumulative_counts[-1] - 1))
        mean = np.average(levels, weights=pixel_counts)
        std = np.sqrt(np.average((levels - mean) ** 2, weights=pixel_counts))
        return [*levels[sort_order][np.searchsorted(cumulative_counts, ranks, side="right")], mean, std]

    statistic_values = np.array([compute_channel_statistics(*channel) for channel in histogram]).T[..., None, None]
    return dict(zip([*QUANTILES, "mean", "std"], statistic_values, strict=True)) | {"count": np.array([frame_count])}
