# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""The checksums of any number of regions of memory, in one launch.

out[region] = Σ_b scramble((b + 1) · GOLDEN + Σ_i word[b, i] · key[i])      modulo 2⁶⁴

A block is as many signed 32-bit words as there are keys, and the last is padded with zeros. A program is one
warp, so that no sum goes through shared memory, and takes 16 blocks of one region. Integer sums are the same
in any order, so the programs of a region meet in an atomic addition.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCKS = 16


@triton.jit
def _scramble(x):
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@triton.jit
def _total_by_bytes(address, size, keys, WORDS: tl.constexpr):
    """Σ word · key for a block that is cut short or not aligned. Small steps keep it within the registers."""
    data = address.to(tl.pointer_type(tl.uint8))
    totals = tl.zeros([128], tl.int64)
    for first in range(0, WORDS, 128):
        word = first + tl.arange(0, 128)
        words = tl.zeros([128], tl.int32)
        for byte in tl.static_range(4):
            words |= tl.load(data + 4 * word + byte, 4 * word + byte < size, 0).to(tl.int32) << (8 * byte)
        totals += words.to(tl.int64) * tl.load(keys + word).to(tl.int64)
    return tl.sum(totals)


@triton.jit
def _checksum(table, owners, keys, out, WORDS: tl.constexpr, BLOCKS: tl.constexpr):
    region = tl.load(owners + tl.program_id(0))
    start, size = tl.load(table + 3 * region), tl.load(table + 3 * region + 1)
    first = (tl.program_id(0) - tl.load(table + 3 * region + 2)) * BLOCKS
    checksum = tl.zeros([], tl.uint64)
    for step in range(BLOCKS):
        block = first + step
        address, left = start + block * 4 * WORDS, size - block * 4 * WORDS
        if left > 0:
            if (left >= 4 * WORDS) & (address % 16 == 0):
                data = tl.multiple_of(address.to(tl.pointer_type(tl.int32)), 16)
                words = tl.load(data + tl.arange(0, WORDS))
                total = tl.sum(words.to(tl.int64) * tl.load(keys + tl.arange(0, WORDS)).to(tl.int64))
            else:
                total = _total_by_bytes(address, left, keys, WORDS)
            checksum += _scramble((block + 1).to(tl.uint64) * 0x9E3779B97F4A7C15 + total.to(tl.uint64))
    tl.atomic_add(out + region, checksum.to(tl.int64), sem="relaxed")


def checksum(regions: Sequence[tuple[int, int]], keys: Tensor) -> Tensor:
    """int64 [regions], for (address, bytes) on the device of the int32 keys. Reads nothing on the host."""
    rows, programs = [], 0
    for address, size in regions:
        rows.append((address, size, programs))
        programs += -(-size // (_BLOCKS * keys.nbytes))
    table = torch.tensor(rows, dtype=torch.int64, device=keys.device)
    numbers = torch.arange(programs, device=keys.device)
    owners = torch.searchsorted(table[:, 2].contiguous(), numbers, right=True) - 1
    out = table.new_zeros(len(rows))
    with torch.cuda.device(keys.get_device()):  # Triton launches on the current device
        _checksum[(programs,)](table, owners, keys, out, len(keys), _BLOCKS, num_warps=1)
    return out
