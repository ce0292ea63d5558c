"""Helpers that run the command line or Python code, in this process or in a subprocess."""

import ast
import os
import subprocess
import sys
from pathlib import Path

from typer.testing import CliRunner

from rlds_builders.cli.main import make_app

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "rlds_builders"]


def run_cli(*arguments):
    """Run the command line in this process. The result has `exit_code`, `stdout`, `stderr` and `output`.

    An unhandled exception fails the test.
    """
    string_arguments = [str(argument) for argument in arguments]
    return CliRunner().invoke(make_app(string_arguments), string_arguments, catch_exceptions=False)


def build_subprocess_env(**variables):
    """Return the environment, with `variables`, for a subprocess that imports this checkout."""
    return os.environ | {"PYTHONPATH": str(ROOT)} | variables


def run_python(code, *arguments, **options):
    """Run `code` with `arguments` in a subprocess, and return its standard output."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    process_result = subprocess.run(
        command, capture_output=True, text=True, timeout=300, **{"env": build_subprocess_env()} | options
    )
    assert process_result.returncode == 0, process_result.stderr
    return process_result.stdout


def evaluate_printed_line(line):
    """Run `line`, from a summary, in an empty namespace, and return the value of its last statement."""
    *statements, expression = ast.parse(line).body
    namespace = {}
    exec(compile(ast.Module(statements, []), "<summary>", "exec"), namespace)
    return eval(ast.unparse(expression), namespace)
