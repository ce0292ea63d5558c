"""The notes and warnings that reading or transforming a dataset produces for the user."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from rlds_builders.option_syntax import format_options


@dataclass(frozen=True)
class Diagnostic:
    """A note about one inference or change.

    Attributes:
        message: the text, with a `{remedy}` placeholder if `remedy` is not empty.
        remedy: the options, by keyword, that select the alternative.
        is_warning: whether it is also issued as a Python warning.
    """

    message: str
    remedy: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    is_warning: bool = False

    def __str__(self) -> str:
        return self.message.replace("{remedy}", format_options(self.remedy)) if self.remedy else self.message


@dataclass(frozen=True)
class Diagnostics:
    """The diagnostics of a source.

    Attributes:
        entries: the inferences and changes, oldest first.
        skipped: the error of each file or episode that `skip_bad` skipped.
        inferred_options: the options that explicitly request what was inferred.
    """

    entries: tuple[Diagnostic, ...] = ()
    skipped: tuple[str, ...] = ()
    inferred_options: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def create(
        cls,
        notes: Iterable[Diagnostic | str] = (),
        skip_reasons: Iterable[str] = (),
        inferred_options: Mapping[str, Any] | None = None,
    ) -> Self:
        return cls((), tuple(skip_reasons), dict(inferred_options or {})).add_notes(*notes)

    @property
    def notes(self) -> list[str]:
        return [str(entry) for entry in self.entries]

    @property
    def warnings(self) -> list[str]:
        return [str(entry) for entry in self.entries if entry.is_warning]

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def add_notes(self, *notes: Diagnostic | str) -> Self:
        """Return a copy that ends with `notes`."""
        return self.replace(
            entries=(*self.entries, *(Diagnostic(note) if isinstance(note, str) else note for note in notes))
        )

    def merge_notes(self, notes: Iterable[Diagnostic]) -> Self:
        """Return a copy with each of `notes` appended that is not already in `entries`."""
        existing_notes = set(self.entries)
        return self.add_notes(*(note for note in dict.fromkeys(notes) if note not in existing_notes))
