"""A guard that disables calls from TensorFlow's threads into Python before the interpreter shuts down."""

import atexit
import os
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf


class ShutdownSafeCaller:
    """Calls Python functions from a TensorFlow graph, unless the interpreter is shutting down.

    A thread that enters Python during shutdown never returns, and its iterator then blocks forever. Any downstream
    `prefetch` or parallel `map` creates such a thread, so the check runs in TensorFlow, before the call.
    """

    def __init__(self) -> None:
        with tf.init_scope(), tf.device("CPU:0"):
            self._lock = tf.CriticalSection()
            # `_shutdown_flag` is a hash table, because a distribution strategy would move a `tf.Variable` to its own
            # devices.
            self._shutdown_flag = tf.lookup.experimental.MutableHashTable(
                tf.string, tf.bool, False, experimental_is_anonymous=True
            )
        self._process_id = os.getpid()
        atexit.register(self._disable_calls)

    def call_function(
        self, function: Callable[..., Any], arguments: Sequence[tf.Tensor], empty_tensors: list[tf.Tensor]
    ) -> Any:
        """Call `function` on `arguments` like `tf.numpy_function`. During shutdown, return `empty_tensors` instead."""

        def call_python() -> Any:
            return tf.numpy_function(function, arguments, [tensor.dtype for tensor in empty_tensors])

        return tf.nest.flatten(
            self._lock.execute(lambda: tf.cond(self._shutdown_flag.size() > 0, lambda: empty_tensors, call_python))
        )

    def _disable_calls(self) -> None:
        """Wait for any `call_function` in progress, then set `_shutdown_flag` to disable later calls."""
        if os.getpid() == self._process_id:  # A forked child does not inherit TensorFlow's threads.
            self._lock.execute(lambda: self._shutdown_flag.insert("closed", True))
