"""The tensors of the KV cache."""

from collections.abc import Sequence

import torch
from torch.nn import functional as F

from .decoder import Decoder


class KVStorage:
    """Each slot's keys, values and rotation, and the table of each branch's slots. Row 0 serves padding."""

    def __init__(self, decoder: Decoder) -> None:
        empty = decoder.embedding.new_empty(decoder.kv_heads, 0, decoder.head_dim)
        self.keys = [empty] * len(decoder.layers)
        self.values = [empty] * len(decoder.layers)
        self.rotations = empty.new_zeros(len(decoder.ropes), 2, 0, decoder.head_dim // 2, dtype=torch.float32)
        """RoPE's cosines and sines. They are worked out ahead, so that a pass only looks them up."""
        self._decoder = decoder
        self.table = torch.zeros(64, 1024, dtype=torch.int32, device=empty.device)
        self.images = torch.zeros_like(self.table)
        """1 where an edited branch has an image token. The rows of other branches may hold anything."""
        self.slot_bytes = 2 * len(decoder.layers) * decoder.kv_heads * decoder.head_dim * empty.element_size()

    @property
    def slots(self) -> int:
        return self.keys[0].shape[1]

    def fits(self, slots: int, rows: int, longest: int) -> bool:
        return slots <= self.slots and rows <= len(self.table) and longest <= self.table.shape[1]

    def place(self, slots: Sequence[int], positions: Sequence[Sequence[int]]) -> None:
        """Gives the slots these positions, which are listed for each axis."""
        where = torch.tensor([slots, *positions]).to(self.table.device, non_blocking=True)
        self.rotations[:, :, where[0]] = self._decoder.rotations(where[1:])

    def grow(self, slots: int, rows: int, longest: int) -> None:
        """Keeps the contents but moves the tensors, so whatever was bound to them must be bound again."""
        for tensors in (self.values, self.keys):
            # A tensor at a time, so that there are never two whole pools.
            for layer in reversed(range(len(tensors))):
                heads, had, head_dim = tensors[layer].shape
                if slots > had:
                    grown = tensors[layer].new_empty(heads, slots, head_dim)
                    grown[:, :had] = tensors[layer]
                    tensors[layer] = grown
        self.rotations = F.pad(self.rotations, (0, 0, 0, self.slots - self.rotations.shape[2]))
        height, width = self.table.shape
        wider, taller = (
            2 * need - has if need > has else 0 for need, has in ((longest, width), (rows, height))
        )
        self.table, self.images = (F.pad(x, (0, wider, 0, taller)) for x in (self.table, self.images))
