"""Transforms that realign or remove the rows of an episode."""

from collections.abc import Sequence

import numpy as np

from rlds_builders.configuration.field_plan import STRUCTURAL_PATHS
from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.field_patterns import match_field_paths
from rlds_builders.episodes.headers import ABSENT, FLAG_FIELDS, apply_headers, compute_action_mask, count_actions
from rlds_builders.episodes.schema import Array, Schema, is_in_group
from rlds_builders.errors import DataError, UsageError
from rlds_builders.formats.source import ScannedSource
from rlds_builders.formats.source_info import SourceInfo
from rlds_builders.formats.transform import ScannedTransform, derive_info
from rlds_builders.option_syntax import format_flag_name, format_flags
from rlds_builders.transforms.shifted_source import ShiftedSource


def shift_fields(source: ScannedSource, field_patterns: Sequence[str]) -> ScannedSource:
    """Return `source` with the action, reward, discount and fields matching `field_patterns` one row earlier."""
    if source.index.is_chunk.any():
        raise UsageError(
            f"shift depends on whole episodes, but episode {source.index.numbers[source.index.is_chunk][0]} is "
            "split into chunks. Convert with shift first, to a format without a size limit such as hdf5, and "
            f"then pass {format_flag_name('split_episodes')} to a second conversion."
        )
    paths = [path for path in source.schema.steps if not is_in_group(path, *STRUCTURAL_PATHS)]
    return ShiftedSource(
        source, {path for pattern in field_patterns for path in match_field_paths(pattern, paths, "shift")}
    )


class UnpaddedSource(ScannedTransform):
    """A source without the padding step at the end of each episode that has one."""

    def __init__(self, source: ScannedSource) -> None:
        has_padding_step = source.index.headers["final"] != ABSENT
        if (empty_indices := np.flatnonzero(source.index.headers["length"] <= has_padding_step)).size:
            episode_number = int(source.index.numbers[empty_indices[0]])
            raise DataError(
                f"{source.path}: episode {episode_number} has 0 actions; expected at least 1. Remove the "
                f"episode with {format_flags(exclude=episode_number)}."
            )
        super().__init__(source)

    def transform_info(self) -> SourceInfo:
        info = derive_info(self.parent.info, notes=["Removed each last step that has no action."])
        headers = self.parent.index.headers.copy()
        headers["length"], headers["final"] = count_actions(headers), ABSENT
        return info.replace(episodes=info.episodes.with_headers(headers))

    def read_batch(self, indices: Array, schema: Schema, threads: int) -> EpisodeBatch:
        batch, headers = EpisodeBatch.join(self.parent.read(indices, schema, threads)), self.index.headers[indices]
        is_action_row = compute_action_mask(self.parent.index.headers[indices])
        steps = {path: columns.select_rows(column, is_action_row) for path, column in batch.steps.items()}
        batch = EpisodeBatch(headers["length"], steps, batch.episode)
        apply_headers(batch, headers, self.schema, FLAG_FIELDS)
        return batch
