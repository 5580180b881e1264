"""Applies attention edits inside a transformers decoder, as an addition to its attention masks."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..errors import InputError
from ..ops.torch_edit import edit_bias
from .forward_batch import Span
from .model_view import ModelView, shallow

_NAME = "contrafuse_edited"
_WITHOUT_KEYS = ("linear_attention", "mamba", "conv", "mlp", "moe")
"""The `layer_types` that have no softmax attention."""


class _Site(NamedTuple):
    """A layer's attention module, which is the child `name` of a private `parent`, and its edited twin."""

    parent: nn.Module
    name: str
    original: nn.Module
    twin: nn.Module


class AttentionEditor:
    """Swaps in private copies of the attention modules, for edited passes only.

    They call the family's own attention function, so its windows, caps and sinks all hold.
    """

    def __init__(self, view: ModelView) -> None:
        self._view, self._config = view, view.model.config.get_text_config()
        self._sites: dict[int, _Site] = {}
        self._span: Span | None = None
        self._images = torch.empty(0)
        """Marks the image tokens of the span's branch, up to the span's end."""
        self._reached: set[int] = set()

    @contextmanager
    def editing(self, span: Span) -> Iterator[None]:
        """Edits the forward pass over this span. An edit that cannot apply is refused before any prefill."""
        sites = self._sites_for(span) if span.edit else {}
        if not span.edited:
            yield
            return
        self._span, self._reached = span, set()
        positions = torch.arange(span.start + len(span.tokens))
        self._images = torch.isin(positions, torch.tensor(span.image_positions)).to(self._view.device)
        try:
            for site in sites.values():
                site.parent._modules[site.name] = site.twin
            yield
        finally:
            self._span = None
            for site in sites.values():
                site.parent._modules[site.name] = site.original
        if missed := sites.keys() - self._reached:
            raise self._unreachable(min(missed))

    def _sites_for(self, span: Span) -> dict[int, _Site]:
        assert span.edit
        if self._attends_across or not span.image_positions:
            raise self._refusal("its images are not among the keys of its self-attention")
        if (name := self._config._attn_implementation) not in ("sdpa", "eager"):
            raise self._refusal(f"its attention is {name!r}", "load it with attn_implementation='sdpa'")
        kinds = getattr(self._config, "layer_types", None)
        layers = [layer for layer in span.edit.layers if not kinds or kinds[layer] not in _WITHOUT_KEYS]
        if kinds and span.edit.layers and not layers:
            others = [layer for layer, kind in enumerate(kinds) if kind not in _WITHOUT_KEYS]
            raise self._refusal(
                f"its layers {list(span.edit.layers)} have no softmax attention", f"edit some of {others}"
            )
        return {layer: self._sites.get(layer) or self._prepare(layer) for layer in layers}

    @cached_property
    def _attends_across(self) -> bool:
        return any("CrossAttention" in type(one).__name__ for one in self._view.model.get_decoder().modules())

    def _prepare(self, layer: int) -> _Site:
        layers = self._view.decoder_layers()
        found = [
            (parent, name, child)
            for parent in (layers[layer].modules() if layers else ())
            for name, child in parent.named_children()
            if "ALL_ATTENTION_FUNCTIONS" in _forward_of(child).__code__.co_names
        ]
        if len(found) != 1 or (parent := self._view.private(found[0][0])) is None:
            raise self._unreachable(layer)
        _, name, original = found[0]
        eager = _forward_of(original).__globals__.get("eager_attention_forward")
        stock = ALL_ATTENTION_FUNCTIONS.get_interface(self._config._attn_implementation, eager)
        if stock is None:
            raise self._unreachable(layer)
        AttentionInterface.register(_NAME, _edited_attention)
        twin = shallow(original)
        twin.config = copy.copy(original.config)
        twin.config._attn_implementation_internal = _NAME
        twin.edited_attention = partial(self._attend, layer, partial(stock, original))
        return self._sites.setdefault(layer, _Site(parent, name, original, twin))

    def _attend(
        self,
        layer: int,
        stock: Callable[..., Any],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attention_mask: Tensor | None,
        **options: Any,
    ) -> tuple[Tensor, None]:
        """Takes [1, heads, tokens, head_dim], and returns [1, tokens, heads, head_dim]."""
        span = self._span
        assert span and span.edit
        end, count, keys = span.start + len(span.tokens), span.edited, k.shape[2]
        if q.shape[2] != len(span.tokens) or keys > end or options.get("position_bias") is not None:
            raise self._refusal(f"layer {layer} has tokens or score terms of its own")
        self._reached.add(layer)
        mask = _additive_mask(attention_mask, q, count, keys)
        seen = (mask > torch.finfo(q.dtype).min / 2).reshape(-1, count, keys)[0]
        images = seen & self._images[-keys:].to(q.device)  # A sliding window's cache holds the latest keys.
        scores = self._scores(q[0, :, -count:], k[0], options)
        bias = edit_bias(scores, images, span.edit, layer, end - count - span.edit_start + 1)
        mixed, _ = stock(q[:, :, -count:], k, v, (mask + bias[None]).to(q.dtype), **options)
        if count < q.shape[2]:
            mixed = torch.cat([stock(q, k, v, attention_mask, **options)[0][:, :-count], mixed], dim=1)
        return mixed, None

    def _scores(self, q: Tensor, k: Tensor, options: dict[str, Any]) -> Tensor:
        """Returns what the softmax would see of unmasked keys, as float32 [heads, queries, keys]."""
        products = q.float().reshape(len(k), -1, q.shape[2]) @ k.float().mT
        scores: Tensor = products.view(*q.shape[:2], -1) * (options.get("scaling") or q.shape[2] ** -0.5)
        # Only eager attention applies a cap.
        if (cap := options.get("softcap")) and self._config._attn_implementation == "eager":
            scores = cap * torch.tanh(scores / cap)
        return scores

    def _unreachable(self, layer: int) -> InputError:
        return self._refusal(
            f"layer {layer} bypasses transformers' attention interface, or has a replaced forward"
        )

    def _refusal(self, cause: str, way_out: str = "use a method without an edit") -> InputError:
        family = self._view.family
        return InputError(
            f"an attention edit cannot apply to this {family} model, because {cause}; {way_out}"
        )


def _additive_mask(mask: Tensor | None, q: Tensor, count: int, keys: int) -> Tensor:
    """Returns the rows of the last `count` queries. transformers leaves out a mask that is only causal."""
    if mask is None:
        mask = q.new_ones(count, keys, dtype=torch.bool).tril(keys - count)
    mask = mask[..., -count:, :keys]
    if mask.dtype != torch.bool:
        return mask
    return torch.where(mask, q.new_zeros(()), torch.finfo(q.dtype).min)


def _forward_of(module: nn.Module) -> Any:
    return inspect.unwrap(type(module).forward)


def _edited_attention(module: Any, *arguments: Any, **options: Any) -> Any:
    return module.edited_attention(*arguments, **options)
