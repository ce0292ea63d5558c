"""Process time of Minari to RLDS, compared with a plain TFDS builder, and back, compared with Minari's writer.

Run it as `python -m benchmarks.minari`. As a script, this file would shadow the `minari` library.
"""

import argparse
import shutil
from functools import partial
from pathlib import Path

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

_FORMATS = {"hdf5": "minari", "arrow": "minari-arrow"}
_MAX_ARROW_EPISODES = 500  # Minari's Arrow writer lists all files after each episode, so its time is quadratic.
_BUILDER_SCRIPT = """
import sys
import minari
import numpy as np
import tensorflow_datasets as tfds

class MinariBuilder(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    pkg_dir_path = tfds.core.Path(sys.argv[1])

    def _info(self):
        step = {
            "observation": tfds.features.Tensor(shape=(17,), dtype=np.float64),
            "action": tfds.features.Tensor(shape=(6,), dtype=np.float32),
            "reward": np.float64,
            "discount": np.float32,
            **dict.fromkeys(["is_first", "is_last", "is_terminal"], np.bool_),
        }
        features = tfds.features.FeaturesDict({"steps": tfds.features.Dataset(step)})
        return tfds.core.DatasetInfo(builder=self, features=features)

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        for episode in minari.MinariDataset(sys.argv[1] + "/data").iterate_episodes():
            time = np.arange(len(episode) + 1)
            yield int(episode.id), {"steps": {
                "observation": episode.observations,
                "action": np.pad(episode.actions, [(0, 1), (0, 0)]),
                "reward": np.append(episode.rewards, 0),
                "discount": np.append(~episode.terminations, 0).astype(np.float32),
                "is_first": time == 0,
                "is_last": time == len(episode),
                "is_terminal": np.append(False, episode.terminations),
            }}

config = tfds.download.DownloadConfig(try_download_gcs=False)
MinariBuilder(data_dir=sys.argv[2]).download_and_prepare(download_config=config)
"""
# This baseline starts from NumPy arrays, whereas rlds-builders must read RLDS first.
_WRITER_SCRIPT = """
import os, sys
import minari
import numpy as np
from gymnasium.spaces import Box
from minari.data_collector import EpisodeBuffer

arrays, os.environ["MINARI_DATASETS_PATH"], container = dict(np.load(sys.argv[1])), sys.argv[2], sys.argv[3]
episodes = [
    EpisodeBuffer(seed=index, infos={}, **{key: values[index] for key, values in arrays.items()})
    for index in range(len(arrays["rewards"]))
]
spaces = {"observation_space": Box(-np.inf, np.inf, (17,), np.float64), "action_space": Box(-1, 1, (6,))}
minari.create_dataset_from_buffers("data-v0", episodes, data_format=container, **spaces)
"""


def write_arrays(path: Path, episode_count: int, step_count: int) -> Path:
    """Write random arrays with the shapes and dtypes of Minari's HalfCheetah to the npz file `path`."""
    rng = np.random.default_rng(0)
    np.savez(
        path,
        observations=rng.standard_normal((episode_count, step_count + 1, 17)),
        actions=rng.uniform(-1, 1, (episode_count, step_count, 6)).astype(np.float32),
        rewards=rng.standard_normal((episode_count, step_count)),
        terminations=np.zeros((episode_count, step_count), bool),
        truncations=np.tile(np.arange(step_count) == step_count - 1, (episode_count, 1)),
    )
    return path


def clear_directory(directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)


def format_comparison(title: str, baseline_seconds: float, seconds: float) -> tuple[str, ...]:
    return title, f"{baseline_seconds:.2f} s", f"{seconds:.2f} s", f"{baseline_seconds / seconds:.2f}x"


