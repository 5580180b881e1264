# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""The q/k norm, RoPE and the KV write.

    (low, high) = norm(head[order]), split in halves
    head = (low · cos − high · sin, high · cos + low · sin)

qkv is [T, query heads + 2 · KV heads, head_dim]. Queries are rotated in place; keys, and values as they
are, go to the token's slot of the pools [KV heads, slots, head_dim]. A program takes a block of heads,
counted through all the tokens.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..portable import alignment, narrow

_ELEMENTS = 1024
"""In each half of a program's block: 16 bytes of half precision for each of 128 threads."""


class Cache(NamedTuple):
    """Token t belongs in slot `table[rows[t], indices[t]]` of the pools."""

    keys: Tensor
    values: Tensor
    table: Tensor
    rows: Tensor
    indices: Tensor


@triton.jit
def _normed(low, high, chosen, gain, eps, channel, HALF: tl.constexpr):
    """Both halves, with the `chosen` heads normalised."""
    scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + eps)
    low_gain = tl.load(gain + channel, channel < HALF, 0.0).to(tl.float32)
    high_gain = tl.load(gain + HALF + channel, channel < HALF, 0.0).to(tl.float32)
    return tl.where(chosen, low * scale * low_gain, low), tl.where(chosen, high * scale * high_gain, high)


@triton.jit(do_not_specialize=["tokens", "slots", "longest"])
def _rotate(
    qkv, keys, values, table, rows, indices, cos, sin, q_gain, q_eps, k_gain, k_eps, order,
    tokens, slots, longest,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr,
    BLOCK: tl.constexpr, CHANNELS: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    counted = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    token, head = counted // (HEADS + 2 * KV_HEADS), counted % (HEADS + 2 * KV_HEADS)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    channel = tl.arange(0, CHANNELS)[None, :]
    real = token < tokens
    inside = real & (channel < HALF)

    row = tl.load(rows + token, real, 0).to(tl.int64)
    slot = tl.load(table + row * longest + tl.load(indices + token, real, 0), real, 0)
    source = qkv + counted.to(tl.int64) * (2 * HALF)
    if order is None:
        low = tl.load(source + channel, inside, 0.0).to(tl.float32)
        high = tl.load(source + HALF + channel, inside, 0.0).to(tl.float32)
    else:
        low_at = tl.where(is_value, channel, tl.load(order + channel, channel < HALF, 0))
        high_at = tl.where(is_value, HALF + channel, tl.load(order + HALF + channel, channel < HALF, 0))
        low = tl.load(source + low_at, inside, 0.0).to(tl.float32)
        high = tl.load(source + high_at, inside, 0.0).to(tl.float32)
    c = tl.load(cos + token * HALF + channel, inside, 0.0)
    s = tl.load(sin + token * HALF + channel, inside, 0.0)
    if q_gain is not None:
        low, high = _normed(low, high, is_query, q_gain, q_eps, channel, HALF)
    if k_gain is not None:
        low, high = _normed(low, high, ~(is_query | is_value), k_gain, k_eps, channel, HALF)
    low, high = tl.where(is_value, low, low * c - high * s), tl.where(is_value, high, high * c + low * s)

    kv_head = head - tl.where(is_value, HEADS + KV_HEADS, HEADS)
    offset = (kv_head.to(tl.int64) * slots + slot) * (2 * HALF)
    target = tl.where(is_query, source, tl.where(is_value, values + offset, keys + offset))
    target = tl.multiple_of(target, (ALIGN, ALIGN))
    tl.debug_barrier()  # the thread that overwrites a query need not be the only one that read it
    tl.store(target + channel, narrow(low, qkv.dtype.element_ty), inside)
    tl.store(target + HALF + channel, narrow(high, qkv.dtype.element_ty), inside)


def bind_rotate(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_norm: tuple[Tensor, float] | None,
    k_norm: tuple[Tensor, float] | None,
    cache: Cache,
    order: Tensor | None = None,
) -> Callable[[], object]:
    """float32 cos and sin are [T, head_dim / 2], each norm is (gain, eps), and `order` is int32."""
    kv_heads, slots, head_dim = cache.keys.shape
    tokens, all_heads = len(qkv), qkv.shape[1] // head_dim
    channels = triton.next_power_of_2(head_dim // 2)
    block = max(1, _ELEMENTS // channels)
    return partial(
        _rotate[(triton.cdiv(tokens * all_heads, block),)],
        *(qkv, *cache, cos, sin, *(q_norm or (None, 0.0)), *(k_norm or (None, 0.0)), order),
        *(tokens, slots, cache.table.shape[1], all_heads - 2 * kv_heads, kv_heads, head_dim // 2),
        *(block, channels, alignment(head_dim, qkv, cache.keys, cache.values)),
    )
