"""Normalization of fields by their statistics."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlds_builders.episodes.schema import Array, Field, select_by_prefix
from rlds_builders.errors import DataError, UsageError
from rlds_builders.formats.source import ScannedSource
from rlds_builders.loading.data_selection import to_name_list
from rlds_builders.loading.options import LoaderOptions
from rlds_builders.loading.statistics.parallel_statistics import compute_stats, is_image_like
from rlds_builders.loading.statistics.result_types import FieldStats

NORMALIZATION_METHODS = ("standard", "range", "percentile")


@dataclass(frozen=True, eq=False)
class Scaling:
    """The map `(value - offset) / scale`, clipped to [-1, 1] where `is_clipped`.

    A constant dimension has a `scale` of 1, so it is only shifted by `offset`.
    """

    stats: FieldStats
    offset: Array
    scale: Array
    is_clipped: Array
    method: str
    is_skipped: Array

    @staticmethod
    def from_stats(stats: FieldStats, method: str, is_skipped: Array) -> "Scaling":
        """Return the scaling for `method` under `stats`. Dimensions where `is_skipped` is true are left unchanged."""
        lower_bound, upper_bound = (stats.p01, stats.p99) if method == "percentile" else (stats.min, stats.max)
        offset, scale = (
            (stats.mean, stats.std)
            if method == "standard"
            else ((upper_bound + lower_bound) / 2, (upper_bound - lower_bound) / 2)
        )
        is_unscaled = is_skipped | (stats.count == 0)  # `stats.count` is 0 if only held-out episodes have the field.
        offset, scale = (
            np.where(is_unscaled, 0.0, offset),
            np.where(is_unscaled | (lower_bound == upper_bound), 1.0, scale),
        )
        return Scaling(stats, offset, scale, ~is_unscaled & (method == "percentile"), method, is_skipped)

    def with_stats(self, stats: FieldStats) -> "Scaling":
        """Return a `Scaling` with the same `method` and `is_skipped`, computed from `stats`."""
        return Scaling.from_stats(stats, self.method, self.is_skipped)

    def is_equivalent(self, other: "Scaling") -> bool:
        """Return whether `other` has the same `offset`, `scale` and `is_clipped`."""
        names = ("offset", "scale", "is_clipped")
        return all(np.array_equal(getattr(self, name), getattr(other, name)) for name in names)

    def apply(self, values: Any) -> Array:
        """Normalize `values`, such as a live observation, in the same way as the training data."""
        scaled_values = (values - self.offset) / self.scale
        if self.is_clipped.any():
            limit = np.where(self.is_clipped, 1, np.inf)
            scaled_values = np.clip(scaled_values, -limit, limit)
        return scaled_values.astype(get_result_dtype(np.asarray(values).dtype.name))

    def invert(self, values: Any) -> Array:
        """Convert normalized `values`, such as a policy's output, back to the units of the data."""
        return (values * self.scale + self.offset).astype(get_result_dtype(np.asarray(values).dtype.name))


def get_result_dtype(dtype: str) -> str:
    """Return the float dtype of results that are computed from values of `dtype`."""
    return "float64" if dtype == "float64" else "float32"


def compute_scalings(
    source: ScannedSource, loaded_fields: Mapping[str, Field], options: LoaderOptions
) -> dict[str, Scaling]:
    """Return the scaling of each of `loaded_fields` that `options.normalize` selects, by path."""
    methods: dict[str, tuple[str, Array]] = {}
    for name, method_spec in _parse_normalize_option(options).items():
        method, skip_indices = _parse_method_spec(method_spec)
        # Integer fields in a group are usually categorical, so they are scaled only if `name` equals their `path`.
        paths = [
            path
            for path, field in select_by_prefix(loaded_fields, name).items()
            if field.is_dense and (_is_continuous(field) or (path == name and options.normalize is not True))
        ]
        if not paths:
            raise UsageError(
                f"normalize matches no float field at {name!r}. The loaded fields are: "
                f"{', '.join(loaded_fields)}. Pass the path of a loaded numeric field, or add the field to "
                "fields=."
            )
        methods |= {path: (method, _build_skip_mask(skip_indices, path, loaded_fields[path])) for path in paths}
    methods = {path: method for path, method in methods.items() if loaded_fields[path].row_bytes}
    if not methods:
        return {}
    if options.stats is None:
        stats = _compute_training_stats(options.stats_source or source, {path: loaded_fields[path] for path in methods})
    else:
        stats = _parse_user_stats(options.stats, methods, loaded_fields)
    for path in methods:
        if stats[path].count and not np.isfinite(stats[path].std).all():
            raise DataError(
                f"{source.path}: field {path}: expected finite values to normalize, found NaN or infinity. Run "
                "`rlds-builders check` to locate the non-finite values."
            )
    return {path: Scaling.from_stats(stats[path], *method) for path, method in methods.items()}


