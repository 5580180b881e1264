"""The KV pool's tensors."""

import torch
from torch.nn import functional as F

from contrafuse.runners.decoder import Decoder


class Storage:
    """Keys and values for each layer, and the table of each branch's slots. Row 0 serves padding tokens."""

    def __init__(self, decoder: Decoder) -> None:
        empty = decoder.embedding.new_empty(decoder.kv_heads, 0, decoder.head_dim)
        self.keys = [empty] * len(decoder.layers)
        self.values = [empty] * len(decoder.layers)
        self.table = torch.zeros(64, 1024, dtype=torch.int32, device=empty.device)
        self.slot_bytes = 2 * len(decoder.layers) * decoder.kv_heads * decoder.head_dim * empty.element_size()

    @property
    def slots(self) -> int:
        return self.keys[0].shape[1]

    def fits(self, slots: int, rows: int, longest: int) -> bool:
        return slots <= self.slots and rows <= len(self.table) and longest <= self.table.shape[1]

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
        height, width = self.table.shape
        wider, taller = (
            2 * need - has if need > has else 0 for need, has in ((longest, width), (rows, height))
        )
        self.table = F.pad(self.table, (0, wider, 0, taller))
