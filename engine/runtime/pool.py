"""Which KV slot holds what. This is plain Python, and the tensors are the worker's."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence

SCRATCH = 0
"""The slot that padding tokens write to. It is also the root of the prefix index."""

_FIRST_CAPACITY = 1024
_MAX_IDLE = 1 << 17


class SlotPool:
    """Reference-counted slots, one a token, with an index from prompt prefixes to the slots that hold them.

    The index is a trie: (slot of the previous token, this token's key) → slot. An indexed slot that nobody
    holds stays idle. The pool grows up to its budget, then evicts idle slots, least recently used first, and
    passes the budget only when it has none.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._holders = [1]
        self._free: list[int] = []
        self._index: dict[tuple[int, Hashable], int] = {}
        self._entry: dict[int, tuple[int, Hashable]] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def capacity(self) -> int:
        return len(self._holders) - 1

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def in_use(self) -> int:
        return self.capacity - len(self._free) - len(self._idle)

    def match(self, keys: Sequence[Hashable]) -> list[int]:
        """Returns the slots of the longest prefix that the index knows."""
        slots, slot = [], SCRATCH
        for key in keys:
            if not (slot := self._index.get((slot, key), SCRATCH)):
                break
            slots.append(slot)
        return slots

    def retain(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self._idle.pop(slot, None)
            self._holders[slot] += 1

    def allocate(self, count: int) -> list[int]:
        while (missing := count - len(self._free)) > 0:
            if self.capacity < self.budget and len(self._idle) < _MAX_IDLE:
                self._grow(min(max(2 * self.capacity, _FIRST_CAPACITY), self.budget))
            elif self._idle:
                self._evict()
            else:
                self._grow(self.capacity + max(missing, self.capacity // 4))
        slots = [self._free.pop() for _ in range(count)]
        for slot in slots:
            self._holders[slot] = 1
        return slots

    def index(self, keys: Sequence[Hashable], slots: Sequence[int], start: int, end: int) -> None:
        """Lets others find a prompt's slots from `start` to `end`, which must be filled before they read."""
        for at in range(start, end):
            entry = (slots[at - 1] if at else SCRATCH, keys[at])
            if entry in self._index or (at and entry[0] not in self._entry):
                return  # another branch's slots stand for this prefix
            self._index[entry], self._entry[slots[at]] = slots[at], entry

    def release(self, slots: Sequence[int]) -> None:
        # This goes backwards, so that a slot is evicted before the one that its index entry names.
        for slot in reversed(slots):
            self._holders[slot] -= 1
            if not self._holders[slot]:
                if slot in self._entry:
                    self._idle[slot] = None
                else:
                    self._free.append(slot)

    def _grow(self, capacity: int) -> None:
        self._free[:0] = range(capacity, self.capacity, -1)
        self._holders += [0] * (capacity - self.capacity)

    def _evict(self) -> None:
        slot, _ = self._idle.popitem(last=False)
        del self._index[self._entry.pop(slot)]
        self._free.append(slot)
