"""Access to the fields and episodes of an rlds-hdf5 or Kabuki file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlds_builders.converters.flat_arrays import Hdf5Arrays, list_row_spans, read_row_spans
from rlds_builders.converters.rlds_hdf5 import array_encoding
from rlds_builders.converters.rlds_hdf5.array_encoding import EPISODES, OFFSETS, SHAPES, SPLITS
from rlds_builders.episodes.batch import EpisodeBatch, find_consecutive_ranges
from rlds_builders.episodes.flags import as_flags
from rlds_builders.episodes.headers import (
    CORE_GROUPS,
    FLAG_FIELDS,
)
from rlds_builders.episodes.schema import Array, Field, Schema, is_in_group, select_by_prefix
from rlds_builders.errors import DataError, add_error_context, translate_parse_errors, truncate_text
from rlds_builders.formats.key_options import require_matches
from rlds_builders.storage import hdf5, typed_json
from rlds_builders.storage.file_handles import PerProcessHandle
from rlds_builders.storage.file_versions import FileSnapshot
from rlds_builders.storage.metadata_limit import compute_array_bytes, require_within_metadata_limit

_RLDS_FIELDS = (*CORE_GROUPS, "infos", *FLAG_FIELDS)


class RldsHdf5File:
    """The fields that one file stores, without derived fields.

    Attributes:
        offsets: the first row of each episode, followed by the total row count.
        step_keys: the array key of each step field, by path.
    """

    def __init__(self, path: Path, ignore: Sequence[str] = ()) -> None:
        self.path, self.snapshot = path, FileSnapshot([path])
        self.arrays = PerProcessHandle(Hdf5Arrays, path, ignore)
        self.step_keys: dict[str, str] = {}
        file = self.arrays()
        require_matches(path, "ignore", ignore, [*file.order, *file.ignored_keys])
        with add_error_context(path), translate_parse_errors():
            self.metadata = _read_metadata(file.read_attributes().get("/", {}))
            self.offsets = _read_offsets(file)
            self.schema = self._read_schema(file)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def _read_schema(self, file: Hdf5Arrays) -> Schema:
        schema, step_count = Schema({}), int(self.offsets[-1])
        static_datasets = {}
        for key, dataset in file.datasets.items():
            path = array_encoding.to_step_path(key)
            row_count = (dataset.shape or (None,))[0]
            with add_error_context(key):
                if is_in_group(key, EPISODES):
                    schema.episode[key.removeprefix(f"{EPISODES}/")] = _read_checked_field(file, key, len(self))
                elif path and (row_count == step_count or is_in_group(path, *_RLDS_FIELDS)):
                    field = _read_checked_field(file, key, step_count)
                    schema.steps[path] = FLAG_FIELDS[path] if path in FLAG_FIELDS and field.is_scalar_like else field
                    self.step_keys[path] = key
                elif path:
                    static_datasets[key] = dataset
        require_within_metadata_limit(
            {key: compute_array_bytes(dataset.shape, dataset.dtype) for key, dataset in static_datasets.items()}
        )
        self.metadata |= {key: hdf5.read_value(dataset) for key, dataset in static_datasets.items()}
        return schema

    def read_splits(self) -> dict[str, Array]:
        file = self.arrays()
        with add_error_context(self.path), translate_parse_errors():
            splits = {
                key.removeprefix(f"{SPLITS}/"): _read_integers(file, key)
                for key in select_by_prefix(file.datasets, SPLITS)
            }
            indices = np.sort(np.concatenate(list(splits.values()))) if splits else np.arange(len(self))
            if not np.array_equal(indices, np.arange(len(self))):
                raise DataError(
                    f"{SPLITS}: expected each of the {len(self)} episodes in exactly one split, found the "
                    f"indices {truncate_text(str(indices))}. Correct or delete the group {SPLITS}."
                )
        return splits or {"train": np.arange(len(self))}

    def read_batch(self, indices: Array, schema: Schema) -> EpisodeBatch:
        """Return the episodes at `indices` with the fields of `schema` that the file stores."""
        batch = EpisodeBatch(self.offsets[indices + 1] - self.offsets[indices], {}, {}, indices)
        episode_spans = find_consecutive_ranges(indices)
        step_spans = list_row_spans(self.offsets, indices)
        with add_error_context(self.path):
            for path in schema.steps.keys() & self.schema.steps.keys():
                key, field = self.step_keys[path], self.schema.steps[path]
                is_flag = path in FLAG_FIELDS and field == FLAG_FIELDS[path]
                batch.steps[path] = (
                    _read_flags(self.arrays(), key, step_spans)
                    if is_flag
                    else self._read_column(key, field, step_spans)
                )
            for path in schema.episode.keys() & self.schema.episode.keys():
                batch.episode[path] = self._read_column(f"{EPISODES}/{path}", self.schema.episode[path], episode_spans)
        return batch

    def _read_column(self, key: str, field: Field, spans: list[tuple[int, int]]) -> Array:
        file = self.arrays()
        stored_rows = read_row_spans(file, key, spans)
        shapes = read_row_spans(file, f"{SHAPES}/{key}", spans) if field.is_ragged else None
        with add_error_context(key):
            return array_encoding.decode_column(stored_rows, field, shapes)


def _read_metadata(attributes: dict[str, Any]) -> dict[str, Any]:
    if str(attributes.get("format")) != "rlds-hdf5":
        return attributes
    version = attributes.pop("version", array_encoding.VERSION)
    if not np.array_equal(version, array_encoding.VERSION):
        raise DataError(
            f"expected version {array_encoding.VERSION} of rlds-hdf5, found {version}. Upgrade rlds-builders."
        )
    del attributes["format"]
    try:
        metadata = typed_json.loads(attributes.pop("metadata", "{}"))
        return attributes | metadata
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise DataError(
            f"attribute metadata: expected a JSON object, but parsing it failed ({error}). Correct or delete the "
            "attribute."
        ) from None


def _read_offsets(file: Hdf5Arrays) -> Array:
    if OFFSETS in file.datasets:
        offsets = _read_integers(file, OFFSETS)
        if offsets[:1].tolist() != [0] or (np.diff(offsets) < 0).any():
            raise DataError(
                f"{OFFSETS}: expected row offsets that ascend from 0, found {offsets}. Store the first row of each "
                "episode, followed by the total row count."
            )
        return offsets
    if not file.datasets.keys() >= {"is_first", "is_last"}:
        raise DataError(
            f"expected {OFFSETS}, or is_first and is_last. This file has: {', '.join(file.datasets)}. For other "
            "layouts, use the format hdf5."
        )
    row_count = (file.datasets["is_first"].shape or (0,))[0]
    boundaries = [np.array([0, row_count])]
    for key, shift in (("is_first", 0), ("is_last", 1)):
        with add_error_context(key):
            if not (field := _read_checked_field(file, key, row_count)).is_scalar_like:
                raise DataError(f"expected one flag per step, found {field}. Store the flags as a 1-D boolean array.")
        boundaries.append(np.flatnonzero(_read_flags(file, key, [(0, row_count)])) + shift)
    return np.unique(np.concatenate(boundaries))


def _read_checked_field(file: Hdf5Arrays, key: str, row_count: int) -> Field:
    """Return the field of the array `key` in `file`.

    Raise `DataError` unless the array has `row_count` rows and, if it is ragged, a shape for each row.
    """
    dataset = file.datasets[key]
    if (dataset.shape or ())[:1] != (row_count,):
        raise DataError(
            f"expected {row_count} rows, found {dataset.shape[0] if dataset.shape else 'a scalar'}. Store one row "
            f"per {'episode' if is_in_group(key, EPISODES) else 'step'} in this array."
        )
    field = array_encoding.infer_field(dataset)
    shapes_dataset = file.datasets.get(f"{SHAPES}/{key}")
    if field.is_ragged and (shapes_dataset is None or shapes_dataset.shape != (row_count, len(field.shape))):
        problem_description = "is missing" if shapes_dataset is None else f"has shape {shapes_dataset.shape}"
        raise DataError(
            f"{SHAPES}/{key} {problem_description}; expected the row shapes, an array of shape "
            f"{(row_count, len(field.shape))}. Correct the shapes, or export the dataset again."
        )
    return field


def _read_flags(file: Hdf5Arrays, key: str, spans: list[tuple[int, int]]) -> Array:
    return np.concatenate([as_flags(key, file.read_rows(key, *span).ravel(), span[0]) for span in spans])


def _read_integers(file: Hdf5Arrays, key: str) -> Array:
    dataset = file.datasets[key]
    if len(dataset.shape or ()) != 1 or dataset.dtype.kind not in "iu":
        raise DataError(
            f"{key}: expected a list of integers, found {dataset.dtype} {dataset.shape}. Store it as a 1-D integer "
            "array."
        )
    return file.read_rows(key, 0, len(dataset)).astype(np.int64)
