"""Refuses work that would hang in a forked process."""

import os

import torch

from ..errors import InputError

_threaded_processes: set[int] = set()


def require_safe_process(device: torch.device) -> None:
    """A fork inherits neither CUDA nor torch's OpenMP threads, and would wait for the latter for ever."""
    if device.type == "cpu" and torch.get_num_threads() == 1:
        return
    if _threaded_processes - {os.getpid()}:
        other_way = ", or call torch.set_num_threads(1) in it" if device.type == "cpu" else ""
        raise InputError(
            "this process was forked from one that had used an engine, and cannot use torch's threads or "
            f"devices; start it with multiprocessing's 'spawn' method{other_way}"
        )
    _threaded_processes.add(os.getpid())
