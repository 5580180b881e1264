# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""A projection of a few tokens, fused with what comes before and after it.

    y = norm(x) · Wᵀ + b        x [T, inputs]; W is up to three weights [outputs, inputs]
    out = y,  out += y,  or  out = act(y_gate) · y_up

An int8 W is widened in registers, and its rows' scales multiply the finished sums.

A program takes a block of rows of W and a block of tokens; programs with the same rows are adjacent, so
they meet in the L2 cache. It holds one pointer for each row, which stacks (q, k, v) or interleaves
(gate, up) without a copy. It walks its rows to the end and owns its outputs: no atomics, no second pass.
"""

from collections.abc import Callable, Sequence
from enum import StrEnum
from functools import partial
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..portable import alignment, dot, narrow, widen
from .pointwise import activation

Linear = tuple[Tensor, Tensor | None, Tensor | None]
"""A weight, its bias, and if the weight is int8, the scale of each of its rows."""

MAX_WEIGHTS = 3
DOT_TOKENS = 16
"""Tiles of this many tokens or more multiply on tensor cores, and take x already normalised."""


class Finish(StrEnum):
    STORE = "store"
    ADD = "add"
    GATE = "gate"
    GELU_GATE = "gelu gate"


class Tile(NamedTuple):
    """What a program multiplies in one turn of its loop. The sizes are powers of two."""

    tokens: int
    rows: int
    inputs: int
    warps: int = 4
    stages: int = 1


@triton.jit
def _sum_runs(x, RUN: tl.constexpr):
    """Sums the `RUN` adjacent columns that each thread holds, which takes no shuffle."""
    return tl.sum(tl.reshape(x, (x.shape[0], x.shape[1], x.shape[2] // RUN, RUN)), 3)


@triton.jit
def _matvec(
    x, gain, eps, rows, token, tokens, INPUTS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr
):
    """[tokens, rows] in float32. The norm's scale is applied last, so nothing delays the first weights."""
    RUN: tl.constexpr = 128 // rows.dtype.element_ty.primitive_bitwidth
    x += tl.minimum(token, tokens - 1)[:, None, None] * INPUTS
    total = tl.zeros((token.shape[0], rows.shape[0], BLOCK // RUN), tl.float32)
    squares = tl.zeros((token.shape[0], 1, BLOCK // RUN), tl.float32)
    for start in tl.range(0, INPUTS, BLOCK, num_stages=STAGES):
        # Every load has the axes (token, row, column), and the gain's has the shape of x's. That gives them
        # all one layout, so threads exchange nothing until the loop ends.
        at = start + tl.arange(0, BLOCK)[None, None, :]
        inside = (at < INPUTS) | (INPUTS % BLOCK == 0)
        w = tl.load(rows[None, :, None] + at, inside, 0, eviction_policy="evict_first")
        h = tl.load(x + at, inside, 0.0).to(tl.float32)
        if gain is not None:
            squares += _sum_runs(h * h, RUN)
            h *= tl.load(gain + tl.broadcast_to(at, h.shape), inside, 0.0).to(tl.float32)
        total += _sum_runs(h * w.to(tl.float32), RUN)
    y = tl.sum(total, 2)
    if gain is not None:
        y *= tl.rsqrt(tl.sum(squares, 2) / INPUTS + eps)
    return y


@triton.jit
def _matmul(x, rows, token, tokens, INPUTS: tl.constexpr, BLOCK: tl.constexpr):
    """[tokens, rows] in float32. The weights are the left operand, the side that tensor cores want long."""
    total = tl.zeros((rows.shape[0], token.shape[0]), tl.float32)
    for start in range(0, INPUTS, BLOCK):
        at = start + tl.arange(0, BLOCK)[None, :]
        inside = (at < INPUTS) | (INPUTS % BLOCK == 0)
        w = tl.load(rows[:, None] + at, inside, 0)
        h = tl.load(x + token[:, None] * INPUTS + at, inside & (token < tokens)[:, None], 0.0)
        total = dot(widen(w, h.dtype), tl.trans(h), total)
    return tl.trans(total)


@triton.jit(do_not_specialize=["tokens"])
def _project(
    x, gain, eps, w0, w1, w2, b0, b1, b2, s0, s1, s2, out, tokens,
    INPUTS: tl.constexpr, N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, FINISH: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
    DOT: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    GATED: tl.constexpr = FINISH != "store" and FINISH != "add"
    token_blocks = tl.cdiv(tokens, TOKENS)
    block = tl.program_id(0) // token_blocks
    token = tl.program_id(0) % token_blocks * TOKENS + tl.arange(0, TOKENS)
    # Rows past the end repeat the last one, which spares the weights a mask.
    row = tl.minimum(block * ROWS + tl.arange(0, ROWS), N0 + N1 + N2 - 1)
    if GATED:
        part, local = row % 2, row // 2
    else:
        part = (row >= N0).to(tl.int32) + (row >= N0 + N1).to(tl.int32)
        local = row - tl.where(part > 0, N0, 0) - tl.where(part > 1, N1, 0)
    offset = local.to(tl.int64) * INPUTS
    rows = tl.where(part == 0, w0 + offset, tl.where(part == 1, w1 + offset, w2 + offset))
    rows = tl.multiple_of(rows, ALIGN)

    if DOT:
        y = _matmul(x, rows, token, tokens, INPUTS, BLOCK)
    else:
        y = _matvec(x, gain, eps, rows, token, tokens, INPUTS, BLOCK, STAGES)

    if s0 is not None:
        y *= tl.load(tl.where(part == 0, s0, tl.where(part == 1, s1, s2)) + local).to(tl.float32)[None, :]
    if b0 is not None:
        y += tl.load(b0 + local, part == 0, 0.0).to(tl.float32)[None, :]
    if b1 is not None:
        y += tl.load(b1 + local, part == 1, 0.0).to(tl.float32)[None, :]
    if b2 is not None:
        y += tl.load(b2 + local, part == 2, 0.0).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(y, (TOKENS, ROWS // 2, 2)))
        y = activation(gate, FINISH == "gelu gate") * up

    OUTPUTS: tl.constexpr = N0 if GATED else N0 + N1 + N2
    output = block * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    out += token[:, None] * OUTPUTS + output
    inside = (token[:, None] < tokens) & (output < OUTPUTS)
    if FINISH == "add":
        y += tl.load(out, inside, 0.0)
    tl.store(out, narrow(y, out.dtype.element_ty), inside)


def bind_projection(
    x: Tensor,
    norm: tuple[Tensor, float] | None,
    linears: Sequence[Linear],
    finish: Finish,
    tile: Tile,
    out: Tensor,
) -> Callable[[], object]:
    """`norm` is (gain, eps)."""
    on_tensor_cores = tile.tokens >= DOT_TOKENS
    if norm and on_tensor_cores:
        raise ValueError(f"a tile of {tile.tokens} tokens cannot take a norm; run bind_normalize first")
    tokens, inputs = x.shape
    absent = (linears[0][0], None, linears[0][2])
    weights, biases, scales = zip(*linears, *[absent] * (MAX_WEIGHTS - len(linears)), strict=True)
    sizes = [len(weight) if i < len(linears) else 0 for i, weight in enumerate(weights)]
    return partial(
        _project[(triton.cdiv(tokens, tile.tokens) * triton.cdiv(sum(sizes), tile.rows),)],
        *(x, *(norm or (None, 0.0)), *weights, *biases, *scales, out, tokens),
        *(inputs, *sizes, finish.value, tile.tokens, tile.rows, tile.inputs, tile.stages),
        *(on_tensor_cores, alignment(inputs, *weights)),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
