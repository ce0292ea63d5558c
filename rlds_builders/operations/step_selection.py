"""The operations that drop steps. If the source has chunks, the steps are selected per parent episode."""

from typing import Annotated

import numpy as np
import pydantic

from rlds_builders.building.execution import Execution
from rlds_builders.building.source_scan import map_partitions, scan_readable_source
from rlds_builders.episodes import columns
from rlds_builders.episodes.headers import count_actions
from rlds_builders.episodes.idle_detection import (
    IdleDetector,
    count_idle_ends,
    extract_action_vectors,
    select_action_fields,
)
from rlds_builders.episodes.schema import Array
from rlds_builders.errors import UsageError, format_count, format_name_list
from rlds_builders.formats.diagnostics import Diagnostic
from rlds_builders.formats.source import ScannedSource
from rlds_builders.operations.base import Operation, OperationContext
from rlds_builders.operations.dimension_masks import ActionDimensions
from rlds_builders.operations.option_types import DimensionList
from rlds_builders.operations.options import Combine, Dimensions, Option
from rlds_builders.option_syntax import format_flags
from rlds_builders.transforms.parent_episodes import ParentEpisodes
from rlds_builders.transforms.step_filter import filter_steps

_MAX_STRIDE = 1_000_000


class DeclareDeltasOperation(Operation):
    """An override of the inferred delta dimensions for subsequent operations. No field value is changed."""

    order = 70

    delta_dims: Annotated[
        DimensionList | None,
        Option("The action dimensions that are already deltas. Default: inferred.", "DIMS|none", Dimensions),
    ] = None

    def apply(self, source: ScannedSource, context: OperationContext) -> ScannedSource:
        context.delta_dimensions = self.delta_dims
        return source


class TrimIdleOperation(Operation):
    order = 80

    trim_idle: Annotated[bool, Option("Drop the idle steps at the start and end of each episode.")] = False

    def apply(self, source: ScannedSource, context: OperationContext) -> ScannedSource:
        ActionDimensions(source.schema).require_floats("trim_idle")
        parents = _prepare_idle_detection(source, context, "trim_idle")
        if context.idle_detector is None:
            return source
        step_counts = count_actions(parents.joined.index.headers)
        is_idle, _, stationary_note = _find_idle_steps(parents.joined, context.idle_detector, context.execution)
        leading_counts, trailing_counts = count_idle_ends(is_idle, step_counts)
        step_indices = columns.compute_step_indices(step_counts)
        keep_mask = (step_indices >= np.repeat(leading_counts, step_counts)) & (
            step_indices < np.repeat(step_counts - trailing_counts, step_counts)
        )
        note = f"Trimmed {format_count(int(leading_counts.sum()), 'idle step')} from the starts of episodes"
        return filter_steps(
            parents, keep_mask, f"{note}, and {trailing_counts.sum():,} from their ends.{stationary_note}"
        )


class _CombiningOperation(Operation):
    combine: Annotated[
        Combine | None, Option("Whether the deltas of dropped steps are added to the kept step.", "sum|keep", Combine)
    ] = None


class DropNoopsOperation(_CombiningOperation):
    order = 90

    drop_noops: Annotated[bool, Option("Drop every idle step.")] = False

    def apply(self, source: ScannedSource, context: OperationContext) -> ScannedSource:
        ActionDimensions(source.schema).require_floats("drop_noops")
        parents = _prepare_idle_detection(source, context, "drop_noops")
        if context.idle_detector is None:
            return source
        is_idle, has_delta, stationary_note = _find_idle_steps(parents.joined, context.idle_detector, context.execution)
        sum_masks = (
            _select_summed_dimensions(source, context.idle_detector, self.combine, "drop_noops")
            if (is_idle & has_delta).any()
            else {}
        )
        note = f"Dropped {format_count(int(is_idle.sum()), 'no-op step')} of {len(is_idle):,}.{stationary_note}"
        return filter_steps(parents, ~is_idle, note, sum_masks)


class SubsampleOperation(_CombiningOperation):
    order = 100

    every: Annotated[int, pydantic.Field(ge=1, le=_MAX_STRIDE), Option("Keep every Nth step.", "N")] = 1

    def apply(self, source: ScannedSource, context: OperationContext) -> ScannedSource:
        parents, stride, fps = _prepare_idle_detection(source, context, "every"), self.every, source.schema.fps
        sum_masks = _select_summed_dimensions(source, context.idle_detector, self.combine, "every")
        note = f"Kept one step in {stride}" + (
            f": {fps / stride:g} steps per second instead of {fps:g}." if fps else "."
        )
        keep_mask = columns.compute_step_indices(count_actions(parents.joined.index.headers)) % stride == 0
        return filter_steps(parents, keep_mask, note, sum_masks, stride)


