# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Split-KV attention over the slot table.

    out[t] = softmax(scale · q[t] · Kᵀ) · V        over the slots table[rows[t], : indices[t] + 1]

`lasts` lets a token see further, and a window hides the keys that lie too far before it.

The grid is (tokens, KV heads, splits), whatever the context length: split s takes every `splits`-th block
of the context. Adjacent tokens form tiles. Within a tile, the first token of each branch works for all of
that branch's tokens and all the query heads of its group, and the others' programs return at once; so a
catch-up reads its context once a tile, not once a token. With more than one split, a second launch of
(tokens, query heads) programs combines the partial results in a fixed order.

Under edits, a token's scores e for image keys become e + mean gain · mean |e| + own gain · |e|, with the
means over all heads from a launch before (edit.py). Without edits, none of that is compiled in.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..gpu import gpu_of
from ..portable import INTERPRETED, dot, dynamic_range, narrow
from ..scratch import scratch
from .edit import bind_mean_scores
from .rotary import Cache

MAX_SPLITS = 1 if INTERPRETED else 16
"""The interpreter runs programs in turn, so there splitting only adds work."""
_PROGRAMS = 1024
"""Contexts are split until the grid is about this large: several programs for every multiprocessor."""
_BLOCK_BYTES = 16384
"""Of keys in one turn of the loop. With the values, several programs still fit a multiprocessor."""


@triton.jit
def _token(chosen, position, present):
    token = position
    if chosen is not None:
        token = tl.load(chosen + position, present, 0)
    return token


