"""Capturing CUDA graphs cheaply. Needs torch only."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from threading import RLock
from typing import Any

import torch

_lock = RLock()


@contextmanager
def on_side_stream(device: torch.device) -> Iterator[None]:
    """Runs a block on the stream for captures, in order with the current one. One thread at a time."""
    with _lock:
        current, side = torch.cuda.current_stream(device), _side_stream(device)
        side.wait_stream(current)
        try:
            with torch.cuda.stream(side):
                yield
        finally:
            current.wait_stream(side)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device, because cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


def capture(work: Callable[[], object], pool: Any = None) -> torch.cuda.CUDAGraph:
    """Records `work` within `on_side_stream`, where it must have run before."""
    # `torch.cuda.graph` would also wait for the device and empty the allocator's cache.
    graph = torch.cuda.CUDAGraph()
    with _collector_paused():
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
    return graph


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A collection could destroy an older graph, which CUDA forbids during a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
