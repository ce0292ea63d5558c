"""The metadata that exposes a config key as a keyword and a command-line flag. This module does not import pydantic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

Numbers = int | str | Sequence[int]  # Episode numbers, such as [3, 7, 8, 9] or "3,7-9".
Dimensions = int | str | Sequence[int | str]  # Action dimensions: indices, names or field paths.
Combine = Literal["sum", "keep"]


@dataclass(frozen=True)
class Option:
    """The `Annotated` metadata of a field of an `Operation`.

    Attributes:
        help: the text in `--help`.
        metavar: the placeholder for the value in `--help`.
        keyword_type: the type of the keyword, if it differs from that of the field. The flag takes a string unless
            this type is `bool`, `int` or `float`.
        is_repeatable: whether the flag can be repeated, which produces a list of strings.
        is_path: whether a string in a config file is a path relative to the directory of that file.
    """

    help: str
    metavar: str | None = None
    keyword_type: Any = None
    is_repeatable: bool = False
    is_path: bool = False
