"""Process time of trimming the idle steps of a JPEG dataset, compared with copying its files."""

import argparse
import os
import shutil
from pathlib import Path

import numpy as np

import rlds_builders as rb
from benchmarks.harness import (
    build_cli_command,
    create_temporary_directory,
    measure_interleaved_times,
    print_header,
    print_row,
)
from benchmarks.lerobot import CAMERAS, write_demos

_STEP_COUNT, _IDLE_STEP_COUNT = 120, 10


def add_idle_steps(episode: rb.Episode) -> rb.Episode:
    """Return `episode` with an arm trajectory that is constant in the first and last steps."""
    clipped_step_indices = np.clip(np.arange(_STEP_COUNT), _IDLE_STEP_COUNT - 1, _STEP_COUNT - _IDLE_STEP_COUNT - 1)[
        :, None
    ]
    pose = np.sin(clipped_step_indices / 40 + np.arange(14), dtype=np.float32)
    episode.steps["action"] = episode.steps["observation"]["qpos"] = pose
    return episode


def read_encoded_images(episode: rb.Episode) -> list[list[bytes]]:
    return [episode.steps["observation"]["images"][name].encoded.tolist() for name in CAMERAS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("footage", type=Path, help="a directory of .mp4 files")
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with create_temporary_directory() as directory:
        demos_directory = write_demos(arguments.footage, directory / "demos", 2, _STEP_COUNT)
        seed_conversion = rb.convert(rb.open(demos_directory).map(add_idle_steps), directory / "two", images="jpeg")
        source = rb.convert(rb.merge([seed_conversion] * (arguments.episodes // 2)), directory / "source").path.parent
        output_directory = directory / "out"
        dataset_megabytes = sum(file.stat().st_size for file in source.rglob("*") if file.is_file()) / 1e6

        def clear_output() -> None:
            shutil.rmtree(output_directory, ignore_errors=True)
            os.sync()

        commands = [
            ["cp", "-r", source, output_directory],
            build_cli_command("convert", source, output_directory, "--trim-idle"),
        ]
        copy_seconds, trim_seconds = (
            measurement.seconds
            for measurement in measure_interleaved_times(
                [(command, clear_output) for command in commands], arguments.repeats
            )
        )
        are_frames_identical = all(
            [camera[_IDLE_STEP_COUNT:-_IDLE_STEP_COUNT] for camera in read_encoded_images(original_episode)]
            == read_encoded_images(trimmed_episode)
            for original_episode, trimmed_episode in zip(rb.open(source), rb.open(output_directory), strict=True)
        )
    print_header("Operation", "Data", "`cp -r`", "rlds-builders", "Ratio to copy", "Identical JPEG bytes")
    data_label = f"{dataset_megabytes:,.0f} MB of JPEG"
    print_row(
        "--trim-idle",
        data_label,
        f"{copy_seconds:.2f} s",
        f"{trim_seconds:.2f} s",
        f"{trim_seconds / copy_seconds:.1f}",
        "yes" if are_frames_identical else "no",
    )


if __name__ == "__main__":
    main()
