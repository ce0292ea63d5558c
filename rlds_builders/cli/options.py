"""Options that several commands share."""

import copy
import inspect
import re
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, get_args

import typer
from typer.models import OptionInfo

from rlds_builders.errors import UsageError
from rlds_builders.option_syntax import derive_flag

if TYPE_CHECKING:
    from rlds_builders.api.dataset import Dataset

FromFormatOption = Annotated[
    str | None, typer.Option("--from", metavar="FORMAT", help="The input format. Default: detect it.")
]
WorkersOption = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="The number of worker processes. Default: one per core.")
]
BeamOption = Annotated[
    str | None,
    typer.Option(metavar="OPTIONS", help="Run on Apache Beam with these options, such as '--runner=DaskRunner'."),
]
FollowLinksOption = Annotated[
    bool | None,
    typer.Option(
        "--follow-links/--no-follow-links",
        help="Copy or skip the targets of symbolic links that point outside the dataset.",
        show_default=False,
    ),
]
OverwriteOption = Annotated[
    bool, typer.Option("--overwrite", help="Replace an existing target after the new dataset is complete.")
]
FormatOptions = Annotated[
    list[str] | None,
    typer.Option("--option", "-o", metavar="NAME=VALUE", help="Any other option of a format. May be repeated."),
]
MarksOption = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="A marks file from view: exclude rejected episodes, and add tags as fields."),
]
HostOption = Annotated[
    str, typer.Option(metavar="ADDRESS", help="The address to listen on. 0.0.0.0 allows access from other machines.")
]
PortOption = Annotated[
    int,
    typer.Option(
        min=0, max=65535, metavar="N", show_default=False, help="The port to listen on. Default: any free port."
    ),
]


class OptionGroup:
    """A dataclass of options. A command receives all of them through one parameter of this type."""

    heading: ClassVar[str]  # The `--help` heading of each option that sets no `rich_help_panel`.

    @classmethod
    def list_parameters(cls) -> dict[str, inspect.Parameter]:
        """Return the parameter that Typer needs for each option."""
        group: type = cls  # mypy considers `type[OptionGroup]` unhashable.
        return _list_field_parameters(group)


@cache
def _list_field_parameters(group: type[OptionGroup]) -> dict[str, inspect.Parameter]:
    parameters = {}
    for name, parameter in inspect.signature(group).parameters.items():
        value_type, option = get_args(parameter.annotation)
        option = copy.copy(option)  # Copy `option`, because commands also use some options outside any group.
        option.rich_help_panel = option.rich_help_panel or group.heading
        parameters[name] = parameter.replace(annotation=Annotated[value_type, option])
    return parameters


@dataclass
class ReadOptionGroup(OptionGroup):
    """The options of every command that reads a dataset."""

    heading = "Reading"

    from_format: FromFormatOption = None
    split: Annotated[
        str | None, typer.Option(metavar="NAME", help="Read only this split or slice, such as train[:90%].")
    ] = None
    horizon: Annotated[int | None, typer.Option(min=1, metavar="N", help="D4RL: also end an episode after N rows.")] = (
        None
    )
    last_step: Annotated[
        str | None,
        typer.Option(
            metavar="real|padding", help="Third-party RLDS: whether an episode's last step is a real or a padding step."
        ),
    ] = None
    fps: Annotated[
        float | None, typer.Option(metavar="N", help="Steps per second, if the source does not declare a rate.")
    ] = None
    correct_fps: Annotated[
        bool, typer.Option("--correct-fps", help="With --fps: override the source's incorrect declared rate.")
    ] = False
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Skip files and episodes that cannot be read.")] = False
    split_episodes: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Split longer episodes into chunks of N actions.")
    ] = None
    boundaries: Annotated[
        str | None,
        typer.Option(
            metavar="RULE",
            help="D4RL: the episode boundary rule: flags, terminals, timeouts, antmaze, episode_terminals or ogbench.",
        ),
    ] = None
    mask: Annotated[str | None, typer.Option(metavar="NAME", help="robomimic: read only the demos in this mask.")] = (
        None
    )
    option: FormatOptions = None
    workers: WorkersOption = None

    def to_keywords(self) -> dict[str, Any]:
        """Return the options as keywords of `rb.open`."""
        source_options = {
            "format": self.from_format,
            "split": self.split,
            "horizon": self.horizon,
            "last_step": self.last_step,
        }
        source_options |= {"boundaries": self.boundaries, "mask": self.mask, "split_episodes": self.split_episodes}
        general_options = {
            "fps": self.fps,
            "correct_fps": self.correct_fps or None,
            "skip_bad": self.skip_bad,
            "workers": self.workers,
        }
        return source_options | general_options | parse_format_options(self.option)


