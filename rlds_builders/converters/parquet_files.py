"""Opening Parquet files, and translating Arrow's exceptions into `DataError`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rlds_builders.errors import DataError, create_read_error, reraise_storage_error


@contextmanager
def translate_arrow_errors(path: Path, expected: str = "a table") -> Iterator[None]:
    """Raise `DataError` for Arrow's errors about the file at `path`. `expected` names the format in the message."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise DataError(
            f"{path}: the column name {error.object!r:.80} is not valid UTF-8. Rename that column."
        ) from None
    except (OSError, pa.ArrowException) as error:
        reraise_storage_error(error)
        raise create_read_error(path, f"expected {expected}, found a corrupt or truncated file ({error}).") from None


@contextmanager
def open_parquet(path: Path, footer: Any = None) -> Iterator[Any]:
    """Yield a `ParquetFile` for `path`, reusing `footer` if it was already read.

    Read it with `use_threads=False`, because Arrow's thread pool does not work in a forked worker.
    """
    with translate_arrow_errors(path, "Parquet"), path.open("rb") as stream:
        yield pq.ParquetFile(stream, metadata=footer, pre_buffer=False)


def read_footer(path: Path) -> Any:
    with open_parquet(path) as file:
        return file.metadata
