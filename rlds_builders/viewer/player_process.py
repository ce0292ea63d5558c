"""Runs a `PlayerSession` in a separate process.

Environments have process-wide state, such as pygame's display and fonts and NumPy's global random generator. In a
shared process, one player's `reset` or `close` would change or end the other players' episodes.
"""

import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from loky.backend import get_context

from rlds_builders.building.interrupts import install_termination_handlers
from rlds_builders.errors import Error
from rlds_builders.viewer.input_bindings import Controls
from rlds_builders.viewer.playable_environments import Game
from rlds_builders.viewer.player_session import PlayerMessage, PlayerSession

_SEED_REQUEST = "seed"


class SessionResult(NamedTuple):
    """The last message of a player's process."""

    stored_count: int
    error_message: str = ""
    error_traceback: str = ""


class SessionEndedError(Exception):
    """The player's process has ended. `PlayerProcess.close` returns the cause."""


class PlayerProcess:
    """The server's handle on one player's process. The methods block, and must be called one at a time."""

    def __init__(self, make_game: Callable[[], Game], controls: Controls, get_next_seed: Callable[[], int]) -> None:
        context = get_context("loky")  # A multithreaded server cannot safely fork.
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(target=_run_session, args=(child_connection, make_game, controls))
        with child_connection:
            self._process.start()
        self._get_next_seed = get_next_seed
        self._stored_count = 0
        self._session_result: SessionResult | None = None

    def request_reply(self, message: PlayerMessage | None) -> dict[str, Any] | None:
        """Return the session's reply to `message`. None as `message` ends the session."""
        try:
            with suppress(OSError):  # A process that has exited may have left its result in the pipe.
                self._connection.send(message)
            while (reply := self._connection.recv()) == _SEED_REQUEST:
                self._connection.send(self._get_next_seed())
        except (EOFError, OSError):
            self._process.join()
            error_message = f"The environment's process exited with status {self._process.exitcode}."
            reply = SessionResult(self._stored_count, error_message)
        if isinstance(reply, SessionResult):
            self._session_result = reply
            raise SessionEndedError
        self._stored_count = (reply or {}).get("kept", self._stored_count)
        return reply

    def close(self) -> SessionResult:
        """Wait until the open episode is stored and the process has exited."""
        while self._session_result is None:
            with suppress(SessionEndedError):
                self.request_reply(None)
        self._connection.close()
        self._process.join()
        return self._session_result


def _run_session(connection: Connection, make_game: Callable[[], Game], controls: Controls) -> None:
    # The server handles the terminal's signals, and then ends the session. This process still needs termination
    # handlers, because a service manager signals every process.
    if sys.platform == "win32":
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    else:
        os.setsid()
    install_termination_handlers()
    game, error_details = None, ("", "")
    try:
        game = make_game()
        try:
            session = PlayerSession(game, controls, partial(_request_seed, connection))
            for message in _receive_messages(connection):
                reply = session.handle_message(message)
                with suppress(OSError):
                    connection.send(reply)
        finally:
            game.close()
    except KeyboardInterrupt:
        pass
    except Exception as error:  # The environment may raise anything.
        is_expected = isinstance(error, Error)
        error_details = (
            (str(error), "") if is_expected else (f"{type(error).__name__}: {error}", traceback.format_exc())
        )
    with suppress(OSError, KeyboardInterrupt):
        connection.send(SessionResult(game.stored_count if game else 0, *error_details))


def _receive_messages(connection: Connection) -> Iterator[PlayerMessage]:
    """Yield messages from `connection` until the server sends None or is killed."""
    with suppress(EOFError, OSError):
        yield from iter(connection.recv, None)


def _request_seed(connection: Connection) -> int:
    connection.send(_SEED_REQUEST)
    return int(connection.recv())