@dataclass
class WriteOptionGroup(OptionGroup):
    """The options of every command that writes a dataset."""

    heading = "Writing"

    to: Annotated[str, typer.Option("--to", metavar="FORMAT", help="The output format.")] = "rlds"
    allow_loss: Annotated[
        bool, typer.Option("--allow-loss", help="Write even if the format cannot store all of the data.")
    ] = False
    overwrite: OverwriteOption = False

    def partition_keywords(self, read_options: ReadOptionGroup) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the keywords for `rb.open` and for `rb.convert`, from `read_options` and this group.

        An `-o` option goes to `rb.convert` if the sink of the format `to` accepts it.
        """
        from rlds_builders.formats import registry

        keywords = read_options.to_keywords()
        sink_options = registry.select_accepted_options(registry.get_format(self.to).load_sink_class(), keywords)
        open_options = {name: value for name, value in keywords.items() if name not in sink_options}
        return open_options, vars(self) | sink_options | {"workers": read_options.workers}


class ChangeOptionGroup(OptionGroup):
    """The changes that `convert` applies and `verify` allows. Each attribute is a keyword of both functions."""

    heading = "Changes"

    def __init__(self, **values: Any) -> None:
        vars(self).update(values)

    @classmethod
    def list_parameters(cls) -> dict[str, inspect.Parameter]:
        from rlds_builders.configuration.options import GENERAL_OPTIONS, list_change_options

        parameters = {}
        for name, option in list_change_options().items():
            value_type: Any = option.keyword_type if option.keyword_type in (bool, int, float) else str
            value_type = list[str] if option.is_repeatable else value_type
            heading = cls.heading if name in GENERAL_OPTIONS else "Clean-ups"
            typer_option = typer.Option(
                derive_flag(name), metavar=option.metavar, help=option.help, rich_help_panel=heading
            )
            parameters[name] = inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=None,
                annotation=Annotated[value_type | None, typer_option],
            )
        return parameters


def open_dataset(path: str, keywords: dict[str, Any]) -> "Dataset":
    """Open `path` by calling `rb.open` with `keywords`. With `skip_bad`, also skip and report unreadable episodes.

    `rb.open` skips only unreadable files.
    """
    from rlds_builders.api.dataset import Dataset, open
    from rlds_builders.building.execution import Execution
    from rlds_builders.transforms.bad_episodes import skip_bad_episodes

    dataset = open(path, **keywords)
    if not keywords["skip_bad"]:
        return dataset
    readable_source = skip_bad_episodes(dataset.source, execution := Execution(keywords["workers"]))
    for reason in readable_source.info.diagnostics.skipped:
        print(f"Skipped {reason}", file=sys.stderr)
    return Dataset(
        readable_source.with_info(diagnostics=readable_source.info.diagnostics.replace(skipped=())), execution
    )


def collect_flags(command: Callable[..., None]) -> dict[str, str]:
    """Return a dict that maps each Python keyword of `command` to its flag. Its option groups must be expanded."""
    flags = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(declaration := get_args(parameter.annotation)[1], OptionInfo):
            # In `Annotated`, Typer stores the first explicit flag as `default`.
            flag = declaration.default if isinstance(declaration.default, str) else derive_flag(name)
            flags[name] = flag.partition("/")[0]
    return flags | ({"format": flags["from_format"]} if "from_format" in flags else {})


def get_help_texts(group: type[OptionGroup]) -> dict[str, str]:
    return {
        name: parameter.annotation.__metadata__[0].help
        for name, parameter in inspect.signature(group).parameters.items()
    }


def expand_option_groups(command: Callable[..., None], includes_changes: bool = True) -> Callable[..., None]:
    """Return `command` with one parameter per option, as Typer requires.

    `ChangeOptionGroup` is left empty unless `includes_changes` is true.
    """
    declared_parameters = inspect.signature(command).parameters
    groups = {
        name: parameter.annotation
        for name, parameter in declared_parameters.items()
        if parameter.annotation in OptionGroup.__subclasses__()
    }
    group_parameters: dict[str, dict[str, inspect.Parameter]] = {
        name: group.list_parameters() if includes_changes or group is not ChangeOptionGroup else {}
        for name, group in groups.items()
    }

    def run_command(**arguments: Any) -> None:
        group_values = {
            name: group(**{key: arguments.pop(key) for key in group_parameters[name]}) for name, group in groups.items()
        }
        command(**arguments, **group_values)

    flat_parameters = [
        flat_parameter
        for name, parameter in declared_parameters.items()
        for flat_parameter in (group_parameters[name].values() if name in groups else [parameter])
    ]
    run_command.__doc__ = command.__doc__
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in flat_parameters}
    vars(run_command)["__signature__"] = inspect.Signature(
        [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in flat_parameters]
    )
    return run_command


def create_beam_executor(pipeline_options: str | None) -> Any:
    if pipeline_options is None:
        return None
    from rlds_builders.building.beam import BeamExecutor

    return BeamExecutor.from_flags(shlex.split(pipeline_options))


def parse_format_options(pairs: list[str] | None) -> dict[str, Any]:
    """Parse NAME=VALUE `pairs`. Values are YAML, so `horizon=1000` is a number and `keys=[a, b]` is a list."""
    if not pairs:
        return {}
    import yaml

    options = {}
    for pair in pairs:
        name, separator, value_text = pair.partition("=")
        if not separator:
            raise UsageError(f"Expected NAME=VALUE after -o; got {pair!r}.")
        # YAML 1.1 parses 1e-3 as a string.
        is_scientific_notation = re.fullmatch(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+", value_text)
        try:
            options[name.replace("-", "_")] = (
                float(value_text) if is_scientific_notation else yaml.safe_load(value_text)
            )
        except (yaml.YAMLError, ValueError):  # PyYAML raises ValueError for an invalid date.
            raise UsageError(f"The value of {name} is not valid YAML: {value_text!r}. Put it in quotes.") from None
    return options
