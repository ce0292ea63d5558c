"""Selecting fields by path, group or glob pattern."""

from collections.abc import Collection
from fnmatch import fnmatchcase

from rlds_builders.episodes.schema import is_in_group
from rlds_builders.errors import UsageError, suggest_close_match


def is_pattern_match(pattern: str, path: str) -> bool:
    return is_in_group(path, pattern) or fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}/*")


def match_field_paths(pattern: str, paths: Collection[str], option_name: str, is_required: bool = False) -> list[str]:
    """Return the `paths` that `pattern` selects as a field, a group or a glob.

    Raise `UsageError`, prefixed by `option_name`, if no path matches. A glob may match nothing unless `is_required` is
    true.
    """
    matches = [path for path in paths if is_pattern_match(pattern, path)]
    if not matches and (is_required or "*" not in pattern):
        suggestion = f"{suggest_close_match(pattern, paths)} ".lstrip()
        raise UsageError(f"{option_name}: there is no field {pattern}. {suggestion}The fields are: {', '.join(paths)}.")
    return matches
