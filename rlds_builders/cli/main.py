"""The entry point: discovers the commands, and translates errors into messages and exit statuses."""

import errno
import gc
import importlib
import io
import os
import pkgutil
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Annotated, Any, NoReturn

import typer

from rlds_builders.building import interrupts
from rlds_builders.cli import commands
from rlds_builders.cli.help import CommandWithExamples, parse_command_docstring
from rlds_builders.cli.options import collect_flags, expand_option_groups
from rlds_builders.errors import Error
from rlds_builders.option_syntax import use_command_flags
from rlds_builders.version import __version__


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"rlds-builders {__version__}")
        raise typer.Exit


def _handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Convert reinforcement-learning and robot data to RLDS and back, losslessly."""


def make_app(arguments: Sequence[str] | None = None) -> typer.Typer:
    """Return the Typer application.

    If `arguments` is set, options that the command line does not use may be omitted.
    """
    app = typer.Typer(
        callback=_handle_global_options,
        no_args_is_help=True,
        epilog="For a command's examples and options: rlds-builders COMMAND --help",
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for module in pkgutil.iter_modules(commands.__path__):
        command = importlib.import_module(f"{commands.__name__}.{module.name}").run
        summary, _ = parse_command_docstring(command.__doc__)
        includes_changes = arguments is None or (module.name in arguments and _needs_change_options(command, arguments))
        expanded_command = expand_option_groups(command, includes_changes)
        app.command(module.name, cls=CommandWithExamples, short_help=summary)(_with_error_reporting(expanded_command))
    return app


def _needs_change_options(command: Callable[..., None], arguments: Sequence[str]) -> bool:
    """Return whether `arguments` contain `--help` or a flag that may be a change option of `command`.

    The caller omits the change options otherwise, because listing them imports pydantic, which is slow.
    """
    other_flags = {"-o", *collect_flags(expand_option_groups(command, includes_changes=False)).values()}
    return any(argument.startswith("-") and argument.partition("=")[0] not in other_flags for argument in arguments)


def _with_error_reporting(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command`, so that it prints errors and warnings without a traceback and sets the exit status."""

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        interrupts.set_interrupt_message(interrupts.NOTHING_CHANGED_MESSAGE)
        try:
            with warnings.catch_warnings(), use_command_flags(collect_flags(command)):
                warnings.showwarning = _show_warning
                command(**arguments)
        except Error as error:
            _print_and_exit(f"error: {error}", error.exit_status)
        except KeyboardInterrupt:
            _print_and_exit(f"Interrupted. {interrupts.interrupt_message}", interrupts.get_exit_status())
        except MemoryError:
            _print_and_exit("error: There is not enough memory. Pass a smaller value to --workers.", 1)
        except BrokenPipeError:
            raise  # Typer exits silently on a closed pipe.
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                _print_and_exit(
                    f"error: The disk is full ({os.strerror(error.errno)}). Free some space and run the command again.",
                    1,
                )
            _print_and_exit(f"error: {error.filename}: {error.strerror}." if error.filename else f"error: {error}", 1)

    return run_command


def _show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _print_and_exit(message: str, exit_status: int) -> NoReturn:
    print(message, file=sys.stderr)
    raise typer.Exit(exit_status)


def main() -> None:
    # No command needs BLAS threads, and few create reference cycles. With the default GC threshold, converting a
    # million steps of D4RL or Minari takes 9 to 26% longer.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(200_000)
    interrupts.install_termination_handlers()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal's encoding may not cover text from the data.
    try:
        make_app(sys.argv[1:])(prog_name="rlds-builders")
    finally:
        gc.freeze()
