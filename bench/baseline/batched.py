"""The strongest do-it-yourself peer: all branches as one left-padded batch, eager or compiled."""

from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import StaticCache

from .branch import PER_TOKEN_INPUTS, Branch
from .formulas import Method
from .loop import Inputs, Prompts, run
from .picker import Picker
from .prompts import Prompt
from .trace import Trace
from .trigger import lens_for

_CAPACITY_STEP = 128
# A CUDA graph is tied to the cache's addresses, so the next call has to find the same cache.
_STATIC_CACHES: WeakKeyDictionary[Any, dict[tuple[Any, ...], StaticCache]] = WeakKeyDictionary()


def decode_batched(
    model: Any,
    inputs: Inputs,
    method: Method,
    max_new_tokens: int,
    compiled: bool = False,
    *,
    eos_token_ids: Collection[int] | None = None,
    explain: bool = False,
    schedule: Sequence[bool] = (),
    seed: int | None = None,
) -> Trace:
    """Greedy `decode` in one forward pass a token, with HTDC's probes riding in every pass.

    With `compiled`, decoding runs on a static cache under `torch.compile`. The cache stays with the model,
    and later calls reuse the compiled step if they have as many branches and their prompt plus
    `max_new_tokens` rounds up to the same multiple of 128. It refuses attention edits, and DoLa on the last
    block: both alter the model's modules for each pass, which a compiled step would not notice.
    """
    branches = BatchedBranches(model, inputs, method, max_new_tokens if compiled else None)
    rule, edit = branches.prompts.rule, branches.prompts.edit
    if compiled and edit:
        raise ValueError(f"the compiled loop cannot edit attention for {edit.name}; use the eager one")
    if compiled and (lens := lens_for(model, rule)) and lens.needs_hook:
        raise ValueError(f"the compiled loop cannot read the last block for {rule.name}; use the eager one")
    # One sweep over methods and prompts needs more shapes than the eight that torch allows a function.
    with torch._dynamo.config.patch(recompile_limit=256):
        return run(
            model, branches, Picker(rule), max_new_tokens, eos_token_ids, None, explain, schedule, seed
        )


class BatchedBranches:
    """`static_tokens` is how many new tokens the static cache must hold, or None for the eager variant."""

    def __init__(self, model: Any, inputs: Inputs, method: Method, static_tokens: int | None) -> None:
        self.model, self.prompts, self.static_tokens = model, Prompts(inputs, method), static_tokens
        self.forward_passes, self.startup_s = 0, 0.0
        self.static_mask: Tensor | None = None

    def main(self, tokens: Sequence[int], hidden: bool) -> tuple[Tensor, Sequence[Tensor]]:
        if not tokens:
            self.batch = self._start()
        step, forward = self.batch.next_inputs([tokens[-1:]] * len(self.batch.prompt["input_ids"])), _forward
        if tokens and self.static_mask is not None:
            step["attention_mask"], forward = self.static_mask, _compiled_forward(self.model.device.type)
            torch.compiler.cudagraph_mark_step_begin()
        with self.batch.editing():
            logits, states = forward(self.model, step, hidden)
        self.logits = logits.to(torch.float32, copy=True)  # a CUDA graph overwrites its outputs
        self.forward_passes += 1
        return self.logits[0], states

    def contrast(self, name: str, tokens: Sequence[int]) -> Tensor:
        return self.logits[1 + self.prompts.contrast_names.index(name)]

    def prompt_ids(self) -> Tensor:
        ids: Tensor = self.batch.prompt["input_ids"][:1]
        return ids

    def _start(self) -> Branch:
        names = [self.prompts.main_name, *self.prompts.contrast_names]
        prompt = _collate([self.prompts[name] for name in names])
        if self.static_tokens is None:
            return Branch(self.model, prompt, edit=self.prompts.edit)
        rows, length = prompt["input_ids"].shape
        capacity = -(-(length + self.static_tokens) // _CAPACITY_STEP) * _CAPACITY_STEP
        # Causality hides the slots that are not written yet, so one mask serves every step.
        mask = pad(prompt["attention_mask"], (0, capacity - length), value=1)
        self.static_mask = mask.to(self.model.device)
        return Branch(self.model, prompt, _empty_static_cache(self.model, rows, capacity))


def _collate(prompts: list[Prompt]) -> dict[str, Tensor]:
    length = max(prompt["input_ids"].shape[1] for prompt in prompts)
    filler = int(prompts[0]["input_ids"][0, -1])  # masked out, so any token but an image placeholder does
    columns: dict[str, list[Tensor]] = {}
    for prompt in prompts:
        for name, value in {"attention_mask": torch.ones_like(prompt["input_ids"]), **prompt}.items():
            if name == "input_ids" or name in PER_TOKEN_INPUTS:
                value = pad(value, (length - value.shape[1], 0), value=filler if name == "input_ids" else 0)
            columns.setdefault(name, []).append(value)
    return {name: torch.cat(values) for name, values in columns.items()}


def _empty_static_cache(model: Any, rows: int, capacity: int) -> StaticCache:
    caches = _STATIC_CACHES.setdefault(model, {})
    key = (rows, capacity, model.dtype, model.device)
    if key in caches:
        caches[key].reset()
    else:
        caches[key] = StaticCache(config=model.config, max_cache_len=capacity)
    return caches[key]


def _forward(model: Any, step: dict[str, Any], hidden: bool) -> tuple[Tensor, Sequence[Tensor]]:
    output = model(**step, logits_to_keep=1, output_hidden_states=hidden)
    return output.logits[:, -1], output.hidden_states


@cache
def _compiled_forward(device_type: str) -> Callable[..., tuple[Tensor, Sequence[Tensor]]]:
    # A step that cannot be compiled whole, or captured, fails instead of being timed as if it had been.
    graphed: dict[str, Any] = {"triton.cudagraphs": True, "triton.cudagraph_or_error": True}
    options = graphed if device_type == "cuda" else None  # the first is mode="reduce-overhead"
    return torch.compile(_forward, options=options, fullgraph=True, dynamic=False)
