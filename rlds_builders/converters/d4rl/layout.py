"""The mapping of a flat file's arrays to fields, and the conversion between its rows and RLDS steps."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import h5py
import numpy as np

from rlds_builders.converters.d4rl.boundaries import DISCOUNTING_RULES, FLAG_KEYS, D4rlBoundaries, derive_flags
from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import ABSENT, RECORDED, compute_action_mask, count_actions, create_standard_batch
from rlds_builders.episodes.schema import BYTES, TEXT, Array, Field, Schema, is_in_group

FIELD_BY_KEY = {
    "observations": "observation",
    "actions": "action",
    "rewards": "reward",
    "next_observations": "next_observation",
}
FINAL_ACTION = "episode_metadata/final_action"  # OGBench records an action at the final observation.
# A `D4rlArraySpec.dtype` for bytes stored as variable-length uint8, because HDF5 strings end at the first NUL byte.
BLOB = "blob"


@dataclass(frozen=True)
class D4rlArraySpec:
    """The field path, dtype and row shape of an array that has one row per action.

    The attribute names are keys of the export manifest.
    """

    path: str | None  # The field's path, or None if the array is derived from other fields, as flags are.
    dtype: str  # The dtype in the file: a NumPy type string such as "<f4" or "|S8", or TEXT, BYTES or BLOB.
    shape: tuple[int, ...]  # The shape of one row.

    @staticmethod
    def format_dtype(dtype: np.dtype[Any]) -> str:
        if (string_info := h5py.check_string_dtype(dtype)) and string_info.length is None:
            return TEXT if string_info.encoding == "utf-8" else BYTES
        return BLOB if h5py.check_vlen_dtype(dtype) == np.uint8 else dtype.str

    @property
    def is_fixed_size(self) -> bool:
        return self.dtype not in (TEXT, BYTES, BLOB)

    @property
    def field(self) -> Field:
        is_scalar = self.shape == (1,) and self.path in ("reward", *FLAG_KEYS)
        if self.is_fixed_size:
            dtype = {"S": BYTES, "U": TEXT}.get(np.dtype(self.dtype).kind, np.dtype(self.dtype).name)
        else:
            dtype = TEXT if self.dtype == TEXT else BYTES
        return Field(dtype, () if is_scalar else self.shape)

    def decode_rows(self, rows: Array) -> Array:
        """Convert `rows`, as the file stores them, to a column of the field."""
        field = self.field
        if self.dtype == BLOB:
            return columns.to_object_array(blob.tobytes() for blob in rows.flat).reshape(rows.shape)
        return rows.astype(field.row_dtype, copy=False).reshape(len(rows), *field.resolve_shape(0))

    def encode_column(self, column: Array) -> Array:
        """Convert `column` to the dtype and row shape of the file. HDF5 strings are truncated at the first NUL."""
        if self.dtype == BLOB:
            column = columns.to_object_array(np.frombuffer(blob, np.uint8) for blob in column.flat).reshape(
                column.shape
            )
        elif self.is_fixed_size:
            column = column.astype(self.dtype, copy=False)
        else:
            nul_character = "\0" if self.dtype == TEXT else b"\0"
            column = columns.to_object_array(string.partition(nul_character)[0] for string in column.flat).reshape(
                column.shape
            )
        return column.reshape(len(column), *self.shape)


@dataclass(frozen=True)
class D4rlLayout:
    """The structure of a flat file. The attribute names are stored keys.

    Attributes:
        arrays: the arrays that have one row per action, by key.
        rule: the boundary rule, a key of `RULES`.
        statics: the metadata path of each other array, by key.
        order: all keys and groups, in file order.
        id_prefix: the prefix of the episode IDs.
    """

    arrays: dict[str, D4rlArraySpec]
    rule: str = "flags"
    statics: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    order: list[str] = dataclasses.field(default_factory=list)
    id_prefix: str = ""

    def to_tree(self) -> dict[str, Any]:
        return vars(self) | {"arrays": {key: vars(spec) for key, spec in self.arrays.items()}}

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> Self:
        return dataclasses.replace(
            cls(**tree), arrays={key: D4rlArraySpec(**spec_tree) for key, spec_tree in tree["arrays"].items()}
        )

    def with_array(self, key: str, spec: D4rlArraySpec) -> Self:
        return dataclasses.replace(self, arrays=self.arrays | {key: spec})

    @property
    def next_keys(self) -> dict[str, str]:
        """The key of the next-observation array for each observation array that has one."""
        observation_keys = (key for key in self.arrays if is_in_group(key, "observations"))
        return {key: f"next_{key}" for key in observation_keys if f"next_{key}" in self.arrays}

    @property
    def implied_next_keys(self) -> dict[str, str]:
        """The entries of `next_keys` whose next-observation array has no field, because it repeats the observations."""
        return {key: next_key for key, next_key in self.next_keys.items() if self.arrays[next_key].path is None}

    def count_rows(self, headers: Array) -> Array:
        return headers["length"] if self.rule == "ogbench" else count_actions(headers)

    def list_required_keys(self, schema: Schema) -> list[str]:
        """Return the keys of the arrays that `to_steps` requires for the fields in `schema`."""
        keys = [key for key, spec in self.arrays.items() if spec.path in schema.steps]
        next_keys = self.next_keys
        keys += [next_keys[key] for key in keys if key in next_keys]
        if "discount" in schema.steps and self.rule in DISCOUNTING_RULES:
            keys.append("terminals")
        if FINAL_ACTION in schema.episode and self.rule == "ogbench":
            keys.append("actions")
        return list(dict.fromkeys(keys))

    def to_steps(self, rows: Mapping[str, Array], headers: Array) -> EpisodeBatch:
        """Convert `rows`, a subset of the file's arrays by key, to the episodes that `headers` describe."""
        batch = create_standard_batch(headers)
        batch.episode["episode_id"] = columns.to_object_array(
            f"{self.id_prefix}-{index}" for index in headers["index"].tolist()
        )
        has_row = np.ones(batch.lengths.sum(), bool) if self.rule == "ogbench" else compute_action_mask(headers)
        row_counts = self.count_rows(headers)
        has_final_observation = (headers["final"] == RECORDED) & (row_counts > 0)
        next_keys = self.next_keys
        for key, spec in self.arrays.items():
            if spec.path is None or key not in rows:
                continue
            column = batch.steps[spec.path] = columns.scatter_rows(spec.decode_rows(rows[key]), has_row, spec.field)
            if next_keys.get(key) in rows and has_final_observation.any():
                final_observations = rows[next_keys[key]][(np.cumsum(row_counts) - 1)[has_final_observation]]
                column[batch.last_rows[has_final_observation]] = spec.decode_rows(final_observations)
        if self.rule in DISCOUNTING_RULES and "terminals" in rows:
            batch.steps["discount"][np.flatnonzero(has_row)[rows["terminals"].ravel() != 0]] = 0
        if self.rule == "ogbench" and "actions" in rows:
            actions = batch.steps["action"] = batch.steps["action"].copy()
            batch.episode[FINAL_ACTION] = actions[batch.last_rows]
            actions[batch.last_rows] = 0
        return batch

    def to_rows(self, batch: EpisodeBatch, headers: Array, use_original_flags: bool) -> dict[str, Array]:
        """Convert `batch`, whose episode headers are `headers`, to the rows of each array in `self.arrays`.

        With `use_original_flags`, the flags equal the original file's, even if a boundary is then unmarked.
        """
        has_row = np.ones(batch.lengths.sum(), bool) if self.rule == "ogbench" else compute_action_mask(headers)
        row_counts = self.count_rows(headers)
        is_truncated = headers["truncated"] if use_original_flags else headers["truncated"] | ~headers["terminated"]
        flags = derive_flags(D4rlBoundaries(np.cumsum(row_counts) - 1, headers["terminated"], is_truncated), self.rule)
        observation_specs = {next_key: self.arrays[key] for key, next_key in self.next_keys.items()}
        rows = {}
        for key, spec in self.arrays.items():
            if key in flags and not (spec.path and (use_original_flags or self._is_terminals_field(key))):
                column = flags[key]
            elif spec.path:
                column = columns.select_rows(batch.steps[spec.path], has_row)
            elif key in observation_specs:
                column = columns.select_rows(
                    batch.steps[str(observation_specs[key].path)], _mask_non_first_steps(batch, headers)
                )
                column = columns.scatter_rows(
                    column, _mask_rows_with_next_observation(row_counts, headers), observation_specs[key].field
                )
            else:
                column = np.zeros((row_counts.sum(), *spec.shape), spec.dtype)
            rows[key] = spec.encode_column(column)
        if self.rule == "ogbench" and FINAL_ACTION in batch.episode:
            rows["actions"][batch.last_rows] = batch.episode[FINAL_ACTION]
        return rows

    def _is_terminals_field(self, key: str) -> bool:
        return key == "terminals" and self.rule in (*DISCOUNTING_RULES, "episode_terminals")


def _mask_non_first_steps(batch: EpisodeBatch, headers: Array) -> Array:
    has_previous_step = np.ones(batch.lengths.sum(), bool)
    has_previous_step[batch.starts[headers["length"] > 0]] = False
    return has_previous_step


def _mask_rows_with_next_observation(row_counts: Array, headers: Array) -> Array:
    has_next_observation = np.ones(row_counts.sum(), bool)
    has_next_observation[(np.cumsum(row_counts) - 1)[(headers["final"] == ABSENT) & (row_counts > 0)]] = False
    return has_next_observation
