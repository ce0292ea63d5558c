"""Loading shuffled batches from RLDS, compared with tf.data pipelines, the rlds library and Octo's image pipeline.

Each rate is measured after the first batch. A step's reward is its episode number, which is used to count the distinct
episodes in each batch.
"""

import argparse
import importlib.util
import itertools
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import psutil

import rlds_builders as rb
from benchmarks.harness import create_temporary_directory, print_header, print_row
from benchmarks.images import generate_camera_frames

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

BATCH_SIZE = 256
WINDOW_SIZE = 20
EPISODE_STEPS = 1000
_SHUFFLE_BUFFER_SIZE = 10_000
_IMAGE_BATCH_SIZE = 64
_IMAGE_EPISODE_STEPS = 50


@dataclass(frozen=True)
class LoaderMeasurement:
    samples_per_second: float
    first_batch_seconds: float
    distinct_episode_count: float  # The mean per batch.


def write_steps(directory: Path, step_count: int) -> Path:
    """Write `step_count` steps of ten float32 and bool fields with HalfCheetah's shapes, encoded as TFDS does."""
    rng, episode_count = np.random.default_rng(0), step_count // EPISODE_STEPS
    states = rng.standard_normal((episode_count, EPISODE_STEPS + 1, 17), np.float32)
    with h5py.File(directory / "steps.hdf5", "w") as file:
        file["observations"], file["next_observations"] = (
            rows.reshape(-1, 17) for rows in (states[:, :-1], states[:, 1:])
        )
        for key, shape in {"actions": (6,), "infos/qpos": (9,), "infos/qvel": (9,), "infos/log_prob": ()}.items():
            file[key] = rng.standard_normal((episode_count * EPISODE_STEPS, *shape), np.float32)
        file["rewards"] = np.repeat(np.arange(episode_count, dtype=np.float32), EPISODE_STEPS)
        file["terminals"] = np.zeros(episode_count * EPISODE_STEPS, bool)
    return rb.convert(directory / "steps.hdf5", directory / "steps", horizon=EPISODE_STEPS).path


def load_tfds_episodes(path: Path, **options: Any) -> Any:
    import tensorflow_datasets as tfds

    return tfds.builder_from_directory(path).as_dataset(split="train", **options)


def time_batches(create_batches: Callable[[], Iterable[Any]], seconds: float) -> LoaderMeasurement:
    start_time = time.perf_counter()
    batches = iter(create_batches())
    sampled_rewards = [np.asarray(next(batches)["reward"]).copy()]
    first_batch_time, batch_count = time.perf_counter(), 0
    while time.perf_counter() - first_batch_time < seconds:
        batch_count += 1
        batch = next(batches)
        if batch_count % 100 == 0:
            sampled_rewards.append(np.asarray(batch["reward"]).copy())
    samples_per_second = batch_count * len(sampled_rewards[0]) / (time.perf_counter() - first_batch_time)
    distinct_counts = [len(np.unique(rewards.reshape(len(rewards), -1)[:, -1])) for rewards in sampled_rewards]
    return LoaderMeasurement(samples_per_second, first_batch_time - start_time, float(np.mean(distinct_counts)))


def report_rate(name: str, rate: LoaderMeasurement, baseline: LoaderMeasurement | None = None) -> LoaderMeasurement:
    ratio = f"{rate.samples_per_second / baseline.samples_per_second:.1f}x" if baseline else ""
    print_row(
        name,
        f"{rate.samples_per_second:,.0f}",
        ratio,
        f"{rate.distinct_episode_count:.0f}",
        f"{rate.first_batch_seconds:.2f} s",
    )
    return rate


def report_adapters(name: str, create_batches: Callable[[], Any], seconds: float, baseline: LoaderMeasurement) -> None:
    report_rate(f"{name}, NumPy", time_batches(create_batches, seconds), baseline)
    report_rate(f"{name}, tf.data", time_batches(lambda: create_batches().to_tf(), seconds), baseline)
    if importlib.util.find_spec("torch"):
        from torch.utils.data import DataLoader

        report_rate(
            f"{name}, PyTorch", time_batches(lambda: DataLoader(create_batches().to_torch(), None), seconds), baseline
        )


