"""Which KV slot holds what. Plain Python: the tensors are in `storage`."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence

SCRATCH = 0
"""The slot that padding tokens write to. It is also the root of the prefix index."""


class SlotPool:
    """Reference-counted slots, one a token, with an index from prompt prefixes to the slots that hold them.

    The index is a trie: (slot of the previous token, this token's key) → slot. An indexed slot that nobody
    holds stays idle until its room is needed, least recently used first.
    """

    def __init__(self) -> None:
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
    def held(self) -> int:
        return self.capacity - len(self._free) - len(self._idle)

    def grow(self, capacity: int) -> None:
        self._free[:0] = range(capacity, self.capacity, -1)
        self._holders += [0] * (capacity - self.capacity)

    def match(self, keys: Sequence[Hashable]) -> list[int]:
        """The slots of the longest known prefix. The last token is always computed, for its logits."""
        slots, slot = [], SCRATCH
        for key in keys[:-1]:
            if not (slot := self._index.get((slot, key), SCRATCH)):
                break
            slots.append(slot)
        return slots

    def claim(self, keys: Sequence[Hashable], room: int) -> tuple[list[int], int]:
        """Slots for a prompt and `room` more tokens, and how many of them are filled already.

        The rest of the prompt is indexed at once, so the caller must fill it before anyone reads it.
        """
        slots = self.match(keys)
        known = len(slots)
        for slot in slots:
            self._idle.pop(slot, None)
        while len(slots) < len(keys) + room:
            if not self._free:
                self._evict()
            slots.append(self._free.pop())
        for slot in slots:
            self._holders[slot] += 1
        for at in range(known, len(keys)):
            entry = (slots[at - 1] if at else SCRATCH, keys[at])
            if self._index.setdefault(entry, slots[at]) == slots[at]:
                self._entry[slots[at]] = entry
        return slots, known

    def release(self, slots: Sequence[int]) -> None:
        # Backwards, so that a slot is evicted before the one that its index entry names.
        for slot in reversed(slots):
            self._holders[slot] -= 1
            if not self._holders[slot]:
                if slot in self._entry:
                    self._idle[slot] = None
                else:
                    self._free.append(slot)

    def clear(self) -> None:
        while self._idle:
            self._evict()
        self._free.sort(reverse=True)

    def _evict(self) -> None:
        slot, _ = self._idle.popitem(last=False)
        del self._index[self._entry.pop(slot)]
        self._free.append(slot)
