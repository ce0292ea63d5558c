"""Translation of remote storage failures to `StorageError`, to distinguish them from corrupt or missing data.

Each client raises different exception types, and some are the same types that parsers raise for corrupt data.
"""

import io
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from typing_extensions import override

from rlds_builders.errors import Error, StorageError, truncate_text
from rlds_builders.storage.block_cache import DISK_CACHE_OPTION, BlockCachedFile
from rlds_builders.storage.fsspec_lookups import get_entry_type, is_directory, is_missing_file_error

_MAX_CAUSE_LENGTH = 400
_RETRY_DELAY_SECONDS = 1  # After a failure, reads of that file fail immediately for this long.


@contextmanager
def translate_storage_errors(url: object, allow_missing: bool = True) -> Iterator[None]:
    """Convert client errors for `url` to `StorageError`. With `allow_missing`, "not found" is raised unchanged."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Error | MemoryError) or isinstance(url, Path):  # Local errors need no translation.
            raise
        if allow_missing and is_missing_file_error(error):
            raise
        underlying_error = (isinstance(error, FileNotFoundError) and error.__cause__) or error
        cause = truncate_text(
            " ".join(f"{type(underlying_error).__name__}: {underlying_error}".split()), _MAX_CAUSE_LENGTH
        )
        raise StorageError(
            f"{url}: the storage request failed ({cause}). Check the URL, the credentials and the connection, "
            "then run the same command again to resume."
        ) from None


class RemoteFile(io.BufferedIOBase):
    """A file at a URL, open for reading."""

    def __init__(self, url: object, file: Any) -> None:
        self._url, self._file = url, file
        self._error_message, self._retry_time = "", 0.0

    def read(self, size: int | None = -1) -> bytes:
        # Fail fast, because libraries retry, and each attempt would wait for all of the client's own retries.
        if time.monotonic() < self._retry_time:
            raise StorageError(self._error_message)
        try:
            with translate_storage_errors(self._url, allow_missing=False):
                return self._file.read(-1 if size is None else size)
        except StorageError as error:
            self._error_message, self._retry_time = str(error), time.monotonic() + _RETRY_DELAY_SECONDS
            raise

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    @override
    def readable(self) -> bool:
        return True

    @override
    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._file.close()
        super().close()


def create_url_methods(url_class: Any) -> dict[str, Any]:
    """Return the read methods for a subclass of the `UPath` class `url_class`, with storage errors translated."""

    def wrap_method(method: Any) -> Any:
        def call_method(url: Any, *arguments: Any, **options: Any) -> Any:
            with translate_storage_errors(url):
                return method(url, *arguments, **options)

        return call_method

    def open_file(url: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        from fsspec.spec import AbstractBufferedFile

        if mode != "rb":
            return url_class.open(url, mode, *arguments, **options)
        if arguments or options or url.protocol in ("http", "https"):  # A web server may not support range requests.
            return RemoteFile(url, url_class.open(url, mode, *arguments, **options))
        file = url_class.open(url, mode, cache_type="none")
        return RemoteFile(
            url, BlockCachedFile(url, file) if isinstance(file, AbstractBufferedFile) and file.size else file
        )

    def is_file(url: Any) -> bool:
        return get_entry_type(url.fs, url.path) == "file"

    def is_dir(url: Any) -> bool:
        return is_directory(url.fs, url.path)

    def is_existing_path(url: Any) -> bool:
        return get_entry_type(url.fs, url.path) is not None

    def list_directory(url: Any) -> Iterator[Any]:
        try:
            return iter(list(url_class.iterdir(url)))
        except NotADirectoryError:  # UPath also raises this if its own check fails.
            if is_dir(url):
                raise OSError("the directory exists, but listing it failed") from None
            raise
        except FileNotFoundError as error:
            if not is_missing_file_error(error):
                raise
            return iter(())  # Some servers list an emptied directory, and then report it as missing.

    def read_range(url: Any, start: int, stop: int) -> bytes:
        if DISK_CACHE_OPTION not in url.storage_options:
            return bytes(url.fs.cat_file(url.path, start=start, end=stop))
        with url.open("rb") as file:
            file.seek(start)
            return bytes(file.read(stop - start))

    methods = {name: getattr(url_class, name) for name in ("stat", "read_bytes")}
    methods |= {"exists": is_existing_path, "is_dir": is_dir, "is_file": is_file, "iterdir": list_directory}
    methods |= {"open": open_file, "read_range": read_range}
    return {name: wrap_method(method) for name, method in methods.items()}
