"""The transformers runner: any decoder-only image-text model, through its own forward and cache."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..rules import Lens
from .families import FAMILIES
from .runner import Branch, Output, Stage, nearest, preparing
from .shell import Features, Shell, shallow

# Each branch is a forward pass of its own, so more at once would only cost memory.
_MOST_BRANCHES = 8

# Known to attend causally over text. Any other model is fed as `generate` feeds it, the prompt and then a
# token at a time: PaliGemma, for one, attends both ways over all of its first pass.
_CAUSAL = {
    *FAMILIES,
    "mllama",
    "gemma3",
    "glm4v",
    "glm4v_moe",
    "glm46v",
    "qwen3_vl_moe",
    "qwen3_5",
    "qwen3_5_moe",
}
_FINAL_NORMS = ("norm", "final_layernorm", "final_layer_norm", "embedding_norm", "ln_f")


@dataclass(eq=False)
class _Seat:
    """What the runner holds for an admitted branch."""

    parent: "_Seat | None" = None
    fork: int = 0
    """How many tokens it takes from its parent."""
    forks: dict[int, Any] = field(default_factory=dict)
    """Copies of its cache where others fork off: recurrent and cross-attention state cannot be cropped."""
    cache: Any = None
    inputs: dict[str, Tensor] = field(default_factory=dict)
    """Per-token inputs, for as many tokens as it can ever have."""
    features: Features | None = None
    last: tuple[Tensor, Tensor | None] | None = None
    """The logits and lens states of its last token."""


class TransformersRunner:
    name = "transformers"
    packs = False

    def __init__(self, shell: Shell) -> None:
        self._shell, self._model = shell, shell.model
        self._cache_argument = "cache" if "cache" in shell.arguments else "past_key_values"
        self._depth: int = shell.model.config.get_text_config().num_hidden_layers
        self._causal = shell.model.config.model_type in _CAUSAL
        self._seats: dict[Branch, _Seat] = {}
        self._running: Branch | None = None
        if hasattr(shell.inner, "get_image_features"):
            shell.inner.get_image_features = partial(self._encode, shell.inner.get_image_features)
        else:
            shell.replace_tower(self._remembering)

    def reset(self) -> None:
        self._seats.clear()

    def clear(self) -> None:
        self._shell.clear()

    def admit(self, branches: Sequence[Branch]) -> bool:
        if self._seats and len(self._seats) + len(branches) > _MOST_BRANCHES:
            return False
        for at, branch in enumerate(branches):
            other, shared = nearest(branches, at)
            fork, pictured = min(shared, len(branch.prompt.ids) - 1), branch.prompt.image_positions
            seat = self._seats[branch] = _Seat()
            # A model takes all its images in its first pass, and some attend both ways within one.
            with_images = pictured and fork > pictured[-1] and other.prompt.image_positions == pictured
            if self._causal and fork and (with_images or not (branch.prompt.images or other.prompt.images)):
                parent = self._seats[other]
                while parent.parent and fork <= parent.fork:
                    parent = parent.parent
                seat.parent, seat.fork, parent.forks[fork] = parent, fork, None
        return True

    def release(self, branches: Sequence[Branch]) -> None:
        for branch in branches:
            del self._seats[branch]

    def extend(self, branches: Sequence[Branch], stage: Stage) -> Output:
        logits, states = [], []
        for at, branch in enumerate(branches):
            # A branch is up to date only if another one made this extend fail the last time.
            if branch.cached < len(branch.tokens):
                with preparing(branch):
                    self._feed(branch, stage.first_layer if at in stage.watched else None)
            last = self._seats[branch].last
            assert last
            logits.append(last[0])
            states.append(last[1])
        output = Output(torch.stack(logits), self._lens(states))
        stage.bind(output)()
        return output

    def _feed(self, branch: Branch, first_layer: int | None) -> None:
        seat = self._seats[branch]
        if not branch.cached:
            self._start(branch)
        stops = (
            seat.forks
            if self._causal
            else range(max(len(branch.prompt.ids), branch.cached), len(branch.tokens))
        )
        for end in sorted({*(stop for stop in stops if stop > branch.cached), len(branch.tokens)}):
            watch = first_layer is not None and end == len(branch.tokens)
            output = self._forward(branch, end, watch)
            if end in seat.forks:
                seat.forks[end] = copy.deepcopy(seat.cache)
        states = self._states(output.hidden_states, first_layer) if first_layer is not None else None
        seat.last = output.logits[0, -1].to(self._shell.device), states

    def _start(self, branch: Branch) -> None:
        seat, prompt = self._seats[branch], branch.prompt
        if seat.parent and (shared := seat.parent.forks[seat.fork]) is not None:
            seat.cache, branch.cached = copy.deepcopy(shared), seat.fork
        branch.usage.reused_tokens += branch.cached
        branch.usage.prefill_tokens += len(prompt.ids) - branch.cached
        inputs = {
            name: torch.cat([mark, mark[:, -1:].repeat_interleave(branch.room, dim=1)], dim=1)
            for name, mark in prompt.token_inputs.items()
            if name in self._shell.arguments
        }
        if "position_ids" in self._shell.arguments:
            positions = self._shell.positions(prompt)
            later = positions[..., -1:] + torch.arange(1, branch.room + 1)
            inputs["position_ids"] = torch.cat([positions, later], dim=-1)
        seat.inputs = self._shell.placed(inputs)

    def _forward(self, branch: Branch, end: int, watch: bool) -> Any:
        seat, first = self._seats[branch], not branch.cached
        inputs: dict[str, Any] = {
            name: value[..., :end] if name == "position_ids" else value[:, :end]
            for name, value in seat.inputs.items()
        }
        if first and branch.prompt.images:
            inputs |= self._shell.placed(branch.prompt.images.inputs)
        if "logits_to_keep" in self._shell.arguments:
            inputs["logits_to_keep"] = 1
        inputs = self._model.prepare_inputs_for_generation(
            torch.tensor([branch.tokens[:end]]).to(self._shell.device, non_blocking=True),
            next_sequence_length=end - branch.cached,
            is_first_iteration=first,
            use_cache=True,
            **{self._cache_argument: seat.cache},
            **inputs,
        )
        self._running = branch
        try:
            output = self._model(**inputs, output_hidden_states=watch, return_dict=True)
        finally:
            self._running = None
        seat.cache, branch.cached = output[self._cache_argument], end
        branch.usage.forward_passes += 1
        return output

    def _encode(self, encode: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        assert self._running
        kwargs.pop("output_hidden_states", None)  # the lens asks for the decoder's, not the tower's
        features = self._shell.features(self._running, partial(encode, *args, **kwargs))
        self._seats[self._running].features = features
        return features.value

    def _remembering(self, tower: nn.Module) -> nn.Module:
        twin: nn.Module = shallow(tower)
        twin.forward = partial(self._encode, tower.forward)
        return twin

    def _states(self, hidden: Sequence[Tensor], first_layer: int) -> Tensor:
        """[layers, hidden], normalised; zeros before `first_layer`. transformers has normalised the last."""
        *earlier, last = (state[0, -1] for state in hidden[first_layer - self._depth :])
        text = self._model.get_decoder()
        norm = next((getattr(text, name) for name in _FINAL_NORMS if hasattr(text, name)), None)
        if norm is None:
            raise InputError(
                f"hesitation needs the final norm of {type(text).__name__}; use another trigger or method"
            )
        inner = norm(torch.stack([state.to(last.device) for state in earlier])).to(last)
        return torch.cat([last.new_zeros(self._depth - len(earlier) - 1, len(last)), inner, last[None]])

    def _lens(self, states: Sequence[Tensor | None]) -> Lens | None:
        like = next((state for state in states if state is not None), None)
        if like is None:
            return None
        stacked = torch.stack([torch.zeros_like(like) if state is None else state for state in states], dim=1)
        head, device = self._model.get_output_embeddings(), self._shell.device
        plain = type(head) is nn.Linear and type(head.weight.data) is Tensor and not head._forward_hooks
        if plain and head.weight.device == device:
            return Lens(stacked.to(device), head.weight, head.bias)
        # An adapter or a quantised head has no rows to read.
        return Lens(head(stacked).to(device), None)
