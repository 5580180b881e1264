"""A Llama-style decoder as the ops see it: the model's own tensors, nothing copied."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from torch import Tensor, nn

from ..ops.contract import Linear, Norm
from ..rules import Lens
from .int8 import linear_of


class Layer(NamedTuple):
    attention_norm: Norm
    qkv: tuple[Linear, Linear, Linear]
    q_norm: Norm | None
    k_norm: Norm | None
    scale: float
    output: Linear
    mlp_norm: Norm
    gate: Linear
    up: Linear
    down: Linear


@dataclass(frozen=True)
class Decoder:
    embedding: Tensor
    rotary: nn.Module
    layers: tuple[Layer, ...]
    norm: Norm
    head: Linear
    head_dim: int
    kv_heads: int
    position_axes: int

    @classmethod
    def of(cls, model: Any, qk_norm: bool, position_axes: int) -> Self:
        text = model.get_decoder()
        attention = text.layers[0].self_attn
        return cls(
            embedding=text.embed_tokens.weight.detach(),
            rotary=text.rotary_emb,
            layers=tuple(_layer(layer, qk_norm) for layer in text.layers),
            norm=_norm(text.norm),
            head=linear_of(model.lm_head),
            head_dim=attention.head_dim,
            kv_heads=attention.k_proj.out_features // attention.head_dim,
            position_axes=position_axes,
        )

    def lens(self, states: Tensor) -> Lens:
        return Lens(states, self.head.weight, self.head.bias, *self.norm, self.head.scale)


def _layer(layer: Any, qk_norm: bool) -> Layer:
    attention, mlp = layer.self_attn, layer.mlp
    return Layer(
        attention_norm=_norm(layer.input_layernorm),
        qkv=(linear_of(attention.q_proj), linear_of(attention.k_proj), linear_of(attention.v_proj)),
        q_norm=_norm(attention.q_norm) if qk_norm else None,
        k_norm=_norm(attention.k_norm) if qk_norm else None,
        scale=attention.scaling,
        output=linear_of(attention.o_proj),
        mlp_norm=_norm(layer.post_attention_layernorm),
        gate=linear_of(mlp.gate_proj),
        up=linear_of(mlp.up_proj),
        down=linear_of(mlp.down_proj),
    )


def _norm(module: Any) -> Norm:
    return Norm(module.weight.detach(), module.variance_epsilon)
