"""The model's head, applied to the outputs of its blocks at the last position."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


class Lens:
    """Reads transformers' `hidden_states`, with or without the model's final norm."""

    def __init__(self, model: Any, blocks: Sequence[int], normed: bool) -> None:
        text, self.head = model.get_decoder(), model.get_output_embeddings()
        self.norm = getattr(text, "norm", None) or text.embedding_norm
        self.text_config, self.blocks, self.normed = model.config.get_text_config(), blocks, normed
        self.needs_hook = not normed and self.text_config.num_hidden_layers - 1 in blocks
        """`hidden_states` has the last block's output only after the final norm."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Surrounds the forward passes that are to be read."""
        if not self.needs_hook:
            yield
            return
        with self.norm.register_forward_pre_hook(self._keep):
            yield

    def logits(self, hidden: Sequence[Tensor], row: int) -> Tensor:
        """float32 [blocks, vocabulary]."""
        logits: Tensor = self.head(self._states(hidden, row)).float()
        return logits

    def keyword_logits(self, hidden: Sequence[Tensor], row: int, keywords: Tensor) -> Tensor:
        """float32 [blocks, keywords], from those rows of the head alone."""
        bias = None if self.head.bias is None else self.head.bias[keywords].float()
        weight = self.head.weight[keywords].float()
        return torch.nn.functional.linear(self._states(hidden, row).float(), weight, bias)

    def _keep(self, module: Any, inputs: tuple[Tensor, ...]) -> None:
        self.last_output = inputs[0]

    def _states(self, hidden: Sequence[Tensor], row: int) -> Tensor:
        # Without an image Mllama skips its cross-attention layers, and records no state for them.
        complete = len(hidden) > self.text_config.num_hidden_layers
        skipped = () if complete else self.text_config.cross_attention_layers
        entries = [block + 1 - sum(other <= block for other in skipped) for block in self.blocks]
        if self.needs_hook:
            hidden = [*hidden[:-1], self.last_output]
        states = torch.stack([hidden[entry][row, -1] for entry in entries])
        if not self.normed:
            return states
        # The last entry has been through the final norm already.
        pairs = zip(entries, states, self.norm(states), strict=True)
        return torch.stack([state if entry == len(hidden) - 1 else normed for entry, state, normed in pairs])
