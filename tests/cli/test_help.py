"""`--help` has complete summaries, runnable examples, and options grouped under headings."""

import re
import shlex

import pytest
import typer

import rlds_builders as rb
from rlds_builders.cli.help import parse_command_docstring
from rlds_builders.cli.main import make_app
from rlds_builders.demo import write_demo
from tests.support.cli_runner import run_cli

COMMANDS = typer.main.get_command(make_app()).commands
# `PARSE_ONLY_EXAMPLES` download data or start a server, so the test parses them without running them.
PARSE_ONLY_EXAMPLES = ("build hopper-medium-v2$", "view ", "play ")


def test_help_lists_untruncated_summaries():
    help_text = " ".join(run_cli("--help").stdout.split())
    for name, command in COMMANDS.items():
        assert f"{name} {parse_command_docstring(command.help)[0]}" in help_text


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_example_and_every_option(name):
    help_text = run_cli(name, "--help").stdout
    assert f"Examples:\n  rlds-builders {name}" in help_text, "Add one to the docstring of `run`."
    for option in (parameter for parameter in COMMANDS[name].params if parameter.param_type_name == "option"):
        assert option.help
        assert len(re.findall(rf"^  (-\w, )?{max(option.opts, key=len)} ", help_text, re.MULTILINE)) == 1


def test_help_groups_options_under_headings():
    sections = dict(re.findall(r"^([\w-]+):\n((?:  .*\n)+)", run_cli("convert", "--help").stdout, re.MULTILINE))
    expected_options = {"Options": "--shuffle", "Reading": "--from", "Writing": "--overwrite", "Changes": "--profile"}
    for heading, option in (expected_options | {"Clean-ups": "--trim-idle"}).items():
        assert option in sections[heading]
    assert "Writing:" not in run_cli("pull", "--help").stdout  # `pull` takes `--overwrite` outside the group.


@pytest.mark.slow
def test_help_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("hopper", "monday", "tuesday", "held_out"):
        write_demo(f"{name}.hdf5", episodes=10)
    rb.convert("hopper.hdf5", "demos", "hdf5")
    # Run `convert`, `verify` and `push` first, because the other examples use their output.
    for name in dict.fromkeys(["convert", "verify", "push", *COMMANDS]):
        for example in parse_command_docstring(COMMANDS[name].help)[1]:
            arguments = shlex.split(example)[1:]
            if re.match("|".join(PARSE_ONLY_EXAMPLES), shlex.join(arguments)):
                COMMANDS[name].make_context(name, arguments[1:])
            else:
                cli_result = run_cli(*arguments)
                assert cli_result.exit_code == 0, f"{example}\n{cli_result.output}"
