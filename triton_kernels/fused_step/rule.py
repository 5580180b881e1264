# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""One row of `Rules.table` inside a kernel, and its contrast: s = z + w · Σ_b a_b · (z − z_b)."""

import triton
import triton.language as tl

from contrafuse.rules import Column

from .keys import INF

# A kernel can read no global but a constexpr.
MAIN = tl.constexpr(Column.MAIN.value)
PLAUSIBLE_K = tl.constexpr(Column.PLAUSIBLE_K.value)
LOG_BETA = tl.constexpr(Column.LOG_BETA.value)
HYSTERESIS = tl.constexpr(Column.HYSTERESIS.value)
CONTRASTS = tl.constexpr(Column.CONTRASTS.value)
MARGIN_BELOW = tl.constexpr(Column.MARGIN_BELOW.value)
CONFIDENCE_BELOW = tl.constexpr(Column.CONFIDENCE_BELOW.value)
LAYERS = tl.constexpr(Column.LAYERS.value)
KEYWORD_K = tl.constexpr(Column.KEYWORD_K.value)
KEYWORD_TEMPERATURE = tl.constexpr(Column.KEYWORD_TEMPERATURE.value)
MOMENTUM = tl.constexpr(Column.MOMENTUM.value)
UPDATE_FLOOR = tl.constexpr(Column.UPDATE_FLOOR.value)
SPIKE_WEIGHT = tl.constexpr(Column.SPIKE_WEIGHT.value)
SPIKE_THRESHOLD = tl.constexpr(Column.SPIKE_THRESHOLD.value)
TRIGGER_CENTER = tl.constexpr(Column.TRIGGER_CENTER.value)
TRIGGER_TEMPERATURE = tl.constexpr(Column.TRIGGER_TEMPERATURE.value)
MIN_WEIGHT = tl.constexpr(Column.MIN_WEIGHT.value)
PAIRS = tl.constexpr(len(Column))


@triton.jit
def within(reach, main_rows, other_rows, lens_layers):
    """Whether the loaded rules stay inside the bound tensors. If not, nothing is read and all is invalid."""
    return (
        (tl.load(reach) <= main_rows)
        & (tl.load(reach + 1) <= other_rows)
        & (tl.load(reach + 2) <= lens_layers)
    )


@triton.jit
def kind_of(rule, vocabulary):
    """(K, or the vocabulary if K keeps all; whether the row has a mask; whether it has a trigger)."""
    k = tl.load(rule + PLAUSIBLE_K)
    k = tl.where((k > 0) & (k < vocabulary), k, vocabulary).to(tl.int32)
    masked = (k < vocabulary) | (tl.load(rule + LOG_BETA) > -INF)
    measured = (tl.load(rule + MARGIN_BELOW) >= 0) | (tl.load(rule + CONFIDENCE_BELOW) >= 0)
    return k, masked, measured | (tl.load(rule + LAYERS) > 0)


@triton.jit
def contrasted(rule, z, weight, others, others_stride, tokens, inside, BRANCHES: tl.constexpr):
    """(s, whether every logit read is below +inf) for the `tokens` that are `inside`."""
    count = tl.load(rule + CONTRASTS).to(tl.int32)
    s = z
    valid = z < INF
    for branch in tl.static_range(BRANCHES):  # unrolled, so that the branches' loads overlap
        present = branch < count
        row = tl.load(rule + PAIRS + 2 * branch, present, other=0.0).to(tl.int64)
        a = tl.load(rule + PAIRS + 2 * branch + 1, present, other=0.0)
        other = tl.load(others + row * others_stride + tokens, inside & present, other=0.0).to(tl.float32)
        s = tl.where(present, s + weight * a * (z - other), s)
        valid &= other < INF
    return tl.where(z > -INF, s, -INF), valid
