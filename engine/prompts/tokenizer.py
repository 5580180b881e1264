"""Lets several threads encode with one tokenizer."""

import os
from threading import RLock
from typing import Any

# There is one lock for the process, since engines may share a tokenizer.
LOCK = RLock()
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)


class LockedTokenizer:
    """Stands in for a tokenizer, and lets one thread encode at a time.

    A fast tokenizer stores each call's truncation and padding in its backend, where another call meets them.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._wrapped = tokenizer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with LOCK:
            return self._wrapped(*args, **kwargs)

    def encode(self, *args: Any, **kwargs: Any) -> Any:
        with LOCK:
            return self._wrapped.encode(*args, **kwargs)

    def __len__(self) -> int:
        return len(self._wrapped)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped, name)
