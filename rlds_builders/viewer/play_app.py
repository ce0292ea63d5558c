"""The server side of `play`: one WebSocket and process per player, and a shared seed generator."""

import asyncio
import itertools
import json
import os
import secrets
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from starlette.routing import WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect

from rlds_builders.api import dataset
from rlds_builders.configuration.yaml_files import validate_tree
from rlds_builders.errors import UsageError
from rlds_builders.storage.paths import PathLike
from rlds_builders.viewer.input_bindings import Controls
from rlds_builders.viewer.playable_environments import is_factory_name, make_game, translate_environment_errors
from rlds_builders.viewer.player_process import PlayerProcess, SessionEndedError
from rlds_builders.viewer.player_session import PlayerMessage

_SEED_FIELD = "episode_metadata/seed"


class PlayApp:
    """The routes of `play`. Each browser tab gets a separate environment and recorder.

    Seeds are random, or count up from `seed` and skip those that `dst` already contains.
    """

    def __init__(
        self,
        env: str,
        dst: PathLike,
        options: Mapping[str, Any],
        controls: Path | None = None,
        rate: float | None = None,
        seed: int | None = None,
    ) -> None:
        for driver_variable in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):  # Prevent pygame from opening a window.
            os.environ.setdefault(driver_variable, "dummy")
        self._env_name, self._make_game = env, partial(make_game, env, dst, options)
        self._stored_counts: list[int] = []
        with closing(self._make_game()) as game:  # Report configuration errors before any player connects.
            self._controls, self.path = Controls.from_game(game, controls, rate), game.writer.path
            with translate_environment_errors("run", env, options):
                game.reset(0)
                game.render_frame()
                # Many options are first used in `step`. An environment from a factory may drive hardware, so it is not
                # stepped until a player presses a key.
                if options and not is_factory_name(env):
                    game.step(self._controls.select_action(dict.fromkeys(next(iter(self._controls.bindings)), 1)))
                    game.discard_episode()
        self._get_next_seed = _make_seed_generator(seed, self.path)

    @property
    def stored_count(self) -> int:
        """The number of episodes that the finished sessions have stored."""
        return sum(self._stored_counts)

    @property
    def routes(self) -> list[WebSocketRoute]:
        return [WebSocketRoute("/game", self._serve_player)]

    async def _serve_player(self, socket: WebSocket) -> None:
        await socket.accept()
        process = PlayerProcess(self._make_game, self._controls, self._get_next_seed)
        with ThreadPoolExecutor(1) as executor:
            try:
                await _send_if_connected(socket, {"name": self._env_name, **self._controls.to_json()})
                with suppress(SessionEndedError):
                    await _relay_messages(socket, process, executor)
            finally:  # A second Ctrl-C cancels this task, and must not cancel `_end_session`.
                error_message = await asyncio.shield(asyncio.wrap_future(executor.submit(self._end_session, process)))
        if error_message:
            await _send_if_connected(socket, {"fault": error_message})
        with suppress(WebSocketDisconnect, RuntimeError):
            await socket.close()

    def _end_session(self, process: PlayerProcess) -> str:
        """Close `process`, and return its error message, which is empty after a normal end."""
        session_result = process.close()
        self._stored_counts.append(session_result.stored_count)
        if session_result.error_message:
            print(session_result.error_traceback or f"error: {session_result.error_message}", file=sys.stderr)
        return session_result.error_message


async def _relay_messages(socket: WebSocket, process: PlayerProcess, executor: ThreadPoolExecutor) -> None:
    """Forward each message from `socket` to `process`, including messages still queued when the page disconnects."""
    while (event := await socket.receive())["type"] == "websocket.receive":
        try:
            message = validate_tree(json.loads(event.get("text") or ""), PlayerMessage, "Invalid message")
        except (UsageError, json.JSONDecodeError) as error:
            await _send_if_connected(socket, {"fault": str(error)})
        else:
            if reply := await asyncio.wrap_future(executor.submit(process.request_reply, message)):
                await _send_if_connected(socket, reply)


async def _send_if_connected(socket: WebSocket, reply: dict[str, Any]) -> None:
    # Starlette and Uvicorn raise either exception for a closed socket.
    with suppress(WebSocketDisconnect, RuntimeError):
        await socket.send_json(reply)


def _make_seed_generator(first_seed: int | None, path: Path) -> Callable[[], int]:
    if first_seed is None:
        return partial(secrets.randbits, 31)
    return itertools.filterfalse(_read_stored_seeds(path).__contains__, itertools.count(first_seed)).__next__


def _read_stored_seeds(path: Path) -> set[int]:
    if not path.exists() or not any(path.iterdir()):
        return set()
    source = dataset.open(path, workers=1).source
    if _SEED_FIELD not in source.schema.episode:
        return set()
    mask_path = f"present/{_SEED_FIELD}"
    field_paths = [field for field in (_SEED_FIELD, mask_path) if field in source.schema.episode]
    seeds: set[int] = set()
    for batch in source.read(schema=source.schema.select_fields([], field_paths)):
        seeds.update(batch.episode[_SEED_FIELD][batch.episode.get(mask_path, ...)].ravel().tolist())
    return seeds
