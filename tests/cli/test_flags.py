"""The mapping between Python keywords and command-line flags."""

import shlex

import pytest

from rlds_builders.cli.commands import convert
from rlds_builders.cli.options import collect_flags, expand_option_groups, parse_format_options
from rlds_builders.formats import registry
from rlds_builders.option_syntax import format_options, use_command_flags
from tests.support.cli_runner import run_cli


def test_collect_flags_maps_keywords_to_flags():
    flags = collect_flags(expand_option_groups(convert.run))
    expected_flags = {
        "format": "--from",
        "last_step": "--last-step",
        "correct_fps": "--correct-fps",
        "every": "--every",
    }
    assert flags.items() >= expected_flags.items() and "src" not in flags


def test_format_options_returns_flags_only_during_command(monkeypatch):
    remedy_options = {"last_step": "real", "skip_bad": True, "action": "a b"}
    monkeypatch.setattr("rlds_builders.api.conversion.convert", lambda *_, **__: format_options(remedy_options))
    assert run_cli("convert", "a", "b").stdout == "--last-step real --skip-bad -o 'action=a b'\n"
    assert format_options(remedy_options) == "last_step='real', skip_bad=True, action='a b'"


@pytest.mark.parametrize("name", [format.name for format in registry.iter_formats() if format.export])
def test_formats_lists_restore_once_for_an_export(name):
    assert run_cli("formats", name).stdout.count("read  restore=true") == 1


def test_make_app_suggests_a_change_for_a_misspelled_flag():
    assert "--trim-idle" in run_cli("convert", "a", "b", "--trim-idl").stderr


@pytest.mark.parametrize(
    "value", ["on", "1e3", "007", "a: b", "[x]", "*", "a #b", "a b", "/", "infos/*", ["no", "x"], 3]
)
def test_format_options_round_trips_through_the_command_line_parser(value):
    with use_command_flags({}):
        _, pair = shlex.split(format_options({"ignore": value}))
    assert parse_format_options([pair]) == {"ignore": value}
