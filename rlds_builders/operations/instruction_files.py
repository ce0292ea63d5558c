"""Reading a CSV file of instructions, such as an edited copy of the table that `inspect --csv` writes."""

import re
from dataclasses import dataclass
from pathlib import Path

from rlds_builders.errors import DataError, UsageError, truncate_text
from rlds_builders.formats import key_aliases

_NUMBER_COLUMNS = ("episode", "episode_number", "episode_index")
_TEXT_COLUMNS = ("instruction", *key_aliases.INSTRUCTION_KEYS, "instructions", "task")


@dataclass(frozen=True)
class InstructionRow:
    """The cells of one CSV row, with their spreadsheet escapes. A blank or missing cell is an empty string."""

    episode_number: int
    instruction: str
    episode_id: str


def read_instruction_rows(path: Path) -> list[InstructionRow]:
    """Return the nonblank rows of the CSV file at `path`. Raise `DataError` for a bad header or episode number."""
    from rlds_builders.storage.csv_parsing import read_csv

    if not path.is_file():
        raise UsageError(
            f"instructions: no such file: {path}. Specify a CSV file with the columns episode and instruction."
        )
    table = read_csv(path, lambda name: True, has_header=True).table
    column_names = {key_aliases.normalize_name(name): name for name in table.column_names}

    def read_column(candidate_names: tuple[str, ...]) -> list[str]:
        if not (matching_names := [column_names[name] for name in candidate_names if name in column_names]):
            return [""] * len(table)
        return [
            (cell or "").replace("\N{NO-BREAK SPACE}", " ").strip() for cell in table[matching_names[0]].to_pylist()
        ]

    if not (column_names.keys() & _NUMBER_COLUMNS and column_names.keys() & _TEXT_COLUMNS):
        raise DataError(
            f"{path}: expected a header row with the columns episode and instruction, found "
            f"{truncate_text(repr(table.column_names))}. Add the header, or edit the table that `rlds-builders "
            "inspect --csv` writes."
        )
    rows = []
    for number_cell, text, episode_id in zip(
        *map(read_column, (_NUMBER_COLUMNS, _TEXT_COLUMNS, ("episode_id",))), strict=True
    ):
        if match := re.fullmatch(r"(\d{1,18})([.,]0{1,2})?", number_cell):
            rows.append(InstructionRow(int(match[1]), text, episode_id))
        elif number_cell or text:
            raise DataError(
                f"{path}: expected an episode number in the row with the instruction {truncate_text(text)!r}, "
                f"found {number_cell!r}. Enter a non-negative integer in the episode column, or delete the row."
            )
    return rows
