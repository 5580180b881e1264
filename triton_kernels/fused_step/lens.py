# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""The keyword lens and the hesitation read from it.

    q_j = softmax(head[keywords] · norm(h_j) / temperature)      Δ_j = q_j − q_(j−1)
    m_1 = Δ_1,  m_j = μ·m_(j−1) + (1 − μ)·Δ_j                    e_j = 1 − cos(Δ_j, m_j)

Only the merge knows the keywords, and it has one SM for a row. So the scan, which has many, normalises the
states and leaves them as two pieces in the head's dtype, x = high + low. What remains is one pipelined
tensor-core product, [2 · DEPTH, HIDDEN] × [HIDDEN, KEYWORDS], with at least 16 bits of each state in it.
"""

import triton
import triton.language as tl

from ..portable import dot, dynamic_range, narrow, widen
from .keys import INF, append, shortlist, token_of
from .rule import (
    KEYWORD_TEMPERATURE,
    LAYERS,
    MOMENTUM,
    SPIKE_THRESHOLD,
    SPIKE_WEIGHT,
    UPDATE_FLOOR,
)

_LEAST_SHARED_BYTES = tl.constexpr(64 * 1024)  # an sm_75's


@triton.jit
def split_state(state, norm_weight, eps, high, low, HIDDEN: tl.constexpr):
    channels = tl.arange(0, triton.next_power_of_2(HIDDEN))
    inside = channels < HIDDEN
    x = tl.load(state + channels, inside, other=0.0).to(tl.float32)
    if norm_weight is not None:
        weight = tl.load(norm_weight + channels, inside, other=0.0).to(tl.float32)
        x = x * tl.rsqrt(tl.sum(x * x, 0) / HIDDEN + eps) * weight
    rounded = narrow(x, high.dtype.element_ty)
    tl.store(high + channels, rounded, inside)
    tl.store(low + channels, narrow(x - rounded.to(tl.float32), low.dtype.element_ty), inside)


@triton.jit
def find_keywords(logits, vocabulary, peaks, seconds, k, keys, GROUP: tl.constexpr, KEYWORDS: tl.constexpr):
    """(tokens, kept), both [KEYWORDS]: the k largest logits' tokens, and which entries hold one."""
    BINS: tl.constexpr = 2 * KEYWORDS
    anything = tl.full([], 1, tl.int64)
    count, floor = shortlist(logits, vocabulary, peaks, seconds, anything, k, keys, GROUP, BINS)
    chosen = keys - KEYWORDS
    found = 0
    for start in dynamic_range(0, count, BINS):
        slots = start + tl.arange(0, BINS)
        found = append(chosen, found, tl.load(keys + slots, slots < count, other=0), floor)
    tl.debug_barrier()
    kept = tl.arange(0, KEYWORDS) < found
    return token_of(tl.load(chosen + tl.arange(0, KEYWORDS), kept, other=0)), kept


@triton.jit
def project(
    pieces, layers, head, scale, bias, keywords, kept,
    DEPTH: tl.constexpr, HIDDEN: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """[DEPTH, KEYWORDS] logits, from the pieces [2, DEPTH, HIDDEN] of the first `layers` states."""
    KEYWORDS: tl.constexpr = keywords.shape[0]
    rows = tl.arange(0, 2 * DEPTH)[:, None]
    columns = head + keywords.to(tl.int64)[None, :] * HIDDEN
    total = tl.full([2 * DEPTH, KEYWORDS], 0.0, tl.float32)
    for start in tl.range(0, HIDDEN, CHUNK, num_stages=4):
        channels = start + tl.arange(0, CHUNK)
        inside = channels < HIDDEN
        used = (rows % DEPTH < layers) & inside[None, :]
        x = tl.load(pieces + rows * HIDDEN + channels[None, :], used, other=0.0)
        w = tl.load(columns + channels[:, None], kept[None, :] & inside[:, None], other=0)
        total = dot(x, widen(w, x.dtype), total)
    logits = tl.sum(tl.reshape(total, [2, DEPTH, KEYWORDS]), 0)
    if scale is not None:
        logits *= tl.load(scale + keywords, kept, other=0.0).to(tl.float32)[None, :]
    if bias is not None:
        logits += tl.load(bias + keywords, kept, other=0.0).to(tl.float32)[None, :]
    return logits


@triton.jit
def _mix(weights, rows):
    """weights [DEPTH, DEPTH] @ rows [DEPTH, KEYWORDS], within the shared memory of any GPU."""
    DEPTH: tl.constexpr = rows.shape[0]
    if 4 * DEPTH * (2 * DEPTH + rows.shape[1]) <= _LEAST_SHARED_BYTES:
        mixed = dot(weights, rows)
    else:
        # `dot` holds its operands in shared memory. A sum of outer products leaves them in registers.
        layer = tl.arange(0, DEPTH)
        mixed = tl.full(rows.shape, 0.0, tl.float32)
        for i in range(DEPTH):
            column = tl.sum(tl.where(layer[None, :] == i, weights, 0.0), 1)
            mixed += column[:, None] * tl.sum(tl.where(layer[:, None] == i, rows, 0.0), 0)[None, :]
    return mixed


@triton.jit
def hesitation_of(rule, logits, kept):
    """From the lens's [DEPTH, KEYWORDS] logits, whose unused rows are finite."""
    layers = tl.load(rule + LAYERS)
    logits = tl.where(kept[None, :], logits / tl.load(rule + KEYWORD_TEMPERATURE), -INF)
    q = tl.exp(logits - tl.max(logits, 1)[:, None])
    q /= tl.sum(q, 1)[:, None]

    # Both recurrences are linear, so two small products stand in for a serial loop over the layers:
    # m_j = μ^(j−1)·Δ_1 + (1 − μ)·Σ_(2 ≤ i ≤ j) μ^(j−i)·Δ_i.
    layer = tl.arange(0, logits.shape[0])
    i, lag = layer[None, :], layer[:, None] - layer[None, :]
    mu = tl.load(rule + MOMENTUM)
    decay = tl.where(lag == 0, 1.0, tl.where(lag > 0, tl.exp2(lag * tl.log2(mu)), 0.0))
    blend = decay * tl.where(i == 0, 0.0, tl.where(i == 1, 1.0, 1 - mu))
    update = _mix(tl.where(lag == 0, 1.0, tl.where(lag == 1, -1.0, 0.0)), q)
    momentum = _mix(blend, update)

    update_norm = tl.sqrt(tl.sum(update * update, 1))
    momentum_norm = tl.sqrt(tl.sum(momentum * momentum, 1))
    moving = tl.minimum(update_norm, momentum_norm) > tl.load(rule + UPDATE_FLOOR)
    e = tl.where(moving, 1 - tl.sum(update * momentum, 1) / update_norm / momentum_norm, 0.0)
    e += tl.where(e > tl.load(rule + SPIKE_THRESHOLD), tl.load(rule + SPIKE_WEIGHT), 0.0)
    return tl.sum(tl.where((layer >= 2) & (layer < layers), e, 0.0), 0) / (layers - 2)
