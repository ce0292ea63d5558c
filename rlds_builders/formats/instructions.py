"""Selection of the language instruction of a step or an episode, for all commands and formats."""

from collections.abc import Iterable

import numpy as np

from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.schema import Array, Schema
from rlds_builders.formats.key_aliases import INSTRUCTION_KEYS
from rlds_builders.formats.robot_fields import select_instruction_fields
from rlds_builders.storage.text_encoding import decode_text_lossy, encode_text_lossy

STEP_INSTRUCTION_PATH = "language_instruction"  # The step field that is created for the instruction if none exists.
_NAME_GROUPS = (INSTRUCTION_KEYS, ("task",))  # `task` comes last, because it is often only an identifier.


def list_instruction_paths(schema: Schema) -> list[tuple[str, bool]]:
    """Return (path, is_step_field) for each field that may contain the instruction, in order of precedence."""
    paths = []
    for names in _NAME_GROUPS:
        fields = select_instruction_fields(schema, names)
        paths += [(path, True) for path in fields.steps] + [(path, False) for path in fields.episode]
    return paths


def choose_instruction(candidates: Iterable[object]) -> str:
    """Return the first of `candidates` that is a string and is not blank, or "" if there is none."""
    texts = (decode_text(candidate) for candidate in candidates if isinstance(candidate, str | bytes))
    return next((text for text in texts if text.strip()), "")


def choose_step_instructions(batch: EpisodeBatch, schema: Schema) -> Array:
    """Return each step's instruction, or "". `batch` must have the instruction fields of `schema`."""
    candidates = [
        batch.steps[path].ravel() if is_step_field else np.repeat(batch.episode[path].ravel(), batch.lengths)
        for path, is_step_field in list_instruction_paths(schema)
    ]
    # For speed, `choose_instruction` is called once per run of consecutive steps with equal `candidates`.
    is_run_start = np.arange(batch.lengths.sum()) == 0
    for column in candidates:
        is_run_start[1:] |= column[1:] != column[:-1]
    run_starts = np.flatnonzero(is_run_start)
    instructions = columns.to_object_array(
        choose_instruction(column[row_index] for column in candidates) for row_index in run_starts.tolist()
    )
    return np.repeat(instructions, np.diff(run_starts, append=len(is_run_start)))


def choose_episode_instructions(batch: EpisodeBatch, schema: Schema) -> Array:
    """Return the instruction of each episode of `batch`, or None for an episode without one.

    It is the instruction of the episode's first step that has one. The `task` field of `schema` is the fallback.
    """
    instructions = columns.to_object_array([None] * len(batch))
    episode_indices = np.repeat(np.arange(len(batch)), batch.lengths)
    for names in _NAME_GROUPS:
        fields = select_instruction_fields(schema, names)
        step_instructions, is_missing = choose_step_instructions(batch, fields), ~instructions.astype(bool)
        row_indices = np.flatnonzero((step_instructions != "") & is_missing[episode_indices])
        indices, first_offsets = np.unique(episode_indices[row_indices], return_index=True)
        instructions[indices] = step_instructions[row_indices[first_offsets]]
        for index in np.flatnonzero((batch.lengths == 0) & is_missing).tolist():
            instructions[index] = (
                choose_instruction(batch.episode[path].ravel()[index] for path in fields.episode) or None
            )
    return instructions


def decode_text(value: str | bytes) -> str:
    """Return `value` as valid Unicode, without the NUL bytes that pad a fixed-width string."""
    text_bytes = value if isinstance(value, bytes) else encode_text_lossy(value)
    return decode_text_lossy(text_bytes.rstrip(b"\0"))
