"""Process time of converting Envlogger logs to RLDS and back, compared with TFDS's `envlogger_reader`."""

import argparse
import os
import shutil
from pathlib import Path

from benchmarks.harness import (
    build_cli_command,
    build_python_command,
    create_temporary_directory,
    measure_memory,
    measure_time,
    print_header,
    print_row,
)

# Records with Envlogger's default options. Each step has 17 floats, and a camera frame if `side` is not 0.
_RECORDER_SCRIPT = """
import os, sys
import dm_env, envlogger, numpy as np
from dm_env import specs

np.unicode_ = np.str_  # Envlogger 1.2 uses this alias, which NumPy 2 removed.
directory, (steps, episode_steps, side) = sys.argv[1], map(int, sys.argv[2:])
rng = np.random.default_rng(0)
scene = (np.add.outer(np.arange(side), np.arange(side))[..., None] * [1, 2, 3] % 250).astype(np.uint8)

class RandomEnvironment(dm_env.Environment):
    def make_observation(self):
        state = rng.standard_normal(17, np.float32)
        return {"state": state, "pixels": scene + rng.integers(4, size=scene.shape, dtype=np.uint8)} if side else state
    def reset(self):
        self.remaining_steps = episode_steps - 1
        return dm_env.restart(self.make_observation())
    def step(self, action):
        self.remaining_steps -= 1
        make_time_step = dm_env.transition if self.remaining_steps else dm_env.truncation
        return make_time_step(rng.random(), self.make_observation())
    def observation_spec(self):
        state = specs.Array((17,), np.float32)
        return {"state": state, "pixels": specs.Array(scene.shape, np.uint8)} if side else state
    def action_spec(self):
        return specs.Array((6,), np.float32)

os.makedirs(directory)
with envlogger.EnvLogger(RandomEnvironment(), data_directory=directory) as env:
    for _ in range(steps):
        env.step(rng.standard_normal(6, np.float32))
"""
_BASELINE_SCRIPT = """
import sys
import envlogger, numpy as np, tensorflow_datasets as tfds
from tensorflow_datasets.rlds import envlogger_reader

class LogBuilder(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    def _info(self):
        side, state = int(sys.argv[3]), tfds.features.Tensor(shape=(17,), dtype=np.float32)
        steps = {
            "observation": {"state": state, "pixels": tfds.features.Image(shape=(side, side, 3))} if side else state,
            "action": tfds.features.Tensor(shape=(6,), dtype=np.float32),
            **dict.fromkeys(["reward", "discount"], np.float64),
            **dict.fromkeys(["is_first", "is_last", "is_terminal"], np.bool_),
        }
        features = tfds.features.FeaturesDict({"steps": tfds.features.Dataset(steps)})
        return tfds.core.DatasetInfo(builder=self, features=features)
    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples()}
    def _generate_examples(self):
        with envlogger.Reader(sys.argv[1]) as reader:
            yield from enumerate(envlogger_reader.generate_episodes(reader))

LogBuilder.pkg_dir_path = tfds.core.Path(sys.argv[1])  # TFDS cannot infer it for a script.
config = tfds.download.DownloadConfig(try_download_gcs=False)
LogBuilder(data_dir=sys.argv[2]).download_and_prepare(download_config=config)
"""


def record_log(directory: Path, step_count: int, episode_length: int, image_side: int = 0) -> Path:
    measure_time(build_python_command("-c", _RECORDER_SCRIPT, directory, step_count, episode_length, image_side))
    return directory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--episode-steps", type=int, default=1000)
    parser.add_argument("--image-side", type=int, default=0, help="adds a square camera frame to each step")
    parser.add_argument("--actors", type=int, default=5, help="peak memory is also measured on this many copies")
    arguments = parser.parse_args()
    with create_temporary_directory() as directory:
        log_directory = record_log(directory / "log", arguments.steps, arguments.episode_steps, arguments.image_side)
        output_directory, restored_log = directory / "out", directory / "back"
        convert_command = build_cli_command("convert", log_directory, output_directory / "data")

        def clear_output() -> None:
            shutil.rmtree(output_directory, ignore_errors=True)

        baseline_seconds = measure_time(
            build_python_command("-c", _BASELINE_SCRIPT, log_directory, output_directory, arguments.image_side),
            setup=clear_output,
        ).seconds
        os.environ["NUMBA_CACHE_DIR"] = str(directory / "numba")
        print_header(f"{arguments.steps:,} steps to RLDS", "Baseline", "rlds-builders", "Ratio")
        for title, repeats, options in (
            ("the first run after installing, which compiles", 1, []),
            ("with -o scan=false", 3, ["-o", "scan=false"]),
            ("any later run", 3, []),
        ):
            conversion_seconds = measure_time([*convert_command, *options], repeats, clear_output).seconds
            print_row(
                title,
                f"{baseline_seconds:.1f} s",
                f"{conversion_seconds:.2f} s",
                f"{baseline_seconds / conversion_seconds:.1f}x",
            )

        print_header("RLDS to Envlogger", "Verify")
        measurements = [
            measure_time(build_cli_command("convert", output_directory / "data", restored_log, "--to", "envlogger")),
            measure_time(build_cli_command("verify", log_directory, output_directory / "data")),
        ]
        print_row(*(f"{measurement.seconds:.2f} s" for measurement in measurements))

        for actor_index in range(arguments.actors):
            shutil.copytree(log_directory, directory / "tree" / f"actor_{actor_index}", copy_function=os.link)
        print_header("Steps", "Peak memory, all processes")
        for source, copy_count in ((log_directory, 1), (directory / "tree", arguments.actors)):
            clear_output()
            measurement = measure_memory(build_cli_command("convert", source, output_directory / "data"))
            print_row(
                f"{copy_count * arguments.steps:,}", f"{measurement.peak_megabytes:.0f} MB, {measurement.seconds:.1f} s"
            )


if __name__ == "__main__":
    main()
