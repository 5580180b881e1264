"""Brings questions about one image together, so that they find it in the engine's caches."""

import os
from collections.abc import Hashable, Iterable, Iterator

from ..engine import Task
from .answers import Group
from .images import sources

WINDOW_ROWS = 4096
WINDOW_BYTES = 2**26


def by_image(tasks: Iterable[tuple[int, Task, int]]) -> Iterator[Group]:
    """Groups (index, task, size in bytes) by image within a sliding window, in order of their first rows."""
    groups: dict[Hashable, list[tuple[int, Task]]] = {}
    sizes: dict[int, int] = {}
    buffered_bytes = 0
    for index, task, size in tasks:
        groups.setdefault(_images(task) or index, []).append((index, task))
        sizes[index] = size
        buffered_bytes += size
        while len(sizes) >= WINDOW_ROWS or buffered_bytes > WINDOW_BYTES:
            oldest = groups.pop(next(iter(groups)))
            buffered_bytes -= sum(sizes.pop(row) for row, _ in oldest)
            yield oldest
    yield from groups.values()


def _images(task: Task) -> tuple[Hashable, ...]:
    return tuple(os.fspath(s) if isinstance(s, str | bytes | os.PathLike) else id(s) for s in sources(task))
