"""The images behind a task, and digests that tell when one of their files has changed."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from ..engine import Task
from ..errors import InputError
from ..prompts.images import ImageSource, is_path
from ..prompts.messages import normalize

_REMEMBERED_FILES = 2**14


def sources(task: Task) -> list[ImageSource]:
    try:
        return normalize(task.messages, str)[1]
    except InputError:
        return []  # the engine reports it


class Digests:
    """Reads each image file once and remembers its digest, so every run needs a new instance."""

    def __init__(self) -> None:
        self._of_file = lru_cache(_REMEMBERED_FILES)(_digest_if_readable)

    def of(self, task: Task) -> list[str | None]:
        """The digest of each of the task's images, or None for one that is not a readable file."""
        return [self._of_file(Path(source)) if is_path(source) else None for source in sources(task)]

    def changed(self, task: Task, stored: Sequence[str | None]) -> ImageSource | None:
        """An image whose file is still there, but holds something else than it did."""
        compared = zip(sources(task), stored, self.of(task), strict=False) if any(stored) else ()
        return next((source for source, then, now in compared if then and now and then != now), None)


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _digest_if_readable(path: Path) -> str | None:
    try:
        return digest(path) if path.is_file() else None  # reading a pipe would empty it
    except OSError:
        return None