@triton.jit(do_not_specialize=["count", "slots", "longest"])
def _attend(
    qkv, keys, values, table, rows, indices, lasts, chosen, images, gains, means, sums, moments, out,
    scale, count, slots, longest,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, SPLITS: tl.constexpr,
    QUERIES: tl.constexpr, BLOCK: tl.constexpr, CHANNELS: tl.constexpr, WINDOW: tl.constexpr,
):  # fmt: skip
    me, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    TILE: tl.constexpr = QUERIES // GROUP
    query = tl.arange(0, QUERIES)
    position = me // TILE * TILE + query // GROUP
    present = (query < TILE * GROUP) & (position < count)
    token = _token(chosen, position, present)
    row = tl.load(rows + _token(chosen, me, True))
    mine = present & (tl.load(rows + token, present, 0) == row)
    last = tl.where(mine, tl.load(indices + token, present, 0), -1)
    if tl.min(tl.where(mine, position, me)) < me:
        return
    begin = 0
    if WINDOW:
        first = last + 1 - WINDOW
        begin = tl.maximum(tl.min(tl.where(mine, first, longest)), 0) // BLOCK * BLOCK
    if lasts is not None:
        last = tl.where(mine, tl.load(lasts + token, present, 0), -1)

    head = kv_head * GROUP + query % GROUP
    channel = tl.arange(0, CHANNELS)[None, :]
    in_head = (channel < DIM) | (DIM == CHANNELS)
    inside = mine[:, None] & in_head
    token = token.to(tl.int64)
    q = tl.load(qkv + ((token * (KV_HEADS * (GROUP + 2)) + head) * DIM)[:, None] + channel, inside, 0.0)
    table += row.to(tl.int64) * longest
    first_slot = kv_head.to(tl.int64) * slots
    if gains is not None:
        images += row.to(tl.int64) * longest
        means += position.to(tl.int64)[:, None] * longest
        mean_gain = tl.load(gains + 2 * token, mine, 0.0)[:, None] * scale
        own_gain = tl.load(gains + 2 * token + 1, mine, 0.0)[:, None]

    length = tl.max(last) + 1
    # A finite start keeps −inf − −inf away from a query that sees nothing in this split.
    peak = tl.full((QUERIES,), -1e38, tl.float32)
    mass = tl.zeros((QUERIES,), tl.float32)
    total = tl.zeros((QUERIES, CHANNELS), tl.float32)
    for start in dynamic_range(begin + split * BLOCK, length, SPLITS * BLOCK):
        index = start + tl.arange(0, BLOCK)
        at = ((first_slot + tl.load(table + index, index < length, 0)) * DIM)[:, None] + channel
        # Masked loads, since a weight of 0 would not hide the NaN that an unused slot may hold.
        used = (index < length)[:, None] & in_head
        k = tl.load(keys + at, used, 0.0)
        v = tl.load(values + at, used, 0.0)
        seen = index[None, :] <= last[:, None]
        if WINDOW:
            seen &= index[None, :] >= first[:, None]
        scores = dot(q, tl.trans(k)) * scale
        if gains is not None:
            image = (tl.load(images + index, index < length, 0) != 0)[None, :]
            mean = tl.load(means + index[None, :], seen & image & (mean_gain != 0), 0.0)
            scores += tl.where(image, mean_gain * mean + own_gain * tl.abs(scores), 0.0)
        scores = tl.where(seen, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        mass = mass * fade + tl.sum(weights, 1)
        total = dot(narrow(weights, v.dtype), v, total * fade[:, None])
        peak = higher

    if SPLITS == 1:
        mixed = total / tl.where(mine, mass, 1.0)[:, None]
        out += ((token * (KV_HEADS * GROUP) + head) * DIM)[:, None] + channel
        tl.store(out, narrow(mixed, out.dtype.element_ty), inside)
    else:
        part = (position * (KV_HEADS * GROUP) + head) * SPLITS + split
        tl.store(sums + part[:, None] * DIM + channel, total, inside)
        tl.store(moments + 2 * part, peak, mine)
        tl.store(moments + 2 * part + 1, mass, mine)


@triton.jit
def _combine(
    chosen, sums, moments, out,
    HEADS: tl.constexpr, DIM: tl.constexpr, SPLITS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    position, head = tl.program_id(0), tl.program_id(1)
    part = (position * HEADS + head) * SPLITS + tl.arange(0, SPLITS)[:, None]
    channel = tl.arange(0, CHANNELS)
    total = tl.load(sums + part * DIM + channel[None, :], channel[None, :] < DIM, 0.0)
    peak, mass = tl.load(moments + 2 * part), tl.load(moments + 2 * part + 1)
    fade = tl.exp2(peak - tl.max(peak))
    mixed = tl.sum(total * fade, 0) / tl.sum(mass * fade)
    out += (_token(chosen, position, True).to(tl.int64) * HEADS + head) * DIM + channel
    tl.store(out, narrow(mixed, out.dtype.element_ty), channel < DIM)


def bind_attention(
    qkv: Tensor,
    cache: Cache,
    scale: float,
    out: Tensor,
    chosen: Tensor | None = None,
    edits: tuple[Tensor, Tensor] | None = None,
    last: Tensor | None = None,
    window: int | None = None,
) -> list[Callable[[], object]]:
    """Launches to run in order, after `bind_rotate`'s. int32 `chosen` lists the tokens; None means all.

    `edits` holds int32 marks of the image keys, in the table's shape, and float32 gains [T, 2].
    """
    kv_heads, slots, dim = cache.keys.shape
    heads, count = out.shape[1] // dim, len(qkv if chosen is None else chosen)
    group = heads // kv_heads
    splits = min(MAX_SPLITS, triton.next_power_of_2(triton.cdiv(_PROGRAMS, count * kv_heads)))
    queries, channels = (max(16, triton.next_power_of_2(size)) for size in (group, dim))
    # Without tensor cores the operands are float32 in registers, which takes shorter blocks and more threads.
    operand_bytes = 2 if gpu_of(qkv.device).has_tensor_cores_for(qkv.dtype) else 4
    block = min(max(16, _BLOCK_BYTES // (channels * operand_bytes)), 64)
    sums = moments = None
    if splits > 1:
        sums = scratch(out, "sums", (count, heads, splits, dim), torch.float32)
        moments = scratch(out, "moments", (count, heads, splits, 2), torch.float32)
    launches: list[Callable[[], object]] = []
    editing: tuple[Tensor | None, ...] = (None, None, None)
    if edits:
        means = scratch(out, "means", (count, cache.table.shape[1]), torch.float32)
        launches.append(bind_mean_scores(qkv, cache, chosen, *edits, means))
        editing = (*edits, means)
    attend = partial(
        _attend[count, kv_heads, splits],
        *(qkv, *cache, last, chosen, *editing, sums, moments, out),
        *(scale / math.log(2), count, slots, cache.table.shape[1]),
        *(kv_heads, group, dim, splits, queries, block, channels, window or 0),
        num_warps=2 * operand_bytes,
        num_stages=3,
    )
    launches.append(attend)
    if splits > 1:
        launches.append(
            partial(_combine[count, heads], chosen, sums, moments, out, heads, dim, splits, channels)
        )
    return launches
