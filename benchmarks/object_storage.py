"""Training from S3 with a 30 ms delay, compared with downloading the dataset first. Start `.ci/start-s3` to run it.

Each time is measured in a new process with an empty cache, after the imports and the first connection.
"""

import argparse
import itertools
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
import uuid
import warnings
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

import numpy as np

import rlds_builders as rb
from benchmarks.delaying_proxy import DelayingProxy
from benchmarks.harness import (
    REPOSITORY_ROOT,
    build_python_command,
    create_temporary_directory,
    print_header,
    print_row,
)
from rlds_builders.storage.paths import as_path

SHARD_COUNT = 64
DELAY_SECONDS = 0.03
_SMALL_MEMORY = "24MB"
_REPEATS = 5


def write_dataset(
    target: Path, episode_count: int, step_count: int, observation_shape: tuple[int, ...], dtype: str
) -> Path:
    rng = np.random.default_rng(0)
    arrays = {
        "observations": rng.uniform(0, 255, (episode_count * step_count, *observation_shape)).astype(dtype),
        "actions": np.arange(episode_count * step_count, dtype=np.float32)[:, None].repeat(6, axis=1),
        "rewards": np.ones(episode_count * step_count, np.float32),
        "timeouts": np.arange(episode_count * step_count) % step_count == step_count - 1,
    }
    with mock.patch("rlds_builders.formats.sink.MIN_TASK_COUNT", SHARD_COUNT):
        return rb.convert(rb.from_arrays(arrays), target, workers=1).path


def run_job(name: str, url: str, options: dict) -> None:
    """Run the job `name` on the dataset at `url`, and print its duration in seconds."""
    warnings.simplefilter("ignore")
    import rlds_builders.rlds.source  # noqa: F401

    open_dataset, pull = rb.open, rb.pull
    as_path(url).exists()
    with create_temporary_directory() as directory:
        start_time = time.perf_counter()
        if name == "pull":
            pull(url, directory / "copy")
        elif name == "open":
            open_dataset(url)
        else:
            for _ in open_dataset(url).steps(256, **options):
                pass
        print(time.perf_counter() - start_time)


def measure_median_seconds(name: str, url: str, **options: object) -> float:
    return statistics.median(measure_job_seconds(name, url, options) for _ in range(_REPEATS))


def measure_job_seconds(name: str, url: str, options: dict) -> float:
    with tempfile.TemporaryDirectory() as cache_directory:
        command = build_python_command("-m", "benchmarks.object_storage", "--job", json.dumps([name, url, options]))
        environment_variables = os.environ | {"XDG_CACHE_HOME": cache_directory}
        return float(
            subprocess.run(
                command, env=environment_variables, cwd=REPOSITORY_ROOT, stdout=subprocess.PIPE, check=True
            ).stdout
        )


def compare_with_pull(proxy: DelayingProxy, title: str, url: str, unindexed_url: str, dataset_bytes: int) -> None:
    pull_seconds = measure_median_seconds("pull", url)
    print_row(title, "`pull`", f"{pull_seconds:.2f} s", "", "")
    for operation, name, job_url, options in [
        ("opening", "open", url, {}),
        ("an epoch", "epoch", url, {}),
        (f"an epoch in {_SMALL_MEMORY}", "epoch", url, {"memory": _SMALL_MEMORY}),
        ("the first epoch without the index", "epoch", unindexed_url, {}),
        ('an epoch of `fields=["action"]`', "epoch", url, {"fields": ["action"]}),
    ]:
        initial_bytes = proxy.received_bytes.value
        job_seconds = measure_median_seconds(name, job_url, **options)
        transferred_bytes = (proxy.received_bytes.value - initial_bytes) / _REPEATS
        print_row(
            title,
            operation,
            f"{job_seconds:.2f} s",
            f"{job_seconds / pull_seconds:.2f}",
            f"{transferred_bytes / dataset_bytes:.1%}",
        )


def measure_downtime_recovery(proxy: DelayingProxy, url: str, seconds: float) -> None:
    loader = rb.open(url).steps(256, memory=_SMALL_MEMORY)
    batches, start_time = iter(loader), time.perf_counter()
    first_batch = next(batches)
    proxy.start_downtime(seconds)
    step_ids = np.concatenate([batch["action"][:, 0] for batch in itertools.chain([first_batch], batches)])
    print(
        f"\nWith {seconds:.0f} s of downtime: {len(step_ids):,} samples, {len(np.unique(step_ids)):,} distinct, of "
        f"{loader.stream.epoch_size:,}, in {time.perf_counter() - start_time:.0f} s."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--endpoint", default=os.environ.get("RLDS_BUILDERS_S3_ENDPOINT", ""))
    parser.add_argument("--outage", type=float, default=60, help="the simulated downtime, in seconds")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        run_job(*json.loads(options.job))
        return
    if (server := urlsplit(options.endpoint)).hostname != "127.0.0.1":
        parser.error("start a server on loopback first: export RLDS_BUILDERS_S3_ENDPOINT=$(.ci/start-s3)")
    with (
        DelayingProxy(server.port, DELAY_SECONDS).run_in_subprocess() as proxy,
        create_temporary_directory() as directory,
    ):
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
            del os.environ[name]
        os.environ.update(AWS_ACCESS_KEY_ID="testing", AWS_SECRET_ACCESS_KEY="testing", AWS_ENDPOINT_URL=proxy.endpoint)
        os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_CONFIG_FILE=os.devnull, no_proxy="127.0.0.1")
        datasets = {
            "3,200 small episodes": write_dataset(directory / "states", 3200, 250, (20,), "float32"),
            "128 camera episodes": write_dataset(directory / "cameras", 128, 25, (96, 96, 3), "uint8"),
        }
        import s3fs

        filesystem, root = s3fs.S3FileSystem(endpoint_url=options.endpoint), f"s3://tests/{uuid.uuid4().hex}"
        print_header("About 90 MB in 64 shards", "Operation", "Time", "Ratio to `pull`", "Bytes transferred")
        try:
            for title, path in datasets.items():
                dataset_bytes = sum(file.stat().st_size for file in path.glob("*.tfrecord-*"))
                url, unindexed_url = (f"{root}/{kind}/{path.parent.name}/1.0.0" for kind in ("ours", "bare"))
                filesystem.put(f"{path}/", url, recursive=True)
                shutil.rmtree(path / "index")
                (path / "rlds_builders.json").unlink()
                filesystem.put(f"{path}/", unindexed_url, recursive=True)
                compare_with_pull(proxy, title, url, unindexed_url, dataset_bytes)
            measure_downtime_recovery(proxy, f"{root}/ours/states/1.0.0", options.outage)
        finally:
            filesystem.rm(root, recursive=True)


if __name__ == "__main__":
    main()
