"""The operations on the gripper dimensions of an action."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated

import numpy as np
import pydantic

from rlds_builders.building.execution import Execution
from rlds_builders.building.source_scan import map_partitions
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.idle_detection import extract_action_vectors
from rlds_builders.episodes.schema import Array, Schema
from rlds_builders.errors import UsageError
from rlds_builders.formats.source import ScannedSource
from rlds_builders.operations.base import Operation, OperationContext
from rlds_builders.operations.dimension_masks import ActionDimensions
from rlds_builders.operations.option_types import DimensionList
from rlds_builders.operations.options import Dimensions, Option
from rlds_builders.operations.value_transform import ValueChangeRule, apply_rules, get_float_field

_STANDARD_RANGES = ((0.0, 1.0), (-1.0, 1.0))


class InvertGripperOperation(Operation):
    order = 40

    invert_gripper: Annotated[
        DimensionList, Option("Swap open and closed in these action dimensions, such as -1.", "DIMS", Dimensions)
    ] = pydantic.Field(default_factory=list)

    def apply(self, source: ScannedSource, context: OperationContext) -> ScannedSource:
        return _transform_gripper(source, self.invert_gripper, "invert_gripper", context.execution)


class BinarizeGripperOperation(Operation):
    order = 50

    binarize_gripper: Annotated[
        DimensionList, Option("Round these action dimensions to fully open or fully closed.", "DIMS", Dimensions)
    ] = pydantic.Field(default_factory=list)

    def apply(self, source: ScannedSource, context: OperationContext) -> ScannedSource:
        return _transform_gripper(source, self.binarize_gripper, "binarize_gripper", context.execution)


def _transform_gripper(
    source: ScannedSource, dimension_names: Sequence[int | str], key: str, execution: Execution
) -> ScannedSource:
    """Invert or binarize the action dimensions `dimension_names` of `source`, as the config `key` specifies.

    `key` is `invert_gripper` or `binarize_gripper`.
    """
    dimensions, rules = ActionDimensions(source.schema), {}
    mask = dimensions.to_mask(dimension_names, key)
    limits = _measure_gripper_limits(source, mask, key, execution)
    limits_text = ", ".join(
        dict.fromkeys(f"{lower_limit:g} and {upper_limit:g}" for lower_limit, upper_limit in limits)
    )
    for path, field_mask in dimensions.split_mask_by_field(mask).items():
        field_limits, limits = np.split(limits, [field_mask.sum()])
        transform_rows = partial(
            _invert_rows if key == "invert_gripper" else _binarize_rows, field_mask, *field_limits.T
        )
        rules[path] = ValueChangeRule(source, path, get_float_field(source, path, key), transform_rows)
    description = "mirrored between" if key == "invert_gripper" else "set to the nearer of"
    return apply_rules(source, rules, f"Action dimensions {dimensions.format_mask(mask)}: {description} {limits_text}.")


def _measure_gripper_limits(source: ScannedSource, mask: Array, key: str, execution: Execution) -> Array:
    """Return a (min, max) row for each action dimension of `source` in `mask`.

    Limits that are within 10% of one of `_STANDARD_RANGES` are replaced by that range.
    """

    def measure_extremes(indices: Array) -> list[Array]:
        extremes = []
        for batch in source.read(indices, Schema(ActionDimensions(source.schema).fields)):
            values = np.ma.masked_invalid(
                extract_action_vectors(batch, source.index.headers[batch.indices], source.schema)[:, mask]
            )
            extremes += [values.filled(np.inf).min(0, initial=np.inf), -(-values).filled(np.inf).min(0, initial=np.inf)]
        return extremes

    partition_results = map_partitions(source, np.arange(len(source)), measure_extremes, execution)
    extremes = np.array([row for partition_extremes in partition_results for row in partition_extremes])
    gripper_limits = np.stack([extremes[::2].min(axis=0), extremes[1::2].max(axis=0)], axis=1)
    if (is_constant := gripper_limits[:, 0] >= gripper_limits[:, 1]).any():
        constant_mask = np.zeros_like(mask)
        constant_mask[mask] = is_constant
        raise UsageError(
            f"{key}: action dimension {ActionDimensions(source.schema).format_mask(constant_mask)} never "
            "changes; expected a gripper that opens and closes. Specify the gripper's dimension, or remove "
            f"{key}."
        )
    for lower_limit, upper_limit in _STANDARD_RANGES:
        gripper_limits[
            (np.abs(gripper_limits - (lower_limit, upper_limit)) <= 0.1 * (upper_limit - lower_limit)).all(axis=1)
        ] = lower_limit, upper_limit
    return gripper_limits


def _invert_rows(field_mask: Array, low: Array, high: Array, rows: Array, batch: EpisodeBatch) -> Array:
    inverted_rows = rows.copy()
    inverted_rows[:, field_mask] = low + high - rows[:, field_mask]
    return inverted_rows


def _binarize_rows(field_mask: Array, low: Array, high: Array, rows: Array, batch: EpisodeBatch) -> Array:
    binarized_rows, gripper_values = rows.copy(), rows[:, field_mask]
    binarized_rows[:, field_mask] = np.where(
        np.isnan(gripper_values), gripper_values, np.where(gripper_values > (low + high) / 2, high, low)
    )
    return binarized_rows
