"""The scripts in examples/ run and print the expected results."""

import json
import re
import runpy
import subprocess
import sys

import pytest

import rlds_builders as rb
from rlds_builders.demo import write_demo
from tests.support.cli_runner import ROOT, build_subprocess_env


@pytest.fixture(scope="module")
def demo_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("examples")
    return rb.convert(write_demo(directory / "demo.hdf5", episodes=12), directory / "out" / "demo").path


@pytest.fixture
def run_example(monkeypatch, capsys):
    """A function that runs an example in this process, which has already imported TensorFlow."""

    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run_script


def count_actions(path):
    return sum(len(episode) - 1 for episode in rb.open(path))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Your input ran out of data")
def test_behaviour_cloning_example_reduces_loss(demo_path, run_example):
    output = run_example("behaviour_cloning.py", "demo:1.0.0", demo_path.parents[1], "--epochs", 5)
    losses = [float(loss) for loss in re.findall(r"error (\S+)", output)]
    assert len(losses) == 5
    assert losses[-1] < losses[0]


@pytest.mark.slow
@pytest.mark.parametrize(("sharding_strategy", "episode_count"), [("disjoint", 4), ("everything", 12)])
def test_tensorflow_training_example_trains_with_each_strategy(
    demo_path, run_example, sharding_strategy, episode_count
):
    options = ["--actor", 1, "--actors", 3, "--share", sharding_strategy]
    output = run_example("tensorflow_training.py", "demo:1.0.0", demo_path.parents[1], *options)
    losses = [float(loss) for loss in re.findall(r"error (\S+)", output)]
    assert f"reads {episode_count} episodes" in output
    assert losses[-1] < losses[0]


@pytest.mark.slow
def test_interleave_example_counts_differ_only_by_padding_steps(demo_path, run_example):
    tfds_counts, loader_counts = map(json.loads, re.findall(r"\[.*\]", run_example("interleave.py", demo_path)))
    assert sum(loader_counts) == count_actions(demo_path) == sum(tfds_counts) - 12
    assert abs(loader_counts[0] - loader_counts[1]) <= 1


def test_actors_example_reads_disjoint_shards_or_all_steps(demo_path):
    command = [sys.executable, ROOT / "examples" / "actors.py", demo_path]
    output = subprocess.run(command, capture_output=True, text=True, env=build_subprocess_env(), check=True).stdout
    disjoint_counts, independent_counts = (
        [int(count_text) for count_text in re.findall(r"\d+", line)] for line in output.splitlines()
    )
    assert [sum(disjoint_counts)] * 3 == independent_counts == [count_actions(demo_path)] * 3
