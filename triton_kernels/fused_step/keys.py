# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Keys, and the exact top k of a row without sorting.

    key = (the float32's bits, made to order as integers) · 2²⁰ + (2²⁰ − 1 − token)

So keys are distinct, the larger key wins, and ties go to the lower token. 0 is below every key and pads.
A mask of any kind is then one number, its floor: a token is kept if its key is at least that.

Lists live in global scratch that belongs to one program. Its warps write and read different entries, so a
barrier stands between every write and the reads on either side of it.
"""

import triton
import triton.language as tl

from ..portable import dynamic_range

INF = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(-3.4028234663852886e38)
TOKEN_BITS = tl.constexpr(20)
LAST_TOKEN = tl.constexpr(2**20 - 1)
TILE = tl.constexpr(1024)
"""Entries that the merge lists or scores at once. Lists are mostly shorter, and a wider tile is slower."""


@triton.jit
def pack(value, token):
    bits = value.to(tl.int32, bitcast=True)
    # Negating the magnitude, rather than flipping its bits, also makes −0 tie with +0.
    rank = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64) + 2**31
    return (rank << TOKEN_BITS) | (token ^ LAST_TOKEN)


@triton.jit
def token_of(key):
    return ((key & LAST_TOKEN) ^ LAST_TOKEN).to(tl.int32)


@triton.jit
def value_of(key):
    """−inf for padding, and for any floor below that."""
    rank = tl.maximum(((key >> TOKEN_BITS) - 2**31).to(tl.int32), -0x7F800000)
    magnitude = tl.abs(rank).to(tl.float32, bitcast=True)
    return tl.where(rank < 0, -magnitude, magnitude)


@triton.jit
def append(entries, count, keys, floor):
    """Adds the keys that reach `floor` to a list of `count` entries, and returns its new length."""
    ones = (keys >= floor).to(tl.int32)
    tl.store(entries + (count + tl.cumsum(ones, 0) - 1), keys, keys >= floor)
    return count + tl.sum(ones, 0)


@triton.jit
def _radix_floor(keys, count, k, most, WIDTH: tl.constexpr):
    """A floor that from k to `most` of the listed keys reach; 0 if there are no more than `most`.

    Each round settles four bits. Distinct logits part within five or six rounds, and ties take up to 13.
    """
    digits = tl.arange(0, 16).to(tl.int64)
    floor = tl.full([], 0, tl.int64)
    shift = tl.full([], 48, tl.int64)
    reached = count
    while (reached > most) & (shift >= 0):
        bars = floor + (digits << shift)
        counts = tl.full([16], 0, tl.int32)
        for start in dynamic_range(0, count, WIDTH):
            slots = start + tl.arange(0, WIDTH)[None, :]
            listed = tl.load(keys + slots, slots < count, other=0)
            counts += tl.sum((listed >= bars[:, None]).to(tl.int32), 1)
        # The highest bar that k keys reach, with its count, in one reduction.
        highest = tl.max(tl.where(counts >= k, (tl.arange(0, 16) << 24) | counts, 0), 0)
        floor += (highest >> 24).to(tl.int64) << shift
        reached = highest & 0xFFFFFF
        shift -= 4
    return floor


@triton.jit
def shortlist(logits, vocabulary, peaks, seconds, floor, k, keys, GROUP: tl.constexpr, BINS: tl.constexpr):
    """Finds a row's k largest keys that reach `floor` (at least 1), and reads few logits to do so.

    For each GROUP adjacent tokens, `peaks` holds the largest key and `seconds` the next largest logit,
    with a column for each thread. Returns (count, floor): the answer is those of keys[:count] that reach the
    new floor. As many entries before `keys` as there are peaks are overwritten too.
    """
    GROUPS: tl.constexpr = peaks.shape[0] * peaks.shape[1]
    WIDTH: tl.constexpr = min(BINS, 512)

    # If k bins each hold a key above some floor, the top k all lie above it. Likely tokens tend to have
    # nearby ids, so neighbouring groups go to different bins, which keeps that floor tight.
    tl.debug_barrier()
    if (k <= BINS) & (k < vocabulary // GROUP):
        tl.store(keys + tl.arange(0, BINS), tl.max(tl.reshape(peaks, [GROUPS // BINS, BINS]), 0))
        tl.debug_barrier()
        floor = tl.maximum(floor, _radix_floor(keys, tl.full([], BINS, tl.int32), k, k + k // 8, WIDTH))
        tl.debug_barrier()

    # Most groups that pass do so by their peak alone, which goes straight onto the list. The crowded ones
    # are noted in front of it, to be read again. One running sum counts both kinds, 16 bits each.
    crowded = seconds >= value_of(floor)
    ones = tl.where(peaks >= floor, tl.where(crowded, 1 << 16, 1), 0)
    own = tl.sum(ones, 0)
    seen, total = tl.cumsum(ones, 0) + (tl.cumsum(own, 0) - own)[None, :], tl.sum(own, 0)
    tl.store(keys + tl.where(crowded, -(seen >> 16), (seen & 0xFFFF) - 1), peaks, ones > 0)
    tl.debug_barrier()

    count, crowds = total & 0xFFFF, total >> 16
    lane = tl.arange(0, TILE)
    for start in dynamic_range(0, crowds, TILE // GROUP):
        slots = start + lane // GROUP
        group = token_of(tl.load(keys - 1 - slots, slots < crowds, other=0)) // GROUP
        tokens = group * GROUP + lane % GROUP  # padding names the last token, past any vocabulary
        z = tl.load(logits + tokens, tokens < vocabulary, other=0.0).to(tl.float32)
        count = append(keys, count, tl.where(tokens < vocabulary, pack(z, tokens), 0), floor)
    tl.debug_barrier()
    return count, tl.maximum(floor, _radix_floor(keys, count, k, k, WIDTH))
