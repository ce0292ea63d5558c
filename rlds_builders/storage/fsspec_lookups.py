"""Existence checks and recursive listings of an fsspec file system, in which only "not found" means missing.

fsspec's `exists`, `isdir`, `isfile` and `find` report any failure, such as status 403 or 503, as a missing path.
"""

from collections.abc import Iterator
from typing import Any

_MISSING_ERRORS = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_MISSING_STATUSES = (404, 410)
# For these protocols, `isdir` raises on failure and is preferable to `info`: it fills S3's listing cache, and HTTP's
# `info` reports every URL as a file.
_STRICT_ISDIR_PROTOCOLS = {"s3", "http"}


def is_missing_file_error(error: BaseException) -> bool:
    """Return whether `error` means that the request succeeded and the file does not exist.

    The HTTP and Hub clients also raise `FileNotFoundError` for other failures, which they chain as its cause.
    """
    if not isinstance(error, _MISSING_ERRORS):
        return type(error).__name__ == "EntryNotFoundError"  # huggingface_hub 0.35, for a missing parent directory
    if (cause := error.__cause__) is None:
        return True
    if status := get_http_status(cause):
        return status in _MISSING_STATUSES
    if isinstance(cause, _MISSING_ERRORS):
        return is_missing_file_error(cause)
    return not isinstance(cause, OSError) and not type(cause).__module__.startswith("aiohttp")


def get_http_status(error: BaseException) -> int | None:
    """Return the response status of `error`, an exception from aiohttp, requests or httpx."""
    return getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)


def get_entry_type(filesystem: Any, key: str) -> str | None:
    """Return the type that fsspec reports for `key`, such as "file" or "directory", or None if it does not exist."""
    try:
        return str(filesystem.info(key)["type"])
    except OSError as error:
        if is_missing_file_error(error):
            return None
        raise


def is_directory(filesystem: Any, key: str) -> bool:
    protocols = [filesystem.protocol] if isinstance(filesystem.protocol, str) else filesystem.protocol
    if _STRICT_ISDIR_PROTOCOLS.intersection(protocols):
        return bool(filesystem.isdir(key))
    return get_entry_type(filesystem, key) == "directory"


def find_entries(filesystem: Any, key: str) -> dict[str, dict[str, Any]]:
    """Return the details of every file below `key`, by key. The result is empty if there is no such directory."""
    from fsspec.asyn import AsyncFileSystem
    from fsspec.spec import AbstractFileSystem

    base_class, method_name = (AsyncFileSystem, "_find") if filesystem.async_impl else (AbstractFileSystem, "find")
    if getattr(type(filesystem), method_name, None) is getattr(base_class, method_name):
        return {entry["name"]: entry for entry in _walk_entries(filesystem, key)}
    try:  # Object stores and the Hub list recursively in one request, and raise on failure.
        return dict(filesystem.find(key, detail=True))
    except OSError as error:
        if is_missing_file_error(error):
            return {}
        raise


def _walk_entries(filesystem: Any, key: str) -> Iterator[dict[str, Any]]:
    try:
        entries = filesystem.ls(key, detail=True)
    except OSError as error:
        if is_missing_file_error(error):
            return
        raise
    for entry in entries:
        if entry["type"] != "directory":
            yield entry
        elif (child_key := entry["name"].rstrip("/")) != key.rstrip("/"):
            yield from _walk_entries(filesystem, child_key)
