"""The transformers worker: any decoder-only image-text model, through its own forward and cache."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..prompts.batch import TOKEN_INPUTS
from ..prompts.prompt import Prompt
from .attention_editor import AttentionEditor
from .families import FAMILIES
from .feature_cache import FeatureCache
from .forward_batch import Features, ForwardBatch, NewBranch, Output, Span
from .layer_taps import LayerTaps
from .model_view import ModelView, shallow
from .worker import Budget, Capabilities, Encoding, Stage, Usage, max_rows

# Each branch is a forward pass of its own, so more at once would only cost memory.
_MAX_BRANCHES = 8

# These are known to attend causally over text. Any other model is fed as `generate` feeds it, the prompt and
# then a token at a time: PaliGemma, for one, attends both ways over all of its first pass.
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


@dataclass(eq=False)
class _BranchState:
    new: NewBranch
    tokens: list[int] = field(default_factory=list)
    positions: Tensor | None = None
    """[axes, tokens] on the device, for some more tokens than it has."""
    cache: Any = None
    checkpoints: dict[int, Any] = field(default_factory=dict)
    """Copies of the cache where others fork off: recurrent and cross-attention state cannot be cropped."""


class TransformersWorker:
    name = "transformers"

    def __init__(self, view: ModelView, images: FeatureCache, vocabulary: int) -> None:
        self._view, self._model, self._images = view, view.model, images
        self._cache_argument = "cache" if "cache" in view.arguments else "past_key_values"
        self._taps = LayerTaps(view)
        self._editor = AttentionEditor(view)
        self._branches: dict[int, _BranchState] = {}
        self._unencoded: WeakKeyDictionary[Features, tuple[bytes, Usage]] = WeakKeyDictionary()
        self._running: Features | None = None
        if hasattr(view.inner, "get_image_features"):
            view.inner.get_image_features = partial(self._encode_once, view.inner.get_image_features)
        else:
            view.replace_tower(self._remembering)
        # Only the model knows how to cut its images, so a branch's first span takes them all.
        busy = Budget(tokens=256 if view.device.type == "cpu" else 2048, tiles=0)
        self.capabilities = Capabilities(
            Budget(tokens=1 << 30, tiles=0),
            busy,
            max_rows(vocabulary),
            max_branches=_MAX_BRANCHES,
            causal=view.model.config.model_type in _CAUSAL,
        )

    def positions(self, prompt: Prompt) -> list[list[int]]:
        return self._view.positions(prompt) if "position_ids" in self._view.arguments else []

    def features(self, prompt: Prompt) -> Features:
        return self._images.find(prompt)

    def encode(self, features: Features, prompt: Prompt, tiles: int, usage: Usage) -> int:
        """Leaves the tower to the model's own forward, and notes whom to book it to."""
        assert prompt.images
        if features.value is None:
            features.value = self._images.get(prompt.images.key)
        if features.value is None:
            self._unencoded.setdefault(features, (prompt.images.key, usage))
        features.pending = False
        return 0

    def encode_together(self, encodings: Sequence[Encoding], tiles: int) -> int:
        return 0

    def run(self, batch: ForwardBatch, stage: Stage | None) -> Output | None:
        self._branches.update({branch.id: _BranchState(branch) for branch in batch.new})
        try:
            fed = [(span, *self._forward(span, batch.layers if span.layers else ())) for span in batch.spans]
        finally:
            self._running = None
        read = [(logits[-span.rows :], states) for span, logits, states in fed if span.rows]
        if not read:
            return None
        lens = stacked = None
        if batch.layers:
            like = next(states for _, states in read if states is not None)[:, :1]
            every = [like.expand(-1, len(rows), -1) if states is None else states for rows, states in read]
            stacked = torch.cat(every, dim=1)
            lens = self._taps.lens(stacked)
        output = Output(
            torch.cat([rows for rows, _ in read]).to(self._view.device),
            lens,
            batch.layers,
            stacked,
            self._taps.head,
        )
        if stage:
            stage.bind(output)()
        return output

    def fork(self, parent: int, child: int, cached: int) -> None:
        state = self._branches[parent]
        new = state.new._replace(id=child, cached=cached)
        self._branches[child] = _BranchState(
            new, list(state.tokens), state.positions, copy.deepcopy(state.cache)
        )

    def release(self, branch: int) -> None:
        self._branches.pop(branch, None)

    def clear(self) -> None:
        self._images.clear()

    def reset(self, shrink: bool = False) -> None:
        self._branches.clear()

    def _forward(self, span: Span, layers: tuple[int, ...]) -> tuple[Tensor, Tensor | None]:
        """Feeds one span, and returns the logits and these layers' states for its last tokens."""
        state = self._branches[span.branch]
        if state.new.parent is not None and not state.tokens:
            parent = self._branches[state.new.parent]
            state.tokens = parent.tokens[: span.start]
            state.cache = copy.deepcopy(parent.checkpoints[span.start])
        state.tokens += span.tokens
        inputs = self._model.prepare_inputs_for_generation(
            torch.tensor([state.tokens]).to(self._view.device, non_blocking=True),
            next_sequence_length=len(span.tokens),
            is_first_iteration=not span.start,
            use_cache=True,
            **{self._cache_argument: state.cache},
            **self._inputs(state, span),
        )
        self._running = span.features
        forward = partial(self._model, **inputs, return_dict=True)
        with self._editor.editing(span):
            output, states = (
                self._taps.run(forward, layers, span.rows)
                if layers
                else (forward(output_hidden_states=False), None)
            )
        state.cache = output[self._cache_argument]
        if span.checkpoint:
            state.checkpoints[len(state.tokens)] = copy.deepcopy(state.cache)
        return output.logits[0], states

    def _inputs(self, state: _BranchState, span: Span) -> dict[str, Any]:
        """Images go with the first span. Per-token inputs repeat the prompt's last for later tokens."""
        length, inputs = len(state.tokens), dict[str, Any]()
        for name, value in state.new.inputs.items():
            if name in TOKEN_INPUTS and name in self._view.arguments:
                inputs[name] = value[:, torch.arange(length).clamp_(max=value.shape[1] - 1)]
            elif name not in TOKEN_INPUTS and not span.start:
                inputs[name] = value
        if state.new.positions:
            if state.positions is None or state.positions.shape[1] < length:
                state.positions = torch.tensor(state.new.positions_between(0, 2 * length)).to(
                    self._view.device
                )
            inputs["position_ids"] = state.positions[:, None, :length].squeeze(0)
        if "logits_to_keep" in self._view.arguments:
            inputs["logits_to_keep"] = max(span.rows, 1)
        return self._view.on_device(inputs)

    def _encode_once(self, encode: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        features = self._running
        assert features
        if features.value is None:
            kwargs.pop("output_hidden_states", None)  # that was said of the decoder, not of the tower
            key, usage = self._unencoded[features]
            with self._images.timed(usage):
                features.value = encode(*args, **kwargs)
            usage.vision_passes += 1
            self._images.put(key, features.value)
            del self._unencoded[features]
        return features.value

    def _remembering(self, tower: nn.Module) -> nn.Module:
        twin: nn.Module = shallow(tower)
        twin.forward = partial(self._encode_once, tower.forward)
        return twin