def _prepare_idle_detection(source: ScannedSource, context: OperationContext, key: str) -> ParentEpisodes:
    """Return the parent episodes of `source`. Set `idle_detector` and `delta_dimensions` in `context` if unset."""
    parents = ParentEpisodes(scan_readable_source(source, context.execution), key)
    if context.idle_detector is not None:
        return parents
    dimensions, delta_names = ActionDimensions(source.schema), context.delta_dimensions
    is_delta = (
        None
        if delta_names is None or not (delta_names or dimensions.fields)
        else dimensions.to_mask(delta_names, "delta_dims")
    )
    idle_detector = context.idle_detector = IdleDetector.from_sample(
        source.schema, parents.joined.index.headers, parents.joined.read, is_delta
    )
    context.delta_dimensions = dimensions.to_names(idle_detector.is_delta) if idle_detector else []
    if idle_detector is None or delta_names is not None:
        return parents
    action_kind = (
        f"deltas in the dimensions {dimensions.format_mask(idle_detector.is_delta)}"
        if idle_detector.is_delta.any()
        else "absolute"
    )
    note = Diagnostic(f"Actions are treated as {action_kind}. To override, pass {{remedy}}.", {"delta_dims": "DIMS"})
    return ParentEpisodes(source.with_info(note), key)


def _find_idle_steps(
    source: ScannedSource, idle_detector: IdleDetector, execution: Execution
) -> tuple[Array, Array, str]:
    """Return whether each action of `source` is idle, whether each action has a nonzero delta, and a note.

    An episode without any motion is treated as having no idle steps, so that the episode is kept. The note lists such
    episodes.
    """
    step_counts = count_actions(source.index.headers)

    def compute_flags(indices: Array) -> list[Array]:
        flags = []
        for batch in source.read(indices, select_action_fields(source.schema)):
            actions = extract_action_vectors(batch, source.index.headers[batch.indices], source.schema)
            flags.append(
                np.stack(
                    [
                        idle_detector.compute_idle_mask(actions, step_counts[batch.indices]),
                        actions[:, idle_detector.is_delta].any(1),
                    ]
                )
            )
        return flags

    partition_results = map_partitions(source, np.arange(len(source)), compute_flags, execution)
    is_idle, has_delta = np.concatenate(
        [flags for partition_flags in partition_results for flags in partition_flags], axis=1
    )
    is_stationary = (count_idle_ends(is_idle, step_counts)[0] == step_counts) & (step_counts > 0)
    stationary_numbers = format_name_list(map(str, source.info.episodes.numbers[is_stationary]))
    stationary_note = (
        f" Episodes without motion are kept unchanged, unless you exclude them: {stationary_numbers}."
        if stationary_numbers
        else ""
    )
    return is_idle & ~np.repeat(is_stationary, step_counts), has_delta, stationary_note


def _select_summed_dimensions(
    source: ScannedSource, idle_detector: IdleDetector | None, combine: str | None, key: str
) -> dict[str, Array]:
    """Return the mask of the dimensions to sum in each action field of `source`, keyed by path.

    Raise `UsageError`, prefixed with `key`, if `idle_detector` has delta dimensions and `combine` is None, or if it has
    none and `combine` is "sum".
    """
    dimensions = ActionDimensions(source.schema)
    if idle_detector is None or not idle_detector.is_delta.any():
        if combine == "sum":
            raise UsageError(
                f"{key}: combine is sum, but no action dimension is a delta. Specify the delta dimensions, as in "
                f"{format_flags(delta_dims='0-5')}."
            )
        return {}
    if combine is None:
        raise UsageError(
            f"{key}: the action has deltas in the dimensions {dimensions.format_mask(idle_detector.is_delta)}, so "
            "dropping a "
            "step would lose its motion. Pass one of:\n"
            f"  {format_flags(combine='sum'):<18} to add the deltas of dropped steps to the kept step\n"
            f"  {format_flags(combine='keep'):<18} to leave each kept action unchanged, for velocities and torques\n"
            f"  {format_flags(delta_dims='none'):<18} if the actions are absolute positions"
        )
    return dimensions.split_mask_by_field(idle_detector.is_delta) if combine == "sum" else {}
