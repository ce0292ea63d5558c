"""The operation that scales and shifts rewards."""

from functools import partial
from typing import Annotated

import numpy as np
import pydantic

from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.schema import Array, select_by_prefix
from rlds_builders.errors import UsageError
from rlds_builders.formats.metadata_merge import REFERENCE_SCORE_KEYS
from rlds_builders.formats.source import ScannedSource
from rlds_builders.operations.base import Operation, OperationContext
from rlds_builders.operations.options import Option
from rlds_builders.operations.value_transform import ValueChangeRule, apply_rules


def _require_nonzero(scale_factor: float) -> float:
    if not scale_factor:
        raise ValueError(f"expected a nonzero factor, found {scale_factor:g}")
    return scale_factor


class ScaleRewardsOperation(Operation):
    order = 60

    reward_scale: Annotated[
        pydantic.FiniteFloat,
        pydantic.AfterValidator(_require_nonzero),
        Option("Multiply each reward by this factor.", "FACTOR"),
    ] = 1.0
    reward_shift: Annotated[
        pydantic.FiniteFloat, Option("Add this offset to each reward, after scaling.", "AMOUNT")
    ] = 0.0

    def apply(self, source: ScannedSource, context: OperationContext) -> ScannedSource:
        scale, shift = self.reward_scale, self.reward_shift
        rules = {}
        for path, field in select_by_prefix(source.schema.steps, "reward").items():
            if field.is_dense:
                dtype = field.dtype if field.is_float else "float32"
                bounds = field.bounds and np.broadcast_arrays(
                    *(np.multiply(bound, scale) + shift for bound in field.bounds)
                )
                scaled_field = field.replace(
                    dtype=dtype, bounds=bounds and tuple(np.sort(bounds, axis=0).astype(dtype))
                )
                rules[path] = ValueChangeRule(source, path, scaled_field, partial(_scale_rows, scale, shift))
        if not rules:
            actual_rewards = ", ".join(
                f"{path} as {field}" for path, field in select_by_prefix(source.schema.steps, "reward").items()
            )
            raise UsageError(
                "reward_scale, reward_shift: expected a numeric reward field, found "
                f"{actual_rewards or 'no reward field'}. Define `reward` under `steps` in a config, or remove these "
                "options."
            )
        metadata = dict(source.info.metadata)
        for key in metadata.keys() & REFERENCE_SCORE_KEYS:
            score = metadata.pop(key)
            # The effect of `shift` on a score depends on the episode length, which is unknown.
            if not shift and score is not None:
                metadata[key] = float(score) * scale
        return apply_rules(source, rules, f"reward: times {scale:g}, plus {shift:g}.").with_info(metadata=metadata)


def _scale_rows(scale: float, shift: float, rows: Array, batch: EpisodeBatch) -> Array:
    return rows * scale + shift
