"""A source that applies a user's function to each episode as it is read."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, Self

import cloudpickle
import numpy as np

from rlds_builders.episodes import columns, images, schema_inference, value_conversion
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.episode import Episode, FrameArray
from rlds_builders.episodes.headers import (
    ABSENT,
    EPISODE_FIELDS,
    FLAG_FIELDS,
    HEADER_DTYPE,
    apply_headers,
    clear_padding_step,
    extract_headers,
    has_ending_fields,
)
from rlds_builders.episodes.schema import (
    LAZY_CODEC,
    Array,
    Field,
    Schema,
    flatten_tree,
    get_mask_path,
    select_by_prefix,
)
from rlds_builders.errors import DataError, SchemaMismatchError, UsageError, add_error_context, truncate_text
from rlds_builders.formats.source import ScannedSource
from rlds_builders.formats.source_info import SourceInfo
from rlds_builders.formats.source_reading import get_batch_headers
from rlds_builders.formats.transform import SourceTransform, derive_info

_GUESS_EPISODE_COUNT = 2
_PRESERVED_STEP_PATHS = ("discount", *FLAG_FIELDS)

_MappedEpisode = tuple[EpisodeBatch, Schema, Array]  # (batch of one episode, its schema, its headers)


class MappedSource(SourceTransform):
    """The episodes of `parent`, mapped by `function`. `metadata`, unless None, replaces the dataset metadata.

    The schema is guessed from the first `_GUESS_EPISODE_COUNT` mapped episodes. A scan runs `function` on every
    episode.
    """

    def __init__(
        self, parent: ScannedSource, function: Callable[[Episode], Any], metadata: Mapping[str, Any] | None
    ) -> None:
        self._function = function
        super().__init__(parent)
        first_episodes = self._iter_mapped_episodes(np.arange(min(len(parent), _GUESS_EPISODE_COUNT)))
        self._lazy_schema = self._merge_episode_schemas(first_episodes)[
            0
        ]  # Video fields keep the lazy codec in this schema.
        size_ratio = self._get_plain_schema().step_bytes / max(1, parent.schema.step_bytes)
        episodes = self.info.episodes.replace(sizes=(parent.index.sizes * max(1, size_ratio)).astype(np.int64))
        self.info = self.info.replace(schema=self._get_plain_schema(), episodes=episodes)
        if metadata is not None:
            self.info = self.info.replace(metadata=dict(metadata))

    def transform_info(self) -> SourceInfo:
        info = derive_info(self.parent.info)
        return info.replace(
            episodes=info.episodes.to_listing().replace(ids=None),
            is_schema_guessed=True,
            provenance=info.provenance.replace(layouts={}, intact=False),
            # The user's function need not be thread-safe.
            capabilities=info.capabilities.replace(calls_user_function=True, is_prefetchable=False),
        )

    def list_addressable_cameras(self) -> Collection[str]:
        return ()  # The function may replace the frames.

    def scan_partition(self, indices: Array) -> Array:
        return indices  # Schema promotion depends on earlier episodes, so `merge_scan_results` maps `indices` in order.

    def merge_scan_results(self, results: list[Array]) -> Self:
        source = self.with_info()
        source._lazy_schema, headers = self._merge_episode_schemas(self._iter_mapped_episodes(np.concatenate(results)))
        episodes = self.info.episodes.with_headers(headers)
        return source.with_info(schema=source._get_plain_schema(), episodes=episodes, is_schema_guessed=False)

    def _get_plain_schema(self) -> Schema:
        plain_schema = self._lazy_schema.map_fields(
            lambda field: field.replace(codec=None) if field.codec == LAZY_CODEC else field
        )
        return plain_schema.with_fps(self.parent.schema.fps)

    def _merge_episode_schemas(self, mapped_episodes: Iterable[_MappedEpisode]) -> tuple[Schema, Array]:
        """Return the narrowest schema that fits all `mapped_episodes`, and their headers."""
        schema, header_runs = None, [np.zeros(0, HEADER_DTYPE)]
        for batch, episode_schema, headers in mapped_episodes:
            with add_error_context(self._format_error_context(batch)):
                schema = schema_inference.promote_schema(schema, batch, episode_schema) if schema else episode_schema
            schema.steps.update(
                {path: schema.steps[path].replace(bounds=None) for path in _list_lost_bounds(schema, episode_schema)}
            )
            header_runs.append(headers)
        return schema or self.parent.schema, np.concatenate(header_runs)

    def read_batch(self, indices: Array, schema: Schema, threads: int) -> EpisodeBatch:
        batches = []
        for batch, episode_schema, _ in self._iter_mapped_episodes(indices):
            with add_error_context(self._format_error_context(batch)):
                if self.info.headers is not None and self.info.headers["length"][batch.indices] != batch.lengths:
                    raise DataError(
                        f"the function returned {batch.lengths[0]} steps; expected "
                        f"{self.info.headers['length'][batch.indices][0]} steps, as in an earlier call. Make "
                        "the function deterministic, for example with a seed per episode."
                    )
                promoted_schema = schema_inference.promote_schema(self._lazy_schema, batch, episode_schema)
                if (promoted_schema.steps, promoted_schema.episode) != (
                    self._lazy_schema.steps,
                    self._lazy_schema.episode,
                ):
                    expected_fields = self._lazy_schema.get_fields_by_key()
                    changed_keys = [
                        key
                        for key, field in promoted_schema.get_fields_by_key().items()
                        if expected_fields.get(key) != field
                    ]
                    promoted_fields = promoted_schema.get_fields_by_key()
                    differences = "; ".join(
                        f"{key} requires {promoted_fields[key]}, expected {expected_fields.get(key, 'no such field')}"
                        for key in changed_keys
                    )
                    raise SchemaMismatchError(
                        f"the function returned other fields or types than in earlier calls: {differences}. "
                        "Return the same fields and types in every call."
                    )
                if self.info.is_schema_guessed and (paths := _list_lost_bounds(self._lazy_schema, episode_schema)):
                    raise SchemaMismatchError(
                        f"the function moves {paths[0]} out of its bounds, unlike in earlier calls; expected "
                        f"values within {truncate_text(str(self._lazy_schema.steps[paths[0]].bounds))}. Clip "
                        "the values to these bounds."
                    )
                batches.append(schema_inference.cast_batch(batch, episode_schema, schema))
        return EpisodeBatch.join(batches)

    def _iter_mapped_episodes(self, indices: Array) -> Iterator[_MappedEpisode]:
        for batch in self.parent.read(indices, self.parent.info.episode_schema):
            headers = get_batch_headers(self.parent, batch)
            for index, episode in enumerate(batch.split()):
                with add_error_context(self._format_error_context(episode)):
                    mapped_episode = self._map_episode(episode, headers[index : index + 1].copy())
                yield mapped_episode

    def _map_episode(self, input_batch: EpisodeBatch, headers: Array) -> _MappedEpisode:
        """Call `_function` on `input_batch`, one episode with the given `headers`, and validate the return value."""
        input_schema = self.parent.info.episode_schema
        mutable_copy = input_batch.take(np.zeros(1, np.int64))  # The function may modify its argument.
        return_value = self._function(Episode(mutable_copy, input_schema, lazy=True))
        steps, episode_fields = _unpack_return_value(return_value)
        batch, schema = EpisodeBatch(input_batch.lengths, {}, {}, input_batch.indices), Schema({}, {})
        tuple_paths = set(input_schema.tuples)
        for path, rows in flatten_tree(steps, tuples=tuple_paths).items():
            with add_error_context(f"field steps/{path}"):
                batch.steps[path], schema.steps[path] = _to_column(rows, input_schema.steps.get(path))
        for path, value in flatten_tree(episode_fields).items():
            if value is not None:
                with add_error_context(f"field {path}"):
                    batch.episode[path], schema.episode[path] = _to_column([value], input_schema.episode.get(path))
        preserved_paths = EPISODE_FIELDS if isinstance(return_value, Episode) else input_schema.episode
        _restore_omitted_fields(
            batch.episode, schema.episode, input_batch.episode, input_schema.episode, preserved_paths
        )
        _restore_omitted_fields(batch.steps, schema.steps, input_batch.steps, input_schema.steps, _PRESERVED_STEP_PATHS)
        schema = Schema(
            schema.steps,
            schema.episode,
            frozenset(path for path in tuple_paths if select_by_prefix(schema.steps, path)),
        )
        batch.lengths = np.array([_count_steps(batch)])
        if has_ending_fields(schema):
            headers = extract_headers(batch, schema)
        _restore_invariants(batch, schema, headers, int(input_batch.lengths[0]))
        _copy_valid_bounds(input_batch, input_schema, batch, schema)
        _require_matching_next_observations(input_batch, input_schema, batch, schema)
        return batch, schema, headers

    def _format_error_context(self, batch: EpisodeBatch) -> str:
        return f"{self.path}: mapping episode {self.info.episodes.numbers[batch.indices[0]]}"

    def __getstate__(self) -> dict[str, Any]:
        """Serialize `_function` with cloudpickle, because `_function` is often a lambda and spawned workers need it."""
        return vars(self) | {"_function": cloudpickle.dumps(self._function)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _function=cloudpickle.loads(state["_function"]))

    def compute_cache_key(self) -> Any:
        return None  # A function cannot be compared with the one that an interrupted run used.


def _copy_valid_bounds(old_batch: EpisodeBatch, old_schema: Schema, new_batch: EpisodeBatch, schema: Schema) -> None:
    """Copy each step field's bounds from `old_schema` to `schema`, if the field's values in `new_batch` are within
    them.
    """
    for path, field in old_schema.steps.items():
        is_comparable = field.bounds and field.is_dense and schema.steps.get(path) == field
        if is_comparable and not _is_outside_bounds(new_batch.steps[path], field.bounds, old_batch.steps[path]):
            schema.steps[path] = schema.steps[path].replace(bounds=field.bounds)


def _list_lost_bounds(merged_schema: Schema, episode_schema: Schema) -> list[str]:
    """Return the paths of the step fields that have bounds in `merged_schema` and none in `episode_schema`."""
    return [
        path for path, field in episode_schema.steps.items() if merged_schema.steps[path].bounds and not field.bounds
    ]


def _is_outside_bounds(column: Array, bounds: Any, old_column: Array) -> bool:
    """Return whether `column` exceeds both `bounds` and the range of `old_column`.

    Real data and padding steps may already be outside `bounds`, so only a larger violation counts.
    """
    if np.array_equal(column, old_column):
        return False
    lower_bound, upper_bound = (
        np.minimum(bounds[0], old_column.min(axis=0)),
        np.maximum(bounds[1], old_column.max(axis=0)),
    )
    return bool(((column < lower_bound) | (column > upper_bound)).any())


def _unpack_return_value(return_value: Any) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """Return the step fields and the episode fields in the `return_value` of the user's function."""
    if isinstance(return_value, Episode):
        return return_value.steps, return_value.metadata
    if not isinstance(return_value, Mapping):
        raise UsageError(
            f"The function for map must return an Episode or a dict of steps; got {type(return_value).__name__}."
        )
    if not isinstance(return_value.get("steps"), Mapping):
        return return_value, {}
    return return_value["steps"], {name: value for name, value in return_value.items() if name != "steps"}


