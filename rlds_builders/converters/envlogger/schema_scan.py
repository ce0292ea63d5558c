"""Schema inference from a log's values. The log's dm_env specs are insufficient, because steps may violate them."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlds_builders.converters.envlogger.alignment import AlignedEpisodes, get_value_kind
from rlds_builders.converters.envlogger.column_decoder import MAX_PATHS, KeyPath, PythonTypes
from rlds_builders.converters.envlogger.datum_codec import PYTHON_INT, ColumnSegment
from rlds_builders.episodes import images, value_conversion
from rlds_builders.episodes.headers import DISCOUNT_FIELD, EPISODE_FIELDS, FLAG_FIELDS, OUTCOME_GROUPS
from rlds_builders.episodes.schema import TEXT, Field, Schema, get_mask_path, select_by_prefix
from rlds_builders.episodes.type_suffixes import add_type_suffix
from rlds_builders.errors import DataError, add_error_context
from rlds_builders.storage.directory_listing import to_natural_sort_key

_FIELD_ORDER = ("observation", *OUTCOME_GROUPS)

_ColumnKey = tuple[KeyPath, str]  # A key path, and the kind of value at that path.


@dataclass(frozen=True)
class _LogColumnSummary:
    field: Field
    row_count: int
    is_integer: bool
    has_negative: bool

    @staticmethod
    def from_segment(segment: ColumnSegment) -> "_LogColumnSummary":
        kind = segment.values.dtype.kind
        is_integer = kind in "iu" or segment.form == PYTHON_INT
        return _LogColumnSummary(
            value_conversion.infer_field(segment.values),
            len(segment.rows),
            is_integer,
            kind == "i" and segment.values.min() < 0,
        )

    def __add__(self, other: "_LogColumnSummary") -> "_LogColumnSummary":
        fields = [self.field, other.field]
        is_integer, has_negative = self.is_integer and other.is_integer, self.has_negative or other.has_negative
        dtypes = {field.dtype for field in fields}
        if is_integer and dtypes & {"uint64", TEXT}:  # NumPy would promote `dtypes` to float64, which rounds integers.
            fields = [field.replace(dtype=TEXT if has_negative or TEXT in dtypes else "uint64") for field in fields]
        return _LogColumnSummary(
            value_conversion.promote_field(*fields), self.row_count + other.row_count, is_integer, has_negative
        )


@dataclass(frozen=True)
class LogScan:
    """The column summaries of the scanned episodes. Adding two scans of disjoint episodes gives the scan of both."""

    steps: dict[_ColumnKey, _LogColumnSummary]
    episode: dict[_ColumnKey, _LogColumnSummary]
    step_count: int
    episode_count: int
    python_types: PythonTypes

    @staticmethod
    def create_empty() -> "LogScan":
        return LogScan({}, {}, 0, 0, PythonTypes())

    @staticmethod
    def from_episodes(episodes: AlignedEpisodes) -> "LogScan":
        step_summaries, episode_summaries = (
            _merge_summaries(
                ((keys, get_value_kind(keys, segment)), _LogColumnSummary.from_segment(segment))
                for keys, segments in level.items()
                for segment in segments
            )
            for level in (episodes.steps, episodes.episode)
        )
        return LogScan(
            step_summaries,
            episode_summaries,
            int(episodes.headers["length"].sum()),
            len(episodes.headers),
            episodes.python_types,
        )

    def __add__(self, other: "LogScan") -> "LogScan":
        return LogScan(
            _merge_summaries([*self.steps.items(), *other.steps.items()]),
            _merge_summaries([*self.episode.items(), *other.episode.items()]),
            self.step_count + other.step_count,
            self.episode_count + other.episode_count,
            self.python_types | other.python_types,
        )

    def infer_schema(self, specs: Mapping[str, Any]) -> Schema:
        """Return the schema of the scanned episodes, with the bounds from `specs`, which are keyed by path."""
        action_count = self.step_count - self.episode_count
        step_fields = _build_fields(
            _disambiguate_keys(self.steps), lambda keys: action_count if keys[0] in OUTCOME_GROUPS else self.step_count
        )
        for path in step_fields.keys() & specs.keys():
            bounds = specs[path].get("minimum"), specs[path].get("maximum")
            if step_fields[path].is_dense and all(isinstance(bound, np.ndarray) for bound in bounds):
                step_fields[path] = step_fields[path].replace(bounds=bounds)
        if not select_by_prefix(step_fields, "discount"):
            step_fields["discount"] = DISCOUNT_FIELD
        tuple_paths = frozenset(
            self.python_types.sequences.keys() & map("/".join, _list_groups(keys for keys, _ in self.steps))
        )
        episode_fields = _build_fields(_disambiguate_keys(self.episode), lambda _: self.episode_count)
        return Schema(step_fields | FLAG_FIELDS, EPISODE_FIELDS | episode_fields, tuple_paths)


def _merge_summaries(pairs: Iterable[tuple[_ColumnKey, _LogColumnSummary]]) -> dict[_ColumnKey, _LogColumnSummary]:
    summaries: dict[_ColumnKey, _LogColumnSummary] = {}
    for column_key, summary in pairs:
        with add_error_context(f"field {'/'.join(column_key[0])}"):
            summaries[column_key] = summaries[column_key] + summary if column_key in summaries else summary
    if len(summaries) > MAX_PATHS:
        raise DataError(
            f"expected at most {MAX_PATHS:,} fields, found {len(summaries):,} fields. Log large collections as arrays."
        )
    return summaries


def _disambiguate_keys(summaries: Mapping[_ColumnKey, _LogColumnSummary]) -> dict[KeyPath, _LogColumnSummary]:
    """Key `summaries` by path. A path that has several kinds of value, or is also a group, gets a suffix per kind."""
    use_counts = Counter(keys for keys, _ in summaries)
    use_counts.update(_list_groups(use_counts))
    summaries_by_keys: dict[KeyPath, _LogColumnSummary] = {}
    for (keys, kind), summary in summaries.items():
        unique_keys = (*keys[:-1], add_type_suffix(keys[-1], kind)) if kind and use_counts[keys] > 1 else keys
        if summaries_by_keys.setdefault(unique_keys, summary) is not summary:
            raise DataError(
                f"field {'/'.join(unique_keys)}: expected one field with this path, found two: a logged key, and a "
                "key with an added type suffix. Rename the logged key."
            )
    return summaries_by_keys


def _list_groups(leaves: Iterable[KeyPath]) -> set[KeyPath]:
    return {keys[:depth] for keys in leaves for depth in range(len(keys))}


def _build_fields(
    summaries: Mapping[KeyPath, _LogColumnSummary], get_full_row_count: Callable[[KeyPath], int]
) -> dict[str, Field]:
    """Return a field per entry of `summaries`, and a mask for each with fewer rows than `get_full_row_count(keys)`."""
    fields, mask_fields = {}, {}
    groups = _list_groups(summaries)
    for keys in sorted(
        summaries, key=lambda keys: ((*_FIELD_ORDER, keys[0]).index(keys[0]), [*map(to_natural_sort_key, keys)])
    ):
        path, field = "/".join(keys), summaries[keys].field
        if keys in groups:
            raise DataError(
                f"field {path}: expected either a value or a group of them, found both. Log the same structure at "
                "every step."
            )
        if path in fields:
            raise DataError(
                f"field {path}: expected one field with this path, found two that nest differently. Rename the "
                "dict key that contains '/'."
            )
        has_slash = any("/" in key for key in keys)
        fields[path] = field.replace(image=images.is_image(field), keys=keys if has_slash else None)
        if summaries[keys].row_count < get_full_row_count(keys):
            mask_fields[get_mask_path(path)] = Field("bool", keys=("present", *keys) if has_slash else None)
    return fields | mask_fields
