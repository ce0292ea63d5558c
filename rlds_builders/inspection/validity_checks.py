"""Checks of the RLDS step flags, and of values that would break training."""

from collections.abc import Iterator

import numpy as np

from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.headers import CORE_GROUPS
from rlds_builders.episodes.schema import Array, Field, Schema, is_in_group
from rlds_builders.inspection.findings import Finding, Severity
from rlds_builders.loading.data_selection import compute_valid_row_mask

_TRAINING_FIELDS = (*CORE_GROUPS, "next_observation")
_FLAG_CONSEQUENCE = (
    "This package uses the stored episode boundaries, but code that relies on the flags will find different ones."
)


def check_flag_fields(schema: Schema) -> Iterator[Finding]:
    for flag in ("is_first", "is_last"):
        if not _is_flag(schema.steps.get(flag)):
            actual_field = schema.steps.get(flag, "none")
            yield Finding(
                "error", "flags", f"expected the step field {flag} with one boolean per step, found {actual_field}."
            )


def check_flag_values(batch: EpisodeBatch, schema: Schema, headers: Array) -> Iterator[Finding]:
    """Yield errors for empty episodes in `batch`, and for `is_first`, `is_last` and `is_terminal` on wrong steps."""
    has_steps = batch.lengths > 0
    yield from Finding.from_episodes("error", "episodes", "the episode has no steps.", batch.indices[~has_steps])
    first_rows, last_rows = batch.starts[has_steps], batch.last_rows[has_steps]
    # RLDS allows an interrupted episode to end without `is_last` if it is marked invalid.
    valid_last_rows = batch.last_rows[has_steps & ~headers["invalid"]]
    flag_rules = {"is_first": ("first", first_rows, first_rows), "is_last": ("last", last_rows, valid_last_rows)}
    for flag, (step_name, allowed_rows, required_rows) in (
        flag_rules | {"is_terminal": ("last", last_rows, last_rows[:0])}
    ).items():
        if _is_flag(schema.steps.get(flag)):
            is_set = batch.steps[flag].ravel() != 0
            unset_message = f"{flag} is not set on the {step_name} step. {_FLAG_CONSEQUENCE}"
            yield from Finding.from_step_rows(
                "error", "flags", unset_message, batch, required_rows[~is_set[required_rows]]
            )
            is_set[allowed_rows] = False
            misplaced_message = f"{flag} is set on a step other than the {step_name}. {_FLAG_CONSEQUENCE}"
            yield from Finding.from_step_rows("error", "flags", misplaced_message, batch, np.flatnonzero(is_set))


def _is_flag(field: Field | None) -> bool:
    return field is not None and field.is_scalar_like


def check_numeric_values(batch: EpisodeBatch, schema: Schema, headers: Array) -> Iterator[Finding]:
    """Yield findings for NaN, infinity and invalid discounts. Non-finite values in training fields are errors."""
    for path, field in schema.steps.items():
        for value_name, rows in _find_non_finite_rows(batch.steps[path], field):
            is_real = compute_valid_row_mask(path, batch.steps, headers)[rows]
            severity: Severity = "error" if is_in_group(path, *_TRAINING_FIELDS) else "warning"
            yield from Finding.from_step_rows(
                severity, "values", f"field {path} contains {value_name}.", batch, rows[is_real]
            )
            padding_message = f"field {path} contains {value_name} in a padding step, which the loaders skip."
            yield from Finding.from_step_rows("warning", "values", padding_message, batch, rows[~is_real])
    for path, field in schema.episode.items():
        for value_name, rows in _find_non_finite_rows(batch.episode[path], field):
            yield from Finding.from_episodes(
                "warning", "values", f"field {path} contains {value_name}.", batch.indices[rows]
            )
    if "discount" in schema.steps and schema.steps["discount"].is_dense:
        rows = _find_true_rows((batch.steps["discount"] < 0) | (batch.steps["discount"] > 1))
        yield from Finding.from_step_rows(
            "warning", "values", "field discount is outside the range 0 to 1.", batch, rows
        )


def _find_non_finite_rows(column: Array, field: Field) -> Iterator[tuple[str, Array]]:
    if field.codec or not field.is_float or (field.is_dense and np.isfinite(column).all()):
        return
    for value_name, predicate in (("NaN", np.isnan), ("infinity", np.isinf)):
        rows = _find_true_rows(
            predicate(column) if field.is_dense else np.array([predicate(row).any() for row in column], bool)
        )
        if len(rows):
            yield value_name, rows


def _find_true_rows(mask: Array) -> Array:
    return np.flatnonzero(mask.any(axis=tuple(range(1, mask.ndim))))
