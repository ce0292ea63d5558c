"""Any two concurrent write commands on one target have the same result as one of their serial orders.

Each runs in a forked process. The first is paused at a randomly chosen file operation, and resumes once the second has
finished or is waiting for the lock.
"""

import itertools
import multiprocessing
import os
import random
import shutil
import sys
from functools import cache

import numpy as np
import pytest

import rlds_builders as rb
from rlds_builders.catalog import variant_build  # noqa: F401 (imports TFDS once, before the forks)
from tests.support.cli_runner import run_cli
from tests.support.formats import get_format_flags, get_required_options

NAME = "concurrent"
PAUSES_PER_PAIR = int(os.environ.get("RLDS_BUILDERS_PAUSES_PER_PAIR", 1))
FILE_EVENTS = {"open", "os.link", "os.listdir", "os.mkdir", "os.remove", "os.rename", "os.scandir"}
TIMEOUT_SECONDS = 120
FORK_CONTEXT = multiprocessing.get_context("fork")

# The first action value of each episode identifies it. `wide` needs float64, so adding it rewrites the target.
INPUT_VALUES = {"initial": [1, 2], "a": [3, 4, 5], "b": [6], "c": [7, 8], "wide": [9.1]}
COMMANDS = {
    "convert": "convert {a} {target} {flags}",
    "convert --overwrite": "convert {b} {target} {flags} --overwrite",
    "filter": "filter {a} {target} --min-length 1 {flags} --overwrite",
    "split": "split {c} {target} train=1 val=1 {flags} --overwrite",
    "merge": "merge {b} {c} {target} {flags} --overwrite",
    "append": "append {c} {target}",
    "append wider": "append {wide} {target}",
    "pull": "pull {pushed} {target} --overwrite",
    "push": "push {export} {target} --overwrite",
    "build": "build {family} --data-dir {data_dir} --overwrite",
    "record": None,  # Uses `EpisodeWriter`, as `play` does.
}
# One format per storage type: a directory that is appended to in place (rlds), a directory that is replaced (lerobot),
# and a single file (rlds-hdf5).
COMMANDS_BY_FORMAT = {
    "rlds": list(COMMANDS),
    "lerobot": ["convert --overwrite", "append", "pull"],
    "rlds-hdf5": ["convert --overwrite", "append", "push"],
}


def make_episode(value):
    return {"observation": np.ones((4, 2), np.float32), "action": np.full((3, 1), value, np.float64)}


def record_episodes(target, values):
    with rb.EpisodeWriter(target, durable=False) as writer:
        for value in values:
            writer.add_episode(make_episode(value), truncated=True)


