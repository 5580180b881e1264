# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""The step's second launch: from what the scan left, each row's trigger, mask and pick.

Grid: (rows,). A row pays only for what it uses. The plain token, the margin, the confidence and an unmasked
pick come from the scan's few numbers. Keywords and masks come from the groups' peaks, and re-read only a
group in which several tokens may pass. The mask is not built unless the row triggers, has several plausible
tokens, and has contrasts or scores to write.

Every branch here depends on values that all of the program's threads hold alike, so the barriers are safe.
"""

import triton
import triton.language as tl

from ..portable import dynamic_range
from .keys import (
    INF,
    LAST_TOKEN,
    LOWEST,
    TILE,
    pack,
    shortlist,
    token_of,
    value_of,
)
from .lens import find_keywords, hesitation_of, project
from .rule import (
    CONFIDENCE_BELOW,
    CONTRASTS,
    HYSTERESIS,
    KEYWORD_K,
    LAYERS,
    LOG_BETA,
    MAIN,
    MARGIN_BELOW,
    MIN_WEIGHT,
    TRIGGER_CENTER,
    TRIGGER_TEMPERATURE,
    contrasted,
    kind_of,
    within,
)
from .scan import BLOCKS, COUNTS, runner_up_of

THREADS = tl.constexpr(256)
SWEEP = tl.constexpr(4096)
"""Tokens taken at once where a whole row has to be rewritten or scored."""


@triton.jit(do_not_specialize=COUNTS)
def merge(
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
    head,
    head_scale,
    head_bias,
    pieces,
    peaks,
    seconds,
    leaders,
    tallies,
    lists,
    scores,
    record,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    BRANCHES: tl.constexpr,
    DEPTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    KEYWORDS: tl.constexpr,
    CHUNK: tl.constexpr,
    BINS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    rule = table + row * table_stride
    source = tl.load(rule + MAIN).to(tl.int64)
    logits = main + source * main_stride
    keys = lists + row * (GROUPS + blocks * BLOCK) + GROUPS
    if scores is not None:
        scores += row * vocabulary

    # All of these loads are in flight together, before anything waits for one.
    block = tl.arange(0, BLOCKS)
    group = tl.arange(0, GROUPS // THREADS)[:, None] * THREADS + tl.arange(0, THREADS)[None, :]
    group = tl.max_contiguous(group, [1, 1])  # vector loads would cost a trip through shared memory later
    entry, scanned = row * 2 * BLOCKS + block, group < blocks * (BLOCK // GROUP)
    firsts = tl.load(leaders + entry, block < blocks, other=0)
    bests = tl.load(leaders + entry + BLOCKS, block < blocks, other=0)
    runners_up = tl.load(tallies + entry, block < blocks, other=-INF)
    peak = tl.load(peaks + row * GROUPS + group, scanned, other=0)
    second = tl.load(seconds + row * GROUPS + group, scanned, other=-INF)
    k, masked, gated = kind_of(rule, vocabulary)

    first = tl.max(firsts, 0)
    plain, largest = token_of(first), value_of(first)
    runner_up = runner_up_of(firsts, runners_up, first)
    valid = (largest < INF) & within(reach, main_rows, other_rows, lens_layers)

    signal = tl.full([], 0.0, tl.float32)
    triggered = valid
    if tl.load(rule + MARGIN_BELOW) >= 0:
        signal = largest - runner_up
        triggered &= signal < tl.load(rule + MARGIN_BELOW)
    if tl.load(rule + CONFIDENCE_BELOW) >= 0:
        mass = tl.load(tallies + entry + BLOCKS, block < blocks, other=0.0)
        signal = 1 / tl.sum(mass * tl.exp(value_of(firsts) - largest), 0)
        triggered &= signal < tl.load(rule + CONFIDENCE_BELOW)
    weight = triggered.to(tl.float32)
    layers = tl.load(rule + LAYERS).to(tl.int32)
    if states is not None:  # noqa: SIM102 (the outer test is made at compile time)
        if valid & (layers > 0):
            wanted = tl.load(rule + KEYWORD_K).to(tl.int32)
            keywords, kept = find_keywords(logits, vocabulary, peak, second, wanted, keys, GROUP, KEYWORDS)
            if head is not None:
                split = pieces + row * 2 * DEPTH * HIDDEN
                lens = project(
                    split, layers, head, head_scale, head_bias, keywords, kept, DEPTH, HIDDEN, CHUNK
                )
            else:
                slots = tl.arange(0, DEPTH)[:, None]
                layer = tl.load(rule + layers_at + slots, slots < layers, other=0.0).to(tl.int64)
                cells = states + layer * layer_stride + source * state_stride + keywords[None, :]
                lens = tl.load(cells, (slots < layers) & kept[None, :], other=0.0).to(tl.float32)
            signal = hesitation_of(rule, lens, kept)
            gate = (signal - tl.load(rule + TRIGGER_CENTER)) / tl.load(rule + TRIGGER_TEMPERATURE)
            weight = 1 / (1 + tl.exp(-gate))
            triggered = weight > tl.load(rule + MIN_WEIGHT)

    least = tl.maximum(largest + tl.load(rule + LOG_BETA), LOWEST)
    contested = triggered & (runner_up >= least) & (k > 1)
    due = contested & (tl.load(rule + CONTRASTS) > 0)
    stale = layers > 0  # the scan scored with w = 1
    if scores is not None:
        due = contested
        stale = gated  # and wrote plain scores for a row that might not fire
        if triggered & gated & masked:
            _clear(scores, vocabulary)
        if triggered & ~contested:
            tl.store(scores + plain, largest)

    token = plain
    if due:
        if masked:
            floor = pack(least, LAST_TOKEN)
            count, floor = shortlist(logits, vocabulary, peak, second, floor, k, keys, GROUP, BINS)
            best = _score_listed(rule, weight, others, others_stride, keys, count, floor, scores, BRANCHES)
        elif stale:
            best = _score_all(rule, weight, others, others_stride, logits, vocabulary, scores, BRANCHES)
        else:
            best = tl.max(bests, 0)
        token = token_of(best)
        hysteresis = tl.load(rule + HYSTERESIS)
        if hysteresis >= 0:
            held, _ = contrasted(rule, largest, weight, others, others_stride, plain, valid, BRANCHES)
            token = tl.where(value_of(best) - held > hysteresis, token, plain)

    decision = (token, plain, signal, weight, triggered, contested, ~valid)
    for column in tl.static_range(len(decision)):
        tl.store(record + row * len(decision) + column, decision[column].to(tl.float32))


@triton.jit
def _clear(scores, vocabulary):
    for start in dynamic_range(0, vocabulary, SWEEP):
        tokens = start + tl.arange(0, SWEEP)
        tl.store(scores + tokens, -INF, tokens < vocabulary)
    tl.debug_barrier()  # other warps write the plausible tokens next


@triton.jit
def _score_listed(rule, weight, others, others_stride, keys, count, floor, scores, BRANCHES: tl.constexpr):
    """The best score's key, among the listed keys that reach `floor`."""
    best = tl.full([], 0, tl.int64)
    for start in dynamic_range(0, count, TILE):
        slots = start + tl.arange(0, TILE)
        listed = tl.load(keys + slots, slots < count, other=0)
        z, tokens, inside = value_of(listed), token_of(listed), listed >= floor
        best = tl.maximum(
            best, _score(rule, z, weight, others, others_stride, tokens, inside, scores, BRANCHES)
        )
    return best


@triton.jit
def _score_all(rule, weight, others, others_stride, logits, vocabulary, scores, BRANCHES: tl.constexpr):
    best = tl.full([], 0, tl.int64)
    for start in dynamic_range(0, vocabulary, SWEEP):
        tokens = start + tl.arange(0, SWEEP)
        inside = tokens < vocabulary
        z = tl.load(logits + tokens, inside, other=0.0).to(tl.float32)
        best = tl.maximum(
            best, _score(rule, z, weight, others, others_stride, tokens, inside, scores, BRANCHES)
        )
    return best


@triton.jit
def _score(rule, z, weight, others, others_stride, tokens, inside, scores, BRANCHES: tl.constexpr):
    s, _ = contrasted(rule, z, weight, others, others_stride, tokens, inside, BRANCHES)
    if scores is not None:
        tl.store(scores + tokens, s, inside)
    return tl.max(tl.where(inside, pack(s, tokens), 0), 0)
