"""Brings questions about one image together, so that they find it in the engine's caches."""

import os
from collections.abc import Hashable, Iterable, Iterator

from ..engine import Task
from .answers import Group
from .images import sources

WINDOW_ROWS = 4096
WINDOW_BYTES = 2**26


def by_image(tasks: Iterable[tuple[int, Task, int]]) -> Iterator[Group]:
    """From (index, task, its size in bytes): groups in order of their first row, within a sliding window."""
    groups: dict[Hashable, list[tuple[int, Task]]] = {}
    sizes: dict[int, int] = {}
    held = 0
    for index, task, size in tasks:
        groups.setdefault(_images(task) or index, []).append((index, task))
        sizes[index] = size
        held += size
        while len(sizes) >= WINDOW_ROWS or held > WINDOW_BYTES:
            oldest = groups.pop(next(iter(groups)))
            held -= sum(sizes.pop(row) for row, _ in oldest)
            yield oldest
    yield from groups.values()


def _images(task: Task) -> tuple[Hashable, ...]:
    return tuple(os.fspath(s) if isinstance(s, str | os.PathLike) else id(s) for s in sources(task))
