"""Shifting each action to the row of the observation that precedes it."""

from collections.abc import Collection

import numpy as np

from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import (
    ABSENT,
    FLAG_FIELDS,
    OUTCOME_GROUPS,
    RECORDED,
    apply_headers,
    compute_action_mask,
)
from rlds_builders.episodes.schema import Array, Field, Schema, get_mask_path, is_in_group
from rlds_builders.errors import UsageError
from rlds_builders.formats.source import ScannedSource
from rlds_builders.formats.source_info import SourceInfo
from rlds_builders.formats.transform import ScannedTransform, derive_info


class ShiftedSource(ScannedTransform):
    """A realignment for recorders that store each action in the row of the resulting observation.

    The action, reward, discount and the fields at `paths` are shifted one row earlier. The first action is dropped,
    because its observation was never stored, and the last row becomes the final observation.
    """

    def __init__(self, source: ScannedSource, paths: Collection[str] = ()) -> None:
        if (source.index.headers["final"] != ABSENT).any():
            raise UsageError(
                "shift: these episodes end with a final observation, so they are already aligned; expected an "
                "action in every row. Remove `shift`."
            )
        step_fields = source.schema.steps
        shifted_paths = [path for path in step_fields if path in paths or is_in_group(path, *OUTCOME_GROUPS)]
        mask_fields = {
            get_mask_path(field_path): Field("bool")
            for field_path in shifted_paths
            if get_mask_path(field_path) in step_fields or not is_in_group(field_path, *OUTCOME_GROUPS)
        }
        self._shifted_paths = {*shifted_paths, *mask_fields}
        self._note = (
            f"Shifted {', '.join(shifted_paths)} one row earlier, to align each action with the preceding observation."
        )
        self._masks = mask_fields
        super().__init__(source)

    def transform_info(self) -> SourceInfo:
        schema, headers = self.parent.schema, self.parent.index.headers.copy()
        headers["final"][headers["length"] > 0] = RECORDED
        info = derive_info(
            self.parent.info, Schema(schema.steps | self._masks, schema.episode, schema.tuples), [self._note]
        )
        return info.replace(episodes=info.episodes.with_headers(headers))

    def copies_field(self, path: str | None) -> bool:
        return path is not None and path not in self._shifted_paths and path not in FLAG_FIELDS

    def read_batch(self, indices: Array, schema: Schema, threads: int) -> EpisodeBatch:
        stored_fields = {path: field for path, field in schema.steps.items() if path in self.parent.schema.steps}
        batch = EpisodeBatch.join(self.parent.read(indices, Schema(stored_fields, schema.episode), threads))
        headers = self.index.headers[indices]
        is_action_row, is_after_first_row = compute_action_mask(headers), np.ones(batch.lengths.sum(), bool)
        is_after_first_row[batch.starts[batch.lengths > 0]] = False
        for path in self._shifted_paths & schema.steps.keys():
            column = batch.steps.get(path, np.ones_like(is_action_row))
            batch.steps[path] = columns.scatter_rows(
                columns.select_rows(column, is_after_first_row), is_action_row, schema.steps[path]
            )
        apply_headers(batch, headers, self.schema, FLAG_FIELDS)
        return batch
