"""Keeps idle OpenMP threads from slowing the thread that decodes."""

import ctypes
from collections.abc import Callable
from functools import cache

import torch

_SOFT_PAUSE = 1


def release_threads() -> None:
    """Ends the calling thread's OpenMP team, which its next parallel op starts again.

    Each thread that runs torch ops gets a team. Once the teams together outnumber the cores, libgomp sleeps
    between ops where it would have spun, and a step of some 200 short ops takes a fifth longer.
    """
    if pause := _pause():
        pause(_SOFT_PAUSE)


@cache
def _pause() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
