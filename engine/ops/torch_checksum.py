"""The definition of the checksum. A region is padded with zeros to blocks of 1,024 signed 32-bit words:

    checksum = Σ_b scramble((b + 1) · GOLDEN + Σ_i word[b, i] · key[i])      modulo 2⁶⁴

The keys are odd and distinct, the products are exact, and `scramble` is a bijection. So a change within one
word, or a swap of two words of a block, always shows. Other changes escape with odds of about 2⁻³¹ at worst.
It guards against accidents, and not against a forger.
"""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from .contract import Region

BLOCK_BYTES = 4096
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64


def checksum(regions: Sequence[Region]) -> Tensor:
    device = regions[0].storage.device
    keys = keys_on(device).long()
    # The products take twice a piece's memory. On a CPU they should stay in cache.
    piece_bytes = 1 << 19 if device.type == "cpu" else 1 << 25
    totals = [_totals(piece, keys) for region in regions for piece in _bytes(region).split(piece_bytes)]
    counts = torch.tensor([-(-region.size // BLOCK_BYTES) for region in regions], device="cpu")
    owners = torch.repeat_interleave(counts)
    numbers = torch.arange(1, len(owners) + 1, device="cpu") - (counts.cumsum(0) - counts)[owners]
    blocks = _scramble(numbers.to(device) * _GOLDEN + torch.cat(totals))
    return blocks.new_zeros(len(regions)).index_add_(0, owners.to(device), blocks)


@cache
def keys_on(device: torch.device) -> Tensor:
    """The int32 key of each word of a block."""
    seeds = torch.arange(1, BLOCK_BYTES // 4 + 1, device="cpu") * _GOLDEN
    return (_scramble(seeds) >> 32 | 1).to(device, torch.int32)


def _bytes(region: Region) -> Tensor:
    storage, address, size = region
    empty = torch.empty(0, dtype=torch.uint8, device=storage.device)
    return empty.set_(storage, address - storage.data_ptr(), (size,), (1,)) if size else empty


def _totals(piece: Tensor, keys: Tensor) -> Tensor:
    """Σ_i word[b, i] · key[i] for each block of some bytes."""
    if len(piece) % BLOCK_BYTES or piece.storage_offset() % 4 or piece.data_ptr() % 4:
        piece = F.pad(piece, (0, -len(piece) % BLOCK_BYTES)).clone()
    return piece.view(torch.int32).view(-1, len(keys)).long().mul_(keys).sum(1)


def _scramble(x: Tensor) -> Tensor:
    """SplitMix64's finaliser, on int64 that stands for unsigned."""

    def fold(x: Tensor, bits: int) -> Tensor:
        return x ^ (x >> bits & (1 << 64 - bits) - 1)

    x = fold(x, 30) * (0xBF58476D1CE4E5B9 - 2**64)
    x = fold(x, 27) * (0x94D049BB133111EB - 2**64)
    return fold(x, 31)
