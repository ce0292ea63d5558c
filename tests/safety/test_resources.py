"""Ctrl-C during a commit, a full disk, memory use and the worker count."""

import resource
import signal
import subprocess
import sys
import tracemalloc

import loky
import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.building import process_pool
from rlds_builders.transforms.chunked_source import ChunkedEpisodeSource
from tests.support import demos
from tests.support.cli_runner import COMMAND, build_subprocess_env, run_cli
from tests.support.datasets import ALL_ENDINGS, BatchBackedSource, make_random_source, read_all_episodes
from tests.support.flat_files import make_flat_arrays, save_arrays
from tests.support.formats import WRITABLE_FORMATS, get_dataset_name, get_format_flags, write_dataset

SIGINT_AFTER_COMMIT_SCRIPT = """
import os, pathlib, signal
from rlds_builders.building import commit
from rlds_builders.cli.main import main

def with_sigint(function):
    def call_and_signal(*arguments):
        result = function(*arguments)
        if str(arguments[1]) == {target!r} and result is not False:
            os.kill(os.getpid(), signal.SIGINT)
        return result
    return call_and_signal

os.replace, commit._swap_directories = with_sigint(os.replace), with_sigint(commit._swap_directories)
signal.signal(signal.SIGINT, signal.default_int_handler)
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("format", ["rlds", "d4rl", "minari"])
def test_append_reports_completion_when_interrupted_after_commit(tmp_path, format):
    target, appended_path = (write_dataset(make_random_source(), tmp_path / name, format) for name in "ab")
    code = SIGINT_AFTER_COMMIT_SCRIPT.format(target=str(target / "dataset_info.json" if format == "rlds" else target))
    command = [sys.executable, "-c", code, "append", appended_path, target]
    completed_process = subprocess.run(command, capture_output=True, text=True, env=build_subprocess_env())
    assert (completed_process.returncode, len(rb.open(target))) == (130, 16)
    assert "again" not in completed_process.stderr
    assert "were appended" in completed_process.stderr or "complete" in completed_process.stderr


@pytest.mark.slow
@pytest.mark.parametrize("format", WRITABLE_FORMATS)
def test_convert_reports_full_disk_in_one_line(tmp_path, format):
    source_path = write_dataset(
        make_random_source(endings=ALL_ENDINGS * 4, action_counts=[4000] * 32), tmp_path / "in", "rlds"
    )

    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    command = [*COMMAND, "convert", source_path, tmp_path / get_dataset_name(format), *get_format_flags(format)]
    completed_process = subprocess.run(
        command, capture_output=True, text=True, env=build_subprocess_env(), preexec_fn=limit_file_size
    )
    assert (completed_process.returncode, completed_process.stderr.count("\n")) == (1, 1), completed_process.stderr
    assert "disk is full" in completed_process.stderr


@pytest.mark.parametrize("next_observations", [False, True])
def test_split_episodes_of_flat_file_matches_in_memory_chunks(tmp_path, next_observations):
    path = save_arrays(
        tmp_path / "a.hdf5", make_flat_arrays([0] * 6 + [1] + [0] * 9 + [1, 0, 0, 0, 0], None, next_observations)
    )
    source = rb.open(path).source
    memory_source = BatchBackedSource(read_all_episodes(source), source.schema)
    for action_count in (1, 2, 3, 7):
        assert rb.verify(ChunkedEpisodeSource(memory_source, action_count), rb.open(path, split_episodes=action_count))


def test_split_episodes_uses_less_memory_than_episode(tmp_path):
    observations = np.zeros((100_000, 200), np.float32)
    arrays = make_flat_arrays([0] * 100_000) | {"observations": observations, "next_observations": observations}
    path = save_arrays(tmp_path / "a.hdf5", arrays)
    tracemalloc.start()
    try:
        assert sum(1 for _ in rb.open(path, split_episodes=1000)) == 100
        assert tracemalloc.get_traced_memory()[1] < observations.nbytes / 2
    finally:
        tracemalloc.stop()


@pytest.fixture
def started_pools(monkeypatch):
    """A list that gets one item per started process pool. Every job counts as large enough for a pool."""
    monkeypatch.setattr("rlds_builders.building.execution.MIN_PARALLEL_BYTES", 0)
    pool_starts, get_context = [], process_pool.get_process_context
    monkeypatch.setattr(process_pool, "get_process_context", lambda: pool_starts.append(1) or get_context())
    return pool_starts


def write_sample_datasets(directory):
    yield from (write_dataset(make_random_source(), directory / format, format) for format in WRITABLE_FORMATS)
    demos.write_aloha(directory / "aloha")
    yield directory / "aloha"


@pytest.mark.slow
def test_commands_start_no_process_pool_with_one_worker(tmp_path, started_pools):
    for index, path in enumerate(list(write_sample_datasets(tmp_path))):
        started_pools.clear()
        output_path = tmp_path / f"out{index}"
        assert rb.verify(path, rb.convert(path, output_path, workers=1), workers=1)
        rb.check(path, workers=1)
        assert run_cli("stats", path, "--workers", 1).exit_code == 0
        rb.append(path, output_path, workers=1)
        for command in (["filter", path, output_path, "--min-length", 1], ["merge", path, path, output_path]):
            assert run_cli(*command, "--overwrite", "--workers", 1).exit_code == 0
        assert not started_pools, path
    rb.convert(path, output_path, overwrite=True, workers=2)
    assert started_pools


@pytest.mark.slow
def test_commands_limit_workers_to_cpu_quota(tmp_path, started_pools, monkeypatch):
    monkeypatch.setattr(loky.backend.context, "_cpu_count_cgroup", lambda core_count: 1)
    for index, path in enumerate(write_sample_datasets(tmp_path)):
        assert rb.verify(path, rb.convert(path, tmp_path / f"out{index}"))
        rb.inspect(path)
    assert not started_pools
