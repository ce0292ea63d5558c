"""Episode headers: the length and ending of each episode, which is all that planning needs."""

from collections.abc import Iterable

import numpy as np

from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.flags import as_flags
from rlds_builders.episodes.schema import TEXT, Array, Field, Schema, select_by_prefix
from rlds_builders.errors import DataError, UsageError, truncate_text
from rlds_builders.option_syntax import format_flag_name

# The values of a header's `final` field. With `RECORDED` and `FILLER`, the episode's last step is a padding step.
RECORDED, FILLER, ABSENT = range(3)
FINAL_OBSERVATION_NAMES = columns.to_object_array(["recorded", "filler", "absent"])

HEADER_DTYPE = np.dtype(
    [
        ("length", "<i8"),  # In steps, including the padding step.
        ("index", "<i8"),  # The episode's index before any shuffle or filter.
        ("final", "u1"),
        ("terminated", "?"),
        ("truncated", "?"),
        ("invalid", "?"),
    ]
)

OUTCOME_GROUPS = ("action", "reward", "discount")  # The field groups whose values are zero in a padding step.
CORE_GROUPS = ("observation", *OUTCOME_GROUPS)
FLAG_FIELDS = {"is_first": Field("bool"), "is_last": Field("bool"), "is_terminal": Field("bool")}
DISCOUNT_FIELD = Field("float32")
EPISODE_FIELDS = {
    "episode_index": Field("int64"),
    "episode_id": Field(TEXT),
    "invalid": Field("bool"),
    "ending/final_observation": Field(TEXT),
    "ending/terminated": Field("bool"),
    "ending/truncated": Field("bool"),
}


def count_actions(headers: Array) -> Array:
    """Return the step count of each episode in `headers`, excluding its padding step."""
    return headers["length"] - (headers["final"] != ABSENT)


def compute_action_mask(headers: Array) -> Array:
    """Return a mask over all steps of the episodes in `headers` that is False for padding steps."""
    has_action = np.ones(headers["length"].sum(), bool)
    has_action[(np.cumsum(headers["length"]) - 1)[headers["final"] != ABSENT]] = False
    return has_action


def create_standard_batch(headers: Array) -> EpisodeBatch:
    """Return the columns that `headers` determine: step flags, default discount, and `EPISODE_FIELDS` except the id."""
    batch = EpisodeBatch(headers["length"].copy(), {}, {})
    has_padding = headers["final"] != ABSENT
    row_count, last_rows = batch.lengths.sum(), batch.last_rows
    rows_by_flag = {
        "is_first": batch.starts,
        "is_last": last_rows,
        "is_terminal": last_rows[has_padding & headers["terminated"]],
    }
    for path, flag_rows in rows_by_flag.items():
        batch.steps[path] = np.zeros(row_count, bool)
        batch.steps[path][flag_rows] = True
    discount = batch.steps["discount"] = np.ones(row_count, np.float32)
    discount[last_rows[has_padding]] = 0
    discount[(last_rows - has_padding)[headers["terminated"] & (count_actions(headers) > 0)]] = 0
    batch.episode = {
        "episode_index": headers["index"].copy(),
        "invalid": headers["invalid"].copy(),
        "ending/final_observation": FINAL_OBSERVATION_NAMES[headers["final"]],
        "ending/terminated": headers["terminated"].copy(),
        "ending/truncated": headers["truncated"].copy(),
    }
    return batch


def concatenate_headers(header_arrays: Iterable[Array]) -> Array:
    return np.concatenate([np.zeros(0, HEADER_DTYPE), *header_arrays])


def apply_headers(
    batch: EpisodeBatch, headers: Array, schema: Schema, flags: Iterable[str] = ("is_first", "is_last")
) -> None:
    """Overwrite the step `flags` and ending fields of `batch` from `headers`, after episode boundaries changed."""
    standard_batch = create_standard_batch(headers)
    batch.steps |= {
        path: standard_batch.steps[path]
        for path in flags
        if schema.steps.get(path) == FLAG_FIELDS[path] and path in batch.steps
    }
    if has_ending_fields(schema):
        batch.episode |= {path: column for path, column in standard_batch.episode.items() if path in batch.episode}


def clear_padding_step(batch: EpisodeBatch, header: Array, schema: Schema, flag_paths: tuple[str, ...] = ()) -> None:
    """Zero the padding values in the last step of the single-episode `batch`.

    `flag_paths` are additional fields that belong to the action.
    """
    padding_groups = {RECORDED: (*OUTCOME_GROUPS, *flag_paths), FILLER: CORE_GROUPS, ABSENT: ()}[header["final"][0]]
    for path, field in select_by_prefix(schema.steps, *padding_groups).items():
        batch.steps[path] = np.concatenate([batch.steps[path][:-1], columns.create_zeros(field, 1)])


def has_ending_fields(schema: Schema) -> bool:
    """Return whether `schema` has the `ending/` fields. Third-party RLDS lacks them, so its endings are inferred."""
    return all(schema.episode.get(path) == field for path, field in select_by_prefix(EPISODE_FIELDS, "ending").items())


