"""CSV and JSON lines readers that reject a numeric column with a non-numeric cell, instead of reading it as text."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rlds_builders.converters.arrays.role_mapping import (
    ArrayMapping,
    Interpretation,
    RoleAssignment,
    create_ambiguity_error,
    find_root_group,
)
from rlds_builders.converters.arrays.table_options import TableOptions
from rlds_builders.errors import AmbiguousMappingError, DataError, add_error_context, truncate_text
from rlds_builders.formats import key_aliases
from rlds_builders.formats.key_options import is_ignored
from rlds_builders.option_syntax import format_options
from rlds_builders.storage import json_lines, number_parser
from rlds_builders.storage.csv_parsing import read_csv

# Matches cells such as "0.5 m", "$5", "[0.5, oops]" and "tensor([0.5])".
_NUMBER_LIKE_PATTERN = r"^\W*((array|tensor|np\.\w+)\W+)?\d"


def read_csv_table(path: Path, mapping: ArrayMapping) -> Any:
    """Read the CSV file at `path` as an Arrow table, and validate the columns that `mapping` expects to be numeric."""
    options = mapping.table

    def is_text(name: str) -> bool:
        """Return whether the column `name` stays text.

        Episode ids stay text, since 1.1 and 1.10 are equal as numbers.
        """
        text_names = (*key_aliases.BOUNDARY_KEYS["episode_id"], *key_aliases.INSTRUCTION_KEYS)
        is_explicit = mapping.boundary == ("episode_id", name) or is_ignored(name.replace(".", "/"), options.text)
        return is_explicit or key_aliases.normalize_name(name) in text_names

    csv_file = read_csv(path, is_text, options.header, number_parser.DECIMAL_SIGNS.get(options.decimal or ""))
    column_names = csv_file.table.column_names
    if not (csv_file.has_header or mapping.roles or options.header is False):
        raise AmbiguousMappingError(
            f"{path}: the first row contains values; expected a header row. Without a header, the columns are "
            f"{column_names[0]} to {column_names[-1]}. Specify their roles, for example:\n"
            f"  {format_options({'observation': column_names[0], 'action': column_names[-1]})}\n"
            f"For a vector, pass a list, as in {format_options({'observation': ['column_0', 'column_1']})}. "
            "The options reward, next_observation, terminated, truncated and episode_id also take column names.\n"
            f"If the first row is a header, pass {format_options({'header': True})}."
        )
    with add_error_context(path):
        for name, role in find_numeric_roles(column_names, mapping).items():
            if csv_file.table[name].type == pa.string():
                _check_text_column(name, csv_file.table[name], role, csv_file.find_line_number, is_quoted=False)
    return csv_file.table


def read_json_table(path: Path, mapping: ArrayMapping) -> Any:
    """Read the JSON lines at `path` as a flat Arrow table, parsing quoted numbers in the columns that have a numeric
    role.
    """
    options = mapping.table

    table = json_lines.read_json_lines(path)
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    column_names = table.column_names
    find_line = partial(json_lines.find_line_number, path)
    roles = {name: None for name in column_names if _is_step_annotation(name, options)} | find_numeric_roles(
        column_names, mapping
    )
    with add_error_context(path):
        columns = [
            _parse_quoted_numbers(name, column.combine_chunks(), roles[name], options, find_line)
            if name in roles
            else column
            for name, column in zip(column_names, table.columns, strict=True)
        ]
    return pa.table(columns, column_names)


def find_numeric_roles(names: list[str], mapping: ArrayMapping) -> dict[str, str]:
    """Return the role of each column in `names` that must be numeric according to `mapping`, by column name."""
    keys = {name: key for name in names if not is_ignored(key := name.replace(".", "/"), mapping.ignore)}
    roles = RoleAssignment.from_keys(list(keys.values()), mapping, find_root_group(keys.values(), mapping))

    def get_role(key: str) -> str | None:
        is_state = key_aliases.is_state_key(key_aliases.get_top_group(key).rstrip("_0123456789"))
        return None if is_ignored(key, mapping.table.text) else roles(key) or ("observation" if is_state else None)

    return {name: role for name, key in keys.items() if (role := get_role(key))}


def _is_step_annotation(name: str, options: TableOptions) -> bool:
    """Return whether the column `name` is a counter, clock, flag or discount. These columns may be non-numeric."""
    names = (*key_aliases.COUNTER_KEYS, *key_aliases.CLOCK_KEYS, *key_aliases.ENDING_KEYS, "discount")
    return key_aliases.normalize_name(name) in names and not is_ignored(name, options.text)


def _parse_quoted_numbers(
    name: str, column: Any, role: str | None, options: TableOptions, find_line: Callable[[int], int]
) -> Any:
    """Return `column` as numbers if all its strings are numerals or all are vectors, at any depth of nested lists."""
    if pa.types.is_list(column.type):
        offsets = pc.subtract(column.offsets, column.offsets[0])

        def find_element_line(index: int) -> int:
            return find_line(int(np.searchsorted(offsets.to_numpy(), index, side="right")) - 1)

        elements = column.flatten()
        parsed_elements = _parse_quoted_numbers(name, elements, role, options, find_element_line)
        return (
            column
            if parsed_elements is elements
            else pa.ListArray.from_arrays(offsets, parsed_elements, mask=column.is_null())
        )
    if column.type != pa.string():
        return column
    cells = number_parser.strip_cells(column)
    decimal_separators, requested_separator = (
        number_parser.find_decimal_signs(cells),
        number_parser.DECIMAL_SIGNS.get(options.decimal or ""),
    )
    if requested_separator and requested_separator in decimal_separators:
        return number_parser.parse_numerals(cells, requested_separator)
    if "." in decimal_separators and (
        len(decimal_separators) == 1 or not pc.any(pc.match_substring(cells, ",")).as_py()
    ):
        return number_parser.parse_numerals(cells, ".")
    if number_parser.is_match_for_all(cells, number_parser.VECTOR_PATTERN):
        return number_parser.parse_vectors(cells)
    if role:
        _check_text_column(name, column, role, find_line, is_quoted=True)
    return column


def _check_text_column(name: str, column: Any, role: str, find_line: Callable[[int], int], is_quoted: bool) -> None:
    """Raise `DataError` if the text `column`, which has `role`, appears to be numeric.

    One non-numeric cell, such as in a row of totals, makes the entire column text. `is_quoted` means that the format
    marks text explicitly, so a few numerals among the cells do not indicate a numeric column.
    """
    cells, key = number_parser.strip_cells(column), name.replace(".", "/")
    if not (cell_count := len(cells) - cells.null_count):
        return
    if decimal_separators := number_parser.find_decimal_signs(cells):
        example_cells = cells.filter(pc.match_substring_regex(cells, "[.,]"))[:1]
        interpretations: list[Interpretation] = [
            ({"decimal": option}, f"the number {number_parser.parse_numerals(example_cells, separator)[0].as_py()}")
            for option, separator in number_parser.DECIMAL_SIGNS.items()
            if separator in decimal_separators
        ]
        raise create_ambiguity_error(
            f"the value {example_cells[0].as_py()!r} in column {name!r} is ambiguous",
            [*interpretations, ({"text": key}, "text")],
        )
    patterns = (*map(number_parser.get_numeral_pattern, ".,"), number_parser.VECTOR_PATTERN)
    is_numeric = max((pc.match_substring_regex(cells, pattern) for pattern in patterns), key=_count_matches)
    is_number_like = pc.match_substring_regex(cells, _NUMBER_LIKE_PATTERN) if role == "action" else is_numeric
    if (
        role == "reward"
        or 2 * _count_matches(is_number_like) >= cell_count
        or (_count_matches(is_numeric) and not is_quoted)
    ):
        index = pc.index(is_numeric, False).as_py()
        raise DataError(
            f"{name}: expected numbers, found {truncate_text(cells[index].as_py())!r} in line {find_line(index)}. "
            "Correct the value, or delete its row. If the column is text, pass "
            f"{format_options({'text': key})}."
        )


def _count_matches(flags: Any) -> int:
    return int(pc.sum(flags, min_count=0).as_py())
