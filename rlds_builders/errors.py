"""Exception types and message helpers. A message has the location, the expected and actual values, and a remedy."""

import difflib
import errno
import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

_PARSE_ERRORS = (EOFError, ValueError, TypeError, OverflowError, KeyError, RuntimeError, OSError)
# The `errno` values of a missing file, or of a seek to a corrupt offset. Any other `errno` is a storage failure.
_DATA_ERRNOS = (None, 0, errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EINVAL, errno.EOVERFLOW, errno.EFBIG)


class Error(Exception):
    """The base class of the errors that the command line reports without a traceback."""

    exit_status = 1


class DataError(Error):
    """The data is corrupt, or does not conform to its format."""


class SchemaMismatchError(DataError):
    """An episode does not match a schema that was inferred from the first episodes."""


class AmbiguousMappingError(DataError):
    """The data has several interpretations, and an option must select one."""


class AmbiguousInputWarning(UserWarning):
    """The data was read with its most likely interpretation. An option selects another."""


class StorageError(Error):
    """A storage request failed. The data may be valid, so `skip_bad` does not skip it."""


class LossError(Error):
    """The target format cannot store all of the source's data."""


class UsageError(Error):
    """An argument or option is invalid, regardless of the data."""

    exit_status = 2


@contextmanager
def add_error_context(location: object) -> Iterator[None]:
    """Prefix `location` to the message of any `DataError` that is raised in this context."""
    try:
        yield
    except DataError as error:
        raise type(error)(f"{location}: {error}") from None


def reraise_storage_error(error: BaseException) -> None:
    """Raise the storage failure, such as EACCES or EIO, that is `error` or is in its `__context__` chain.

    Call this function before reporting a parser's error as a `DataError`, which `skip_bad` would skip.
    """
    chained_error: BaseException | None = error
    while chained_error is not None and not isinstance(chained_error, DataError):
        if isinstance(chained_error, StorageError) or _is_system_failure(chained_error):
            raise chained_error from None
        chained_error = chained_error.__context__


def _is_system_failure(error: BaseException) -> bool:
    """Return whether `error` is an OS failure. PyAV's errors are not: FFmpeg returns EPERM and EIO for bad data."""
    return isinstance(error, OSError) and type(error).__module__ == "builtins" and error.errno not in _DATA_ERRNOS


@contextmanager
def translate_parse_errors(*extra_error_types: type[Exception]) -> Iterator[None]:
    """Convert the exceptions that a library raises for a corrupt file, and `extra_error_types`, to `DataError`."""
    error_types: tuple[type[Exception], ...] = (*extra_error_types, *_PARSE_ERRORS)
    try:
        yield
    except error_types as error:
        reraise_storage_error(error)
        raise DataError(f"the file is corrupt. Copy or download it again. ({error})") from None


def describe_placeholder_file(path: Path) -> str | None:
    """Return a message if `path` is missing, empty, a Git LFS pointer or an HTML page, and otherwise None."""
    if not path.exists():
        return "the file is missing. Copy or download it again."
    if path.is_dir():
        return None
    with path.open("rb") as file:
        first_bytes = file.read(64)
    if not first_bytes:
        return "the file is empty. Copy or download it again."
    if first_bytes.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the data. Run `git lfs pull`."
    if first_bytes.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "this is a web page, not the data. The download failed: fetch it again."
    return None


def create_read_error(path: Path, cause: str) -> DataError:
    """Return a `DataError` with `cause` for the unparsable file at `path`.

    If `describe_placeholder_file` has a message for `path`, that message replaces `cause`.
    """
    return DataError(f"{path}: {describe_placeholder_file(path) or cause}")


def format_count(item_count: int, noun: str) -> str:
    return f"{item_count:,} {noun}{'' if item_count == 1 else 's'}"


def import_extra(module_name: str, extra_name: str) -> ModuleType:
    """Import the optional dependency `module_name`. If it is missing, raise a `UsageError` that names `extra_name`."""
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"This feature requires the module {error.name}, which is not installed. Install rlds-builders "
            f"with its `{extra_name}` extra."
        ) from None


def truncate_text(text: str, max_length: int = 80) -> str:
    return text if len(text) <= max_length else text[: max_length - 3] + "..."


def format_name_list(names: Iterable[str], max_count: int = 12) -> str:
    """Return the first `max_count` of `names`, separated by commas, followed by the count of the others."""
    name_list = list(names)
    return ", ".join(name_list[:max_count]) + f" and {len(name_list) - max_count:,} more" * (len(name_list) > max_count)


def suggest_close_match(name: str, candidates: Iterable[str]) -> str:
    """Return "Did you mean X?" for the closest of `candidates` to `name`, or "" if none is close."""
    return "".join(f"Did you mean {match}?" for match in difflib.get_close_matches(name, candidates, 1))


def escape_unprintable(text: str) -> str:
    """Return the untrusted `text` with control characters escaped, so that a terminal does not interpret them."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
