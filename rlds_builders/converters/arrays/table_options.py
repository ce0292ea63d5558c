"""The options of `open_arrays` that apply only to tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from rlds_builders.errors import UsageError
from rlds_builders.formats.key_options import to_pattern_list


@dataclass(frozen=True)
class TableOptions:
    """The table options of `open_arrays`. An option that is None is inferred."""

    header: bool | None = None
    decimal: str | None = None
    text: Sequence[str] = ()
    join_files: bool | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, "point", "comma"):
            raise UsageError(f"decimal must be 'point' or 'comma'; got {self.decimal!r}.")

    @classmethod
    def from_keywords(cls, options: Mapping[str, Any]) -> Self:
        return cls(
            options.get("header"),
            options.get("decimal"),
            tuple(to_pattern_list(options.get("text"))),
            options.get("join_files"),
        )
