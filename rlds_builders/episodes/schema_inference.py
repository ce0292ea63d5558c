"""Inference of the narrowest schema for a set of episodes, and conversion of batches to a promoted schema."""

from collections.abc import Iterable, Mapping

import numpy as np

from rlds_builders.episodes import columns, images, value_conversion
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import DISCOUNT_FIELD, EPISODE_FIELDS, FLAG_FIELDS
from rlds_builders.episodes.rollout import Rollout
from rlds_builders.episodes.schema import BYTES, TEXT, Array, Field, Schema, get_mask_path, is_in_group
from rlds_builders.errors import DataError, add_error_context

MASK_FIELD = Field("bool")


class FieldScan:
    """An accumulator of step fields or episode fields. A field that some rows lack gets a presence mask."""

    def __init__(self) -> None:
        # By path, each field and the ID of the first episode that has it, which error messages include.
        self._fields: dict[str, tuple[Field, str]] = {}
        self._complete_paths: set[str] | None = None

    def add_fields(self, episode_id: str, fields: Mapping[str, Field], complete_paths: set[str] | None = None) -> None:
        """Add one episode's `fields`. `complete_paths` are those that have a value in every row of that episode."""
        for path, field in fields.items():
            current_field, first_episode_id = self._fields.setdefault(path, (field, episode_id))
            if current_field != field:
                with add_error_context(f"episode {episode_id}"), add_error_context(f"field {path}"):
                    self._fields[path] = value_conversion.promote_field(current_field, field), first_episode_id
        if complete_paths is not None:
            self._complete_paths = (
                complete_paths if self._complete_paths is None else self._complete_paths & complete_paths
            )

    def merge_scan(self, later_scan: "FieldScan") -> None:
        for path, (field, episode_id) in later_scan._fields.items():
            self.add_fields(episode_id, {path: field})
        self.add_fields("", {}, later_scan._complete_paths)

    def build_fields(self) -> dict[str, Field]:
        partial_paths = (
            path for path in self._fields if path not in (self._complete_paths or ()) and path != "discount"
        )
        return add_mask_fields({path: field for path, (field, _) in self._fields.items()}, partial_paths)


class SchemaScan:
    """An accumulator of the schema of rollouts. A field in `declared_schema` is used as declared, not inferred."""

    def __init__(self, declared_schema: Schema, rollouts: Iterable[Rollout] = ()) -> None:
        self._declared_schema, self._step_scan, self._episode_scan = declared_schema, FieldScan(), FieldScan()
        for rollout in rollouts:
            self.add_rollout(rollout)

    def add_rollout(self, rollout: Rollout) -> None:
        with add_error_context(f"episode {rollout.id}"):
            episode_columns = rollout.build_episode_columns()
            step_fields = _infer_fields(rollout.steps, self._declared_schema.steps)
            episode_fields = _infer_fields(episode_columns, self._declared_schema.episode)
        complete_paths = {
            path for path, column in rollout.steps.items() if len(column) >= rollout.count_expected_rows(path)
        }
        self._step_scan.add_fields(rollout.id, step_fields, complete_paths)
        self._episode_scan.add_fields(rollout.id, episode_fields, set(episode_columns))

    def merge_scan(self, later_scan: "SchemaScan") -> None:
        self._step_scan.merge_scan(later_scan._step_scan)
        self._episode_scan.merge_scan(later_scan._episode_scan)

    def build_schema(self) -> Schema:
        step_fields = self._step_scan.build_fields()
        step_fields.setdefault("discount", DISCOUNT_FIELD)
        return Schema(
            step_fields | FLAG_FIELDS,
            EPISODE_FIELDS | self._episode_scan.build_fields(),
            self._declared_schema.tuples,
            self._declared_schema.fps,
        )


def _infer_fields(columns_by_path: Mapping[str, Array], declared_fields: Mapping[str, Field]) -> dict[str, Field]:
    fields = {}
    for path, column in columns_by_path.items():
        if path in declared_fields or len(column):
            with add_error_context(f"field {path}"):
                fields[path] = declared_fields.get(path) or value_conversion.infer_field(column)
    return fields


