"""Attention edits, as an attention function that the edited blocks use for the length of one forward pass."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .formulas import Method, blocks

_IMPLEMENTATION = "baseline_edit"


def editing_method(method: Method) -> Method | None:
    """The Devils or PAI that edits attention under `method`, if any does."""
    if method.name == "combined":
        return editing_method(method.edit)
    edits = (method.name == "devils" and method.alpha) or (method.name == "pai" and method.boost)
    return method if edits else None


class Edit:
    """The edit of one branch, whose prompt has the `input_ids`, [rows, tokens]."""

    def __init__(self, model: Any, method: Method, input_ids: Tensor) -> None:
        config = model.config.get_text_config()
        if getattr(config, "cross_attention_layers", None):
            raise ValueError(f"{method.name} edits image keys, and {model.config.model_type} has none")
        if config._attn_implementation not in ("sdpa", "eager"):
            raise ValueError(f"the baseline's {method.name} needs attn_implementation 'sdpa' or 'eager'")
        self.method, self.image_keys = method, input_ids == model.config.image_token_id
        layers = model.get_decoder().layers
        edited = [layers[block] for block in blocks(method, config.num_hidden_layers)]
        # A recurrent block has no keys.
        self.modules = [layer.self_attn for layer in edited if hasattr(layer, "self_attn")]
        self.config = copy.copy(config)
        self.config._attn_implementation = _IMPLEMENTATION

    @contextmanager
    def applied(self, generated: int) -> Iterator[None]:
        """Edits a pass that ends `generated` tokens after the prompt, and then puts the model back."""
        self.queries, self.keys = generated + 1, pad(self.image_keys, (0, generated))[:, None, None]
        configs = [module.config for module in self.modules]
        ALL_ATTENTION_FUNCTIONS[_IMPLEMENTATION] = self._attend
        try:
            for module in self.modules:
                module.config = self.config
            yield
        finally:
            for module, config in zip(self.modules, configs, strict=True):
                module.config = config
            del ALL_ATTENTION_FUNCTIONS[_IMPLEMENTATION]

    def _attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
    ) -> tuple[Tensor, None]:
        """`query` is [rows, heads, tokens, width]. The result has its heads and tokens swapped."""
        count = min(self.queries, query.shape[2])
        own_mask = None if mask is None else mask[:, :, -count:]
        edited = self._edited(query[:, :, -count:], key, value, own_mask, options["scaling"])
        if count == query.shape[2]:
            return edited, None
        output, _ = sdpa_attention_forward(module, query, key, value, mask, **options)
        output[:, -count:] = edited
        return output, None

    def _edited(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        (rows, heads, count, width), (_, groups, length, _) = query.shape, key.shape
        # The heads of a group are stacked, so that their keys and values need no copies.
        scores = query.reshape(rows, groups, -1, width) @ key.mT
        scores = scores.view(rows, heads, count, length).float() * scale
        if self.method.name == "devils":
            bias = self.method.alpha * scores.abs().mean(1, keepdim=True)
        else:
            bias = self.method.boost * scores.abs()
        scores.addcmul_(bias, self.keys[..., -length:])  # a sliding window holds only the latest keys

        if mask is None and count > 1:
            mask = torch.ones(count, length, dtype=torch.bool, device=key.device).tril(length - count)
        if mask is not None:
            scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
        weights = scores.softmax(-1).to(value.dtype).view(rows, groups, -1, length)
        return (weights @ value).view(rows, heads, count, -1).transpose(1, 2).contiguous()
