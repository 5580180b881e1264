"""A prompt with its own KV cache, run through the model's own forward."""

import copy
import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import Cache, DynamicCache

from .edit import Edit
from .formulas import Method
from .prompts import Prompt

PER_TOKEN_INPUTS = ("attention_mask", "token_type_ids", "mm_token_type_ids")


class Branch:
    """Runs nothing until the first `extend`. A prompt of several rows is padded on the left.

    `edit` is the method whose attention edit applies, should the prompt have an image.
    """

    def __init__(
        self, model: Any, prompt: Prompt, cache: Cache | None = None, edit: Method | None = None
    ) -> None:
        self.model = model
        self.prompt = {name: _on_model(value, model) for name, value in prompt.items()}
        self.cache: Any = DynamicCache(config=model.config) if cache is None else cache
        self.cache_keyword = (
            "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        )
        # Without padding, attention is faster with no mask at all.
        if "attention_mask" in self.prompt and self.prompt["attention_mask"].all():
            del self.prompt["attention_mask"]
        self.positions = self._prompt_positions()
        has_image = self.prompt.get("pixel_values") is not None
        self.edit = Edit(model, edit, self.prompt["input_ids"]) if edit and has_image else None
        self.started = False
        self.fed = 0
        """How many generated tokens the cache holds."""
        self.beams: list[tuple[int, ...]] = [()]
        """Under `follow`, the generated tokens that each row of the cache holds."""

    def extend(self, tokens: Sequence[int], *, keep: int = 1, hidden: bool = False) -> Any:
        """One forward pass over `tokens`, after the prompt if that has not run yet."""
        if not self.started and getattr(self.model.config, "image_token_id", None) in tokens:
            self.extend([])  # beside the pixels, a generated placeholder would be taken for part of an image
        return self._forward([tokens] * len(self.prompt["input_ids"]), keep, hidden)

    def follow(self, beams: Sequence[tuple[int, ...]], hidden: bool) -> Any:
        """One forward pass with a row for each beam. Each must continue a beam of the last call."""
        parents = [self.beams.index(beam[: self.fed]) for beam in beams]
        if parents != list(range(len(self.beams))):
            self.cache.reorder_cache(torch.tensor(parents, device=self.model.device))
        self.beams = list(beams)
        return self._forward([beam[self.fed :] for beam in beams], 1, hidden)

    def editing(self) -> AbstractContextManager[None]:
        """Surrounds the forward pass whose inputs were made last."""
        return self.edit.applied(self.fed) if self.edit else nullcontext()

    def next_inputs(self, rows: Sequence[Sequence[int]]) -> dict[str, Any]:
        """The arguments of the forward pass that feeds each row its tokens, which then count as fed."""
        prompt, device, total = self.prompt, self.model.device, self.fed + len(rows[0])
        ids = torch.tensor(rows, dtype=torch.long, device=device)
        positions = self.positions[..., -1:] + torch.arange(self.fed + 1, total + 1, device=device)
        positions = positions.expand(*positions.shape[:-2], *ids.shape)
        inputs: dict[str, Any] = {}
        if not self.started:
            inputs = {k: pad(v, (0, total)) if k in PER_TOKEN_INPUTS else v for k, v in prompt.items()}
            ids = torch.cat([prompt["input_ids"], ids], dim=-1)
            positions = torch.cat([self.positions, positions], dim=-1)
        if "attention_mask" in prompt:
            inputs["attention_mask"] = pad(prompt["attention_mask"], (0, total), value=1)
        if (seen := prompt.get("cross_attention_mask")) is not None:
            # Mllama: a generated token sees the images that the prompt's last token sees.
            seen = torch.cat([seen, seen[:, -1:].expand(-1, total, -1, -1)], dim=1)
            inputs["cross_attention_mask"] = seen.expand(len(rows), -1, -1, -1)
        self.started, self.fed = True, total
        inputs |= {"input_ids": ids, "position_ids": positions, "use_cache": True}
        return inputs | {self.cache_keyword: self.cache}

    def fork(self) -> "Branch":
        twin = copy.copy(self)
        twin.cache = copy.deepcopy(self.cache)
        return twin

    def _forward(self, rows: Sequence[Sequence[int]], keep: int, hidden: bool) -> Any:
        inputs = self.next_inputs(rows)
        with self.editing():
            return self.model(**inputs, logits_to_keep=keep, output_hidden_states=hidden)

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
