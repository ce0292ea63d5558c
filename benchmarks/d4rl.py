"""Process time of converting D4RL to RLDS and back, compared with TFDS's HalfCheetah builder."""

import argparse
import shutil
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from benchmarks.harness import (
    build_cli_command,
    build_python_command,
    create_temporary_directory,
    measure_interleaved_times,
    measure_memory,
    measure_time,
    print_header,
    print_row,
)

_BATCH_ROW_COUNT = 250_000
_IMPORTS_SCRIPT = "import h5py; from tensorflow_datasets.core.dataset_builder import GeneratorBasedBuilder"
BASELINE_SCRIPT = """
import sys
import tensorflow_datasets as tfds

builder = tfds.builder("d4rl_mujoco_halfcheetah/v2-random", data_dir=sys.argv[2], file_format=sys.argv[3])
builder._split_generators = lambda dl_manager: {"train": builder._generate_examples({"file_path": sys.argv[1]})}
builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
"""


def write_halfcheetah(path: Path, row_count: int, episode_length: int, compression: str | None = "gzip") -> Path:
    """Write `row_count` random rows with the keys, dtypes and HDF5 chunks of D4RL's HalfCheetah v2 files."""
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for start in range(0, row_count, _BATCH_ROW_COUNT):
            batch_row_count = min(_BATCH_ROW_COUNT, row_count - start)
            states = rng.standard_normal((batch_row_count // episode_length, episode_length + 1, 17), np.float32)
            arrays = {
                "observations": states[:, :-1].reshape(batch_row_count, 17),
                "next_observations": states[:, 1:].reshape(batch_row_count, 17),
                "actions": rng.uniform(-1, 1, (batch_row_count, 6)).astype(np.float32),
                "rewards": rng.standard_normal(batch_row_count, np.float32),
                "terminals": np.zeros(batch_row_count, bool),
                "timeouts": np.arange(1, batch_row_count + 1) % episode_length == 0,
                "infos/action_log_probs": rng.standard_normal(batch_row_count, np.float32),
                "infos/qpos": rng.standard_normal((batch_row_count, 9)),
                "infos/qvel": rng.standard_normal((batch_row_count, 9)),
            }
            for key, values in arrays.items():
                dataset = file.require_dataset(
                    key, (row_count, *values.shape[1:]), values.dtype, compression=compression
                )
                dataset[start : start + batch_row_count] = values
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--memory-rows", type=int, default=0, help="also measure peak memory at this size")
    arguments = parser.parse_args()
    with create_temporary_directory() as directory:
        output_directory = directory / "out"

        def clear_output() -> None:
            shutil.rmtree(output_directory, ignore_errors=True)

        print_header("Operation", "Baseline", "rlds-builders", "Ratio")
        for episode_length in (1000, 20):
            file = write_halfcheetah(directory / "input.hdf5", arguments.rows, episode_length)
            baseline_seconds = measure_time(
                build_python_command("-c", BASELINE_SCRIPT, file, output_directory, "tfrecord"), setup=clear_output
            ).seconds
            conversion_seconds = measure_time(
                build_cli_command("convert", file, output_directory / "data"), 5, clear_output
            ).seconds
            print_row(
                f"gzip to RLDS, episodes of {episode_length}",
                f"{baseline_seconds:.1f} s",
                f"{conversion_seconds:.2f} s",
                f"{baseline_seconds / conversion_seconds:.1f}x",
            )
        small_file = write_halfcheetah(directory / "small.hdf5", 1000, 100)
        jobs = [
            (build_python_command("-c", _IMPORTS_SCRIPT), clear_output),
            (build_cli_command("convert", small_file, output_directory / "data"), clear_output),
        ]
        import_seconds, conversion_seconds = (measurement.seconds for measurement in measure_interleaved_times(jobs, 9))
        print_row(
            "1,000 rows, against imports alone",
            f"{import_seconds:.2f} s",
            f"{conversion_seconds:.2f} s",
            f"{conversion_seconds / import_seconds:.2f} of the imports",
        )

        print_header("Uncompressed", "To RLDS", "Back", "Verify")
        for episode_length in (1000, 20):
            file = write_halfcheetah(directory / "input.hdf5", arguments.rows, episode_length, compression=None)
            restored_file = directory / "back.hdf5"
            jobs = [
                (build_cli_command("convert", file, output_directory / "data"), clear_output),
                (
                    build_cli_command("convert", output_directory / "data", restored_file, "--to", "d4rl"),
                    partial(restored_file.unlink, missing_ok=True),
                ),
                (build_cli_command("verify", file, output_directory / "data"), lambda: None),
            ]
            measurements = measure_interleaved_times(jobs, 9)
            print_row(
                f"episodes of {episode_length}", *(f"{measurement.seconds:.2f} s" for measurement in measurements)
            )

        print_header("Peak memory, all processes", "To RLDS", "Back")
        for row_count in filter(None, (arguments.rows, arguments.memory_rows)):
            clear_output()
            file = write_halfcheetah(directory / "input.hdf5", row_count, 1000)
            measurements = [
                measure_memory(build_cli_command("convert", file, output_directory / "data")),
                measure_memory(
                    build_cli_command(
                        "convert", output_directory / "data", output_directory / "back.hdf5", "--to", "d4rl"
                    )
                ),
            ]
            print_row(
                f"{row_count:,} rows",
                *(f"{measurement.peak_megabytes:.0f} MB, {measurement.seconds:.1f} s" for measurement in measurements),
            )


if __name__ == "__main__":
    main()
