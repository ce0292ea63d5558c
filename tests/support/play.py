"""A counter environment, and helpers that control the web page of the `play` command."""

import re
import subprocess
import time
from contextlib import contextmanager

import rlds_builders as rb
from tests.support.browser import serve_app
from tests.support.cli_runner import COMMAND, build_subprocess_env

# Terminates after `length` steps. The action is one of 4 numbers, or 2 floats if `continuous`.
COUNTER_ENV_SOURCE = """
import os, pathlib
import gymnasium, numpy as np

class CounterEnv(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, np.inf, ())
    render_mode = "rgb_array"
    def __init__(self, length=1000, continuous=False, crash_action=None):
        self.length, self.crash_action = int(length), crash_action
        self.action_space = gymnasium.spaces.Box(-1, 1, (2,)) if continuous else gymnasium.spaces.Discrete(4)
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return np.float32(0), {}
    def step(self, action):
        if self.crash_action is not None and action == self.crash_action:
            os._exit(7)
        self.step_count += 1
        pathlib.Path(__file__).with_suffix(".pid").write_text(str(os.getpid()))
        return np.float32(self.step_count), 123456.0, self.step_count == self.length, False, {}
    def render(self):
        return np.full((40, 60 + 20 * (self.step_count % 2), 3), 128, np.uint8)
"""


def write_counter_env(directory):
    """Write `COUNTER_ENV_SOURCE` into `directory`, and return the name of its environment factory for `play`."""
    (directory / "counter_env.py").write_text(COUNTER_ENV_SOURCE)
    return f"{directory}/counter_env.py:CounterEnv"


@contextmanager
def serve_counter_env(directory, controls=None, rate=None, seed=0, **options):
    """Yield the URL of a server that records into `directory / "played"`."""
    from rlds_builders.viewer.play_app import PlayApp

    controls_file = directory / "controls.yaml" if controls else None
    if controls_file:
        controls_file.write_text(controls)
    play_app = PlayApp(write_counter_env(directory), directory / "played", options, controls_file, rate, seed)
    with serve_app("play", play_app.routes) as url:
        yield url


@contextmanager
def start_play_command(*arguments):
    """Start `play` with `arguments`, and yield its process, which leads a process group, and its URL."""
    popen_options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [*COMMAND, "play", *map(str, arguments)]
    with subprocess.Popen(command, env=build_subprocess_env(), start_new_session=True, **popen_options) as process:
        try:
            match = re.search(r"http://\S+", process.stdout.readline())
            assert match, process.stderr.read()
            yield process, match[0]
        finally:
            process.kill()


def join_game(page, player="Ada"):
    page.get_by_label("Your name").fill(player)
    page.keyboard.press("Enter")
    page.get_by_text("Press a key to begin.").wait_for()
    return page


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def wait_for_counter(page, unit, expected):
    page.locator(".fact", has_text=re.compile(f"^{expected}{unit}$")).wait_for()


def wait_for_ending(page):
    page.get_by_text("Enter keeps it").wait_for()


def wait_for_path(page, path, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not path.exists():
        assert time.monotonic() < deadline, f"{path} does not exist after {timeout_seconds} s"
        page.wait_for_timeout(20)


def read_episodes(directory):
    """Return the episodes in `directory / "played"`, ordered by seed."""
    return sorted(rb.open(directory / "played"), key=lambda episode: episode["episode_metadata/seed"])


def read_actions(directory):
    return [episode.steps["action"][:-1].tolist() for episode in read_episodes(directory)]


class ReplyGate:
    """A WebSocket proxy for a page that buffers the server's replies between `close` and `open`."""

    def __init__(self, page):
        self._buffered_replies = None
        page.route_web_socket("**/game", self._connect_route)
        page.reload()

    def _connect_route(self, route):
        self._route, server = route, route.connect_to_server()
        server.on_message(self._forward_reply)

    def _forward_reply(self, reply):
        if self._buffered_replies is None:
            self._route.send(reply)
        else:
            self._buffered_replies.append(reply)

    def close(self):
        self._buffered_replies = []

    def open(self):
        replies, self._buffered_replies = self._buffered_replies, None
        for reply in replies:
            self._route.send(reply)
