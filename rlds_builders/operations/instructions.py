"""The operation that sets instructions by episode number, from a dict or a CSV file."""

import dataclasses
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic

from rlds_builders.episodes import columns
from rlds_builders.episodes.batch import EpisodeBatch
from rlds_builders.episodes.index import NOT_CUT
from rlds_builders.episodes.name_tokens import has_word
from rlds_builders.episodes.schema import BYTES, TEXT, Array, Field, Schema
from rlds_builders.errors import DataError, UsageError, format_count, truncate_text
from rlds_builders.formats import key_aliases
from rlds_builders.formats.instructions import (
    STEP_INSTRUCTION_PATH,
    choose_episode_instructions,
    choose_step_instructions,
    decode_text,
)
from rlds_builders.formats.robot_fields import select_instruction_fields
from rlds_builders.formats.source import ScannedSource
from rlds_builders.formats.transform import as_scanned
from rlds_builders.operations.base import Operation, OperationContext
from rlds_builders.operations.instruction_files import read_instruction_rows
from rlds_builders.operations.options import Option
from rlds_builders.storage.paths import PathLike, as_path
from rlds_builders.storage.spreadsheet_text import is_unedited_cell, unescape_cell
from rlds_builders.transforms.derived_metadata import find_derived_metadata
from rlds_builders.transforms.field_rules import FieldInput, FieldRule
from rlds_builders.transforms.projected_source import FieldMapping, ProjectedSource

_CHUNK_ID_PATTERN = re.compile(r"(.+)/\d+", re.DOTALL)
_LANGUAGE_WORDS = ("language", "lang", "instruction", "text", "task", "prompt")


def _parse_path(value: Any) -> Any:
    return str(value) if isinstance(value, os.PathLike | Path) else value


class SetInstructionsOperation(Operation):
    order = 30

    instructions: Annotated[
        str | dict[int, str] | None,
        pydantic.BeforeValidator(_parse_path),
        Option(
            "Set instructions from a CSV file with the columns episode and instruction.",
            "FILE.csv",
            PathLike | Mapping[int, str],
            is_path=True,
        ),
    ] = None

    def apply(self, source: ScannedSource, context: OperationContext) -> ScannedSource:
        assert self.instructions is not None
        return as_scanned(_RelabeledSource(source, self.instructions))


class _RelabeledSource(ProjectedSource):
    """A projection that writes `instructions` into every instruction field. Unlisted episodes are unchanged."""

    def __init__(self, source: ScannedSource, instructions: str | Mapping[int, str]) -> None:
        if isinstance(instructions, str):
            self._texts, unedited_count = _read_edits(as_path(instructions), source)
        else:
            self._texts, unedited_count = dict(instructions), 0
            _require_assigned_numbers(self._texts, source)
        texts = columns.to_object_array(
            self._texts.get(episode_number, "") for episode_number in source.info.episodes.numbers.tolist()
        )
        if not (edited_count := len(np.unique(source.index.numbers[texts != ""]))) and not unedited_count:
            raise UsageError(
                "instructions: expected a nonblank instruction for at least 1 of the "
                f"{len(np.unique(source.index.numbers)):,} selected episodes, found 0. Add an instruction for "
                "a selected episode."
            )
        field_mapping, instruction_schema = (
            FieldMapping.create_identity(source.schema),
            select_instruction_fields(source.schema, key_aliases.INSTRUCTION_KEYS),
        )
        field_mapping.steps |= {
            path: _InstructionOverrideRule(texts, FieldInput(path, field))
            for path, field in instruction_schema.steps.items()
        }
        field_mapping.episode |= {
            path: _InstructionOverrideRule(texts, FieldInput(path, field, False))
            for path, field in instruction_schema.episode.items()
        }
        if edited_count and not instruction_schema.get_fields_by_key():
            field_mapping.steps[STEP_INSTRUCTION_PATH] = _InstructionOverrideRule(texts)
        field_mapping.notes.append(
            f"Set the instruction of {format_count(edited_count, 'episode')}, of "
            f"{len(np.unique(source.index.numbers)):,}."
        )
        if unedited_count:
            field_mapping.notes.append(
                f"Unchanged: {format_count(unedited_count, 'row')} with the episode's current instruction."
            )
        if edited_count:
            _remove_stale_embeddings(field_mapping)
        has_task_table = any(entry.merge for entry in find_derived_metadata(source))
        if edited_count and "task_index" in source.schema.steps and not has_task_table:
            field_mapping.notes.append("task_index is unchanged, because the dataset has no task table.")
        super().__init__(source, field_mapping)

    def compute_cache_key(self) -> Any:
        parent_key = super().compute_cache_key()
        return parent_key and [parent_key, list(self._texts.items())]


def _remove_stale_embeddings(field_mapping: FieldMapping) -> None:
    """Remove language embeddings from `field_mapping`, because they encode the instructions before the edit."""
    for rules in (field_mapping.steps, field_mapping.episode):
        if paths := [
            field_path
            for field_path in rules
            if has_word(field_path, key_aliases.EMBEDDING_WORDS) and has_word(field_path, _LANGUAGE_WORDS)
        ]:
            field_mapping.notes.append(f"Omitted the embeddings of the old instructions: {', '.join(paths)}.")
        for path in paths:
            del rules[path]


class _InstructionOverrideRule(FieldRule):
    """A rule for `texts`, one per episode. Where a text is empty, the value of `stored_inputs` is kept."""

    is_masked = False

    def __init__(self, texts: Array, *stored_inputs: FieldInput) -> None:
        self.inputs, self.field = stored_inputs, stored_inputs[0].field if stored_inputs else Field(TEXT)
        self._texts = texts if self.field.dtype == TEXT else columns.to_object_array(text.encode() for text in texts)

    def compute_column(self, batch: EpisodeBatch, requested_field: Field, per_step: bool, threads: int) -> Array:
        texts = np.repeat(self._texts[batch.indices], batch.lengths if per_step else 1)
        texts = texts.reshape(len(texts), *self.field.resolve_shape(0))
        return np.where(texts.astype(bool), texts, self.inputs[0].get_column(batch, per_step)) if self.inputs else texts


