"""Selection of the episodes, fields and rows that loaders and statistics use."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rlds_builders.building.execution import Execution
from rlds_builders.building.source_scan import scan_readable_source
from rlds_builders.episodes.headers import RECORDED, compute_action_mask
from rlds_builders.episodes.schema import Array, Field, Schema, get_mask_path, is_in_group, select_by_prefix
from rlds_builders.formats.source import ScannedSource, Source
from rlds_builders.loading.weighted_sampling import require_weights
from rlds_builders.transforms.subset import select_episodes

FieldNames = str | Iterable[str]


def uses_only_train_split(source: Source) -> bool:
    """Return whether only the `train` split of `source` is read, which keeps validation data out by default."""
    return "train" in source.info.splits and len(source.info.splits) > 1 and not source.info.has_selected_splits


def select_training_episodes(source: Source, execution: Execution) -> ScannedSource:
    source = scan_readable_source(source, execution)
    return select_episodes(source, source.info.splits["train"]) if uses_only_train_split(source) else source


def select_training_weights(source: Source, weights: Any) -> Array:
    """Validate `weights`, one per episode of `source`, and return the weights of the training episodes."""
    weights = require_weights(weights, len(source), "episode")
    return weights[source.info.splits["train"]] if uses_only_train_split(source) else weights


def has_only_full_splits(expression: str | None) -> bool:
    """Return whether the split `expression` has no slice. A slice's bounds move when episodes are appended."""
    return expression is None or "[" not in expression


def to_name_list(names: FieldNames) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def select_with_masks(paths: Iterable[str], fields: Mapping[str, Field]) -> dict[str, Field]:
    """Return the `fields` at or under `paths`, together with their presence masks."""
    selected_fields = select_by_prefix(fields, *paths)
    return selected_fields | {mask: fields[mask] for mask in map(get_mask_path, selected_fields) if mask in fields}


def drop_added_fields(source: ScannedSource, previous_schema: Schema) -> ScannedSource:
    """Return `source` without the fields that `previous_schema` lacks, except for new masks of its fields."""

    def select_fields(fields: Mapping[str, Field], previous_fields: Mapping[str, Field]) -> dict[str, Field]:
        paths = {*previous_fields, *map(get_mask_path, previous_fields)}
        return {path: field for path, field in fields.items() if path in paths}

    step_fields = select_fields(source.schema.steps, previous_schema.steps)
    episode_fields = select_fields(source.schema.episode, previous_schema.episode)
    return source.with_info(schema=Schema(step_fields, episode_fields, previous_schema.tuples, source.schema.fps))


def has_next_field(schema: Schema, path: str) -> bool:
    """Return whether `path`, such as `observation/x`, has a `next_observation/x` of the same type in `schema`."""
    field, next_field = schema.steps.get(path), schema.steps.get(f"next_{path}")
    return bool(field and next_field and (next_field.dtype, next_field.shape) == (field.dtype, field.shape))


def compute_valid_row_mask(path: str, steps: Mapping[str, Array], headers: Array) -> Array:
    """Return a mask of the rows of `steps[path]` that contain data, given the episodes' `headers`.

    In a padding step, only a recorded final observation is valid. Rows whose presence mask is false are never valid.
    """
    is_valid = compute_action_mask(headers)
    if is_in_group(path, "observation"):
        is_valid[(np.cumsum(headers["length"]) - 1)[headers["final"] == RECORDED]] = True
    return is_valid & steps[get_mask_path(path)] if get_mask_path(path) in steps else is_valid
