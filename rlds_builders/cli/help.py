"""Formatting of a command's `--help`: the summary, the examples from its docstring, and grouped options."""

import inspect
from collections import defaultdict
from typing import Any

from typer.core import TyperCommand
from typing_extensions import override


def parse_command_docstring(docstring: str | None) -> tuple[str, list[str]]:
    """Return the first paragraph of `docstring`, and the example command lines that follow it."""
    summary, _, examples = inspect.cleandoc(docstring or "").partition("\n\n")
    return summary, examples.splitlines()


class CommandWithExamples(TyperCommand):
    """A command that groups its options in `--help` without Rich, which truncates long names in a narrow terminal."""

    @override
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*(name for name, _ in self.group_parameters(ctx).get("Arguments", [])), "[OPTIONS]"]

    @override
    def format_help_text(self, ctx: Any, formatter: Any) -> None:
        summary, examples = parse_command_docstring(self.help)
        formatter.write_paragraph()
        with formatter.indentation():
            formatter.write_text(summary)
        with formatter.section("Examples"):
            for example in examples:
                formatter.write(f"  {example}\n")  # Not wrapped, so that `example` can be pasted into a shell.

    @override
    def format_options(self, ctx: Any, formatter: Any) -> None:
        for heading, rows in self.group_parameters(ctx).items():
            with formatter.section(heading):
                formatter.write_dl(rows, col_max=24)

    def group_parameters(self, ctx: Any) -> dict[str, list[tuple[str, str]]]:
        """Return the (name, help text) pair of each parameter, grouped by heading."""
        rows_by_heading = defaultdict(list)
        parameters: list[Any] = self.get_params(ctx)
        for parameter in parameters:
            if parameter.param_type_name == "argument":
                name = parameter.metavar or (
                    parameter.name.upper() if parameter.required else f"[{parameter.name.upper()}]"
                )
                rows_by_heading["Arguments"].append((name, parameter.help or ""))
            else:
                rows_by_heading[vars(parameter).get("rich_help_panel") or "Options"].append(
                    parameter.get_help_record(ctx)
                )
        return dict(sorted(rows_by_heading.items(), key=lambda section: section[0] not in ("Arguments", "Options")))
