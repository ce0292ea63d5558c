"""An ending that is edited in a table export is propagated to other formats."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rlds_builders as rb


@pytest.mark.parametrize("edited_rows", [[0], [2], [0, 1, 2]])
def test_open_reads_edited_ending_of_table_export(tmp_path, edited_rows):
    episode = {"observation": np.ones((3, 2), np.float32), "action": np.ones((3, 2), np.float32)}
    path = rb.convert(rb.from_episodes([episode] * 2), tmp_path / "export.parquet", "table", workers=1).path
    with pq.ParquetFile(path) as file:
        table, metadata = file.read(), file.metadata.metadata
    flags = pa.array(np.isin(np.arange(6), edited_rows))
    table = table.set_column(table.column_names.index("ending/terminated"), "ending/terminated", flags)
    pq.write_table(table.replace_schema_metadata(metadata), path)
    assert [episode["ending/terminated"] for episode in rb.open(path)] == [True, False]
    output_directory = rb.convert(path, tmp_path / "lerobot", "lerobot", fps=10, workers=1).path
    assert pq.read_table(output_directory / "data")["next.done"].to_pylist() == [
        False,
        False,
        True,
        False,
        False,
        False,
    ]
