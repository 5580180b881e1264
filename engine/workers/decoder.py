"""A Llama-style decoder as the ops see it: the model's own matrices, nothing copied."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..ops.contract import Linear, Norm
from ..rules import Lens
from .int8 import linear_of


class Blocks(NamedTuple):
    """How a language model differs from Llama."""

    qk_norm: bool = False
    mlp_norm: str = "post_attention_layernorm"
    post_norms: tuple[str, str] | None = None
    """The norms on the attention's and the MLP's output, before it joins the residual stream."""
    unit_offset: bool = False
    """A norm multiplies by 1 + its weight."""
    gelu: bool = False
    windows: Literal["every layer", "by layer type"] | None = None
    rope_pairs: Literal["halves", "halves of a part", "neighbours in a part"] = "halves"
    """Which channels of a head rotate with each other."""
    settings: str = ""
    """Further config fields whose effect the decoder has."""


class GatedMLP(NamedTuple):
    gate: Linear
    up: Linear
    down: Linear


class Layer(NamedTuple):
    attention_norm: Norm
    qkv: tuple[Linear, Linear, Linear]
    q_norm: Norm | None
    k_norm: Norm | None
    scale: float
    window: int | None
    rope: int
    """Which of the decoder's rotations it uses."""
    output: Linear
    mlp_norm: Norm
    mlp: GatedMLP | nn.Module
    """A mixture of experts stays the model's own module."""
    post_norms: tuple[Norm, Norm] | tuple[None, None]


@dataclass(frozen=True)
class Decoder:
    embedding: Tensor
    embedding_scale: float
    ropes: tuple[Callable[[Tensor, Tensor], tuple[Tensor, Tensor]], ...]
    rope_order: Tensor | None
    """See `Attention.order`."""
    rope_stride: int
    """How far apart successive pairs' angles are in what a rope returns."""
    query_growth: tuple[float, int] | None
    """(β, n): a query at position p is multiplied by 1 + β · log(1 + ⌊p / n⌋)."""
    layers: tuple[Layer, ...]
    gelu: bool
    norm: Norm
    head: Linear
    head_dim: int
    kv_heads: int
    position_axes: int
    bidirectional: bool
    """Whether the tokens of an image all attend to each other."""

    @classmethod
    def of(cls, model: Any, blocks: Blocks, position_axes: int, bidirectional: bool) -> Self:
        text = model.get_decoder()
        attention, embedding = text.layers[0].self_attn, text.embed_tokens.weight.detach()
        rope, parameters = text.rotary_emb, text.config.rope_parameters
        kinds = list(rope.rope_type) if isinstance(rope.rope_type, dict) else []
        growth = parameters.get("llama_4_scaling_beta") if text.config.model_type == "ministral3" else None
        order = None
        if blocks.rope_pairs != "halves":
            order = _rope_order(blocks, len(rope.inv_freq), attention.head_dim).to(embedding.device)
        return cls(
            embedding=embedding,
            embedding_scale=float(
                getattr(text.embed_tokens, "embed_scale", torch.ones(())).to(embedding.dtype)
            ),
            ropes=tuple(partial(rope, layer_type=kind) for kind in kinds) or (rope,),
            rope_order=order,
            rope_stride=2 if blocks.rope_pairs == "neighbours in a part" else 1,
            query_growth=(growth, parameters["original_max_position_embeddings"]) if growth else None,
            layers=tuple(_layer(text, at, blocks, kinds) for at in range(len(text.layers))),
            gelu=blocks.gelu,
            norm=_norm(text.norm, blocks),
            head=linear_of(model.lm_head),
            head_dim=attention.head_dim,
            kv_heads=attention.k_proj.out_features // attention.head_dim,
            position_axes=position_axes,
            bidirectional=bidirectional,
        )

    @property
    def has_experts(self) -> bool:
        return any(isinstance(layer.mlp, nn.Module) for layer in self.layers)

    def lens(self, states: Tensor) -> Lens:
        return Lens(states, self.head.weight, self.head.bias, *self.norm, self.head.scale)

    def rotations(self, positions: Tensor) -> Tensor:
        """Returns float32 [ropes, cos and sin, tokens, head_dim / 2] for positions [axes, tokens]."""
        like, tables = positions.new_empty(0, dtype=torch.float32), []
        for rope in self.ropes:
            for whole, at_rest in zip(rope(like, positions[:, None].squeeze(0)), (1.0, 0.0), strict=True):
                pairs = whole[0, :, :: self.rope_stride][:, : whole.shape[2] // 2]
                tables.append(F.pad(pairs, (0, self.head_dim // 2 - pairs.shape[1]), value=at_rest))
        return torch.stack(tables).view(len(self.ropes), 2, *tables[0].shape)


def _rope_order(blocks: Blocks, pairs: int, head_dim: int) -> Tensor:
    """Puts each pair's channels half a head apart. Those that do not rotate pair up with an angle of 0."""
    channels = torch.arange(head_dim, dtype=torch.int32)
    turning, resting = channels[: 2 * pairs], channels[2 * pairs :].view(2, head_dim // 2 - pairs)
    halves = turning.view(-1, 2).T if blocks.rope_pairs == "neighbours in a part" else turning.view(2, -1)
    return torch.cat([halves, resting], dim=1).flatten()


def _layer(text: Any, at: int, blocks: Blocks, rope_kinds: list[str]) -> Layer:
    layer, config = text.layers[at], text.config
    attention, kind = layer.self_attn, config.layer_types[at] if blocks.windows == "by layer type" else None
    slides = blocks.windows == "every layer" or kind == "sliding_attention"
    post_norms: Any = tuple(_norm(getattr(layer, name), blocks) for name in blocks.post_norms or ())
    return Layer(
        attention_norm=_norm(layer.input_layernorm, blocks),
        qkv=(linear_of(attention.q_proj), linear_of(attention.k_proj), linear_of(attention.v_proj)),
        q_norm=_norm(attention.q_norm, blocks) if blocks.qk_norm else None,
        k_norm=_norm(attention.k_norm, blocks) if blocks.qk_norm else None,
        scale=attention.scaling,
        window=config.sliding_window if slides else None,
        rope=rope_kinds.index(kind) if kind else 0,
        output=linear_of(attention.o_proj),
        mlp_norm=_norm(getattr(layer, blocks.mlp_norm), blocks),
        mlp=_mlp(layer.mlp),
        post_norms=post_norms or (None, None),
    )


def _mlp(module: Any) -> GatedMLP | nn.Module:
    if hasattr(module, "experts"):
        return module  # type: ignore[no-any-return]
    if not hasattr(module, "gate_up_proj"):
        return GatedMLP(*map(linear_of, (module.gate_proj, module.up_proj, module.down_proj)))
    halves = [(None, None) if both is None else both.chunk(2) for both in linear_of(module.gate_up_proj)]
    gate, up = (Linear(*half) for half in zip(*halves, strict=True))
    return GatedMLP(gate, up, linear_of(module.down_proj))


def _norm(module: Any, blocks: Blocks) -> Norm:
    weight = module.weight.detach()
    return Norm(1 + weight, module.eps) if blocks.unit_offset else Norm(weight, module.variance_epsilon)
