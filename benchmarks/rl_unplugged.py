"""Process time of converting RL Unplugged episode files to RLDS, compared with TFDS's builders without Beam."""

import argparse
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import imagecodecs
import numpy as np
from tensorflow_datasets.proto import tf_example_pb2
from zlib_ng import gzip_ng

from benchmarks.harness import (
    build_cli_command,
    build_python_command,
    create_temporary_directory,
    measure_memory,
    measure_time,
    print_header,
    print_row,
)
from rlds_builders.building.process_pool import map_in_processes
from rlds_builders.formats.shard_names import format_shard_name
from rlds_builders.rlds import tfrecord

_EPISODE_STEPS = 1000
_BASELINE_SCRIPT = """
import sys
import tensorflow_datasets as tfds

name, prefix, shards, data_dir = sys.argv[1:]
builder = tfds.builder(name, data_dir=data_dir)
builder.get_file_prefix, builder.num_shards = lambda: prefix, lambda: int(shards)
builder._generate_examples = lambda paths: (
    example for path in paths["file_paths"] for example in builder.generate_examples_one_file(path)
)
builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
"""

EpisodeGenerator = Callable[[int], Iterator[dict]]


def generate_cheetah_episodes(shard: int) -> Iterator[dict]:
    rng, row_count = np.random.default_rng(shard), _EPISODE_STEPS + 1
    while True:
        yield {
            "observation/position": rng.standard_normal(row_count * 8),
            "observation/velocity": rng.standard_normal(row_count * 9),
            "action": np.r_[rng.uniform(-1, 1, (row_count - 1) * 6), np.zeros(6)],
            "reward": np.r_[np.nan, rng.random(row_count - 1)],
            "discount": np.r_[np.nan, np.ones(row_count - 1)],
            "step_type": np.r_[0, np.ones(row_count - 2), 2],
            "episode_id": rng.integers(2**63, size=1),
            "timestamp": rng.integers(2**40, size=1),
        }


def generate_atari_episodes(shard: int) -> Iterator[dict]:
    """Yield episodes of horizontally moving sprites. Each PNG frame is about 1 kB, as in the Asterix dataset."""
    rng = np.random.default_rng(shard)
    sprites, x_offsets = rng.integers(256, size=(8, 6, 11)), rng.integers(73, size=8)
    frames = []
    for _ in range(_EPISODE_STEPS):
        frame = np.zeros((84, 84), np.uint8)
        frame[10::8] = 110
        x_offsets = (x_offsets + rng.integers(3, size=8)) % 73
        for sprite_index, (sprite, x_offset) in enumerate(zip(sprites, x_offsets, strict=True)):
            frame[11 + 8 * sprite_index : 17 + 8 * sprite_index, x_offset : x_offset + 11] = sprite
        frames.append(bytes(imagecodecs.png_encode(frame)))
    for index in range(2**62):
        rewards = (rng.random(_EPISODE_STEPS) < 0.05) * 1.0
        yield {
            "observations": frames,
            "actions": rng.integers(9, size=_EPISODE_STEPS),
            **dict.fromkeys(("unclipped_rewards", "clipped_rewards"), rewards),
            "discounts": np.r_[np.ones(_EPISODE_STEPS - 1), 0],
            **dict.fromkeys(("episode_return", "clipped_episode_return"), rewards.sum(keepdims=True)),
            "episode_idx": np.array([index]),
            "checkpoint_idx": np.array([shard]),
        }


def write_shard(
    shard: int, prefix: Path, shard_count: int, generate_episodes: EpisodeGenerator, episode_count: int
) -> None:
    with gzip_ng.open(format_shard_name(str(prefix), shard, shard_count), "wb") as file:
        for episode in islice(generate_episodes(shard), episode_count):
            example = tf_example_pb2.Example()
            for key, values in episode.items():
                feature = example.features.feature[key]
                if isinstance(values, list):
                    feature.bytes_list.value[:] = values
                else:
                    (feature.float_list if values.dtype.kind == "f" else feature.int64_list).value[:] = values.tolist()
            record = example.SerializeToString()
            tfrecord.write_record(file, [record], len(record))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--shards", type=int, default=4)
    parser.add_argument("--only", choices=["control", "atari"], default="")
    arguments = parser.parse_args()
    shard_count = arguments.shards
    episode_count = max(1, arguments.steps // _EPISODE_STEPS // shard_count)
    cases = [
        ("Control Suite", "rlu_control_suite/cheetah_run", generate_cheetah_episodes),
        ("Atari", "rlu_atari/Asterix_run_1", generate_atari_episodes),
    ]
    print_header("Data", "Gzip", "Baseline", "`convert`", "Ratio", "`build`", "Ratio", "Peak memory of `convert`")
    for title, name, generate_episodes in (row for row in cases if arguments.only in row[1]):
        with create_temporary_directory() as directory:
            prefix, output_directory = directory / "input" / "train", directory / "out"
            prefix.parent.mkdir()
            write_numbered_shard = partial(
                write_shard,
                prefix=prefix,
                shard_count=shard_count,
                generate_episodes=generate_episodes,
                episode_count=episode_count,
            )
            list(map_in_processes(write_numbered_shard, range(shard_count), 2))
            clear_output = partial(shutil.rmtree, output_directory, ignore_errors=True)
            convert_command = build_cli_command("convert", prefix.parent, output_directory / "data")
            build_command = build_cli_command(
                "build", f"rb_{name}", "--source", prefix.parent, "--data-dir", output_directory
            )
            peak_megabytes = measure_memory(convert_command).peak_megabytes
            durations = [measure_time(command, 3, clear_output).seconds for command in (convert_command, build_command)]
            baseline_seconds = measure_time(
                build_python_command("-c", _BASELINE_SCRIPT, name, prefix, shard_count, output_directory),
                setup=clear_output,
            ).seconds
            print_row(
                f"{title}, {episode_count * shard_count * _EPISODE_STEPS:,} steps in {shard_count} shards",
                f"{sum(file.stat().st_size for file in prefix.parent.iterdir()) / 1e6:.0f} MB",
                f"{baseline_seconds:.1f} s",
                *(
                    cell
                    for command_seconds in durations
                    for cell in (f"{command_seconds:.2f} s", f"{baseline_seconds / command_seconds:.1f}x")
                ),
                f"{peak_megabytes:.0f} MB",
            )


if __name__ == "__main__":
    main()
