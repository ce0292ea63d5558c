"""The values that Envlogger's own reader must be able to read from an export."""

from collections.abc import Mapping

from rlds_builders.converters.envlogger.alignment import FIRST_STEP
from rlds_builders.episodes.headers import OUTCOME_GROUPS, count_actions
from rlds_builders.episodes.schema import Array, is_in_group
from rlds_builders.formats.patch import NativeFields, count_all_steps


def get_native_fields(locations: Mapping[str, Mapping[str, str]]) -> NativeFields:
    """Return the `NativeFields` of a log, which stores every field in `locations` exactly."""
    count_function_by_path = {
        path: count_actions if is_in_group(location, *OUTCOME_GROUPS) else count_all_steps
        for path, location in locations["steps"].items()
    }
    return NativeFields(
        count_function_by_path, {path: count_all_steps for path in locations["episode"] if path != f"{FIRST_STEP}/type"}
    )


def has_matching_endings(actual_headers: Array, expected_headers: Array) -> bool:
    """Return whether exactly the episodes with an ending in `expected_headers` end in a LAST step in `actual_headers`.

    Termination and truncation are not distinguished, because the discounts encode that difference.
    """
    has_last_step, has_ending = (
        headers["terminated"] | headers["truncated"] for headers in (actual_headers, expected_headers)
    )
    return bool((has_last_step == has_ending)[count_actions(expected_headers) > 0].all())
