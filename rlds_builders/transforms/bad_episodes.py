"""Skipping the episodes that cannot be read."""

import numpy as np

from rlds_builders.building.execution import Execution
from rlds_builders.building.source_factory import require_readable_episodes
from rlds_builders.building.source_scan import bisect_failures, scan_source
from rlds_builders.episodes.batch import split_into_batches
from rlds_builders.episodes.schema import Array
from rlds_builders.errors import DataError
from rlds_builders.formats.source import Source
from rlds_builders.transforms.subset import select_episodes


def skip_bad_episodes(source: Source, execution: Execution) -> Source:
    """Return `source` without the episodes that raise `DataError`, and with the reasons in its diagnostics."""
    # Without `scan_source`, an episode that only requires schema promotion would be skipped as unreadable.
    source = scan_source(source, execution)
    episodes, all_indices = source.index, np.arange(len(source))

    def find_failures(indices: Array) -> dict[int, str]:
        outcomes = bisect_failures(lambda run_indices: len(list(source.read(run_indices))), indices)
        return {
            int(run_indices[0]): str(outcome) for run_indices, outcome in outcomes if isinstance(outcome, DataError)
        }

    failures_by_batch = execution.map(
        find_failures, split_into_batches(all_indices, episodes.sizes), episodes.sizes.sum()
    )
    reasons_by_index = {
        index: reason for batch_failures in failures_by_batch for index, reason in batch_failures.items()
    }
    readable_source = select_episodes(source, np.setdiff1d(all_indices, list(reasons_by_index)))
    skipped_numbers = np.setdiff1d(episodes.numbers[list(reasons_by_index)], readable_source.index.numbers).tolist()
    diagnostics = source.info.diagnostics
    readable_source = readable_source.with_info(
        episodes=readable_source.index.replace(
            skipped_numbers=tuple(sorted([*episodes.skipped_numbers, *skipped_numbers]))
        ),
        diagnostics=diagnostics.replace(skipped=(*diagnostics.skipped, *reasons_by_index.values())),
    )
    require_readable_episodes(readable_source)
    return readable_source
