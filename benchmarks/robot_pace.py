"""Latency of recorder calls in a 30 Hz control loop with two 480x640 cameras."""

import argparse
import itertools
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import av
import numpy as np

import rlds_builders as rb
from benchmarks.harness import create_temporary_directory, print_header, print_row

_PERIOD_SECONDS = 1 / 30
_HEIGHT, _WIDTH = 480, 640
_FRAME_COUNT = 150  # Per camera. The frames are repeated in a loop.


def read_video_frames(video: Path) -> list[np.ndarray]:
    with av.open(str(video)) as container:
        frames = itertools.islice(container.decode(video=0), _FRAME_COUNT)
        return [frame.to_ndarray(format="rgb24", height=_HEIGHT, width=_WIDTH) for frame in frames]


def generate_frames(seed: int) -> list[np.ndarray]:
    """Return frames of a moving gradient with sensor noise."""
    noise = np.random.default_rng(seed).integers(0, 12, (_HEIGHT, _WIDTH, 3))
    base_frame = (np.linspace(0, 240, _WIDTH)[:, None] + noise).astype(np.uint8)
    return [np.roll(base_frame, shift, axis=1) for shift in range(_FRAME_COUNT)]


def record_episodes(
    target: Path, cameras: list[list[np.ndarray]], options: argparse.Namespace
) -> dict[str, list[float]]:
    """Record consecutive episodes to `target`, and return the duration in seconds of each call, by method name."""
    durations = defaultdict(list)

    def time_call(call: Callable[..., None], **arguments: Any) -> None:
        start_time = time.perf_counter()
        call(**arguments)
        durations[call.__name__].append(time.perf_counter() - start_time)

    joint_positions, step_count = np.zeros(14, np.float32), round(options.seconds / _PERIOD_SECONDS)
    with rb.EpisodeWriter(target, images=options.images) as writer:
        deadline = time.perf_counter()
        for _ in range(options.episodes):
            for step_index in range(step_count + 1):
                top_frame, wrist_frame = (frames[step_index % len(frames)] for frames in cameras)
                observation = {"top": top_frame, "wrist": wrist_frame, "state": joint_positions}
                if step_index < step_count:
                    time_call(writer.add_step, observation=observation, action=joint_positions, reward=0.0)
                else:
                    time_call(writer.end_episode, final_observation=observation, truncated=True, wait=options.wait)
                deadline = max(deadline + _PERIOD_SECONDS, time.perf_counter())
                time.sleep(max(0, deadline - time.perf_counter()))
                # A background thread that holds the GIL also delays the loop between calls.
                durations["wake-up delay"].append(time.perf_counter() - deadline)
    assert [len(episode) for episode in rb.open(target)] == [step_count + 1] * options.episodes
    return durations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "footage",
        nargs="?",
        type=Path,
        help="a directory with at least two .mp4 files; by default, frames are generated",
    )
    parser.add_argument("--episodes", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=20, help="the length of an episode")
    parser.add_argument("--images", choices=("jpeg", "png"), default="jpeg")
    parser.add_argument("--wait", action="store_true", help="end episodes with wait=True, to compare")
    options = parser.parse_args()
    videos = sorted(options.footage.glob("*.mp4"))[:2] if options.footage else []
    if options.footage and len(videos) < 2:
        parser.error(f"expected two .mp4 files in {options.footage}, found {len(videos)}")
    with create_temporary_directory() as directory:
        durations = record_episodes(
            directory / "robot", [*map(read_video_frames, videos)] or [generate_frames(0), generate_frames(1)], options
        )
    print_header("Event", "Count", "Median, ms", "Max, ms", f"Over {_PERIOD_SECONDS * 1000:.1f} ms")
    for name, event_durations in sorted(durations.items()):
        overrun_count = sum(duration > _PERIOD_SECONDS for duration in event_durations)
        print_row(
            name,
            len(event_durations),
            f"{np.median(event_durations) * 1000:.1f}",
            f"{max(event_durations) * 1000:.1f}",
            overrun_count,
        )


if __name__ == "__main__":
    main()
