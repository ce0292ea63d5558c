"""Process time of `inspect`, `check`, `push` and `pull`, compared with standard tools that read the same files."""

import argparse
import os
import shutil
from pathlib import Path

from benchmarks.d4rl import write_halfcheetah
from benchmarks.harness import (
    build_cli_command,
    build_python_command,
    create_temporary_directory,
    measure_interleaved_times,
    measure_time,
    print_header,
    print_row,
)
from benchmarks.lerobot import write_demos

# Runs the command with the demo checks disabled. It still reads every value and decodes every frame.
_CHECK_WITHOUT_DEMO_CHECKS_SCRIPT = """
from rlds_builders.cli.main import main
from rlds_builders.inspection import dataset_check, image_sampling

class DisabledDemoChecker:
    def __init__(self, source): ...
    measure_batch = compute_findings = lambda *arguments: []

assert dataset_check.DemoChecker and image_sampling._SAMPLES_PER_FRAME  # Fail if a patched name no longer exists.
dataset_check.DemoChecker, image_sampling._SAMPLES_PER_FRAME = DisabledDemoChecker, 1
main()
"""


def compare_checks(datasets: dict[str, Path]) -> None:
    print_header("`check` on", "Without demo checks", "With demo checks", "Overhead")
    for name, path in datasets.items():
        commands = (
            build_python_command("-c", _CHECK_WITHOUT_DEMO_CHECKS_SCRIPT, "check", path),
            build_cli_command("check", path),
        )
        baseline_seconds, total_seconds = (
            measurement.seconds
            for measurement in measure_interleaved_times([(command, lambda: None) for command in commands], 3)
        )
        print_row(
            name, f"{baseline_seconds:.2f} s", f"{total_seconds:.2f} s", f"{total_seconds / baseline_seconds - 1:.0%}"
        )


def write_camera_data(footage: Path, directory: Path, episode_count: int) -> dict[str, Path]:
    pixel_path = write_demos(footage, directory / "pixels", episode_count, 120)
    jpeg_path = directory / "jpeg"
    video_path = directory / "video"
    measure_time(build_cli_command("convert", pixel_path, jpeg_path, "--images", "jpeg"))
    measure_time(
        build_cli_command("convert", pixel_path, video_path, "--to", "lerobot", "--fps", 30, "--images", "video")
    )
    return {"Cameras as pixels": pixel_path, "Cameras as JPEG": jpeg_path, "Cameras as AV1": video_path}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--footage", type=Path, help="a directory of .mp4 files, to time `check` on cameras too")
    parser.add_argument("--episodes", type=int, default=10, help="the number of episodes to create from the footage")
    options = parser.parse_args()
    row_count = options.rows
    with create_temporary_directory() as directory:
        flat_file = directory / "cheetah.hdf5"
        rlds_directory = directory / "cheetah"
        copy_directory = directory / "copy"
        cache_directory = directory / "cache"
        # `clear_output` deletes `cache_directory` before each run, so that no run uses cached statistics.
        os.environ["XDG_CACHE_HOME"] = str(cache_directory)
        write_halfcheetah(flat_file, row_count, episode_length=1000)
        measure_time(build_cli_command("convert", flat_file, rlds_directory))
        measure_time(build_cli_command("push", rlds_directory, directory / "shared"))

        def time_command(command: list[object]) -> str:
            def clear_output() -> None:
                for path in (copy_directory, cache_directory):
                    shutil.rmtree(path, ignore_errors=True)

            return f"{measure_time(command, 3, clear_output).seconds:.2f} s"

        print_header(f"{row_count:,} steps", "RLDS", "D4RL, gzip")
        commands = {"inspect": [], "inspect --episodes": [], "inspect --html": [directory / "report.html"], "check": []}
        for name, extra_arguments in commands.items():
            command, *flags = name.split()
            print_row(
                f"`{name}`",
                *(
                    time_command(build_cli_command(command, path, *flags, *extra_arguments))
                    for path in (rlds_directory, flat_file)
                ),
            )

        camera_datasets = write_camera_data(options.footage, directory, options.episodes) if options.footage else {}
        compare_checks({"RLDS": rlds_directory, "D4RL, gzip": flat_file} | camera_datasets)

        print_header("Copying the RLDS dataset between directories", "Time")
        print_row("`cp -r`, with no checksums", time_command(["cp", "-r", rlds_directory, copy_directory]))
        print_row(
            "`cp -r`, then `sha256sum`",
            time_command(["sh", "-c", 'cp -r "$0" "$1" && sha256sum "$1"/*/*-*', rlds_directory, copy_directory]),
        )
        print_row("`push`", time_command(build_cli_command("push", rlds_directory, copy_directory)))
        print_row("`pull`", time_command(build_cli_command("pull", directory / "shared", copy_directory)))


if __name__ == "__main__":
    main()