def add_mask_fields(fields: dict[str, Field], partial_paths: Iterable[str]) -> dict[str, Field]:
    """Return `fields` with a presence mask for each of `partial_paths` that is not itself a mask."""
    return fields | {get_mask_path(path): MASK_FIELD for path in partial_paths if not is_in_group(path, "present")}


def promote_schema(schema: Schema, batch: EpisodeBatch, batch_schema: Schema) -> Schema:
    """Return `schema`, promoted to also store `batch`. A field that only one of the schemas has gets a mask."""
    step_fields = _promote_fields(schema.steps, batch.steps, batch_schema.steps, "steps/")
    episode_fields = _promote_fields(schema.episode, batch.episode, batch_schema.episode, "")
    return Schema(step_fields, episode_fields, schema.tuples | batch_schema.tuples, schema.fps)


def cast_batch(batch: EpisodeBatch, batch_schema: Schema, target_schema: Schema) -> EpisodeBatch:
    """Return `batch` with the fields of `target_schema`, which is a promotion of `batch_schema` or a subset of one."""
    step_columns = _cast_columns(
        batch.steps, batch_schema.steps, target_schema.steps, int(batch.lengths.sum()), "steps/"
    )
    episode_columns = _cast_columns(batch.episode, batch_schema.episode, target_schema.episode, len(batch), "")
    return EpisodeBatch(batch.lengths, step_columns, episode_columns, batch.indices)


def is_shape_compatible(expected: Field, actual: Field) -> bool:
    if len(expected.shape) != len(actual.shape):
        return False
    return all(size in (None, actual_size) for size, actual_size in zip(expected.shape, actual.shape, strict=True))


def can_store_exactly(field: Field, column: Array, column_field: Field) -> bool:
    """Return whether `field` can store `column`, which has `column_field`, without changing a value."""
    if not is_shape_compatible(field, column_field) or (field.codec == "jpeg" and column_field.codec != "jpeg"):
        return False
    if field.dtype == column_field.dtype:
        return True
    if field.codec or column_field.codec or (field.dtype, column_field.dtype) == (TEXT, BYTES):
        return False
    try:
        value_conversion.cast_column(column, field)
    except DataError:
        return False
    return True


def _promote_fields(
    current_fields: Mapping[str, Field],
    batch_columns: Mapping[str, Array],
    batch_fields: Mapping[str, Field],
    prefix: str,
) -> dict[str, Field]:
    fields = dict(current_fields)
    for path, field in batch_fields.items():
        if path not in current_fields:
            fields[path] = field
        elif field is not current_fields[path] and not can_store_exactly(
            current_fields[path], batch_columns[path], field
        ):
            with add_error_context(f"field {prefix}{path}"):
                fields[path] = value_conversion.promote_field(current_fields[path], field)
    return add_mask_fields(fields, sorted(current_fields.keys() ^ batch_fields.keys()))


def _cast_columns(
    batch_columns: Mapping[str, Array],
    batch_fields: Mapping[str, Field],
    target_fields: Mapping[str, Field],
    row_count: int,
    prefix: str,
) -> dict[str, Array]:
    cast_columns = {}
    for path, field in target_fields.items():
        if path not in batch_fields:
            is_mask_of_present_field = is_in_group(path, "present") and path.removeprefix("present/") in batch_fields
            cast_columns[path] = (
                np.ones(row_count, bool) if is_mask_of_present_field else columns.create_zeros(field, row_count)
            )
        elif field is batch_fields[path] or field == batch_fields[path]:
            cast_columns[path] = batch_columns[path]
        else:
            with add_error_context(f"field {prefix}{path}"):
                column = (
                    images.transcode_column(batch_columns[path], batch_fields[path], field)
                    if batch_fields[path].codec
                    else batch_columns[path]
                )
                cast_columns[path] = value_conversion.cast_column(column, field)
    return cast_columns
