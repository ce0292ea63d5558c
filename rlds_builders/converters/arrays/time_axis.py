"""Inference of which arrays have a time axis, from all episodes, since lengths in one episode can coincide."""

from collections import Counter
from collections.abc import Sequence

from rlds_builders.converters.arrays.demo_scan import ArrayType, DemoScan
from rlds_builders.converters.arrays.role_mapping import ArrayMapping, RoleAssignment, create_ambiguity_error
from rlds_builders.errors import DataError, add_error_context
from rlds_builders.formats import key_aliases
from rlds_builders.formats.key_options import is_ignored
from rlds_builders.option_syntax import format_options
from rlds_builders.storage.metadata_limit import require_within_metadata_limit

# This array has shape (cameras, steps), so axis 0 would be inferred as the time axis if the camera count equals the
# step count.
ALOHA_LENGTHS_KEY = "compress_len"
_MAX_COINCIDENTAL_ROW_COUNT = 8


def count_actions(scan: DemoScan, roles: RoleAssignment) -> int:
    """Return the row count of the actions in `scan`, or without actions, the most common row count."""
    array_types = {key: array_type for key, array_type in scan.array_types.items() if array_type.row_count is not None}
    action_types = {key: array_type for key, array_type in array_types.items() if roles(key) == "action"}
    row_count_frequencies = Counter(array_type.row_count or 0 for array_type in (action_types or array_types).values())
    return max(row_count_frequencies, key=lambda row_count: (row_count_frequencies[row_count], row_count), default=0)


def find_step_keys(scans: Sequence[DemoScan], roles: RoleAssignment, mapping: ArrayMapping) -> dict[str, int]:
    """Return each key in `scans` that has a time axis, with its row count minus the action count.

    The difference is 0, or 1 if the key has a final row, or -1 if it lacks the last row.
    """
    occurrences_by_key: dict[str, list[tuple[ArrayType, int]]] = {}
    for scan in scans:
        step_count = count_actions(scan, roles)
        for key, array_type in scan.array_types.items():
            occurrences_by_key.setdefault(key, []).append((array_type, step_count))
    has_actions = "action" in map(roles, occurrences_by_key)
    candidate_occurrences = {
        key: occurrences
        for key, occurrences in occurrences_by_key.items()
        if not is_ignored(key, [*mapping.constants, ALOHA_LENGTHS_KEY])
    }
    short_keys = [
        key
        for key, occurrences in candidate_occurrences.items()
        if all(step_count > 2 and array_type.row_count == step_count - 1 for array_type, step_count in occurrences)
    ]
    if ambiguous_keys := [
        key
        for key in short_keys
        if not is_ignored(key, mapping.per_step) and _can_be_short_step_key(key, candidate_occurrences[key])
    ]:
        raise create_ambiguity_error(
            f"array {ambiguous_keys[0]!r} has one row fewer than the actions in every episode",
            [
                ({"per_step": ambiguous_keys[0]}, "it has one value for each step except the last"),
                ({"constants": ambiguous_keys[0]}, "it is episode metadata"),
            ],
        )
    inferred_counts = {
        key: _infer_extra_row_count(key, occurrences, roles(key), has_actions)
        for key, occurrences in candidate_occurrences.items()
    }
    inferred_counts |= {key: -1 for key in short_keys if is_ignored(key, mapping.per_step)}
    extra_row_counts = {key: extra_count for key, extra_count in inferred_counts.items() if extra_count is not None}
    observation_keys = [
        key
        for key in inferred_counts
        if roles(key) == "observation" and occurrences_by_key[key][0][0].row_count is not None
    ]
    if not extra_row_counts.keys() & observation_keys:
        # Treat the observations as step keys, so that `require_row_counts` reports their row counts.
        extra_row_counts |= dict.fromkeys(observation_keys, 0)
    if observation_keys and not any(extra_row_counts.get(key, 0) > 0 for key in observation_keys):
        # Without a final observation, there is no final step for an extra row.
        return {key: extra_count for key, extra_count in extra_row_counts.items() if extra_count <= 0}
    return extra_row_counts


def _can_be_short_step_key(key: str, occurrences: Sequence[tuple[ArrayType, int]]) -> bool:
    """Return whether `key`, which has one row fewer than the actions in all `occurrences`, could be a step field.

    If no episode has over `_MAX_COINCIDENTAL_ROW_COUNT` steps, the match may be coincidental, so `key` must be in
    `STATE_KEYS`.
    """
    return (
        key.rpartition("/")[2] in key_aliases.STATE_KEYS
        or max(step_count for _, step_count in occurrences) > _MAX_COINCIDENTAL_ROW_COUNT
    )


def _infer_extra_row_count(
    key: str, occurrences: Sequence[tuple[ArrayType, int]], role: str | None, has_actions: bool
) -> int | None:
    """Return by how many rows (0 or 1) `key` exceeds the action count, or None if it has no time axis."""
    length_pairs = [
        (array_type.row_count, step_count) for array_type, step_count in occurrences if array_type.row_count is not None
    ]
    if len(length_pairs) < len(occurrences):
        return None
    first_type = occurrences[0][0]
    can_have_final_row = has_actions and role in (None, "observation")
    match_counts = {
        extra_count: sum(row_count == step_count + extra_count for row_count, step_count in length_pairs)
        for extra_count in range(1 + can_have_final_row)
    }
    extra_count = max(match_counts, key=lambda extra_count: match_counts[extra_count])
    has_constant_length = len({row_count for row_count, _ in length_pairs}) == 1
    requires_time_axis = role and ("/" not in key or first_type.image_field or len(first_type.row_field.shape) >= 3)
    is_majority_match = 2 * match_counts[extra_count] >= len(length_pairs) and not has_constant_length
    return (
        extra_count
        if requires_time_axis or is_majority_match or match_counts[extra_count] == len(length_pairs)
        else None
    )


def require_row_counts(scan: DemoScan, extra_row_counts: dict[str, int], roles: RoleAssignment) -> None:
    """Raise `DataError` if a row count in `scan` contradicts `extra_row_counts`, or metadata arrays exceed the size
    limit.
    """
    step_count = count_actions(scan, roles)
    if not step_count:
        raise DataError(f"{scan.location}: no array has any rows; expected at least one step.")
    for key, array_type in scan.array_types.items():
        if key in extra_row_counts and array_type.row_count != step_count + extra_row_counts[key]:
            raise DataError(
                f"{scan.location}: array {key!r} has {array_type.row_count} rows; "
                f"expected {step_count + extra_row_counts[key]} for {step_count} actions. "
                f"If it is not a step field, pass {format_options({'constants': key})}."
            )
    metadata_types = {key: array_type for key, array_type in scan.array_types.items() if key not in extra_row_counts}
    with add_error_context(scan.location):
        require_within_metadata_limit(
            {
                key: (array_type.row_count or 1) * array_type.row_field.row_bytes
                for key, array_type in metadata_types.items()
            }
        )