class ConcurrencyScenario:
    """The inputs for one `format`, with methods that run commands on copies of the initial target."""

    def __init__(self, directory, format):
        self.directory, self.format, self.run_numbers = directory, format, itertools.count()
        self.paths = {name: directory / name for name in [*INPUT_VALUES, "export", "pushed"]}
        for name, values in INPUT_VALUES.items():
            record_episodes(self.paths[name], values)
        rb.convert(self.paths["initial"], directory / "template" / NAME, format, **get_required_options(format))
        rb.convert(self.paths["a"], self.paths["export"], format, **get_required_options(format))
        rb.push(self.paths["export"], self.paths["pushed"])
        rb.convert(self.paths["c"], directory / "family.hdf5", "rlds-hdf5")
        self.paths["family"] = directory / "family.yaml"
        self.paths["family"].write_text(f"name: {NAME}\nfile: family.hdf5\n")
        self.run_commands_serially = cache(self.run_commands_serially)

    def create_data_dir(self, target_exists):
        data_dir = self.directory / f"run-{next(self.run_numbers)}"
        shutil.copytree(self.directory / "template", data_dir) if target_exists else data_dir.mkdir()
        return data_dir

    def run_command(self, command, data_dir):
        """Run `command`. Return "ok", "locked" if the other writer blocked it, or "rejected" for any other error."""
        if command == "record":
            try:
                record_episodes(data_dir / NAME, [10])
            except (rb.UsageError, rb.DataError):
                return "rejected"
            return "ok"
        template_paths = self.paths | {"target": data_dir / NAME, "data_dir": data_dir}
        template = COMMANDS[command].replace("{flags}", " ".join(get_format_flags(self.format)))
        cli_result = run_cli(*(argument.format_map(template_paths) for argument in template.split()))
        if "another process is writing" in " ".join(cli_result.output.split()):
            return "locked"
        return "rejected" if cli_result.exit_code else "ok"

    def start_command(self, command, data_dir, on_event):
        """Start `command` in a child process, and return a function that waits for its outcome.

        `on_event` is called for each of its file operations in `data_dir`.
        """

        def report_event(event, arguments):
            if event == "fcntl.flock" or (event in FILE_EVENTS and str(data_dir) in str(arguments[0])):
                on_event(event)

        def run_in_child():
            sys.addaudithook(report_event)
            try:
                sender.send(self.run_command(command, data_dir))
            finally:
                on_event("exit")

        receiver, sender = FORK_CONTEXT.Pipe(duplex=False)
        (process := FORK_CONTEXT.Process(target=run_in_child)).start()
        sender.close()

        def wait_for_outcome():
            process.join(TIMEOUT_SECONDS)
            process.kill()
            assert process.exitcode == 0, f"{command} raised an exception or timed out"
            return receiver.recv()

        return wait_for_outcome

    def run_commands_serially(self, commands, target_exists):
        """Return the outcomes, the target's content, the last command's event count, and the data directory."""
        data_dir, outcomes = self.create_data_dir(target_exists and len(commands) == 1), []
        if len(commands) > 1:
            outcomes, *_, earlier_data_dir = self.run_commands_serially(commands[:-1], target_exists)
            shutil.copytree(earlier_data_dir, data_dir, dirs_exist_ok=True)
        event_count = FORK_CONTEXT.RawValue("i")

        def count_event(event):
            event_count.value += 1

        outcome = self.start_command(commands[-1], data_dir, count_event)()
        return [*outcomes, outcome], read_content(data_dir), event_count.value, data_dir

    def run_commands_concurrently(self, first_command, second_command, target_exists, pause_index):
        data_dir = self.create_data_dir(target_exists)
        first_paused_event = FORK_CONTEXT.Event()
        second_blocked_event = FORK_CONTEXT.Event()
        event_counter, lock_attempt_counter = itertools.count(), itertools.count()

        def pause_first_command(event):
            if next(event_counter) == pause_index or event == "exit":
                first_paused_event.set()
                second_blocked_event.wait(TIMEOUT_SECONDS)

        def detect_stall(event):
            if event == "exit" or (event == "fcntl.flock" and next(lock_attempt_counter) > 30):
                second_blocked_event.set()

        wait_for_first = self.start_command(first_command, data_dir, pause_first_command)
        assert first_paused_event.wait(TIMEOUT_SECONDS)
        wait_for_second = self.start_command(second_command, data_dir, detect_stall)
        return [wait_for_first(), wait_for_second()], read_content(data_dir)


def read_content(data_dir):
    """Return the target's first action values by split and its file count, or None if there is no target."""
    if not (target := data_dir / NAME).exists() or (target.is_dir() and not any(target.glob("[!.]*"))):
        return None
    dataset = rb.open(target)
    actions_by_split = {
        split: [episode.steps["action"][0, 0] for episode in dataset[split]] for split in dataset.splits
    }
    return actions_by_split, len([file for file in target.rglob("[!.]*") if file.is_file()])


@pytest.fixture(scope="module")
def scenario_factory(tmp_path_factory):
    return cache(lambda format: ConcurrencyScenario(tmp_path_factory.mktemp(format), format))


def list_command_pairs():
    for format, commands in COMMANDS_BY_FORMAT.items():
        for first_command, second_command in itertools.product(commands, repeat=2):
            yield format, first_command, second_command, True
    for first_command, second_command in itertools.product(["convert", "append", "pull", "build", "record"], repeat=2):
        yield "rlds", first_command, second_command, False


@pytest.mark.slow
@pytest.mark.parametrize(("format", "first_command", "second_command", "target_exists"), list(list_command_pairs()))
@pytest.mark.sweep
def test_write_commands_run_concurrently_match_a_serial_order(
    scenario_factory, format, first_command, second_command, target_exists
):
    scenario = scenario_factory(format)
    (first_outcome,), first_content, event_count, _ = scenario.run_commands_serially((first_command,), target_exists)
    (second_outcome,), second_content, *_ = scenario.run_commands_serially((second_command,), target_exists)
    forward_outcomes, forward_content, *_ = scenario.run_commands_serially(
        (first_command, second_command), target_exists
    )
    reverse_outcomes, reverse_content, *_ = scenario.run_commands_serially(
        (second_command, first_command), target_exists
    )
    serial_results = [
        (forward_outcomes, forward_content),
        (reverse_outcomes[::-1], reverse_content),
        ([first_outcome, "locked"], first_content),
        (["locked", second_outcome], second_content),
    ]
    rng = random.Random(f"{format} {first_command} {second_command} {target_exists}")
    for pause_index in rng.sample(range(event_count), min(event_count, PAUSES_PER_PAIR)):
        assert (
            scenario.run_commands_concurrently(first_command, second_command, target_exists, pause_index)
            in serial_results
        ), f"{pause_index=}"
