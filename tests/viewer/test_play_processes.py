"""Signals to `play`, and the isolation of players from each other."""

import os
import signal

import numpy as np
import pytest

from rlds_builders.viewer.play_app import PlayApp
from tests.support.browser import serve_app
from tests.support.play import (
    COUNTER_ENV_SOURCE,
    join_game,
    press_keys,
    read_actions,
    read_episodes,
    serve_counter_env,
    start_play_command,
    wait_for_counter,
    wait_for_path,
    write_counter_env,
)

PYGAME_ENV_SOURCE = """
import pygame

class PygameEnv(CounterEnv):
    def __init__(self):
        super().__init__()
        pygame.init()
        self.screen, self.font = pygame.display.set_mode((60, 40)), pygame.font.Font(None, 12)
    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)
        return super().reset(seed=seed)
    def step(self, action):
        return np.float32(np.random.rand()), *super().step(action)[1:]
    def render(self):
        self.screen.blit(self.font.render("score", True, "white").convert(), (0, 0))
        return pygame.surfarray.array3d(self.screen)
    def close(self):
        pygame.quit()
        open(__file__ + ".closed", "w").close()
"""


@pytest.mark.parametrize("signal_name", ["SIGHUP", "SIGTERM", "SIGINT", "SIGKILL"])
def test_play_stores_open_episodes_on_signal(new_page, tmp_path, signal_name):
    arguments = [write_counter_env(tmp_path), tmp_path / "played", "--seed", 0, "-o", "length=2"]
    with start_play_command(*arguments) as (process, url):
        running_page, ended_page = join_game(new_page(url)), join_game(new_page(url), "Bob")
        running_page.keyboard.press("1")
        wait_for_counter(running_page, "steps", 1)
        press_keys(ended_page, "2", "3")
        ended_page.get_by_label("Tags").fill("good, a/b")
        ended_page.get_by_text("no slash").wait_for()  # The reply shows that the server has the tags.
        os.killpg(process.pid, getattr(signal, signal_name))
        stdout, stderr = process.communicate(timeout=120)  # The players' processes also hold these pipes.
    if signal_name != "SIGKILL":
        assert (process.returncode, stderr) == (0, "")
        assert "Added 2 episodes" in stdout
    assert read_actions(tmp_path) == [[1], [2, 3]]
    flags = [(episode["invalid"], episode["episode_metadata/tags/good"]) for episode in read_episodes(tmp_path)]
    assert flags == [(True, False), (False, True)]


def test_play_stores_open_episode_on_sigterm_to_player_process(new_page, tmp_path):
    with start_play_command(write_counter_env(tmp_path), tmp_path / "played") as (process, url):
        page = join_game(new_page(url))
        page.keyboard.press("1")
        wait_for_counter(page, "steps", 1)
        # Signal every process, as systemd and Slurm do.
        for pid in (int((tmp_path / "counter_env.pid").read_text()), process.pid):
            os.kill(pid, signal.SIGTERM)
        stdout, stderr = process.communicate(timeout=120)
    assert (process.returncode, stderr) == (0, "")
    assert "Added 1 episode" in stdout
    assert read_actions(tmp_path) == [[1]]


def test_play_continues_after_other_pygame_env_closes(new_page, tmp_path):
    (tmp_path / "envs.py").write_text(COUNTER_ENV_SOURCE + PYGAME_ENV_SOURCE)
    app = PlayApp(f"{tmp_path}/envs.py:PygameEnv", tmp_path / "played", {}, seed=0)
    (closed_marker := tmp_path / "envs.py.closed").unlink()
    with serve_app("play", app.routes) as url:
        open_page, closing_page = join_game(new_page(url)), join_game(new_page(url), "Bob")
        for page in (open_page, closing_page):
            page.keyboard.press("1")
            wait_for_counter(page, "steps", 1)
        closing_page.close()
        wait_for_path(open_page, closed_marker)
        press_keys(open_page, "2", "3", "Backspace")
        open_page.get_by_role("button", name="Keep").click()
        wait_for_counter(open_page, "kept", 1)
    assert read_actions(tmp_path) == [[1, 2, 3], [1]]
    for seed, episode in enumerate(read_episodes(tmp_path)):
        expected_observations = np.random.RandomState(seed).rand(len(episode) - 1).astype(np.float32)
        assert episode.steps["observation"][1:].tolist() == expected_observations.tolist()


def test_play_continues_after_other_env_crashes(new_page, tmp_path):
    with serve_counter_env(tmp_path, crash_action=3) as url:
        open_page, crashing_page = join_game(new_page(url)), join_game(new_page(url), "Bob")
        crashing_page.keyboard.press("3")
        crashing_page.get_by_text("exited with status 7").wait_for()
        open_page.keyboard.press("1")
        wait_for_counter(open_page, "steps", 1)
    assert read_actions(tmp_path) == [[1]]
