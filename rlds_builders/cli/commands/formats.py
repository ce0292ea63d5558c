import textwrap
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from rlds_builders.cli import options
from rlds_builders.formats import registry

_LINE_WIDTH = 110
# Options that have the same meaning in every format that accepts them.
_SHARED_OPTION_HELP = {
    "ignore": "Skip these keys, groups or patterns.",
    "constants": "Keys that have no time axis, regardless of their length.",
    "restore": "If false, read an export as plain data of this format instead of restoring the exported dataset.",
}


def run(name: Annotated[str | None, typer.Argument(metavar="[FORMAT]", help="List only this format.")] = None) -> None:
    """List the formats, whether each can be written, and their options.

    rlds-builders formats
    rlds-builders formats lerobot
    """
    for format in [registry.get_format(name)] if name else registry.iter_formats():
        print(f"{format.name} ({'read, write' if format.sink else 'read'})", *_describe_format(format), "", sep="\n")
    print("Select a format with --from or --to, and pass its options as -o NAME=VALUE.")


def _describe_format(format: registry.Format) -> Iterator[str]:
    yield from textwrap.wrap(format.get_summary(), _LINE_WIDTH, initial_indent="  ", subsequent_indent="  ")
    yield from _format_option_lines("read", format.load_source_class())
    if format.export and "restore" not in registry.get_option_parameters(format.load_source_class()):
        yield _format_option_line("read", "restore=true", _SHARED_OPTION_HELP["restore"])
    if format.sink:
        yield from _format_option_lines("write", format.load_sink_class())


def _format_option_lines(direction: str, format_class: Any) -> Iterator[str]:
    shared_help = _SHARED_OPTION_HELP | options.get_help_texts(options.ReadOptionGroup)
    for name, parameter in registry.get_option_parameters(format_class).items():
        if name not in ("skip_bad", "execution"):  # Commands set `skip_bad` and `execution` through dedicated flags.
            option_label = (
                name if parameter.default in (None, parameter.empty) else f"{name}={str(parameter.default).lower()}"
            )
            yield _format_option_line(
                direction, option_label, shared_help.get(name) or registry.get_option_help(name, format_class)
            )


def _format_option_line(direction: str, option: str, help_text: str) -> str:
    prefix = f"  {direction:<6}{option:<18} "
    return textwrap.fill(help_text, _LINE_WIDTH, initial_indent=prefix, subsequent_indent=" " * len(prefix)) or prefix
