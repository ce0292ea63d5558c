"""Tables with one row per step.

`converters.arrays` reads them; the sink writes Parquet for pandas, Polars and DuckDB.
"""

from pathlib import Path

from rlds_builders.converters.arrays import OPEN_ARRAYS
from rlds_builders.formats.registry import Format


def _is_table_dataset(path: Path) -> bool:
    from rlds_builders.converters.arrays import containers, file_discovery, table_files
    from rlds_builders.storage import json_lines

    if path.is_dir():
        return file_discovery.contains_data_files(
            path, file_discovery.list_table_files
        ) or file_discovery.contains_data_files(path, table_files.list_json_lines_files)
    if path.suffix.lower() in json_lines.OTHER_SUFFIXES and not containers.is_parquet(path):
        # Require two lines, because a single line could be any JSON document.
        return json_lines.has_object_lines(path, 2) or json_lines.has_object_array(path)
    return containers.is_table(path)


FORMATS = [
    Format(
        "table",
        OPEN_ARRAYS,
        f"{__name__}.sink:TableSink",
        _is_table_dataset,
        fallback=True,
        export=f"{__name__}.export_reader:TableExportReader",
        holds="Parquet, Arrow, CSV or JSON Lines with one row per step. It is written as Parquet.",
    )
]
