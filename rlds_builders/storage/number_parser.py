"""Converting Arrow string arrays of numerals to numbers."""

from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

DECIMAL_SIGNS = {"point": ".", "comma": ","}
_GROUP_SEPARATORS = "'\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_MINUS = "\N{MINUS SIGN}"
_VECTOR_ELEMENT = r"([-+]?(\d+\.?\d*|\.\d+|nan|inf|infinity)(e[-+]?\d+)?|null|none)"
_VECTOR_ELEMENTS = rf"\s*{_VECTOR_ELEMENT}([\s,]+{_VECTOR_ELEMENT})*[\s,]*"
# A list, array or tuple as pandas writes it into a cell. A tuple needs a comma, because (5) means -5 in accounting.
VECTOR_PATTERN = rf"(?i)^\s*(\[{_VECTOR_ELEMENTS}\]|\(\s*{_VECTOR_ELEMENT},{_VECTOR_ELEMENTS}\))\s*$"


def get_numeral_pattern(decimal_sign: str) -> str:
    """Return a regular expression, valid in both RE2 and Python, for a numeral with optional digit grouping."""
    integer_pattern = rf"(\d+|[1-9]\d{{0,2}}([{_get_group_separators(decimal_sign)}]\d{{3}})+)"
    mantissa_pattern = rf"({integer_pattern}([{decimal_sign}]\d*)?|[{decimal_sign}]\d+)"
    return rf"(?i)^\s*[-+{_MINUS}]?({mantissa_pattern}(e[-+]?\d+)?|nan|inf|infinity)\s*$"


def _get_group_separators(decimal_sign: str) -> str:
    return _GROUP_SEPARATORS + ("," if decimal_sign == "." else ".")


def is_match_for_all(cells: Any, pattern: str) -> bool:
    """Return whether `cells` has a value and all its values match `pattern`.

    The first 64 cells are tested first, to fail fast.
    """
    return all(
        pc.all(pc.match_substring_regex(cell_slice, pattern), min_count=min_count).as_py()
        for cell_slice, min_count in ((cells[:64], 0), (cells, 1))
    )


def strip_cells(cells: Any) -> Any:
    """Return `cells` without surrounding white space, and with null for a blank cell."""
    stripped_cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.equal(stripped_cells, ""), None, stripped_cells)


def find_decimal_signs(cells: Any) -> list[str]:
    """Return the decimal signs under which all `cells` are numerals: two only if the values differ, as for 1,234."""
    decimal_signs = [sign for sign in DECIMAL_SIGNS.values() if is_match_for_all(cells, get_numeral_pattern(sign))]
    return (
        decimal_signs[:1]
        if len(decimal_signs) > 1 and not pc.any(pc.match_substring_regex(cells, "[.,]")).as_py()
        else decimal_signs
    )


def parse_numerals(cells: Any, decimal_sign: str) -> Any:
    """Return `cells` as int64 if all are integers in its range, and otherwise as float64."""
    cells = pc.replace_substring_regex(cells, rf"^\+|[{_get_group_separators(decimal_sign)}]", "")
    cells = pc.replace_substring(pc.replace_substring(cells, decimal_sign, "."), _MINUS, "-")
    with suppress(pa.ArrowInvalid):
        return cells.cast(pa.int64())
    return cells.cast(pa.float64())


def parse_vectors(cells: Any) -> Any:
    """Return `cells`, which match `VECTOR_PATTERN`, as lists of float64. A null element becomes NaN."""
    cells = pc.replace_substring_regex(pc.replace_substring_regex(cells, r"[\[\](),]", " "), "(?i)null|none", "nan")
    return pc.utf8_split_whitespace(pc.utf8_trim_whitespace(cells)).cast(pa.list_(pa.float64()))
