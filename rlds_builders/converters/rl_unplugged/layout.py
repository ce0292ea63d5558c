"""Conversion of the rows of RL Unplugged records to RLDS steps."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from rlds_builders.converters.rl_unplugged.columns import RecordColumn, infer_column
from rlds_builders.converters.rl_unplugged.record_kinds import FINAL_OBSERVATION, LAST, MID, RecordKind
from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import (
    ABSENT,
    EPISODE_FIELDS,
    FILLER,
    FLAG_FIELDS,
    HEADER_DTYPE,
    OUTCOME_GROUPS,
    RECORDED,
    compute_action_mask,
    count_actions,
    create_standard_batch,
)
from rlds_builders.episodes.schema import Array, Field, Schema, is_in_group, select_by_prefix
from rlds_builders.errors import DataError, add_error_context
from rlds_builders.rlds.example_parser import ExampleParser

_CORE_ORDER = ("observation", *OUTCOME_GROUPS)


@dataclass(frozen=True)
class RlUnpluggedLayout:
    """The kind and the columns of a shard's records."""

    kind: RecordKind
    columns_by_path: dict[str, RecordColumn]

    @classmethod
    def from_records(cls, records: list[memoryview], kind: RecordKind) -> Self:
        """Infer the layout from the longest of `records`, in which step keys and episode keys are most distinct."""
        row_counts = _count_rows(ExampleParser(records), kind, np.arange(len(records)))
        longest_index = int(np.argmax(row_counts))
        record = ExampleParser([records[longest_index]])
        columns_by_path = {}
        for key, list_kind in sorted(record.get_list_kinds().items()):
            with add_error_context(f"record {longest_index}: key {key}"):
                column = infer_column(record, key, list_kind, int(row_counts[longest_index]), kind)
            columns_by_path[column.path] = column
        for path in (*_CORE_ORDER, *([FINAL_OBSERVATION] if kind.is_transition else [])):
            if not select_by_prefix(columns_by_path, path):
                key = next((key for key, field_path in kind.paths.items() if field_path == path), path)
                raise DataError(
                    f"the key {key} is missing. The records have: "
                    f"{', '.join(sorted(record.get_list_kinds()))}. If they are not {kind.name} records, "
                    "specify their kind with the option kind."
                )
        return cls(kind, columns_by_path)

    @cached_property
    def schema(self) -> Schema:
        fields = {
            path: column.field
            for path, column in self.columns_by_path.items()
            if column.is_step_field and path != FINAL_OBSERVATION
        }
        core_fields = {path: field for group in _CORE_ORDER for path, field in select_by_prefix(fields, group).items()}
        episode_fields = {
            path: column.field for path, column in self.columns_by_path.items() if not column.is_step_field
        }
        episode_fields |= {final_path: fields[path] for path, final_path in self._final_paths.items()}
        return Schema(core_fields | FLAG_FIELDS | fields, EPISODE_FIELDS | {"fragment": Field("bool")} | episode_fields)

    @cached_property
    def _final_paths(self) -> dict[str, str]:
        """The episode field path for each action, reward or discount path with a value in the final observation's row.

        The padding step has zeros for these fields, so the values are stored as episode metadata.
        """
        final_row_groups = [
            group for group in OUTCOME_GROUPS if self.kind.has_final_row and group not in self.kind.delayed_fields
        ]
        return {
            path: f"episode_metadata/final_{path}" for path in select_by_prefix(self.columns_by_path, *final_row_groups)
        }

    def read_headers(self, examples: ExampleParser, record_indices: Array) -> Array:
        """Return the episode header of each record in `examples`. `record_indices` are for error messages."""
        kind = self.kind
        for key in sorted(examples.list_keys() - {column.key for column in self.columns_by_path.values()}):
            raise DataError(
                f"records {record_indices[0]} to {record_indices[-1]}: only some have the key {key}; expected "
                "the same keys in all. Store only records of one task in a shard."
            )
        row_counts = _count_rows(examples, kind, record_indices)
        last_rows = np.cumsum(row_counts) - 1
        discounts = self.columns_by_path["discount"].read_values(examples, row_counts, record_indices)
        last_step_types = self._read_last_step_types(examples, row_counts, record_indices)
        has_final_row = np.full(len(row_counts), kind.has_final_row)
        if kind.is_fragment:  # A single row that ends its episode is an action, not a final observation.
            has_final_row &= (row_counts > 1) | (discounts[last_rows] != 0) | (last_step_types == LAST)
        has_action = row_counts > has_final_row
        last_outcome_rows = last_rows - (has_final_row & has_action & ("discount" not in kind.delayed_fields))
        headers = np.zeros(len(row_counts), HEADER_DTYPE)
        terminated = headers["terminated"] = has_action & (discounts[last_outcome_rows] == 0)
        headers["truncated"] = has_action & ~terminated & (last_step_types == LAST)
        headers["invalid"] = ~terminated & (last_step_types == MID) & (not kind.is_fragment)
        headers["final"] = np.where(has_final_row | kind.is_transition, RECORDED, np.where(terminated, FILLER, ABSENT))
        headers["length"] = row_counts + (~has_final_row & (headers["final"] != ABSENT))
        return headers

    def _read_last_step_types(self, examples: ExampleParser, row_counts: Array, record_indices: Array) -> Array:
        if "step_type" not in self.columns_by_path:
            return np.full(len(row_counts), MID if self.kind.is_fragment else LAST)
        step_types = self.columns_by_path["step_type"].read_values(examples, row_counts, record_indices)
        last_rows = np.cumsum(row_counts) - 1
        for index in np.searchsorted(last_rows, np.setdiff1d(np.flatnonzero(step_types == LAST), last_rows)):
            raise DataError(
                f"record {record_indices[index]}: key step_type: expected one episode, found a LAST step "
                "before the record's last row. Store each episode in a separate record."
            )
        return step_types[last_rows]

    def read_ids(self, examples: ExampleParser, record_indices: Array) -> list[str] | None:
        """Return the episode ID of each record in `examples`, or None if the records have no ID keys."""
        id_columns = [self.columns_by_path.get(f"episode_metadata/{key}") for key in self.kind.id_keys]
        if not id_columns or None in id_columns:
            return None
        values = [
            column.read_values(examples, np.ones_like(record_indices), record_indices).tolist()
            for column in id_columns
            if column
        ]
        return ["_".join(map(str, id_values)) for id_values in zip(*values, strict=True)]

    def needs_records(self, requested_schema: Schema) -> bool:
        return bool(
            requested_schema.steps.keys() - FLAG_FIELDS.keys()
            or select_by_prefix(requested_schema.episode, "episode_metadata")
        )

    def read_batch(
        self, examples: ExampleParser, headers: Array, record_indices: Array, requested_schema: Schema
    ) -> EpisodeBatch:
        """Decode the fields of `requested_schema`, except `episode_id`, from `examples`."""
        batch = create_standard_batch(headers)
        batch.episode["fragment"] = np.full(len(batch), self.kind.is_fragment)
        has_appended_step = (headers["final"] == FILLER) | self.kind.is_transition
        row_counts = batch.lengths - has_appended_step
        has_row = np.ones(batch.lengths.sum(), bool)
        has_row[batch.last_rows[has_appended_step]] = False
        has_action = compute_action_mask(headers)
        has_final_row = row_counts > count_actions(headers)
        end_rows = np.cumsum(row_counts)
        for path, column in self.columns_by_path.items():
            final_path = self._final_paths.get(path)
            if (
                path not in (requested_schema.steps if column.is_step_field else requested_schema.episode)
                and final_path not in requested_schema.episode
            ):
                continue
            values = column.read_values(examples, row_counts, record_indices)
            if final_path:
                batch.episode[final_path] = columns.scatter_rows(
                    values[end_rows[has_final_row] - 1], has_final_row, column.field
                )
            if not column.is_step_field:
                batch.episode[path] = values
            elif is_in_group(path, *OUTCOME_GROUPS):
                is_outcome_row = np.ones(len(values), bool)
                is_delayed = is_in_group(path, *self.kind.delayed_fields)
                unused_rows = end_rows - row_counts if is_delayed else end_rows - 1
                is_outcome_row[unused_rows[has_final_row]] = False
                batch.steps[path] = columns.scatter_rows(
                    columns.select_rows(values, is_outcome_row), has_action, column.field
                )
            else:
                batch.steps[path] = columns.scatter_rows(values, has_row, column.field)
        if self.kind.is_transition and "observation" in requested_schema.steps:
            batch.steps["observation"][batch.last_rows] = self.columns_by_path[FINAL_OBSERVATION].read_values(
                examples, row_counts, record_indices
            )
        return batch


def _count_rows(examples: ExampleParser, kind: RecordKind, record_indices: Array) -> Array:
    _, row_counts = examples.read_floats(kind.discount_key)
    for index in np.flatnonzero(row_counts != 1 if kind.is_transition else row_counts == 0):
        raise DataError(
            f"record {record_indices[index]}: key {kind.discount_key}: expected one value per step, found "
            f"{row_counts[index]} values. If these are not {kind.name} records, specify their kind with the "
            "option kind."
        )
    return row_counts
