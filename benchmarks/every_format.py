"""Process time of every command and loader on every format, to find the slowest combinations."""

import argparse
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import zarr

import rlds_builders as rb
from benchmarks.harness import (
    build_cli_command,
    build_python_command,
    create_temporary_directory,
    measure_time,
    print_header,
    print_row,
)
from benchmarks.lerobot import write_demos
from benchmarks.rl_unplugged import generate_cheetah_episodes, write_shard
from rlds_builders.episodes.schema import flatten_tree
from rlds_builders.formats import registry

_EPISODE_STEPS = 1000
_CAMERA_EPISODE_STEPS = 30
_ONE_EPOCH_SCRIPT = """
import sys
import rlds_builders as rb
dataset = rb.open(sys.argv[1])
for batch in dataset.{}:
    pass
"""
_LOADERS = {"steps": "steps()", "transitions": "transitions()", "windows": "windows(4)"}
_CAMERA_LOADERS = {"steps": "steps(batch_size=32, image_size=(224, 224))"}


def write_halfcheetah(directory: Path, episode_count: int) -> Path:
    """Write an RLDS dataset of `episode_count` episodes with HalfCheetah's shapes, in float32."""
    rng = np.random.default_rng(0)
    with h5py.File(directory / "original.hdf5", "w") as file:
        states = rng.standard_normal((episode_count, _EPISODE_STEPS + 1, 17), np.float32)
        file["observations"], file["next_observations"] = states[:, :-1].reshape(-1, 17), states[:, 1:].reshape(-1, 17)
        row_count = episode_count * _EPISODE_STEPS
        file["actions"], file["rewards"] = rng.random((row_count, 6), np.float32), rng.random(row_count, np.float32)
        file["terminals"] = np.zeros(row_count, bool)
        file["timeouts"] = np.arange(1, row_count + 1) % _EPISODE_STEPS == 0
    return rb.convert(directory / "original.hdf5", directory / "original", fps=50).path


def write_camera_demos(footage: Path, directory: Path, episode_count: int) -> Path:
    """Write an RLDS dataset of `episode_count` episodes with two JPEG cameras."""
    demos = write_demos(footage, directory / "demos", episode_count, _CAMERA_EPISODE_STEPS)
    return rb.convert(demos, directory / "original", images="jpeg", fps=30).path


def write_zarr(original_path: Path, path: Path) -> None:
    """Write `original_path` to `path` in Diffusion Policy's layout: chunks of about 2 MB, and `episode_ends`."""
    episodes = [
        flatten_tree({key: episode.steps[key] for key in ("observation", "action")})
        for episode in rb.open(original_path)
    ]
    root_group = zarr.open_group(path, mode="w", zarr_format=2)
    for key in episodes[0]:
        rows = np.concatenate([np.asarray(episode[key]) for episode in episodes])
        chunk_shape = (max(1, 2**21 // rows[0].nbytes), *rows.shape[1:])
        root_group.create_array(f"data/{key}", data=rows, chunks=chunk_shape)
    root_group.create_array("meta/episode_ends", data=np.cumsum([len(episode["action"]) for episode in episodes]))


def write_rl_unplugged(original_path: Path, path: Path) -> None:
    path.mkdir()
    for shard_number in range(2):
        write_shard(shard_number, path / "train", 2, generate_cheetah_episodes, len(rb.open(original_path)) // 2)


_READ_ONLY_FORMAT_WRITERS = {"zarr": write_zarr, "rl-unplugged": write_rl_unplugged}


def build_commands(dataset_path: Path, output: Path, loaders: dict[str, str]) -> dict[str, list[object]]:
    return {
        "convert": build_cli_command("convert", dataset_path, output / "all"),
        "verify": build_cli_command("verify", dataset_path, output / "all"),
        "check": build_cli_command("check", dataset_path),
        "inspect": build_cli_command("inspect", dataset_path),
        "stats": build_cli_command("stats", dataset_path),
        "filter": build_cli_command("filter", dataset_path, output / "half", "--sample", 0.5),
        "split": build_cli_command("split", dataset_path, output / "split", "train=50%", "val=50%"),
        "merge": build_cli_command("merge", dataset_path, dataset_path, output / "twice"),
        "append": build_cli_command("append", dataset_path, output / "all"),
    } | {
        name: build_python_command("-c", _ONE_EPOCH_SCRIPT.format(call), dataset_path) for name, call in loaders.items()
    }


def time_format(format: registry.Format, original_path: Path, directory: Path, loaders: dict[str, str]) -> None:
    dataset_path, cache_directory = directory / ("data-v0" if "minari" in format.name else "data"), directory / "cache"
    os.environ["XDG_CACHE_HOME"] = str(cache_directory)

    def time_command(command: list[object]) -> str:
        shutil.rmtree(cache_directory, ignore_errors=True)
        return f"{measure_time(command).seconds:.1f}"

    if format.sink:
        export_time = time_command(build_cli_command("convert", original_path, dataset_path, "--to", format.name))
    else:
        export_time = ""
        _READ_ONLY_FORMAT_WRITERS[format.name](original_path, dataset_path)
    print_row(
        f"`{format.name}`",
        export_time,
        *map(time_command, build_commands(dataset_path, directory / "out", loaders).values()),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--footage", type=Path, help="a directory of .mp4 files, to benchmark camera data")
    parser.add_argument("--only", nargs="*", help="the formats to benchmark")
    arguments = parser.parse_args()
    formats = [format for format in registry.iter_formats() if not arguments.only or format.name in arguments.only]
    with create_temporary_directory() as directory:
        if arguments.footage:
            original_path = write_camera_demos(arguments.footage, directory, arguments.steps // _CAMERA_EPISODE_STEPS)
            loaders = _CAMERA_LOADERS
            # The RL Unplugged generator has no robot cameras.
            formats = [format for format in formats if format.name != "rl-unplugged"]
        else:
            original_path, loaders = write_halfcheetah(directory, arguments.steps // _EPISODE_STEPS), _LOADERS
        print_header(f"Seconds for {arguments.steps:,} steps", "export", *build_commands(directory, directory, loaders))
        for format in formats:
            with create_temporary_directory() as format_directory:
                time_format(format, original_path, format_directory, loaders)


if __name__ == "__main__":
    main()