def _to_column(rows: Any, old_field: Field | None) -> tuple[Array, Field]:
    """Return `rows` as a column, and its field. The field inherits from `old_field` if dtype and shape still fit."""
    if isinstance(rows, FrameArray) and rows.modified_pixels is None:
        return rows.encoded, rows.field  # Unmodified images stay encoded.
    if not isinstance(rows, list) and not getattr(rows, "shape", None):
        raise DataError(
            f"expected an array with a row for each step, found {type(rows).__name__}. Return a NumPy array or a "
            "list for this field."
        )
    column = value_conversion.copy_value(value_conversion.as_column(rows))
    field = value_conversion.infer_field(column)
    if old_field and old_field.dtype == field.dtype and schema_inference.is_shape_compatible(old_field, field):
        field = old_field.replace(codec=None, bounds=None)
        return value_conversion.cast_column(column, field), field
    has_same_channels = (
        old_field and old_field.image and (old_field.dtype, old_field.shape[2:]) == (field.dtype, field.shape[2:])
    )
    return column, field.replace(image=bool(has_same_channels) or images.is_image(field))


def _restore_omitted_fields(
    new_columns: dict[str, Array],
    fields: dict[str, Field],
    old_columns: dict[str, Array],
    old_fields: dict[str, Field],
    paths: Iterable[str],
) -> None:
    """Copy each of `paths` that `fields` lacks from `old_columns` and `old_fields` to `new_columns` and `fields`.

    A mask is kept or removed with its field.
    """
    for path in [*paths, *map(get_mask_path, [*fields, *paths])]:
        if path in old_columns and not select_by_prefix(fields, path):
            new_columns[path], fields[path] = old_columns[path], old_fields[path]
    for mask_path in select_by_prefix(fields, "present"):
        if (path := mask_path.removeprefix("present/")) in old_fields and path not in fields:
            del new_columns[mask_path], fields[mask_path]


