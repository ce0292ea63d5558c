"""Reads and edits the marks file for `view`, and derives the default paths of the marks and the export."""

import os
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field

from rlds_builders.building.dataset_lock import lock_dataset_for_replacement
from rlds_builders.configuration.marks import assign_marks, read_identities
from rlds_builders.configuration.marks_file import EpisodeMarks, NonNegativeIndex, TagName, read_marks, write_marks
from rlds_builders.configuration.yaml_files import StrictModel
from rlds_builders.errors import UsageError
from rlds_builders.formats.dataset_names import as_tfds_name
from rlds_builders.formats.source import ScannedSource
from rlds_builders.inspection.report.page import strip_version_directory
from rlds_builders.storage.paths import as_path, is_inside_directory, is_local

_LOCK_TIMEOUT_SECONDS = 30


class MarksEdit(StrictModel):
    """A change to one episode's marks. It is a delta, so that it preserves concurrent edits from other tabs."""

    verdict: Literal["keep", "reject"] | None = None  # An explicit null clears the verdict.
    note: str | None = None
    previous_note: str | None = None  # The note that the user edited to produce `note`.
    add_tags: list[TagName] = Field(default_factory=list)
    remove_tags: list[str] = Field(default_factory=list)
    step: NonNegativeIndex | None = None  # If set, the tags apply to this step instead of the episode.

    def apply_to_marks(self, marks: EpisodeMarks) -> EpisodeMarks:
        changes: dict[str, Any] = {"note": self._merge_note(marks.note)}
        if "verdict" in self.model_fields_set:
            changes["verdict"] = self.verdict
        if self.step is None:
            changes["tags"] = [tag for tag in dict.fromkeys(marks.tags + self.add_tags) if tag not in self.remove_tags]
        else:
            steps_by_tag = {tag: set(step_indices) for tag, step_indices in marks.step_tags.items()}
            for tag in self.add_tags:
                steps_by_tag.setdefault(tag, set()).add(self.step)
            for tag in self.remove_tags:
                steps_by_tag.get(tag, set()).discard(self.step)
            changes["step_tags"] = {
                tag: sorted(step_indices) for tag, step_indices in steps_by_tag.items() if step_indices
            }
        return marks.model_copy(update=changes)

    def _merge_note(self, stored_note: str) -> str:
        """Return the note to store.

        If another tab changed `stored_note` since `previous_note`, keep it above `note`.
        """
        if self.note is None:
            return stored_note
        if self.previous_note in (None, stored_note) or stored_note in self.note:
            return self.note
        return f"{stored_note}\n{self.note}" if self.note else stored_note


class MarksStore:
    """The marks of `source`. All state is in the file at `path`, so several servers can share it."""

    def __init__(self, source: ScannedSource, path: Path) -> None:
        self._source, self.path = source, path
        assign_marks(self.load_marks(), source, path)

    def load_marks(self) -> dict[int, EpisodeMarks]:
        path = as_path(self.path)  # For a URL, `as_path` discards the cached directory listing.
        return read_marks(path) if path.exists() else {}

    def apply_edit(self, index: int, marks_edit: MarksEdit) -> EpisodeMarks:
        """Save `marks_edit` for the episode at `index`, and return all of that episode's marks."""
        episode_number = int(self._source.info.episodes.numbers[index])
        (identity,) = read_identities(self._source, np.array([index]))
        try:
            with lock_dataset_for_replacement(self.path, _LOCK_TIMEOUT_SECONDS):
                marks = self.load_marks()
                edited_marks = marks_edit.apply_to_marks(marks.get(episode_number, EpisodeMarks()))
                assign_marks({episode_number: edited_marks}, self._source, self.path)
                write_marks(self.path, marks | {episode_number: edited_marks.model_copy(update=identity)})
        except OSError as error:
            raise UsageError(f"Cannot write {self.path}: {error.strerror}. Pass another path to --marks.") from None
        return edited_marks


def get_default_marks_path(source: ScannedSource) -> Path:
    """Return `NAME.marks` next to the dataset, or in the working directory for a remote dataset.

    The suffix is not `.json`, which a source that reads the parent directory would treat as dataset metadata.
    """
    dataset_path = strip_version_directory(_normalize_path(source.path))
    return (dataset_path.parent if is_local(dataset_path) else Path.cwd()) / f"{dataset_path.name}.marks"


def get_default_export_path(source: ScannedSource) -> Path:
    """Return `NAME_cleaned` next to the default marks file, with NAME converted to a valid TFDS name."""
    return get_default_marks_path(source).with_name(
        f"{as_tfds_name(strip_version_directory(_normalize_path(source.path)).stem)}_cleaned"
    )


def _normalize_path(path: Path) -> Path:
    """Resolve `..` in a local `path`, so that its last component is its name."""
    return Path(os.path.abspath(path)) if is_local(path) else path


def require_outside_dataset(path: Path, source: ScannedSource, flag: str) -> Path:
    """Return `path` as an absolute path. Raise `UsageError`, naming `flag`, if it is inside `source`."""
    if is_inside_directory(path, source.path):
        raise UsageError(
            f"{path} is inside the dataset {source.path}, which `view` never changes. Pass a path outside it to {flag}."
        )
    return path.absolute()
