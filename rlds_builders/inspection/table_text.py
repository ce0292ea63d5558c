"""Formats an Arrow table as aligned text for a terminal, or as CSV for a spreadsheet."""

import csv
import io
import json
from typing import Any

from rich.cells import cell_len

from rlds_builders.errors import escape_unprintable, truncate_text
from rlds_builders.inspection.value_formatting import to_json_value
from rlds_builders.storage.spreadsheet_text import escape_cell
from rlds_builders.storage.text_encoding import encode_text_lossy

_MAX_CELL_LENGTH = 60


def format_table(table: Any) -> str:
    """Return `table` as aligned columns. Long cells are truncated, and entirely null columns are omitted."""
    aligned_columns = []
    for name, values in table.to_pydict().items():
        if values and all(value is None for value in values):
            continue
        cells = [
            escape_unprintable(name),
            *(truncate_text(escape_unprintable(_format_cell(value)), _MAX_CELL_LENGTH) for value in values),
        ]
        column_width, is_number = max(map(cell_len, cells)), any(type(value) in (int, float) for value in values)
        paddings = (" " * (column_width - cell_len(cell)) for cell in cells)
        aligned_columns.append(
            [padding + cell if is_number else cell + padding for padding, cell in zip(paddings, cells, strict=True)]
        )
    return "\n".join("  ".join(row).rstrip() for row in zip(*aligned_columns, strict=True))


def _format_cell(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_format_cell, value))}]"
    if isinstance(value, float):
        return f"{value:.6g}"
    return "" if value is None else str(to_json_value(value))[: _MAX_CELL_LENGTH + 1]


def to_csv(table: Any) -> bytes:
    """Return `table` as CSV with a byte-order mark, which Excel needs to detect UTF-8."""
    csv_buffer = io.StringIO()
    rows = [table.column_names, *zip(*table.to_pydict().values(), strict=True)]
    csv.writer(csv_buffer).writerows(map(_to_csv_cell, row) for row in rows)
    return encode_text_lossy(csv_buffer.getvalue(), "utf-8-sig")


def _to_csv_cell(value: Any) -> Any:
    if not isinstance(value, str | bytes | list):
        return value
    text = json.dumps(to_json_value(value), ensure_ascii=False) if isinstance(value, list) else to_json_value(value)
    return escape_cell(text)
