"""Times a launch as a decoder meets it: inside a CUDA graph, with its data out of the L2 cache."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch

from ..capture import capture, on_side_stream

_LAUNCHES = 8


def time_cold(launch: Callable[[], object], device: torch.device, replays: int = 5) -> float:
    """The median microseconds that `launch` adds to a graph in which the cache is flushed before it."""
    # Flushing by reading leaves no dirty lines whose write-back the launch would pay for.
    # Summing short rows into `out` allocates nothing, so the graphs reserve no memory of their own.
    cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    ballast = torch.zeros(2 * cache_bytes // 4096, 1024, dtype=torch.float32, device=device)
    flush = partial(torch.sum, ballast, 1, out=ballast.new_empty(len(ballast)))
    with on_side_stream(device):
        graphs = [_capture([flush]), _capture([flush, launch])]
        marks = [[torch.cuda.Event(enable_timing=True) for _ in range(3)] for _ in range(replays)]
        for graph in graphs:  # uploads the graphs, and lets the host get ahead of the device
            graph.replay()
        for start, *ends in marks:
            start.record()
            for graph, end in zip(graphs, ends, strict=True):
                graph.replay()
                end.record()
    marks[-1][-1].synchronize()
    added = [middle.elapsed_time(end) - start.elapsed_time(middle) for start, middle, end in marks]
    return float(1000 * statistics.median(added) / _LAUNCHES)


def _capture(calls: Sequence[Callable[[], object]]) -> torch.cuda.CUDAGraph:
    for call in calls:  # compiling and creating handles cannot be captured
        call()
    return capture(lambda: [call() for call in list(calls) * _LAUNCHES])
