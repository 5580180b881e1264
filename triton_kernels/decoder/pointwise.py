# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""The kernels that surround a library matmul.

normalize   out = stream / sqrt(mean(stream²) + eps) · gain      a program a block of tokens
            or out += the same, and stream = 0
activate    gate = act(gate) · up                                a program a block of elements
"""

from collections.abc import Callable
from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from ..portable import narrow

_ELEMENTS = 2048


@triton.jit
def activation(x, GELU: tl.constexpr):
    """SiLU, or GELU's tanh form. Each is x · sigmoid(u)."""
    u = x
    if GELU:
        u = 1.5957691216057308 * x * (1 + 0.044715 * x * x)
    decay = tl.exp(-tl.abs(u))  # cannot overflow
    return x * tl.where(u < 0, decay, 1.0) / (1 + decay)


@triton.jit(do_not_specialize=["tokens"])
def _normalize(
    stream, gain, out, eps, tokens, HIDDEN: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr,
    ADD: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    channel = tl.arange(0, CHANNELS)[None, :]
    at, inside = token * HIDDEN + channel, (token < tokens) & (channel < HIDDEN)
    x = tl.load(stream + at, inside, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HIDDEN + eps)
    x *= tl.load(gain + channel, channel < HIDDEN, 0.0).to(tl.float32)
    if ADD:
        x += tl.load(out + at, inside, 0.0)
        tl.debug_barrier()  # In a short row, several threads read one value.
        tl.store(stream + at, 0.0, inside)
    tl.store(out + at, narrow(x, out.dtype.element_ty), inside)


@triton.jit
def _activate(gate, up, size, ELEMENTS: tl.constexpr, GELU: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    inside = at < size
    x = activation(tl.load(gate + at, inside, 0.0).to(tl.float32), GELU)
    x *= tl.load(up + at, inside, 0.0).to(tl.float32)
    tl.store(gate + at, narrow(x, gate.dtype.element_ty), inside)


def bind_normalize(
    stream: Tensor, gain: Tensor, eps: float, out: Tensor, add: bool = False
) -> Callable[[], object]:
    """float32 stream [T, hidden] and gain [hidden] → out [T, hidden]."""
    tokens, hidden = stream.shape
    channels = triton.next_power_of_2(hidden)
    together = max(1, _ELEMENTS // channels)
    kernel = _normalize[(triton.cdiv(tokens, together),)]
    return partial(kernel, stream, gain, out, eps, tokens, hidden, together, channels, add, num_warps=8)


def bind_activate(gate: Tensor, up: Tensor, gelu: bool = False) -> Callable[[], object]:
    size = gate.numel()
    return partial(_activate[(triton.cdiv(size, _ELEMENTS),)], gate, up, size, _ELEMENTS, gelu)
