"""The ways to run a projection, and the choice between them by measurement."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
import triton
from torch import Tensor

from ..gpu import gpu_of
from ..scratch import scratch
from .pointwise import bind_activate, bind_normalize
from .projection import DOT_TOKENS, Finish, Linear, Tile, bind_projection
from .timing import time_cold

Route = Tile | Literal["library"]
"""The fused kernel with this tile, or torch's matmul (cuBLAS) between pointwise kernels."""

_MATVEC_TOKENS, _INT8_MATVEC_TOKENS = 4, 2
"""A thread holds twice as many int8 weights, and their inputs for more tokens would spill."""
_MARGIN = 0.98
"""A later route has to beat the best so far by this factor, so that noise seldom decides between equals."""


@dataclass(frozen=True)
class Projection:
    """The arguments of `bind_projection`, less the tile."""

    x: Tensor
    norm: tuple[Tensor, float] | None
    linears: tuple[Linear, ...]
    finish: Finish
    out: Tensor

    @property
    def dtype(self) -> torch.dtype:
        weight, _, scale = self.linears[0]
        return (weight if scale is None else scale).dtype

    def bind(self, route: Route) -> list[Callable[[], object]]:
        """Launches to run in order."""
        x, norm, launches = self.x, self.norm, []
        if norm and (route == "library" or route.tokens >= DOT_TOKENS):
            x = self._scratch("normalised", self.x)
            launches.append(bind_normalize(self.x, *norm, x))
            norm = None
        if route == "library":
            return launches + self._bind_library(x)
        return [*launches, bind_projection(x, norm, self.linears, self.finish, route, self.out)]

    def _bind_library(self, x: Tensor) -> list[Callable[[], object]]:
        out = self.out
        launches: list[Callable[[], object]] = []
        if self.finish in (Finish.GATE, Finish.GELU_GATE):
            targets = [out, self._scratch("product", out)]
            launches.append(bind_activate(out, targets[1], self.finish is Finish.GELU_GATE))
        else:
            product = out
            if self.finish is Finish.ADD or out.dtype != self.dtype:
                product = self._scratch("product", out)
                launches.append(partial(out.add_ if self.finish is Finish.ADD else out.copy_, product))
            # cuBLAS takes a row stride, so it writes each block of columns in place.
            targets = list(product.split([len(weight) for weight, *_ in self.linears], dim=1))
        matmuls = [partial(_matmul, x, *pair) for pair in zip(self.linears, targets, strict=True)]
        return [*matmuls, *launches]

    def _scratch(self, role: str, like: Tensor) -> Tensor:
        stream = self.out if self.finish is Finish.ADD else self.x
        return scratch(stream, role, like.shape, self.dtype)


def _matmul(x: Tensor, linear: Linear, out: Tensor) -> None:
    """cuBLAS has no product of int8 weights and floats, so those are widened for as long as it takes."""
    weight, bias, scale = linear
    dense = weight.detach() if scale is None else weight * scale[:, None]
    if bias is None:
        torch.mm(x, dense.T, out=out)
    else:
        torch.addmm(bias.detach(), x, dense.T, out=out)


def candidates(projection: Projection) -> list[Route]:
    """The routes worth timing, likeliest first. Each tile costs a compilation, so there are few."""
    tokens, size = triton.next_power_of_2(len(projection.x)), projection.dtype.itemsize
    gpu = gpu_of(projection.x.device)
    routes: list[Route] = []
    weight_size = projection.linears[0][0].itemsize
    if tokens <= (_INT8_MATVEC_TOKENS if weight_size == 1 else _MATVEC_TOKENS):
        # 128 threads take 16 bytes each of 8 rows: ahead of use through shared memory, or straight.
        depths = (3, 1) if gpu.ampere else (1,)
        routes += [Tile(tokens, 8, 128 * 16 // weight_size, stages=stages) for stages in depths]
    if gpu.has_tensor_cores_for(projection.dtype):
        tokens = min(max(tokens, DOT_TOKENS), 64)
        for rows, inputs in ((32, 256 if tokens == DOT_TOKENS else 128), (64, 128)):
            stages = min(5, gpu.shared_bytes // ((rows + tokens) * inputs * size))
            routes.append(Tile(tokens, rows, inputs, stages=stages))
    return [*routes, "library"]


_fastest: dict[tuple[object, ...], Route] = {}


@torch.inference_mode()
def fastest(projection: Projection) -> Route:
    """Times the candidates that fit the GPU, once for each shape, without touching the bound activations."""
    x, out = projection.x, projection.out
    linears = tuple((weight.shape, weight.dtype, bias is None) for weight, bias, _ in projection.linears)
    key = (x.device, len(x), projection.dtype, out.dtype, projection.finish, linears)
    if key not in _fastest:
        # The bound input may still be uninitialised. A generator of its own leaves the user's seed alone.
        noise = torch.empty_like(x).normal_(generator=torch.Generator(x.device))
        trial = replace(projection, x=noise, out=torch.zeros_like(out))
        best = float("inf")
        for route in candidates(trial):
            try:
                microseconds = time_cold(in_order(trial.bind(route), x.device), x.device)
            except (
                triton.OutOfResources
            ):  # Only the compiler knows what a tile needs. The library always fits.
                continue
            if microseconds < _MARGIN * best:
                best, winner = microseconds, route
        _fastest[key] = winner
    return _fastest[key]


def in_order(launches: list[Callable[[], object]], device: torch.device) -> Callable[[], None]:
    """One launch made of several. Triton launches on the current GPU, wherever its tensors are."""
    index = device.index if device.type == "cuda" else -1

    def launch() -> None:
        with torch.cuda.device(index):
            for each in launches:
                each()

    return launch
