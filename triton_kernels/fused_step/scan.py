# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""The step's first launch: the only full read of the logits, spread over the SMs.

Grid: (blocks + lens layers, rows). A block's program reads BLOCK tokens of each branch and leaves

    peaks    int64 [rows, GROUPS]        the largest key of each GROUP adjacent tokens
    seconds  float32 [rows, GROUPS]      their next largest logit
    leaders  int64 [rows, 2, BLOCKS]     the block's largest key, and that of its best score at w = 1
    tallies  float32 [rows, 2, BLOCKS]   its next largest logit, and Σ exp(z − its largest) if needed
    scores   float32 [rows, vocabulary]  z for a row with a trigger, else −inf with a mask, else s

Each further program prepares one layer's state for the lens. No program reads what another writes.
"""

import triton
import triton.language as tl

from .keys import INF, LOWEST, pack, value_of
from .lens import split_state
from .rule import (
    CONFIDENCE_BELOW,
    LAYERS,
    MAIN,
    contrasted,
    kind_of,
    within,
)

BLOCKS = tl.constexpr(128)
"""The most blocks in a row: about one for each SM."""
COUNTS = ["table_stride", "layers_at", "main_rows", "other_rows", "lens_layers", "blocks"]
"""Arguments whose values are not worth a recompile."""


@triton.jit
def runner_up_of(peaks, seconds, first):
    """The second largest logit of several parts together, given the largest of their peaks."""
    return tl.max(tl.where(peaks == first, seconds, value_of(peaks)), 0)


@triton.jit(do_not_specialize=COUNTS)
def scan(
    table,
    table_stride,
    layers_at,
    reach,
    main_rows,
    other_rows,
    lens_layers,
    main,
    main_stride,
    others,
    others_stride,
    vocabulary,
    blocks,
    states,
    layer_stride,
    state_stride,
    norm_weight,
    norm_eps,
    pieces,
    peaks,
    seconds,
    leaders,
    tallies,
    scores,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    BRANCHES: tl.constexpr,
    DEPTH: tl.constexpr,
    HIDDEN: tl.constexpr,
):
    block, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    rule = table + row * table_stride
    source = tl.load(rule + MAIN).to(tl.int64)
    if not within(reach, main_rows, other_rows, lens_layers):
        return

    if block < blocks:
        groups = block * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)
        tokens = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        inside = tokens < vocabulary
        z = tl.load(main + source * main_stride + tokens, inside, other=0.0).to(tl.float32)
        s, valid = contrasted(rule, z, 1.0, others, others_stride, tokens, inside, BRANCHES)
        if scores is not None:
            _, masked, gated = kind_of(rule, vocabulary)
            tl.store(
                scores + row * vocabulary + tokens, tl.where(gated, z, tl.where(masked, -INF, s)), inside
            )

        # An invalid logit of any branch becomes a +inf here, which reaches the merge as the row's largest.
        keys = tl.where(inside, pack(tl.where(valid, z, INF), tokens), 0)
        peak = tl.max(keys, 1)
        second = tl.max(tl.where(inside & (keys < peak[:, None]), z, -INF), 1)
        tl.store(peaks + row * GROUPS + groups, peak)
        tl.store(seconds + row * GROUPS + groups, second)

        first = tl.max(peak, 0)
        entry = row * 2 * BLOCKS + block
        tl.store(leaders + entry, first)
        tl.store(leaders + entry + BLOCKS, tl.max(tl.where(inside, pack(s, tokens), 0)))
        tl.store(tallies + entry, runner_up_of(peak, second, first))
        if tl.load(rule + CONFIDENCE_BELOW) >= 0:
            shares = tl.exp(z - tl.maximum(value_of(first), LOWEST))
            tl.store(tallies + entry + BLOCKS, tl.sum(tl.where(inside, shares, 0.0)))
    elif pieces is not None:
        slot = block - blocks
        if slot < tl.load(rule + LAYERS):
            state = (
                states + tl.load(rule + layers_at + slot).to(tl.int64) * layer_stride + source * state_stride
            )
            high = pieces + (row * 2 * DEPTH + slot) * HIDDEN
            split_state(state, norm_weight, norm_eps, high, high + DEPTH * HIDDEN, HIDDEN)
