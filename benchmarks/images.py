"""Converting camera demos to RLDS, compared with a plain TFDS builder: `python -m benchmarks.images [--scale 0.2]`."""

import argparse
import shutil
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

from benchmarks import harness

CAMERAS = ("cam_high", "cam_low", "cam_left_wrist", "cam_right_wrist")
# Frame size, codec, episode count and steps per episode. Every episode has two cameras.
CASES = [
    ((128, 128), "png", 20, 100),
    ((128, 128), "jpeg", 20, 150),
    ((480, 640), "png", 4, 50),
    ((480, 640), "jpeg", 8, 200),
]
_DISTINCT_FRAME_COUNT = 40


def generate_camera_frames(size: tuple[int, int], seed: int) -> np.ndarray:
    """Return frames of `size` that pan over shaded objects with sharp edges, texture and sensor noise."""
    rng = np.random.default_rng(seed)
    height, width = size[0], size[1] + _DISTINCT_FRAME_COUNT

    def generate_smooth_noise(grid_size: int, channel_count: int) -> np.ndarray:
        coarse_layers = (Image.fromarray(rng.random((grid_size, grid_size), np.float32)) for _ in range(channel_count))
        return np.stack([layer.resize((width, height), Image.Resampling.BICUBIC) for layer in coarse_layers], axis=-1)

    base_image = 60 + 120 * generate_smooth_noise(4, 3)
    for _ in range(12):
        top_row, left_column = rng.integers(height), rng.integers(width)
        base_image[
            top_row : top_row + rng.integers(height // 3), left_column : left_column + rng.integers(width // 3)
        ] = rng.uniform(20, 230, 3)
    base_image = base_image * (0.7 + 0.3 * generate_smooth_noise(6, 1)) + 12 * generate_smooth_noise(height // 6, 1)
    crops = (base_image[:, left_column : left_column + size[1]] for left_column in range(_DISTINCT_FRAME_COUNT))
    return np.stack(
        [np.clip(crop + 2 * rng.standard_normal(crop.shape, np.float32), 0, 255).astype(np.uint8) for crop in crops]
    )


def write_demos(directory: Path, size: tuple[int, int], episode_count: int, step_count: int, camera_count: int) -> Path:
    """Write `episode_count` HDF5 files to `directory`, in the layout of ALOHA's recorder."""
    directory.mkdir()
    rng = np.random.default_rng(0)
    camera_frames_by_name = {
        name: generate_camera_frames(size, seed) for seed, name in enumerate(CAMERAS[:camera_count])
    }
    for episode_number in range(episode_count):
        with h5py.File(directory / f"episode_{episode_number}.hdf5", "w") as file:
            for key in ("action", "observations/qpos"):
                file[key] = rng.standard_normal((step_count, 14), np.float32)
            for name, frames in camera_frames_by_name.items():
                key, shape = f"observations/images/{name}", (*size, 3)
                dataset = file.create_dataset(key, (step_count, *shape), np.uint8, chunks=(1, *shape))
                for start in range(0, step_count, len(frames)):
                    dataset[start : start + len(frames)] = frames[: step_count - start]
    return directory


def build_baseline_dataset(demos: Path, data_dir: Path, codec: str) -> None:
    """Convert `demos` with a typical TFDS builder. TFDS and rlds-builders both use JPEG quality 95 and 4:2:0 chroma."""
    import tensorflow_datasets as tfds

    with h5py.File(demos / "episode_0.hdf5") as file:
        shapes = {name: camera.shape[1:] for name, camera in file["observations/images"].items()}

    class BaselineDemoBuilder(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            vector, flag = tfds.features.Tensor(shape=(14,), dtype=np.float32), np.bool_
            cameras = {name: tfds.features.Image(shape=shape, encoding_format=codec) for name, shape in shapes.items()}
            step = {"observation": {"qpos": vector, **cameras}, "action": vector, "is_first": flag, "is_last": flag}
            features = tfds.features.FeaturesDict({"steps": tfds.features.Dataset(step)})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            for path in sorted(demos.iterdir()):
                with h5py.File(path) as file:
                    actions = file["action"][()]
                    observations = {name: camera[()] for name, camera in file["observations/images"].items()}
                    observations["qpos"] = file["observations/qpos"][()]
                episode_steps = [
                    {"observation": {key: column[step_index] for key, column in observations.items()}, "action": action}
                    | {"is_first": step_index == 0, "is_last": step_index == len(actions) - 1}
                    for step_index, action in enumerate(actions)
                ]
                yield path.name, {"steps": episode_steps}

    config = tfds.download.DownloadConfig(try_download_gcs=False)
    BaselineDemoBuilder(data_dir=data_dir).download_and_prepare(download_config=config)


def sum_shard_bytes(directory: Path) -> int:
    return sum(shard.stat().st_size for shard in directory.rglob("*.tfrecord-*"))


def compare_conversion(size: tuple[int, int], codec: str, episode_count: int, step_count: int) -> None:
    with harness.create_temporary_directory() as directory:
        demos = write_demos(directory / "demos", size, episode_count, step_count, camera_count=2)
        baseline_measurement = harness.measure_time(
            harness.build_python_command("-m", "benchmarks.images", "--peer", demos, directory / "peer", codec)
        )
        measurement = harness.measure_time(
            harness.build_cli_command("convert", demos, directory / "ours", "--images", codec),
            repeats=3,
            setup=lambda: shutil.rmtree(directory / "ours", ignore_errors=True),
        )
        harness.print_row(
            "{}×{}".format(*size),  # noqa: RUF001
            codec.upper(),
            f"{2 * episode_count * step_count:,}",
            f"{baseline_measurement.seconds:.1f} s",
            f"{measurement.seconds:.1f} s",
            f"{baseline_measurement.seconds / measurement.seconds:.1f}",
            f"{sum_shard_bytes(directory / 'ours') / sum_shard_bytes(directory / 'peer') - 1:+.1%}",
        )


def measure_long_episode(step_count: int) -> None:
    harness.print_header("One episode, four cameras at 480 by 640", "Raw", "Stored", "Time", "Peak memory")
    with harness.create_temporary_directory() as directory:
        demos = write_demos(directory / "demos", (480, 640), 1, step_count, camera_count=4)
        measurement = harness.measure_memory(
            harness.build_cli_command("convert", demos, directory / "ours", "--images", "jpeg")
        )
        sizes = (sum(file.stat().st_size for file in demos.iterdir()), sum_shard_bytes(directory / "ours"))
        cells = (
            *(f"{size / 1e6:,.0f} MB" for size in sizes),
            f"{measurement.seconds:.1f} s",
            f"{measurement.peak_megabytes:,.0f} MB",
        )
        harness.print_row(f"{step_count:,} steps to JPEG", *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the steps of every episode")
    parser.add_argument("--only", choices=["png", "jpeg", "memory"])
    parser.add_argument("--peer", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peer:
        build_baseline_dataset(Path(arguments.peer[0]), Path(arguments.peer[1]), arguments.peer[2])
        return
    if cases := [case for case in CASES if arguments.only in (None, case[1])]:
        harness.print_header("Frames", "Codec", "Count", "Plain TFDS", "rlds-builders", "Speedup", "Size")
    for size, codec, episode_count, step_count in cases:
        compare_conversion(size, codec, episode_count, max(1, round(step_count * arguments.scale)))
    if arguments.only in (None, "memory"):
        measure_long_episode(max(1, round(1000 * arguments.scale)))


if __name__ == "__main__":
    main()
