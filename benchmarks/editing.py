"""Process time of filtering, merging and appending RLDS, compared with copying the files."""

import argparse
import os
import shutil

import rlds_builders as rb
from benchmarks.d4rl import write_halfcheetah
from benchmarks.harness import build_cli_command, create_temporary_directory, measure_time, print_header, print_row

_REPEATS = 3


def compare_edits(row_count: int, episode_length: int) -> None:
    with create_temporary_directory() as directory:
        flat_file = write_halfcheetah(directory / "flat.hdf5", row_count, episode_length, compression=None)
        source, output_directory = rb.convert(flat_file, directory / "source").path.parent, directory / "out"
        flat_file.unlink()
        dataset_megabytes = sum(file.stat().st_size for file in source.rglob("*") if file.is_file()) / 1e6

        def clear_output() -> None:
            shutil.rmtree(output_directory, ignore_errors=True)
            os.sync()

        def create_append_target() -> None:
            clear_output()
            rb.convert(rb.open(source)[:1], output_directory)

        copy_seconds = measure_time(["cp", "-r", source, output_directory], _REPEATS, clear_output).seconds
        jobs = [
            (
                "filter by length, keeping all",
                1,
                build_cli_command("filter", source, output_directory, "--min-length", 1),
                clear_output,
            ),
            (
                "filter by return, keeping half",
                1,
                build_cli_command("filter", source, output_directory, "--min-return", 0),
                clear_output,
            ),
            (
                "split at random",
                1,
                build_cli_command("split", source, output_directory, "train=90%", "val=10%", "--seed", 0),
                clear_output,
            ),
            ("merge with itself", 2, build_cli_command("merge", source, source, output_directory), clear_output),
            (
                "append, synced to the disk",
                1,
                build_cli_command("append", source, output_directory),
                create_append_target,
            ),
        ]
        for title, copy_count, command, setup in jobs:
            command_seconds, baseline_seconds = (
                measure_time(command, _REPEATS, setup).seconds,
                copy_count * copy_seconds,
            )
            data_label = f"{dataset_megabytes:,.0f} MB, episodes of {episode_length:,}"
            print_row(
                title,
                data_label,
                f"{baseline_seconds:.2f} s",
                f"{command_seconds:.2f} s",
                f"{command_seconds / baseline_seconds:.1f}",
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4_000_000)
    row_count = parser.parse_args().rows
    print_header("Operation", "Data", "`cp -r`", "rlds-builders", "Ratio to copy")
    compare_edits(row_count, 1000)
    compare_edits(row_count // 2, 50)
    startup_seconds = measure_time(build_cli_command("filter", "--help"), _REPEATS).seconds
    print(f"\nEach time includes at least {startup_seconds:.2f} s of startup.")


if __name__ == "__main__":
    main()
