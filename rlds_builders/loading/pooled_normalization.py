"""Pooled statistics for fields that several loaders of a mixture normalize."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from rlds_builders.formats.source import ScannedSource
from rlds_builders.loading.normalization import Scaling
from rlds_builders.loading.sampler import DatasetSampler
from rlds_builders.loading.statistics.parallel_statistics import compute_pooled_stats
from rlds_builders.loading.statistics.result_types import Stats


def compute_pooled_scalings(samplers: Sequence[DatasetSampler]) -> dict[Scaling, Scaling]:
    """Return a replacement for each `Scaling` of `samplers` that pooled statistics change.

    Fields are pooled by path and shape. Statistics from the `stats` option are never replaced. Warn if a field is still
    scaled differently by different loaders.
    """
    samplers_by_field: dict[tuple[str, Any], list[DatasetSampler]] = {}
    for sampler in dict.fromkeys(samplers):
        for path, field in sampler.builder.pool_loader.pool_schema.steps.items():
            samplers_by_field.setdefault((path, field.shape), []).append(sampler)
    # `pooled_paths` is keyed by the tuple of samplers, so that each set of sources is read once.
    pooled_paths: dict[tuple[DatasetSampler, ...], list[str]] = {}
    for (path, _), field_samplers in samplers_by_field.items():
        pooled_samplers = tuple(
            member for member in field_samplers if path in member.scalings and member.stats_source is not None
        )
        if any(
            member.scalings[path].stats.to_json() != pooled_samplers[0].scalings[path].stats.to_json()
            for member in pooled_samplers
        ):
            pooled_paths.setdefault(pooled_samplers, []).append(path)
    replacements: dict[Scaling, Scaling] = {}
    for pooled_samplers, paths in pooled_paths.items():
        sources: list[ScannedSource] = [
            member.stats_source for member in pooled_samplers if member.stats_source is not None
        ]
        for path, stats in compute_pooled_stats(sources, paths).items():
            replacements |= {
                member.scalings[path]: member.scalings[path].with_stats(stats) for member in pooled_samplers
            }
    for (path, _), field_samplers in samplers_by_field.items():
        scalings = [
            replacements.get(member.scalings[path], member.scalings[path])
            for member in field_samplers
            if path in member.scalings
        ]
        if scalings and (len(scalings) < len(field_samplers) or not all(map(scalings[0].is_equivalent, scalings))):
            warnings.warn(
                f"mix: the loaders normalize {path} differently, so one raw value has several scales in a "
                "batch. Pass the same normalize= and stats= to all loaders, or pass a dict of loaders if this "
                "is intended.",
                stacklevel=3,
            )
            break
    return replacements


def replace_scalings(normalization: Mapping[Any, Any], replacements: Mapping[Scaling, Scaling]) -> dict[Any, Any]:
    """Return a copy of a loader's `normalization`, which is nested for a mixture, with `replacements` applied."""
    return {
        key: replacements.get(value, value) if isinstance(value, Scaling) else replace_scalings(value, replacements)
        for key, value in normalization.items()
    }


def collect_stats(normalization: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Return the statistics of a loader's `normalization`, with the same nesting."""
    if all(isinstance(value, Scaling) for value in normalization.values()):
        return Stats({path: scaling.stats for path, scaling in normalization.items()})
    return {name: collect_stats(value) for name, value in normalization.items()}
