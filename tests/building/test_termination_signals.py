"""SIGTERM and SIGHUP, in commands and in programs that record."""

import signal
import subprocess
import sys

import pytest

import rlds_builders as rb
from rlds_builders.building import interrupts
from tests.building.test_interruptions import convert_with_fault
from tests.support.cli_runner import build_subprocess_env
from tests.support.flat_files import make_flat_arrays, save_arrays

SIGNAL_NAMES = ["SIGTERM", "SIGHUP"]
# Sends the signal between the two renames that replace a dataset on a file system without an atomic exchange.
SIGNAL_DURING_COMMIT_SCRIPT = """
import pathlib, signal, sys
from rlds_builders.building import commit
from rlds_builders.cli.main import main

rename = pathlib.Path.rename
def rename_and_signal(path, target):
    result = rename(path, target)
    if target.name == commit.REPLACED_DIRECTORY:
        signal.raise_signal(signal.{name})
    return result
pathlib.Path.rename = rename_and_signal
commit._swap_directories = lambda *paths: False
signal.signal(signal.{name}, signal.{disposition})
main()
"""
# `signal.default_int_handler` is the SIGTERM handler that docs/recording.md recommends.
SIGNAL_DURING_RECORDING_SCRIPT = """
import signal, sys
import rlds_builders as rb

writer = rb.EpisodeWriter(sys.argv[1])
assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
signal.signal(signal.SIGTERM, signal.default_int_handler)
for episode_index in range(3):
    writer.add_step(observation=0.0, action=episode_index)
    writer.add_step(observation=1.0, action=episode_index)
    if episode_index < 2:
        writer.end_episode(wait=False)
signal.raise_signal(signal.SIGTERM)
"""


def run_script(code, *arguments):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=build_subprocess_env(), timeout=300)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "disposition", "expected_status"),
    [("SIGTERM", "SIG_DFL", 143), ("SIGHUP", "SIG_DFL", 129), ("SIGHUP", "SIG_IGN", 0)],
)
def test_convert_finishes_commit_after_signal(tmp_path, name, disposition, expected_status):
    rb.convert(save_arrays(tmp_path / "old.hdf5", make_flat_arrays([1])), tmp_path / "data")
    source_path = save_arrays(tmp_path / "new.hdf5", make_flat_arrays([0, 1, 0, 1]))
    code = SIGNAL_DURING_COMMIT_SCRIPT.format(name=name, disposition=disposition)
    completed_process = run_script(code, "convert", source_path, tmp_path / "data", "--overwrite", "--workers", "1")
    assert completed_process.returncode == expected_status, completed_process.stderr
    assert ("was written completely" in completed_process.stderr) == bool(expected_status)
    assert len(rb.open(tmp_path / "data")) == 2


def test_convert_stops_workers_on_sigterm_to_process_group(tmp_path):
    rb.convert(save_arrays(tmp_path / "old.hdf5", make_flat_arrays([1])), tmp_path / "data")
    source_path = save_arrays(tmp_path / "new.hdf5", make_flat_arrays([0, 1] * 5))
    fault_statement = "os.killpg(0, signal.SIGTERM); time.sleep(600)"
    completed_process = convert_with_fault(
        fault_statement, source_path, tmp_path / "data", "--workers", "2", "--overwrite"
    )
    assert (completed_process.returncode, completed_process.stderr) == (
        143,
        f"Interrupted. {interrupts.NOTHING_CHANGED_MESSAGE}\n",
    )
    assert len(rb.open(tmp_path / "data")) == 1


@pytest.mark.parametrize("name", SIGNAL_NAMES)
def test_defer_signals_delays_program_handler(name):
    signal_number, events = getattr(signal, name), []
    previous_handler = signal.signal(signal_number, lambda *_: events.append("handler"))
    try:
        with interrupts.defer_signals():
            signal.raise_signal(signal_number)
            events.append("commit")
    finally:
        signal.signal(signal_number, previous_handler)
    assert events == ["commit", "handler"]


def test_episode_writer_stores_all_episodes_with_program_sigterm_handler(tmp_path):
    run_script(SIGNAL_DURING_RECORDING_SCRIPT, tmp_path / "data")
    episode_summaries = [(episode.steps["action"][0], episode["invalid"]) for episode in rb.open(tmp_path / "data")]
    assert episode_summaries == [(0, False), (1, False), (2, True)]
