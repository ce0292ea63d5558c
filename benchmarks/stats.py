"""Time to compute observation, action and reward statistics, compared with `rlds.transformations.mean_and_std`."""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import rlds_builders as rb
from benchmarks.harness import build_cli_command, create_temporary_directory, measure_time, print_header, print_row
from benchmarks.loading import load_tfds_episodes, write_steps

_FIELDS = ["observation", "action", "reward"]


def time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    start_time = time.perf_counter()
    return_value = function()
    return time.perf_counter() - start_time, return_value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    with create_temporary_directory() as directory:
        path, cache_numbers = write_steps(directory, parser.parse_args().steps), iter(range(100))

        def reset_cache() -> None:
            os.environ["XDG_CACHE_HOME"] = str(directory / f"cache-{next(cache_numbers)}")

        def time_uncached_stats(fields: list[str] | None) -> float:
            reset_cache()
            return time_call(lambda: rb.open(path).stats(fields))[0]

        seconds_by_case = {
            "ds.stats(), the same three fields": statistics.median(time_uncached_stats(_FIELDS) for _ in range(5)),
            "ds.stats(), all seven numeric fields": statistics.median(time_uncached_stats(None) for _ in range(5)),
        }
        seconds_by_case["ds.stats(), from the cache"], stats = time_call(lambda: rb.open(path).stats())
        seconds_by_case["rlds-builders stats, as a whole process"] = measure_time(
            build_cli_command("stats", path), 3, reset_cache
        ).seconds

        from rlds import transformations

        episodes = load_tfds_episodes(path)
        baseline_seconds, (mean, std) = time_call(
            lambda: transformations.mean_and_std(episodes, transformations.sar_fields_mask)
        )
        for field in _FIELDS:  # The baseline sums in float32, so allow a tolerance.
            np.testing.assert_allclose([stats[field].mean, stats[field].std], [mean[field], std[field]], 1e-3, 1e-4)
        print_header("Statistics", "Time", "Ratio")
        print_row("rlds.transformations.mean_and_std", f"{baseline_seconds:.2f} s", "")
        for name, case_seconds in seconds_by_case.items():
            print_row(name, f"{case_seconds:.3f} s", f"{baseline_seconds / case_seconds:.0f}x")


if __name__ == "__main__":
    main()