def _require_assigned_numbers(episode_numbers: Iterable[int], source: ScannedSource) -> None:
    """Raise `UsageError` if one of `episode_numbers` was never assigned in `source`.

    The numbers of removed episodes are valid, so that one file of instructions applies to any subset.
    """
    number_count = source.index.number_count
    if unknown_numbers := [
        episode_number for episode_number in episode_numbers if not 0 <= episode_number < number_count
    ]:
        raise UsageError(
            f"instructions: there is no episode {min(unknown_numbers)}; expected a number from 0 to "
            f"{number_count - 1}. List the episodes with `rlds-builders inspect --episodes` or `Dataset.table()`."
        )


def _read_edits(path: Path, source: ScannedSource) -> tuple[dict[int, str], int]:
    """Return the instructions that the file at `path` changes, by episode number, and the count of unedited rows."""
    rows = read_instruction_rows(path)
    _require_assigned_numbers((row.episode_number for row in rows), source)
    rows = [row for row in rows if row.instruction]
    labels_by_number = _read_episode_labels(source, [row.episode_number for row in rows])
    edited_texts: dict[int, str] = {}
    unedited_count = 0
    for row in rows:
        episode_number, text = row.episode_number, unescape_cell(row.instruction)
        current_texts = labels_by_number[episode_number].select_texts(row.episode_id)
        if current_texts is None:
            raise UsageError(
                f"{path}: episode {episode_number}: expected episode_id "
                f"{labels_by_number[episode_number].ids[0]!r}, found {unescape_cell(row.episode_id)!r}. Apply "
                "the file to the dataset that it was written from, or delete its episode_id column to use the "
                "episode numbers alone."
            )
        if any(is_unedited_cell(row.instruction, current_text) for current_text in current_texts):
            unedited_count += 1
        elif re.search(r"[\r\n]\d+[,;\t]", text):
            raise DataError(
                f"{path}: episode {episode_number}: the instruction {truncate_text(text)!r} contains "
                "subsequent rows; expected a closing quote. Add the quote at the end of the instruction."
            )
        elif edited_texts.setdefault(episode_number, text) != text:
            raise DataError(
                f"{path}: expected one instruction for episode {episode_number}, found two: "
                f"{truncate_text(edited_texts[episode_number])!r} and {truncate_text(text)!r}. Delete one of the rows."
            )
    return edited_texts, unedited_count


@dataclasses.dataclass
class _EpisodeLabels:
    """The current IDs and instructions of one episode number. `split_episodes` appends `/0`, `/1`, ... to chunk IDs.

    Attributes:
        ids: the ID of the episode, and those of its chunks.
        texts: the instruction that `inspect` shows for the episode, or for each of its chunks.
        step_texts: the distinct instructions of its steps.
    """

    ids: list[str] = dataclasses.field(default_factory=list)
    texts: list[str] = dataclasses.field(default_factory=list)
    step_texts: set[str] = dataclasses.field(default_factory=set)

    def select_texts(self, id_cell: str) -> Iterable[str] | None:
        """Return the instructions that an unedited row with `id_cell` can have, or None if the ID does not match."""
        if not id_cell or not self.ids or any(_is_same_id(id_cell, episode_id) for episode_id in self.ids):
            return self.texts
        match = _CHUNK_ID_PATTERN.fullmatch(unescape_cell(id_cell))
        return self.step_texts | {*self.texts} if match and match[1] == self.ids[0] else None


def _read_episode_labels(source: ScannedSource, episode_numbers: list[int]) -> defaultdict[int, _EpisodeLabels]:
    instruction_schema, labels_by_number = (
        select_instruction_fields(source.schema),
        defaultdict[int, _EpisodeLabels](_EpisodeLabels),
    )
    id_field = source.schema.episode.get("episode_id")
    id_fields = {"episode_id": id_field} if id_field and id_field.dtype != BYTES and not id_field.shape else {}
    indices = np.flatnonzero(np.isin(source.index.numbers, episode_numbers))
    for batch in source.read(indices, Schema(instruction_schema.steps, instruction_schema.episode | id_fields)):
        step_texts = np.split(choose_step_instructions(batch, instruction_schema), batch.starts[1:])
        ids = batch.episode["episode_id"].tolist() if id_fields else None
        for offset, (index, text) in enumerate(
            zip(batch.indices, choose_episode_instructions(batch, instruction_schema), strict=True)
        ):
            episode_labels = labels_by_number[int(source.index.numbers[index])]
            episode_labels.texts.append(text or "")
            episode_labels.step_texts.update(step_texts[offset])
            if ids:
                episode_id = decode_text(str(ids[offset]))
                match = _CHUNK_ID_PATTERN.fullmatch(episode_id) if source.index.cut_offsets[index] != NOT_CUT else None
                episode_labels.ids += [match[1], episode_id] if match else [episode_id]
    return labels_by_number


def _is_same_id(cell: str, episode_id: str) -> bool:
    """Return whether `cell` is `episode_id`. Spreadsheets reformat numeric IDs, and round long ones to 3 digits."""
    if is_unedited_cell(cell, episode_id):
        return True
    try:
        return math.isclose(
            float(cell.replace(",", ".")), float(episode_id), rel_tol=1e-2 if "E+" in cell.upper() else 1e-14
        )
    except ValueError:
        return False
