"""Process time of converting Parquet and Zarr to RLDS, compared with a plain TFDS builder."""

import argparse
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr

from benchmarks.harness import (
    REPOSITORY_ROOT,
    build_cli_command,
    build_python_command,
    create_temporary_directory,
    measure_memory,
    measure_time,
    print_header,
    print_row,
)

_BATCH_ROW_COUNT = 1_000_000
_BASELINE_SCRIPT = REPOSITORY_ROOT / "benchmarks/peers/plain_builder.py"


def generate_row_batches(row_count: int):
    rng = np.random.default_rng(0)
    for start in range(0, row_count, _BATCH_ROW_COUNT):
        batch_row_count = min(_BATCH_ROW_COUNT, row_count - start)
        shapes = {"observation": (batch_row_count, 17), "action": (batch_row_count, 6), "reward": (batch_row_count,)}
        yield (
            np.arange(start, start + batch_row_count),
            {key: rng.random(shape, np.float32) for key, shape in shapes.items()},
        )


def write_parquet(directory: Path, row_count: int, episode_length: int) -> Path:
    """Write `row_count` rows as pandas would: with variable-length lists, in row groups of one million rows."""
    writer = None
    for row_indices, arrays in generate_row_batches(row_count):
        cells = {"episode_id": row_indices // episode_length, "step": row_indices % episode_length}
        for key, values in arrays.items():
            offsets = np.arange(0, values.size + 1, values[0].size, dtype=np.int32)
            cells[key] = pa.ListArray.from_arrays(offsets, values.ravel()) if values.ndim > 1 else values
        table = pa.table(cells)
        writer = writer or pq.ParquetWriter(directory / "steps.parquet", table.schema)
        writer.write_table(table)
    writer.close()
    return directory / "steps.parquet"


def write_zarr(directory: Path, row_count: int, episode_length: int) -> Path:
    """Write `row_count` rows in Diffusion Policy's Zarr layout, with chunks of about 2 MB."""
    group = zarr.open_group(directory / "steps.zarr", mode="w", zarr_format=2)
    group.create_array("meta/episode_ends", data=np.arange(episode_length, row_count + 1, episode_length))
    for row_indices, arrays in generate_row_batches(row_count):
        for key, values in arrays.items():
            chunk_shape = (2_000_000 // values[0].nbytes, *values.shape[1:])
            array = group.require_array(
                f"data/{key}", shape=(row_count, *values.shape[1:]), dtype=values.dtype, chunks=chunk_shape
            )
            array[row_indices[0] : row_indices[-1] + 1] = values
    return directory / "steps.zarr"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    print_header(
        "Source", "Steps per episode", "Plain builder", "rlds-builders", "Ratio", "Peak", "At ten times the size"
    )
    for write_source in (write_parquet, write_zarr):
        for episode_length in (1000, 20):
            with create_temporary_directory() as directory:
                clear_output = partial(shutil.rmtree, directory / "out", ignore_errors=True)
                source = write_source(directory, options.rows, episode_length)
                command = build_cli_command("convert", source, directory / "out/data")
                baseline_seconds = (
                    np.nan
                    if options.no_peer
                    else measure_time(
                        build_python_command(_BASELINE_SCRIPT, source, directory / "out"), 1, clear_output
                    ).seconds
                )
                conversion_seconds, peak_memory_cells = measure_time(command, 3, clear_output).seconds, []
                for row_count in (options.rows, 10 * options.rows):
                    clear_output()
                    write_source(directory, row_count, episode_length)
                    peak_memory_cells.append(f"{measure_memory(command).peak_megabytes:.0f} MB")
                print_row(
                    source.suffix[1:],
                    episode_length,
                    f"{baseline_seconds:.0f} s",
                    f"{conversion_seconds:.2f} s",
                    f"{baseline_seconds / conversion_seconds:.0f}x",
                    *peak_memory_cells,
                )


if __name__ == "__main__":
    main()