def _compute_training_stats(source: ScannedSource, fields: Mapping[str, Field]) -> dict[str, FieldStats]:
    for path, field in fields.items():
        if (training_field := source.schema.steps.get(path)) is None or training_field.shape != field.shape:
            raise UsageError(
                f"{source.path}: field {path}: normalize expected {field} in the training episodes too, found "
                f"{training_field or 'no such field'}. Pass stats=dataset.stats() to use these episodes' statistics."
            )
    return compute_stats(source, list(fields))


def _parse_method_spec(method_spec: Any) -> tuple[str, Any]:
    """Return the method name and the `skip` indices in `method_spec`, which is a method name or a dict."""
    method_spec = method_spec if isinstance(method_spec, Mapping) else {"method": method_spec}
    if method_spec.keys() - {"method", "skip"}:
        raise UsageError(
            f'Each value of normalize must be a method or a dict such as {{"method": "range", "skip": [-1]}}; got '
            f"{method_spec!r}."
        )
    if (method := method_spec.get("method", "standard")) not in NORMALIZATION_METHODS:
        raise UsageError(
            f"normalize has the unknown method {method!r}; expected one of: {', '.join(NORMALIZATION_METHODS)}."
        )
    return method, method_spec.get("skip", [])


def _build_skip_mask(skip_indices: Any, path: str, field: Field) -> Array:
    is_skipped = np.zeros(field.resolve_shape(0), bool)
    try:
        if np.size(skip_indices):
            is_skipped[..., np.asarray(skip_indices)] = True
    except IndexError:
        raise UsageError(
            f"skip in normalize must be indices into the last axis of {path}, which has type {field}; got "
            f"{skip_indices!r}."
        ) from None
    return is_skipped


def _parse_user_stats(
    stats: Mapping[str, Any], paths: Iterable[str], loaded_fields: Mapping[str, Field]
) -> dict[str, FieldStats]:
    """Return the entries of `stats` at `paths`.

    Raise `UsageError` if an entry is missing, or if its shape differs from the shape in `loaded_fields`.
    """
    stats_by_path = {}
    for path in paths:
        with suppress(KeyError, TypeError, ValueError):
            stats_by_path[path] = (
                stats[path] if isinstance(stats[path], FieldStats) else FieldStats.from_json(stats[path])
            )
        if path not in stats_by_path or stats_by_path[path].mean.shape != loaded_fields[path].shape:
            actual_text = f"shape {stats_by_path[path].mean.shape}" if path in stats_by_path else "no valid entry"
            raise UsageError(
                f"stats has no entry of shape {loaded_fields[path].shape} for {path}; found {actual_text}. "
                "Pass ds.stats() or a loader's stats."
            )
    return stats_by_path


def _parse_normalize_option(options: LoaderOptions) -> dict[str, Any]:
    """Return the method spec for each field or group in `options.normalize`, with the most specific last."""
    normalize_option = options.normalize
    if not normalize_option:
        if options.stats is not None:
            raise UsageError("stats has no effect without normalize. Pass normalize= to select the fields.")
        return {}
    if isinstance(normalize_option, Mapping):
        return dict(sorted(normalize_option.items()))
    return dict.fromkeys(["observation"] if normalize_option is True else to_name_list(normalize_option), "standard")


def _is_continuous(field: Field) -> bool:
    return field.is_float and not is_image_like(field)