def start_table(title: str) -> None:
    print_header(title, "Samples/s", "Ratio", "Episodes per batch", "First batch")


def build_tfds_pipelines(path: Path) -> dict[str, Callable[[], Any]]:
    import tensorflow as tf
    import tensorflow_datasets as tfds

    def load_episodes(**options: Any) -> Any:
        return load_tfds_episodes(path, shuffle_files=True, **options).repeat()

    step_pipelines = {
        "flat_map + shuffle": lambda: load_episodes().flat_map(lambda episode: episode["steps"]),
        "SkipDecoding + unbatch": lambda: (
            load_episodes(decoders={"steps": tfds.decode.SkipDecoding()})
            .map(lambda episode: episode["steps"])
            .unbatch()
        ),
        "interleave": lambda: load_episodes().interleave(lambda episode: episode["steps"], cycle_length=100),
    }
    buffer_sizes = {"interleave": 4 * BATCH_SIZE}  # Interleaving already mixes the steps.
    return {
        name: lambda name=name: (
            step_pipelines[name]()
            .shuffle(buffer_sizes.get(name, _SHUFFLE_BUFFER_SIZE))
            .batch(BATCH_SIZE)
            .prefetch(tf.data.AUTOTUNE)
        )
        for name in step_pipelines
    }


def compare_tf_rates(path: Path, seconds: float, repeats: int = 9) -> None:
    """Compare tf.data rates in interleaved runs. One repeated batch measures the overhead of TensorFlow's iterator."""
    import tensorflow as tf

    loader = rb.open(path).steps(BATCH_SIZE, epochs=None, seed=0)
    options = loader.to_tf().options()
    factories = {
        "stock interleave": build_tfds_pipelines(path)["interleave"],
        "steps, tf.data": loader.to_tf,
        "one batch repeated": lambda: tf.data.Dataset.from_tensors(next(iter(loader))).repeat().with_options(options),
    }
    run_measurements = [
        [time_batches(create_batches, seconds / 2) for create_batches in factories.values()] for _ in range(repeats)
    ]
    median_measurements = [
        sorted(factory_measurements, key=lambda rate: rate.samples_per_second)[repeats // 2]
        for factory_measurements in zip(*run_measurements, strict=True)
    ]
    start_table(f"Medians of {repeats} runs")
    for name, rate in zip(factories, median_measurements, strict=True):
        report_rate(name, rate, median_measurements[0])


def compare_steps(path: Path, seconds: float) -> None:
    start_table("Steps and transitions")
    baseline_measurements = [
        report_rate(f"stock {name}", time_batches(create_batches, seconds))
        for name, create_batches in build_tfds_pipelines(path).items()
    ]
    baseline = max(baseline_measurements, key=lambda rate: rate.samples_per_second)
    memory_budgets = {"": "1GiB", ", a tenth in memory": compute_memory_budget(path)}
    for method_name, (label, memory) in itertools.product(("steps", "transitions"), memory_budgets.items()):

        def create_loader(method_name: str = method_name, memory: Any = memory) -> Any:
            return getattr(rb.open(path), method_name)(BATCH_SIZE, seed=0, epochs=None, memory=memory)

        report_adapters(f"{method_name}{label}", create_loader, seconds, baseline)


def report_memory(path: Path) -> None:
    loader = rb.open(path).steps(BATCH_SIZE, seed=0, epochs=20, memory=compute_memory_budget(path))
    resident_bytes = [psutil.Process().memory_info().rss for index, _ in enumerate(loader) if index % 10 == 0]
    peak_megabytes = [epoch.max() / 1e6 for epoch in np.array_split(np.array(resident_bytes), 20)]
    print_header(
        f"With a budget of {compute_memory_budget(path) / 1e6:.0f} MB", "Epoch 1", "Epoch 2", "Epoch 10", "Epoch 20"
    )
    print_row("Peak memory of the process", *(f"{peak_megabytes[epoch]:.0f} MB" for epoch in (0, 1, 9, 19)))


def compute_memory_budget(path: Path) -> int:
    """Return a tenth of the size in bytes of the dataset at `path`."""
    return sum(shard.stat().st_size for shard in path.glob("*.tfrecord*")) // 10


def compare_windows(path: Path, seconds: float) -> None:
    import rlds
    import tensorflow as tf

    def create_baseline() -> Any:
        episodes = load_tfds_episodes(path, shuffle_files=True).repeat()
        windows = episodes.flat_map(
            lambda episode: rlds.transformations.batch(episode["steps"], WINDOW_SIZE, 1, drop_remainder=True)
        )
        return windows.shuffle(_SHUFFLE_BUFFER_SIZE).batch(BATCH_SIZE).prefetch(tf.data.AUTOTUNE)

    def create_loader() -> Any:
        return rb.open(path).windows(WINDOW_SIZE, BATCH_SIZE, seed=0, epochs=None)

    start_table(f"Windows of {WINDOW_SIZE}")
    baseline = report_rate("rlds.transformations.batch", time_batches(create_baseline, seconds))
    report_adapters("windows", create_loader, seconds, baseline)


def write_images(directory: Path, frame_count: int) -> Path:
    import imagecodecs
    import tensorflow_datasets as tfds

    rng = np.random.default_rng(0)
    encoded_frames = [
        bytes(imagecodecs.jpeg8_encode(frame, level=95)) for frame in generate_camera_frames((480, 640), seed=0)
    ]
    step_features = {"image": tfds.features.Image(shape=(480, 640, 3), encoding_format="jpeg"), "reward": np.float32}
    features = tfds.features.FeaturesDict({"steps": tfds.features.Dataset(step_features)})
    path = directory / "cameras" / "1.0.0"
    path.mkdir(parents=True)
    identity = tfds.core.DatasetIdentity("cameras", tfds.core.Version("1.0.0"), str(path), "cameras")
    writer = tfds.core.SequentialWriter(tfds.core.DatasetInfo(builder=identity, features=features), 8)
    writer.initialize_splits(["train"])
    for episode_number in range(frame_count // _IMAGE_EPISODE_STEPS):
        frame_indices = rng.integers(len(encoded_frames), size=_IMAGE_EPISODE_STEPS)
        writer.add_examples(
            {
                "train": [
                    {
                        "steps": [
                            {"image": encoded_frames[frame_index], "reward": episode_number}
                            for frame_index in frame_indices
                        ]
                    }
                ]
            }
        )
    writer.close_all()
    return path


def compare_images(path: Path, seconds: float) -> None:
    import tensorflow as tf
    import tensorflow_datasets as tfds

    def decode_step(step: dict[str, Any]) -> dict[str, Any]:
        pixels = tf.io.decode_image(step["image"], expand_animations=False)
        pixels = tf.image.resize(pixels, (224, 224), method="lanczos3", antialias=True)
        return step | {"image": tf.cast(tf.clip_by_value(tf.round(pixels), 0, 255), tf.uint8)}

    def create_octo_pipeline() -> Any:
        episodes = load_tfds_episodes(path, shuffle_files=True, decoders={"steps": tfds.decode.SkipDecoding()}).repeat()
        steps = episodes.map(lambda episode: episode["steps"]).unbatch().shuffle(1000)
        return steps.map(decode_step, tf.data.AUTOTUNE).batch(_IMAGE_BATCH_SIZE).prefetch(1)

    def create_loader() -> Any:
        return rb.open(path).steps(_IMAGE_BATCH_SIZE, seed=0, epochs=None, image_size=(224, 224))

    start_table("480x640 JPEG at 224x224")
    baseline = report_rate("Octo's pipeline", time_batches(create_octo_pipeline, seconds))
    report_adapters("steps", create_loader, seconds, baseline)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000, help="0 skips steps, transitions and windows")
    parser.add_argument("--frames", type=int, default=3000, help="0 skips images")
    parser.add_argument("--seconds", type=float, default=4, help="the duration of each measurement")
    arguments = parser.parse_args()
    with create_temporary_directory() as directory:
        os.environ["XDG_CACHE_HOME"] = str(directory / "cache")
        if arguments.steps:
            path = write_steps(directory, arguments.steps)
            report_memory(path)
            compare_steps(path, arguments.seconds)
            compare_tf_rates(path, arguments.seconds)
            compare_windows(path, arguments.seconds)
        if arguments.frames:
            compare_images(write_images(directory, arguments.frames), arguments.seconds)


if __name__ == "__main__":
    main()
