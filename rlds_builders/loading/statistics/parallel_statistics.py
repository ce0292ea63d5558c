"""Computes statistics in one parallel pass over a source, and caches the result."""

import hashlib
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from rlds_builders.building.execution import DEFAULT_EXECUTION, Execution
from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import split_into_batches
from rlds_builders.episodes.headers import FILLER, FLAG_FIELDS, RECORDED
from rlds_builders.episodes.index import NO_NEXT_CHUNK
from rlds_builders.episodes.schema import Array, Field, Schema, is_in_group, select_by_prefix
from rlds_builders.errors import UsageError
from rlds_builders.formats.result_cache import ResultCache
from rlds_builders.formats.source import ScannedSource
from rlds_builders.loading.data_selection import compute_valid_row_mask, select_with_masks
from rlds_builders.loading.statistics.accumulator import StatisticsAccumulator
from rlds_builders.loading.statistics.result_types import FieldStats, Stats
from rlds_builders.storage import typed_json

# A larger multidimensional field, such as a depth map, has statistics only if it is in `names`.
_MAX_GRID_ELEMENTS = 4096
_MAX_WORKERS = 8  # Each worker buffers its own distribution tails, which take several percent of the data size.


def compute_stats(
    source: ScannedSource, names: Sequence[str] | None = None, execution: Execution = DEFAULT_EXECUTION
) -> Stats:
    """Return the statistics of the step fields and groups `names` of `source`. None selects the default fields."""
    paths = _select_measured_paths(source.schema, names)
    cache = ResultCache(source, "stats")
    cached_stats = cache.load_results()
    if missing_paths := [path for path in paths if path not in cached_stats]:
        cached_stats |= _measure_fields([source], missing_paths, execution)
        cache.save_results(cached_stats)
    return Stats({path: FieldStats(**cached_stats[path]) for path in paths})


def compute_pooled_stats(sources: Sequence[ScannedSource], paths: list[str]) -> Stats:
    """Return the statistics over all `sources` of the step fields at `paths`. Each field's shape must not vary."""
    cache, other_source_keys = (
        ResultCache(sources[0], "pooled-stats"),
        [source.compute_cache_key() for source in sources[1:]],
    )
    cache_key, cached_stats = (
        hashlib.sha256(typed_json.dumps([other_source_keys, paths]).encode()).hexdigest(),
        cache.load_results(),
    )
    if cache_key not in cached_stats:
        cached_stats[cache_key] = _measure_fields(sources, paths, DEFAULT_EXECUTION)
        if all(other_source_keys):
            cache.save_results(cached_stats)
    return Stats({path: FieldStats(**cached_stats[cache_key][path]) for path in paths})


def _measure_fields(sources: Sequence[ScannedSource], paths: list[str], execution: Execution) -> dict[str, Any]:
    """Return the attributes of the `FieldStats` for each of `paths`, computed over all `sources`."""
    max_row_count = sum(int(source.index.lengths.sum()) for source in sources)
    worker_results: list[dict[str, StatisticsAccumulator]] = []
    for source in sources:
        index_batches = split_into_batches(np.arange(len(source)), source.index.sizes)
        total_bytes = source.index.sizes.sum()
        worker_count = max(1, min(execution.choose_worker_count(total_bytes), _MAX_WORKERS, len(index_batches)))
        worker_batches = [
            [index_batches[batch_index] for batch_index in batch_indices]
            for batch_indices in np.array_split(np.arange(len(index_batches)), worker_count)
        ]
        worker_results += execution.map(
            partial(_accumulate_statistics, source, paths, max_row_count), worker_batches, total_bytes
        )
    merged_accumulators, *remaining_worker_results = worker_results
    for accumulators in remaining_worker_results:
        for path in paths:
            merged_accumulators[path].merge_from(accumulators[path])
    return {path: vars(merged_accumulators[path].compute_stats()) for path in paths}


def _select_measured_paths(schema: Schema, names: Sequence[str] | None) -> list[str]:
    """Return the step paths of `schema` that `names` selects. Image-like fields are included only if named exactly."""
    default_paths = [path for path, field in schema.steps.items() if _is_numeric(field) and not is_image_like(field)]
    if names is None:
        return [path for path in default_paths if not is_in_group(path, "present", *FLAG_FIELDS)]
    schema.require_step_fields(names)
    for name in names:
        if name in schema.steps and not _is_numeric(schema.steps[name]):
            raise UsageError(f"Statistics require a numeric field of fixed shape, but {name} is {schema.steps[name]}.")
    return [path for path in select_by_prefix(schema.steps, *names) if path in default_paths or path in names]


def _is_numeric(field: Field) -> bool:
    return field.is_dense and field.row_bytes > 0


def is_image_like(field: Field) -> bool:
    return field.image or (len(field.shape) > 1 and math.prod(field.resolve_shape(0)) > _MAX_GRID_ELEMENTS)


def _accumulate_statistics(
    source: ScannedSource, paths: list[str], max_row_count: int, index_batches: list[Array]
) -> dict[str, StatisticsAccumulator]:
    """Read the episodes in `index_batches` from `source`, and return an accumulator for each of `paths`."""
    requested_schema = Schema(select_with_masks(paths, source.schema.steps))
    accumulators = {path: StatisticsAccumulator(requested_schema.steps[path], max_row_count) for path in paths}
    for episode_indices in index_batches:
        for episode_batch in source.read(episode_indices, requested_schema):
            headers = source.index.headers[episode_batch.indices]
            # The final observation of a chunk is counted once, as the first observation of the next chunk.
            is_continued = source.index.next_offsets[episode_batch.indices] != NO_NEXT_CHUNK
            headers["final"][is_continued & (headers["final"] == RECORDED)] = FILLER
            for path, accumulator in accumulators.items():
                is_valid = compute_valid_row_mask(path, episode_batch.steps, headers)
                accumulator.add_column(columns.select_rows(episode_batch.steps[path], is_valid))
    for accumulator in accumulators.values():
        accumulator.trim_candidates()
    return accumulators
