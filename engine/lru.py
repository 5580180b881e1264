"""A cache under a memory budget."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class LRU(Generic[Value]):
    """Holds values whose sizes sum to at most `budget`; the least recently used go first."""

    def __init__(self, budget: int, entries: int = 512) -> None:
        """`entries` bounds their number, since small values cost more in Python objects than in tensors."""
        self._budget, self._most_entries = budget, entries
        self._entries: OrderedDict[Hashable, tuple[Value, int]] = OrderedDict()
        self._size = 0

    def get(self, key: Hashable) -> Value | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: Hashable, value: Value, size: int = 1) -> Value:
        self._size += size - self._entries.pop(key, (value, 0))[1]
        self._entries[key] = (value, size)
        while self._entries and (self._size > self._budget or len(self._entries) > self._most_entries):
            self._size -= self._entries.popitem(last=False)[1][1]
        return value

    def clear(self) -> None:
        self._entries.clear()
        self._size = 0
