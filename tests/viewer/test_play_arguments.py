"""`--seed`, `-o` and the factory's imports in `play`."""

import sys

import pytest

from rlds_builders.cli.options import parse_format_options
from rlds_builders.viewer.play_app import PlayApp
from tests.support.browser import serve_app
from tests.support.cli_runner import run_cli
from tests.support.play import (
    join_game,
    read_actions,
    read_episodes,
    serve_counter_env,
    wait_for_counter,
    wait_for_ending,
    write_counter_env,
)


@pytest.fixture(autouse=True)
def restore_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_play_skips_stored_seeds_on_second_start(new_page, tmp_path):
    for first_seed in (6, 5):
        with serve_counter_env(tmp_path, seed=first_seed, length=1) as url:
            page = join_game(new_page(url))
            for kept_count in (1, 2):
                page.keyboard.press("1")
                wait_for_ending(page)
                page.keyboard.press("Enter")
                wait_for_counter(page, "kept", kept_count)
    assert [int(episode["episode_metadata/seed"]) for episode in read_episodes(tmp_path)] == [5, 6, 7, 8]


def test_play_loads_factory_that_imports_sibling_module(new_page, tmp_path):
    write_counter_env(tmp_path)
    (tmp_path / "factory.py").write_text("from counter_env import CounterEnv\ndef make_env(): return CounterEnv()")
    with serve_app("play", PlayApp(f"{tmp_path}/factory.py:make_env", tmp_path / "played", {}).routes) as url:
        page = join_game(new_page(url))
        page.keyboard.press("2")
        wait_for_counter(page, "steps", 1)
    assert read_actions(tmp_path) == [[2]]


@pytest.mark.parametrize(
    ("env", "option", "expected"),
    [
        ("FrozenLake-v1", "map_name=9x9", "Cannot make FrozenLake-v1 with map_name='9x9': KeyError"),
        ("CartPole-v1", "max_episode_steps=many", "Cannot make CartPole-v1 with max_episode_steps='many'"),
        ("CartPole-v1", "gravty=3", "unexpected keyword argument 'gravty'. Check"),
        ("Pendulum-v1", "g=strong", "Cannot run Pendulum-v1 with g='strong': TypeError"),
        ("Pendulum-v1", "g=2020-13-45", "The value of g is not valid YAML"),
        (None, "length=long", "CounterEnv with length='long': ValueError"),
    ],
)
def test_play_reports_bad_option_in_one_line(tmp_path, env, option, expected):
    cli_result = run_cli("play", env or write_counter_env(tmp_path), tmp_path / "played", "-o", option)
    (line,) = cli_result.stderr.splitlines()
    assert (cli_result.exit_code, cli_result.stdout) == (2, "")
    assert expected in line
    assert not list(tmp_path.rglob("*tfrecord*"))


def test_parse_format_options_reads_scientific_notation():
    assert parse_format_options(["dt=1e-3", "name='1e3'"]) == {"dt": 0.001, "name": "1e3"}


def test_play_does_not_store_trial_step(tmp_path):
    app = PlayApp("Pendulum-v1", tmp_path / "played", {"max_episode_steps": 1})
    assert not app.path.exists()
