"""The operations that remove episodes."""

import re
from typing import Annotated, Any

import numpy as np
import pydantic

from rlds_builders.errors import UsageError, format_count, format_name_list
from rlds_builders.formats.source import ScannedSource
from rlds_builders.operations.base import Operation, OperationContext
from rlds_builders.operations.option_types import parse_items
from rlds_builders.operations.options import Numbers, Option
from rlds_builders.transforms import episode_filters
from rlds_builders.transforms.parent_episodes import ParentEpisodes
from rlds_builders.transforms.subset import select_episodes


class ExcludeOperation(Operation):
    """Removal of episodes by number, with all of their chunks. Skipped or rejected numbers are not an error."""

    order = 10
    selects_episodes = True

    exclude: Annotated[
        list[int],
        pydantic.BeforeValidator(parse_items),
        Option("Exclude the episodes with these numbers.", "3,7-9", Numbers, is_repeatable=True),
    ] = pydantic.Field(default_factory=list)

    def apply(self, source: ScannedSource, context: OperationContext) -> ScannedSource:
        episode_numbers = source.index.numbers
        absent_numbers = set(self.exclude) - set(episode_numbers.tolist())
        episode_filters.require_episode_numbers(
            absent_numbers - _list_removed_episode_numbers(source), source, "exclude"
        )
        is_excluded = np.isin(episode_numbers, self.exclude)
        excluded_numbers = np.unique(episode_numbers[is_excluded])
        if is_excluded.all():
            raise UsageError(
                f"exclude: all {len(excluded_numbers):,} episodes are excluded; expected at least 1 to remain. "
                "Remove an episode number from exclude."
            )
        note = f"Excluded {format_count(len(excluded_numbers), 'episode')}"
        if is_excluded.sum() > len(excluded_numbers) and source.index.is_chunk[is_excluded].any():
            note += f" ({format_count(int(is_excluded.sum()), 'chunk')})"
        note += f": {format_name_list(map(str, excluded_numbers))}." if len(excluded_numbers) else "."
        parents, is_chunk = source.index.parents, source.index.is_chunk
        if incomplete_count := len(np.intersect1d(parents[is_chunk & is_excluded], parents[is_chunk & ~is_excluded])):
            note += f" This leaves {format_count(incomplete_count, 'parent episode')} incomplete, without a return."
        if absent_numbers:
            note += f" Already skipped or rejected: {format_name_list(map(str, sorted(absent_numbers)))}."
        return select_episodes(source, np.flatnonzero(~is_excluded)).with_info(note)


def _list_removed_episode_numbers(source: ScannedSource) -> set[int]:
    """Return the episode numbers of `source` that `skip_bad` skipped, or that the preceding marks rejected."""
    removed_numbers = set(source.index.skipped_numbers)
    match source.info.provenance.changes:
        case [*_, {"marks": {"rejected": list(rejected_numbers)}}]:
            removed_numbers.update(
                episode_number for episode_number in rejected_numbers if episode_number < source.index.number_count
            )
    return removed_numbers


def _parse_percentage(value: Any) -> Any:
    return float(value[:-1]) / 100 if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?%", value) else value


class TopReturnOperation(Operation):
    order = 20
    selects_episodes = True

    top_return: Annotated[
        Annotated[float, pydantic.Field(gt=0, le=1), pydantic.BeforeValidator(_parse_percentage)] | None,
        Option("Keep this fraction of episodes with the highest returns, such as 0.1 or 10%.", "FRACTION", float | str),
    ] = None

    def apply(self, source: ScannedSource, context: OperationContext) -> ScannedSource:
        assert self.top_return is not None
        parents = ParentEpisodes(source, "top_return")
        returns = episode_filters.require_returns(parents.joined, np.arange(len(parents.joined)), context.execution)
        top_indices = episode_filters.select_top_fraction(returns, self.top_return)
        note = (
            f"Kept the best {len(top_indices):,} of {len(returns):,} episodes, with returns of at least "
            f"{returns[top_indices].min():g}."
        )
        return select_episodes(source, np.flatnonzero(np.isin(parents.parent_indices, top_indices))).with_info(note)
