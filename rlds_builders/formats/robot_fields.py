"""Detection of the fields that contain the instruction, the robot state and timestamps."""

from collections.abc import Mapping, Sequence
from typing import Any

from rlds_builders.episodes.name_tokens import has_word, split_words
from rlds_builders.episodes.schema import Field, Schema, select_by_prefix
from rlds_builders.formats.key_aliases import (
    CLOCK_WORDS,
    INSTRUCTION_KEYS,
    ROBOT_STATE_KEY_SETS,
    TIME_UNITS,
    normalize_name,
)


def select_instruction_fields(schema: Schema, names: Sequence[str] = (*INSTRUCTION_KEYS, "task")) -> Schema:
    """Return the string fields of `schema` that have one of `names`, in order of precedence."""

    def find_fields(fields: dict[str, Field], prefixes: tuple[str, ...]) -> dict[str, Field]:
        text_fields = {path: field for path, field in fields.items() if field.is_string and field.shape in ((), (1,))}
        candidates = (prefix + name for name in names for prefix in prefixes)
        return {
            path: text_fields[path]
            for candidate in candidates
            for path in text_fields
            if normalize_name(path) == candidate
        }

    return Schema(
        find_fields(schema.steps, ("", "observation/")), find_fields(schema.episode, ("episode_metadata/", ""))
    )


def find_robot_state_paths(vectors: Mapping[str, Any], group: str = "observation/") -> list[str]:
    """Return the paths in `vectors`, under `group`, that form a known state vector, or [] if there is none."""
    for key_set in ROBOT_STATE_KEY_SETS:
        if all(matches := [select_by_prefix(vectors, group + name) for name in key_set]):
            return [path for match in matches for path in match]
    return []


def is_timestamp_field(path: str) -> bool:
    """Return whether `path` names a timestamp: `timestamp/camera` and `sim_time_ms` do, `time_to_contact` does not."""
    words_per_component = ([word for word in split_words(name) if word not in TIME_UNITS] for name in path.split("/"))
    return has_word(path, ["timestamp"]) or any(words and words[-1] in CLOCK_WORDS for words in words_per_component)
