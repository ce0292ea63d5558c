"""The JSON file in which `view` stores the verdicts, tags and notes of episodes."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from rlds_builders.configuration.yaml_files import StrictModel, validate_tree
from rlds_builders.errors import UsageError
from rlds_builders.storage.paths import write_atomically
from rlds_builders.storage.strict_json import DuplicateKeyError, parse_json

_MAX_TAG_LENGTH = 64


def _validate_tag(name: str) -> str:
    """Return `name` if it is valid as a component of a field path, and otherwise raise `ValueError`."""
    if not (re.fullmatch(r"[^/ ]([^/]*[^/ ])?", name) and name.isprintable() and name.strip(".")):
        raise ValueError(f"expected a tag name with no slash and no leading or trailing space, found {name!r:.80}")
    if len(name) > _MAX_TAG_LENGTH:
        raise ValueError(f"expected a tag of at most {_MAX_TAG_LENGTH} characters, found {len(name)} characters")
    return name


TagName = Annotated[str, pydantic.AfterValidator(_validate_tag)]
NonNegativeIndex = Annotated[int, pydantic.Field(ge=0)]


class EpisodeMarks(StrictModel):
    """The marks of one episode."""

    # The `episode_id` and step count at marking time, because the episode number can later refer to another episode.
    id: str | None = None
    steps: int | None = None

    verdict: Literal["keep", "reject"] | None = None
    tags: list[TagName] = pydantic.Field(default_factory=list)
    note: str = ""
    step_tags: dict[TagName, list[NonNegativeIndex]] = pydantic.Field(default_factory=dict)

    @property
    def annotations(self) -> dict[str, Any]:
        """The attributes with a non-default value, except `id` and `steps`."""
        return self.model_dump(exclude_defaults=True, exclude={"id", "steps"})


class MarksFile(StrictModel):
    episodes: dict[NonNegativeIndex, EpisodeMarks]  # Keyed by episode number.


def read_marks(path: Path) -> dict[int, EpisodeMarks]:
    """Return the marks in the file at `path` by episode number. Raise `UsageError` if it is missing or invalid."""
    if not path.is_file():
        raise UsageError(f"{path}: no such marks file. Create one with `rlds-builders view`.")
    try:
        tree = parse_json(path.read_bytes(), path)
    except DuplicateKeyError as error:
        raise UsageError(str(error)) from None
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{path}: the marks file is not valid JSON: {error}. Correct the file, or delete it and mark the "
            "episodes again."
        ) from None
    marks = validate_tree(tree, MarksFile, str(path)).episodes
    if len(marks) < len(tree["episodes"]):
        _reject_equal_episode_keys(tree["episodes"], path)
    return marks


def _reject_equal_episode_keys(keys: Iterable[str], path: Path) -> None:
    """Raise `UsageError` if `keys`, from the file at `path`, spell one episode number twice, such as "1" and "01"."""
    parse_number, first_keys = pydantic.TypeAdapter(int).validate_python, dict[int, str]()
    for key in keys:
        if (first_key := first_keys.setdefault(episode_number := parse_number(key), key)) != key:
            raise UsageError(
                f"{path}: episode {episode_number} appears twice, as {first_key!r} and {key!r}; expected it once. "
                "Merge the two entries, or delete one."
            )


def write_marks(path: Path, marks: Mapping[int, EpisodeMarks]) -> None:
    """Atomically write `marks` to `path`, one episode per line, which suits searching and version control."""
    lines = (
        f'  "{episode_number}": {marks[episode_number].model_dump_json(exclude_defaults=True)}'
        for episode_number in sorted(marks)
        if marks[episode_number].annotations
    )
    with write_atomically(path) as file:
        file.write(('{"episodes": {\n' + ",\n".join(lines) + "\n}}\n").encode())