def _count_steps(batch: EpisodeBatch) -> int:
    """Return the row count of the step fields of `batch`.

    Raise `DataError` if the count is 0 or differs between fields.
    """
    (first_path, length), *other_lengths = ((path, len(column)) for path, column in batch.steps.items())
    for path, row_count in other_lengths:
        if row_count != length:
            raise DataError(
                f"field steps/{path}: expected {length} rows as in {first_path}, found {row_count} rows. To "
                "drop steps, apply the same index to every field, including is_last."
            )
    if not length:
        raise DataError("the function returned 0 steps; expected at least 1. To drop episodes, use filter.")
    return length


def _restore_invariants(batch: EpisodeBatch, schema: Schema, headers: Array, old_length: int) -> None:
    """Restore the RLDS invariants of `batch`, the boundary flags and a zeroed padding step, and update `headers`."""
    headers["length"] = batch.lengths
    if batch.lengths[0] != old_length:
        if not batch.steps.get("is_last", [False])[-1]:  # The function removed the last step.
            # If only the terminal observation was removed, the last action still terminates the episode.
            is_terminated = headers["terminated"][0] and not np.any(batch.steps.get("discount", [1])[-1])
            headers["final"], headers["terminated"] = ABSENT, is_terminated
            headers["truncated"] |= not is_terminated
        apply_headers(batch, headers, schema)
    clear_padding_step(batch, headers, schema)


def _require_matching_next_observations(
    old_batch: EpisodeBatch, old_schema: Schema, new_batch: EpisodeBatch, schema: Schema
) -> None:
    """Raise `UsageError` if an observation field differs between `old_batch` and `new_batch`, but its stored
    `next_observation` field does not.
    """

    def find_changed_rows(path: str) -> Array:
        if schema.steps[path] != old_schema.steps[path] or new_batch.lengths[0] != old_batch.lengths[0]:
            return np.arange(old_batch.lengths[0])
        return columns.find_differing_rows(old_batch.steps[path], new_batch.steps[path])

    for next_path in select_by_prefix(schema.steps, "next_observation").keys() & old_batch.steps.keys():
        path = next_path.removeprefix("next_")
        if path in old_batch.steps and path in new_batch.steps and not len(find_changed_rows(next_path)):
            previous_rows = find_changed_rows(path) - 1
            if old_batch.steps.get(get_mask_path(next_path), np.ones(old_batch.lengths[0], bool))[
                previous_rows[previous_rows >= 0]
            ].any():
                raise UsageError(
                    f"The function for map changes {path} but not {next_path}, which this dataset also stores. "
                    f'Change both, or remove the stored field with `del episode.steps["next_observation"]`.'
                )
