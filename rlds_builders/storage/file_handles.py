"""File handles for objects that are pickled or forked."""

import os
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, ClassVar, Generic, TypeVar

T = TypeVar("T")

_MAX_OPEN_HANDLES = 16


class PerProcessHandle(Generic[T]):
    """A handle that calls `opener(*arguments)` on first use in each process, so processes share no file position.

    Only the last `_MAX_OPEN_HANDLES` handles stay open, however many files a dataset has.
    """

    _recently_opened: ClassVar[deque[weakref.ref["PerProcessHandle[Any]"]]] = deque()

    def __init__(self, opener: Callable[..., T], *arguments: Any) -> None:
        self._opener = opener
        self._arguments = arguments
        self._handle_by_pid: dict[int, T] = {}

    def __call__(self) -> T:
        handle = self._handle_by_pid.get(os.getpid())
        if handle is None:
            handle = self._handle_by_pid[os.getpid()] = self._opener(*self._arguments)
            self._recently_opened.append(weakref.ref(self))
            if len(self._recently_opened) > _MAX_OPEN_HANDLES and (oldest_handle := self._recently_opened.popleft()()):
                oldest_handle.close()
        return handle

    def close(self) -> None:
        """Release this process's handle, which closes when its last reference is dropped. The next call reopens it."""
        self._handle_by_pid.pop(os.getpid(), None)

    @classmethod
    def close_all_handles(cls) -> None:
        for reference in list(cls._recently_opened):
            if handle := reference():
                handle.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return PerProcessHandle, (self._opener, *self._arguments)
