"""CUDA graphs of passes on static buffers."""

from collections.abc import Callable, Hashable

import torch

from contrafuse.triton_kernels.capture import capture, on_side_stream

from ..lru import LRU
from ..ops.contract import Backend


class Graphs:
    def __init__(self, device: torch.device) -> None:
        self._graphs: LRU[tuple[torch.cuda.CUDAGraph, object]] = LRU(256)
        self._device = device
        # Nothing that a pass allocates outlives it, so all graphs can share memory in any order.
        # The pool comes from a kept graph, as torch refuses one whose graphs are all gone.
        self._pool: object = None

    def run(self, key: Hashable, work: Callable[[], None]) -> None:
        """Does the work, which must be the same for equal keys. The first time, it is also captured."""
        if known := self._graphs.get(key):
            known[0].replay()
            return
        # Capturing executes nothing. This run gives the result, and sets up kernels and cuBLAS.
        with on_side_stream(self._device):
            work()
            # A graph keeps the address of cuBLAS's workspace, and `torch.compile` frees that one. Without
            # one, the capture allocates it from the graphs' own pool.
            torch._C._cuda_clearCublasWorkspaces()
            try:
                graph = capture(work, self._pool)
            finally:
                torch._C._cuda_clearCublasWorkspaces()
        self._pool = graph.pool()
        self._graphs.put(key, (graph, work))  # `work` keeps the captured buffers alive


def graphs_for(backend: Backend, device: torch.device) -> Graphs | None:
    return Graphs(device) if backend.capturable and backend.graphs and device.type == "cuda" else None
