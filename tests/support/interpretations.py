"""The options that an ambiguity error suggests, parsed as the command line parses them."""

import re
import shlex

import pytest

from rlds_builders.cli.options import parse_format_options
from rlds_builders.errors import AmbiguousMappingError
from rlds_builders.option_syntax import use_command_flags


def list_printed_options(message):
    """Return the `NAME=VALUE` argument of each line that starts with `-o`."""
    return [shlex.split(match)[1] for match in re.findall(r"^  -o (?:'.*?'(?=  |$)|\S+)", message, re.MULTILINE)]


def open_each_interpretation(open_dataset):
    """Assert that `open_dataset()` raises an ambiguity error, and return the dataset for each suggested option."""
    with use_command_flags({}), pytest.raises(AmbiguousMappingError) as error_info:
        open_dataset()
    options = list_printed_options(str(error_info.value))
    return {option: open_dataset(**parse_format_options([option])) for option in options}
