"""The process pool, and the write order of a serial sink."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import rlds_builders as rb
from rlds_builders.building import process_pool
from rlds_builders.building.execution import Execution
from rlds_builders.building.task_runner import write_parts
from rlds_builders.demo import write_demo
from rlds_builders.formats.serial_sink import SerialSink
from tests.support.cli_runner import build_subprocess_env
from tests.support.datasets import ALL_ENDINGS, make_random_source

SCRIPT_WITHOUT_MAIN_GUARD = """
import os
from rlds_builders.building import process_pool

print("started")
process_pool.START_METHOD, main_pid, factor = "loky", os.getpid(), 3
print(list(process_pool.map_in_processes(lambda item: (item * factor, os.getpid() != main_pid), [1, 2], 2)))
"""


def test_map_in_processes_does_not_rerun_main_script(tmp_path):
    (script_path := tmp_path / "train.py").write_text(SCRIPT_WITHOUT_MAIN_GUARD)
    completed_process = subprocess.run(
        [sys.executable, script_path], capture_output=True, text=True, env=build_subprocess_env(), timeout=120
    )
    assert completed_process.stdout.splitlines() == ["started", "[(3, True), (6, True)]"], completed_process.stderr


@pytest.mark.slow
@pytest.mark.parametrize("format", ["rlds", "d4rl", "minari", "minari-arrow", "envlogger"])
def test_convert_with_spawned_workers_passes_verify(tmp_path, monkeypatch, format):
    monkeypatch.setattr(process_pool, "START_METHOD", "loky")
    demo_path = write_demo(tmp_path / "demo.hdf5")
    conversion = rb.convert(demo_path, tmp_path / ("out-v0" if "minari" in format else "out"), to=format, workers=2)
    assert rb.verify(demo_path, conversion)


@pytest.mark.parametrize("method", sorted({"loky", process_pool.START_METHOD}))
def test_map_in_processes_raises_when_worker_dies(monkeypatch, method):
    monkeypatch.setattr(process_pool, "START_METHOD", method)
    with pytest.raises(rb.Error, match="A worker process died"):
        list(process_pool.map_in_processes(os._exit, [7, 7], 2))


class IndexLoggingSink(SerialSink):
    """Calls `on_read_ahead` with each task number, and logs each episode's index when it is written."""

    def __init__(self, on_read_ahead):
        super().__init__(Path("numbers"), make_random_source(endings=ALL_ENDINGS[:1] * 9))
        self._on_read_ahead = on_read_ahead

    def read_ahead(self, part):
        self._on_read_ahead(part.number)
        return self.read(part)

    def write_blocks(self, blocks, stage):
        with (stage / "order").open("a") as file:
            file.writelines(str(batch.indices[0]) for batch in blocks)
        return os.getpid()

    def commit(self, written, stage):
        return stage


def test_serial_sink_writes_in_order_when_later_tasks_finish_first(tmp_path):
    task_results, _ = write_parts(
        IndexLoggingSink(lambda task_number: time.sleep(0.05 * (2 - task_number % 3))), tmp_path, Execution(3)
    )
    assert (tmp_path / "order").read_text() == "012345678"
    assert len({process_id for _, process_id in task_results}) > 1


def test_serial_sink_error_stops_waiting_workers(tmp_path):
    def fail_first_task(task_number):
        if task_number == 0:
            raise rb.DataError("the first is bad")

    with pytest.raises(rb.DataError, match="the first is bad"):
        write_parts(IndexLoggingSink(fail_first_task), tmp_path, Execution(3))


@pytest.mark.parametrize("in_order, expected_first_items", [(False, {0, 5}), (True, {0, 1})])
def test_map_in_processes_assigns_contiguous_ranges_unless_in_order(in_order, expected_first_items):
    start_barrier, seen_items = process_pool.get_process_context().Barrier(2), []

    def report_first_item(item):
        seen_items.append(item)  # Each worker has a separate copy of this list.
        if len(seen_items) == 1:
            start_barrier.wait(60)
        return item, seen_items[0]

    items, first_items = zip(*process_pool.map_in_processes(report_first_item, range(10), 2, in_order), strict=True)
    assert items == tuple(range(10)) and set(first_items) == expected_first_items
