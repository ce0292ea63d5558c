"""Builds that are killed, interrupted or limited in resources."""

import json
import signal
import subprocess
import sys

import h5py
import numpy as np
import pytest

import rlds_builders as rb
from tests.support.cli_runner import build_subprocess_env, run_cli, run_python
from tests.support.flat_files import make_flat_arrays, save_arrays

# Runs the command line, and executes an injected statement when task 3 starts.
FAULT_INJECTION_SCRIPT = """
import os, signal, sys, time
from rlds_builders.cli.main import main
from rlds_builders.rlds.sink import RldsSink

write_part = RldsSink.write_part
def write_part_with_fault(sink, part, stage):
    if part.number == 3:
        {}
    return write_part(sink, part, stage)
RldsSink.write_part = write_part_with_fault
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIGINT as ignored.
main()
"""


def convert_with_fault(fault_statement, *arguments):
    command = [sys.executable, "-c", FAULT_INJECTION_SCRIPT.format(fault_statement), "convert", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=build_subprocess_env(), start_new_session=True)


def read_directory_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def five_episode_file(tmp_path):
    return save_arrays(tmp_path / "a.hdf5", make_flat_arrays([0, 1] * 5))


def kill_after_three_parts(source, target):
    completed_process = convert_with_fault("os.kill(os.getpid(), signal.SIGKILL)", source, target, "--workers", "1")
    assert completed_process.returncode == -signal.SIGKILL


def test_convert_resumes_killed_build_to_identical_bytes(tmp_path, five_episode_file):
    import tensorflow_datasets as tfds

    kill_after_three_parts(five_episode_file, tmp_path / "killed/data")
    with pytest.raises(rb.Error):
        rb.open(tmp_path / "killed/data")
    with pytest.raises(tfds.core.DatasetNotFoundError):
        tfds.builder("data", data_dir=tmp_path / "killed")
    assert rb.convert(five_episode_file, tmp_path / "killed/data").reused_parts == 3
    rb.convert(five_episode_file, tmp_path / "clean/data")
    assert read_directory_files(tmp_path / "killed") == read_directory_files(tmp_path / "clean")


def test_convert_resume_rewrites_corrupt_part(tmp_path, five_episode_file):
    kill_after_three_parts(five_episode_file, tmp_path / "data")
    (shard_path,) = (tmp_path / "data").rglob("*tfrecord-00001")
    shard_path.write_bytes(bytes(shard_path.stat().st_size))
    assert rb.convert(five_episode_file, tmp_path / "data").reused_parts == 2
    assert rb.verify(five_episode_file, tmp_path / "data")


def test_convert_resume_discards_parts_of_changed_input(tmp_path, five_episode_file):
    kill_after_three_parts(five_episode_file, tmp_path / "data")
    with h5py.File(five_episode_file, "r+") as file:
        file["observations"][0] = 42
    assert rb.convert(five_episode_file, tmp_path / "data").reused_parts == 0
    assert rb.verify(five_episode_file, tmp_path / "data")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault_statement", "expected_status", "message"),
    [
        ("os.killpg(0, signal.SIGINT); time.sleep(60)", 130, "Interrupted"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 1, "A worker process died"),
    ],
)
def test_convert_interrupt_preserves_previous_output(
    tmp_path, five_episode_file, fault_statement, expected_status, message
):
    previous_output_path = rb.convert(save_arrays(tmp_path / "b.hdf5", make_flat_arrays([1])), tmp_path / "data").path
    expected_files = read_directory_files(previous_output_path)
    completed_process = convert_with_fault(
        fault_statement, five_episode_file, tmp_path / "data", "--workers", "2", "--overwrite"
    )
    assert (completed_process.returncode, read_directory_files(previous_output_path)) == (
        expected_status,
        expected_files,
    )
    assert message in completed_process.stderr
    assert "Traceback" not in completed_process.stderr


def test_convert_output_is_independent_of_worker_count(tmp_path):
    (tmp_path / "files").mkdir()
    for name in ("a", "b"):
        save_arrays(tmp_path / f"files/{name}.hdf5", make_flat_arrays([0, 0, 1]))
    for worker_count in (1, 2):
        rb.convert(tmp_path / "files", tmp_path / f"{worker_count}/data", workers=worker_count)
    assert read_directory_files(tmp_path / "1") == read_directory_files(tmp_path / "2")
    assert len({episode["episode_id"] for episode in rb.open(tmp_path / "1/data")}) == 2


RESOURCE_USAGE_SCRIPT = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
network_events = []
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and network_events.append(event))
import rlds_builders as rb
episode_count = sum(1 for _ in rb.open(rb.convert(sys.argv[1], sys.argv[2], workers=1)))
peak_kb = int(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1])
print(json.dumps([episode_count, peak_kb // 1024, network_events, "tensorflow" in sys.modules]))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_convert_uses_bounded_memory_and_files_without_network_or_tensorflow(tmp_path):
    peak_sizes_mb = []
    for file_count in (10, 300):
        (directory := tmp_path / f"files{file_count}").mkdir()
        for file_index in range(file_count):
            save_arrays(
                directory / f"{file_index}.hdf5",
                make_flat_arrays([0] * 99 + [1]) | {"observations": np.full((100, 1000), 1.0)},
            )
        episode_count, peak_mb, network_events, has_tensorflow = json.loads(
            run_python(RESOURCE_USAGE_SCRIPT, directory, tmp_path / f"data{file_count}")
        )
        assert (episode_count, network_events, has_tensorflow) == (file_count, [], False)
        peak_sizes_mb.append(peak_mb)
    assert peak_sizes_mb[1] < peak_sizes_mb[0] + 60  # The second input is 230 MB larger.


def test_convert_rejects_oversized_episode_before_writing(tmp_path):
    arrays = make_flat_arrays([0, 1] + [0] * 599 + [1])
    del arrays["observations"]
    with h5py.File(save_arrays(tmp_path / "a.hdf5", arrays), "r+") as file:
        file.create_dataset("observations", (602, 1_000_000), np.float32, chunks=(1, 1_000_000))
    cli_result = run_cli("convert", tmp_path / "a.hdf5", tmp_path / "data")
    assert cli_result.exit_code == 1
    assert "episode 1: its 601 steps take 2.2 GiB" in cli_result.stderr
    assert "--split-episodes" in cli_result.stderr
    assert not (tmp_path / "data").exists()


def test_split_episodes_adds_no_terminal_and_preserves_transitions(tmp_path):
    source_path = save_arrays(tmp_path / "a.hdf5", make_flat_arrays([0, 0, 0, 0, 1, 1]))
    chunks = list(rb.open(rb.convert(source_path, tmp_path / "data", split_episodes=2)))
    assert [chunk.steps["observation"][:, 0].tolist() for chunk in chunks] == [[0, 1, 2], [2, 3, 4], [4, 0], [5, 0]]
    assert [chunk.steps["reward"].tolist() for chunk in chunks] == [[200, 201, 0], [202, 203, 0], [204, 0], [205, 0]]
    assert [chunk.steps["is_terminal"].any() for chunk in chunks] == [False, False, True, True]
    assert [chunk["ending/truncated"] for chunk in chunks] == [True, True, False, False]
    assert len({chunk["episode_id"] for chunk in chunks}) == 4
    assert rb.verify(source_path, tmp_path / "data")
