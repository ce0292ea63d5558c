"""CPU time of TFDS pipelines on float64 output, compared with TFDS's float32 build, and of writing ArrayRecord."""

import argparse
import os
import resource
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.d4rl import BASELINE_SCRIPT, write_halfcheetah
from benchmarks.harness import (
    build_cli_command,
    build_python_command,
    create_temporary_directory,
    measure_time,
    print_header,
    print_row,
)

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

BATCH_SIZE = 256
PIPELINES = ("flat_map + shuffle", "SkipDecoding + unbatch", "interleave")
_EPISODE_ROWS = 1000
_VARIANT = "rb_d4rl_mujoco/halfcheetah-random-v2"


def build_pipeline(pipeline: str, builder: Any, with_decoders: bool) -> Any:
    import tensorflow_datasets as tfds

    import rlds_builders as rb

    skip_decoding = tfds.decode.SkipDecoding() if pipeline == "SkipDecoding + unbatch" else None
    decoders = rb.decoders(steps=skip_decoding) if with_decoders else skip_decoding and {"steps": skip_decoding}
    config = tfds.ReadConfig(try_autocache=False)  # TFDS would not cache a dataset of realistic size.
    episodes = builder.as_dataset(split="train", shuffle_files=True, decoders=decoders, read_config=config)
    if skip_decoding:
        steps = episodes.map(lambda episode: episode["steps"]).unbatch().shuffle(10_000)
    elif pipeline == "interleave":
        steps = episodes.interleave(lambda episode: episode["steps"], cycle_length=100).shuffle(4 * BATCH_SIZE)
    else:
        steps = episodes.flat_map(lambda episode: episode["steps"]).shuffle(10_000)
    return steps.batch(BATCH_SIZE)


def measure_steps_per_cpu_second(dataset: Any) -> float:
    start_cpu_time = time.process_time()
    step_count = sum(len(batch["reward"]) for batch in dataset)
    return step_count / (time.process_time() - start_cpu_time)


def measure_child_cpu_seconds(job: Callable[[], object]) -> float:
    """Return the CPU time of the child processes that `job` runs."""
    start_usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    job()
    end_usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return end_usage.ru_utime + end_usage.ru_stime - start_usage.ru_utime - start_usage.ru_stime


def compare_reading(file: Path, directory: Path, repeats: int) -> None:
    import tensorflow_datasets as tfds

    import rlds_builders as rb
    import rlds_builders.catalog

    measure_time(build_python_command("-c", BASELINE_SCRIPT, file, directory / "peer", "tfrecord"))
    (baseline_info,) = (directory / "peer").rglob("dataset_info.json")
    catalog_builder = tfds.builder(_VARIANT, data_dir=directory / "catalog", source=file)
    catalog_builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    exact_builder = tfds.builder_from_directory(rb.convert(file, directory / "exact").path)
    configurations = {
        "TFDS's rounded build": (tfds.builder_from_directory(baseline_info.parent), False),
        "Catalog": (catalog_builder, False),
        "`rb.decoders()`": (exact_builder, True),
        "No decoder": (exact_builder, False),
        "`--float32`": (tfds.builder_from_directory(rb.convert(file, directory / "rounded", float32=True).path), False),
    }
    print_header("Steps per CPU second", *configurations)
    for pipeline in PIPELINES:
        datasets = [build_pipeline(pipeline, *configuration) for configuration in configurations.values()]
        run_rates = [list(map(measure_steps_per_cpu_second, datasets)) for _ in range(repeats)]
        rates = list(map(statistics.median, zip(*run_rates, strict=True)))
        print_row(pipeline, *(f"{rate / 1000:.0f} k, {rate / rates[0]:.2f}x" for rate in rates))


def compare_writing(file: Path, directory: Path) -> None:
    print_header("CPU time", "Baseline", "rlds-builders", "Ratio")
    baseline_seconds = measure_child_cpu_seconds(
        partial(
            measure_time, build_python_command("-c", BASELINE_SCRIPT, file, directory / "peer_array", "array_record")
        )
    )
    conversion_seconds = measure_child_cpu_seconds(
        partial(measure_time, build_cli_command("convert", file, directory / "array", "--file-format", "array_record"))
    )
    print_row(
        "gzip to ArrayRecord",
        f"{baseline_seconds:.1f} s",
        f"{conversion_seconds:.2f} s",
        f"{baseline_seconds / conversion_seconds:.1f}x",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="the row count for the writing benchmark")
    parser.add_argument("--read-rows", type=int, default=200_000, help="the row count for the reading benchmark")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", choices=["reading", "writing"])
    arguments = parser.parse_args()
    with create_temporary_directory() as directory:
        if arguments.only != "writing":
            file = write_halfcheetah(directory / "read.hdf5", arguments.read_rows, _EPISODE_ROWS)
            compare_reading(file, directory, arguments.repeats)
        if arguments.only != "reading":
            compare_writing(write_halfcheetah(directory / "written.hdf5", arguments.rows, _EPISODE_ROWS), directory)


if __name__ == "__main__":
    main()
