"""CSV parsing that infers the delimiter, the header row and the decimal sign."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from rlds_builders.errors import AmbiguousMappingError, DataError, create_read_error, truncate_text
from rlds_builders.option_syntax import format_options
from rlds_builders.storage import number_parser
from rlds_builders.storage.compressed_text import read_decompressed_bytes

_SAMPLE_CHARACTERS = 1 << 20
_DELIMITERS = ",;\t"
_POINT_NUMERAL, _COMMA_NUMERAL = (re.compile(number_parser.get_numeral_pattern(sign)) for sign in ".,")
# In a comma-separated file, "3,4" may be a pair of integers, and "3,04" or "-0,4" cannot.
_DECIMAL_COMMA_PATTERN = r",0\d|,\d{5}|-0,"


@dataclass(frozen=True)
class CsvFile:
    path: Path
    table: Any
    has_header: bool
    delimiter: str
    body_offset: int  # The offset of the first data row, in characters.

    def find_line_number(self, row_index: int) -> int:
        """Return the 1-based number of the line on which row `row_index` of `table` ends."""
        text = _read_text(self.path)
        reader = csv.reader(io.StringIO(text[self.body_offset :], newline=""), delimiter=self.delimiter)
        next(islice(filter(any, reader), row_index, None), None)
        return len(re.findall(r"\r\n?|\n", text[: self.body_offset])) + reader.line_num


def read_csv(
    path: Path, is_text_column: Callable[[str], bool], has_header: bool | None = None, decimal_sign: str | None = None
) -> CsvFile:
    """Read the table at `path`, omitting any title above the header, empty rows and empty unnamed columns.

    Args:
        path: a UTF-8 file.
        is_text_column: returns whether the column of that name stays text, even if it has only numerals.
        has_header: by default, inferred. Without a header, the columns are `column_0`, `column_1`, ...
        decimal_sign: "." or ",". By default it is inferred, and a column that parses with both stays text.
    """
    text = _read_text(path)
    try:
        fits_in_sample = len(text) <= _SAMPLE_CHARACTERS
        delimiter, rows = _detect_delimiter(text if fits_in_sample else text[: text.rfind("\n", 0, _SAMPLE_CHARACTERS)])
        first_index = _find_header_index(rows)
        first_row, *later_rows = (row for _, row in rows[first_index:])
        if has_header is None:
            has_header = _is_header(path, first_row, later_rows)
        labels = [cell.strip() if has_header else "" for cell in first_row]
        labels[0] = labels[0].removeprefix("# ")  # As `numpy.savetxt` writes a header.
        names = [label or f"column_{index}" for index, label in enumerate(labels)]
        if repeated_names := [name for name, occurrence_count in Counter(names).items() if occurrence_count > 1]:
            raise DataError(
                f"{path}: expected each column's name once, found {repeated_names[0]!r} twice. Rename one of the "
                "columns."
            )
        last_skipped_index = first_index if has_header else first_index - 1
        body_offset = rows[last_skipped_index][0] if last_skipped_index >= 0 else 0
        body = text[body_offset:].encode()
        del text
        if any(cell.startswith(" ") for cell in first_row):  # There is a space after each delimiter.
            body = re.sub(rb'("[^"]*")|(?<=%b) +' % delimiter.encode(), rb"\1", body)
        text_names = set(filter(is_text_column, names))
        comma_cells = [
            cell
            for row in (later_rows if has_header else [first_row, *later_rows])
            for name, cell in zip(names, row, strict=False)
            if "," in cell and name not in text_names
        ]
        effective_sign = decimal_sign or (
            "," if comma_cells and _has_decimal_comma(pa.array(comma_cells), delimiter) else "."
        )
        table = _parse_rows(body, names, delimiter, text_names, effective_sign)
        untyped_names = [
            field.name for field in table.schema if field.type == pa.string() and field.name not in text_names
        ]
        if not decimal_sign and effective_sign == ".":
            columns = (table[name] for name in untyped_names)
            columns = (column for column in columns if "," in number_parser.find_decimal_signs(column))
            # Parse again if the first decimal comma is after the rows that were sampled for `comma_cells`.
            if any(_has_decimal_comma(column, delimiter) for column in columns):
                table = _parse_rows(body, names, delimiter, text_names, effective_sign := ",")
    except (pa.ArrowException, csv.Error, IndexError) as error:
        raise create_read_error(
            path,
            f"expected a header and rows with the same cell count, found invalid CSV ({error}). Correct or "
            "delete the invalid row.",
        ) from None
    columns_by_name = {
        name: column
        if name in text_names
        else _parse_column(column, effective_sign, is_sign_explicit=bool(decimal_sign))
        for name, label, column in zip(names, labels, table.columns, strict=True)
        if label or column.null_count < len(column)
    }
    table = pa.table(columns_by_name)
    if table.num_columns and all(column.null_count for column in table.columns):
        table = table.filter(reduce(pc.or_, map(pc.is_valid, table.columns)))
    return CsvFile(path, table, has_header, delimiter, body_offset)


def _read_text(path: Path) -> str:
    try:
        return read_decompressed_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(
            f"{path}: expected UTF-8 text, found another encoding (invalid byte at offset {error.start:,}). "
            "Save it as CSV UTF-8."
        ) from None


def _parse_rows(body: bytes, names: list[str], delimiter: str, text_names: set[str], decimal_sign: str) -> Any:
    return pa.csv.read_csv(
        pa.BufferReader(body),
        pa.csv.ReadOptions(column_names=names, use_threads=False),  # Arrow's threads do not survive a fork.
        pa.csv.ParseOptions(
            delimiter=delimiter, newlines_in_values=b'"' in body, invalid_row_handler=_handle_invalid_row
        ),
        pa.csv.ConvertOptions(
            column_types=dict.fromkeys(text_names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
            decimal_point=decimal_sign,
        ),
    )


def _has_decimal_comma(cells: Any, delimiter: str) -> bool:
    """Return whether one of `cells` has a comma that must be a decimal sign.

    Spreadsheets use the `delimiter` ";" in decimal-comma locales, so with that delimiter even 1,234 counts.
    """
    cells = cells.filter(pc.match_substring(cells, ","))
    cells = cells.filter(pc.match_substring_regex(cells, _COMMA_NUMERAL.pattern))
    if delimiter != ";":
        cells = cells.filter(pc.invert(pc.match_substring_regex(cells, _POINT_NUMERAL.pattern)))
    if delimiter == ",":
        cells = cells.filter(pc.match_substring_regex(cells, _DECIMAL_COMMA_PATTERN))
    return len(cells) > 0


def _parse_column(column: Any, decimal_sign: str, is_sign_explicit: bool) -> Any:
    """Parse a `column` that Arrow left as text: vectors, digit grouping, or decimal points in a decimal-comma file."""
    if column.type != pa.string():
        return column
    cells = number_parser.strip_cells(column)
    decimal_signs = number_parser.find_decimal_signs(cells)
    if decimal_signs == ["."] or (decimal_sign in decimal_signs and (is_sign_explicit or decimal_sign == ",")):
        is_ambiguous = (
            len(decimal_signs) > 1 and not is_sign_explicit and pc.any(pc.match_substring(cells, ".")).as_py()
        )
        if not is_ambiguous:
            return number_parser.parse_numerals(cells, decimal_signs[0] if len(decimal_signs) == 1 else decimal_sign)
    return (
        number_parser.parse_vectors(cells)
        if number_parser.is_match_for_all(cells, number_parser.VECTOR_PATTERN)
        else column
    )


def _is_header(path: Path, first_row: list[str], later_rows: list[list[str]]) -> bool:
    """Return whether `first_row` is a header: it has no number, or it has text in a column of numbers."""

    def is_numeric(cell: str) -> bool:
        return bool(
            _POINT_NUMERAL.match(cell) or _COMMA_NUMERAL.match(cell) or re.match(number_parser.VECTOR_PATTERN, cell)
        )

    if not (numeric_cells := [cell.strip() for cell in first_row if is_numeric(cell)]):
        return True
    label_cell_pairs = [pair for row in later_rows for pair in zip(first_row, row, strict=False) if is_numeric(pair[1])]
    if any(label.strip() and not is_numeric(label) for label, _ in label_cell_pairs):
        return True
    if len(numeric_cells) < 2 or numeric_cells != [str(index) for index in range(len(numeric_cells))]:
        return False
    # `first_row` is 0, 1, 2, ..., which are pandas' default column names.
    if {label.strip() for label, cell in label_cell_pairs if "." in cell} >= set(numeric_cells):
        return True
    raise AmbiguousMappingError(
        f"{path}: the first row, {truncate_text(', '.join(first_row))}, may be a header or data. Specify one of "
        f"these options:\n  {format_options({'header': True})}   it names the columns\n  "
        f"{format_options({'header': False})}  it is data, and the columns are column_0, column_1, ..."
    )


def _detect_delimiter(text: str) -> tuple[str, list[tuple[int, list[str]]]]:
    """Return the delimiter of `text`, and its first non-blank rows, each with the character offset of its end."""

    def parse_sample(delimiter: str) -> list[tuple[int, list[str]]]:
        stream = io.StringIO(text, newline="")
        reader = csv.reader(iter(stream.readline, ""), delimiter=delimiter)
        return [(stream.tell(), row) for row in islice(reader, 200) if any(map(str.strip, row))]

    def count_header_cells(delimiter: str) -> int:
        """Score `delimiter` on the header only, because decimal commas would also split the data rows evenly."""
        rows = parse_sample(delimiter)
        header = rows[_find_header_index(rows)][1]
        return 0 if any(re.search("[;\t]", cell) for cell in header) else len(header)

    delimiter = max(_DELIMITERS, key=count_header_cells)
    return delimiter, parse_sample(delimiter)


def _find_header_index(rows: list[tuple[int, list[str]]]) -> int:
    """Return the index of the first of `rows` with several non-blank cells. A title row has only one."""
    cell_counts = (sum(bool(cell.strip()) for cell in row) for _, row in rows)
    return next((index for index, cell_count in enumerate(cell_counts) if cell_count > 1), 0)


def _handle_invalid_row(row: Any) -> str:
    return "error" if row.text.strip(_DELIMITERS + ' "') else "skip"
