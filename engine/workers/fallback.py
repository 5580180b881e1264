"""The transformers worker: any decoder-only model, through its own forward and cache."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..ops.contract import TowerOps
from ..prompts.batch import TOKEN_INPUTS
from ..prompts.prompt import Prompt
from . import cache_batch
from .alterations import foreign_hooks, global_hooks
from .attention_editor import AttentionEditor
from .families import FIXED_ROPE, KNOWN_FAMILIES, rope_types
from .feature_cache import FeatureCache
from .forward_batch import Features, ForwardBatch, NewBranch, Output, Span
from .layer_taps import LayerTaps
from .model_view import ModelView, shallow
from .tower import project_steps
from .worker import Budget, Capabilities, Encoding, Stage, Usage, max_rows

# Each branch holds a whole cache of its own, which no budget bounds.
_MAX_BRANCHES = 8
# A batch is padded to its longest row. Beyond this many tokens, the padding may at most double a row.
_FREE_PADDING = 2048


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

    def __init__(self, view: ModelView, images: FeatureCache, vocabulary: int, ops: TowerOps | None) -> None:
        self._view, self._model, self._images = view, view.model, images
        self._cache_argument = "cache" if "cache" in view.arguments else "past_key_values"
        batches_steps = _batches_exactly(view)  # The taps add hooks of our own.
        if ops and batches_steps:  # torch takes nearly twice as long over two rows as over one.
            for module in (view.model.get_decoder(), view.model.get_output_embeddings()):
                project_steps(view.private(module), ops)
        self._taps = LayerTaps(view)
        self._editor = AttentionEditor(view)
        self._branches: dict[int, _BranchState] = {}
        self._unencoded: WeakKeyDictionary[Features, tuple[bytes, Usage]] = WeakKeyDictionary()
        self._running: Features | None = None
        self._across = getattr(view.model.config.get_text_config(), "cross_attention_layers", ())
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
            causal=view.family in KNOWN_FAMILIES,
            batches_steps=batches_steps,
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
        fed: dict[int, tuple[Tensor, Tensor | None]] = {}
        try:
            for together in self._passes(batch.spans):
                spans = [batch.spans[at] for at in together]
                layers = batch.layers if any(span.layers for span in spans) else ()
                outputs = self._step(spans, layers) if len(spans) > 1 else [self._forward(spans[0], layers)]
                fed.update(zip(together, outputs, strict=True))
        finally:
            self._running = None
        read = [(fed[at][0][-span.rows :], fed[at][1]) for at, span in enumerate(batch.spans) if span.rows]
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
            new, list(state.tokens), state.positions, cache_batch.copied(state.cache)
        )

    def release(self, branch: int) -> None:
        self._branches.pop(branch, None)

    def clear(self) -> None:
        self._images.clear()

    def reset(self, shrink: bool = False) -> None:
        self._branches.clear()

    def _passes(self, spans: Sequence[Span]) -> list[list[int]]:
        """Returns each forward pass's spans by number. Batched steps come last, the longest first."""
        alone, steps = [], defaultdict[Hashable, list[int]](list)
        for at, span in enumerate(spans):
            state, kind = self._branches[span.branch], None
            if self.capabilities.batches_steps and span.is_step and len(state.tokens) == span.start:
                kind = cache_batch.batch_kind(state.cache, self._across)
            if kind is None:
                alone.append([at])
            else:
                steps[kind, len(state.new.positions)].append(at)
        batches: list[list[int]] = []
        for together in steps.values():
            longest = math.inf
            for at in sorted(together, key=lambda at: -spans[at].start):
                if longest > 2 * spans[at].start + _FREE_PADDING:
                    longest = spans[at].start
                    batches.append([])
                batches[-1].append(at)
        return alone + batches

    def _step(self, spans: Sequence[Span], layers: tuple[int, ...]) -> list[tuple[Tensor, Tensor | None]]:
        """Feeds one token to each of several branches, as a batch."""
        states, longest = [self._branches[span.branch] for span in spans], spans[0].start + 1
        caches, pairs = [state.cache for state in states], list(zip(spans, states, strict=True))
        inputs = {"input_ids": torch.tensor([span.tokens for span in spans])}
        if spans[-1].start + 1 < longest:
            padding = torch.tensor([[longest - 1 - span.start] for span in spans])
            inputs["attention_mask"] = (torch.arange(longest) >= padding).long()
        if states[0].new.positions:
            positions = torch.tensor(
                [state.new.positions_between(s.start, s.start + 1) for s, state in pairs]
            )
            inputs["position_ids"] = positions.transpose(0, 1).squeeze(0)
        if (
            "cross_attention_mask" in states[0].new.inputs
        ):  # A generated token sees what the prompt's last does.
            seen = torch.cat([state.new.inputs["cross_attention_mask"][:, -1:] for state in states])
            inputs["cross_attention_mask"] = seen.expand(-1, longest, -1, -1)
        batch = cache_batch.joined(caches)
        output, hidden = self._call({**self._view.on_device(inputs), self._cache_argument: batch}, layers, 1)
        cache_batch.scatter(batch, caches, self._across)
        for span, state in pairs:
            state.tokens += span.tokens
        return [(z, None if hidden is None else hidden[:, row, None]) for row, z in enumerate(output.logits)]

    def _call(self, inputs: dict[str, Any], layers: tuple[int, ...], rows: int) -> tuple[Any, Tensor | None]:
        forward = partial(self._model, **{"use_cache": True, **inputs}, return_dict=True)
        return (
            self._taps.run(forward, layers, rows) if layers else (forward(output_hidden_states=False), None)
        )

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
        if self._view.embeds_images and span.features:
            inputs |= {"input_ids": None, "inputs_embeds": self._embedded(span, state)}
        with self._editor.editing(span):
            output, states = self._call(inputs, layers, span.rows)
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
            elif name not in TOKEN_INPUTS and not (span.start or self._view.embeds_images):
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

    def _embedded(self, span: Span, state: _BranchState) -> Tensor:
        """Returns the embeddings of a branch's first span, with the image's features in their places."""
        view, places = self._view, list(span.image_positions)
        images = {name: value for name, value in state.new.inputs.items() if name not in TOKEN_INPUTS}
        features = view.inner.get_image_features(**view.on_device(images), return_dict=True).pooler_output
        if features.shape[:2] != (1, len(places)):
            raise InputError(
                f"the prompt has {len(places)} image tokens, and needs {features.shape[1]} for one image"
            )
        ids = torch.tensor(span.tokens).index_fill_(0, torch.tensor(places), 0).to(view.device)
        embeddings: Tensor = self._model.get_input_embeddings()(ids[None])
        embeddings[0, places] = features[0].to(embeddings)
        return embeddings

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


def _batches_exactly(view: ModelView) -> bool:
    """Whether a branch gets the same logits in a padded batch. A user's hook may expect a single row."""
    model = view.model
    if view.family not in KNOWN_FAMILIES or rope_types(model.get_decoder()) - FIXED_ROPE:
        return False
    stepped = [model, view.inner, model.get_output_embeddings(), *model.get_decoder().modules()]
    hooked = global_hooks() or any(map(foreign_hooks, stepped))
    # LLM.int8() picks its outlier columns over the whole batch.
    pools_rows = getattr(model, "is_loaded_in_8bit", False)
    return not (hooked or pools_rows)
