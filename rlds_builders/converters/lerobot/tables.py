"""Reading the tables and columns of LeRobot's Parquet files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa

from rlds_builders.converters.parquet_files import open_parquet
from rlds_builders.episodes import arrow
from rlds_builders.episodes.schema import Array
from rlds_builders.errors import DataError, add_error_context


def read_table(path: Path, column_filter: Callable[[str], bool] = lambda name: True) -> Any:
    with open_parquet(path) as file:
        return file.read(list(filter(column_filter, file.schema_arrow.names)), use_threads=False)


def concatenate_tables(tables: list[Any]) -> Any:
    try:
        return pa.concat_tables(tables)
    except pa.ArrowInvalid as error:
        raise DataError(
            f"the episode's data files have different columns; expected the same schema in each ({error}). "
            "Rewrite the files with one schema, or download them again."
        ) from None


def read_episode_indices(path: Path, table: Any = None) -> Array:
    """Return the `episode_index` column of the data file `path`. Pass `table` if the file is already loaded."""
    table = read_table(path, "episode_index".__eq__) if table is None else table
    if "episode_index" not in table.column_names:
        raise DataError(
            f"{path}: expected the column episode_index, found {', '.join(read_column_names(path))}. Add the "
            "column, or download the file again."
        )
    with add_error_context(f"{path}: episode_index"):
        return arrow.to_column(table["episode_index"].combine_chunks()).ravel()


def read_column_names(path: Path) -> list[str]:
    with open_parquet(path) as file:
        return list(file.schema_arrow.names)
