"""Parsing and validation of options whose values are keys or key patterns, such as `ignore`."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from functools import partial

from rlds_builders.episodes.schema import is_in_group
from rlds_builders.errors import UsageError, format_name_list, suggest_close_match

_MAX_LISTED_KEYS = 30

KeyOption = str | Sequence[str] | None


def to_pattern_list(value: KeyOption) -> list[str]:
    """Return the option `value`, which is None, one pattern or a sequence of patterns, as a list."""
    return [] if value is None else [value] if isinstance(value, str) else list(value)


def is_ignored(key: str, patterns: Sequence[str]) -> bool:
    return any(is_in_group(key, pattern) or fnmatchcase(key, pattern) for pattern in patterns)


def require_matches(location: object, option: str, patterns: Sequence[str], keys: Collection[str]) -> None:
    """Raise `UsageError` if one of the `patterns` of `option` matches none of `keys`.

    Otherwise a mistyped pattern would silently include the data that it was meant to exclude.
    """
    for pattern in patterns:
        # `keys` does not list the members of an ignored group.
        is_in_ignored_group = any(is_in_group(pattern, key) and is_ignored(key, patterns) for key in keys)
        if not is_in_ignored_group and not any(map(partial(is_ignored, patterns=[pattern]), keys)):
            sorted_keys = sorted(keys)
            full_key = next((key for key in sorted_keys if key.endswith(f"/{pattern}")), pattern)
            hint = (
                suggest_close_match(full_key, sorted_keys)
                or f"The keys are: {format_name_list(sorted_keys, _MAX_LISTED_KEYS)}."
            )
            raise UsageError(f"{location}: {option}={pattern} matches no key. {hint}")
