"""The result types of `rb.check`, and their text and JSON output."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.schema import Array
from rlds_builders.errors import escape_unprintable, format_count
from rlds_builders.option_syntax import format_flags

Severity = Literal["error", "warning"]

DEMOS_RULE = "demos"

_MAX_PRINTED_FILE_ERRORS = 20
_MAX_PRINTED_EPISODE_NUMBERS = 10


@dataclass(frozen=True)
class Finding:
    """One kind of problem, and the episodes that have it.

    Attributes:
        severity: "error" or "warning".
        rule: "files", "flags", "values", "boundaries", "episodes" or "demos".
        message: the description. Any value in it refers to the first episode in `numbers`.
        numbers: the episode numbers, as `--exclude` takes them. For the rule "demos" the worst episode is first;
            otherwise they are in dataset order.
        steps: the first affected step of each episode in `numbers`, or empty if the problem is not at a step.
    """

    severity: Severity
    rule: str
    message: str
    numbers: tuple[int, ...] = ()
    steps: tuple[int, ...] = ()

    @classmethod
    def from_episodes(cls, severity: Severity, rule: str, message: str, episode_numbers: Array) -> list[Self]:
        """Return a list with one finding for `episode_numbers`, or an empty list if that array is empty."""
        return [cls(severity, rule, message, tuple(episode_numbers.tolist()))] if len(episode_numbers) else []

    @classmethod
    def from_step_rows(
        cls, severity: Severity, rule: str, message: str, batch: EpisodeBatch, rows: Array
    ) -> list[Self]:
        """Return a list with one finding for the step `rows` of `batch`, or an empty list if there are none.

        `batch.indices` must contain episode numbers.
        """
        if not len(rows):
            return []
        episode_indices, first_indices = np.unique(batch.last_rows.searchsorted(rows), return_index=True)
        step_indices = rows[first_indices] - batch.starts[episode_indices]
        return [
            cls(severity, rule, message, tuple(batch.indices[episode_indices].tolist()), tuple(step_indices.tolist()))
        ]

    @classmethod
    def from_demo_mask(
        cls, format_message: Callable[[int], str], mask: Array, scores: Array, steps: Array | None = None
    ) -> list[Self]:
        """Return a list with one warning for the episodes in `mask`, by descending `scores`, or an empty list.

        The arrays have one row per episode. `format_message` returns the message for the index of the worst episode.
        """
        if not mask.any():
            return []
        indices = np.flatnonzero(mask)[np.argsort(-scores[mask], kind="stable")]
        first_steps = () if steps is None else tuple(steps[indices].tolist())
        return [cls("warning", DEMOS_RULE, format_message(indices[0]), tuple(indices.tolist()), first_steps)]

    def with_episode_numbers(self, episode_numbers: Array) -> Self:
        """Return a copy in which each episode index is replaced by its entry in `episode_numbers`."""
        return replace(self, numbers=tuple(episode_numbers[list(self.numbers)].tolist()))

    @property
    def episodes(self) -> int:
        """The number of affected episodes: 0 for a problem in a file or in the entire dataset."""
        return len(self.numbers)

    @property
    def episode(self) -> int | None:
        return self.numbers[0] if self.numbers else None

    @property
    def step(self) -> int | None:
        return self.steps[0] if self.steps else None

    def to_json(self) -> dict[str, Any]:
        summary = {"episodes": self.episodes, "episode": self.episode, "step": self.step}
        return vars(self) | summary | {"numbers": list(self.numbers), "steps": list(self.steps)}

    def __str__(self) -> str:
        text = " ".join(map(escape_unprintable, self.message.splitlines()))
        if not self.numbers:
            return f"{self.severity}: {text}"
        location = f"episode {self.episode}" + ("" if self.step is None else f", step {self.step}")
        if self.episodes > 1 and self.rule == DEMOS_RULE:
            number_labels = [
                *map(str, self.numbers[:_MAX_PRINTED_EPISODE_NUMBERS]),
                *["..."] * (self.episodes > _MAX_PRINTED_EPISODE_NUMBERS),
            ]
            location = f"{self.episodes:,} episodes ({', '.join(number_labels)}), worst in {location}"
        elif self.episodes > 1:
            location = f"{self.episodes:,} episodes, first in {location}"
        return f"{self.severity}: {location}: {text}"


def merge_findings(findings: Iterable[Finding]) -> list[Finding]:
    """Merge the `findings` that have the same message, and sort errors first. `findings` must be in episode order."""
    findings_by_message: dict[str, list[Finding]] = {}
    for finding in findings:
        findings_by_message.setdefault(finding.message, []).append(finding)

    def merge_group(group: list[Finding]) -> Finding:
        episode_numbers = tuple(episode_number for finding in group for episode_number in finding.numbers)
        return replace(
            group[0], numbers=episode_numbers, steps=tuple(step for finding in group for step in finding.steps)
        )

    return sorted(
        map(merge_group, findings_by_message.values()), key=lambda finding: (finding.severity, finding.rule != "files")
    )


@dataclass(frozen=True)
class Check:
    """The result of `check`. It is true if the dataset has no errors, even if it has warnings.

    Attributes:
        episodes: the number of readable episodes.
        errors: the findings with the severity "error".
        warnings: the findings with the severity "warning".
    """

    episodes: int
    steps: int
    findings: list[Finding]
    notes: list[str]

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def warnings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "warning"]

    @property
    def exclude(self) -> list[int]:
        """The sorted numbers of the bad demos and of the episodes with errors.

        Findings that affect more than half of the episodes are ignored, because excluding episodes does not fix them.
        """
        episode_findings = (
            finding for finding in self.findings if finding.severity == "error" or finding.rule == DEMOS_RULE
        )
        return sorted(
            {
                episode_number
                for finding in episode_findings
                if 2 * finding.episodes <= self.episodes
                for episode_number in finding.numbers
            }
        )

    def __bool__(self) -> bool:
        return not self.errors

    def to_json(self) -> dict[str, Any]:
        findings = [finding.to_json() for finding in self.findings]
        return {"ok": bool(self), **vars(self), "findings": findings, "exclude": self.exclude}

    def __str__(self) -> str:
        file_errors = [str(finding) for finding in self.findings if finding.rule == "files"]
        lines = [*map(escape_unprintable, self.notes), *file_errors[:_MAX_PRINTED_FILE_ERRORS]]
        if len(file_errors) > _MAX_PRINTED_FILE_ERRORS:
            omitted_count = len(file_errors) - _MAX_PRINTED_FILE_ERRORS
            lines.append(f"... and {omitted_count:,} more file errors. The JSON output lists all of them.")
        lines += [str(finding) for finding in self.findings if finding.rule != "files"]
        if 0 < len(excluded_numbers := self.exclude) < self.episodes:
            exclude_option = format_flags(exclude=",".join(map(str, excluded_numbers)))
            lines.append(
                f"To exclude {format_count(len(excluded_numbers), 'episode')}, pass to convert: {exclude_option}"
            )
        count_labels = [
            format_count(len(findings), noun) for noun, findings in (("error", self.errors), ("warning", self.warnings))
        ]
        outcome = ", ".join(count_labels) if self.findings else "no errors or warnings"
        return "\n".join(
            [*lines, f"Checked {format_count(self.episodes, 'episode')} ({self.steps:,} steps): {outcome}."]
        )
