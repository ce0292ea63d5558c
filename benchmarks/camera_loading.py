"""Loading shuffled batches of 32 at 224x224 from two 480x640 cameras, compared with `LeRobotDataset`.

Each row runs in a new process, on real footage. The decoder limit is the rate of a minimal loop that decodes and
resizes the same frames on all cores.
"""

import argparse
import itertools
import json
import os
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil

import rlds_builders as rb
from benchmarks.harness import (
    REPOSITORY_ROOT,
    build_cli_command,
    build_python_command,
    create_temporary_directory,
    measure_time,
    print_header,
    print_row,
)
from benchmarks.lerobot import CAMERAS, write_demos
from rlds_builders.episodes import image_resize
from rlds_builders.threads import count_usable_cores, map_in_threads

BATCH_SIZE = 32
IMAGE_SIZE = (224, 224)
_BASELINE_DIRECTORY = REPOSITORY_ROOT / "benchmarks/peers"


def measure_loader(path: str, memory: str, batch_count: int) -> dict[str, float]:
    start_time = time.perf_counter()
    dataset = rb.open(path)
    fields = ["observation", "action", "episode_id"]
    loader = dataset.steps(BATCH_SIZE, fields=fields, image_size=IMAGE_SIZE, epochs=None, seed=0, memory=memory)
    batch_times, distinct_counts, resident_bytes = [], [], []
    for batch in itertools.islice(loader, batch_count + 1):
        batch_times.append(time.perf_counter())
        resident_bytes.append(psutil.Process().memory_info().rss)
        distinct_counts.append(len(np.unique(batch["episode_id"])))
    intervals, rng = np.diff(batch_times), np.random.default_rng(0)
    step_episodes = np.repeat(np.arange(len(dataset)), loader.stream.epoch_size // len(dataset))
    shuffled_counts = [len(np.unique(rng.choice(step_episodes, BATCH_SIZE, replace=False))) for _ in range(1000)]
    return {
        "rate": BATCH_SIZE / intervals.mean(),
        "first": batch_times[0] - start_time,
        "gap": intervals.max() / np.median(intervals),
        "mixing": np.mean(distinct_counts) / np.mean(shuffled_counts),
        "megabytes": max(resident_bytes) / 1e6,
    }


def measure_decoder_limit(path: Path) -> float:
    """Return the samples per second at which the frames of the dataset at `path` can be decoded and resized."""
    source, camera_path = rb.open(path).source, f"observation/images/{CAMERAS[0]}"
    field = source.schema.steps[camera_path]
    frames = [
        frame
        for batch in source.read(schema=rb.Schema({camera_path: field.as_lazy()}))
        for frame in batch.steps[camera_path]
    ]

    def decode_frames(indices: np.ndarray) -> None:
        for frame in map(frames.__getitem__, indices):
            if isinstance(frame, bytes):
                image_resize.decode_resized_image(frame, field, IMAGE_SIZE)
            else:
                list(frame.frame_reader.fetch_frames(np.array([frame.index]), IMAGE_SIZE))

    start_time, core_count = time.perf_counter(), count_usable_cores()
    list(
        map_in_threads(
            decode_frames, np.array_split(np.random.default_rng(0).permutation(len(frames)), core_count), core_count
        )
    )
    return len(frames) / len(CAMERAS) / (time.perf_counter() - start_time)


def run_json_command(command: list[object]) -> dict[str, float]:
    process = subprocess.run(list(map(str, command)), cwd=REPOSITORY_ROOT, capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(f"The command {command} failed with exit code {process.returncode}:\n{process.stderr[-3000:]}")
    return json.loads(process.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("footage", type=Path, nargs="?", help="a directory of .mp4 files")
    parser.add_argument("--lerobot", default=os.environ.get("RLDS_BUILDERS_LEROBOT"), help="a Python with LeRobot")
    parser.add_argument("--episodes", type=int, default=10)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--batches", type=int, default=36)
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        print(json.dumps(measure_loader(*json.loads(options.job))))
        return
    if not options.footage or not options.lerobot:
        parser.error("pass the footage directory, and a Python interpreter with LeRobot as --lerobot")
    os.environ["HF_HUB_OFFLINE"] = "1"
    with create_temporary_directory() as directory:
        demos_directory = write_demos(options.footage, directory / "demos", options.episodes, options.steps)
        video_path, jpeg_path, large_video_path, large_jpeg_path = (
            directory / name for name in ("video", "jpeg", "more_video", "more_jpeg")
        )
        measure_time([options.lerobot, _BASELINE_DIRECTORY / "lerobot_tools.py", "video", demos_directory, video_path])
        measure_time(build_cli_command("convert", demos_directory, jpeg_path, "--images", "jpeg"))
        rb.convert(rb.merge([rb.open(video_path)] * 10), large_video_path, to="lerobot")
        rb.convert(rb.merge([rb.open(jpeg_path)] * 10), large_jpeg_path)
        os.sync()  # Otherwise the kernel would write back dirty pages during the measurements.

        baseline_rates = run_json_command(
            [options.lerobot, _BASELINE_DIRECTORY / "lerobot_loading.py", video_path, options.batches]
        )
        baseline_rate, decoder_rates = (
            max(baseline_rates.values()),
            {path: measure_decoder_limit(path) for path in (video_path, jpeg_path)},
        )
        print(
            "LeRobotDataset, samples/s by workers:", {workers: round(rate) for workers, rate in baseline_rates.items()}
        )
        print_header(
            *(
                "Data",
                "Samples/s",
                "Ratio to `LeRobotDataset`",
                "Of decoder limit",
                "Distinct episodes, of full shuffle",
            ),
            *("First batch", "Max interval / median", "Peak MB"),
        )
        for title, path, memory, decoder_rate in [
            ("LeRobot's AV1", video_path, "1GiB", decoder_rates[video_path]),
            ("AV1, 10x the data", large_video_path, "1GiB", decoder_rates[video_path]),
            ("JPEG RLDS, in memory", jpeg_path, "1GiB", decoder_rates[jpeg_path]),
            ("JPEG RLDS, read from files", jpeg_path, "10MB", decoder_rates[jpeg_path]),
            ("JPEG RLDS, 10x the data", large_jpeg_path, "1GiB", decoder_rates[jpeg_path]),
            ("HDF5 demos", demos_directory, "1GiB", None),
        ]:
            arguments = json.dumps([str(path), memory, options.batches])
            measurements = run_json_command(build_python_command("-m", "benchmarks.camera_loading", "--job", arguments))
            limit_fraction = f"{measurements['rate'] / decoder_rate:.0%}" if decoder_rate else ""
            rate_cells = f"{measurements['rate']:.0f}", f"{measurements['rate'] / baseline_rate:.1f}", limit_fraction
            latency_cells = f"{measurements['first']:.1f} s", f"{measurements['gap']:.1f}"
            print_row(
                title, *rate_cells, f"{measurements['mixing']:.0%}", *latency_cells, f"{measurements['megabytes']:.0f}"
            )


if __name__ == "__main__":
    main()
