"""Handling of SIGINT, SIGTERM and SIGHUP: a commit is never interrupted, and the user is told the resulting state."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

NOTHING_CHANGED_MESSAGE = "Nothing was changed; run the same command again to resume."
_TERMINATION_SIGNALS = [signal.SIGTERM] if sys.platform == "win32" else [signal.SIGTERM, signal.SIGHUP]
_WORKER_EXIT_TIMEOUT_SECONDS = 3

# `interrupt_message` and `_termination_signal` are global, because signals are delivered to the process.
interrupt_message = NOTHING_CHANGED_MESSAGE
_termination_signal: int | None = None


def set_interrupt_message(message: str) -> None:
    """Set the `message` that the command prints if it is interrupted after this call."""
    global interrupt_message
    interrupt_message = message


def get_exit_status() -> int:
    """Return the shell's exit status for the signal that raised `KeyboardInterrupt`."""
    return 128 + (_termination_signal or signal.SIGINT)


def install_termination_handlers() -> None:
    """Make SIGTERM and SIGHUP raise `KeyboardInterrupt`, unless the signal is ignored, as under nohup.

    Call this only from the entry point of this package's own processes, never from library code.
    """
    main_pid = os.getpid()

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        global _termination_signal
        if os.getpid() != main_pid:
            # A forked worker that exits while sending a result blocks the parent process, so the worker waits
            # `_WORKER_EXIT_TIMEOUT_SECONDS` for the parent to stop it.
            signal.alarm(_WORKER_EXIT_TIMEOUT_SECONDS)
        elif _termination_signal is None:  # Shells and `timeout` signal twice, which must not abort the cleanup.
            _termination_signal = signal_number
            raise KeyboardInterrupt

    for signal_number in _TERMINATION_SIGNALS:
        if signal.getsignal(signal_number) == signal.SIG_DFL:
            signal.signal(signal_number, handle_signal)


@contextmanager
def defer_signals() -> Iterator[None]:
    """Delay the program's Python handlers for SIGINT, SIGTERM and SIGHUP until the block ends."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = [signal.SIGINT, *_TERMINATION_SIGNALS] if is_main_thread else []
    handlers = {
        signal_number: handler
        for signal_number in signal_numbers
        if callable(handler := signal.getsignal(signal_number))
    }
    received_signals: list[int] = []
    for signal_number in handlers:
        signal.signal(signal_number, lambda received_number, _: received_signals.append(received_number))
    try:
        yield
    finally:
        for signal_number, handler in handlers.items():
            signal.signal(signal_number, handler)
    for received_signal in dict.fromkeys(received_signals):
        signal.raise_signal(received_signal)


@contextmanager
def defer_signals_during_commit(completion_message: str) -> Iterator[None]:
    """Defer signals until the `with` block ends.

    If the block succeeds, a later or deferred interrupt reports `completion_message`.
    """
    is_complete = False
    try:
        with defer_signals():
            yield
            set_interrupt_message(completion_message)
            is_complete = True
    except KeyboardInterrupt:
        if is_complete:
            raise KeyboardInterrupt(completion_message) from None
        raise