def has_episode_ids(schema: Schema) -> bool:
    return schema.episode.get("episode_id") == EPISODE_FIELDS["episode_id"]


def select_header_fields(schema: Schema) -> Schema:
    """Return the fields of `schema` that `extract_headers` reads."""
    if has_ending_fields(schema):
        return schema.select_fields(episode=EPISODE_FIELDS)
    candidate_schema = schema.select_fields(["observation", "action", "reward", *FLAG_FIELDS], ["invalid"])
    return Schema(
        {path: field for path, field in candidate_schema.steps.items() if field.is_dense}, candidate_schema.episode
    )


def extract_headers(batch: EpisodeBatch, schema: Schema) -> Array:
    """Return the headers of the episodes in `batch`.

    If `schema` has no ending fields, the endings are per-episode estimates that `infer_padding` must resolve.
    """
    headers = np.zeros(len(batch), HEADER_DTYPE)
    headers["length"] = batch.lengths
    if schema.episode.get("invalid") == Field("bool"):
        headers["invalid"] = batch.episode["invalid"]
    if not has_ending_fields(schema):
        headers["index"] = batch.indices
        _estimate_endings(batch, headers)
        return headers
    name_matches = batch.episode["ending/final_observation"][:, None] == FINAL_OBSERVATION_NAMES
    if not name_matches.any(axis=1).all():
        invalid_name = batch.episode["ending/final_observation"][~name_matches.any(axis=1)][0]
        raise DataError(
            f"field ending/final_observation: expected one of {', '.join(FINAL_OBSERVATION_NAMES)}, found "
            f"{truncate_text(repr(invalid_name))}. Correct that value in the dataset."
        )
    headers["final"] = name_matches.argmax(axis=1)
    headers["index"] = batch.episode.get("episode_index", batch.indices)
    headers["terminated"] = batch.episode["ending/terminated"]
    headers["truncated"] = batch.episode["ending/truncated"]
    return headers


def _estimate_endings(batch: EpisodeBatch, headers: Array) -> None:
    has_steps = batch.lengths > 0
    last_rows = batch.last_rows[has_steps]
    for path in FLAG_FIELDS.keys() & batch.steps.keys():
        if batch.steps[path].dtype.kind == "f":
            for index, flags in zip(batch.indices, np.split(batch.steps[path], batch.starts[1:]), strict=True):
                as_flags(f"episode {index}: {path}", flags)

    def is_last_step_zero(*groups: str) -> Array:
        is_zero = np.zeros(len(batch), bool)
        numeric_columns = [
            column for column in select_by_prefix(batch.steps, *groups).values() if column.dtype != object
        ]
        if numeric_columns:
            is_zero[has_steps] = ~np.any(
                [column[last_rows].any(axis=tuple(range(1, column.ndim))) for column in numeric_columns], axis=0
            )
        return is_zero

    def is_last_step_flagged(path: str) -> Array:
        return has_steps & ~is_last_step_zero(path) & (path in batch.steps)

    headers["terminated"] = is_last_step_flagged("is_terminal")
    headers["truncated"] = is_last_step_flagged("is_last") & ~headers["terminated"]
    padding_kind = np.where(headers["terminated"] & is_last_step_zero("observation"), FILLER, RECORDED)
    # 0 is a valid discrete action, so it indicates padding only if there is also a reward field.
    can_detect_padding = select_by_prefix(batch.steps, "reward") or any(
        column.dtype.kind == "f" for column in select_by_prefix(batch.steps, "action").values()
    )
    headers["final"] = np.where(is_last_step_zero("action", "reward") & bool(can_detect_padding), padding_kind, ABSENT)


def infer_padding(estimated_headers: Array, last_step: str | None) -> tuple[Array, str]:
    """Return `estimated_headers` with one padding convention applied, and a note that describes the convention.

    `last_step` is "real", "padding", or None to infer the convention from `estimated_headers`.
    """
    headers, final_observation_states = estimated_headers.copy(), estimated_headers["final"]
    has_steps = headers["length"] > 0
    is_terminated = headers["terminated"]
    if last_step == "padding":
        headers["final"][has_steps & (final_observation_states == ABSENT)] = RECORDED
        return headers, "Last steps are padding, as requested."
    if last_step == "real":
        headers["final"] = ABSENT
        return headers, "Last steps are real, as requested."
    if last_step is not None:
        raise UsageError(f"{format_flag_name('last_step')} must be 'real' or 'padding', not {last_step!r}.")
    if (final_observation_states[has_steps] != ABSENT).all():
        description = "are padding: every last action and reward is zero"
    elif is_terminated.any() and (final_observation_states[is_terminated] == FILLER).all():
        headers["final"][~is_terminated] = ABSENT  # TFDS stores D4RL this way if it has no next observations.
        description = "are padding after a terminal, where they are all zero, and real otherwise"
    else:
        headers["final"] = ABSENT
        description = "are real: some last action or reward is not zero"
    return headers, f"Last steps {description}. To override, set {format_flag_name('last_step')} to real or padding."
