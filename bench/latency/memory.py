"""Peak memory with the weights, each entrant in a fresh process: none pays for another's leftovers."""

import ctypes
import gc
import re
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

from contrafuse.methods.registry import AnyMethod

from . import entrants
from .instructions import restricted
from .settings import Entrant, Settings
from .workload import load

MEANINGS = {
    "cpu": "the resident set of a fresh process",
    "cuda": "what torch reserves on the device in a fresh process, CUDA graphs included",
}


def is_measurable(device: torch.device) -> bool:
    return device.type == "cuda" or (device.type == "cpu" and sys.platform == "linux")


def peaks(settings: Settings, entrant: Entrant, methods: Sequence[AnyMethod]) -> list[int]:
    """Bytes for each method."""
    # The compiled peer keeps its code and static caches from one method to the next.
    groups = [[method] for method in methods] if entrant.kind == "compiled" else [methods]
    found = []
    for group in groups:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            found += process.submit(_peaks, settings, entrant, group, torch.get_num_threads()).result()
    return found


def release(device: torch.device) -> None:
    """Hands back to the system what is no longer in use."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()
    elif sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _peaks(settings: Settings, entrant: Entrant, methods: Sequence[AnyMethod], threads: int) -> list[int]:
    torch.set_num_threads(threads)
    workload = load(settings)
    device = workload.model.device
    for weight in workload.model.parameters():
        weight.detach().max()  # a mapped checkpoint is resident only where it has been read

    def answer(method: AnyMethod) -> None:
        if entrant.kind == "engine":
            entrants.engine_run(workload, entrants.wrap(workload, entrant), entrant, method)()
        else:
            entrants.peer_run(workload, entrant, method)()

    found = []
    with restricted(settings.instruction_set):
        for method in methods:
            release(device)
            _reset_peak(device)
            answer(method)
            found.append(_peak(device))
    return found


def _reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        Path("/proc/self/clear_refs").write_text("5")


def _peak(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
