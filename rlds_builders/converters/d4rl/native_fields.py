"""The values that D4RL's own loader must be able to read from an export."""

from collections.abc import Mapping

import numpy as np

from rlds_builders.converters.d4rl.boundaries import FLAG_KEYS, D4rlBoundaries, derive_flags
from rlds_builders.converters.d4rl.layout import D4rlLayout
from rlds_builders.episodes.headers import count_actions
from rlds_builders.episodes.schema import Array
from rlds_builders.formats.patch import NativeFields, count_observed_steps


def get_native_fields(layout: D4rlLayout) -> NativeFields:
    """Return the `NativeFields` of `layout`: each field's rows at steps with an action, and any stored final
    observation.

    Fields of fixed-width strings are excluded, because they may be truncated.
    """
    implied_next_keys = layout.implied_next_keys
    count_function_by_path = {}
    for key, spec in layout.arrays.items():
        may_truncate = spec.dtype == "bytes" or (spec.is_fixed_size and spec.field.is_string)
        if spec.path and key not in FLAG_KEYS and not may_truncate:
            has_final_observation = key in implied_next_keys or (layout.rule == "ogbench" and key != "actions")
            count_function_by_path[spec.path] = count_observed_steps if has_final_observation else count_actions
    return NativeFields(count_function_by_path, {})


def has_matching_flags(layout: D4rlLayout, flags: Mapping[str, Array], headers: Array) -> bool:
    """Return whether the arrays in `flags` that have no field in `layout` encode the endings in `headers`.

    An episode with no ending may be marked as a timeout.
    """
    last_rows, terminated = np.cumsum(layout.count_rows(headers)) - 1, headers["terminated"]
    candidate_flags = [
        derive_flags(D4rlBoundaries(last_rows, terminated, truncated), layout.rule)
        for truncated in (headers["truncated"], headers["truncated"] | ~terminated)
    ]
    keys = [key for key in flags if key in layout.arrays and layout.arrays[key].path is None]
    return any(
        all(np.array_equal(flags[key] != 0, expected_flags[key]) for key in keys) for expected_flags in candidate_flags
    )
