"""How fast this device can read memory, and how much of it a decoding step has to read."""

import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from contrafuse.ops.contract import Linear

_SMALLEST, _LARGEST = 1 << 22, 1 << 31


def decoder_bytes(model: Any) -> int | None:
    """The weights that every step reads: layers, norm and head. None where a step reads only some experts."""
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    weights = {name: w for name, w in model.get_decoder().named_parameters() if w is not embedding}
    if any("experts" in name for name in weights):
        return None
    return int(head.nbytes + sum(weight.nbytes for weight in weights.values()))


def meter(device: torch.device, size: int) -> Callable[[], float]:
    """Measures bytes a second: the best pass of the best readers, as a low figure would flatter the engine.

    The buffer is as large as the weights, up to a limit, so that the processor's caches help it as much.
    """
    floats = min(max(size, _SMALLEST), _LARGEST) // (1 << 20) * (1 << 18)
    on_cpu = device.type == "cpu"
    # NumPy asks for huge pages.
    buffer = torch.from_numpy(np.ones(floats, np.float32)) if on_cpu else torch.ones(floats, device=device)
    repeats = 1 if on_cpu else 8  # enough work to hide a launch and a synchronisation

    def seconds(read: Callable[[], object]) -> float:
        torch.get_device_module(device).synchronize(device)
        began = time.perf_counter()
        for _ in range(repeats):
            read()
        torch.get_device_module(device).synchronize(device)
        return (time.perf_counter() - began) / repeats

    trials = sorted(
        ((min(seconds(read), seconds(read)), read) for read in _readers(buffer)), key=lambda t: t[0]
    )
    return lambda: buffer.nbytes / min(seconds(read) for _, read in trials[:2] for _ in range(4))


def _readers(buffer: Tensor) -> list[Callable[[], object]]:
    """Each moves the whole buffer once. They differ in how many streams they keep in flight."""
    first, second = buffer.chunk(2)
    readers: list[Callable[[], object]] = [buffer.sum, partial(torch.dot, first, second)]
    if buffer.is_cuda:
        readers.append(partial(first.copy_, second))
    for width in (1024, 4096, 16384):
        matrix = buffer.view(-1, width)
        readers += [partial(torch.mv, matrix, matrix[0].clone()), partial(torch.sum, matrix, 1)]
        if buffer.is_cpu and find_spec("contrafuse._cpu"):
            project_add = import_module("contrafuse.ops.native").backend().project_add
            readers.append(project_add(matrix[:1].clone(), Linear(matrix, None), torch.zeros(1, len(matrix))))
    return readers
