"""Tokenization of field names into words."""

import re
from collections.abc import Iterable

_WORD_PATTERN = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# Affixes that are commonly joined to a word without a separator, as in leftwrist, frontview and depthmap.
_PREFIXES, _SUFFIXES = "left|right", "cam|camera|eye|view|image|img|map|mask|wrist|hand"


def split_words(name: str) -> list[str]:
    """Return the lowercase words of `name`, split at uppercase letters and at non-letters."""
    return [word.lower() for word in _WORD_PATTERN.findall(name)]


def has_word(name: str, words: Iterable[str]) -> bool:
    """Return whether `name` has one of `words`, or its plural, as a word: `hand` matches `HandCam`, not `handover`."""
    pattern = f"_({_PREFIXES})?({'|'.join(words)})({_SUFFIXES})?s?_"
    return re.search(pattern, f"_{'_'.join(split_words(name))}_") is not None
