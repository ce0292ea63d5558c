"""A least-recently-used cache. Unlike `functools.lru_cache`, it supports insertion, costs and early eviction."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Generic, TypeVar

KeyT = TypeVar("KeyT", bound=Hashable)
ValueT = TypeVar("ValueT")


class LruCache(Generic[KeyT, ValueT]):
    """A cache with a total cost of at most `capacity`. The latest entry is always kept. No value may be None.

    Each entry costs 1 unless `get_cost` returns the cost of a key. It has no lock, because a fork could leave one
    locked. Threads may share it without `get_cost`; with it, the caller must serialize access.
    """

    def __init__(self, capacity: float, get_cost: Callable[[KeyT], float] | None = None) -> None:
        self._capacity, self._get_cost = capacity, get_cost
        self._entries: OrderedDict[KeyT, ValueT] = OrderedDict()
        self._total_cost = 0.0

    def __contains__(self, key: KeyT) -> bool:
        return key in self._entries

    def get(self, key: KeyT) -> ValueT | None:
        """Return the value of `key` and mark it as used, or return None."""
        if (value := self._entries.get(key)) is not None:
            with suppress(KeyError):  # Another thread may have evicted `key`.
                self._entries.move_to_end(key)
        return value

    def put(self, key: KeyT, value: ValueT) -> None:
        if self.get(key) is None:
            self._evict_entries(key)
            self._total_cost += self._get_cost(key) if self._get_cost else 0
        self._entries[key] = value

    def get_or_load(self, key: KeyT, load_value: Callable[[KeyT], ValueT]) -> ValueT:
        """Return the value of `key`. A miss evicts before it calls `load_value`, so memory stays within `capacity`."""
        if (value := self.get(key)) is None:
            self._evict_entries(key)
            self.put(key, value := load_value(key))
        return value

    def _evict_entries(self, key: KeyT) -> None:
        get_cost = self._get_cost
        with suppress(KeyError):  # The cache is empty.
            while (self._total_cost + get_cost(key) if get_cost else len(self._entries) + 1) > self._capacity:
                evicted_key = self._entries.popitem(last=False)[0]
                self._total_cost -= get_cost(evicted_key) if get_cost else 0
