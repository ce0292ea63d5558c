"""Converting two 480x640 cameras of real footage to and from LeRobot, compared with LeRobot's tools."""

import argparse
import itertools
import json
import os
import shutil
from functools import partial
from pathlib import Path

import av
import h5py
import numpy as np

import rlds_builders as rb
from benchmarks.harness import (
    REPOSITORY_ROOT,
    build_cli_command,
    build_python_command,
    create_temporary_directory,
    measure_interleaved_times,
    measure_memory,
    measure_time,
    print_header,
    print_row,
)
from rlds_builders.episodes import video_quality

CAMERAS = ("top", "wrist")
_BASELINE_SCRIPT = REPOSITORY_ROOT / "benchmarks/peers/lerobot_tools.py"
_TRANSCODE_SCRIPT = REPOSITORY_ROOT / "benchmarks/peers/bare_transcode.py"


def write_demos(footage: Path, directory: Path, episode_count: int, step_count: int) -> Path:
    """Write `footage` as demos in ALOHA's layout. The second camera shows the same footage, mirrored and offset."""

    def iter_frames():
        for video in itertools.cycle(sorted(footage.glob("*.mp4"))):
            with av.open(str(video)) as container:
                yield from (
                    frame.to_ndarray(format="rgb24", height=480, width=640) for frame in container.decode(video=0)
                )

    streams = iter_frames(), (pixels[:, ::-1] for pixels in itertools.islice(iter_frames(), 150, None))
    directory.mkdir()
    array_locations = []
    for episode_number in range(episode_count):
        with h5py.File(directory / f"episode_{episode_number}.hdf5", "w") as file:
            file["action"], file["observations/qpos"] = np.random.default_rng(episode_number).random(
                (2, step_count, 14), "f4"
            )
            for name, stream in zip(CAMERAS, streams, strict=True):
                file[f"observations/images/{name}"] = np.stack(list(itertools.islice(stream, step_count)))
            keys = ["action", "observations/qpos", *(f"observations/images/{name}" for name in CAMERAS)]
            array_locations.append({key: locate_array(file[key]) for key in keys})
    # LeRobot's environment has no h5py, so the baseline memory-maps the same bytes.
    directory.with_suffix(".json").write_text(json.dumps(array_locations))
    return directory


def locate_array(dataset: h5py.Dataset) -> dict[str, object]:
    """Return the arguments of `numpy.memmap` for a contiguous HDF5 dataset."""
    return {"offset": dataset.id.get_offset(), "dtype": dataset.dtype.str, "shape": dataset.shape}


def compute_mean_psnr(demos: Path, output: Path) -> float:
    mean_squared_errors = [
        video_quality.compute_mean_squared_error(*pair)
        for original_episode, converted_episode in zip(rb.open(demos), rb.open(output), strict=True)
        for name in CAMERAS
        for pair in zip(
            *(episode.steps["observation"]["images"][name] for episode in (original_episode, converted_episode)),
            strict=True,
        )
    ]
    return video_quality.compute_psnr(float(np.mean(mean_squared_errors)))


def has_same_pixels(expected: rb.Dataset, actual: rb.Dataset) -> bool:
    frames_by_dataset = (
        [episode.steps["observation"]["images"][name] for episode in dataset for name in CAMERAS]
        for dataset in (expected, actual)
    )
    return all(np.array_equal(*pair) for pair in zip(*frames_by_dataset, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("footage", type=Path, help="a directory of .mp4 files")
    parser.add_argument("--lerobot", default=os.environ.get("RLDS_BUILDERS_LEROBOT"), help="a Python with LeRobot")
    parser.add_argument("--episodes", type=int, default=10)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    with create_temporary_directory() as directory:
        demos = write_demos(options.footage, directory / "demos", options.episodes, options.steps)
        output, baseline_output, video_path, jpeg_path = (
            directory / name for name in ("ours", "theirs", "video", "jpeg")
        )
        clear_output, clear_baseline_output = (
            partial(shutil.rmtree, path, ignore_errors=True) for path in (output, baseline_output)
        )

        def compare_commands(
            title: str, command: list[object], baseline_command: list[object], baseline_name: str
        ) -> None:
            measurement, baseline_measurement = measure_interleaved_times(
                [(command, clear_output), (baseline_command, clear_baseline_output)], options.repeats
            )
            print_row(
                title,
                f"{measurement.seconds:.1f} s",
                f"{baseline_name}: {baseline_measurement.seconds:.1f} s",
                f"{baseline_measurement.seconds / measurement.seconds:.2f}",
            )

        print_header("Operation", "rlds-builders", "Baseline", "Ratio")
        video_command = build_cli_command("convert", demos, output, "--to", "lerobot", "--fps", 30, "--images", "video")
        compare_commands(
            "HDF5 to AV1",
            video_command,
            [options.lerobot, _BASELINE_SCRIPT, "video", demos, baseline_output],
            "streaming writer",
        )
        extra_results = {"PSNR, dB": [round(compute_mean_psnr(demos, path), 2) for path in (output, baseline_output)]}
        baseline_output.rename(video_path)
        clear_output()
        extra_results["peak MB"] = [round(measure_memory(video_command).peak_megabytes)]

        measure_time(build_cli_command("convert", demos, jpeg_path, "--images", "jpeg"))
        images_command = build_cli_command("convert", jpeg_path, output, "--to", "lerobot", "--fps", 30)
        compare_commands(
            "JPEG to images",
            images_command,
            [options.lerobot, _BASELINE_SCRIPT, "image", demos, baseline_output],
            "image writer",
        )

        remaining_split = f"train[{options.episodes // 10}:]"
        remove_command = build_cli_command("filter", video_path, output, "--to", "lerobot", "--split", remaining_split)
        compare_commands(
            "Remove a tenth",
            remove_command,
            [options.lerobot, _BASELINE_SCRIPT, "delete", video_path, baseline_output],
            "delete_episodes",
        )
        extra_results["same pixels"] = [has_same_pixels(rb.open(video_path, split=remaining_split), rb.open(output))]

        # LeRobot re-encodes only the video files that contain a removed episode, so it is faster with many small files.
        large_dataset = rb.convert(rb.merge([video_path] * 3), directory / "larger", to="lerobot").path
        remove_command = build_cli_command(
            "filter", large_dataset, output, "--to", "lerobot", "--split", f"train[{3 * options.episodes // 10}:]"
        )
        baseline_remove_command = [options.lerobot, _BASELINE_SCRIPT, "delete", large_dataset, baseline_output]
        compare_commands(
            "Remove a tenth, 3x the episodes in 16 files", remove_command, baseline_remove_command, "delete_episodes"
        )

        jpeg_command = build_cli_command("convert", video_path, output, "--images", "jpeg")
        compare_commands(
            "AV1 to JPEG RLDS",
            jpeg_command,
            build_python_command(_TRANSCODE_SCRIPT, video_path, baseline_output),
            "bare codecs",
        )
        print(json.dumps(extra_results))


if __name__ == "__main__":
    main()