def compare_conversions(directory: Path, episode_count: int, step_count: int) -> None:
    output_directory, minari_root, rlds_directory = directory / "out", directory / "root", directory / "rlds"
    clear_output = partial(clear_directory, output_directory)
    size_label = f"{episode_count:,} episodes of {step_count:,}"
    arrays_file = write_arrays(directory / "arrays.npz", episode_count, step_count)
    measure_time(
        build_python_command("-c", _WRITER_SCRIPT, arrays_file, minari_root, "hdf5"),
        setup=partial(clear_directory, minari_root),
    )
    measure_time(
        build_cli_command("convert", minari_root / "data-v0", rlds_directory),
        setup=partial(clear_directory, rlds_directory),
    )
    measure_time(build_cli_command("convert", rlds_directory, minari_root / "arrow-v0", "--to", "minari-arrow"))
    # Without the export manifest, `arrow-v0` is read like a dataset that Minari wrote.
    (minari_root / "arrow-v0" / "data" / "_rlds_builders").unlink()
    for container, dataset in (("HDF5", minari_root / "data-v0"), ("Arrow", minari_root / "arrow-v0")):
        baseline_seconds = measure_time(
            build_python_command("-c", _BUILDER_SCRIPT, dataset, output_directory), setup=clear_output
        ).seconds
        conversion_seconds = measure_time(
            build_cli_command("convert", dataset, output_directory / "data"), 3, clear_output
        ).seconds
        print_row(*format_comparison(f"{container} to RLDS, {size_label}", baseline_seconds, conversion_seconds))

    writer_commands = [
        build_python_command("-c", _WRITER_SCRIPT, arrays_file, output_directory, "hdf5"),
        build_cli_command("convert", rlds_directory, output_directory / "data-v0", "--to", "minari"),
    ]
    measurements = measure_interleaved_times(
        [(writer_command, clear_output) for writer_command in writer_commands], 9 if episode_count <= 1000 else 3
    )
    print_row(*format_comparison(f"RLDS to HDF5, {size_label}", *(measurement.seconds for measurement in measurements)))
    arrow_count = min(episode_count, _MAX_ARROW_EPISODES)
    baseline_seconds = measure_time(
        build_python_command(
            "-c", _WRITER_SCRIPT, write_arrays(arrays_file, arrow_count, step_count), output_directory, "arrow"
        ),
        setup=clear_output,
    ).seconds
    conversion_seconds = measure_time(
        build_cli_command(
            "convert",
            rlds_directory,
            output_directory / "data-v0",
            "--to",
            "minari-arrow",
            "--split",
            f"train[:{arrow_count}]",
        ),
        3,
        clear_output,
    ).seconds
    print_row(
        *format_comparison(
            f"RLDS to Arrow, {arrow_count:,} episodes of {step_count:,}", baseline_seconds, conversion_seconds
        )
    )


def measure_export_scaling(directory: Path, episode_count: int, step_count: int = 10) -> None:
    rng, row_count = np.random.default_rng(0), episode_count * step_count
    flat_file, rlds_directory, output_directory = directory / "flat.npz", directory / "rlds", directory / "out"
    np.savez(
        flat_file,
        observations=rng.standard_normal((row_count, 17)),
        actions=rng.uniform(-1, 1, (row_count, 6)).astype(np.float32),
        rewards=rng.standard_normal(row_count),
        terminals=np.arange(1, row_count + 1) % step_count == 0,
    )
    measure_time(
        build_cli_command("convert", flat_file, rlds_directory), setup=partial(clear_directory, rlds_directory)
    )
    cells = []
    for format in _FORMATS.values():
        clear_directory(output_directory)
        measurement = measure_memory(
            build_cli_command("convert", rlds_directory, output_directory / "data-v0", "--to", format)
        )
        cells.append(
            f"{measurement.seconds:.1f} s, {measurement.seconds / episode_count * 1e6:.0f} µs each, "
            f"{measurement.peak_megabytes:.0f} MB"
        )
    print_row(f"{episode_count:,}", *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument(
        "--episodes", type=int, default=0, help="only measure how the export scales up to this episode count"
    )
    arguments = parser.parse_args()
    with create_temporary_directory() as directory:
        if arguments.episodes:
            print_header("Episodes of 10 steps", "RLDS to HDF5", "RLDS to Arrow")
            for episode_count in (arguments.episodes // 10, arguments.episodes):
                measure_export_scaling(directory, episode_count)
        else:
            print_header("Operation", "Baseline", "rlds-builders", "Ratio")
            for step_count in (1000, 50):
                compare_conversions(directory, arguments.steps // step_count, step_count)


if __name__ == "__main__":
    main()
