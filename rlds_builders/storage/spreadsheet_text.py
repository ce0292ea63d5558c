"""Escaping text in a CSV cell, so that a spreadsheet neither runs it as a formula nor converts it to a value."""

import re

from rlds_builders.errors import truncate_text

_MAX_CELL_CHARACTERS = 32_000  # Excel continues a longer cell in the next row.
_FORMULA = r"""[\s"]*[=+\-@]"""
_MONTH = (
    r"(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t(ember)?)?|oct(ober)?"
    r"|(nov|dec)(ember)?)"
)
# A boolean, an error value, or a number, amount, date or time.
_VALUE = rf"\s*(true|false|#[a-z/0]+[!?]?|[.,$€£¥(\s]*({_MONTH}[\s./-]*)?\d([\d\s.,:/%$€£¥)et+-]|{_MONTH}|[ap]m)*)\s*\Z"
# Some spreadsheets remove a leading apostrophe, so text that starts with an apostrophe also needs the prefix.
_NEEDS_PREFIX = re.compile(rf"'|{_FORMULA}|{_VALUE}", re.IGNORECASE)
# Integers of at most 11 digits without leading zeros, which a spreadsheet does not reformat.
_PLAIN_INTEGER = re.compile(r"0|[1-9]\d{0,10}")


def escape_cell(text: str) -> str:
    """Insert an apostrophe wherever a spreadsheet would interpret `text`, and truncate it to the size of a cell."""
    # In locales with a decimal comma, a spreadsheet starts a new cell at each semicolon.
    escaped_text = re.sub(rf";(?='*{_FORMULA})", ";'", text)
    prefix = "'" if _NEEDS_PREFIX.match(text) and not _PLAIN_INTEGER.fullmatch(text) else ""
    return truncate_text(prefix + escaped_text, _MAX_CELL_CHARACTERS)


def unescape_cell(cell: str) -> str:
    """Return `cell` without the apostrophes that `escape_cell` inserts. Other apostrophes are kept."""
    text = re.sub(rf";'(?='*{_FORMULA})", ";", cell)
    return text[1:] if text.startswith("'") and _NEEDS_PREFIX.match(text, 1) else text


def is_unedited_cell(cell: str, text: str) -> bool:
    """Return whether `cell` is `escape_cell(text)`, apart from what a spreadsheet changes on loading and saving.

    A spreadsheet may remove the leading apostrophe, and may change white space and line endings.
    """
    escaped_text = escape_cell(text)
    return cell.split() in (escaped_text.split(), escaped_text.removeprefix("'").split(), text.split())
