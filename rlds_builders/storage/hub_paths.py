"""The repository part of an `hf://` URL, which is not a directory hierarchy: a repository's root has no parent."""

import re
from pathlib import Path
from typing import Any

from rlds_builders.errors import UsageError

_TYPE_PREFIX = r"(?:(?:datasets|spaces|models|buckets)/)?+"
_REVISION = r"@(?:refs/pr/\d+|refs/convert/[\w.-]+|[^/]+)"
_ROOT = re.compile(rf"(?P<root>{_TYPE_PREFIX}[^/]+/(?P<name>[^/@]+)(?:{_REVISION})?+)/?")


def is_repository_root(path: Any) -> bool:
    return get_hub_name(path) is not None


def get_hub_name(path: Any) -> str | None:
    """Return the repository's name without its revision, or None if `path` is not the root of one."""
    match = _is_hub_url(path) and _ROOT.fullmatch(path.path)
    return match["name"] if match else None


def get_repository_root(url: Any) -> Path:
    match: Any = _ROOT.match(url.path)
    return url.with_segments(f"hf://{match['root']}")


def require_repository(url: Any) -> None:
    if _is_hub_url(url) and not _ROOT.match(url.path):
        raise UsageError(f"{url}: expected the URL of a repository, such as hf://datasets/OWNER/NAME.")


def _is_hub_url(path: Any) -> bool:
    return getattr(path, "protocol", None) == "hf"
