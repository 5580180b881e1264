"""One table of cases for the decoder ops of every backend, with references in float64."""

import math
from dataclasses import dataclass

import torch
from torch.nn import functional as F

from contrafuse.ops.contract import Attention, Edits, Linear, Norm, Packing, Span

# (RMS error / RMS of the reference, largest error / largest reference). Half precision gets a few roundings.
BOUNDS = {torch.float32: (4e-6, 2e-5), torch.bfloat16: (2**-7, 2**-6), torch.float16: (2**-10, 2**-9)}
# Beside int8 weights, a float32 input may be rounded to 16 bits.
BOUNDS[torch.int8] = (2**-13, 2**-12)
SENTINEL, MARGIN = 1280.0, 128


def assert_accurate(actual, expected, dtype):
    error = actual.double().cpu() - expected
    rms, largest = BOUNDS[dtype]
    assert error.square().mean().sqrt() <= rms * expected.square().mean().sqrt()
    assert error.abs().max() <= largest * expected.abs().max()


class Tensors:
    """Makes seeded tensors, each between two runs of sentinels."""

    def __init__(self, dtype, device):
        self.dtype, self.device = dtype, device
        self.generator = torch.Generator().manual_seed(0)
        self.buffers = []

    def of(self, values, dtype=None):
        size = values.numel()
        dtype = dtype or self.dtype
        buffer = torch.full((size + 2 * MARGIN,), _sentinel(dtype), dtype=dtype, device=self.device)
        self.buffers.append(buffer)
        return buffer[MARGIN:-MARGIN].view(values.shape).copy_(values)

    def noise(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def unset(self, *shape, dtype=None):
        return self.of(torch.full(shape, math.nan), dtype)

    def norm(self, size):
        return Norm(self.of(1 + 0.3 * self.noise(size)), eps=0.05)

    def linear(self, outputs, inputs, bias, int8=False):
        weight, scale = self.noise(outputs, inputs), None
        if int8:  # Some weights are −128, which the engine never stores but a kernel must take.
            weight = self.of((50 * weight).clamp(-128, 127), torch.int8)
            scale = self.of((0.3 * self.noise(outputs)).exp() / 50 / inputs**0.5)
        else:
            weight = self.of(weight / inputs**0.5)
        return Linear(weight, self.of(self.noise(outputs)) if bias else None, scale)

    def assert_sentinels(self):
        for buffer in self.buffers:
            assert (torch.cat([buffer[:MARGIN], buffer[-MARGIN:]]) == _sentinel(buffer.dtype)).all()


def _sentinel(dtype):
    return 127 if dtype == torch.int8 else SENTINEL


class BareTensors(Tensors):
    """Without sentinels, so that AddressSanitizer sees a read past either end."""

    def of(self, values, dtype=None):
        return values.to(dtype or self.dtype, copy=True)


def exact(x):
    return x.to("cpu", torch.float64, copy=True)


def normalized(x, norm):
    x = exact(x)
    return x if norm is None else x / (x.square().mean(-1, True) + norm.eps).sqrt() * exact(norm.weight)


def projected(x, linear):
    scale = 1 if linear.scale is None else exact(linear.scale)
    return exact(x) @ exact(linear.weight).T * scale + (0 if linear.bias is None else exact(linear.bias))


def gated(stream, norm, gate, up, activation=F.silu):
    hidden = normalized(stream, norm)
    return activation(projected(hidden, gate)) * projected(hidden, up)


@dataclass(frozen=True)
class Projection:
    """`norm_project` takes every entry of `outputs`; `project_add` and `norm_gate` take the first."""

    tokens: int
    inputs: int
    outputs: tuple[int, ...]
    bias: bool = False
    logits: bool = False
    """`norm_project` writes float32."""
    int8: bool = False

    def linear(self, tensors, at=0):
        """The second never has a bias, so that one op mixes both kinds."""
        return tensors.linear(self.outputs[at], self.inputs, self.bias and at != 1, self.int8)

    def linears(self, tensors):
        return [self.linear(tensors, at) for at in range(len(self.outputs))]

    def precision(self, dtype):
        return torch.int8 if self.int8 and dtype == torch.float32 else dtype


PROJECTIONS = {
    "one-token": Projection(1, 64, (64, 32, 32)),
    "tiny": Projection(1, 3, (61, 1), bias=True),
    "two-tokens-odd": Projection(2, 77, (51, 17, 3), bias=True),
    "three-tokens-logits": Projection(3, 96, (211,), logits=True),
    "four-tokens": Projection(4, 160, (40, 8, 8), bias=True),
    "five-tokens-long-rows": Projection(5, 1100, (19, 6)),
    "catch-up": Projection(13, 72, (70, 10, 10), bias=True),
    "batch-logits": Projection(32, 64, (97,), bias=True, logits=True),
    "long-rows": Projection(37, 1101, (27, 13), bias=True),
    "odd-last-tokens": Projection(51, 64, (40, 8, 8)),
    "largest-static": Projection(128, 48, (48, 16, 16)),
    "prefill-odd": Projection(200, 67, (45, 15, 15), bias=True),
    "int8-one-token": Projection(1, 128, (64, 32, 32), int8=True),
    "int8-tiny": Projection(2, 3, (61, 1), bias=True, int8=True),
    "int8-drafts-odd": Projection(7, 77, (51, 17, 3), bias=True, int8=True),
    "int8-long-rows-logits": Projection(3, 2101, (27,), bias=True, logits=True, int8=True),
    "int8-odd-last-tokens": Projection(51, 1101, (27, 13), int8=True),
    "int8-prefill": Projection(200, 66, (45, 15, 15), bias=True, int8=True),
}


@dataclass(frozen=True)
class Pass:
    """Span i is branch i + 1; row 0 of the table belongs to padding tokens."""

    spans: tuple[tuple[int, int], ...]
    """(cached, fresh)"""
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 16
    norms: bool = False
    shared: int = 0
    """Every branch has the first one's first slots, whether it wrote them earlier or writes them now."""
    padding: int = 0
    saturated: bool = False
    edits: tuple[tuple[int, float, float], ...] = ()
    """For each span: how many of its last tokens are edited, their mean gain, and their own gain."""
    window: int | None = None
    reordered: bool = False
    blocks: tuple[tuple[int, int], ...] = ()
    """The first and the last index of each run of the first branch's tokens that all see each other."""


PASSES = {
    "first-token": Pass(((0, 1),)),
    "decode": Pass(((37, 1),), heads=9, kv_heads=3, head_dim=64),
    "decode-long": Pass(((530, 1),), heads=3, kv_heads=1, head_dim=64),
    "decode-ungrouped": Pass(((16, 1), (15, 1)), heads=2, kv_heads=2, head_dim=80),
    "decode-wide-group": Pass(((70, 1),), heads=7, kv_heads=1, head_dim=128, norms=True),
    "decode-odd-head": Pass(((9, 1), (3, 2)), heads=3, kv_heads=3, head_dim=22, norms=True),
    "shared-prefix": Pass(((45, 1), (50, 1), (40, 1)), head_dim=64, shared=40),
    "long-shared-prefix": Pass(((600, 2), (790, 1)), heads=2, kv_heads=1, shared=530),
    "padding": Pass(((20, 1), (5, 2)), padding=5),
    "catch-up": Pass(((66, 1), (60, 7), (30, 19)), heads=3, kv_heads=1, head_dim=80, shared=25),
    "prefix-written-now": Pass(((0, 21), (17, 6), (17, 1)), norms=True, shared=17),
    "saturated-decode": Pass(((150, 1), (3, 1)), saturated=True),
    "saturated-prefill": Pass(((70, 20),), heads=2, kv_heads=1, saturated=True),
    "prefill-wide-head": Pass(((3, 33),), heads=2, kv_heads=1, head_dim=128, norms=True),
    "prefill-odd-head": Pass(((2, 30),), heads=1, kv_heads=1, head_dim=22),
    "prefill": Pass(((0, 171), (150, 29)), heads=2, kv_heads=1, shared=150),
    "window-decode": Pass(((330, 1), (340, 3), (4, 1)), heads=2, kv_heads=1, shared=300, window=130),
    "window-of-one": Pass(((5, 1), (0, 12)), window=1),
    "window-prefill": Pass(((140, 150), (9, 20)), heads=2, kv_heads=1, window=37, blocks=((150, 230),)),
    "blocks": Pass(((2, 30), (7, 1)), blocks=((0, 9), (14, 31))),
    "short-block": Pass(((3, 6),), window=4, blocks=((4, 7),)),
    "reordered": Pass(((9, 1), (3, 12)), heads=3, kv_heads=3, head_dim=22, norms=True, reordered=True),
}

PLAIN = (0, 0, 0)
EDITED_PASSES = {
    "first-token": Pass(((0, 1),), edits=((1, 0.5, 0.5),)),
    "mean": Pass(((37, 1),), heads=9, kv_heads=3, head_dim=64, edits=((1, 0.5, 0),)),
    "own-beside-plain": Pass(
        ((83, 1), (19, 1)), heads=9, kv_heads=3, head_dim=64, edits=((1, 0, 0.5), PLAIN)
    ),
    "long": Pass(((530, 1),), heads=3, kv_heads=1, head_dim=64, edits=((1, 0.5, 0.2),)),
    "wide-group": Pass(((70, 1),), heads=7, kv_heads=1, head_dim=128, norms=True, edits=((1, -0.5, -1.5),)),
    "odd-head": Pass(((9, 1), (3, 2)), heads=3, kv_heads=3, head_dim=22, edits=(PLAIN, (1, 1, 0))),
    "shared-prefix": Pass(((45, 1), (50, 1), (40, 1)), shared=40, edits=((1, 0.5, 0), PLAIN, (1, 0, 0.5))),
    "padding": Pass(((20, 1), (5, 2)), padding=5, edits=((1, 0, 0.3), (2, 0.7, 0))),
    "catch-up": Pass(((60, 7), (30, 19)), heads=3, kv_heads=1, edits=((7, 0.5, 0), (12, 0.2, 0.3))),
    "prefix-written-now": Pass(((0, 21), (17, 6)), norms=True, shared=17, edits=(PLAIN, (1, 0.5, 0.5))),
    "window": Pass(((150, 2), (3, 1)), window=70, reordered=True, edits=((2, 0.5, 0.3), (1, 0, 0.5))),
    "saturated": Pass(((150, 1), (3, 1)), saturated=True, edits=((1, 0.5, 0), (1, 0, 0.5))),
    "prefill": Pass(((0, 140), (9, 3), (5, 1)), heads=2, kv_heads=1, edits=((1, 0.5, 0), (2, 0, 0.5), PLAIN)),
}


class AttendProblem:
    """The arguments of a pass's attention, edited or not. `draw` rewrites them in place, slots included."""

    def __init__(self, case, tensors):
        self.case, self.tensors = case, tensors
        spans = [Span(row, *span) for row, span in enumerate(case.spans, 1)] + [Span(0, 0, 1)] * case.padding
        rows = torch.tensor([row for row, _, fresh in spans for _ in range(fresh)])
        indices = torch.tensor([cached + i for _, cached, fresh in spans for i in range(fresh)])
        tokens, dim = len(rows), case.head_dim
        self.real = tokens - case.padding
        table = torch.zeros(len(case.spans) + 1, int(indices.max()) + 4)
        self.packing = Packing(
            *(tensors.of(x, torch.int32) for x in (table, rows, indices)),
            *(tensors.unset(tokens, dim // 2, dtype=torch.float32) for _ in range(2)),
            spans,
        )
        if case.blocks:
            last = indices.clone()
            for first, final in case.blocks:
                last[(rows == 1) & (first <= indices) & (indices <= final)] = final
            self.packing.last = tensors.of(last, torch.int32)
        self.attention = Attention(
            *(tensors.unset(case.kv_heads, table.numel(), dim) for _ in range(2)),
            0.5 if case.saturated else dim**-0.5,
            *(tensors.norm(dim) if case.norms else None for _ in range(2)),
            case.window,
            tensors.of(torch.randperm(dim, generator=tensors.generator), torch.int32)
            if case.reordered
            else None,
        )
        self.qkv = tensors.unset(tokens, (case.heads + 2 * case.kv_heads) * dim)
        self.out = tensors.unset(tokens, case.heads * dim)
        self.edits = Edits(tensors.of(table, torch.int32), tensors.of(torch.zeros(tokens, 2), torch.float32))
        end = 0
        for (row, cached, fresh), (count, *gains) in zip(spans, case.edits, strict=False):
            end += fresh
            if count:
                self.packing.edited[end - count] = Span(row, cached + fresh - count, count)
                self.edits.gains[end - count : end] = torch.tensor(gains)

    def bind(self, backend):
        if self.case.edits:
            return backend.attend_edited(self.qkv, self.packing, self.attention, self.edits, self.out)
        return backend.attend(self.qkv, self.packing, self.attention, self.out)

    def draw(self):
        case, packing, tensors = self.case, self.packing, self.tensors
        table = torch.randperm(packing.table.numel(), generator=tensors.generator).view(packing.table.shape)
        table[2:, : case.shared] = table[1, : case.shared]
        packing.table.copy_(table)
        written = table[packing.rows.cpu(), packing.indices.cpu()]
        cached = torch.cat([table[row, :count] for row, count, _ in packing.spans])
        for pool in (self.attention.keys, self.attention.values):
            contents = torch.full(pool.shape, math.nan)
            contents[:, cached] = self._activations(*pool.shape)[:, cached]
            contents[:, written] = math.nan
            pool.copy_(contents)
        self.qkv.copy_(self._activations(*self.qkv.shape))
        angles = 3 * tensors.noise(*packing.cos.shape)
        if case.saturated:
            # Quarter turns of whole numbers are exact, so scores in the hundreds amplify no rounding.
            angles = angles.round().double() * math.pi / 2
        packing.cos.copy_(angles.cos().round(decimals=6))
        packing.sin.copy_(angles.sin().round(decimals=6))
        self.out.fill_(math.nan)
        if case.edits:
            # Scattered image keys, and a stretch without any that is longer than a block of them.
            images = tensors.noise(*table.shape) > -0.3
            images[:, 90:170] = False
            self.edits.images.copy_(images)

    def _activations(self, *shape):
        noise = self.tensors.noise(*shape)
        return (6 * noise).round() if self.case.saturated else noise

    def expected(self):
        """The output of the real tokens, the keys and the values. Call it before the launch."""
        case, attention = self.case, self.attention
        table, rows, indices = (
            x.cpu() for x in (self.packing.table, self.packing.rows, self.packing.indices)
        )
        heads = exact(self.qkv).unflatten(1, (-1, case.head_dim))
        q, k, v = heads.split([case.heads, case.kv_heads, case.kv_heads], dim=1)
        q, k = self._rotated(q, attention.q_norm), self._rotated(k, attention.k_norm)
        keys, values = exact(attention.keys), exact(attention.values)
        for t in range(self.real):
            keys[:, table[rows[t], indices[t]]], values[:, table[rows[t], indices[t]]] = k[t], v[t]
        out = []
        for t in range(self.real):
            last = indices[t] if self.packing.last is None else self.packing.last[t]
            seen = slice(max(0, indices[t] + 1 - case.window) if case.window else 0, last + 1)
            slots = table[rows[t], seen]
            scores = q[t].unflatten(0, (case.kv_heads, -1)) @ keys[:, slots].mT * attention.scale
            mean_gain, own_gain = exact(self.edits.gains[t])
            bias = mean_gain * scores.abs().mean((0, 1)) + own_gain * scores.abs()
            scores += bias * exact(self.edits.images[rows[t], seen])
            out.append((scores.softmax(-1) @ values[:, slots]).flatten())
        return torch.stack(out), keys, values

    def rotated_queries(self):
        q = exact(self.qkv).unflatten(1, (-1, self.case.head_dim))[:, : self.case.heads]
        return self._rotated(q, self.attention.q_norm).flatten(1)

    def _rotated(self, x, norm):
        x = x[..., self.attention.order.cpu()] if self.case.reordered else x
        turn = torch.complex(exact(self.packing.cos), exact(self.packing.sin))
        turned = torch.complex(*normalized(x, norm).chunk(2, dim=-1)) * turn[:, None]
        return torch.cat([turned.real, turned.imag], dim=-1)
