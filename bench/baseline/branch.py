"""A prompt with its own KV cache, run through the model's own forward."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import Cache, DynamicCache

from .prompts import Prompt

PER_TOKEN_INPUTS = ("attention_mask", "token_type_ids", "mm_token_type_ids")


class Branch:
    """Runs nothing until the first `extend`. A prompt of several rows is padded on the left."""

    def __init__(self, model: Any, prompt: Prompt, cache: Cache | None = None) -> None:
        self.model = model
        self.prompt = {name: _on_model(value, model) for name, value in prompt.items()}
        self.cache = DynamicCache(config=model.config) if cache is None else cache
        self.cache_keyword = (
            "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        )
        # Without padding, attention is faster with no mask at all.
        if "attention_mask" in self.prompt and self.prompt["attention_mask"].all():
            del self.prompt["attention_mask"]
        self.positions = self._prompt_positions()
        self.started = False
        self.fed = 0
        """How many generated tokens the cache holds."""

    def extend(self, tokens: Sequence[int], *, keep: int = 1, hidden: bool = False) -> Any:
        """One forward pass over `tokens`, after the prompt if that has not run yet."""
        if not self.started and getattr(self.model.config, "image_token_id", None) in tokens:
            self.extend([])  # beside the pixels, a generated placeholder would be taken for part of an image
        return self.model(**self.next_inputs(tokens), logits_to_keep=keep, output_hidden_states=hidden)

    def next_inputs(self, tokens: Sequence[int]) -> dict[str, Any]:
        """The arguments of the forward pass that feeds `tokens`, which from now on count as fed."""
        prompt, device, total = self.prompt, self.model.device, self.fed + len(tokens)
        ids = torch.tensor([tokens] * len(prompt["input_ids"]), dtype=torch.long, device=device)
        positions = self.positions[..., -1:] + torch.arange(self.fed + 1, total + 1, device=device)
        inputs: dict[str, Any] = {}
        if not self.started:
            inputs = {k: pad(v, (0, total)) if k in PER_TOKEN_INPUTS else v for k, v in prompt.items()}
            ids = torch.cat([prompt["input_ids"], ids], dim=-1)
            positions = torch.cat([self.positions, positions], dim=-1)
        if "attention_mask" in prompt:
            inputs["attention_mask"] = pad(prompt["attention_mask"], (0, total), value=1)
        if (seen := prompt.get("cross_attention_mask")) is not None:
            # Mllama: a generated token sees the images that the prompt's last token sees.
            inputs["cross_attention_mask"] = torch.cat([seen, seen[:, -1:].expand(-1, total, -1, -1)], dim=1)
        self.started, self.fed = True, total
        inputs |= {"input_ids": ids, "position_ids": positions, "use_cache": True}
        return inputs | {self.cache_keyword: self.cache}

    def fork(self) -> "Branch":
        twin = copy.copy(self)
        twin.cache = copy.deepcopy(self.cache)
        return twin

    def _prompt_positions(self) -> Tensor:
        """Explicit, as M-RoPE models keep one `rope_deltas` on the model, which branches would overwrite."""
        ids, mask = self.prompt["input_ids"], self.prompt.get("attention_mask")
        positions: Tensor
        if "image_grid_thw" in self.prompt:
            positions, _ = self.model.base_model.get_rope_index(
                ids,
                mm_token_type_ids=self.prompt["mm_token_type_ids"],
                image_grid_thw=self.prompt["image_grid_thw"],
                attention_mask=mask,
            )
        else:
            positions = ((torch.ones_like(ids) if mask is None else mask).cumsum(-1) - 1).clamp(min=0)
        return positions


def _on_model(value: Any, model: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.to(model.device, model.dtype if value.is_floating_point() else None)
