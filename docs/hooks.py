"""MkDocs hooks that generate the command reference and a page for each example."""

import re
from pathlib import Path

import typer
from mkdocs.structure.files import File

from rlds_builders.cli.help import parse_command_docstring
from rlds_builders.cli.main import make_app

EXAMPLES = Path(__file__).parents[1] / "examples"


def on_files(files, config):
    for example in sorted(EXAMPLES.glob("*.py")):
        page = f"# {example.name}\n\n```python\n{example.read_text()}```\n"
        files.append(File.generated(config, f"examples/{example.stem}.md", content=page))


def on_page_markdown(markdown, page, **hook_arguments):
    if page.file.src_uri == "reference/commands.md":
        commands = typer.main.get_command(make_app()).commands
        return "\n".join(
            [markdown, *(line for command in commands.values() for line in render_command_reference(command))]
        )
    return re.sub(r"\]\(\.\./examples/(\w+)\.py\)", r"](examples/\1.md)", markdown)


def render_command_reference(command):
    summary, examples = parse_command_docstring(command.help)
    yield from [f"## `{command.name}`", "", summary, "", "```bash", *examples, "```", ""]
    for heading, rows in command.group_parameters(typer.Context(command, help_option_names=[])).items():
        yield from [f"| {heading} | |", "|---|---|", *(f"| `{name}` | {text} |" for name, text in rows), ""]
