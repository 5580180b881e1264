# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""The part of an attention edit that needs all heads at once.

    means[t, j] = mean over the query heads h of |q[t, h] · key j of h's KV head|

for the image keys j that token t sees, if it has a mean gain. Nothing else is written. The grid is
(tokens, splits), whatever the context length: split s takes every `splits`-th key.
"""

from collections.abc import Callable
from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from ..portable import INTERPRETED, dynamic_range
from .rotary import Cache

_PROGRAMS = 1 if INTERPRETED else 2048
_ELEMENTS = 1 << 18 if INTERPRETED else 4096
"""Of keys in one turn of the loop, if one key's heads have no more. The interpreter's time goes by turns."""


@triton.jit(do_not_specialize=["slots", "longest"])
def _mean_scores(
    qkv, keys, table, rows, indices, chosen, images, gains, means, slots, longest,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    BLOCK: tl.constexpr, HEADS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    position = tl.program_id(0).to(tl.int64)
    token = position
    if chosen is not None:
        token = tl.load(chosen + position).to(tl.int64)
    if tl.load(gains + 2 * token) == 0:
        return

    head, channel = tl.arange(0, HEADS)[None, :, None], tl.arange(0, CHANNELS)[None, None, :]
    inside = (head < KV_HEADS * GROUP) & ((channel < DIM) | (DIM == CHANNELS))
    q = tl.load(qkv + (token * (KV_HEADS * (GROUP + 2)) + head) * DIM + channel, inside, 0.0).to(tl.float32)
    first_slot = (head // GROUP).to(tl.int64) * slots
    branch = tl.load(rows + token).to(tl.int64) * longest
    length = tl.load(indices + token) + 1
    for start in dynamic_range(tl.program_id(1) * BLOCK, length, tl.num_programs(1) * BLOCK):
        index = start + tl.arange(0, BLOCK)
        image = tl.load(images + branch + index, index < length, 0) != 0
        slot = tl.load(table + branch + index, index < length, 0)[:, None, None]
        k = tl.load(keys + (first_slot + slot) * DIM + channel, image[:, None, None] & inside, 0.0)
        total = tl.sum(tl.abs(tl.sum(q * k.to(tl.float32), 2)), 1)
        tl.store(means + position * longest + index, total / (KV_HEADS * GROUP), image)


def bind_mean_scores(
    qkv: Tensor, cache: Cache, chosen: Tensor | None, images: Tensor, gains: Tensor, means: Tensor
) -> Callable[[], object]:
    """float32 `means` has a row for each chosen token, as long as the table's."""
    kv_heads, slots, dim = cache.keys.shape
    group = qkv.shape[1] // dim // kv_heads - 2
    heads, channels = triton.next_power_of_2(kv_heads * group), triton.next_power_of_2(dim)
    block, (count, longest) = min(max(1, _ELEMENTS // (heads * channels)), 256), means.shape
    return partial(
        _mean_scores[count, min(triton.cdiv(_PROGRAMS, count), triton.cdiv(longest, block))],
        *(qkv, cache.keys, cache.table, cache.rows, cache.indices, chosen, images, gains, means),
        *(slots, longest, kv_heads, group, dim, block, heads, channels),
        num_warps=8,
    )
