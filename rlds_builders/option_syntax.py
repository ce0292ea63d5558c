"""Options in messages, formatted as the user types them: keywords in Python, and flags on the command line."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

# The running command's flags by option name, such as {"last_step": "--last-step"}, or None in a Python program.
# It is not a context variable, because worker threads also format messages.
_command_flags: Mapping[str, str] | None = None


def get_command_flags() -> Mapping[str, str] | None:
    """Return the running command's flags by option name, or None in a Python program."""
    return _command_flags


def set_command_flags(flags: Mapping[str, str] | None) -> None:
    """Format options for a command that has `flags`, or as Python keywords if `flags` is None."""
    global _command_flags
    _command_flags = flags


@contextmanager
def use_command_flags(flags: Mapping[str, str]) -> Iterator[None]:
    """Format options for a command that has `flags`, until the context exits."""
    previous_flags = _command_flags
    set_command_flags(flags)
    try:
        yield
    finally:
        set_command_flags(previous_flags)


def format_options(options: Mapping[str, Any]) -> str:
    """Return `options` as keywords, or as arguments that use `-o NAME=VALUE` where the command has no such flag."""
    if _command_flags is None:
        return ", ".join(f"{name}={value!r}" for name, value in options.items())
    return " ".join(_format_argument(name, value, _command_flags.get(name)) for name, value in options.items())


def format_flags(**options: Any) -> str:
    """Return `options` as keywords or as flags, including flags that only another command has."""
    if _command_flags is None:
        return format_options(options)
    return " ".join(_format_argument(name, value, format_flag_name(name)) for name, value in options.items())


def format_flag_name(name: str) -> str:
    """Return the keyword `name`, or its flag on the command line."""
    return name if _command_flags is None else _command_flags.get(name, derive_flag(name))


def derive_flag(name: str) -> str:
    """Return the default flag of the keyword `name`, such as `--skip-bad` for `skip_bad`."""
    return f"--{name.replace('_', '-')}"


def _format_argument(name: str, value: Any, flag: str | None) -> str:
    if flag and value is True:
        return flag
    is_verbatim = isinstance(value, str) and (flag or not _needs_quotes(value))
    text = value if is_verbatim else json.dumps(value)
    return f"{flag} {shlex.quote(text)}" if flag else f"-o {shlex.quote(f'{name}={text}')}"


def _needs_quotes(text: str) -> bool:
    """Return whether `-o`, whose values are YAML, could parse `text` as anything other than that string."""
    is_keyword = re.fullmatch(r"(?i)true|false|null|yes|no|on|off", text)
    return bool(is_keyword) or not re.fullmatch(r"[A-Za-z_/][\w./*,-]*( [\w./*,-]+)*", text)
